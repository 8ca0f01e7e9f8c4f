"""The service's routes."""

import asyncio
import hmac
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from llmcal.deploy.answer_files import Log
from llmcal.deploy.new_questions import Asked, new_question
from llmcal.deploy.predictor import Predictor
from llmcal.deploy.service import decision_api
from llmcal.deploy.service.bodies import read_json
from llmcal.deploy.service.monitoring import Metrics
from llmcal.deploy.service.queueing import Batcher, Overloaded
from llmcal.errors import LlmcalError, first_few
from llmcal.record.answers import Answer

MAX_QUESTIONS = 64  # in one request
QUESTION_KEYS = {"question", "options", "context", "task"}


class Service:
    def __init__(
        self, predictors: Mapping[str, Predictor], api_key: str, log: Log | None, most_waiting: int
    ) -> None:
        self.predictors, self.api_key, self.log = predictors, api_key, log
        self.metrics = Metrics(lambda: self.batcher.waiting)
        self.batcher: Batcher = Batcher(most_waiting, self.metrics.batch_size.observe)
        self.offers = decision_api.offers(
            {name: predictor.calibrator for name, predictor in predictors.items()}
        )
        self.started = date.today().isoformat()

    def app(self) -> FastAPI:
        app = FastAPI(title="llmcal", openapi_url=None)
        keyed = [Depends(self._check_key)]
        app.get("/healthz")(self.health)
        app.get("/metrics", dependencies=keyed)(self.scrape)
        app.get("/v1/models", dependencies=keyed)(self.models)
        app.post("/v1/predict", dependencies=keyed)(self.predict)
        app.post("/v1/systemone", dependencies=keyed)(self.system_one)
        app.exception_handler(HTTPException)(self._refusal)
        return app

    async def health(self) -> Response:
        return JSONResponse({"status": "ok"})

    async def scrape(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        listed = []
        for name, predictor in self.predictors.items():
            calibrator = predictor.calibrator
            asked = "; ".join(str(offer) for offer in self.offers if offer.name == name)
            description = f"{calibrator.run.model}, calibrated by {calibrator.method}. {asked}".strip()
            listed.append({"name": name, "description": description, "release_date": self.started})
        return JSONResponse({"models": listed})

    async def predict(self, request: Request) -> Response:
        body = await read_json(request)
        name, questions = self._name(body.get("calibrator", body.get("model"))), body.get("questions")
        if not isinstance(questions, list) or not questions:
            raise HTTPException(422, 'the body needs "questions": a list of objects, each with a "question"')
        _check_count(len(questions))
        asked, replies = {}, {}
        for place, question in enumerate(questions):
            try:
                asked[place] = self._asked(name, question)
            except LlmcalError as error:
                replies[place] = _reply(None, Answer.missing(str(error)))
        if not asked:
            raise HTTPException(422, f"question 0: {replies[0]['problem']}")
        (answered,) = await self._answer([(name, list(asked.values()))])
        replies |= {place: _reply(*pair) for place, pair in zip(asked, answered, strict=True)}
        return self._sent(
            request, {"calibrator": name, "answers": [replies[place] for place in sorted(replies)]}
        )

    async def system_one(self, request: Request) -> Response:
        body = await read_json(request)
        questions = body.get("questions")
        if not isinstance(questions, dict) or not questions or body.get("assets"):
            raise HTTPException(422, 'the body needs "state" and "questions", and may hold no images')
        _check_count(len(questions))
        offers, work = [], []
        for key, question in questions.items():
            try:
                offers.append(offer := decision_api.match(question, body.get("model"), self.offers))
                work.append((offer.name, [decision_api.as_asked(offer, body.get("state"))]))
            except LlmcalError as error:
                raise HTTPException(
                    422, [{"loc": ["body", "questions", key], "msg": str(error), "type": "value_error"}]
                ) from None
        answers = {}
        for (key, question), offer, ((answer_id, answer),) in zip(
            questions.items(), offers, await self._answer(work), strict=True
        ):
            if answer.problem:  # that API has no way to mark an answer as doubtful
                raise HTTPException(
                    422, [{"loc": ["body", "state"], "msg": answer.problem, "type": "value_error"}]
                )
            answers[key] = decision_api.shaped(question, offer, answer) | {
                "id": answer_id,
                "abstain": answer.abstain,
            }
        usage = {"input_tokens": 0, "output_tokens": 0}  # nothing is billed
        response = self._sent(
            request,
            {"model": ",".join(dict.fromkeys(o.name for o in offers)), "answers": answers, "usage": usage},
        )
        response.headers["x-typesafe-request-id"] = ",".join(str(one["id"]) for one in answers.values())
        return response

    async def _answer(self, work: Sequence[tuple[str, list[Asked]]]) -> list[list[tuple[str, Answer]]]:
        """Each answer with its id, once it is in the log."""
        start = time.perf_counter()
        try:
            futures = self.batcher.submit([(self.predictors[name], asked) for name, asked in work])
            results = await asyncio.gather(*map(asyncio.wrap_future, futures))
        except Overloaded:
            message = f"{self.batcher.most_waiting} questions are waiting already: try again shortly"
            raise HTTPException(429, message, {"Retry-After": "1"}) from None
        except LlmcalError as error:
            raise HTTPException(502, f"the model failed: {error}") from None
        self.metrics.seconds.observe(time.perf_counter() - start)
        named = []
        for (name, asked), answers in zip(work, results, strict=True):
            if self.log and self.log.with_text:
                contexts = np.fromiter((one.question.context or None for one in asked), object)
                answers = replace(answers, others={"context": contexts})
            try:
                if self.log:
                    self.log.append(self.log.entries(name, self.predictors[name].calibrator, answers))
            except OSError as error:
                raise HTTPException(503, f"the answer cannot be logged: {error.strerror}") from None
            rows = [answers.row(row) for row in range(len(answers))]
            self.metrics.count_answers(name, rows)
            named.append(list(zip(answers.ids, rows, strict=True)))
        return named

    def _name(self, given: Any) -> str:
        if given is None and len(self.predictors) == 1:
            return list(self.predictors)[0]
        if not isinstance(given, str) or given not in self.predictors:
            raise HTTPException(422, f'give "calibrator": one of {first_few(self.predictors, 50)}')
        return given

    def _asked(self, name: str, question: Any) -> Asked:
        if not isinstance(question, dict):
            raise LlmcalError("it must be an object with question, and any of options, context and task")
        if stray := sorted(question.keys() - QUESTION_KEYS):
            raise LlmcalError(
                f"it has {first_few(stray)}, but takes only question, options, context and task"
            )
        options, task = question.get("options"), question.get("task")
        if options is not None and not (
            isinstance(options, list) and all(isinstance(o, str | int | float) for o in options)
        ):
            raise LlmcalError("its options must be a list of texts")
        if not isinstance(task, str | None):
            raise LlmcalError("its task must be text")
        calibrator, context = self.predictors[name].calibrator, question.get("context")
        if context and not any(
            prompt.context_columns or prompt.question_template for prompt in calibrator.prompts_for(task)
        ):
            raise LlmcalError("this calibrator was fitted without context, so it takes none")
        return new_question(calibrator, question.get("question"), options, task, context, force=False)

    async def _check_key(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self.api_key and not hmac.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise HTTPException(
                401, "give the service's key as a bearer token", {"WWW-Authenticate": "Bearer"}
            )

    def _sent(self, request: Request, content: Any, status: int = 200, headers: Any = None) -> Response:
        self.metrics.requests.labels(request.url.path, status).inc()
        return Response(json.dumps(content), status, headers, "application/json")

    async def _refusal(self, request: Request, error: HTTPException) -> Response:
        return self._sent(request, {"detail": error.detail}, error.status_code, error.headers)


def _check_count(count: int) -> None:
    if count > MAX_QUESTIONS:
        raise HTTPException(413, f"{count:,} questions are over the limit of {MAX_QUESTIONS} in one request")


def _reply(answer_id: str | None, answer: Answer) -> dict[str, Any]:
    reply = {"id": answer_id, **vars(answer)}
    return (
        reply
        if answer.has_answer
        else reply | {"index": None, "text": None, "confidence": None, "error": answer.problem}
    )
