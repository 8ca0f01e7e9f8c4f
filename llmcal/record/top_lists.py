"""A server lists only its likeliest tokens. Any other has an upper bound, not a value."""

from collections.abc import Iterable
from typing import Any

import numpy as np

ABSENT = -9999  # OpenAI's mark for a token outside the top k
LEAST_LEFT_OVER = 1e-12  # rounding can make the listed probabilities sum to 1


def upper_bound(listed: Iterable[float]) -> float:
    """A missing token is no likelier than the last one listed, nor than all that is left."""
    values = np.fromiter(listed, float)
    left_over = max(1 - np.exp(values).sum(), LEAST_LEFT_OVER)
    return float(min(values.min(initial=0), np.log(left_over)))


def first_token(logprobs: dict[str, Any]) -> dict[str, float]:
    """The top list of a reply's first token, in the shape of chat completions or of plain ones."""
    if logprobs.get("content"):
        entries = [(entry["token"], entry["logprob"]) for entry in logprobs["content"][0]["top_logprobs"]]
    else:
        entries = list(logprobs["top_logprobs"][0].items())
    top: dict[str, float] = {}
    for token, value in entries:
        if value is not None and ABSENT < float(value) <= 1e-3:
            text = " " + token[1:] if token[:1] in ("Ġ", "▁") else token
            top[text] = max(float(value), top.get(text, ABSENT))
    if not top:
        raise ValueError("the top list is empty")
    return top
