"""A user's table, column by column: what a cell can hold, how a column is found, and what is wrong in it."""

import ast
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from llmcal.errors import LlmcalError, first_few, refuse_rows
from llmcal.record.files import PathLike

MAX_MEGABYTES = 500  # also once unpacked
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2000
MANY_ROWS = 5  # fewer bad rows than this are taken for slips, and are named one by one
MOST_KEPT = 50  # of the other columns, beside a table's scores. A wider table may hold embeddings.

IsHeader = Callable[[list[str]], object]  # given the keys of a row's cells, says whether it is the header
Numbered = Iterator[tuple[int, Any]]  # rows, each with its number in the file
Ranks = Sequence[Sequence[str]]  # names for a column; a later group counts only if no earlier name is there
Roles = dict[str, Sequence[str | None]]  # the keys of the columns in each role; None where there is none
Column: TypeAlias = list[Any] | pa.ChunkedArray | np.ndarray  # typed files keep their arrays

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints an array with no commas, which Python would read as one joined string.
_NUMPY_STRINGS = re.compile(rf"\[\s*(?:{_STRING})(?:\s+(?:{_STRING}))+\s*\]")
_NUMPY_NUMBERS = re.compile(r"\[[\s\d.e+\-inf]+\]")
_ARRAY_CALL = re.compile(r"array\((\[.*?\])(?:,\s*dtype=[^)]*)?\)", re.DOTALL)
_VALUES = re.compile(rf"{_STRING}|\(.*?\)|(?<=the id )\S+|[\d.]+")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d{1,2})?", re.ASCII)

TRUTH = dict.fromkeys(("1", "true", "yes", "y", "t", "correct", "right"), True)
TRUTH |= dict.fromkeys(("0", "false", "no", "n", "f", "incorrect", "wrong"), False)


class Number(str):
    """A number as it was written, so that the option 1.50 does not become 1.5."""

    @property
    def value(self) -> int | float:
        return int(self) if re.fullmatch(r"-?\d{1,300}", self) else float(self)


def is_plain_number(text: str) -> bool:
    return bool(_PLAIN_NUMBER.fullmatch(text))


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value != value:  # pandas' mark for an empty cell
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).replace("\r\n", "\n").strip()


def caseless(text: str) -> str:
    """Returns the text in lower case with single spaces, for comparing what people typed."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def whole(text: str) -> str:
    """Removes the `.0` that a column of floats adds to a whole number. Other text stays as it is."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def comparable(answer: str) -> str:
    """Normalises a class's name. `LABEL_1`, as transformers calls a class that has no name, is 1."""
    return re.sub(r"^label_(?=\d+$)", "", whole(caseless(answer)))


def truth(text: str) -> bool | None:
    return TRUTH.get(whole(caseless(text)))


def structured(cell: Any) -> Any:
    """Parses a list or an object as JSON, Python or NumPy print it. Any other cell stays as it is."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{", "(")):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_float=Number, parse_int=Number)
    if _NUMPY_NUMBERS.fullmatch(text):
        return text[1:-1].split()
    if _NUMPY_STRINGS.fullmatch(text):
        text = "[" + ",".join(re.findall(_STRING, text)) + "]"
    if text.startswith("{"):
        text = _ARRAY_CALL.sub(r"\1", text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text)
        return list(value) if isinstance(value, tuple) else value
    return cell


def column_key(name: object) -> str:
    """Normalises a header's letter case and spacing. The signs in `prob_-` and `prob -1` are kept."""
    text = str(name).replace("\ufeff", "").strip().casefold()
    with_signs_hidden = re.sub(r"(?<=_)-+|(?<=\s)-(?=\d)", lambda signs: "\0" * len(signs[0]), text)
    return re.sub(r"[\s_-]+", "_", with_signs_hidden).replace("\0", "-")


def column_keys(headers: Sequence[object]) -> list[str]:
    """Where headers have the same key, as `ID` and `id` do, all but the last get spaces after it."""
    keys = [column_key(header) for header in headers]
    return [key and key + " " * keys[place + 1 :].count(key) for place, key in enumerate(keys)]


