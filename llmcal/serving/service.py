"""The HTTP service: its queues, its metrics and its routes."""

import asyncio
import copy
import hmac
import json
import logging
import queue
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property, partial
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from starlette.requests import ClientDisconnect

from llmcal.adapters.contract import Traits
from llmcal.adapters.opening import traits_of
from llmcal.errors import LlmcalError, first_few, printable
from llmcal.record.answers import FALLBACK, Answer, Answers
from llmcal.risk.calibrator import Calibrator
from llmcal.risk.cascade import with_deferred
from llmcal.serving.answer_files import Log
from llmcal.serving.predictor import UNNAMED, Asked, CalibratedModel, first_task
from llmcal.serving.protocols import (
    Decision,
    Predictors,
    Query,
    client_id_in,
    offers,
    parsed,
    read_body,
    reply_of,
)
from llmcal.settings import ServiceFlags

BATCH_SIZE, BATCH_CHARACTERS = 64, 32_000  # a local model's batch is full at either
LONG_REQUEST, HUGE_QUESTION = 2000, 8000  # characters
GATHERING = 0.004  # seconds to wait after a busy pass, so that its clients' next requests share a batch
LINGERING = 0.02  # seconds for which long requests wait after a short one, as another may follow
RECENTLY = 10  # seconds for which, after a short request, a huge question runs in short passes
PROBE_SECONDS = 2
MODEL_FAILED = "the model failed: try again"
FALLBACK_FAILED = "the fallback model failed: try again"
UNKNOWN_TASK = "the calibrator was not fitted on this task, so its guarantees may not hold"

operator = logging.getLogger("llmcal.service")


@dataclass(order=True)
class _Job:
    turn: int
    arrival: float
    predictor: CalibratedModel = field(compare=False)
    asked: Asked = field(compare=False)
    answer: "Future[Answers | None]" = field(compare=False, default_factory=Future)  # pending until given


class _Lane:
    """A queue and the threads that empty it. Requests take turns, a question each."""

    def __init__(self, answer: Callable[..., None], threads: int = 1, batch_size: int = BATCH_SIZE) -> None:
        self._answer, self._batch_size = answer, batch_size
        self._jobs: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self._turn, self.busy_until = 0, -inf
        for _ in range(threads):
            threading.Thread(target=self._work, daemon=True).start()

    def add(self, predictor: CalibratedModel, asked: Asked, place: int) -> "Future[Answers | None]":
        """`place` is the question's index within its request."""
        self._jobs.put(job := _Job(self._turn + 1 + place, time.perf_counter(), predictor, asked))
        return job.answer

    def _work(self) -> None:
        was_busy = False
        while True:
            jobs = self._next_batch(GATHERING if was_busy else 0)
            self._turn, self.busy_until = jobs[-1].turn, inf
            for predictor in dict.fromkeys(job.predictor for job in jobs):
                self._answer([job for job in jobs if job.predictor is predictor])
            was_busy, self.busy_until = len(jobs) > 1 or not self._jobs.empty(), time.monotonic()

    def _next_batch(self, patience: float) -> list[_Job]:
        jobs = [self._jobs.get()]
        while len(jobs) < self._batch_size and _characters(job.asked for job in jobs) < BATCH_CHARACTERS:
            try:
                jobs.append(self._jobs.get(timeout=patience))
            except queue.Empty:
                break
        return jobs


