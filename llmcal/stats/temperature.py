"""The calibration temperature: the T that minimises the log-loss of softmax(z / T).

The loss is convex in the sharpness b = 1 / T, so its slope rises, and crosses zero once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np

from llmcal.stats.batch import OptionBatch

LOWEST, HIGHEST = 1e-3, 1e3  # where T stops if the data set no limit
# The guard. Sharpening makes the rare confident error, which a small set may not hold, very costly. So
# T falls below 1 only as far as it would with so many more errors, spread evenly over the questions.
GUARD_ERRORS = 1.5
# Softening is the safe direction: a wide Gaussian prior on log T only keeps T finite at chance.
GUARD_SIGMA = 1.5
NOTABLE_CHANGE = 1.1  # the ratio to the plain fit from which we say that the guard acted
CHUNK_ELEMENTS = 2**16  # stays in the processor's cache
PILOT_QUESTIONS = 4000  # a much larger fit starts from the T of so many of its questions
UNDERFLOW = -700  # exp is many times slower below this
CHI2_95 = 3.841458820694124


class Likelihood:
    """The summed log-loss of some questions, as a function of the sharpness."""

    def __init__(self, logp: np.ndarray, labels: np.ndarray) -> None:
        self.logp, self.labels = logp, labels
        gaps = logp - logp.max(axis=1, keepdims=True)  # (n, K) below the top option
        lowest = float(gaps.min())
        self.present = None if lowest > -np.inf else gaps > -np.inf
        self.gaps = gaps if self.present is None else np.where(self.present, gaps, 0)
        self.truth = gaps[np.arange(len(labels)), labels]
        self.truth_total = float(self.truth.sum())
        self.widest = lowest if self.present is None else float(self.gaps.min())
        self.highest = max(HIGHEST, -10 * float(self.gaps.mean()))  # logits can be on any scale

    @classmethod
    def of(cls, batch: OptionBatch) -> "Likelihood":
        batch = batch.on_topic()
        return cls(batch.logp, batch.labels)

    def losses(self, sharpness: float) -> np.ndarray:
        """(n,)"""
        totals = np.concatenate([weights.sum(axis=1) for weights, _ in self._chunks(sharpness)])
        return np.log(totals) - sharpness * self.truth

    def loss(self, sharpness: float) -> float:
        return float(self.losses(sharpness).sum())

    def slope(self, sharpness: float) -> float:
        means = sum(
            (np.vecdot(weights, gaps) / weights.sum(axis=1)).sum()
            for weights, gaps in self._chunks(sharpness)
        )
        return float(means - self.truth_total)

    def spreads(self, sharpness: float) -> tuple[float, float]:
        """The variance of the slope as the data show it, and as the model expects it."""
        means, expected = [], 0.0
        for weights, gaps in self._chunks(sharpness):
            weights /= weights.sum(axis=1, keepdims=True)
            mean = (weights * gaps).sum(axis=1)
            means.append(mean)
            expected += (weights * gaps**2).sum() - (mean**2).sum()
        return float(((np.concatenate(means) - self.truth) ** 2).sum()), max(float(expected), 1e-12)

    @cached_property
    def mean_margin(self) -> float:
        """How far, on average, the runner-up lies below the top option."""
        gaps = self.gaps if self.present is None else np.where(self.present, self.gaps, -np.inf)
        runners_up = [np.partition(gaps[part], -2, axis=1)[:, -2] for part in self._parts()]
        return float(-np.concatenate(runners_up).mean())

    def unbounded_end(self, interval: list[float]) -> Literal["below", "above"] | None:
        """The side on which the data put no limit on T."""
        if interval[1] >= self.highest / 1.001:
            return "above"
        return "below" if interval[0] <= LOWEST * 1.001 else None

    def _parts(self) -> Iterator[slice]:
        n, options = self.gaps.shape
        step = max(1, CHUNK_ELEMENTS // options)
        return (slice(start, start + step) for start in range(0, n, step))

    def _chunks(self, sharpness: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The options' unnormalised probabilities and their gaps, some questions at a time."""
        for part in self._parts():
            weights = sharpness * self.gaps[part]
            if sharpness * self.widest < UNDERFLOW:
                np.maximum(weights, UNDERFLOW, out=weights)
            np.exp(weights, out=weights)
            if self.present is not None:
                weights *= self.present[part]
            yield weights, self.gaps[part]


