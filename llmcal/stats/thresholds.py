"""Thresholds with a guarantee: Learn then Test, its anytime-valid form for sheets, and split conformal."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil

import numpy as np
from scipy.special import bdtr, bdtrin

# Where the surest rows alone are judged, testing starts at each of these shares of them, with this share of
# delta. The early start serves a model that is good only at the very top, and the late one a model whose
# surest answers happen to meet a few wrong labels.
STARTS = {0.05: 0.05, 0.25: 0.9, 0.5: 0.05}
STEPS = 20  # where the loss may rise or fall as more is kept, the share kept grows in so many steps
BELOW_ALL = -1e9  # the threshold that keeps every row; a rank of -inf is never kept

WIDTHS = np.arange(2, 21) / 20  # of the strata of the anytime-valid test, as shares of the pool
# The tests start at each of these widths, with this share of delta. A random sheet has few rows in the narrow
# strata, so it needs wider starts.
SUREST_STARTS = {0.1: 0.2, 0.25: 0.8}
RANDOM_STARTS = {0.25: 0.5, 0.5: 0.5}
HALF_SPENT = 4  # a test has spent half of its level once this many errors are expected
HOPE, HOPE_WEIGHT = 0.25, 2.0  # before any label: a quarter of the error allowed, worth two expected errors


@dataclass(frozen=True)
class Tally:
    """How labelled rows bear on one guarantee, for a rule that keeps the rows from some rank up.

    `counted` and `lost` have the shape (2, n). Their first row says whether a row counts, and whether it is
    a loss, if it is not kept. Their second row says the same if it is kept.
    """

    ranks: np.ndarray
    counted: np.ndarray
    lost: np.ndarray
    bound: float  # on the share of losses among the rows that count

    def at(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the number of losses, and of rows that count, under each cut."""

        def total(flags: np.ndarray) -> np.ndarray:
            dropped, kept = (np.sort(self.ranks[one]) for one in flags)
            return np.searchsorted(dropped, cuts) + len(kept) - np.searchsorted(kept, cuts)

        return total(self.lost), total(self.counted)

    @property
    def is_selective(self) -> bool:
        """Only the rows that are kept count."""
        return not self.counted[0].any()

    @property
    def is_monotone(self) -> bool:
        """The same rows count under every cut, and keeping more can only add losses."""
        return not self.lost[0].any() and bool((self.counted[0] == self.counted[1]).all())

    @property
    def keepable(self) -> np.ndarray:
        return self.counted[1] & (self.ranks > -np.inf)


def learn_then_test(tallies: Sequence[Tally], delta: float) -> float | None:
    """The lowest cut at which every tally passes an exact binomial test, or None if there is none.

    This is Learn then Test (Angelopoulos, Bates, Candès, Jordan and Lei 2021). The ranks must not have been
    fitted on these labels. Cuts are tested from the surest down, by `fixed_sequence`. A cut's p-value is the
    highest of its tallies', so all the guarantees hold together with probability 1 - delta, and where the
    tallies count the same rows in several ways, the result is valid if any one way is the right one.
    """
    cuts, shares = _candidates(tallies, delta)
    p_values = np.max([bdtr(*tally.at(cuts), tally.bound) for tally in tallies], axis=0)
    passed = fixed_sequence(shares, delta, lambda place, level: p_values[place] <= level)
    return float(cuts[passed][-1]) if passed.any() else None


def fixed_sequence(shares: np.ndarray, delta: float, passes: Callable[[int, float], bool]) -> np.ndarray:
    """Which of some ordered tests pass. `passes` runs the test at one place, at one level.

    Each test adds its own share of delta to the level. A test that passes hands the level on to the next,
    and one that fails loses it. So each part of delta can be spent wrongly only on the first untrue claim
    that it meets, and together the tests spend delta once.
    """
    level, passed = 0.0, np.zeros(len(shares), bool)
    for place, share in enumerate(shares):
        level += share * delta
        passed[place] = level > 0 and passes(place, level)
        if not passed[place]:
            level = 0.0
    return passed


