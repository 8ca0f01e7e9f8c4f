"""Score what a run still lacks, store it as it comes, and put each task together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from llmcal.adapters.hf.processes import Processes
from llmcal.errors import warn
from llmcal.questions.task import Task
from llmcal.record.folder import RunFolder
from llmcal.record.joining import concat
from llmcal.record.scores import Scores
from llmcal.scoring.progress import Progress
from llmcal.scoring.scorer import Scorer, graded


@dataclass
class Work:
    """One task's part of a run."""

    task: Task
    wanted: list[int]  # positions among its questions
    grid: tuple[float, ...]
    parts: list[Scores] = field(default_factory=list)
    have: set[int] = field(default_factory=set)

    def add(self, part: Scores) -> None:
        self.parts.append(part)
        self.have.update(self.task.positions(part))

    def missing(self, positions: Sequence[int]) -> list[int]:
        return [position for position in positions if position not in self.have]

    def whole(self) -> tuple[Scores, np.ndarray]:
        """Each question that has scores, once and in the task's order; and their positions."""
        joined = concat(self.parts)
        positions, rows = np.unique(self.task.positions(joined), return_index=True)
        scores = graded(joined.take(rows), [self.task.questions[p] for p in positions], self.task.prompt)
        return replace(scores, prompts=dict.fromkeys(scores.tasks, self.task.prompt)), positions


@dataclass(frozen=True)
class Collector:
    scorer: Scorer
    processes: Processes
    folder: RunFolder | None
    progress: Progress
    columns: Mapping[str, Any]  # the flags that named the user's columns

    def collect(self, work: Work, positions: Sequence[int]) -> None:
        missing = self.processes.from_main(work.missing(positions))
        self.progress.start(work.task, stored=len(positions) - len(missing))
        for chunk in self.scorer.chunks(work.task, [work.task.questions[p] for p in missing], work.grid):
            self.progress.add(chunk)
            if self.folder:
                self.folder.add(work.task.name, chunk)
            work.add(chunk)

    def finish(self, work: Work, positions: Sequence[int], stopped: dict[str, Any] | None = None) -> Scores:
        """Stores all that the task has, and gives the questions at these positions."""
        if not self.processes.is_main:
            return self.processes.from_main(None)
        scores, have = work.whole()
        # The model is the same as before, but today's record of it may say more.
        run = replace(self.scorer.provenance(work.task.prompt), details=scores.run.details)
        scores = replace(scores, run=replace(run, columns=dict(self.columns), stopped=stopped))
        if self.folder:
            self.folder.finish(work.task.name, scores)
        if len(scores) > len(positions):
            warn(
                f"{work.task.name} keeps its {len(scores)} stored questions; this run reports "
                f"{len(positions)}"
            )
        return self.processes.from_main(scores.take(np.isin(have, positions)))
