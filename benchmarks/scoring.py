"""Time llmcal beside lm-evaluation-harness on the same (context, continuation) pairs.

Each tool has a process of its own, so that its peak memory is its own. Only the scoring is
timed: tokenising and the model, not loading. Needs the `bench` extra.
"""

import argparse
import importlib
import multiprocessing
import os
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from common import SMOL, peak_megabytes, processor
from tabulate import tabulate
from workloads import first_questions, score

from llmcal.questions.task import Task
from llmcal.record.request import Request

# task -> (shots, questions)
WORKLOADS = {"mmlu_anatomy": (5, 135), "arc_easy": (0, 100), "winogrande": (0, 100), "boolq": (0, 50)}
Timing = tuple[float, np.ndarray, float]  # seconds, log-probabilities, peak megabytes so far


def pairs_of(requests: list[Request]) -> list[tuple[str, str]]:
    return [
        (request.text(context, len(request.shots)), continuation)
        for request in requests
        for context, continuation in zip(request.contexts, request.continuations, strict=True)
    ]


@cache
def loaded(model: str, dtype: str) -> Any:
    from llmcal.adapters.hf.loading import open_local

    return open_local(model, dtype=dtype, device="cpu")


def time_llmcal(model: str, dtype: str, task: Task, grid: tuple[float, ...]) -> Timing:
    adapter = loaded(model, dtype)
    start = time.perf_counter()
    scores = score(adapter, task, grid)
    return time.perf_counter() - start, scores.logprobs[scores.mask], peak_megabytes()


def profile(model: str, dtype: str, task: Task, grid: tuple[float, ...]) -> str:
    """The share of llmcal's time in the linear layers, and in attention's products."""
    import torch

    with torch.profiler.profile() as profiler:
        seconds = time_llmcal(model, dtype, task, grid)[0]
    parts = {
        "linear": ("_linear_pointwise", "::mm", "::addmm"),
        "attention": ("::bmm", "attention", "_softmax"),
    }
    spent = {event.key: event.self_cpu_time_total / 1e6 / seconds for event in profiler.key_averages()}
    return ", ".join(
        f"{part} {sum(share for key, share in spent.items() if any(sign in key for sign in signs)):.0%}"
        for part, signs in parts.items()
    )


@cache
def harness(model: str, dtype: str) -> Any:
    from lm_eval.models.huggingface import HFLM
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    if not AutoConfig.from_pretrained(model).is_encoder_decoder:
        return HFLM(pretrained=model, dtype=dtype, device="cpu")
    # lm-eval ties the weights again after loading, which overwrites flan-T5's output layer.
    intact = AutoModelForSeq2SeqLM.from_pretrained(model, dtype=dtype)
    with patch.object(intact, "tie_weights"):
        return HFLM(pretrained=intact)


def time_harness(model: str, dtype: str, requests: list[Request], batch_size: int) -> Timing:
    from lm_eval.api.instance import Instance

    peer = harness(model, dtype)
    peer.batch_size_per_gpu = batch_size
    instances = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs_of(requests))]
    start = time.perf_counter()
    results = peer.loglikelihood(instances, disable_tqdm=True)
    return time.perf_counter() - start, np.array([value for value, _ in results]), peak_megabytes()


