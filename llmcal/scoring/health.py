"""Signs that the scores themselves are not to be trusted."""

from typing import Any

import numpy as np

from llmcal.errors import first_few
from llmcal.record.scores import Scores

LOW_MASS = 0.02  # a sound small model can give the letters as little as 0.04
NO_MASS = 1e-6
# Sound models give natural text -2 a character or more; a broken one gives -90 or less.
BROKEN_PER_CHARACTER = -10.0


def inspect(scores: Scores) -> tuple[dict[str, Any], list[str]]:
    """Counts for the report, and warnings, for one task."""
    counts: dict[str, Any] = {}
    warnings = []
    if next(iter(scores.provenance.values())).raw:
        counts["option_mass"] = mass = float(np.median(np.exp(scores.logprobs).sum(axis=1)))
        lengths = np.ones(scores.mask.shape) if scores.lengths is None else np.maximum(scores.lengths, 1)
        letters = (lengths == 1).all()
        per_character = np.median((scores.logprobs / lengths).max(axis=1))
        if mass < NO_MASS and per_character < BROKEN_PER_CHARACTER:
            warnings.append(
                f"the options hold no probability mass ({per_character:.0f} nats a character): the model is "
                "probably broken, as when its output layer is overwritten on loading, or it must open with "
                "a thinking tag. Do not trust these figures"
            )
        elif letters and mass < LOW_MASS:
            warnings.append(
                f"the option letters hold little probability (median {mass:.1%}): the model wants to write "
                "something else. It may open with a thinking tag (try --chat-args enable_thinking=false), "
                "or need --chat on or off, --shots, or --style cloze"
            )
    flags = {
        "truncated": (scores.truncated, "were too long even without shots, and lost their start"),
        "with_shots_dropped": (
            scores.shots_dropped,
            "got fewer shots, to fit or because they are one of them",
        ),
        "with_bounded_options": (
            scores.bounded,
            "have options outside the server's top list, whose upper bound stands in for their value",
        ),
    }
    for name, (values, meaning) in flags.items():
        if values is not None:
            rows = values.reshape(len(scores), -1).any(axis=1)
            counts[name] = int(rows.sum())
            if rows.any():
                warnings.append(f"{rows.sum()} question(s) {meaning} (ids {first_few(scores.ids[rows])})")
    return counts, warnings
