"""Labelled questions in the form that the statistics take, and their folds."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from llmcal.errors import LlmcalError, require_choice
from llmcal.record.scores import UNLABELLED, Scores

FOLDS = 5
MIN_QUESTIONS = 30  # below this, a report fits nothing
NORMALIZATIONS = ("none", "chars")
SEED = 20240229


def log_softmax(z: np.ndarray) -> np.ndarray:
    """Over the last axis. Options at -inf stay there."""
    shifted = z - z.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class Sample:
    logp: np.ndarray  # (n, K) normalised over the options
    labels: np.ndarray  # (n,)
    folds: np.ndarray  # (n,) in range(FOLDS)
    rows: np.ndarray  # (n,) where each question stands in the Scores
    top_only: bool = False  # column 0 is the answer given, even where its confidence is under a half

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Sample":
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Sample(
            take_rows(self.logp, rows), self.labels[rows], self.folds[rows], self.rows[rows], self.top_only
        )

    def at_rows(self, rows: np.ndarray) -> "Sample":
        """The questions that stand at these rows of the Scores."""
        order = np.argsort(self.rows)
        return self.take(order[np.searchsorted(self.rows, rows, sorter=order)])

    def with_logp(self, logp: np.ndarray) -> "Sample":
        return Sample(logp, self.labels, self.folds, self.rows, self.top_only)

    @cached_property
    def answers(self) -> np.ndarray:
        return top_answers(self.logp, self.top_only)

    @cached_property
    def correct(self) -> np.ndarray:
        return self.answers == self.labels

    @cached_property
    def confidence(self) -> np.ndarray:
        # Rounded, so that 0.7 is still 0.7 after a logarithm and back, and stays in its bin.
        return np.exp(self.logp[np.arange(len(self)), self.answers]).round(12)


def take_rows(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Rows of an (n, K) matrix, stored by column: sums over a few options are many times faster so."""
    return matrix.T.take(rows, axis=1).T


def top_answers(logp: np.ndarray, top_only: bool) -> np.ndarray:
    """Ties go to the first option, as in lm-evaluation-harness."""
    return np.zeros(len(logp), int) if top_only else logp.argmax(axis=1)


def logits_of(scores: Scores, normalize: str, sampling_temperature: float = 1.0) -> np.ndarray:
    """(n, K): what a calibrator takes. A sampling temperature that the scores include is undone."""
    require_choice("normalize", normalize, NORMALIZATIONS)
    logits = np.asfortranarray(scores.logprobs) * checked_temperature(sampling_temperature)
    if normalize == "none":
        return logits
    if scores.lengths is None or not scores.lengths[scores.mask].all():
        raise LlmcalError("normalising by characters needs each option's length, which these scores lack")
    return logits / np.maximum(scores.lengths, 1)


def checked_temperature(sampling_temperature: float) -> float:
    if not 0 < sampling_temperature < np.inf:
        raise LlmcalError(f"the sampling temperature must be above 0, not {sampling_temperature}")
    return sampling_temperature


def is_top_only(scores: Scores) -> bool:
    kinds = {source.top_only for source in scores.provenance.values()}
    if len(kinds) > 1:
        raise LlmcalError("a table of confidence and correct cannot be pooled with scores of every option")
    return kinds == {True}


def by_task(scores: Scores, normalize: str = "none", sampling_temperature: float = 1.0) -> dict[str, Sample]:
    """Each task's questions in a canonical order, so that no result depends on the order of the rows."""
    if not len(scores):
        raise LlmcalError("there are no questions")
    if unlabelled := np.sum(scores.labels == UNLABELLED):
        raise LlmcalError(
            f"{unlabelled:,} of the {len(scores):,} questions have no label: only `predict` takes those"
        )
    logp, top_only = log_softmax(logits_of(scores, normalize, sampling_temperature)), is_top_only(scores)
    order, answers = _canonical_rank(logp, scores.labels), top_answers(logp, top_only)
    samples = {}
    for name, rows in scores.task_rows().items():
        keys = None if scores.fold_keys is None else scores.fold_keys[rows]
        if keys is not None and all(keys):
            hashes = np.array([int(key, 16) for key in keys], np.uint64)
            sort = np.lexsort([order[rows], hashes])
            rows, folds = rows[sort], (hashes[sort] % FOLDS).astype(int)
        else:
            # Equal scores are not duplicates, and a hash of the outcome would sort the folds by outcome.
            rows = rows[np.argsort(order[rows])]
            folds = _dealt(scores.labels[rows], answers[rows])
        samples[name] = Sample(take_rows(logp, rows), scores.labels[rows], folds, rows, top_only)
    return samples


def pooled(samples: list[Sample]) -> Sample:
    if len(samples) == 1:
        return samples[0]
    logp = np.hstack([sample.logp.T for sample in samples]).T
    columns = (np.concatenate([getattr(s, name) for s in samples]) for name in ("labels", "folds", "rows"))
    labels, folds, rows = columns
    return Sample(np.asfortranarray(logp), labels, folds, rows, samples[0].top_only)


def _dealt(labels: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Balanced folds for rows in their canonical order.

    With one seed for all data, the same ranks would always be held out, which is no random sample and
    voids the guarantees. So the seed follows the data: its whole numbers, which rounding leaves alone.
    """
    digest = zlib.crc32(np.stack([labels, answers]).astype("<i4").tobytes())
    return np.random.default_rng([SEED, digest]).permutation(len(labels)) % FOLDS


def _canonical_rank(logp: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """One number a row to sort by, which is the same only for rows that are alike."""
    weights = 1 / np.sqrt(np.arange(logp.shape[1]) + np.pi)
    return (np.where(logp > -np.inf, logp, np.e) * weights).sum(axis=1) + np.euler_gamma * labels
