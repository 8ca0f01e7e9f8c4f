"""Whether an answer in the model's own words is one of the accepted ones."""

import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_NUMBER = re.compile(r"[$€£]?\s*([+-]?(?:\d{1,3}(?:,\d{3})+|\d+)?(?:\.\d+)?)\s*%?\.?")


def _match(text: str) -> str:
    """A number by its value. Other text less its case, accents, punctuation, articles and spacing."""
    number = _NUMBER.fullmatch(text.strip().replace("\u2212", "-"))
    if number and any(character.isdigit() for character in number[1]):
        return f"#{(Decimal(number[1].replace(',', '')) + 0).normalize():f}"
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    # Within a number, a mark carries meaning: 1.5 kg is not 15 kg.
    marked = re.sub(r"(?<=\d)[./:](?=\d)", " ", re.sub("[\u0300-\u036f]", "", decomposed))
    words = "".join(
        c for c in marked.replace("-", " ") if not unicodedata.category(c).startswith("P")
    ).split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words) or text.strip()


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
