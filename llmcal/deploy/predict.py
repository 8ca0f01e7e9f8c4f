"""Apply a calibrator to a file, and lay its predictions out as a table."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.calibration.calibrator import Calibrator, Predictions
from llmcal.calibration.stored import as_calibrator
from llmcal.deploy.new_questions import as_tasks, read_new_questions
from llmcal.deploy.predictor import Predictor
from llmcal.errors import LlmcalError, first_few, flag, tell, warn
from llmcal.importers.columns import CALIBRATOR_COLUMN, TableOptions
from llmcal.importers.sources import Source, load, paths_among
from llmcal.record.files import PathLike, check_writable, keep_inputs
from llmcal.record.prompts import option_name
from llmcal.record.scores import Kind, Scores
from llmcal.scoring.journal import Journal
from llmcal.scoring.progress import Progress, announce_requests
from llmcal.settings.flag import declared
from llmcal.settings.for_scoring import ModelSettings
from llmcal.tabular.table import column_key
from llmcal.tabular.writing import table_suffix, write_table

Columns = dict[str, list[Any]]
QUESTION_FLAGS = ("question_column", "option_columns", "context_columns", "no_header")


@dataclass(frozen=True)
class Predicted:
    scores: Scores
    predictions: Predictions
    others: Columns  # the input's other columns


def predict(
    calibrator: Calibrator | PathLike, source: Source, *, out: PathLike | None = None, **settings: Any
) -> list[dict[str, Any]]:
    """Apply a calibrator to stored scores or a table, or with `model=` to a file of new questions.

    Gives a row for each, and writes them to `out`. `settings` are the flags of `llmcal predict`.
    """
    journal = None
    if out:
        table_suffix(out)
        keep_inputs([out], paths_among([calibrator, source]))
        check_writable(out)
        journal = Journal(Path(f"{os.fspath(out)}.partial"), keeps_local_scores=True)
    fitted = as_calibrator(calibrator)
    predicted = apply_to(fitted, source, journal=journal, **settings)
    columns = prediction_columns(fitted, predicted)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if out and journal:
        write_table(out, rows)
        journal.remove()
    return rows


def apply_to(
    calibrator: Calibrator,
    source: Source,
    *,
    model: Any = None,
    tokenizer: Any = None,
    sampling_temperature: float = 1.0,
    force: bool = False,
    journal: Journal | None = None,
    **flags: Any,
) -> Predicted:
    if model is None and flags.get("base_url"):
        model = calibrator.run.model
    if model is not None:
        if sampling_temperature != 1:
            raise LlmcalError("with --model the scores are raw: leave out --sampling-temperature")
        scores, others = _ask(calibrator, source, model, tokenizer, force, journal, flags)
        predictions = calibrator.apply(scores, force=force)
    else:
        if stray := [name for name in flags if name not in TableOptions.model_fields]:
            raise LlmcalError(f"{flag(stray[0])} applies to new questions: add --model")
        scores, others = _load(calibrator, source, flags)
        predictions = calibrator.predict(scores, sampling_temperature=sampling_temperature, force=force)
    if (marked := predictions.problems.astype(bool)).any():
        outcome = "and abstain" if predictions.abstain is not None else "and are not to be trusted"
        warn(
            f"{marked.sum():,} question(s) are marked in the column `problem`, {outcome} (ids "
            f"{first_few(scores.ids[marked])}): {first_few(dict.fromkeys(predictions.problems[marked]), 2)}"
        )
    return Predicted(scores, predictions, others)


def prediction_columns(
    calibrator: Calibrator, predicted: Predicted, with_probabilities: bool = True
) -> Columns:
    scores, predictions = predicted.scores, predicted.predictions
    columns: Columns = {"task": list(scores.tasks), "id": [str(name) for name in scores.ids]}
    if scores.questions is not None:
        columns["question"] = list(scores.questions)
    names = option_names(scores)
    if scores.kind is Kind.OPTIONS:
        columns |= _answers(scores, predictions, names)
    elif "answer" in scores.features:
        columns["answer"] = [text or None for text in scores.features["answer"]]
    columns["confidence"] = [None if np.isnan(value) else value for value in predictions.confidence.tolist()]
    if predictions.abstain is not None:
        columns["abstain"] = predictions.abstain.tolist()
    if predictions.answer_sets is not None:
        columns["answer_set"] = [
            [names[slot] for slot in np.flatnonzero(kept)] for kept in predictions.answer_sets
        ]
    if any(predictions.problems):
        columns["problem"] = list(predictions.problems)
    if scores.labelled.all() and scores.kind is Kind.OPTIONS:
        columns["label"] = [names[slot] if slot < len(names) else option_name(slot) for slot in scores.labels]
    elif scores.labelled.all():
        columns["correct"] = (scores.features["correct"] == 1).tolist()
    if scores.kind is Kind.OPTIONS and with_probabilities:
        values = predictions.probabilities.astype(object)
        values[~scores.mask] = None
        columns |= {f"prob_{name}": list(column) for name, column in zip(names, values.T, strict=False)}
    columns[CALIBRATOR_COLUMN] = [calibrator.digest] * len(scores)
    ours = set(map(column_key, columns))
    for header, cells in predicted.others.items():
        columns[f"input_{header}" if column_key(header) in ours else header] = cells
    return columns


def option_names(scores: Scores) -> list[str]:
    """Their text where all questions share it, as labels do, and else their letters."""
    shared = scores.option_names
    if shared and len(set(map(column_key, shared))) == len(shared):
        return shared
    return [option_name(slot) for slot in range(scores.logprobs.shape[1])]


def _answers(scores: Scores, predictions: Predictions, names: list[str]) -> Columns:
    slots = predictions.answers
    columns: Columns = {"answer": [names[slot] if slot >= 0 else None for slot in slots]}
    if scores.options is not None and names != scores.option_names:
        pairs = zip(scores.options, slots, strict=True)
        columns["answer_text"] = [options[slot] if options and slot >= 0 else None for options, slot in pairs]
        columns["options"] = list(scores.options)
    return columns


def _load(calibrator: Calibrator, source: Source, flags: Mapping[str, Any]) -> tuple[Scores, Columns]:
    if isinstance(source, Scores):
        return source, {}
    imported = load(source, dict(flags), False, calibrator.run.columns, calibrator.fits[0].option_names)
    return imported.scores, imported.table.copied(imported.unused) if imported.table else {}


def _ask(
    calibrator: Calibrator,
    source: Source,
    model: Any,
    tokenizer: Any,
    force: bool,
    journal: Journal | None,
    flags: Mapping[str, Any],
) -> tuple[Scores, Columns]:
    if isinstance(source, Scores) or Path(source).is_dir():
        raise LlmcalError("stored scores need no --model: give a file of questions, or leave that out")
    if stray := [name for name in flags if name not in (*QUESTION_FLAGS, *declared(ModelSettings))]:
        raise LlmcalError(f"{flag(stray[0])} does not apply to new questions")
    reading = {name: value for name, value in flags.items() if name in QUESTION_FLAGS}
    options = {name: value for name, value in flags.items() if name not in QUESTION_FLAGS}
    asked, file = read_new_questions(calibrator, os.fspath(source), reading)
    tell(f"{Path(source).name} {file.columns}")
    if options.get("base_url"):
        announce_requests(
            [(task, task.questions) for task, _ in as_tasks(calibrator, asked)], options["base_url"]
        )
    predictor = Predictor(calibrator, model, tokenizer=tokenizer, force=force, **options)
    with Progress(len(asked)) as progress:
        scores = predictor.score(asked, journal, progress)
    return scores, file.table.copied([*file.layout.context, *file.table.unused(file.layout.used)])
