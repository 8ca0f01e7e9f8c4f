"""The sampling temperature beside the calibration temperature, checked by really sampling on request."""

import os
from typing import Any

import numpy as np
from tqdm import tqdm

from llmcal.adapters.opening import open_adapter
from llmcal.errors import LlmcalError, printable, warn
from llmcal.evaluation.evaluate import evaluate
from llmcal.importers.columns import TableOptions
from llmcal.importers.sources import Source, as_scores
from llmcal.questions.task import Task
from llmcal.record import identity
from llmcal.record.scores import Kind, Scores
from llmcal.report.report import Report
from llmcal.report.schema import Observed, ObservedRow, Rate
from llmcal.scoring.scorer import Scorer, questions_of
from llmcal.settings.for_scoring import ModelSettings
from llmcal.settings.validation import settled
from llmcal.stats.intervals import wilson


def compare(
    scores: Source,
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
    columns = {name: options.pop(name) for name in TableOptions.model_fields if name in options}
    record = as_scores(scores, **columns)
    if record.kind is Kind.CONFIDENCE:
        raise LlmcalError("with only confidence and correct there are no options to sample from")
    if not sample and (top_k is not None or top_p is not None or model is not None or options):
        raise LlmcalError("--top-k, --top-p and the model's flags apply to real samples: add --sample")
    if (
        min(samples, limit) < 1
        or (top_k is not None and top_k < 1)
        or (top_p is not None and not 0 < top_p <= 1)
    ):
        raise LlmcalError("--samples, --limit and --top-k must be at least 1, and --top-p in (0, 1]")
    report = evaluate(record, votes=votes)
    if isinstance(scores, str | os.PathLike) and not columns:
        report["source"] = [os.fspath(scores)]
    if not sample:
        return report
    if inexact := [
        name for name, task in report["tasks"].items() if not task["sampling"]["whole_vocabulary"]
    ]:
        raise LlmcalError(
            f"--sample needs a local model's scores with the grid of sampling temperatures, which "
            f"{inexact[0]} lacks: score it in letter style, or with --store-grid"
        )
    scorer = _scorer(record, model, tokenizer, options)
    for name, part in record.take(record.answered).by_task().items():
        first = part.take(np.arange(min(limit, len(part))))
        report["tasks"][name]["sampling"]["observed"] = _observe(
            scorer, name, first, samples, seed, top_k, top_p
        )
    return report


def _scorer(scores: Scores, model: Any, tokenizer: Any, options: dict[str, Any]) -> Scorer:
    """Of the very model that was scored."""
    run, prompt = scores.run, [prompt for prompt in scores.prompts.values() if prompt][0]
    if model is None or isinstance(model, str):
        options = {"dtype": run.dtype, "revision": None if model else run.revision} | options
    settings = settled(ModelSettings, options)
    scorer = Scorer(
        open_adapter(
            run.model if model is None else model, tokenizer, prompt, settings, run.settings.get("max_length")
        )
    )
    found = identity.differences(run, scorer.provenance(prompt), prompt.chat)
    if problems := identity.APPLYING.refusals(found):
        raise LlmcalError(f"this is not the run's model: {problems[0]}")
    for doubt in identity.APPLYING.doubts(found):
        warn(f"this may not be the run's model: {doubt}")
    return scorer


def _observe(
    scorer: Scorer, name: str, scores: Scores, samples: int, seed: int, top_k: int | None, top_p: float | None
) -> Observed:
    prompt, grid = scores.prompts[name], scores.complete_grid()
    assert prompt
    task = Task(name, prompt, questions_of(scores))
    right, off = np.zeros((2, len(grid)))
    seeds = np.random.SeedSequence(abs(seed)).generate_state(len(scores))
    for row, question in enumerate(
        tqdm(task.questions, desc=f"sampling {printable(name)}", unit="question", mininterval=1)
    ):
        counts = scorer.sample_counts(
            task, question, list(grid), samples, int(seeds[row]), top_k=top_k, top_p=top_p
        )
        right += counts[:, scores.labels[row]]
        off += counts[:, -1]
    total = len(scores) * samples

    def rate(predicted: np.ndarray, seen: float, greedy: bool) -> Rate:
        interval = None if greedy else wilson(seen, total).tolist()  # greedy decoding has no sampling error
        return {"predicted": float(predicted.mean()), "observed": float(seen / total), "interval": interval}

    rows: list[ObservedRow] = []
    for place, (temperature, tempered) in enumerate(grid.items()):
        p = np.exp(tempered)  # (n, K)
        rows.append(
            {
                "sampling_temperature": temperature,
                "accuracy": rate(p[np.arange(len(p)), scores.labels], right[place], temperature == 0),
                "off_option": rate((1 - p.sum(axis=1)).clip(0), off[place], temperature == 0),
            }
        )
    return {
        "questions": len(scores),
        "seed": seed,
        "samples": samples,
        "top_k": top_k,
        "top_p": top_p,
        "grid": rows,
    }