@dataclass
class Table:
    """Columns are found by their keys. Bad rows are collected in `problems`, and refused all at once."""

    path: PathLike
    unit: str  # what messages call a row: "line", "row" or "record"
    names: dict[str, str] = field(default_factory=dict)  # each column's key, and its header as written
    numbers: Sequence[int] = ()  # each row's number in the file
    columns: dict[str, Column] = field(default_factory=dict)
    typed: bool = True  # false for CSV, TSV and workbooks, in which every cell is read as text
    problems: list[tuple[int, str]] = field(default_factory=list)  # a row's number, and what is wrong
    beside: dict[str, Any] = field(default_factory=dict)  # what a JSON file holds beside its records
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of the columns that are ClassLabels
    # The file's layout is kept so that rows can be added to it.
    header_keys: Sequence[str] = ()  # from the left, and empty where a column has no header
    separator: str = ""  # of a CSV or TSV
    quote: str | None = '"'
    worksheet: str | None = None  # its path in a workbook's archive

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, candidates: Sequence[str], flag: str = "") -> str | None:
        """Returns the key of the one column with any of these names. `a.b` names a nested field."""
        found = [key for key in dict.fromkeys(map(column_key, candidates)) if self._has(key)]
        if len(found) > 1:
            found = [key for key in found if any(self.texts(key))] or found[:1]
        if len(found) > 1:
            advice = f"say which, as in {flag} {self.quoted(found[:1])}" if flag else "rename all but one"
            raise LlmcalError(f"{self.path} has the columns {first_few(self.headers(found))}: {advice}")
        if found and (twin := self.names.get(found[0] + " ")):
            advice = f", or say which, as in {flag} {twin}" if flag and twin != self.names[found[0]] else ""
            raise LlmcalError(f"{self.path} has two columns named {self.names[found[0]]}: rename one{advice}")
        return found[0] if found else None

    def holds(self, name: str | None) -> bool:
        return bool(name and (name in self.names.values() or self.column([name])))

    def required(self, name: str, flag: str) -> str:
        """Returns the key of the column that the user named with this flag."""
        exact = [key for key, header in self.names.items() if header == name]
        if len(exact) == 1:
            return exact[0]
        if key := self.column([name]):
            return key
        raise LlmcalError(f"{self.path} has no column {name} for {flag}; it has {self.listing}")

    def find(self, given: str | None, ranks: Ranks, flag: str = "") -> str | None:
        """Returns the column that the user named with this flag, or else one with a well-known name."""
        if given:
            return self.required(given, flag)
        return next(filter(None, (self.column(names, flag) for names in ranks)), None)

    def id_column(self, given: str | None, ranks: Ranks) -> str | None:
        """With `--id-column none` there is no such column, and the rows are numbered."""
        if column_key(given) == "none" and given and "none" not in self.names:
            return None
        return self.find(given, ranks, "--id-column")

    def cells(self, key: str) -> list[Any]:
        column = self.columns[key]
        if isinstance(column, list):
            return column
        return column.tolist() if isinstance(column, np.ndarray) else column.to_pylist()

    def texts(self, key: str) -> list[str]:
        return [cell_text(cell) for cell in self.cells(key)]

    def classes(self, key: str, known: Sequence[str]) -> dict[str, str]:
        """Maps a ClassLabel's numbers to its names, provided that any of those is a known one."""
        names = self.class_names.get(key, [])
        are_known = not set(map(caseless, names)).isdisjoint(map(caseless, known))
        return {str(number): name for number, name in enumerate(names) if are_known}

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        columns = {key: self.cells(key) for key in self.columns}
        for place, number in enumerate(self.numbers):
            yield number, {key: cells[place] for key, cells in columns.items()}

    def take(self, places: Sequence[int]) -> "Table":
        if len(places) == len(self):
            return self
        columns: dict[str, Column] = {}
        for key in self.columns:
            cells = self.cells(key)
            columns[key] = [cells[place] for place in places]
        return replace(self, numbers=[self.numbers[place] for place in places], columns=columns)

    def unused(self, used: Sequence[str | None]) -> list[str]:
        """Returns the other columns' keys. A column counts as used if any field within it is."""
        roots = {key.partition(".")[0] for key in used if key}
        return [key for key in self.names if key.partition(".")[0] not in roots]

    def copied(self, keys: Sequence[str]) -> dict[str, list[Any]]:
        """Returns columns to write out again, by header. Numbers stay numbers, and `007` stays text."""
        copies = {}
        for key in keys:
            cells = self.cells(key)
            if not self.typed and all(is_plain_number(text) for text in self.texts(key) if text):
                cells = [Number(text) if text else None for text in self.texts(key)]
            copies[self.names[key]] = cells
        return copies

    def kept(self, used: Sequence[str | None]) -> dict[str, list[str]]:
        """Returns the other columns as text, by header, for grouping the rows later."""
        return {self.names[key]: self.texts(key) for key in self.unused(used)[:MOST_KEPT] if key}

    def headers(self, keys: Sequence[str]) -> list[str]:
        return [self.names[key] for key in keys]

    def quoted(self, keys: Sequence[str]) -> str:
        """Writes these columns' headers as the value of a flag."""
        value = ",".join(self.headers(keys))
        return f'"{value}"' if re.search(r"[^\w,.\-]", value) else value

    @property
    def stem(self) -> str:
        """The name of the task, where no column gives one."""
        return Path(self.path).stem

    @property
    def listing(self) -> str:
        return first_few(self.names.values(), 12)

    def flag(self, rows: np.ndarray | Sequence[bool], cause: str) -> None:
        """Note one problem for each row under this boolean mask."""
        self.problems += [(self.numbers[row], cause) for row in np.flatnonzero(rows).tolist()]

    def refuse_problems(self) -> None:
        """Many rows whose causes differ only in the values that they quote get one message."""
        alike = defaultdict(list)
        for number, cause in sorted(self.problems):
            alike[_VALUES.sub("", cause)].append((number, cause))
        problems = []
        for (number, cause), *others in alike.values():
            if len(others) >= MANY_ROWS:
                listed = first_few(dict.fromkeys(number for number, _ in others), 20)
                cause, others = f"{cause}. The same goes for {self.unit}s {listed}", []
            problems += [(number, cause), *others]
        refuse_rows(self.path, problems, self.unit)

    def _has(self, key: str) -> bool:
        """A nested field becomes a column of its own when it is first asked for."""
        parent, dot, inner = key.rpartition(".")
        if key not in self.names and dot and self._has(parent):
            nested = [_field(cell, inner) for cell in self.cells(parent)]
            if any(cell is not None for cell in nested):
                self.names[key], self.columns[key] = f"{self.names[parent]}.{inner}", nested
        return key in self.names


