"""A fitted calibrator, and applying it."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from llmcal.calibration.methods import Temperature
from llmcal.calibration.rules import Abstention, Conformal, Costs
from llmcal.calibration.samples import DOUBTFUL, checked_temperature, doubts, to_batch
from llmcal.calibration.steps import Normalization, apply_all, normalised
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record import arrays, identity, provenance
from llmcal.record.files import PathLike, digest, write_json
from llmcal.record.prompts import PromptFormat, are_positions
from llmcal.record.provenance import Prompts, Provenance, TaskProvenance
from llmcal.record.scores import Kind, Scores
from llmcal.stats.batch import Batch, ConfidenceBatch, OptionBatch, log_softmax
from llmcal.stats.drift import Traffic

FORMAT_VERSION = 2
NO_ANSWER = -1


class Decided(NamedTuple):
    calibrated: Batch
    abstain: np.ndarray | None
    answer_sets: np.ndarray | None


@dataclass(frozen=True)
class Fit:
    """The calibration of one task, or of all of them pooled."""

    steps: list[Any]  # each a Step
    n: int
    n_fitted: int  # fewer than n where the rest set a guarantee
    out_of_sample: dict[str, dict[str, float]] | None
    notes: list[str] = field(default_factory=list)
    costs: Costs | None = None
    abstention: Abstention | None = None
    conformal: Conformal | None = None
    option_names: list[str] | None = None  # where all of its questions had the same
    seen: Traffic | None = None  # what `check` holds new traffic against

    @property
    def calibration_temperature(self) -> float | None:
        last = self.steps[-1]
        return last.calibration_temperature if isinstance(last, Temperature) else None

    @property
    def rule(self) -> Abstention | Costs | None:
        return self.abstention or self.costs

    def decide(self, batch: Batch) -> Decided:
        calibrated = apply_all(self.steps, batch)
        abstain = None
        if self.rule:
            abstain = self.rule.abstains(normalised(self.steps, batch), calibrated)
            abstain |= batch.features.get(DOUBTFUL, False)
        return Decided(calibrated, abstain, self.conformal.sets(calibrated) if self.conformal else None)


@dataclass(frozen=True)
class Predictions:
    probabilities: np.ndarray  # (n, K); 0 where a question lacks the option
    answers: np.ndarray  # (n,) index; -1 where the question was set aside
    confidence: np.ndarray  # (n,); NaN there
    abstain: np.ndarray | None  # (n,) if the calibrator has a threshold
    answer_sets: np.ndarray | None  # (n, K) bool, if it has a coverage
    problems: np.ndarray  # (n,) why a question's answer is missing or not to be trusted, or None


@dataclass(frozen=True)
class Calibrator:
    method: str
    normalize: str
    kind: Kind
    pooled: Fit | None
    tasks: dict[str, Fit]  # with per_task
    run: Provenance
    prompts: Prompts  # of the tasks that it was fitted on

    @property
    def calibration_temperature(self) -> float | None:
        """None for the other methods, and where each of several tasks has its own."""
        return None if len(self.tasks) > 1 else self.fit_for(None).calibration_temperature

    @property
    def provenance(self) -> dict[str, TaskProvenance]:
        return provenance.by_task(self.run, self.prompts, self.kind is Kind.CONFIDENCE)

    @cached_property
    def digest(self) -> str:
        """Marks its predictions, so that they are never calibrated twice or judged as another's."""
        fits = [([asdict(step) for step in fit.steps], fit.rule, fit.conformal) for fit in self.fits]
        return "c" + digest([(steps, repr(rule), repr(sets)) for steps, rule, sets in fits])[:11]

    @property
    def fits(self) -> list[Fit]:
        return [self.pooled] if self.pooled else list(self.tasks.values())

    def fit_for(self, task: str | None) -> Fit:
        if self.pooled or (task is None and len(self.tasks) == 1):
            return self.fits[0]
        if task not in self.tasks:
            raise LlmcalError(
                f"this calibrator has a fit for each of {first_few(self.tasks)}, and none for {task}"
            )
        return self.tasks[task]

    def prompts_for(self, task: str | None) -> list[PromptFormat]:
        """The task's own format, or those of all tasks if it is none of them."""
        prompts = [self.prompts[task]] if task in self.prompts else self.prompts.values()
        return [prompt for prompt in prompts if prompt]

    def predict_proba(
        self, logits: ArrayLike, *, sampling_temperature: float = 1.0, task: str | None = None
    ) -> np.ndarray:
        """Calibrated probabilities from bare logits: (K,) for one question, or (n, K).

        Give `sampling_temperature` if the logits were already divided by one.
        """
        fit = self.fit_for(task)
        if isinstance(fit.steps[0], Normalization):
            raise LlmcalError(
                "this calibrator needs each option's length, or its score without the question: give "
                "Scores to predict()"
            )
        given = arrays.as_numbers(logits)
        values = arrays.checked_logits(np.atleast_2d(given)) * checked_temperature(sampling_temperature)
        self._check_width(values.shape[1], task)
        logp, zeros = log_softmax(values), np.zeros(len(values), int)
        batch: Batch = OptionBatch(logp=logp, labels=zeros, folds=zeros, rows=zeros)
        if self.kind is Kind.CONFIDENCE:
            batch = ConfidenceBatch(p=np.exp(logp[:, 0]), labels=zeros, folds=zeros, rows=zeros)
        probabilities = apply_all(fit.steps, batch).probabilities()
        return probabilities[0] if given.ndim == 1 else probabilities

    def predict(
        self, scores: Scores, *, sampling_temperature: float = 1.0, force: bool = False
    ) -> Predictions:
        """Calibrate scores and decide. `force` accepts another model or prompt format."""
        if scores.kind is not self.kind:
            raise LlmcalError(
                "a table of confidence alone and scores of every option need separate calibrators"
            )
        self.check_source(scores.run, scores.prompts, force=force)
        return self.apply(scores, sampling_temperature, force)

    def apply(self, scores: Scores, sampling_temperature: float = 1.0, force: bool = False) -> Predictions:
        """For scores whose source has been checked."""
        n, width = scores.logprobs.shape
        result = Predictions(
            np.zeros((n, width)),
            np.full(n, NO_ANSWER),
            np.full(n, np.nan),
            np.ones(n, bool) if self.fits[0].rule else None,
            np.zeros((n, width), bool) if self.fits[0].conformal else None,
            doubts(scores),
        )
        answered = scores.answered
        for task, rows in scores.task_rows().items():
            if len(rows := rows[answered[rows]]):
                self._predict_task(
                    scores.take(rows), self.fit_for(task), rows, result, sampling_temperature, force
                )
        return result

    def check_source(self, run: Provenance, prompts: Prompts, *, force: bool = False) -> None:
        """Refuse another model or prompt format. What is unknown cannot be checked."""
        chat = any(prompt.chat for prompt in self.prompts_for(None))
        found = identity.differences(self.run, run, chat)
        problems = identity.APPLYING.refusals(found)
        for task, prompt in prompts.items():
            problems += self._prompt_problems(task, prompt) if prompt else []
        if problems:
            self._refuse(problems[0], force)
        for doubt in identity.APPLYING.doubts(found):
            warn(f"the calibrator may not fit this model: {doubt}")

    def save(self, path: PathLike) -> None:
        write_json(path, self.to_json())

    def to_json(self) -> dict[str, Any]:
        def stored(fit: Fit) -> dict[str, Any]:
            steps = [{"step": step.name, **asdict(step)} for step in fit.steps]
            return asdict(replace(fit, steps=[])) | {"steps": steps}

        return {
            "format_version": FORMAT_VERSION,
            "calibration_temperature": self.calibration_temperature,
            "method": self.method,
            "normalize": self.normalize,
            "kind": self.kind,
            "run": asdict(self.run),
            "prompts": provenance.prompts_to_json(self.prompts),
            "pooled": stored(self.pooled) if self.pooled else None,
            "tasks": {task: stored(fit) for task, fit in self.tasks.items()},
        }

    def _predict_task(
        self,
        scores: Scores,
        fit: Fit,
        rows: np.ndarray,
        result: Predictions,
        sampling_temperature: float,
        force: bool,
    ) -> None:
        """Fills these rows of the result."""
        columns = self._columns_by_name(scores, fit, force)
        decided = fit.decide(to_batch(scores.with_options_at(columns), sampling_temperature))
        probabilities, answers = decided.calibrated.probabilities(), decided.calibrated.answers
        result.probabilities[np.ix_(rows, columns)] = probabilities
        result.answers[rows] = columns[answers]
        result.confidence[rows] = probabilities[np.arange(len(rows)), answers]
        if result.abstain is not None:
            result.abstain[rows] = decided.abstain
        if result.answer_sets is not None:
            result.answer_sets[np.ix_(rows, columns)] = decided.answer_sets

    def _columns_by_name(self, scores: Scores, fit: Fit, force: bool) -> np.ndarray:
        """For each of the calibrator's slots, the column of the scores that holds it."""
        as_given, names = np.arange(scores.logprobs.shape[1]), scores.option_names
        if not any(step.by_slot for step in fit.steps) or not names:
            return as_given
        if fit.option_names is None:
            if not self.prompts_for(None) and not are_positions(names):
                warn(
                    "this calibrator does not record its options' names, so it takes these in the order "
                    f"given: {first_few(names)}. Fit it again to have them matched by name"
                )
            return as_given
        known, given = ([name.casefold() for name in listed] for listed in (fit.option_names, names))
        if sorted(known) == sorted(given) and len(set(known)) == len(known):
            return np.array([given.index(name) for name in known])
        if given != known[: len(given)] and not (are_positions(known) and are_positions(given)):
            self._refuse(
                f"it belongs to the options {first_few(fit.option_names)}, not {first_few(names)}", force
            )
        return as_given

    def _prompt_problems(self, task: str, prompt: PromptFormat) -> list[str]:
        """The scores must be asked like one of the calibrator's tasks."""
        misfits = [
            identity.APPLYING.refusals(identity.prompt_differences(known, prompt))
            for known in self.prompts_for(task)
        ]
        nearest = min(misfits, key=len, default=[])
        return [f"it belongs to another prompt format ({'; '.join(nearest)})"] if nearest else []

    def _check_width(self, width: int, task: str | None) -> None:
        if self.kind is Kind.CONFIDENCE:
            if width != 2:
                raise LlmcalError(
                    f"this calibrator was fitted on confidence alone, so it takes two columns, the logits of "
                    f"right and of wrong, not {width}. For a confidence, use Scores.from_confidence and "
                    "predict()"
                )
            return
        widths = {len(prompt.labels or ()) for prompt in self.prompts_for(task)}
        if widths and 0 not in widths and width not in widths:
            raise LlmcalError(f"this calibrator belongs to {first_few(widths)} labels, not {width}")

    @staticmethod
    def _refuse(problem: str, force: bool) -> None:
        if not force:
            raise LlmcalError(
                f"the calibrator does not fit: {problem}. Fit a new one, or pass --force (force=True)"
            )
        warn(f"the calibrator is applied by force: {problem}")
