"""A run's folder: one Parquet file for each finished task, and parts for those in progress."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from llmcal.errors import LlmcalError, first_few
from llmcal.questions.task import Task
from llmcal.record.files import file_stem
from llmcal.record.provenance import Provenance
from llmcal.record.scores import UNLABELLED, NotScoresError, Scores, concat, read_scores

PARTS = ".partial"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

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
        """By file stem. Other Parquet files, such as a user's questions, are passed over."""
        found = {}
        for path in sorted(self.path.glob("*.parquet")):
            try:
                found[path.stem] = read_scores(path)
            except NotScoresError:
                continue
        return found

    def unfinished(self) -> dict[str, list[Path]]:
        folders = sorted((self.path / PARTS).glob("*"))
        return {folder.name: parts for folder in folders if (parts := sorted(folder.glob("*.parquet")))}

    def everything(self) -> dict[str, Scores]:
        """All stored rows by file stem. A kill during `finish` leaves some rows in it twice."""
        stored = self.finished()
        for stem, parts in self.unfinished().items():
            stored[stem] = concat([*([stored[stem]] if stem in stored else []), *map(read_scores, parts)])
        return stored

    def file(self, task: str) -> Path:
        return self.path / f"{file_stem(task)}.parquet"

    def add(self, task: str, part: Scores) -> None:
        part.save(self.path / PARTS / file_stem(task) / f"{uuid.uuid4().hex}.parquet")

    def finish(self, task: str, scores: Scores) -> None:
        scores.save(self.file(task))
        shutil.rmtree(self.path / PARTS / file_stem(task), ignore_errors=True)

    def clear(self) -> None:
        for stem in self.finished():
            (self.path / f"{stem}.parquet").unlink()
        shutil.rmtree(self.path / PARTS, ignore_errors=True)

    def check_names(self, stored: dict[str, Scores], model: str | None, dtype: str | None) -> None:
        """Refuse early what the names alone show. A model in a folder is known by its weights."""
        for source in _sources(stored):
            if dtype and source.dtype and source.dtype != dtype:
                raise self._conflict(f"{source.dtype} against {dtype}")
            if model and source.revision and source.model != model and not Path(model).is_dir():
                raise self._conflict(f"{source.model} against {model}")

    def check_model(self, stored: dict[str, Scores], current: Provenance) -> None:
        for source in _sources(stored):
            if source.dtype != current.dtype:
                raise self._conflict(f"{source.dtype} against {current.dtype}")
            if not source.same_model(current):
                raise self._conflict(f"{source.model_label()} against {current.model_label()}")
            if source.details.get("setup") != current.details.get("setup"):
                raise self._conflict("another model config, tokenizer, chat template, --max-length or server")

    def check_task(self, stored: dict[str, Scores], task: Task, grid: tuple[float, ...]) -> None:
        groups = {question.group or task.name for question in task.questions}
        for stem, scores in stored.items():
            prompt = next(iter(scores.provenance.values())).prompt
            same_task = stem == file_stem(task.name)
            # Tasks differ in their templates, but one run has one way of asking.
            differences = prompt.differences(task.prompt) if prompt else ["no prompt format"]
            if differences := [d for d in differences if same_task or d.startswith(("shots", "chat"))]:
                raise self._conflict("; ".join(differences))
            if same_task:
                self._check_questions(scores, task, grid)
            elif shared := groups.intersection(scores.provenance):
                raise self._conflict(f"{stem} has a task named {first_few(shared)} too")

    def _check_questions(self, scores: Scores, task: Task, grid: tuple[float, ...]) -> None:
        if scores.sampling_temperatures != grid:
            raise self._conflict(f"{task.name} has another grid of sampling temperatures")
        if task.questions[0].label is None and (scores.labels != UNLABELLED).any():
            raise self._conflict(f"{task.name} is labelled, and this run is --unlabelled")
        digests = [None] * len(scores) if scores.prompt_digests is None else scores.prompt_digests
        changed = [
            name
            for name, position, digest in zip(scores.ids, task.positions(scores), digests, strict=True)
            if position < 0 or task.request(task.questions[position]).digest() != digest
        ]
        if changed:
            raise self._conflict(f"the prompts of {task.name} have changed, at ids {first_few(changed)}")

    def _conflict(self, difference: str) -> LlmcalError:
        return LlmcalError(
            f"{self.path} holds scores made with other settings ({difference}). "
            "Use another --out, or pass --overwrite to replace all of its scores"
        )


def _sources(stored: dict[str, Scores]) -> list[Provenance]:
    return [next(iter(scores.provenance.values())) for scores in stored.values()]
