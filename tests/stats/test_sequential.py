import numpy as np
import pytest
from scipy.stats import binom

from llmcal.stats.thresholds import RANDOM_STARTS, SUREST_STARTS, Strata, boundary, ever_passes


@pytest.mark.parametrize(("error", "level"), [(0.1, 0.05), (0.05, 0.01), (0.3, 0.04)])
def test_the_boundary_spends_nearly_all_of_its_level_and_no_more(error, level):
    allowed = boundary(error, level, 1024)
    wrong = np.random.default_rng(0).random((20_000, 1024)) < error
    passed = (wrong.cumsum(axis=1, dtype=np.int16) <= allowed).any(axis=1).mean()
    assert 0.75 * level < passed < level + 3 * np.sqrt(level / 20_000)
    assert (binom.cdf(allowed, np.arange(1, 1025), error) <= level).all()


def test_the_first_pass_has_its_closed_form():
    first = next(n for n in range(1, 99) if 0.9**n <= 0.05 * n * 0.1 / (n * 0.1 + 4))
    assert ever_passes(np.zeros(first), 0.1, 0.05, 0.05) and not ever_passes(
        np.zeros(first - 1), 0.1, 0.05, 0.05
    )


@pytest.mark.parametrize("shares", [(0.2, 0.8), (0.5, 1.0), (0.8, 1.0)])
def test_a_pass_at_a_lower_level_is_a_pass_at_a_higher_one(shares):
    low, high = (boundary(0.1, 0.05 * share, 1024) for share in shares)
    assert (low <= high).all()


def strata(ranks, wrong, starts=SUREST_STARTS, is_first=None):
    return Strata(ranks, ranks, wrong, np.ones(len(ranks), bool) if is_first is None else is_first, starts)


@pytest.mark.parametrize("starts", [SUREST_STARTS, RANDOM_STARTS])
def test_a_user_who_stops_at_the_best_moment_seldom_gets_a_false_promise(starts):
    rng, passed = np.random.default_rng(0), []
    for _ in range(400):
        ranks, wrong = rng.random(2000), (rng.random(2000) < 0.102).astype(float)
        looks = [np.where(np.arange(2000) < n, wrong, np.nan) for n in (200, 400, 800, 2000)]
        passed.append(any(strata(ranks, known, starts).threshold(0.1, 0.05) is not None for known in looks))
    assert 0 < np.mean(passed) <= 0.055
    assert sum(starts.values()) == 1


def test_labels_after_a_gap_do_not_count():
    ranks, wrong = np.random.default_rng(0).random(1000), np.zeros(1000)
    assert strata(ranks, wrong).threshold(0.1, 0.05) == -1e9
    wrong[np.flatnonzero(ranks > 0.95)[0]] = np.nan
    assert strata(ranks, wrong).threshold(0.1, 0.05) is None


def test_the_threshold_stops_where_the_errors_begin_and_repeats_earn_nothing():
    ranks = np.random.default_rng(0).permutation(2000) / 2000
    wrong = (ranks < 0.6).astype(float)
    assert strata(ranks, wrong).threshold(0.1, 0.05) == 0.6
    assert strata(ranks, wrong, is_first=np.arange(2000) < 40).threshold(0.1, 0.05) is None


def test_a_failed_start_loses_its_share_and_the_wider_one_still_has_its_own():
    ranks = np.random.default_rng(0).permutation(2000) / 2000
    found = strata(ranks, (ranks > 0.975).astype(float)).passes(0.15, 0.05)
    assert not found[:3].any() and found[3:].all()


def test_the_next_rows_are_the_first_of_a_stratum_and_it_narrows_when_the_start_looks_hopeless():
    ranks, unknown = np.random.default_rng(0).permutation(2000) / 2000, np.full(2000, np.nan)
    waiting = np.zeros(2000, bool)
    first = strata(ranks, unknown).next_rows(20, waiting, 0.1, 0.05)
    assert first == [(place, 0.25) for place in np.flatnonzero(ranks >= 0.75)[:20]]
    waiting[[place for place, _ in first]] = True
    assert not waiting[[place for place, _ in strata(ranks, unknown).next_rows(20, waiting, 0.1, 0.05)]].any()
    known = np.where(waiting, (ranks < 0.9).astype(float), np.nan)
    assert {width for _, width in strata(ranks, known).next_rows(20, waiting, 0.1, 0.05)} == {0.1}
    assert max(width for _, width in strata(ranks, unknown).next_rows(300, waiting & False, 0.1, 0.05)) > 0.5


def test_rows_that_wait_for_a_label_are_hoped_to_pass():
    ranks, unknown = np.random.default_rng(0).permutation(2000) / 2000, np.full(2000, np.nan)
    chosen = strata(ranks, unknown).next_rows(1, ranks >= 0.5, 0.1, 0.05)
    assert chosen == [(np.flatnonzero((ranks >= 0.45) & (ranks < 0.5))[0], 0.55)]
    waiting = np.isin(np.arange(2000), np.flatnonzero(ranks >= 0.75)[:300])
    assert strata(ranks, unknown).next_rows(1, waiting, 0.1, 0.05)[0][1] > 0.25
