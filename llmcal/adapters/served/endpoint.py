"""One model's completions or chat completions: the dialect that its server takes, and its replies.

Before the first question, `probe` learns that dialect, and what the server's log-probabilities mean.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict, Unpack

import numpy as np

from llmcal.adapters.contract import ServerError
from llmcal.adapters.served.server import MISSHAPEN, RESUME, Cause, Refused, Server
from llmcal.errors import LlmcalError, warn
from llmcal.record.prompts import STEPS_CLOSING, STEPS_OPENING, STEPS_STOPS, PromptFormat, Request
from llmcal.record.top_lists import Unread, first_token, read_options

# Beyond OpenAI's own parameters. Other servers default to filters, or take them from the model's files.
FILTERS_OFF = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "repeat_penalty": 1.0}
# vLLM, SGLang and llama.cpp take the first, and Ollama and OpenAI the second. The order matters: in some
# releases of vLLM the second only hides the thought.
THINKING_OFF: tuple[dict[str, Any], ...] = (
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    {"reasoning_effort": "none"},
)
THINKING_ON = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
OPTIONAL = ("top_p", "temperature", "seed", "stop")
OLLAMA_OPTIONS = {*FILTERS_OFF, *OPTIONAL, "presence_penalty", "frequency_penalty"}
FEW_TOP_LOGPROBS = 5  # all that TGI and OpenAI's reasoning models list
SHORTEST_CONTEXT = 128  # tokens; no server cuts a prompt to less

_THOUGHT = re.compile(r"\s*<(think|thinking|reasoning)>(.*?)(?:</\1>|$)(.*)", re.DOTALL)

THINK_FIRST = "Think step by step before you answer."
NOW_ANSWER = "Now give only your final answer, with no explanation."
NOW_CHOOSE = "Now reply with only the letter of the right option."
WITHOUT_LOGPROBS = (
    "Without them, use --confidence votes or --confidence stated; --confidence self-check needs them too"
)
QUESTION = "Pick a letter at random.\nA. one\nB. two\nC. three\nAnswer:"
PROBE_TEMPERATURE = 2.0
PROBE_TOKENS = 16  # enough to see whether it opens a thought
WITH_LOGPROBS = {"logits", "self-check"}  # the signals that need them


class Fields(TypedDict, total=False):
    """The parameters that differ between requests. The last two are vLLM's."""

    temperature: float
    seed: int | None
    stop: list[str] | None
    logprob_token_ids: list[int | None]
    return_tokens_as_token_ids: bool


@dataclass
class Dialect:
    """What one OpenAI-compatible server takes. It changes as the server refuses things."""

    top_logprobs: int
    length_field: str = "max_tokens"
    takes_filters: bool = True
    refused: frozenset[str] = frozenset()
    switch: dict[str, Any] = field(default_factory=dict)  # the fields that turn thinking off, or on

    def body(self, max_tokens: int, fields: Fields) -> dict[str, Any]:
        filters = FILTERS_OFF if self.takes_filters else {}
        body = {**filters, self.length_field: max_tokens, "top_p": 1.0, **fields}
        return {name: value for name, value in body.items() if name not in self.refused and value is not None}

    def adapt(self, refusal: str) -> bool:
        """Change one thing, going by the server's own words. Return False if nothing is left to try."""
        named = [name for name in OPTIONAL if name not in self.refused and re.search(rf"\b{name}\b", refusal)]
        limit = re.search(r"(?:<=|equal to|at most|max(?:imum)?\D{0,24})\s*(\d+)", refusal)
        if "max_completion_tokens" in refusal and self.length_field == "max_tokens":
            self.length_field = "max_completion_tokens"
        elif re.search("top_n_tokens|logprobs", refusal) and limit and 0 < int(limit[1]) < self.top_logprobs:
            self.top_logprobs = int(limit[1])
        elif named:
            self.refused |= {named[0]}
        elif self.takes_filters:  # OpenAI refuses parameters that it does not know, and has no such filters
            self.takes_filters = False
        elif re.search("top_logprobs|top_n_tokens", refusal) and self.top_logprobs > FEW_TOP_LOGPROBS:
            self.top_logprobs = FEW_TOP_LOGPROBS
        else:
            return False
        return True


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    thinks: bool  # it reasoned first, whether or not that is shown
    cut: bool
    has_content: bool  # it has some text, or it ended by itself with an empty one
    top: dict[str, float]  # of its first token; empty if it has no log-probabilities
    keyed_by_text: bool  # its top list is a map, in which tokens that are written alike overwrite each other
    tokens: list[tuple[str, float]]  # as written
    from_llama_cpp: bool
    from_ollama: bool
    refusal: str | None  # by a content filter, or by the model itself