def best_gflops(dtype: str) -> float:
    """The best rate of any matrix product that torch offers here, over several shapes."""
    import torch

    from llmcal.adapters.hf.internals import onednn_linear

    best = 0.0
    products = [torch.nn.functional.linear] + [onednn_linear] * (dtype == "float32")
    for rows, inner, columns in ((512, 576, 1536), (1024, 1024, 1024), (2048, 2048, 2048)):
        x, weight = (torch.randn(n, inner, dtype=getattr(torch, dtype)) for n in (rows, columns))
        for product in products:
            calls = max(1, 2**32 // (rows * inner * columns))  # about a tenth of a second
            seconds = min(timeit.repeat(partial(product, x, weight), number=calls, repeat=3))
            best = max(best, calls * 2 * rows * inner * columns / seconds / 1e9)
    return best


def needed_gflop(model: str, dtype: str, requests: list[Request]) -> float:
    """The work of a causal model on the distinct tokens: its layers, attention, and logits where read."""
    from llmcal.adapters.hf.job import Pair
    from llmcal.adapters.hf.sharing import trie

    adapter = loaded(model, dtype)
    if adapter.model.config.is_encoder_decoder:
        return float("nan")
    encoded = adapter.encoder.encode(requests)
    tree = trie.build(
        [Pair(*pair) for e in encoded for pair in zip(e.contexts, e.continuations, strict=True)], []
    )
    config = adapter.config
    weights = sum(p.numel() for p in adapter.model.get_decoder().layers.parameters() if p.ndim == 2)
    attention = 2 * config.num_hidden_layers * config.hidden_size * int((tree.depths + 1).sum())
    logits = config.hidden_size * config.vocab_size * len(np.unique(tree.reads[:, 0]))
    return 2 * (weights * len(tree.tokens) + attention + logits) / 1e9


def import_datasets() -> None:
    """A real run of either tool holds this library in memory."""
    importlib.import_module("datasets")


def worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), import_datasets)


def compare(task: str, arguments: argparse.Namespace) -> list[Any]:
    from llmcal.scoring.config import run_config
    from llmcal.scoring.run import sampling_grid

    shots, limit = WORKLOADS[task]
    asked = first_questions(task, min(limit, arguments.limit), shots=shots)
    requests, grid = [asked.request(q) for q in asked.questions], sampling_grid(asked, run_config(None, {}))
    job = arguments.model, arguments.dtype
    with worker() as ours, worker() as theirs:
        # Rising sizes in one process: the peak after a size's first run is that size's own.
        theirs.submit(time_harness, *job, requests[:2], 1).result()
        sizes = sorted(arguments.batch_sizes)
        trials = {size: theirs.submit(time_harness, *job, requests, size).result() for size in sizes}
        size = min(trials, key=lambda size: trials[size][0])
        ours.submit(time_llmcal, *job, first_questions(task, 2), grid).result()
        mine, bare, rates = [], [], []
        for _ in range(arguments.repeats):
            mine.append(ours.submit(time_llmcal, *job, asked, grid).result())
            if grid:
                bare.append(ours.submit(time_llmcal, *job, asked, ()).result()[0])
            rates.append(theirs.submit(best_gflops, arguments.dtype).result())
        gflop = ours.submit(needed_gflop, *job, requests).result()
        print(f"{task}: {gflop:.0f} GFLOP; {ours.submit(profile, *job, asked, grid).result()}")
    seconds, (peer_seconds, peer_logprobs, peer_peak) = median(timing[0] for timing in mine), trials[size]
    print(f"{task}: llmcal {[round(t[0], 1) for t in mine]} s, GFLOPS {[round(rate) for rate in rates]},")
    print(f"  lm-eval by batch size { {size: round(t[0], 1) for size, t in trials.items()} }", flush=True)
    return [
        f"{task}, {shots}-shot, {len(requests)}",
        f"{seconds:.1f}",
        f"{peer_seconds:.1f} ({size})",
        f"{peer_seconds / seconds:.1f}x",
        f"{gflop / seconds / median(rates):.0%} of {median(rates):.0f}" if gflop > 0 else "",
        f"{np.abs(mine[0][1] - peer_logprobs).max():.1e}",
        f"{mine[-1][2]:.0f} / {peer_peak:.0f}",
        f"{seconds / median(bare) - 1:+.1%}" if bare else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tasks", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--limit", type=int, default=10**6, help="take fewer questions of each workload")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16], help="lm-eval's")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    rows = [compare(task, arguments) for task in arguments.tasks]
    print(f"\n{arguments.model}, {arguments.dtype}, {processor()}")
    headers = ["workload", "llmcal s", "lm-eval s (batch)", "speed-up", "of limit (GFLOPS)", "largest gap"]
    print(tabulate(rows, [*headers, "peak MB", "cost of the grid"], tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
