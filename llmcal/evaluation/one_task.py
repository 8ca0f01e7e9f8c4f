"""All that a report says of one task, or of a run's tasks pooled."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np

from llmcal.calibration.methods import temperature_notes
from llmcal.calibration.recipes import AUTO, METHODS, Auto, Recipe, can_cross_fit, cross_fit, recipe_for
from llmcal.calibration.steps import NORMALIZATIONS, apply_all
from llmcal.evaluation import details, figures, sampling, verdicts
from llmcal.evaluation.decisions import decision
from llmcal.record.health import inspect
from llmcal.record.scores import Scores
from llmcal.report.schema import Figures, Outcome, Settings
from llmcal.stats import metrics
from llmcal.stats.batch import Batch, OptionBatch, Slots
from llmcal.stats.intervals import holding, wilson
from llmcal.stats.temperature import Likelihood, TemperatureFit, both_fits, temperature_interval

MOST_VECTOR_SCORES = 2_000_000  # beyond so many, five fits of vector scaling would take minutes

Tick = Callable[[float], object]  # told of each share of the work that is done


class TaskEvaluation:
    def __init__(self, record: Scores, rows: np.ndarray, raw: Batch, settings: Settings) -> None:
        """`rows` of the record are this task's, with those that were set aside. `raw` has the others."""
        self.record, self.raw, self.settings = record, raw, settings
        self.scores = record if len(rows) == len(record) else record.take(rows)
        self.batch = apply_all(NORMALIZATIONS[settings["normalize"]], raw)
        self.has_options = isinstance(raw, OptionBatch)
        self._binning = settings["bins"], settings["binning"]
        self.scaled = self._cross_fitted("temperature") if self.has_options and can_cross_fit(raw) else None

    def figures(self, stands_for_run: bool, tick: Tick) -> tuple[Figures, verdicts.Evidence]:
        """Less the verdict, which depends on the other tasks. The run's own also has the decisions."""
        batch, distinct = self.batch, self.batch.distinct()
        accuracy, base = float(batch.correct.mean()), verdicts.baseline(batch)
        health = inspect(self.scores)
        content: dict[str, Any] = {
            "n": len(batch),
            "accuracy": accuracy,
            "accuracy_interval": holding(wilson(distinct.correct.sum(), len(distinct)).tolist(), accuracy),
            "accuracy_norm": self._accuracy_by_characters(),
            "baseline_accuracy": base.accuracy if base else None,
            "outcome": (Outcome.OPTIONS if self.has_options else Outcome.CONFIDENCE).value,
            "calibration_temperature": None,
            "before": figures.stage(batch, *self._binning),
            "after": None,
            "gain": None,
            "notes": [],
            "warnings": health.warnings + (verdicts.far_below_chance(distinct) if not self._is_asked else []),
            "wrong_answers": details.wrong_answers(self.record, batch),
            **health.counts,
        }
        fitted = None
        if self.scaled and isinstance(distinct, OptionBatch):
            likelihood = Likelihood.of(distinct)
            fit = both_fits(likelihood)
            content |= self._temperature(likelihood, fit)
            fitted = likelihood, fit.plain
        tick(0.25)
        content |= self._methods(content, stands_for_run, tick)
        content |= self._sampling() | self._details()
        tick(0.25)
        if repeats := len(batch) - len(distinct):
            content["repeats"] = repeats
            content["notes"].append(
                f"{repeats:,} row(s) repeat another's question; intervals, verdicts and guarantees count "
                "each once"
            )
        bins = metrics.binned(distinct.confidence, distinct.correct, *self._binning)
        return cast(Figures, content), verdicts.evidence(distinct, bins, self.scores.option_names, fitted)

    @cached_property
    def _is_asked(self) -> bool:
        """llmcal put the questions itself, so the labels and the options come from one file."""
        return any(self.scores.prompts.values())

    def _recipe(self, method: str) -> Recipe | Auto:
        return recipe_for(method, self.settings["normalize"])

    def _cross_fitted(self, method: str) -> Batch:
        return cross_fit(self._recipe(method), self.raw)

    def _temperature(self, likelihood: Likelihood, distinct_fit: TemperatureFit) -> dict[str, Any]:
        assert self.scaled and isinstance(self.batch, OptionBatch)
        fit = distinct_fit if self.batch.once.all() else both_fits(Likelihood.of(self.batch))
        interval = temperature_interval(likelihood, distinct_fit.plain, fit.value)
        unbounded, notes = likelihood.unbounded_end(interval), temperature_notes(fit)
        if unbounded and not (fit.all_right or fit.at_chance):
            notes.append(f"T is unbounded {unbounded}: these questions put no limit on it there")
        return {
            "calibration_temperature": fit.value,
            "calibration_temperature_interval": interval,
            "calibration_temperature_unbounded": unbounded,
            "unguarded_calibration_temperature": fit.plain,
            "guard_acted": fit.guard_acted,
            "after": figures.stage(self.scaled, *self._binning),
            "gain": figures.gain(self.batch, self.scaled),
            "notes": notes,
        }

    def _methods(self, content: dict[str, Any], stands_for_run: bool, tick: Tick) -> dict[str, Any]:
        found: dict[str, Any] = {"calibrators": {}}
        if not can_cross_fit(self.raw):
            return found
        names = self._method_names(content["notes"], stands_for_run)
        default = "temperature" if self.has_options else "platt"
        to_use = AUTO if AUTO in names else default
        decisions = {}
        for name in names:
            recipe = self._recipe(name)
            after = self.scaled if name == "temperature" and self.scaled else self._cross_fitted(name)
            found["calibrators"][name] = figures.method(
                self.batch, after, self._changes_answer(recipe), *self._binning
            )
            if name == "vector" and self._ranks_anew(name):
                vector = found["calibrators"][name]
                lifts = vector["accuracy"] > content["accuracy_interval"][1]
                found["favours_options"] = bool(lifts and vector["nll"] < content["after"]["nll"])
                to_use = name if found["favours_options"] and to_use == default else to_use
            if name == to_use != "temperature":
                stage = figures.stage(after, *self._binning)
                found["corrected"] = {
                    "method": name,
                    "accuracy": float(after.correct.mean()),
                    "figures": stage,
                }
            if stands_for_run and (name in (default, to_use) or self._ranks_anew(name)):
                decisions[name] = decision(recipe, self.raw, after, len(self.scores))
            tick(0.5 / len(names))
        if stands_for_run:
            found["decisions"] = {name: shares for name, shares in decisions.items() if shares}
        return found

    def _method_names(self, notes: list[str], stands_for_run: bool) -> list[str]:
        names = [name for name in METHODS if not self._recipe(name).obstacle(self.raw)]
        if not stands_for_run:
            names = [name for name in names if name != "probe"]
        if "vector" in names and self.raw.values.size > MOST_VECTOR_SCORES:
            names.remove("vector")
            notes.append("vector scaling is left out of the comparison, as it is slow on so many scores")
        has_more_to_go_by = {"probe", "combined"} & set(names) or "prior_logprobs" in self.raw.features
        has_no_temperature = not self.has_options
        return [*names, AUTO] if stands_for_run and (has_more_to_go_by or has_no_temperature) else names

    def _ranks_anew(self, name: str) -> bool:
        """Whether it is worth a line of its own among the decisions, and may be advised."""
        if name == "vector" and isinstance(self.raw, OptionBatch) and self.raw.slots is Slots.NOTHING:
            return False
        return self._recipe(name).learns_ranking(self.raw)

    def _changes_answer(self, recipe: Recipe | Auto) -> bool:
        if isinstance(recipe, Recipe):
            return any(step.changes_answer for step in recipe.step_types(self.raw))
        return self.has_options

    def _accuracy_by_characters(self) -> float | None:
        """lm-evaluation-harness's acc_norm."""
        lengths = self.raw.features.get("lengths")
        if lengths is None or lengths.max() <= 1 or (self._is_asked and not self.scores.run.raw):
            return None
        answers = (self.record.logprobs[self.raw.rows] / np.maximum(lengths, 1)).argmax(axis=1)
        return float(np.mean(answers == self.raw.labels))

    def _sampling(self) -> dict[str, Any]:
        """Sampling knows nothing of normalising by length."""
        if not isinstance(self.raw, OptionBatch):
            return {"sampling": None}
        stored = "tempered_logprobs" in self.record.features or "votes" in self.record.features
        in_order = self.record.take(self.raw.rows) if stored else self.scores
        found: dict[str, Any] = {"sampling": sampling.predicted(in_order, self.raw, self.settings["votes"])}
        if votes := sampling.real_votes(in_order):
            found["votes"] = votes
        return found

    def _details(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if not self.scores.answered.all():
            found["set_aside_ids"] = [str(name) for name in self.scores.ids[~self.scores.answered]]
        if (flips := details.order_flips(self.scores)) is not None:
            found["order_flips"] = flips
        asked_for_logits = all(not p or "logits" in p.asking.confidence for p in self.scores.prompts.values())
        if signals := details.signals(self.batch, self.has_options and asked_for_logits, *self._binning):
            found["signals"] = signals
        names = self.scores.option_names
        if self.has_options and names and not all(len(name) == 1 and name.isalpha() for name in names):
            found |= {
                "labels": details.label_errors(self.batch, names),
                "confusions": details.confusions(self.batch, names),
            }
        return found
