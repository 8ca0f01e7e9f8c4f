"""Fit a calibrator and its decision rules on labelled scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llmcal.calibration.calibrator import Calibrator, Fit
from llmcal.calibration.methods import METHODS, Method, Temperature, cross_fit
from llmcal.errors import LlmcalError, require_choice, warn
from llmcal.evaluation.figures import can_fit
from llmcal.record.scores import Scores, pool
from llmcal.scoring import health as checks
from llmcal.stats import decisions
from llmcal.stats.batch import (
    MIN_QUESTIONS,
    Sample,
    by_task,
    is_top_only,
    pooled,
)
from llmcal.stats.decisions import Costs
from llmcal.stats.metrics import headline
from llmcal.stats.temperature import Likelihood, explained_fit


def fit(
    scores: Scores | Sequence[Scores],
    *,
    method: str = "temperature",
    guard: bool = True,
    per_task: bool = False,
    normalize: str = "none",
    sampling_temperature: float = 1.0,
    max_error: float | None = None,
    delta: float = 0.05,
    coverage: float | None = None,
    cost_wrong: float | None = None,
    cost_abstain: float | None = None,
) -> Calibrator:
    """Fit a calibrator on labelled scores, with any rule for abstaining or for answer sets."""
    require_choice("method", method, METHODS)
    for name, value in (("max_error", max_error), ("delta", delta), ("coverage", coverage)):
        if value is not None and not 0 < value < 1:
            raise LlmcalError(f"{name} must lie between 0 and 1, not {value}")
    costs = _costs(cost_wrong, cost_abstain, max_error)
    parts = scores if isinstance(scores, list | tuple) else [scores]
    if not all(isinstance(part, Scores) for part in parts):
        raise LlmcalError("fit takes Scores, or a list of them: see load_scores and Scores.from_logits")
    scores = pool(parts)  # type: ignore[arg-type]
    if is_top_only(scores) and (METHODS[method].needs_all_options or coverage):
        raise LlmcalError(
            "with only confidence and correct, use --method platt or isotonic, and no --coverage"
        )
    samples = by_task(scores, normalize, sampling_temperature)
    for task, sample in samples.items():
        for warning in checks.inspect(scores.take(sample.rows))[1] if scores.provenance[task].raw else ():
            warn(f"{task}: {warning}")

    def fit_one(sample: Sample, name: str) -> Fit:
        result = replace(_fit(sample, METHODS[method], guard, max_error, delta, coverage), costs=costs)
        for note in result.notes:
            warn(name + note)
        return result

    tasks = {task: fit_one(sample, f"{task}: ") for task, sample in samples.items()} if per_task else {}
    everything = None if per_task else fit_one(pooled(list(samples.values())), "")
    return Calibrator(method, normalize, everything, tasks, scores.provenance)


def _costs(wrong: float | None, abstain: float | None, max_error: float | None) -> Costs | None:
    if wrong is None and abstain is None:
        return None
    if wrong is None or abstain is None or not (0 < wrong < np.inf and 0 <= abstain < np.inf):
        raise LlmcalError("give both --cost-wrong, above 0, and --cost-abstain, 0 or more")
    if max_error is not None:
        raise LlmcalError("costs and --max-error each set the threshold for abstaining: give one of them")
    return Costs(wrong, abstain)


def _fit(
    sample: Sample,
    method: type[Method],
    guard: bool,
    max_error: float | None,
    delta: float,
    coverage: float | None,
) -> Fit:
    fitting = sample
    if max_error or coverage:
        chosen = sample.folds < decisions.FITTING_FOLDS
        if chosen.all() or not chosen.any():
            raise LlmcalError(f"{len(sample)} questions are too few to set some apart for a guarantee")
        fitting = sample.take(chosen)
    notes = [f"only {len(fitting)} questions fit the calibrator, so it is rough"] * (
        len(fitting) < MIN_QUESTIONS
    )
    if method is Temperature:
        explained = explained_fit(Likelihood(fitting), guard)
        parameters: Method = Temperature(explained.value)
        notes += explained.notes
    else:
        parameters = method.fit(fitting, guard)
    if fitting is sample:
        after = cross_fit(method, sample, guard) if can_fit(sample) else None
        figures = {"before": headline(sample), "after": headline(after)} if after else None
        return Fit(parameters, len(sample), len(sample), figures, notes)
    # The guarantees hold for this very fit, so it is never refitted on all of the questions.
    held_out = sample.take(~chosen)
    fitted, after = (part.with_logp(parameters.apply(part.logp)) for part in (fitting, held_out))
    abstention = decisions.fit_abstention(fitted, after, max_error, delta) if max_error else None
    conformal = decisions.fit_conformal(after, coverage) if coverage else None
    if abstention and abstention.threshold is None:
        outlook = (
            f"About {abstention.questions_needed:,} labelled questions would, if these error rates hold"
            if abstention.questions_needed
            else "Even its surest answers here are wrong more often than that, so more labels are "
            "unlikely to help. A stronger model, --shots or --method vector may"
        )
        notes.append(
            f"these {len(sample):,} questions cannot guarantee an error under {abstention.max_error:.3g}, "
            f"so the calibrator abstains on everything. {outlook}"
        )
    if conformal and conformal.threshold == 0:
        notes.append(
            f"{len(after)} held-out questions are too few for that coverage: every set holds every option"
        )
    figures = {"before": headline(held_out), "after": headline(after)}
    return Fit(parameters, len(sample), len(fitting), figures, notes, None, abstention, conformal)
