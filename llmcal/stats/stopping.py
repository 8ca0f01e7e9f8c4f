"""When enough questions have been drawn to know the calibration temperature.

The rule looks only at the interval's width, never at where it lies. As with Chow and Robbins's fixed-width
intervals, the coverage then survives the stopping.
"""

from typing import NamedTuple

import numpy as np

from llmcal.stats.temperature import Likelihood, both_fits, temperature_interval

FIRST_LOOK = 300
GIVE_UP_FROM = 600  # with T still unbounded here, it would take about a hundred times as many
LEAST_GROWTH, MOST_GROWTH = 1.1, 3.0  # each look computes every task's shots again, so looks are few


class Look(NamedTuple):
    calibration_temperature: float
    interval: list[float]
    known: bool
    hopeless: bool
    growth: float  # how many times as many questions to have at the next look


def look(logp: np.ndarray, labels: np.ndarray, within: float) -> Look:
    likelihood = Likelihood(logp, labels)
    fit = both_fits(likelihood)
    low, high = temperature_interval(likelihood, fit.plain, fit.value)
    reach = max(high / fit.value - 1, 1 - low / fit.value)
    unbounded = likelihood.unbounded_end([low, high]) is not None
    growth = float(np.clip((np.log(high / low) / 2 / np.log1p(within)) ** 2, LEAST_GROWTH, MOST_GROWTH))
    return Look(
        fit.value,
        [low, high],
        reach <= within and not unbounded,
        unbounded and len(labels) >= GIVE_UP_FROM,
        growth,
    )
