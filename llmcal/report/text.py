"""Tables and paragraphs as text: for a terminal, Markdown and HTML. Users' text stays text in each."""

import re
import textwrap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from jinja2 import Environment, PackageLoader, StrictUndefined
from tabulate import SEPARATING_LINE, tabulate

from llmcal.errors import printable

MISSING = "-"
WIDTH = 100
NARROWEST_WORDS = 12  # a column of words is never wrapped to less
NARROW_PROSE = 19  # phrases wrap to this width before any name is shortened


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""
    is_number: bool = True
    value: float | None = None  # to sort by

    def with_interval(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text


Table = list[dict[str, Cell]]  # rows, by heading


def words(text: str) -> Cell:
    return Cell(text, is_number=False)


def number(value: float | None, interval: Sequence[float] | None = None, form: str = "z.3f") -> Cell:
    if value is None:
        return Cell(MISSING)
    ends = [format(end, form).replace("inf", "∞") for end in interval or ()]
    signed = any(end[0] in "+-" for end in ends)
    return Cell(format(value, form), (" to " if signed else "–").join(ends), value=value)


def count(value: int) -> Cell:
    return number(value, form=",")


def share(value: float | None) -> Cell:
    return number(value, form=".0%")


def without(table: Table, headings: Collection[str]) -> Table:
    return [{heading: cell for heading, cell in row.items() if heading not in headings} for row in table]


def paragraphs(lines: Iterable[str]) -> str:
    return "\n".join(
        textwrap.fill(printable(line), WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for line in lines
        if line
    )


def terminal(table: Table, intervals: bool = False) -> str:
    """Phrases wrap, and then names are shortened, until the table fits. An empty table gives no text."""
    if not table:
        return ""
    rows = [[printable(c.with_interval() if intervals else c.text) for c in row.values()] for row in table]
    # Headings are given as two plain rows, because tabulate's own would pad a wide table past the width.
    first_words, _, last_words = zip(*(heading.rpartition(" ") for heading in table[0]), strict=True)
    headings = [row for row in (first_words, last_words) if any(row)]
    widths = [max(map(len, column)) for column in zip(*headings, *rows, strict=True)]
    columns = list(zip(*rows, strict=True))
    wordy = [place for place, cell in enumerate(table[0].values()) if not cell.is_number]
    longest_words = [max(map(len, " ".join(column).split(" "))) for column in columns]
    while wordy and sum(widths) + 2 * (len(widths) - 1) > WIDTH:
        can_wrap = [place for place in wordy if widths[place] > max(longest_words[place], NARROW_PROSE)]
        widest = max(can_wrap or wordy, key=widths.__getitem__)
        if widths[widest] <= NARROWEST_WORDS:
            break
        widths[widest] -= 1
    lines: list[tuple[str, ...]] = []
    for row in zip(*map(_with_short_names, columns, widths), strict=True):
        lines += zip_longest(*map(wrapped, row, widths), fillvalue="")
    return tabulate([*headings, SEPARATING_LINE, *lines], colalign=_alignment(table), disable_numparse=True)


def shortened(text: str, most: int) -> str:
    return printable(text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}")


def _with_short_names(column: Sequence[str], width: int) -> Sequence[str]:
    """A name that wraps would read as two rows, so it loses its middle, unless two would then look alike."""
    short = [text if " " in text else shortened(text, width) for text in column]
    return short if len(set(short)) == len(set(column)) else column


def wrapped(text: str, width: int) -> list[str]:
    """Lines break at a space or after an underscore, and within a word only if it is too long."""
    up_to_a_break = rf".{{1,{width}}}(?:(?<=_)| |$)"
    return [line.rstrip() for line in re.findall(rf"{up_to_a_break}|.{{{width}}}", text)] or [""]


def _alignment(table: Table) -> list[str]:
    return ["right" if cell.is_number else "left" for cell in table[0].values()]


def markdown_table(table: Table) -> str:
    rows = [[markdown_text(cell.with_interval()) for cell in row.values()] for row in table]
    headings = list(map(markdown_text, table[0]))
    return tabulate(rows, headings, "pipe", colalign=_alignment(table), disable_numparse=True)


def markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis.
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def render(name: str, **values: object) -> str:
    """Fills one of the HTML templates."""
    templates = Environment(
        loader=PackageLoader("llmcal.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(name).render(values)
