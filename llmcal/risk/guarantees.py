"""A guarantee is a loss, the rows that it is averaged over, and a bound on that average.

`fit` certifies a list of them, a calibrator stores them, and `check` tests the same objects on new rows.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import ceil, log
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field

from llmcal.calibration.samples import ANSWER
from llmcal.errors import LlmcalError
from llmcal.record.labels import Labels
from llmcal.stats.batch import Batch, OptionBatch
from llmcal.stats.monitoring import conformal_miss_rate

Share = Annotated[float, Field(gt=0, lt=1)]
ABOVE_ALL = 1e9  # the rank of a row that every cut keeps


@dataclass(frozen=True)
class Outcomes:
    """What became of n labelled rows. Every array has a value for each."""

    labels: Labels
    answered: np.ndarray  # the answer went out. In a cascade, it may be either model's.
    wrong: np.ndarray
    answer_names: np.ndarray | None = None  # where all rows have the same labels, and there is one model
    label_names: np.ndarray | None = None  # where, beside that, the labels say more than right or wrong
    answer_sets: np.ndarray | None = None  # (n, K) bool

    @property
    def answer(self) -> np.ndarray:
        """The name of each row's answer, whether or not it went out."""
        return _named(self.answer_names)

    @property
    def truth(self) -> np.ndarray:
        """The name of each row's label. It is empty where no option is right."""
        return _named(self.label_names)


def _named(names: np.ndarray | None) -> np.ndarray:
    if names is None:
        raise LlmcalError(
            "a guarantee about a label needs one model, the same labels on every row, and each row's label "
            "by name, not only a mark of right or wrong: see --label-column"
        )
    return names


@dataclass(frozen=True)
class Guarantee(ABC):
    """A bound on the share of losses among some rows, which holds with probability 1 - delta.

    To add a kind, write a frozen dataclass that extends this one, and give it to `fit` in `guarantees`. It
    needs a `name` to be stored under, a `subject` that says in words what is lost, and the methods `over` and
    `loss`. The class must be imported wherever its calibrator is loaded.

    Thresholds are tested from the strictest down, so the bound must hold when few questions are answered.
    A limit on abstentions can therefore never be certified.

    Parameters
    ----------
    bound
        The most that the share of losses may be.

    Examples
    --------
    >>> class WrongOfAll(llmcal.Guarantee):
    ...     name, subject = "wrong of all", "all questions that get a wrong answer"
    ...     def over(self, rows): return rows.answered | ~rows.answered
    ...     def loss(self, rows): return rows.answered & rows.wrong
    >>> calibrator = llmcal.fit(scores, guarantees=[WrongOfAll(0.1)])
    """

    name: ClassVar[str]  # in a stored calibrator, and in check.json
    subject: ClassVar[str]  # the losses in words, as in "answers that are wrong"
    bound: Share

    @abstractmethod
    def over(self, rows: Outcomes) -> np.ndarray:
        """(n,) bool: the rows that the loss is averaged over."""

    @abstractmethod
    def loss(self, rows: Outcomes) -> np.ndarray:
        """(n,) bool: the rows that are a loss, if they count."""

    def losses_in_words(self) -> str:
        return self.subject

    def sentence(self) -> str:
        return f"the share of {self.subject} is at most {100 * self.bound:.3g}%"

    @property
    def _at_least(self) -> str:
        return f"at least {100 - 100 * self.bound:.3g}%"

    def tested_bound(self, tail: float) -> float:
        """The bound that `check` holds one calibrator to, at this chance of a false alarm."""
        return self.bound

    def tally(self, rows: Outcomes) -> tuple[np.ndarray, np.ndarray]:
        """Returns which rows count, and which are losses. Answering a skipped row is taken for a loss."""
        unverified = rows.labels.skipped & rows.answered
        over, loss = np.asarray(self.over(rows)), np.asarray(self.loss(rows))
        for mask in (over, loss):
            if mask.shape != unverified.shape or not np.array_equal(mask, mask.astype(bool)):
                raise LlmcalError(f"`over` and `loss` of {self.name} must give true or false for each row")
        counted = over.astype(bool) | unverified
        return counted, counted & (loss.astype(bool) | unverified)


@dataclass(frozen=True)
class MaxError(Guarantee):
    """Selective prediction. A cascade answers every row, so there the bound is on all of them."""

    name, subject = "error", "answers that are wrong"

    def over(self, rows: Outcomes) -> np.ndarray:
        return rows.answered

    def loss(self, rows: Outcomes) -> np.ndarray:
        return rows.wrong

    def sentence(self) -> str:
        return f"at most {100 * self.bound:.3g}% of its answers are wrong"


