"""The calibration temperature: the T that minimises the log-loss of softmax(z / T), and its interval.

The loss is convex in the inverse temperature, beta = 1 / T, so its slope rises, and crosses zero once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

from llmcal.stats.batch import OptionBatch

LOWEST, HIGHEST = 1e-3, 1e3  # where T stops if the data set no limit
# The guard. Sharpening makes the rare confident error, which a small set may not hold, very costly. So
# T falls below 1 only as far as it would with this many more errors, spread evenly over the questions.
GUARD_ERRORS = 1.5
# Softening is the safe direction: a wide Gaussian prior on log T only keeps T finite at chance.
GUARD_SIGMA = 1.5
NOTABLE_CHANGE = 1.1  # the ratio to the plain fit from which we say that the guard acted
CHUNK_ELEMENTS = 2**16  # stays in the processor's cache
PILOT_QUESTIONS = 4000  # a much larger fit starts from the T of this many of its questions
UNDERFLOW = -700  # exp is many times slower below this
CHI2_95 = 3.841458820694124
FIRST_LOOK = 300  # the questions that are scored before a run may stop early
GIVE_UP_FROM = 600  # if T is still unbounded here, it would take about a hundred times as many
LEAST_GROWTH, MOST_GROWTH = 1.1, 3.0  # each look computes every task's shots again, so looks are few

# Offsets of a group's log T from the pooled one. Its loss is computed at the knots, and then interpolated.
KNOTS = np.linspace(-5, 5, 21)
OFFSETS = np.linspace(-5, 5, 2001)
WIDTHS = np.geomspace(0.02, 2.5, 40)  # of the prior, beside a width of 0


class Likelihood:
    """The summed log-loss of some questions, as a function of the inverse temperature, beta."""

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

    def losses(self, beta: float) -> np.ndarray:
        """(n,): the log-loss of each question."""
        totals = np.concatenate([weights.sum(axis=1) for weights, _ in self._chunks(beta)])
        return np.log(totals) - beta * self.truth

    def loss(self, beta: float) -> float:
        return float(self.losses(beta).sum())

    def slope(self, beta: float) -> float:
        means = sum(
            (np.vecdot(weights, gaps) / weights.sum(axis=1)).sum() for weights, gaps in self._chunks(beta)
        )
        return float(means - self.truth_total)

    def spreads(self, beta: float) -> tuple[float, float]:
        """The variance of the slope as the data show it, and as the model expects it."""
        means, expected = [], 0.0
        for weights, gaps in self._chunks(beta):
            weights /= weights.sum(axis=1, keepdims=True)
            mean = (weights * gaps).sum(axis=1)
            means.append(mean)
            expected += (weights * gaps**2).sum() - (mean**2).sum()
        return float(((np.concatenate(means) - self.truth) ** 2).sum()), max(float(expected), 1e-12)

    @cached_property
    def margins(self) -> np.ndarray:
        """(n,): how far the runner-up lies below the top option."""
        gaps = self.gaps if self.present is None else np.where(self.present, self.gaps, -np.inf)
        runners_up = [np.partition(gaps[part], -2, axis=1)[:, -2] for part in self._parts()]
        return -np.concatenate(runners_up)

    def unbounded_end(self, interval: list[float]) -> Literal["below", "above"] | None:
        """The side on which the data put no limit on T."""
        if interval[1] >= self.highest / 1.001:
            return "above"
        return "below" if interval[0] <= LOWEST * 1.001 else None

    def _parts(self) -> Iterator[slice]:
        n, options = self.gaps.shape
        step = max(1, CHUNK_ELEMENTS // options)
        return (slice(start, start + step) for start in range(0, n, step))

    def _chunks(self, beta: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The options' unnormalised probabilities and their gaps, some questions at a time."""
        for part in self._parts():
            weights = beta * self.gaps[part]
            if beta * self.widest < UNDERFLOW:
                np.maximum(weights, UNDERFLOW, out=weights)
            np.exp(weights, out=weights)
            if self.present is not None:
                weights *= self.present[part]
            yield weights, self.gaps[part]


