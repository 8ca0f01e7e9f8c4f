"""Fit a calibrator and its decision rules on labelled scores."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from llmcal.calibration import guarantees
from llmcal.calibration.calibrator import Calibrator, Fit
from llmcal.calibration.methods import Temperature, temperature_notes
from llmcal.calibration.recipes import AUTO, Fitter, method_for, method_names
from llmcal.calibration.rules import Costs
from llmcal.calibration.samples import labelled
from llmcal.calibration.steps import NORMALIZATIONS, apply_all, normalised, options_of
from llmcal.calibration.stored import is_calibrator
from llmcal.calibration.trials import Trial, trial
from llmcal.errors import LlmcalError, require_choice, warn
from llmcal.importers.sources import Source, paths_among, pooled_scores
from llmcal.record.files import PathLike, check_writable, keep_inputs
from llmcal.record.health import inspect
from llmcal.record.scores import Kind, Scores
from llmcal.settings.for_results import FitSettings
from llmcal.settings.validation import settled
from llmcal.stats import promises
from llmcal.stats.batch import MIN_QUESTIONS, OptionBatch, Slots
from llmcal.stats.metrics import headline
from llmcal.stats.temperature import Likelihood, both_fits


def fit(
    scores: Source | Sequence[Source], *, out: PathLike | None = None, **settings: Unpack[FitSettings]
) -> Calibrator:
    """Fit a calibrator on labelled scores or their files, with any rule for abstaining or for answer sets."""
    settings = settled(FitSettings, settings)
    require_choice("method", settings["method"], [*method_names(), AUTO])
    _costs(settings)
    sources: list[Any] = list(scores) if isinstance(scores, list | tuple) else [scores]
    if out:
        _check_out(Path(out), paths_among(sources))
    calibrator = _calibrator(pooled_scores(sources, settings), settings)
    if out:
        calibrator.save(out)
    return calibrator


def _calibrator(record: Scores, settings: FitSettings) -> Calibrator:
    if record.kind is Kind.CONFIDENCE and settings["coverage"]:
        raise LlmcalError(
            "with only confidence and correct, use --method platt or isotonic, and no --coverage"
        )
    batches = labelled(record, settings["sampling_temperature"])
    rows = record.task_rows()
    for task, part in record.by_task().items():
        for warning in inspect(part).warnings:
            warn(f"{task}: {warning}")
    pooled, tasks = None, {}
    if not settings["per_task"]:
        pooled, _ = fit_one(Fitter(batches.pooled), record, np.arange(len(record)), settings)
        for note in pooled.notes:
            warn(note)
    for task, batch in batches.tasks.items() if settings["per_task"] else ():
        try:
            tasks[task], _ = fit_one(Fitter(batch), record, rows[task], settings)
        except LlmcalError as error:
            raise LlmcalError(f"{task}: {error}") from error
        for note in tasks[task].notes:
            warn(f"{task}: {note}")
    return Calibrator(
        settings["method"], settings["normalize"], record.kind, pooled, tasks, record.run, record.prompts
    )


def fit_one(fitter: Fitter, record: Scores, rows: np.ndarray, settings: FitSettings) -> tuple[Fit, Trial]:
    """The one fitting procedure.

    These `rows` of the record are the fitter's, with any that were set aside.
    """
    batch, max_error, coverage = fitter.batch, settings["max_error"], settings["coverage"]
    scores = record if len(rows) == len(record) else record.take(rows)
    method = method_for(settings["method"], settings["normalize"], settings["guard"])
    tried = trial(fitter, method, tests_threshold=bool(max_error), tests_sets=bool(coverage))
    asked_per_answer = len(scores) / len(batch)
    notes, names = _notes(tried), scores.option_names
    result = Fit(
        tried.steps, len(batch), len(tried.fitting), None, costs=_costs(settings), option_names=names
    )
    if tried.judged:
        before = apply_all(NORMALIZATIONS[method.normalize], batch.at_rows(tried.judged.rows))
        result = replace(result, out_of_sample={"before": headline(before), "after": headline(tried.judged)})
    if max_error:
        evidence = guarantees.Evidence(tried)
        rule = evidence.abstention(max_error, settings["delta"], asked_per_answer)
        result = replace(result, abstention=rule)
        if rule.threshold is None:
            notes.append(evidence.out_of_reach(rule, method))
        elif names and isinstance(batch, OptionBatch):
            notes += evidence.uneven_labels(rule, names)
        if rule.threshold is not None and len(scores.prompts) > 1:
            notes += evidence.uneven_tasks(rule, record.tasks)
    if coverage:
        result = replace(result, conformal=(sets := guarantees.answer_sets(tried, coverage)))
        if not sets.threshold:
            notes.append(
                f"{sets.n} held-out questions are too few for that coverage: every set holds every option"
            )
    return replace(result, notes=notes, seen=_traffic(result, tried, asked_per_answer)), tried


def _check_out(out: Path, inputs: list[PathLike]) -> None:
    keep_inputs([out], inputs)
    check_writable(out)
    if out.exists() and out.suffix.lower() != ".json":
        raise LlmcalError(f"--out {out} exists, and is no calibrator: choose a name that ends in .json")
    if out.exists() and out.stat().st_size and not is_calibrator(out):
        raise LlmcalError(f"--out {out} holds a report or other data, not a calibrator: choose another name")


def _costs(settings: FitSettings) -> Costs | None:
    wrong, abstain = settings["cost_wrong"], settings["cost_abstain"]
    if wrong is None and abstain is None:
        return None
    if wrong is None or abstain is None or not (0 < wrong < np.inf and 0 <= abstain < np.inf):
        raise LlmcalError("give both --cost-wrong, above 0, and --cost-abstain, 0 or more")
    if settings["max_error"]:
        raise LlmcalError("costs and --max-error each set the threshold for abstaining: give one of them")
    return Costs(wrong, abstain)


def _notes(tried: Trial) -> list[str]:
    batch, last, notes = tried.batch, tried.steps[-1], []
    if len(tried.fitting) < MIN_QUESTIONS:
        notes.append(f"only {len(tried.fitting)} questions fit the calibrator, so it is rough")
    if repeats := int((~batch.once).sum()):
        notes.append(
            f"{repeats:,} row(s) repeat another's question. They may be copies or real traffic, so a "
            "guarantee must hold both over every row and with each question counted once"
        )
    one_label = len(batch) > 1 and len(set(batch.labels)) == 1
    if isinstance(batch, OptionBatch) and batch.slots is not Slots.NOTHING and one_label:
        notes.append(
            "every question has the same label, so these figures say nothing of the others. If the file is "
            "sorted by label, score it with --subset in place of --limit"
        )
    if isinstance(last, Temperature):
        likelihood = Likelihood.of(options_of(normalised(tried.steps, tried.fitting)))
        notes += temperature_notes(both_fits(likelihood, last.calibration_temperature))
    return notes


def _traffic(fitted: Fit, tried: Trial, asked_per_answer: float) -> promises.Traffic:
    """Every row counts in the shares, as it does in the service's log."""
    calibrated = tried.typical
    abstain = fitted.abstains(tried.batch.at_rows(calibrated.rows), calibrated)
    abstained = None if abstain is None else 1 - (1 - float(abstain.mean())) / asked_per_answer
    answers = calibrated.answers if isinstance(calibrated, OptionBatch) else None
    width = calibrated.values.shape[-1]
    return promises.traffic(calibrated.confidence, answers, width, abstained, int(calibrated.once.sum()))
