"""The calibration methods. Each maps normalised log-probabilities (n, K) to calibrated ones."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Protocol, Self

import numpy as np
from pydantic import Field, FiniteFloat

from llmcal.errors import LlmcalError
from llmcal.stats.batch import FOLDS, Sample, log_softmax, top_answers
from llmcal.stats.temperature import Likelihood, fit_temperature

VECTOR_SIGMA = 0.25  # of the prior on each slot's bias, and on its scale relative to 1 / T
EDGE = 1e-12  # how near a confidence may come to 0 or 1

Probability = Annotated[float, Field(gt=0, lt=1)]


class Method(Protocol):
    changes_answer: ClassVar[bool]
    needs_all_options: ClassVar[bool]

    @classmethod
    def fit(cls, sample: Sample, guard: bool = True) -> Self: ...

    def apply(self, logp: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class Temperature:
    calibration_temperature: Annotated[FiniteFloat, Field(gt=0)]
    changes_answer: ClassVar[bool] = False
    needs_all_options: ClassVar[bool] = True

    @classmethod
    def fit(cls, sample: Sample, guard: bool = True) -> Self:
        return cls(fit_temperature(Likelihood(sample), guard))

    def apply(self, logp: np.ndarray) -> np.ndarray:
        return log_softmax(logp / self.calibration_temperature)


@dataclass(frozen=True)
class Vector:
    """A scale and a bias for each option slot. The guard pulls them toward temperature scaling."""

    scales: list[FiniteFloat]
    biases: list[FiniteFloat]
    changes_answer: ClassVar[bool] = True
    needs_all_options: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if len(self.scales) != len(self.biases):
            raise ValueError("there must be as many scales as biases")

    @classmethod
    def fit(cls, sample: Sample, guard: bool = True) -> Self:
        from scipy.optimize import minimize

        sharpness = 1 / Temperature.fit(sample).calibration_temperature
        present = sample.logp > -np.inf
        x, padding = np.where(present, sample.logp, 0) * sharpness, np.where(present, 0, -np.inf)
        rows, width = np.arange(len(sample)), x.shape[1]
        precision = VECTOR_SIGMA**-2 if guard else 1e-3

        def objective(shifts: np.ndarray) -> tuple[float, np.ndarray]:
            logp = log_softmax(x * (1 + shifts[:width]) + shifts[width:] + padding)
            residuals = np.exp(logp)
            residuals[rows, sample.labels] -= 1
            loss = precision * shifts @ shifts / 2 - logp[rows, sample.labels].sum()
            gradient = precision * shifts + np.concatenate([(residuals * x).sum(0), residuals.sum(0)])
            return loss / len(rows), gradient / len(rows)

        shifts = minimize(objective, np.zeros(2 * width), jac=True, method="L-BFGS-B").x
        return cls(((1 + shifts[:width]) * sharpness).tolist(), shifts[width:].tolist())

    def apply(self, logp: np.ndarray) -> np.ndarray:
        if (width := logp.shape[1]) > len(self.scales):
            raise LlmcalError(f"this calibrator knows {len(self.scales)} option slots, not {width}")
        present = logp > -np.inf
        scaled = np.where(present, logp, 0) * self.scales[:width] + self.biases[:width]
        return log_softmax(np.where(present, scaled, -np.inf))


@dataclass(frozen=True)
class Platt:
    """A logistic curve on the log-odds of the top answer's confidence."""

    slope: FiniteFloat
    intercept: FiniteFloat
    top_only: bool
    changes_answer: ClassVar[bool] = False
    needs_all_options: ClassVar[bool] = False

    @classmethod
    def fit(cls, sample: Sample, guard: bool = True) -> Self:
        from scipy.optimize import minimize
        from scipy.special import expit

        # Platt's targets stop short of 0 and 1, so that the fit is finite on any data.
        right = sample.correct.sum()
        targets = np.where(sample.correct, (right + 1) / (right + 2), 1 / (len(sample) - right + 2))
        x = np.stack([_log_odds(sample.confidence), np.ones(len(sample))])  # (2, n)

        def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            z = weights @ x
            return np.mean(np.logaddexp(0, z) - targets * z), x @ (expit(z) - targets) / len(z)

        slope, intercept = minimize(objective, np.zeros(2), jac=True, method="L-BFGS-B", tol=1e-9).x
        return cls(float(slope), float(intercept), sample.top_only)

    def apply(self, logp: np.ndarray) -> np.ndarray:
        top = _Top(logp, self.top_only)
        return top.set_to(np.exp(-np.logaddexp(0, -self.slope * _log_odds(top.confidence) - self.intercept)))


@dataclass(frozen=True)
class Isotonic:
    """A rising, piecewise linear curve on the top answer's confidence."""

    confidences: Annotated[list[FiniteFloat], Field(min_length=1)]
    accuracies: list[Probability]
    top_only: bool
    changes_answer: ClassVar[bool] = False
    needs_all_options: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if len(self.confidences) != len(self.accuracies):
            raise ValueError("there must be as many confidences as accuracies")

    @classmethod
    def fit(cls, sample: Sample, guard: bool = True) -> Self:
        from scipy.optimize import isotonic_regression

        margin = 1 / (len(sample) + 2)  # n questions cannot show a surer rate than this
        levels, index, counts = np.unique(sample.confidence, return_inverse=True, return_counts=True)
        curve = isotonic_regression(np.bincount(index, sample.correct) / counts, weights=counts)
        corners = np.union1d(curve.blocks[:-1], curve.blocks[1:] - 1)
        return cls(
            levels[corners].tolist(), curve.x[corners].clip(margin, 1 - margin).tolist(), sample.top_only
        )

    def apply(self, logp: np.ndarray) -> np.ndarray:
        top = _Top(logp, self.top_only)
        return top.set_to(np.interp(top.confidence, self.confidences, self.accuracies))


METHODS: dict[str, type[Method]] = {
    "temperature": Temperature,
    "vector": Vector,
    "platt": Platt,
    "isotonic": Isotonic,
}


def cross_fit(method: type[Method], sample: Sample, guard: bool = True) -> Sample:
    """The sample with each question calibrated by a fit on the other folds."""
    logp = sample.logp.copy(order="F")
    for fold in range(FOLDS):
        held_out = sample.folds == fold
        if held_out.any() and not held_out.all():
            fitted = method.fit(sample.take(~held_out), guard)
            logp[held_out] = fitted.apply(sample.take(held_out).logp)
    return sample.with_logp(logp)


def _log_odds(confidence: np.ndarray) -> np.ndarray:
    confidence = confidence.clip(EDGE, 1 - EDGE)
    return np.log(confidence) - np.log1p(-confidence)


class _Top:
    """Change the top answer's probability. The other options share the rest in proportion."""

    def __init__(self, logp: np.ndarray, top_only: bool) -> None:
        self.logp, self.top_only = logp, top_only
        self.where = np.arange(len(logp)), top_answers(logp, top_only)
        self.confidence = np.exp(logp[self.where]).round(12)

    def set_to(self, confidence: np.ndarray) -> np.ndarray:
        shares = self.logp.copy(order="K")
        shares[self.where] = -np.inf
        shares = log_softmax(shares)
        if not self.top_only:  # any lower, and the runner-up would overtake the answer
            runner_up = np.exp(shares.max(axis=1))
            confidence = np.maximum(confidence, runner_up / (1 + runner_up) + 1e-9)
        confidence = confidence.clip(EDGE, 1 - EDGE)
        logp = shares + np.log1p(-confidence)[:, None]
        logp[self.where] = np.log(confidence)
        return logp
