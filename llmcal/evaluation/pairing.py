"""Two runs compared on the questions that they share."""

from collections import Counter
from typing import Any

import numpy as np

from llmcal.record.scores import Scores
from llmcal.stats import metrics
from llmcal.stats.batch import Sample
from llmcal.stats.intervals import mean_interval

LOSSES = {"nll": metrics.log_losses, "brier": metrics.brier_scores}


def shared_rows(first: Scores, second: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Rows of one task in two runs that are the same question: by their text, or else by their id."""
    if first.fold_keys is not None and second.fold_keys is not None:
        left, right = _matched(first.fold_keys, second.fold_keys)
        if len(left) or (first.options is not None and second.options is not None):
            return left, right
    left, right = _matched(first.ids, second.ids)
    # An id may be only a row number. If any label differs, these are not the same questions.
    same = (first.labels[left] == second.labels[right]).all()
    top_only = any(source.top_only for scores in (first, second) for source in scores.provenance.values())
    named = all(scores.ids.dtype == object for scores in (first, second))
    return (left, right) if (named if top_only else same) else (left[:0], right[:0])


def _matched(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def numbered(keys: np.ndarray) -> dict[tuple[str, int], int]:
        seen: Counter[str] = Counter()
        rows = {}
        for row, key in enumerate(map(str, keys)):
            rows[key, seen[key]] = row
            seen[key] += 1
        return rows

    others = numbered(second)
    pairs = np.array([(row, others[key]) for key, row in numbered(first).items() if key in others], int)
    return pairs.reshape(-1, 2)[:, 0], pairs.reshape(-1, 2)[:, 1]


def differences(first: list[Sample | None], second: list[Sample | None]) -> dict[str, Any]:
    """Second less first. Each run is [before, after], with the same questions in the same order."""

    def paired(a: np.ndarray, b: np.ndarray) -> dict[str, Any]:
        return {"difference": float((b - a).mean()), "interval": mean_interval(b - a)}

    result: dict[str, Any] = {}
    for stage, a, b in zip(("before", "after"), first, second, strict=True):
        if a is not None and b is not None and stage == "before":
            result |= {"n": len(a), "accuracy": paired(a.correct * 1.0, b.correct * 1.0)}
        comparable = a is not None and b is not None and a.top_only == b.top_only
        result[stage] = (
            {name: paired(f(a), f(b)) for name, f in LOSSES.items()} if comparable and a and b else None
        )
    return result
