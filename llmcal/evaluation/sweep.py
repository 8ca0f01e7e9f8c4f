"""Run a sweep, and report on its runs together."""

from typing import Unpack

from llmcal.errors import LlmcalError, require_choice
from llmcal.evaluation.evaluate import evaluate
from llmcal.evaluation.whole_run import MAX_TASKS
from llmcal.record.files import PathLike, check_writable
from llmcal.report.report import FIGURE_FORMATS, Report
from llmcal.scoring.combinations import combinations, run_all
from llmcal.settings.for_scoring import ScoreSettings


def sweep(
    config: PathLike, out: PathLike | None = None, *, figures: str = "png", **settings: Unpack[ScoreSettings]
) -> Report:
    """Score every combination in a config, each into a folder of its own under `out`, and write one report.

    `settings` win over the config's. A run that fails is named under the report's `failures`.
    """
    require_choice("figures", figures, FIGURE_FORMATS)
    folder, runs = combinations(config, out, settings)
    check_writable(folder / "report.json")
    if any(run["unlabelled"] for run in runs.values()):
        raise LlmcalError("a sweep is judged by its labels: leave out `unlabelled`")
    swept = run_all(runs, MAX_TASKS)
    if not swept.scores:
        raise LlmcalError(f"every run failed. The first: {next(iter(swept.failures.values()))}")
    report = evaluate(swept.scores)
    for name in swept.scores:
        run = report["runs"][name] if "runs" in report else report
        run["source"] = [str(folder / name)]
    report["failures"] = swept.failures
    report.write(folder, figures=figures)
    return report
