"""Apply a calibrator to a file: of stored scores, of logits, or of new questions."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from llmcal.data.definitions import named_rows
from llmcal.data.keys import CORRECT, LabelColumn
from llmcal.data.marking import with_labels
from llmcal.data.predictions import PredictionTable
from llmcal.data.question_files import CONTEXT, open_table, to_questions
from llmcal.data.questions import Question
from llmcal.data.reading import InMemory, NoHeaderError, index_of, wrapped
from llmcal.data.sources import CALIBRATED_ALREADY, Source, read_source
from llmcal.data.table import Table, column_key
from llmcal.data.writing import RowList, emptied, replace_table, table_output, table_suffix
from llmcal.errors import LlmcalError, first_few, flag, tell, warn
from llmcal.keywords import public, settled
from llmcal.record.answers import FALLBACK, Answers, Columns, is_computed, joined
from llmcal.record.files import PathLike, check_output, text_output
from llmcal.record.joining import concat
from llmcal.record.prompts import PromptFormat
from llmcal.record.scores import Kind, Scores
from llmcal.risk.calibrator import Calibrator
from llmcal.risk.cascade import partners, with_deferred
from llmcal.risk.check import would_flatter
from llmcal.risk.stored import as_calibrator
from llmcal.scoring.scorer import Journal
from llmcal.serving.answer_files import holds_answers
from llmcal.serving.predictor import (
    AS_FITTED,
    NO_CASCADE,
    Asked,
    CalibratedModel,
    ModelConfig,
    as_tasks,
    composed,
    default_task,
    first_task,
    is_composed,
    is_config,
    open_fallback,
    prompt_for,
    question_parts,
    read_config,
)
from llmcal.settings import (
    IncludedTemperature,
    KeyFlag,
    ModelSettings,
    PredictSettings,
    QuestionColumns,
    SourceSettings,
    TableColumns,
    TaskSettings,
    changed,
    without_effect,
)

# A line of the service's log has answers too, but starts with its format version.
PREDICTIONS = table_output(
    "an output of `llmcal predict`", lambda keys: keys[0] == "task" and holds_answers(keys)
)
JOURNAL = text_output("the replies of an unfinished `llmcal predict`", '\n{"key": ')


class Predictions(RowList):
    calibrator: Calibrator
    labelled: Answers  # those of the answers that came with a label

    @property
    def are_fitted_on(self) -> bool:
        """Whether these very questions shaped the calibrator, so that they cannot check it."""
        return would_flatter(self.calibrator, self.labelled, is_traffic=False)


@public
def predict(
    calibrator: Calibrator | PathLike,
    source: Source,
    *,
    model: Any = None,
    tokenizer: Any = None,
    fallback: Source | Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    **settings: Unpack[PredictSettings],
) -> Predictions:
    """Apply a calibrator, and return a dictionary for each row, in a list that has `to_frame()`.

    Parameters
    ----------
    calibrator : Calibrator or path
        What `fit` returned or wrote.
    source : Scores, path or DataFrame
        New questions, stored scores or a table of predictions. With `model`, it is read as questions.
    model : str, path or object, optional
        The model to ask, with the calibrator's own prompt. The default is the one that was calibrated.
    tokenizer : optional
        The tokenizer of a loaded model.
    fallback : Scores, path or dict, optional
        For a cascade: the fallback model's scores, or a config with that model and its connection.
    out : path, optional
        A .csv, .tsv, .xlsx, .json, .jsonl or .parquet file to write the rows to.

    Examples
    --------
    >>> rows = llmcal.predict("calibrator.json", "runs/smol", out="answers.csv")
    """
    without_effect(changed(settings, KeyFlag), "on `predict`: `llmcal check` takes labels")
    journal = None
    if out:
        table_suffix(out)
        check_output(out, PREDICTIONS, [calibrator, source, fallback, settings["answer_key"]])
        check_output(replies := Path(f"{os.fspath(out)}.partial"), JOURNAL)
        journal = Journal(replies, keeps_local_scores=True)
    fitted = as_calibrator(calibrator)
    second = read_fallback(fitted, fallback, settings["force"])
    config = ModelConfig(model, tokenizer, changed(settings, ModelSettings), journal)
    answers = answers_to(source, fitted, config, second, settings)
    columns = answers.columns()
    rows = Predictions(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    rows.frame_index = index_of(source)
    rows.calibrator, rows.labelled = fitted, answers.take(answers.labelled_as.known)
    if out and journal:
        replace_table(out, rows, _edited)
        # If the fallback model failed on some questions, the journal lets a second run ask only those.
        if not np.any((answers.answered_by == FALLBACK) & np.isnan(answers.confidence)):
            journal.remove()
    return rows


def _edited(old: Table, new: Table) -> list[str]:
    """The columns of an earlier output whose cells the new one would not give again.

    A column that came from the input looks like one that a person added, so both are kept.
    """

    def is_repeated(*keys: str) -> bool:
        """Whether each old row that fills the last of these columns is among the new rows."""
        if not all(key in old.names and key in new.names for key in keys):
            return False
        before, after = (zip(*map(table.texts, ("id", *keys)), strict=True) for table in (old, new))
        return {row for row in before if row[-1]} <= set(after)

    carried = [key for key in old.names if not is_computed(key)]
    if is_repeated("calibrator", "confidence"):  # the same run, which must decide as it did
        expected = [*carried, *(key for key in ("answer", "abstain") if key in old.names)]
    elif is_repeated("question"):
        expected = carried
    else:
        return emptied(old, new, carried)
    return [key for key in expected if any(old.texts(key)) and not is_repeated(key)]


def read_fallback(calibrator: Calibrator, given: Any, force: bool) -> CalibratedModel | Scores | None:
    """What answers a cascade's deferred questions: the fallback model itself, or its stored scores."""
    if given is None or is_config(given):
        return open_fallback(calibrator, read_config(given), force)
    if not calibrator.fallback:
        raise LlmcalError(NO_CASCADE)
    return fallback_scores(calibrator.fallback.calibrator, given)


