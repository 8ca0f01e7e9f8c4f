"""Settle how a column of answers is written. The whole column decides, or it is refused."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from llmcal.errors import LlmcalError, first_few, require_choice
from llmcal.record.prompts import option_name
from llmcal.tabular.reading import Table

Answer = tuple[int, str, Sequence[str]]  # row number, the answer as written, the row's options


def caseless(text: str) -> str:
    """Text, less its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _by_text(answer: str, options: Sequence[str]) -> int | None:
    if answer in options:
        return options.index(answer) if options.count(answer) == 1 else None
    matches = [i for i, option in enumerate(options) if caseless(option) == caseless(answer)]
    return matches[0] if len(matches) == 1 else None


def _by_letter(answer: str, options: Sequence[str]) -> int | None:
    match = re.fullmatch(r"\(?([A-Z])[.):]?", answer.upper())
    return _within(ord(match[1]) - ord("A"), options) if match else None


def _by_index(first: int) -> Callable[[str, Sequence[str]], int | None]:
    def read(answer: str, options: Sequence[str]) -> int | None:
        match = re.fullmatch(r"([0-9]{1,6})([.,]0{1,2})?", answer)
        return _within(int(match[1]) - first, options) if match else None

    return read


def _within(index: int, options: Sequence[str]) -> int | None:
    return index if 0 <= index < len(options) else None


READINGS = {
    "letter": ("an option's letter", _by_letter),
    "text": ("an option's text", _by_text),
    "index0": ("a position counted from 0", _by_index(0)),
    "index1": ("a position counted from 1", _by_index(1)),
}


def answer_indexes(
    table: Table, answers: Sequence[Answer], chosen: str | None, allowed: Sequence[str] = tuple(READINGS)
) -> list[int]:
    """Each answer's index. Refuses the table, with all of its problems, if it has any."""
    if chosen:
        require_choice("--answer-format", chosen, READINGS)
    given = [entry for entry in answers if entry[1] not in ("", "-1") or entry[1] in entry[2]]
    for row, answer, options in answers:
        if answer in ("", "-1") and answer not in options:
            table.problems.append((row, "it has no answer" + (" (-1 hides a label)" if answer else "")))
    readings = {
        name: [READINGS[name][1](answer, options) for _, answer, options in given]
        for name in ([chosen] if chosen else allowed)
    }
    best = min(readings, key=lambda name: readings[name].count(None))
    for (row, answer, options), index in zip(given, readings[best], strict=True):
        if index is None:
            table.problems.append(
                (row, _cause(answer, options, best, any(i is not None for i in readings[best])))
            )
    table.refuse_problems()
    fitting = [name for name, indexes in readings.items() if None not in indexes]
    if any(readings[name] != readings[best] for name in fitting):
        raise LlmcalError(
            f"{table.path}: each answer could be {' or '.join(READINGS[name][0] for name in fitting)}. "
            f"Say which with --answer-format {'|'.join(fitting)}"
        )
    return [index for index in readings[best] if index is not None]


def _cause(answer: str, options: Sequence[str], reading: str, others_fit: bool) -> str:
    shown = repr(answer[:40])
    if reading == "text" and sum(caseless(option) == caseless(answer) for option in options) > 1:
        return f"the answer {shown} matches more than one option"
    if reading == "text" or not others_fit:
        return (
            f"the answer {shown} is none of its {len(options)} options ({first_few(o[:20] for o in options)})"
        )
    span = {"letter": f"A to {option_name(len(options) - 1)}", "index0": f"0 to {len(options) - 1}"}
    span["index1"] = f"1 to {len(options)}"
    return f"the answer is {shown}, but there are {len(options)} options, {span[reading]}"