@dataclass(frozen=True)
class Agreement(MaxError):
    """The error of a cascade, where the fallback model's answers stand in for the labels."""

    name, subject = "agreement", "answers other than the fallback model's"

    def sentence(self) -> str:
        return f"it gives the fallback model's answer on {self._at_least} of all questions"


@dataclass(frozen=True)
class LabelGuarantee(Guarantee):
    """A guarantee about one label. It has a cut of its own, beside the threshold that the others share."""

    label: str

    @classmethod
    def of(cls, label: str, least: float) -> Self:
        """From the least share that must be right, which is how users state it."""
        return cls(round(1 - least, 12), label)

    @abstractmethod
    def ranks(self, batch: Batch, sureness: np.ndarray, class_names: list[str] | None) -> np.ndarray:
        """(n,): what its cut is on. `sureness` ranks the batch's answers, as the shared threshold does."""

    def _is_answer(self, batch: Batch, class_names: list[str] | None) -> np.ndarray:
        return _named(answer_names(batch, class_names)) == self.label


@dataclass(frozen=True)
class MinRecall(LabelGuarantee):
    """A row of the label is caught where it is answered as that label, or left to a person."""

    name = "recall"

    def over(self, rows: Outcomes) -> np.ndarray:
        return rows.truth == self.label

    def loss(self, rows: Outcomes) -> np.ndarray:
        return rows.answered & (rows.answer != self.label)

    def ranks(self, batch: Batch, sureness: np.ndarray, class_names: list[str] | None) -> np.ndarray:
        """The less likely the label, the safer is another answer. A bare confidence stands in for that."""
        if isinstance(batch, OptionBatch) and class_names:
            sureness = -batch.log_odds_of(class_names.index(self.label))
        return np.where(self._is_answer(batch, class_names), ABOVE_ALL, sureness)

    def losses_in_words(self) -> str:
        return f"rows of {self.label} that are answered as something else (1 − recall)"

    def sentence(self) -> str:
        return f"{self._at_least} of the rows of {self.label} are answered rightly or left to a person"


@dataclass(frozen=True)
class MinPrecision(LabelGuarantee):
    name = "precision"

    def over(self, rows: Outcomes) -> np.ndarray:
        return rows.answered & (rows.answer == self.label)

    def loss(self, rows: Outcomes) -> np.ndarray:
        return rows.wrong

    def ranks(self, batch: Batch, sureness: np.ndarray, class_names: list[str] | None) -> np.ndarray:
        return np.where(self._is_answer(batch, class_names), sureness, ABOVE_ALL)

    def losses_in_words(self) -> str:
        return f"answers of {self.label} that are wrong (1 − precision)"

    def sentence(self) -> str:
        return f"{self._at_least} of its answers of {self.label} are right"


@dataclass(frozen=True)
class Coverage(Guarantee):
    """Split conformal prediction. Its bound holds on average over calibrators, and needs no delta."""

    name, subject = "coverage", "answer sets that miss"
    n: int  # the questions that set the threshold

    def over(self, rows: Outcomes) -> np.ndarray:
        assert rows.answer_sets is not None
        return rows.answer_sets.sum(axis=1) > 0

    def loss(self, rows: Outcomes) -> np.ndarray:
        assert rows.answer_sets is not None
        is_label = np.arange(rows.answer_sets.shape[1]) == rows.labels.truth[:, None]
        return (rows.answer_sets & is_label).sum(axis=1) == 0

    def sentence(self) -> str:
        return f"its answer sets hold the right option {self._at_least} of the time"

    def tested_bound(self, tail: float) -> float:
        return conformal_miss_rate(1 - self.bound, self.n, tail)


def rows_for_recall(recall: float, level: float) -> int:
    """The fewest rows of a label that can show this recall: they do so if none of them is lost."""
    return ceil(log(level) / log(recall))


def answer_names(batch: Batch, class_names: list[str] | None) -> np.ndarray | None:
    if isinstance(batch, OptionBatch):
        return np.array(class_names, object)[batch.answers] if class_names else None
    return batch.features.get(ANSWER)


def kinds(base: type[Guarantee] = Guarantee) -> dict[str, type[Guarantee]]:
    """Every kind of guarantee that has been imported, by its name."""
    found = {base.name: base} if "name" in vars(base) else {}
    for kind in base.__subclasses__():
        found |= kinds(kind)
    return found
