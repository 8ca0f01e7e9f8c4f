"""Time what comes after scoring: reports on many tasks and many classes, large fits, and --help."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from timeit import repeat

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import processor, show, start
from scipy.special import softmax

import llmcal

PER_TASK = 250


def drawn(n: int, options: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    truth = rng.normal(0, spread, (n, options))
    return truth, (softmax(truth, axis=1).cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)


def planted(n: int, tasks: int = 1) -> llmcal.Scores:
    (truth, labels), task = drawn(n, 4, 2), np.arange(n) * tasks // n
    names = np.char.add("subject_", task.astype(str)) if tasks > 1 else "all"
    temperatures = np.random.default_rng(1).uniform(0.5, 3, tasks)
    return llmcal.Scores.from_logits(truth * temperatures[task, None], labels, tasks=names)


def write_inputs(folder: Path) -> None:
    for tasks in (57, 500):
        planted(PER_TASK * tasks, tasks).save(folder / f"{tasks}_tasks.parquet")
    planted(10**6).save(folder / "million_rows.parquet")
    truth, labels = drawn(50_000, 1000, 5)
    columns = {f"logit_{slot}": (1.5 * values).astype(np.float32) for slot, values in enumerate(truth.T)}
    pq.write_table(pa.table(columns | {"label": labels}), folder / "1000_classes.parquet")


def command(*arguments: str, folder: str) -> list[str]:
    """Its seconds and peak megabytes, from start to exit."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "llmcal", *arguments], stdout=subprocess.DEVNULL, cwd=folder
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"llmcal {' '.join(arguments)} failed")
    return [" ".join(arguments[:2]), f"{time.perf_counter() - began:.2f}", f"{usage.ru_maxrss / 1024:.0f}"]


if __name__ == "__main__":
    start(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts from its parent's
            apart.submit(write_inputs, Path(scratch)).result()
        rows = [command("score", "--help", folder=scratch)]
        for name in ("57_tasks", "500_tasks", "1000_classes"):
            rows.append(command("report", f"{name}.parquet", "--out", name, folder=scratch))
        for name in ("1000_classes", "million_rows"):
            rows.append(command("fit", f"{name}.parquet", "--out", f"{name}.json", folder=scratch))
    show(processor(), ["llmcal", "seconds", "peak MB"], rows)
    calibrator, one = llmcal.fit(planted(1000)), np.array([2.0, 0.5, 0, -1])
    seconds = np.median(repeat(lambda: calibrator.predict_proba(one), number=1000, repeat=5)) / 1000
    print(f"one question through a calibrator: {seconds * 1e6:.0f} microseconds")
