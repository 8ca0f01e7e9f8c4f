"""A real service, in a process of its own, over a tiny model."""

import os
import re
import subprocess
import sys
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import pytest

import llmcal
from tests.helpers import write_texts

QUESTIONS = {
    "colour": ("Which colour?", ("red", "green", "blue")),
    "urgent": ("Is it urgent?", ("yes", "no")),
}


@dataclass
class Running:
    process: subprocess.Popen
    url: str
    client: httpx2.Client

    def predict(self, *questions, calibrator="colour"):
        listed = [{"question": one} if isinstance(one, str) else one for one in questions]
        return self.client.post("/v1/predict", json={"calibrator": calibrator, "questions": listed})


@pytest.fixture(scope="session")
def calibrators(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrators")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", llmcal.LlmcalWarning)
        for name, (instruction, labels) in QUESTIONS.items():
            file = write_texts(folder / f"{name}.csv", 90, labels)
            scores = llmcal.score(tiny_folder, file, instruction=instruction, shots=2, hidden_states=True)
            llmcal.fit(scores, method="probe", max_error=0.6, out=folder / f"{name}.json")
    return folder


@pytest.fixture(scope="session")
def start(calibrators):
    @contextmanager
    def started(*flags, key=""):
        files = ",".join(str(calibrators / f"{name}.json") for name in QUESTIONS)
        command = [
            sys.executable,
            "-m",
            "llmcal",
            "serve",
            "--calibrator",
            files,
            "--port",
            "0",
            *map(str, flags),
        ]
        environment = os.environ | {"LLMCAL_API_KEY": key}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
            try:
                url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                with httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                    yield Running(process, url, client)
            finally:
                process.kill()

    return started
