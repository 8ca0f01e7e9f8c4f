"""Score in a seeded random order, in rounds, until the pooled calibration temperature is known."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np

from llmcal.errors import tell
from llmcal.record.joining import concat
from llmcal.record.scores import Scores
from llmcal.scoring.collecting import Collector, Work
from llmcal.stats import stopping
from llmcal.stats.batch import log_softmax


def until_known(collector: Collector, works: Sequence[Work], within: float, seed: int) -> list[Scores]:
    """Each round is a random sample. Only within it are questions sorted, to share their prefixes."""
    order = sorted(
        (work.task.lot(p, seed, "order"), w, p) for w, work in enumerate(works) for p in work.wanted
    )
    drawn: list[list[int]] = [[] for _ in works]
    done, count, stopped = 0, stopping.FIRST_LOOK, None
    while done < len(order) and not stopped:
        fresh: list[list[int]] = [[] for _ in works]
        for _, w, position in order[done:count]:
            fresh[w].append(position)
        for work, positions, earlier in zip(works, fresh, drawn, strict=True):
            collector.collect(work, positions)
            earlier += positions
        done = min(count, len(order))
        look = collector.processes.from_main(
            _look(works, drawn, within) if collector.processes.is_main else None
        )
        count = ceil(done * (look.growth if look else stopping.MOST_GROWTH))
        if look and (look.known or look.hopeless) and done < len(order):
            stopped = _record(look, within, done, len(order), seed)
    if stopped and collector.processes.is_main:
        collector.progress.bar.close()
        tell(f"Stopped after {done:,} of {len(order):,} questions: {stopped['reason']}")
    elif collector.processes.is_main:
        collector.progress.bar.close()
        tell(f"No early stop: scored all {done:,} questions. The first look at T is at {stopping.FIRST_LOOK}")
    return [
        collector.finish(work, positions, stopped)
        for work, positions in zip(works, drawn, strict=True)
        if positions
    ]


def _look(works: Sequence[Work], drawn: list[list[int]], within: float) -> stopping.Look | None:
    parts = []
    for work, positions in zip(works, drawn, strict=True):
        if positions:
            scores, have = work.whole()
            parts.append(scores.take(np.isin(have, positions) & scores.answered))
    sample = concat(parts)
    if len(sample) < stopping.FIRST_LOOK / 2:
        return None
    _, once = np.unique(sample.features["fold_key"].astype(str), return_index=True)
    return stopping.look(log_softmax(sample.logprobs[once]), sample.labels[once], within)


def _record(look: stopping.Look, within: float, scored: int, total: int, seed: int) -> dict[str, Any]:
    reason = f"T is known within ±{100 * within:g}%"
    if not look.known:
        reason = (
            "T does not settle, as the model does no better than chance"
            if look.calibration_temperature > 1
            else "T does not settle, as nearly every answer is right"
        )
    return {
        "reason": reason,
        "known": look.known,
        "within": within,
        "scored": scored,
        "of": total,
        "seed": seed,
    }
