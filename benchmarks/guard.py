"""What the guard costs and saves: test NLL over 200 splits, on real classifiers and planted T."""

import runpy
import warnings
from pathlib import Path

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_digits, load_iris, load_wine
from tabulate import tabulate

import llmcal

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/breast_cancer.py"))
SPLITS = range(200)


def planted(n: int, temperature: float, spread: float, seed: int) -> list[float]:
    rng = np.random.default_rng(seed)
    truth = rng.normal(0, spread, (n + 5000, 4))
    p, z = softmax(truth, axis=1), truth * temperature
    scores = llmcal.Scores.from_logits(z[:n], (p[:n].cumsum(axis=1) < rng.random((n, 1))).sum(axis=1))
    fits = [1, *(llmcal.fit(scores, guard=guard).calibration_temperature for guard in (False, True))]
    return [-(p[n:] * log_softmax(z[n:] / t, axis=1)).sum(axis=1).mean() for t in fits]


def row(name: str, losses: list[list[float]]) -> list[str]:
    raw, *fits = np.array(losses).T
    cells = [
        [f"{np.mean(f - raw > 0.02):.1%}", f"{np.max(f - raw):+.3f}", f"{np.mean(raw - f):+.3f}"]
        for f in fits
    ]
    return [name, *(" / ".join(pair) for pair in zip(*cells, strict=True))]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sets = {"breast cancer": EXAMPLE["DATA"]}
    sets |= {load.__name__[5:]: load(return_X_y=True) for load in (load_wine, load_iris, load_digits)}
    rows = [
        row(f"{name}, {model}", [EXAMPLE["losses"](make(), seed, data) for seed in SPLITS])
        for name, data in sets.items()
        for model, make in EXAMPLE["MODELS"].items()
    ]
    rows += [
        row(f"planted T = {t}, n = {n}, {kind}", [planted(n, t, spread, seed) for seed in SPLITS])
        for kind, spread in (("hard", 1.5), ("easy", 8))
        for t in (0.5, 1, 3)
        for n in (50, 200)
    ]
    print(tabulate(rows, ["plain / guarded", "harmed by over 0.02", "worst harm", "mean gain"], "github"))
