"""95% intervals, and the simulated null of a perfectly calibrated model."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from llmcal.stats.batch import SEED
from llmcal.stats.metrics import Bins

Z_95 = 1.959963984540054
INTERVAL_DRAWS = 600
NULL_DRAWS = 4000

Interval = list[float]


def wilson(successes: np.ndarray | float, n: np.ndarray | float) -> np.ndarray:
    """(..., 2): Wilson's interval for a proportion."""
    centre = (successes + Z_95**2 / 2) / (n + Z_95**2)
    half = Z_95 * np.sqrt(np.maximum(successes * (n - successes), 0) / n + Z_95**2 / 4) / (n + Z_95**2)
    return np.stack([centre - half, centre + half], axis=-1).round(12).clip(0, 1)


def mean_interval(
    values: np.ndarray, low: float = -np.inf, high: float = np.inf, extra_variance: float = 0.0
) -> Interval | None:
    """Student's interval, each end moved out to Hall's (1992) where the values are skewed.

    Log-losses have a long right tail, on which the plain interval falls short.
    """
    n, mean = len(values), values.mean()
    if n < 2:
        return None
    spread = values.std(ddof=1)
    quantiles = stdtrit(n - 1, 0.975) * np.array([1, -1])
    skew = ((values - mean) ** 3).mean() / spread**3 / np.sqrt(n) if spread > 1e-12 else 0.0
    corrected = 3 / skew * (np.cbrt(1 + skew * (quantiles - skew / 6)) - 1) if abs(skew) > 1e-6 else quantiles
    widest = np.array([max(quantiles[0], corrected[0]), min(quantiles[1], corrected[1])])
    return (mean - widest * np.sqrt(spread**2 / n + extra_variance)).clip(low, high).tolist()


def auroc_interval(right: np.ndarray, wrong: np.ndarray) -> Interval | None:
    """DeLong's interval, on the logit scale, from the placements of right and wrong answers."""
    area = right.mean()
    if min(len(right), len(wrong)) < 2 or not 0 < area < 1:
        return None
    error = np.sqrt(right.var(ddof=1) / len(right) + wrong.var(ddof=1) / len(wrong)) / (area * (1 - area))
    return (1 / (1 + (1 - area) / area * np.exp(np.array([Z_95, -Z_95]) * error))).tolist()


def _simulated_gaps(bins: Bins, accuracy: np.ndarray, draws: int) -> np.ndarray:
    """(draws, bins): accuracy less confidence, where each bin's true accuracy is as given."""
    rng = np.random.default_rng(SEED)
    right = np.array(
        [rng.binomial(n, p, draws) for n, p in zip(bins.counts, accuracy.clip(0, 1), strict=True)]
    )
    return right.T / bins.counts - bins.confidence


@dataclass(frozen=True)
class Null:
    """How a perfectly calibrated model with these confidences would fare on as many questions."""

    floor: float  # its mean ECE
    p_ece: float  # the chance of an ECE as high as the observed one
    p_gap: float  # the chance of a mean gap, of either sign, as far out as the observed one


def calibrated_null(bins: Bins, draws: int = NULL_DRAWS) -> Null:
    gaps = _simulated_gaps(bins, bins.confidence, draws)
    errors, net = np.abs(gaps) @ bins.weights, gaps @ bins.weights
    observed = (bins.accuracy - bins.confidence) @ bins.weights

    def chance(as_extreme: np.ndarray) -> float:
        return float((as_extreme.sum() + 1) / (draws + 1))

    p_gap = 2 * min(chance(net >= observed - 1e-12), chance(net <= observed + 1e-12))
    return Null(float(errors.mean()), chance(errors >= bins.ece - 1e-12), min(p_gap, 1.0))


def ece_interval(bins: Bins) -> Interval:
    """The true ECEs under which the observed one would be no surprise, found by simulation.

    Noise only adds to ECE, and adds most where the true gaps lie in few bins. So the lower end supposes
    gaps shaped like the observed ones, and the upper end gaps that are spread like the noise.
    """
    gaps = bins.accuracy - bins.confidence
    smoothed = (bins.accuracy * bins.counts + 1) / (bins.counts + 2)
    noise = np.sqrt(smoothed * (1 - smoothed) / bins.counts)
    low = _inverted(bins, gaps, 0.975, 1.0)
    # Near a confidence of 1 there is room for a gap in one direction only.
    shapes = [np.where(gaps > 0, noise, -noise), -noise]
    reach = 4 + 2 * (np.abs(gaps) / noise).max()
    high = max(_inverted(bins, shape, 0.025, reach) for shape in shapes[: 1 + (gaps > 0).any()])
    return [min(low, bins.ece), max(high, bins.ece)]


def _inverted(bins: Bins, shape: np.ndarray, level: float, reach: float) -> float:
    """The true ECE, with gaps along `shape`, that puts the observed ECE at this quantile."""

    def truth(scale: float) -> np.ndarray:
        return (bins.confidence + scale * shape).clip(0, 1)

    def observed_is_higher(scale: float) -> bool:
        errors = np.abs(_simulated_gaps(bins, truth(scale), INTERVAL_DRAWS)) @ bins.weights
        return np.mean(errors < bins.ece + (1e-12 if level < 0.5 else -1e-12)) > level

    if not observed_is_higher(0):
        return 0.0
    low, high = 0.0, reach
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if observed_is_higher(middle) else (low, middle)
    return float(np.abs(truth(high if level < 0.5 else low) - bins.confidence) @ bins.weights)
