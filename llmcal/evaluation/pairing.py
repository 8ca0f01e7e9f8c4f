"""Compares runs on the questions that they share: paired differences, a ranking, and the release gate."""

from collections.abc import Mapping
from math import comb
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from llmcal.calibration.recipes import Fitter
from llmcal.calibration.samples import labelled
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.evaluation import details
from llmcal.evaluation.recommending import Calibration
from llmcal.evaluation.runs import RunEvaluation
from llmcal.evaluation.schema import Difference, Gate, Paired, Rank, Settings, Worsening
from llmcal.evaluation.verdicts import ALPHA
from llmcal.record.joining import other_labels, same_questions
from llmcal.record.scores import Kind, Scores
from llmcal.risk.pool import Pool, refuse_first_part
from llmcal.stats.batch import Batch, once_each
from llmcal.stats.intervals import mean_interval
from llmcal.stats.metrics import headline

# The gate makes two tests. Each fails an equally good run with this chance, so together they stay below 5%.
ACCURACY_LEVEL, NLL_LEVEL = 0.035, 0.01


class _Shared(NamedTuple):
    """Questions that two runs share: their task and their rows in each. No task means several, pooled."""

    tasks: tuple[str, str] | None
    ours: np.ndarray
    theirs: np.ndarray


def paired(first: RunEvaluation, second: RunEvaluation) -> tuple[dict[str, Paired], Paired | None]:
    """The second run's metrics less the first's: on each task that they share, and on several pooled.

    A question without an answer counts as wrong. The losses are of the questions that both runs answered.
    """
    once, settings = once_each(first.whole.pool.labels.groups), first.whole.settings
    our_answers, their_answers = (run.scores.answered & run.scores.labelled for run in (first, second))

    def compared(shared: _Shared) -> Paired:
        tasks, ours, theirs = shared
        accuracy = _difference(first.whole.is_right[ours], second.whole.is_right[theirs], once[ours])
        metrics = Paired(n=len(ours), accuracy=accuracy, before=None, after=None)
        in_both = our_answers[ours] & their_answers[theirs]
        if first.scores.kind is not second.scores.kind or not in_both.any():
            return metrics  # the two kinds define their losses differently
        old = first.tasks[tasks[0]] if tasks else first.whole
        new = second.tasks[tasks[1]] if tasks else second.whole
        ours, theirs = ours[in_both], theirs[in_both]
        metrics["before"] = _losses(old.before.at_rows(ours), new.before.at_rows(theirs), settings)
        if old.after and new.after:
            metrics["after"] = _losses(old.after.at_rows(ours), new.after.at_rows(theirs), settings)
        return metrics

    by_task, pooled = _shared(first.scores, second.scores)
    found = {task: compared(shared) for task, shared in by_task.items()}
    return found, compared(pooled) if len(found) > 1 else None


def ranking(runs: Mapping[str, RunEvaluation], settings: Settings) -> list[Rank]:
    """Ranks runs by accuracy, on the tasks that they all have. The intervals allow for every pair of runs."""
    rows, are_paired = _ranked_rows(runs)
    correct = {name: run.whole.is_right[rows[name]] for name, run in runs.items()}
    order = sorted(runs, key=lambda name: -correct[name].mean())
    tail = ALPHA / 2 / comb(len(order), 2)

    def behind(ahead: str, name: str) -> Difference:
        if not are_paired:
            return _unpaired_difference(correct[ahead], correct[name], tail)
        once = once_each(runs[ahead].whole.pool.labels.groups[rows[ahead]])
        return _difference(correct[ahead], correct[name], once, tail)

    ranks: list[Rank] = []
    for place, name in enumerate(order):
        # The whole run's batch holds those of its tasks, one after the other.
        before = runs[name].whole.before
        values = [(task.after or task.before).values for task in runs[name].tasks.values()]
        after = before.with_values(np.concatenate(values))
        is_ranked = np.isin(before.rows, rows[name])
        if is_ranked.any():  # a run that answered none of those shows the losses of its own answers
            before, after = before.take(is_ranked), after.take(is_ranked)
        losses = headline(after, settings["bins"], settings["binning"])
        gap = behind(order[0], name) if place else None
        ranks.append(
            {
                "run": name,
                "n": len(correct[name]),
                "accuracy": float(correct[name].mean()),
                "nll": losses["nll"],
                "ece": losses["ece"],
                "ece_before": details.bins_of(before, settings).ece,
                "behind": gap,
                "within_noise": gap is None or _holds_zero(gap),
                "within_noise_of_next": name != order[-1] and _holds_zero(behind(name, order[place + 1])),
            }
        )
    return ranks


