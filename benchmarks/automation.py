"""Accuracy and the share automated on four real classification sets, beside sentence embeddings.

Each is fitted on 300 labelled rows and judged on 500 others. Scores are kept in --out, so a rerun is quick.
"""

from pathlib import Path

import numpy as np
import torch
from common import SHARED, SMOL, show, start
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from transformers import AutoModel, AutoTokenizer

import llmcal
from llmcal.stats.metrics import binned

INSTRUCTIONS = {
    "banking20": "What does the bank's customer want?",
    "trec": "What kind of answer does this question ask for?",
    "sst2": "Is this review positive or negative?",
    "agnews": "What is the topic of this news item?",
}
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TARGET = 0.2
FIGURES = ("accuracy", "ECE", f"answered at --max-error {TARGET}", "wrong among those")


def scored(model: str, name: str, out: str) -> tuple[llmcal.Scores, llmcal.Scores]:
    settings = {"instruction": INSTRUCTIONS[name], "hidden_states": True}
    fit, test = (SHARED / f"labelled/{name}_{part}.csv" for part in ("fit", "test"))
    fitting = llmcal.score(model, fit, out=Path(out, fit.stem), **settings)
    return fitting, llmcal.score(
        model, test, out=Path(out, test.stem), labels=fitting.option_names, **settings
    )


def embedded(fitting: llmcal.Scores, test: llmcal.Scores) -> tuple[llmcal.Scores, llmcal.Scores]:
    """A logistic regression's logits: out of fold on the labelled rows, so that llmcal can calibrate them."""
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)

    @torch.inference_mode()
    def vectors(scores: llmcal.Scores) -> np.ndarray:
        states = [
            model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in scores.questions
        ]
        return torch.nn.functional.normalize(torch.cat([one.mean(dim=1) for one in states])).numpy()

    head, x = LogisticRegression(C=10, max_iter=1000), vectors(fitting)
    out_of_fold = cross_val_predict(head, x, fitting.labels, method="predict_proba")
    new = head.fit(x, fitting.labels).predict_proba(vectors(test))
    wrap = llmcal.Scores.from_probabilities
    return wrap(out_of_fold, fitting.labels), wrap(new, test.labels)


def judged(fitting: llmcal.Scores, test: llmcal.Scores, method: str) -> list[float]:
    result = llmcal.fit(fitting, method=method).predict(test)
    right = result.answers == test.labels
    ruled = llmcal.fit(fitting, method=method, max_error=TARGET).predict(test)
    wrong = (ruled.answers != test.labels)[~ruled.abstain]
    error = wrong.mean() if len(wrong) else np.nan
    return [right.mean(), binned(result.confidence, right).ece, len(wrong) / len(test), error]


if __name__ == "__main__":
    arguments = start(__doc__, model=SMOL, out="runs/automation")
    sets = [scored(arguments.model, name, arguments.out) for name in INSTRUCTIONS]
    found = {method: [judged(*pair, method) for pair in sets] for method in ("temperature", "vector", "auto")}
    found["embeddings"] = [judged(*embedded(*pair), "temperature") for pair in sets]
    for place, figure in enumerate(FIGURES):
        rows = {method: np.array(values)[:, place] for method, values in found.items()}
        cells = [[method, *(f"{value:.3f}" for value in (*row, row.mean()))] for method, row in rows.items()]
        show(figure, ["", *INSTRUCTIONS, "mean"], cells)
