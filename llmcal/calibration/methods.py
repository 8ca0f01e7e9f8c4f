"""The steps of a calibrator that read no hidden states.

A calibrator is a short list of steps. Each is a frozen dataclass whose fields are what is stored.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field
from scipy.special import expit

from llmcal.calibration.samples import LOG_MASS
from llmcal.errors import LlmcalError
from llmcal.record.features import SIGNAL
from llmcal.stats.batch import (
    EDGE,
    OTHER_SLICE,
    SLICE,
    TASK,
    Batch,
    OptionBatch,
    Positions,
    log_odds,
    log_softmax,
    numbered,
)
from llmcal.stats.regression import logistic, minimise
from llmcal.stats.temperature import (
    Likelihood,
    TemperatureFit,
    fit_inverse_temperature,
    fit_temperature,
    shrunk_factors,
)

VECTOR_SIGMA = 0.25  # of the prior on each position's bias, and on its scale relative to 1 / T
UNEVEN_LAYOUT = 1e-3  # the p-value below which right answers do not lie evenly over the positions
NEEDS_OPTIONS = "with only confidence and correct, use --method platt or isotonic"

Probability = Annotated[float, Field(gt=0, lt=1)]
OWN = ""  # stands for the batch's own confidence among the signals' names

Temperatures = dict[str, Annotated[float, Field(gt=0)]]


class Step:
    name: ClassVar[str]  # in a stored calibrator
    method: ClassVar[str] = ""  # the --method that it serves
    about: ClassVar[str] = ""  # what that method does, for the report
    # It sets only the answer's confidence, and T the others' shares.
    follows_temperature: ClassVar[bool] = False
    reads_states: ClassVar[bool] = False  # the model's hidden states, which makes it slow to fit
    has_more_to_go_by: ClassVar[bool] = False  # it reads something beside the options' scores
    changes_answer: ClassVar[bool] = False
    by_position: ClassVar[bool] = False  # it learns something for each label, so their order matters
    # A fit of it can change which of two questions is the surer, beyond what the raw scores say.
    learns_ranking: ClassVar[bool] = False

    @property
    def reads_scores(self) -> bool:
        """If no step of a calibrator does, new questions' options are not scored."""
        return True

    @classmethod
    def suits(cls, batch: Batch) -> bool:
        """Of the steps that serve one method, the first that suits the questions is taken."""
        return True

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        """Why it cannot be fitted on these questions, if it cannot."""
        return None

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        return cls()

    def apply(self, batch: Batch) -> Batch:
        raise NotImplementedError

    def for_part(self, batch: Batch) -> "Step":
        """This step without what it holds for other tasks or groups than the batch's."""
        return self


def apply_all(steps: Iterable[Step], batch: Batch) -> Batch:
    for step in steps:
        batch = step.apply(batch)
    return batch


def options_of(batch: Batch) -> OptionBatch:
    if not isinstance(batch, OptionBatch):
        raise LlmcalError("this takes a score for each option, and there is only one answer's confidence")
    return batch


class Normalization(Step):
    """Changes the options' scores by a fixed rule, before anything is fitted."""

    changes_answer = True

    def apply(self, batch: Batch) -> Batch:
        if obstacle := self.obstacle(batch):
            raise LlmcalError(obstacle)
        options = options_of(batch)
        logprobs = options.logp + options.features[LOG_MASS][:, None]  # as the model gave them
        return options.with_logits(self.normalised(logprobs, options))

    def normalised(self, logprobs: np.ndarray, batch: OptionBatch) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class PerCharacter(Normalization):
    """lm-evaluation-harness's acc_norm."""

    name = "chars"

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        lengths = batch.features.get("lengths")
        if lengths is None or not lengths[options_of(batch).present].all():
            return "normalising by characters needs each option's length, which these scores lack"
        return None

    def normalised(self, logprobs: np.ndarray, batch: OptionBatch) -> np.ndarray:
        return logprobs / np.maximum(batch.features["lengths"], 1)


