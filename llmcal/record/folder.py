"""Stored scores: a run's folder, and the reading and checking of each file in it."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from llmcal.errors import LlmcalError
from llmcal.record import migrations
from llmcal.record.features import (
    DamagedError,
    NotScoresError,
    Truth,
    explaining_damage,
    read_parquet,
    refuse,
)
from llmcal.record.files import PathLike, file_stem, visible
from llmcal.record.joining import concat
from llmcal.record.prompts import PromptFormat
from llmcal.record.provenance import Provenance, prompts_from_json
from llmcal.record.scores import FORMAT_VERSION, Kind, Scores

PARTS = ".partial"


class RunFolder:
    """It has one Parquet file for each finished task, and parts for those in progress."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.journal = self.path / PARTS / "replies.jsonl"  # the replies that no stored part holds yet

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system holds the lock, so a killed run leaves none behind."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout as error:
            raise LlmcalError(f"another run is writing to {self.path}: wait, or use another --out") from error
        except OSError as error:
            raise LlmcalError(f"cannot write to {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def finished(self) -> dict[str, Scores]:
        """Read the finished tasks, by file stem. Other Parquet files, such as questions, are passed over."""
        found = {}
        for path in visible(self.path, "*.parquet"):
            with suppress(NotScoresError):
                found[path.stem] = read_scores(path)
        return found

    def unfinished(self) -> dict[str, list[Path]]:
        parts = {folder.name: visible(folder, "*.parquet") for folder in visible(self.path / PARTS, "*/")}
        return {stem: paths for stem, paths in parts.items() if paths}

    def everything(self) -> dict[str, Scores]:
        """All stored rows by file stem. A kill during `finish` leaves some rows in it twice."""
        stored = self.finished()
        for stem, paths in self.unfinished().items():
            earlier = [stored[stem]] if stem in stored else []
            stored[stem] = concat(earlier + [read_scores(path) for path in paths])
        return stored

    @contextmanager
    def journaling(self) -> Iterator[Path]:
        """Yield the journal's path for one run.

        The journal outlives the run if a question is set aside, as its other replies may have been paid for.
        It then takes another name, so that the run does not count as unfinished.
        """
        kept = self.journal.with_name("kept.jsonl")
        if kept.exists():
            kept.replace(self.journal)
        yield self.journal
        if self.journal.exists() and not all(scores.answered.all() for scores in self.everything().values()):
            self.journal.replace(kept)
        self.journal.unlink(missing_ok=True)

    def stem(self, task: str) -> str:
        """The file stem that the task's scores have already, or else one that no other task uses."""
        taken = {path.stem for path in visible(self.path, "*.parquet")}
        taken |= {path.name for path in visible(self.path / PARTS, "*/")}
        return task if task in taken else file_stem(task, taken)

    def file(self, task: str) -> Path:
        return self.path / f"{self.stem(task)}.parquet"

    def add(self, task: str, part: Scores) -> None:
        part.save(self.path / PARTS / self.stem(task) / f"{uuid.uuid4().hex}.parquet")

    def finish(self, task: str, scores: Scores) -> None:
        scores.save(self.file(task))
        shutil.rmtree(self.path / PARTS / self.stem(task), ignore_errors=True)

    def replaceable(self, tasks: list[str]) -> list[Path]:
        """The files of scores, with any damaged one that bears the name of one of these tasks."""
        found = []
        for path in visible(self.path, "*.parquet"):
            try:
                read_scores(path)
            except NotScoresError:
                continue
            except DamagedError:
                if path not in map(self.file, tasks):  # it may be a file of the user's
                    raise
            found.append(path)
        return found

    def clear(self, files: list[Path]) -> None:
        """Delete these files of scores, and all unfinished work."""
        for path in files:
            path.unlink(missing_ok=True)
        shutil.rmtree(self.path / PARTS, ignore_errors=True)


def read_scores(path: PathLike) -> Scores:
    """Read one file of scores, of any format version."""
    with explaining_damage(path):
        header, features = migrations.scores(*read_parquet(path, FORMAT_VERSION))
        tasks, ids = features.pop("task"), features.pop("id")
        prompts = prompts_from_json(header["prompts"])
        grid = tuple(header["sampling_temperatures"])
        scores = Scores(tasks, ids, features, prompts, Provenance(**header["run"]), grid)
        if set(tasks) != set(prompts) or len(scores.labels) != len(scores.logprobs):
            raise ValueError("its header does not match its rows")
    try:
        _check_values(scores)
    except LlmcalError as error:
        raise LlmcalError(f"{path} does not hold sound scores: {error}") from error
    return scores


def _check_values(scores: Scores) -> None:
    """Refuse impossible values, as a stored file may have been edited. Rows count from 0."""
    features, answered = scores.features, scores.answered
    _check_types("run", Provenance, asdict(scores.run))
    for prompt in filter(None, scores.prompts.values()):
        check_prompt(prompt)
    if scores.kind is Kind.OPTIONS:
        labels, present = scores.labels, scores.mask
        refuse(~(scores.logprobs < np.inf).all(axis=1), "hold NaN or +inf")
        refuse(answered & (present.sum(axis=1) < 2), "have fewer than two options")
        is_option = (labels < present.shape[1]) & present[np.arange(len(labels)), labels % present.shape[1]]
        is_stray = (labels < Truth.OTHER) | (answered & (labels >= 0) & ~is_option)
        refuse(is_stray, "have a label that is no option")
    else:
        refuse(~np.isin(features["correct"], (Truth.UNLABELLED, 0, 1)), "are neither right (1) nor wrong (0)")
        is_share = (features["confidence"] >= 0) & (features["confidence"] <= 1)
        refuse(answered & ~is_share, "have a confidence outside 0 to 1")
    for name, values in scores.signals.items():
        refuse((values < 0) | (values > 1), f"have a {name} outside 0 to 1")
    if "hidden_state" in features:
        refuse(np.isinf(features["hidden_state"]).any(axis=1), "have an infinite hidden state")
    is_key = [key is None or re.fullmatch("[0-9a-f]{1,16}", key) for key in features.get("fold_key", ())]
    refuse(~np.array(is_key, bool), "have a fold_key that is no digest")


def _check_types(name: str, kind: type, content: Any) -> None:
    """Refuse JSON that does not have the types of this dataclass."""
    try:
        TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        fault = error.errors()[0]
        raise LlmcalError(f"{'.'.join(map(str, [name, *fault['loc']]))}: {fault['msg']}") from error


def check_prompt(prompt: PromptFormat) -> None:
    """Refuse a stored prompt format that was edited into nonsense."""
    _check_types("prompts", PromptFormat, asdict(prompt))
    for shot in prompt.shots:
        if prompt.style == "open":
            has_answer = "answer" in shot
        else:
            has_answer = shot.get("label") in range(len(shot.get("options") or ()))
        if not has_answer or not isinstance(shot.get("question"), str):
            raise LlmcalError(f"the shot {shot.get('id')} lacks its question or a right answer")
