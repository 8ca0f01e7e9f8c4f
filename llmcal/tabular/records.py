"""Tables that are JSON: a list of records, one record a line, or pandas' columns."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from llmcal.errors import LlmcalError
from llmcal.record.files import PathLike, read_text
from llmcal.tabular.cells import Number
from llmcal.tabular.table import MAX_MEGABYTES, Numbered, Table, check_length, check_width, column_keys

MAX_NESTING = 20
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Records(NamedTuple):
    unit: str  # what their numbers count
    numbered: Numbered  # a broken line comes as its error
    beside: dict[str, Any]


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
    check_length(path, text.count("}\n"))  # before any line is parsed
    lines = enumerate(text.split("\n"), 1)
    return Records("line", ((number, _parsed(line)) for number, line in lines if line.strip()), {})


def from_records(path: PathLike, records: Records) -> Table:
    table = Table(path, records.unit, {}, beside=records.beside)
    keys: dict[str, str] = {}
    numbers, rows = [], []
    for number, record in records.numbered:
        check_length(path, number)
        if problem := problem_of(record):
            table.problems.append((number, problem))
            continue
        if len({keys[name] for name in record if name in keys}) < len(record):  # a new name, or twins
            check_width(path, len(keys | record))
            keys |= zip(sorted(record), column_keys(sorted(record)), strict=True)
            table.names |= {keys[name]: name.strip() for name in record}
        row = {keys[name]: value for name, value in record.items()}
        if any(value not in (None, "") for value in row.values()):
            numbers.append(number)
            rows.append(row)
    table.numbers, table.columns = numbers, {key: [row.get(key) for row in rows] for key in table.names}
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
        return [
            dict(zip(content["columns"], row, strict=False)) if isinstance(row, list) else row
            for row in content["data"]
        ]
    several = len(values) > 1
    if several and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    if several and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(name.isdecimal() for name in content):  # by row number
            return values
        if all(index.isdecimal() for index in values[0]):  # by column, then by row number
            return [{name: column[index] for name, column in content.items()} for index in values[0]]
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    wraps = len(lists) == 1 and "choices" not in content and "options" not in content
    return lists[0] if wraps else [content]


def problem_of(record: Any) -> str | None:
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
