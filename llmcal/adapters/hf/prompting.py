"""From a request to the text that a local model sees, and on to token ids. None of it needs the weights."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Tokenizer

from llmcal.adapters.contract import Failed
from llmcal.errors import LlmcalError, first_line
from llmcal.record.files import digest
from llmcal.record.prompts import STEPS_CLOSING, STEPS_OPENING, STEPS_STOPS, Request

# Some chat templates print today's date. This one stands in, so that a run is the same on any day.
FIXED_DAY = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SWITCH = re.compile(r"\b\w*(?:think|reason)\w*\b")
_OPEN_TAG = re.compile(r"([<\[])([\w:]*(?:think|thought|reason)[\w:]*[>\]])(\s*)$", re.IGNORECASE)
_EMPTY_THOUGHT = re.compile(r"(<([\w:]+)>)\s*(</\2>\s*)$")
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
# These placeholders show where the parts of a conversation stand once it is rendered.
ASKED, THOUGHT, ANSWER = "\ue001", "\ue002", "\ue003"

Messages = list[dict[str, str]]
# Put inside a special token, this mark keeps the tokenizer from matching it. A normalizer then removes it.
MARK = "\ue000"
# Text added to a long string changes only its last tokens, so only this much of it is tokenised again.
TAIL_CHARACTERS = 80
AGREEING_TOKENS = 4

Ids = list[int]


@dataclass(frozen=True)
class Thinking:
    """A thought stands between these two, after the generation prompt with thinking on."""

    opening: str
    closing: str


class ChatTemplate:
    """Where a chat model writes its answer and its thoughts, found from its template alone."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise LlmcalError("this model has no chat template: leave out --chat")
        self.tokenizer, self.given = tokenizer, arguments
        source = tokenizer.get_chat_template()
        self.source = _TODAY.sub(lambda call: repr(FIXED_DAY.strftime(call[2])), source)
        switches = self._switches()
        default = self._prompt(arguments)
        self.thinking_on = dict.fromkeys(switches, True) | arguments
        self.thinking_off = dict.fromkeys(switches, False) | arguments
        prefill = self._prefill()
        # A space before the answer is a part of its first token.
        self.prefill = prefill.rstrip(" ")
        self.space = prefill[len(self.prefill) :]
        changes = [f"{prefill!r} before the answer"] if prefill else []
        changes += ["thinking turned off"] if self._prompt(self.thinking_off) != default else []
        self.answer_place = " and ".join(changes) or None

    @cached_property
    def after_answer(self) -> str:
        return self._turn(self.thinking_off, {"content": ANSWER}).rpartition(ANSWER)[2].rstrip() or "\n"

    @cached_property
    def thinking(self) -> Thinking | None:
        """The text around a thought, or None if the model has no thinking mode of its own."""
        prompt = self._prompt(self.thinking_on).rpartition(ASKED)[2]
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
        turn = self._turn(self.thinking_on, {"content": ANSWER, **thought})
        before, found, after = turn.partition(THOUGHT)
        if found and before.startswith(prompt) and ANSWER in after:
            return Thinking(before[len(prompt) :], after.partition(ANSWER)[0])
        if closing := _closing_of_open_thought(prompt):
            return Thinking("", closing)
        off = self._prompt(self.thinking_off).rpartition(ASKED)[2]
        if off != prompt and (empty := _EMPTY_THOUGHT.search(off)):
            return Thinking(f"{empty[1]}\n", f"\n{empty[3]}")
        return None

    def render(self, messages: Messages, open_turn: bool, arguments: dict[str, Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=open_turn,
                **arguments,
            )
        except Exception as error:  # a template can raise anything
            raise LlmcalError(f"the model's chat template fails: {first_line(error)}") from error

    def _prompt(self, arguments: dict[str, Any]) -> str:
        return self.render([{"role": "user", "content": ASKED}], True, arguments)

    def _turn(self, arguments: dict[str, Any], reply: dict[str, str]) -> str:
        """What follows the user's words when the assistant has replied."""
        messages = [{"role": "user", "content": ASKED}, {"role": "assistant", **reply}]
        return self.render(messages, False, arguments).rpartition(ASKED)[2]

    def _switches(self) -> list[str]:
        """The template's variables that turn thinking on and off, less those that the user has set."""
        default, found = self._prompt(self.given), []
        for name in sorted(set(_SWITCH.findall(self.source)) - self.given.keys()):
            try:
                on, off = (self._prompt(self.given | {name: value}) for value in (True, False))
            except LlmcalError:  # it takes something other than true and false
                continue
            if on != off and default in (on, off):
                found.append(name)
        return found

    def _prefill(self) -> str:
        """What the model writes between the generation prompt and its answer."""
        prompt = self._prompt(self.thinking_off).rpartition(ASKED)[2]
        turn = self._turn(self.thinking_off, {"content": ANSWER}).partition(ANSWER)[0]
        prefill = turn[len(prompt) :] if turn.startswith(prompt) else ""
        return prefill + _closing_of_open_thought(prompt + prefill)


def _closing_of_open_thought(text: str) -> str:
    match = _OPEN_TAG.search(text)
    return f"{match[3]}{match[1]}/{match[2]}\n\n" if match else ""


@dataclass(frozen=True)
class Frame:
    """How one request's contexts become whole prompts."""

    request: Request
    template: ChatTemplate | None  # None for plain text
    is_thought: bool  # the prompt ends where the model starts to reason

    @property
    def thinks(self) -> bool:
        return self.is_thought or self.request.thought is not None

    @property
    def continuations(self) -> tuple[str, ...]:
        if self.thinks and not (self.template and self.template.thinking):  # they follow STEPS_CLOSING
            return tuple(" " + text.lstrip(" ") for text in self.request.continuations)
        space = self.template.space if self.template else ""
        return tuple(space + text for text in self.request.continuations)

    @property
    def thought_stops(self) -> tuple[str, ...]:
        if not (self.template and self.template.thinking):
            return STEPS_STOPS
        closing = self.template.thinking.closing
        tag = _TAG.search(closing)
        return (tag[0] if tag else closing.strip(),)

    def text(self, context: str, shots: int) -> str:
        request, template = self.request, self.template
        if not template:
            text = request.text(context, shots)
            before_thought, closing = f"{text.rstrip()} {STEPS_OPENING}", STEPS_CLOSING
        elif self.thinks and template.thinking:
            text = template.render(request.messages(context, shots), True, template.thinking_on)
            before_thought, closing = text + template.thinking.opening, template.thinking.closing
        else:
            text = template.render(request.messages(context, shots), True, template.thinking_off)
            text += template.prefill
            before_thought, closing = text + template.space + STEPS_OPENING, STEPS_CLOSING
        if self.is_thought:
            return before_thought
        return text if request.thought is None else before_thought + request.thought + closing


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
        can_chat = not request.chat and self.tokenizer.chat_template
        # A model's own thinking mode exists only in a chat.
        if thinks and can_chat and self.template(request.chat_args).thinking:
            request = replace(
                request,
                chat=True,
                continuations=tuple(text.lstrip(" ") for text in request.continuations),
                shots=tuple((ask, reply.lstrip(" ")) for ask, reply in request.shots),
            )
        return Frame(request, self.template(request.chat_args) if request.chat else None, is_thought)


class QuotingTokenizer:
    """Keeps special tokens in users' text from being read as special."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        template = str(tokenizer.chat_template or "")
        self.special = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if len(token.content) > 1
            and (token.special or (token.content[0] in "<[" and token.content in template))
        }
        longest_first = sorted(self.special, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def quoted(self, text: str, kept: str = "") -> str:
        """Mark each special token in the text, except for those that are also in `kept`."""
        return self._pattern.sub(lambda m: m[0] if m[0] in kept else m[0][0] + MARK + m[0][1:], text)

    def quoted_request(self, request: Request) -> Request:
        """Special tokens that the task's own templates write stay special, outside the user's words."""
        texts = [request.preamble, *request.contexts, *request.continuations, *sum(request.shots, ())]
        if not any(map(self._pattern.search, set(texts))):
            return request
        words = [request.bare.question, *request.bare.options, *request.bare.context.values()]

        def quoted(text: str) -> str:
            for part in filter(self._pattern.search, words):
                text = text.replace(part, self.quoted(part))
            return self.quoted(text, kept=request.markup)

        return replace(
            request,
            preamble=quoted(request.preamble),
            contexts=tuple(map(quoted, request.contexts)),
            continuations=tuple(map(quoted, request.continuations)),
            shots=tuple((quoted(ask), quoted(reply)) for ask, reply in request.shots),
        )

    def ids(self, texts: list[str]) -> list[list[int]]:
        if not any(MARK in text for text in texts):
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self._unmarking.encode_batch(texts, add_special_tokens=False)]

    @cached_property
    def _unmarking(self) -> Tokenizer:
        """A copy that finds special tokens first, and takes the marks out after that."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise _Unencodable("it holds a special token, which this model's tokenizer cannot keep as text")
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str())
        unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        steps = [unmark, spec["normalizer"]] if spec["normalizer"] else [unmark]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        spec["truncation"] = spec["padding"] = None
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self.special
        if spec["model"]["type"] == "Unigram":  # which has the special tokens among its own pieces
            for entry in spec["model"]["vocab"]:  # a piece and its score
                if entry[0] in self.special:
                    entry[1] = -1e6
        return Tokenizer.from_str(json.dumps(spec))


