"""What the benchmarks share: the outside data, a command line, timing and tables."""

import argparse
import os
import platform
import re
import resource
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from tabulate import tabulate

import llmcal
from llmcal.record.joining import concat

SHARED = Path(__file__).parents[2] / "shared"
DATA_DIR = os.environ.get("LLMCAL_DATA_DIR") or str(SHARED / "benchmarks")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MMLU_TABLES = {
    name: SHARED / f"predictions/mmlu_llama31_{name}.csv"
    for name in ("8b_base", "8b_instruct", "70b_instruct")
}


def start(description: str, **defaults: Any) -> argparse.Namespace:
    """A flag for each default. Warnings are silenced, as small samples would draw thousands."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in defaults.items():
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), default=default)
    warnings.simplefilter("ignore", llmcal.LlmcalWarning)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return parser.parse_args()


def show(title: str, headers: list[str], rows: list[list[Any]]) -> None:
    print(f"\n{title}\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


def in_turns(jobs: Mapping[str, Callable[[], Any]], repeats: int) -> tuple[dict[str, float], dict[str, Any]]:
    """Each job's median seconds, and its last result. They take turns, so that a slow spell hits all."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    results = {}
    for _ in range(repeats):
        for name, job in jobs.items():
            began = time.perf_counter()
            results[name] = job()
            seconds[name].append(time.perf_counter() - began)
    return {name: median(times) for name, times in seconds.items()}, results


def processor() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{match[1] if match else platform.processor()}, {os.cpu_count()} cores"


def peak_megabytes() -> float:
    unit = 1 if platform.system() == "Darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


INSTRUCTIONS = {
    "banking20": "What does the bank's customer want?",
    "trec": "What kind of answer does this question ask for?",
    "sst2": "Is this review positive or negative?",
    "agnews": "What is the topic of this news item?",
}


def labelled_set(name: str, part: str, out: str) -> llmcal.Scores:
    """A file of ../shared/labelled, scored by SmolLM2-135M with hidden states. Scores are kept in `out`."""
    stem = "off_topic" if part == "off_topic" else f"{name}_{part}"
    if not Path(out, stem, f"{stem}.parquet").exists():
        labels = None if part == "fit" else labelled_set(name, "fit", out).option_names
        settings = {
            "instruction": INSTRUCTIONS[name],
            "hidden_states": True,
            "unlabelled": part == "off_topic",
        }
        llmcal.score(SMOL, SHARED / f"labelled/{stem}.csv", out=Path(out, stem), labels=labels, **settings)
    return llmcal.load_scores(Path(out, stem), labelled=False)


def as_one(*parts: llmcal.Scores) -> llmcal.Scores:
    """One task, with fresh ids."""
    joined, task = concat(parts), parts[0].tasks[0]
    return replace(
        joined, tasks=np.full(len(joined), task, object), ids=np.arange(len(joined)), prompts=parts[0].prompts
    )


def outcome(calibrator: llmcal.Calibrator, new: llmcal.Scores) -> tuple[float, float]:
    """The share answered, and the error among those answers."""
    answers = calibrator.predict(new)
    wrong = (answers.answers != new.labels)[~answers.abstain]
    return len(wrong) / len(new), float(wrong.mean()) if len(wrong) else 0.0
