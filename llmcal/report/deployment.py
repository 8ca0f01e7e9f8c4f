"""A calibrator in words, and its predictions as the rows of a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llmcal.calibration.calibrator import Calibrator, Fit, Predictions
from llmcal.record.prompts import option_name
from llmcal.record.scores import UNLABELLED, Scores
from llmcal.report.content import POOLED
from llmcal.report.tables import number, words
from llmcal.report.text import paragraphs, terminal
from llmcal.stats.batch import is_top_only
from llmcal.tabular.reading import column_key


def describe(calibrator: Calibrator) -> str:
    whole = next(iter(calibrator.provenance)) if len(calibrator.provenance) == 1 else POOLED
    fits = {whole: calibrator.pooled} if calibrator.pooled else calibrator.tasks
    rows, lines = [], ["The figures after calibration are out of sample."]
    for name, fit in fits.items():
        row = {"task": words(name), "method": words(calibrator.method), "n": number(fit.n, form=",")}
        if fit.n_fitted < fit.n:
            row["judged on"] = number(fit.n - fit.n_fitted, form=",")
        row["T"] = number(getattr(fit.parameters, "calibration_temperature", None))
        for key, heading in (("accuracy", "accuracy"), ("ece", "ECE"), ("nll", "NLL"), ("brier", "Brier")):
            for stage in ("before", "after"):
                row[f"{heading} {stage}"] = number(
                    fit.out_of_sample[stage][key] if fit.out_of_sample else None
                )
        rows.append(row)
        lines += [f"{name}: {rule}" if len(fits) > 1 else rule for rule in _rules(fit)]
    return f"{terminal(rows)}\n\n{paragraphs(lines)}"


def _rules(fit: Fit) -> list[str]:
    lines = []
    if fit.costs:
        lines.append(f"At these costs, it abstains below a confidence of {fit.costs.threshold:.3f}.")
    if (rule := fit.abstention) and rule.threshold is not None:
        policy = (
            f"abstains below a confidence of {rule.threshold:.3f}" if rule.threshold else "never abstains"
        )
        lines.append(
            f"It {policy}. With probability {1 - rule.delta:.3g}, "
            f"at most {100 * rule.max_error:.3g}% of its answers are wrong. Of {rule.n:,} held-out questions "
            f"it answered {rule.answered:,}, with {rule.errors:,} wrong."
        )
    elif rule:
        lines.append("It abstains on everything: these questions cannot guarantee the target.")
    if sets := fit.conformal:
        lines.append(
            f"Its answer sets hold the right option at least {100 * sets.coverage:.3g}% of the time."
        )
    if fit.n_fitted < fit.n:
        lines.append(
            f"{fit.n_fitted:,} questions fitted the calibrator; the other {fit.n - fit.n_fitted:,} give the "
            "figures above and set the guarantee. It assumes that new questions are drawn like these, "
            "independently, and put to the same model with the same prompt."
        )
    return lines


def prediction_rows(
    scores: Scores, predictions: Predictions, others: Sequence[dict[str, str]] = ()
) -> list[dict[str, Any]]:
    """Options are named by their text where all questions share them, as labels do, and else by letter."""
    shared = _shared_options(scores)
    names = shared or [option_name(slot) for slot in range(scores.logprobs.shape[1])]
    columns: dict[str, Any] = {"task": scores.tasks, "id": map(str, scores.ids)}
    if scores.questions is not None:
        columns["question"] = scores.questions
    if has_options := not is_top_only(scores):
        columns["answer"] = [names[slot] for slot in predictions.answers]
        if scores.options is not None and not shared:
            columns["answer_text"] = [
                o and o[i] for o, i in zip(scores.options, predictions.answers, strict=True)
            ]
    columns["confidence"] = predictions.confidence.tolist()
    if predictions.abstain is not None:
        columns["abstain"] = predictions.abstain.tolist()
    if predictions.answer_sets is not None:
        columns["answer_set"] = [[names[i] for i in np.flatnonzero(kept)] for kept in predictions.answer_sets]
    if has_options:
        if (scores.labels != UNLABELLED).all():
            columns["label"] = [names[slot] for slot in scores.labels]
        values = np.where(scores.mask, predictions.probabilities.astype(object), None)  # type: ignore[call-overload]
        columns |= {f"prob_{name}": column for name, column in zip(names, values.T, strict=False)}
    ours = set(map(column_key, columns))
    for header in others[0] if others else ():
        columns[f"input_{header}" if column_key(header) in ours else header] = [row[header] for row in others]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _shared_options(scores: Scores) -> list[str] | None:
    if scores.options is None or not (first := scores.options[0]):
        return None
    distinct = len(set(map(column_key, first))) == len(first)
    return list(first) if distinct and all(options == first for options in scores.options) else None
