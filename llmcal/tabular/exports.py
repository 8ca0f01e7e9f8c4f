"""Labels as labelling tools export them: in a list, in a map, or beside a verdict on them."""

import re
from typing import Any

from llmcal.tabular.cells import Number, cell_text, structured
from llmcal.tabular.table import Table

EXPORTED = ("accept", "cats", "annotations.result.value.choices")  # by Prodigy, spaCy and Label Studio
SPELLED = re.compile(r"""[\[{]+\s*['"]|\[\d*\]$""")  # a list or a map as text; not a label such as [18-25]
VERDICTS = {"accept", "reject", "ignore"}


def label_texts(cells: list[Any]) -> list[str]:
    """Each cell's one label, or "" if it has none. A cell with several stays as it was written."""
    texts = [cell_text(cell) for cell in cells]
    are_spelled = all(SPELLED.match(text) for text in texts if text)
    for place, cell in enumerate(cells):
        if are_spelled or isinstance(cell, list | dict):
            labels = labels_in(structured(cell))
            texts[place] = texts[place] if len(labels) > 1 else "".join(labels)
    return texts


def labels_in(cell: Any) -> list[str]:
    """The distinct items of a list at any depth, or the keys that a map marks as true."""
    if isinstance(cell, list):
        return list(dict.fromkeys(label for item in cell for label in labels_in(item)))
    if isinstance(cell, dict):
        marks = [value.value if isinstance(value, Number) else value for value in cell.values()]
        chosen = [cell_text(name) for name, mark in zip(cell, marks, strict=True) if mark]
        if (chosen or not cell) and all(mark in (0, 1, None) for mark in marks):
            return chosen
    return [text] if (text := cell_text(cell)) else []


def has_verdicts(table: Table) -> bool:
    """Prodigy's `answer` says whether the annotator accepted the row's label."""
    return "answer" in table.names and set(table.texts("answer")) <= VERDICTS


def flag_rejected(table: Table, key: str) -> None:
    """A label that was not accepted is not the truth."""
    if has_verdicts(table) and VERDICTS.isdisjoint(labels := label_texts(table.cells(key))):
        for number, label, verdict in zip(table.numbers, labels, table.texts("answer"), strict=True):
            if label and verdict != "accept":
                table.problems.append((number, "its label was not accepted, so the right one is unknown"))
