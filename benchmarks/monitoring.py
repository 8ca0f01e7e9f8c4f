"""How often `llmcal check` raises a false alarm on real outputs, and how often it sees a real fault."""

import numpy as np
from common import MMLU_TABLES, SHARED, show, start
from simulated import rng

import llmcal
from llmcal.record.scores import Kind

FITTED, LABELLED, UNLABELLED = 1000, 300, 2000
PROMISED, TRUE_ERROR = 0.1, 0.2


def drawn(table: llmcal.Scores, rows: np.ndarray, with_labels: bool = True) -> llmcal.Scores:
    if table.kind is Kind.OPTIONS:
        return llmcal.Scores.from_logits(table.logprobs[rows], table.labels[rows] if with_labels else None)
    correct = table.features["correct"][rows] if with_labels else None
    return llmcal.Scores.from_confidence(table.features["confidence"][rows], correct)


def trial(table: llmcal.Scores) -> tuple[bool, bool, float]:
    """False alarms with and without labels, and whether a fault is caught: NaN if nothing is answered."""
    method = "temperature" if table.kind is Kind.OPTIONS else "platt"
    fitting, labelled, unlabelled = (rng.integers(len(table), size=n) for n in (FITTED, LABELLED, UNLABELLED))
    calibrator = llmcal.fit(drawn(table, fitting), method=method, max_error=PROMISED)
    with_labels = llmcal.check(calibrator, drawn(table, labelled)).alarms
    without = llmcal.check(calibrator, drawn(table, unlabelled, with_labels=False)).alarms
    result = calibrator.predict(drawn(table, np.arange(len(table)), with_labels=False))
    wrong = result.answers != table.labels
    wrong_rows, right_rows = (np.flatnonzero(~result.abstain & side) for side in (wrong, ~wrong))
    if not len(wrong_rows):
        return with_labels, without, np.nan
    errors = rng.binomial(LABELLED, TRUE_ERROR)
    worse = np.concatenate([rng.choice(wrong_rows, errors), rng.choice(right_rows, LABELLED - errors)])
    return with_labels, without, llmcal.check(calibrator, drawn(table, worse))["verdict"] == "broken"


def other_subjects() -> None:
    table = llmcal.load_scores(MMLU_TABLES["70b_instruct"])
    rows = table.task_rows()
    calibrator = llmcal.fit(drawn(table, rows["miscellaneous"]), max_error=PROMISED)
    cases = ("virology", True), ("professional_law", False)
    show(
        "Fitted on the 70B model's miscellaneous",
        ["checked on", "labels", "verdict"],
        [
            [name, seen, llmcal.check(calibrator, drawn(table, rows[name], seen))["verdict"]]
            for name, seen in cases
        ],
    )


if __name__ == "__main__":
    trials = start(__doc__, trials=200).trials
    found = {}
    for path in [*MMLU_TABLES.values(), *sorted(SHARED.glob("predictions/confidence/*"))]:
        table = llmcal.load_scores(path)
        found[path.stem] = [trial(table) for _ in range(trials)]
    found["all"] = [row for rows in found.values() for row in rows]
    show(
        f"Fitted on {FITTED} rows; checked on {LABELLED} with labels, or {UNLABELLED} without",
        ["table", "false alarms, labels", "false alarms, none", "20% error caught"],
        [[name, *(f"{rate:.1%}" for rate in np.nanmean(rows, axis=0))] for name, rows in found.items()],
    )
    other_subjects()
