"""The tests of `check`: whether labelled answers keep each guarantee, and whether the traffic has drifted."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import NamedTuple, TypedDict, cast

import numpy as np

from llmcal.calibration.methods import Temperature
from llmcal.data.marking import accepted_names, comparables
from llmcal.data.matching import by_text
from llmcal.errors import LlmcalError, warn
from llmcal.record.answers import FALLBACK, Answers
from llmcal.record.labels import Labels
from llmcal.record.prompts import option_name
from llmcal.record.scores import rows_by
from llmcal.risk.calibrator import Calibrator, Fit, fingerprints
from llmcal.risk.guarantees import Coverage, Guarantee, Outcomes
from llmcal.risk.pool import difference
from llmcal.stats import monitoring
from llmcal.stats.batch import OTHER_SLICE, once_each
from llmcal.stats.intervals import ece_floor, wilson
from llmcal.stats.metrics import binned

ALPHA = 0.05  # all the tests share it
WIDEST_MARGIN = 0.05
FEWEST_FOR_ECE = 30
CALIBRATION = "calibration"  # the name of the test of ECE, which is no guarantee


class Status(StrEnum):
    HOLDS = "holds"
    BROKEN = "broken"
    TOO_FEW = "too few to tell"
    DRIFT = "drift"
    NO_DRIFT = "no drift seen"


class Test(TypedDict):
    """One row of `tests` in check.json."""

    name: str
    subject: str  # what is measured, in words
    task: str | None
    n: int
    value: float | None
    interval: list[float]
    promise: float  # the most that the value may be
    margin: float
    verdict: str
    more_labels: int | None


class Drift(TypedDict):
    """One row of `drift` in check.json."""

    name: str
    task: str | None
    part: str  # the share that moved most
    before: float
    now: float
    at_least: float  # by which it truly moved
    drifted: bool


class Group(TypedDict):
    """One row of `groups` in check.json."""

    name: str
    n: int
    accuracy: float
    confidence: float
    ece: float
    ece_floor: float
    answered: int
    error: float | None  # among those
    error_interval: list[float] | None


class _Part(NamedTuple):
    task: str | None  # or group; None for a pooled fit
    fit: Fit
    rows: np.ndarray  # a mask


def run_tests(calibrator: Calibrator, answers: Answers, labels: Labels, margin: float | None) -> list[Test]:
    """Tests each guarantee of each fit, and its ECE, on those of the answers that have a label."""
    given = answers.answers if answers.texts is None else answers.texts
    if bias := difference(labels, answers.tasks, np.nan_to_num(answers.confidence), given):
        raise LlmcalError(
            f"the labelled rows are no random sample of the others ({bias}), so they cannot show whether a "
            "guarantee holds. Draw the rows to label with `llmcal label`"
        )
    plans: list[tuple[_Part, Guarantee | None]] = []  # None stands for the test of ECE
    for part in _by_fit(calibrator, answers, labels.known | labels.skipped):
        for one in part.fit.guarantees:
            # Marks of right and wrong do not say whether an answer set holds the right option.
            if answers.answer_sets is not None or not isinstance(one, Coverage):
                plans.append((part, one))
        if part.fit.out_of_sample:
            plans.append((part, None))
    if not plans:
        raise LlmcalError(
            "this calibrator guarantees nothing, and was not judged on 30 random questions or more, so only "
            "its drift can be checked: leave the labels out"
        )
    found, tail = [], ALPHA / len(plans)
    for (task, fit, rows), guarantee in plans:
        theirs, truth = answers.take(rows), labels.take(rows)
        if guarantee:
            name, subject = guarantee.name, guarantee.losses_in_words()
            tested = _test_guarantee(guarantee, _outcomes(fit, theirs, truth), margin, tail)
        else:
            name, subject = CALIBRATION, "calibration error (ECE)"
            tested = _test_calibration(fit, theirs, truth, margin, tail)
        status = Status.BROKEN if tested.broken else Status.HOLDS if tested.holds else Status.TOO_FEW
        # With nothing to go by, three times as many is a guess at the least that could tell.
        more = max(once_each(truth.groups).sum() * ((tested.growth or 4) - 1), 10)
        found.append(
            Test(
                name=name,
                subject=subject,
                task=task,
                n=tested.n,
                value=tested.value,
                interval=tested.interval,
                promise=tested.bound,
                margin=tested.margin,
                verdict=status.value,
                more_labels=int(float(f"{more:.2g}")) if status is Status.TOO_FEW else None,
            )
        )
    return found


def describe_groups(answers: Answers, labels: Labels) -> list[Group]:
    """What the labelled answers show of each group. These are no tests, and do not decide the verdict."""
    if answers.slices is None:
        return []
    usable = np.flatnonzero(labels.known & answers.has_answer & once_each(labels.groups))
    is_right, found = ~labels.is_wrong(answers.answers), []
    for name, places in sorted(rows_by(answers.slices[usable]).items()):
        rows = usable[places]
        bins = binned(answers.confidence[rows].round(12), is_right[rows])
        wrong = ~is_right[rows[~answers.abstains[rows]]]
        found.append(
            Group(
                name=name,
                n=len(rows),
                accuracy=float(is_right[rows].mean()),
                confidence=float(answers.confidence[rows].mean()),
                ece=bins.ece,
                ece_floor=ece_floor(bins),
                answered=len(wrong),
                error=float(wrong.mean()) if len(wrong) else None,
                error_interval=wilson(wrong.sum(), len(wrong)).tolist() if len(wrong) else None,
            )
        )
    return found


def deciding(tests: list[Test]) -> list[Test]:
    """Where there are guarantees, the verdict is about them alone."""
    return [test for test in tests if test["name"] != CALIBRATION] or tests


def labels_needed(tests: list[Test]) -> int | None:
    """About how many more labels would give a verdict, where these give none."""
    if any(test["verdict"] == Status.BROKEN for test in deciding(tests)):
        return None
    return max(filter(None, (test["more_labels"] for test in deciding(tests))), default=None)


def verdict(tests: list[Test], shifts: list[Drift]) -> Status:
    statuses = {test["verdict"] for test in deciding(tests)}
    if Status.BROKEN in statuses:
        return Status.BROKEN
    if statuses:
        return Status.HOLDS if statuses == {Status.HOLDS} else Status.TOO_FEW
    if not shifts:
        raise LlmcalError(
            "this calibrator is from an older llmcal, and does not record the traffic that it saw, so drift "
            "cannot be told. Give labels with --answer-key, or fit it again"
        )
    return Status.DRIFT if any(shift["drifted"] for shift in shifts) else Status.NO_DRIFT


def are_its_own_questions(calibrator: Calibrator, labelled: Answers, is_traffic: bool) -> bool:
    """Whether these are most of the questions that it was fitted on, or mostly such questions.

    Real traffic may repeat many of them, so there only the first of the two counts.
    """
    found = fingerprints(labelled.ids, labelled.questions, labelled.confidence)
    for fit in calibrator.fits:
        share = _share_found(fit, found)
        if share > 0.5 or (not is_traffic and share * fit.n > len(labelled) / 2):
            return True
    return False


def _share_found(fit: Fit, found: set[str]) -> float:
    """About what share of a fit's questions have these fingerprints. One or two may match by chance."""
    hits = len(found.intersection(fit.sample_keys))
    return hits / len(fit.sample_keys) if hits >= 3 else 0.0


