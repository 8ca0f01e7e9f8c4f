"""Give questions the right answers that their rows hold."""

from dataclasses import replace
from typing import Any, NamedTuple

from llmcal.errors import LlmcalError, warn
from llmcal.labels.readings import READINGS, Label, answer_indexes, by_text
from llmcal.questions.choices import Choices
from llmcal.questions.task import Question
from llmcal.record.features import OTHER
from llmcal.settings.for_scoring import TaskSettings
from llmcal.tabular.cells import caseless, cell_text, structured
from llmcal.tabular.exports import label_texts
from llmcal.tabular.table import Table


class Row(NamedTuple):
    number: int
    question: Question
    listed: Choices
    answer: Any


def is_other(label: str, options: TaskSettings) -> bool:
    return bool(label) and caseless(label) == caseless(options["other_label"] or "")


def with_answers(
    table: Table, rows: list[Row], options: TaskSettings, labels: list[str] | None
) -> list[Question]:
    """`labels` are those of a classification task."""
    if options["unlabelled"]:
        return [row.question for row in rows]
    if rows and not rows[0].question.options:
        if options["other_label"]:
            raise LlmcalError(f"{table.path} has open questions, with no options: leave out --other-label")
        return [replace(row.question, accepted=_accepted(table, row)) for row in rows]
    indexes = _indexes(table, rows, options, labels)
    return [replace(row.question, label=index) for row, index in zip(rows, indexes, strict=True)]


def merged(table: Table, rows: list[Row], questions: list[Question], allowed: bool = True) -> list[Question]:
    """One question for each id, though several annotators labelled it. Refuses a table with any problem."""
    kept: dict[tuple[str | None, str], tuple[Row, Question]] = {}
    for row, question in zip(rows, questions, strict=True):
        earlier, first = kept.setdefault((question.group, question.id), (row, question))
        if row is not earlier and not (allowed and row.question == earlier.question):
            table.problems.append(
                (row.number, f"the id {first.id} is used twice: pass --id-column NAME|none")
            )
        elif question != first:
            cause = f"the id {first.id} has another answer in {table.unit} {earlier.number}"
            table.problems.append((row.number, cause))
    table.refuse_problems()
    if len(kept) < len(rows):
        warn(f"{table.path}: rows that share an id and agree are merged, {len(rows):,} into {len(kept):,}")
    return [question for _, question in kept.values()]


def _accepted(table: Table, row: Row) -> list[str]:
    """Of an open question: one text, or a list of them."""
    listed = structured(row.answer)
    if isinstance(listed, dict):  # as SQuAD and TriviaQA keep them
        listed = listed.get("aliases") or listed.get("text")
    texts = map(cell_text, listed if isinstance(listed, list) else [listed])
    if not (accepted := [text for text in texts if text]):
        table.problems.append((row.number, "it has no answer"))
    return accepted


def _indexes(table: Table, rows: list[Row], options: TaskSettings, labels: list[str] | None) -> list[Any]:
    shared, form = tuple(labels or ()), options["answer_format"]
    pairs = zip(rows, label_texts([row.answer for row in rows]), strict=True)
    answers = [Label(row.number, text, shared or tuple(row.listed.texts)) for row, text in pairs]
    indexes = [
        OTHER if row.listed.keys and is_other(answer.text, options) else row.listed.index(answer.text)
        for row, answer in zip(rows, answers, strict=True)
    ]
    # The options' own keys decide, unless one does not fit or --answer-format says how to read the answers.
    if None not in indexes and not (form and any(row.listed.right is None for row in rows)):
        return indexes
    # Where the labels' own names fit every row, they are what was meant, even if they are 1 to 5.
    written = {caseless(answer.text) for answer in answers if not is_other(answer.text, options)}
    readings = {"text": by_text} if shared and written <= set(map(caseless, shared)) else READINGS
    return answer_indexes(table, answers, form, readings, other_label=options["other_label"])
