"""A summary of some answers that holds no text, and how far other answers lie from it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CUT_POINTS = 40


@dataclass(frozen=True)
class Traffic:
    n: int
    cuts: list[float]  # on confidence
    below: list[float]  # the share of answers under each cut
    answers: list[float] | None  # each option's share of the answers
    abstained: float | None

    def __post_init__(self) -> None:
        if not 0 < len(self.cuts) == len(self.below) or self.n < 1:
            raise ValueError("there must be as many cuts as shares, and at least one question")
        if not all(0 <= share <= 1 for share in [*self.below, *(self.answers or ()), self.abstained or 0]):
            raise ValueError("a share must lie from 0 to 1")


class Shift(NamedTuple):
    before: float
    now: float
    at_least: float  # the least that the true shares differ by, allowing for noise on both sides


def traffic(
    confidence: np.ndarray, answers: np.ndarray | None, options: int, abstained: float | None, n: int
) -> Traffic:
    """`n` is how many distinct questions the rows are."""
    # Just under a value, so that rounding cannot move its ties across the cut.
    cuts = np.unique(np.quantile(confidence, np.linspace(0, 1, CUT_POINTS + 1), method="lower")) - 1e-9
    cuts = np.append(cuts, cuts[-1] + 2e-9)
    return Traffic(
        n,
        cuts.tolist(),
        (np.searchsorted(np.sort(confidence), cuts) / len(confidence)).tolist(),
        None if answers is None else (np.bincount(answers, minlength=options) / len(answers)).tolist(),
        abstained,
    )


def largest_shift(
    before: np.ndarray, now: np.ndarray, sizes: tuple[float, float], level: float
) -> tuple[int, Shift]:
    """Where two lists of shares differ most.

    Hoeffding's bound gives the noise of one share. Smirnov's for a whole cumulative curve is the same, so
    one curve needs one `level`, and unrelated shares must divide it.
    """
    noise = np.sqrt(np.log(2 / level) / 2 * (1 / sizes[0] + 1 / sizes[1]))
    place = int(np.argmax(np.abs(now - before)))
    gap = abs(now[place] - before[place])
    return place, Shift(float(before[place]), float(now[place]), float(max(gap - noise, 0)))