def would_flatter(calibrator: Calibrator, labelled: Answers, is_traffic: bool) -> bool:
    """Whether a check on these answers would be too kind. A bare temperature cannot learn its questions."""
    can_learn = any(fit.guarantees or not isinstance(fit.steps[-1], Temperature) for fit in calibrator.fits)
    return can_learn and are_its_own_questions(calibrator, labelled, is_traffic)


def _outcomes(fit: Fit, answers: Answers, labels: Labels) -> Outcomes:
    is_cascade, answered = answers.answered_by is not None, ~answers.abstains
    if is_cascade and (answers.has_answer & ~answered).any():
        raise LlmcalError("the guarantee covers the fallback model's answers too: give those with --fallback")
    given, right = None, None
    if answers.texts is not None:
        given, right = comparables(answers.texts), accepted_names(answers.accepted, labels.known)
    elif names := answers.shared_options if fit.option_names else fit.class_names:
        own = {name.casefold(): name for name in fit.class_names or ()}
        names = [name if name in own.values() else own.get(name.casefold(), name) for name in names]
        given = np.array(names, object)[answers.answers]
        right = labels.names(names, "") if answers.accepted is None else None
    return Outcomes(labels, answered, labels.is_wrong(answers.answers), given, right, answers.answer_sets)


def _test_guarantee(
    guarantee: Guarantee, rows: Outcomes, margin: float | None, tail: float
) -> monitoring.Tested:
    """Repeats may be copies or real traffic, so the worse rate is tested, on the distinct questions."""
    counted, lost = guarantee.tally(rows)
    lost, once = lost[counted], once_each(rows.labels.groups[counted])
    n = int(once.sum())
    rates = {float(lost[once].mean()), float(lost.mean())} if n else {0.0}
    margin = min(WIDEST_MARGIN, guarantee.bound / 2) if margin is None else margin
    return monitoring.rate_within(max(rates) * n, n, guarantee.tested_bound(tail), margin, tail / len(rates))