def _read(content: Any) -> Reply:
    """Read a reply in the shape of chat completions, of plain ones, or of Ollama's own API."""
    choice = _ollama_choice(content) if "done_reason" in content else content["choices"][0]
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
    usage = content.get("usage") or {}
    hidden_tokens = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    with suppress(*MISSHAPEN):  # Gemini counts its thoughts only in the total
        hidden_tokens += max(0, usage["total_tokens"] - usage["prompt_tokens"] - usage["completion_tokens"])
    opens_a_tag = bool(top) and bool(re.fullmatch(r"<\|?(think|channel)\|?>", max(top, key=top.__getitem__)))
    ending = str(choice.get("finish_reason"))
    is_withheld = message.get("refusal") or ending.startswith(("content_filter", "refusal"))
    return Reply(
        text=text,
        reasoning=reasoning,
        thinks=bool(reasoning or tagged or hidden_tokens or opens_a_tag),
        cut=ending == "length",
        has_content=bool(text) or (message.get("content") == "" and ending != "length"),
        top=top,
        keyed_by_text=not logprobs.get("content"),
        tokens=tokens,
        from_llama_cpp="timings" in content,
        from_ollama=content.get("system_fingerprint") == "fp_ollama",
        refusal=f"refusal: {message.get('refusal') or ending}" if is_withheld else None,
    )


def _ollama_choice(content: dict[str, Any]) -> dict[str, Any]:
    said = content.get("message") or content  # a plain completion has no message
    message = {"content": said.get("content", said.get("response")), "reasoning": said.get("thinking")}
    logprobs = {"content": content.get("logprobs")}
    return {"message": message, "finish_reason": content["done_reason"], "logprobs": logprobs}


def _tokens(logprobs: dict[str, Any]) -> list[tuple[str, float]]:
    if logprobs.get("content"):
        return [(entry["token"], float(entry["logprob"])) for entry in logprobs["content"]]
    return list(zip(logprobs["tokens"], map(float, logprobs["token_logprobs"]), strict=True))


class NoLogprobsError(ServerError):
    """A reply without the top log-probabilities that were asked for."""


