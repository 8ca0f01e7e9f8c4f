"""Set a calibrator's guarantees from a trial, and say what falls short of them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc

from llmcal.calibration.recipes import Auto, Method, Recipe
from llmcal.calibration.rules import Abstention, Conformal, Ranking
from llmcal.calibration.samples import DOUBTFUL
from llmcal.calibration.steps import normalised
from llmcal.calibration.trials import Trial
from llmcal.errors import first_few
from llmcal.stats import thresholds
from llmcal.stats.batch import Batch, OptionBatch

OTHER_TARGETS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
FAR_ABOVE = 1.5  # times the promised error


@dataclass(frozen=True)
class Count:
    """The questions that a threshold may let through, counted in one way."""

    batch: Batch
    ranks: np.ndarray

    @property
    def wrong(self) -> np.ndarray:
        return ~self.batch.correct


class Evidence:
    """What a rule for abstaining is tested on."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.ranking: Ranking = "confidence" if trial.learns_ranking else "raw_log_odds"
        if trial.learns_ranking:
            batches = trial.counts()
        else:
            raw = normalised(trial.steps, trial.batch)
            batches = [raw] if raw.once.all() else [raw.distinct(), raw]
        self.n = len(batches[0])  # with those that no rule answers
        sound = [one.take(~one.features[DOUBTFUL]) if DOUBTFUL in one.features else one for one in batches]
        self.counts = [
            Count(one, one.confidence if trial.learns_ranking else one.log_odds()) for one in sound
        ]

    def certify(self, max_error: float, delta: float) -> thresholds.Certified:
        starts = thresholds.STARTS
        if self.trial.learns_ranking and (pilot := self.trial.pilot):
            start = thresholds.likeliest_start(pilot.confidence, ~pilot.correct, max_error)
            starts = {start / 2: 0.2, start: 0.8}
        first, *others = [(count.ranks, count.wrong) for count in self.counts]
        return thresholds.certify(*first, max_error, delta, starts, others)

    def abstention(self, max_error: float, delta: float, asked_per_answer: float) -> Abstention:
        """Questions that were set aside count as abstentions, so `asked_per_answer` adds them."""
        threshold, answered, errors = self.certify(max_error, delta)
        needed = self._questions_needed(max_error, delta) if threshold is None else None
        if threshold is not None and self.ranking == "confidence":
            threshold = max(threshold, 0.0)
        n = round(self.n * asked_per_answer)
        return Abstention(max_error, delta, threshold, n, answered, errors, needed, self.ranking)

    def out_of_reach(self, rule: Abstention, method: Method) -> str:
        """What to say of a rule that abstains on everything."""
        batch = self.trial.batch
        advice = [
            "Even its surest answers here are wrong more often than that, so more labels are unlikely to help"
        ]
        if rule.questions_needed:
            advice = [f"About {rule.questions_needed:,} labelled questions would, if these error rates hold"]
        for target in OTHER_TARGETS:
            if target > rule.max_error and (found := self.certify(target, rule.delta)).answered:
                advice.append(f"--max-error {target:g} might answer {found.answered / self.n:.0%}")
                break
        advice.append(f"{_other_method(batch, method)} may rank the answers better")
        return (
            f"these {len(batch):,} questions cannot guarantee an error under {rule.max_error:.3g}, so the "
            f"calibrator abstains on everything. {'. '.join(advice)}. A retry is one more test: use fresh "
            "labels, or divide --delta by the number of tries"
        )

    def uneven_labels(self, rule: Abstention, names: list[str]) -> list[str]:
        """The promise is for all answers together. This names the labels that fare far worse."""
        answered = self.counts[0].batch.take(self.counts[0].ranks >= rule.threshold)
        found = []
        for side, slots in (("questions whose label is", answered.labels), ("answers of", answered.answers)):
            counts = np.bincount(slots, minlength=len(names))
            errors = np.bincount(slots[~answered.correct], minlength=len(names))
            for slot in _far_above(errors, counts, rule.max_error):
                found.append(f"{errors[slot]} of {counts[slot]} {side} {names[slot]}")
        return (
            [f"the promise holds overall, but not for each label. Wrong were {first_few(found)}"]
            if found
            else []
        )

    def uneven_tasks(self, rule: Abstention, tasks: np.ndarray) -> list[str]:
        """Likewise for the tasks of a pooled fit. `tasks` has one for each row of the record."""
        answered = self.counts[0].batch.take(self.counts[0].ranks >= rule.threshold)
        names, index, counts = np.unique(
            tasks[answered.rows].astype(str), return_inverse=True, return_counts=True
        )
        errors = np.bincount(index[~answered.correct], minlength=len(names))
        found = [
            f"{errors[i]} of {counts[i]} in {names[i]}" for i in _far_above(errors, counts, rule.max_error)
        ]
        return (
            [f"the promise holds overall, but not for each task. Wrong were {first_few(found)}"]
            if found
            else []
        )

    def _questions_needed(self, max_error: float, delta: float) -> int | None:
        growths = [thresholds.questions_needed(one.ranks, one.wrong, max_error, delta) for one in self.counts]
        if None in growths:
            return None
        return int(float(f"{len(self.trial.batch) * max(filter(None, growths)):.2g}"))


def answer_sets(trial: Trial, coverage: float) -> Conformal:
    counts = trial.counts()
    threshold = min(thresholds.conformal_threshold(np.exp(-one.log_losses()), coverage) for one in counts)
    return Conformal(coverage, threshold, len(counts[0]))


def _far_above(errors: np.ndarray, counts: np.ndarray, max_error: float) -> np.ndarray:
    is_clear = bdtrc(errors - 1, counts, max_error) < 0.05 / len(counts)
    return np.flatnonzero(is_clear & (errors > FAR_ABOVE * max_error * counts))


def _other_method(batch: Batch, tried: Method) -> str:
    if isinstance(tried, Recipe):
        others = [one for one in Auto(tried.normalize).candidates(batch) if one.method != tried.method]
        if untried := [one.method for one in others if one.learns_ranking(batch)]:
            return f"--method {untried[-1]}"
    if "hidden_state" in batch.features or not isinstance(batch, OptionBatch):
        return "A stronger model"
    return "A stronger model, or --method probe after scoring with --hidden-states,"
