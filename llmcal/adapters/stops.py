"""Where a written reply ends."""

from collections.abc import Sequence


def before_stop(text: str, stops: Sequence[str]) -> str:
    ends = [text.find(stop) for stop in stops if stop in text]
    return text[: min(ends, default=len(text))]


def logprob_before_stop(pieces: Sequence[tuple[str, float]], stops: Sequence[str]) -> float:
    """Summed over the tokens, each given with its text, that have a part in the reply."""
    end = len(before_stop("".join(text for text, _ in pieces), stops))
    total, place = 0.0, 0
    for text, logprob in pieces:
        if place >= end:
            break
        total, place = total + logprob, place + len(text)
    return total
