"""Accuracy, ECE, NLL, Brier and AUROC."""

from dataclasses import dataclass

import numpy as np

from llmcal.stats.batch import Batch

SMOOTHING_GRID = 2048


@dataclass(frozen=True)
class Bins:
    """The bins that hold questions."""

    counts: np.ndarray
    confidence: np.ndarray  # mean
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


def headline(batch: Batch, bins: int = 10, binning: str = "width") -> dict[str, float]:
    return {
        "accuracy": float(batch.correct.mean()),
        "confidence": float(batch.confidence.mean()),
        "ece": binned(batch.confidence, batch.correct, bins, binning).ece,
        "nll": float(batch.log_losses().mean()),
        "brier": float(batch.brier_scores().mean()),
    }


def auroc_placements(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """For each right answer the share of wrong ones below it, and the reverse. Each has mean AUROC."""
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
