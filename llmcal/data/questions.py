"""A question and its task, and how a row's cells give a question its options and its right answer."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from llmcal.data.columns import EXPORTED, label_texts
from llmcal.data.keys import read_draws
from llmcal.data.matching import READINGS, Label, answer_indexes, by_text
from llmcal.data.table import MANY_ROWS, ColumnUse, Table, caseless, cell_text, column_key, structured
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record.features import Truth
from llmcal.record.files import digest
from llmcal.record.labels import Design
from llmcal.record.prompts import MAX_OPTIONS, PromptFormat, Request, fold_key, option_name
from llmcal.record.scores import Scores
from llmcal.settings import TaskSettings

LETTER_PROMPT = "Question: {{ question }}\n{{ options }}\nAnswer:"
CLOZE_PROMPT = "Question: {{ question }}\nAnswer:"
_OWN_LETTER = re.compile(r"(?:\(([A-Za-z])\)|([A-Z])[.):]\s|([A-Za-z])\))\s*(.+)", re.DOTALL)


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    options: list[str]  # empty for an open question
    label: int | None = None  # the right option's index, or Truth.OTHER
    group: str | None = None  # from a `task` column
    context: dict[str, Any] = field(default_factory=dict)  # the other columns that its prompt holds
    accepted: list[str] | None = None  # the right answers of an open question
    columns: dict[str, str] = field(default_factory=dict, compare=False)  # its row's other cells, by header
    request: Request | None = None  # set if lm-evaluation-harness has written its prompt

    @property
    def key(self) -> str:
        """Duplicates of a question have the same key."""
        return fold_key(self.text, self.options, self.context)

    @property
    def is_labelled(self) -> bool:
        return self.label is not None or self.accepted is not None

    @property
    def right_option(self) -> str | None:
        return None if self.label is None or self.label == Truth.OTHER else self.options[self.label]

    def label_in(self, order: Sequence[int]) -> int | None:
        """Returns its label after the options are put in this order."""
        return order.index(self.label) if self.label in order else self.label


@dataclass(frozen=True)
class Task:
    name: str
    prompt: PromptFormat
    questions: list[Question]  # all but those set aside as shots; `chosen` applies any limit
    columns: ColumnUse | None = None  # of a user's file

    def request(self, question: Question) -> Request:
        try:
            return question.request or self.prompt.request(question.text, question.options, question.context)
        except LlmcalError as error:
            raise LlmcalError(f"{self.name}, question {question.id}: {error}") from error

    def group(self, question: Question) -> str:
        """Returns the task under which the report lists this question."""
        return question.group or self.name

    def positions(self, scores: Scores) -> list[int]:
        """Returns each scored row's position among the questions, or -1 if it is not there."""
        index = {(self.group(question), question.id): i for i, question in enumerate(self.questions)}
        return [index.get(key, -1) for key in zip(scores.tasks, scores.ids, strict=True)]

    def lot(self, position: int, seed: int, purpose: str) -> str:
        """Returns a key that sorts questions in a seeded random order, whatever others are added."""
        question = self.questions[position]
        return digest([purpose, seed, self.group(question), question.id])


def with_columns(scores: Scores, questions: Sequence[Question]) -> Scores:
    """Gives the scores of these questions the other columns that their file has now."""
    names = dict.fromkeys(name for question in questions for name in question.columns)
    return scores.with_columns({name: [one.columns.get(name) for one in questions] for name in names})


def option_problem(options: list[str]) -> str | None:
    if not 2 <= len(options) <= MAX_OPTIONS:
        return f"it has {len(options):,} option(s); a question takes 2 to {MAX_OPTIONS:,}"
    return None


def chosen(task: Task, settings: TaskSettings) -> list[int]:
    """Returns the positions of the questions that a run takes. A larger subset contains a smaller one."""
    positions = list(range(len(task.questions)))
    if settings["subset"]:
        at_random = sorted(positions, key=lambda position: task.lot(position, settings["seed"], "subset"))
        return sorted(at_random[: settings["subset"]])
    if settings["limit"] and settings["limit"] < len(positions):
        _warn_of_gaps(task, settings["limit"])
    return positions[: settings["limit"]]


def _warn_of_gaps(task: Task, limit: int) -> None:
    found = {"groups": [question.group for question in task.questions]}
    if task.prompt.labels:
        found["labels"] = [question.right_option for question in task.questions]
    for kind, values in found.items():
        every, left = dict.fromkeys(filter(None, values)), set(filter(None, values[:limit]))
        if lacking := [value for value in every if value not in left]:
            warn(
                f"{task.name}: --limit {limit} leaves {len(left)} of its {len(every)} {kind}, and lacks "
                f"{first_few(lacking)}. The file may be sorted: --subset {limit} takes random questions"
            )


