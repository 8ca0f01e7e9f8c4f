"""Read a table as people and programs save it, or as a Python program holds it. Read YAML settings too."""

import json
import re
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from llmcal.data.grids import from_delimited, from_workbook
from llmcal.data.table import (
    MAX_MEGABYTES,
    IsHeader,
    Number,
    Numbered,
    Table,
    check_limits,
    column_key,
    column_keys,
)
from llmcal.errors import LlmcalError, first_line
from llmcal.record.files import PathLike, check_size, check_version, read_text

GRID_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
SUFFIXES = (*GRID_SUFFIXES, ".json", ".jsonl", ".ndjson", ".parquet", ".npz")
HAS_NAMES = "names its own fields: leave out --no-header"
MAX_NESTING = 20
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
FORMAT_VERSION = 1  # of configs and task definitions
MAX_YAML_MEGABYTES = 1
NULLS = ("", "null", "~", None)


@dataclass(frozen=True, eq=False)
class InMemory:
    """A DataFrame, an Arrow table, a data set or a list of dicts. It is passed where a path would be."""

    content: Any
    name: str  # what messages call it, and the name of its task

    def __str__(self) -> str:
        return self.name


def wrapped(given: Any, name: str = "table") -> Any:
    """Wraps a table in memory as InMemory. Anything else stays as it is."""
    is_records = isinstance(given, list | tuple) and given and all(isinstance(row, dict) for row in given)
    is_frame = hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns")
    is_data_set = hasattr(given, "features") and hasattr(given, "num_rows")
    return InMemory(given, name) if is_records or is_frame or is_data_set else given


def as_sources(given: Any, name: str = "table") -> list[Any]:
    """Returns one source or several as a list. Tables are numbered, so that their rows stay apart."""
    if not isinstance(given := wrapped(given, name), list | tuple):
        return [given]
    return [wrapped(one, f"{name}_{n}" if len(given) > 1 else name) for n, one in enumerate(given, 1)]


def index_of(given: Any) -> Any:
    """Returns the index of a pandas DataFrame, and None for anything else."""
    return given.index if hasattr(given, "iloc") else None


class NoHeaderError(LlmcalError):
    """A table that lacks the columns that its reader looks for."""


def read_table(path: PathLike | InMemory, is_header: IsHeader | None, expected: str = "") -> Table:
    """`is_header` gets a row's column keys. `expected` describes them, for the message if none fits.

    Without `is_header` the file has no header, and its columns are named 1, 2, …
    """
    table = _from_memory(path, is_header) if isinstance(path, InMemory) else _from_file(path, is_header)
    if not table.names or (is_header and not is_header(list(table.names))):
        table.refuse_problems()
        found = f"it has {table.listing}" if table.names else "it is empty"
        raise NoHeaderError(f"{path} needs {expected or 'rows'}; {found}")
    if not len(table):
        table.refuse_problems()
        raise LlmcalError(f"{path} has a header but no rows")
    return table


def _from_file(path: PathLike, is_header: IsHeader | None) -> Table:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise LlmcalError(f"{path}: llmcal reads {', '.join(SUFFIXES)} files. Save it as one of those")
    if is_header is None and suffix not in GRID_SUFFIXES:
        raise LlmcalError(f"{path} {HAS_NAMES}")
    check_size(path, MAX_MEGABYTES)
    if "json" in suffix:
        unit, records, beside = json_records(path)
        filled = ((number, record) for number, record in records if not _is_blank(record))
        return _from_records(Table(path, unit, beside=beside), filled)
    if suffix in (".csv", ".tsv", ".txt"):
        return from_delimited(path, is_header)
    try:
        if suffix == ".parquet":
            return _from_parquet(path)
        with zipfile.ZipFile(path) as archive:
            check_limits(path, unpacked_bytes=sum(member.file_size for member in archive.infolist()))
        return from_workbook(path, is_header) if suffix == ".xlsx" else _from_arrays(path)
    except LlmcalError:
        raise
    except Exception as error:  # Arrow, zip and XML have errors of many kinds
        raise LlmcalError(f"{path} is not a readable {suffix[1:]} file: {first_line(error)}") from error


