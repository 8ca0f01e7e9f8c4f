"""The prompt format of a task, and the request that it makes of each question."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from string import ascii_uppercase as LETTERS
from typing import Any

from jinja2 import StrictUndefined, Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmcal.errors import LlmcalError, first_line
from llmcal.record.files import digest

STYLES = ("letter", "cloze")
MAX_OPTIONS = 1000
SANDBOX = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)


@cache
def template(source: str) -> Template:
    return SANDBOX.from_string(source)


def option_name(slot: int) -> str:
    """A to Z, then AA, AB, as in a spreadsheet."""
    return (option_name(slot // 26 - 1) if slot >= 26 else "") + LETTERS[slot % 26]


def fold_key(question: str, options: Sequence[str]) -> str:
    """Equal for duplicates of a question, whatever their label or the order of their options."""
    return digest([" ".join(question.split()), sorted(option.strip() for option in options)])


@dataclass(frozen=True)
class Request:
    """One question as a model sees it: option i is the pair (contexts[i], continuations[i])."""

    contexts: tuple[str, ...]
    continuations: tuple[str, ...]
    preamble: str = ""
    shots: tuple[tuple[str, str], ...] = ()  # (context, continuation)
    chat: bool = False
    chat_args: dict[str, Any] = field(default_factory=dict)
    closed: bool = False  # score the end of the answer too: one option is a prefix of another

    def text(self, context: str, shots: int) -> str:
        return self.preamble + "".join(f"{ask}{reply}\n\n" for ask, reply in self.shots[:shots]) + context

    def messages(self, context: str, shots: int) -> list[dict[str, str]]:
        turns = [text for shot in self.shots[:shots] for text in shot] + [context]
        # Not every chat template has a system role.
        turns[0] = self.preamble + turns[0]
        return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]

    def digest(self) -> str:
        return digest(vars(self))


@dataclass(frozen=True)
class PromptFormat:
    """All that is needed to put a new question to a model in the way that the scored ones were."""

    style: str
    template: str
    description: str = ""
    subject: str = ""
    instruction: str = ""
    labels: list[str] | None = None  # the fixed options of a classification task
    blank: str | None = None  # the mark in the question that each option fills
    close_prefixes: bool = True
    chat: bool = False
    chat_args: dict[str, Any] = field(default_factory=dict)
    shots: list[dict[str, Any]] = field(default_factory=list)  # id, question, options, label

    def differences(self, other: "PromptFormat") -> list[str]:
        """How two formats differ, leaving aside the subject and which examples the shots are."""
        mine, theirs = ({**asdict(f), "shots": len(f.shots), "subject": ""} for f in (self, other))
        return [
            f"{key} {json.dumps(mine[key])[:60]} against {json.dumps(theirs[key])[:60]}"
            for key in mine
            if mine[key] != theirs[key]
        ]

    def request(self, question: str, options: Sequence[str]) -> Request:
        contexts, continuations = self._pairs(question, options)
        key = fold_key(question, options)
        shots = tuple(shot for shot_key, shot in self._shot_pairs if shot_key != key)
        closed = self.close_prefixes and any(
            a != b and b.startswith(a) for a, b in pairwise(sorted(continuations))
        )
        return Request(contexts, continuations, self._preamble, shots, self.chat, self.chat_args, closed)

    def _pairs(self, question: str, options: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        space = "" if self.chat or self.template[-1:].isspace() else " "
        if self.style == "letter":
            if len(options) > len(LETTERS):
                raise LlmcalError(f"{len(options)} options are too many for letters: use --style cloze")
            listed = "\n".join(f"{LETTERS[i]}. {option}" for i, option in enumerate(options))
            context = self._render(self.template, question=question, options=listed)
            return (context,) * len(options), tuple(space + letter for letter in LETTERS[: len(options)])
        if self.blank:
            start, blank, ending = question.partition(self.blank)
            if not blank:
                raise LlmcalError(f"the question has no blank ({self.blank}) to fill")
            contexts = tuple(self._render(self.template, question=start + o) for o in options)
            return contexts, (space + ending.strip(),) * len(options)
        context = self._render(self.template, question=question, options=", ".join(options))
        return (context,) * len(options), tuple(space + option for option in options)

    def _render(self, source: str, **values: str) -> str:
        try:
            return template(source).render(
                subject=self.subject, instruction=self.instruction, labels=self.labels, **values
            )
        except Exception as error:  # a user's template can raise anything
            raise LlmcalError(f"the template {source!r} fails: {first_line(error)}") from error

    @cached_property
    def _preamble(self) -> str:
        return self._render(self.description)

    @cached_property
    def _shot_pairs(self) -> list[tuple[str, tuple[str, str]]]:
        pairs = []
        for shot in self.shots:
            contexts, continuations = self._pairs(shot["question"], shot["options"])
            pair = contexts[shot["label"]], continuations[shot["label"]]
            pairs.append((fold_key(shot["question"], shot["options"]), pair))
        return pairs
