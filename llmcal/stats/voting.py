"""What sampling at a temperature does to answers, and to the confidence read from them."""

from typing import NamedTuple

import numpy as np

from llmcal.stats.batch import SEED, OptionBatch, log_softmax
from llmcal.stats.metrics import binned

SIMULATED_VOTES = 10_000  # in all, spread over the questions
PSEUDO_VOTES = 0.5  # added to each option: a share of 0 would make the loss infinite


class Sampled(NamedTuple):
    accuracy: float
    off_option: float
    ece: float
    nll: float | None
    vote_accuracy: float
    vote_ece: float
    vote_nll: float


def smoothed_shares(counts: np.ndarray, total: np.ndarray | int, options: np.ndarray | int) -> np.ndarray:
    """Votes are counts: Jeffreys' estimate of the probability behind them."""
    return (counts + PSEUDO_VOTES) / (total + PSEUDO_VOTES * options)


def among_options(batch: OptionBatch, sampling_temperature: float) -> np.ndarray:
    """(n, K): log-probabilities if samples were drawn from the options alone."""
    if sampling_temperature > 0:
        return log_softmax(batch.logp / sampling_temperature)
    return np.where(np.arange(batch.logp.shape[1]) == batch.answers[:, None], 0.0, -np.inf)


def sampled(batch: OptionBatch, tempered: np.ndarray, greedy: bool, votes: int) -> Sampled:
    """`tempered` (n, K) is the log-probability that one sample is each option."""
    p = np.exp(tempered)
    p /= np.maximum(p.sum(axis=1, keepdims=True), 1)  # repeated or nested options overlap
    accuracy = float(p[np.arange(len(batch)), batch.labels].mean())
    off_option = float(max(0, 1 - p.sum(axis=1).mean()))
    if greedy:  # it claims certainty, so a wrong answer has an infinite loss
        ece, nll = 1 - accuracy, None
    else:
        claimed = batch.with_logits(tempered)
        ece, nll = binned(claimed.confidence, claimed.correct).ece, float(claimed.log_losses().mean())
    return Sampled(accuracy, off_option, ece, nll, *_majority_vote(batch, p, votes))


def _majority_vote(batch: OptionBatch, p: np.ndarray, votes: int) -> tuple[float, float, float]:
    """Accuracy, ECE and NLL of seeded ballots. Samples that are no option are set aside; ties are split."""
    wanted = int(np.ceil(SIMULATED_VOTES * 4 / max(4, p.shape[1])))  # fewer, where each is more work
    repeats = int(np.ceil(wanted / len(batch)))
    rows = np.tile(np.arange(len(batch)), repeats)
    edges = p.cumsum(axis=1).T  # (K, n)
    edges = edges if repeats == 1 else edges.take(rows, axis=1)
    below = np.zeros_like(edges, np.int16)
    rng = np.random.default_rng(SEED)
    for _ in range(votes):
        below += rng.random(len(rows)) < edges
    counts = np.diff(below, axis=0, prepend=np.int16(0))  # (K, ballots)
    valid, most = below[-1], counts.max(axis=0)
    for_truth = counts[batch.labels[rows], np.arange(len(rows))]
    correct = ((for_truth == most) & (most > 0)) / (counts == most).sum(axis=0)
    shares = smoothed_shares(for_truth, valid, batch.present.sum(axis=1)[rows])
    ece = binned(most / np.maximum(valid, 1), correct).ece
    return float(correct.mean()), ece, float(-np.log(shares).mean())
