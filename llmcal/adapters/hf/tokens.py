"""Requests to token ids: chat templates, the join between context and option, and the length limit."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from llmcal.errors import LlmcalError, first_line
from llmcal.record.prompts import Request

# Some chat templates print today's date. This one stands in, so that a run is the same on any day.
FIXED_DAY = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Text added to a long string changes only its last tokens, so only this much of it is tokenised again.
TAIL_CHARACTERS = 80
AGREEING_TOKENS = 4

Ids = list[int]


@dataclass(frozen=True)
class Encoded:
    contexts: list[Ids]  # for each option
    continuations: list[Ids]
    shots_dropped: int = 0
    truncated: bool = False


def common_length(*sequences: Any) -> int:
    return len(os.path.commonprefix(sequences))


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int, *, seq2seq: bool) -> None:
        self.tokenizer, self.max_length, self.seq2seq = tokenizer, max_length, seq2seq
        bare, wrapped = self._ids("a"), tokenizer("a")["input_ids"]
        start = wrapped.index(bare[0])
        self.opening: Ids = wrapped[:start]
        # An end-of-sequence token belongs after an encoder's input, never before a continuation.
        self.closing: Ids = wrapped[start + len(bare) :] if seq2seq else []

    def encode(self, requests: Sequence[Request]) -> list[Encoded]:
        texts = [self._texts(request, len(request.shots)) for request in requests]
        shared = os.path.commonprefix([text for options in texts for text in options]).rstrip()
        head = shared, self._ids(shared)
        return [self._fit(request, text, head) for request, text in zip(requests, texts, strict=True)]

    def _fit(self, request: Request, texts: list[str], head: tuple[str, Ids]) -> Encoded:
        for dropped in range(len(request.shots) + 1):
            if dropped:
                texts, head = self._texts(request, len(request.shots) - dropped), ("", [])
            contexts, continuations = self._split(request, texts, head)
            # A causal model reads its continuation too, all but the last token.
            room = self.max_length - (0 if self.seq2seq else max(map(len, continuations)) - 1)
            if (excess := max(map(len, contexts)) - room) <= 0:
                return Encoded(contexts, continuations, dropped)
        keep = len(self.opening)
        if min(map(len, contexts)) - excess <= keep + len(self.closing):
            raise LlmcalError(
                f"an option of {request.contexts[0][:60]!r} does not fit in {self.max_length} tokens"
            )
        return Encoded([ids[:keep] + ids[keep + excess :] for ids in contexts], continuations, dropped, True)

    def _texts(self, request: Request, shots: int) -> list[str]:
        rendered = {
            context: self._chat(request, request.messages(context, shots), True)
            if request.chat
            else request.text(context, shots)
            for context in set(request.contexts)
        }
        return [rendered[context] for context in request.contexts]

    def _chat(self, request: Request, messages: list[dict[str, str]], open_turn: bool) -> str:
        if not self.tokenizer.chat_template:
            raise LlmcalError("this model has no chat template: leave out --chat")
        try:
            template = _TODAY.sub(
                lambda call: repr(FIXED_DAY.strftime(call[2])), self.tokenizer.get_chat_template()
            )
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=open_turn,
                **request.chat_args,
            )
        except Exception as error:  # a template can raise anything
            raise LlmcalError(f"the model's chat template fails: {first_line(error)}") from error

    def _end_of_answer(self, request: Request) -> str:
        if not request.closed:
            return ""
        if self.seq2seq:
            return self.tokenizer.eos_token
        if not request.chat:
            return "\n"
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\0"}]
        return self._chat(request, turns, False).rpartition("\0")[2].rstrip() or "\n"

    def _split(
        self, request: Request, texts: list[str], head: tuple[str, Ids]
    ) -> tuple[list[Ids], list[Ids]]:
        end = self._end_of_answer(request)
        contexts: list[Ids] = [[] for _ in texts]
        continuations = contexts.copy()
        for text in dict.fromkeys(texts):
            slots = [slot for slot, other in enumerate(texts) if other == text]
            # Trailing whitespace goes to the option, unless it is the chat template's own.
            stem = text if request.chat else text.rstrip()
            endings = [text[len(stem) :] + request.continuations[slot] + end for slot in slots]
            (ids,) = self._extend(*head, [stem[len(head[0]) :]])
            if self.seq2seq:
                scored = [self._ids(ending) for ending in endings]
            else:
                wholes = self._extend(stem, ids, endings)
                # A token can span the join: back off to what every option shares.
                ids = ids[: min(common_length(ids, *wholes), min(map(len, wholes)) - 1)]
                scored = [whole[len(ids) :] for whole in wholes]
            if not all(scored):
                raise LlmcalError(f"an option of {text[-60:]!r} has no tokens under this model's tokenizer")
            context = self._wrap(ids)
            for slot, continuation in zip(slots, scored, strict=True):
                contexts[slot], continuations[slot] = context, continuation
        return contexts, continuations

    def _wrap(self, ids: Ids) -> Ids:
        if ids[: len(self.opening)] != self.opening:
            ids = self.opening + ids
        # The first scored token needs one before it.
        return ids + self.closing or [self.tokenizer.bos_token_id or self.tokenizer.eos_token_id]

    def _extend(self, text: str, ids: Ids, endings: list[str]) -> list[Ids]:
        """The tokens of text + ending for each ending, given that `ids` are those of the text."""
        tail = text[-TAIL_CHARACTERS:]
        tail_ids, *extended = self._ids([tail, *(tail + ending for ending in endings)])
        agreeing = common_length(ids[: -len(tail_ids) - 1 : -1], tail_ids[::-1])
        wholes = []
        for ending, longer in zip(endings, extended, strict=True):
            kept = common_length(tail_ids, longer)
            changed = len(tail_ids) - kept
            if tail == text or agreeing >= changed + AGREEING_TOKENS:
                wholes.append(ids[: len(ids) - changed] + longer[kept:])
            else:
                wholes.append(self._ids(text + ending))
        return wholes

    def _ids(self, text: str | list[str]) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
