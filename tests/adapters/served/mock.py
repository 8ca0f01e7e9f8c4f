"""A small OpenAI-compatible server on loopback, whose faults and habits each test sets."""

import json
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from scipy.special import log_softmax

import llmcal


def truth(prompt, temperature=1.0):
    """Log-probabilities of A to D and of two other tokens."""
    return log_softmax(np.random.default_rng(zlib.crc32(prompt.encode())).normal(size=6) / temperature)


def prompt_of(body):
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


def top_list(body, temperature=1.0):
    tokens = [letter if "messages" in body else f" {letter}" for letter in "ABCD"] + [" the", "\n"]
    return dict(zip(tokens, truth(prompt_of(body), temperature), strict=True))


def completion(body, top=None, text="", **message):
    if "messages" not in body:
        return {"choices": [{"text": text, "logprobs": top and {"top_logprobs": [top]}}]}
    listed = top and {"content": [{"top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()]}]}
    return {"choices": [{"message": {"content": text, **message}, "logprobs": listed}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_probe = "at random" in json.dumps(body) or self.path == "/tokenize"
        with server.lock:
            (server.probes if is_probe else server.asked).append(body)
            server.headers.append(self.headers)
            reply = server.tokenize(body) if self.path == "/tokenize" else server.answer(body)
        if reply == "slow":
            server.hang_up.wait()
        if reply in ("slow", "die"):
            return
        if reply is None:
            reply = completion(body, top_list(body))
        status, content = reply if isinstance(reply, tuple) else (200, reply)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """`answer(body)` gives a reply, (status, reply), "slow", "die", or None for the true top list.

    A "slow" request hangs until `hang_up` is set, and then gets no reply.
    """

    request_queue_size = 128  # beyond this, a connection waits a second to try again

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}/v1", threading.Lock()
        self.hang_up = threading.Event()
        self.reset()

    def reset(self):
        self.asked, self.probes, self.headers = [], [], []
        self.answer, self.tokenize = lambda _: None, lambda _: (404, "no such route")

    def score(self, task="starter", **options):
        return llmcal.score("served", task, base_url=self.url, **{"limit": 12, "concurrency": 3} | options)


@contextmanager
def running():
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.hang_up.set()
        server.shutdown()


def expected(scores):
    prompt = scores.prompts["starter"]
    pairs = zip(scores.questions, scores.options, strict=True)
    return np.array([truth(prompt.request(*pair).contexts[0])[:4] for pair in pairs])
