"""Which labels fit a calibrator, and which test it. `fit` and the report both go through `trial`.

A threshold may be tested only on labels that did not shape the ranking. A guarantee holds for the very steps
that were tested, so steps that were fitted on a part of the questions are never refitted on all of them.
"""

from dataclasses import dataclass, replace

import numpy as np

from llmcal.calibration.recipes import Fitter, Method, can_cross_fit
from llmcal.calibration.steps import Step, apply_all
from llmcal.errors import LlmcalError
from llmcal.stats.batch import FOLDS, QUESTION_KEY, SEED, Batch

FITTING_FOLDS = 2  # of five. The rest set the guarantees: T needs few questions, and they need many.


@dataclass(frozen=True)
class Trial:
    batch: Batch  # every labelled question, with its raw scores
    steps: list[Step]  # what is deployed
    fitting: Batch  # the questions whose labels shaped those steps
    learns_ranking: bool  # else the raw scores rank the questions, and every label can test a threshold
    judged: Batch | None  # calibrated by steps that never saw them; None if there are too few
    pilot: Batch | None = None  # other questions, out of sample, which show where a test had best start

    @property
    def typical(self) -> Batch:
        """Calibrated as new questions will be. A learned ranking is surer of those that it was fitted on."""
        is_held_out = len(self.fitting) < len(self.batch)
        if self.judged and self.learns_ranking and (is_held_out or self.steps[-1].learns_ranking):
            return self.judged
        return apply_all(self.steps, self.batch)

    def counts(self) -> list[Batch]:
        """The judged questions, each once. With repeats, the other ways to count them follow.

        A file cannot say whether its repeats are copies or real traffic, so a guarantee must pass on each
        count. Folds follow the text, and so a frequent question may lie in the part that was fitted on. The
        counts of every row take that part in: out of fold, and as the deployed steps answer it.
        """
        assert self.judged
        if self.batch.once.all():
            return [self.judged]
        deployed = apply_all(self.steps, self.batch)
        values = deployed.values.copy(order="K")
        place = np.zeros(self.batch.rows.max() + 1, int)
        place[self.batch.rows] = np.arange(len(self.batch))
        for part in filter(None, [self.pilot, self.judged]):
            values[place[part.rows]] = part.values
        return [self.judged.distinct(), deployed.with_values(values), deployed]


def trial(fitter: Fitter, method: Method, *, tests_threshold: bool, tests_sets: bool = False) -> Trial:
    if obstacle := method.obstacle(fitter.batch):
        raise LlmcalError(obstacle)
    if tests_sets or (tests_threshold and method.learns_ranking(fitter.batch)):
        return _held_out(fitter.batch, method)
    return _on_every_label(fitter, method)


def _on_every_label(fitter: Fitter, method: Method) -> Trial:
    """Every label fits the steps. The figures come from five other fits, each on four of the folds."""
    batch = fitter.batch
    judged = fitter.out_of_fold(method) if can_cross_fit(batch) else None
    return Trial(batch, fitter.steps(method), batch, method.learns_ranking(batch), judged)


def _held_out(batch: Batch, method: Method) -> Trial:
    """Two folds choose the method and fit it. The other three are only ever tested on."""
    is_fitting = batch.folds < FITTING_FOLDS
    if is_fitting.all() or not is_fitting.any():
        raise LlmcalError(f"{len(batch)} questions are too few to set some apart for a guarantee")
    fitting, held_out = _refolded(batch.take(is_fitting)), batch.take(~is_fitting)
    fitter = Fitter(fitting)
    if obstacle := method.obstacle(fitting):
        raise LlmcalError(f"among the {len(fitting)} questions that are not held out, {obstacle}")
    steps = fitter.steps(method)
    pilot = fitter.out_of_fold(fitter.recipe(method)) if can_cross_fit(fitting) else None
    return Trial(batch, steps, fitting, method.learns_ranking(batch), apply_all(steps, held_out), pilot)


def _refolded(batch: Batch) -> Batch:
    """Five folds again, for a choice or a pilot within these questions. Repeats stay together."""
    keys = batch.features.get(QUESTION_KEY, np.zeros(len(batch), np.uint64))
    dealt = np.random.default_rng(SEED).permutation(len(batch))
    return replace(batch, folds=np.where(keys == 0, dealt, (keys // FOLDS % FOLDS).astype(int)) % FOLDS)
