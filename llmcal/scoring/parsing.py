"""Read an option or a confidence from what a model wrote. What is unclear is None, never a guess."""

import re
from collections.abc import Sequence

from llmcal.tabular.cells import caseless

_DECORATION = re.compile(r"[*_`#$]|\\boxed|\\text|[{}]")
_OPENING_LETTER = re.compile(r"\(?([A-Z])(?:[.):,\]]|\s*$|\s*\n| - )")
_NAMED_LETTER = re.compile(
    r"(?i:answer|option|choice)(?i: is| would be)?\s*:?\s*\(?([A-Z])"
    # Not the first letter of a word, nor the "A" of "A cat".
    r"(?![\w']| (?!because\b|since\b|is\b)[a-z]{2,})"
)
_ALTERNATIVE = re.compile(r"\b[A-Z]\)?(?:,| or| and|/) ?\(?[A-Z]\b(?![\w'])")
_NUMBER = r"(?<![\w.,-])(\d+(?:[.,]\d+)?|\.\d+)"
_RANGE = re.compile(r"\d\s*%?\s*(?:-|–|to|or)\s*\d")


def option(reply: str, options: Sequence[str]) -> int | None:
    """By its letter, or by its whole text."""
    text = _DECORATION.sub("", reply).strip()
    first_line = text.partition("\n")[0]
    if _ALTERNATIVE.search(first_line) and not re.match(r"[A-Z][.)] ", text):
        return None
    opening = _OPENING_LETTER.match(text.upper() if len(text) <= 2 else text)
    letters = {opening[1]} if opening else set(_NAMED_LETTER.findall(text))
    if len(letters) == 1 and (slot := ord(letters.pop()) - ord("A")) < len(options):
        return slot
    said = re.sub(r"^(the )?(correct |right )?answer( is|:):? ", "", caseless(first_line)).rstrip(".")
    matches = [slot for slot, known in enumerate(options) if caseless(known).rstrip(".") == said]
    return matches[0] if len(matches) == 1 else None


def confidence(reply: str) -> float | None:
    """From 0 to 1. The model was asked for per cent."""
    text = _DECORATION.sub("", reply).strip()
    line = next((line for line in text.splitlines() if re.search(r"\d", line)), "")
    labelled = re.search(rf"(?im)(?:confidence|probability)\W*(?:is\s*)?{_NUMBER}.*$", text)
    line = labelled[0] if labelled else line
    if _RANGE.search(line):
        return None
    percentages = set(re.findall(rf"{_NUMBER}\s*(?:%|per ?cent|/ ?100|out of 100)", line))
    bare = re.fullmatch(rf"(?i:(?:confidence|probability)\W*?(?:is\s*)?)?{_NUMBER}\.?", line.strip())
    if len(percentages) == 1:
        value = float(percentages.pop().replace(",", ".")) / 100
    elif bare and not percentages:
        value = float(bare[1].replace(",", "."))
        is_fraction = not bare[1].isdecimal() and value <= 1
        if bare[1] == "1":  # one per cent, or certainty
            return None
        value = value if is_fraction else value / 100
    else:
        return None
    return value if value <= 1 else None
