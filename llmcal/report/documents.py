"""A whole report in each of its forms: for a terminal, a notebook, Markdown, LaTeX and a web page."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from hashlib import sha256
from importlib.resources import files
from typing import TYPE_CHECKING

from llmcal.calibration.recipes import STEPS
from llmcal.errors import printable
from llmcal.evaluation.schema import Content, Entry, entries, overall, runs, task_names
from llmcal.report import slices, summary, tables
from llmcal.report.latex import latex_table
from llmcal.report.text import Table, markdown_table, markdown_text, paragraphs, render, terminal, without

if TYPE_CHECKING:  # matplotlib is slow to import, and printing does without it
    from llmcal.report.plots import Gallery, Picture

COMPARED_SINGLY = 3  # with more tasks, the terminal compares the temperatures on all of them pooled
PAIRS_SHOWN, NOTES_SHOWN = 24, 20  # in a terminal
ROWS_IN_A_NOTEBOOK = 20
FRAGMENTS = {  # the tables of report.md and report.tex, by their file in tables/, with a title and a caption
    "ranking": ("The runs, ranked", "Runs by accuracy. The 95% intervals allow for every pair of runs."),
    "runs_by_tasks": ("Accuracy by task", "Accuracy, with ECE before and after calibration."),
    "tasks": ("Tasks", "Each task, with 95% intervals. Metrics after calibration are out of sample."),
    "paired": ("Paired differences", ""),
    "paired_by_task": ("Paired differences by task", ""),
    "methods": ("Methods compared", "Calibration methods, out of sample, with 95% intervals."),
    "method_tests": ("Method against method", "Paired differences, with 95% intervals. Below 0 is better."),
    "temperatures": ("The two temperatures", "Sampling at each τ, beside the calibration temperature T."),
}
NOT_IN_A_TERMINAL = ("ECE floor", "NLL before", "NLL after", "Brier before", "Brier after")
NOT_IN_LATEX = ("kind", "lead over the next")  # a paper has no room for these columns
NOT_IN_DETAILS = ("task", "run", "Brier before", "Brier after", "verdict before")  # the page has these nearby
LISTED = ("n", "accuracy", "T", "ECE before", "ECE after")  # beside each task's small plot, on the page


def for_terminal(report: Content) -> str:
    """All but the next step, which comes last, after whatever a command has to add."""
    opening = summary.summarize(report)
    parts = [
        paragraphs(opening.sentences),
        f"{opening.mend.purpose}\n    {printable(opening.mend.command)}" if opening.mend else "",
        terminal(tables.ranking(report), intervals=True),
        terminal(without(tables.tasks(report), NOT_IN_A_TERMINAL)),
    ]
    for entry in overall(report):
        run = entry.run_content
        lines = [f"{entry.title}. {entry.metrics['verdict_text']}", *summary.stopping(run)]
        if "runs" not in report:
            lines += summary.asking(entry) + summary.tally(run) + summary.transfer(run)
        parts += [paragraphs(lines), terminal(tables.signals(entry), intervals=True)]
        parts += [terminal(without(table, NOT_IN_A_TERMINAL)) for table in slices.tables(entry)]
    pairs = tables.paired(report, by_task=len(tables.paired(report)) <= PAIRS_SHOWN)
    if "paired" in report and len(pairs) <= PAIRS_SHOWN:
        pairs = without(pairs, [*NOT_IN_A_TERMINAL, "ECE after"])
        parts += [paragraphs([summary.pairing(report)]), terminal(pairs, intervals=True)]
    for entry in overall(report):
        if any(method.get("is_own") for method in entry.methods.values()):
            parts += [paragraphs([entry.label]), terminal(tables.method_tests(entry), intervals=True)]
    notes = [f"note: {entry.title}: {note}" for entry in entries(report) for note in entry.metrics["notes"]]
    if len(notes) > NOTES_SHOWN:
        notes[NOTES_SHOWN:] = [f"and {len(notes) - NOTES_SHOWN} more notes, which the page has"]
    return "\n\n".join(filter(None, [*parts, paragraphs(notes + _warnings(report))]))


def _warnings(report: Content, opening: str = "warning: ") -> list[str]:
    failures = [f"{name} failed: {cause}" for name, cause in report.get("failures", {}).items()]
    others = [f"{entry.title}: {text}" for entry in entries(report) for text in entry.metrics["warnings"]]
    return [opening + text for text in failures + others]


def comparison(report: Content) -> str:
    """What `llmcal compare` prints."""
    (whole,) = overall(report)
    parts = [paragraphs(summary.TWO_TEMPERATURES)]
    for entry in entries(report):
        observed = tables.observed(entry)
        if observed or entry.task is None or len(task_names(report)) <= COMPARED_SINGLY:
            parts.append(paragraphs([f"{entry.title} ({entry.metrics['n']:,} questions)"]))
            parts.append(terminal(tables.temperatures(entry)))
            parts.append(terminal(tables.real_votes(entry), intervals=True))
            parts += [paragraphs(summary.real_samples(entry)), terminal(observed, intervals=True)]
    closing = [f"In plain words, for {whole.title}:", *(f"- {line}" for line in summary.temperatures(whole))]
    return "\n\n".join(filter(None, [*parts, paragraphs(_warnings(report)), paragraphs(closing)]))


def for_notebook(report: Content, pictures: Sequence["Picture"]) -> str:
    opening, table = summary.summarize(report), without(tables.tasks(report), NOT_IN_A_TERMINAL)
    lines = opening.sentences + [f"Warning: {text}." for text in opening.entry.metrics["warnings"]]
    if len(table) > ROWS_IN_A_NOTEBOOK:
        table = table[-len(runs(report)) :]
    return render("notebook.html", lines=lines, shown=pictures, table=table, command=opening.step.command)


def markdown(report: Content) -> str:
    opening = summary.summarize(report)
    parts = [markdown_text(" ".join(opening.sentences))]
    if mend := opening.mend:
        parts.append(f"{mend.purpose}\n\n    {printable(mend.command)}")
    step = opening.step
    parts.append(f"Next:\n\n    {printable(step.command)}" if step.command else f"Next: {step.purpose}")
    parts += [markdown_text(f"{name} failed: {cause}") for name, cause in report.get("failures", {}).items()]
    for name, (table, caption) in _exported(report).items():
        parts += [f"## {FRAGMENTS[name][0]}", markdown_table(table), markdown_text(caption)]
    for entry in overall(report):
        if found := slices.tables(entry):
            parts += [f"## Slices of {markdown_text(entry.title)}", *map(markdown_table, found)]
    return "\n\n".join(parts) + "\n"


def latex(report: Content) -> dict[str, str]:
    """Each table as a fragment, by its name."""
    return {
        name: latex_table(name, without(table, NOT_IN_LATEX), caption)
        for name, (table, caption) in _exported(report).items()
    }


def _exported(report: Content) -> dict[str, tuple[Table, str]]:
    """Those of `FRAGMENTS` that this report has, each with its caption."""

    def of_each_run(table: Callable[[Entry], Table]) -> Table:
        return [tables.run_column(entry) | row for entry in overall(report) for row in table(entry)]

    pairing = [summary.pairing(report)] if "paired" in report else []
    limits = [] if "runs" in report else summary.limits_of_grid(overall(report)[0])
    remarks = {"paired": pairing, "paired_by_task": pairing, "temperatures": limits}
    found = {
        "ranking": tables.ranking(report),
        "runs_by_tasks": tables.runs_by_tasks(report),
        "tasks": tables.tasks(report),
        "paired": tables.paired(report, by_task=False),
        "paired_by_task": tables.paired(report) if len(task_names(report)) > 1 else [],
        "methods": of_each_run(tables.calibrators),
        "method_tests": of_each_run(tables.method_tests),
        "temperatures": of_each_run(tables.temperatures),
    }
    captions = {name: " ".join([FRAGMENTS[name][1], *remarks.get(name, [])]).strip() for name in found}
    return {name: (table, captions[name]) for name, table in found.items() if table}


def page(report: Content, gallery: "Gallery") -> str:
    """One HTML page that needs no other file."""
    by_task: dict[str | None, list[Entry]] = {}
    for entry in sorted(entries(report), key=lambda entry: entry.task is not None):  # the pooled row leads
        by_task.setdefault(entry.task, []).append(entry)
    rows = without(tables.tasks(report), NOT_IN_DETAILS)
    script = files("llmcal.report").joinpath("templates", "sorting.js").read_text(encoding="utf-8")
    models = (facts["model"] for run in runs(report).values() for facts in run["provenance"].values())
    return render(
        "page.html",
        report=report,
        summary=summary.summarize(report),
        runs=overall(report),
        models=list(dict.fromkeys(filter(None, models))),
        entries=entries(report),
        task_rows={(entry.run, entry.task): row for entry, row in zip(entries(report), rows, strict=True)},
        columns=[heading for heading in LISTED if heading in rows[0]],
        warnings=_warnings(report, opening=""),
        pairs=tables.paired(report),
        by_task=by_task,
        gallery=gallery,
        methods=STEPS,
        tables=tables,
        advice=summary,
        slices=slices,
        script=script,
        script_digest=b64encode(sha256(script.encode()).digest()).decode(),
    )
