"""An anytime-valid test of a threshold: it holds at every look, so labelling may stop at any moment.

A pool's rows stand in a random order. A stratum is the surest 10%, 15%, … of them, by a ranking that no label
has shaped, and its rows in that order are a random sample of it, however far they are labelled. Each stratum
has a sequential binomial test, and the strata are tested in a fixed sequence. Which rows get labelled next,
and when that stops, can therefore depend on the labels so far.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from llmcal.stats.thresholds import BELOW_ALL, fixed_sequence

WIDTHS = np.arange(2, 21) / 20
# The tests start at each of these widths, with this share of delta. A random sheet has few rows in the narrow
# strata, so it needs wider starts.
SUREST_STARTS = {0.1: 0.2, 0.25: 0.8}
RANDOM_STARTS = {0.25: 0.5, 0.5: 0.5}
HALF_SPENT = 4  # a test has spent half of its level once this many errors are expected
HOPE, HOPE_WEIGHT = 0.25, 2.0  # before any label: a quarter of the error allowed, worth two expected errors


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