@dataclass(frozen=True)
class ColumnUse:
    """Which columns of a user's table were read, and as what. It prints as one line."""

    used: dict[str, list[str]]  # headers, by their role
    unused: list[str]
    context_flag: str = ""  # the flag that would put an unused column of sentences into the prompt

    @classmethod
    def of(cls, table: Table, roles: Roles, context_flag: str = "") -> "ColumnUse":
        used = {role: table.headers([key for key in keys if key]) for role, keys in roles.items()}
        unused = table.unused([key for keys in roles.values() for key in keys])
        return cls(used, table.headers(unused), context_flag)

    def __str__(self) -> str:
        roles = [f"{first_few(names, 8)} as the {role}" for role, names in self.used.items() if names]
        hint = f". If the model must see that text, pass {self.context_flag}" if self.context_flag else ""
        unused = f"; gives no role to {first_few(self.unused, 12)}" if self.unused else ""
        return f"uses {'; '.join(roles)}{unused}{hint}"


def _field(cell: Any, key: str) -> Any:
    """In a list, a number picks one item, and a name picks that field of every item."""
    cell = structured(cell)
    if isinstance(cell, list) and key.isdecimal():
        return cell[int(key)] if int(key) < len(cell) else None
    if isinstance(cell, list):
        fields = [_field(item, key) for item in cell if not _is_skipped(item)]
        return fields if any(one is not None for one in fields) else None
    if not isinstance(cell, dict):
        return None
    return next((value for name, value in cell.items() if column_key(name) == key), None)


def _is_skipped(item: Any) -> bool:
    """An annotation that was skipped in Label Studio or Argilla still holds the guess that it was shown."""
    return isinstance(item, dict) and bool(item.get("was_cancelled") or item.get("status") == "discarded")


def check_limits(path: PathLike, *, rows: int = 0, columns: int = 0, unpacked_bytes: int = 0) -> None:
    if rows > MAX_ROWS:
        raise LlmcalError(f"{path} is over the limit of {MAX_ROWS:,} rows")
    if columns > MAX_COLUMNS:
        raise LlmcalError(f"{path} is over the limit of {MAX_COLUMNS:,} columns")
    if unpacked_bytes > MAX_MEGABYTES * 2**20:
        raise LlmcalError(f"{path} unpacks to more than the limit of {MAX_MEGABYTES} MB")