@dataclass(frozen=True)
class Choices:
    """A question's options, as its row gives them."""

    texts: list[str]
    keys: list[str] | None = None  # each option's own label, which the answer may give
    right: int | None = None  # the right option's index, where the options themselves mark it

    def index(self, answer: str) -> int | None:
        """Returns the right option's index, if the options mark it or the answer is one of their keys."""
        if self.right is not None:
            return self.right
        keys = [key.casefold() for key in self.keys or ()]
        return keys.index(answer.casefold()) if keys.count(answer.casefold()) == 1 else None


def text_of(cell: Any, what: str, may_be_empty: bool = False) -> str:
    if isinstance(cell, list | dict):
        raise LlmcalError(
            f"{what} is not text: name a field within it, as in question.stem or input.0.content"
        )
    if not (text := cell_text(cell)) and not may_be_empty:
        raise LlmcalError(f"{what} is empty")
    return text


def from_cells(cells: list[Any]) -> Choices:
    """Reads a cell for each option, or one cell that lists them. Letters such as `(A)` are taken off."""
    choices = _from_list(cells[0]) if len(cells) == 1 else Choices(_texts(cells))
    bare_texts = []
    for place, text in enumerate(choices.texts):
        match = _OWN_LETTER.fullmatch(text)
        if not match or (match[1] or match[2] or match[3]).upper() != option_name(place):
            return choices
        bare_texts.append(match[4])
    # The answer may repeat an option with its letter.
    return Choices(bare_texts, choices.keys or choices.texts, choices.right)


def from_right_and_wrong(right: Any, wrong: list[Any]) -> Choices:
    """A single cell of wrong answers is a list, or has semicolons between them."""
    if len(wrong) == 1:
        listed = structured(wrong[0])
        wrong = listed if isinstance(listed, list) else cell_text(wrong[0]).split(";")
    return Choices(_texts([right, *(cell for cell in wrong if cell_text(cell))]), right=0)


def shuffled(question: Question) -> Question:
    """Reorder the options, seeded by the question alone."""
    order = list(range(len(question.options)))
    random.Random(question.key).shuffle(order)
    return replace(question, options=[question.options[i] for i in order], label=question.label_in(order))


def _from_list(cell: Any) -> Choices:
    """Reads a plain list, texts with their labels as ARC has them, a map by letter, or a map to 0 or 1."""
    cell = structured(cell)
    if isinstance(cell, list) and cell and all(isinstance(item, dict) and "text" in item for item in cell):
        own_keys = [item.get("label", item.get("id")) for item in cell]
        cell = {"text": [item["text"] for item in cell], "label": own_keys}
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        keys = list(map(cell_text, cell["label"])) if isinstance(cell.get("label"), list) else None
        return Choices(_texts(cell["text"]), keys)
    if isinstance(cell, dict):
        by_letter = {column_key(name): value for name, value in cell.items()}
        letters = [option_name(place).lower() for place in range(len(cell))]
        marks = [cell_text(value).removesuffix(".0") for value in cell.values()]
        if sorted(by_letter) == letters:
            return Choices(_texts([by_letter[letter] for letter in letters]))
        if set(marks) <= {"0", "1"}:  # BIG-bench marks the right option with a 1
            if marks.count("1") != 1:
                raise LlmcalError(f"it marks {marks.count('1')} options as right, not one")
            return Choices(_texts(list(cell)), right=marks.index("1"))
    if not isinstance(cell, list):
        raise LlmcalError('its options are not a list such as ["yes", "no"]')
    return Choices(_texts(cell))


def _texts(items: list[Any]) -> list[str]:
    """Empty cells at the end are options that this question lacks."""
    items = list(items)
    while items and not cell_text(items[-1]):
        items.pop()
    if problem := option_problem(items):
        raise LlmcalError(problem)
    return [text_of(item, f"option {option_name(place)}") for place, item in enumerate(items)]


class Row(NamedTuple):
    """A question whose right answer has not been read yet."""

    number: int
    question: Question
    listed: Choices
    answer: Any

    @property
    def is_filled(self) -> bool:
        is_hidden = self.answer == "-1" and "-1" not in self.listed.texts
        return self.listed.right is not None or (bool(self.answer) and not is_hidden)


def is_other(label: str, settings: TaskSettings) -> bool:
    return bool(label) and caseless(label) == caseless(settings["other_label"] or "")


def reads_answers(settings: TaskSettings) -> bool:
    return not settings["unlabelled"] or bool(settings["answer_column"])


