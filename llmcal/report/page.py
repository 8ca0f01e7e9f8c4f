"""Draw every plot into its file, and put it all in one HTML page that needs nothing else."""

import warnings
from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import style
from PIL.Image import Image

from llmcal.record.files import file_stem, write_whole
from llmcal.report import advice, canvas, content, plots, tables, text
from llmcal.report.content import Entry, Json

TASK_PLOTS = ("reliability", "histogram", "risk_coverage")
UNFOLDED_UP_TO = 4  # tasks
STYLE: Any = ["default", {"text.hinting": "no_hinting"}]  # hinting is slow


@dataclass(frozen=True)
class Picture:
    source: str
    description: str
    width: int
    height: int


class _Gallery:
    def __init__(self, folder: Path) -> None:
        self.folder, self.painter = folder, canvas.Painter()
        # Those of an earlier report may show tasks, or a model, that this one lacks.
        for kind in TASK_PLOTS:
            for stale in folder.glob(f"*.{kind}.png"):
                stale.unlink()

    def plot(self, entry: Entry, kind: str) -> list[Picture]:
        """The file has the panels side by side. The page has them singly, so that a phone can stack them."""
        panels = plots.PANELS[kind](entry)
        descriptions = [f"{kind.replace('_', ' ')} of {panel.title}, {panel.subtitle}" for panel in panels]
        return self._store(entry, kind, [self.painter.paint(panel) for panel in panels], descriptions)

    def transfer(self, name: str, run: Json) -> list[Picture]:
        description = "the change in NLL when the T of one task is used on another"
        return self._store(
            Entry(name, None, {}), "transfer", [canvas.pixels(plots.transfer(run))], [description]
        )

    def _store(self, entry: Entry, kind: str, images: list[Image], descriptions: list[str]) -> list[Picture]:
        name = f"{kind}.png" if entry.task is None else f"{file_stem(entry.task)}.{kind}.png"
        whole, (width, height) = canvas.side_by_side(images), images[0].size
        write_whole(self.folder / file_stem(entry.run) / name, data := canvas.png(whole))
        pictures = []
        for place, description in enumerate(descriptions):
            if len(images) > 1:
                data = canvas.png(whole.crop((place * width, 0, (place + 1) * width, height)))
            pictures.append(
                Picture(f"data:image/png;base64,{b64encode(data).decode()}", description, width, height)
            )
        return pictures


def write_page(report: Json, folder: Path) -> None:
    by_task: dict[str | None, list[Entry]] = {}
    for entry in content.entries(report):
        by_task.setdefault(entry.task, []).append(entry)
    templates = Environment(
        loader=PackageLoader("llmcal.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    runs = content.runs(report)
    with style.context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's own text has the name in full
        page = templates.get_template("page.html").render(
            report=report,
            runs=list(zip(content.overall(report), runs.values(), strict=True)),
            models=dict.fromkeys(
                s["model"] for r in runs.values() for s in r["provenance"].values() if s["model"]
            ),
            entries=list(content.entries(report)),
            by_task=by_task,
            anchors={task: f"task-{number}" for number, task in enumerate(by_task)},
            unfolded=len(by_task) <= UNFOLDED_UP_TO,
            task_plots=TASK_PLOTS,
            gallery=_Gallery(folder / "plots"),
            tables=tables,
            advice=advice,
            paired_caption=text.paired_caption,
        )
    write_whole(folder / "report.html", page)
