"""A fitted calibrator: applying it, and its file."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter, ValidationError

from llmcal.calibration.methods import METHODS
from llmcal.errors import LlmcalError, first_few, require_choice, warn
from llmcal.record.files import PathLike, read_versioned_json, write_json
from llmcal.record.provenance import Provenance
from llmcal.record.scores import Scores, as_logits
from llmcal.stats.batch import (
    NORMALIZATIONS,
    checked_temperature,
    is_top_only,
    log_softmax,
    logits_of,
    top_answers,
)
from llmcal.stats.decisions import Abstention, Conformal, Costs

FORMAT_VERSION = 1
TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class Fit:
    """The calibration of one task, or of all of them pooled."""

    parameters: Any  # a Method
    n: int
    n_fitted: int  # fewer than n where the rest set a guarantee
    out_of_sample: dict[str, dict[str, float]] | None
    notes: list[str] = field(default_factory=list)
    costs: Costs | None = None
    abstention: Abstention | None = None
    conformal: Conformal | None = None

    @property
    def threshold(self) -> float | None:
        """Abstain below this confidence; None if no rule was asked for."""
        if self.abstention:
            return np.inf if self.abstention.threshold is None else self.abstention.threshold
        return self.costs.threshold if self.costs else None


@dataclass(frozen=True)
class Predictions:
    probabilities: np.ndarray  # (n, K); 0 where a question lacks the option
    answers: np.ndarray  # (n,) index
    confidence: np.ndarray  # (n,)
    abstain: np.ndarray | None  # (n,) if the calibrator has a threshold
    answer_sets: np.ndarray | None  # (n, K) bool, if it has a coverage


@dataclass(frozen=True)
class Calibrator:
    method: str
    normalize: str
    pooled: Fit | None
    tasks: dict[str, Fit]  # with per_task
    provenance: dict[str, Provenance]  # of the tasks that it was fitted on

    @property
    def calibration_temperature(self) -> float | None:
        """None for the other methods, and where each of several tasks has its own."""
        if len(self.tasks) > 1:
            return None
        return getattr(self._fit_for(None).parameters, "calibration_temperature", None)

    def predict_proba(
        self, logits: ArrayLike, *, sampling_temperature: float = 1.0, task: str | None = None
    ) -> np.ndarray:
        """Calibrated probabilities from bare logits: (K,) for one question, or (n, K).

        Give `sampling_temperature` if the logits were already divided by one.
        """
        if self.normalize != "none":
            raise LlmcalError("this calibrator needs each option's length: give Scores to predict()")
        values = as_logits(logits, one_row=True) * checked_temperature(sampling_temperature)
        sources = [self.provenance[task]] if task in self.provenance else self.provenance.values()
        widths = {len(source.prompt.labels or ()) if source.prompt else 0 for source in sources}
        if 0 not in widths and values.shape[-1] not in widths:
            raise LlmcalError(
                f"this calibrator belongs to {first_few(widths)} labels, not {values.shape[-1]}"
            )
        logp = self._fit_for(task).parameters.apply(log_softmax(np.atleast_2d(values)))
        return _probabilities(logp).reshape(values.shape)

    def predict(
        self, scores: Scores, *, sampling_temperature: float = 1.0, force: bool = False
    ) -> Predictions:
        """Calibrate scores and decide. `force` accepts another model or prompt format."""
        top_only = is_top_only(scores)
        if top_only != next(iter(self.provenance.values())).top_only:
            raise LlmcalError(
                "a table of confidence alone and scores of every option need separate calibrators"
            )
        for task, source in scores.provenance.items():
            self.check(source, task, force=force)
        logp = log_softmax(logits_of(scores, self.normalize, sampling_temperature))
        thresholds, cutoffs = np.zeros((2, len(scores)))
        for task, rows in scores.task_rows().items():
            fit = self._fit_for(task)
            own = logp[rows, : np.flatnonzero(scores.mask[rows].any(axis=0))[-1] + 1]
            logp[rows, : own.shape[1]] = fit.parameters.apply(own)
            thresholds[rows], cutoffs[rows] = (
                fit.threshold or 0,
                fit.conformal.threshold if fit.conformal else 0,
            )
        probabilities, answers = _probabilities(logp), top_answers(logp, top_only)
        confidence = probabilities[np.arange(len(scores)), answers]
        sets = scores.mask & (probabilities >= cutoffs[:, None] * (1 - 1e-12))
        sets[np.arange(len(scores)), answers] = True
        abstain = None if fit.threshold is None else confidence.round(12) < thresholds
        return Predictions(probabilities, answers, confidence, abstain, sets if fit.conformal else None)

    def check(self, source: Provenance, task: str | None = None, *, force: bool = False) -> None:
        """Refuse scores of another model or prompt format. What is unknown cannot be checked."""
        own = [self.provenance[task]] if task in self.provenance else list(self.provenance.values())
        problem = None
        if own[0].model and source.model and not own[0].same_model(source):
            problem = f"it belongs to {own[0].model_label()}, and the scores to {source.model_label()}"
        elif source.prompt:
            differences = [mine.prompt.differences(source.prompt) for mine in own if mine.prompt]
            if differences and all(differences):
                nearest = min(differences, key=len)
                problem = f"it belongs to another prompt format ({'; '.join(nearest)})"
        if problem and not force:
            raise LlmcalError(
                f"the calibrator does not fit: {problem}. Fit a new one, or pass --force (force=True)"
            )
        if problem:
            warn(f"the calibrator is applied by force: {problem}")

    def save(self, path: PathLike) -> None:
        content = {"format_version": FORMAT_VERSION, "calibration_temperature": self.calibration_temperature}
        write_json(path, content | asdict(self))

    def _fit_for(self, task: str | None) -> Fit:
        if self.pooled:
            return self.pooled
        if task is None and len(self.tasks) == 1:
            return next(iter(self.tasks.values()))
        if task not in self.tasks:
            raise LlmcalError(
                f"this calibrator has a fit for each of {first_few(self.tasks)}, and none for {task}"
            )
        return self.tasks[task]


def _probabilities(logp: np.ndarray) -> np.ndarray:
    return np.maximum(np.exp(logp), TINY * (logp > -np.inf))


def load_calibrator(path: PathLike) -> Calibrator:
    content = read_versioned_json(path, FORMAT_VERSION)
    if "method" not in content:
        raise LlmcalError(f"{path} is not a calibrator: `llmcal fit` makes one")
    try:
        calibrator = TypeAdapter(Calibrator).validate_python(content)
        require_choice(f"{path}: method", calibrator.method, METHODS)
        require_choice(f"{path}: normalize", calibrator.normalize, NORMALIZATIONS)
        parameters = TypeAdapter(METHODS[calibrator.method])

        def typed(fit: Fit) -> Fit:
            return replace(fit, parameters=parameters.validate_python(fit.parameters))

        tasks = {name: typed(fit) for name, fit in calibrator.tasks.items()}
        calibrator = replace(calibrator, pooled=calibrator.pooled and typed(calibrator.pooled), tasks=tasks)
    except ValidationError as error:
        fault = error.errors()[0]
        raise LlmcalError(
            f"{path} is not a calibrator: {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        ) from error
    if not calibrator.provenance or not (calibrator.pooled or tasks):
        raise LlmcalError(f"{path} is not a calibrator: it holds no fit")
    if content.get("calibration_temperature") != calibrator.calibration_temperature:
        raise LlmcalError(f"{path}: calibration_temperature differs from the one under parameters")
    return calibrator
