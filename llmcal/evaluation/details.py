"""A batch's metrics and tables: losses with their intervals, errors, signals, and estimates for a pool.

Every row counts in a metric. An interval counts a repeated question once.
"""

from collections import Counter
from typing import Any

import numpy as np

from llmcal.calibration.recipes import Fitter, Recipe, can_cross_fit
from llmcal.data.marking import comparable
from llmcal.evaluation.schema import (
    ByLabel,
    Confusion,
    Difference,
    Estimate,
    Estimates,
    Gain,
    LabelErrors,
    RiskCoverage,
    Settings,
    Signal,
    Stage,
    WrongAnswer,
)
from llmcal.record.features import SIGNAL, Truth
from llmcal.record.prompts import option_name
from llmcal.record.scores import Kind, Scores
from llmcal.risk.pool import Pool, first_part_problem
from llmcal.stats import metrics
from llmcal.stats.batch import GROUP, Batch, ConfidenceBatch, OptionBatch
from llmcal.stats.intervals import (
    auroc_interval,
    ece_difference,
    ece_floor,
    ece_interval,
    mean_interval,
    prediction_powered,
    widened,
    wilson,
)
from llmcal.stats.metrics import Bins
from llmcal.stats.significance import p_mean, p_same_shares

HISTOGRAM_BINS = 20
WRONG_ANSWERS_SHOWN, CONFUSIONS_SHOWN, SUSPECTS_SHOWN = 5, 10, 100
FEWEST_LABELS, MOST_LABEL_NAMES = 10, 200  # for estimates of a whole pool


def bins_of(batch: Batch, settings: Settings) -> Bins:
    return metrics.binned(batch.confidence, batch.correct, settings["bins"], settings["binning"])


def stage(batch: Batch, settings: Settings) -> Stage:
    """The metrics of a batch, before calibration or after it, with their intervals and the plots' data."""
    confidence, once = batch.confidence, batch.once
    losses, briers = batch.log_losses(), batch.brier_scores()
    bins = bins_of(batch, settings)
    nll, brier, mean_confidence = float(losses.mean()), float(briers.mean()), float(confidence.mean())
    auroc = metrics.auroc(confidence, batch.correct)
    histogram = np.bincount(metrics.bin_indexes(confidence, HISTOGRAM_BINS), minlength=HISTOGRAM_BINS)
    return {
        "ece": bins.ece,
        "nll": nll,
        "brier": brier,
        "confidence": mean_confidence,
        "auroc": auroc,
        "ece_floor": ece_floor(bins_of(batch.distinct(), settings)),
        "smooth_ece": metrics.smooth_ece(confidence, batch.correct),
        "classwise_ece": metrics.classwise_ece(batch, settings["bins"], settings["binning"]),
        "aurc": metrics.aurc(confidence, batch.correct),
        "intervals": {
            "ece": interval_of_ece(batch, settings),
            "nll": widened(mean_interval(losses[once], 0), nll),
            "brier": widened(mean_interval(briers[once], 0, 2), brier),
            "confidence": widened(mean_interval(confidence[once], 0, 1), mean_confidence),
            "auroc": None if auroc is None else widened(_auroc_interval(batch), auroc),
        },
        "bins": {
            "count": bins.counts.tolist(),
            "confidence": bins.confidence.round(5).tolist(),
            "accuracy": bins.accuracy.round(5).tolist(),
        },
        "histogram": histogram.tolist(),
        "risk_coverage": risk_coverage(confidence, batch.correct),
    }


def interval_of_accuracy(batch: Batch) -> list[float]:
    interval = wilson(batch.correct[batch.once].sum(), batch.once.sum()).tolist()
    return widened(interval, float(batch.correct.mean())) or interval


def interval_of_ece(batch: Batch, settings: Settings) -> list[float] | None:
    return widened(ece_interval(bins_of(batch.distinct(), settings)), bins_of(batch, settings).ece)


def _auroc_interval(batch: Batch) -> list[float] | None:
    placements = metrics.auroc_placements(batch.confidence[batch.once], batch.correct[batch.once])
    return auroc_interval(*placements) if placements else None


def risk_coverage(ranks: np.ndarray, correct: np.ndarray, most_answered: float = 1.0) -> RiskCoverage:
    coverage, risk = metrics.risk_coverage(ranks, ~correct)
    return {"coverage": (most_answered * coverage).round(4).tolist(), "risk": risk.round(4).tolist()}


def paired_tests(first: Batch, second: Batch, with_p_values: bool = True) -> dict[str, Difference]:
    """Tests the second method's losses against the first's, on the same questions."""
    # Pairing alone misses the noise of the fit, which moves a mean loss by about 1 / n.
    fit_variance = int(first.once.sum()) ** -2.0
    found = {}
    for name, changes in (
        ("nll", second.log_losses() - first.log_losses()),
        ("brier", second.brier_scores() - first.brier_scores()),
    ):
        mean, distinct = float(changes.mean()), changes[first.once]
        interval = widened(mean_interval(distinct, extra_variance=fit_variance), mean)
        found[name] = Difference(difference=mean, interval=interval)
        if with_p_values:
            found[name]["p_value"] = p_mean(distinct, fit_variance)
    return found


