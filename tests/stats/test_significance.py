from itertools import product

import numpy as np
import pytest
from scipy import stats

from llmcal.stats import significance
from llmcal.stats.metrics import Bins
from llmcal.stats.temperature import Likelihood


def test_discoveries_are_benjamini_and_hochberg_s():
    # The thresholds at 0.05 are 0.01, 0.02, 0.03, 0.04 and 0.05. Bonferroni's would keep only the first.
    p_values = np.array([0.029, 0.009, 0.5, 0.025, 0.045])
    assert significance.discoveries(p_values, 0.05).tolist() == [True, True, False, True, False]


def test_the_binomial_tails():
    assert significance.p_count(9, 10, 0.5, "greater") == pytest.approx(11 / 1024)
    assert significance.p_count(1, 10, 0.5, "less") == pytest.approx(11 / 1024)


@pytest.mark.parametrize("right", [(0, 2), (2, 6), (4, 8), (2, 3), (1, 7), (0, 8)])
def test_the_p_values_of_two_bins_are_sums_over_every_outcome(right):
    counts, confidence, right = np.array([4, 8]), np.array([0.45, 0.8]), np.array(right)
    outcomes = np.array(list(product(range(5), range(9))))
    chances, expected = stats.binom.pmf(outcomes, counts, confidence).prod(axis=1), counts * confidence
    bins = Bins(counts, confidence, right / counts)
    further = np.abs(outcomes - expected).sum(axis=1) - np.abs(right - expected).sum()
    # The gaps are added on a grid, so another outcome with just the same ECE may fall on either side.
    least = chances[(further > 1e-9) | (outcomes == right).all(axis=1)].sum()
    assert least - 1e-9 <= significance.p_ece(bins) <= chances[further > -1e-9].sum() + 1e-9
    totals = outcomes.sum(axis=1)
    tail = min(chances[totals <= right.sum()].sum(), chances[totals >= right.sum()].sum())
    assert significance.p_gap(bins) == pytest.approx(min(1, 2 * tail))
    tails = stats.binom.cdf(right, counts, confidence), stats.binom.sf(right - 1, counts, confidence)
    assert significance.p_bins(bins) == pytest.approx(np.minimum(*tails))


@pytest.mark.parametrize("right", [0, 4800, 4950, 5000, 5120, 10_000])
def test_a_large_bin_has_the_binomial_s_p_value(right):
    bins = Bins(np.array([10_000]), np.array([0.5]), np.array([right / 10_000]))
    expected = stats.binomtest(right, 10_000).pvalue
    assert significance.p_gap(bins) == pytest.approx(expected, abs=1e-12)
    assert significance.p_ece(bins) == pytest.approx(expected, rel=0.06, abs=1e-9)


@pytest.mark.parametrize("right", [27, 30, 36])
def test_the_test_of_t_is_a_g_test_where_every_question_is_alike(right):
    likelihood = Likelihood(np.log(np.tile([0.75, 0.25], (40, 1))), (np.arange(40) >= right).astype(int))
    expected = stats.power_divergence([right, 40 - right], [30, 10], lambda_="log-likelihood").pvalue
    assert significance.p_temperature(likelihood, np.log(3) / np.log(right / (40 - right))) == pytest.approx(
        expected, abs=1e-6
    )


def test_the_rank_test_counts_orderings():
    scores, top = np.arange(6.0) / 5, np.arange(6) >= 3
    assert significance.p_ranks(scores, top) == pytest.approx(1 / 20)
    for values, positive in ((scores, ~top), (scores, top | True), (scores, top & False), (scores * 0, top)):
        assert significance.p_ranks(values, positive) == 1


def test_shares_are_compared_on_the_values_that_are_expected_five_times():
    first, second = np.repeat([0, 1, 2, 3], [30, 10, 9, 1]), np.repeat([0, 1, 2, 4], [10, 31, 1, 8])
    expected = stats.chi2_contingency([[30, 10, 9], [10, 31, 1]]).pvalue
    assert significance.p_same_shares(first, second) == pytest.approx(expected)
    assert significance.p_same_shares(np.repeat([0, 1], [20, 5]), np.repeat([0, 1], [5, 20])) < 0.001
    assert significance.p_same_shares(np.zeros(20), np.zeros(30)) == 1
