"""Questions in the form that statistics and calibration methods take.

There are two kinds, with one interface, so that no metric needs to ask which it has. A batch's questions
stand in an order and in folds that do not depend on the order of the user's file.
"""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Self

import numpy as np

FOLDS = 5
MIN_QUESTIONS = 30  # below this, a report fits nothing
SEED = 20240229
EDGE = 1e-12  # how near a confidence may come to 0 or 1
BLOCK_ELEMENTS = 2**18  # a larger matrix is worked on in blocks, which spares a copy of it
GROUP = "group"  # a feature: equal for repeats of a question, and 0 where that cannot be told
TASK, SLICE = "task", "slice"  # features: the name of a question's task, and of its group under --by
OTHER_SLICE = "(other)"  # holds the rare values of that column, and those that a fit never saw

# Rows are sorted by a weighted sum of their values. The constants are arbitrary, and irrational so that
# unlike rows do not tie. They decide the folds, so changing one would move every stored "after" metric.
WEIGHT_OFFSET = 3.141592653589793
ABSENT_OPTION = 2.718281828459045
LABEL_WEIGHT = 0.5772156649015329


class Positions(Enum):
    """What it means that an option stands first, or second."""

    LABELS = auto()  # it is the same class in every question
    LETTERS = auto()  # the model sees it under the same letter
    NOTHING = auto()  # each option is scored alone, so the order is only the data's layout


@dataclass(frozen=True, kw_only=True)
class Batch(ABC):
    labels: np.ndarray  # (n,); negative where the right answer is none of the options
    folds: np.ndarray  # (n,) in range(FOLDS)
    rows: np.ndarray  # (n,) where each question stands in its record
    features: dict[str, np.ndarray] = field(default_factory=dict)  # each (n, …)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def answers(self) -> np.ndarray:
        """(n,): the answer is right where this equals the label."""

    @property
    @abstractmethod
    def confidence(self) -> np.ndarray:
        """(n,), rounded so that 0.7 is still 0.7 after a logarithm and back, and stays in its bin."""

    @abstractmethod
    def log_odds(self) -> np.ndarray:
        """(n,): of the confidence, with as little rounding as the scores allow."""

    @abstractmethod
    def probabilities(self) -> np.ndarray:
        """(n, K)"""

    @abstractmethod
    def log_losses(self) -> np.ndarray: ...

    @abstractmethod
    def brier_scores(self) -> np.ndarray: ...

    @abstractmethod
    def with_confidence(self, confidence: np.ndarray) -> Self:
        """The same answers, with this confidence."""

    @property
    @abstractmethod
    def values(self) -> np.ndarray:
        """(n, …): what a calibration method changes."""

    @abstractmethod
    def with_values(self, values: np.ndarray) -> Self: ...

    @cached_property
    def correct(self) -> np.ndarray:
        return self.answers == self.labels

    def take(self, chosen: np.ndarray) -> Self:
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        columns: dict[str, Any] = {name: getattr(self, name)[chosen] for name in ("labels", "folds", "rows")}
        features = {name: values[chosen] for name, values in self.features.items()}
        return replace(self.with_values(take_rows(self.values, chosen)), features=features, **columns)

    def at_rows(self, rows: np.ndarray) -> Self:
        """The questions that stand at these rows of the record."""
        if np.array_equal(rows, self.rows):
            return self
        order = np.argsort(self.rows)
        return self.take(order[np.searchsorted(self.rows, rows, sorter=order)])

    @property
    def groups(self) -> np.ndarray:
        return self.features.get(GROUP, np.zeros(len(self), np.uint64))

    @cached_property
    def once(self) -> np.ndarray:
        return once_each(self.groups)

    def distinct(self) -> Self:
        return self if self.once.all() else self.take(self.once)

    def unnamed(self) -> Self:
        """The questions as they come from a caller who names no task and no group."""
        return self.without(TASK, SLICE)

    def without(self, *names: str) -> Self:
        return replace(self, features={name: one for name, one in self.features.items() if name not in names})

    def on_topic(self) -> Self:
        """The questions whose right answer is one of their options."""
        return self if (self.labels >= 0).all() else self.take(self.labels >= 0)


@dataclass(frozen=True, kw_only=True)
class OptionBatch(Batch):
    """A probability for each option. The label is the index of the right one."""

    # (n, K); -inf where a question lacks an option. They sum to 1, less any probability that none is right.
    logp: np.ndarray
    positions: Positions = Positions.LABELS
    is_of_encoder: bool = False  # the scores are similarities, which cost nothing beside the hidden states

    @cached_property
    def answers(self) -> np.ndarray:
        return self.logp.argmax(axis=1)  # ties go to the first option, as in lm-evaluation-harness

    @cached_property
    def confidence(self) -> np.ndarray:
        return np.exp(self.logp.max(axis=1)).round(12)

    @property
    def present(self) -> np.ndarray:
        return self.logp > -np.inf

    def log_odds(self) -> np.ndarray:
        return (self.logp.max(axis=1) - log_sum_exp(self._without_answers())).round(9)

    def log_odds_of(self, index: int) -> np.ndarray:
        """(n,): of one option against the others."""
        others = log_sum_exp(np.delete(self.logp, index, axis=1))
        return (self.logp[:, index] - others).clip(-1e6, 1e6).round(9)

    def probabilities(self) -> np.ndarray:
        """An option that exists never has probability 0."""
        return np.maximum(np.exp(self.logp), np.finfo(float).tiny * self.present)

    def log_losses(self) -> np.ndarray:
        """Where no option is right, the loss is that of the answer being wrong."""
        losses = -self.logp[np.arange(len(self)), self.labels]
        if (off_topic := self.labels < 0).any():
            losses[off_topic] = -np.log1p(-self.confidence[off_topic].clip(max=1 - EDGE))
        return losses

    def brier_scores(self) -> np.ndarray:
        squares = 2 * self.logp
        right = np.where(self.labels < 0, 0, np.exp(-self.log_losses()))
        return np.exp(squares, out=squares).sum(axis=1) - 2 * right + 1

    def with_confidence(self, confidence: np.ndarray) -> Self:
        """The other options share the rest in proportion, and the runner-up never overtakes the answer."""
        logp = log_softmax(self._without_answers())
        runner_up = np.exp(logp.max(axis=1))
        confidence = np.maximum(confidence, runner_up / (1 + runner_up) + 1e-9).clip(EDGE, 1 - EDGE)
        logp += np.log1p(-confidence)[:, None]
        logp[np.arange(len(self)), self.answers] = np.log(confidence)
        return self.with_values(logp)

    def with_logits(self, logits: np.ndarray) -> Self:
        return self.with_values(log_softmax(logits))

    @property
    def values(self) -> np.ndarray:
        return self.logp

    def with_values(self, values: np.ndarray) -> Self:
        return replace(self, logp=values)

    def _without_answers(self) -> np.ndarray:
        others = self.logp.copy(order="K")
        others[np.arange(len(self)), self.answers] = -np.inf
        return others