class Endpoint:
    def __init__(self, server: Server, model: str, prompt: PromptFormat, top_logprobs: int) -> None:
        self.server, self.model, self.prompt = server, model, prompt
        # `probe` finds out all of the following.
        self.dialect = Dialect(top_logprobs)
        self.thinking_dialect: Dialect | None = None  # only a model with a thinking mode of its own has one
        self.always_thinks = self.is_ollama = self.reaches_ollama_api = False
        self.includes_temperature: bool | None = None  # its log-probabilities do; None if that is unknown

    def dialect_for(self, is_thought: bool) -> Dialect:
        return self.thinking_dialect if is_thought and self.thinking_dialect else self.dialect

    def ask_control(self, is_thought: bool = False, temperature: float = 1.0) -> Reply:
        """Ask a question that any working server answers, with each field that the run's requests have."""
        prompt, asking = self.prompt, self.prompt.asking
        request = Request((QUESTION,), (), chat=prompt.chat, chat_args=prompt.chat_args)
        seed = 0 if "votes" in asking.confidence else None
        stop = list(STEPS_STOPS) if _writes(prompt) and not prompt.chat else None
        if is_thought:
            return self.complete(request, asking.think, is_thought=True, temperature=0.5, seed=seed)
        if WITH_LOGPROBS.isdisjoint(asking.confidence):
            return self.complete(request, PROBE_TOKENS, temperature=0.5, seed=seed, stop=stop)
        return self.first_token(request, temperature=temperature, seed=seed, stop=stop)

    def first_token(
        self, request: Request, top_logprobs: int | None = None, **fields: Unpack[Fields]
    ) -> Reply:
        fields.setdefault("temperature", 1.0)
        # OpenAI's newer models refuse a reply that the limit cuts off.
        room = 1 if self.dialect.length_field == "max_tokens" else 16
        top_logprobs = top_logprobs or self.dialect.top_logprobs
        reply = self.complete(request, room, top_logprobs=top_logprobs, **fields)
        if not reply.top:
            advice = "Some servers give them only with --chat"
            if request.chat:
                advice = "If it spreads requests over providers, pin one that gives them with --extra-body"
            raise NoLogprobsError(
                f"{self.server.url} replied without top log-probabilities. {advice}. {WITHOUT_LOGPROBS}"
            )
        if read_options((), reply.top, exact=True) is Unread.NOT_LOGPROBS:
            raise ServerError(f"{self.server.url} replied, but {Unread.NOT_LOGPROBS}. {WITHOUT_LOGPROBS}")
        return reply

    def complete(
        self,
        request: Request,
        max_tokens: int,
        *,
        is_thought: bool = False,
        top_logprobs: int | None = None,
        **fields: Unpack[Fields],
    ) -> Reply:
        dialect = self.dialect_for(is_thought)
        body = {"model": self.model, **dialect.body(max_tokens, fields)}
        if self.is_ollama:  # other servers differ: to TGI, this would be a repetition penalty of 2
            body["presence_penalty"] = 0.0
        if request.chat:
            body["messages"] = _messages(request, by_steps=is_thought and not self.thinking_dialect)
            body |= {"logprobs": True, "top_logprobs": top_logprobs} if top_logprobs else {}
            body |= dialect.switch
            if request.chat_args:
                body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | request.chat_args
        else:
            body |= {"prompt": _text(request, is_thought), "logprobs": top_logprobs}
        sent = self.server.with_extras(body)
        if self.reaches_ollama_api and max_tokens > 1:  # no filter changes a first token's top list
            content = self._ask_ollama(sent)
        else:
            content = self.server.post("/chat/completions" if request.chat else "/completions", sent)
        try:
            reply = _read(content)
        except MISSHAPEN:
            raise ServerError(f"{self.server.url} did not reply with a completion. {RESUME}") from None
        if said := reply.refusal or self._silent_cut(body, content, reply.from_ollama):
            said, cause = self.server.redacted(said), Cause.FILTERED if reply.refusal else Cause.TOO_LONG
            raise Refused(f"{self.server.url} answered 200: {said}", 200, said, cause)
        return reply

    def _ask_ollama(self, body: dict[str, Any]) -> Any:
        """Only Ollama's own API takes top_k, min_p and repeat_penalty."""
        options = {name: body[name] for name in OLLAMA_OPTIONS & body.keys()}
        options["num_predict"] = body.get("max_tokens")
        own = {"options": options, "truncate": False, "stream": False, "logprobs": bool(body.get("logprobs"))}
        if effort := body.get("reasoning_effort"):
            own["think"] = False if effort == "none" else effort
        path = "/api/chat" if "messages" in body else "/api/generate"
        return self.server.post(self.server.root + path, body | own)

    def _silent_cut(self, body: dict[str, Any], content: dict[str, Any], from_ollama: bool) -> str | None:
        """Return the evidence, if any, that the server has cut a long prompt or dropped its first turns."""
        messages = body.get("messages") or [{"role": "user", "content": body["prompt"]}]
        text = " ".join(message["content"] for message in messages)
        counted = (content.get("usage") or {}).get("prompt_tokens") or 0
        if SHORTEST_CONTEXT <= counted < len(text.split()):  # each word takes a token or more
            return f"it cut the prompt to its context length, {counted} tokens"
        if from_ollama and len(text.encode()) > SHORTEST_CONTEXT:
            # Ollama's own API can be told to refuse instead. The prompt is still in its cache.
            check = {"model": self.model, "messages": messages, "truncate": False, "stream": False}
            try:
                self.server.post(self.server.root + "/api/chat", check | {"options": {"num_predict": 1}})
            except ServerError as error:  # a proxy may not pass that route on
                return error.reply if isinstance(error, Refused) and error.cause is Cause.TOO_LONG else None
        return None


def _messages(request: Request, by_steps: bool) -> list[dict[str, str]]:
    messages = request.messages(request.contexts[0], len(request.shots))
    if by_steps:
        messages[-1]["content"] += f"\n\n{THINK_FIRST}"
    if request.thought is not None:  # few servers can go on with a turn that the client began
        messages.append({"role": "assistant", "content": request.thought or "…"})
        messages.append({"role": "user", "content": NOW_CHOOSE if request.continuations else NOW_ANSWER})
    return messages


def _text(request: Request, is_thought: bool) -> str:
    text = request.text(request.contexts[0], len(request.shots))
    if request.thought is not None:
        return f"{text.rstrip()} {STEPS_OPENING}{request.thought}{STEPS_CLOSING}"
    return f"{text.rstrip()} {STEPS_OPENING}" if is_thought else text


def _writes(prompt: PromptFormat) -> bool:
    return bool(prompt.asking.think) or prompt.style == "open" or prompt.asking.confidence != ["logits"]


