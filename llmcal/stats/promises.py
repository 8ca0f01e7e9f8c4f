"""Whether a rate, or an ECE, is still within what was promised."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from llmcal.stats.intervals import Interval, clopper_pearson, ece_interval
from llmcal.stats.metrics import Bins

MOST_GROWTH = 1000


class Tested(NamedTuple):
    n: int
    value: float | None
    interval: Interval
    broken: bool  # the whole interval lies beyond the promise
    holds: bool  # it lies within the promise and the margin
    growth: float | None  # if neither: how many times as many labels would tell, were the value to stay


def rate_within(failures: float, n: int, promise: float, margin: float, tail: float) -> Tested:
    if not n:
        return Tested(0, None, [0.0, 1.0], False, False, None)
    return _tested(
        n, failures / n, lambda growth: clopper_pearson(failures * growth, n * growth, tail), promise, margin
    )


def ece_within(bins: Bins, promise: float, margin: float, tail: float) -> Tested:
    low, high = ece_interval(bins, tail)
    middle = (low + high) / 2

    def interval(growth: float) -> Interval:
        return [middle - (middle - low) / np.sqrt(growth), middle + (high - middle) / np.sqrt(growth)]

    return _tested(int(bins.counts.sum()), bins.ece, interval, promise, margin)


def conformal_miss_rate(coverage: float, n: int, tail: float) -> float:
    """The most that one calibrator's sets may miss. The coverage is promised on average over calibrators."""
    rank = ceil((n + 1) * coverage - 1e-9)
    return 1 - coverage if rank > n else max(1 - coverage, 1 - float(betaincinv(rank, n + 1 - rank, tail)))


def _tested(
    n: int, value: float, interval: Callable[[float], Interval], promise: float, margin: float
) -> Tested:
    def outcome(growth: float) -> tuple[bool, bool]:
        low, high = interval(growth)
        return bool(low > promise), bool(low <= promise and high <= promise + margin)

    broken, holds = outcome(1)
    growths = () if broken or holds else np.geomspace(1.1, MOST_GROWTH, 70)
    enough = next((float(growth) for growth in growths if any(outcome(growth))), None)
    return Tested(n, value, [float(end) for end in interval(1)], broken, holds, enough)
