"""Square panels, as a matplotlib figure or, many times faster, straight to pixels."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from llmcal.errors import LlmcalError
from llmcal.report.text import shortened

INCHES, DPI = 3.6, 150
BOX = 0.16, 0.235, 0.8, 0.64  # the axes within a panel: left, bottom, width, height
TITLE_CHARACTERS = 40
TITLE_SHARE = 0.055  # of a panel's height, above its subtitle


@dataclass(frozen=True)
class Key:
    """A line of a legend."""

    label: str
    color: str
    marker: str = ""
    linestyle: str = "-"
    linewidth: float = 1.6

    @property
    def style(self) -> dict[str, Any]:
        return {**vars(self), "markersize": 4.5, "solid_capstyle": "butt"}


@dataclass(frozen=True)
class Frame:
    """The part of a panel that is the same for many tasks."""

    xlabel: str
    ylabel: str
    keys: tuple[Key, ...]
    right: float = 1.0
    top: float = 1.0
    xscale: str = "linear"


@dataclass(frozen=True)
class Panel:
    frame: Frame
    title: str
    subtitle: str
    draw: Callable[[Axes], None]


class ShownFigure(Figure):
    """A notebook displays it without pyplot, and its PDFs have no Type 3 fonts, which publishers refuse."""

    savefig = rc_context({"pdf.fonttype": 42, "ps.fonttype": 42})(Figure.savefig)

    def _repr_png_(self) -> bytes:
        return saved(self, "png", dpi=100)


def saved(figure: Figure, form: str, dpi: int = DPI) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=form, dpi=dpi)
    return buffer.getvalue()


def to_figure(panels: Sequence[Panel]) -> Figure:
    figure, all_axes = _framed([panel.frame for panel in panels])
    for axes, panel in zip(all_axes, panels, strict=True):
        _fill(axes, panel)
    return figure


def on_axes(panels: Sequence[Panel], given: Any) -> Figure:
    """On the user's axes. Panels that share their scales may share one."""
    all_axes = list(np.ravel(given))
    if len(all_axes) == 1 and len({panel.frame.ylabel for panel in panels}) == 1:
        keys = dict.fromkeys(key for panel in panels for key in panel.frame.keys)
        _frame(all_axes[0], replace(panels[0].frame, keys=tuple(keys)))
        for panel in panels:
            panel.draw(all_axes[0])
        all_axes[0].set_title("\n".join(panel.subtitle for panel in panels), size=9, parse_math=False)
    elif len(all_axes) == len(panels):
        for axes, panel in zip(all_axes, panels, strict=True):
            _frame(axes, panel.frame)
            _fill(axes, panel)
    else:
        raise LlmcalError(f"this plot has {len(panels)} panel(s): give as many axes")
    return all_axes[0].figure


def pixels(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return _image(canvas)


def side_by_side(images: Sequence[Image.Image]) -> Image.Image:
    """With a palette, which makes a PNG several times smaller."""
    whole = Image.new("RGB", (sum(image.width for image in images), images[0].height))
    for place, image in enumerate(images):
        whole.paste(image, (place * image.width, 0))
    return whole.quantize(method=Image.Quantize.FASTOCTREE)


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=4)
    return buffer.getvalue()


def _image(canvas: FigureCanvasAgg) -> Image.Image:
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


class Painter:
    """Ticks and legends are most of a small plot's cost, so each frame is drawn once and kept."""

    def __init__(self) -> None:
        self._frames: dict[Frame, tuple[FigureCanvasAgg, Axes, Any]] = {}

    def paint(self, panel: Panel) -> Image.Image:
        if panel.frame not in self._frames:
            figure, (axes,) = _framed([panel.frame])
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            self._frames[panel.frame] = canvas, axes, canvas.copy_from_bbox(figure.bbox)
        canvas, axes, background = self._frames[panel.frame]
        canvas.restore_region(background)
        framing = set(axes.get_children())
        _fill(axes, panel)
        added = [artist for artist in axes.get_children() if artist not in framing]
        for artist in sorted(added, key=lambda artist: artist.get_zorder()):
            axes.draw_artist(artist)
            artist.remove()
        return _image(canvas)


def _framed(frames: Sequence[Frame]) -> tuple[Figure, list[Axes]]:
    figure = ShownFigure((INCHES * len(frames), INCHES), DPI)
    left, bottom, width, height = BOX
    for place, frame in enumerate(frames):
        _frame(figure.add_axes(((place + left) / len(frames), bottom, width / len(frames), height)), frame)
    return figure, figure.axes


def _frame(axes: Axes, frame: Frame) -> None:
    axes.set(
        xscale=frame.xscale,
        xlim=(0, frame.right),
        ylim=(0, frame.top),
        xlabel=frame.xlabel,
        ylabel=frame.ylabel,
    )
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(
        handles=[Line2D([], [], **key.style) for key in frame.keys],
        loc="upper center",
        bbox_to_anchor=(0.42, -0.2),
        ncols=2 if len(frame.keys) <= 4 else 3,  # there is room for two rows
        fontsize=8.5,
        frameon=False,
        columnspacing=1,
        borderpad=0,
        labelspacing=0.25,
    )


def _fill(axes: Axes, panel: Panel) -> None:
    panel.draw(axes)
    place: dict[str, Any] = {"transform": axes.transAxes, "ha": "center", "parse_math": False}
    axes.text(0.42, 1.125, shortened(panel.title, TITLE_CHARACTERS), size=10, **place)
    axes.text(0.42, 1.05, panel.subtitle, size=9, color="0.3", **place)
