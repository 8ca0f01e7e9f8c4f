"""Which steps a method stands for, fitting them on some of the folds, and choosing among methods."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import ndtri

from llmcal.calibration.methods import (
    NORMALIZATIONS,
    Combined,
    Isotonic,
    Platt,
    ShrunkTemperatures,
    Step,
    Temperature,
    Vector,
    apply_all,
)
from llmcal.calibration.probes import AnswerProbe, LabelProbe, LabelProbeWithOther, has_states
from llmcal.errors import LlmcalError
from llmcal.stats.batch import FOLDS, MIN_QUESTIONS, Batch, OptionBatch, Positions

# The one list of methods, the simplest first. Each step declares the rest itself.
STEPS: list[type[Step]] = [
    ShrunkTemperatures,
    Temperature,
    Platt,
    Vector,
    Combined,
    Isotonic,
    LabelProbeWithOther,
    LabelProbe,
    AnswerProbe,
]
AUTO = "auto"
FALSE_GAIN = 0.05  # the chance that `auto` leaves the simplest method for nothing
ALL_FOLDS = frozenset(range(FOLDS))

SUM_TOLERANCE = 1e-4  # of the probabilities that a user's own method gives; wide enough for float32


def method_names() -> list[str]:
    return list(dict.fromkeys(step.method for step in STEPS))


@dataclass(frozen=True)
class Recipe:
    method: str
    normalize: str = "none"
    guard: bool = True

    def main_step(self, batch: Batch) -> type[Step]:
        return next(step for step in STEPS if step.method == self.method and step.suits(batch))

    def step_types(self, batch: Batch) -> list[type[Step]]:
        main = self.main_step(batch)
        return [Temperature, main] if main.follows_temperature and isinstance(batch, OptionBatch) else [main]

    def obstacle(self, batch: Batch) -> str | None:
        steps: list[Step | type[Step]] = [*NORMALIZATIONS[self.normalize], *self.step_types(batch)]
        return next(filter(None, (step.obstacle(batch) for step in steps)), None)

    def learns_ranking(self, batch: Batch) -> bool:
        return self.main_step(batch).learns_ranking

    def changes_answer(self, batch: Batch) -> bool:
        return self.main_step(batch).changes_answer

    def could_learn_layout(self, batch: Batch) -> bool:
        """It has a bias for each place among the options, and the model does not see their order."""
        return self.main_step(batch).by_position and not _sees_positions(batch)

    def fit(self, batch: Batch) -> list[Step]:
        steps = list(NORMALIZATIONS[self.normalize])
        for step_type in self.step_types(batch):
            steps.append(step_type.fit(apply_all(steps, batch), self.guard))
        return steps


@dataclass(frozen=True)
class Auto:
    """Chooses a recipe by out-of-sample log-loss. Judged like any other, its metrics allow for the choice."""

    normalize: str = "none"  # any other than "none" is kept
    guard: bool = True

    def candidates(self, batch: Batch) -> list[Recipe]:
        """Simplest first. An encoder has only the probe, which takes in its similarities too."""
        probe = Recipe(LabelProbe.method, self.normalize, self.guard)
        if isinstance(batch, OptionBatch) and batch.is_of_encoder and not probe.obstacle(batch):
            return [probe]
        normalizations = list(NORMALIZATIONS) if self.normalize == "none" else [self.normalize]
        if self.normalize == "none" and batch.features.get("lengths", np.ones(1)).max() <= 1:
            normalizations.remove("chars")  # letters: it would change nothing
        recipes = []
        for method in method_names():
            # A probe is slow to fit, and learns for itself what a normalisation would mend.
            only_one = Recipe(method).main_step(batch).reads_states and _sees_positions(batch)
            recipes += [Recipe(method, one, self.guard) for one in normalizations[: 1 if only_one else None]]
        return [one for one in recipes if not one.could_learn_layout(batch) and not one.obstacle(batch)]

    def obstacle(self, batch: Batch) -> str | None:
        return Recipe("platt", self.normalize).obstacle(batch)

    def learns_ranking(self, batch: Batch) -> bool:
        """It does if any candidate does, or if it chooses among normalisations."""
        candidates = self.candidates(batch)
        several = len({recipe.normalize for recipe in candidates}) > 1
        return several or any(recipe.learns_ranking(batch) for recipe in candidates)

    def changes_answer(self, batch: Batch) -> bool:
        return isinstance(batch, OptionBatch)


Method = Recipe | Auto


def method_for(name: str, normalize: str = "none", guard: bool = True) -> Method:
    return Auto(normalize, guard) if name == AUTO else Recipe(name, normalize, guard)


def simplest_method(batch: Batch) -> str:
    return Temperature.method if isinstance(batch, OptionBatch) else Platt.method


def default_method(batch: Batch) -> str:
    """Temperature scaling, unless there is more to go by than the options' scores, or less."""
    has_more = has_states(batch) or not Combined.obstacle(batch)
    return AUTO if has_more or not isinstance(batch, OptionBatch) else Temperature.method