def _from_memory(source: InMemory, is_header: IsHeader | None) -> Table:
    """Python objects are kept out of Arrow, which refuses mixed types and gives all dicts the same keys."""
    path, content = source.name, source.content
    check_limits(path, rows=len(content))
    if isinstance(content, list | tuple):
        if is_header is None:
            raise LlmcalError(f"{path} {HAS_NAMES}")
        return _from_records(Table(path, "row"), enumerate(map(_plain, content)))
    if hasattr(content, "iloc"):
        table = _from_pandas(path, content)
    else:
        arrow = content.with_format("arrow")[:] if hasattr(content, "features") else pa.table(content)
        table = _from_arrow(path, arrow, first_row=0)
    if is_header is None:
        table.columns = {str(place): cells for place, cells in enumerate(table.columns.values(), 1)}
        table.names = {key: key for key in table.columns}
    return table


def _from_pandas(path: str, frame: Any) -> Table:
    """The index is a column only if it has a name of its own."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    columns = [(str(name), _pandas_cells(column)) for name, column in frame.reset_index(levels).items()]
    table = from_columns(path, columns, first_row=0)
    for _, cells in columns:
        if isinstance(cells, list):
            faults = [_fault({"": cell}) for cell in cells]
            table.problems += [(row, cause) for row, cause in enumerate(faults) if cause]
    return table


def _pandas_cells(column: Any) -> Any:
    if hasattr(column, "sparse"):  # Arrow takes no sparse column
        column = column.sparse.to_dense()
    if column.dtype.kind in "iuf":
        return pa.table({"": column}).column(0)
    return [_plain(cell) for cell in column.astype(object).where(column.notna(), None)]


def _plain(cell: Any) -> Any:
    """Turns arrays, tensors and tuples into lists and Python's own numbers."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, dict):
        return {str(name): _plain(value) for name, value in cell.items()}
    return [_plain(item) for item in cell] if isinstance(cell, list | tuple) else cell


def from_columns(path: PathLike, columns: list[tuple[str, Any]], first_row: int = 1) -> Table:
    check_limits(path, columns=len(columns))
    table = Table(path, "row")
    for key, (name, cells) in zip(column_keys([name for name, _ in columns]), columns, strict=True):
        table.names[key], table.columns[key] = name, cells
        table.numbers = range(first_row, first_row + len(cells))
    return table


def _from_parquet(path: PathLike) -> Table:
    with pq.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        size = sum(group.total_byte_size for group in groups)
        check_limits(path, rows=file.metadata.num_rows, unpacked_bytes=size)
        return _from_arrow(path, file.read(), first_row=1)


def _from_arrow(path: PathLike, content: pa.Table, first_row: int) -> Table:
    table = from_columns(path, list(zip(content.column_names, content.columns, strict=True)), first_row)
    # The `datasets` library stores a ClassLabel as numbers, and its names in the schema.
    info = json.loads((content.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    for name, feature in info.get("features", {}).items():
        if isinstance(feature, dict) and feature.get("names"):
            table.class_names[column_key(name)] = feature["names"]
    return table


def _from_arrays(path: PathLike) -> Table:
    try:
        with np.load(path, allow_pickle=False) as content:
            arrays = {name: content[name] for name in content.files}
    except ValueError as error:
        raise LlmcalError(f"{path} must hold plain arrays: Python objects are never unpickled") from error
    # An array of another length, such as the classes' names, is no column.
    rows = max((len(array) for array in arrays.values() if array.ndim == 2), default=None)
    rows = rows or max((len(array) for array in arrays.values() if array.ndim), default=0)
    check_limits(path, rows=rows)
    return from_columns(path, [(name, array) for name, array in arrays.items() if array.shape[:1] == (rows,)])


class Records(NamedTuple):
    unit: str  # what messages call a record: "line" or "record"
    numbered: Numbered  # a line that is not valid JSON is given as its ValueError
    beside: dict[str, Any]  # the object that wraps the records, if there is one


def json_records(path: PathLike, max_megabytes: int = MAX_MEGABYTES) -> Records:
    text = read_text(path, max_megabytes)
    content: Any = _parsed(text)
    beside: dict[str, Any] = {}
    if isinstance(content, dict):
        content, beside = _records_in(content), content
    if isinstance(content, list):
        return Records("record", enumerate(content, 1), beside)
    if Path(path).suffix.lower() == ".json" and getattr(content, "msg", "") != "Extra data" and text.strip():
        raise LlmcalError(f"{path} is not a JSON list of records: {content}")
    check_limits(path, rows=text.count("}\n"))  # before any line is parsed
    lines = enumerate(text.split("\n"), 1)
    return Records("line", ((number, _parsed(line)) for number, line in lines if line.strip()), {})


def _is_blank(record: Any) -> bool:
    return isinstance(record, dict) and all(value in (None, "") for value in record.values())


def _from_records(table: Table, records: Numbered) -> Table:
    """Fills the empty table. A field is one column, though its letter case may change between records."""
    keys: dict[str, str] = {}  # by each field's name as it was written
    numbers, rows = [], []
    for number, record in records:
        check_limits(table.path, rows=number)
        if problem := _fault(record):
            table.problems.append((number, problem))
            continue
        if len({keys[name] for name in record if name in keys}) < len(record):  # a new or repeated key
            check_limits(table.path, columns=len(keys | record))
            keys |= zip(sorted(record), column_keys(sorted(record)), strict=True)
            table.names |= {keys[name]: name.strip() for name in record}
        numbers.append(number)
        rows.append({keys[name]: value for name, value in record.items()})
    table.numbers = numbers
    table.columns = {key: [row.get(key) for row in rows] for key in table.names}
    return table


def _parsed(source: str) -> Any:
    try:
        return json.loads(source, parse_float=Number, parse_int=Number, object_pairs_hook=_without_repeats)
    except RecursionError:
        return ValueError(f"it is nested more than {MAX_NESTING} deep")
    except ValueError as error:
        return error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]} is given twice")
    return record


