"""The service's latency and throughput beside `predict`'s, its memory over many requests, and overload."""

import csv
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np
from common import SHARED, SMOL, in_turns, processor, show, start
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import llmcal
from llmcal.adapters.hf.loading import open_local

NEW = SHARED / "labelled/sst2_test.csv"


def fitted(model: str, out: Path) -> Path:
    settings = {"instruction": "Is this review positive or negative?", "shots": 6, "limit": 100}
    llmcal.fit(llmcal.score(model, SHARED / "labelled/sst2_fit.csv", **settings), out=out)
    return out


@contextmanager
def serving(calibrator: Path) -> Iterator[int]:
    """Gives the port."""
    command = [sys.executable, "-m", "llmcal", "serve", "--calibrator", calibrator, "--port", "0"]
    command += ["--log", calibrator.with_suffix(".jsonl")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(
                int(found[1]) for line in process.stderr if (found := re.search(r"http://.*:(\d+)", line))
            )
        finally:
            process.terminate()


def load(port: int, texts: list[str], clients: int) -> list[tuple[int, float]]:
    """Each request's status and seconds. A client sends its next one when it has its answer."""
    waiting = iter(texts)

    def client(_: int) -> list[tuple[int, float]]:
        connection, results = HTTPConnection("127.0.0.1", port, timeout=120), []
        for text in waiting:
            began = time.perf_counter()
            connection.request("POST", "/v1/predict", json.dumps({"questions": [{"question": text}]}))
            (reply := connection.getresponse()).read()
            results.append((reply.status, time.perf_counter() - began))
        return results

    with ThreadPoolExecutor(clients) as pool:
        return [result for results in pool.map(client, range(clients)) for result in results]


def megabytes(port: int) -> float:
    (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/metrics")
    metrics = connection.getresponse().read().decode()
    return float(re.search(r"^process_resident_memory_bytes (.*)", metrics, re.M)[1]) / 2**20


def throughput(folder: Path, texts: list[str], repeats: int) -> None:
    calibrator, adapter = fitted(SMOL, folder / "sst2.json"), open_local(SMOL)
    adapter.provenance()
    with serving(calibrator) as port:
        load(port, texts[:8], 4)
        jobs = {
            "predict": lambda: llmcal.predict(calibrator, NEW, model=adapter.twin()),
            "1 client": lambda: load(port, texts[:100], 1),
            "32 clients": lambda: load(port, texts, 32),
        }
        seconds, results = in_turns(jobs, repeats)
        overload = load(port, texts, 400)
    rates, rows = {name: len(results[name]) / seconds[name] for name in jobs}, []
    for name, rate in rates.items():
        waits = [] if name == "predict" else np.quantile([wait for _, wait in results[name]], [0.5, 0.95])
        rows.append(
            [name, f"{rate:.1f}", f"{rate / rates['predict']:.0%}", *(f"{1000 * w:.0f}" for w in waits)]
        )
    show(
        f"sst2, six shots; {processor()}", ["", "answers a second", "of predict", "median ms", "95% ms"], rows
    )
    refused = median(wait for status, wait in overload if status == 429)
    print(
        f"400 clients: {dict(Counter(status for status, _ in overload))}; a 429 takes {1000 * refused:.0f} ms"
    )


def memory(folder: Path, texts: list[str]) -> None:
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=49152, **shape)).save_pretrained(folder / "tiny")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "tiny")
    with serving(fitted(str(folder / "tiny"), folder / "tiny.json")) as port:
        for done in range(2000, 10_001, 2000):
            load(port, [f"{texts[i % len(texts)]} ({done + i})" for i in range(2000)], 32)
            print(f"a tiny model after {done:,} distinct requests: {megabytes(port):.0f} MB")


if __name__ == "__main__":
    arguments = start(__doc__, repeats=3)
    with NEW.open(encoding="utf-8") as file, tempfile.TemporaryDirectory() as scratch:
        reviews = [row["text"] for row in csv.DictReader(file)]
        throughput(Path(scratch), reviews, arguments.repeats)
        memory(Path(scratch), reviews)
