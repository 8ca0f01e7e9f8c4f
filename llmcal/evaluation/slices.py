"""The metrics of each group of a column, and the search for groups in which a calibrator fails."""

import re
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from llmcal.calibration.grouping import Grouping, columns_of, find_groups, tells_label
from llmcal.evaluation import details, verdicts
from llmcal.evaluation.schema import Entry, FailingSlice, Run, Settings, Slice
from llmcal.record.scores import Scores, rows_by
from llmcal.stats.batch import MIN_QUESTIONS, OTHER_SLICE, Batch, numbered

FALSE_ALARM = 0.04  # the chance that the search names a slice of a calibrated model
MOSTLY_DISTINCT = 0.9
LEAST_GAP = 0.05  # between confidence and accuracy, for a slice to be worth naming
FAILING_SHOWN = 3  # columns
LIKE_THE_LABEL = 0.7  # how nearly a column may follow the labels, and still be searched
ABOUT_THE_LABEL = re.compile(
    r"label|answer|gold|truth|target|correct|wrong|error|loss|annotat|explanation|rationale|solution", re.I
)


def measure(
    grouping: Grouping, scores: Scores, before: Batch, after: Batch | None, settings: Settings
) -> dict[str, Slice]:
    """Each group's metrics. The two batches have the same questions."""
    rows = rows_by(grouping.attach(scores).features["slice"][before.rows])
    found, evidence = {}, {}
    for name in dict.fromkeys([*grouping.groups, OTHER_SLICE]):
        if name not in rows:
            continue
        own = before.take(rows[name])
        calibrated = after.take(rows[name]) if after else None
        found[name] = Slice(
            n=len(own),
            accuracy=float(own.correct.mean()),
            accuracy_interval=details.interval_of_accuracy(own),
            accuracy_after=float(calibrated.correct.mean()) if calibrated else None,
            before=details.stage(own, settings),
            after=details.stage(calibrated, settings) if calibrated else None,
        )
        # A verdict counts each question once. With many repeats, it could contradict the metrics beside it.
        if calibrated and calibrated.once.mean() >= MOSTLY_DISTINCT:
            distinct = calibrated.distinct()
            evidence[name] = verdicts.Evidence(len(distinct), details.bins_of(distinct, settings))
    for name, judgement in zip(evidence, verdicts.judge(list(evidence.values())), strict=True):
        found[name]["verdict_after"] = judgement.verdict.value
    return found


def search(scores: Scores, after: Batch, left_out: Sequence[str] = ()) -> list[tuple[Grouping, FailingSlice]]:
    """The worst group of each column in which the confidence clearly misses the accuracy, the clearest first.

    All the groups that are tested share one chance of a false alarm, by Bonferroni's correction.
    """
    distinct, worst, tested = after.distinct(), [], 0
    for column, source in columns_of(scores).items():
        if column in left_out or (source == "column" and ABOUT_THE_LABEL.search(column)):
            continue
        grouping, cells = find_groups(column, source, scores, distinct)
        if len(grouping.groups) < 2:
            continue
        if source == "column" and tells_label(grouping, cells, scores, distinct, LIKE_THE_LABEL):
            continue
        names, places = numbered(grouping.groups_of(cells))
        evidence = _evidence(distinct, places) * [name != OTHER_SLICE for name in names]
        tested += int(np.sum(np.bincount(places) >= MIN_QUESTIONS))
        is_in = places == evidence.argmax()
        found = FailingSlice(
            column=column,
            value=names[evidence.argmax()],
            n=int(is_in.sum()),
            confidence=float(distinct.confidence[is_in].mean()),
            accuracy=float(distinct.correct[is_in].mean()),
        )
        worst.append((evidence.max(), grouping, found))
    critical = ndtri(1 - FALSE_ALARM / 2 / max(tested, 1))
    clearest_first = sorted(worst, key=lambda one: -one[0])[:FAILING_SHOWN]
    return [(grouping, found) for evidence, grouping, found in clearest_first if evidence > critical]


def _evidence(batch: Batch, places: np.ndarray) -> np.ndarray:
    """(groups,): by how many standard errors a group's gap differs both from 0 and from the others' gap.

    It is 0 for a small group or a small gap. The variance is the larger of what the data show and what the
    confidence implies, because a group without errors shows none.
    """
    sizes, gaps = np.bincount(places), batch.confidence - batch.correct
    totals, implied = np.bincount(places, gaps), batch.confidence * (1 - batch.confidence)
    variances = np.maximum(np.bincount(places, gaps**2), np.bincount(places, implied)) + 1e-12
    gap, error = totals / sizes, np.sqrt(variances) / sizes
    rest = np.maximum(len(batch) - sizes, 1)
    others, their_error = (totals.sum() - totals) / rest, np.sqrt(variances.sum() - variances) / rest
    evidence = np.minimum(np.abs(gap) / error, np.abs(gap - others) / np.hypot(error, their_error))
    return evidence * (sizes >= MIN_QUESTIONS) * (np.abs(gap) >= LEAST_GAP)


def mean_over_tasks(run: Run) -> dict[str, float]:
    """Each task counts alike, whatever its size. "After" is there only if every task has it."""
    tasks = run["tasks"]
    stages = {"before": [task["before"] for task in tasks.values()]}
    calibrated = [Entry("", name, run).default for name in tasks]
    if all(calibrated):
        stages["after"] = [found.after for found in calibrated if found]
    means = {"accuracy": float(np.mean([task["accuracy"] for task in tasks.values()]))}
    for stage, each in stages.items():
        means[f"ece_{stage}"] = float(np.mean([one["ece"] for one in each]))
        means[f"nll_{stage}"] = float(np.mean([one["nll"] for one in each]))
    return means
