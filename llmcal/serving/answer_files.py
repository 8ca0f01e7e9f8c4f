"""Answers on disk: the service's log as it is written, and any file of answers as it is read back."""

import errno
import gzip
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

import numpy as np

from llmcal.data.columns import with_gaps
from llmcal.data.keys import CLIENT_ID
from llmcal.data.matching import READINGS, by_text
from llmcal.data.questions import Question
from llmcal.data.reading import InMemory, from_columns, read_table
from llmcal.data.table import Table, cell_text, structured, truth
from llmcal.data.writing import NOT_IN_XML, written_texts
from llmcal.errors import LlmcalError, first_few, first_line, warn
from llmcal.record import migrations
from llmcal.record.answers import (
    ANSWER_COLUMNS,
    CALIBRATOR_COLUMN,
    NO_ANSWER,
    ORIGIN_COLUMNS,
    TEXT_COLUMNS,
    Answers,
)
from llmcal.record.files import PathLike, check_version, digest
from llmcal.record.scores import Kind, repeat_keys
from llmcal.risk.calibrator import Calibrator

LOG_VERSION = 1
LINES_AT_ONCE = 5000
FINGERPRINT = "fingerprint"  # a short hash of the question, which is logged beside a client's id
# The types that a log's fields may have. Its lists hold texts.
FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("time", "name", "task", "id", CALIBRATOR_COLUMN), str),
    **dict.fromkeys(("answer", "answer_text", "answered_by"), str | None),
    **dict.fromkeys(("question", "problem", "slice", FINGERPRINT), str | None),
    **dict.fromkeys(("abstain", "calibrated"), bool | None),
    **dict.fromkeys(("options", "answer_set"), list | None),
    "confidence": float | int | None,
    "context": dict | None,
    CLIENT_ID: str | int | None,
}
LONGEST_TASK = 1000  # characters


