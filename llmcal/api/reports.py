"""`evaluate`, `compare` and `sweep`: read the sources, evaluate them, and return a `Report`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from llmcal.adapters.opening import open_adapter
from llmcal.calibration.recipes import own_recipes
from llmcal.data.reading import InMemory, as_sources
from llmcal.data.sources import Source, labelled_scores, load_runs
from llmcal.errors import LlmcalError, require_choice, warn
from llmcal.evaluation import pairing
from llmcal.evaluation.runs import MAX_TASKS, RunEvaluation
from llmcal.evaluation.schema import Run, Settings, overall
from llmcal.evaluation.temperatures import observe
from llmcal.keywords import public, settled
from llmcal.record import provenance
from llmcal.record.files import PathLike
from llmcal.record.folder import RunFolder
from llmcal.record.joining import concat
from llmcal.record.scores import Kind, Scores
from llmcal.report.next_steps import arguments
from llmcal.report.report import FIGURE_FORMATS, FORMAT_VERSION, Report
from llmcal.report.tables import varied
from llmcal.risk.calibrator import Calibrator
from llmcal.risk.stored import as_calibrator
from llmcal.scoring.run import combinations, run_all
from llmcal.scoring.scorer import Scorer
from llmcal.settings import (
    CompareSettings,
    ModelSettings,
    ReportSettings,
    ScoreSettings,
    SourceSettings,
    changed,
)


@public
def evaluate(
    scores: Source | Mapping[str, Source] | Sequence[Source],
    *,
    calibrator: Calibrator | PathLike | None = None,
    methods: Mapping[str, Any] | None = None,
    **known: Unpack[ReportSettings],
) -> Report:
    """Measure calibration before and after a fit, out of sample, and return a `Report`.

    Parameters
    ----------
    scores : Scores, path, DataFrame, or a list or dict of those
        Whatever `load_scores` reads. Several runs, in a list or by name, are compared and never pooled.
    calibrator : Calibrator or path, optional
        One that was fitted on other questions. The metrics after calibration are then its own.
    methods : dict, optional
        Your own calibration methods by name, each an object with `fit(logits, labels)` and
        `predict_proba(logits)`. They are judged beside llmcal's, in the same folds.

    Examples
    --------
    >>> report = llmcal.evaluate("runs/smol", bins=15)
    >>> print(report["pooled"]["after"]["ece"])
    """
    settings = Settings(
        bins=known["bins"], binning=known["binning"], normalize=known["normalize"], votes=known["votes"]
    )
    own = own_recipes({} if methods is None else methods, known["normalize"])
    named, sources = _read_runs(scores, known)
    if known["fail_if_worse"] and len(named) != 2:
        raise LlmcalError(
            f"--fail-if-worse takes two runs, the old one and then the new one, and got {len(named)}"
        )
    if calibrator is not None and len(named) > 1:
        raise LlmcalError("a calibrator belongs to one model: give --calibrator one run")
    stored = None if calibrator is None else as_calibrator(calibrator)
    runs = {name: RunEvaluation(one, settings, own, known["by"] or [], stored) for name, one in named.items()}
    for name, paths in sources.items():
        _add_source(runs[name].content, paths, known)
    report = Report(format_version=FORMAT_VERSION, settings=settings)
    report._calibrations = [run.whole for run in runs.values()]
    first, *others = runs
    if not others:
        report.update(runs[first].content)
        return report
    report["runs"] = {name: run.content for name, run in runs.items()}
    pairs = {name: pairing.paired(runs[first], runs[name]) for name in others}
    report["paired"] = {name: by_task for name, (by_task, _) in pairs.items()}
    report["paired_pooled"] = {name: pooled for name, (_, pooled) in pairs.items() if pooled}
    report["ranking"] = pairing.ranking(runs, settings)
    if known["fail_if_worse"]:
        report["gate"] = pairing.gate(runs[first].scores, runs[others[0]].scores, settings)
    return report


def evaluate_run(scores: Scores, folder: PathLike) -> Report:
    """Reports on what was just scored into a folder, together with the labelled tasks that it held before."""
    earlier = [
        stored
        for stored in RunFolder(folder).finished().values()
        if scores.prompts.keys().isdisjoint(stored.prompts) and stored.labelled.all()
    ]
    report = evaluate(concat([scores, *earlier]))
    report["source"] = arguments([folder], {})
    return report


def _read_runs(
    given: Any, settings: SourceSettings
) -> tuple[Mapping[str, Scores], dict[str, list[PathLike]]]:
    """Returns the runs by name, and the paths of those that come from files."""
    paths = as_sources(given)
    if any(isinstance(one, InMemory) for one in paths):
        given = {str(one): one for one in paths}
    if isinstance(given, Scores):
        return {"": labelled_scores(given, settings)}, {}
    if isinstance(given, Mapping) and given:
        return {name: labelled_scores(source, settings) for name, source in given.items()}, {}
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise LlmcalError(
            "evaluate takes Scores, tables or paths, or a dictionary of them by each run's name"
        )
    loaded = load_runs(paths, settings)
    runs = {name: run.scores for name, run in loaded.items()}
    return runs, {name: run.paths for name, run in loaded.items()}


def _add_source(run: Run | Report, paths: Sequence[Any], settings: SourceSettings) -> None:
    """Adds the words that name a run to `llmcal fit`. A command line cannot name a table in memory."""
    if all(isinstance(one, str | os.PathLike) for one in [*paths, *as_sources(settings["answer_key"] or [])]):
        run["source"] = arguments(paths, changed(settings, SourceSettings))


@public
def compare(
    scores: Source, *, model: Any = None, tokenizer: Any = None, **settings: Unpack[CompareSettings]
) -> Report:
    """Return a `Report` on the sampling temperature beside the calibration temperature.

    With `sample=True`, the model also draws real samples, which test what the scores predict.

    Parameters
    ----------
    scores : Scores, path or DataFrame
        Whatever `load_scores` reads.
    model : str, path or object, optional
        The model to sample from. The default is the one that was scored.
    tokenizer : optional
        The tokenizer of a loaded model.

    Examples
    --------
    >>> llmcal.compare("runs/smol").figure("temperatures").savefig("temperatures.png")
    """
    record, options = labelled_scores(scores, settings), changed(settings, ModelSettings)
    if record.kind is Kind.CONFIDENCE:
        raise LlmcalError("with only confidence and correct there are no options to sample from")
    if record.run.is_encoder:
        raise LlmcalError("an encoder gives no probabilities to sample from: use `llmcal report`")
    if not settings["sample"] and (settings["top_k"] or settings["top_p"] or model is not None or options):
        raise LlmcalError("--top-k, --top-p and the model's flags apply to real samples: add --sample")
    report = evaluate(record, votes=settings["votes"])
    _add_source(report, [scores], settings)
    if not settings["sample"]:
        return report
    for name, task in report["tasks"].items():
        if not task["sampling"]["whole_vocabulary"]:
            raise LlmcalError(
                f"--sample needs a local model's scores with the grid of sampling temperatures, which {name} "
                "lacks: score it in letter style, or with --store-grid"
            )
    scorer = _scorer(record, model, tokenizer, options)
    for name, part in record.take(record.answered & (record.labels >= 0)).by_task().items():
        first = part.take(np.arange(min(settings["limit"], len(part))))
        report["tasks"][name]["sampling"]["observed"] = observe(scorer, name, first, settings)
    return report


def _scorer(scores: Scores, model: Any, tokenizer: Any, options: dict[str, Any]) -> Scorer:
    """Opens the model to sample from, and refuses one that is not the model that was scored."""
    run, prompts = scores.run, [prompt for prompt in scores.prompts.values() if prompt]
    for prompt in prompts:
        prompt.require_own()
    if model is None or isinstance(model, str):
        options = {"dtype": run.dtype, "revision": None if model else run.revision} | options
    model = run.model if model is None else model
    prompt, settings = prompts[0], settled(ModelSettings, options)
    scorer = Scorer(open_adapter(model, tokenizer, prompt, settings, run.settings.get("max_length")))
    found = provenance.differences(run, scorer.provenance(prompt), prompt.chat)
    if problems := provenance.APPLYING.refusals(found):
        raise LlmcalError(f"this is not the run's model: {problems[0]}")
    for doubt in provenance.APPLYING.doubts(found):
        warn(f"this may not be the run's model: {doubt}")
    return scorer


@public
def sweep(
    config: PathLike, out: PathLike | None = None, *, figures: str = "png", **settings: Unpack[ScoreSettings]
) -> Report:
    """Score every combination in a config, and write and return one `Report` that ranks the runs.

    A run that fails is named under the report's `failures`, and the others go on.

    Parameters
    ----------
    config : path
        Settings as YAML, in which model, shots, style, chat and instruction may be lists. Arguments win.
    out : path, optional
        Gets a folder for each run, and the report. The default is the config's `out`.
    figures : {"png", "pdf", "svg"}
        The format of the files in plots/.

    Examples
    --------
    >>> report = llmcal.sweep("sweep.yaml", "runs/sweep", limit=40)
    """
    require_choice("figures", figures, FIGURE_FORMATS)
    folder, runs = combinations(config, out, settings)
    Report.check_folder(folder, [config, *(run["task"] for run in runs.values())])
    if any(run["unlabelled"] for run in runs.values()):
        raise LlmcalError("a sweep is judged by its labels: leave out `unlabelled`")
    swept = run_all(runs, MAX_TASKS)
    if not swept.scores:
        raise LlmcalError(f"every run failed. The first: {next(iter(swept.failures.values()))}")
    report = evaluate(swept.scores)
    for name, entry in zip(swept.scores, overall(report.content), strict=True):
        entry.run_content["source"] = [str(folder / name)]
    for name, values in varied(report.content).items():
        report["runs"][name]["label"] = ", ".join(values.values())
    report["failures"] = swept.failures
    report.write(folder, figures=figures)
    return report
