"""The sampling temperature beside the calibration temperature, checked by really sampling on request."""

from typing import Any

import numpy as np
from tqdm import tqdm

from llmcal.errors import LlmcalError
from llmcal.record.scores import Scores
from llmcal.report.report import Report, evaluate
from llmcal.scoring.config import ModelOptions
from llmcal.stats.batch import is_top_only
from llmcal.stats.intervals import wilson
from llmcal.tabular.settings import validated


def compare(
    scores: Scores,
    *,
    votes: int = 5,
    sample: bool = False,
    samples: int = 50,
    limit: int = 50,
    seed: int = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    model: Any = None,
    tokenizer: Any = None,
    **options: Any,
) -> Report:
    """A report on the two temperatures.

    With `sample`, the model draws `samples` answers to each task's first `limit` questions at each
    sampling temperature. `model` defaults to the one that was scored.
    """
    if is_top_only(scores):
        raise LlmcalError("with only confidence and correct there are no options to sample from")
    if not sample and (top_k is not None or top_p is not None or model is not None or options):
        raise LlmcalError("--top-k, --top-p and the model's flags apply to real samples: add --sample")
    if min(samples, limit, 1 if top_k is None else top_k) < 1 or not 0 < (1 if top_p is None else top_p) <= 1:
        raise LlmcalError("--samples, --limit and --top-k must be at least 1, and --top-p in (0, 1]")
    report = evaluate(scores, votes=votes)
    if sample:
        if inexact := [
            name for name, task in report["tasks"].items() if not task["sampling"]["whole_vocabulary"]
        ]:
            raise LlmcalError(
                f"--sample needs a local model's scores with the grid of sampling temperatures, which "
                f"{inexact[0]} lacks: score it in letter style, or with --store-grid"
            )
        adapter = _same_model(scores, model, tokenizer, options)
        draws = {"samples": samples, "top_k": top_k, "top_p": top_p}
        for name, rows in scores.task_rows().items():
            report["tasks"][name]["sampling"]["observed"] = _observe(
                adapter, scores.take(rows[:limit]), seed, draws
            )
    return report


def _same_model(scores: Scores, model: Any, tokenizer: Any, options: dict[str, Any]) -> Any:
    from llmcal.adapters.opening import open_adapter

    source = next(iter(scores.provenance.values()))
    if model is None or isinstance(model, str):
        options = {"dtype": source.dtype, "revision": None if model else source.revision} | options
    settings = validated(ModelOptions, {"max_length": source.details["max_length"]} | options).model_dump()
    adapter = open_adapter(source.model if model is None else model, tokenizer, False, settings)
    if not source.same_model(current := adapter.provenance()):
        raise LlmcalError(f"the scores belong to {source.model_label()}, not to {current.model_label()}")
    return adapter


def _observe(adapter: Any, scores: Scores, seed: int, draws: dict[str, Any]) -> dict[str, Any]:
    from llmcal.adapters.hf.generating import sample_counts

    ((name, source),) = scores.provenance.items()
    assert (
        source.prompt
        and scores.tempered is not None
        and scores.questions is not None
        and scores.options is not None
    )
    grid = scores.sampling_temperatures
    right, off = np.zeros((2, len(grid)))
    seeds = np.random.SeedSequence(abs(seed)).generate_state(len(scores))
    for row in tqdm(range(len(scores)), desc=f"sampling {name}", unit="question", mininterval=1):
        request = source.prompt.request(scores.questions[row], scores.options[row])
        counts = sample_counts(adapter, request, grid, seed=int(seeds[row]), **draws)
        right += counts[:, scores.labels[row]]
        off += counts[:, -1]
    p = np.where(scores.mask[..., None], np.exp(scores.tempered), 0)  # (n, K, G)
    predicted = (
        p[np.arange(len(scores)), scores.labels].mean(axis=0),
        (1 - p.sum(axis=1)).clip(0).mean(axis=0),
    )
    total = len(scores) * draws["samples"]
    rows = [
        {"sampling_temperature": temperature}
        | {
            rate: {
                "predicted": float(expected[g]),
                "observed": float(seen[g] / total),
                # Greedy decoding has no sampling error.
                "interval": wilson(seen[g], total).tolist() if temperature else None,
            }
            for rate, expected, seen in zip(("accuracy", "off_option"), predicted, (right, off), strict=True)
        }
        for g, temperature in enumerate(grid)
    ]
    return {"questions": len(scores), "seed": seed, **draws, "grid": rows}
