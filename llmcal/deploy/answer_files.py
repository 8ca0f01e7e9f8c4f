"""What a calibrator answered on new data, with any labels, whatever kind of source that came from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.calibration.calibrator import Calibrator
from llmcal.deploy.predict import apply_to, prediction_columns
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.importers.columns import CALIBRATOR_COLUMN, CORRECT, LABEL
from llmcal.importers.sources import Source
from llmcal.labels.keys import read_key
from llmcal.questions.layout import ANSWER
from llmcal.record.scores import Kind
from llmcal.tabular import numbers
from llmcal.tabular.cells import truth
from llmcal.tabular.reading import SUFFIXES, NoHeaderError, from_columns, read_table
from llmcal.tabular.table import Table

LABEL_FLAGS = ("answer_key", "answer_format", "label_column", "answer_column", "correct_column")
CUT_LINE = "not valid JSON"


@dataclass(frozen=True)
class Sheet:
    table: Table  # with the columns that `predict` writes
    confidence: np.ndarray  # (n,); NaN where there is no answer
    abstain: np.ndarray  # (n,)
    labels: list[str]  # as written; empty where there is none
    are_marks: bool  # they say right or wrong, and do not give the right answer
    by_key: bool
    keys: list[str] | None  # equal for repeats of a question

    def texts(self, name: str) -> list[str]:
        return self.table.texts(name) if name in self.table.names else [""] * len(self.table)


def read_sheet(calibrator: Calibrator, source: Source, flags: dict[str, Any]) -> Sheet:
    labelling = {name: flags.pop(name) for name in LABEL_FLAGS if name in flags}
    table = (
        None
        if flags.get("model") or flags.get("base_url")
        else _predictions(calibrator, source, bool(flags.get("force")))
    )
    keys = None
    if table is None:
        predicted = apply_to(calibrator, source, **flags)
        columns = prediction_columns(calibrator, predicted, with_probabilities=False)
        table = from_columns(
            source if isinstance(source, str | Path) else "the scores", list(columns.items())
        )
        stored = predicted.scores.features.get("fold_key")
        keys = None if stored is None or not all(stored) else list(stored)
    elif "question" in table.names:
        parts = [
            table.texts(key)
            for key in table.names
            if key in ("question", "options", "context", *_context(calibrator))
        ]
        keys = list(map(str, zip(*parts, strict=True)))
    confidence = numbers.with_gaps(table, "confidence")
    table.flag((confidence < 0) | (confidence > 1), "its confidence lies outside 0 to 1")
    abstain = _abstentions(table) | np.isnan(confidence)
    table.refuse_problems()
    sheet = Sheet(table, confidence, abstain, [""] * len(table), False, False, keys)
    return _with_labels(sheet, calibrator, labelling)


def _context(calibrator: Calibrator) -> list[str]:
    return [column for prompt in calibrator.prompts_for(None) for column in prompt.context_columns]


def _predictions(calibrator: Calibrator, source: Source, force: bool) -> Table | None:
    """The output of `predict` or the service's log, which must not be calibrated again. Else None."""
    if (
        not isinstance(source, str | Path)
        or Path(source).suffix.lower() not in SUFFIXES
        or not Path(source).is_file()
    ):
        return None
    try:
        table = read_table(source, _is_predictions)
    except (NoHeaderError, LlmcalError):  # another kind of source, whose own reader names its faults
        return None
    _forgive_cut_lines(table)
    if CALIBRATOR_COLUMN not in table.names:
        warn(f"{source} is taken for the output of `predict` with this calibrator, which it does not name")
        return table
    ours = [place for place, name in enumerate(table.texts(CALIBRATOR_COLUMN)) if name == calibrator.digest]
    if not ours and not force:
        raise LlmcalError(
            f"{source} holds the answers of another calibrator than this one. Pass --force to judge them by "
            "its promises"
        )
    if ours and len(ours) < len(table):
        warn(
            f"{len(table) - len(ours):,} of the {len(table):,} rows in {source} are another calibrator's, "
            "and are left out"
        )
        columns = {
            key: [cells[place] for place in ours] for key in table.columns for cells in [table.cells(key)]
        }
        return replace(table, numbers=[table.numbers[place] for place in ours], columns=dict(columns))
    return table


def _is_predictions(keys: list[str]) -> bool:
    has_probabilities = "answer" in keys and any(key.startswith("prob_") for key in keys)
    written_by_predict = keys[:2] == ["task", "id"] and ("abstain" in keys or has_probabilities)
    return "confidence" in keys and (CALIBRATOR_COLUMN in keys or written_by_predict)


def _forgive_cut_lines(table: Table) -> None:
    """A service that is killed may leave half a line, of an answer that it never sent."""
    cut = [number for number, cause in table.problems if cause.startswith(CUT_LINE)]
    if cut and "time" in table.names:
        table.problems = [problem for problem in table.problems if problem[0] not in cut]
        warn(
            f"{table.path}: line {first_few(cut)} was cut short, as when the service is killed, and is left "
            "out"
        )


def _abstentions(table: Table) -> np.ndarray:
    if "abstain" not in table.names:
        return np.zeros(len(table), bool)
    values = [truth(text) for text in table.texts("abstain")]
    table.problems += [
        (n, "abstain is neither true nor false")
        for n, value in zip(table.numbers, values, strict=True)
        if value is None
    ]
    return np.array(values, bool)


def _with_labels(sheet: Sheet, calibrator: Calibrator, flags: dict[str, Any]) -> Sheet:
    table = sheet.table
    if path := flags.get("answer_key"):
        key = read_key(
            path[-1] if isinstance(path, list) else path, sheet.texts("id"), sheet.texts("task"), whole=False
        )
        return replace(sheet, labels=key.texts, are_marks=key.says_correct, by_key=True)
    for flag in ("correct_column", "label_column", "answer_column"):
        if name := flags.get(flag):
            column = table.column([f"input_{name}"]) or table.required(name, "--" + flag.replace("_", "-"))
            return replace(sheet, labels=table.texts(column), are_marks=flag == "correct_column")
    remembered = calibrator.run.columns
    marks = [(name, True) for name in (remembered.get("correct_column"), *CORRECT[0], *CORRECT[1]) if name]
    names = [
        remembered.get("label_column"),
        remembered.get("answer_column"),
        *LABEL[0],
        *ANSWER[0],
        *LABEL[1],
        *ANSWER[1],
    ]
    labels = [(name, False) for name in names if name]
    for name, are_marks in marks + labels if calibrator.kind is Kind.CONFIDENCE else labels + marks:
        # The column `answer` is the model's own.
        found = table.column([f"input_{name}"])
        if not found and name.casefold() != "answer":
            found = table.column([name])
        if found and any(table.texts(found)):
            return replace(sheet, labels=table.texts(found), are_marks=are_marks)
    return sheet
