"""Which labels fit a calibrator, and which test it. `fit` and the report both go through `split_labels`.

A threshold may be tested only on labels that did not shape the ranking. A guarantee holds for the very steps
that were tested, so steps that were fitted on a part of the questions are never refitted on all of them.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from llmcal.calibration.methods import ShrunkTemperatures, Step, apply_all
from llmcal.calibration.probes import has_states
from llmcal.calibration.recipes import ALL_FOLDS, Fitter, Method, can_cross_fit
from llmcal.errors import LlmcalError
from llmcal.risk.rules import Familiarity
from llmcal.settings import Validation
from llmcal.stats.batch import FOLDS, MIN_QUESTIONS, SEED, Batch

FITTING_FOLDS = 2  # of five. The rest set the guarantees: T needs few questions, and they need many.
# Where cross-validation is refused. docs/statistics.md gives the simulations.
FEWEST_CROSS_VALIDATED = 90  # so that a hundred labels do, also with some repeats among them
FEWEST_FOR_EACH_LABEL = 3
FEW_LABELS = 2000  # with fewer, holding labels out costs a learned ranking much


class TooFewError(LlmcalError):
    """The labels are too few for the plan."""


@dataclass(frozen=True)
class Split:
    batch: Batch  # every labelled question, with its raw scores
    steps: list[Step]  # what is deployed
    fitting: Batch  # the questions whose labels shaped those steps
    learns_ranking: bool  # else the raw scores rank the questions, and every label can test a threshold
    judged: Batch | None  # calibrated by steps that never saw them; None if there are too few
    fitting_out_of_fold: Batch | None = None  # where labels are held out: the others, cross-fitted
    validation: Validation = "exact"
    as_chosen: Batch | None = None  # out of fold under the deployed method alone, which must pass too
    unnamed: Batch | None = None  # judged under the pooled T, which serves callers who name no task
    familiarity: Familiarity | None = None
    allows_refits: bool = True  # the user may add labels and fit again until a guarantee passes
    rejected_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # as unfamiliar

    @property
    def holds_out(self) -> bool:
        return len(self.fitting) < len(self.batch)

    @property
    def tested_folds(self) -> int:
        return FOLDS - FITTING_FOLDS if self.holds_out else FOLDS

    @property
    def typical(self) -> Batch:
        """Calibrated as new questions will be. A learned ranking is surer of those that it was fitted on."""
        if self.judged and self.learns_ranking and (self.holds_out or self.steps[-1].learns_ranking):
            return self.judged
        return apply_all(self.steps, self.batch)

    def counts(self) -> list[Batch]:
        """The judged questions, each once. With repeats, the other ways to count them follow.

        A file cannot say whether its repeats are copies or real traffic, so a guarantee must pass on each
        count. Folds follow the text, and so a frequent question may lie in the part that was fitted on. The
        counts of every row take that part in: out of fold, and as the deployed steps answer it.
        """
        assert self.judged
        once = [one.distinct() for one in (self.judged, self.as_chosen, self.unnamed) if one]
        if self.batch.once.all():
            return once
        deployed = apply_all(self.steps, self.batch)
        return [*once, _with_rows_of(deployed, self.fitting_out_of_fold, self.judged), deployed]


def _with_rows_of(batch: Batch, *parts: Batch | None) -> Batch:
    """The batch, with the values that the parts have for some of its rows."""
    values = batch.values.copy(order="K")
    place = np.zeros(batch.rows.max() + 1, int)
    place[batch.rows] = np.arange(len(batch))
    for part in filter(None, parts):
        values[place[part.rows]] = part.values
    return batch.with_values(values)


@dataclass(frozen=True)
class Plan:
    """What a calibrator is to have beside its steps. None leaves a choice to `split_labels`."""

    has_threshold: bool = False
    has_sets: bool = False
    rejects_unfamiliar: bool | None = None
    validation: Validation | None = None
    has_costs: bool = False


def split_labels(fitter: Fitter, method: Method, plan: Plan) -> Split:
    """Fits the steps, on as many of the labels as the plan's guarantees allow."""
    if obstacle := method.obstacle(fitter.batch):
        raise LlmcalError(obstacle)
    can_abstain = plan.has_threshold or plan.has_costs
    if plan.rejects_unfamiliar is None and can_abstain and has_states(fitter.batch):
        with suppress(TooFewError):
            return split_labels(fitter, method, replace(plan, rejects_unfamiliar=True))
    # The tests of familiarity are set from labels too, so they make any ranking a learned one.
    learns_ranking = method.learns_ranking(fitter.batch) or bool(plan.rejects_unfamiliar)
    needs_unseen_labels = plan.has_sets or (plan.has_threshold and learns_ranking)
    if not needs_unseen_labels:
        found = _on_every_label(fitter, method, learns_ranking)
    elif (plan.validation or _default_validation(fitter, method, learns_ranking)) == "exact":
        found = _held_out(fitter, method, learns_ranking)
    else:
        found = _cross_validated(fitter, method, learns_ranking)
    found = replace(found, allows_refits=plan.validation != "exact")
    return _with_familiarity(found) if plan.rejects_unfamiliar else found