class Scheduler:
    """A served model gets each question alone. A local one gets batches, and the long ones give way."""

    def __init__(self, on_pass: Callable[[int], None]) -> None:
        self.failing: set[CalibratedModel] = set()  # those whose model failed on its last question
        self.waiting = 0  # questions that are queued or being answered
        self._on_pass = on_pass
        self._served: dict[Traits, _Lane] = {}
        self._short, self._long = _Lane(self._answer), _Lane(self._answer_long)
        self._long_jobs: list[_Job] = []  # those that are being answered
        self._resumed = 0.0  # when they last got the model back
        self._twins: WeakKeyDictionary[CalibratedModel, CalibratedModel] = WeakKeyDictionary()

    async def answers(self, work: Sequence[tuple[CalibratedModel, Asked]]) -> list[Answers | None]:
        """One row for each question, or None where its model failed. Cancel it to drop the work."""
        is_long = _characters(asked for _, asked in work) > LONG_REQUEST
        futures = [
            self._lane(predictor, is_long).add(predictor, asked, place)
            for place, (predictor, asked) in enumerate(work)
        ]
        self.waiting += len(work)
        try:
            return await asyncio.gather(*map(asyncio.wrap_future, futures))
        finally:
            self.waiting -= len(work)

    def has_room(self, count: int, limit: int) -> bool:
        """An empty queue takes any request, so that none is too large ever to be answered."""
        return not self.waiting or self.waiting + count <= limit

    def _lane(self, predictor: CalibratedModel, is_long: bool) -> _Lane:
        traits = traits_of(predictor.adapter)
        if not traits.is_remote:
            return self._long if is_long and hasattr(predictor.adapter, "twin") else self._short
        if traits not in self._served:
            self._served[traits] = _Lane(self._answer, traits.concurrency, batch_size=1)
        return self._served[traits]

    def _answer(self, jobs: list[_Job], stand_in: CalibratedModel | None = None) -> None:
        """Answer jobs of one predictor in one batch, leaving out those whose clients have hung up."""
        if not (jobs := [job for job in jobs if not job.answer.cancelled()]):
            return
        predictor, answers = jobs[0].predictor, None
        try:
            scores = (stand_in or predictor).score([job.asked for job in jobs])
            for words in filter(None, scores.features.get("server_reply", ())):
                operator.error("the server refused a question: %s", printable(words))
            answers = predictor.calibrator.apply(scores, force=predictor.force)
            self.failing.discard(predictor)
            self._on_pass(len(jobs))
        except CancelledError:
            return
        except Exception as error:
            if len(jobs) > 1:  # the fault may be one question's alone
                for job in jobs:
                    self._answer([job], stand_in)
                return
            is_bug = not isinstance(error, LlmcalError)
            operator.error("the model failed: %s", printable(str(error)), exc_info=is_bug)
            self.failing.add(predictor)
        for row, job in enumerate(jobs):
            if job.answer.set_running_or_notify_cancel():
                job.answer.set_result(answers.take(np.array([row])) if answers else None)

    def _answer_long(self, jobs: list[_Job]) -> None:
        predictor = jobs[0].predictor
        if predictor not in self._twins:
            self._twins[predictor] = twin = copy.copy(predictor)
            twin.adapter = predictor.adapter.twin(self._pause)  # type: ignore[attr-defined]
        self._long_jobs, self._resumed = jobs, time.monotonic()
        self._answer(jobs, self._twins[predictor])

    def _pause(self) -> bool:
        """Between a long request's passes, let short requests have the model for as long as it last had it.

        Returns whether its next passes should be short.
        """
        if all(job.answer.done() for job in self._long_jobs):
            raise CancelledError
        deadline = time.monotonic() + (time.monotonic() - self._resumed)
        while time.monotonic() < min(deadline, self._short.busy_until + LINGERING):
            time.sleep(GATHERING)
        self._resumed = time.monotonic()
        has_huge = any(_characters([job.asked]) > HUGE_QUESTION for job in self._long_jobs)
        return has_huge and self._resumed < self._short.busy_until + RECENTLY


def _characters(asked: Iterable[Asked]) -> int:
    questions = (one.question for one in asked)
    return sum(len(str(part)) for q in questions for part in (q.text, *q.options, *q.context.values()))


