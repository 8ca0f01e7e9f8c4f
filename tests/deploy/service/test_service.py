import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient, TypeSafeUnprocessableEntityError

import llmcal
from tests.helpers import RANDOM_MODEL, STARTER, allowing, read_lines, write_csv

pytestmark = RANDOM_MODEL

KEY = "the-key"
TEXTS = [row["question"] for row in STARTER[100:196]]
COLOURS = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "answers.jsonl"


@pytest.fixture(scope="module")
def service(start, log):
    with start("--log", log, key=KEY) as running:
        yield running


def predicted(calibrators, tiny_folder, folder, texts, name="colour"):
    file = write_csv(folder / "new.csv", [["text"], *([text] for text in texts)])
    return llmcal.predict(calibrators / f"{name}.json", file, model=tiny_folder)


def metrics(service):
    families = text_string_to_metric_families(service.client.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_32_clients_get_what_predict_gives_and_share_passes(service, calibrators, tiny_folder, tmp_path):
    before = metrics(service)
    with ThreadPoolExecutor(32) as clients:
        answers = [reply.json()["answers"][0] for reply in clients.map(service.predict, TEXTS)]
    rows = predicted(calibrators, tiny_folder, tmp_path, TEXTS)
    expected = [[row[f"prob_{colour}"] for colour in COLOURS] for row in rows]
    assert np.ptp(expected, axis=0).min() > 0.01
    np.testing.assert_allclose([answer["probabilities"] for answer in answers], expected, atol=1e-3)
    assert [(a["text"], a["abstain"]) for a in answers] == [(row["answer"], row["abstain"]) for row in rows]
    passes = metrics(service)["llmcal_batch_questions_count"] - before["llmcal_batch_questions_count"]
    assert passes < len(TEXTS)


def test_the_official_client_needs_only_another_url(service, calibrators, tiny_folder, tmp_path):
    state = " ".join(TEXTS[:16])
    questions = {
        "colour": Choice(instructions="Which colour?", criteria=dict.fromkeys(["red", "blue", "green"])),
        "level": Score(instructions="Which colour?", criteria=["green", "red", "blue"]),
        "urgent": Noul(instructions="Is it urgent?"),
    }
    with TypeSafeClient(api_key=KEY, base_url=service.url) as client:
        answers = client.system_one(state=state, questions=questions).answers
        assert [model.name for model in client.models.list().models] == ["colour", "urgent"]
        with pytest.raises(
            TypeSafeUnprocessableEntityError, match=r"Loaded are colour.*Which colour.*urgent"
        ):
            client.system_one(state="Hello", questions={"q": Noul(instructions="Is it spam?")})
    (colour,) = predicted(calibrators, tiny_folder, tmp_path, [state])
    (urgent,) = predicted(calibrators, tiny_folder, tmp_path, [state], "urgent")
    assert answers["colour"].choice == colour["answer"]
    assert answers["colour"].probabilities == pytest.approx(
        {c: colour[f"prob_{c}"] for c in COLOURS}, abs=1e-3
    )
    assert answers["level"].score == pytest.approx(colour["prob_red"] + 2 * colour["prob_blue"], abs=2e-3)
    assert answers["urgent"].noul == pytest.approx(urgent["prob_yes"], abs=1e-3)


def test_only_the_health_check_needs_no_key(service):
    statuses = [
        httpx2.get(service.url + route, trust_env=False).status_code
        for route in ("/healthz", "/metrics", "/v1/models")
    ]
    assert statuses == [200, 401, 401]
    assert service.client.post("/v1/predict", headers={"Authorization": "Bearer other"}).status_code == 401


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"x" * (2**20 + 1), 413, "over the limit"),
        (json.dumps({"calibrator": "colour", "questions": [{"question": "a"}] * 65}), 413, "limit of 64"),
        (b"{", 422, "not valid JSON"),
        (b"[]", 422, "JSON object"),
        (json.dumps({"questions": [{"question": "a"}]}), 422, "one of colour, urgent"),
        (
            json.dumps({"calibrator": "colour", "questions": [{"question": "a", "options": ["x", "y"]}]}),
            422,
            "labels",
        ),
    ],
    ids=range(6),
)
def test_bad_requests_are_refused_with_their_cause(service, body, status, cause):
    reply = service.client.post("/v1/predict", content=body)
    assert (reply.status_code, cause in reply.json()["detail"]) == (status, True), reply.text


def test_one_bad_question_fails_alone(service):
    bad, good = service.predict({"question": None}, "Is it blue?").json()["answers"]
    assert bad["error"] and bad["abstain"] and bad["confidence"] is None
    assert good["text"] in COLOURS


def test_the_log_has_the_id_and_not_the_text(service, log):
    (answer,) = service.predict("A private matter").json()["answers"]
    assert {key: read_lines(log)[-1][key] for key in ("id", "confidence")}.items() <= answer.items()
    assert "private" not in log.read_text()


def test_overload_gets_429_and_sigterm_finishes_what_is_in_flight(start):
    long = [f"{text} " * 12 for text in TEXTS[:64]]
    with start("--max-queue", 4) as service, ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(lambda _: service.predict(*long), range(8)))
        assert {reply.status_code for reply in replies} == {200, 429}
        while True:
            in_flight = clients.submit(service.predict, *long)
            while not in_flight.done() and not metrics(service)["llmcal_waiting_questions"]:
                time.sleep(0.001)
            if not in_flight.done():
                break
        service.process.send_signal(signal.SIGTERM)
        assert len(in_flight.result().json()["answers"]) == 64
        assert service.process.wait(30) == 0


@allowing("cut short")
def test_after_a_kill_check_reads_every_answer_that_was_sent(start, calibrators, tmp_path):
    log, received = tmp_path / "log.jsonl", {}

    def ask(text):
        try:
            (answer,) = service.predict(text).json()["answers"]
        except httpx2.TransportError:
            return
        received[answer["id"]] = answer["text"]
        if len(received) >= 50:
            service.process.kill()

    with start("--log", log) as service, ThreadPoolExecutor(8) as clients:
        list(clients.map(ask, TEXTS * 2))
    assert 50 <= len(received) < 2 * len(TEXTS)
    with log.open("a") as file:
        file.write('{"format_version": 1, "ti')
    key = write_csv(tmp_path / "key.csv", [["id", "label"], *received.items()])
    result = llmcal.check(calibrators / "colour.json", log, answer_key=key)
    assert result["labelled"] == len(received)


def test_another_address_needs_a_key(cli, calibrators):
    refusal = cli("serve", "--calibrator", calibrators / "colour.json", "--host", "0.0.0.0", status=1)
    assert "LLMCAL_API_KEY" in refusal.err
