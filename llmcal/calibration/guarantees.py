"""Set a calibrator's guarantees, and say what falls short of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import bdtrc

from llmcal.calibration.recipes import Auto, Recipe, can_cross_fit, cross_fit
from llmcal.calibration.rules import Abstention, Ranking, ranks
from llmcal.calibration.samples import DOUBTFUL
from llmcal.calibration.steps import Step, apply_all, normalised
from llmcal.errors import LlmcalError, first_few
from llmcal.stats import thresholds
from llmcal.stats.batch import FOLDS, QUESTION_KEY, SEED, Batch, OptionBatch

FITTING_FOLDS = 2  # of five. The rest set the guarantees: T needs few questions, and they need many.
OTHER_TARGETS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
FAR_ABOVE = 1.5  # times the promised error


@dataclass(frozen=True)
class Evidence:
    """The distinct questions on which a rule for abstaining is tested."""

    ranking: Ranking
    ranks: np.ndarray
    calibrated: Batch
    starts: Mapping[float, float]
    n: int  # with those that no rule answers

    def certify(self, max_error: float, delta: float) -> thresholds.Certified:
        return thresholds.certify(self.ranks, ~self.calibrated.correct, max_error, delta, self.starts)


def can_split(batch: Batch) -> bool:
    fitting = batch.folds < FITTING_FOLDS
    return bool(fitting.any() and not fitting.all())


def split(batch: Batch) -> tuple[Batch, Batch]:
    """The questions that fit the calibrator, and those that are held out."""
    if not can_split(batch):
        raise LlmcalError(f"{len(batch)} questions are too few to set some apart for a guarantee")
    fitting = batch.folds < FITTING_FOLDS
    return _refolded(batch.take(fitting)), batch.take(~fitting)


def raw_evidence(batch: Batch, steps: list[Step]) -> Evidence:
    """Every label can test a ranking by the raw scores, which no label has shaped."""
    return _evidence("raw_log_odds", batch, steps)


class HeldOut:
    """A ranking that was fitted on labels is tested on others."""

    def __init__(self, fitting: Batch, held_out: Batch, recipe: Recipe, steps: list[Step]) -> None:
        self._evidence = _evidence("confidence", held_out, steps)
        self._trial = cross_fit(recipe, fitting) if can_cross_fit(fitting) else None

    def evidence(self, max_error: float) -> Evidence:
        """Most of delta starts where the fitting questions, out of sample, make a pass likeliest."""
        if not self._trial:
            return self._evidence
        start = thresholds.likeliest_start(self._trial.confidence, ~self._trial.correct, max_error)
        return replace(self._evidence, starts={start / 2: 0.2, start: 0.8})


def abstention(evidence: Evidence, max_error: float, delta: float, labelled: int) -> Abstention:
    threshold, answered, errors = evidence.certify(max_error, delta)
    needed = None
    if threshold is None:
        growth = thresholds.questions_needed(evidence.ranks, ~evidence.calibrated.correct, max_error, delta)
        needed = int(float(f"{labelled * growth:.2g}")) if growth else None
    elif evidence.ranking == "confidence":
        threshold = max(threshold, 0.0)
    return Abstention(max_error, delta, threshold, evidence.n, answered, errors, needed, evidence.ranking)


def out_of_reach(rule: Abstention, evidence: Evidence, batch: Batch, recipe: Recipe | Auto) -> str:
    """What to say of a rule that abstains on everything."""
    advice = [
        f"About {rule.questions_needed:,} labelled questions would, if these error rates hold"
        if rule.questions_needed
        else (
            "Even its surest answers here are wrong more often than that, so more labels are unlikely to help"
        )
    ]
    for target in OTHER_TARGETS:
        if target > rule.max_error and (found := evidence.certify(target, rule.delta)).answered:
            advice.append(f"--max-error {target:g} might answer {found.answered / evidence.n:.0%}")
            break
    advice.append(f"{_other_method(batch, recipe)} may rank the answers better")
    return (
        f"these {len(batch):,} questions cannot guarantee an error under {rule.max_error:.3g}, so the "
        f"calibrator abstains on everything. {'. '.join(advice)}. A retry is one more test: use fresh "
        "labels, or divide --delta by the number of tries"
    )


def uneven_labels(rule: Abstention, evidence: Evidence, names: list[str]) -> list[str]:
    """The promise is for all answers together. This names the labels that fare far worse."""
    answered = evidence.calibrated.take(evidence.ranks >= rule.threshold)
    found = []
    for side, slots in (("questions whose label is", answered.labels), ("answers of", answered.answers)):
        counts = np.bincount(slots, minlength=len(names))
        errors = np.bincount(slots[~answered.correct], minlength=len(names))
        clear = bdtrc(errors - 1, counts, rule.max_error) < 0.05 / len(names)
        for slot in np.flatnonzero(clear & (errors > FAR_ABOVE * rule.max_error * counts)):
            found.append(f"{errors[slot]} of {counts[slot]} {side} {names[slot]}")
    if not found:
        return []
    return [f"the promise holds overall, but not for each label. Wrong were {first_few(found)}"]


def _evidence(ranking: Ranking, batch: Batch, steps: list[Step]) -> Evidence:
    distinct = batch.distinct()
    sound = distinct.take(~distinct.features[DOUBTFUL]) if DOUBTFUL in batch.features else distinct
    calibrated = apply_all(steps, sound)
    return Evidence(
        ranking,
        ranks(ranking, normalised(steps, sound), calibrated),
        calibrated,
        thresholds.STARTS,
        len(distinct),
    )


def _refolded(batch: Batch) -> Batch:
    """Five folds again, for a choice or a trial within these questions. Repeats stay together."""
    keys = batch.features.get(QUESTION_KEY, np.zeros(len(batch), np.uint64))
    dealt = np.random.default_rng(SEED).permutation(len(batch))
    return replace(batch, folds=np.where(keys == 0, dealt, (keys // FOLDS % FOLDS).astype(int)) % FOLDS)


def _other_method(batch: Batch, recipe: Recipe | Auto) -> str:
    tried = recipe.method if isinstance(recipe, Recipe) else None
    untried = [
        other.method
        for other in Auto(recipe.normalize).candidates(batch)
        if tried and other.method != tried and other.learns_ranking(batch)
    ]
    if untried:
        return f"--method {untried[-1]}"
    if "hidden_state" in batch.features or not isinstance(batch, OptionBatch):
        return "A stronger model"
    return "A stronger model, or --method probe after scoring with --hidden-states,"