class Log:
    """The service's log, which has a line of JSON for each answer."""

    def __init__(self, path: PathLike, with_text: bool) -> None:
        self.path, self.with_text = Path(path), with_text
        self._refused = 0  # the size of the last write, if it failed
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.append([])
        except OSError as error:
            raise LlmcalError(f"cannot write {self.path}: {error.strerror}") from error

    def entry(
        self, name: str, calibrator: Calibrator, one: Answers, question: Question, client_id: Any = None
    ) -> dict[str, Any]:
        # The calibrator's own labels are logged by name. Other options are users' text, and go by letter.
        has_labels = any(prompt.labels for prompt in calibrator.prompts_for(one.tasks[0]))
        kept = {*ORIGIN_COLUMNS, *ANSWER_COLUMNS}
        if self.with_text:
            kept.update(TEXT_COLUMNS)
        elif not question.options:
            kept.remove("answer")  # an open answer is free text
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"format_version": LOG_VERSION, "time": time, "name": name, "abstain": one.row(0).abstain}
        entry |= {key: cells[0] for key, cells in one.columns(not has_labels).items() if key in kept}
        if client_id is not None:  # four digits tell a retry from another question, and reveal no text
            entry |= {CLIENT_ID: client_id, FINGERPRINT: question.key[:4]}
        if self.with_text:
            entry["context"] = question.context or None
        return entry

    def append(self, entries: list[dict[str, Any]]) -> None:
        """Write all of the entries, or write none and raise OSError."""
        self._write("".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def check(self) -> None:
        """Raises OSError for as long as the file cannot be opened, or has no room for what it refused."""
        self._write(b" " * self._refused, is_trial=True)

    def _write(self, lines: bytes, is_trial: bool = False) -> None:
        """The file is opened anew each time, so that it can be moved away while the service runs."""
        self._refused = len(lines)
        with self.path.open("a+b", buffering=0) as file:
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                lines = lines if file.read(1) == b"\n" else b"\n" + lines  # a kill cut the last line short
            written = file.write(lines)
            if written and (is_trial or written < len(lines)):
                file.truncate(file.tell() - written)
        if written < len(lines):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._refused = 0


def is_log(path: PathLike) -> bool:
    """A rotated log, such as answers.jsonl.2.gz, counts too, and so does a new one that is still empty."""
    if ".jsonl" not in Path(path).name.lower() or not Path(path).is_file():
        return False
    first = [entry or {} for _, entry in islice(_entries(path), 3)]
    return not first or any({"format_version", "time", CALIBRATOR_COLUMN} <= entry.keys() for entry in first)


def are_logs(sources: Sequence[object]) -> bool:
    """Whether these are the service's logs. Any other source must come alone."""
    if sources and all(isinstance(source, str | os.PathLike) and is_log(source) for source in sources):
        return True
    if len(sources) != 1:
        raise LlmcalError("only the service's logs can be read together: give one source")
    return False


def answer_tables(sources: Sequence[Any]) -> Iterator[Table] | None:
    """Read the service's logs, or an output of `predict`. Returns None for any other kind of source."""
    if are_logs(sources):
        return _distinct_log_tables(sources)
    if not isinstance(sources[0], str | os.PathLike | InMemory):
        return None
    try:
        return iter([read_table(sources[0], holds_answers)])
    except LlmcalError:  # the reader of that other kind names its faults
        return None


def _distinct_log_tables(paths: Sequence[PathLike]) -> Iterator[Table]:
    """Refuses logs that overlap, as a log and its copy do. One of them then holds the other's first line."""
    first_lines = {}
    for place, path in enumerate(paths):
        if table := next(_log_tables(path), None):
            first_lines[place] = table.cells("time")[0], table.cells("id")[0]
    if not first_lines:
        raise LlmcalError(f"{paths[0]} holds no answers yet")
    for place, path in enumerate(paths):
        for table in _log_tables(path):
            lines = set(zip(table.cells("time"), table.cells("id"), strict=True))
            if copies := [other for other, first in first_lines.items() if other != place and first in lines]:
                raise LlmcalError(f"{paths[copies[0]]} repeats answers of {path}: give each of them once")
            yield table


def _log_tables(path: PathLike) -> Iterator[Table]:
    """Read a log in parts, so that one of any length takes little memory."""
    entries, cut = _entries(path), []
    while part := list(islice(entries, LINES_AT_ONCE)):
        cut += [number for number, entry in part if entry is None]
        whole = {number: _checked(entry, path, number) for number, entry in part if entry is not None}
        if whole:
            keys = dict.fromkeys(chain.from_iterable(whole.values()))
            table = from_columns(path, [(key, [entry.get(key) for entry in whole.values()]) for key in keys])
            yield replace(table, unit="line", numbers=list(whole))
    if cut:  # a service that is killed may leave half a line, of an answer that it never sent
        warn(f"{path}: line {first_few(cut)} was cut short, as when the service is killed, and is left out")


def holds_answers(keys: list[str]) -> bool:
    """Whether these are the columns of a file that `predict` wrote."""
    return "confidence" in keys and (CALIBRATOR_COLUMN in keys or migrations.are_version_1_answers(keys))


def named_options(table: Table) -> tuple[str, ...]:
    """The options that have a column of probabilities."""
    return tuple(header[len("prob_") :] for key, header in table.names.items() if key.startswith("prob_"))


def read_answers(table: Table, calibrator: Calibrator, is_traffic: bool = False) -> Answers:
    """The reverse of `Answers.columns`, less the probabilities. In traffic, a repeat is one more question."""

    def texts(key: str) -> np.ndarray | None:
        return np.array(written_texts(table, key), object) if key in table.names else None

    n = len(table)
    if calibrator.by and "slice" not in table.names:
        raise LlmcalError(f"{table.path} lacks the column slice, which this calibrator's answers have")
    confidence = with_gaps(table, "confidence")
    table.flag((confidence < 0) | (confidence > 1), "its confidence lies outside 0 to 1")
    abstain, first_part, skipped = (_flags(table, key) for key in ("abstain", "first_part", "label_skipped"))
    table.refuse_problems()
    tasks, ids, written = texts("task"), texts("id"), texts("answer")
    tasks = np.full(n, next(iter(calibrator.prompts)), object) if tasks is None else tasks
    ids = np.arange(n) if ids is None else ids
    options = _options(table, calibrator, tasks)
    has_letters = "answer_text" in table.names  # the column `answer` then has the option's letter
    index_of = cache(partial(_option_index, may_be_named=not has_letters))
    if calibrator.kind is Kind.CONFIDENCE and has_letters:
        written = texts("answer_text")
    answers, sets = np.where(np.isnan(confidence), NO_ANSWER, 0), None
    if calibrator.kind is Kind.OPTIONS and options is not None and written is not None:
        answers = np.array(list(map(index_of, written, options)))
    if options is not None and "answer_set" in table.names:
        sets = np.zeros((n, max(map(len, options)) + 1), bool)  # the last column takes NO_ANSWER
        for row, cell in enumerate(table.cells("answer_set")):
            for name in structured(cell) or ():
                sets[row, index_of(cell_text(name), options[row])] = True
    return Answers(
        calibrator=calibrator.digest,
        kind=calibrator.kind,
        tasks=tasks,
        ids=ids,
        answers=answers,
        confidence=confidence,
        probabilities=np.zeros((n, 0)),
        problems=np.full(n, None, object),
        abstain=abstain | np.isnan(confidence),
        answer_sets=None if sets is None else sets[:, :-1],
        answered_by=texts("answered_by"),
        slices=texts("slice") if calibrator.by else None,
        options=options,
        texts=written if calibrator.kind is Kind.CONFIDENCE else None,
        questions=texts("question"),
        first_part=first_part,
        skipped=skipped,
        question_keys=None if is_traffic else repeat_keys(tasks, ids, _text_keys(table, calibrator)),
    )


def _entries(path: PathLike) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each line's number with its content, or with None if it holds no JSON object."""
    try:
        with gzip.open(path) if str(path).endswith(".gz") else open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield number, _entry(line)
    except (OSError, EOFError, zlib.error) as error:
        raise LlmcalError(f"cannot read {path}: {first_line(error)}") from error


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def _checked(entry: dict[str, Any], path: PathLike, number: int) -> dict[str, Any]:
    """Check a log line's types, and put what its client sent in a form that any table can hold."""
    check_version(path, entry.get("format_version", LOG_VERSION), LOG_VERSION)
    for key, allowed in FIELD_TYPES.items():
        value = entry.get(key)
        items = value if isinstance(value, list) else ()
        if not isinstance(value, allowed) or not all(isinstance(item, str) for item in items):
            raise LlmcalError(f"{path}, line {number}: its {key} cannot be {value!r:.40}")
    entry.setdefault("confidence", None)
    # A sheet's rows are matched by their task, so it has to come back from a sheet as it went in.
    entry["task"] = NOT_IN_XML.sub("\ufffd", entry["task"][:LONGEST_TASK]).replace("\r", "\n").strip()
    if entry.get(CLIENT_ID) is not None:
        entry[CLIENT_ID] = str(entry[CLIENT_ID])  # a spreadsheet would round a long number
    for name, cell in (entry.get("context") or {}).items():
        entry["context"][name] = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return entry


def _flags(table: Table, key: str) -> np.ndarray:
    """Read a column of true and false. Where the table lacks it, every row is false."""
    if key not in table.names:
        return np.zeros(len(table), bool)
    values = list(map(cache(truth), table.texts(key)))
    table.flag(np.array([value is None for value in values]), f"{key} is neither true nor false")
    return np.array(values, bool)


def _options(table: Table, calibrator: Calibrator, tasks: np.ndarray) -> np.ndarray | None:
    """Each row's options: those that the file lists, or else the calibrator's labels, or else letters."""
    named = named_options(table)
    shared = {task: tuple(calibrator.fit_for(task).option_names or named or LETTERS) for task in set(tasks)}
    if named and calibrator.kind is Kind.OPTIONS and "answer_text" not in table.names:
        shared = dict.fromkeys(shared, named)
    if "options" in table.names:
        own = [tuple(map(cell_text, structured(cell) or ())) for cell in table.cells("options")]
        return np.fromiter((listed or shared[task] for listed, task in zip(own, tasks, strict=True)), object)
    has_labels = any(prompt.labels for prompt in calibrator.prompts_for(None))
    if calibrator.kind is Kind.CONFIDENCE and not has_labels:
        return None
    return np.fromiter((shared[task] for task in tasks), object)


def _option_index(written: str, options: tuple[str, ...], may_be_named: bool) -> int:
    index = by_text(written, options) if may_be_named else None
    if index is None:
        index = READINGS["letter"](written, options)
    return NO_ANSWER if index is None else index


def _text_keys(table: Table, calibrator: Calibrator) -> np.ndarray | None:
    """A hash of all that each question consists of, which its repeats share."""
    if "question" not in table.names:
        return None
    context = [column for prompt in calibrator.prompts_for(None) for column in prompt.context_columns]
    parts = [table.texts(key) for key in table.names if key in ("question", "options", "context", *context)]
    return np.array([digest(row) for row in zip(*parts, strict=True)], object)
