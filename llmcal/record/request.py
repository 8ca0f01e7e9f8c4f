"""One question as a model sees it."""

from dataclasses import dataclass, field
from typing import Any

from llmcal.record.files import digest

# Stored runs resume by the digest of these fields, so the list never changes.
DIGESTED = ("contexts", "continuations", "preamble", "shots", "chat", "chat_args", "closed")

# For a model that has no thinking mode of its own: what comes before its reasoning, and after it.
STEPS_OPENING, STEPS_CLOSING = "Let's think step by step.", "\n\nAnswer:"
STEPS_STOPS = ("\nAnswer:", "\nQuestion:", "\nText:")


@dataclass(frozen=True)
class Bare:
    """The user's own words, with no prompt around them: what a classifier takes."""

    question: str = ""
    options: tuple[str, ...] = ()
    context: dict[str, str] = field(default_factory=dict)  # by column
    instruction: str = ""

    @property
    def text(self) -> str:
        return context_lines(self.context) + self.question


@dataclass(frozen=True)
class Request:
    """Option i is the pair (contexts[i], continuations[i]). An open question has only a context."""

    contexts: tuple[str, ...]
    continuations: tuple[str, ...]
    preamble: str = ""
    shots: tuple[tuple[str, str], ...] = ()  # (context, continuation)
    chat: bool = False
    chat_args: dict[str, Any] = field(default_factory=dict)
    closed: bool = False  # score the end of the answer too: one option is a prefix of another
    shot_separator: str = "\n\n"
    bare: Bare = Bare()
    markup: str = ""  # the prompt's templates: only special tokens that are written there stay special
    thought: str | None = None  # the model's reasoning, which comes before its answer
    hidden_states: bool = False  # reply with a summary of them too

    def text(self, context: str, shots: int) -> str:
        examples = "".join(ask + reply + self.shot_separator for ask, reply in self.shots[:shots])
        return self.preamble + examples + context

    def messages(self, context: str, shots: int) -> list[dict[str, str]]:
        turns = [text for shot in self.shots[:shots] for text in shot] + [context]
        # Not every chat template has a system role.
        turns[0] = self.preamble + turns[0]
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]

    def digest(self) -> str:
        return digest({name: getattr(self, name) for name in DIGESTED})


@dataclass(frozen=True)
class StatesRequest(Request):
    """Only the hidden states of its reply are read, so an adapter need not score its options."""

    share: float = 1.0  # of the watched layers, from the lowest up; the others may be zeros


def context_lines(context: dict[str, Any]) -> str:
    """Each column that is not empty, on a line under its name: `Passage: …`."""
    return "".join(
        f"{name.replace('_', ' ').capitalize()}: {text}\n" for name, text in context.items() if text
    )
