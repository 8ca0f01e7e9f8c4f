"""What the benchmarks share: the outside data, a command line, timing and tables."""

import argparse
import os
import platform
import re
import resource
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate

import llmcal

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
