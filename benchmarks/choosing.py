"""What `--method auto` gains and risks against one temperature, on large models' MMLU and on noise."""

import numpy as np
from common import MMLU_TABLES, show, start
from simulated import draw, rng

import llmcal


def nll(calibrator: llmcal.Calibrator, scores: llmcal.Scores) -> float:
    p = calibrator.predict_proba(scores.logprobs)
    return float(-np.log(p[np.arange(len(p)), scores.labels]).mean())


def gains(table: llmcal.Scores, n: int, draws: int) -> list[str]:
    """Each fit is judged on the rows that it did not see."""
    found = []
    for _ in range(draws):
        rows = rng.permutation(len(table))
        fitting = llmcal.Scores.from_logits(table.logprobs[rows[:n]], table.labels[rows[:n]])
        plain, auto = (llmcal.fit(fitting, method=method) for method in ("temperature", "auto"))
        rest = table.take(rows[n:])
        found.append((nll(plain, rest) - nll(auto, rest), auto.calibration_temperature is None))
    gain, left = np.transpose(found)
    return [f"{gain.mean():+.4f}", f"{gain.min():+.4f}", f"{left.mean():.0%}"]


def on_noise(random_labels: bool, trials: int) -> list[str]:
    """Nothing but one T is to be had: the hidden states and the second signal say nothing."""
    found = []
    for _ in range(trials):
        scores = draw("T = 2.5", 300)
        noise = {"signal:noise": rng.random(300), "hidden_state": rng.normal(size=(300, 64))}
        scores = scores.with_features(
            **noise, **({"label": rng.integers(4, size=300)} if random_labels else {})
        )
        found.append(llmcal.fit(scores, method="auto").calibration_temperature is None)
    return ["random" if random_labels else "by one T", f"{np.mean(found):.1%}"]


if __name__ == "__main__":
    arguments = start(__doc__, draws=100, trials=300)
    tables = {name: llmcal.load_scores(path) for name, path in MMLU_TABLES.items()}
    show(
        "NLL of temperature less that of auto, on the other rows",
        ["Llama 3.1", "rows", "mean gain", "worst", "chose another method"],
        [
            [name, n, *gains(table, n, draws)]
            for name, table in tables.items()
            for n, draws in ((300, arguments.draws), (5000, arguments.draws // 10))
        ],
    )
    show(
        "With features of pure noise, 300 rows",
        ["labels", "chose another method"],
        [on_noise(random_labels, arguments.trials) for random_labels in (False, True)],
    )
