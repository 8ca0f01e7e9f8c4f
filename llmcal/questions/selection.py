"""Which of a task's questions a run takes."""

from llmcal.errors import first_few, warn
from llmcal.questions.task import Task
from llmcal.settings.for_scoring import TaskSettings


def chosen(task: Task, options: TaskSettings) -> list[int]:
    """Their positions, in the task's order. A larger subset holds the smaller."""
    positions = list(range(len(task.questions)))
    if options["subset"]:
        drawn = sorted(positions, key=lambda position: task.lot(position, options["seed"], "subset"))
        return sorted(drawn[: options["subset"]])
    if options["limit"] and options["limit"] < len(positions):
        _warn_of_gaps(task, options["limit"])
    return positions[: options["limit"]]


def _warn_of_gaps(task: Task, limit: int) -> None:
    found = {"groups": [question.group for question in task.questions]}
    if labels := task.prompt.labels:
        found["labels"] = [None if q.label is None else labels[q.label] for q in task.questions]
    for kind, values in found.items():
        every, left = dict.fromkeys(values), set(values[:limit])
        if lacking := [value for value in every if value not in left]:
            warn(
                f"{task.name}: --limit {limit} leaves {len(left)} of its {len(every)} {kind}, and lacks "
                f"{first_few(lacking)}. The file may be sorted: --subset {limit} takes random questions"
            )
