"""The calibration temperature and whether it carries over, and what the sampling temperature does."""

from collections.abc import Mapping
from typing import cast

import numpy as np
from scipy.special import ndtri

from llmcal.calibration.methods import options_of, temperature_notes
from llmcal.calibration.recipes import Fitter, Recipe, can_cross_fit
from llmcal.calibration.samples import labelled
from llmcal.data.questions import Task
from llmcal.errors import printable
from llmcal.evaluation.recommending import Calibration
from llmcal.evaluation.schema import (
    Metrics,
    Observed,
    ObservedRow,
    Rate,
    SampledRow,
    Sampling,
    Settings,
    Transfer,
    Votes,
)
from llmcal.evaluation.verdicts import ALPHA
from llmcal.record.scores import SAMPLING_GRID, Scores
from llmcal.scoring.collecting import progress_bar
from llmcal.scoring.scorer import Scorer, questions_of
from llmcal.settings import SampleFlags
from llmcal.stats import metrics
from llmcal.stats.batch import Batch, OptionBatch
from llmcal.stats.intervals import mean_interval, wilson
from llmcal.stats.metrics import headline
from llmcal.stats.temperature import Likelihood, both_fits, fit_temperature, temperature_interval

MATERIAL_HARM = 0.01  # nats
EXACT_UP_TO = 64  # tasks. With more, each task is judged at this many T, and the others are interpolated.


def add_both(content: Metrics, part: Calibration) -> None:
    """Adds the calibration temperature, and what sampling would do. Both need a score for each option."""
    if not isinstance(part.raw, OptionBatch):
        return
    fitted = None
    if part.after:
        fitted = _add_calibration_temperature(content, options_of(part.before))
        if not part.is_whole_run:
            fitted = content["shrunk_calibration_temperature"] = part.shrunk_temperature()
    if part.record.run.is_encoder:
        return
    raw = part.raw.on_topic()  # a sample knows nothing of normalising
    is_stored = "tempered_logprobs" in part.record.features or "votes" in part.record.features
    in_order = part.record.take(raw.rows) if is_stored else part.labelled
    content["sampling"] = _under_sampling(in_order, raw, part.settings, fitted)
    if votes := _real_votes(in_order, part.settings):
        content["votes"] = votes


def _add_calibration_temperature(content: Metrics, batch: OptionBatch) -> float:
    """Adds and returns the T that all the rows give. Its interval counts a repeated question once."""
    likelihood = Likelihood.of(batch.distinct())
    distinct_fit = both_fits(likelihood)
    fit = distinct_fit if batch.once.all() else both_fits(Likelihood.of(batch))
    interval = temperature_interval(likelihood, distinct_fit.plain, fit.value)
    unbounded = likelihood.unbounded_end(interval)
    content["calibration_temperature"] = fit.value
    content["calibration_temperature_interval"] = interval
    content["calibration_temperature_unbounded"] = unbounded
    content["unguarded_calibration_temperature"] = fit.plain
    content["guard_acted"] = fit.guard_acted
    content["notes"] += temperature_notes(fit)
    if unbounded and not (fit.all_right or fit.at_chance):
        content["notes"].append(f"T is unbounded {unbounded}: these questions put no limit on it there")
    return fit.value


def transfer(
    tasks: Mapping[str, Calibration], measured: Mapping[str, Metrics], whole: Calibration
) -> Transfer | None:
    """Tells whether one task's T serves another, if two or more tasks have one."""
    names, fitted, before, after = [], [], [], []
    for name, task in tasks.items():
        if task.after and (own := measured[name]["calibration_temperature"]):
            names.append(name)
            fitted.append(own)
            before.append(task.before)
            after.append(task.after)  # its shrunk T, cross-fitted
    if len(names) < 2:
        return None
    columns = [_nll_changes(batch, 1 / np.array(fitted)) for batch in before]
    change, error = np.transpose(columns, (1, 2, 0))  # each [fitted on, judged on]
    own_losses = [batch.log_losses() for batch in after]
    for place, losses in enumerate(own_losses):  # on its own task, a T is judged out of sample
        change[place, place] = (losses - before[place].log_losses()).mean()
    critical = ndtri(1 - ALPHA / len(names) ** 2)
    is_harm = (change > np.maximum(MATERIAL_HARM, critical * error)) & ~np.eye(len(names), dtype=bool)
    worst_first = np.argwhere(is_harm)[np.argsort(-change[is_harm], kind="stable")]
    with_own = np.concatenate(own_losses)
    rows = np.concatenate([batch.rows for batch in after])
    with_pooled = whole.with_pooled_temperature().at_rows(rows).log_losses()
    once = np.concatenate([batch.once for batch in after])
    return {
        "tasks": names,
        "nll_change": (change if len(names) <= EXACT_UP_TO else change.round(4)).tolist(),
        "harmful": [
            {"fitted_on": names[row], "judged_on": names[column], "nll_change": float(change[row, column])}
            for row, column in worst_first[: EXACT_UP_TO**2]
        ],
        "nll_pooled_temperature": float(with_pooled.mean()),
        "nll_temperature_per_task": float(with_own.mean()),
        "per_task_gain_interval": mean_interval((with_pooled - with_own)[once]) or [0.0, 0.0],
    }