@dataclass(frozen=True)
class Encoded:
    contexts: list[Ids]  # for each option
    continuations: list[Ids]
    question_start: int = 0  # the tokens before this are the instruction and the shots
    shots_dropped: int = 0
    truncated: bool = False


class _Unencodable(LlmcalError):
    """This request cannot be turned into tokens, though others may be."""


def common_length(*sequences: Any) -> int:
    return len(os.path.commonprefix(sequences))


class Encoder:
    def __init__(self, tokenizer: Any, max_length: int, *, seq2seq: bool) -> None:
        self.tokenizer, self.max_length, self.seq2seq = tokenizer, max_length, seq2seq
        self.framer, self._quoting = Framer(tokenizer), QuotingTokenizer(tokenizer)
        self._start_ids = lru_cache(64)(self._ids)  # so that the instruction and shots are tokenised once
        bare, wrapped = self._ids("a"), tokenizer("a")["input_ids"]
        start = wrapped.index(bare[0])
        self.opening: Ids = wrapped[:start]
        # An end-of-sequence token belongs after an encoder's input, never before a continuation.
        self.closing: Ids = wrapped[start + len(bare) :] if seq2seq else []

    def encode(self, requests: Sequence[Request]) -> list[Encoded | Failed]:
        return [self._fit(self._with_options, self.frame(request)) for request in requests]

    def frame(self, request: Request, is_thought: bool = False) -> Frame:
        return self.framer.frame(self._quoting.quoted_request(request), is_thought)

    def prompt(self, frame: Frame, reply_tokens: int) -> Encoded | Failed:
        """Encode the first context, so that it leaves room for a reply of this length."""
        return self._fit(self._without_options, frame, reply_tokens)

    def _fit(
        self, tokenise: Callable[[Frame, int], Encoded], frame: Frame, reply_tokens: int = 0
    ) -> Encoded | Failed:
        """A prompt that is too long loses its shots first, and then its start."""
        shots = len(frame.request.shots)
        for kept in range(shots, -1, -1):
            try:
                encoded = tokenise(frame, kept)
            except _Unencodable as error:
                return Failed(str(error))
            # A causal model also needs room for its reply, or for all but the last token of an option.
            following = max((len(ids) - 1 for ids in encoded.continuations), default=reply_tokens)
            excess = max(map(len, encoded.contexts)) + (0 if self.seq2seq else following) - self.max_length
            if excess <= 0:
                return replace(encoded, shots_dropped=shots - kept)
        start = len(self.opening)
        if min(map(len, encoded.contexts)) - excess <= start + len(self.closing):
            return Failed(f"an option or a reply does not fit in {self.max_length} tokens")
        contexts = [ids[:start] + ids[start + excess :] for ids in encoded.contexts]
        return Encoded(contexts, encoded.continuations, shots_dropped=shots, truncated=True)

    def _without_options(self, frame: Frame, shots: int) -> Encoded:
        text = frame.text(frame.request.contexts[0], shots)
        ids = self._ids(text if frame.template else text.rstrip(" "))
        return Encoded([self._wrap(ids) or self._stand_in()], [])

    def _with_options(self, frame: Frame, shots: int) -> Encoded:
        start = frame.text(ASKED, shots).partition(ASKED)[0].rstrip()  # all that comes before the question
        options, end = frame.continuations, self._end_of_answer(frame)
        contexts: list[Ids] = [[] for _ in frame.request.contexts]
        continuations = contexts.copy()
        for context in dict.fromkeys(frame.request.contexts):
            positions = [at for at, other in enumerate(frame.request.contexts) if other == context]
            text = frame.text(context, shots)
            # Trailing whitespace goes to the option, unless it is the chat template's own.
            stem = text if frame.template else text.rstrip()
            endings = [text[len(stem) :] + options[position] + end for position in positions]
            ids, own = self._split(start, stem, endings)
            for position, continuation in zip(positions, own, strict=True):
                contexts[position], continuations[position] = ids, continuation
        question_start = common_length(self._wrap(self._start_ids(start)), *contexts)
        return Encoded(contexts, continuations, min(question_start, min(map(len, contexts)) - 1))

    def _end_of_answer(self, frame: Frame) -> str:
        if not frame.request.closed:
            return ""
        if self.seq2seq:
            return self.tokenizer.eos_token
        return frame.template.after_answer if frame.template else "\n"

    def _split(self, start: str, text: str, endings: list[str]) -> tuple[Ids, list[Ids]]:
        """Return the tokens of a text, which mostly opens with `start`, and those of each of its endings."""
        start = os.path.commonprefix([start, text])
        (ids,) = self._extend(start, self._start_ids(start), [text[len(start) :]])
        if self.seq2seq:
            scored = self._quoting.ids(endings)
        else:
            wholes = self._extend(text, ids, endings)
            # A token can span the join: back off to what every option shares.
            ids = ids[: min(common_length(ids, *wholes), min(map(len, wholes)) - 1)]
            scored = [whole[len(ids) :] for whole in wholes]
        if not all(scored):
            raise _Unencodable("an option has no tokens under this model's tokenizer")
        return self._wrap(ids) or self._stand_in(), scored

    def _wrap(self, ids: Ids) -> Ids:
        if ids[: len(self.opening)] != self.opening:
            ids = self.opening + ids
        return ids + self.closing

    def _stand_in(self) -> Ids:
        """An empty prompt is replaced by one token, because a model predicts nothing from no input."""
        for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id):
            if token is not None:
                return [token]
        raise _Unencodable("the prompt is empty, and the tokenizer has no start or end token to stand for it")

    def _extend(self, text: str, ids: Ids, endings: list[str]) -> list[Ids]:
        """The tokens of text + ending for each ending, given that `ids` are those of the text."""
        tail = text[-TAIL_CHARACTERS:]
        tail_ids, *extended = self._quoting.ids([tail, *(tail + ending for ending in endings)])
        agreeing = common_length(ids[::-1][: len(tail_ids)], tail_ids[::-1])
        wholes = []
        for ending, longer in zip(endings, extended, strict=True):
            kept = common_length(tail_ids, longer)
            changed = len(tail_ids) - kept
            if tail == text or agreeing >= changed + AGREEING_TOKENS:
                wholes.append(ids[: len(ids) - changed] + longer[kept:])
            else:
                wholes.append(self._ids(text + ending))
        return wholes

    def _ids(self, text: str) -> Ids:
        return self._quoting.ids([text])[0]