@dataclass(frozen=True, kw_only=True)
class ConfidenceBatch(Batch):
    """One answer's probability of being right. The label is 0 if it is, and 1 if it is not."""

    p: np.ndarray  # (n,)

    @property
    def answers(self) -> np.ndarray:
        return np.zeros(len(self), int)

    @cached_property
    def confidence(self) -> np.ndarray:
        return self.p.clip(EDGE, 1 - EDGE).round(12)

    def log_odds(self) -> np.ndarray:
        return log_odds(self.confidence).round(9)

    def probabilities(self) -> np.ndarray:
        """Of right and of wrong."""
        return np.maximum(np.column_stack([self.p, 1 - self.p]), EDGE)

    def log_losses(self) -> np.ndarray:
        return -np.log(self.probabilities()[np.arange(len(self)), self.labels])

    def brier_scores(self) -> np.ndarray:
        return (self.confidence - self.correct) ** 2

    def with_confidence(self, confidence: np.ndarray) -> Self:
        return self.with_values(confidence.clip(EDGE, 1 - EDGE))

    @property
    def values(self) -> np.ndarray:
        return self.p

    def with_values(self, values: np.ndarray) -> Self:
        return replace(self, p=values)


def log_sum_exp(z: np.ndarray) -> np.ndarray:
    """Over the last axis."""
    top = z.max(axis=-1, keepdims=True)
    weights = z - top
    return np.log(np.exp(weights, out=weights).sum(axis=-1)) + top[..., 0]


def log_softmax(z: np.ndarray) -> np.ndarray:
    """Over the last axis. Options at -inf stay there."""
    shifted = z - z.max(axis=-1, keepdims=True)
    blocks = np.array_split(shifted, z.size // BLOCK_ELEMENTS) if z.size > BLOCK_ELEMENTS else [shifted]
    for rows in blocks:
        rows -= np.log(np.exp(rows).sum(axis=-1, keepdims=True))
    return shifted


def log_odds(confidence: np.ndarray) -> np.ndarray:
    confidence = confidence.clip(EDGE, 1 - EDGE)
    return np.log(confidence) - np.log1p(-confidence)


def take_rows(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Keeps the layout in memory: sums over a few options are many times faster if it is by column."""
    return matrix.T.take(rows, axis=-1).T if matrix.flags.f_contiguous else matrix[rows]


def numbered(names: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The distinct names as they first appear, and each row's index among them. np.unique is slow on text."""
    listed = names.tolist()
    places = {name: place for place, name in enumerate(dict.fromkeys(listed))}
    return list(places), np.fromiter(map(places.__getitem__, listed), int, len(listed))


def once_each(groups: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """(n,) bool: marks one row of each group, because a repeat is no new evidence.

    That row is the group's first in `order`, which by default is a seeded shuffle. A row whose group is 0
    stands alone.
    """
    chosen = groups == 0
    if not chosen.all():
        order = np.random.default_rng(SEED).permutation(len(groups)) if order is None else order
        chosen[order[np.unique(groups[order], return_index=True)[1]]] = True
    return chosen


def in_folds(
    logp: np.ndarray, labels: np.ndarray, answers: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a canonical order for one task's rows, and their folds in that order.

    Repeats of a question share a fold. Rows without a group are dealt into balanced folds instead: equal
    scores are not duplicates, and a hash of the outcome would sort the folds by outcome. With one seed for
    all data the same ranks would always be held out, which is no random sample and voids the guarantees. So
    the seed follows the data's whole numbers, which rounding leaves alone.
    """
    values = np.where(logp > -np.inf, logp, ABSENT_OPTION)
    values *= 1 / np.sqrt(np.arange(logp.shape[1]) + WEIGHT_OFFSET)
    sort_keys = values.sum(axis=1) + LABEL_WEIGHT * labels
    if groups.all():
        order = np.lexsort([sort_keys, groups])
        return order, (groups[order] % FOLDS).astype(int)
    order = np.argsort(sort_keys)
    digest = zlib.crc32(np.stack([labels[order], answers[order]]).astype("<i4").tobytes())
    return order, np.random.default_rng([SEED, digest]).permutation(len(order)) % FOLDS
