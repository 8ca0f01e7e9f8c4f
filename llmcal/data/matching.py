"""Match a written answer to an option, or to the accepted answers of an open question."""

import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from typing import NamedTuple

from llmcal.data.columns import are_several
from llmcal.data.table import Table, caseless, comparable, truth, whole
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record.features import Truth
from llmcal.record.prompts import option_name

# One way to write an answer: given it and the options, returns the option's index, or None if none fits.
Reading = Callable[[str, tuple[str, ...]], int | None]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNIT = re.compile("[$€£¥₹%]")
_NUMBER = re.compile(r"[$€£¥₹]?\s*([+-]?(?:\d{1,3}(?:,\d{3})+|\d+)?(?:\.\d+)?)\s*%?\.?")
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
_SMALL_NUMBERS += "fifteen sixteen seventeen eighteen nineteen twenty"
_DIGITS = {word: str(value) for value, word in enumerate(_SMALL_NUMBERS.split())}
_LONE_LETTER = re.compile(r"\b[A-Z]\b(?! [a-z])")  # and not the article in "A cat"
_LETTERED = re.compile(r"\(?([A-Za-z])[.):](\s.*)?", re.DOTALL)
# Quotes, emphasis or brackets around a whole answer. Those around a comma make an interval or a tuple.
_WRAPPED = re.compile(r"""(?:(\*+|_+|`+|"|')(.+)\1|[“‘«](.+)[”’»]|\(([^(),]+)\))[.!]?""")
# The marks of prose. Beside a digit most have a meaning, as in 1.5, 1:5, 5' and 5!.
_PROSE = re.compile(r"""(?<!\d)['"!](?!=)|[.,:;?](?![\d=])|(?<=[^\W\d])\.|,(?=\d{3}\b)|[¡¿«»‘’“”„。、،؟।]""")
_HYPHEN = re.compile(r"(?<=\w)(-| - )(?=\w)|,")
_ACCENT = re.compile("[\u0300-\u0337\u0339-\u036f]")  # U+0338 is the stroke of ≠


class Label(NamedTuple):
    row: int  # its number in the file
    text: str  # as it was written
    options: tuple[str, ...]


@lru_cache(maxsize=64)
def _indexes_by_text(options: tuple[str, ...]) -> dict[str, list[int]]:
    indexes: dict[str, list[int]] = {}
    for index, option in enumerate(options):
        indexes.setdefault(caseless(option), []).append(index)
    return indexes


def by_text(answer: str, options: tuple[str, ...]) -> int | None:
    """Among identical options it takes the first, as the model cannot tell them apart either."""
    if answer in options:
        return options.index(answer)
    indexes = _indexes_by_text(options)
    matches = indexes.get(caseless(answer)) or indexes.get(whole(answer), [])
    if len({options[index] for index in matches}) == 1:
        return matches[0]
    return _by_truth(answer, options) if caseless(answer) in ("true", "false", "yes", "no") else None


def _by_truth(answer: str, options: tuple[str, ...]) -> int | None:
    """Matches true, yes or 1 to the option that means yes, where the other option means no."""
    meanings = [truth(option) for option in options[:3]]
    is_pair = meanings in ([True, False], [False, True])
    return meanings.index(truth(answer)) if is_pair and truth(answer) is not None else None


def _by_letter(answer: str, options: tuple[str, ...]) -> int | None:
    match = re.fullmatch(r"\(?([A-Z])[.):]?", answer.upper())
    return _within(ord(match[1]) - ord("A"), options) if match else None


def _by_index(answer: str, options: tuple[str, ...], first: int) -> int | None:
    match = re.fullmatch(r"([0-9]{1,6})([.,]0{1,2})?", answer)
    return _within(int(match[1]) - first, options) if match else None


def _within(index: int, options: Sequence[str]) -> int | None:
    return index if 0 <= index < len(options) else None


READINGS: dict[str, Reading] = {
    "letter": _by_letter,
    "text": by_text,
    "index0": partial(_by_index, first=0),
    "index1": partial(_by_index, first=1),
}
DESCRIPTIONS = {
    "letter": "an option's letter",
    "text": "an option's text",
    "index0": "a position counted from 0",
    "index1": "a position counted from 1",
}


