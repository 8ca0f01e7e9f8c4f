"""Adapters for models behind a server that speaks OpenAI's API or the System One API."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from llmcal.adapters.contract import (
    Failed,
    Scored,
    Traits,
    Writing,
    Written,
    before_stop,
    logprob_before_stop,
)
from llmcal.adapters.served.endpoint import Endpoint, Reply, probe
from llmcal.adapters.served.server import MISSHAPEN, Cause, Refused, Server
from llmcal.errors import LlmcalError, warn
from llmcal.record.files import digest
from llmcal.record.prompts import STEPS_STOPS, Asking, PromptFormat, Request, option_name
from llmcal.record.provenance import Provenance
from llmcal.record.top_lists import Unread, read_options, upper_bound
from llmcal.settings import ServerFlags

LONG_TOP_LIST = 2000  # llama.cpp lists as many tokens as it is asked for
CHOICE_TOKENS = 32  # room for "The correct answer is B"
HIDDEN_THOUGHT_TOKENS = 4096  # room for a model whose thinking cannot be turned off
BY_LETTER = "Reply with only the letter of the right option."
ONE_TOKEN = (
    "a reply lists only one token, which is no distribution: every other option has just an upper bound. "
    "If that is common, use --confidence votes or stated"
)
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s]+[|｜]>|</s>|\[/?INST\]|<(start|end)_of_turn>")

Result = TypeVar("Result")
Found = tuple[list[str], dict[str, float]]  # each option's token, as the top list writes it; and that list
QUESTION_NAME = "answer"  # a System One request may hold several questions, each under a name
INSTRUCTION = "Choose the option that answers the question."
SMALLEST = 1e-12


class CompletionsAdapter:
    """Scores by letter, from the top log-probabilities of one generated token. It can also write."""

    traits = Traits(is_remote=True, letters_only=True, gives_grid=False)

    def __init__(self, model: str, prompt: PromptFormat, settings: ServerFlags) -> None:
        if prompt.style == "cloze":
            raise LlmcalError("a served model is scored by letter: leave out --style cloze")
        self.model, self.server = model, Server(settings, "OPENAI_API_KEY")
        self.top_logprobs, self.chunk_size = settings["top_logprobs"], 4 * self.server.concurrency
        self.traits = replace(self.traits, url=self.server.url, concurrency=self.server.concurrency)
        self.endpoint = Endpoint(self.server, model, prompt, self.top_logprobs)
        probe(self.endpoint)
        self._token_ids: dict[str, int | None] = {}
        self._asks_by_id = False
        self._notices: set[str] = set()
        self._lock = threading.Lock()

    def provenance(self) -> Provenance:
        place = "with thinking turned off" if self.endpoint.dialect.switch else None
        if self.endpoint.thinking_dialect and self.endpoint.thinking_dialect.switch:
            place = "with thinking turned on"
        settings = {
            "setup": digest([self.server.url, self.top_logprobs]),
            "base_url": self.server.url,
            "top_logprobs": self.top_logprobs,
            "extra_body": self.server.extras_digest,
            "answer_place": place,
        }
        details = {"logprobs_include_sampling_temperature": self.endpoint.includes_temperature}
        return Provenance(self.model, raw=True, settings=settings, details=details)

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored | Failed]]:
        self._mind_special_tokens(requests)
        return self.server.each(self._score_one, requests, lambda _: self.endpoint.ask_control())

    def write(self, writings: Sequence[Writing]) -> Iterator[tuple[int, Written | Failed]]:
        self._mind_special_tokens([writing.request for writing in writings])
        return self.server.each(self._write_one, writings, lambda _: self.endpoint.ask_control())

    def _score_one(self, request: Request) -> Scored:
        (tokens, top), dropped = _dropping_shots(self._option_logprobs, request)
        if len(top) == 1:
            self._say_once(ONE_TOKEN)
        found = read_options(tokens, top, exact=True)
        if isinstance(found, Unread):  # it lists no option, so there is nothing but bounds
            found = np.full(len(tokens), upper_bound(top.values(), len(tokens))), np.ones(len(tokens), bool)
        logprobs, bounded = found
        return Scored(logprobs, bounded=bounded, shots_dropped=dropped)

    def _option_logprobs(self, request: Request) -> Found:
        """Ask for the top list, and ask again if the server can give the values that it lacks."""
        if self._asks_by_id and (by_id := self._by_token_id(request)):
            return by_id
        reply = self.endpoint.first_token(request)
        tokens = _spelled(request, reply.top)
        lacks_one = not reply.top.keys() >= set(tokens)
        # Such a server writes " A" and "A" alike, and the less likely overwrites the other.
        ambiguous = reply.keyed_by_text and not request.chat and not any(t.startswith(" ") for t in reply.top)
        if lacks_one and reply.from_llama_cpp:
            reply = self.endpoint.first_token(request, top_logprobs=LONG_TOP_LIST)
            return _spelled(request, reply.top), reply.top
        if (lacks_one or ambiguous) and (by_id := self._by_token_id(request)):
            self._asks_by_id = True
            return by_id
        if ambiguous and len(reply.top) > 1:
            self._say_once(
                'this server drops the space before each token, so " A" and "A" may overwrite each other. '
                "Use --chat, or upgrade the server"
            )
        return tokens, reply.top

    def _by_token_id(self, request: Request) -> Found | None:
        """vLLM gives the values of chosen tokens. Before 0.33 it at least names its top list by id."""
        ids = [self._token_id(letter) for letter in request.continuations]
        if None in ids or len(set(ids)) < len(ids):
            return None
        try:
            reply = self.endpoint.first_token(request, logprob_token_ids=ids, return_tokens_as_token_ids=True)
        except Refused:
            return None
        if not any(token.startswith("token_id:") for token in reply.top):
            return _spelled(request, reply.top), reply.top
        return [f"token_id:{token_id}" for token_id in ids], reply.top

    def _token_id(self, letter: str) -> int | None:
        """Return None if the server has no tokenizer to ask. After one failure, no other letter is tried."""
        with self._lock:
            if letter not in self._token_ids and None not in self._token_ids.values():
                text = ("Answer:" if letter.startswith(" ") else "\n") + letter
                body = {"model": self.model, "prompt": text, "add_special_tokens": False}
                url = f"{self.server.root}/tokenize"
                try:
                    self._token_ids[letter] = int(self.server.post(url, body, retry=False)["tokens"][-1])
                except MISSHAPEN:  # which covers a ServerError too
                    self._token_ids[letter] = None
            return self._token_ids.get(letter)

    def _write_one(self, writing: Writing) -> Written:
        stops = STEPS_STOPS if writing.is_thought else writing.stops
        reply, dropped = _dropping_shots(partial(self._complete, writing, stops), writing.request)
        if writing.is_thought and self.endpoint.thinking_dialect:
            parts = [part.strip() for part in (reply.reasoning, reply.text) if part.strip()]
            return Written("\n\n".join(parts), reply.cut, shots_dropped=dropped)
        chat = writing.request.chat  # a chat reply may open with blank lines, which do not end it
        text = before_stop(reply.text, stops, after_space=chat)
        logprob = None
        if writing.wants_logprob and reply.tokens and not reply.thinks:  # or the tokens are a thought's
            logprob = logprob_before_stop(reply.tokens, stops, after_space=chat)
        is_cut = reply.cut and text == reply.text
        return Written(text.lstrip() if chat else text, is_cut, logprob, shots_dropped=dropped)

    def _complete(self, writing: Writing, stops: tuple[str, ...], request: Request) -> Reply:
        max_tokens = writing.max_tokens
        if request.continuations and not writing.is_thought:
            max_tokens, stops = CHOICE_TOKENS, ("\n\n",)  # or a plain completion makes up the next question
            if request.chat:
                request = replace(request, contexts=(f"{request.contexts[0]}\n\n{BY_LETTER}",))
        if self.endpoint.always_thinks and not writing.is_thought:
            max_tokens += HIDDEN_THOUGHT_TOKENS
        if request.chat:  # a stop could end the model's thought early, so the reply is cut here instead
            stops = ()
        return self.endpoint.complete(
            request,
            max_tokens,
            is_thought=writing.is_thought,
            top_logprobs=1 if writing.wants_logprob else None,
            temperature=writing.sampling_temperature,
            seed=writing.seed if writing.sampling_temperature else None,
            stop=list(stops[:4]) or None,
        )

    def _mind_special_tokens(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if match := _SPECIAL_TOKEN.search(" ".join([request.bare.text, *request.bare.options])):
                self._say_once(
                    "a question holds what looks like a special token. The server tokenises the prompt, so "
                    "it cannot be guaranteed that this stays text",
                    f" ({match[0]})",
                )

    def _say_once(self, notice: str, detail: str = "") -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            warn(notice + detail)


def _dropping_shots(ask: Callable[[Request], Result], request: Request) -> tuple[Result, int]:
    """Return what `ask` gives with as many shots as fit, and the number of shots that were dropped."""
    shots = request.shots
    while True:
        try:
            return ask(replace(request, shots=shots)), len(request.shots) - len(shots)
        except Refused as refusal:
            if refusal.cause is not Cause.TOO_LONG or not shots:
                raise
            shots = shots[:-1]


def _spelled(request: Request, top: dict[str, float]) -> list[str]:
    """Return the options' letters as this top list spells them."""
    # Some servers strip each token's leading space. Where they keep it, " A" and "A" differ.
    spaced = any(token.startswith(" ") for token in top)
    spellings = [[letter if spaced else letter.strip() for letter in request.continuations]]
    if request.chat:  # some models open their turn with a space
        spellings.append([" " + letter for letter in request.continuations])
    return max(spellings, key=lambda tokens: sum(np.exp(top[token]) for token in tokens if token in top))


