"""Where a model goes wrong: its surest errors, its labels, its orders and its other signals."""

from collections import Counter

import numpy as np

from llmcal.calibration.recipes import Fitter, Recipe, can_cross_fit
from llmcal.record.features import SIGNAL
from llmcal.record.prompts import option_name
from llmcal.record.scores import Kind, Scores
from llmcal.report.schema import Confusion, LabelErrors, Signal, WrongAnswer
from llmcal.stats import metrics
from llmcal.stats.batch import QUESTION_KEY, Batch, ConfidenceBatch
from llmcal.stats.intervals import auroc_interval

WRONG_ANSWERS_SHOWN, CONFUSIONS_SHOWN = 5, 10


def wrong_answers(scores: Scores, batch: Batch) -> list[WrongAnswer]:
    """`scores` is the whole record, into which the batch's rows point."""
    wrong = np.flatnonzero(~batch.correct)
    shown: list[WrongAnswer] = []
    for i in wrong[np.argsort(-batch.confidence[wrong], kind="stable")[:WRONG_ANSWERS_SHOWN]]:
        row = batch.rows[i]
        texts = {
            name: scores.features[name][row]
            for name in ("question", "options", "answer", "accepted")
            if name in scores.features
        }
        if scores.kind is Kind.OPTIONS:
            options = texts.get("options")
            given, right = (
                options[slot] if options else option_name(slot)
                for slot in (batch.answers[i], batch.labels[i])
            )
        else:
            given, right = texts.get("answer"), (texts.get("accepted") or [None])[0]
        shown.append(
            {
                "task": scores.tasks[row],
                "id": str(scores.ids[row]),
                "question": texts.get("question"),
                "answer": given,
                "right_answer": right,
                "confidence": float(batch.confidence[i]),
            }
        )
    return shown


def label_errors(batch: Batch, names: list[str]) -> list[LabelErrors]:
    """The label with the most errors comes first."""
    wrong = ~batch.correct
    has, missed, given, wrongly = (
        np.bincount(slots, minlength=len(names)).tolist()
        for slots in (batch.labels, batch.labels[wrong], batch.answers, batch.answers[wrong])
    )
    return [
        {
            "label": names[slot],
            "n": has[slot],
            "missed": missed[slot],
            "given": given[slot],
            "wrongly_given": wrongly[slot],
        }
        for slot in sorted(range(len(names)), key=lambda slot: -missed[slot])
    ]


def confusions(batch: Batch, names: list[str]) -> list[Confusion]:
    pairs = Counter(zip(batch.labels[~batch.correct], batch.answers[~batch.correct], strict=True))
    return [
        {"label": names[label], "answer": names[answer], "count": count}
        for (label, answer), count in pairs.most_common(CONFUSIONS_SHOWN)
    ]


def order_flips(scores: Scores) -> float | None:
    """Of the questions that were put in several orders, the share whose answer differs between them."""
    if "order_logprobs" not in scores.features:
        return None
    by_order = scores.features["order_logprobs"]  # (n, K, orders)
    asked = ~np.isnan(by_order).all(axis=1)  # (n, orders)
    answers = np.nan_to_num(by_order, nan=-np.inf).argmax(axis=1)
    flips = (asked & (answers != answers[:, :1])).any(axis=1)
    rotated = asked.sum(axis=1) > 1
    return float(flips[rotated].mean()) if rotated.any() else None


def signals(batch: Batch, with_logits: bool, bins: int, binning: str) -> list[Signal]:
    """Each measure of confidence, judged on the same answers. The one with the best AUROC is first."""
    named = {
        name.removeprefix(SIGNAL): values
        for name, values in batch.features.items()
        if name.startswith(SIGNAL)
    }
    named = {"logits": batch.confidence, **named} if with_logits else named
    found: list[Signal] = []
    for name, values in named.items() if len(named) > 1 else ():
        keys = {key: batch.features[key] for key in (QUESTION_KEY,) if key in batch.features}
        alone = ConfidenceBatch(
            p=values, labels=(~batch.correct).astype(int), folds=batch.folds, rows=batch.rows, features=keys
        )
        if not len(alone := alone.take(~np.isnan(values))):
            continue
        placements = metrics.auroc_placements(alone.confidence[alone.once], alone.correct[alone.once])
        after = Fitter(alone).out_of_fold(Recipe("platt")) if can_cross_fit(alone) else None
        found.append(
            {
                "name": name,
                "n": len(alone),
                "auroc": metrics.auroc(alone.confidence, alone.correct),
                "auroc_interval": auroc_interval(*placements) if placements else None,
                "ece_before": metrics.binned(alone.confidence, alone.correct, bins, binning).ece,
                "ece_after": metrics.binned(after.confidence, after.correct, bins, binning).ece
                if after
                else None,
            }
        )
    return sorted(found, key=lambda signal: -(signal["auroc"] or 0))