def _records_in(content: dict[str, Any]) -> list[Any]:
    """One JSON object may wrap the records, hold them by column, or be the only one."""
    values = list(content.values())
    if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):
        names, rows = content["columns"], content["data"]  # pandas' orient="split"
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in rows]
    several = len(values) > 1
    if several and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    are_alike = all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)
    if several and are_alike and all(map(str.isdecimal, content)):  # pandas' orient="index"
        return values
    # By default, pandas saves a map from row number to cell for each column.
    if several and are_alike and all(map(str.isdecimal, values[0])):
        return [{name: column[index] for name, column in content.items()} for index in values[0]]
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    wraps = len(lists) == 1 and "choices" not in content and "options" not in content
    return lists[0] if wraps else [content]


def _fault(record: Any) -> str | None:
    """Says why a record cannot be a row of a table, if it cannot."""
    if isinstance(record, ValueError):
        return f"not valid JSON: {getattr(record, 'msg', record)}"
    if not isinstance(record, dict):
        return "not an object with named fields"
    values: list[Any] = [record]
    for _ in range(MAX_NESTING + 2):
        if any(isinstance(value, str) and _HALF_CHARACTER.search(value) for value in values):
            return "it holds half of a character, such as a cut emoji (\\ud83d): mend or remove that"
        nested = [value for value in values if isinstance(value, list | dict)]
        if not nested:
            return None
        values = [item for value in nested for item in value]  # of a dictionary, these are its keys
        values += [item for value in nested if isinstance(value, dict) for item in value.values()]
    return f"it is nested more than {MAX_NESTING} deep"


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text, so that the labels `no` and `007` stay what they are."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := column_key(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_settings(path: PathLike) -> dict[str, Any]:
    """Reads a config or a task definition. Keys whose value is null are left out."""
    try:
        text = read_text(path, MAX_YAML_MEGABYTES)
        content = yaml.load(text, _TextLoader)
        if not isinstance(content, dict):
            raise LlmcalError(f"{path} must hold `key: value` lines")
        for key in content:
            if column_key(key) == "extra_body":  # it is sent as JSON, so its values keep their types
                content[key] = yaml.safe_load(text)[key]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ". Quote a value that starts with {{" if "unhashable" in str(error.problem) else ""
        raise LlmcalError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise LlmcalError(f"{path} is not valid YAML: {first_line(error)}") from error
    settings = {column_key(key): value for key, value in content.items() if value not in NULLS}
    version = settings.pop("format_version", "1")
    check_version(path, int(version) if str(version).isdecimal() else None, FORMAT_VERSION)
    return settings