def _test_calibration(
    fit: Fit, answers: Answers, labels: Labels, margin: float | None, tail: float
) -> monitoring.Tested:
    assert fit.out_of_sample
    used = once_each(labels.groups) & answers.has_answer & labels.known
    # The ECE at the fit was itself measured with noise, of at most this standard error.
    bound = float(fit.out_of_sample["after"]["ece"] + 0.5 / np.sqrt(fit.n - fit.n_fitted or fit.n))
    margin = WIDEST_MARGIN if margin is None else margin
    if (n := int(used.sum())) < FEWEST_FOR_ECE:
        return monitoring.Tested(n, None, [0.0, 1.0], bound, margin, growth=200 / max(n, 1))
    bins = binned(answers.confidence[used].round(12), ~labels.is_wrong(answers.answers)[used])
    return monitoring.ece_within(bins, bound, margin, tail)


def _by_fit(calibrator: Calibrator, answers: Answers, among: np.ndarray) -> Iterator[_Part]:
    """Divides the rows under the mask `among` by the fit that answered them."""
    if calibrator.pooled:
        yield _Part(None, calibrator.pooled, among)
        return
    tasks = answers.tasks if answers.slices is None else answers.slices
    for task in sorted(set(tasks[among])):
        if task in calibrator.tasks or not calibrator.by:  # a group without a fit got no answers
            yield _Part(task, calibrator.fit_for(task), among & (tasks == task))


@dataclass
class _Counts:
    """Counts of one fit's new answers. Every row counts in a share, and each question once in its noise."""

    below: np.ndarray  # each cut on confidence
    by_option: np.ndarray
    rows: int = 0
    answered: int = 0
    distinct: int = 0
    abstained: int = 0
    own: float = 0.0  # about how many shaped the fit's ranking
    unnamed: int = 0  # got the pooled T, where the fit's questions had their task's or group's own


class _Shares(NamedTuple):
    """Some shares of the answers, at the fit and now."""

    name: str
    parts: list[str]  # the name of each share
    before: list[float]
    now: np.ndarray
    sizes: tuple[float, float]  # the distinct questions behind each side
    unrelated: int = 1  # how many of the shares vary apart; those of one cumulative curve count as one


