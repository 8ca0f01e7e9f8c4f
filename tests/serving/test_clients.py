"""Clients are kept apart: a real service before a mock back end, so that torch need not load."""

import asyncio
import json
import resource
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import httpx2
import pytest
from typesafe_sdk import Choice, TypeSafeClient

import llmcal
from llmcal import LlmcalError
from llmcal.serving.service import Service
from tests.adapters.served.mock import prompt_of, running
from tests.helpers import RANDOM_MODEL, allowing, read_lines, write_csv
from tests.serving.running import QUESTIONS, started, until, write_calibrators

pytestmark = [*RANDOM_MODEL, allowing("sampling temperature")]

CONCURRENCY, MAX_QUEUE = 4, 40
COLOUR = {
    "type": "choice",
    "instructions": "Which colour?",
    "criteria": dict.fromkeys(["red", "green", "blue"]),
}
FAULTS = {"FAIL": 500, "REFUSE": 400, "LIMIT": 429}
URGENT = {"type": "noul", "instructions": "Is it urgent?"}


@pytest.fixture(scope="module")
def mock():
    with running() as server:
        server.lock = nullcontext()  # so that one reply can be held back
        server.handle_error = lambda *_: None  # such a reply may find the service gone
        yield server


@pytest.fixture(autouse=True)
def release(mock):
    """The back end refuses a question with a word of FAULTS, and holds a HOLD until this event is set."""
    event = threading.Event()

    def answer(body):
        prompt = prompt_of(body)
        if "HOLD" in prompt:
            event.wait(60)
        status = next((status for word, status in FAULTS.items() if word in prompt), None)
        return status and (status, f"raw words about {prompt}")

    mock.reset()
    mock.answer = answer
    yield event
    event.set()


@pytest.fixture(scope="module")
def folder(mock, tmp_path_factory):
    """`colour` is pooled, and `urgent` has a fit for its one task."""

    def fit(file, instruction):
        scores = mock.score(file, instruction=instruction, limit=None)
        return llmcal.fit(scores, method="vector", per_task=file.stem == "urgent")

    return write_calibrators(tmp_path_factory.mktemp("served"), 40, fit)


@pytest.fixture(scope="module")
def start(mock, folder):
    flags = ["--base-url", mock.url, "--retries", 0, "--concurrency", CONCURRENCY, "--max-queue", MAX_QUEUE]
    files = [folder / f"{name}.json" for name in QUESTIONS]
    return lambda log: started(files, *flags, "--grace", 1, "--log", log)


@pytest.fixture(scope="module")
def service(start, folder):
    with start(folder / "answers.jsonl") as one:
        yield one
        assert "Traceback" not in one.stderr.read_text()


@pytest.fixture
def log(service, folder):
    (folder / "answers.jsonl").write_bytes(b"")
    return folder / "answers.jsonl"


def system_one(service, questions, state="Hello", **fields):
    return service.client.post("/v1/systemone", json={"state": state, "questions": questions, **fields})


def readiness(service):
    return service.client.get("/readyz").status_code


def test_one_failing_and_one_slow_question_touch_no_other_client(service, mock, folder, release, tmp_path):
    texts = ["message 00 HOLD", "message 01 FAIL", *(f"message {number:02}" for number in range(2, 32))]
    with ThreadPoolExecutor(32) as clients:
        slow = clients.submit(service.predict, texts[0])
        until(lambda: mock.asked)
        failed, *others = clients.map(service.predict, texts[1:])
        assert not slow.done()
        release.set()
    file = write_csv(tmp_path / "new.csv", [["text"], *([text] for text in [texts[0], *texts[2:]])])
    rows = llmcal.predict(folder / "colour.json", file, model="served", base_url=mock.url)
    answers = [reply.json()["answers"][0] for reply in [slow.result(), *others]]
    assert len({row["confidence"] for row in rows}) == 31
    assert [a["confidence"] for a in answers] == pytest.approx([row["confidence"] for row in rows], abs=1e-9)
    assert [a["text"] for a in answers] == [row["answer"] for row in rows]
    assert failed.json()["answers"][0]["error"]
    assert not any("message" in reply.text for reply in [slow.result(), failed, *others])


@pytest.mark.parametrize("fault", FAULTS)
def test_the_back_ends_words_and_address_go_to_the_operator_alone(service, mock, fault):
    replies = service.predict(f"secret {fault}", "fine"), system_one(service, {"q": COLOUR}, fault)
    bad, good = replies[0].json()["answers"]
    assert bad["error"] and bad["abstain"] and good["text"] and replies[1].is_error
    assert not any(words in reply.text for reply in replies for words in ("raw words", "127.0.0.1"))
    assert any(
        "raw words" in line and f"secret {fault}" in line for line in service.stderr.read_text().split("\n")
    )


