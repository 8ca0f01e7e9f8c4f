"""Confidence intervals. They are at 95%, unless `tail` gives the chance that each end is wrong."""

import numpy as np
from scipy.special import betaincinv, stdtrit

from llmcal.stats.batch import SEED, Batch
from llmcal.stats.metrics import Bins, bin_indexes

Z_95 = 1.959963984540054
INTERVAL_DRAWS = 600
NULL_DRAWS = 4000
BOOTSTRAP_DRAWS = 200

Interval = list[float]


def wilson(successes: np.ndarray | float, n: np.ndarray | float) -> np.ndarray:
    """(..., 2): Wilson's interval for a proportion. SciPy's takes neither arrays nor fractional counts."""
    centre = (successes + Z_95**2 / 2) / (n + Z_95**2)
    half = Z_95 * np.sqrt(np.maximum(successes * (n - successes), 0) / n + Z_95**2 / 4) / (n + Z_95**2)
    return np.stack([centre - half, centre + half], axis=-1).round(12).clip(0, 1)


def clopper_pearson(successes: float, n: float, tail: float) -> Interval:
    """The exact interval for a proportion."""
    low = betaincinv(successes, n - successes + 1, tail) if successes > 0 else 0.0
    high = betaincinv(successes + 1, n - successes, 1 - tail) if successes < n else 1.0
    return [float(low), float(high)]


def widened(interval: Interval | None, value: float) -> Interval | None:
    """Widens an interval from the distinct questions, so that it holds a metric of all the rows."""
    return [min(interval[0], value), max(interval[1], value)] if interval else None


def mean_interval(
    values: np.ndarray,
    low: float = -np.inf,
    high: float = np.inf,
    extra_variance: float = 0.0,
    tail: float = 0.025,
) -> Interval | None:
    """Student's interval, each end moved out to Hall's (1992) where the values are skewed.

    Log-losses have a long right tail, on which the plain interval falls short.
    """
    n, mean = len(values), values.mean()
    if n < 2:
        return None
    spread = values.std(ddof=1)
    quantiles = stdtrit(n - 1, 1 - tail) * np.array([1, -1])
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
    right = [rng.binomial(n, p, draws) for n, p in zip(bins.counts, accuracy.clip(0, 1), strict=True)]
    return np.transpose(right) / bins.counts - bins.confidence


def ece_floor(bins: Bins) -> float:
    """The mean ECE of a perfectly calibrated model with these confidences, on as many questions."""
    return float((np.abs(_simulated_gaps(bins, bins.confidence, NULL_DRAWS)) @ bins.weights).mean())


def ece_interval(bins: Bins, tail: float = 0.025) -> Interval:
    """The true ECEs under which the observed one would be no surprise, found by simulation.

    Noise only adds to ECE, and adds most where the true gaps lie in few bins. So the lower end supposes
    gaps shaped like the observed ones, and the upper end gaps that are spread like the noise. An ECE below
    the noise floor is luck, which rules out no more than the floor itself would.
    """
    gaps = bins.accuracy - bins.confidence
    smoothed = (bins.accuracy * bins.counts + 1) / (bins.counts + 2)
    noise = np.sqrt(smoothed * (1 - smoothed) / bins.counts)
    low = _inverted(bins, bins.ece, gaps, 1 - tail, 1.0)
    # Near a confidence of 1 there is room for a gap in one direction only.
    shapes = [np.where(gaps > 0, noise, -noise)]
    if (gaps > 0).any():
        shapes.append(-noise)
    reach = 4 + 2 * (np.abs(gaps) / noise).max()
    at_least_floor = max(bins.ece, ece_floor(bins))
    high = max(_inverted(bins, at_least_floor, shape, tail, reach) for shape in shapes)
    return [min(low, bins.ece), max(high, bins.ece)]


def _inverted(bins: Bins, observed: float, shape: np.ndarray, level: float, reach: float) -> float:
    """The true ECE, with gaps along `shape`, that puts the observed ECE at this quantile."""
    draws = min(round(INTERVAL_DRAWS * 0.025 / min(level, 1 - level)), 20_000)

    def truth(scale: float) -> np.ndarray:
        return (bins.confidence + scale * shape).clip(0, 1)

    def observed_is_higher(scale: float) -> bool:
        errors = np.abs(_simulated_gaps(bins, truth(scale), draws)) @ bins.weights
        return np.mean(errors < observed + (1e-12 if level < 0.5 else -1e-12)) > level

    if not observed_is_higher(0):
        return 0.0
    low, high = 0.0, reach
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (middle, high) if observed_is_higher(middle) else (low, middle)
    return float(np.abs(truth(high if level < 0.5 else low) - bins.confidence) @ bins.weights)


def ece_difference(first: Batch, second: Batch, bins: int, binning: str) -> tuple[float, Interval]:
    """The second's ECE less the first's, on the same questions, with a paired bootstrap's interval."""
    n, rng = len(first), np.random.default_rng(SEED)
    sides = [
        (bin_indexes(batch.confidence, bins, binning), batch.correct - batch.confidence)
        for batch in (first, second)
    ]

    def difference(weights: np.ndarray) -> float:
        before, after = (np.abs(np.bincount(index, weights * gaps)).sum() / n for index, gaps in sides)
        return float(after - before)

    observed = difference(np.ones(n))
    draws = [difference(np.bincount(rng.integers(n, size=n), minlength=n)) for _ in range(BOOTSTRAP_DRAWS)]
    # Noise adds more to a small ECE than to a large one. The resamples show by how much, which widens it.
    reach = Z_95 * np.std(draws) + abs(np.mean(draws) - observed)
    return observed, [observed - reach, observed + reach]


def prediction_powered(
    truth: np.ndarray, predicted: np.ndarray, others: np.ndarray, distinct: float = 1.0
) -> tuple[float, Interval]:
    """The share of ones in a whole, from a random sample's `truth` and a prediction for every row.

    This is PPI++ (Angelopoulos, Duchi and Zrnic 2023): the sample's mean, moved by as much as its predictions
    differ from the others', times the weight that gives the least variance. The interval is Wilson's at the
    effective number of labels, as Wald's falls short near 0 and 1. Only the `distinct` share of the
    sample counts in that number, as the rest repeat a question.
    """
    n, spread = len(truth), np.concatenate([predicted, others]).var()
    covariance = np.mean((truth - truth.mean()) * (predicted - predicted.mean()))
    weight = 0.0
    if spread > 1e-12:
        weight = max(covariance / (max(spread, predicted.var()) * (1 + n / len(others))), 0)
    value = float(np.clip(truth.mean() + weight * (others.mean() - predicted.mean()), 0, 1))
    # One more error allows for a judge that happens to make none in the sample.
    residual = (np.var(truth - weight * predicted) * n + 1) / max(n - 2, 1)
    variance = residual / n + weight**2 * others.var() / len(others)
    effective = distinct * max(value * (1 - value) / variance, n)
    return value, wilson(value * effective, effective).tolist()
