"""Thresholds with a guarantee: when to abstain, and which answers to keep in a set."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, bdtrin

# The search starts at each of these shares of the surest questions, with this share of delta.
STARTS = {0.05: 0.2, 0.25: 0.6, 0.5: 0.2}
# A learned ranking leaves few errors at the top, so it does best with nearly all of delta in one early start.
LEARNED_STARTS = {0.1: 0.1, 0.25: 0.9}
BELOW_ALL = -1e9  # the threshold that every question passes


class Certified(NamedTuple):
    threshold: float | None  # answer at this rank or above; None if no threshold passed
    answered: int
    errors: int


def certify(
    ranks: np.ndarray,
    wrong: np.ndarray,
    max_error: float,
    delta: float,
    starts: Mapping[float, float] = STARTS,
    other_counts: Sequence[tuple[np.ndarray, np.ndarray]] = (),
) -> Certified:
    """The lowest threshold whose error among answered questions passes an exact binomial test.

    The ranks must not have been fitted on these labels. Thresholds are tested from the surest down. A test
    that passes hands its part of delta on to the next, one that fails loses it, and each start adds its own
    part. So all the tests together spend delta once.

    `other_counts` are the ranks and errors of the same questions, counted in other ways. A test takes the
    highest of their p-values, so it is valid if any one way of counting is the right one.
    """
    if not len(ranks):
        return Certified(None, 0, 0)
    order = np.argsort(-ranks, kind="stable")
    descending, errors = ranks[order], np.cumsum(wrong[order])
    sizes, shares = _plan(len(ranks), max_error, delta, starts)
    with_ties = np.searchsorted(-descending, -descending[sizes - 1], "right")
    sizes, test = np.unique(with_ties, return_inverse=True)
    p_values = bdtr(errors[sizes - 1], sizes, max_error)
    cuts = np.where(sizes == len(ranks), BELOW_ALL, descending[sizes - 1])
    for other_ranks, other_wrong in other_counts:
        answered, mistaken = (at_or_above(some, cuts) for some in (other_ranks, other_ranks[other_wrong]))
        p_values = np.maximum(p_values, bdtr(mistaken, answered, max_error))
    level, best = 0.0, 0
    for size, share, p_value in zip(sizes, np.bincount(test, shares), p_values, strict=True):
        level += share * delta
        if level and p_value <= level:
            best = int(size)
        else:
            level = 0.0
    if not best:
        return Certified(None, 0, 0)
    threshold = BELOW_ALL if best == len(ranks) else float(descending[best - 1])
    return Certified(threshold, best, int(errors[best - 1]))


def at_or_above(ranks: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return len(ranks) - np.searchsorted(np.sort(ranks), cuts)


def _plan(
    n: int, max_error: float, delta: float, starts: Mapping[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """How many of the surest questions each test takes, and the share of delta that it adds.

    Only those sizes are tested at which one more error would pass: any between them is a harder test.
    """
    first = []
    for start, share in starts.items():
        sizes = _smallest_sizes(n, max_error, share * delta)
        first.append(sizes[sizes >= start * n].min())
    later = _smallest_sizes(n, max_error, delta)
    later = later[later > min(first)]
    return np.concatenate([first, later]), np.concatenate([list(starts.values()), np.zeros(len(later))])


def _smallest_sizes(n: int, max_error: float, level: float) -> np.ndarray:
    """For 0, 1, 2, … errors, the fewest answers among which they would pass; and n itself."""
    most = int(n * max_error)
    errors = np.unique(np.linspace(0, most, min(most + 1, 1000)).astype(int))
    sizes = np.ceil(bdtrin(errors, level, max_error)).astype(int)
    return np.append(sizes[sizes < n], n)


def likeliest_start(ranks: np.ndarray, wrong: np.ndarray, max_error: float) -> float:
    """The share of the surest questions on which a test is likeliest to pass, judged on other questions."""
    errors = np.cumsum(wrong[np.argsort(-ranks, kind="stable")])
    shares = np.arange(1, 21) / 20
    sizes = np.ceil(shares * len(ranks)).astype(int)
    rates = (errors[sizes - 1] + 1) / (sizes + 2)
    return float(shares[np.argmax((max_error - rates) * np.sqrt(sizes))])


def questions_needed(ranks: np.ndarray, wrong: np.ndarray, max_error: float, delta: float) -> float | None:
    """How many times as many questions would pass some test, if the error rates seen so far hold."""
    if not len(ranks):
        return None
    order = np.argsort(-ranks, kind="stable")
    descending, errors = -ranks[order], np.cumsum(wrong[order])
    cuts = np.ceil(np.linspace(min(STARTS), 1, 20) * len(ranks)).astype(int)
    sizes = np.searchsorted(descending, descending[cuts - 1], "right")
    rates = (errors[sizes - 1] + 0.5 * max_error) / (sizes + 0.5)  # no errors in a few is not a rate of 0
    level = delta * min(STARTS.values())
    for growth in 1.25 ** np.arange(1, 42):
        grown = (sizes * growth).astype(int)
        if (bdtr(np.round(grown * rates), grown, max_error) <= level)[rates < max_error].any():
            return float(growth)
    return None


def conformal_threshold(right: np.ndarray, coverage: float) -> float:
    """Split-conformal, from the probabilities of held-out right options. 0 if they are too few."""
    rank = ceil((len(right) + 1) * coverage - 1e-9)
    return float(np.sort(right)[::-1][rank - 1]) if rank <= len(right) else 0.0


def cut_for_agreement(ranks: np.ndarray, differs: np.ndarray, most: float, delta: float) -> float | None:
    """Keep the questions from this rank up, and at most `most` of all questions get another answer.

    Keeping more can only add disagreements, so one binomial test serves: if k of all n would pass, the cut
    lies just above the (k + 1)-th surest. None if even no disagreement at all would pass.
    """
    n, surest_first = len(ranks), np.sort(ranks[differs & (ranks > -np.inf)])[::-1]
    allowed = int(np.sum(bdtr(np.arange(n + 1), n, most) <= delta)) - 1
    if allowed < 0:
        return None
    return float(np.nextafter(surest_first[allowed], np.inf)) if allowed < len(surest_first) else BELOW_ALL


def cuts_within_error(
    cuts: np.ndarray,
    ranks: np.ndarray,
    wrong: np.ndarray,
    other_wrong: np.ndarray,
    max_error: float,
    delta: float,
) -> int:
    """How many of these falling cuts keep the error within the target, with another model below the cut.

    The error does not rise steadily as more is kept, so this is a fixed-sequence test: it ends at the first
    cut that fails.
    """
    errors = at_or_above(ranks[wrong], cuts) + other_wrong.sum() - at_or_above(ranks[other_wrong], cuts)
    return int(np.append(bdtr(errors, len(ranks), max_error) > delta, True).argmax())