def probe(endpoint: Endpoint) -> None:
    """Learn what the server takes and how its model thinks. Refuse a run that could not work."""
    prompt, asking = endpoint.prompt, endpoint.prompt.asking
    try:
        reply = _reply_without_thinking(endpoint)
        _find_thinking_dialect(endpoint, thinks_by_default=reply.thinks or bool(endpoint.dialect.switch))
    except Refused as refusal:
        advice = endpoint.server.key_advice if refusal.status == 403 else "See --extra-body"
        if "logprob" in refusal.reply:
            advice = WITHOUT_LOGPROBS
        raise LlmcalError(f"{refusal}. {advice}") from None
    endpoint.always_thinks = reply.thinks
    if endpoint.dialect.switch and not asking.think:
        warn("this model thinks by default, and is asked not to. To measure it as it thinks, pass --think")
    if reply.from_ollama and _writes(prompt):
        _try_ollama_api(endpoint)
    if "temperature" in endpoint.dialect_for(is_thought=True).refused and asking.sampling_temperature != 1:
        raise LlmcalError(
            "this model takes no sampling temperature but its own: leave out --sampling-temperature"
        )
    if WITH_LOGPROBS.isdisjoint(asking.confidence):
        return
    if reply.thinks:
        raise LlmcalError(
            "this model opens every reply with a thought, so its first token is no answer. Turn that off "
            "with --extra-body, or use --confidence votes or --confidence stated"
        )
    endpoint.includes_temperature = _includes_temperature(endpoint, reply.top)


def _negotiate(endpoint: Endpoint, is_thought: bool = False) -> Reply:
    """Ask until the server takes the dialect, or there is nothing left to try."""
    while True:
        try:
            return endpoint.ask_control(is_thought)
        except Refused as refusal:
            if not endpoint.dialect_for(is_thought).adapt(refusal.reply):
                raise


def _reply_without_thinking(endpoint: Endpoint) -> Reply:
    """Return a first reply. It holds a thought only if thinking cannot be turned off."""
    try:
        reply = _negotiate(endpoint)
    except (Refused, NoLogprobsError):  # some models give log-probabilities only when they do not reason
        if quiet := _turn_thinking_off(endpoint):
            return quiet
        raise
    if reply.thinks:
        return _turn_thinking_off(endpoint) or reply
    return reply


def _turn_thinking_off(endpoint: Endpoint) -> Reply | None:
    """Keep the first switch that works in the dialect, and return its reply. Only a chat has switches."""
    before = endpoint.dialect
    for switch in THINKING_OFF if endpoint.prompt.chat else ():
        # What it refused while reasoning, it may take now.
        endpoint.dialect = replace(before, switch=switch, refused=frozenset())
        with suppress(Refused, NoLogprobsError):
            reply = _negotiate(endpoint)
            # A reply without content has spent its tokens on a thought that the switch only hides.
            if reply.has_content and not reply.thinks:
                return reply
    endpoint.dialect = before
    return None


def _find_thinking_dialect(endpoint: Endpoint, thinks_by_default: bool) -> None:
    is_wanted = endpoint.prompt.asking.think
    if thinks_by_default:
        endpoint.thinking_dialect = replace(endpoint.dialect, switch={})
        if is_wanted:
            _negotiate(endpoint, is_thought=True)
    elif is_wanted and endpoint.prompt.chat:  # some models, such as Gemma 4, think only if they are asked to
        endpoint.thinking_dialect = replace(endpoint.dialect, switch=THINKING_ON)
        with suppress(Refused):
            if _negotiate(endpoint, is_thought=True).thinks:
                return
        endpoint.thinking_dialect = None


def _try_ollama_api(endpoint: Endpoint) -> None:
    endpoint.is_ollama = endpoint.reaches_ollama_api = True
    try:
        endpoint.complete(Request((QUESTION,), (), chat=endpoint.prompt.chat), PROBE_TOKENS)
    except ServerError:  # a proxy may not pass that route on
        endpoint.reaches_ollama_api = False
        warn(
            "Ollama's own API cannot be reached, so the model writes with its filters. In its Modelfile, "
            "set top_k and min_p to 0, and repeat_penalty to 1"
        )


def _includes_temperature(endpoint: Endpoint, plain: dict[str, float]) -> bool | None:
    """Ask again at a higher sampling temperature. If it is included, the values' spread shrinks by it."""
    heated = {}
    with suppress(Refused, NoLogprobsError):
        if "temperature" not in endpoint.dialect.refused:
            heated = endpoint.ask_control(temperature=PROBE_TEMPERATURE).top
    pairs = np.array([(plain[token], heated[token]) for token in plain if token in heated]).reshape(-1, 2)
    can_tell = len(pairs) > 1 and pairs[:, 0].std() > 0.05
    ratio = pairs[:, 1].std() / pairs[:, 0].std() if can_tell else np.nan
    if abs(ratio * PROBE_TEMPERATURE - 1) < 0.2:
        warn(
            "this server's log-probabilities include the sampling temperature. Scores are taken at 1; "
            "for log-probabilities taken at another, pass --sampling-temperature to `predict`"
        )
        return True
    if abs(ratio - 1) < 0.2:
        warn("this server's log-probabilities do not include the sampling temperature: T holds at any")
        return False
    warn("cannot tell whether this server's log-probabilities include the sampling temperature: ask at 1")
    return None
