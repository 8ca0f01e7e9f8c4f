"""Run an adapter over tasks: progress, resume, and several processes."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from llmcal.adapters.contract import Adapter, Scored
from llmcal.adapters.hf.processes import Processes
from llmcal.adapters.opening import open_adapter
from llmcal.errors import LlmcalError, warn
from llmcal.questions.load import load_tasks
from llmcal.questions.task import Question, Task
from llmcal.record.files import PathLike, file_stem
from llmcal.record.folder import RunFolder
from llmcal.record.prompts import Request
from llmcal.record.provenance import Provenance
from llmcal.record.scores import SAMPLING_GRID, UNLABELLED, Scores, concat, from_columns
from llmcal.scoring.config import ModelOptions, RunConfig, run_config


def score(
    model: Any = None,
    task: Any = None,
    *,
    tokenizer: Any = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Scores:
    """Score a model on one or more tasks.

    `model` is an id, a folder, or a loaded model with its `tokenizer`. `settings` are the flags of
    `llmcal score`, such as `limit=200`. With `out=`, scores are stored as they come, and a run resumes.
    """
    if isinstance(model, tuple):
        model, tokenizer = model
    named = isinstance(model, str | Path)
    run = run_config(config, {**settings, "task": task, "model": model if named else None})
    return execute(run, None if named else model, tokenizer)


def execute(run: RunConfig, loaded_model: Any = None, tokenizer: Any = None) -> Scores:
    if loaded_model is None and not run.model:
        raise LlmcalError("give a model with --model")
    if run.base_url and run.style == "cloze":
        raise LlmcalError("a served model is scored by letter: leave out --style cloze")
    processes = Processes(run.device)
    tasks = load_tasks(run.task, run)
    for task in tasks:
        for question in task.questions[: run.limit]:
            task.request(question)  # so that a bad prompt is found before the model loads
    folder = RunFolder(run.out) if run.out and processes.is_main else None
    with folder.locked() if folder else nullcontext():
        stored = _reusable(folder, tasks, run) if folder else {}
        options = run.model_dump(include=set(ModelOptions.model_fields))
        adapter = open_adapter(
            run.model if loaded_model is None else loaded_model, tokenizer, run.chat, options
        )
        if folder and run.overwrite:
            folder.clear()
        if folder and stored:
            folder.check_model(stored, adapter.provenance())
        return concat(_Collector(adapter, run, processes, folder).run_all(tasks, stored))


def score_unstored(adapter: Adapter, tasks: Sequence[Task]) -> list[Scores]:
    return _Collector(adapter, RunConfig(store_grid=False), Processes(), None).run_all(tasks, {})


def sampling_grid(task: Task, run: RunConfig) -> tuple[float, ...]:
    # Options that fill a blank have contexts of their own, so no one sample chooses among them.
    wanted = task.prompt.style == "letter" or bool(run.sampling_temperatures)
    if run.base_url or task.prompt.blank or not (wanted if run.store_grid is None else run.store_grid):
        return ()
    return tuple(sorted({*SAMPLING_GRID, *run.sampling_temperatures}))


def in_chunks(requests: dict[int, Request], size: int) -> Iterator[list[int]]:
    """Sorted by text, so that questions that start alike are neighbours and share their prefix."""
    order = sorted(requests, key=lambda index: requests[index].contexts)
    return (order[start : start + size] for start in range(0, len(order), size))


def to_scores(
    task: Task, source: Provenance, grid: Sequence[float], rows: Sequence[tuple[Question, Request, Scored]]
) -> Scores:
    questions, requests, replies = zip(*rows, strict=True)
    names = [question.group or task.name for question in questions]
    versions = {**source.details.get("versions", {}), "llmcal": version("llmcal")}
    source = replace(source, prompt=task.prompt, details={**source.details, "versions": versions})
    letters = task.prompt.style == "letter"
    return from_columns(
        dict.fromkeys(names, source),
        grid,
        logprobs=[reply.logprobs for reply in replies],
        labels=[UNLABELLED if question.label is None else question.label for question in questions],
        tasks=names,
        ids=[question.id for question in questions],
        fold_keys=[question.key for question in questions],
        questions=[question.text for question in questions],
        options=[question.options for question in questions],
        prompt_digests=[request.digest() for request in requests],
        shots_dropped=[len(task.prompt.shots) - len(r.shots) + s.shots_dropped for _, r, s in rows],
        truncated=[reply.truncated for reply in replies],
        lengths=[
            [max(1, len(text)) for text in (r.continuations if task.prompt.blank else q.options)]
            if not letters
            else [1] * len(q.options)
            for q, r, _ in rows
        ],
        bounded=None if replies[0].bounded is None else [reply.bounded for reply in replies],
        tempered=[reply.tempered for reply in replies] if grid else None,
    )


class _Collector:
    def __init__(
        self, adapter: Adapter, run: RunConfig, processes: Processes, folder: RunFolder | None
    ) -> None:
        self.adapter, self.config, self.processes, self.folder = adapter, run, processes, folder

    def run_all(self, tasks: Sequence[Task], stored: dict[str, Scores]) -> list[Scores]:
        total = sum(len(task.questions[: self.config.limit]) for task in tasks)
        with tqdm(
            total=total, unit="question", disable=not self.processes.is_main, mininterval=1
        ) as self.bar:
            return [self._run(task, stored.get(file_stem(task.name))) for task in tasks]

    def _run(self, task: Task, stored: Scores | None) -> Scores:
        wanted = len(task.questions[: self.config.limit])
        have = task.positions(stored) if stored else []
        missing = self.processes.from_main(sorted(set(range(wanted)) - set(have)))
        self.bar.set_description(task.name, refresh=False)
        self.bar.update(wanted - len(missing))
        requests = {index: task.request(task.questions[index]) for index in missing}
        parts = [stored] if stored else []
        for chunk in in_chunks(requests, self.adapter.chunk_size * self.processes.size):
            parts.append(self._score_chunk(task, chunk, requests))
        if not self.processes.is_main:
            return self.processes.from_main(None)
        joined = concat(parts)
        positions, rows = np.unique(task.positions(joined), return_index=True)
        # A label that was corrected in the user's file needs no new scores.
        labels = [task.questions[position].label for position in positions]
        whole = replace(joined.take(rows), labels=np.array([UNLABELLED if x is None else x for x in labels]))
        whole = replace(
            whole, provenance={name: whole.provenance[name] for name in dict.fromkeys(whole.tasks)}
        )
        if self.folder:
            self.folder.finish(task.name, whole)
        if len(whole) > wanted:
            warn(f"{task.name} keeps its {len(whole)} stored questions; this run reports the first {wanted}")
        return self.processes.from_main(whole.take(positions < wanted))

    def _score_chunk(self, task: Task, chunk: list[int], requests: dict[int, Request]) -> Scores:
        grid = sampling_grid(task, self.config)
        mine = self.processes.share(chunk)
        replies: list[tuple[int, Scored]] = []
        try:
            for at, reply in self.adapter.score([requests[index] for index in mine], grid) if mine else ():
                replies.append((mine[at], reply))
            replies = self.processes.gather(replies)
        finally:  # what came before a failure or Ctrl-C is kept
            if replies:
                rows = [(task.questions[index], requests[index], reply) for index, reply in replies]
                part = to_scores(task, self.adapter.provenance(), grid, rows)
                if self.folder:
                    self.folder.add(task.name, part)
        self.bar.update(len(chunk))
        return part


def _reusable(folder: RunFolder, tasks: Sequence[Task], run: RunConfig) -> dict[str, Scores]:
    """The folder's scores, after every check on them that needs no model."""
    stored = folder.everything()
    for task in tasks:
        if file_stem(task.name) not in stored and folder.file(task.name).exists():
            raise LlmcalError(f"{folder.file(task.name)} is in the way of the scores: use another --out")
    if run.overwrite:
        return {}
    folder.check_names(stored, run.model, run.dtype)
    for task in tasks:
        folder.check_task(stored, task, sampling_grid(task, run))
    return stored
