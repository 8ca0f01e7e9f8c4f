"""Several measures of confidence, combined by one regularised logistic regression."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from llmcal.calibration.steps import Step
from llmcal.errors import LlmcalError
from llmcal.record.features import SIGNAL
from llmcal.stats.batch import EDGE, Batch, log_odds
from llmcal.stats.regression import logistic

OWN = ""  # stands for the batch's own confidence among the signals' names


@dataclass(frozen=True)
class Term:
    weight: float  # on the signal's log-odds
    lowest: float  # log-odds are kept within these, so that an exact 0 or 1 is no outlier
    highest: float
    if_missing: float  # added where the signal has no value


@dataclass(frozen=True)
class Combined(Step):
    name = method = "combined"
    about = "weighs several measures of confidence"
    learns_ranking = follows_temperature = has_more_to_go_by = True
    terms: dict[str, Term]
    intercept: float

    @classmethod
    def obstacle(cls, batch: Batch) -> str | None:
        return None if _names(batch) != [OWN] else "there is only one measure of confidence to go by"

    @classmethod
    def fit(cls, batch: Batch, guard: bool = True) -> Self:
        names = _names(batch)
        bounds = [_bounds(_signal(batch, name)) for name in names]
        odds = np.column_stack([log_odds(_signal(batch, name)) for name in names]).clip(*np.transpose(bounds))
        missing = np.isnan(odds)
        typical = np.nansum(odds, axis=0) / np.maximum((~missing).sum(axis=0), 1)
        found, intercept, _ = logistic(np.hstack([np.where(missing, typical, odds), missing]), batch.correct)
        weights, shifts = np.split(found, 2)
        terms = {
            name: Term(float(weights[i]), *bounds[i], float(weights[i] * typical[i] + shifts[i]))
            for i, name in enumerate(names)
        }
        return cls(terms, intercept)

    def apply(self, batch: Batch) -> Batch:
        total = np.full(len(batch), self.intercept)
        for name, term in self.terms.items():
            odds = log_odds(_signal(batch, name)).clip(term.lowest, term.highest)
            total += np.where(np.isnan(odds), term.if_missing, term.weight * odds)
        return batch.with_confidence(expit(total))


def _names(batch: Batch) -> list[str]:
    """A signal that is the batch's own confidence counts once."""
    others = [
        name.removeprefix(SIGNAL)
        for name, values in batch.features.items()
        if name.startswith(SIGNAL) and not np.allclose(values, batch.confidence, rtol=0, atol=1e-9)
    ]
    return [OWN, *others]


def _signal(batch: Batch, name: str) -> np.ndarray:
    if name == OWN:
        return batch.confidence
    if SIGNAL + name not in batch.features:
        raise LlmcalError(
            f"this calibrator also goes by the confidence named {name}, which these scores lack"
        )
    return batch.features[SIGNAL + name]


def _bounds(values: np.ndarray) -> tuple[float, float]:
    """A little beyond the log-odds of the values that are neither 0 nor 1."""
    inside = log_odds(values[(values > 2 * EDGE) & (values < 1 - 2 * EDGE)])
    return float(inside.min(initial=0) - 1), float(inside.max(initial=0) + 1)