def by_name(answer: str, options: tuple[str, ...]) -> int | None:
    """Reads an option's text, and also takes 1 and 0 for the options yes and no."""
    found = by_text(answer, options), by_text(comparable(answer), options), _by_truth(answer, options)
    return next((index for index in found if index is not None), None)


def bare_letters(answers: Iterable[str], labels: Iterable[str]) -> list[str]:
    """Where the labels are letters, `C.`, `(C)` and `C. twelve` are C, unless another letter follows."""
    letters = {label.upper() for label in labels if label}

    def bare(answer: str) -> str:
        match = _LETTERED.fullmatch(answer)
        return match[1] if match and letters.isdisjoint(_LONE_LETTER.findall(match[2] or "")) else answer

    return list(map(bare, answers) if all(len(letter) == 1 for letter in letters) else answers)


def table_readings(names: tuple[str, ...]) -> dict[str, Reading]:
    """Returns the ways in which a label may name one of a table's scores. Positions count from 0."""
    readings = {"text": by_name, "index0": READINGS["index0"]}
    numbered = names == tuple(map(str, range(len(names))))
    return readings | {"letter": READINGS["letter"]} if numbered else readings


def answer_indexes(
    table: Table,
    answers: Sequence[Label],
    chosen: str | None,
    allowed: Mapping[str, Reading] = READINGS,
    *,
    preferred: Sequence[str] = (),
    other_label: str | None = None,
    takes_unknown: bool = False,
) -> list[int]:
    """Returns each answer's index, by the reading that fits most rows. Refuses a table with any problem.

    Where several readings fit and disagree, the first `preferred` one among them decides. The
    `other_label` reads as Truth.OTHER. So does any other answer that is no option if `takes_unknown`;
    otherwise that is a problem.
    """
    if chosen:
        allowed = {chosen: allowed.get(chosen, READINGS[chosen])}
    option_lists = {answer.options for answer in answers} if other_label else ()
    if other_label and any(by_text(other_label, options) is not None for options in option_lists):
        raise LlmcalError(
            f"--other-label {other_label} is one of the options: it names the rows that fit none"
        )
    readings = {name: _read_all(read, answers, other_label) for name, read in allowed.items()}
    fewest = min(indexes.count(None) for indexes in readings.values())
    fitting = [name for name, indexes in readings.items() if indexes.count(None) == fewest]
    best = next((name for name in preferred if name in fitting), fitting[0])
    unknown = [answer for answer, index in zip(answers, readings[best], strict=True) if index is None]
    if unknown and not takes_unknown:
        others_fit = bool(set(readings[best]) - {None, Truth.OTHER})
        causes = [_cause(answer, best, others_fit) for answer in unknown]
        if not chosen:
            causes[0] += _hint(answers, other_label)
        table.problems += [(answer.row, cause) for answer, cause in zip(unknown, causes, strict=True)]
    table.refuse_problems()
    if best not in preferred and any(readings[name] != readings[best] for name in fitting):
        raise LlmcalError(
            f"{table.path}: each answer could be {' or '.join(DESCRIPTIONS[name] for name in fitting)}. "
            f"Say which with --answer-format {'|'.join(fitting)}"
        )
    if unknown:
        _mind_unknown(unknown, len(answers))
    return [Truth.OTHER if index is None else index for index in readings[best]]


def _mind_unknown(unknown: list[Label], total: int) -> None:
    texts = first_few(dict.fromkeys(answer.text for answer in unknown))
    if len(unknown) == total > 3:
        raise LlmcalError(
            f"none of the labels ({texts}) is one of the options ({first_few(unknown[0].options)}): is that "
            "the right column, and is it written in the same way?"
        )
    warn(f"{len(unknown):,} label(s) are outside the known ones, and count as wrong answers: {texts}")


