"""Calibrate two ordinary classifiers: one that needs it, and one that a plain fit would wreck."""

from typing import Any

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import llmcal

DATA = load_breast_cancer(return_X_y=True)
MODELS = {
    "naive Bayes": GaussianNB,
    "logistic regression": lambda: make_pipeline(StandardScaler(), LogisticRegression()),
}


def logits(model: Any, x: np.ndarray) -> np.ndarray:
    if not hasattr(model, "decision_function"):
        return model.predict_log_proba(x)
    z = model.decision_function(x)  # with two classes, one column: the log-odds
    return z if z.ndim == 2 else np.column_stack([np.zeros(len(z)), z])


def losses(model: Any, seed: int, data: tuple[np.ndarray, np.ndarray] = DATA) -> list[float]:
    """The test NLL with no calibration, with the plain fit, and with the default, guarded one."""
    x_train, x_rest, y_train, y_rest = train_test_split(*data, test_size=0.5, random_state=seed)
    x_fit, x_test, y_fit, y_test = train_test_split(x_rest, y_rest, test_size=0.5, random_state=seed)
    model.fit(x_train, y_train)
    scores = llmcal.Scores.from_logits(logits(model, x_fit), y_fit)
    temperatures = [1, *(llmcal.fit(scores, guard=guard).calibration_temperature for guard in (False, True))]
    z = logits(model, x_test)
    return [np.mean(np.logaddexp.reduce(z / t, axis=1) - z[range(len(z)), y_test] / t) for t in temperatures]


if __name__ == "__main__":
    for name, make in MODELS.items():
        raw, plain, guarded = losses(make(), seed=0)
        print(f"{name}: test NLL {raw:.3f} as it is, {plain:.3f} with a plain fit, {guarded:.3f} by default")
