"""Find one's way in a report, whether it holds one run or several."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from llmcal.report.schema import Content, Figures, Run, Stage

POOLED = "All tasks, pooled"


@dataclass(frozen=True)
class Entry:
    run: str  # empty if the report has one run
    task: str | None  # None for the pooled figures
    figures: Figures

    @property
    def name(self) -> str:
        return POOLED if self.task is None else self.task

    @property
    def title(self) -> str:
        return f"{self.run}: {self.name}" if self.run else self.name

    @property
    def method(self) -> str:
        """The one to use."""
        return self.figures["corrected"]["method"] if "corrected" in self.figures else "temperature"

    @property
    def corrected(self) -> Stage | None:
        """The figures after that method."""
        return self.figures["corrected"]["figures"] if "corrected" in self.figures else self.figures["after"]


def runs(report: Content) -> dict[str, Run]:
    return report.get("runs") or {"": cast(Run, report)}


def entries(report: Content) -> Iterator[Entry]:
    """Task by task, with the runs side by side. Then each run that has several tasks, pooled."""
    for task in task_names(report):
        for name, run in runs(report).items():
            if task in run["tasks"]:
                yield Entry(name, task, run["tasks"][task])
    yield from (entry for entry in overall(report) if entry.task is None)


def task_names(report: Content) -> list[str]:
    return list(dict.fromkeys(task for run in runs(report).values() for task in run["tasks"]))


def overall(report: Content) -> list[Entry]:
    """What stands for each run: its only task, or its tasks pooled."""
    found = []
    for name, run in runs(report).items():
        tasks = list(run["tasks"])
        found.append(Entry(name, tasks[0] if len(tasks) == 1 else None, run["pooled"]))
    return found


def leader(report: Content) -> Entry:
    """The only run, or the one that ranks first."""
    first = report["ranking"][0]["run"] if report.get("ranking") else None
    return next(entry for entry in overall(report) if first in (None, entry.run))
