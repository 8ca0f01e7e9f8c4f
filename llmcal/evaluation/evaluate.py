"""From scores, or their files, to a report."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from llmcal.calibration.steps import NORMALIZATIONS
from llmcal.errors import LlmcalError, flag, require_choice
from llmcal.evaluation import pairing
from llmcal.evaluation.whole_run import RunEvaluation
from llmcal.importers.sources import as_scores, load_runs
from llmcal.record.files import PathLike
from llmcal.record.folder import RunFolder
from llmcal.record.joining import concat
from llmcal.record.scores import Scores
from llmcal.report.report import FORMAT_VERSION, Report
from llmcal.report.schema import Settings
from llmcal.stats.metrics import BINNINGS

MAX_BINS, MAX_VOTES = 1000, 1000


def evaluate(
    scores: Scores | Mapping[str, Scores] | PathLike | Sequence[PathLike],
    *,
    bins: int = 10,
    binning: str = "width",
    normalize: str = "none",
    votes: int = 5,
    **columns: Any,
) -> Report:
    """All that the report shows. Several runs, by name or by path, are set side by side and never pooled.

    `columns` are the column flags of `llmcal report`, for paths.
    """
    require_choice("binning", binning, BINNINGS)
    require_choice("normalize", normalize, NORMALIZATIONS)
    for name, value, most in (("bins", bins, MAX_BINS), ("votes", votes, MAX_VOTES)):
        if not 1 <= value <= most:
            raise LlmcalError(f"{name} must be from 1 to {most}, not {value}")
    settings = Settings(bins=bins, binning=binning, normalize=normalize, votes=votes)
    named, sources = _runs(scores, columns)
    runs = {name: RunEvaluation(record, settings) for name, record in named.items()}
    for name, words in sources.items():
        runs[name].content["source"] = words
    report = Report(format_version=FORMAT_VERSION, settings=settings)
    first, *others = runs
    if not others:
        report.update(runs[first].content)
        return report
    report["runs"] = {name: run.content for name, run in runs.items()}
    report["paired"] = {name: pairing.paired(runs[first], runs[name], settings) for name in others}
    report["ranking"] = pairing.ranking(runs, settings)
    return report


def evaluate_run(scores: Scores, folder: PathLike) -> Report:
    """On what was just scored into a folder, with the labelled tasks that it held before."""
    earlier = [
        stored
        for stored in RunFolder(folder).finished().values()
        if scores.prompts.keys().isdisjoint(stored.prompts) and stored.labelled.all()
    ]
    report = evaluate(concat([scores, *earlier]))
    report["source"] = [os.fspath(folder)]
    return report


def _runs(given: Any, columns: dict[str, Any]) -> tuple[Mapping[str, Scores], dict[str, list[str]]]:
    """The runs by name, and for those from files the words that name them on a command line."""
    if isinstance(given, Scores):
        return {"": as_scores(given, **columns)}, {}
    if isinstance(given, Mapping) and given:
        return {name: as_scores(source, **columns) for name, source in given.items()}, {}
    paths = list(given) if isinstance(given, list | tuple) else [given]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise LlmcalError("evaluate takes Scores, a dictionary of them by the name of each run, or paths")
    flags = []
    for name, value in columns.items():
        flags += [flag(name), ",".join(value) if isinstance(value, list | tuple) else str(value)]
    loaded = load_runs(paths, **columns)
    sources = {name: [*map(str, run.paths), *flags] for name, run in loaded.items()}
    return {name: run.scores for name, run in loaded.items()}, sources
