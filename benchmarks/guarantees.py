"""Count how often abstention and answer sets keep their guarantees on new questions."""

import numpy as np
from scipy.special import softmax
from simulated import MODELS, SIZES, draw, rng, show, start

import llmcal


def guarantees(model: str, n: int, trials: int) -> list[str]:
    # New questions are judged by their true probabilities: drawn labels would add noise of their own.
    truth, rows = rng.normal(0, 4, (100_000, 4)), []
    new, p = llmcal.Scores.from_logits(MODELS[model](truth)), softmax(truth, axis=1)
    for _ in range(trials):
        result = llmcal.fit(draw(model, n, 4), max_error=0.1, coverage=0.9).predict(new)
        wrong = 1 - p[np.arange(len(p)), result.answers][~result.abstain]
        rows.append(
            (wrong.sum() > 0.1 * len(wrong), len(wrong) / len(p), p[result.answer_sets].sum() / len(p))
        )
    return [f"{value:.1%}" for value in np.mean(rows, axis=0)]


if __name__ == "__main__":
    trials = start(__doc__)
    show(
        "Abstention at --max-error 0.1 --delta 0.05, and answer sets at --coverage 0.9",
        ["model", "n", "target missed", "answered", "sets that cover"],
        [[model, n, *guarantees(model, n, trials)] for model in ("T = 2.5", "no one T fits") for n in SIZES],
    )