def _nll_changes(batch: Batch, inverse_temperatures: np.ndarray) -> np.ndarray:
    """(2, tasks): the mean change in this task's NLL at each inverse temperature, and its standard error."""
    from scipy.interpolate import CubicSpline

    likelihood, before = Likelihood.of(options_of(batch)), batch.on_topic().log_losses()
    distinct = np.unique(inverse_temperatures)
    is_exact = len(distinct) <= EXACT_UP_TO
    knots = distinct if is_exact else np.geomspace(distinct[0], distinct[-1], EXACT_UP_TO)
    changes = (likelihood.losses(knot) - before for knot in knots)
    values = np.array([(change.mean(), change.std() / np.sqrt(batch.once.sum())) for change in changes])
    if is_exact:
        return values[np.searchsorted(knots, inverse_temperatures)].T
    return CubicSpline(np.log(knots), values)(np.log(inverse_temperatures)).T


def _under_sampling(scores: Scores, batch: OptionBatch, settings: Settings, fitted: float | None) -> Sampling:
    """Predicts the metrics at each sampling temperature. `scores` has the batch's questions, in its order.

    Among the options, any τ can be worked out, so the grid includes the `fitted` T. Over the whole
    vocabulary, only the stored ones are known.
    """
    stored, at_t = scores.complete_grid(), [float(f"{fitted:.3g}")] if fitted else []
    votes, bins, binning = settings["votes"], settings["bins"], settings["binning"]
    rows = []
    for temperature in stored or sorted({*SAMPLING_GRID, *at_t}):
        if stored:
            missing = batch.logp.shape[1] - stored[temperature].shape[1]  # other tasks have more options
            tempered = np.pad(stored[temperature], ((0, 0), (0, missing)), constant_values=-np.inf)
        else:
            tempered = metrics.among_options(batch, temperature)
        row = metrics.sampled(batch, tempered, temperature == 0, votes, bins, binning)._asdict()
        row["off_option"] = row["off_option"] if stored else None
        rows.append(cast(SampledRow, {"sampling_temperature": temperature, **row}))
    found = Sampling(whole_vocabulary=bool(stored), votes=votes, grid=rows)
    if at_t:
        found["tau_at_t"] = at_t[0]
    return found


def _real_votes(scores: Scores, settings: Settings) -> Votes | None:
    """The metrics of the votes that `--confidence votes` drew, with their shares as the confidence."""
    prompt = next((prompt for prompt in scores.prompts.values() if prompt), None)
    if "votes" not in scores.features or not prompt or not (counts := scores.features["votes"]).any():
        return None
    totals, options = counts.sum(axis=1, keepdims=True), scores.mask.sum(axis=1, keepdims=True)
    shares = metrics.smoothed_shares(counts, totals, options)
    by_votes = scores.with_features(logprobs=np.where(scores.mask, np.log(shares), -np.inf))
    batch = options_of(labelled(by_votes.take(counts.sum(axis=1) > 0)).pooled)
    bins, binning = settings["bins"], settings["binning"]
    before, after = headline(batch, bins, binning), None
    if can_cross_fit(batch):
        after = headline(Fitter(batch).out_of_fold(Recipe("temperature")), bins, binning)
    asking, right = prompt.asking, None
    if (tempered := scores.complete_grid().get(asking.sampling_temperature)) is not None:
        at_labels = np.arange(len(scores)), scores.labels
        right = _rate(np.exp(tempered[at_labels]), counts[at_labels].sum(), asking.votes)
    return {
        "samples": asking.votes,
        "sampling_temperature": asking.sampling_temperature,
        "accuracy": before["accuracy"],
        "ece": before["ece"],
        "nll": before["nll"],
        "calibration_temperature": fit_temperature(Likelihood.of(batch)) if after else None,
        "ece_after": after["ece"] if after else None,
        "nll_after": after["nll"] if after else None,
        "right": right,
    }


def observe(scorer: Scorer, name: str, scores: Scores, settings: SampleFlags) -> Observed:
    """Really samples answers to one task's questions, and sets their rates beside the predicted ones."""
    samples, seed, top_k, top_p = settings["samples"], settings["seed"], settings["top_k"], settings["top_p"]
    prompt, grid = scores.prompts[name], scores.complete_grid()
    assert prompt
    task = Task(name, prompt, questions_of(scores))
    right, off = np.zeros((2, len(grid)))
    seeds = np.random.SeedSequence(abs(seed)).generate_state(len(scores))
    for row, question in enumerate(progress_bar(task.questions, desc=f"sampling {printable(name)}")):
        counts = scorer.sample_counts(
            task, question, list(grid), samples, int(seeds[row]), top_k=top_k, top_p=top_p
        )
        right += counts[:, scores.labels[row]]
        off += counts[:, -1]
    rows: list[ObservedRow] = []
    for place, (tau, tempered) in enumerate(grid.items()):
        p = np.exp(tempered)  # (n, K)
        accuracy = _rate(p[np.arange(len(p)), scores.labels], right[place], samples)
        off_option = _rate((1 - p.sum(axis=1)).clip(0), off[place], samples)
        if tau == 0:  # greedy decoding has no sampling error
            accuracy["interval"] = off_option["interval"] = None
        rows.append({"sampling_temperature": tau, "accuracy": accuracy, "off_option": off_option})
    return Observed(questions=len(scores), seed=seed, samples=samples, top_k=top_k, top_p=top_p, grid=rows)


def _rate(predicted: np.ndarray, hits: float, samples: int) -> Rate:
    """`predicted` has each question's chance of a hit, and `hits` counts those in `samples` draws of each."""
    total = samples * len(predicted)
    interval = wilson(hits, total).tolist()
    return {"predicted": float(predicted.mean()), "observed": float(hits / total), "interval": interval}
