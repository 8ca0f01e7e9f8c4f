"""Models whose true probabilities are known."""

from collections.abc import Callable

import numpy as np
from scipy.special import softmax

import llmcal

SIZES = (100, 300, 3000)
# From the true logits of four options, what the model reports.
MODELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "calibrated": lambda z: z,
    "T = 1.25": lambda z: 1.25 * z,
    "T = 2.5": lambda z: 2.5 * z,
    "T = 0.6": lambda z: 0.6 * z,
    "no one T fits": lambda z: 3 * np.tanh(z),
}
rng = np.random.default_rng(1)


def draw(model: str, n: int, spread: float = 2.0) -> llmcal.Scores:
    truth = rng.normal(0, spread, (n, 4))
    labels = (softmax(truth, axis=1).cumsum(axis=1) < rng.random((n, 1))).sum(axis=1)
    return llmcal.Scores.from_logits(MODELS[model](truth), labels)