def _sees_positions(batch: Batch) -> bool:
    return not isinstance(batch, OptionBatch) or batch.positions is not Positions.NOTHING


def can_cross_fit(batch: Batch) -> bool:
    return batch.once.sum() >= MIN_QUESTIONS and len(np.unique(batch.folds)) > 1


class Fitter:
    """Fits methods on some of one batch's folds. Nested choices need the same fits, so each is made once."""

    def __init__(self, batch: Batch, whole: "Fitter | None" = None) -> None:
        """If the batch is one task or group, `whole` has all of them in the same folds, and fits its T."""
        self.batch, self.whole = batch, whole
        self.on_part: Fitter | None = None  # for the part that is not held out, once a split has made it
        self._steps: dict[tuple[Recipe, frozenset[int]], list[Step]] = {}
        self._choices: dict[tuple[Auto, frozenset[int]], Recipe] = {}

    def recipe(self, method: Method, folds: frozenset[int] = ALL_FOLDS) -> Recipe:
        """`auto` sees the labels of these folds only."""
        if isinstance(method, Recipe):
            return method
        if (method, folds) not in self._choices:
            self._choices[method, folds] = self._choose(method, folds)
        return self._choices[method, folds]

    def steps(self, method: Method, folds: frozenset[int] = ALL_FOLDS) -> list[Step]:
        recipe = self.recipe(method, folds)
        if (recipe, folds) not in self._steps:
            if self.whole and recipe.method == Temperature.method and not recipe.obstacle(self.whole.batch):
                steps = [step.for_part(self.batch) for step in self.whole.steps(recipe, folds)]
            else:
                steps = recipe.fit(self._within(folds, recipe))
            self._steps[recipe, folds] = steps
        return self._steps[recipe, folds]

    def out_of_fold(self, method: Method, unnamed: bool = False) -> Batch:
        """Each question calibrated by a fit on the other folds. If `unnamed`, the pooled T serves all."""
        return self.batch.with_values(self._out_of_fold(method, ALL_FOLDS, unnamed).values)

    def _out_of_fold(self, method: Method, folds: frozenset[int], unnamed: bool = False) -> Batch:
        batch = self._within(folds)
        values = np.empty_like(batch.values)
        for fold in np.unique(batch.folds).tolist():
            steps = self.steps(method, folds - {fold})
            held_out = self._within(frozenset({fold}), self.recipe(method, folds - {fold}))
            values[batch.folds == fold] = apply_all(steps, held_out.unnamed() if unnamed else held_out).values
        return batch.with_values(values)

    def _within(self, folds: frozenset[int], reader: Recipe | None = None) -> Batch:
        """Hidden states are large, so they are copied only for a recipe that reads them."""
        batch = self.batch
        if not (reader and reader.main_step(batch).reads_states):
            batch = batch.without("hidden_state")
        return batch if folds == ALL_FOLDS else batch.take(np.isin(batch.folds, list(folds)))

    def _choose(self, auto: Auto, folds: frozenset[int]) -> Recipe:
        """The simplest, unless another is clearly better; then the simplest that is as good as the best."""
        batch = self._within(folds, Recipe("probe"))
        simplest, *others = candidates = auto.candidates(batch)
        if not others or not can_cross_fit(batch):
            return simplest
        losses = {recipe: self._out_of_fold(recipe, folds).log_losses()[batch.once] for recipe in candidates}
        clear = ndtri(1 - FALSE_GAIN / len(others))
        better = [recipe for recipe in others if _z_score(losses[recipe], losses[simplest]) > clear]
        if not better:
            return simplest
        best = min(better, key=lambda recipe: losses[recipe].mean())
        if best.main_step(batch).reads_states:  # it gains most from the labels that each fold lacked
            return best
        return next(recipe for recipe in better if _z_score(losses[best], losses[recipe]) < 1)


