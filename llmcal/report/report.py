"""The report: the content of report.json, and the ways to look at it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from llmcal.data.reading import read_table
from llmcal.data.table import Table, cell_text
from llmcal.data.writing import (
    RowList,
    emptied,
    flat,
    has_more_than_cells,
    replace_table,
    table_output,
    write_table,
    written_texts,
)
from llmcal.errors import LlmcalError, require_choice, warn
from llmcal.evaluation import schema
from llmcal.evaluation.recommending import Calibration
from llmcal.evaluation.schema import Content
from llmcal.keywords import public
from llmcal.record.files import (
    Output,
    PathLike,
    check_output,
    is_among,
    json_output,
    read_versioned_json,
    text_output,
    write_json,
    write_whole,
)
from llmcal.report import documents, tables
from llmcal.report.latex import LATEX_SIGN, latex_document
from llmcal.report.summary import summarize
from llmcal.report.text import paragraphs
from llmcal.risk.evidence import SUSPECTS_FILE

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
FIGURE_FORMATS = ("png", "pdf", "svg")
FILES = {
    "report.json": json_output("a report", "settings"),
    "report.csv": table_output("a report's table", lambda keys: {"task", "n", "accuracy_low"} <= set(keys)),
    "report.md": text_output("a report of llmcal's", "\n\nNext:", "\n\n## Tasks\n\n|"),
    "report.tex": text_output("a report of llmcal's", r"\newcommand{\unichar}"),
    "report.html": text_output("a report of llmcal's", "default-src 'none'; img-src data:;"),
}

FRAGMENT = text_output("a table of llmcal's", LATEX_SIGN)


class Report(dict[str, Any]):
    """A dictionary with the keys of report.json, as `evaluate` returns it. Printing it gives the summary.

    Examples
    --------
    >>> print(report["tasks"]["starter"]["before"]["ece"])
    """

    _calibrations: Sequence[Calibration] = ()  # each run's fits, which report.json does not hold

    def __repr__(self) -> str:
        summary = summarize(self.content)
        return paragraphs([summary.ranking, f"{summary.entry.title}. {summary.trust}"])

    def __str__(self) -> str:
        return f"{documents.for_terminal(self.content)}\n\n{summarize(self.content).step}"

    def _repr_html_(self) -> str:
        from llmcal.report.plots import reliability_pictures

        pictures = reliability_pictures(schema.ranked(self.content)[0])
        return documents.for_notebook(self.content, pictures)

    def to_frame(self) -> "pandas.DataFrame":
        """The rows of report.csv, as a pandas DataFrame.

        Examples
        --------
        >>> print(report.to_frame())
        """
        return RowList(tables.csv_rows(self.content)).to_frame()

    def out_of_sample(self) -> "pandas.DataFrame":
        """Each method's probabilities for each labelled question, from fits that never saw it.

        The method "none" is the model before calibration. A stored report does not hold these.

        Examples
        --------
        >>> print(report.out_of_sample().groupby("method").confidence.mean())
        """
        import pandas

        if not self._calibrations:
            raise LlmcalError("a stored report holds no probabilities: call `evaluate` on the scores")
        frames = []
        for entry, fits in zip(schema.overall(self.content), self._calibrations, strict=True):
            run = {"run": entry.run} if entry.run else {}
            for method in ("none", *entry.methods):
                frames.append(pandas.DataFrame(run | {"method": method} | fits.out_of_sample(method)))
        return pandas.concat(frames, ignore_index=True)

    @property
    def content(self) -> Content:
        """The same dictionary, with the types that evaluation/schema.py gives its keys."""
        return cast(Content, self)

    @staticmethod
    def check_folder(folder: PathLike, inputs: Iterable[object] = ()) -> None:
        """Refuse a folder in which `write` would replace anything but an earlier report."""
        for name, kind in FILES.items():
            check_output(Path(folder, name), kind, inputs)
        for name in documents.FRAGMENTS:
            check_output(Path(folder, "tables", f"{name}.tex"), FRAGMENT, inputs)
        of_a_report = Output("a report's plot", lambda _: any(Path(folder, name).exists() for name in FILES))
        for plot in _plots_in(Path(folder, "plots")):
            check_output(plot, of_a_report)

    @public
    def write(self, folder: PathLike, *, figures: str = "png") -> None:
        """Write report.html, .json, .csv, .md and .tex, the suspect labels, tables/ and plots/.

        Parameters
        ----------
        folder : path
            Where to write them. An earlier report there is replaced.
        figures : {"png", "pdf", "svg"}
            The format of the files in plots/.

        Examples
        --------
        >>> report.write("runs/smol", figures="svg")
        """
        from llmcal.report.plots import draw_all

        require_choice("figures", figures, FIGURE_FORMATS)
        self.check_folder(folder)
        replace_table(Path(folder, "report.csv"), tables.csv_rows(self.content), _added_columns)
        self._write_suspects(Path(folder, SUSPECTS_FILE))  # while the earlier report.json is still there
        write_json(Path(folder, "report.json"), self)
        write_whole(Path(folder, "report.md"), documents.markdown(self.content))
        fragments = documents.latex(self.content)
        write_whole(Path(folder, "report.tex"), latex_document(fragments.values()))
        for name in documents.FRAGMENTS:
            if name in fragments:
                write_whole(Path(folder, "tables", f"{name}.tex"), fragments[name])
            else:
                Path(folder, "tables", f"{name}.tex").unlink(missing_ok=True)
        drawn, plots = draw_all(self.content, figures), Path(folder, "plots")
        write_whole(Path(folder, "report.html"), documents.page(self.content, drawn))
        # Those of an earlier report may show tasks, or runs, that this one lacks.
        for earlier in _plots_in(plots):
            earlier.unlink()
            if earlier.parent != plots and not any(earlier.parent.iterdir()):
                earlier.parent.rmdir()
        for place, content in drawn.files.items():
            write_whole(plots / place, content)

    def _write_suspects(self, path: Path) -> None:
        """People fill this file in and give it back as an answer key, so the report goes on without it."""
        inputs = [run.get("source", []) for run in schema.runs(self.content).values()]
        if path.exists() and (is_among(path, inputs) or not _is_uncorrected(path)):
            warn(f"{path} may hold corrected labels, and is left as it is. Move it to get this report's list")
        elif suspects := tables.suspects(self.content):
            write_table(path, suspects)
        else:
            path.unlink(missing_ok=True)

    @public
    def figure(
        self, kind: str = "reliability", task: str | None = None, *, run: str | None = None, ax: Any = None
    ) -> "Figure":
        """Draw one of the report's plots, and return the matplotlib figure.

        Parameters
        ----------
        kind : str
            One of reliability, histogram, risk_coverage, decision, temperatures, transfer and slices; or,
            of several runs together, runs, overlay and sweep.
        task : str, optional
            The task to draw. The default is all tasks, pooled.
        run : str, optional
            The run to draw, in a report on several.
        ax : matplotlib Axes, optional
            Your own axes to draw on, or one for each of the plot's panels.

        Examples
        --------
        >>> report.figure("reliability").savefig("reliability.svg")
        """
        from llmcal.report import canvas, plots

        require_choice("kind", kind, plots.KINDS)
        if kind in plots.OF_RUNS:
            return plots.OF_RUNS[kind](self.content, ax)
        runs = {entry.run: entry for entry in schema.overall(self.content)}
        require_choice("run", run or "", runs)
        entry = runs[run or ""]
        if kind in plots.OF_A_RUN:
            return plots.OF_A_RUN[kind](entry.run_content, ax)
        if task is not None:
            require_choice("task", task, entry.run_content["tasks"])
            entry = replace(entry, task=task)
        panels = plots.PANELS[kind](entry)
        return canvas.to_figure(panels) if ax is None else canvas.on_axes(panels, ax)


def _plots_in(plots: Path) -> list[Path]:
    from llmcal.report.plots import FILE_NAME

    files = [*plots.glob("*.*"), *plots.glob("*/*.*")]
    return [file for file in files if file.is_file() and FILE_NAME.fullmatch(file.name)]


def _added_columns(old: Table, new: Table) -> list[str]:
    """The columns that a person added to report.csv, and that a new report would lose."""
    others = [key for key in old.names if key not in (*new.names, "run")]
    return emptied(old, new, [key for key in others if not tables.SAMPLING_COLUMN.fullmatch(old.names[key])])


def _is_uncorrected(path: Path) -> bool:
    """Whether the suspect labels are still those of the report beside them."""
    try:
        listed = tables.suspects(load_report(path.parent).content)
        table = read_table(path, lambda keys: "label" in keys)
    except LlmcalError:
        return False
    if not listed or list(table.names) != list(listed[0]) or has_more_than_cells(table):
        return False
    return all(
        written_texts(table, key) == [cell_text(flat(row[key])) for row in listed] for key in table.names
    )


def load_report(path: PathLike) -> Report:
    """Open a stored `Report`.

    Parameters
    ----------
    path : path
        A report.json, or the folder that holds it.

    Examples
    --------
    >>> print(llmcal.load_report("runs/smol"))
    """
    file = Path(path, "report.json") if Path(path).is_dir() else path
    report = Report(read_versioned_json(file, FORMAT_VERSION))
    if "settings" not in report or not ("runs" in report or "pooled" in report):
        raise LlmcalError(f"{file} is not a report")
    return report