def gain(before: Batch, after: Batch) -> Gain:
    """How much calibration lowers each loss."""
    tests = paired_tests(after, before, with_p_values=False)
    intervals = {name: test["interval"] for name, test in tests.items()}
    return Gain(nll=tests["nll"]["difference"], brier=tests["brier"]["difference"], intervals=intervals)


def ece_change(first: Batch, second: Batch, settings: Settings) -> Difference:
    """The difference is that of the two ECEs, over all rows. Its interval counts a repeated question once."""
    once = first.once
    _, interval = ece_difference(first.take(once), second.take(once), settings["bins"], settings["binning"])
    difference = bins_of(second, settings).ece - bins_of(first, settings).ece
    return {"difference": difference, "interval": widened(interval, difference)}


def wrong_answers(scores: Scores, batch: Batch) -> list[WrongAnswer]:
    """The most confident errors. `scores` is the whole record, into which the batch's rows point."""
    return _errors(scores, batch, batch.confidence, WRONG_ANSWERS_SHOWN)


def suspects(scores: Scores, out_of_fold: Batch) -> list[WrongAnswer]:
    """The rows whose label is least likely, under a fit that never saw it."""
    return _errors(scores, out_of_fold, out_of_fold.log_losses(), SUSPECTS_SHOWN)


def blind_sheet(scores: Scores, suspected: list[WrongAnswer]) -> list[dict[str, Any]]:
    """The suspects and as many other labelled rows, shuffled, with neither the answers nor the labels."""
    names = {(one["task"], one["id"]) for one in suspected}
    is_suspect = np.array([name in names for name in zip(scores.tasks, map(str, scores.ids), strict=True)])
    generator = np.random.default_rng(0)
    others = generator.permutation(np.flatnonzero(scores.labelled & ~is_suspect))[: len(names)]
    rows = generator.permutation(np.concatenate([np.flatnonzero(is_suspect), others]))
    wanted = ["question", "context"] if scores.option_names else ["question", "context", "options"]
    columns = {name: scores.features[name] for name in wanted if name in scores.features}
    sheet = []
    for row in rows:
        texts = {name: column[row] for name, column in columns.items()}
        sheet.append({"task": scores.tasks[row], "id": str(scores.ids[row]), **texts})
    return sheet


def _errors(scores: Scores, batch: Batch, severity: np.ndarray, most: int) -> list[WrongAnswer]:
    def text(feature: str, row: int) -> Any:
        return scores.features[feature][row] if feature in scores.features else None

    wrong = np.flatnonzero(~batch.correct)
    shown: list[WrongAnswer] = []
    for i in wrong[np.argsort(-severity[wrong], kind="stable")[:most]]:
        row = batch.rows[i]
        if scores.kind is Kind.OPTIONS:
            names = dict(enumerate(text("options", row) or ())) | {Truth.OTHER: _other_label(scores)}
            given, right = (names.get(one) or option_name(one) for one in (batch.answers[i], batch.labels[i]))
        else:
            given, right = text("answer", row), (text("accepted", row) or [None])[0]
        shown.append(
            {
                "task": scores.tasks[row],
                "id": str(scores.ids[row]),
                "question": text("question", row),
                "answer": given,
                "right_answer": right,
                "confidence": float(batch.confidence[i]),
            }
        )
    return shown


def _other_label(scores: Scores) -> str:
    return scores.run.columns.get("other_label", "other")


def errors_by_label(batch: Batch, names: list[str] | None) -> ByLabel:
    """Each label's errors, the most first, and the commonest confusions. Bare letters are no labels."""
    if not isinstance(batch, OptionBatch) or not names or all(len(n) == 1 and n.isalpha() for n in names):
        return {}
    batch = batch.on_topic()
    truths, answers = batch.labels[~batch.correct].tolist(), batch.answers[~batch.correct].tolist()
    n, given = Counter(batch.labels.tolist()), Counter(batch.answers.tolist())
    missed, wrongly = Counter(truths), Counter(answers)
    labels = [
        LabelErrors(label=names[k], n=n[k], missed=missed[k], given=given[k], wrongly_given=wrongly[k])
        for k in sorted(range(len(names)), key=lambda k: -missed[k])
    ]
    pairs = Counter(zip(truths, answers, strict=True)).most_common(CONFUSIONS_SHOWN)
    confusions = [Confusion(label=names[right], answer=names[said], count=c) for (right, said), c in pairs]
    return {"labels": labels, "confusions": confusions}


def order_flips(scores: Scores) -> float | None:
    """The share of the questions put in several orders whose answer differs between those orders."""
    if "order_logprobs" not in scores.features:
        return None
    by_order = scores.features["order_logprobs"]  # (n, K, orders)
    asked = ~np.isnan(by_order).all(axis=1)  # (n, orders)
    answers = np.nan_to_num(by_order, nan=-np.inf).argmax(axis=1)
    flips = (asked & (answers != answers[:, :1])).any(axis=1)
    rotated = asked.sum(axis=1) > 1
    return float(flips[rotated].mean()) if rotated.any() else None


