"""A calibrator is a short list of steps. Each is a frozen dataclass whose fields are what is stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from llmcal.calibration.samples import LOG_MASS
from llmcal.errors import LlmcalError
from llmcal.stats.batch import Batch, OptionBatch


class Step:
    name: ClassVar[str]  # in a stored calibrator
    method: ClassVar[str] = ""  # the --method that it serves
    about: ClassVar[str] = ""  # what that method does, for the report
    # It sets only the answer's confidence, and T the others' shares.
    follows_temperature: ClassVar[bool] = False
    reads_states: ClassVar[bool] = False  # the model's hidden states, which makes it slow to fit
    has_more_to_go_by: ClassVar[bool] = False  # it reads something beside the options' scores
    changes_answer: ClassVar[bool] = False
    by_slot: ClassVar[bool] = False  # it learns something for each label, so their order matters
    # A fit of it can change which of two questions is the surer, beyond what the raw scores say.
    learns_ranking: ClassVar[bool] = False

    @property
    def reads_scores(self) -> bool:
        """If no step of a calibrator does, new questions' options are not scored."""
        return True

    @classmethod
    def suits(cls, batch: Batch) -> bool:
        """Of the steps that serve one method, the first that suits the questions is taken."""
        return True

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        """Why it cannot be fitted on these questions, if it cannot."""
        return None

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        return cls()

    def apply(self, batch: Batch) -> Batch:
        raise NotImplementedError


def apply_all(steps: Iterable[Step], batch: Batch) -> Batch:
    for step in steps:
        batch = step.apply(batch)
    return batch


def options_of(batch: Batch) -> OptionBatch:
    if not isinstance(batch, OptionBatch):
        raise LlmcalError("this takes a score for each option, and there is only one answer's confidence")
    return batch


class Normalization(Step):
    """Changes the options' scores by a fixed rule, before anything is fitted."""

    changes_answer = True

    def apply(self, batch: Batch) -> Batch:
        if obstacle := self.obstacle(batch):
            raise LlmcalError(obstacle)
        options = options_of(batch)
        logprobs = options.logp + options.features[LOG_MASS][:, None]  # as the model gave them
        return options.with_logits(self.normalised(logprobs, options))

    def normalised(self, logprobs: np.ndarray, batch: OptionBatch) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class PerCharacter(Normalization):
    """lm-evaluation-harness's acc_norm."""

    name = "chars"

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        lengths = batch.features.get("lengths")
        if lengths is None or not lengths[options_of(batch).present].all():
            return "normalising by characters needs each option's length, which these scores lack"
        return None

    def normalised(self, logprobs: np.ndarray, batch: OptionBatch) -> np.ndarray:
        return logprobs / np.maximum(batch.features["lengths"], 1)


@dataclass(frozen=True)
class LessPrior(Normalization):
    """Takes off what the model gives each option without the question."""

    name = "pmi"

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        prior = batch.features.get("prior_logprobs")
        if prior is None or np.isnan(prior[options_of(batch).present]).any():
            return "normalising by pmi needs each option's score without the question: score with --pmi"
        return None

    def normalised(self, logprobs: np.ndarray, batch: OptionBatch) -> np.ndarray:
        return logprobs - np.nan_to_num(batch.features["prior_logprobs"])


NORMALIZATIONS: dict[str, list[Step]] = {"none": [], "chars": [PerCharacter()], "pmi": [LessPrior()]}


def normalised(steps: Iterable[Step], batch: Batch) -> Batch:
    """The raw scores: after those of the steps that no label has shaped."""
    return apply_all([step for step in steps if isinstance(step, Normalization)], batch)
