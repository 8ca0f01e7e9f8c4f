"""Linear heads on the model's hidden states.

A ridge regression reads the states. Its leave-one-out predictions, which no question's own label has
shaped, then show how far to trust it beside the options' own scores, and which penalty is best.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from scipy.special import expit

from llmcal.calibration.methods import Step, layout_obstacle, options_of
from llmcal.errors import LlmcalError
from llmcal.stats.batch import Batch, OptionBatch, Positions, log_odds, log_softmax
from llmcal.stats.regression import Ridge, blend, discriminant, logistic
from llmcal.stats.temperature import fit_inverse_temperature

BIAS_SIGMA = 0.5
FEWEST_QUESTIONS = 10
# Scoring the options takes several times as long as reading the states. It is kept only where it lowers the
# log-loss by this share, and by so many standard errors.
WORTH_SCORING, CLEARLY = 0.25, 2.0
NEEDS_STATES = (
    "a probe, or a test of familiarity, needs the model's hidden states: score with --hidden-states"
)


@dataclass(frozen=True)
class LabelProbe(Step):
    """Where every question has the same labels: a logit for each."""

    name = "label_probe"
    method, about = "probe", "reads the model's hidden states"
    changes_answer = by_position = learns_ranking = reads_states = has_more_to_go_by = True
    extra_classes: ClassVar[int] = 0
    weights: list[list[float]] = field(repr=False)  # (K, d)
    biases: list[float] = field(repr=False)
    sharpness: float  # the weight of the options' own log-probabilities; at 0 no option need be scored

    def __post_init__(self) -> None:
        if len(self.weights) != len(self.biases) or len(set(map(len, self.weights))) != 1:
            raise ValueError("there must be one bias, and equally many weights, for each label")

    @classmethod
    def suits(cls, batch: Batch) -> bool:
        return isinstance(batch, OptionBatch) and batch.positions is Positions.LABELS

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        return _obstacle(batch) or layout_obstacle(options_of(batch))

    @property
    def reads_scores(self) -> bool:
        return self.sharpness != 0

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        options = options_of(batch).distinct()  # a repeat would give its label away when it is left out
        scores = cls._scores(options)
        labels = np.where(options.labels < 0, scores.shape[1] - 1, options.labels)
        ridge = Ridge(states_of(options), np.eye(scores.shape[1])[labels])
        # How much less the model likes each label on average, which may be a bias or the truth.
        dislike = -scores.mean(axis=0)
        labels, scores = labels[ridge.rows], scores[ridge.rows]
        penalty, predicted = ridge.best(
            lambda found: fit_inverse_temperature(found / max(found.std(), 1e-9), labels)[1]
        )
        # A ridge regression treats each label alone. The discriminant learns which of them it confuses.
        mixing, shifts, discriminated = discriminant(predicted, labels)
        terms = np.stack([predicted, discriminated, scores, scores + dislike])
        (direct, mixed, plain, centred), biases, losses = blend(terms, labels, BIAS_SIGMA)
        trust_alone, biases_alone, losses_alone = blend(terms[:2], labels, BIAS_SIGMA)
        are_free = options.is_of_encoder and np.ptp(scores, axis=1).any()
        if not are_free and not _clearly_lower(losses, losses_alone):
            (direct, mixed), plain, centred, biases = trust_alone, 0.0, 0.0, biases_alone
        trust = direct * np.eye(len(mixing)) + mixed * mixing
        weights, offsets = ridge.weights(penalty)
        weights, drift = _rounded(trust @ weights, ridge.standardiser.centre)
        biases = biases + trust @ offsets + mixed * shifts + centred * dislike - drift
        return cls(weights.tolist(), biases.tolist(), float(plain + centred))

    def apply(self, batch: Batch) -> Batch:
        options = options_of(batch)
        count = len(self.biases) - self.extra_classes
        if options.logp.shape[1] != count or not options.present.all():
            raise LlmcalError(f"this probe belongs to {count} labels, which each question must have")
        read = states_of(options, self._matrix.shape[1]) @ self._matrix.T
        logits = read + self.biases + self.sharpness * self._scores(options)
        return options.with_values(log_softmax(logits)[:, :count])

    @classmethod
    def _scores(cls, options: OptionBatch) -> np.ndarray:
        """(n, classes). The model has no score for "none of these", so that gets the mean of the others."""
        return np.column_stack([options.logp, *[options.logp.mean(axis=1)] * cls.extra_classes])

    @cached_property
    def _matrix(self) -> np.ndarray:
        return np.array(self.weights)


@dataclass(frozen=True)
class LabelProbeWithOther(LabelProbe):
    """The last class is "none of these", so the options' probabilities sum to less than 1."""

    name, about, extra_classes = "label_probe_with_other", "", 1

    @classmethod
    def suits(cls, batch: Batch) -> bool:
        return super().suits(batch) and bool((batch.labels < 0).any())


