"""Read a table's column as labels or as numbers. A cell that is neither becomes a problem of the table."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from llmcal.data.table import Number, Table, cell_text, comparable, structured
from llmcal.errors import LlmcalError
from llmcal.record.features import declared, padded

# Where Prodigy, spaCy, Label Studio and Argilla export a row's labels.
EXPORTED = ("accept", "cats", "annotations.result.value.choices", "label.responses")
SPELLED = re.compile(r"""[\[{]+\s*['"]|\[\d*\]$""")  # a list or a map as text; not a label such as [18-25]
VERDICTS = {"accept", "reject", "ignore"}
EMPTY = -np.inf
MISSING = {"na", "n/a", "#n/a", "nan", "null", "none"}  # as R, pandas, SQL and spreadsheets write a gap
_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def label_texts(cells: list[Any]) -> list[str]:
    """Returns each cell's one label, or "" if it has none. A cell with several stays as it was written."""
    texts = [cell_text(cell) for cell in cells]
    are_spelled = all(SPELLED.match(text) for text in texts if text)
    for place, cell in enumerate(cells):
        if are_spelled or isinstance(cell, list | dict):
            labels = labels_in(structured(cell))
            texts[place] = texts[place] if len(labels) > 1 else "".join(labels)
    return texts


def labels_in(cell: Any) -> list[str]:
    """Returns the distinct items of a list at any depth, or the keys that a map marks as true."""
    if isinstance(cell, list):
        return list(dict.fromkeys(label for item in cell for label in labels_in(item)))
    if isinstance(cell, dict):
        marks = [value.value if isinstance(value, Number) else value for value in cell.values()]
        chosen = [cell_text(name) for name, mark in zip(cell, marks, strict=True) if mark]
        if (chosen or not cell) and all(mark in (0, 1, None) for mark in marks):
            return chosen
    return [text] if (text := cell_text(cell)) else []


def are_several(label: str, known: Collection[str]) -> bool:
    """Whether this text is a list of labels, or joins a known label to another with `#`, as doccano does."""
    parts = label.split("#")
    is_joined = len(parts) > 1 and all(parts) and any(part in known for part in parts)
    return is_joined or (bool(SPELLED.match(label)) and len(labels_in(structured(label))) > 1)


def refuse_rivals(table: Table, key: str, names: Collection[str], flag: str = "") -> None:
    """Refuses a table in which another column with one of these names gives some rows another label."""
    for rival in (other for other in table.names if other in names and other != key):
        ours, theirs = (list(map(comparable, label_texts(table.cells(one)))) for one in (key, rival))
        pairs = [pair for pair in zip(ours, theirs, strict=True) if all(pair)]
        differing = sum(first != second for first, second in pairs)
        # Other values in most rows are another kind of thing, such as the answer's text beside its letter.
        if differing and (2 * differing < len(pairs) or set(ours) == set(theirs)):
            choices = ", or ".join(f"{flag} {table.quoted([one])}" for one in (rival, key))
            raise LlmcalError(
                f"{table.path}: {table.names[key]} and {table.names[rival]} could each be the truth, and "
                f"differ in {differing:,} row(s). " + (f"Say which is: {choices}" if flag else "Remove one")
            )


def has_verdicts(table: Table) -> bool:
    """In Prodigy's exports, `answer` says whether the annotator accepted the row's label."""
    return "answer" in table.names and set(table.texts("answer")) <= VERDICTS


def flag_rejected(table: Table, key: str) -> None:
    """A label that was not accepted is not the truth. Argilla's discarded responses are taken out."""
    if key.endswith(".responses") and f"{key}.status" in table.names:
        table.columns[key] = list(map(_submitted, table.cells(key), table.cells(f"{key}.status")))
    if has_verdicts(table) and VERDICTS.isdisjoint(labels := label_texts(table.cells(key))):
        for number, label, verdict in zip(table.numbers, labels, table.texts("answer"), strict=True):
            if label and verdict != "accept":
                table.problems.append((number, "its label was not accepted, so the right one is unknown"))


def _submitted(responses: Any, statuses: Any) -> list[Any]:
    pairs = zip(structured(responses) or (), structured(statuses) or (), strict=False)
    return [label for label, status in pairs if status != "discarded"]


def numbers_in(table: Table, keys: Sequence[str]) -> np.ndarray:
    """Returns an (n, columns) array, with EMPTY for an empty cell and NaN for one that is no number."""
    values = np.empty((len(keys), len(table)))
    written = []
    for out, key in zip(values, keys, strict=True):
        column = table.columns[key]
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf":
            out[:] = _checked(table, key, column)
        elif isinstance(column, pa.ChunkedArray) and _is_numeric(column.type):
            out[:] = _checked(table, key, column.cast(pa.float64()).fill_null(EMPTY).to_numpy())
        else:
            out[:], digits = _parsed(table, key)
            written.append(digits)
    _flag_thousands(table, pa.chunked_array(written, pa.string()))
    return values.T


def with_gaps(table: Table, key: str) -> np.ndarray:
    """Returns an (n,) array from a column in which a row may have no value. Such a row gets NaN."""
    texts = ["" if text.lower() in MISSING else text for text in table.texts(key)]
    values = numbers_in(replace(table, columns={key: texts}), [key])[:, 0]
    return np.where(values == EMPTY, np.nan, values)


def from_lists(table: Table, key: str) -> np.ndarray:
    """Returns an (n, K) array from a column whose cells are lists. A short list is padded with EMPTY."""
    column = table.columns[key]
    if isinstance(column, np.ndarray) and column.ndim == 2 and column.dtype.kind in "iuf":
        return _checked(table, key, column.astype(float))
    if isinstance(column, pa.ChunkedArray) and _is_numeric(getattr(column.type, "value_type", pa.null())):
        return _checked(table, key, padded(column.combine_chunks(), declared("logprobs")))
    lists = list(map(structured, table.cells(key)))
    cause = f"{table.names[key]} is not a list of numbers such as [0.2, 1.5]"
    table.flag([not isinstance(cell, list) for cell in lists], cause)
    table.refuse_problems()
    counts = np.array([len(items) for items in lists])
    if counts.max() * len(lists) > 100 * counts.sum():
        raise LlmcalError(f"{table.path}: the lists in {table.names[key]} differ too much in length")
    # Each item is read as a row of its own, under the number of the row that holds it.
    items = replace(table, numbers=np.repeat(table.numbers, counts).tolist(), columns={key: [*chain(*lists)]})
    values = np.full((len(lists), counts.max()), EMPTY)
    values[np.arange(counts.max()) < counts[:, None]] = numbers_in(items, [key])[:, 0]
    return values


def first_cell(table: Table, key: str) -> Any:
    cell = table.columns[key][0]
    return structured(cell.as_py() if isinstance(cell, pa.Scalar) else cell)


def holds_lists(table: Table, key: str) -> bool:
    return isinstance(first_cell(table, key), list | dict | np.ndarray)


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _checked(table: Table, key: str, values: np.ndarray) -> np.ndarray:
    """Flags the rows that hold NaN or +inf, and returns the values with NaN in those places."""
    is_sound = values < np.inf
    if is_sound.all():
        return values
    is_faulty_row = ~np.all(is_sound.reshape(len(values), -1), axis=1)
    table.flag(is_faulty_row, f"{table.names[key]} holds NaN or inf, which is not a number")
    return np.where(is_sound, values, np.nan)


def _parsed(table: Table, key: str) -> tuple[np.ndarray, pa.Array]:
    """Parses decimal points, decimal commas and `72%`. Returns the values, and their digits as written."""
    texts = table.texts(key)
    written = pc.replace_substring(pc.utf8_lower(pa.array(texts, pa.string())), "\u2212", "-")
    bare = pc.replace_substring_regex(written, r"\s*%$", "")
    digits = pc.if_else(pc.match_substring_regex(bare, _NUMBER), bare, "nan")
    values = np.array(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
    values[np.array(pc.not_equal(written, bare))] /= 100
    values[np.isinf(values)] = np.nan
    values[np.array(pc.is_in(written, pa.array(["", "-inf", "-infinity"])))] = EMPTY
    for row in np.flatnonzero(np.isnan(values)).tolist():
        cause = f"{table.names[key]} is {texts[row][:30]!r}, which is not a number"
        table.problems.append((table.numbers[row], cause))
    return values, digits


def _flag_thousands(table: Table, digits: pa.ChunkedArray) -> None:
    """Where other numbers have a decimal comma, 1.234 is unclear. `digits` has one column after another."""
    is_grouped = pc.match_substring_regex(digits, _THOUSANDS)
    clear = digits.filter(pc.invert(is_grouped))
    marks = {mark for mark in ".," if pc.any(pc.match_substring(clear, mark)).as_py()}
    for place, text in zip(np.flatnonzero(is_grouped), digits.filter(is_grouped).to_pylist(), strict=True):
        if marks - {text[-4]}:
            cause = f"{text} could be in thousands: use one decimal mark, and no grouping"
            table.problems.append((table.numbers[int(place) % len(table)], cause))
