"""What each plot shows, and the gallery of them that a report writes.

The colours are Okabe and Ito's, and series differ in shape as well.
"""

import re
import warnings
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL.Image import Image

from llmcal.errors import LlmcalError
from llmcal.evaluation.recommending import OFFERED
from llmcal.evaluation.schema import (
    Bins,
    Content,
    Entry,
    Run,
    Stage,
    entries,
    overall,
    ranked,
    runs,
)
from llmcal.record.files import file_stem
from llmcal.report import canvas
from llmcal.report.canvas import DPI, Frame, Key, Panel, ShownFigure
from llmcal.report.tables import varied
from llmcal.report.text import shortened
from llmcal.stats.intervals import wilson

VERMILION, BLUE, GREEN, GREY = "#D55E00", "#0072B2", "#009E73", "#555555"
POINTS = {"before": Key("before", VERMILION, "o", "none"), "after": Key("after", BLUE, "s", "none")}
CURVES = {"before": Key("before", VERMILION), "after": Key("after", BLUE, linestyle="--")}
IDEAL = Key("calibrated", GREY, linestyle=":", linewidth=1)
ONE, VOTE = Key("one sample", VERMILION, "o"), Key("majority vote", GREEN, "^")
OFF, SCALED = Key("not an option", GREY, "x", ":"), Key("calibration T", BLUE, linestyle="--")
ACCURACY = Key("accuracy, 95% interval", "#000000", "D", "none")
ACCURACY_AFTER = Key("accuracy after", BLUE, "D", "none")
SURE_BEFORE = Key("confidence before", VERMILION, "o", "none")
SURE_AFTER = Key("confidence after", BLUE, "|", "none")
CELLS_WRITTEN_UP_TO, NAMES_SHOWN_UP_TO = 8, 100
FEWEST_IN_A_POINT = 25
WHOLE_AREA = 450  # in square points, of a marker that holds every question
GUARANTEED = Key("guaranteed", GREY, "D", linestyle="none")
METHOD_STYLES = ((BLUE, "-"), (GREEN, "--"), ("#CC79A7", "-."), (VERMILION, "-."), ("#000000", ":"))
RUNS_SHOWN = 40
RUN_COLORS = (VERMILION, BLUE, GREEN, "#CC79A7", "#E69F00", "#56B4E9", "#000000", GREY)
RUN_KEYS = [Key("", color, marker) for color, marker in zip(RUN_COLORS, "os^DvPX*", strict=True)]
TASK_PLOTS = ("reliability", "histogram", "risk_coverage")
RUN_PLOTS = ("decision", "temperatures")
PLOTTED_UP_TO = 120  # tasks, over all runs; with more, only each run as a whole is drawn
STYLE: Any = ["default", {"text.hinting": "no_hinting"}]  # hinting is slow


class NothingToDraw(LlmcalError):
    """The report lacks what a plot shows."""


def reliability(entry: Entry) -> list[Panel]:
    panels = []
    for name, stage in _stages(entry).items():
        key = replace(POINTS[name], label=f"{name}, sized by count")
        frame, start = Frame("confidence", "accuracy", (key, IDEAL)), name
        if name == "after" and (found := entry.default):
            fitted = found.calibration_temperature if entry.task else None  # each task has its own
            start = f"after T = {fitted:.2f}" if fitted else f"after {found.method}"
        subtitle = f"{start}: ECE {stage['ece']:.3f}, floor {stage['ece_floor']:.3f}"
        panels.append(Panel(frame, entry.title, subtitle, partial(_draw_bins, stage["bins"], POINTS[name])))
    return panels


def _draw_bins(bins: Bins, key: Key, axes: Axes) -> None:
    """A point's area is its share of the questions."""
    count, confidence, accuracy = _merged(bins)
    axes.plot([0, 1], [0, 1], **IDEAL.style)
    intervals = wilson(accuracy * count, count)
    axes.plot(*_uprights(confidence, intervals), color=key.color, linewidth=0.9, alpha=0.5)
    areas = np.maximum(WHOLE_AREA * count / count.sum(), 6)
    axes.scatter(
        confidence, accuracy, areas, key.color, marker=key.marker, linewidths=0, clip_on=False, zorder=3
    )


