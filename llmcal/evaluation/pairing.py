"""Runs compared on the questions that they share."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import comb

import numpy as np
from scipy.special import ndtri

from llmcal.evaluation.one_task import TaskEvaluation
from llmcal.evaluation.verdicts import ALPHA
from llmcal.evaluation.whole_run import RunEvaluation
from llmcal.record.scores import Kind, Scores
from llmcal.report.schema import Difference, Paired, Rank, Settings
from llmcal.stats.batch import Batch
from llmcal.stats.intervals import ece_difference, mean_interval
from llmcal.stats.metrics import binned

Side = tuple[TaskEvaluation, np.ndarray]  # a task, and rows of its run's record


def paired(first: RunEvaluation, second: RunEvaluation, settings: Settings) -> dict[str, Paired]:
    """The second less the first, on each task that they share."""
    found: dict[str, Paired] = {}
    for name, sides in _shared(first, second):
        before = [task.batch.at_rows(rows) for task, rows in sides]
        after = [task.after.at_rows(rows) for task, rows in sides if task.after]
        comparable = first.scores.kind is second.scores.kind
        found[name] = {
            "n": len(before[0]),
            "accuracy": _difference(before[0].correct, before[1].correct, before[0].once),
            "before": _losses(before[0], before[1], settings) if comparable else None,
            "after": _losses(after[0], after[1], settings) if comparable and len(after) == 2 else None,
        }
    return found


def ranking(runs: Mapping[str, RunEvaluation], settings: Settings) -> list[Rank]:
    """By accuracy, on the tasks that every run has. The intervals allow for every pair of runs."""
    common = set.intersection(*(set(run.tasks) for run in runs.values()))
    tasks = {
        name: [task for key, task in run.tasks.items() if key in common or not common]
        for name, run in runs.items()
    }
    correct = {
        name: np.concatenate([task.batch.correct for task in listed]) for name, listed in tasks.items()
    }
    order = sorted(runs, key=lambda name: -correct[name].mean())
    tail = ALPHA / 2 / max(comb(len(order), 2), 1)

    def behind(ahead: str, name: str) -> Difference:
        return _accuracy_gap(runs[ahead], runs[name], common, (correct[ahead], correct[name]), tail)

    ranks: list[Rank] = []
    for place, name in enumerate(order):
        final = [task.after or task.batch for task in tasks[name]]
        confidence = np.concatenate([batch.confidence for batch in final])
        gap = behind(order[0], name) if place else None
        ranks.append(
            {
                "run": name,
                "n": len(correct[name]),
                "accuracy": float(correct[name].mean()),
                "nll": float(np.concatenate([batch.log_losses() for batch in final]).mean()),
                "ece": binned(confidence, correct[name], settings["bins"], settings["binning"]).ece,
                "behind": gap,
                "within_noise": gap is None or _holds_zero(gap),
                "within_noise_of_next": place + 1 < len(order)
                and _holds_zero(behind(name, order[place + 1])),
            }
        )
    return ranks


def _holds_zero(gap: Difference) -> bool:
    return gap["interval"] is None or gap["interval"][0] <= 0 <= gap["interval"][1]


def _accuracy_gap(
    first: RunEvaluation,
    second: RunEvaluation,
    common: set[str],
    correct: tuple[np.ndarray, np.ndarray],
    tail: float,
) -> Difference:
    """Paired where the runs share most of their questions, and else as two independent samples."""
    pairs = [
        [task.batch.at_rows(rows) for task, rows in sides]
        for name, sides in _shared(first, second)
        if name in common or not common
    ]
    if sum(len(ours) for ours, _ in pairs) > max(map(len, correct)) / 2:
        ours, theirs = (np.concatenate([pair[side].correct for pair in pairs]) for side in (0, 1))
        return _difference(ours, theirs, np.concatenate([pair[0].once for pair in pairs]), tail)
    gap = float(correct[1].mean() - correct[0].mean())
    rates = [((right.sum() + 1) / (len(right) + 2), len(right)) for right in correct]
    reach = float(-ndtri(tail) * np.sqrt(sum(rate * (1 - rate) / n for rate, n in rates)))
    return {"difference": gap, "interval": [gap - reach, gap + reach]}


def _losses(first: Batch, second: Batch, settings: Settings) -> dict[str, Difference]:
    ece, interval = ece_difference(
        first.take(first.once), second.take(first.once), settings["bins"], settings["binning"]
    )
    return {
        "nll": _difference(first.log_losses(), second.log_losses(), first.once),
        "brier": _difference(first.brier_scores(), second.brier_scores(), first.once),
        "ece": {"difference": ece, "interval": interval},
    }


def _difference(first: np.ndarray, second: np.ndarray, once: np.ndarray, tail: float = 0.025) -> Difference:
    differences = second.astype(float) - first
    return {"difference": float(differences.mean()), "interval": mean_interval(differences[once], tail=tail)}


def _shared(first: RunEvaluation, second: RunEvaluation) -> Iterator[tuple[str, list[Side]]]:
    """For each of the second's tasks, the same questions in both runs."""
    names = [(name, name) for name in second.tasks if name in first.tasks]
    if len(first.tasks) == len(second.tasks) == 1:  # two tables, each named after its file
        names = list(zip(first.tasks, second.tasks, strict=True))
    for pair in names:
        tasks = first.tasks[pair[0]], second.tasks[pair[1]]
        rows = [np.sort(task.batch.rows) for task in tasks]
        shared = _same_questions(first.scores.take(rows[0]), second.scores.take(rows[1]))
        if len(shared[0]):
            yield pair[1], [(tasks[side], rows[side][shared[side]]) for side in (0, 1)]


def _same_questions(first: Scores, second: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Rows of one task in two runs that are the same question: by their text, or else by their id."""
    if "fold_key" in first.features and "fold_key" in second.features:
        left, right = _matched(first.features["fold_key"], second.features["fold_key"])
        if len(left) or (first.options is not None and second.options is not None):
            return left, right
    left, right = _matched(first.ids, second.ids)
    if Kind.CONFIDENCE in (first.kind, second.kind):  # row numbers alone prove nothing
        same = first.ids.dtype == object and second.ids.dtype == object
    else:  # if any label differs, these are not the same questions
        same = bool((first.labels[left] == second.labels[right]).all())
    return (left, right) if same else (left[:0], right[:0])


def _matched(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def numbered(keys: np.ndarray) -> dict[tuple[str, int], int]:
        seen: Counter[str] = Counter()
        rows = {}
        for row, key in enumerate(map(str, keys)):
            rows[key, seen[key]] = row
            seen[key] += 1
        return rows

    others = numbered(second)
    pairs = np.array(
        [(row, others[key]) for key, row in numbered(first).items() if key in others], int
    ).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]
