"""The text that a local model sees for a request. Nothing here needs its weights."""

from dataclasses import dataclass, replace
from typing import Any

from llmcal.adapters.hf.chat import ASKED, ChatTemplate
from llmcal.record.files import digest
from llmcal.record.request import STEPS_CLOSING, STEPS_OPENING, STEPS_STOPS, Request


@dataclass(frozen=True)
class Frame:
    """How one request's contexts become whole prompts."""

    request: Request
    template: ChatTemplate | None  # None for plain text
    is_thought: bool  # the prompt ends where the model starts to reason

    @property
    def thinks_by_steps(self) -> bool:
        thinks = self.is_thought or self.request.thought is not None
        return thinks and not (self.template and self.template.thinking)

    @property
    def continuations(self) -> tuple[str, ...]:
        if self.thinks_by_steps:
            return tuple(" " + text.lstrip(" ") for text in self.request.continuations)
        space = self.template.space if self.template else ""
        return tuple(space + text for text in self.request.continuations)

    @property
    def thought_stops(self) -> tuple[str, ...]:
        return (self.template.thinking.stop,) if self.template and self.template.thinking else STEPS_STOPS

    def text(self, context: str, shots: int) -> str:
        request, template = self.request, self.template
        if template and template.thinking and (self.is_thought or request.thought is not None):
            start = template.before_thought(request.messages(context, shots))
            return start if self.is_thought else f"{start}{request.thought}{template.thinking.closing}"
        text = (
            template.before_answer(request.messages(context, shots))
            if template
            else request.text(context, shots)
        )
        if not self.thinks_by_steps:
            return text
        start = text + template.space + STEPS_OPENING if template else f"{text.rstrip()} {STEPS_OPENING}"
        return start if self.is_thought else f"{start}{request.thought}{STEPS_CLOSING}"

    def before_question(self, shots: int) -> str:
        return self.text(ASKED, shots).partition(ASKED)[0]


class Framer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._templates: dict[str, ChatTemplate] = {}

    def template(self, arguments: dict[str, Any]) -> ChatTemplate:
        if (key := digest(arguments)) not in self._templates:
            self._templates[key] = ChatTemplate(self.tokenizer, arguments)
        return self._templates[key]

    def frame(self, request: Request, is_thought: bool = False) -> Frame:
        thinks = is_thought or request.thought is not None
        # A model's own thinking mode exists only in a chat.
        if (
            thinks
            and not request.chat
            and self.tokenizer.chat_template
            and self.template(request.chat_args).thinking
        ):
            request = replace(
                request,
                chat=True,
                continuations=tuple(text.lstrip(" ") for text in request.continuations),
                shots=tuple((ask, reply.lstrip(" ")) for ask, reply in request.shots),
            )
        return Frame(request, self.template(request.chat_args) if request.chat else None, is_thought)