@dataclass(frozen=True)
class AnswerProbe(Step):
    """Where the options differ by question: the log-odds that the top answer is right."""

    name, method = "answer_probe", "probe"
    learns_ranking = follows_temperature = reads_states = has_more_to_go_by = True
    weights: list[float] = field(repr=False)  # (d,)
    slope: float  # on the log-odds of the answer's own confidence
    intercept: float

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        return _obstacle(batch)

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        batch = batch.distinct()
        ridge = Ridge(states_of(batch), batch.correct[:, None].astype(float))
        own, correct = log_odds(batch.confidence)[ridge.rows], batch.correct[ridge.rows]

        def loss(predicted: np.ndarray) -> float:
            # Leave-one-out predictions are negatively correlated with the label when the states carry no
            # signal, so a negative weight would fit that artefact.
            (trust, _), _, value = logistic(np.column_stack([predicted, own]), correct)
            return value if trust > 0 else np.inf

        penalty, predicted = ridge.best(loss)
        (trust, slope), intercept, _ = logistic(np.column_stack([predicted, own]), correct)
        if trust <= 0:
            (slope,), intercept, _ = logistic(own[:, None], correct)
            return cls([0.0] * ridge.x.shape[1], float(slope), intercept)
        weights, offsets = ridge.weights(penalty)
        weights, drift = _rounded(trust * weights, ridge.standardiser.centre)
        return cls(weights[0].tolist(), float(slope), float(intercept + trust * offsets[0] - drift[0]))

    def apply(self, batch: Batch) -> Batch:
        read = states_of(batch, len(self.weights)) @ np.array(self.weights)
        return batch.with_confidence(expit(read + self.slope * log_odds(batch.confidence) + self.intercept))


def _clearly_lower(losses: np.ndarray, rival: np.ndarray) -> bool:
    gains = rival - losses
    return bool(gains.mean() > max(WORTH_SCORING * rival.mean(), CLEARLY * gains.std() / np.sqrt(len(gains))))


def has_states(batch: Batch) -> bool:
    return "hidden_state" in batch.features and not np.isnan(batch.features["hidden_state"][:, 0]).any()


def _obstacle(batch: Batch) -> str | None:
    if not has_states(batch):
        return NEEDS_STATES
    if batch.once.sum() < FEWEST_QUESTIONS:
        return f"a probe needs at least {FEWEST_QUESTIONS} distinct questions to fit on"
    return None


def states_of(batch: Batch, width: int | None = None) -> np.ndarray:
    states = batch.features.get("hidden_state")
    if states is None or np.isnan(states[:, 0]).any():
        raise LlmcalError(NEEDS_STATES)
    if width and states.shape[1] != width:
        raise LlmcalError(f"this calibrator reads hidden states of {width} values, not {states.shape[1]}")
    return states


def _rounded(weights: np.ndarray, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weights with fewer digits, and what that rounding adds to each logit at the mean state.

    The stored file is then several times smaller.
    """
    digits = 5 - int(np.log10(np.abs(weights).mean() + 1e-12))
    rounded = weights.round(digits)
    return rounded, (rounded - weights) @ centre
