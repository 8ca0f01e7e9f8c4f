"""Read a reply in the shape of chat completions, or of plain ones."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llmcal.record.top_lists import first_token

_THOUGHT = re.compile(r"\s*<(think|thinking|reasoning)>(.*?)(?:</\1>|$)(.*)", re.DOTALL)
MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    thinks: bool  # it reasoned first, whether or not that is shown
    cut: bool
    top: dict[str, float]  # of its first token; empty if it has no log-probabilities
    keyed_by_text: bool  # so tokens that are written alike overwrite each other
    tokens: list[tuple[str, float]]  # as written
    from_llama_cpp: bool


def read(content: Any) -> Reply:
    choice = content["choices"][0]
    message = choice.get("message") or {}
    text = message.get("content") or choice.get("text") or ""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    logprobs, top, tokens = choice.get("logprobs") or {}, {}, []
    with suppress(*MISSHAPEN):
        top = first_token(logprobs)
    with suppress(*MISSHAPEN):
        tokens = _tokens(logprobs)
    tagged = _THOUGHT.match(text)
    if tagged:
        reasoning, text = tagged[2], tagged[3]
    details = (content.get("usage") or {}).get("completion_tokens_details") or {}
    opens_a_tag = bool(top) and bool(re.fullmatch(r"<\|?(think|channel)\|?>", max(top, key=top.__getitem__)))
    return Reply(
        text,
        reasoning,
        bool(reasoning or tagged or details.get("reasoning_tokens") or opens_a_tag),
        choice.get("finish_reason") == "length",
        top,
        not logprobs.get("content"),
        tokens,
        "timings" in content,
    )


def _tokens(logprobs: dict[str, Any]) -> list[tuple[str, float]]:
    if logprobs.get("content"):
        return [(entry["token"], float(entry["logprob"])) for entry in logprobs["content"]]
    return list(zip(logprobs["tokens"], map(float, logprobs["token_logprobs"]), strict=True))