def _candidates(tallies: Sequence[Tally], delta: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the falling cuts to test, and the share of delta that each adds."""
    if selective := [tally for tally in tallies if tally.is_selective]:
        return _selective_candidates(selective[0], delta)
    if all(tally.is_monotone for tally in tallies):
        # A p-value changes only at a loss, so the cuts just above the losses stand for all cuts.
        losses = np.concatenate([tally.ranks[tally.lost[1] & tally.keepable] for tally in tallies])
        cuts = np.append(np.nextafter(np.unique(losses)[::-1], np.inf), BELOW_ALL)
    else:
        kept = np.arange(1, STEPS) / STEPS
        steps = np.quantile(tallies[0].ranks.clip(BELOW_ALL), 1 - kept, method="lower")
        cuts = np.concatenate([[np.inf], steps, [BELOW_ALL]])
    return cuts, (np.arange(len(cuts)) == 0).astype(float)


def _selective_candidates(tally: Tally, delta: float) -> tuple[np.ndarray, np.ndarray]:
    """Only those sizes are tested at which one more loss would pass: any between them is a harder test."""
    descending = np.sort(tally.ranks[tally.keepable])[::-1]
    if not (n := len(descending)):
        return np.zeros(0), np.zeros(0)
    first = []
    for start, share in STARTS.items():
        sizes = _smallest_sizes(n, tally.bound, share * delta)
        first.append(sizes[sizes >= start * n].min())
    later = _smallest_sizes(n, tally.bound, delta)
    sizes = np.concatenate([first, later[later > min(first)]])
    shares = np.pad(list(STARTS.values()), (0, len(sizes) - len(STARTS)))
    # Equal ranks are kept together, so several sizes may come to the same cut.
    negated, test = np.unique(-descending[sizes - 1], return_inverse=True)
    return np.where(-negated == descending[-1], BELOW_ALL, -negated), np.bincount(test, shares)


def _smallest_sizes(n: int, bound: float, level: float) -> np.ndarray:
    """For 0, 1, 2, … losses, the fewest rows among which they would pass; and n itself."""
    most = int(n * bound)
    losses = np.unique(np.linspace(0, most, min(most + 1, 1000)).astype(int))
    sizes = np.ceil(bdtrin(losses, level, bound)).astype(int)
    return np.append(sizes[sizes < n], n)


def is_reachable(tallies: Sequence[Tally], delta: float) -> bool:
    """Whether `learn_then_test` would find a cut on ever more labels, if the rates seen so far hold."""
    cuts, shares = _candidates(tallies, delta)
    is_within = np.ones(len(cuts), bool)
    for tally in tallies:
        losses, sizes = tally.at(cuts)
        is_within &= losses <= tally.bound * sizes
    return bool(fixed_sequence(shares, delta, lambda place, _: is_within[place]).any())


def growth_needed(tally: Tally, delta: float) -> float | None:
    """How many times as many labels would pass some test, if the rates seen so far hold."""
    if not tally.keepable.any():
        return None
    descending = np.sort(tally.ranks[tally.keepable])[::-1]
    places = np.ceil(np.linspace(min(STARTS), 1, 20) * len(descending)).astype(int) - 1
    losses, sizes = tally.at(descending[places])
    rates = (losses + 0.5 * tally.bound) / (sizes + 0.5)  # no loss in a few rows is not a rate of 0
    level = delta / 5  # errs on the side of too many, as the rates are themselves noisy
    for growth in 1.25 ** np.arange(1, 42):
        grown = (sizes * growth).astype(int)
        if (bdtr(np.round(grown * rates), grown, tally.bound) <= level)[rates < tally.bound].any():
            return float(growth)
    return None


def conformal_threshold(right: np.ndarray, coverage: float) -> float:
    """The split conformal cut on the probabilities of held-out right options. It is 0 if they are too few."""
    rank = ceil((len(right) + 1) * coverage - 1e-9)
    return float(np.sort(right)[::-1][rank - 1]) if rank <= len(right) else 0.0


@lru_cache(maxsize=64)
def boundary(max_error: float, level: float, length: int) -> np.ndarray:
    """The most errors that pass after 1, 2, … rows; -1 where none does.

    At a true error of `max_error` or more, the chance of ever passing is at most `level`. That chance is
    summed exactly, over the paths that have not passed yet.
    """
    unpassed = np.zeros(int(length * max_error) + 2)  # by their number of errors
    unpassed[0] = 1.0
    most, spent, allowed = -1, 0.0, []
    for rows in range(1, length + 1):
        unpassed = unpassed * (1 - max_error) + np.append(0, unpassed[:-1]) * max_error
        expected = rows * max_error
        spendable = level * expected / (expected + HALF_SPENT)
        while most + 1 < expected and spent + unpassed[most + 1] <= spendable:
            most += 1
            spent, unpassed[most] = spent + unpassed[most], 0.0
        allowed.append(most)
    return np.array(allowed)


def ever_passes(wrong: np.ndarray, max_error: float, level: float, delta: float) -> bool:
    length = max(2 ** len(wrong).bit_length(), 1024)  # few lengths, so that few boundaries are computed
    # A fixed sequence needs a pass at a part of delta to be a pass at all of it.
    allowed = np.minimum(*(boundary(max_error, round(one, 12), length) for one in (level, delta)))
    return bool((np.cumsum(wrong).round() <= allowed[: len(wrong)]).any())


@dataclass(frozen=True)
class Strata:
    """An anytime-valid test of a threshold: it holds at every look, so labelling may stop at any moment.

    A pool's rows stand in a random order. A stratum is the surest 10%, 15%, … of them, by a ranking that no
    label has shaped, and its rows in that order are a random sample of it, however far they are labelled.
    Each stratum has a sequential binomial test, and the strata are tested in a fixed sequence. Which rows get
    labelled next, and when that stops, can therefore depend on the labels so far.
    """

    pool: np.ndarray  # every row's rank; -inf for one that is never answered
    # The next three are in the order of the draw.
    ranks: np.ndarray
    wrong: np.ndarray  # 1 or 0; NaN where it is not labelled yet
    is_first: np.ndarray  # of the rows that hold its question
    starts: Mapping[float, float]

    @cached_property
    def cuts(self) -> np.ndarray:
        """The least rank in each stratum. Equal ranks are never split, so two strata may be the same."""
        descending = np.sort(self.pool[self.pool > -np.inf])[::-1]
        return np.append(descending[np.ceil(WIDTHS[:-1] * len(descending)).astype(int) - 1], BELOW_ALL)

    def labelled(self, cut: float) -> np.ndarray:
        """The places of a stratum's rows, up to the first that has no label."""
        places = np.flatnonzero(self.ranks >= cut)
        return places[: np.append(np.isnan(self.wrong[places]), True).argmax()]

    def passes(self, max_error: float, delta: float) -> np.ndarray:
        """Which strata pass. With repeats, one must pass over every row, and over each question once."""

        def stratum_passes(stratum: int, level: float) -> bool:
            places = self.labelled(self.cuts[stratum])
            counts = self.wrong[places], self.wrong[places[self.is_first[places]]]
            # An early pass is valid, but is not taken once the errors seen so far are too many.
            return all(
                ever_passes(one, max_error, level, delta) and one.mean() <= max_error for one in counts
            )

        shares = np.array([self.starts.get(width, 0) for width in WIDTHS])
        return fixed_sequence(shares, delta, stratum_passes)

    def threshold(self, max_error: float, delta: float) -> float | None:
        passed = self.passes(max_error, delta)
        return float(self.cuts[passed][-1]) if passed.any() else None

    def next_rows(
        self, count: int, waiting: np.ndarray, max_error: float, delta: float
    ) -> list[tuple[int, float]]:
        """The places to label next, each with its stratum's width. Those `waiting` are drawn already.

        It imagines that new labels err as often as earlier ones, and widens where that would earn a pass.
        """
        rates = np.array([self._rate(cut, max_error) for cut in self.cuts])
        expected = self.wrong.copy()
        expected[waiting & np.isnan(expected)] = max_error / 2
        chosen: list[tuple[int, float]] = []
        while len(chosen) < count and np.isnan(expected[self.ranks >= BELOW_ALL]).any():
            passed = replace(self, wrong=expected).passes(max_error, delta)
            stratum = self._next_stratum(passed, rates < max_error)
            while not len(places := np.flatnonzero(np.isnan(expected) & (self.ranks >= self.cuts[stratum]))):
                stratum += 1
            places = places[: min(count - len(chosen), max(1, count // 20))]
            expected[places] = rates[stratum]
            chosen += [(place, float(WIDTHS[stratum])) for place in places.tolist()]
        return chosen

    def _rate(self, cut: float, max_error: float) -> float:
        """A stratum's error so far, pulled toward a hopeful guess."""
        wrong = self.wrong[self.labelled(cut)]
        return float((wrong.sum() + HOPE * HOPE_WEIGHT) / (len(wrong) + HOPE_WEIGHT / max_error))

    def _next_stratum(self, passed: np.ndarray, is_promising: np.ndarray) -> int:
        """Go on from the widest that has passed. Until one has, take the wider start unless it looks poor."""
        narrow, wide = (int(np.searchsorted(WIDTHS, width)) for width in sorted(self.starts))
        following = int(np.flatnonzero(passed)[-1]) + 1 if passed.any() else narrow
        if following < wide and is_promising[wide]:
            return wide
        return min(following, len(WIDTHS) - 1)
