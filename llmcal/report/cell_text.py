"""Tables as text, which the terminal, Markdown, LaTeX and the page share."""

from collections.abc import Sequence
from dataclasses import dataclass

MISSING = "-"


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
