"""Questions from a user's own file, which needs no task definition."""

import ast
import json
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from llmcal.errors import LlmcalError, first_few, warn
from llmcal.questions.task import Question, TaskOptions, option_problem
from llmcal.record.prompts import MAX_OPTIONS, option_name
from llmcal.tabular.answers import READINGS, answer_indexes, caseless
from llmcal.tabular.reading import Table, cell_text, column_key, read_table

QUESTION_COLUMNS = ("question", "text")
LIST_COLUMNS = ("choices", "options")
ANSWER_COLUMNS = ("answer", "label", "answerkey", "answer_key", "correct_answer")
NEW_QUESTIONS = "For questions without answers, use `llmcal predict --model`"
_SLOT_COLUMN = re.compile(r"(?:(?:option|choice|answer)_?)?([a-z])|(?:option|choice)_?([0-9]{1,3})")


def read_questions(path: str, options: TaskOptions) -> tuple[list[Question], list[str] | None]:
    """The file's questions and, if it is a classification task, its labels."""
    wanted = [options.question_column] if options.question_column else QUESTION_COLUMNS
    expected = f"a column named {' or '.join(wanted)} (--question-column names another)"
    table = read_table(path, lambda keys: any(column_key(name) in keys for name in wanted), expected)
    text_column = str(table.column(wanted, "--question-column"))
    answer_column = None if options.unlabelled else _answer_column(table, options)
    columns = [] if options.labels else _option_columns(table, options, {text_column, answer_column})
    labels = None if columns else options.labels or _labels_found(table, text_column, answer_column, options)
    id_column, group_column = table.column(["id"]), table.column(["task"])
    used = {text_column, id_column, group_column, *columns}
    spare = {key: name for key, name in table.names.items() if options.unlabelled and key not in used}
    questions, answers, seen = [], [], set()
    for position, (number, row) in enumerate(table.rows):
        try:
            text = _text(row.get(text_column), f"its {table.names[text_column]}")
            choices = labels or _row_options([row.get(column) for column in columns])
            group = _text(row.get(group_column), "its task") if group_column else None
            name = _text(row.get(id_column), "its id") if id_column else str(position)
            if (group, name) in seen:
                raise LlmcalError(f"the id {name} is used twice")
        except LlmcalError as error:
            table.problems.append((number, str(error)))
            continue
        seen.add((group, name))
        others = {header: cell_text(row.get(key)) for key, header in spare.items()}
        questions.append(Question(name, text, choices, None, group, others))
        answers.append((number, cell_text(row.get(answer_column or "")), choices))
    if not answer_column:
        table.refuse_problems()
        return questions, labels
    # Where the labels' own names fit every row, they are what was meant, even if they are 1 to 5.
    named = labels and {caseless(answer) for _, answer, _ in answers} <= set(map(caseless, labels))
    indexes = answer_indexes(table, answers, options.answer_format, ["text"] if named else list(READINGS))
    if len(indexes) >= 5 and len(set(indexes)) == 1:
        warn(
            f"every right answer in {path} is option {option_name(indexes[0])}, so a liking for that slot "
            "looks like knowledge: mix the answers"
        )
    return [replace(q, label=index) for q, index in zip(questions, indexes, strict=True)], labels


def _answer_column(table: Table, options: TaskOptions) -> str:
    wanted = [options.answer_column] if options.answer_column else ANSWER_COLUMNS
    if column := table.column(wanted, "--answer-column"):
        return column
    raise LlmcalError(
        f"{table.path} has no column named {' or '.join(wanted[:2])}; it has "
        f"{first_few(table.names.values(), 10)}. Name it with --answer-column, or pass --unlabelled"
    )


def _option_columns(table: Table, options: TaskOptions, taken: set[str | None]) -> list[str]:
    if options.option_columns:
        if missing := [name for name in options.option_columns if not table.column([name])]:
            raise LlmcalError(
                f"{table.path} has no column {first_few(missing)}; it has {first_few(table.names.values(), 10)}"
            )
        return [column_key(name) for name in options.option_columns]
    slots: dict[int, str] = {}
    for key in table.names:
        if key not in taken and (match := _SLOT_COLUMN.fullmatch(key)) and table.column([key]):
            slot = ord(match[1]) - ord("a") + 1 if match[1] else int(match[2])
            if slots.setdefault(slot, key) != key:
                raise LlmcalError(f"{table.path} has both {slots[slot]} and {key}: use --option-columns")
    if listed := table.column(LIST_COLUMNS, "--option-columns"):
        return [listed]
    if len(slots) < 2:
        return []
    if min(slots) > 1 or max(slots) - min(slots) >= len(slots):
        names = first_few(table.names[slots[slot]] for slot in sorted(slots))
        raise LlmcalError(
            f"{table.path}: the option columns {names} have a gap. Name them with --option-columns"
        )
    return [slots[slot] for slot in sorted(slots)]


def _labels_found(
    table: Table, text_column: str, answer_column: str | None, options: TaskOptions
) -> list[str]:
    written = Counter(cell_text(row.get(answer_column or "")) for _, row in table.rows)
    spellings: dict[str, str] = {}
    for label, _ in written.most_common():
        spellings.setdefault(caseless(label), label)
    labels = [spellings[key] for key in sorted(spellings) if key]
    if answer_column and not labels:
        raise LlmcalError(f"{table.path}: the column {table.names[answer_column]} is empty. {NEW_QUESTIONS}")
    classifying = text_column != "question" or options.instruction
    coded = all(len(label) == 1 or re.fullmatch(r"-?[\d.]+", label) for label in labels)
    if not classifying or coded or not 2 <= len(labels) <= MAX_OPTIONS:
        raise LlmcalError(
            f"{table.path} has no options. Give it a `choices` column or columns A, B, …, name its own with "
            "--option-columns, or list the labels of a classification task with --labels"
        )
    bare = [unicodedata.normalize("NFKC", caseless(label)).rstrip(".,;:!") for label in labels]
    if twins := [repr(label) for label, key in zip(labels, bare, strict=True) if bare.count(key) > 1]:
        raise LlmcalError(
            f"{table.path}: the labels {first_few(twins)} look alike. Mend them, or give --labels"
        )
    warn(f"the labels come from {table.path}: {first_few(labels, 20)}. Give --labels to catch misspelt ones")
    return labels


def _text(cell: Any, what: str) -> str:
    if isinstance(cell, list | dict):
        raise LlmcalError(f"{what} is not text")
    if not (text := cell_text(cell)):
        raise LlmcalError(f"{what} is empty")
    return text


def _row_options(cells: list[Any]) -> list[str]:
    items = _listed(cells[0]) if len(cells) == 1 else cells
    while items and cell_text(items[-1]) == "":
        items = items[:-1]
    options = [
        _text(item, f"option {option_name(slot)}") for slot, item in enumerate(items[: MAX_OPTIONS + 1])
    ]
    if problem := option_problem(items):
        raise LlmcalError(problem)
    return options


def _listed(cell: Any) -> list[Any]:
    """A list of options, as JSON, Hub data sets or pandas write it."""
    if isinstance(cell, str):
        for parse in (partial(json.loads, parse_float=str, parse_int=str), ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell.strip())
                break
    if isinstance(cell, dict):
        names = [column_key(name) for name in cell]
        if "text" in cell:
            cell = cell["text"]
        elif sorted(names) == [option_name(slot).lower() for slot in range(len(names))]:
            cell = [value for _, value in sorted(zip(names, cell.values(), strict=True))]
    if not isinstance(cell, list | tuple):
        raise LlmcalError('its options are not a list such as ["yes", "no"]')
    return list(cell)
