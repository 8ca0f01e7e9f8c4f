"""What an overall error rate hides: the labels and tasks that fare worse, and what protecting one costs."""

from collections.abc import Collection, Mapping
from string import ascii_uppercase
from typing import NamedTuple, TypedDict

import numpy as np
from scipy.special import bdtrc

from llmcal.data.marking import FEW_CLASSES, comparable
from llmcal.errors import LlmcalError, first_few, suggestion
from llmcal.record.scores import Kind
from llmcal.risk.evidence import Evidence
from llmcal.risk.guarantees import LabelGuarantee, MaxError, MinPrecision, MinRecall, rows_for_recall
from llmcal.risk.pool import Pool
from llmcal.risk.rules import Abstention, Conformal
from llmcal.risk.splits import Split
from llmcal.stats.batch import SLICE

# A label is neglected where the share of its rows that is lost is clearly above both of these.
MOST_LOST, TIMES_THE_BOUND = 0.25, 3
FAR_ABOVE = 1.5  # a label or task is named where its error is this many times the bound
FALSE_ALARM = 0.05  # over all the labels together
RECALLS = (0.95, 0.9, 0.8, 0.7, 0.5)
MOST_SHOWN = 3
RARE = 0.1  # of the rows, and at most half of an even share


class Losses(NamedTuple):
    label: str  # or the name of a task or group
    lost: int
    n: int


class RecallCost(TypedDict):
    recall: float
    left_to_people: float | None  # the share of all rows; None if this recall cannot be guaranteed yet
    rows_needed: int  # of the label, at the very least


class LabelStanding(TypedDict):
    label: str
    n: int
    recall: float | None
    precision: float | None
    guaranteed_precision: float | None  # the highest usual one that the labels can show
    costs: list[RecallCost]


class NeglectError(LlmcalError):
    """A guarantee would be met by giving up on some labels."""

    def __init__(self, found: list[Losses], how: str, recalls: dict[str, float]) -> None:
        counts = first_few(f"{one.lost:,} of the {one.n:,} rows of {one.label}" for one in found)
        super().__init__(f"the guarantee would hold overall, but {counts} would be {how}")
        self.recalls = recalls  # for each of those labels, the highest usual recall that its rows can show


def label_guarantees(
    pool: Pool, recalls: Mapping[str, float], precisions: Mapping[str, float]
) -> list[LabelGuarantee]:
    """With each label spelt as the scores spell it. A target of 0 guarantees nothing."""
    found: list[LabelGuarantee] = []
    for kind, targets in ((MinRecall, recalls), (MinPrecision, precisions)):
        for label, target in targets.items():
            name = _spelt(label, pool)
            if target:
                found.append(kind.of(name, target))
    return found


def refuse_neglect(
    evidence: Evidence, rule: Abstention | None, sets: Conformal | None, minded: Collection[str], delta: float
) -> None:
    """`minded` are the labels whose recall the user has decided on."""
    pool, how = evidence.pool, "answered as something else"
    found = neglected(evidence, rule) if rule else []
    known = {comparable(label) for label in minded}
    if sets and all(comparable(one.label) in known for one in found):
        found, how = _missed_by_sets(evidence.split, pool, sets), "missing from their answer sets"
    if found := [one for one in found if comparable(one.label) not in known]:
        cuts = len(found) + (len(rule.guarantees) if rule else 0)
        raise NeglectError(found, how, _protecting_recalls(found, evidence.level(delta) / cuts))


def protected(evidence: Evidence, max_error: float, delta: float) -> Abstention:
    """The rule for this error, with a recall for each label that it would otherwise neglect."""
    rule = evidence.abstention([MaxError(max_error)], delta)
    if evidence.pool.surest_for or not (found := neglected(evidence, rule)):
        return rule
    recalls = _protecting_recalls(found, evidence.level(delta) / (len(found) + 1))
    return evidence.abstention([MaxError(max_error), *label_guarantees(evidence.pool, recalls, {})], delta)


def recalls_of(rule: Abstention) -> dict[str, float]:
    return {one.label: round(1 - one.bound, 12) for one in rule.about_labels if isinstance(one, MinRecall)}


def neglected(evidence: Evidence, rule: Abstention) -> list[Losses]:
    """The labels whose rows this rule answers wrongly far more often than its bound on the error suggests."""
    rows = evidence.outcomes(rule)
    if rule.max_error is None or rows.label_names is None:
        return []
    return _clearly_lost(rows.label_names, rows.answered & rows.wrong, rule.max_error)


