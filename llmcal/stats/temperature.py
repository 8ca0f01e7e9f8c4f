"""The calibration temperature: the T that minimises the log-loss of softmax(z / T).

The loss is convex in the sharpness b = 1 / T, so its slope has one root, which Newton's method finds
inside a bracket.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from llmcal.stats.batch import Sample

LOWEST, HIGHEST = 1e-3, 1e3  # where T stops if the data set no limit
# The guard. Sharpening makes the rare confident error, which a small set may not hold, very costly. So
# T falls below 1 only as far as it would with so many more errors, spread evenly over the questions.
GUARD_ERRORS = 1.5
# Softening is the safe direction: a wide Gaussian prior on log T only keeps T finite at chance.
GUARD_SIGMA = 1.5
NOTABLE_CHANGE = 1.1  # the ratio to the plain fit from which we say that the guard acted
CHUNK_ELEMENTS = 2**16  # stays in the processor's cache
UNDERFLOW = -700  # exp is many times slower below this
CHI2_95 = 3.841458820694124


class Likelihood:
    """The summed log-loss of a sample, as a function of the sharpness."""

    def __init__(self, sample: Sample) -> None:
        gaps = np.ascontiguousarray(sample.logp.T)  # (K, n)
        gaps = gaps - gaps.max(axis=0)
        self.present = None if (finite := gaps > -np.inf).all() else finite
        self.gaps = gaps if self.present is None else np.where(finite, gaps, 0)
        self.truth = gaps[sample.labels, np.arange(len(sample))]
        self.truth_total = float(self.truth.sum())
        self.widest = float(self.gaps.min())
        self.highest = max(HIGHEST, -10 * float(self.gaps.mean()))  # logits can be on any scale

    def moments(self, sharpness: float) -> np.ndarray:
        """(3, n): each question's normaliser, and the mean and the variance of its logit."""
        return np.hstack(list(self._chunk_moments(sharpness)))

    def _chunk_moments(self, sharpness: float) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        options, n = self.gaps.shape
        for start in range(0, n, step := max(1, CHUNK_ELEMENTS // options)):
            part = slice(start, start + step)
            gaps = self.gaps[:, part]
            weights = sharpness * gaps
            if sharpness * self.widest < UNDERFLOW:
                np.maximum(weights, UNDERFLOW, out=weights)
            np.exp(weights, out=weights)
            if self.present is not None:
                weights *= self.present[:, part]
            total = weights.sum(axis=0)
            weights *= gaps
            mean = weights.sum(axis=0) / total
            weights *= gaps
            yield total, mean, weights.sum(axis=0) / total - mean**2

    def loss(self, sharpness: float) -> float:
        normalisers = sum(np.log(total).sum() for total, _, _ in self._chunk_moments(sharpness))
        return float(normalisers - sharpness * self.truth_total)

    def slope(self, sharpness: float) -> tuple[float, float]:
        """The first and second derivatives."""
        first, second = -self.truth_total, 0.0
        for _, mean, variance in self._chunk_moments(sharpness):
            first, second = first + float(mean.sum()), second + float(variance.sum())
        return first, second

    def mean_margin(self) -> float:
        """How far, on average, the runner-up lies below the top option."""
        top, second = np.full((2, self.gaps.shape[1]), -np.inf)
        for gaps in self.gaps if self.present is None else np.where(self.present, self.gaps, -np.inf):
            np.maximum(second, np.minimum(top, gaps), out=second)
            np.maximum(top, gaps, out=top)
        return float(-second.mean())


def fit_temperature(likelihood: Likelihood, guard: bool = True, start: float = 1.0) -> float:
    low, high = 1 / likelihood.highest, 1 / LOWEST
    slope, curvature = likelihood.slope(1.0)
    if curvature == 0 and slope == 0:  # all options tie
        return 1.0
    if not guard and likelihood.truth_total == 0:
        return LOWEST  # every answer is right: the loss falls for ever
    extra_slope = GUARD_ERRORS * likelihood.mean_margin() if guard and slope < 0 else 0.0
    if slope <= 0 <= slope + extra_slope:
        return 1.0
    prior = GUARD_SIGMA**-2 if guard and slope > 0 else 0.0

    def penalised(b: float) -> tuple[float, float]:
        first, second = (slope, curvature) if b == 1 else likelihood.slope(b)
        return first + extra_slope + prior * np.log(b) / b, second + prior * (1 - np.log(b)) / b**2

    return 1 / _root(penalised, *((low, 1.0) if slope > 0 else (1.0, high)), 1 / start)


def _root(function: Callable[[float], tuple[float, float]], low: float, high: float, start: float) -> float:
    """Where a rising function, given with its derivative, crosses zero; else the nearer end."""
    x = min(max(start, low), high)
    for _ in range(200):
        value, derivative = function(x)
        low, high = (x, high) if value < 0 else (low, x)
        step = value / derivative if derivative > 1e-200 else np.inf
        # Newton's error is about the square of its last step.
        if abs(step) < 1e-5 * x and low <= x - step <= high:
            return float(x - step)
        if high / low < 1 + 1e-10:
            break
        x = x - step if low < x - step < high else np.sqrt(low * high)
    return float(x)


def temperature_interval(likelihood: Likelihood, plain: float, fitted: float) -> list[float]:
    """A 95% likelihood-ratio interval, widened where the data vary more than the model allows."""
    _, mean, variance = likelihood.moments(1 / plain)
    inflation = max(1.0, ((mean - likelihood.truth) ** 2).sum() / max(variance.sum(), 1e-12))
    ceiling = likelihood.loss(1 / plain) + CHI2_95 * inflation / 2
    reach = np.sqrt(CHI2_95 * inflation / max(variance.sum(), 1e-12))

    def edge(limit: float, sign: int) -> float:
        if likelihood.loss(1 / limit) <= ceiling:
            return limit

        def excess(b: float) -> tuple[float, float]:
            return sign * (likelihood.loss(b) - ceiling), sign * likelihood.slope(b)[0]

        low, high = sorted([1 / plain, 1 / limit])
        return 1 / _root(excess, low, high, 1 / plain + sign * reach)

    return [min(edge(LOWEST, 1), fitted), max(edge(likelihood.highest, -1), fitted)]


@dataclass(frozen=True)
class TemperatureFit:
    value: float
    plain: float  # by maximum likelihood alone
    notes: list[str]

    @property
    def guard_acted(self) -> bool:
        return max(self.value / self.plain, self.plain / self.value) > NOTABLE_CHANGE


def explained_fit(likelihood: Likelihood, guard: bool) -> TemperatureFit:
    value = fit_temperature(likelihood, guard)
    fit = TemperatureFit(value, fit_temperature(likelihood, False, value) if guard else value, [])
    if fit.plain <= LOWEST * 1.001 and likelihood.truth_total == 0:
        fit.notes.append(
            f"every answer is right, so the data put no lower limit on T; it stops at {value:.3g}"
        )
    elif fit.plain >= likelihood.highest / 1.001:
        fit.notes.append(
            f"the scores do no better than chance, so T has no upper limit; it stops at {value:.3g}"
        )
    elif fit.guard_acted:
        fit.notes.append(
            f"the guard holds T at {value:.3g}: the questions are too few for the plain fit, {fit.plain:.3g}"
        )
    return fit
