"""Certify guarantees on the rows that a split leaves for testing, and say what falls short of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from llmcal.calibration.methods import apply_all, normalised
from llmcal.calibration.recipes import Auto, Method, Recipe
from llmcal.calibration.samples import DOUBTFUL
from llmcal.errors import LlmcalError
from llmcal.record.labels import Draw, Labels
from llmcal.risk.guarantees import Guarantee, LabelGuarantee, MaxError, MinRecall, Outcomes, rows_for_recall
from llmcal.risk.pool import Pool
from llmcal.risk.rules import Abstention, Conformal, Ranking
from llmcal.risk.splits import Split
from llmcal.stats import thresholds
from llmcal.stats.batch import FOLDS, Batch, OptionBatch
from llmcal.stats.thresholds import BELOW_ALL, Tally, learn_then_test

OTHER_TARGETS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
LABEL_TARGETS = (0.99, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5)
MOST_WRONG_LABELS = 0.25
SUSPECTS_FILE = "suspect_labels.csv"
FOR_REFITS = 0.3  # the share of delta that pays for fitting again; docs/statistics.md has the simulation


@dataclass(frozen=True)
class Count:
    """The tested rows, under one way of counting repeats. Rows that the model set aside come first."""

    batches: list[Batch]  # the other rows
    rows: np.ndarray  # of the pool
    labels: Labels
    answers: np.ndarray
    ranks: np.ndarray  # -inf for a row that no threshold keeps

    @property
    def wrong(self) -> np.ndarray:
        return self.labels.is_wrong(self.answers)


class Evidence:
    """The labelled rows that test a threshold, ranked as the deployed calibrator would rank them.

    In a cascade, `fallback_wrong` says for each row of the pool whether the fallback model's answer is wrong.
    """

    def __init__(self, split: Split, pool: Pool, fallback_wrong: np.ndarray | None = None) -> None:
        self.split, self.pool, self.fallback_wrong = split, pool, fallback_wrong
        if split.learns_ranking:
            batches, calibrate = split.counts(), apply_all
        else:
            raw = normalised(split.steps, split.batch)
            batches, calibrate = [raw] if raw.once.all() else [raw.distinct(), raw], normalised
        labels, answered = pool.labels, pool.scores.answered
        self._aside = self._tested_share((labels.known | labels.skipped) & ~answered)
        skipped = self._tested_share(labels.skipped & answered)
        more = [calibrate(split.steps, pool.batch.at_rows(skipped))] if len(skipped) else []
        self._counts = [self._count([batch, *more]) for batch in batches]
        self.once = self._counts[0]  # each question counted once

    def abstention(self, guarantees: Sequence[Guarantee], delta: float) -> Abstention:
        """The rule that keeps the most rows under these guarantees."""
        cuts: list[float] = []
        if sheet := self.anytime_valid_sheet(guarantees):
            strata, _ = self.pool.strata(sheet)
            cut = strata.threshold(guarantees[0].bound, delta)
            kept_wrong = strata.wrong[strata.labelled(np.inf if cut is None else cut)]
        else:
            cut, cuts = self._learn_then_test(guarantees, delta)
            kept_wrong = self.once.wrong[self._kept(cut, guarantees, cuts)]
        threshold = cut if len(kept_wrong) else None
        if threshold is not None and self.split.learns_ranking:
            threshold = max(threshold, 0.0)
        # To abstain on everything keeps any guarantee, unless a fallback model answers those rows.
        is_certified = threshold is not None or (cut is not None and self.fallback_wrong is not None)
        ranking: Ranking = "confidence" if self.split.learns_ranking else "raw_log_odds"
        return Abstention(
            list(guarantees),
            delta,
            is_certified,
            threshold,
            n=len(self.once.rows),
            answered=len(kept_wrong),
            errors=int(kept_wrong.sum()),
            questions_needed=None if is_certified else self.labels_needed(guarantees, delta),
            ranking=ranking,
            cuts=cuts,
        )

    def kept(self, rule: Abstention | None) -> np.ndarray:
        """Which of the tested questions, each counted once, a rule keeps. No rule keeps all the answered."""
        if rule is None:
            return self.pool.scores.answered[self.once.rows]
        return self._kept(rule.threshold, rule.guarantees, rule.cuts)

    def outcomes(self, rule: Abstention | None) -> Outcomes:
        return self._outcomes(self.once, self.kept(rule))

    def level(self, delta: float, guarantees: Sequence[Guarantee] = ()) -> float:
        """The part of delta that one fit spends on each of the cuts that these guarantees need.

        People add labels and fit again until a guarantee passes, and each fit is another chance to pass
        wrongly. That matters where labels come in rounds, and where each fit learns a new ranking.
        """
        own_cuts = sum(isinstance(one, LabelGuarantee) for one in guarantees)
        has_shared_cut = own_cuts < len(guarantees)
        delta /= max(own_cuts + has_shared_cut, 1)
        is_refitted = self.split.learns_ranking or self.pool.labels.on_sheet.any()
        return delta * (1 - FOR_REFITS) if self.split.allows_refits and is_refitted else delta

    def share_answered(self, rule: Abstention) -> float:
        """The share of new questions that the rule is expected to answer."""
        if sheet := self.anytime_valid_sheet(rule.guarantees):
            strata, _ = self.pool.strata(sheet)
            return float(rule.keeps(strata.pool).mean())
        return rule.answered / rule.n

    def anytime_valid_sheet(self, guarantees: Sequence[Guarantee]) -> Draw | None:
        """A sheet is labelled in rounds. A bound on the error of a fixed ranking holds at every look."""
        is_plain = [type(one) for one in guarantees] == [MaxError] and self.fallback_wrong is None
        return self.pool.labels.sheet if is_plain and not self.split.learns_ranking else None

    def sure_errors(self, max_error: float) -> int:
        """How many errors among the surest half block a guarantee, where they look like wrong labels.

        A model's own errors thin out as it gets surer. Those of its labels are as common at the very top.
        """
        ranks = self.once.ranks
        surest_first = np.argsort(-ranks, kind="stable")[: np.sum(ranks > -np.inf)]
        first, second, *_ = np.array_split(self.once.wrong[surest_first], 4)
        errors = int(first.sum() + second.sum())
        is_flat = errors >= 5 and max(0.7 * max_error, second.mean() / 2) <= first.mean() <= MOST_WRONG_LABELS
        return errors if is_flat else 0

    def labels_needed(self, guarantees: Sequence[Guarantee], delta: float) -> int | None:
        """About how many labelled questions in all would certify these, if the rates seen so far hold."""
        shared = [one for one in guarantees if not isinstance(one, LabelGuarantee)]
        tallies = self.tallies(shared)
        is_one_error_rate = len(shared) == 1 and tallies[0].is_selective  # `growth_needed` covers that case
        if shared and not is_one_error_rate and not thresholds.is_reachable(tallies, delta):
            return None
        growths = [thresholds.growth_needed(tally, delta) for tally in self.tallies(guarantees)]
        if None in growths:
            return None
        return int(float(f"{len(self.split.batch) * max(filter(None, growths)):.2g}"))

    def tallies(self, guarantees: Sequence[Guarantee], left: Sequence[np.ndarray] = ()) -> list[Tally]:
        """Each way of counting gets a tally of all its rows, and one of those that other cuts have `left`."""
        tallies = []
        for place, count in enumerate(self._counts):
            both = [self._outcomes(count, np.full(len(count.rows), is_kept)) for is_kept in (False, True)]
            for guarantee in guarantees:
                counted, lost = np.stack([guarantee.tally(outcomes) for outcomes in both], axis=1)
                whole = Tally(self._ranks_for(guarantee, count), counted, lost, guarantee.bound)
                if left and not left[place].all():
                    tallies.append(replace(whole, ranks=np.where(left[place], whole.ranks, -np.inf)))
                tallies.append(whole)
        return tallies

    def _learn_then_test(
        self, guarantees: Sequence[Guarantee], delta: float
    ) -> tuple[float | None, list[float]]:
        """Returns the shared threshold, or None, and the cut of each guarantee about a label.

        The cuts share delta, and are found in turn. Each must pass on all the rows, which is exact, and also
        on the rows that the earlier cuts leave, which are the ones that it will meet.
        """
        level = self.level(delta, guarantees)
        left = [np.ones(len(count.rows), bool) for count in self._counts]
        shared, cuts = [], []
        for guarantee in guarantees:
            if not isinstance(guarantee, LabelGuarantee):
                shared.append(guarantee)
                continue
            cut = learn_then_test(self.tallies([guarantee], left), level)
            if cut is None:
                return None, []
            cuts.append(cut)
            for mask, count in zip(left, self._counts, strict=True):
                mask &= self._ranks_for(guarantee, count) >= cut
        threshold = learn_then_test(self.tallies(shared, left), level) if shared else BELOW_ALL
        return threshold, cuts

    def _kept(self, shared: float | None, guarantees: Sequence[Guarantee], cuts: list[float]) -> np.ndarray:
        kept = self.once.ranks >= (np.inf if shared is None else shared)
        about_labels = [one for one in guarantees if isinstance(one, LabelGuarantee)]
        for guarantee, cut in zip(about_labels, cuts, strict=False):
            kept &= self._ranks_for(guarantee, self.once) >= cut
        return kept

    def _sureness(self, batch: Batch) -> np.ndarray:
        return batch.confidence if self.split.learns_ranking else batch.log_odds()

    def _count(self, batches: list[Batch]) -> Count:
        rows = np.concatenate([self._aside, *(batch.rows for batch in batches)])
        answers, ranks = [np.zeros(len(self._aside), int)], [np.full(len(self._aside), -np.inf)]
        for batch in batches:
            is_rejected = np.isin(batch.rows, self.split.rejected_rows)
            is_doubtful = batch.features.get(DOUBTFUL, False)
            answers.append(batch.answers)
            ranks.append(np.where(is_rejected | is_doubtful, -np.inf, self._sureness(batch)))
        labels = self.pool.labels.take(rows)
        return Count(batches, rows, labels, np.concatenate(answers), np.concatenate(ranks))

    def _ranks_for(self, guarantee: Guarantee, count: Count) -> np.ndarray:
        if not isinstance(guarantee, LabelGuarantee):
            return count.ranks
        own = [guarantee.ranks(one, self._sureness(one), self.pool.class_names) for one in count.batches]
        return np.where(count.ranks == -np.inf, -np.inf, np.concatenate([np.zeros(len(self._aside)), *own]))

    def _tested_share(self, mask: np.ndarray) -> np.ndarray:
        """A row that was skipped, or set aside, is in no fold. As many of those are tested as of the rest."""
        folds = self.split.tested_folds if self.split.learns_ranking else FOLDS
        rows = np.flatnonzero(mask)
        return rows[np.arange(len(rows)) % FOLDS < folds]

    def _outcomes(self, count: Count, kept: np.ndarray) -> Outcomes:
        pool, rows = self.pool, count.rows
        if self.fallback_wrong is not None:
            wrong = np.where(kept, count.wrong, self.fallback_wrong[rows])
            return Outcomes(count.labels, np.ones(len(rows), bool), wrong)
        given = None if pool.answer_names is None else pool.answer_names[rows]
        right = None if pool.label_names is None else pool.label_names[rows]
        if pool.class_names:  # calibration may have changed the answer
            given = np.array(pool.class_names, object)[count.answers]
        return Outcomes(count.labels, kept, count.wrong, given, right)


def answer_sets(split: Split, pool: Pool, coverage: float) -> Conformal:
    if pool.labels.fits_no_option.any() or pool.labels.skipped.any():
        raise LlmcalError(
            "no answer set holds the answer to a row that fits no label, or was skipped: leave out --coverage"
        )
    counts = split.counts()
    threshold = min(thresholds.conformal_threshold(np.exp(-one.log_losses()), coverage) for one in counts)
    return Conformal(coverage, threshold, len(counts[0]))


def shortfall(evidence: Evidence, rule: Abstention, method: Method) -> str:
    """Says that a rule is not certified, and what would help."""
    wanted = " and ".join(one.sentence() for one in rule.guarantees)
    opening = (
        f"these {len(evidence.split.batch):,} questions cannot guarantee that {wanted}, so the calibrator "
        "abstains on everything"
    )
    advice = list(filter(None, (_label_advice(evidence, one, rule) for one in rule.about_labels)))
    return ". ".join([opening, *(advice or _error_advice(evidence, rule, method))])


def _error_advice(evidence: Evidence, rule: Abstention, method: Method) -> list[str]:
    pool, fallback_wrong, bound = evidence.pool, evidence.fallback_wrong, rule.guarantees[0].bound
    advice = []
    if fallback_wrong is None and (errors := evidence.sure_errors(bound)):
        advice.append(
            f"{errors} of its surest answers disagree with their labels, which may be the wrong ones: "
            f"`llmcal report` writes {SUSPECTS_FILE}, to have them labelled again"
        )
    if rule.questions_needed:
        advice.append(f"About {rule.questions_needed:,} labelled questions would, if these rates hold")
    elif fallback_wrong is not None:
        wrong = fallback_wrong[pool.labels.known].mean()
        advice.append(f"Even the fallback model alone gets {wrong:.1%} of them wrong")
    else:
        advice.append("Even its strictest thresholds miss that here, so more labels are unlikely to help")
    if fallback_wrong is None and not pool.surest_for:
        advice.append(f"{_other_method(evidence.split.batch, method)} may rank the answers better")
    is_error_alone = [type(one) for one in rule.guarantees] == [MaxError]
    if is_error_alone and not evidence.anytime_valid_sheet(rule.guarantees):
        for target in (one for one in OTHER_TARGETS if one > bound):
            looser = evidence.abstention([MaxError(target)], rule.delta)
            if looser.answered:
                advice.append(f"--max-error {target:g} might answer {looser.answered / looser.n:.0%}")
                break
    if pool.labels.sheet:
        advice.append("The same `llmcal label` adds rows to the sheet")
    return advice


def _label_advice(evidence: Evidence, guarantee: LabelGuarantee, rule: Abstention) -> str | None:
    """Says what can be had, and how many labels it would take, if this one is out of reach even alone."""
    level, tallies = evidence.level(rule.delta, rule.guarantees), evidence.tallies([guarantee])

    def passes(target: float) -> bool:
        return learn_then_test([replace(tally, bound=1 - target) for tally in tallies], level) is not None

    target = 1 - guarantee.bound
    if passes(target):
        return None
    rows, fewest = int(tallies[0].counted[1].sum()), rows_for_recall(target, level)
    needed = evidence.labels_needed([guarantee], rule.delta)
    said = f"The {guarantee.name} of {guarantee.label} rests on {rows:,} row(s)"
    if rows < fewest:
        said += f", and {target:.0%} needs {fewest:,} at the very least"
        if isinstance(guarantee, MinRecall):
            needed = ceil(len(evidence.split.batch) * fewest / max(rows, 1))
    if needed:
        said += f": about {needed:,} labelled questions in all would do"
    else:
        said += ", and more labels are unlikely to help"
    best = next((one for one in LABEL_TARGETS if one < target and passes(one)), None)
    return f"{said}. A {guarantee.name} of {best:g} can be had now" if best else said


def _other_method(batch: Batch, used: Method) -> str:
    if isinstance(used, Recipe):
        others = [one for one in Auto(used.normalize).candidates(batch) if one.method != used.method]
        if untried := [one.method for one in others if one.learns_ranking(batch)]:
            return f"--method {untried[-1]}"
    if "hidden_state" in batch.features or not isinstance(batch, OptionBatch):
        return "A stronger model"
    return "A stronger model, or --method probe after scoring with --hidden-states,"