def fit_temperature(likelihood: Likelihood, guard: bool = True) -> float:
    """Without the guard, this is the plain maximum-likelihood fit."""
    slope = cache(likelihood.slope)
    if likelihood.widest == 0:  # all options tie
        return 1.0
    if not guard and likelihood.truth_total == 0:
        return LOWEST  # every answer is right: the loss falls for ever
    overconfident = slope(1.0) > 0
    extra_slope = GUARD_ERRORS * float(likelihood.margins.mean()) if guard and not overconfident else 0.0
    if not overconfident and slope(1.0) + extra_slope >= 0:
        return 1.0
    prior = GUARD_SIGMA**-2 if guard and overconfident else 0.0

    def penalised_slope(beta: float) -> float:
        return slope(beta) + extra_slope + prior * np.log(beta) / beta

    low, high = (1 / likelihood.highest, 1.0) if overconfident else (1.0, 1 / LOWEST)
    step = len(likelihood.labels) // PILOT_QUESTIONS
    pilot = 1.0
    if step >= 4:
        pilot = fit_temperature(Likelihood(likelihood.logp[::step], likelihood.labels[::step]))
    return 1 / _crossing(penalised_slope, low, high, start=1 / pilot)


def fit_inverse_temperature(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns the guarded fit of 1 / T, and the summed log-loss at it."""
    likelihood = Likelihood(logits, labels)
    beta = 1 / fit_temperature(likelihood)
    return beta, likelihood.loss(beta)


def _crossing(rising: Callable[[float], float], low: float, high: float, start: float) -> float:
    """Where a rising function crosses zero, or else the nearer end. The search widens from `start`."""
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

    def excess(beta: float) -> float:
        return likelihood.loss(beta) - ceiling

    sharpest = _crossing(excess, best, 1 / LOWEST, start=best + reach)
    softest = _crossing(lambda beta: -excess(beta), 1 / likelihood.highest, best, start=best - reach)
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
    """Returns the plain fit beside the guarded one. Pass the guarded T as `fitted` if it is at hand."""
    plain = fit_temperature(likelihood, guard=False)
    return TemperatureFit(
        fit_temperature(likelihood) if fitted is None else fitted,
        plain,
        all_right=plain <= LOWEST * 1.001 and likelihood.truth_total == 0,
        at_chance=plain >= likelihood.highest / 1.001,
    )


class Look(NamedTuple):
    calibration_temperature: float
    interval: list[float]
    known: bool  # the interval is narrow enough
    hopeless: bool  # the data still put no limit on T
    growth: float  # how many times as many questions to have at the next look


def take_look(logp: np.ndarray, labels: np.ndarray, within: float) -> Look:
    """Whether these questions give T to within a share of its value, so that scoring can stop.

    The rule looks only at the interval's width, never at where it lies. As with Chow and Robbins's
    fixed-width intervals, the coverage then survives the stopping.
    """
    likelihood = Likelihood(logp, labels)
    fit = both_fits(likelihood)
    low, high = interval = temperature_interval(likelihood, fit.plain, fit.value)
    unbounded = likelihood.unbounded_end(interval) is not None
    known = max(high / fit.value - 1, 1 - low / fit.value) <= within and not unbounded
    growth = float(np.clip((np.log(high / low) / 2 / np.log1p(within)) ** 2, LEAST_GROWTH, MOST_GROWTH))
    return Look(fit.value, interval, known, unbounded and len(labels) >= GIVE_UP_FROM, growth)


def shrunk_factors(batch: OptionBatch, groups: np.ndarray, sharpest: float | None) -> np.ndarray:
    """(groups,): by what to multiply the T that the batch is already scaled by. All are 1 if none differ.

    This is empirical Bayes. A group's log T has a Gaussian prior around that of all the questions, whose
    width is the one under which the labels are likeliest. So groups that differ get their own T, and small
    or similar ones share.

    `groups` (n,) numbers each question's group from 0. Below the factor `sharpest`, the guard resists
    further sharpening, so that a group with no errors does not become certain.
    """
    from scipy.interpolate import CubicSpline

    likelihood = Likelihood.of(batch)
    at_knots = [np.bincount(groups, likelihood.losses(np.exp(-knot))) for knot in KNOTS]
    losses = CubicSpline(KNOTS, at_knots)(OFFSETS).T  # (groups, offsets)
    if sharpest is not None:
        margins = np.bincount(groups, likelihood.margins) / np.bincount(groups)
        losses += GUARD_ERRORS * np.outer(margins, (np.exp(-OFFSETS) - 1 / sharpest).clip(0))
    likelihoods = np.exp(losses.min(axis=1, keepdims=True) - losses)

    priors = np.exp(-0.5 * (OFFSETS / WIDTHS[:, None]) ** 2)
    priors = np.vstack([OFFSETS == 0, priors / priors.sum(axis=1, keepdims=True)])  # (widths, offsets)
    with np.errstate(divide="ignore"):
        log_marginals = np.log(likelihoods @ priors.T).sum(axis=0)
    posteriors = likelihoods * priors[log_marginals.argmax()]
    return np.exp(posteriors @ OFFSETS / posteriors.sum(axis=1))
