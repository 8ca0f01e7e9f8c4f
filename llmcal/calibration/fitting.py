"""Fit a calibrator and its decision rules on labelled scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.calibration import guarantees
from llmcal.calibration.calibrator import Calibrator, Fit
from llmcal.calibration.methods import Temperature, temperature_notes
from llmcal.calibration.recipes import AUTO, METHODS, Auto, Recipe, can_cross_fit, cross_fit, recipe_for
from llmcal.calibration.rules import Conformal, Costs
from llmcal.calibration.samples import labelled
from llmcal.calibration.steps import NORMALIZATIONS, Step, apply_all, normalised, options_of
from llmcal.errors import LlmcalError, require_choice, warn
from llmcal.importers.sources import Source, as_scores, paths_among
from llmcal.record.files import PathLike, check_writable, keep_inputs, read_text
from llmcal.record.health import inspect
from llmcal.record.joining import pool
from llmcal.record.scores import Kind, Scores
from llmcal.stats import drift, thresholds
from llmcal.stats.batch import MIN_QUESTIONS, Batch, OptionBatch, Slots
from llmcal.stats.metrics import headline
from llmcal.stats.temperature import Likelihood, both_fits


@dataclass(frozen=True)
class Targets:
    max_error: float | None
    delta: float
    coverage: float | None
    costs: Costs | None


def fit(
    scores: Source | Sequence[Source],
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
    out: PathLike | None = None,
    **columns: Any,
) -> Calibrator:
    """Fit a calibrator on labelled scores or their files, with any rule for abstaining or for answer sets."""
    require_choice("method", method, [*METHODS, AUTO])
    require_choice("normalize", normalize, NORMALIZATIONS)
    for name, value in (("max_error", max_error), ("delta", delta), ("coverage", coverage)):
        if value is not None and not 0 < value < 1:
            raise LlmcalError(f"{name} must lie between 0 and 1, not {value}")
    targets = Targets(max_error, delta, coverage, _costs(cost_wrong, cost_abstain, max_error))
    sources: list[Any] = list(scores) if isinstance(scores, list | tuple) else [scores]
    if out:
        _check_out(Path(out), paths_among(sources))
    record = pool([as_scores(source, **columns) for source in sources])
    if record.kind is Kind.CONFIDENCE and coverage:
        raise LlmcalError(
            "with only confidence and correct, use --method platt or isotonic, and no --coverage"
        )
    batches = labelled(record, sampling_temperature)
    parts = record.by_task()
    for task, part in parts.items():
        for warning in inspect(part).warnings:
            warn(f"{task}: {warning}")
    recipe = recipe_for(method, normalize, guard)
    if per_task:
        tasks = {
            task: _fit(batch, parts[task], recipe, targets, f"{task}: ")
            for task, batch in batches.tasks.items()
        }
        calibrator = Calibrator(method, normalize, record.kind, None, tasks, record.run, record.prompts)
    else:
        pooled = _fit(batches.pooled, record, recipe, targets, "")
        calibrator = Calibrator(method, normalize, record.kind, pooled, {}, record.run, record.prompts)
    if out:
        calibrator.save(out)
    return calibrator


def _check_out(out: Path, inputs: list[PathLike]) -> None:
    keep_inputs([out], inputs)
    check_writable(out)
    if out.exists() and out.suffix.lower() != ".json":
        raise LlmcalError(f"--out {out} exists, and is no calibrator: choose a name that ends in .json")
    if out.exists() and (text := read_text(out, 200)).strip() and '"n_fitted"' not in text:
        raise LlmcalError(f"--out {out} holds a report or other data, not a calibrator: choose another name")


def _costs(wrong: float | None, abstain: float | None, max_error: float | None) -> Costs | None:
    if wrong is None and abstain is None:
        return None
    if wrong is None or abstain is None or not (0 < wrong < np.inf and 0 <= abstain < np.inf):
        raise LlmcalError("give both --cost-wrong, above 0, and --cost-abstain, 0 or more")
    if max_error is not None:
        raise LlmcalError("costs and --max-error each set the threshold for abstaining: give one of them")
    return Costs(wrong, abstain)


def _fit(batch: Batch, scores: Scores, method: Recipe | Auto, targets: Targets, name: str) -> Fit:
    if obstacle := method.obstacle(batch):
        raise LlmcalError(name + obstacle)
    # A guarantee holds for this very fit, so one made on a part is never refitted on all of the questions.
    learns_ranking = method.learns_ranking(batch)
    holds_out = bool(targets.coverage or (targets.max_error and learns_ranking))
    fitting, judged = guarantees.split(batch) if holds_out else (batch, batch)
    recipe = method.choose(fitting) if isinstance(method, Auto) else method
    if obstacle := recipe.obstacle(fitting):
        raise LlmcalError(f"{name}among the {len(fitting)} questions that are not held out, {obstacle}")
    steps = recipe.fit(fitting)
    after = (
        apply_all(steps, judged) if holds_out else cross_fit(method, batch) if can_cross_fit(batch) else None
    )
    figures = None
    if after:
        before = apply_all(NORMALIZATIONS[method.normalize], judged)
        figures = {"before": headline(before), "after": headline(after)}
    notes = _notes(fitting, batch, steps)
    result = Fit(
        steps, len(batch), len(fitting), figures, costs=targets.costs, option_names=scores.option_names
    )
    if targets.max_error:
        if learns_ranking:
            evidence = guarantees.HeldOut(fitting, judged, recipe, steps).evidence(targets.max_error)
        else:
            evidence = guarantees.raw_evidence(batch, steps)
        rule = guarantees.abstention(evidence, targets.max_error, targets.delta, len(batch))
        # Questions that were set aside count as abstentions.
        result = replace(result, abstention=replace(rule, n=round(rule.n * len(scores) / len(batch))))
        if rule.threshold is None:
            notes.append(guarantees.out_of_reach(rule, evidence, batch, method))
        elif result.option_names and isinstance(batch, OptionBatch):
            notes += guarantees.uneven_labels(rule, evidence, result.option_names)
    if targets.coverage:
        held_out = apply_all(steps, judged.distinct())
        threshold = thresholds.conformal_threshold(np.exp(-held_out.log_losses()), targets.coverage)
        result = replace(result, conformal=Conformal(targets.coverage, threshold, len(held_out)))
        if not threshold:
            notes.append(
                f"{len(held_out)} held-out questions are too few for that coverage: every set holds every "
                "option"
            )
    for note in notes:
        warn(name + note)
    # A fitted ranking is surer of the questions that it was fitted on than it will be of new ones.
    cross_fitted = after if recipe.learns_ranking(batch) and not holds_out else None
    seen = _traffic(result, judged if learns_ranking else batch, cross_fitted, len(scores) / len(batch))
    return replace(result, notes=notes, seen=seen)


def _notes(fitting: Batch, batch: Batch, steps: list[Step]) -> list[str]:
    notes = []
    if len(fitting) < MIN_QUESTIONS:
        notes.append(f"only {len(fitting)} questions fit the calibrator, so it is rough")
    if repeats := int((~batch.once).sum()):
        notes.append(
            f"{repeats:,} row(s) repeat another's question, and a guarantee counts each question once"
        )
    one_label = len(batch) > 1 and len(set(batch.labels)) == 1
    if isinstance(batch, OptionBatch) and batch.slots is not Slots.NOTHING and one_label:
        notes.append(
            "every question has the same label, so these figures say nothing of the others. If the file is "
            "sorted by label, score it with --subset in place of --limit"
        )
    if isinstance(steps[-1], Temperature):
        likelihood = Likelihood.of(options_of(normalised(steps, fitting)))
        notes += temperature_notes(both_fits(likelihood, steps[-1].calibration_temperature))
    return notes


def _traffic(fit: Fit, batch: Batch, cross_fitted: Batch | None, asked_per_answer: float) -> drift.Traffic:
    distinct = batch.distinct()
    calibrated, abstain, _ = fit.decide(distinct)
    if cross_fitted:
        calibrated = cross_fitted.distinct()
        abstain = fit.costs.abstains(distinct, calibrated) if fit.costs else None
    answers = calibrated.answers if isinstance(calibrated, OptionBatch) else None
    width = calibrated.values.shape[-1]
    seen = drift.traffic(calibrated.confidence, answers, width, abstain)
    if seen.abstained is None:
        return seen
    return replace(seen, abstained=1 - (1 - seen.abstained) / asked_per_answer)
