"""Apply a calibrator to a file: of stored scores, of logits, or of new questions."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from llmcal.calibration.calibrator import Calibrator
from llmcal.calibration.rules import UNFAMILIAR
from llmcal.calibration.stored import as_calibrator
from llmcal.deploy.answer_files import holds_answers
from llmcal.deploy.new_questions import read_new_questions
from llmcal.deploy.predictor import Predictor
from llmcal.errors import LlmcalError, first_few, flag, tell, warn
from llmcal.importers.sources import Source, paths_among, read_source
from llmcal.record.answers import Answers
from llmcal.record.files import PathLike, check_writable, keep_inputs
from llmcal.record.scores import Scores
from llmcal.scoring.journal import Journal
from llmcal.settings.flag import changed, without_effect
from llmcal.settings.for_results import KeyFlag, PredictorSettings, PredictSettings, TableColumns
from llmcal.settings.for_scoring import ModelSettings, QuestionColumns
from llmcal.settings.validation import settled
from llmcal.tabular.writing import table_suffix, write_table


def predict(
    calibrator: Calibrator | PathLike,
    source: Source,
    *,
    model: Any = None,
    tokenizer: Any = None,
    out: PathLike | None = None,
    **settings: Unpack[PredictSettings],
) -> list[dict[str, Any]]:
    """Apply a calibrator to stored scores or a table, or with `model=` to a file of new questions.

    Gives a row for each, and writes them to `out`.
    """
    settings = settled(PredictSettings, settings)
    without_effect(changed(settings, KeyFlag), "on `predict`: `llmcal check` takes labels")
    journal = None
    if out:
        table_suffix(out)
        keep_inputs([out], paths_among([calibrator, source]))
        check_writable(out)
        journal = Journal(Path(f"{os.fspath(out)}.partial"), keeps_local_scores=True)
    columns = answers_to(as_calibrator(calibrator), source, model, tokenizer, settings, journal).columns()
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if out and journal:
        write_table(out, rows)
        journal.remove()
    return rows


def asks_a_model(model: Any, settings: ModelSettings) -> bool:
    return model is not None or bool(settings["base_url"])


def answers_to(
    calibrator: Calibrator,
    source: Source,
    model: Any,
    tokenizer: Any,
    settings: PredictSettings,
    journal: Journal | None = None,
) -> Answers:
    if asks_a_model(model, settings):
        answers = _to_questions(calibrator, source, model, tokenizer, settings, journal)
    else:
        answers = _to_scores(calibrator, source, settings)
    if (marked := answers.problems.astype(bool) & (answers.problems != UNFAMILIAR)).any():
        outcome = "and abstain" if answers.abstain is not None else "and are not to be trusted"
        warn(
            f"{marked.sum():,} question(s) are marked in the column `problem`, {outcome} (ids "
            f"{first_few(answers.ids[marked])}): {first_few(dict.fromkeys(answers.problems[marked]), 2)}"
        )
    return answers


def _to_scores(calibrator: Calibrator, source: Source, settings: PredictSettings) -> Answers:
    if stray := list(changed(settings, QuestionColumns, ModelSettings)):
        raise LlmcalError(f"{flag(stray[0])} applies to new questions: add --model")
    found = read_source(source, settings, None, calibrator.run.columns, calibrator.fits[0].option_names)
    others: dict[str, list[Any]] = {}
    if not isinstance(found, Scores):
        if holds_answers(list(found.table.names)) and not settings["force"]:
            raise LlmcalError(
                f"{found.table.path} holds answers that are calibrated already, and would be calibrated "
                "twice. Give the model's own scores, or judge these with `llmcal check`"
            )
        others = found.table.copied(found.unused)
        found = found.finished(found.scores)
    tau, force = settings["sampling_temperature"], settings["force"]
    return _beside(calibrator.predict(found, sampling_temperature=tau, force=force), others)


def _to_questions(
    calibrator: Calibrator,
    source: Source,
    model: Any,
    tokenizer: Any,
    settings: PredictSettings,
    journal: Journal | None,
) -> Answers:
    if settings["sampling_temperature"] != 1:
        raise LlmcalError("with --model the scores are raw: leave out --sampling-temperature")
    if isinstance(source, Scores) or Path(source).is_dir():
        raise LlmcalError("stored scores need no --model: give a file of questions, or leave that out")
    if stray := list(changed(settings, TableColumns)):
        raise LlmcalError(f"{flag(stray[0])} does not apply to new questions")
    reading = changed(settings, QuestionColumns) | {"id_column": settings["id_column"]}
    asked, file = read_new_questions(calibrator, os.fspath(source), reading)
    tell(f"{Path(source).name} {file.columns}")
    predictor = Predictor(calibrator, model, tokenizer=tokenizer, **changed(settings, PredictorSettings))
    answers = predictor.answer(asked, journal, show_progress=True)
    return _beside(answers, file.table.copied([*file.layout.context, *file.table.unused(file.layout.used)]))


def _beside(answers: Answers, others: dict[str, list[Any]]) -> Answers:
    return replace(answers, others={name: np.fromiter(cells, object) for name, cells in others.items()})
