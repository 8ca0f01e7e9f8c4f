"""The orders in which a question's options are put."""

import re
from collections.abc import Sequence

SHORT_OPTION = 120  # characters; a longer one is an answer in its own right, whatever words it holds
_LETTER = r"\(?[A-F]\)?"
_REFERENCE = re.compile(
    r"(?i:\b(all|none|both|neither|either|any|each|some) of (the )?(above|below|these|those|them|preceding|"
    r"previous|foregoing|(other )?(options|answers|choices))\b|\b(the|listed) (above|below)\W*$|"
    r"^\W*(both|neither|all( the)? above)\W*$|\b(options?|choices?|answers?) \(?[a-f]\)?(?!\w| [a-z]{4})|"
    r"^(both |either |neither |only )?\(?[a-f]\)?(, ?\(?[a-f]\)?)*,? "
    r"(and|or|nor|&) \(?[a-f]\)?( only| are \w+)?\W*$)"
    rf"|\b([Bb]oth|[Ee]ither|[Nn]either) {_LETTER} (and|or|nor) {_LETTER}(?!\w)"
)


def refer_to_each_other(options: Sequence[str]) -> bool:
    """As "none of the above" and "A and B" do, which another order would make false."""
    return any(len(option) <= SHORT_OPTION and _REFERENCE.search(option) for option in options)


def rotations(options: Sequence[str], count: int) -> list[list[int]]:
    """Each lists the options' indexes as they are shown. They are spread evenly, from sorted text."""
    as_given = list(range(len(options)))
    if count == 1 or refer_to_each_other(options):
        return [as_given]
    canonical, count = sorted(as_given, key=options.__getitem__), min(count, len(options))
    shifts = [turn * len(options) // count for turn in range(count)]
    return [canonical[shift:] + canonical[:shift] for shift in shifts]