class SystemOneAdapter:
    """A decision model, which gives a probability for each option."""

    traits = Traits(is_remote=True, gives_grid=False)

    def __init__(self, model: str, prompt: PromptFormat, settings: ServerFlags) -> None:
        asks_for_more = prompt.asking != Asking(orders=prompt.asking.orders)
        if prompt.shots or prompt.chat or prompt.style == "open" or asks_for_more:
            raise LlmcalError(
                "a decision model takes only a question, its options and an instruction: leave out --shots, "
                "--chat, --pmi, --think, --confidence and --style open"
            )
        self.model, self.server = model, Server(settings, "TYPESAFE_API_KEY")
        self.traits = replace(self.traits, url=self.server.url, concurrency=self.server.concurrency)
        self.chunk_size = 4 * self.server.concurrency
        self._path = "/systemone" if self.server.url.endswith("/v1") else "/v1/systemone"

    def provenance(self) -> Provenance:
        settings = {"base_url": self.server.url, "api": "systemone", "extra_body": self.server.extras_digest}
        return Provenance(self.model, settings=settings)

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored | Failed]]:
        return self.server.each(self._score_one, requests, partial(self._score_one, text="Hello"))

    def _score_one(self, request: Request, text: str | None = None) -> Scored | Failed:
        """If `text` is given, it is classified in place of the request's own."""
        options = request.bare.options
        criteria: dict[str, str | None] = dict.fromkeys(options)
        if len(criteria) < len(options):  # options with the same text need distinct names
            criteria = {option_name(position): option for position, option in enumerate(options)}
        instruction = request.bare.instruction or INSTRUCTION
        question = {"type": "choice", "instructions": instruction, "criteria": criteria}
        state = text or request.bare.text
        body = {"model": self.model, "state": state, "questions": {QUESTION_NAME: question}}
        reply = self.server.post(self._path, self.server.with_extras(body))
        try:
            p = np.array([reply["answers"][QUESTION_NAME]["probabilities"][name] for name in criteria], float)
        except MISSHAPEN:
            return Failed("the reply lacks a probability for each option")
        if not ((p >= 0) & (p <= 1 + 1e-6)).all() or abs(p.sum() - 1) > 0.1:
            return Failed(f"the reply's probabilities sum to {p.sum():.3g}, or lie outside 0 to 1")
        # A server that rounds gives 0 for anything under half of its last digit.
        digits = [count for count in range(2, 9) if np.allclose(p.round(count), p, rtol=0, atol=1e-13)]
        floor = 0.5 * 10.0 ** -min(digits) if digits else SMALLEST
        return Scored(np.log(np.maximum(p, floor)), bounded=p < floor)