def signals(batch: Batch, with_logits: bool, settings: Settings) -> list[Signal]:
    """Compares several measures of confidence on the same answers. The one with the best AUROC is first."""
    named = {"logits": batch.confidence} if with_logits else {}
    named |= {key.removeprefix(SIGNAL): p for key, p in batch.features.items() if key.startswith(SIGNAL)}
    if len(named) < 2:
        return []
    groups = {GROUP: batch.groups}
    is_wrong = (~batch.correct).astype(int)
    found: list[Signal] = []
    for name, p in named.items():
        alone = ConfidenceBatch(p=p, labels=is_wrong, folds=batch.folds, rows=batch.rows, features=groups)
        alone = alone.take(~np.isnan(p))
        if not len(alone):
            continue
        after = Fitter(alone).out_of_fold(Recipe("platt")) if can_cross_fit(alone) else None
        found.append(
            {
                "name": name,
                "n": len(alone),
                "auroc": metrics.auroc(alone.confidence, alone.correct),
                "auroc_interval": _auroc_interval(alone),
                "ece_before": bins_of(alone, settings).ece,
                "ece_after": bins_of(after, settings).ece if after else None,
            }
        )
    return sorted(found, key=lambda signal: -(signal["auroc"] or 0))


def estimates(pool: Pool) -> tuple[Estimates | None, list[str]]:
    """Estimates the accuracy and each label's share in a partly labelled pool.

    Returns the prediction-powered estimates, or else a warning that says why they are withheld.
    """
    scores, labelled, tasks = pool.scores, pool.scores.labelled, pool.scores.tasks.astype(str)
    if problem := first_part_problem(scores):
        return None, [problem]
    if labelled[scores.answered].all() or labelled.sum() < FEWEST_LABELS:
        return None, []
    if pool.bias:
        return None, [
            f"the labelled rows are no random sample of the others ({pool.bias}). The metrics describe them "
            "alone, and no estimate or guarantee is given. Draw the rows to label with `llmcal label`"
        ]
    if p_same_shares(tasks[labelled], tasks[~labelled]) < 1e-3:
        return None, [
            "some tasks have far more of their rows labelled than others, so only each task has estimates"
        ]
    if p_same_shares(scores.answered[labelled], scores.answered[~labelled]) < 1e-3:
        return None, ["no estimate is given: label the rows that got no answer as often as the others"]
    keys = scores.question_keys()
    distinct = 1.0 if keys is None else len(set(keys[labelled])) / labelled.sum()  # a share of the labels
    skipped = float(pool.labels.skipped.sum() / (pool.labels.skipped.sum() + labelled.sum()))

    def estimate(truth: np.ndarray, of_answered: np.ndarray) -> Estimate:
        # A row without an answer counts too. Any prediction for it leaves the estimate unbiased.
        predicted = np.zeros(len(scores))
        predicted[scores.answered] = of_answered
        sample = truth[labelled].astype(float)
        value, (low, high) = prediction_powered(sample, predicted[labelled], predicted[~labelled], distinct)
        # A skipped row could have had any label.
        return Estimate(value=value, interval=[low * (1 - skipped), high * (1 - skipped) + skipped])

    shares = {name: estimate(*pair) for name, pair in _label_predictions(pool).items()}
    accuracy = estimate(~pool.wrong, pool.batch.confidence)
    return {"n": len(scores), "labelled": int(labelled.sum()), "accuracy": accuracy, "shares": shares}, []


def _label_predictions(pool: Pool) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each label: which rows have it, and the model's probability of it in each row that it answered."""
    scores, batch = pool.scores, pool.batch
    if scores.kind is Kind.OPTIONS:
        names = scores.option_names or []
        if not names and scores.options is None:
            names = [str(index) for index in range(scores.mask.shape[1])]
        probabilities = batch.probabilities()
        found = {name: (scores.labels == k, probabilities[:, k]) for k, name in enumerate(names)}
        if (scores.labels == Truth.OTHER).any():
            found[_other_label(scores)] = scores.labels == Truth.OTHER, 1 - batch.confidence
        return found
    if "answer" not in scores.features or "accepted" not in scores.features:
        return {}
    answers, accepted = scores.features["answer"][scores.answered], scores.features["accepted"]
    written = [texts[0] if texts else "" for texts in accepted]
    # A label is named by its commonest spelling, among the answer key's if it is there.
    by_frequency = [*Counter(written).most_common(), *Counter(answers).most_common()]
    spellings = {comparable(text): text for text, _ in reversed(by_frequency) if text}
    are_open_answers = len(spellings) > min(MOST_LABEL_NAMES, scores.labelled.sum() / 2)
    are_only_marked = not all(np.array(written, object)[scores.labelled])  # as right or wrong
    if are_open_answers or are_only_marked:
        return {}
    given, right = (np.array([comparable(text or "") for text in texts]) for texts in (answers, written))
    rest = (1 - batch.confidence) / max(len(spellings) - 1, 1)
    return {
        spellings[key]: (right == key, np.where(given == key, batch.confidence, rest))
        for key in sorted(spellings)
    }
