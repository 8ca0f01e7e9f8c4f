"""The served adapter against a small server on loopback."""

import json
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from scipy.special import log_softmax

import llmcal
from llmcal import LlmcalError
from tests.helpers import read_csv, write_questions

KEY = "sk-not-a-real-key"
PROBES = 2  # requests before the first question


def truth(prompt, temperature=1.0):
    """Log-probabilities of A to D and of two other tokens."""
    return log_softmax(np.random.default_rng(zlib.crc32(prompt.encode())).normal(size=6) / temperature)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.seen.append((body, self.headers["Authorization"]))
            fault = server.fault(len(server.seen) - PROBES, body)
        if fault == "die":
            return None
        if fault == "slow":
            time.sleep(1)
            return None
        if isinstance(fault, int):
            return self.reply(fault, {"error": {"message": f"no: {self.headers['Authorization']}"}})
        chat = "messages" in body
        prompt = body["messages"][-1]["content"] if chat else body["prompt"]
        tokens = [" " * (not chat) + letter for letter in "ABCD"] + [" the", "\n"]
        top = dict(zip(tokens, truth(prompt, body["temperature"] if server.tempers else 1), strict=True))
        if fault == "missing":
            del top[" B"]
        if fault == "absent":
            top[" B"] = -9999.0
        listed = {"content": [{"top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()]}]}
        logprobs = None if fault == "bare" else listed if chat else {"top_logprobs": [top]}
        return self.reply(200, {"choices": [{"logprobs": logprobs}]})

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.tempers, server.fault, server.lock = [], False, lambda *_: None, threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def score(server, **options):
    return llmcal.score("served", "starter", base_url=server.url, **{"limit": 12, "concurrency": 3} | options)


def expected(scores):
    prompt = scores.provenance["starter"].prompt
    return [
        truth(prompt.request(*pair).contexts[0])[:4]
        for pair in zip(scores.questions, scores.options, strict=True)
    ]


@pytest.mark.parametrize("chat", [False, True])
def test_options_are_read_from_the_top_list(server, chat):
    scores = score(server, chat=chat)
    np.testing.assert_allclose(scores.logprobs, expected(scores))
    assert {(b["temperature"], b["top_p"], b["top_k"]) for b, _ in server.seen[PROBES:]} == {(1, 1, -1)}


@pytest.mark.parametrize("tempers", [False, True])
def test_the_calibrator_records_whether_log_probabilities_include_the_temperature(server, tempers, tmp_path):
    server.tempers = tempers
    llmcal.fit(score(server)).save(tmp_path / "c.json")
    details = llmcal.load_calibrator(tmp_path / "c.json").provenance["starter"].details
    assert details["logprobs_include_sampling_temperature"] is tempers


def test_a_server_that_refuses_unknown_parameters(server):
    server.fault = lambda _, body: 400 if "top_k" in body else None
    scores = score(server)
    np.testing.assert_allclose(scores.logprobs, expected(scores))


@pytest.mark.parametrize("fault", [429, 500, "slow", "die"])
def test_a_passing_fault_is_retried(server, fault):
    server.fault = lambda count, _: fault if count == 3 else None
    scores = score(server, timeout=0.5)
    np.testing.assert_allclose(scores.logprobs, expected(scores))
    assert len(server.seen) > PROBES + 12


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (429, "429.*--concurrency"),
        (500, "500"),
        ("slow", "timed out"),
        ("die", "cannot reach"),
        ("bare", "without top"),
    ],
)
def test_a_lasting_fault_is_explained_and_loses_nothing(server, tmp_path, fault, message):
    server.fault = lambda count, _: fault if count > 7 else None
    with pytest.raises(LlmcalError, match=message):
        score(server, out=tmp_path, retries=0, timeout=0.5)
    server.seen, server.fault = [], lambda *_: None
    scores = score(server, out=tmp_path)
    assert len(server.seen) == PROBES + 5
    np.testing.assert_allclose(scores.logprobs, expected(scores))


@pytest.mark.parametrize("fault", ["missing", "absent"])
def test_a_missing_option_is_bounded_counted_and_reported(server, fault):
    server.fault = lambda count, _: fault if count == 2 else None
    scores = score(server)
    ((row, slot),) = np.argwhere(scores.features["bounded"])
    assert slot == 1
    assert -20 < scores.logprobs[row, 1] <= scores.logprobs[row, [0, 2, 3]].min()
    figures = llmcal.evaluate(scores)["pooled"]
    assert figures["with_bounded_options"] == 1
    assert "upper bound" in figures["warnings"][0]


def test_the_key_is_sent_but_never_stored_printed_or_redirected(server, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    command = "score", "--model", "m", "--task", "starter", "--base-url", server.url, "--out", tmp_path
    cli(*command, "--limit", 4)
    assert {header for _, header in server.seen} == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for status in (401, 500, 307):
        server.seen, server.fault = [], lambda *_, status=status: status
        assert KEY not in cli(*command, "--limit", 5, "--retries", 0, status=1).err
        assert len(server.seen) == 1


def test_a_served_calibrator_needs_its_url_again(server, cli, tmp_path):
    llmcal.fit(score(server)).save(calibrator := tmp_path / "c.json")
    new = write_questions(tmp_path / "new.jsonl", 3)
    command = "predict", "--calibrator", calibrator, new, "--model", "served", "--out", tmp_path / "p.csv"
    assert "--base-url" in cli(*command, status=1).err
    cli(*command, "--base-url", server.url)
    assert len(read_csv(tmp_path / "p.csv")) == 3
