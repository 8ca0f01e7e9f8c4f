"""One fit, as it is stored and applied: its steps, and its rules for abstaining and for answer sets."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from llmcal.calibration.methods import Normalization, ShrunkTemperatures, Temperature, apply_all, normalised
from llmcal.calibration.probes import LabelProbe, has_states, states_of
from llmcal.calibration.samples import DOUBTFUL
from llmcal.record.answers import Answers
from llmcal.record.labels import Design
from llmcal.risk.guarantees import Coverage, Guarantee, LabelGuarantee, MaxError, Share
from llmcal.settings import Validation
from llmcal.stats.batch import Batch
from llmcal.stats.monitoring import Reference
from llmcal.stats.regression import Standardiser

Ranking = Literal["confidence", "raw_log_odds"]
UNFAMILIAR_SHARE = 0.05  # of ordinary questions, which the tests of familiarity reject between them
FAR_SHARE = 0.04  # the part of that which is rejected by distance, where there are hidden states
FEWEST_IN_A_MEAN = 3  # a mean of fewer would store a user's own state, or nearly so
UNFAMILIAR = "it is unlike the questions that the calibrator was fitted on"


@dataclass(frozen=True)
class Abstention:
    """A threshold on some ranking of the questions, and the guarantees that it was tested for."""

    guarantees: list[Any]  # each a Guarantee
    delta: Share
    is_certified: bool  # False where the labels could not show that the guarantees hold
    threshold: float | None  # answer at this rank or above; None: never answer
    n: NonNegativeInt  # the questions that tested the threshold
    answered: NonNegativeInt
    errors: NonNegativeInt
    questions_needed: int | None = None  # about how many, in all, would certify it
    ranking: Ranking = "confidence"
    cuts: list[float] = field(default_factory=list)  # one for each guarantee about a label

    def __post_init__(self) -> None:
        if self.ranking == "confidence" and not 0 <= (self.threshold or 0) <= 1:
            raise ValueError("a threshold on confidence must lie from 0 to 1")
        if not self.errors <= self.answered <= self.n:
            raise ValueError("there can be no more errors than answers, nor more answers than questions")
        if not self.guarantees or (self.threshold is not None and not self.is_certified):
            raise ValueError("a threshold needs a guarantee that was certified")

    def keeps(self, ranks: np.ndarray) -> np.ndarray:
        return ranks >= (np.inf if self.threshold is None else self.threshold)

    def abstains(self, raw: Batch, calibrated: Batch, class_names: list[str] | None) -> np.ndarray:
        abstain = ~self.keeps(self._ranked(raw, calibrated)[1])
        for _, is_cut in self.cut_rows(raw, calibrated, class_names):
            abstain |= is_cut
        return abstain

    def cut_rows(
        self, raw: Batch, calibrated: Batch, class_names: list[str] | None
    ) -> Iterator[tuple[LabelGuarantee, np.ndarray]]:
        """Each guarantee about a label, with the rows that its cut abstains on."""
        for guarantee, cut in zip(self.about_labels, self.cuts, strict=False):
            yield guarantee, guarantee.ranks(*self._ranked(raw, calibrated), class_names) < cut

    @property
    def about_labels(self) -> list[LabelGuarantee]:
        return [one for one in self.guarantees if isinstance(one, LabelGuarantee)]

    @property
    def max_error(self) -> float | None:
        """The bound on the share of answers that labels would call wrong, if it has one."""
        return next((one.bound for one in self.guarantees if type(one) is MaxError), None)

    def _ranked(self, raw: Batch, calibrated: Batch) -> tuple[Batch, np.ndarray]:
        return (calibrated, calibrated.confidence) if self.ranking == "confidence" else (raw, raw.log_odds())


@dataclass(frozen=True)
class Costs:
    wrong: Annotated[float, Field(gt=0)]
    abstain: Annotated[float, Field(ge=0)]

    @property
    def threshold(self) -> float:
        """Answering is worth it when (1 - confidence) * wrong <= abstain."""
        return max(0.0, 1 - self.abstain / self.wrong)

    def abstains(self, raw: Batch, calibrated: Batch, class_names: list[str] | None) -> np.ndarray:
        return calibrated.confidence < self.threshold


@dataclass(frozen=True)
class Conformal:
    coverage: Share
    threshold: Annotated[float, Field(ge=0, le=1)]
    n: NonNegativeInt

    def sets(self, calibrated: Batch) -> np.ndarray:
        """(n, K): the top answer, and every option with the threshold's probability or more."""
        probabilities = calibrated.probabilities()
        sets = (probabilities > 0) & (probabilities >= self.threshold * (1 - 1e-12))
        sets[np.arange(len(calibrated)), calibrated.answers] = True
        return sets


