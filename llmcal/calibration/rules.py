"""A calibrator's rules for abstaining and for answer sets, as they are stored."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from llmcal.stats.batch import Batch

Share = Annotated[float, Field(gt=0, lt=1)]
Ranking = Literal["confidence", "raw_log_odds"]


@dataclass(frozen=True)
class Abstention:
    max_error: Share
    delta: Share
    threshold: float | None  # answer at this rank or above; None: never answer
    n: NonNegativeInt  # questions that set the guarantee
    answered: NonNegativeInt
    errors: NonNegativeInt
    questions_needed: int | None = None  # about how many, in all, would reach the target
    ranking: Ranking = "confidence"

    def __post_init__(self) -> None:
        if self.ranking == "confidence" and not 0 <= (self.threshold or 0) <= 1:
            raise ValueError("a threshold on confidence must lie from 0 to 1")
        if not self.errors <= self.answered <= self.n:
            raise ValueError("there can be no more errors than answers, nor more answers than questions")

    def abstains(self, raw: Batch, calibrated: Batch) -> np.ndarray:
        if self.threshold is None:
            return np.ones(len(raw), bool)
        return (calibrated.confidence if self.ranking == "confidence" else raw.log_odds()) < self.threshold


@dataclass(frozen=True)
class Costs:
    wrong: Annotated[float, Field(gt=0)]
    abstain: Annotated[float, Field(ge=0)]

    @property
    def threshold(self) -> float:
        """Answering is worth it when (1 - confidence) * wrong <= abstain."""
        return max(0.0, 1 - self.abstain / self.wrong)

    def abstains(self, raw: Batch, calibrated: Batch) -> np.ndarray:
        return calibrated.confidence < self.threshold


@dataclass(frozen=True)
class Conformal:
    coverage: Share
    threshold: Annotated[float, Field(ge=0, le=1)]
    n: NonNegativeInt

    def sets(self, calibrated: Batch) -> np.ndarray:
        """(n, K): the top answer, and every option with the threshold's probability or more."""
        probabilities = calibrated.probabilities()
        sets = (probabilities > 0) & (probabilities >= self.threshold * (1 - 1e-12))
        sets[np.arange(len(calibrated)), calibrated.answers] = True
        return sets