def with_answers(
    table: Table, rows: list[Row], settings: TaskSettings, labels: list[str] | None, column: str = "NAME"
) -> list[Question]:
    """Gives each question its right answer. `labels` are a classification's; `column` is a header."""
    if not rows or not reads_answers(settings):
        return [row.question for row in rows]
    draws = read_draws(table)
    if any(draw.design is Design.SUREST for draw in draws):
        raise LlmcalError(
            f"{table.path} holds rows that were chosen as the surest, which are no random sample. Give it to "
            "`llmcal fit` as the --answer-key of the scores that it was drawn from"
        )
    is_open = not rows[0].question.options
    if is_open and settings["other_label"]:
        raise LlmcalError(f"{table.path} has open questions, with no options: leave out --other-label")
    cells = [row.answer for row in rows]
    answers = map(_accepted, cells) if is_open else label_texts(cells)
    rows = [row._replace(answer=answer) for row, answer in zip(rows, answers, strict=True)]
    if draws and sum(row.is_filled for row in rows) < max(draw.number for draw in draws):
        raise LlmcalError(
            f"{table.path} is a sheet with blank or missing rows, which a guarantee must know of. Score it "
            "with --unlabelled and no --answer-column, and give it to `fit` or `report` as an --answer-key"
        )
    blank = [row for row in rows if not row.is_filled and not settings["unlabelled"]]
    if len(blank) >= (1 if column in EXPORTED[2:] else MANY_ROWS):  # those tools let people skip a row
        raise LlmcalError(
            f"{table.path}: {len(blank):,} of its {len(rows):,} rows have no answer ({table.unit} "
            f"{first_few(row.number for row in blank)}). To score every row and keep the labels that are "
            f"there, pass --unlabelled --answer-column {column}"
        )
    for row in blank:
        cause = "it has no answer (-1 hides a label)" if row.answer else "it has no answer"
        table.problems.append((row.number, cause))
    if is_open:
        return [replace(row.question, accepted=row.answer or None) for row in rows]
    indexes = iter(_indexes(table, [row for row in rows if row.is_filled], settings, labels))
    return [replace(row.question, label=next(indexes) if row.is_filled else None) for row in rows]


def merged(table: Table, rows: list[Row], questions: list[Question], allowed: bool = True) -> list[Question]:
    """Merges the rows that share an id and agree, as annotators' do. Refuses a table with any problem."""
    kept: dict[tuple[str | None, str], tuple[Row, Question]] = {}
    for row, question in zip(rows, questions, strict=True):
        earlier, first = kept.setdefault((question.group, question.id), (row, question))
        if row is not earlier and not (allowed and row.question == earlier.question):
            cause = f"the id {first.id} is used twice: pass --id-column none|NAME"
            table.problems.append((row.number, cause))
        elif not first.is_labelled:
            kept[question.group, question.id] = row, question
        elif question.is_labelled and question != first:
            cause = f"the id {first.id} has another answer in {table.unit} {earlier.number}"
            table.problems.append((row.number, cause))
    table.refuse_problems()
    if len(kept) < len(rows):
        warn(f"{table.path}: rows that share an id and agree are merged, {len(rows):,} into {len(kept):,}")
    return [question for _, question in kept.values()]


def _accepted(cell: Any) -> list[str]:
    """Reads an open question's right answers: one text, or a list of them."""
    listed = structured(cell)
    if isinstance(listed, dict):  # as SQuAD and TriviaQA keep them
        listed = listed.get("aliases") or listed.get("text")
    return [text for text in map(cell_text, listed if isinstance(listed, list) else [listed]) if text]


def _indexes(table: Table, rows: list[Row], settings: TaskSettings, labels: list[str] | None) -> list[Any]:
    shared, form = tuple(labels or ()), settings["answer_format"]
    answers = [Label(row.number, row.answer, shared or tuple(row.listed.texts)) for row in rows]
    indexes = [
        Truth.OTHER if row.listed.keys and is_other(row.answer, settings) else row.listed.index(row.answer)
        for row in rows
    ]
    # The options' own keys decide, unless one does not fit or --answer-format says how to read the answers.
    if None not in indexes and (not form or all(row.listed.right is not None for row in rows)):
        return indexes
    # Where the labels' own names fit every row, they are what was meant, even if they are 1 to 5.
    written = {caseless(answer.text) for answer in answers if not is_other(answer.text, settings)}
    readings = {"text": by_text} if shared and written <= set(map(caseless, shared)) else READINGS
    return answer_indexes(table, answers, form, readings, other_label=settings["other_label"])