def fit_temperature(likelihood: Likelihood, guard: bool = True) -> float:
    slope = cache(likelihood.slope)
    if likelihood.widest == 0:  # all options tie
        return 1.0
    if not guard and likelihood.truth_total == 0:
        return LOWEST  # every answer is right: the loss falls for ever
    overconfident = slope(1.0) > 0
    extra_slope = GUARD_ERRORS * likelihood.mean_margin if guard and not overconfident else 0.0
    if not overconfident and slope(1.0) + extra_slope >= 0:
        return 1.0
    prior = GUARD_SIGMA**-2 if guard and overconfident else 0.0

    def penalised_slope(sharpness: float) -> float:
        return slope(sharpness) + extra_slope + prior * np.log(sharpness) / sharpness

    low, high = (1 / likelihood.highest, 1.0) if overconfident else (1.0, 1 / LOWEST)
    return 1 / _crossing(penalised_slope, low, high, start=1 / _pilot(likelihood))


def best_sharpness(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """1 / T, and the loss at it."""
    likelihood = Likelihood(logits, labels)
    sharpness = 1 / fit_temperature(likelihood)
    return sharpness, likelihood.loss(sharpness)


def _pilot(likelihood: Likelihood) -> float:
    step = len(likelihood.labels) // PILOT_QUESTIONS
    if step < 4:
        return 1.0
    return fit_temperature(Likelihood(likelihood.logp[::step], likelihood.labels[::step]))


def _crossing(rising: Callable[[float], float], low: float, high: float, start: float) -> float:
    """Where a rising function crosses zero; else the nearer end. The bracket grows from `start`."""
    from scipy.optimize import brentq

    rising = cache(rising)
    near = min(max(start, low), high)
    upward, factor = rising(near) < 0, 1.05
    while True:
        far = min(near * factor, high) if upward else max(near / factor, low)
        if far == near:
            return near
        if (rising(far) < 0) != upward:
            # SciPy keeps its function in a reference cycle. As an argument, ours is freed with its arrays.
            return float(brentq(lambda x, f: f(x), near, far, args=(rising,), xtol=1e-30, rtol=1e-6))
        near, factor = far, factor**3


def temperature_interval(likelihood: Likelihood, plain: float, fitted: float) -> list[float]:
    """A 95% likelihood-ratio interval, widened where the data vary more than the model allows.

    An end at LOWEST, or at the likelihood's `highest`, is no limit at all.
    """
    best = 1 / plain
    seen, expected = likelihood.spreads(best)
    allowance = CHI2_95 * max(1.0, seen / expected)
    ceiling = likelihood.loss(best) + allowance / 2
    reach = np.sqrt(allowance / expected)

    def excess(sharpness: float) -> float:
        return likelihood.loss(sharpness) - ceiling

    sharpest = _crossing(excess, best, 1 / LOWEST, start=best + reach)
    softest = _crossing(lambda b: -excess(b), 1 / likelihood.highest, best, start=best - reach)
    return [min(1 / sharpest, fitted), max(1 / softest, fitted)]


@dataclass(frozen=True)
class TemperatureFit:
    value: float
    plain: float  # by maximum likelihood alone
    all_right: bool  # so the data put no lower limit on T
    at_chance: bool  # so they put no upper limit on it

    @property
    def guard_acted(self) -> bool:
        return max(self.value / self.plain, self.plain / self.value) > NOTABLE_CHANGE


def both_fits(likelihood: Likelihood, fitted: float | None = None) -> TemperatureFit:
    """The plain fit, beside the guarded one or beside a T that is `fitted` already."""
    plain = fit_temperature(likelihood, guard=False)
    return TemperatureFit(
        fit_temperature(likelihood) if fitted is None else fitted,
        plain,
        all_right=plain <= LOWEST * 1.001 and likelihood.truth_total == 0,
        at_chance=plain >= likelihood.highest / 1.001,
    )