def fallback_scores(own: Calibrator, source: Source) -> Scores:
    """A table is read by the column names that the fallback model's own calibrator remembers."""
    found = read_source(source, settled(SourceSettings, {}), None, own.run.columns, own.fits[0].option_names)
    return found if isinstance(found, Scores) else _marked(found, own)


def answers_to(
    source: Source,
    calibrator: Calibrator,
    config: ModelConfig,
    fallback: CalibratedModel | Scores | None,
    settings: PredictSettings,
) -> Answers:
    """Answer a source's rows. Without a `fallback`, the questions that a cascade defers abstain."""
    blocks, others = _read_input(source, calibrator, config, settings)
    parts, stateless = [], []
    for block in blocks:
        parts.append(calibrator.apply(block, settings["sampling_temperature"], settings["force"]))
        features = {name: values for name, values in block.features.items() if name != "hidden_state"}
        stateless.append(replace(block, features=features))
    answers, scores = joined(parts), concat(stateless)
    deferred = np.flatnonzero(answers.answered_by == FALLBACK)
    if isinstance(fallback, CalibratedModel):
        fallback.journal = config.journal
        answers = fallback.take_over(answers, _questions_in(scores), show_progress=True)
    elif fallback and calibrator.fallback and len(deferred):
        own = calibrator.fallback.calibrator
        theirs = own.predict(partners(scores, fallback, deferred), force=settings["force"])
        answers = with_deferred(answers, deferred, theirs, own)
    if (missing := ~answers.has_answer).any():
        warn(
            f"{missing.sum():,} question(s) are marked in the column `problem`, and have no answer (ids "
            f"{first_few(answers.ids[missing])}): {first_few(dict.fromkeys(answers.problems[missing]), 2)}"
        )
    return replace(answers, others={header: np.fromiter(cells, object) for header, cells in others.items()})


def _read_input(
    source: Source, calibrator: Calibrator, config: ModelConfig, settings: PredictSettings
) -> tuple[Iterable[Scores], Columns]:
    """Read stored scores, or have the model score new questions in blocks. Also returns any other columns."""
    if config.model is None and not settings["base_url"]:
        try:
            scores, others = _read_scores(calibrator, source, settings)
            return [scores], others
        except NoHeaderError:
            # The table has no scores, so it holds questions. Only a local model can be opened by its name.
            if not (calibrator.run.model and calibrator.run.weights and calibrator.prompts_for(None)):
                raise
    table = wrapped(os.fspath(source) if isinstance(source, os.PathLike) else source)
    if not isinstance(table, InMemory) and (not isinstance(table, str) or Path(table).is_dir()):
        raise LlmcalError("stored scores need no --model: give a file of questions, or leave that out")
    asked, others = _read_questions(calibrator, table, settings)
    model = CalibratedModel(calibrator, config, settings["force"])
    return model.blocks(asked, show_progress=True), others


def _questions_in(scores: Scores) -> list[Asked]:
    if scores.questions is None:
        raise LlmcalError("these scores lack the questions' text: give --fallback scores, not a config")
    options, contexts = (scores.features.get(name, [None] * len(scores)) for name in ("options", "context"))
    rows = zip(scores.tasks, scores.ids, scores.questions, options, contexts, strict=True)
    return [
        Asked(task, Question(str(name), text, list(listed or ()), context=json.loads(context or "{}")))
        for task, name, text, listed, context in rows
    ]


def _read_scores(calibrator: Calibrator, source: Source, settings: PredictSettings) -> tuple[Scores, Columns]:
    found = read_source(source, settings, None, calibrator.run.columns, calibrator.fits[0].option_names)
    if stray := list(changed(settings, QuestionColumns, ModelSettings)):
        raise LlmcalError(f"{flag(stray[0])} applies to new questions, and these are scores")
    if isinstance(found, Scores):
        calibrator.check_scores(found, settings["force"])
        return found, {}
    # Only its layout gives an old file of answers away, and an honest table may share that layout.
    if holds_answers(list(found.table.names)) and not settings["force"]:
        raise LlmcalError(f"{found.table.path} {CALIBRATED_ALREADY}. If it does not, pass --force")
    others = found.table.copied(found.unused)
    if calibrator.fallback and (marks := _marks_in(found, calibrator)):
        # That column grades the primary model's answers, and not the cascade's.
        scores, others = _marked(found, calibrator), _as_the_models(others, found.table.names[marks.column])
    else:
        scores = found.finished(found.scores)
    calibrator.check_scores(scores, settings["force"])
    return scores, others


