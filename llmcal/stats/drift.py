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
        if len(self.cuts) != len(self.below) or self.n < 1:
            raise ValueError("there must be as many cuts as shares, and at least one question")


class Shift(NamedTuple):
    before: float
    now: float
    at_least: float  # the least that the true shares differ by, allowing for noise on both sides


def traffic(
    confidence: np.ndarray, answers: np.ndarray | None, options: int, abstain: np.ndarray | None
) -> Traffic:
    # Just under a value, so that rounding cannot move its ties across the cut.
    cuts = np.unique(np.quantile(confidence, np.linspace(0, 1, CUT_POINTS + 1), method="lower")) - 1e-9
    cuts = np.append(cuts, cuts[-1] + 2e-9)
    return Traffic(
        len(confidence),
        cuts.tolist(),
        shares_below(confidence, cuts).tolist(),
        None if answers is None else (np.bincount(answers, minlength=options) / len(answers)).tolist(),
        None if abstain is None else float(abstain.mean()),
    )


def shares_below(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), cuts) / len(values)


def largest_shift(
    before: np.ndarray, now: np.ndarray, sizes: tuple[int, int], level: float
) -> tuple[int, Shift]:
    """Where two lists of shares differ most.

    Hoeffding's bound gives the noise of one share. Smirnov's for a whole cumulative curve is the same, so
    one curve needs one `level`, and unrelated shares must divide it.
    """
    noise = np.sqrt(np.log(2 / level) / 2 * (1 / sizes[0] + 1 / sizes[1]))
    place = int(np.argmax(np.abs(now - before)))
    gap = abs(now[place] - before[place])
    return place, Shift(float(before[place]), float(now[place]), float(max(gap - noise, 0)))
