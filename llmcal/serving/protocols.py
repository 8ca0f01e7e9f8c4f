"""What clients send and get back: a request's body, the questions of /v1/predict, and the System One API."""

import asyncio
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ValidationError
from uvicorn.protocols.http.h11_impl import H11Protocol

from llmcal.data.table import caseless, truth
from llmcal.errors import LlmcalError
from llmcal.record.answers import Answer
from llmcal.record.prompts import PromptFormat
from llmcal.record.scores import Kind
from llmcal.risk.calibrator import Calibrator
from llmcal.serving.predictor import (
    Asked,
    CalibratedModel,
    context_names,
    default_task,
    new_question,
    prompt_for,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BYTES = 2**20  # of a body, also once it is unpacked
MAX_QUESTIONS = 64  # in one request
MAX_ID_LENGTH = 200

Predictors = Mapping[str, CalibratedModel]  # by the calibrator's name
Body = TypeVar("Body", bound=BaseModel)


class TimedConnection(H11Protocol):
    """Closes unless each request's headers arrive within --grace. uvicorn itself would wait for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def _start_timer(self) -> None:
        grace = self.config.timeout_graceful_shutdown or 0
        self._timer = self.loop.call_later(grace, self._close_if_idle, self.cycle)

    def _close_if_idle(self, last_cycle: object) -> None:
        if self.cycle is last_cycle:  # uvicorn starts a new cycle once a request's headers are whole
            self.transport.abort()


async def read_body(request: Request, seconds: float) -> dict[str, Any]:
    body = b""
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body = _within_limit(body + chunk)
    except TimeoutError:
        raise HTTPException(408, f"the body took over {seconds:g} seconds", {"Connection": "close"}) from None
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "zstd"):  # System One's client compresses with zstd
        raise HTTPException(415, "the body may be compressed with zstd only")
    try:
        if encoding == "zstd":
            body = _within_limit(zstd.ZstdDecompressor().decompress(body, MAX_BYTES + 1))
        content = json.loads(body)
    except (ValueError, RecursionError, zstd.ZstdError) as error:
        raise HTTPException(422, f"the body is not valid JSON: {str(error)[:100]}") from None
    if not isinstance(content, dict):
        raise HTTPException(422, "the body must be a JSON object")
    if isinstance(questions := content.get("questions"), list | dict) and len(questions) > MAX_QUESTIONS:
        raise HTTPException(413, f"{len(questions):,} questions are over the limit of {MAX_QUESTIONS}")
    return content


def _within_limit(body: bytes) -> bytes:
    if len(body) > MAX_BYTES:
        raise HTTPException(413, f"the body is over the limit of {MAX_BYTES:,} bytes")
    return body


def parsed(model: type[Body], question: Any) -> Body:
    try:
        return model.model_validate(question, strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{fault['loc'][0]}: {fault['msg']}" if fault["loc"] else "it must be a JSON object"
        raise LlmcalError(cause) from None


class Query(BaseModel, extra="forbid"):
    """A question of /v1/predict."""

    question: str
    options: list[str | int | float | bool] | None = None
    context: Any = None
    task: str | None = None
    group: str | int | float | bool | None = None
    id: Any = None

    @classmethod
    def example(cls, calibrator: Calibrator, task: str | None) -> "Query":
        """The plainest question that the calibrator takes, for the service's own checks."""
        prompt = prompt_for(calibrator, task)
        needs_options = not prompt.labels and prompt.style != "open"
        options: Any = (calibrator.fit_for(task).option_names or ["yes", "no"]) if needs_options else None
        context = dict.fromkeys(context_names(prompt), "") or None
        group = calibrator.by.groups[0] if calibrator.by and calibrator.by.source == "column" else None
        question = f"Ready? {prompt.blank or ''}"
        return cls(question=question, options=options, context=context, task=task, group=group)

    def asked(self, calibrator: Calibrator) -> Asked:
        if self.id is not None and client_id_in(vars(self)) is None:
            raise LlmcalError(f"its id must be a whole number, or text of 1 to {MAX_ID_LENGTH} characters")
        if self.context and not any(map(context_names, calibrator.prompts_for(self.task))):
            raise LlmcalError("this calibrator was fitted without context, so it takes none")
        asked = new_question(calibrator, self.question, self.options, self.task, self.context, self.group)
        calibrator.fit_for(asked.task)  # refuses a task that has no fit
        return asked

    def form(self, calibrator: Calibrator) -> tuple[object, ...]:
        """The task, if the calibrator has it, and each field's type. A reload replays one query of a form."""
        return self.task if self.task in calibrator.prompts else None, *map(type, vars(self).values())


def client_id_in(question: Any) -> str | int | None:
    """The client's own id, if it is a valid one. It is sent back even where the question is malformed."""
    given = question.get("id") if isinstance(question, dict) else None
    return given if type(given) in (str, int) and 0 < len(str(given)) <= MAX_ID_LENGTH else None


def reply_of(answer_id: Any, client_id: Any, answer: Answer, notice: str | None = None) -> dict[str, Any]:
    reply = {"id": answer_id, "client_id": client_id, **vars(answer), "notice": notice}
    if answer.has_answer:
        return reply
    return reply | {"index": None, "text": None, "confidence": None, "error": answer.problem}


@dataclass(frozen=True)
class Offer:
    """One question that a loaded calibrator was fitted on."""

    name: str
    task: str
    calibrator: Calibrator
    prompt: PromptFormat
    labels: list[str]

    @property
    def full_name(self) -> str:
        return f"{self.name}/{self.task}"

    def __str__(self) -> str:
        instruction, labels = json.dumps(self.prompt.instruction), json.dumps(self.labels)
        return f"{self.name}: instructions {instruction} with the labels {labels}"

    def asked(self, state: Any) -> Asked:
        """The state is the question's text or, for a calibrator with context, an object with its columns."""
        context = None
        if isinstance(state, dict) and context_names(self.prompt):
            context = dict(state)
            state = context.pop("question", None)
        return new_question(self.calibrator, state, None, self.task, context)


def offers(predictors: Predictors) -> list[Offer]:
    """The tasks with fixed labels and a probability for each. A pooled fit offers each prompt once."""
    found: list[Offer] = []
    for name, predictor in predictors.items():
        calibrator = predictor.calibrator
        earlier = []
        for task, prompt in calibrator.prompts.items():
            if not (prompt and prompt.labels and calibrator.kind is Kind.OPTIONS) or prompt in earlier:
                continue
            if calibrator.pooled:
                earlier.append(prompt)
                if all(other == prompt for other in calibrator.prompts.values()):
                    task = default_task(calibrator)
            found.append(Offer(name, task, calibrator, prompt, prompt.labels))
    return found


class Decision(BaseModel):
    """A question of the System One API. In that API, "noul" is a question of yes or no."""

    type: Literal["choice", "noul", "score"]
    instructions: Any = None
    criteria: Any = None

    def read(self, model: Any, state: Any, predictors: Predictors) -> tuple[Offer, Asked]:
        """Find the calibrator that was fitted on this very question: its instruction and its labels."""
        offered = offers(predictors)
        fitting = list(filter(self._fits, offered))
        chosen = [offer for offer in fitting if model in (offer.name, offer.full_name)] or fitting
        if len(chosen) > 1:
            names = ", ".join(offer.full_name for offer in chosen)
            raise LlmcalError(f"several calibrators were fitted on it: give one of {names} as the model")
        if not chosen:
            listed = "; ".join(map(str, offered)) or "none with fixed labels"
            raise LlmcalError(f"no loaded calibrator was fitted on it. Loaded are {listed}")
        offer = chosen[0]
        named = [name for name in predictors if model == name or str(model).startswith(f"{name}/")]
        if named and offer.name not in named:
            raise LlmcalError(f"it belongs to the calibrator {offer.name}, but the model given is {named[0]}")
        return offer, offer.asked(state)

    def notice(self, model: Any, offer: Offer) -> str | None:
        """Say what the request holds that had no effect on the answer."""
        notices = []
        if model not in (None, offer.name, offer.full_name):
            notices.append(f"the model given is not loaded, and the calibrator {offer.name} answered")
        if isinstance(self.criteria, dict) and any(self.criteria.values()):
            notices.append("the criteria's descriptions are not used: it is asked as it was fitted")
        return "; ".join(notices) or None

    def reply(self, offer: Offer, answer: Answer) -> dict[str, Any]:
        p = [answer.probabilities[index] for index in self._label_indexes(offer.labels)]
        if self.type == "noul":
            return {"type": "noul", "noul": p[0]}
        reply = {"type": self.type, "confidence": answer.confidence}
        if self.type == "choice":
            choice = next(name for name in self.criteria if caseless(name) == caseless(answer.text))
            return reply | {"choice": choice, "probabilities": dict(zip(self.criteria, p, strict=True))}
        score = sum(level * chance for level, chance in enumerate(p))
        legend, probabilities = dict(enumerate(self.criteria)), dict(enumerate(p))
        return reply | {"score": score, "legend": legend, "probabilities": probabilities}

    def _fits(self, offer: Offer) -> bool:
        given = self.instructions or ""
        is_same = isinstance(given, str) and caseless(given) == caseless(offer.prompt.instruction)
        return is_same and bool(self._label_indexes(offer.labels))

    def _label_indexes(self, labels: list[str]) -> list[int]:
        """The index of each criterion among the labels, or of yes and then no. Empty if they do not match."""
        if self.type == "noul":
            meanings = [truth(label) for label in labels]
            is_yes_or_no = meanings in ([True, False], [False, True])
            return [meanings.index(True), meanings.index(False)] if is_yes_or_no else []
        is_listed = isinstance(self.criteria, dict if self.type == "choice" else list)
        if not is_listed or not all(isinstance(name, str) for name in self.criteria):
            return []
        known, given = [caseless(label) for label in labels], [caseless(name) for name in self.criteria]
        return [known.index(name) for name in given] if sorted(known) == sorted(given) else []