def _default_validation(fitter: Fitter, method: Method, learns_ranking: bool) -> Validation:
    """The rule is fixed. Looking for the kind that answers most would be one more test."""
    is_few = learns_ranking and fitter.batch.once.sum() < FEW_LABELS
    return "cross-validated" if is_few and not _reason_to_doubt(fitter, method) else "exact"


def _on_every_label(fitter: Fitter, method: Method, learns_ranking: bool) -> Split:
    """Every label fits the steps. The metrics come from five other fits, each on four of the folds."""
    judged = fitter.out_of_fold(method) if can_cross_fit(fitter.batch) else None
    return Split(fitter.batch, fitter.steps(method), fitter.batch, learns_ranking, judged)


def _held_out(fitter: Fitter, method: Method, learns_ranking: bool) -> Split:
    """Two folds choose the method and fit it. The other three are only ever tested on."""
    batch = fitter.batch
    is_fitting = batch.folds < FITTING_FOLDS
    if is_fitting.all() or not is_fitting.any():
        raise TooFewError(f"{len(batch)} questions are too few to set some apart for a guarantee")
    inner = _on_part(fitter)
    if obstacle := method.obstacle(inner.batch):
        raise LlmcalError(f"among the {len(inner.batch)} questions that are not held out, {obstacle}")
    steps = inner.steps(method)
    fitting_out_of_fold = inner.out_of_fold(inner.recipe(method)) if can_cross_fit(inner.batch) else None
    tested = batch.take(~is_fitting)
    found = Split(batch, steps, inner.batch, learns_ranking, apply_all(steps, tested), fitting_out_of_fold)
    if isinstance(steps[-1], ShrunkTemperatures):
        return replace(found, unnamed=apply_all(steps, tested.unnamed()))
    return found


def _on_part(fitter: Fitter) -> Fitter:
    """The fitter of the folds that are not held out. Methods share it, and so share its fits."""
    if not fitter.on_part:
        part = _refolded(fitter.batch.take(fitter.batch.folds < FITTING_FOLDS))
        fitter.on_part = Fitter(part, fitter.whole and _on_part(fitter.whole))
    return fitter.on_part


def _cross_validated(fitter: Fitter, method: Method, learns_ranking: bool) -> Split:
    """Every label fits the steps, and tests the threshold as the fit on the other four folds ranks it.

    This is approximate. The threshold carries over only if the fit on all five folds is much like those on
    four (Bayle, Bayle, Janson and Mackey 2020), so it is refused where there is reason to doubt that.
    A probe's leave-one-out predictions would answer more, but in simulation they miss too often.
    """
    if reason := _reason_to_doubt(fitter, method):
        raise LlmcalError(
            f"a cross-validated guarantee cannot be trusted here: {reason}. Use --guarantee exact"
        )
    found = replace(_on_every_label(fitter, method, learns_ranking), validation="cross-validated")
    if ShrunkTemperatures.suits(fitter.batch):
        found = replace(found, unnamed=fitter.out_of_fold(method, unnamed=True))
    # Where auto's choice is unstable, the folds may have tested a better method than the deployed one.
    chosen = fitter.recipe(method)
    folds = set(fitter.batch.folds.tolist())
    is_stable = all(fitter.recipe(method, ALL_FOLDS - {fold}) == chosen for fold in folds)
    return found if is_stable else replace(found, as_chosen=fitter.out_of_fold(chosen))


def _reason_to_doubt(fitter: Fitter, method: Method) -> str | None:
    batch = fitter.batch.distinct()
    if len(batch) < FEWEST_CROSS_VALIDATED or not can_cross_fit(batch):
        return f"it takes about 100 distinct labelled questions, and there are {len(batch)}"
    classes, step = batch.values.shape[-1], fitter.recipe(method).main_step(batch)
    if step.by_position and len(batch) < FEWEST_FOR_EACH_LABEL * classes:
        return (
            f"{len(batch)} questions are fewer than {FEWEST_FOR_EACH_LABEL} for each of the {classes} labels"
        )
    return None


def _with_familiarity(found: Split) -> Split:
    """Its cut-offs come from the out-of-fold values of the questions that fitted the steps."""
    out_of_fold = found.fitting_out_of_fold if found.holds_out else found.judged
    if not out_of_fold or not can_cross_fit(out_of_fold.on_topic()):
        raise TooFewError(f"--reject-unfamiliar needs {MIN_QUESTIONS} questions or more to fit on")
    rule, is_rejected = Familiarity.fit(out_of_fold)
    rejected = out_of_fold.rows[is_rejected]
    if found.judged and found.judged is not out_of_fold:
        rejected = np.append(rejected, found.judged.rows[rule.rejects(found.judged)])
    return replace(found, familiarity=rule, rejected_rows=rejected)


def _refolded(batch: Batch) -> Batch:
    """Five folds again, for cross-fitting within these questions. Repeats stay together."""
    keys = batch.groups
    dealt = np.random.default_rng(SEED).permutation(len(batch))
    return replace(batch, folds=np.where(keys == 0, dealt, (keys // FOLDS % FOLDS).astype(int)) % FOLDS)