def _ranked_rows(runs: Mapping[str, RunEvaluation]) -> tuple[dict[str, np.ndarray], bool]:
    """Each run's rows in the ranking, and whether they are the same questions, in the same order.

    Runs that share most of their questions are ranked on those, so that none gains by lacking hard ones.
    """
    records = {name: run.scores for name, run in runs.items()}
    tasks = [set(scores.tasks[_judged(scores)]) for scores in records.values()]
    common = list(set.intersection(*tasks) or set.union(*tasks))
    own = {name: np.flatnonzero(_judged(one) & np.isin(one.tasks, common)) for name, one in records.items()}
    first, *others = records.values()
    partners = np.full((len(runs), len(first)), -1)  # each run's row for each row of the first
    partners[0] = np.arange(len(first))
    for found, other in zip(partners[1:], others, strict=True):
        _, pooled = _shared(first, other)
        found[pooled.ours] = pooled.theirs
    shared = partners[:, (partners >= 0).all(axis=0)]
    are_paired = shared.shape[1] > min(map(len, own.values())) / 2
    counts = dict.fromkeys(f"{len(rows):,}" for rows in own.values())
    if len(counts) > 1:
        how = f"on the {shared.shape[1]:,} that they share" if are_paired else "as independent random samples"
        warn(f"the runs have different numbers of questions ({first_few(counts)}), and are ranked {how}")
    return dict(zip(runs, shared, strict=True)) if are_paired else own, are_paired


def _judged(scores: Scores) -> np.ndarray:
    """(n,): the rows with a label. Where every answer has one, a row without an answer needs none."""
    return scores.labelled | scores.labelled[scores.answered].all()


def _holds_zero(gap: Difference) -> bool:
    return gap["interval"] is None or gap["interval"][0] <= 0 <= gap["interval"][1]


def _unpaired_difference(first: np.ndarray, second: np.ndarray, tail: float) -> Difference:
    """The difference in accuracy between two independent samples, with a normal interval."""
    gap = float(second.mean() - first.mean())
    rates = [((right.sum() + 1) / (len(right) + 2), len(right)) for right in (first, second)]
    reach = float(-ndtri(tail) * np.sqrt(sum(rate * (1 - rate) / n for rate, n in rates)))
    return {"difference": gap, "interval": [gap - reach, gap + reach]}


def _losses(first: Batch, second: Batch, settings: Settings) -> dict[str, Difference]:
    return {
        "nll": _difference(first.log_losses(), second.log_losses(), first.once),
        "brier": _difference(first.brier_scores(), second.brier_scores(), first.once),
        "ece": details.ece_change(first, second, settings),
    }


def _difference(first: np.ndarray, second: np.ndarray, once: np.ndarray, tail: float = 0.025) -> Difference:
    differences = second.astype(float) - first
    return {"difference": float(differences.mean()), "interval": mean_interval(differences[once], tail=tail)}


def _shared(first: Scores, second: Scores) -> tuple[dict[str, _Shared], _Shared]:
    """The questions on which both runs can be judged: by the second run's task, and all together."""
    we_judge, they_judge = _judged(first), _judged(second)
    by_task = {}
    for tasks, ours, theirs in same_questions(first, second):
        in_both = we_judge[ours] & they_judge[theirs]
        if in_both.any():
            by_task[tasks[1]] = _Shared(tasks, ours[in_both], theirs[in_both])
    ours = np.concatenate([np.zeros(0, int), *(one.ours for one in by_task.values())])
    theirs = np.concatenate([np.zeros(0, int), *(one.theirs for one in by_task.values())])
    return by_task, _Shared(None, ours, theirs)