@dataclass(frozen=True)
class LessPrior(Normalization):
    """Takes off what the model gives each option without the question."""

    name = "pmi"

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        prior = batch.features.get("prior_logprobs")
        if prior is None or np.isnan(prior[options_of(batch).present]).any():
            return "normalising by pmi needs each option's score without the question: score with --pmi"
        return None

    def normalised(self, logprobs: np.ndarray, batch: OptionBatch) -> np.ndarray:
        return logprobs - np.nan_to_num(batch.features["prior_logprobs"])


NORMALIZATIONS: dict[str, list[Step]] = {"none": [], "chars": [PerCharacter()], "pmi": [LessPrior()]}


def normalised(steps: Iterable[Step], batch: Batch) -> Batch:
    """The raw scores: after those of the steps that no label has shaped."""
    return apply_all([step for step in steps if isinstance(step, Normalization)], batch)


@dataclass(frozen=True)
class Temperature(Step):
    name = method = "temperature"
    about = "divides the scores by a T"
    calibration_temperature: Annotated[float, Field(gt=0)]

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        return None if isinstance(batch, OptionBatch) else NEEDS_OPTIONS

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        return cls(fit_temperature(Likelihood.of(options_of(batch)), guard))

    def apply(self, batch: Batch) -> Batch:
        options = options_of(batch)
        return options.with_logits(options.logp / self.calibration_temperature)


@dataclass(frozen=True)
class ShrunkTemperatures(Temperature):
    """A T for each task or group, shrunk towards the pooled T, which serves any that is not listed.

    If a question's task and its group are both listed, their ratios to the pooled T multiply.
    """

    name = "temperatures"
    tasks: Temperatures
    groups: Temperatures  # of --by

    @classmethod
    def suits(cls, batch: Batch) -> bool:
        return any(len(set(batch.features.get(name, ()))) > 1 for name in (TASK, SLICE))

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Temperature:  # type: ignore[override]
        """The groups come first, and the tasks take what is left. If nothing differs, this is one T."""
        pooled = Temperature.fit(batch, guard)
        distinct = options_of(batch).distinct().on_topic()  # a repeat is no evidence that tasks differ
        step = cls(pooled.calibration_temperature, {}, {})
        step = replace(step, groups=step._shrunk(distinct, SLICE, guard))
        step = replace(step, tasks=step._shrunk(distinct, TASK, guard))
        return step if step.tasks or step.groups else pooled

    def apply(self, batch: Batch) -> OptionBatch:
        options, pooled = options_of(batch), self.calibration_temperature
        temperatures = np.full(len(batch), pooled)
        for feature, own in ((TASK, self.tasks), (SLICE, self.groups)):
            if own and feature in batch.features:
                names, places = numbered(batch.features[feature])
                temperatures *= np.array([own.get(name, pooled) / pooled for name in names])[places]
        return options.with_logits(options.logp / temperatures[:, None])

    def for_part(self, batch: Batch) -> Step:
        """The same scaling, for a batch that is one task, or one group."""
        pooled, tasks = self.calibration_temperature, set(batch.features[TASK])
        centre = self.groups.get(batch.features[SLICE][0], pooled) if self.groups else pooled
        own = {task: value * centre / pooled for task, value in self.tasks.items() if task in tasks}
        if own and len(tasks) > 1:
            return ShrunkTemperatures(centre, own, {})
        return Temperature(own.get(tasks.pop(), centre))

    def _shrunk(self, batch: OptionBatch, feature: str, guard: bool) -> dict[str, float]:
        names, places = numbered(batch.features.get(feature, np.zeros(0)))
        if len(names) < 2:
            return {}
        pooled = self.calibration_temperature
        factors = shrunk_factors(self.apply(batch), places, min(1, 1 / pooled) if guard else None)
        if (factors == 1).all():
            return {}
        pairs = zip(names, factors.tolist(), strict=True)
        return {name: pooled * factor for name, factor in pairs if name != OTHER_SLICE}


def temperature_notes(fit: TemperatureFit) -> list[str]:
    if fit.all_right:
        return [f"every answer is right, so the data put no lower limit on T; it stops at {fit.value:.3g}"]
    if fit.at_chance:
        return [f"the scores do no better than chance, so T has no upper limit; it stops at {fit.value:.3g}"]
    if fit.guard_acted:
        return [
            f"the guard holds T at {fit.value:.3g}: the questions are too few for the plain fit, "
            f"{fit.plain:.3g}"
        ]
    return []