def _read_all(read: Reading, answers: Sequence[Label], other_label: str | None) -> list[int | None]:
    def read_one(text: str, options: tuple[str, ...]) -> int | None:
        return Truth.OTHER if other_label and caseless(text) == caseless(other_label) else read(text, options)

    # Where all rows share their options, each distinct answer is read once.
    if answers and all(answer.options is answers[0].options for answer in answers):
        known = {text: read_one(text, answers[0].options) for text in {answer.text for answer in answers}}
        return [known[answer.text] for answer in answers]
    return [read_one(answer.text, answer.options) for answer in answers]


def _hint(answers: Sequence[Label], other_label: str | None) -> str:
    """Names a reading that was not allowed, and would fit every row."""
    for name, read in READINGS.items():
        if None not in _read_all(read, answers, other_label):
            return f". If each is {DESCRIPTIONS[name]}, pass --answer-format {name}"
    return ""


def _cause(answer: Label, reading: str, others_fit: bool) -> str:
    shown, count = repr(answer.text[:40]), len(answer.options)
    if answer.text == "-1" and "-1" not in answer.options:
        return "it has no answer (-1 hides a label)"
    if caseless(answer.text) in ("other", "none", "oos", "off_topic"):
        return f"the answer {shown} is no option. If it says that none fits, pass --other-label {answer.text}"
    if are_several(answer.text, answer.options):
        return (
            f"it has several labels, {shown}, and llmcal takes one. Keep the main one, or ask one yes-or-no "
            'question for each label: --instruction "Is this about LABEL?" --labels yes,no, with a column of '
            "yes and no as the answers"
        )
    if not others_fit and answer.options == tuple(map(str, range(count))) and answer.text[:2].isalpha():
        return (
            f"the answer is {shown}, but the {count} scores have no names. Write each answer as its score's "
            "position from 0, or save the scores as a map from label to score"
        )
    if reading == "text" and len(_indexes_by_text(answer.options).get(caseless(answer.text), ())) > 1:
        return f"the answer {shown} matches more than one option"
    if reading == "text" or not others_fit:
        listed = first_few(option[:20] for option in answer.options)
        return f"the answer {shown} is none of its {count} options ({listed})"
    first = 1 if reading == "index1" else 0
    span = f"A to {option_name(count - 1)}" if reading == "letter" else f"{first} to {first + count - 1}"
    return f"the answer is {shown}, but there are {count} options, {span}"


def _match(text: str) -> str:
    """Normalises a number to its value, and other text to its words without case, accents or articles."""
    text = re.sub("[\u2010-\u2014\u2212]", "-", text.strip())
    while wrapped := _WRAPPED.fullmatch(text):
        text = (wrapped[2] or wrapped[3] or wrapped[4]).strip()
    text = re.sub("[A-Za-z]+", lambda word: _DIGITS.get(word[0].lower(), word[0]), text)
    number = _NUMBER.fullmatch(text)
    if number and any(character.isdigit() for character in number[1]):
        return f"#{(Decimal(number[1].replace(',', '')) + 0).normalize():f}"
    plain = _ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold()))
    plain = _HYPHEN.sub(" ", _PROSE.sub("", plain))
    plain = re.sub(r"(^a|\ban|\bthe) (?=\w)", "", plain)  # a later A may be a name, as in type A blood
    return " ".join(re.findall(r"\w+|\S", plain)) or text


def _exact(text: str) -> str:
    """Normalises as lm-evaluation-harness's exact match does: without case or ASCII punctuation."""
    return text.lower().translate(_NO_PUNCTUATION)


def _exact_without_articles(text: str) -> str:
    return _exact(re.sub(r"\b([Tt]he|[Aa]n?) ", "", text))


GRADINGS: dict[str, Callable[[str], str]] = {
    "match": _match,
    "exact": _exact,
    "exact_without_articles": _exact_without_articles,
}


def is_accepted(answer: str, accepted: Sequence[str], grading: str) -> bool:
    normalised = GRADINGS[grading]
    if grading == "match" and (unit := _UNIT.findall(answer)):  # $5 is 5, but is not €5
        accepted = [text for text in accepted if _UNIT.findall(text) in ([], unit)]
    return normalised(answer) in map(normalised, accepted)
