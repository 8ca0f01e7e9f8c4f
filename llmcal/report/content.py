"""Find one's way in the content of report.json, whether it holds one run or several."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
POOLED = "All tasks, pooled"


@dataclass(frozen=True)
class Entry:
    run: str  # empty if the report has one run
    task: str | None  # None for the pooled figures
    figures: Json

    @property
    def name(self) -> str:
        return POOLED if self.task is None else self.task

    @property
    def title(self) -> str:
        return f"{self.run}: {self.name}" if self.run else self.name


def runs(report: Json) -> dict[str, Json]:
    return report.get("runs") or {"": report}


def entries(report: Json) -> Iterator[Entry]:
    """Task by task, with the runs side by side. Then each run that has several tasks, pooled."""
    for task in dict.fromkeys(task for run in runs(report).values() for task in run["tasks"]):
        for name, run in runs(report).items():
            if task in run["tasks"]:
                yield Entry(name, task, run["tasks"][task])
    yield from (entry for entry in overall(report) if entry.task is None)


def overall(report: Json) -> list[Entry]:
    """What stands for each run: its only task, or its tasks pooled."""
    return [
        Entry(name, None, run["pooled"])
        if len(run["tasks"]) > 1
        else Entry(name, *[*run["tasks"].items()][0])
        for name, run in runs(report).items()
    ]
