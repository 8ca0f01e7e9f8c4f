"""Whether a rate or an ECE is still within its bound, and how far the traffic has drifted."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from llmcal.stats.intervals import Interval, clopper_pearson, ece_interval
from llmcal.stats.metrics import Bins

MOST_GROWTH = 1000
CUT_POINTS = 40


class Tested(NamedTuple):
    n: int
    value: float | None
    interval: Interval
    bound: float
    margin: float
    broken: bool = False  # the whole interval lies beyond the bound
    holds: bool = False  # it lies within the bound and the margin
    growth: float | None = None  # if neither: how many times as many labels would tell, at this value


def rate_within(failures: float, n: int, bound: float, margin: float, tail: float) -> Tested:
    if not n:
        return Tested(0, None, [0.0, 1.0], bound, margin)

    def interval(growth: float) -> Interval:
        return clopper_pearson(failures * growth, n * growth, tail)

    return _tested(n, failures / n, interval, bound, margin)


def ece_within(bins: Bins, bound: float, margin: float, tail: float) -> Tested:
    low, high = ece_interval(bins, tail)
    middle = (low + high) / 2

    def interval(growth: float) -> Interval:
        return [middle - (middle - low) / np.sqrt(growth), middle + (high - middle) / np.sqrt(growth)]

    return _tested(int(bins.counts.sum()), bins.ece, interval, bound, margin)


def conformal_miss_rate(coverage: float, n: int, tail: float) -> float:
    """The most that one calibrator's sets may miss. Coverage is guaranteed on average over calibrators."""
    rank = ceil((n + 1) * coverage - 1e-9)
    return 1 - coverage if rank > n else max(1 - coverage, 1 - float(betaincinv(rank, n + 1 - rank, tail)))


def _tested(
    n: int, value: float, interval: Callable[[float], Interval], bound: float, margin: float
) -> Tested:
    def outcome(growth: float) -> tuple[bool, bool]:
        low, high = interval(growth)
        return bool(low > bound), bool(low <= bound and high <= bound + margin)

    broken, holds = outcome(1)
    growths = () if broken or holds else np.geomspace(1.1, MOST_GROWTH, 70)
    enough = next((float(growth) for growth in growths if any(outcome(growth))), None)
    return Tested(n, value, [float(end) for end in interval(1)], bound, margin, broken, holds, enough)


@dataclass(frozen=True)
class Reference:
    """The distribution of some answers, against which later ones are held. It contains no text."""

    n: int
    cuts: list[float]  # on confidence
    below: list[float]  # the share of answers under each cut
    answers: list[float] | None  # each option's share of the answers
    abstained: float | None

    def __post_init__(self) -> None:
        if not 0 < len(self.cuts) == len(self.below) or self.n < 1:
            raise ValueError("there must be as many cuts as shares, and at least one question")
        if not all(0 <= share <= 1 for share in [*self.below, *(self.answers or ()), self.abstained or 0]):
            raise ValueError("a share must lie from 0 to 1")


class Shift(NamedTuple):
    before: float
    now: float
    at_least: float  # the least that the true shares differ by, allowing for noise on both sides


def reference(
    confidence: np.ndarray, answers: np.ndarray | None, options: int, abstained: float | None, n: int
) -> Reference:
    """`n` is how many distinct questions the rows are."""
    # Just under a value, so that rounding cannot move its ties across the cut.
    cuts = np.unique(np.quantile(confidence, np.linspace(0, 1, CUT_POINTS + 1), method="lower")) - 1e-9
    cuts = np.append(cuts, cuts[-1] + 2e-9)
    return Reference(
        n,
        cuts.tolist(),
        (np.searchsorted(np.sort(confidence), cuts) / len(confidence)).tolist(),
        None if answers is None else (np.bincount(answers, minlength=options) / len(answers)).tolist(),
        abstained,
    )


def largest_shift(
    before: np.ndarray, now: np.ndarray, sizes: tuple[float, float], level: float
) -> tuple[int, Shift]:
    """Where two lists of shares differ most.

    Hoeffding's bound gives the noise of one share. Smirnov's for a whole cumulative curve is the same, so
    one curve needs one `level`, and unrelated shares must divide it.
    """
    noise = np.sqrt(np.log(2 / level) / 2 * (1 / sizes[0] + 1 / sizes[1]))
    place = int(np.argmax(np.abs(now - before)))
    gap = abs(now[place] - before[place])
    return place, Shift(float(before[place]), float(now[place]), float(max(gap - noise, 0)))
