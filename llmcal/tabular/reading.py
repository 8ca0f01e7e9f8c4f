"""Read a table as people save it: CSV, TSV, xlsx, JSON, JSON Lines or Parquet. Cells stay text."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from llmcal.errors import LlmcalError, first_few, first_line, refuse_rows
from llmcal.record.files import PathLike, check_size, read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet")
MAX_MEGABYTES = 500  # also once unpacked
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2000
MAX_NESTING = 20
HEADER_WITHIN = 50  # rows
SEPARATORS = ",;\t|"

IsHeader = Callable[[list[str]], bool]
Numbered = Iterator[tuple[int, Any]]


class NoHeaderError(LlmcalError):
    """A table that lacks the columns that its reader looks for."""


def column_key(name: object) -> str:
    """A header cell, less its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().casefold())


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).replace("\r\n", "\n").strip()


@dataclass
class Table:
    path: PathLike
    unit: str  # what the row numbers count: "line" or "row"
    names: dict[str, str]  # column key -> header as written
    rows: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    problems: list[tuple[int, str]] = field(default_factory=list)
    repeated: set[str] = field(default_factory=set)

    def column(self, candidates: Sequence[str], flag: str = "") -> str | None:
        """The one column that has any of these names."""
        found = [key for key in map(column_key, candidates) if key in self.names]
        if len(found) > 1:
            advice = f"say which with {flag}" if flag else "rename all but one"
            raise LlmcalError(f"{self.path} has the columns {first_few(found)}: {advice}")
        if self.repeated.intersection(found):
            raise LlmcalError(f"{self.path} has two columns named {self.names[found[0]]}: rename one")
        return found[0] if found else None

    def refuse_problems(self) -> None:
        refuse_rows(self.path, self.problems, self.unit)


