"""Answers on disk: the service's log as it is written, and any file of answers as it is read back."""

import errno
import gzip
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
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
    **dict.fromkeys(("answer", "answer_text", "answered_by", "question", "problem", FINGERPRINT), str | None),
    "slice": str | None,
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
        kept = {*ORIGIN_COLUMNS, *ANSWER_COLUMNS, *(TEXT_COLUMNS if self.with_text else ())}
        if not self.with_text and not question.options:
            kept.remove("answer")  # an open answer is free text
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"format_version": LOG_VERSION, "time": time, "name": name, "abstain": one.row(0).abstain}
        entry |= {key: cells[0] for key, cells in one.columns(not has_labels).items() if key in kept}
        if client_id is not None:  # four digits tell a retry from another question, and reveal no text
            entry |= {CLIENT_ID: client_id, FINGERPRINT: question.key[:4]}
        return entry | ({"context": question.context or None} if self.with_text else {})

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


def is_log(source: object) -> bool:
    """A rotated log, such as answers.jsonl.2.gz, counts too, and so does a new one that is still empty."""
    if not isinstance(source, str | os.PathLike) or ".jsonl" not in Path(source).name.lower():
        return False
    if not Path(source).is_file():
        return False
    first = [entry for _, entry in islice(_entries(source), 3)]
    return not first or any(
        entry and {"format_version", "time", CALIBRATOR_COLUMN} <= entry.keys() for entry in first
    )


def log_tables(path: PathLike) -> Iterator[Table]:
    """Read a log in parts, so that one of any length takes little memory."""
    entries, cut = _entries(path), []
    while part := list(islice(entries, LINES_AT_ONCE)):
        cut += [number for number, entry in part if entry is None]
        if whole := [(number, _checked(entry, path, number)) for number, entry in part if entry is not None]:
            keys = dict.fromkeys(chain.from_iterable(entry for _, entry in whole))
            table = from_columns(path, [(key, [entry.get(key) for _, entry in whole]) for key in keys])
            yield replace(table, unit="line", numbers=[number for number, _ in whole])
    if cut:  # a service that is killed may leave half a line, of an answer that it never sent
        warn(f"{path}: line {first_few(cut)} was cut short, as when the service is killed, and is left out")


def distinct_log_tables(paths: Sequence[PathLike]) -> Iterator[Table]:
    """Refuses logs that overlap, as a log and its copy do. One of them then holds the other's first line."""
    starts = {
        path: (table.cells("time")[0], table.cells("id")[0])
        for path in paths
        for table in islice(log_tables(path), 1)
    }
    for path in paths:
        for table in log_tables(path):
            lines = set(zip(table.cells("time"), table.cells("id"), strict=True))
            if copies := [other for other, start in starts.items() if other != path and start in lines]:
                raise LlmcalError(f"{copies[0]} repeats answers of {path}: give each of them once")
            yield table


def answers_table(source: object) -> Table | None:
    """The source as a table, if `predict` wrote it."""
    if not isinstance(source, str | os.PathLike | InMemory):
        return None
    try:
        return read_table(source, holds_answers)
    except LlmcalError:  # another kind of source, whose own reader names its faults
        return None


def holds_answers(keys: list[str]) -> bool:
    """Whether these are the columns of a file that `predict` wrote."""
    return "confidence" in keys and (CALIBRATOR_COLUMN in keys or migrations.are_version_1_answers(keys))


def read_answers(table: Table, calibrator: Calibrator, is_traffic: bool = False) -> Answers:
    """The reverse of `Answers.columns`, less the probabilities. In traffic, a repeat is one more question."""

    def texts(key: str) -> np.ndarray | None:
        return np.array(written_texts(table, key), object) if key in table.names else None

    n = len(table)
    if calibrator.by and "slice" not in table.names:
        raise LlmcalError(f"{table.path} lacks the column slice, which this calibrator's answers have")
    confidence = with_gaps(table, "confidence")
    table.flag((confidence < 0) | (confidence > 1), "its confidence lies outside 0 to 1")
    abstain, first_part = _flags(table, "abstain"), _flags(table, "first_part")
    table.refuse_problems()
    tasks, ids, written = texts("task"), texts("id"), texts("answer")
    tasks = np.full(n, next(iter(calibrator.prompts)), object) if tasks is None else tasks
    ids = np.arange(n) if ids is None else ids
    options = _options(table, calibrator, tasks)
    position = cache(_by_letter if "answer_text" in table.names else _by_name)
    if calibrator.kind is Kind.CONFIDENCE and "answer_text" in table.names:
        written = texts("answer_text")
    answers, sets = np.where(np.isnan(confidence), NO_ANSWER, 0), None
    if calibrator.kind is Kind.OPTIONS and options is not None and written is not None:
        answers = np.array([position(text, listed) for text, listed in zip(written, options, strict=True)])
    if options is not None and "answer_set" in table.names:
        sets = np.zeros((n, max(map(len, options)) + 1), bool)  # the last column takes NO_ANSWER
        for row, cell in enumerate(table.cells("answer_set")):
            for name in structured(cell) or ():
                sets[row, position(cell_text(name), options[row])] = True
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
    named = tuple(table.names[key][len("prob_") :] for key in table.names if key.startswith("prob_"))
    shared = {task: tuple(calibrator.fit_for(task).option_names or named or LETTERS) for task in set(tasks)}
    if named and calibrator.kind is Kind.OPTIONS and "answer_text" not in table.names:
        shared = dict.fromkeys(shared, named)
    if "options" in table.names:
        own = [tuple(map(cell_text, structured(cell) or ())) for cell in table.cells("options")]
        return np.fromiter((listed or shared[task] for listed, task in zip(own, tasks, strict=True)), object)
    if calibrator.kind is Kind.CONFIDENCE and not any(
        prompt.labels for prompt in calibrator.prompts_for(None)
    ):
        return None
    return np.fromiter((shared[task] for task in tasks), object)


def _by_letter(written: str, options: tuple[str, ...]) -> int:
    position = READINGS["letter"](written, options)
    return NO_ANSWER if position is None else position


def _by_name(written: str, options: tuple[str, ...]) -> int:
    position = by_text(written, options)
    return _by_letter(written, options) if position is None else position


def _text_keys(table: Table, calibrator: Calibrator) -> np.ndarray | None:
    if "question" not in table.names:
        return None
    context = [column for prompt in calibrator.prompts_for(None) for column in prompt.context_columns]
    parts = [table.texts(key) for key in table.names if key in ("question", "options", "context", *context)]
    return np.array([digest(row) for row in zip(*parts, strict=True)], object)
