"""Linear heads on the model's hidden states.

A ridge regression reads the states. Its leave-one-out predictions, which no question's own label has
shaped, then show how far to trust it beside the options' own scores, and which penalty is best.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import expit

from llmcal.calibration.methods import layout_obstacle
from llmcal.calibration.steps import Step, options_of
from llmcal.errors import LlmcalError
from llmcal.stats.batch import Batch, OptionBatch, Slots, log_odds
from llmcal.stats.regression import Ridge, blend, logistic

BIAS_SIGMA = 0.5
FEWEST_QUESTIONS = 10
NEEDS_STATES = "a probe needs the model's hidden states: score with --hidden-states"


@dataclass(frozen=True)
class LabelProbe(Step):
    """Where every question has the same labels: a logit for each."""

    name = "label_probe"
    method, about = "probe", "reads the model's hidden states"
    changes_answer = by_slot = learns_ranking = reads_states = has_more_to_go_by = True
    weights: list[list[float]]  # (K, d)
    biases: list[float]
    sharpness: float  # the weight of the options' own log-probabilities

    def __post_init__(self) -> None:
        if len(self.weights) != len(self.biases) or len(set(map(len, self.weights))) != 1:
            raise ValueError("there must be one bias, and equally many weights, for each label")

    @classmethod
    def suits(cls, batch: Batch) -> bool:
        return isinstance(batch, OptionBatch) and batch.slots is Slots.LABELS

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        return _obstacle(batch) or layout_obstacle(options_of(batch))

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        options = options_of(batch).distinct()  # a repeat would give its label away when it is left out
        ridge = Ridge(_states(options), np.eye(options.logp.shape[1])[options.labels])
        # How much less the model likes each label on average, which may be a bias or the truth.
        dislike = -options.logp.mean(axis=0)
        fits = {}
        for penalty, predicted in ridge.left_out():
            terms = np.stack([predicted, options.logp, options.logp + dislike])
            fits[penalty] = blend(terms, options.labels, BIAS_SIGMA)
        best = min(fits, key=lambda penalty: fits[penalty][2])
        (trust, plain, centred), biases, _ = fits[best]
        weights, offsets = ridge.weights(best)
        weights, drift = _rounded(trust * weights, ridge.centre)
        biases = biases + trust * offsets + centred * dislike - drift
        return cls(weights.tolist(), biases.tolist(), float(plain + centred))

    def apply(self, batch: Batch) -> Batch:
        options = options_of(batch)
        if options.logp.shape[1] != len(self.biases) or not options.present.all():
            raise LlmcalError(
                f"this probe belongs to {len(self.biases)} labels, which each question must have"
            )
        read = _states(options, self._matrix.shape[1]) @ self._matrix.T
        return options.with_logits(read + self.biases + self.sharpness * options.logp)

    @cached_property
    def _matrix(self) -> np.ndarray:
        return np.array(self.weights)


@dataclass(frozen=True)
class AnswerProbe(Step):
    """Where the options differ by question: the log-odds that the top answer is right."""

    name, method = "answer_probe", "probe"
    learns_ranking = follows_temperature = reads_states = has_more_to_go_by = True
    weights: list[float]  # (d,)
    slope: float  # on the log-odds of the answer's own confidence
    intercept: float

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        return _obstacle(batch)

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        batch = batch.distinct()
        ridge = Ridge(_states(batch), batch.correct[:, None].astype(float))
        own = log_odds(batch.confidence)
        fits = {
            penalty: logistic(np.column_stack([predicted, own]), batch.correct)
            for penalty, predicted in ridge.left_out()
        }
        # Leave-one-out predictions are negatively correlated with the label when the states carry no signal,
        # so a negative weight would fit that artefact.
        useful = [penalty for penalty, (found, _, _) in fits.items() if found[0] > 0]
        if not useful:
            (slope,), intercept, _ = logistic(own[:, None], batch.correct)
            return cls([0.0] * len(ridge.centre), float(slope), intercept)
        best = min(useful, key=lambda penalty: fits[penalty][2])
        (trust, slope), intercept, _ = fits[best]
        weights, offsets = ridge.weights(best)
        weights, drift = _rounded(trust * weights, ridge.centre)
        return cls(weights[0].tolist(), float(slope), float(intercept + trust * offsets[0] - drift[0]))

    def apply(self, batch: Batch) -> Batch:
        read = _states(batch, len(self.weights)) @ np.array(self.weights)
        return batch.with_confidence(expit(read + self.slope * log_odds(batch.confidence) + self.intercept))


def _obstacle(batch: Batch) -> str | None:
    if "hidden_state" not in batch.features or np.isnan(batch.features["hidden_state"][:, 0]).any():
        return NEEDS_STATES
    if batch.once.sum() < FEWEST_QUESTIONS:
        return f"a probe needs at least {FEWEST_QUESTIONS} distinct questions to fit on"
    return None


def _states(batch: Batch, width: int | None = None) -> np.ndarray:
    states = batch.features.get("hidden_state")
    if states is None or np.isnan(states[:, 0]).any():
        raise LlmcalError(NEEDS_STATES)
    if width and states.shape[1] != width:
        raise LlmcalError(f"this probe reads hidden states of {width} values, not {states.shape[1]}")
    return states


def _rounded(weights: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fewer digits make the file several times smaller. Also gives what that adds at the mean state."""
    digits = 5 - int(np.log10(np.abs(weights).mean() + 1e-12))
    rounded = weights.round(digits)
    return rounded, (rounded - weights) @ centre
