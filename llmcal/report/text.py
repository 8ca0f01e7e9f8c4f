"""The report for a terminal, and as Markdown."""

import re
import textwrap
from collections.abc import Iterable

from tabulate import SEPARATING_LINE, tabulate

from llmcal.report import advice, tables
from llmcal.report.content import Json, entries, overall, runs
from llmcal.report.tables import Table

WIDTH = 110
COMPARED_SINGLY = 3  # with more tasks, the terminal compares the temperatures on all of them pooled


def printable(text: str) -> str:
    """Users' text, less the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def terminal(table: Table, intervals: bool = False) -> str:
    rows = [[printable(_shown(cell, intervals)) for cell in row.values()] for row in table]
    # Headings take two rows and no padding, which keeps a wide table within a terminal.
    headings = list(zip(*(heading.rpartition(" ")[::2] for heading in table[0]), strict=True))
    rows = [*(list(row) for row in headings if any(row)), SEPARATING_LINE, *rows]
    return tabulate(rows, colalign=_alignment(table), disable_numparse=True)


def markdown(report: Json) -> str:
    def rendered(table: Table) -> str:
        rows = [[_escaped(_shown(cell, True)) for cell in row.values()] for row in table]
        return tabulate(rows, list(table[0]), "pipe", colalign=_alignment(table), disable_numparse=True)

    parts = [rendered(tables.summary(report))]
    if pairs := tables.paired(report):
        parts += [_escaped(paired_caption(report)), rendered(pairs)]
    return "\n\n".join(parts) + "\n"


def summary(report: Json) -> str:
    parts = [terminal(tables.summary(report))]
    for entry, run in zip(overall(report), runs(report).values(), strict=True):
        lines = [f"{entry.title}. {entry.figures['verdict_text']}", *advice.scaling(entry)]
        parts.append(paragraphs([*lines, *advice.tally(run), *advice.transfer(run)]))
    if "paired" in report:
        pairs = tables.paired(report)
        parts += [paragraphs([paired_caption(report)]), terminal(pairs, intervals=True) if pairs else ""]
    remarks = [
        f"{kind}: {entry.title}: {remark}"
        for kind, key in (("note", "notes"), ("warning", "warnings"))
        for entry in entries(report)
        for remark in entry.figures[key]
    ]
    return "\n\n".join(filter(None, [*parts, paragraphs(remarks)]))


def comparison(report: Json) -> str:
    parts = []
    for entry in entries(report):
        seen = tables.observed(entry)
        if seen or entry.task is None or len(report["tasks"]) <= COMPARED_SINGLY:
            parts += [
                printable(f"{entry.title} (n = {entry.figures['n']:,})"),
                terminal(tables.temperatures(entry)),
            ]
            parts += [paragraphs([advice.drawn(entry)]), terminal(seen, intervals=True)] if seen else []
    (whole,) = overall(report)
    warnings = [
        f"warning: {e.title}: {warning}" for e in entries(report) for warning in e.figures["warnings"]
    ]
    closing = [f"In plain words, for {whole.title}:", *(f"- {line}" for line in advice.temperatures(whole))]
    return "\n\n".join(filter(None, [*parts, paragraphs(warnings), paragraphs(closing)]))


def paired_caption(report: Json) -> str:
    first = next(iter(report["runs"]))
    if not any(report["paired"].values()):
        return f"No run shares a question with {first}, so nothing is paired."
    return f"Each run less {first}, on the questions that they share, with paired 95% intervals."


def _shown(cell: tables.Cell, intervals: bool) -> str:
    return f"{cell.text} ({cell.interval})" if intervals and cell.interval else cell.text


def _alignment(table: Table) -> list[str]:
    return ["right" if cell.is_number else "left" for cell in table[0].values()]


def _escaped(text: str) -> str:
    # An underscore inside a word is no emphasis.
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def paragraphs(lines: Iterable[str]) -> str:
    return "\n".join(
        textwrap.fill(printable(line), WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for line in lines
    )
