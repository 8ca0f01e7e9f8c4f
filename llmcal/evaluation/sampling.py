"""What the sampling temperature does to a task: as its scores predict, and as real votes showed."""

from typing import cast

import numpy as np

from llmcal.calibration.recipes import Fitter, Recipe, can_cross_fit
from llmcal.calibration.samples import labelled
from llmcal.calibration.steps import options_of
from llmcal.record.scores import SAMPLING_GRID, Scores
from llmcal.report.schema import Rate, SampledRow, Sampling, Votes
from llmcal.stats import voting
from llmcal.stats.batch import OptionBatch
from llmcal.stats.intervals import wilson
from llmcal.stats.metrics import headline
from llmcal.stats.temperature import Likelihood, fit_temperature


def predicted(scores: Scores, batch: OptionBatch, votes: int) -> Sampling:
    """`scores` are the batch's own questions, in its order."""
    stored = scores.complete_grid()
    rows = []
    for temperature in stored or SAMPLING_GRID:
        if stored:
            missing = batch.logp.shape[1] - stored[temperature].shape[1]  # other tasks have more options
            tempered = np.pad(stored[temperature], ((0, 0), (0, missing)), constant_values=-np.inf)
        else:
            tempered = voting.among_options(batch, temperature)
        row = voting.sampled(batch, tempered, temperature == 0, votes)._asdict()
        row["off_option"] = row["off_option"] if stored else None
        rows.append(cast(SampledRow, {"sampling_temperature": temperature, **row}))
    return {"whole_vocabulary": bool(stored), "votes": votes, "grid": rows}


def real_votes(scores: Scores) -> Votes | None:
    prompt = next((prompt for prompt in scores.prompts.values() if prompt), None)
    if "votes" not in scores.features or not prompt or not (counts := scores.features["votes"]).any():
        return None
    shares = voting.smoothed_shares(
        counts, counts.sum(axis=1, keepdims=True), scores.mask.sum(axis=1, keepdims=True)
    )
    by_votes = scores.with_features(logprobs=np.where(scores.mask, np.log(shares), -np.inf))
    batch = options_of(labelled(by_votes.take(counts.sum(axis=1) > 0)).pooled)
    before = headline(batch)
    after = headline(Fitter(batch).out_of_fold(Recipe("temperature"))) if can_cross_fit(batch) else None
    asking = prompt.asking
    return {
        "samples": asking.votes,
        "sampling_temperature": asking.sampling_temperature,
        "accuracy": before["accuracy"],
        "ece": before["ece"],
        "nll": before["nll"],
        "calibration_temperature": fit_temperature(Likelihood.of(batch)) if after else None,
        "ece_after": after["ece"] if after else None,
        "nll_after": after["nll"] if after else None,
        "right": _share_right(scores, asking.votes, asking.sampling_temperature),
    }


def _share_right(scores: Scores, samples: int, sampling_temperature: float) -> Rate | None:
    if (tempered := scores.complete_grid().get(sampling_temperature)) is None:
        return None
    at_labels = np.arange(len(scores)), scores.labels
    right, total = scores.features["votes"][at_labels].sum(), samples * len(scores)
    return {
        "predicted": float(np.exp(tempered[at_labels]).mean()),
        "observed": float(right / total),
        "interval": wilson(right, total).tolist(),
    }
