"""Whether a calibration temperature carries over from one task to another."""

from operator import itemgetter
from typing import Any

import numpy as np
from scipy.special import ndtri

from llmcal.evaluation.verdicts import ALPHA
from llmcal.stats.batch import Sample
from llmcal.stats.intervals import mean_interval
from llmcal.stats.metrics import log_losses
from llmcal.stats.temperature import Likelihood

MATERIAL_HARM = 0.01  # nats


def transfer(
    samples: dict[str, Sample],
    temperatures: dict[str, float],
    own: dict[str, Sample],
    shared: dict[str, Sample],
) -> dict[str, Any]:
    """`own` and `shared` are each task cross-fitted with its own T and with the pooled one."""
    names = list(temperatures)
    change = np.zeros((len(names), len(names)))  # [fitted on, judged on]: NLL less that with no scaling
    harmful = []
    critical = ndtri(1 - ALPHA / (len(names) * len(names)))
    for column, judged in enumerate(names):
        likelihood, before = Likelihood(samples[judged]), log_losses(samples[judged])
        for row, fitted in enumerate(names):
            sharpness = 1 / temperatures[fitted]
            after = np.log(likelihood.moments(sharpness)[0]) - sharpness * likelihood.truth
            differences = (log_losses(own[judged]) if row == column else after) - before
            change[row, column] = mean = differences.mean()
            if row != column and mean > max(MATERIAL_HARM, critical * differences.std() / len(before) ** 0.5):
                harmful.append({"fitted_on": fitted, "judged_on": judged, "nll_change": float(mean)})
    with_own, with_shared = (
        np.concatenate([log_losses(fits[name]) for name in names]) for fits in (own, shared)
    )
    return {
        "tasks": names,
        "nll_change": change.tolist(),
        "harmful": sorted(harmful, key=itemgetter("nll_change"), reverse=True),
        "nll_pooled_temperature": float(with_shared.mean()),
        "nll_temperature_per_task": float(with_own.mean()),
        "per_task_gain_interval": mean_interval(with_shared - with_own),
    }
