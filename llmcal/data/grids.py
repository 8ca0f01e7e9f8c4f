"""Tables that are rows of text under a header: CSV, TSV and workbooks."""

import csv
import io
import math
import re
from contextlib import suppress
from datetime import date, datetime, time
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from llmcal.data.table import (
    MAX_COLUMNS,
    MAX_MEGABYTES,
    MAX_ROWS,
    IsHeader,
    Numbered,
    Table,
    cell_text,
    check_limits,
    column_key,
    column_keys,
)
from llmcal.errors import LlmcalError, first_few
from llmcal.record.files import PathLike, read_text

HEADER_WITHIN = 50  # rows
SEPARATORS = ",;\t|"


class Reformatted(str):
    """A cell that the sheet shows in another form than its value."""

    coordinate: str


def from_delimited(path: PathLike, is_header: IsHeader | None) -> Table:
    """Without `is_header` there is no header, and the columns are named 1, 2, …"""
    text = read_text(path, MAX_MEGABYTES)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise LlmcalError(f"{path}, line {line}: it has a NUL, so is not UTF-8 text. Save it again as UTF-8")
    usual_limit = csv.field_size_limit(MAX_MEGABYTES * 2**20)
    try:
        separator = _separator(path, text[: 2**20], is_header)
        if (count := text.count("\n")) > MAX_ROWS and '"' in text:  # a quoted cell may hold line breaks
            with open(path, encoding="utf-8-sig") as file:
                count = sum(1 for _ in csv.reader(file, delimiter=separator, skipinitialspace=True))
        check_limits(path, rows=count)  # before any row is kept
        is_plain = separator == "\t" and '"' in text and _quotes_are_text(path, text, is_header)
        table = Table(path, "line", typed=False, separator=separator, quote=None if is_plain else '"')
        return _from_grid(table, _rows(path, text, separator, quoted=not is_plain), is_header)
    finally:
        csv.field_size_limit(usual_limit)


