"""Whether an answer in the model's own words is one of the accepted ones."""

import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_NUMBER = re.compile(r"[$€£]?\s*([+-]?(?:\d{1,3}(?:,\d{3})+|\d+)?(?:\.\d+)?)\s*%?\.?")
# Quotes, emphasis or brackets around a whole answer. Those around a comma make an interval or a tuple.
_WRAPPED = re.compile(r"""(?:(\*+|_+|`+|"|')(.+)\1|[“‘«](.+)[”’»]|\(([^(),]+)\))[.!]?""")
# The marks of prose. Beside a digit most have a meaning, as in 1.5, 1:5, 5' and 5!.
_PROSE = re.compile(r"""(?<!\d)['"!](?!=)|[.,:;?](?![\d=])|(?<=[^\W\d])\.|,(?=\d{3}\b)|[¡¿«»‘’“”„。、،؟।]""")
_HYPHEN = re.compile(r"(?<=\w)(-| - )(?=\w)|,")
_ACCENT = re.compile("[\u0300-\u0337\u0339-\u036f]")  # U+0338 is the stroke of ≠


def _match(text: str) -> str:
    """A number by its value. Other text by its words and symbols, less case, accents and articles."""
    text = re.sub("[\u2010-\u2014\u2212]", "-", text.strip())
    while wrapped := _WRAPPED.fullmatch(text):
        text = (wrapped[2] or wrapped[3] or wrapped[4]).strip()
    number = _NUMBER.fullmatch(text)
    if number and any(character.isdigit() for character in number[1]):
        return f"#{(Decimal(number[1].replace(',', '')) + 0).normalize():f}"
    plain = _ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold()))
    plain = _HYPHEN.sub(" ", _PROSE.sub("", plain))
    return " ".join(re.findall(r"\w+|\S", re.sub(r"\b(a|an|the) (?=\w)", "", plain))) or text


def _exact(text: str) -> str:
    """lm-evaluation-harness's exact match, less case and ASCII punctuation."""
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
    return normalised(answer) in map(normalised, accepted)