def test_a_large_request_takes_turns_with_a_later_one(service, mock, release):
    with ThreadPoolExecutor(2) as clients:
        large = clients.submit(service.answers, *(f"HOLD {number}" for number in range(32)))
        until(lambda: len(mock.asked) >= CONCURRENCY)
        clients.submit(service.answers, "later")
        until(lambda: service.metric("llmcal_waiting_questions") == 33)
        assert len(mock.asked) == CONCURRENCY
        overload = service.predict(*["one too many"] * (MAX_QUEUE - 32))
        release.set()
    assert (overload.status_code, len(large.result())) == (429, 32)
    assert ["later" in prompt_of(body) for body in mock.asked].index(True) < 16


def test_a_client_that_hangs_up_is_neither_paid_for_nor_logged(service, mock, log, release):
    with service.sent(*(f"HOLD {number}" for number in range(20))), service.sent("half", withheld=5):
        until(lambda: len(mock.asked) == CONCURRENCY)
    until(lambda: service.metric("llmcal_requests_total", status="499") == 2)
    assert service.metric("llmcal_waiting_questions") == 0
    release.set()
    kept = service.answers(*(f"next {number}" for number in range(20)))
    assert len(mock.asked) == CONCURRENCY + 20
    assert [line["id"] for line in read_lines(log)] == [answer["id"] for answer in kept]


def test_a_body_that_does_not_come_gets_a_408(service):
    with service.sent("half", withheld=5) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    "answered", [b"", b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n"], ids=["new", "used"]
)
@pytest.mark.parametrize("sent", [b"", b"POST /v1/predict HTTP/1.1\r\nHo"], ids=["silent", "half"])
def test_a_connection_without_whole_headers_is_closed(service, answered, sent):
    with socket.create_connection(("127.0.0.1", service.port), timeout=15) as connection:
        connection.sendall(answered)
        reply = b""
        while answered and not reply.endswith(b"}"):
            reply += connection.recv(1000)
        connection.sendall(sent)
        assert connection.recv(100) == b""


def test_an_answer_may_take_longer_than_headers_may(service, mock, release):
    with service.sent("HOLD") as slow:
        until(lambda: mock.asked)
        with socket.create_connection(("127.0.0.1", service.port), timeout=15) as later:
            assert later.recv(100) == b""
        release.set()
        assert slow.recv(100).startswith(b"HTTP/1.1 200")


def test_an_unknown_task_is_the_clients_mistake_or_gets_a_notice(service):
    unknown = {"question": "Hello", "task": "other"}
    refused = service.predict(unknown, calibrator="urgent")
    assert (refused.status_code, "none for other" in refused.text) == (422, True)
    bad, good = service.answers(unknown, "Hello", calibrator="urgent")
    assert "none for other" in bad["error"] and good["text"]
    noticed, plain = service.answers(unknown, "Hello")
    assert "not fitted on this task" in noticed["notice"] and plain["notice"] is None
    assert noticed["confidence"] == plain["confidence"]


def test_system_one_refuses_only_a_model_that_is_another_calibrator(service, log):
    refused = system_one(service, {"a": COLOUR, "b": URGENT}, model="colour")
    assert (refused.status_code, "belongs to the calibrator urgent" in refused.text) == (422, True)
    assert not read_lines(log)
    assert system_one(service, {"q": URGENT}, model="urgent").json()["answers"]["q"]["notice"] is None
    described = COLOUR | {"criteria": COLOUR["criteria"] | {"red": "like blood"}}
    assert "descriptions" in system_one(service, {"q": described}).json()["answers"]["q"]["notice"]
    assert "colour answered" in system_one(service, {"q": COLOUR}, model="x").json()["answers"]["q"]["notice"]
    with TypeSafeClient(api_key="any", base_url=service.url) as client:
        question = Choice(instructions="Which colour?", criteria=described["criteria"])
        assert client.system_one(state="Hello", questions={"q": question}).answers["q"].choice


def test_readiness_follows_the_back_end_and_not_one_question(service, mock):
    assert service.answers("FAIL")[0]["error"] and readiness(service) == 200
    assert (service.predict("LIMIT").status_code, readiness(service)) == (502, 200)
    working, mock.answer = mock.answer, lambda _: (503, "down")
    assert (service.predict("Hello").status_code, readiness(service)) == (502, 503)
    assert service.client.get("/healthz").status_code == 200
    mock.answer = working
    assert readiness(service) == 200
    asked = len(mock.asked)
    assert (readiness(service), len(mock.asked)) == (200, asked)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the file size of another process")
def test_a_log_without_room_keeps_no_line_of_a_refused_request(service, log):
    service.predict(*["Hello"] * 30)
    before, limits = log.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (len(before) + 300, limits[1]))
    try:
        statuses = system_one(service, {"a": COLOUR, "b": URGENT}).status_code, readiness(service)
    finally:
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, limits)
    assert (*statuses, readiness(service)) == (503, 503, 200)
    assert log.read_bytes() == before


def test_a_fault_of_the_service_itself_is_counted(mock, folder, monkeypatch):
    predictor = llmcal.Predictor(folder / "colour.json", base_url=mock.url)
    service = Service({"colour": predictor}, "", None, {"grace": 60, "max_queue": 1})
    monkeypatch.setattr(service, "_record", lambda *_: 1 / 0)
    transport = httpx2.ASGITransport(service.app(), raise_app_exceptions=False)
    client = httpx2.AsyncClient(transport=transport, base_url="http://test")
    reply = asyncio.run(client.post("/v1/predict", json={"questions": [{"question": "Hello"}]}))
    labels = {"route": "/v1/predict", "status": "500"}
    assert (
        reply.status_code,
        service.metrics.registry.get_sample_value("llmcal_requests_total", labels),
    ) == (500, 1)