def read_table(path: PathLike, is_header: IsHeader, expected: str) -> Table:
    """`is_header` gets a row's column keys. `expected` describes them, for the message if none fits."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise LlmcalError(f"{path}: llmcal reads {', '.join(SUFFIXES)} files. Save it as one of those")
    check_size(path, MAX_MEGABYTES)
    if suffix == ".xlsx":
        table = _from_workbook(path, is_header)
    elif suffix == ".parquet":
        table = _from_records(path, "row", _parquet_records(path))
    elif "json" in suffix:
        table = _from_records(path, *json_records(path))
    else:
        table = _from_delimited(path, is_header)
    if not table.names or not is_header(list(table.names)):
        table.refuse_problems()
        found = f"it has {first_few(table.names.values(), 10)}" if table.names else "it is empty"
        raise NoHeaderError(f"{path} needs {expected}; {found}")
    if not table.rows:
        table.refuse_problems()
        raise LlmcalError(f"{path} has a header but no rows")
    return table


def json_records(path: PathLike, max_megabytes: int = MAX_MEGABYTES) -> tuple[str, Numbered]:
    """The records of a JSON array or of JSON Lines, and what their numbers count.

    Numbers stay as they were written, so that 1.50 is not 1.5. A broken line comes as its error.
    """
    text = read_text(path, max_megabytes)

    def parse(source: str) -> Any:
        try:
            return json.loads(source, parse_float=str, parse_int=str, object_pairs_hook=_without_repeats)
        except RecursionError:
            return ValueError(f"it is nested more than {MAX_NESTING} deep")
        except json.JSONDecodeError as error:
            return error
        except LlmcalError as error:
            return ValueError(str(error))

    whole = parse(text)
    if isinstance(whole, dict):
        lists = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        whole = lists[0] if len(lists) == 1 and "choices" not in whole and "options" not in whole else [whole]
    if isinstance(whole, list):
        return "record", enumerate(whole, 1)
    if Path(path).suffix.lower() == ".json" and getattr(whole, "msg", "") != "Extra data" and text.strip():
        raise LlmcalError(f"{path} is not a JSON list of records: {whole}")
    return "line", ((n, parse(line)) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise LlmcalError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]} is given twice")
    return record


def _from_records(path: PathLike, unit: str, records: Numbered) -> Table:
    table = Table(path, unit, {})
    keys: dict[str, str] = {}
    for number, record in _limited(path, records):
        if isinstance(record, ValueError):
            table.problems.append((number, f"not valid JSON: {getattr(record, 'msg', record)}"))
        elif not isinstance(record, dict):
            table.problems.append((number, "not an object with named fields"))
        elif _too_deep(record.values()):
            table.problems.append((number, f"it is nested more than {MAX_NESTING} deep"))
        else:
            for name in record:
                if name not in keys:
                    table.names.setdefault(keys.setdefault(name, column_key(name)), name.strip())
            _check_width(path, len(keys))
            row = {keys[name]: value for name, value in record.items()}
            if len(row) < len(record):
                table.repeated |= {key for key, n in Counter(map(keys.__getitem__, record)).items() if n > 1}
            if any(value not in (None, "") for value in row.values()):
                table.rows.append((number, row))
    return table


def _too_deep(values: Iterable[Any]) -> bool:
    for _ in range(MAX_NESTING):
        nested = [value for value in values if isinstance(value, list | dict)]
        if not nested:
            return False
        values = [
            inner for value in nested for inner in (value.values() if isinstance(value, dict) else value)
        ]
    return True


def _parquet_records(path: PathLike) -> Numbered:
    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _check_unpacked(path, sum(group.total_byte_size for group in groups))
            _check_length(path, file.metadata.num_rows)
            yield from enumerate((row for batch in file.iter_batches() for row in batch.to_pylist()), 1)
    except (OSError, pa.ArrowException) as error:
        raise LlmcalError(f"{path} is truncated, or not a Parquet file: {first_line(error)}") from error


def _from_delimited(path: PathLike, is_header: IsHeader) -> Table:
    text = read_text(path, MAX_MEGABYTES)
    if "\0" in text:
        raise LlmcalError(f"{path} is not UTF-8 text. Save it again as UTF-8")
    csv.field_size_limit(MAX_MEGABYTES * 2**20)
    start = text[: 2**20]

    def fit(separator: str) -> tuple[bool, int]:
        rows = [cells for _, cells in islice(_delimited_rows(path, start, separator, False), HEADER_WITHIN)]
        headers = [cells for cells in rows if is_header(_keys(cells))]
        return bool(headers), max(map(len, headers or rows[:1]), default=0)

    own = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    separator = max(own + SEPARATORS, key=fit)
    return _from_grid(path, "line", _delimited_rows(path, text, separator, True), is_header)


def _delimited_rows(path: PathLike, text: str, separator: str, strict: bool) -> Numbered:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise LlmcalError(
            f"{path}, line {line}: a quote is not closed, or text follows it ({error}). "
            'Put the whole cell in quotes, and write each quote inside it as ""'
        ) from error


def _from_workbook(path: PathLike, is_header: IsHeader) -> Table:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(io.BytesIO(Path(path).read_bytes()), read_only=True, data_only=True)
        sheets = {}
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows off
            cells = ([_as_shown(cell) for cell in row] for row in sheet.iter_rows())
            sheets[sheet.title] = _from_grid(path, "row", enumerate(cells, 1), is_header)
    except LlmcalError:
        raise
    except Exception as error:  # zip and XML errors of many kinds
        raise LlmcalError(f"{path} is not a readable xlsx workbook: {first_line(error)}") from error
    fitting = [title for title, table in sheets.items() if table.rows]
    if len(fitting) > 1:
        raise LlmcalError(
            f"{path} has data on the sheets {first_few(fitting)}: save each as a file of its own"
        )
    return sheets[(fitting or list(sheets))[0]]


def _as_shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if cell.number_format.endswith("%"):
            return f"{value * 100:.12g}%"
        if re.fullmatch("00+", cell.number_format):
            return cell_text(value).zfill(len(cell.number_format))
    return cell_text(value)


def _from_grid(path: PathLike, unit: str, grid: Numbered, is_header: IsHeader) -> Table:
    rows = ((number, cells) for number, cells in _limited(path, grid) if any(cell.strip() for cell in cells))
    top = list(islice(rows, HEADER_WITHIN))
    headers = [i for i, (_, cells) in enumerate(top) if is_header(_keys(cells))]
    if not headers:
        widest: list[str] = max(
            (cells for _, cells in top[:3]), key=lambda cells: sum(map(bool, cells)), default=[]
        )
        return Table(path, unit, {column_key(cell): cell[:40] for cell in widest if cell})
    # A title can be a column's name too, such as "Text": the header is the first of the fullest.
    first = max(headers, key=lambda i: sum(map(bool, top[i][1])))
    header = top[first][1]
    _check_width(path, len(header))
    keys = _keys(header)
    table = Table(path, unit, {key: name.strip() for key, name in zip(keys, header, strict=True) if key})
    table.repeated = {key for key, count in Counter(keys).items() if count > 1}
    width = max(i for i, key in enumerate(keys) if key) + 1
    for part in (top[first + 1 :], rows):
        for number, cells in part:
            if unit == "line" and any(cell.strip() for cell in cells[width:]):
                cause = (
                    f"it has {len(cells)} cells under {width} headers: quote text that holds the separator"
                )
                table.problems.append((number, cause))
            elif cells == header:
                table.problems.append((number, "the header is repeated: remove it"))
            else:
                table.rows.append((number, dict(zip(keys, cells, strict=False))))
    return table


def _keys(cells: list[str]) -> list[str]:
    return [column_key(cell[:200]) for cell in cells[: MAX_COLUMNS + 1]]


def _limited(path: PathLike, rows: Numbered) -> Numbered:
    for count, row in enumerate(rows, 1):
        _check_length(path, count)
        yield row


def _check_length(path: PathLike, rows: int) -> None:
    if rows > MAX_ROWS:
        raise LlmcalError(f"{path} is over the limit of {MAX_ROWS:,} rows")


def _check_width(path: PathLike, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise LlmcalError(f"{path} is over the limit of {MAX_COLUMNS:,} columns")


def _check_unpacked(path: PathLike, size: int) -> None:
    if size > MAX_MEGABYTES * 2**20:
        raise LlmcalError(f"{path} unpacks to more than the limit of {MAX_MEGABYTES} MB")