def _z_score(losses: np.ndarray, rival: np.ndarray) -> float:
    """By how many standard errors the mean loss is below the rival's."""
    gains = rival - losses
    # Pairing alone misses the noise of the fits, which moves a mean loss by about 1 / n.
    return float(gains.mean() / np.sqrt(gains.var() / len(gains) + len(gains) ** -2.0))


@dataclass(frozen=True)
class OwnStep(Step):
    learns_ranking = True
    title: str
    fitted: Any

    def apply(self, batch: Batch) -> Batch:
        logits = _logits(batch)
        exists = logits > -np.inf
        p = np.asarray(self.fitted.predict_proba(logits), float)
        if problem := _problem(p, exists, batch.labels):
            raise LlmcalError(f"predict_proba of the method {self.title!r} {problem}")
        if not isinstance(batch, OptionBatch):
            return batch.with_confidence(p[:, 0])
        return batch.with_logits(np.where(exists, np.log(np.maximum(p, np.finfo(float).tiny)), -np.inf))


@dataclass(frozen=True)
class OwnRecipe(Recipe):
    """A user's own method, which `evaluate` cross-fits like any other. It is never stored or guaranteed."""

    unfitted: Any = field(default=None, compare=False)

    def main_step(self, batch: Batch) -> type[Step]:
        return OwnStep

    def fit(self, batch: Batch) -> list[Step]:
        """Each fit has a fresh copy, so that nothing learnt from one fold reaches another."""
        steps, fitted = NORMALIZATIONS[self.normalize], deepcopy(self.unfitted)
        batch = apply_all(steps, batch).on_topic()
        fitted.fit(_logits(batch), batch.labels.copy())
        return [*steps, OwnStep(self.method, fitted)]


def own_recipes(methods: Mapping[str, Any], normalize: str) -> dict[str, Recipe]:
    if not isinstance(methods, Mapping):
        raise LlmcalError('give each method with its name, as in methods={"beta": Beta()}')
    for name, method in methods.items():
        if not isinstance(name, str) or name in ("", "none", "stored", AUTO, *method_names()):
            raise LlmcalError(f"a method of your own needs a name that llmcal does not use, not {name!r}")
        if isinstance(method, type) or not (hasattr(method, "fit") and hasattr(method, "predict_proba")):
            raise LlmcalError(f"the method {name!r} must be an object with `fit` and `predict_proba`")
    return {name: OwnRecipe(name, normalize, unfitted=method) for name, method in methods.items()}


def _logits(batch: Batch) -> np.ndarray:
    """(n, K), as a copy that the method may change. A bare confidence has two columns: right, and wrong."""
    return batch.logp.copy() if isinstance(batch, OptionBatch) else np.log(batch.probabilities())


def _problem(p: np.ndarray, exists: np.ndarray, labels: np.ndarray) -> str | None:
    if p.shape != exists.shape:
        return f"returned the shape {p.shape}, for logits of the shape {exists.shape}"
    faults = {
        "returned a value that is negative or NaN": ~(p >= 0).all(axis=1),
        "returned probabilities that do not sum to 1": abs(p.sum(axis=1) - 1) > SUM_TOLERANCE,
        "gave probability to an option that the question lacks": (p * ~exists).sum(axis=1) > SUM_TOLERANCE,
        "gave the right answer a probability of 0, so its NLL is infinite": (
            (labels >= 0) & (p[np.arange(len(p)), labels.clip(0)] == 0)
        ),
    }
    return next((f"{fault}: {p[rows][0].tolist()}" for fault, rows in faults.items() if rows.any()), None)
