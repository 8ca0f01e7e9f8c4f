"""Score n questions and ten times as many, each in a fresh process, storing them as a real run does."""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from common import peak_megabytes, processor

import llmcal


def run(model: str, task: str, limit: int) -> tuple[float, float]:
    from llmcal.adapters.hf.loading import open_local

    loaded = open_local(model)
    llmcal.score(loaded.model, task, tokenizer=loaded.tokenizer, limit=2)  # imports and caches
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        llmcal.score(loaded.model, task, tokenizer=loaded.tokenizer, limit=limit, out=folder)
        return time.perf_counter() - start, peak_megabytes()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", default="arc_easy")
    parser.add_argument("--limit", type=int, default=200)
    arguments = parser.parse_args()
    print(processor())
    for limit in (arguments.limit, 10 * arguments.limit):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, megabytes = process.submit(run, arguments.model, arguments.task, limit).result()
        print(f"{limit:,} questions: {seconds:.1f} s, peak {megabytes:.0f} MB")
