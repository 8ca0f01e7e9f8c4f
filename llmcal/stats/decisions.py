"""Thresholds on calibrated probabilities: when to abstain, and which answers to keep in a set."""

from dataclasses import dataclass
from math import ceil

import numpy as np
from scipy.special import bdtr, betainc

from llmcal.stats.batch import Sample

FITTING_FOLDS = 2  # of five. The rest set the guarantees: T needs few questions, and they need many.
CANDIDATES = 40


@dataclass(frozen=True)
class Abstention:
    max_error: float
    delta: float
    threshold: float | None  # answer at this confidence or above; None: never answer
    n: int  # questions that set the guarantee
    answered: int
    errors: int
    questions_needed: int | None = None  # about how many, in all, would reach the target


@dataclass(frozen=True)
class Conformal:
    coverage: float
    threshold: float  # the set holds the top answer and every option with this probability or more
    n: int


@dataclass(frozen=True)
class Costs:
    wrong: float
    abstain: float

    @property
    def threshold(self) -> float:
        """Answering is worth it when (1 - confidence) * wrong <= abstain."""
        return max(0.0, 1 - self.abstain / self.wrong)


def fit_abstention(fitting: Sample, held_out: Sample, max_error: float, delta: float) -> Abstention:
    """A threshold whose error among answered questions is at most `max_error`, with probability 1 - delta.

    The thresholds, and the order in which to test them, come from the fitting questions alone. Each gets
    an exact binomial test on the held-out ones, and the first failure ends the search. Such a fixed
    sequence of tests needs no correction for their number.
    """
    levels = np.arange(1, CANDIDATES) / CANDIDATES
    thresholds = np.append(np.unique(np.quantile(fitting.confidence, levels, method="lower"))[::-1], 0.0)
    answered, errors = _answered_and_errors(fitting, thresholds)
    doubt = np.array([(1 - fitting.confidence[fitting.confidence >= t]).sum() for t in thresholds])
    # Start where the test is likeliest to pass, judged by the errors seen and by those expected.
    size, rate = answered * len(held_out) / len(fitting), (errors + doubt) / 2 / answered
    start = int(np.argmin(betainc(np.maximum(size * (1 - rate), 1e-9), size * rate + 1, 1 - max_error)))
    answered, errors = _answered_and_errors(held_out, thresholds)
    passed = (answered > 0) & (bdtr(errors, answered, max_error) <= delta)
    if run := int(np.cumprod(passed[start:]).sum()):
        last = start + run - 1
        counts = len(held_out), int(answered[last]), int(errors[last])
        return Abstention(max_error, delta, float(thresholds[last]), *counts)
    needed = _questions_needed(fitting, held_out, thresholds, max_error, delta)
    return Abstention(max_error, delta, None, len(held_out), 0, 0, needed)


def _answered_and_errors(sample: Sample, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    every, wrong = np.sort(sample.confidence), np.sort(sample.confidence[~sample.correct])
    return len(every) - np.searchsorted(every, thresholds), len(wrong) - np.searchsorted(wrong, thresholds)


def _questions_needed(
    fitting: Sample, held_out: Sample, thresholds: np.ndarray, max_error: float, delta: float
) -> int | None:
    """The size at which some threshold would pass, if the error rates seen so far hold."""
    answered, errors = np.sum(
        [_answered_and_errors(part, thresholds) for part in (fitting, held_out)], axis=0
    )
    n = len(fitting) + len(held_out)
    rate = (errors + 0.5 * max_error) / (answered + 0.5)  # no errors in a few answers is not a rate of 0
    for growth in 1.25 ** np.arange(1, 42):
        size = np.maximum((answered * growth * len(held_out) / n).astype(int), 1)
        if (bdtr(np.ceil(size * rate - 0.5).clip(0), size, max_error) <= delta)[rate < max_error].any():
            return int(float(f"{n * growth:.2g}"))
    return None


def fit_conformal(held_out: Sample, coverage: float) -> Conformal:
    """Split-conformal sets. With too few questions for the coverage, every set holds every option."""
    n = len(held_out)
    right = np.sort(np.exp(held_out.logp[np.arange(n), held_out.labels]))[::-1]
    rank = ceil((n + 1) * coverage - 1e-9)
    return Conformal(coverage, float(right[rank - 1]) if rank <= n else 0.0, n)
