"""A local model's long requests give way to short ones, and a batch shares no trouble."""

import asyncio
import threading

import numpy as np
import pytest

from llmcal import Predictor
from llmcal.serving.predictor import new_question
from llmcal.serving.service import LONG_REQUEST, Scheduler
from tests.helpers import RANDOM_MODEL, STARTER
from tests.serving.running import until

pytestmark = RANDOM_MODEL

LONG = [" ".join(row["question"] for row in STARTER[start : start + 6]) for start in range(0, 72, 6)]


@pytest.fixture
def predictor(calibrators, monkeypatch):
    monkeypatch.setattr("llmcal.adapters.hf.passes.CPU_PASS_TOKENS", 256)
    return Predictor(calibrators / "colour.json")


def work(predictor, *texts):
    return [(predictor, new_question(predictor.calibrator, text)) for text in texts]


def watched(predictor):
    """Each forward pass's thread and tokens; and an event, without which the first does not go on."""
    passes, go_on = [], threading.Event()

    def note(_, inputs):
        passes.append((threading.get_ident(), inputs[0].numel()))
        assert go_on.wait(60)

    predictor.adapter.model.get_input_embeddings().register_forward_pre_hook(note)
    return passes, go_on


def test_a_short_request_is_answered_between_the_passes_of_a_long_one(predictor, monkeypatch):
    monkeypatch.setattr("llmcal.serving.service.HUGE_QUESTION", 100)
    assert sum(map(len, LONG)) > LONG_REQUEST
    expected = [answer.probabilities for answer in predictor.ask_many([*LONG, "Is it blue?"])]
    scheduler, (passes, go_on) = Scheduler(lambda _: None), watched(predictor)

    async def both():
        long = asyncio.create_task(scheduler.answers(work(predictor, *LONG)))
        await asyncio.to_thread(until, lambda: passes)
        short = asyncio.create_task(scheduler.answers(work(predictor, "Is it blue?")))
        await asyncio.to_thread(until, lambda: scheduler._short.busy_until > 0)
        go_on.set()
        return await long + await short

    found = [answers.row(0).probabilities for answers in asyncio.run(both())]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    short_pass = next(place for place, (thread, _) in enumerate(passes) if thread != passes[0][0])
    afterwards = [tokens for _, tokens in passes[short_pass + 1 :]]
    assert passes[0][1] > 128 and len(afterwards) > 10 and max(afterwards) <= 256 // 16


def test_a_long_request_that_is_dropped_gets_no_further_pass(predictor):
    predictor.ask("The first question also checks the fast path.")
    scheduler, (passes, go_on) = Scheduler(lambda _: None), watched(predictor)

    async def dropped():
        long = asyncio.create_task(scheduler.answers(work(predictor, *LONG)))
        await asyncio.to_thread(until, lambda: passes)
        long.cancel()
        await asyncio.wait([long])
        go_on.set()
        await asyncio.to_thread(until, lambda: 0 < scheduler._long.busy_until < np.inf)

    asyncio.run(dropped())
    assert len(passes) == 1 and not scheduler.failing


def test_a_question_that_breaks_its_batch_fails_alone(predictor, monkeypatch, caplog):
    texts, score, sizes = ["Is it red?", "Poison", "Is it blue?"], predictor.adapter.score, []
    expected = [predictor.ask(text).confidence for text in texts[::2]]

    def breaking(requests, grid):
        sizes.append(len(requests))
        if any(request.bare.question == "Poison" for request in requests):
            raise RuntimeError("a kernel failed")
        return score(requests, grid)

    monkeypatch.setattr(predictor.adapter, "score", breaking)
    scheduler = Scheduler(lambda _: None)
    red, poison, blue = asyncio.run(scheduler.answers(work(predictor, *texts)))
    assert [red.confidence[0], blue.confidence[0]] == pytest.approx(expected, abs=1e-3)
    assert poison is None and max(sizes) > 1 and "a kernel failed" in caplog.text