def test_a_clients_id_comes_back_and_joins_its_label_to_the_log(service, folder, log, tmp_path):
    tickets = [{"question": f"ticket {number}", "id": f"T-{number}" if number else 0} for number in range(35)]
    answers = service.answers(*tickets, "no id", {"question": "bad", "id": [1]}, {"id": "empty"})
    assert [a["client_id"] for a in answers] == [*(one["id"] for one in tickets), None, None, "empty"]
    assert "its id must" in answers[-2]["error"]

    def checked(header, ids):
        rows = [[*names, QUESTIONS["colour"][1][place % 3]] for place, names in enumerate(ids)]
        key = write_csv(tmp_path / "key.csv", [[*header, "label"], *rows])
        return llmcal.check(folder / "colour.json", log, answer_key=key)["tests"]

    by_service, by_client = ([[a[name]] for a in answers[:32]] for name in ("id", "client_id"))
    expected = checked(["id"], by_service)
    assert expected[0]["n"] == 32
    service.predict(tickets[3])  # a retry counts once
    assert checked(["client_id"], by_client) == checked(["id"], by_client) == expected
    with pytest.raises(LlmcalError, match="no label for these rows"):  # row numbers are no clients' ids
        checked(["id", "client_id"], [[number, "T-1"] for number in range(5)])
    service.predict({"question": "another question", "id": "T-3"})
    with pytest.raises(LlmcalError, match="line 38: the client's id T-3 was given to different questions"):
        checked(["client_id"], by_client)
    assert checked(["id"], by_service) == expected


@allowing("labels come from")
def test_sighup_loses_no_request_and_a_bad_file_changes_nothing(service, mock, folder, log, release):
    file = folder / "colour.json"
    earlier, (before,) = file.read_bytes(), service.answers("Hello")
    file.write_text("{")
    service.reload("Not reloaded")
    file.write_bytes(earlier)
    assert service.answers("Hello")[0]["confidence"] == before["confidence"]
    scores = mock.score(folder / "colour.csv", instruction="Which colour?", limit=None)
    refitted = llmcal.fit(scores, method="temperature", out=file)
    with ThreadPoolExecutor(1) as client:
        in_flight = client.submit(service.answers, "HOLD")
        until(lambda: "HOLD" in json.dumps(mock.asked[-1]))
        service.reload("Reloaded")
        (after,) = service.answers("Hello")
        release.set()
    file.write_bytes(earlier)
    service.reload("Reloaded")
    expected = llmcal.Predictor(refitted, base_url=mock.url).ask("Hello").confidence
    assert after["confidence"] == pytest.approx(expected) != before["confidence"]
    digests = {line["id"]: line["calibrator"] for line in read_lines(log)}
    assert digests[after["id"]] == refitted.digest != digests[before["id"]]
    assert digests[in_flight.result()[0]["id"]] == digests[before["id"]]


def test_sigterm_finishes_what_it_can_and_waits_for_no_client(start, mock, tmp_path):
    holding, stopping = mock.answer, threading.Event()
    mock.answer = lambda body: stopping.wait(60) and None if "soon" in prompt_of(body) else holding(body)
    with start(tmp_path / "log.jsonl") as service, ThreadPoolExecutor(2) as clients:
        soon, never = (clients.submit(service.predict, text) for text in ("soon", "HOLD"))
        until(lambda: len(mock.asked) == 2)
        with service.sent("half a head", withheld=100) as idle, service.sent("half a body", withheld=5):
            service.metric("llmcal_waiting_questions")  # by its reply, both connections have been taken
            service.process.send_signal(signal.SIGTERM)
            assert idle.recv(100) == b""
            stopping.set()
            assert service.process.wait(30) == 0
        assert (soon.result().status_code, never.result().status_code) == (200, 503)
        assert len(read_lines(tmp_path / "log.jsonl")) == 1 and "Traceback" not in service.stderr.read_text()


@allowing("cut short")
def test_after_a_kill_check_reads_every_answer_that_was_sent(start, folder, tmp_path):
    log, received = tmp_path / "log.jsonl", {}

    def ask(number):
        try:
            (answer,) = service.answers(f"message {number}")
        except httpx2.TransportError:
            return
        received[answer["id"]] = answer["text"]
        if len(received) >= 50:
            service.process.kill()

    with start(log) as service, ThreadPoolExecutor(8) as clients:
        list(clients.map(ask, range(100)))
    assert 50 <= len(received) < 100
    with log.open("a") as file:
        file.write('{"format_version": 1, "ti')
    key = write_csv(tmp_path / "key.csv", [["id", "label"], *received.items()])
    assert llmcal.check(folder / "colour.json", log, answer_key=key)["labelled"] == len(received)
