"""Time what comes after scoring: a full report, a large fit, one question, and --help."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from timeit import repeat

import numpy as np
from machine import peak_megabytes, processor
from scipy.special import softmax

import llmcal


def planted(n: int, tasks: int = 1) -> llmcal.Scores:
    rng = np.random.default_rng(0)
    truth, task = rng.normal(0, 2, (n, 4)), np.arange(n) * tasks // n
    labels = (softmax(truth, axis=1).cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)
    names = np.char.add("subject_", task.astype(str)) if tasks > 1 else "all"
    return llmcal.Scores.from_logits(truth * rng.uniform(0.5, 3, tasks)[task, None], labels, tasks=names)


def command_seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "llmcal", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(processor())
    million, fit = planted(10**6), llmcal.fit
    seconds = np.median(repeat(lambda: fit(million), number=1, repeat=3))
    print(f"fit on a million rows: {seconds:.2f} s, {peak_megabytes():.0f} MB at the process's peak")
    calibrator, one = fit(planted(1000)), np.array([2.0, 0.5, 0, -1])
    seconds = np.median(repeat(lambda: calibrator.predict_proba(one), number=1000, repeat=5)) / 1000
    print(f"one question through a calibrator: {seconds * 1e6:.0f} microseconds")
    with tempfile.TemporaryDirectory() as folder:
        planted(14_000, 57).save(Path(folder, "all.parquet"))
        seconds = np.median([command_seconds("report", folder) for _ in range(3)])
        size = Path(folder, "report.html").stat().st_size / 2**20
    print(f"llmcal report, 14,000 questions in 57 tasks: {seconds:.1f} s; report.html is {size:.1f} MB")
    print(f"llmcal score --help: {np.median([command_seconds('score', '--help') for _ in range(5)]):.2f} s")
