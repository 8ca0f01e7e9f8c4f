"""What one OpenAI-compatible server takes. It changes as the server refuses things."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

# Beyond OpenAI's own parameters. Other servers default to filters, or take them from the model's files.
FILTERS_OFF = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}
# Ollama and OpenAI take the first; vLLM, SGLang and llama.cpp the second.
THINKING_OFF: tuple[dict[str, Any], ...] = (
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
)
OPTIONAL = ("top_p", "temperature", "seed", "stop")
FEW_TOP_LOGPROBS = 5  # all that TGI and OpenAI's reasoning models list


@dataclass(frozen=True)
class Dialect:
    top_logprobs: int
    length_field: str = "max_tokens"
    takes_filters: bool = True
    refused: frozenset[str] = frozenset()
    thinking_off: dict[str, Any] = field(default_factory=dict)

    def body(self, max_tokens: int, **fields: Any) -> dict[str, Any]:
        fields = {self.length_field: max_tokens, "top_p": 1.0, **fields}
        fields = FILTERS_OFF | fields if self.takes_filters else fields
        return {
            name: value for name, value in fields.items() if name not in self.refused and value is not None
        }

    def after_refusal(self, message: str) -> "Dialect | None":
        """The dialect to try next, going by the server's own words. None if nothing is left to try."""
        if "max_completion_tokens" in message and self.length_field == "max_tokens":
            return replace(self, length_field="max_completion_tokens")
        if re.search("top_logprobs|top_n_tokens|logprobs", message):
            limit = re.search(r"(?:<=|equal to|at most|max(?:imum)?\D{0,24})\s*(\d+)", message)
            if limit and 0 < int(limit[1]) < self.top_logprobs:
                return replace(self, top_logprobs=int(limit[1]))
        for name in OPTIONAL:
            if name not in self.refused and re.search(rf"\b{name}\b", message):
                return replace(self, refused=self.refused | {name})
        if self.takes_filters:  # OpenAI refuses parameters that it does not know, and has no such filters
            return replace(self, takes_filters=False)
        if re.search("top_logprobs|top_n_tokens", message) and self.top_logprobs > FEW_TOP_LOGPROBS:
            return replace(self, top_logprobs=FEW_TOP_LOGPROBS)
        return None
