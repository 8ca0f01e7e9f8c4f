"""Mark a sheet's answers against its labels. A label outside the known ones is a wrong answer."""

from dataclasses import dataclass

import numpy as np

from llmcal.calibration.calibrator import Calibrator
from llmcal.deploy.answer_files import Sheet
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.importers.option_table import label_readings
from llmcal.labels.grading import is_accepted
from llmcal.labels.readings import DESCRIPTIONS, READINGS, by_text
from llmcal.record.prompts import are_positions, option_name
from llmcal.record.scores import Kind
from llmcal.tabular.cells import caseless, cell_text, structured, truth

Options = tuple[str, ...]


@dataclass(frozen=True)
class Marks:
    labelled: np.ndarray  # (n,)
    correct: np.ndarray  # (n,)
    covered: np.ndarray | None  # (n,): the answer set holds the right option
    unknown: int = 0  # labels outside the known ones


def mark(sheet: Sheet, calibrator: Calibrator, answer_format: str | None) -> Marks:
    labelled = np.array([bool(text) for text in sheet.labels])
    if not labelled.any():
        return Marks(labelled, labelled, None)
    if sheet.are_marks:
        values = [truth(text) for text in sheet.labels]
        bad = np.flatnonzero(labelled & np.array([value is None for value in values]))
        sheet.table.problems += [
            (sheet.table.numbers[row], f"its mark is {sheet.labels[row][:30]!r}: write true or false")
            for row in bad.tolist()
        ]
        sheet.table.refuse_problems()
        return Marks(labelled, np.array([bool(value) for value in values]), None)
    if calibrator.kind is Kind.OPTIONS or "options" in sheet.table.names:
        return _mark_options(sheet, calibrator, labelled, answer_format)
    if "answer" not in sheet.table.names:
        raise LlmcalError(
            f"{sheet.table.path} holds no answers to mark: say which are right, in a column named correct"
        )
    grading = next((prompt.grading for prompt in calibrator.prompts_for(None)), "match")
    accepted = [
        listed if isinstance(listed := structured(label), list) else [label] for label in sheet.labels
    ]
    pairs = zip(sheet.texts("answer"), accepted, strict=True)
    return Marks(
        labelled,
        np.array([is_accepted(given, list(map(cell_text, right)), grading) for given, right in pairs]),
        None,
    )


def answer_slots(sheet: Sheet, calibrator: Calibrator) -> list[int | None]:
    """The index of each answer, in the calibrator's own order where its options have names."""
    return [
        _slot(text, options)
        for text, options in zip(sheet.texts("answer"), _options(sheet, calibrator), strict=True)
    ]


def _options(sheet: Sheet, calibrator: Calibrator) -> list[Options]:
    if "options" in sheet.table.names:
        return [tuple(map(cell_text, structured(cell) or ())) for cell in sheet.table.cells("options")]
    letters = tuple(option_name(slot) for slot in range(26))
    shared = {
        task: tuple(calibrator.fit_for(task).option_names or letters) for task in set(sheet.texts("task"))
    }
    return [shared[task] for task in sheet.texts("task")]


def _slot(written: str, options: Options, by_letter: bool = False) -> int | None:
    """`predict` names an option by its text where all questions share it, and else by its letter."""
    unquoted = written.removeprefix("'")  # which a CSV puts before text that looks like a formula
    named = (
        None
        if by_letter
        else next((i for i in (by_text(written, options), by_text(unquoted, options)) if i is not None), None)
    )
    return READINGS["letter"](written, options) if named is None else named


def _mark_options(
    sheet: Sheet, calibrator: Calibrator, labelled: np.ndarray, answer_format: str | None
) -> Marks:
    options, lettered = _options(sheet, calibrator), "answer_text" in sheet.table.names
    labels = _label_slots(sheet, options, calibrator, answer_format)
    answers = [
        _slot(text, listed, lettered) for text, listed in zip(sheet.texts("answer"), options, strict=True)
    ]
    correct = np.array(
        [label is not None and label == answer for label, answer in zip(labels, answers, strict=True)]
    )
    covered = None
    if "answer_set" in sheet.table.names:
        sets = [
            {_slot(cell_text(name), listed, lettered) for name in structured(cell) or ()}
            for cell, listed in zip(sheet.table.cells("answer_set"), options, strict=True)
        ]
        covered = np.array(
            [label is not None and label in kept for label, kept in zip(labels, sets, strict=True)]
        )
    unknown = [text for text, label in zip(sheet.labels, labels, strict=True) if text and label is None]
    if len(unknown) == labelled.sum() > 3:
        raise LlmcalError(
            f"none of the labels ({first_few(dict.fromkeys(unknown), 3)}) is one of the options "
            f"({first_few(options[0])}): is that the right column, and is it written in the same way?"
        )
    if unknown:
        warn(
            f"{len(unknown):,} label(s) are outside the known ones, and count as wrong answers: "
            f"{first_few(dict.fromkeys(unknown))}"
        )
    return Marks(labelled, correct, covered, len(unknown))


def _label_slots(
    sheet: Sheet, options: list[Options], calibrator: Calibrator, answer_format: str | None
) -> list[int | None]:
    """The reading that fits the most labels decides."""
    chosen = answer_format or calibrator.run.columns.get("answer_format", "")
    readings = READINGS | label_readings(options[0])
    if not calibrator.prompts_for(None):  # a table's labels count from 0, unless a flag says otherwise
        readings.pop("index1")
    found = {
        name: [
            read(text, listed) if text else None for text, listed in zip(sheet.labels, options, strict=True)
        ]
        for name, read in ({chosen: READINGS[chosen]} if answer_format else readings).items()
    }
    fewest = min(slots.count(None) for slots in found.values())
    best = {name: slots for name, slots in found.items() if slots.count(None) == fewest}
    if chosen in found and chosen in best:
        return best[chosen]
    if "text" in best and options.count(options[0]) == len(options) and not are_positions(options[0]):
        named = all(
            caseless(text) in map(caseless, options[0])
            for text, slot in zip(sheet.labels, best["text"], strict=True)
            if slot is not None
        )
        if named:
            return best["text"]
    first, *others = best.values()
    if any(slots != first for slots in others):
        raise LlmcalError(
            f"each label could be {' or '.join(DESCRIPTIONS[name] for name in best)}. Say which with "
            f"--answer-format {'|'.join(best)}"
        )
    return first