def uneven(evidence: Evidence, rule: Abstention) -> list[str]:
    """The error is bounded over all answers together. This names labels and tasks that fare worse."""
    if (bound := rule.max_error) is None or rule.threshold is None:
        return []
    tested, scores, outcomes = evidence.once, evidence.pool.scores, evidence.outcomes(rule)
    counted = outcomes.answered & tested.labels.known

    def worst(words: str, values: np.ndarray, among: np.ndarray) -> list[str]:
        found = _clearly_above(values[among], outcomes.wrong[among], bound)
        far_above = [one for one in found if one.lost > FAR_ABOVE * bound * one.n]
        return [f"{one.lost} of {one.n} {words} {one.label}" for one in far_above]

    found = {}
    if (names := scores.option_names) and scores.kind is Kind.OPTIONS:
        on_topic = counted & tested.labels.is_option
        found["label"] = worst("questions whose label is", tested.labels.names(names, ""), on_topic)
        found["label"] += worst("answers of", np.array(names)[tested.answers], on_topic & evidence.kept(rule))
    if len(scores.prompts) > 1:
        found["task"] = worst("in", scores.tasks[tested.rows], counted)
    if SLICE in scores.features:
        found["group"] = worst("in", scores.features[SLICE][tested.rows], counted)
    return [
        f"the guarantee holds overall, but not for each {kind}. Wrong were {first_few(parts)}"
        for kind, parts in found.items()
        if parts
    ]


def _protecting_recalls(found: list[Losses], level: float) -> dict[str, float]:
    """For each label, the highest usual recall up to 0.9 that its rows could show, or else the lowest."""
    recalls = {}
    for one in found:
        reachable = [recall for recall in RECALLS[1:] if rows_for_recall(recall, level) <= one.n]
        recalls[one.label] = max(reachable, default=RECALLS[-1])
    return recalls


def rare_labels(pool: Pool) -> list[str]:
    """The few rarest of the labels that few rows have."""
    if pool.label_names is None:
        return []
    names, counts = _counted(pool.label_names)
    is_rare = counts <= min(RARE, 0.5 / max(len(names), 1)) * counts.sum()
    return [str(names[place]) for place in np.argsort(counts, kind="stable") if is_rare[place]][:MOST_SHOWN]


def standing(evidence: Evidence, label: str, delta: float) -> LabelStanding:
    """How a label fares where every row is answered, and what could be guaranteed of it."""
    rows = evidence.outcomes(None)
    has_it, is_given = rows.truth == label, rows.answered & (rows.answer == label)
    costs = []
    for recall in RECALLS[:3]:
        rule = evidence.abstention([MinRecall.of(label, recall)], delta)
        left = 1 - rule.answered / rule.n if rule.is_certified else None
        needed = rows_for_recall(recall, evidence.level(delta))
        costs.append(RecallCost(recall=recall, left_to_people=left, rows_needed=needed))

    def is_certified(precision: float) -> bool:
        return evidence.abstention([MinPrecision.of(label, precision)], delta).is_certified

    return LabelStanding(
        label=label,
        n=int(has_it.sum()),
        recall=float(is_given[has_it].mean()) if has_it.any() else None,
        precision=float(has_it[is_given].mean()) if is_given.any() else None,
        guaranteed_precision=next(filter(is_certified, RECALLS), None),
        costs=costs,
    )


def _missed_by_sets(split: Split, pool: Pool, sets: Conformal) -> list[Losses]:
    if pool.label_names is None or not split.judged:
        return []
    batch = split.judged.distinct()
    missed = ~sets.sets(batch)[np.arange(len(batch)), batch.labels]
    return _clearly_lost(pool.label_names[batch.rows], missed, 1 - sets.coverage)


def _clearly_lost(labels: np.ndarray, lost: np.ndarray, bound: float) -> list[Losses]:
    is_class = np.isin(labels.astype(str), _counted(labels)[0]) & labels.astype(bool)
    return _clearly_above(labels[is_class], lost[is_class], min(max(MOST_LOST, TIMES_THE_BOUND * bound), 1))


def _clearly_above(values: np.ndarray, lost: np.ndarray, bound: float) -> list[Losses]:
    """The values whose share of losses is above the bound, by binomial tests that share one level."""
    names, index, counts = np.unique(values.astype(str), return_inverse=True, return_counts=True)
    losses = np.bincount(index[lost], minlength=len(names))
    is_clear = bdtrc(losses - 1, counts, bound) * len(names) < FALSE_ALARM
    return [Losses(str(names[k]), int(losses[k]), int(counts[k])) for k in np.flatnonzero(is_clear)]


def _counted(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes, with their counts. The letters of multiple choice, and open answers, are no classes."""
    names, counts = np.unique(labels[labels.astype(bool)].astype(str), return_counts=True)
    are_letters = "".join(names).upper() == ascii_uppercase[: len(names)] and len(names) > 2
    is_class = np.full(len(names), not are_letters and len(names) <= FEW_CLASSES)
    return names[is_class], counts[is_class]


def _spelt(label: str, pool: Pool) -> str:
    if pool.answer_names is None:
        raise LlmcalError(
            f"a guarantee about the label {label} needs the same labels on every row, and the model's "
            "answers: for a table, name their columns with --prediction-column and --label-column"
        )
    labels = () if pool.label_names is None else pool.label_names
    names = pool.class_names or sorted({*pool.answer_names, *labels} - {"", None})
    matches = [name for name in names if name == label]
    matches = matches or [name for name in names if comparable(name) == comparable(label)]
    if len(matches) != 1:
        raise LlmcalError(
            f"there is no label {label}{suggestion(label, names)}; the labels are {first_few(names, 12)}"
        )
    return matches[0]
