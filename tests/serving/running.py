"""A real service, in a process of its own."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
from prometheus_client.parser import text_string_to_metric_families

import llmcal
from tests.helpers import write_texts

QUESTIONS = {
    "colour": ("Which colour?", ("red", "green", "blue")),
    "urgent": ("Is it urgent?", ("yes", "no")),
}


def write_calibrators(folder, count, fit):
    """Has `fit` make a calibrator for each of QUESTIONS, from a file of texts and the instruction."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", llmcal.LlmcalWarning)
        for name, (instruction, labels) in QUESTIONS.items():
            fit(write_texts(folder / f"{name}.csv", count, labels), instruction).save(folder / f"{name}.json")
    return folder


def until(condition):
    """Gives the condition's value, once it is true."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def body_of(questions, calibrator="colour"):
    listed = [{"question": one} if isinstance(one, str) else one for one in questions]
    return {"calibrator": calibrator, "questions": listed}


@dataclass
class Running:
    process: subprocess.Popen
    stderr: Path
    url: str
    client: httpx2.Client

    @property
    def port(self):
        return self.client.base_url.port

    def predict(self, *questions, calibrator="colour"):
        return self.client.post("/v1/predict", json=body_of(questions, calibrator))

    def answers(self, *questions, calibrator="colour"):
        return self.predict(*questions, calibrator=calibrator).json()["answers"]

    def sent(self, *questions, withheld=0):
        """A connection on which a request has gone out, less its last bytes."""
        body = json.dumps(body_of(questions))
        request = f"POST /v1/predict HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(request[: len(request) - withheld].encode())
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def reload(self, message):
        before = self.stderr.read_text().count(message)
        self.process.send_signal(signal.SIGHUP)
        until(lambda: self.stderr.read_text().count(message) > before)


@contextmanager
def started(calibrators, *flags, key=""):
    command = [sys.executable, "-m", "llmcal", "serve", "--calibrator", ",".join(map(str, calibrators))]
    command += ["--port", "0", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=file, env=os.environ | {"LLMCAL_API_KEY": key}
        ) as process,
    ):
        try:
            stderr, announcement = Path(file.name), re.compile(r"Serving .* at (\S+)\n")
            until(lambda: announcement.search(stderr.read_text()) or process.poll() is not None)
            assert process.poll() is None, stderr.read_text()
            url = announcement.search(stderr.read_text())[1]
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                yield Running(process, stderr, url, client)
        finally:
            process.kill()
