"""The report: the content of report.json, and the ways to look at it."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmcal.errors import LlmcalError, require_choice
from llmcal.evaluation.evaluate import Evaluation, Settings
from llmcal.record.files import PathLike, read_versioned_json, write_json, write_whole
from llmcal.record.scores import Scores
from llmcal.report import content, tables, text
from llmcal.tabular.writing import write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


class Report(dict[str, Any]):
    """A dictionary with the keys of report.json. Printing it gives the table."""

    def __repr__(self) -> str:
        return text.summary(self)

    def write(self, folder: PathLike) -> None:
        """Write report.json, report.csv, report.md, report.html and plots/."""
        from llmcal.report.page import write_page

        write_json(Path(folder, "report.json"), self)
        write_table(Path(folder, "report.csv"), tables.flat_summary(self))
        write_whole(Path(folder, "report.md"), text.markdown(self))
        write_page(self, Path(folder))

    def figure(
        self, kind: str = "reliability", task: str | None = None, *, run: str | None = None
    ) -> "Figure":
        """A plot, of the tasks pooled unless one is named. `run` chooses among several runs."""
        from llmcal.report import canvas, plots

        runs = content.runs(self)
        require_choice("kind", kind, [*plots.PANELS, "transfer"])
        require_choice("run", run := run or "", runs)
        if kind == "transfer":
            if not runs[run]["transfer"]:
                raise LlmcalError("the transfer matrix takes two or more tasks with a T")
            return plots.transfer(runs[run])
        entry = next(entry for entry in content.overall(self) if entry.run == run)
        if task is not None:
            require_choice("task", task, runs[run]["tasks"])
            entry = content.Entry(run, task, runs[run]["tasks"][task])
        if not (panels := plots.PANELS[kind](entry)):
            raise LlmcalError("with only confidence and correct there are no options to sample from")
        return canvas.to_figure(panels)


def evaluate(
    scores: Scores | Mapping[str, Scores],
    *,
    bins: int = 10,
    binning: str = "width",
    normalize: str = "none",
    votes: int = 5,
) -> Report:
    """All that the report shows. Several runs, by name, are set side by side and never pooled."""
    settings = Settings(bins, binning, normalize, votes)
    report = Report(format_version=FORMAT_VERSION, settings=asdict(settings))
    named = {"": scores} if isinstance(scores, Scores) else scores
    if not isinstance(named, Mapping) or not named:
        raise LlmcalError("evaluate takes Scores, or a dictionary of them by the name of each run")
    (_, first), *others = runs = [(name, Evaluation(own, settings)) for name, own in named.items()]
    if others:
        report["runs"] = {name: run.content() for name, run in runs}
        report["paired"] = {name: run.against(first) for name, run in others}
    else:
        report.update(first.content())
    return report


def load_report(path: PathLike) -> Report:
    """Open a report.json, or the folder that holds it."""
    file = Path(path, "report.json") if Path(path).is_dir() else path
    report = Report(read_versioned_json(file, FORMAT_VERSION))
    if "settings" not in report or not ("runs" in report or "pooled" in report):
        raise LlmcalError(f"{file} is not a report")
    return report
