"""What sampling at a temperature does to answers, and to the confidence read from them."""

from typing import Any

import numpy as np

from llmcal.stats.batch import SEED, Sample, log_softmax
from llmcal.stats.metrics import binned, headline

SIMULATED_VOTES = 10_000  # in all, spread over the questions


def among_options(sample: Sample, temperature: float) -> np.ndarray:
    """(n, K): log-probabilities if samples were drawn from the options alone."""
    if temperature > 0:
        return log_softmax(sample.logp / temperature)
    return np.where(np.arange(sample.logp.shape[1]) == sample.answers[:, None], 0.0, -np.inf)


def at_temperature(sample: Sample, tempered: np.ndarray, temperature: float, votes: int) -> dict[str, Any]:
    """`tempered` (n, K) is the log-probability that one sample is each option."""
    p = np.exp(tempered)
    p /= np.maximum(p.sum(axis=1, keepdims=True), 1)  # repeated or nested options overlap
    accuracy = float(p[np.arange(len(sample)), sample.labels].mean())
    if temperature > 0:
        figures = headline(sample.with_logp(log_softmax(tempered)))
        ece, nll = figures["ece"], figures["nll"]
    else:  # greedy decoding claims certainty, so a wrong answer has an infinite loss
        ece, nll = 1 - accuracy, None
    return {
        "sampling_temperature": temperature,
        "accuracy": accuracy,
        "off_option": float(max(0, 1 - p.sum(axis=1).mean())),
        "ece": ece,
        "nll": nll,
        **_majority_vote(sample, p, votes),
    }


def _majority_vote(sample: Sample, p: np.ndarray, votes: int) -> dict[str, float]:
    """Seeded ballots. Samples that are no option are set aside, and a tie is split evenly."""
    repeats = -(-SIMULATED_VOTES * 4 // max(4, p.shape[1]) // len(sample))
    rows = np.tile(np.arange(len(sample)), repeats)
    columns = np.arange(len(rows))
    edges = p.cumsum(axis=1).T.take(rows, axis=1)  # (K, ballots)
    below = np.zeros(edges.shape, np.int16)
    rng = np.random.default_rng(SEED)
    for _ in range(votes):
        below += rng.random(len(rows)) < edges
    counts = np.diff(below, axis=0, prepend=np.int16(0))
    valid, most, for_truth = below[-1], counts.max(axis=0), counts[sample.labels[rows], columns]
    correct = ((for_truth == most) & (most > 0)) / (counts == most).sum(axis=0)
    options = (sample.logp > -np.inf).sum(axis=1)[rows]
    return {
        "vote_accuracy": float(correct.mean()),
        "vote_ece": binned(most / np.maximum(valid, 1), correct).ece,
        # Half a vote is added to each option: a share of 0 would make the loss infinite.
        "vote_nll": float(-np.log((for_truth + 0.5) / (valid + 0.5 * options)).mean()),
    }
