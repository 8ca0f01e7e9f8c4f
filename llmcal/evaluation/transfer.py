"""Whether a calibration temperature carries over from one task to another."""

from collections.abc import Mapping

import numpy as np
from scipy.special import ndtri

from llmcal.calibration.steps import options_of
from llmcal.evaluation.verdicts import ALPHA
from llmcal.report.schema import Harm, Transfer
from llmcal.stats.batch import Batch
from llmcal.stats.intervals import mean_interval
from llmcal.stats.temperature import Likelihood

MATERIAL_HARM = 0.01  # nats
EXACT_UP_TO = 64  # tasks. With more, each is judged at so many T and the others are interpolated.


def transfer(
    batches: Mapping[str, Batch],
    temperatures: Mapping[str, float],
    scaled: Mapping[str, Batch],
    pooled: Batch,
) -> Transfer:
    """`scaled` is each task cross-fitted with its own T, and `pooled` all of them with one."""
    names = list(temperatures)
    sharpness = 1 / np.array(list(temperatures.values()))
    columns = [_changes(batches[name], sharpness) for name in names]
    change, error = np.transpose(columns, (1, 2, 0))  # each [fitted on, judged on]
    for place, name in enumerate(names):
        change[place, place] = (scaled[name].log_losses() - batches[name].log_losses()).mean()
    critical = ndtri(1 - ALPHA / len(names) ** 2)
    is_harm = (change > np.maximum(MATERIAL_HARM, critical * error)) & ~np.eye(len(names), dtype=bool)
    worst_first = np.argwhere(is_harm)[np.argsort(-change[is_harm], kind="stable")]
    harmful: list[Harm] = [
        {"fitted_on": names[row], "judged_on": names[column], "nll_change": float(change[row, column])}
        for row, column in worst_first[: EXACT_UP_TO**2]
    ]
    pooled_losses = np.zeros(pooled.rows.max() + 1)
    pooled_losses[pooled.rows] = pooled.log_losses()
    with_own = np.concatenate([scaled[name].log_losses() for name in names])
    with_pooled = np.concatenate([pooled_losses[scaled[name].rows] for name in names])
    once = np.concatenate([scaled[name].once for name in names])
    return {
        "tasks": names,
        "nll_change": (change if len(names) <= EXACT_UP_TO else change.round(4)).tolist(),
        "harmful": harmful,
        "nll_pooled_temperature": float(with_pooled.mean()),
        "nll_temperature_per_task": float(with_own.mean()),
        "per_task_gain_interval": mean_interval((with_pooled - with_own)[once]) or [0.0, 0.0],
    }


def _changes(batch: Batch, sharpness: np.ndarray) -> np.ndarray:
    """(2, tasks): the mean change in this task's NLL under each sharpness, and its standard error."""
    from scipy.interpolate import CubicSpline

    likelihood, before = Likelihood.of(options_of(batch)), batch.log_losses()
    exact = len(np.unique(sharpness)) <= EXACT_UP_TO
    knots = np.unique(sharpness) if exact else np.geomspace(sharpness.min(), sharpness.max(), EXACT_UP_TO)
    values = []
    for knot in knots:
        differences = likelihood.losses(knot) - before
        values.append((differences.mean(), differences.std() / np.sqrt(batch.once.sum())))
    if exact:
        return np.array(values)[np.searchsorted(knots, sharpness)].T
    return CubicSpline(np.log(knots), values)(np.log(sharpness)).T