def _merged(bins: Bins) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A thin bin's accuracy is mostly noise, so it is drawn together with its neighbours."""
    count = np.array(bins["count"])
    fewest = min(FEWEST_IN_A_POINT, count.sum() / 4)
    starts = [0]  # the first bin of each point
    for place in range(1, len(count)):
        if count[starts[-1] : place].sum() >= fewest and count[place:].sum() >= fewest:
            starts.append(place)
    totals = np.add.reduceat(count, starts)
    confidence = np.add.reduceat(count * bins["confidence"], starts) / totals
    accuracy = np.add.reduceat(count * bins["accuracy"], starts) / totals
    return totals, confidence, accuracy


def _uprights(x: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One broken line that makes a vertical stroke between each pair of ends (m, 2)."""
    return x.repeat(3), np.column_stack([ends, np.full(len(x), np.nan)]).ravel()


def histogram(entry: Entry) -> list[Panel]:
    counts = {name: np.array(stage["histogram"]) for name, stage in _stages(entry).items()}
    shares = {name: values / values.sum() for name, values in counts.items()}

    def draw(axes: Axes) -> None:
        for name, values in shares.items():
            x, y = np.linspace(0, 1, len(values) + 1).repeat(2), np.pad(values.repeat(2), 1)
            axes.fill(x, y, color=CURVES[name].color, alpha=0.12, linewidth=0)
            axes.plot(x, y, clip_on=False, **CURVES[name].style)

    top = _ceiling(max(values.max() for values in shares.values()))
    frame = Frame("confidence", "share of questions", tuple(CURVES[name] for name in shares), top=top)
    return [Panel(frame, entry.title, "how sure the model is", draw)]


def risk_coverage(entry: Entry) -> list[Panel]:
    curves = {name: stage["risk_coverage"] for name, stage in _stages(entry).items()}

    def draw(axes: Axes) -> None:
        for name, curve in curves.items():
            key = replace(CURVES[name], marker="o" if len(curve["risk"]) < 10 else "")
            axes.plot(curve["coverage"], curve["risk"], clip_on=False, **key.style)

    top = _ceiling(max(max(curve["risk"]) for curve in curves.values()))
    keys = tuple(CURVES[name] for name in curves)
    frame = Frame("coverage: share answered", "risk: error rate", keys, top=top)
    return [Panel(frame, entry.title, "answering the surest questions first", draw)]


def decision(entry: Entry) -> list[Panel]:
    """It shows only the error rates that somebody might accept."""
    if not (decisions := entry.metrics.get("decisions")):
        raise NothingToDraw("the decision is drawn for a run as a whole, from 30 random questions up")
    keys = {
        method: Key(method, color, linestyle=line)
        for method, (color, line) in zip(decisions, cycle(METHOD_STYLES))
    }

    def draw(axes: Axes) -> None:
        for method, found in decisions.items():
            axes.plot(found["curve"]["risk"], found["curve"]["coverage"], **keys[method].style)
            shares = found.get("offers", found["shares"])
            reached = [(one["max_error"], one["guaranteed"]) for one in shares if one["guaranteed"]]
            if reached:
                marks = replace(GUARANTEED, color=keys[method].color)
                axes.plot(*zip(*reached, strict=True), clip_on=False, **marks.style)

    frame = Frame("error among the answers", "share answered", (*keys.values(), GUARANTEED), max(OFFERED))
    return [Panel(frame, entry.title, "lines: in hindsight", draw)]


def temperatures(entry: Entry) -> list[Panel]:
    task = entry.metrics
    if not task["sampling"]:
        raise NothingToDraw("these scores have no probabilities of options to sample from")
    grid: Sequence[Mapping[str, Any]] = task["sampling"]["grid"]
    taus = [row["sampling_temperature"] for row in grid]
    scale = "symlog" if max(taus) > 5 else "linear"  # a large T would squeeze the rest of the grid

    def panel(ylabel: str, subtitle: str, columns: dict[Key, str], scaled: float | None) -> Panel:
        lines = {key: [row[name] for row in grid] for key, name in columns.items()}
        lines[SCALED] = [scaled] * len(grid)
        lines = {key: values for key, values in lines.items() if None not in values}

        def draw(axes: Axes) -> None:
            for key, values in lines.items():
                axes.plot(taus, values, clip_on=False, **key.style)

        top = _ceiling(max(map(max, lines.values())))
        frame = Frame("sampling temperature τ (0 is greedy)", ylabel, tuple(lines), max(taus), top, scale)
        return Panel(frame, entry.title, subtitle, draw)

    rates = {ONE: "accuracy", VOTE: "vote_accuracy", OFF: "off_option"}
    ece_after = entry.scaled.after["ece"] if entry.scaled else None
    return [
        panel("accuracy, or share", "τ changes the answers; T does not", rates, task["accuracy"]),
        panel("ECE", "each one taken as confidence", {ONE: "ece", VOTE: "vote_ece"}, ece_after),
    ]


def transfer(run: Run, ax: Any) -> Figure:
    """Tasks are sorted by their T, so that those that can share one form a block."""
    if not run["transfer"]:
        raise NothingToDraw("the transfer matrix takes two or more tasks with a T")
    names = run["transfer"]["tasks"]
    fitted = np.array([run["tasks"][name]["calibration_temperature"] for name in names])
    order = np.argsort(fitted, kind="stable")
    change = np.array(run["transfer"]["nll_change"])[np.ix_(order, order)]
    labels = [shortened(names[i], 34) for i in order]
    written, named = len(names) <= CELLS_WRITTEN_UP_TO, len(names) <= NAMES_SHOWN_UP_TO
    side = 0.55 * max(len(names), 4) if written else min(max(4.4, 0.135 * len(names)), 13.5)
    size = 9 if len(names) < 25 else 7.5
    margin = 0.5 + (max(map(len, labels)) * size / 118 if named else 0)  # inches
    width, height = margin + side + 1.8, margin + side + 0.15
    figure = ax.figure if ax else ShownFigure((width, height), DPI)
    axes = ax or figure.add_axes(((margin + 0.5) / width, margin / height, side / width, side / height))
    reach = max(np.quantile(np.abs(change), 0.98), 0.01)
    image = axes.imshow(change, cmap="RdBu_r", vmin=-reach, vmax=reach, interpolation="nearest")
    bar = axes.inset_axes((1 + 0.15 / side, 0, 0.15 / side, 1))
    figure.colorbar(image, bar, extend="both", label="change in NLL (red: worse)")
    shown = range(len(names) if named else 0)
    rows = [f"{labels[i]} ({fitted[order[i]]:.2f})" for i in shown]
    axes.set_yticks(shown, rows, size=size, parse_math=False)
    axes.set_xticks(shown, labels[: len(shown)], size=size, parse_math=False, rotation=90)
    axes.set(xlabel="judged on", ylabel="fitted on (its T)")
    if written:
        for (row, column), value in np.ndenumerate(change):
            color = "white" if abs(value) > 0.6 * reach else "black"
            axes.text(column, row, f"{value:+z.2f}", ha="center", va="center", size=9, color=color)
    return figure


def compared_runs(report: Content, ax: Any) -> Figure:
    """The most accurate run is at the top."""
    lines = {}
    for entry in ranked(report)[:RUNS_SHOWN]:
        found = entry.scaled or entry.default
        lines[entry.label] = {**entry.metrics, "after": found.after if found else None}
    return _accuracy_and_confidence(lines, ax)


def slices(run: Run, ax: Any) -> Figure:
    columns = run["pooled"].get("slices", {}).items()
    lines = [(f"{column}: {name}", group) for column, groups in columns for name, group in groups.items()]
    if not lines:
        raise NothingToDraw("this report has no slices: name a column with --by")
    return _accuracy_and_confidence(dict(lines[:PLOTTED_UP_TO]), ax)


def _accuracy_and_confidence(named: Mapping[str, Mapping[str, Any]], ax: Any) -> Figure:
    """A line for each run or group, with its accuracy beside its confidence before calibration and after."""
    names, lines = [shortened(name, 44) for name in named], named.values()
    margin, height = 0.3 + max(map(len, names)) * 0.068, 1.15 + 0.3 * len(lines)  # inches
    width = margin + 3.6
    figure = ax.figure if ax else ShownFigure((width, height), DPI)
    axes = ax or figure.add_axes((margin / width, 0.95 / height, 3.4 / width, (height - 1.05) / height))
    places = np.arange(len(lines))
    y, x = _uprights(places, np.array([line["accuracy_interval"] for line in lines]))
    axes.plot(x, y, color=ACCURACY.color, linewidth=1.2)
    series: dict[Key, list[Any]] = {
        ACCURACY: [line["accuracy"] for line in lines],
        SURE_BEFORE: [line["before"]["confidence"] for line in lines],
        SURE_AFTER: [line["after"]["confidence"] if line["after"] else None for line in lines],
    }
    # Where the calibrator changes answers, its confidence must stand beside its own accuracy.
    if any(line.get("accuracy_after") not in (None, line["accuracy"]) for line in lines):
        series[ACCURACY_AFTER] = [line["accuracy_after"] for line in lines]
    for key, values in series.items():
        style: dict[str, Any] = key.style | {"markersize": 11 if key is SURE_AFTER else 5}
        axes.plot(values, places, clip_on=False, **style)
    axes.set(xlim=(0, 1), ylim=(len(lines) - 0.5, -0.5))
    axes.set_yticks(places, names, size=8.5, parse_math=False)
    axes.tick_params(axis="x", labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")
    (ax or figure).legend(loc="lower right", ncols=2, fontsize=8.5, frameon=False)
    return figure


def overlay(report: Content, ax: Any) -> Figure:
    """The reliability curves of the most accurate runs, before calibration and after it."""
    figure, (left, right) = _two_panels(ax, [entry.label for entry in ranked(report)])
    for entry, key in zip(ranked(report), RUN_KEYS, strict=False):
        left.plot(*_merged(entry.metrics["before"]["bins"])[1:], clip_on=False, **key.style)
        if found := entry.scaled or entry.default:
            right.plot(*_merged(found.after["bins"])[1:], clip_on=False, **key.style)
    for axes, when in ((left, "before"), (right, "after")):
        axes.plot([0, 1], [0, 1], **IDEAL.style)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=f"confidence {when} calibration", ylabel="accuracy")
    return figure


def sweep(report: Content, ax: Any) -> Figure:
    """ECE and T against the shots, or else the first setting that varies. The others each get a line."""
    if not (settings := varied(report)):
        raise NothingToDraw("this plot takes runs that differ in model, shots, style, chat or instruction")
    varying = list(next(iter(settings.values())))
    axis = "shots" if "shots" in varying else varying[0]
    places = list(dict.fromkeys(one[axis] for one in settings.values()))
    if axis == "shots":
        places.sort(key=lambda text: (len(text), text))  # "2-shot" comes before "10-shot"
    lines: dict[str, np.ndarray] = {}  # each (places, 3): ECE before, ECE after, and T
    for entry in overall(report):
        others, found = dict(settings[entry.run]), entry.scaled or entry.default
        place = places.index(others.pop(axis))
        line = lines.setdefault(", ".join(others.values()), np.full((len(places), 3), np.nan))
        after = found.after["ece"] if found else None
        line[place] = entry.metrics["before"]["ece"], after, entry.calibration_temperature
    figure, (left, right) = _two_panels(ax, list(lines))
    for line, key in zip(lines.values(), RUN_KEYS, strict=False):
        left.plot(line[:, 0], **key.style)
        left.plot(line[:, 1], markerfacecolor="white", **replace(key, linestyle="--").style)
        right.plot(line[:, 2], **key.style)
    left.set(ylabel="ECE before (dashed: after)", ylim=(0, None))
    right.axhline(1, **IDEAL.style)
    right.set(ylabel="calibration temperature T", ylim=(0, None))
    for axes in (left, right):
        tilt: dict[str, Any] = {"rotation": 25, "ha": "right"} if len("".join(places)) > 30 else {}
        axes.set_xticks(range(len(places)), [shortened(one, 30) for one in places], parse_math=False, **tilt)
    return figure


def _two_panels(ax: Any, names: list[str]) -> tuple[Figure, list[Axes]]:
    """With a legend that gives each name the next of `RUN_KEYS`, and says so if those are too few."""
    shown = [shortened(name, 44) for name in names[: len(RUN_KEYS)]]
    if ax is None:
        ax = ShownFigure((6.5, 2.7 + 0.1 * len(shown)), DPI, layout="constrained").subplots(1, 2)
    both = list(np.ravel(ax))
    if len(both) != 2:
        raise LlmcalError("this plot has 2 panels: give as many axes")
    for axes in both:
        axes.spines[["top", "right"]].set_visible(False)
    figure = both[0].figure
    if any(names):
        title = f"the first {len(shown)} of {len(names)}" if len(names) > len(shown) else None
        lines = [Line2D([], [], **key.style) for key in RUN_KEYS[: len(shown)]]
        legend = figure.legend(lines, shown, loc="outside lower center", ncols=2, frameon=False, title=title)
        for text in legend.get_texts():
            text.set(parse_math=False, size=9)
    return figure, both


# The plots by their names: those made of panels, which show one entry, and then whole figures.
PANELS = {plot.__name__: plot for plot in (reliability, histogram, risk_coverage, decision, temperatures)}
OF_A_RUN = {"transfer": transfer, "slices": slices}
OF_RUNS = {"runs": compared_runs, "overlay": overlay, "sweep": sweep}
KINDS = [*PANELS, *OF_A_RUN, *OF_RUNS]
FILE_NAME = re.compile(rf"(.+\.)?({'|'.join(KINDS)})\.(png|pdf|svg)")
DESCRIPTIONS = {  # for readers who cannot see a figure
    "transfer": "the change in NLL when the T of one task is used on another",
    "slices": "each group's accuracy beside its confidence",
    "runs": "each run's accuracy beside its confidence",
    "overlay": "the runs' reliability curves, before and after calibration",
    "sweep": "ECE and T against the settings that vary",
}


def _stages(entry: Entry) -> dict[str, Stage]:
    after = {"after": entry.default.after} if entry.default else {}
    return {"before": entry.before} | after


def _ceiling(highest: float) -> float:
    return next((top for top in (0.1, 0.25, 0.5) if highest <= top), 1.0)


@dataclass(frozen=True)
class Picture:
    source: str
    description: str
    width: int
    height: int


class Gallery:
    """Plots as files in one format, and as pictures for the page."""

    def __init__(self, form: str) -> None:
        self.form, self._painter = form, canvas.Painter()
        self.files: dict[Path, bytes] = {}  # by their place in plots/
        self._pictures: dict[tuple[str, str | None, str], list[Picture]] = {}  # by run, task and kind

    def of(self, entry: Entry, kinds: Sequence[str] = TASK_PLOTS) -> list[Picture]:
        return [one for kind in kinds for one in self._pictures.get((entry.run, entry.task, kind), [])]

    def of_run(self, run: str, kind: str) -> list[Picture]:
        return self._pictures.get((run, None, kind), [])

    def add_panels(self, entry: Entry, kind: str) -> None:
        """The file has the panels side by side. The page has them singly, so that a phone can stack them."""
        panels = PANELS[kind](entry)
        whole = canvas.side_by_side([self._painter.paint(panel) for panel in panels])
        drawn = [task for run, task, other in self._pictures if task and (run, kind) == (entry.run, other)]
        name = kind if entry.task is None else f"{file_stem(entry.task, drawn)}.{kind}"
        content = (
            canvas.png(whole) if self.form == "png" else canvas.saved(canvas.to_figure(panels), self.form)
        )
        self.files[Path(file_stem(entry.run), f"{name}.{self.form}")] = content
        # The page writes the title, as a browser knows every script.
        width, top = whole.width // len(panels), round(whole.height * canvas.TITLE_SHARE)
        pictures = self._pictures[entry.run, entry.task, kind] = []
        for place, panel in enumerate(panels):
            image = whole.crop((place * width, top, (place + 1) * width, whole.height))
            pictures.append(_picture(image, f"{kind.replace('_', ' ')} of {panel.title}, {panel.subtitle}"))

    def add_figure(self, run: str, kind: str, figure: Figure) -> None:
        image = canvas.side_by_side([canvas.pixels(figure)])
        content = canvas.png(image) if self.form == "png" else canvas.saved(figure, self.form)
        self.files[Path(file_stem(run), f"{kind}.{self.form}")] = content
        self._pictures[run, None, kind] = [_picture(image, DESCRIPTIONS[kind])]


def draw_all(report: Content, form: str) -> Gallery:
    """Draws every plot that the report has. Nothing is written here."""
    gallery = Gallery(form)
    every_task = sum(len(run["tasks"]) for run in runs(report).values()) <= PLOTTED_UP_TO
    drawn = entries(report) if every_task else overall(report)
    wanted = [*product(drawn, TASK_PLOTS), *product(overall(report), RUN_PLOTS)]
    with _quietly():
        for entry, kind in wanted:
            with suppress(NothingToDraw):
                gallery.add_panels(entry, kind)
        for (name, run), kind in product(runs(report).items(), OF_A_RUN):
            with suppress(NothingToDraw):
                gallery.add_figure(name, kind, OF_A_RUN[kind](run, None))
        if "runs" in report:
            for kind, plot in OF_RUNS.items():
                with suppress(NothingToDraw):
                    gallery.add_figure("", kind, plot(report, None))
    return gallery


def reliability_pictures(entry: Entry) -> list[Picture]:
    gallery = Gallery("png")
    with _quietly():
        gallery.add_panels(entry, "reliability")
    return gallery.of(entry)


@contextmanager
def _quietly() -> Iterator[None]:
    with style.context(STYLE), warnings.catch_warnings():
        # A name in a script that the font lacks is still given in full by the page's own text.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _picture(image: Image, description: str) -> Picture:
    return Picture(f"data:image/png;base64,{b64encode(canvas.png(image)).decode()}", description, *image.size)