@dataclass(frozen=True)
class Familiarity:
    """Rejects a question whose hidden state is far from every class's mean, or whose confidence is very low.

    Distances are taken between standardised states. Where the options are no classes, the one mean is that
    of all questions.
    """

    least_confidence: Annotated[float, Field(ge=0, le=1)]
    most_distance: Annotated[float, Field(gt=0)] | None = None  # None without hidden states
    centre: list[float] = field(default_factory=list, repr=False)  # (d,)
    inverse_scale: list[float] = field(default_factory=list, repr=False)
    class_means: list[list[float]] = field(default_factory=list, repr=False)  # (classes, d), standardised

    def __post_init__(self) -> None:
        widths = set(map(len, [self.centre, self.inverse_scale, *self.class_means]))
        if len(widths) > 1 or bool(self.centre) != bool(self.most_distance):
            raise ValueError("a distance takes a centre, with scales and class means of the same length")

    @classmethod
    def fit(cls, out_of_fold: Batch) -> tuple[Self, np.ndarray]:
        """Returns the rule, and which of these questions it rejects, each judged by the other folds."""
        is_usual, confidence = (out_of_fold.labels >= 0) & out_of_fold.once, out_of_fold.confidence
        unsure_share = UNFAMILIAR_SHARE - FAR_SHARE if has_states(out_of_fold) else UNFAMILIAR_SHARE
        least = float(np.quantile(confidence[is_usual], unsure_share, method="lower"))
        if not has_states(out_of_fold):
            return cls(least), confidence < least
        states, distances = states_of(out_of_fold).astype(np.float32), np.zeros(len(out_of_fold))
        classes = out_of_fold.labels if LabelProbe.suits(out_of_fold) else np.zeros(len(states), int)
        for fold in np.unique(out_of_fold.folds):
            inside = out_of_fold.folds == fold
            standardised, means = _class_means(states[is_usual & ~inside], classes[is_usual & ~inside])
            distances[inside] = _to_nearest(standardised(states[inside]), means)
        most = float(np.quantile(distances[is_usual], 1 - FAR_SHARE, method="higher"))
        most = max(most, 1e-6)  # the states may all be the same
        usual, means = _class_means(states[is_usual], classes[is_usual])
        centre, inverse_scale = ([float(f"{x:.5g}") for x in one] for one in (usual.centre, 1 / usual.scale))
        rule = cls(least, most, centre, inverse_scale, means.astype(float).round(3).tolist())
        return rule, (confidence < least) | (distances > most)

    def rejects(self, calibrated: Batch) -> np.ndarray:
        is_unsure = calibrated.confidence < self.least_confidence
        if self.most_distance is None:
            return is_unsure
        centre, inverse_scale, means = self._arrays
        standardised = (states_of(calibrated, len(centre)) - centre) * inverse_scale
        return is_unsure | (_to_nearest(standardised, means) > self.most_distance)

    def digested(self) -> dict[str, Any]:
        """What a calibrator's digest covers. Rules of version 3 had no class means, and keep their digest."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        return {name: value for name, value in values.items() if value or name != "class_means"}

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.array(one, np.float32) for one in (self.centre, self.inverse_scale, self.class_means)]


@dataclass(frozen=True)
class Fit:
    """The calibration of one task, or of all of them pooled."""

    steps: list[Any]  # each a Step
    n: PositiveInt
    n_fitted: NonNegativeInt  # fewer than n where the rest set a guarantee
    out_of_sample: dict[str, dict[str, float]] | None
    notes: list[str] = field(default_factory=list)
    costs: Costs | None = None
    abstention: Abstention | None = None
    conformal: Conformal | None = None
    option_names: list[str] | None = None  # where all of its questions had the same
    seen: Reference | None = field(default=None, repr=False)  # what `check` holds new traffic against
    guarantee: Validation = "exact"
    by_labels: bool = True  # False in a cascade whose confidence no labels calibrated
    familiarity: Familiarity | None = None
    sheet: Design | None = None  # whose rows tested the threshold, validly at every look
    sample_keys: list[str] = field(default_factory=list, repr=False)  # so that `check` knows these questions
    plain_temperature: Annotated[float, Field(gt=0)] | None = None  # the options' T, where auto chose more

    @property
    def calibration_temperature(self) -> float | None:
        last = self.steps[-1]
        own = last.calibration_temperature if isinstance(last, Temperature) else None
        return self.plain_temperature or own

    @property
    def own_temperatures(self) -> dict[str, float]:
        """The T of each task or group that has its own."""
        last = self.steps[-1]
        return last.groups or last.tasks if isinstance(last, ShrunkTemperatures) else {}

    @property
    def steps_for_logits(self) -> list[Any]:
        """Bare logits come without states, lengths or signals. Where the steps need those, T stands in."""
        needs_more = any(step.has_more_to_go_by or isinstance(step, Normalization) for step in self.steps)
        return [Temperature(self.plain_temperature)] if needs_more and self.plain_temperature else self.steps

    @property
    def guarantees(self) -> list[Guarantee]:
        """Those that were certified."""
        found = self.abstention.guarantees if self.abstention and self.abstention.is_certified else []
        return [*found, Coverage(1 - self.conformal.coverage, self.conformal.n)] if self.conformal else found

    @property
    def class_names(self) -> list[str] | None:
        """Options without a name go by their index."""
        count = len(self.seen.answers or ()) if self.seen else 0
        return self.option_names or [str(index) for index in range(count)] or None

    @property
    def tells_labels_apart(self) -> bool:
        """It treats each label in its own way, so new options must be matched to its own by name."""
        has_label_cuts = bool(self.abstention and self.abstention.about_labels)
        return has_label_cuts or any(step.by_position for step in self.steps)

    @property
    def rule(self) -> Abstention | Costs | None:
        return self.abstention or self.costs

    @property
    def can_abstain(self) -> bool:
        return bool(self.rule or self.familiarity)

    @property
    def reads_states(self) -> bool:
        has_distance = bool(self.familiarity and self.familiarity.centre)
        return has_distance or any(step.reads_states for step in self.steps)

    def abstains(self, raw: Batch, calibrated: Batch) -> np.ndarray | None:
        if not self.can_abstain:
            return None
        abstain = raw.features.get(DOUBTFUL, np.zeros(len(raw), bool))
        if self.rule:
            abstain = abstain | self.rule.abstains(normalised(self.steps, raw), calibrated, self.class_names)
        return abstain | self.familiarity.rejects(calibrated) if self.familiarity else abstain

    def fill(self, result: Answers, rows: np.ndarray, columns: np.ndarray, batch: Batch) -> None:
        """Writes its answers to a batch into these rows of the result. Its classes are these columns."""
        calibrated = apply_all(self.steps, batch)
        probabilities, answers = calibrated.probabilities(), calibrated.answers
        result.probabilities[np.ix_(rows, columns)] = probabilities
        result.answers[rows] = columns[answers]
        result.confidence[rows] = probabilities[np.arange(len(rows)), answers]
        if result.abstain is not None:
            result.abstain[rows] = self.abstains(batch, calibrated)
        if self.familiarity:
            result.problems[rows[self.familiarity.rejects(calibrated)]] = UNFAMILIAR
        if result.answer_sets is not None and self.conformal:
            result.answer_sets[np.ix_(rows, columns)] = self._answer_sets(self.conformal, batch, calibrated)

    def to_json(self) -> dict[str, Any]:
        content = asdict(replace(self, steps=[]))
        content["steps"] = [{"step": step.name, **_fields(step)} for step in self.steps]
        if self.abstention:
            guarantees = [{"kind": one.name, **asdict(one)} for one in self.abstention.guarantees]
            content["abstention"]["guarantees"] = guarantees
        return content

    def digested(self) -> tuple[list[dict[str, Any]], str, str]:
        """What a calibrator's digest covers of the steps, the rule and the answer sets."""
        return [_fields(step) for step in self.steps], _rule_text(self.rule), _rule_text(self.conformal)

    def _answer_sets(self, conformal: Conformal, raw: Batch, calibrated: Batch) -> np.ndarray:
        """A row that is held back for a label's recall also has that label in its set."""
        sets, names = conformal.sets(calibrated), self.class_names
        if self.abstention and names:
            for guarantee, is_cut in self.abstention.cut_rows(normalised(self.steps, raw), calibrated, names):
                sets[:, names.index(guarantee.label)] |= is_cut
        return sets


