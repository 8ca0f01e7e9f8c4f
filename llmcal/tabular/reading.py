"""Read a table as people and programs save it."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from llmcal.errors import LlmcalError, first_line
from llmcal.record.files import PathLike, check_size
from llmcal.tabular.grids import from_delimited, from_workbook
from llmcal.tabular.in_memory import InMemory
from llmcal.tabular.records import from_records, json_records, problem_of
from llmcal.tabular.table import (
    MAX_MEGABYTES,
    IsHeader,
    Table,
    check_length,
    check_unpacked,
    check_width,
    column_key,
    column_keys,
)

GRID_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
SUFFIXES = (*GRID_SUFFIXES, ".json", ".jsonl", ".ndjson", ".parquet", ".npz")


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
        raise LlmcalError(f"{path} names its own fields: leave out --no-header")
    check_size(path, MAX_MEGABYTES)
    if suffix in GRID_SUFFIXES:
        return (from_workbook if suffix == ".xlsx" else from_delimited)(path, is_header)
    if "json" in suffix:
        return from_records(path, json_records(path))
    return _from_parquet(path) if suffix == ".parquet" else _from_arrays(path)


def _from_memory(source: InMemory, is_header: IsHeader | None) -> Table:
    check_length(source.name, len(source.content))
    columns, schema = source.columns()
    named = [(str(name if is_header else place), cells) for place, (name, cells) in enumerate(columns, 1)]
    table = from_columns(source.name, named, first_row=0)
    table.class_names = _class_names(schema)
    for cells in (cells for _, cells in columns if isinstance(cells, list)):
        table.problems += [
            (row, cause) for row, cell in enumerate(cells) if (cause := problem_of({"": cell}))
        ]
    return table


def from_columns(path: PathLike, columns: list[tuple[str, Any]], first_row: int = 1) -> Table:
    check_width(path, len(columns))
    keys = column_keys([name for name, _ in columns])
    return Table(
        path,
        "row",
        {key: name for key, (name, _) in zip(keys, columns, strict=True)},
        range(first_row, first_row + len(columns[0][1])) if columns else (),
        {key: values for key, (_, values) in zip(keys, columns, strict=True)},
    )


def _from_parquet(path: PathLike) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked(path, sum(group.total_byte_size for group in groups))
            check_length(path, file.metadata.num_rows)
            content = file.read()
    except (OSError, pa.ArrowException) as error:
        raise LlmcalError(f"{path} is truncated, or not a Parquet file: {first_line(error)}") from error
    table = from_columns(path, list(zip(content.column_names, content.columns, strict=True)))
    table.class_names = _class_names(content.schema)
    return table


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The `datasets` library stores a ClassLabel as numbers, and its names in the schema."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return {
        column_key(name): feature["names"]
        for name, feature in info.get("features", {}).items()
        if isinstance(feature, dict) and feature.get("names")
    }


def _from_arrays(path: PathLike) -> Table:
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as content:
            arrays = {name: content[name] for name in content.files}
    except LlmcalError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        if "allow_pickle" in str(error):
            raise LlmcalError(
                f"{path} holds Python objects, which are never unpickled: save plain arrays"
            ) from error
        raise LlmcalError(f"{path} is not a readable .npz file: {first_line(error)}") from error
    # An array of another length, such as the classes' names, is no column.
    rows = max((len(array) for array in arrays.values() if array.ndim == 2), default=None)
    rows = rows or max((len(array) for array in arrays.values() if array.ndim), default=0)
    check_length(path, rows)
    return from_columns(path, [(name, array) for name, array in arrays.items() if array.shape[:1] == (rows,)])
