"""One model's completions or chat completions, in the dialect that its server takes."""

from typing import Any, Literal

from llmcal.adapters.served import replies
from llmcal.adapters.served.dialect import Dialect
from llmcal.adapters.served.replies import MISSHAPEN, Reply
from llmcal.adapters.served.server import RESUME, Server
from llmcal.errors import LlmcalError
from llmcal.record.request import STEPS_CLOSING, STEPS_OPENING, Request

Thinking = Literal["off", "own", "steps"]
THINK_FIRST = "Think step by step before you answer."
NOW_ANSWER = "Now give only your final answer, with no explanation."
NOW_CHOOSE = "Now reply with only the letter of the right option."
WITHOUT_LOGPROBS = (
    "Without them, use --confidence votes or --confidence stated; --confidence self-check needs them too"
)


class NoLogprobsError(LlmcalError):
    """A reply without the top log-probabilities that were asked for."""


class Endpoint:
    def __init__(self, server: Server, model: str, top_logprobs: int) -> None:
        self.server, self.model, self.dialect = server, model, Dialect(top_logprobs)

    def first_token(self, request: Request, shots: int, temperature: float = 1.0, **fields: Any) -> Reply:
        fields = {"top_logprobs": self.dialect.top_logprobs, **fields}
        # OpenAI's newer models refuse a reply that the limit cuts off.
        room = 1 if self.dialect.length_field == "max_tokens" else 16
        reply = self.complete(request, shots, room, temperature=temperature, **fields)
        if not reply.top:
            advice = (
                "If it spreads requests over providers, pin one that gives them with --extra-body"
                if request.chat
                else "Some servers give them only with --chat"
            )
            raise NoLogprobsError(
                f"{self.server.url} replied without top log-probabilities. {advice}. {WITHOUT_LOGPROBS}"
            )
        return reply

    def complete(
        self,
        request: Request,
        shots: int,
        max_tokens: int,
        *,
        thinking: Thinking = "off",
        top_logprobs: int | None = None,
        **fields: Any,
    ) -> Reply:
        body = {"model": self.model, **self.dialect.body(max_tokens, **fields)}
        if request.chat:
            body["messages"] = _messages(request, shots, thinking)
            body |= {"logprobs": True, "top_logprobs": top_logprobs} if top_logprobs else {}
            body |= {} if thinking == "own" else self.dialect.thinking_off
            if request.chat_args:
                body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | request.chat_args
        else:
            body |= {"prompt": _text(request, shots, thinking), "logprobs": top_logprobs}
        content = self.server.post(
            "/chat/completions" if request.chat else "/completions", self.server.with_extras(body)
        )
        try:
            return replies.read(content)
        except MISSHAPEN:
            raise LlmcalError(f"{self.server.url} did not reply with a completion. {RESUME}") from None


def _messages(request: Request, shots: int, thinking: Thinking) -> list[dict[str, str]]:
    messages = request.messages(request.contexts[0], shots)
    if thinking == "steps":
        messages[-1]["content"] += f"\n\n{THINK_FIRST}"
    if request.thought is not None:  # few servers can go on with a turn that the client began
        messages.append({"role": "assistant", "content": request.thought or "…"})
        messages.append({"role": "user", "content": NOW_CHOOSE if request.continuations else NOW_ANSWER})
    return messages


def _text(request: Request, shots: int, thinking: Thinking) -> str:
    text = request.text(request.contexts[0], shots)
    if request.thought is not None:
        return f"{text.rstrip()} {STEPS_OPENING}{request.thought}{STEPS_CLOSING}"
    return text if thinking == "off" else f"{text.rstrip()} {STEPS_OPENING}"