def _separator(path: PathLike, start: str, is_header: IsHeader | None) -> str:
    """Returns the separator that gives the widest header.

    `csv.Sniffer` cannot be used: it fails on a title above the header, and on prose with commas in it.
    """

    def fit(separator: str) -> tuple[bool, float]:
        rows = [cells for _, cells in islice(_rows(path, start, separator, strict=False), HEADER_WITHIN)]
        if is_header is None:  # the true separator is in nearly every row
            widths = sorted(len(cells) for cells in rows if any(cells))
            return False, widths[len(widths) // 4] if widths else 0
        headers = [cells for cells in rows if is_header(_keys(cells))]
        is_even = len({len(cells) for cells in rows[:-1]}) == 1  # the last row may be cut short
        if separator == usual and rows[:1] == headers[:1] and is_even and len(rows[0]) > 1:
            return True, math.inf  # whatever table somebody has pasted into one of its cells
        return bool(headers), max(map(len, headers or rows[:1]), default=0)

    usual = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    return max(usual + SEPARATORS, key=fit)


def _quotes_are_text(path: PathLike, text: str, is_header: IsHeader | None) -> bool:
    """A TSV is unquoted if every line is a whole row, and parsing its quotes fails or joins lines."""
    lines = [cells for _, cells in _rows(path, text, "\t", quoted=False) if any(cells)]
    first = next((i for i, cells in enumerate(lines) if is_header is None or is_header(_keys(cells))), 0)
    if len({len(cells) for cells in lines[first:]}) > 1:
        return False
    with suppress(LlmcalError):
        return sum(any(cells) for _, cells in _rows(path, text, "\t")) < len(lines)
    return True


def _rows(path: PathLike, text: str, separator: str, *, strict: bool = True, quoted: bool = True) -> Numbered:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        strict=strict,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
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


def from_workbook(path: PathLike, is_header: IsHeader | None) -> Table:
    import openpyxl

    workbook = openpyxl.load_workbook(io.BytesIO(Path(path).read_bytes()), read_only=True, data_only=True)
    sheets = {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows off
        cells = ([_as_shown(cell) for cell in row] for row in sheet.iter_rows())
        table = Table(path, "row", typed=False, worksheet=sheet._worksheet_path)
        sheets[sheet.title] = _from_grid(table, enumerate(cells, 1), is_header)
    fitting = [title for title, table in sheets.items() if len(table)]
    if len(fitting) > 1:
        raise LlmcalError(
            f"{path} has data on the sheets {first_few(fitting)}: save each as a file of its own"
        )
    return sheets[(fitting or list(sheets))[0]]


def _as_shown(cell: Any) -> str:
    """Applies the number formats for percentages and leading zeros. Any other format is lost."""
    value = cell.value
    if isinstance(value, str):  # openpyxl leaves Excel's escape for a carriage return in the text
        value = re.sub("_x000D_\n?", "\n", value)
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, bool) or not isinstance(value, int | float | date | time):
        return cell_text(value)
    form = cell.number_format
    if isinstance(value, int | float):
        if form.endswith("%"):
            return f"{value * 100:.12g}%"
        if re.fullmatch("0+", form) and float(value).is_integer():
            return cell_text(value).zfill(len(form))
    if form.lower() in ("general", "@", "yyyy-mm-dd"):
        return cell_text(value)
    text = Reformatted(cell_text(value))
    text.coordinate = cell.coordinate
    return text


def _from_grid(table: Table, grid: Numbered, is_header: IsHeader | None) -> Table:
    """Fills the empty table with the rows below the header. If no header is found, it gets no rows."""
    rows = _filled_rows(table.path, grid)
    top = list(islice(rows, HEADER_WITHIN if is_header else None))
    if is_header is None:
        width = max((_filled_width(cells) for _, cells in top), default=0)
        return _under_header(table, [str(place + 1) for place in range(width)], iter(top), has_header=False)
    candidates = [i for i, (_, cells) in enumerate(top) if is_header(_keys(cells))]
    if not candidates:
        widest: list[str] = max((cells for _, cells in top[:3]), key=_fullness, default=[])
        table.names = {column_key(cell): cell[:40] for cell in widest if cell}
        return table
    # A title above the table, such as "Text", can pass for a header, so the fullest candidate is taken.
    first = max(candidates, key=lambda i: _fullness(top[i][1]))
    header = top[first][1]
    above = [number for number, cells in top[:first] if _fullness(cells) >= _fullness(header) > 1]
    if len(above) > 1:
        cause = "it looks like data, but stands above the header. If there is none, pass --no-header"
        table.problems.append((above[0], cause))
    return _under_header(table, header, chain(top[first + 1 :], rows), has_header=True)


def _filled_rows(path: PathLike, grid: Numbered) -> Numbered:
    for count, (number, cells) in enumerate(grid, 1):
        check_limits(path, rows=count)
        if any(cell.strip() for cell in cells):
            yield number, cells


def _under_header(table: Table, header: list[str], rows: Numbered, has_header: bool) -> Table:
    check_limits(table.path, columns=len(header))
    keys, width = column_keys(header), _filled_width(header)
    numbers, kept = [], []
    for number, cells in rows:
        if table.separator and any(cell.strip() for cell in cells[width:]):
            cause = f"it has {len(cells)} cells under {width} headers: quote text that holds the separator"
            table.problems.append((number, cause))
        elif has_header and cells == header:
            table.problems.append((number, "the header is repeated: remove it"))
        else:
            numbers.append(number)
            kept.append(cells)
    table.header_keys, table.numbers = keys, numbers
    table.names = {key: name.strip() for key, name in zip(keys, header, strict=True) if key}
    table.columns = {key: cells for key, *cells in zip_longest(keys, *kept, fillvalue="") if key}
    return table


def _fullness(cells: list[str]) -> int:
    """Counts a row's filled cells. The first always counts, as pandas leaves it blank above its index."""
    return 1 + sum(map(bool, cells[1:]))


def _filled_width(cells: list[str]) -> int:
    return max((place + 1 for place, cell in enumerate(cells) if cell.strip()), default=0)


def _keys(cells: list[str]) -> list[str]:
    return [column_key(cell[:200]) for cell in cells[: MAX_COLUMNS + 1]]