@dataclass(frozen=True)
class Vector(Step):
    """A scale and a bias for each option position. The guard pulls them toward temperature scaling."""

    name = method = "vector"
    about = "adds a bias for each option"
    changes_answer = by_position = learns_ranking = True
    scales: list[float]
    biases: list[float]

    def __post_init__(self) -> None:
        if len(self.scales) != len(self.biases):
            raise ValueError("there must be as many scales as biases")

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        return layout_obstacle(batch) if isinstance(batch, OptionBatch) else NEEDS_OPTIONS

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        options = options_of(batch).on_topic()
        present, rows = options.present, np.arange(len(options))
        scores, padding = np.where(present, options.logp, 0), np.where(present, 0, -np.inf)
        # A strong liking for some labels makes the best T flatten everything, and the prior would keep it so.
        # So the prior is centred on the better of two fits: T alone, or T after taking that liking off.
        liking = scores.sum(axis=0) / np.maximum(present.sum(axis=0), 1)  # (K,)
        starts = [
            (offset, *fit_inverse_temperature(scores - offset + padding, options.labels))
            for offset in (0 * liking, liking)
        ]
        offset, inverse_temperature, _ = min(starts, key=lambda start: start[2])
        x, width = np.where(present, scores - offset, 0) * inverse_temperature, len(liking)
        precision = VECTOR_SIGMA**-2 if guard else 1e-3

        def objective(shifts: np.ndarray) -> tuple[float, np.ndarray]:
            logp = log_softmax(x * (1 + shifts[:width]) + shifts[width:] + padding)
            residuals = np.exp(logp)
            residuals[rows, options.labels] -= 1
            loss = precision * shifts @ shifts / 2 - logp[rows, options.labels].sum()
            gradient = precision * shifts + np.concatenate([(residuals * x).sum(0), residuals.sum(0)])
            return loss / len(rows), gradient / len(rows)

        shifts, _ = minimise(objective, 2 * width)
        scales = (1 + shifts[:width]) * inverse_temperature
        return cls(scales.tolist(), (shifts[width:] - scales * offset).tolist())

    def apply(self, batch: Batch) -> Batch:
        options = options_of(batch)
        if (width := options.logp.shape[1]) > len(self.scales):
            raise LlmcalError(f"this calibrator knows {len(self.scales)} option positions, not {width}")
        scaled = np.where(options.present, options.logp, 0) * self.scales[:width] + self.biases[:width]
        return options.with_logits(np.where(options.present, scaled, -np.inf))


def layout_obstacle(batch: OptionBatch) -> str | None:
    """A method with a bias for each position must not learn where the data keep the right answer."""
    batch = batch.on_topic()
    counts = np.bincount(batch.labels, minlength=batch.logp.shape[1])
    if np.count_nonzero(counts) == 1:
        return (
            "every right answer is the same label, or in the same place, so this method would learn to give "
            "that one always. Fit on a mix of them (see --subset), or use --method temperature"
        )
    if batch.positions is not Positions.NOTHING:
        return None
    from scipy.stats import chisquare

    expected = (batch.present / batch.present.sum(axis=1, keepdims=True)).sum(axis=0)
    used = expected > 0
    if chisquare(counts[used], expected[used]).pvalue < UNEVEN_LAYOUT:
        return (
            "the right answers favour some places in the list of options, which the model does not see. "
            "This method would learn that layout: use --method temperature"
        )
    return None


@dataclass(frozen=True)
class Platt(Step):
    """A logistic curve on the log-odds of the answer's confidence."""

    name = method = "platt"
    about = "bends the top answer's confidence along a logistic curve"
    slope: float
    intercept: float

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        # Platt's targets stop short of 0 and 1, so that the fit is finite on any data.
        right = batch.correct.sum()
        targets = np.where(batch.correct, (right + 1) / (right + 2), 1 / (len(batch) - right + 2))
        x = np.stack([log_odds(batch.confidence), np.ones(len(batch))])  # (2, n)

        def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            z = weights @ x
            return np.mean(np.logaddexp(0, z) - targets * z), x @ (expit(z) - targets) / len(z)

        (slope, intercept), _ = minimise(objective, 2, tol=1e-9)
        return cls(float(slope), float(intercept))

    def apply(self, batch: Batch) -> Batch:
        return batch.with_confidence(expit(self.slope * log_odds(batch.confidence) + self.intercept))