class NewTraffic:
    """Counts answers as they come, so that none need be kept."""

    def __init__(self, calibrator: Calibrator) -> None:
        self.calibrator, self.n = calibrator, 0
        self._counts: dict[str | None, _Counts] = {}

    def add(self, new: Answers, is_traffic: bool) -> None:
        self.n += len(new)
        for task, fit, rows in _by_fit(self.calibrator, new, np.ones(len(new), bool)):
            if not (seen := fit.seen):
                continue
            answers = new.take(rows)
            empty = _Counts(np.zeros(len(seen.cuts)), np.zeros(len(seen.answers or ())))
            counts = self._counts.setdefault(task, empty)
            answered = answers.take(answers.has_answer)
            counts.rows += len(answers)
            counts.answered += len(answered)
            counts.distinct += int(once_each(answers.labelled_as.groups).sum())
            has_learnt = fit.familiarity or any(step.learns_ranking for step in fit.steps)
            if has_learnt and not is_traffic:
                found = fingerprints(answers.ids, answers.questions, answers.confidence)
                counts.own += _share_found(fit, found) * fit.n_fitted
            if self.calibrator.fallback:  # the confidences are two models', so only this share compares
                counts.abstained += int(np.sum(answers.answered_by == FALLBACK))
                continue
            counts.abstained += int(answers.abstains.sum())
            counts.unnamed += _unnamed(fit, answered)
            counts.below += np.searchsorted(np.sort(answered.confidence), seen.cuts)
            indexes = _class_indexes(fit, answered)
            counts.by_option += [np.sum(indexes == index) for index in range(len(counts.by_option))]

    def shifts(self, size: float) -> list[Drift]:
        if (own := sum(counts.own for counts in self._counts.values())) > size * self.n:
            warn(
                f"about {min(own / self.n, 1):.0%} of these questions fitted the calibrator, which is surer "
                "of those, so a shift of that size cannot be told. Check new questions"
            )
        compared = [(task, one) for task in sorted(self._counts, key=str) for one in self._shares(task, size)]
        found = []
        for task, one in compared:
            level = ALPHA / len(compared) / one.unrelated
            place, shift = monitoring.largest_shift(np.array(one.before), one.now, one.sizes, level)
            # A learned ranking is surer of its own questions, which can move a share by as much as theirs.
            at_least = max(shift.at_least - self._counts[task].own / self._counts[task].rows, 0.0)
            moved = shift._asdict() | {"at_least": at_least, "drifted": at_least > size}
            found.append(cast(Drift, {"name": one.name, "task": task, "part": one.parts[place], **moved}))
        return found

    def _shares(self, task: str | None, size: float) -> Iterator[_Shares]:
        fit, counts = self.calibrator.fit_for(task), self._counts[task]
        seen = fit.seen
        assert seen
        sizes = seen.n, counts.distinct * counts.answered / counts.rows
        if counts.unnamed > size * counts.answered:
            warn(
                f"{counts.unnamed:,} question(s) name no task or group that has its own T, and got the "
                "pooled one. So the confidences are not compared with those at the fit"
            )
        elif counts.answered and not self.calibrator.fallback:
            parts = [f"under {cut:.3f}" for cut in seen.cuts]
            yield _Shares("confidence", parts, seen.below, counts.below / counts.answered, sizes)
        if seen.answers and counts.by_option.any():
            names = fit.option_names or [option_name(index) for index in range(len(seen.answers))]
            now = counts.by_option / counts.answered
            yield _Shares("answers", names, seen.answers, now, sizes, unrelated=len(names))
        if seen.abstained is not None:
            name, part = ("deferral", "deferred") if self.calibrator.fallback else ("abstention", "abstained")
            now = np.array([counts.abstained / counts.rows])
            yield _Shares(name, [part], [seen.abstained], now, (seen.n, counts.distinct))


def _unnamed(fit: Fit, answers: Answers) -> int:
    """How many rows miss out on an own T. Rare groups did so at the fit too, but never all the rows."""
    if not (own := fit.own_temperatures):
        return 0
    if answers.slices is None:
        return sum(task not in own for task in answers.tasks)
    return len(answers) if set(answers.slices) == {OTHER_SLICE} else 0


def _class_indexes(fit: Fit, answers: Answers) -> np.ndarray:
    """Each answer's place among the fit's own labels, which the questions may list in another order."""
    if not fit.option_names or answers.options is None or answers.texts is not None:
        return answers.answers
    names = tuple(fit.option_names)
    own_index = cache(lambda text: by_text(text, names))
    indexes = answers.answers.copy()
    for row, (options, index) in enumerate(zip(answers.options, indexes.tolist(), strict=True)):
        own = own_index(options[index]) if options and index >= 0 else None
        if own is not None:
            indexes[row] = own
    return indexes
