"""Signs that a task's scores are not to be trusted."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llmcal.errors import first_few
from llmcal.record.scores import Kind, Scores
from llmcal.record.top_lists import Unread

LOW_MASS = 0.02  # a sound small model can give the letters as little as 0.04
NO_MASS = 1e-6
# Sound models give natural text -2 a character or more; a broken one gives -90 or less.
BROKEN_PER_CHARACTER = -10.0
# In a chat, one token where the model would never write it costs about 20 nats, however long the option.
MISPLACED_LOGPROB, MISPLACED_PER_CHARACTER = -20.0, -2.0

# For each count in the report: the feature that is counted, and what it says about a question.
FLAGS = {
    "truncated": ("truncated", "were too long even without shots, and were cut"),
    "with_shots_dropped": ("shots_dropped", "got fewer shots, to fit or because they are one of them"),
    "with_bounded_options": (
        "bounded",
        "have options outside the server's top list, whose upper bound stands in for their value",
    ),
    "thoughts_cut": ("thought_cut", "had their thought cut short at the budget of --think"),
    "kept_order": ("kept_order", "keep their order, as their options refer to each other"),
}


@dataclass
class Health:
    counts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def inspect(scores: Scores) -> Health:
    health = Health()
    if (mass := option_mass(scores)) is not None:
        health.counts["option_mass"] = mass
        health.warnings += mass_warnings(scores)
    for name, (feature, meaning) in FLAGS.items():
        if feature in scores.features:
            rows = scores.features[feature].reshape(len(scores), -1).any(axis=1)
            health.counts[name] = int(rows.sum())
            if rows.any():
                ids = first_few(scores.ids[rows])
                health.warnings.append(f"{rows.sum()} question(s) {meaning} (ids {ids})")
    if (aside := ~scores.answered).any():
        health.counts["set_aside"] = int(aside.sum())
        causes = [cause for cause, _ in Counter(set_aside_causes(scores)[aside]).most_common()]
        health.warnings.append(
            f"{aside.sum()} question(s) are set aside, and count as abstentions (ids "
            f"{first_few(scores.ids[aside])}): {first_few(causes, 2)}"
        )
    if unparsed := [text for texts in scores.features.get("unparsed", ()) for text in texts or ()]:
        health.counts["unparsed_replies"] = len(unparsed)
        shown = first_few((repr(text[:60]) for text, _ in Counter(unparsed).most_common()), 3)
        health.warnings.append(f"{len(unparsed)} of the model's replies could not be read, such as {shown}")
    return health


def failed(scores: Scores) -> np.ndarray:
    """(n,): the questions that are set aside because the model gave no reply. They may get one next time."""
    reasons = scores.features.get("set_aside", [None] * len(scores))
    return np.array([reason is not None and not Unread.of(reason) for reason in reasons], bool)


def set_aside_causes(scores: Scores) -> np.ndarray:
    """(n,): why each question is set aside, with what its server said. None where it is not."""
    gaps = [None] * len(scores)
    reasons, replies = scores.features.get("set_aside", gaps), scores.features.get("server_reply", gaps)
    return np.array([f"{why}: {said}" if said else why for why, said in zip(reasons, replies, strict=True)])


def option_mass(scores: Scores) -> float | None:
    """The median probability that the model gives the options together, where that is known."""
    if scores.kind is not Kind.OPTIONS or not scores.run.raw or not scores.answered.any():
        return None
    return float(np.median(np.exp(scores.logprobs[scores.answered]).sum(axis=1)))


def has_no_mass(scores: Scores) -> bool:
    """A long option's probability is tiny by nature, so it is judged by the character too."""
    mass = option_mass(scores)
    return mass is not None and mass < NO_MASS and _per_character(scores) < BROKEN_PER_CHARACTER


def _lengths(scores: Scores) -> np.ndarray:
    return np.maximum(scores.features.get("lengths", np.ones(scores.mask.shape))[scores.answered], 1)


def _per_character(scores: Scores) -> float:
    return float(np.median((scores.logprobs[scores.answered] / _lengths(scores)).max(axis=1)))


def mass_warnings(scores: Scores) -> list[str]:
    """Warn if the model gives the options so little probability that it meant to write something else."""
    if (mass := option_mass(scores)) is None:
        return []
    per_character = _per_character(scores)
    chat = any(prompt and prompt.chat for prompt in scores.prompts.values())
    cause = "It may open with a thinking tag (try --think, or its template's switch in --chat-args)"
    if scores.run.is_served:
        cause = "It may open with a thinking tag (turn that off with --extra-body, or pass --think)"
    if has_no_mass(scores):
        return [
            f"the options hold no probability mass ({per_character:.0f} nats a character), so do not trust "
            "these metrics. The model may be broken, as when its output layer is overwritten on loading. "
            f"{cause}"
        ]
    if (_lengths(scores) == 1).all() and mass < LOW_MASS:
        return [
            f"the option letters hold little probability (median {mass:.1%}): the model wants to write "
            f"something else. {cause}, or need --chat on or off, --shots, or --style cloze"
        ]
    if chat and mass < np.exp(MISPLACED_LOGPROB) and per_character < MISPLACED_PER_CHARACTER:
        return [
            f"the options hold almost no probability mass ({per_character:.1f} nats a character): the model "
            f"wants to write something else. {cause}, or need --style letter or --shots"
        ]
    return []