def _fields(step: Any) -> dict[str, Any]:
    """`asdict` would copy each of a probe's many weights."""
    return {one.name: getattr(step, one.name) for one in fields(step)} if step.reads_states else asdict(step)


def _rule_text(rule: Abstention | Costs | Conformal | None) -> str:
    """This text must never change, or a stored log would no longer be known as its calibrator's."""
    if not isinstance(rule, Abstention):
        return repr(rule)
    values = [f"max_error={one.bound!r}" for one in rule.guarantees]
    for name in ("delta", "threshold", "n", "answered", "errors", "questions_needed", "ranking"):
        values.append(f"{name}={getattr(rule, name)!r}")
    for guarantee, cut in zip(rule.about_labels, rule.cuts, strict=False):
        values.append(f"{guarantee.name} {guarantee.label} {cut!r}")
    return f"Abstention({', '.join(values)})"


def _class_means(states: np.ndarray, classes: np.ndarray) -> tuple[Standardiser, np.ndarray]:
    """Returns the standardiser, and the standardised means (classes, d) of the classes that have one."""
    standardised = Standardiser(states)
    names, counts = np.unique(classes, return_counts=True)
    means = [states[classes == name].mean(axis=0) for name in names[counts >= FEWEST_IN_A_MEAN]]
    return standardised, standardised(np.reshape(means, (-1, states.shape[1])))


def _to_nearest(standardised: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Each row's root mean square distance to the nearest of the means, or to 0 if there are none."""
    squares = np.vecdot(standardised, standardised)
    if len(means):
        squares += (np.vecdot(means, means) - 2 * standardised @ means.T).min(axis=1)
    return np.sqrt(np.maximum(squares, 0) / standardised.shape[1])
