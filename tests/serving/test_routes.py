"""The routes, called within this process so that `make mutants` sees them, before a mock back end."""

import asyncio
import warnings

import httpx2
import numpy as np
import pytest
from scipy.special import softmax

import llmcal
from llmcal.serving.answer_files import Log
from llmcal.serving.service import Service
from tests.adapters.served.mock import completion, prompt_of, running
from tests.helpers import RANDOM_MODEL, allowing, read_lines, write_csv

pytestmark = [*RANDOM_MODEL, allowing("sampling temperature")]

TEAMS = ["account", "billing", "shipping"]
SURE, UNSURE = np.log([0.9, 0.06, 0.03]), np.log([0.34, 0.33, 0.32])


def answer(body):
    """The large model is sure of the team that a text names, and the small one only if the text is easy."""
    prompt = prompt_of(body)
    if "FAIL" in prompt and body["model"] == "large":
        return 500, "raw words"
    if not (named := [team for team in TEAMS if f"for-{team[:3]}" in prompt]):
        return None
    is_sure = body["model"] == "large" or "easy" in prompt
    values = dict(zip(TEAMS, np.roll(SURE, TEAMS.index(named[0])) if is_sure else UNSURE, strict=True))
    listed = sorted(TEAMS, key=prompt.rfind)
    return completion(body, {f" {letter}": values[team] for letter, team in zip("ABC", listed, strict=True)})


@pytest.fixture(scope="module")
def predictors(tmp_path_factory):
    """A plain calibrator, and a cascade whose fallback was fitted on the labels in reverse."""
    teams = [TEAMS[row % 3] for row in range(240)]
    rows = [[f"{'easy' if row % 4 else 'hard'} {row} for-{team[:3]}", team] for row, team in enumerate(teams)]
    file = write_csv(tmp_path_factory.mktemp("routes") / "tickets.csv", [["text", "label"], *rows])
    with running() as mock, warnings.catch_warnings():
        warnings.simplefilter("ignore", llmcal.LlmcalWarning)
        mock.answer, server = answer, {"base_url": mock.url, "retries": 0}
        small = llmcal.score("small", file, labels=TEAMS, instruction="Which team?", **server)
        large = llmcal.score("large", file, labels=TEAMS[::-1], instruction="Which team?", **server)
        cascade = llmcal.fit(small.without_labels(), fallback=large.without_labels(), agreement=0.9)
        found = {
            "plain": llmcal.Predictor(llmcal.fit(small, method="temperature"), **server),
            "cascade": llmcal.Predictor(cascade, fallback={"model": "large", **server}, **server),
        }
        yield found


@pytest.fixture
def service(predictors, tmp_path):
    return Service(predictors, "key", Log(tmp_path / "log.jsonl", False), {"grace": 60, "max_queue": 8})


def post(service, route, key="key", **body):
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(service.app()), base_url="http://test")
    return asyncio.run(client.post(route, json=body, headers={"Authorization": f"Bearer {key}"}))


def predicted(service, name, *questions):
    return post(service, "/v1/predict", calibrator=name, questions=questions).json()["answers"]


def test_a_deferred_question_gets_the_fallbacks_probabilities_in_the_primarys_order(service):
    texts = [f"hard for-{team[:3]}" for team in TEAMS] + ["easy for-bil", "hard FAIL for-acc"]
    *deferred, kept, failed = predicted(service, "cascade", *({"question": text} for text in texts))
    for index, one in enumerate(deferred):
        assert (one["text"], one["index"], one["answered_by"]) == (TEAMS[index], index, "fallback")
        assert one["probabilities"] == pytest.approx(softmax(np.roll(SURE, index)))
    assert (kept["text"], kept["answered_by"], kept["abstain"]) == ("billing", "model", False)
    assert (failed["confidence"], failed["abstain"], bool(failed["error"])) == (None, True, True)
    assert [line["answer"] for line in read_lines(service.log.path)] == [*TEAMS, "billing", None]
    counted = service.metrics.registry.get_sample_value
    assert counted("llmcal_handed_on_total", {"calibrator": "cascade"}) == 4
    assert counted("llmcal_answers_total", {"calibrator": "cascade", "outcome": "answered"}) == 4


@allowing("has no answer")
def test_in_python_a_question_that_the_fallback_fails_on_abstains_alone(predictors):
    texts = ["hard for-acc", "hard FAIL for-acc", "easy for-bil", "hard for-shi"]
    answers = predictors["cascade"].ask_many(texts)
    assert [one.text for one in answers] == ["account", "", "billing", "shipping"]
    assert [one.abstain for one in answers] == [False, True, False, False]
    assert predictors["cascade"].ask(texts[1]).abstain


def test_the_fallback_is_asked_with_the_labels_in_its_own_order(service, monkeypatch):
    adapter, seen = service.predictors["cascade"].fallback.adapter, []
    score = adapter.score
    monkeypatch.setattr(adapter, "score", lambda asked, *rest: seen.extend(asked) or score(asked, *rest))
    predicted(service, "cascade", {"question": "hard for-shi"})
    assert [list(request.bare.options) for request in seen] == [TEAMS[::-1]]


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        ({"question": 7}, "question"),
        ({"options": "account"}, "options"),
        ({"options": [["account"]]}, "options"),
        ({"task": 1}, "task"),
        ({"context": "a passage"}, "context"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_a_malformed_question_fails_alone_and_keeps_its_id(service, bad, field):
    good = {"question": "easy for-shi", "id": 5}
    refused, answered = predicted(service, "plain", good | bad | {"id": "mine"}, good)
    assert field in refused["error"] and (refused["client_id"], refused["abstain"]) == ("mine", True)
    assert (answered["text"], answered["client_id"]) == ("shipping", 5)
    assert [line["id"] for line in read_lines(service.log.path)] == [answered["id"]]


def test_system_one_gives_each_criterion_its_own_probability(service):
    levels = ["Shipping", "account", "billing"]
    questions = {
        kind: {"type": kind, "instructions": "which team?", "criteria": criteria}
        for kind, criteria in (("choice", dict.fromkeys(levels)), ("score", levels))
    }
    reply = post(service, "/v1/systemone", model="plain", state="easy for-shi", questions=questions)
    choice, score = reply.json()["answers"].values()
    p = softmax(SURE / service.predictors["plain"].calibrator.calibration_temperature)
    assert choice["choice"] == "Shipping" and choice["confidence"] == pytest.approx(p[0])
    assert choice["probabilities"] == pytest.approx(dict(zip(levels, p, strict=True)))
    assert score["probabilities"] == pytest.approx(dict(zip("012", p, strict=True)))
    assert score["score"] == pytest.approx(p[1] + 2 * p[2]) and score["legend"]["0"] == "Shipping"


def test_a_refused_request_gets_its_status_and_leaves_no_line(service):
    one = {"question": "easy for-shi"}
    replies = [
        post(service, "/v1/predict", key="other", calibrator="plain", questions=[one]),
        post(service, "/v1/predict", calibrator="plain", questions=[one] * 65),
        post(service, "/v1/predict", questions=[one]),
        post(service, "/v1/predict", calibrator="plain", questions=["no object"]),
        post(service, "/v1/systemone", state="easy for-shi", questions={"q": {"type": "other"}}),
    ]
    assert [reply.status_code for reply in replies] == [401, 413, 422, 422, 422]
    assert not read_lines(service.log.path)