def gate(old: Scores, new: Scores, settings: Settings) -> Gate:
    """Whether the new run is clearly worse. A question that a run set aside counts as wrong there."""
    old_pool, new_pool = (Pool.join(scores, settings["normalize"]) for scores in (old, new))
    _, ours, theirs = _gate_rows(old_pool, new_pool)
    old_right, old_losses = _outcomes(old_pool.scores, ours, settings)
    new_right, new_losses = _outcomes(new_pool.scores, theirs, settings)
    # The repeats of a question are averaged, and count as one.
    keys = old.question_keys()
    groups = np.unique(ours if keys is None or not all(keys) else keys[ours], return_inverse=True)[1]
    falls = np.bincount(groups, old_right - new_right) / np.bincount(groups)
    rises = np.bincount(groups, new_losses - old_losses) / np.bincount(groups)
    accuracy, gain = _worsening(falls, ACCURACY_LEVEL), _worsening(-falls, ACCURACY_LEVEL)
    # With confidence alone, NLL is that of being right, which rises as accuracy grows towards a half.
    is_misleading = old.kind is Kind.CONFIDENCE and gain is not None and gain["is_clear"]
    is_comparable = old.kind is new.kind and not is_misleading
    nll = _worsening(rises[~np.isnan(rises)], NLL_LEVEL) if is_comparable else None
    return {
        "n": len(falls),
        "worse": any(one["is_clear"] for one in (accuracy, nll) if one),
        "accuracy": accuracy,
        "nll": nll,
    }


def _outcomes(scores: Scores, rows: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """For each of these rows: 1 if its answer is right, and its log-loss after calibration, or else NaN."""
    run = Calibration(scores, scores, Fitter(labelled(scores).pooled), settings, {})
    losses = np.full(len(scores), np.nan)
    if run.after:
        losses[run.after.rows] = run.after.log_losses()
    return run.is_right[rows].astype(float), losses[rows]


def _gate_rows(*pools: Pool) -> _Shared:
    """The rows of each run that the gate pairs. The new run must have all of the old one's questions."""
    for pool in pools:
        refuse_first_part(pool.scores)
        if pool.bias:
            raise LlmcalError(
                f"--fail-if-worse needs labels on random rows, and these are not ({pool.bias}). Draw the "
                "rows to label with `llmcal label`"
            )
    old, new = (pool.scores for pool in pools)
    _, rows = _shared(old, new)
    lacking = np.setdiff1d(np.flatnonzero(_judged(old)), rows.ours)
    if len(rows.ours) < 2:
        problem = "these share none"
    elif len(lacking):
        tasks, ids = first_few(dict.fromkeys(old.tasks[lacking])), first_few(old.ids[lacking])
        problem = f"{len(lacking):,} of the old run's have no match in the new one (in {tasks}; ids {ids})"
    elif (differ := other_labels(old, new, rows.ours, rows.theirs)).any():
        problem = f"{differ.sum():,} have another label now (ids {first_few(old.ids[rows.ours[differ]])})"
    else:
        return rows
    raise LlmcalError(
        f"--fail-if-worse compares two runs on the same labelled questions, and {problem}. Score both on one "
        "file, or give both tables the same ids, task names and labels"
    )


def _worsening(changes: np.ndarray, level: float) -> Worsening | None:
    """Tests, on one side, whether the mean of the paired changes is above 0."""
    if len(changes) < 2:
        return None
    # A few differences understate their spread, so the variance is as if two more questions had differed.
    extra_variance = 2 / len(changes) ** 2
    low, _ = mean_interval(changes, extra_variance=extra_variance, tail=level) or (0.0, 0.0)
    error = np.sqrt(changes.var() / len(changes) + extra_variance)
    return {
        "by": float(changes.mean()),
        "is_clear": low > 0,
        "could_miss": float((ndtri(0.9) - ndtri(level)) * error),
    }