@dataclass(frozen=True)
class Isotonic(Step):
    """A rising, piecewise linear curve on the answer's confidence."""

    name = method = "isotonic"
    about = "bends that confidence along any rising curve"
    confidences: Annotated[list[float], Field(min_length=1)]
    accuracies: list[Probability]

    def __post_init__(self) -> None:
        if len(self.confidences) != len(self.accuracies):
            raise ValueError("there must be as many confidences as accuracies")
        is_rising = sorted(self.confidences) == self.confidences
        if not is_rising or not 0 <= self.confidences[0] <= self.confidences[-1] <= 1:
            raise ValueError("the confidences must rise, from 0 to 1")

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        from scipy.optimize import isotonic_regression

        margin = 1 / (len(batch) + 2)  # n questions cannot show a surer rate than this
        levels, index, counts = np.unique(batch.confidence, return_inverse=True, return_counts=True)
        curve = isotonic_regression(np.bincount(index, batch.correct) / counts, weights=counts)
        corners = np.union1d(curve.blocks[:-1], curve.blocks[1:] - 1)
        return cls(levels[corners].tolist(), curve.x[corners].clip(margin, 1 - margin).tolist())

    def apply(self, batch: Batch) -> Batch:
        return batch.with_confidence(np.interp(batch.confidence, self.confidences, self.accuracies))


@dataclass(frozen=True)
class Term:
    weight: float  # on the signal's log-odds
    lowest: float  # log-odds are kept within these, so that an exact 0 or 1 is no outlier
    highest: float
    if_missing: float  # added where the signal has no value


@dataclass(frozen=True)
class Combined(Step):
    """Several measures of confidence, combined by one regularised logistic regression."""

    name = method = "combined"
    about = "weighs several measures of confidence"
    learns_ranking = follows_temperature = has_more_to_go_by = True
    terms: dict[str, Term]
    intercept: float

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        return None if _names(batch) != [OWN] else "there is only one measure of confidence to go by"

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        names = _names(batch)
        bounds = [_bounds(_signal(batch, name)) for name in names]
        odds = np.column_stack([log_odds(_signal(batch, name)) for name in names]).clip(*np.transpose(bounds))
        missing = np.isnan(odds)
        typical = np.nansum(odds, axis=0) / np.maximum((~missing).sum(axis=0), 1)
        found, intercept, _ = logistic(np.hstack([np.where(missing, typical, odds), missing]), batch.correct)
        weights, shifts = np.split(found, 2)
        terms = {
            name: Term(float(weights[i]), *bounds[i], float(weights[i] * typical[i] + shifts[i]))
            for i, name in enumerate(names)
        }
        return cls(terms, intercept)

    def apply(self, batch: Batch) -> Batch:
        total = np.full(len(batch), self.intercept)
        for name, term in self.terms.items():
            odds = log_odds(_signal(batch, name)).clip(term.lowest, term.highest)
            total += np.where(np.isnan(odds), term.if_missing, term.weight * odds)
        return batch.with_confidence(expit(total))


def _names(batch: Batch) -> list[str]:
    """A signal that is the batch's own confidence counts once."""
    others = [
        name.removeprefix(SIGNAL)
        for name, values in batch.features.items()
        if name.startswith(SIGNAL) and not np.allclose(values, batch.confidence, rtol=0, atol=1e-9)
    ]
    return [OWN, *others]


def _signal(batch: Batch, name: str) -> np.ndarray:
    if name == OWN:
        return batch.confidence
    if SIGNAL + name not in batch.features:
        raise LlmcalError(
            f"this calibrator also goes by the confidence named {name}, which these scores lack"
        )
    return batch.features[SIGNAL + name]


def _bounds(values: np.ndarray) -> tuple[float, float]:
    """A little beyond the log-odds of the values that are neither 0 nor 1."""
    inside = log_odds(values[(values > 2 * EDGE) & (values < 1 - 2 * EDGE)])
    return float(inside.min(initial=0) - 1), float(inside.max(initial=0) + 1)