def _as_the_models(columns: Columns, *headers: str) -> Columns:
    """Rename columns that are about a model's own answers, so that `check` does not take them for labels."""
    return {f"model_{name}" if name in headers else name: cells for name, cells in columns.items()}


def _marks_in(found: PredictionTable, calibrator: Calibrator) -> LabelColumn | None:
    column = found.table.column([calibrator.run.columns.get("correct_column") or "", *chain(*CORRECT)])
    return LabelColumn.beside(found.table, column, are_marks=True) if column else None


def _marked(found: PredictionTable, calibrator: Calibrator) -> Scores:
    """The table's scores, labelled by its own column of right and wrong if it has one."""
    marks = _marks_in(found, calibrator) if calibrator.kind is Kind.CONFIDENCE else None
    return found.finished(with_labels(found.scores, marks, found.settings) if marks else found.scores)


def _read_questions(
    calibrator: Calibrator, path: str | InMemory, settings: PredictSettings
) -> tuple[list[Asked], Columns]:
    """Read and check new questions before the model loads. Also returns the columns to copy."""
    if stray := list(changed(settings, TableColumns, IncludedTemperature)):
        raise LlmcalError(f"{flag(stray[0])} does not apply to new questions")
    prompt, remembered = prompt_for(calibrator, first_task(calibrator)), calibrator.run.columns
    flags = changed(settings, QuestionColumns) | {"id_column": settings["id_column"], "unlabelled": True}
    flags |= {"labels": prompt.labels, "style": "open" if prompt.style == "open" else None}
    options: Any = settled(TaskSettings, flags)
    table = open_table(path, options, also=remembered.get("question_column"))
    for name in ("question_column", "option_columns", "id_column"):
        if not options[name] and _is_there(table, remembered.get(name)):
            options[name] = remembered[name]
    options["context_columns"] = _context_columns(table, prompt, options["context_columns"])
    file = to_questions(table, options, merges=False)  # each row gets an answer
    if (by := calibrator.by) and by.source == "column" and not table.holds(by.column):
        calibrator.refuse_lacking_column(settings["force"])
    asked = []
    for question, (number, row) in zip(file.questions, named_rows(table), strict=True):
        own_prompt = prompt_for(calibrator, question.group)
        cells = dict(zip(own_prompt.context_columns, question.context.values(), strict=False))
        text = question.text
        if own_prompt.question_template and question_parts(own_prompt) <= row.keys():
            text = composed(own_prompt, row)
        elif own_prompt.question_template and not (settings["force"] or is_composed(own_prompt, text)):
            raise LlmcalError(
                f"{table.path}, {table.unit} {number}: the calibrator's questions were made from the columns "
                f"{first_few(sorted(question_parts(own_prompt)))}, and this file has {table.listing}. Add "
                "those, or pass --force if each question holds all of them already"
            )
        task = question.group or default_task(calibrator)
        asked.append(Asked(task, replace(question, text=text, context=cells)))
    for job in as_tasks(calibrator, asked):
        for question in job.questions:
            job.request(question)  # refuses one that its prompt cannot take
    tell(f"{Path(str(path)).name} {file.columns}")
    kept = [*file.layout.context, *file.table.unused(file.layout.used)]
    if isinstance(path, InMemory):  # the caller's code knows the columns by their own names, so all are kept
        written_anyway = {"task", "id", "question", "options"}.difference(kept)
        kept = [key for key in file.table.names if key not in written_anyway]
    others = file.table.copied(kept)
    if holds_answers(list(table.names)):
        others = _as_the_models(others, "answer", "correct")
    return asked, others


def _is_there(table: Table, names: str | list[str] | None) -> bool:
    return all(map(table.holds, names if isinstance(names, list) else [names]))


def _context_columns(table: Table, prompt: PromptFormat, named: list[str] | None) -> list[str]:
    """The file's columns that stand for the calibrator's, in their order."""
    wanted, parts = prompt.context_columns, question_parts(prompt)
    if not wanted:
        left = named or [key for key in table.names if key in CONTEXT and key not in map(column_key, parts)]
        if left:
            warn(f"{AS_FITTED}: {first_few(left)} is left out. To use that, score and fit again")
        return []
    names = named or wanted
    if len(names) != len(wanted) or not _is_there(table, names):
        raise LlmcalError(
            f"this calibrator's prompt also takes {first_few(wanted)}, and {table.path} has {table.listing}. "
            "Name as many columns, in that order, with --context-columns"
        )
    are_its_own = sorted(map(column_key, names)) == sorted(map(column_key, wanted))  # in any order
    return wanted if are_its_own else names
