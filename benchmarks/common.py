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
from llmcal.calibration.methods import apply_all
from llmcal.calibration.recipes import Fitter, method_for
from llmcal.calibration.samples import labelled, to_batch
from llmcal.record.joining import concat
from llmcal.risk.evidence import Evidence
from llmcal.risk.guarantees import MaxError
from llmcal.risk.pool import Pool
from llmcal.risk.splits import Plan, split_labels
from llmcal.stats.batch import Batch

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


SETS = ("banking20", "trec", "sst2", "agnews")
TARGETS = (0.05, 0.1, 0.2)
MODELS = {
    "e5": "intfloat/e5-small-v2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "smol": SMOL,
}


def labelled_set(stem: str, out: str, model: str = "e5") -> llmcal.Scores:
    """A file of ../shared/labelled, scored with no instruction. Scores are kept in `out`."""
    folder = Path(out, model, stem)
    if not (folder / f"{stem}.parquet").exists():
        labels = labelled_set("banking20_fit", out, model).option_names if stem == "off_topic" else None
        column = "category" if stem == "banking77" else None
        file = SHARED / f"labelled/{stem}.csv"
        llmcal.score(MODELS[model], file, out=folder, labels=labels, answer_column=column)
    return llmcal.load_scores(folder, labelled=False)


def at_targets(
    fitting: llmcal.Scores, new: llmcal.Scores, method: str = "auto", guarantee: str | None = None
) -> tuple[Batch, list[np.ndarray]]:
    """Does what `fit --max-error` does, with one split for all of TARGETS.

    Returns the new rows as calibrated, and which of them are answered at each target.
    """
    pool = Pool.join(fitting)
    fitter = Fitter(labelled(pool.scores).pooled)
    split = split_labels(fitter, method_for(method), Plan(True, validation=guarantee))
    evidence, answers = Evidence(split, pool), apply_all(split.steps, to_batch(new))
    is_familiar = ~split.familiarity.rejects(answers) if split.familiarity else True
    rules = [evidence.abstention([MaxError(target)], 0.05) for target in TARGETS]
    return answers, [rule.keeps(answers.confidence) & is_familiar for rule in rules]


def as_one(*parts: llmcal.Scores) -> llmcal.Scores:
    """One task, with fresh ids."""
    joined, task = concat(parts), parts[0].tasks[0]
    tasks, prompts = np.full(len(joined), task, object), {task: joined.prompts[task]}
    return replace(joined, tasks=tasks, ids=np.arange(len(joined)), prompts=prompts)


def outcome(calibrator: llmcal.Calibrator, new: llmcal.Scores) -> tuple[float, float]:
    """The share answered, and the error among those answers."""
    answers = calibrator.predict(new)
    wrong = (answers.answers != new.labels)[~answers.abstain]
    return len(wrong) / len(new), float(wrong.mean()) if len(wrong) else 0.0
