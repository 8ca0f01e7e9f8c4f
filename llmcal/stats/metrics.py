"""Accuracy, ECE, NLL, Brier and AUROC, of a model's top answers and of answers that are sampled from it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmcal.stats.batch import SEED, Batch, OptionBatch, Positions, log_softmax

SMOOTHING_GRID = 2048
SIMULATED_VOTES = 10_000  # in all, spread over the questions
PSEUDO_VOTES = 0.5  # added to each option: a share of 0 would make the loss infinite


@dataclass(frozen=True)
class Bins:
    """The confidence bins that are not empty, each with its mean confidence and its accuracy."""

    counts: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return self.counts / self.counts.sum()

    @property
    def ece(self) -> float:
        return float(np.abs(self.accuracy - self.confidence) @ self.weights)


def bin_indexes(confidence: np.ndarray, bins: int, binning: str = "width") -> np.ndarray:
    """Bins hold their upper edge, so 1.0 is in the last one. Equal confidences are never split."""
    edges = np.arange(1, bins) / bins
    if binning == "mass":
        edges = np.quantile(confidence, edges, method="inverted_cdf")
    return np.searchsorted(edges, confidence)


def binned(confidence: np.ndarray, correct: np.ndarray, bins: int = 10, binning: str = "width") -> Bins:
    index = bin_indexes(confidence, bins, binning)
    counts = np.bincount(index)
    used = counts > 0
    means = (np.bincount(index, values)[used] / counts[used] for values in (confidence, correct))
    return Bins(counts[used], *means)


def classwise_ece(batch: Batch, bins: int, binning: str) -> float | None:
    """The mean ECE of each class's probability (Kull et al. 2019), weighted by the questions that have it.

    There are no classes if an option's position is only the data's layout.
    """
    if not isinstance(batch, OptionBatch) or batch.positions is Positions.NOTHING:
        return None
    total = 0.0
    for k, has in enumerate(batch.present.T):
        if has.any():
            p = np.exp(batch.logp[has, k]).round(12)
            total += has.sum() * binned(p, batch.labels[has] == k, bins, binning).ece
    return float(total / batch.present.sum())


def headline(batch: Batch, bins: int = 10, binning: str = "width") -> dict[str, float]:
    return {
        "accuracy": float(batch.correct.mean()),
        "confidence": float(batch.confidence.mean()),
        "ece": binned(batch.confidence, batch.correct, bins, binning).ece,
        "nll": float(batch.log_losses().mean()),
        "brier": float(batch.brier_scores().mean()),
    }


def auroc_placements(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns each right answer's share of wrong ones below it, and each wrong one's share of right above.

    The mean of either is the AUROC. There is none unless some answers are right and some are wrong.
    """
    right, wrong = np.sort(confidence[correct]), np.sort(confidence[~correct])
    if not len(right) or not len(wrong):
        return None

    def share_below(others: np.ndarray, values: np.ndarray) -> np.ndarray:
        below, not_above = np.searchsorted(others, values), np.searchsorted(others, values, "right")
        return (below + not_above) / (2 * len(others))  # a tie counts a half

    return share_below(wrong, right), 1 - share_below(right, wrong)


def auroc(confidence: np.ndarray, correct: np.ndarray) -> float | None:
    placements = auroc_placements(confidence, correct)
    return float(placements[0].mean()) if placements else None


def smooth_ece(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Błasiok and Nakkiran's SmoothECE: the error at the kernel width that equals that error."""
    from scipy.fft import dct, idct
    from scipy.optimize import brentq

    cells = np.minimum((confidence * SMOOTHING_GRID).astype(int), SMOOTHING_GRID - 1)
    # A Gaussian kernel reflected at 0 and 1 is diagonal in the cosine basis.
    spectrum = dct(np.bincount(cells, correct - confidence, SMOOTHING_GRID) / len(cells))
    decay = -0.5 * (np.pi * np.arange(SMOOTHING_GRID)) ** 2

    def excess(width: float) -> float:
        return np.abs(idct(spectrum * np.exp(np.maximum(decay * width**2, -100)))).sum() - width

    return float(brentq(excess, 0, 1.01, xtol=1e-6))


def risk_coverage(ranks: np.ndarray, wrong: np.ndarray, points: int = 50) -> tuple[np.ndarray, np.ndarray]:
    """The share answered and the error among them, as the threshold falls."""
    order = np.argsort(-ranks, kind="stable")
    descending, errors = -ranks[order], np.cumsum(wrong[order])
    cuts = np.ceil(np.arange(1, points + 1) / points * len(order)).astype(int).clip(1, len(order))
    answered = np.unique(np.searchsorted(descending, descending[cuts - 1], "right"))  # ties stay together
    return answered / len(order), errors[answered - 1] / answered


def aurc(confidence: np.ndarray, correct: np.ndarray) -> float:
    """The area under the risk-coverage curve: the mean, over k, of the error rate of the k surest answers.

    Answers with equal confidence share their errors, which is the mean over all their orders.
    """
    _, levels, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    errors = np.repeat(np.bincount(levels, ~correct) / counts, counts)
    return float(np.mean(errors.cumsum() / np.arange(1, len(errors) + 1)))


class Sampled(NamedTuple):
    accuracy: float
    off_option: float
    ece: float
    nll: float | None
    vote_accuracy: float
    vote_ece: float
    vote_nll: float


def smoothed_shares(counts: np.ndarray, total: np.ndarray | int, options: np.ndarray | int) -> np.ndarray:
    """Jeffreys' estimate of the probabilities behind some counts of votes."""
    return (counts + PSEUDO_VOTES) / (total + PSEUDO_VOTES * options)


def among_options(batch: OptionBatch, sampling_temperature: float) -> np.ndarray:
    """(n, K): log-probabilities if samples were drawn from the options alone."""
    if sampling_temperature > 0:
        return log_softmax(batch.logp / sampling_temperature)
    return np.where(np.arange(batch.logp.shape[1]) == batch.answers[:, None], 0.0, -np.inf)


def sampled(
    batch: OptionBatch, tempered: np.ndarray, greedy: bool, votes: int, bins: int = 10, binning: str = "width"
) -> Sampled:
    """`tempered` (n, K) is the log-probability that one sample is each option."""
    p = np.exp(tempered)
    p /= np.maximum(p.sum(axis=1, keepdims=True), 1)  # repeated or nested options overlap
    accuracy = float(p[np.arange(len(batch)), batch.labels].mean())
    off_option = float(max(0, 1 - p.sum(axis=1).mean()))
    if greedy:  # it claims certainty, so a wrong answer has an infinite loss
        ece, nll = 1 - accuracy, None
    else:
        claimed = batch.with_logits(tempered)
        ece = binned(claimed.confidence, claimed.correct, bins, binning).ece
        nll = float(claimed.log_losses().mean())
    vote_shares, vote_correct, vote_nll = _majority_vote(batch, p, votes)
    vote_ece = binned(vote_shares, vote_correct, bins, binning).ece
    return Sampled(accuracy, off_option, ece, nll, float(vote_correct.mean()), vote_ece, vote_nll)


def _majority_vote(batch: OptionBatch, p: np.ndarray, votes: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the winner's share in each of some seeded ballots, how far it is right, and the mean NLL.

    Samples that are no option are set aside, and ties are split.
    """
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
    return most / np.maximum(valid, 1), correct, float(-np.log(shares).mean())
