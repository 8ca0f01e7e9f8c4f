"""A table of predictions: logits or probabilities with a label, or confidence with correct."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.errors import LlmcalError, first_few
from llmcal.record.prompts import fold_key
from llmcal.record.provenance import Provenance
from llmcal.record.scores import PROBABILITY_SUM_SLACK, Scores
from llmcal.tabular.answers import answer_indexes
from llmcal.tabular.reading import Table, cell_text, read_table

EXPECTED = "logit_* or prob_* columns and label, or else confidence and correct"
TRUTH = dict.fromkeys(("1", "true", "yes", "y", "t", "correct", "right"), 0) | dict.fromkeys(
    ("0", "false", "no", "n", "f", "incorrect", "wrong"), 1
)  # as a label: column 0 is the answer that was given
_OPTION_COLUMN = re.compile(r"(logit|logprob|prob)_(.+)")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def read_predictions(path: Path, answer_format: str | None = None, labelled: bool = True) -> Scores:
    table = read_table(
        path, lambda keys: "confidence" in keys or any(map(_OPTION_COLUMN.fullmatch, keys)), EXPECTED
    )
    columns = [key for key in table.names if _OPTION_COLUMN.fullmatch(key) and table.column([key])]
    tasks = _texts(table, "task")
    ids = _texts(table, "id")
    build = _from_options if columns else _from_confidence
    scores = build(table, columns, tasks or path.stem, answer_format, labelled)
    if ids:
        scores = replace(scores, ids=np.array(ids, object))
    if column := table.column(["question"]):
        texts = [cell_text(row.get(column)) for _, row in table.rows]
        scores = replace(scores, questions=np.array(texts, object))
        # Without its options a text may stand for many questions, as "Which is true?" does.
        if all(texts) and len(set(texts)) > len(texts) / 4:
            scores = replace(scores, fold_keys=np.array([fold_key(text, []) for text in texts], object))
    return scores


def _from_options(
    table: Table, columns: list[str], tasks: Any, answer_format: str | None, labelled: bool
) -> Scores:
    kinds = {key.partition("_")[0] for key in columns}
    if len(kinds) > 1 or len(columns) < 2:
        raise LlmcalError(
            f"{table.path} needs two or more option columns of one kind; it has {first_few(columns)}"
        )
    columns = _in_slot_order(columns)
    names = [re.sub(r"^[a-z]+[\s_-]+", "", table.names[key], flags=re.IGNORECASE) for key in columns]
    probabilities = kinds == {"prob"}
    values = _numbers(table, columns, _probabilities_problem if probabilities else _logits_problem)
    labels = None
    if labelled:
        column = _required(table, "label")
        answers = [(number, cell_text(row.get(column)), names) for number, row in table.rows]
        labels = answer_indexes(table, answers, answer_format, ["text", "index0"])
        for (number, answer, _), label, row in zip(answers, labels, values, strict=True):
            if row[label] == -np.inf:
                table.problems.append(
                    (number, f"the label is {answer}, but {table.names[columns[label]]} is empty")
                )
    table.refuse_problems()
    scores = (Scores.from_probabilities if probabilities else Scores.from_logits)(values, labels, tasks=tasks)
    options = np.empty(len(scores), object)
    options.fill(names)
    return replace(scores, options=options)


def _from_confidence(table: Table, _: list[str], tasks: Any, __: str | None, labelled: bool) -> Scores:
    confidence = _numbers(table, [_required(table, "confidence")], _confidence_problem)[:, 0]
    labels = None
    if labelled:
        column = _required(table, "correct")
        written = [cell_text(row.get(column)) for _, row in table.rows]
        labels = [TRUTH.get(re.sub(r"[.,]0+$", "", text.lower()), -1) for text in written]
        for (number, _), text, label in zip(table.rows, written, labels, strict=True):  # type: ignore[assignment]
            if label < 0:
                table.problems.append((number, f"correct is {text!r}: write true or false, or 1 or 0"))
    table.refuse_problems()
    scores = Scores.from_probabilities(np.column_stack([confidence, 1 - confidence]), labels, tasks=tasks)
    return replace(scores, provenance=dict.fromkeys(scores.provenance, Provenance(top_only=True)))


def _required(table: Table, name: str) -> str:
    if column := table.column([name]):
        return column
    raise LlmcalError(f"{table.path} needs {EXPECTED}; it has no column {name}")


def _in_slot_order(columns: list[str]) -> list[str]:
    """Lettered or numbered columns mean the same slots in whatever order they were saved."""
    suffixes = {key: key.partition("_")[2] for key in columns}
    if all(suffix.isdecimal() for suffix in suffixes.values()):
        return sorted(columns, key=lambda key: int(suffixes[key]))
    return sorted(columns) if all(len(suffix) == 1 for suffix in suffixes.values()) else columns


def _texts(table: Table, name: str) -> list[str] | None:
    if not (column := table.column([name])):
        return None
    texts = [cell_text(row.get(column)) for _, row in table.rows]
    table.problems += [
        (n, f"its {name} is empty") for (n, _), text in zip(table.rows, texts, strict=True) if not text
    ]
    return texts


def _numbers(table: Table, columns: list[str], problem_of: Callable[[list[float]], str | None]) -> np.ndarray:
    """(n, columns), with -inf for an empty cell."""
    values = np.full((len(table.rows), len(columns)), -np.inf)
    marks, grouped = set(), []
    for out, (number, row) in zip(values, table.rows, strict=True):
        found = []
        for slot, column in enumerate(columns):
            text = cell_text(row.get(column)).lower().replace("\u2212", "-")
            digits = text.removesuffix("%").rstrip()
            if text in ("", "-inf", "-infinity"):
                continue
            if not _NUMBER.fullmatch(digits) or not math.isfinite(value := float(digits.replace(",", "."))):
                table.problems.append(
                    (number, f"{table.names[column]} is {text[:30]!r}, which is not a number")
                )
                break
            out[slot] = value / 100 if digits != text else value
            found.append(out[slot])
            if mark := "," if "," in digits else "." if "." in digits else None:
                if _THOUSANDS.fullmatch(digits):
                    grouped.append((number, mark, text))
                else:
                    marks.add(mark)
        else:
            if problem := problem_of(found):
                table.problems.append((number, problem))
    for number, mark, text in grouped:
        if marks - {mark}:
            table.problems.append(
                (number, f"{text} could be in thousands: use one decimal mark, and no grouping")
            )
    return values


def _logits_problem(values: list[float]) -> str | None:
    return "it has fewer than two options" if len(values) < 2 else None


def _probabilities_problem(values: list[float]) -> str | None:
    if not all(0 <= value <= 1 for value in values):
        return (
            "its values lie outside 0 to 1: name the columns logit_* for logits, or write percentages as 72%"
        )
    if not 0 < sum(values) <= 1 + PROBABILITY_SUM_SLACK:
        return f"its probabilities sum to {sum(values):.3g}"
    return _logits_problem(values)


def _confidence_problem(values: list[float]) -> str | None:
    if not values:
        return "its confidence is empty"
    return None if 0 <= values[0] <= 1 else "its confidence lies outside 0 to 1: write a percentage as 72%"
