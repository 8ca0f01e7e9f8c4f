"""What a file without options asks for: one of a few labels, or an answer in the model's own words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from llmcal.errors import LlmcalError, first_few, warn
from llmcal.questions.layout import Layout
from llmcal.record.prompts import MAX_OPTIONS
from llmcal.settings.for_scoring import TaskSettings
from llmcal.tabular.cells import caseless
from llmcal.tabular.table import Table

# Given the labels written in a file, a classifier's own, if the model is one and they should be used.
ModelLabels = Callable[[list[str]], list[str] | None]


def name_classes(table: Table, key: str, given: list[str] | None) -> None:
    """Put a file's own names in place of its classes' numbers, unless --labels gives them other names."""
    names = table.class_names.get(key)
    if not names or (given and not set(map(caseless, names)) <= set(map(caseless, given))):
        return
    by_number = dict(enumerate(names))
    table.columns[key] = [by_number.get(cell, cell) for cell in table.cells(key)]


def find_labels(
    table: Table, layout: Layout, options: TaskSettings, of_model: ModelLabels | None
) -> list[str] | None:
    """None if the questions are open."""
    written = Counter(table.texts(layout.answer) if layout.answer else [])
    spellings: dict[str, str] = {}
    for label, _ in written.most_common():
        spellings.setdefault(caseless(label), label)
    labels = [spellings[key] for key in sorted(spellings) if key]
    if layout.answer and not labels:
        raise LlmcalError(
            f"{table.path}: the column {table.names[layout.answer]} is empty. For questions without answers, "
            "use `llmcal predict --model`"
        )
    if of_model and (known := of_model(labels)):
        return [spellings.get(caseless(label), label) for label in known]
    if names := table.class_names.get(layout.answer or ""):
        return names
    coded = all(len(label) == 1 or re.fullmatch(r"-?[\d.]+", label) for label in labels)
    repeat = 2 * len(labels) <= len(table)
    classifying = layout.question == "text" or options["question_column"] or options["instruction"] or repeat
    if classifying and not coded and 2 <= len(labels) <= MAX_OPTIONS:
        _refuse_look_alikes(table, labels)
        warn(
            f"the labels come from {table.path}: {first_few(labels, 20)}. Give --labels to catch misspelt "
            "ones"
        )
        return labels
    unused = table.unused(layout.used)
    letters = all(len(label) == 1 for label in labels)
    if layout.question == "question" and not (unused or repeat or letters or options["style"]):
        warn(f"{table.path} has no options, so the model writes its own answers (--style open)")
        return None
    raise LlmcalError(_no_options(table, labels, unused))


def _no_options(table: Table, labels: list[str], unused: list[str]) -> str:
    columns = f"--option-columns {table.quoted(unused)}" if 0 < len(unused) <= 10 else "--option-columns"
    numbered = labels and all(label.isdecimal() for label in labels)
    order = f", in the order of its numbers ({first_few(labels)})," if numbered else ""
    return (
        f"{table.path} has no options. If its columns hold them, name those, as in {columns}. For a "
        f"classification, list the labels' names{order} with --labels. For answers in the model's own words, "
        "pass --style open"
    )


def _refuse_look_alikes(table: Table, labels: list[str]) -> None:
    bare = [unicodedata.normalize("NFKC", caseless(label)).rstrip(".,;:!") for label in labels]
    counts = Counter(bare)
    if twins := [repr(label) for label, key in zip(labels, bare, strict=True) if counts[key] > 1]:
        raise LlmcalError(
            f"{table.path}: the labels {first_few(twins)} look alike. Mend them, or give --labels"
        )