class Metrics:
    def __init__(self, waiting: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("llmcal_requests", "Requests", ["route", "status"], registry=registry)
        self.answers = Counter("llmcal_answers", "Questions", ["calibrator", "outcome"], registry=registry)
        self.deferred = Counter("llmcal_handed_on", "Deferred questions", ["calibrator"], registry=registry)
        self.seconds = Histogram("llmcal_answer_seconds", "From the queue to the answer", registry=registry)
        sizes = [1, 2, 4, 8, 16, 32, 64]
        self.batch_size = Histogram("llmcal_batch_questions", "In a pass", buckets=sizes, registry=registry)
        Gauge("llmcal_waiting_questions", "Queued or being answered", registry=registry).set_function(waiting)

    def count_answer(self, name: str, answer: Answer) -> None:
        outcome = "abstained" if answer.abstain else "answered"
        self.answers.labels(name, outcome if answer.has_answer else "failed").inc()
        if answer.answered_by:
            self.deferred.labels(name).inc(answer.answered_by == FALLBACK)


@dataclass
class _Item:
    """One question of a request, on its way to an answer."""

    name: str  # of the calibrator
    predictor: CalibratedModel
    asked: Asked
    client_id: str | int | None = None
    result: Answers | None = None  # its one row, unless the model failed
    has_fallback_failed: bool = False

    @cached_property
    def answer(self) -> Answer:
        return self.result.row(0) if self.result else Answer.missing(MODEL_FAILED)


class Service:
    def __init__(self, predictors: Predictors, api_key: str, log: Log | None, settings: ServiceFlags) -> None:
        self.predictors = predictors  # a reload replaces them at any moment, so a request reads them once
        self.api_key, self.log, self.settings = api_key, log, settings
        self.metrics = Metrics(lambda: self.scheduler.waiting + self.fallback_scheduler.waiting)
        self.scheduler = Scheduler(self.metrics.batch_size.observe)
        # Fallback models have their own queue and threads, so that one which hangs holds up no primary model.
        self.fallback_scheduler = Scheduler(self.metrics.batch_size.observe)
        # For each form of request that was accepted, a call that puts the latest one to other predictors.
        self.replays: dict[Hashable, Callable[[Predictors], object]] = {}
        self.started = date.today().isoformat()

    def switch_to(self, fresh: Predictors) -> None:
        """Keep the old predictors and raise LlmcalError if the fresh ones would refuse what those answer."""
        replays = list(self.replays.values())
        for name, predictor in self.predictors.items():
            for task in (None, *predictor.calibrator.prompts):
                with suppress(LlmcalError):  # the old calibrator may need a task too
                    replays.append(partial(_item, name, Query.example(predictor.calibrator, task)))
        try:
            for replay in replays:
                replay(fresh)
        except LlmcalError as error:
            raise LlmcalError(f"a request that is answered now would be refused: {error}") from error
        self.predictors = fresh

    def app(self) -> FastAPI:
        app = FastAPI(title="llmcal", openapi_url=None)
        keyed = [Depends(self._check_key)]
        app.get("/healthz")(self.health)
        app.get("/readyz")(self.readiness)
        app.get("/metrics", dependencies=keyed)(self.scrape)
        app.get("/v1/models", dependencies=keyed)(self.models)
        app.post("/v1/predict", dependencies=keyed)(self.predict)
        app.post("/v1/systemone", dependencies=keyed)(self.system_one)
        for kind in (HTTPException, OSError, ClientDisconnect, Exception):
            app.exception_handler(kind)(self._refusal)
        return app

    async def health(self) -> dict[str, str]:
        return {"status": "ok"}

    async def readiness(self) -> dict[str, str]:
        """A model that has failed is asked again, as the fault may be over, or one question's alone."""
        # A cascade still answers most questions without its fallback model, so that one is not counted.
        failing = self.scheduler.failing & set(self.predictors.values())
        probes = [(predictor, _probe(predictor.calibrator)) for predictor in failing]
        with suppress(TimeoutError):
            await asyncio.wait_for(self.scheduler.answers(probes), PROBE_SECONDS)
        if failing & self.scheduler.failing:
            raise HTTPException(503, "the model fails")
        if self.log:
            self.log.check()
        return {"status": "ok"}

    async def scrape(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> dict[str, Any]:
        listed = []
        for name, predictor in self.predictors.items():
            calibrator = predictor.calibrator
            asked = "; ".join(str(offer) for offer in offers({name: predictor}))
            description = f"{calibrator.run.model}, calibrated by {calibrator.method}. {asked}".strip()
            listed.append({"name": name, "description": description, "release_date": self.started})
        return {"models": listed}

    async def predict(self, request: Request) -> Response:
        body, predictors = await read_body(request, self.settings["grace"]), self.predictors
        name, questions = _name(body.get("calibrator", body.get("model")), predictors), body.get("questions")
        if not isinstance(questions, list) or not questions:
            raise HTTPException(422, 'the body needs "questions": a list of objects, each with a "question"')
        predictor, items, replies = predictors[name], {}, {}
        for place, question in enumerate(questions):
            try:
                query = parsed(Query, question)
                items[place] = _item(name, query, predictors)
                self.replays[name, query.form(predictor.calibrator)] = partial(_item, name, query)
            except LlmcalError as error:
                replies[place] = reply_of(None, client_id_in(question), Answer.missing(str(error)))
        if not items:
            raise HTTPException(422, f"question 0: {replies[0]['problem']}")
        await self._answer(request, items.values())
        if not any(item.result for item in items.values()):
            raise HTTPException(502, MODEL_FAILED)
        for place, item in items.items():
            notice = None if item.asked.task in (*predictor.calibrator.prompts, UNNAMED) else UNKNOWN_TASK
            answer_id = item.asked.question.id if item.result else None
            replies[place] = reply_of(answer_id, item.client_id, item.answer, notice)
        self._record(items.values())
        answers = [replies[place] for place in sorted(replies)]
        return self._sent(request, {"calibrator": name, "answers": answers})

    async def system_one(self, request: Request) -> Response:
        body, predictors = await read_body(request, self.settings["grace"]), self.predictors
        questions, model = body.get("questions"), body.get("model")
        if not isinstance(questions, dict) or not questions or body.get("assets"):
            raise HTTPException(422, 'the body needs "state" and "questions", and may hold no images')
        decisions, items, answers = [], [], {}
        for key, question in questions.items():
            try:
                decision = parsed(Decision, question)
                read = partial(decision.read, model, body.get("state"))
                offer, asked = read(predictors)
            except LlmcalError as error:
                raise _unprocessable(["questions", key], str(error)) from None
            self.replays[offer.name, offer.task, model == offer.name] = read
            decisions.append((decision, offer))
            items.append(_Item(offer.name, predictors[offer.name], asked))
        await self._answer(request, items)
        for key, (decision, offer), item in zip(questions, decisions, items, strict=True):
            answer = item.answer
            if not item.result or item.has_fallback_failed:
                raise HTTPException(502, answer.problem)
            if not answer.has_answer:  # that API cannot leave one question unanswered
                raise _unprocessable(["state"], str(answer.problem))
            notice = answer.problem or decision.notice(model, offer)
            ours = {"id": item.asked.question.id, "abstain": answer.abstain, "notice": notice}
            if answer.answered_by:
                ours |= {"answered_by": answer.answered_by, "calibrated": answer.calibrated}
            answers[key] = decision.reply(offer, answer) | ours
        self._record(items)
        usage = {"input_tokens": 0, "output_tokens": 0}  # nothing is billed
        names = ",".join(dict.fromkeys(item.name for item in items))
        response = self._sent(request, {"model": names, "answers": answers, "usage": usage})
        response.headers["x-typesafe-request-id"] = ",".join(str(one["id"]) for one in answers.values())
        return response

    async def _answer(self, request: Request, items: Collection[_Item]) -> None:
        """Wait until the items have their results, and drop the work if the client hangs up."""
        start, answering = time.perf_counter(), asyncio.create_task(self._ask_models(items))
        hung_up = asyncio.ensure_future(request.receive())  # after the body, only that message can come
        try:
            await asyncio.wait([answering, hung_up], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            raise HTTPException(503, "the service is shutting down") from None
        finally:
            answering.cancel()
            hung_up.cancel()
        if hung_up.done():
            raise ClientDisconnect
        answering.result()  # raises what the task raised
        self.metrics.seconds.observe(time.perf_counter() - start)

    async def _ask_models(self, items: Collection[_Item]) -> None:
        """What a cascade defers goes into the fallback model's queue, or abstains if that is full."""
        most = self.settings["max_queue"]
        if not self.scheduler.has_room(len(items), most):
            message = f"{most} questions are waiting already: try again shortly"
            raise HTTPException(429, message, {"Retry-After": "1"})
        results = await self.scheduler.answers([(item.predictor, item.asked) for item in items])
        deferred, work = [], []
        for item, result in zip(items, results, strict=True):
            item.result, fallback = result, item.predictor.fallback
            if fallback and result and result.row(0).answered_by == FALLBACK:
                deferred.append((item, result))
                work.append((fallback, fallback.as_own(item.asked)))
        replies: list[Answers | None] = [None] * len(work)
        if self.fallback_scheduler.has_room(len(work), most):
            replies = await self.fallback_scheduler.answers(work)
        for (item, result), (fallback, asked), reply in zip(deferred, work, replies, strict=True):
            item.has_fallback_failed = reply is None
            reply = reply or fallback.failed([asked], FALLBACK_FAILED)
            item.result = with_deferred(result, np.array([0]), reply, fallback.calibrator)

    def _record(self, items: Collection[_Item]) -> None:
        """The last step before a reply is sent, so that the log has no line of a request that is refused."""
        if log := self.log:
            entries = [
                log.entry(one.name, one.predictor.calibrator, one.result, one.asked.question, one.client_id)
                for one in items
                if one.result
            ]
            log.append(entries)
        for item in items:
            self.metrics.count_answer(item.name, item.answer)

    async def _check_key(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self.api_key and not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise HTTPException(401, "give the key as a bearer token", {"WWW-Authenticate": "Bearer"})

    def _sent(self, request: Request, content: Any, status: int = 200, headers: Any = None) -> Response:
        self.metrics.requests.labels(request.url.path, status).inc()
        return Response(json.dumps(content), status, headers, "application/json")

    async def _refusal(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return self._sent(request, {"detail": error.detail}, error.status_code, error.headers)
        if isinstance(error, OSError):  # the log is the only file that a request touches
            return self._sent(request, {"detail": f"the answer cannot be logged: {error.strerror}"}, 503)
        status = 499 if isinstance(error, ClientDisconnect) else 500  # 499 as nginx counts a client that left
        return self._sent(request, {"detail": "the service failed"}, status)


def _name(given: Any, predictors: Predictors) -> str:
    if given is None and len(predictors) == 1:
        return list(predictors)[0]
    if not isinstance(given, str) or given not in predictors:
        raise HTTPException(422, f'give "calibrator": one of {first_few(predictors, 50)}')
    return given


def _item(name: str, query: Query, predictors: Predictors) -> _Item:
    return _Item(name, predictors[name], query.asked(predictors[name].calibrator), query.id)


def _probe(calibrator: Calibrator) -> Asked:
    return Query.example(calibrator, first_task(calibrator)).asked(calibrator)


def _unprocessable(place: list[str], message: str) -> HTTPException:
    return HTTPException(422, [{"loc": ["body", *place], "msg": message, "type": "value_error"}])
