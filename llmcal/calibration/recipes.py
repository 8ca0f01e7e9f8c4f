"""Which steps a method stands for, fitting them in turn, and choosing among methods."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from llmcal.calibration.combined import Combined
from llmcal.calibration.methods import Isotonic, Platt, Temperature, Vector
from llmcal.calibration.probes import AnswerProbe, LabelProbe
from llmcal.calibration.steps import NORMALIZATIONS, LessPrior, PerCharacter, Step, apply_all
from llmcal.stats.batch import FOLDS, MIN_QUESTIONS, Batch, OptionBatch, Slots

STEPS: dict[str, type[Step]] = {
    step.name: step
    for step in (
        PerCharacter,
        LessPrior,
        Temperature,
        Vector,
        Platt,
        Isotonic,
        Combined,
        LabelProbe,
        AnswerProbe,
    )
}
METHODS = ("temperature", "vector", "platt", "isotonic", "combined", "probe")
AUTO = "auto"
method_names = lambda: METHODS  # noqa: E731
SIMPLEST_FIRST = ("temperature", "platt", "vector", "combined", "isotonic", "probe")
FALSE_GAIN = 0.05  # the chance that `auto` leaves the simplest method for nothing


@dataclass(frozen=True)
class Recipe:
    method: str
    normalize: str = "none"
    guard: bool = True

    def step_types(self, batch: Batch) -> list[type[Step]]:
        has_options = isinstance(batch, OptionBatch)
        if self.method == "probe" and isinstance(batch, OptionBatch) and batch.slots is Slots.LABELS:
            return [LabelProbe]
        if self.method in ("probe", "combined"):
            last = AnswerProbe if self.method == "probe" else Combined
            # These change only the answer's confidence, so T first sets the other options' shares.
            return [Temperature, last] if has_options else [last]
        return [STEPS[self.method]]

    def obstacle(self, batch: Batch) -> str | None:
        steps: list[Step | type[Step]] = [*NORMALIZATIONS[self.normalize], *self.step_types(batch)]
        return next(filter(None, (step.obstacle(batch) for step in steps)), None)

    def learns_ranking(self, batch: Batch) -> bool:
        return any(step.learns_ranking for step in self.step_types(batch))

    def fit(self, batch: Batch) -> list[Step]:
        steps = list(NORMALIZATIONS[self.normalize])
        for step_type in self.step_types(batch):
            steps.append(step_type.fit(apply_all(steps, batch), self.guard))
        return steps


@dataclass(frozen=True)
class Auto:
    """Chooses a recipe by out-of-sample log-loss. Judged like any other, its figures allow for the choice."""

    normalize: str = "none"  # any other than "none" is kept
    guard: bool = True

    def candidates(self, batch: Batch) -> list[Recipe]:
        """Simplest first."""
        normalizations = list(NORMALIZATIONS) if self.normalize == "none" else [self.normalize]
        if self.normalize == "none" and batch.features.get("lengths", np.ones(1)).max() <= 1:
            normalizations.remove("chars")  # letters: it would change nothing
        unseen_slots = isinstance(batch, OptionBatch) and batch.slots is Slots.NOTHING
        recipes = [
            Recipe(method, normalize, self.guard)
            for method in SIMPLEST_FIRST
            for normalize in normalizations
            if not (method == "vector" and unseen_slots)
            # A probe is slow to fit, and learns for itself what a normalisation would mend.
            and not (method == "probe" and normalize != normalizations[0] and not unseen_slots)
        ]
        return [recipe for recipe in recipes if not recipe.obstacle(batch)]

    def obstacle(self, batch: Batch) -> str | None:
        return Recipe("platt", self.normalize).obstacle(batch)

    def learns_ranking(self, batch: Batch) -> bool:
        """Choosing among normalisations does too."""
        candidates = self.candidates(batch)
        several = len({recipe.normalize for recipe in candidates}) > 1
        return several or any(recipe.learns_ranking(batch) for recipe in candidates)

    def choose(self, batch: Batch) -> Recipe:
        simplest, *others = candidates = self.candidates(batch)
        if not others or not can_cross_fit(batch):
            return simplest
        losses = {recipe: cross_fit(recipe, batch).log_losses()[batch.once] for recipe in candidates}
        clear = ndtri(1 - FALSE_GAIN / len(others))
        better = [recipe for recipe in others if _lead(losses[recipe], losses[simplest]) > clear]
        if not better:
            return simplest
        best = min(better, key=lambda recipe: losses[recipe].mean())
        return next(recipe for recipe in better if _lead(losses[best], losses[recipe]) < 1)

    def fit(self, batch: Batch) -> list[Step]:
        return self.choose(batch).fit(batch)


def recipe_for(method: str, normalize: str = "none", guard: bool = True) -> Recipe | Auto:
    return Auto(normalize, guard) if method == AUTO else Recipe(method, normalize, guard)


def can_cross_fit(batch: Batch) -> bool:
    return batch.once.sum() >= MIN_QUESTIONS and len(np.unique(batch.folds)) > 1


def cross_fit(recipe: Recipe | Auto, batch: Batch) -> Batch:
    """The batch with each question calibrated by a fit on the other folds."""
    values = np.empty_like(batch.values)
    for fold in range(FOLDS):
        held_out = batch.folds == fold
        if held_out.any():
            steps = recipe.fit(batch.take(~held_out))
            values[held_out] = apply_all(steps, batch.take(held_out)).values
    return batch.with_values(values)


def _lead(losses: np.ndarray, rival: np.ndarray) -> float:
    """By how many standard errors the mean loss is below the rival's."""
    gains = rival - losses
    # Pairing alone misses the noise of the fits, which moves a mean loss by about 1 / n.
    return float(gains.mean() / np.sqrt(gains.var() / len(gains) + len(gains) ** -2.0))
