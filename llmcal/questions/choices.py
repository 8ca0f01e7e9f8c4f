"""One row's options, in each of the shapes that files give them."""

import random
import re
from dataclasses import dataclass, replace
from typing import Any

from llmcal.errors import LlmcalError
from llmcal.questions.task import Question, option_problem
from llmcal.record.prompts import MAX_OPTIONS, option_name
from llmcal.tabular.cells import cell_text, structured
from llmcal.tabular.table import column_key

_OWN_LETTER = re.compile(r"(?:\(([A-Za-z])\)|([A-Z])[.):]\s|([A-Za-z])\))\s*(.+)", re.DOTALL)


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    keys: list[str] | None = None  # each option's own label, which the answer may give
    right: int | None = None  # where the options themselves say so

    def index(self, answer: str) -> int | None:
        """The right option, if the options themselves or their keys tell."""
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
    """Several cells hold an option each. A single one lists them all."""
    choices = _from_list(cells[0]) if len(cells) == 1 else Choices(_texts(cells))
    lettered = [_OWN_LETTER.fullmatch(text) for text in choices.texts]
    letters = [match and next(filter(None, match.groups())).upper() for match in lettered]
    if letters != [option_name(slot) for slot in range(len(letters))]:
        return choices
    # The answer may repeat an option with its letter.
    return Choices([match[4] for match in lettered if match], choices.keys or choices.texts, choices.right)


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
    cell = structured(cell)
    if isinstance(cell, list) and cell and all(isinstance(item, dict) and "text" in item for item in cell):
        own_keys = [item.get("label", item.get("id")) for item in cell]
        cell = {"text": [item["text"] for item in cell], "label": own_keys}
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        keys = list(map(cell_text, cell["label"])) if isinstance(cell.get("label"), list) else None
        return Choices(_texts(cell["text"]), keys)
    if isinstance(cell, dict):
        by_letter = {column_key(name): value for name, value in cell.items()}
        letters = [option_name(slot).lower() for slot in range(len(cell))]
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
    count = len(items)
    while count and cell_text(items[count - 1]) == "":
        count -= 1
    kept = items[: min(count, MAX_OPTIONS + 1)]
    texts = [text_of(item, f"option {option_name(slot)}") for slot, item in enumerate(kept)]
    if problem := option_problem(items[:count]):
        raise LlmcalError(problem)
    return texts
