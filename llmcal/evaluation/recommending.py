"""The calibration methods compared, the one that a report recommends, and how much each could automate.

The rule for recommending is fixed. It never looks for the method, or the kind of guarantee, that happens to
answer most, because that search would void the guarantee.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np

from llmcal.calibration.methods import NORMALIZATIONS, Temperature, apply_all
from llmcal.calibration.recipes import (
    AUTO,
    Fitter,
    Method,
    Recipe,
    can_cross_fit,
    default_method,
    method_for,
    method_names,
    simplest_method,
)
from llmcal.errors import LlmcalError
from llmcal.evaluation import details
from llmcal.evaluation.schema import STORED, Corrected, Decision, MethodMetrics, Metrics, Settings, Share
from llmcal.record.scores import Scores
from llmcal.risk.evidence import Evidence
from llmcal.risk.pool import Pool
from llmcal.risk.rare_labels import neglected, protected, rare_labels, recalls_of, standing
from llmcal.risk.splits import Plan, split_labels
from llmcal.scoring.collecting import progress_bar
from llmcal.stats import metrics
from llmcal.stats.batch import Batch, OptionBatch

TARGETS = (0.05, 0.1, 0.2)  # of the error among the answers
OFFERED = (0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2)  # the page lets a reader pick among these
DELTA = 0.05
WORTH_IT = 0.1  # the share answered from which a target is the one to suggest
MOST_VECTOR_SCORES = 2_000_000  # with more, five fits of vector scaling would take minutes


def with_progress(items: list[Any], unit: str, is_shown: bool) -> Iterable[Any]:
    """Work that takes under two seconds shows no progress bar."""
    return progress_bar(items, "statistics", unit=unit, delay=2, leave=False, disable=not is_shown)


class Calibration:
    """One task, or a whole run, before calibration and after each method is cross-fitted on it.

    Every metric after calibration in report.json is written here.
    """

    def __init__(
        self, record: Scores, part: Scores, fitter: Fitter, settings: Settings, own: Mapping[str, Recipe]
    ) -> None:
        """`part` has the task's rows of the run's `record`, and the fitter has their labelled answers."""
        self.record, self.fitter, self.settings = record, fitter, settings
        self.own = own  # the user's methods, by name
        self.is_whole_run = part is record
        self.pool = Pool(part, settings["normalize"])
        self.labelled = part if part.labelled.all() else part.take(part.labelled)
        self.raw = fitter.batch
        self.before = apply_all(NORMALIZATIONS[settings["normalize"]], self.raw)
        self.given = {"none": self.before}  # the batches that no fit of this report makes
        self.simplest, self.default = simplest_method(self.raw), default_method(self.raw)

    @cached_property
    def after(self) -> Batch | None:
        """The batch after the simplest method, on which tasks and runs are compared. Too few have none."""
        return self.fitter.out_of_fold(self._method(self.simplest)) if can_cross_fit(self.raw) else None

    @cached_property
    def is_right(self) -> np.ndarray:
        """For each row of the record: the model gave an answer, and that is the label."""
        is_right = np.zeros(len(self.record), bool)
        is_right[self.before.rows] = self.before.correct
        return is_right

    def add_methods(self, content: Metrics) -> None:
        """Adds each method's main metrics, and those of temperature scaling in full."""
        if not self.after:
            return
        names = [name for name in method_names() if not self._method(name).obstacle(self.raw)]
        if not self.is_whole_run:
            names = [name for name in names if not Recipe(name).main_step(self.raw).reads_states]
        elif self.default == AUTO or "prior_logprobs" in self.raw.features:
            names.append(AUTO)
        if "vector" in names and self.raw.values.size > MOST_VECTOR_SCORES:
            names.remove("vector")
            note = "vector scaling is left out of the comparison, as it is slow on so many scores"
            content["notes"].append(note)
        methods = content["calibrators"]
        for name in with_progress([*names, *self.own], "method", self.is_whole_run):
            methods[name] = self._method_metrics(name)
        if self.simplest == "temperature":
            content["after"] = details.stage(self.after, self.settings)
            content["gain"] = methods["temperature"]["gain"]
        if "vector" in names and self._ranks_anew("vector"):
            lifts = methods["vector"]["accuracy"] > content["accuracy_interval"][1]
            content["favours_options"] = lifts and methods["vector"]["nll"] < methods["temperature"]["nll"]

    def add_default(self, content: Metrics, parts: list[tuple["Calibration", Metrics]]) -> Batch:
        """Adds what the run's default calibrator does, and returns every question after it, out of fold.

        If that is no T, each of the `parts`, which are the run and its tasks, gets its metrics too.
        """
        after = self._out_of_fold(self.default)
        content["suspects"] = details.suspects(self.record, after)
        content["blind_sheet"] = details.blind_sheet(self.record, content["suspects"])
        judged = self._add_decisions(content) or after
        if self.default != "temperature":
            for part, of_part in parts:
                if questions := part.own_questions(judged):
                    of_part["corrected"] = self._corrected(self.default, questions, part)
        return after

    def add_stored(self, content: Metrics, whole: Batch) -> None:
        """Puts a stored calibrator in the default's place. `whole` has the run's questions after it."""
        content["after"] = content["gain"] = None
        content.pop("corrected", None)
        if after := self.own_questions(whole):
            self.given[STORED] = after
            content["corrected"] = found = self._corrected(STORED, after, self)
            content["after"], content["gain"] = found["figures"], found["gain"]
            content["calibrators"][STORED] = self._method_metrics(STORED)

    def own_questions(self, whole: Batch) -> Batch:
        return whole if self.is_whole_run else whole.take(np.isin(whole.rows, self.raw.rows))

    def mend(self, column: str) -> dict[str, Any]:
        """The settings of `fit` that calibrate each group apart. A probe on each would lose too much."""
        by: dict[str, Any] = {} if column == "task" else {"by": column}
        if self.simplest != Temperature.method:
            return by | {"per_task": True}
        chosen = self.fitter.recipe(self._method(self.default))
        return by if chosen.method == Temperature.method else {}

    def out_of_sample(self, name: str) -> dict[str, Any]:
        """The columns of a method's probabilities, in the record's order. "none" is before calibration."""
        batch = self._out_of_fold(name)
        batch = batch.take(np.argsort(batch.rows))
        columns = {"task": self.record.tasks[batch.rows], "id": self.record.ids[batch.rows]}
        columns |= {"fold": batch.folds, "confidence": batch.confidence, "correct": batch.correct}
        if isinstance(batch, OptionBatch):
            columns |= {"answer": batch.answers, "label": batch.labels}
            columns |= {f"p_{k}": p for k, p in enumerate(batch.probabilities().T)}
        return columns

    def with_pooled_temperature(self) -> Batch:
        return self.fitter.out_of_fold(self._method(self.simplest), unnamed=True)

    def shrunk_temperature(self) -> float:
        """The T that `fit` writes for this task."""
        step = self.fitter.steps(self._method(self.simplest))[-1]
        assert isinstance(step, Temperature)
        return step.calibration_temperature

    def _method(self, name: str) -> Method:
        return self.own.get(name) or method_for(name, self.settings["normalize"])

    def _out_of_fold(self, name: str) -> Batch:
        at_hand = self.after if name == self.simplest else self.given.get(name)
        return at_hand or self.fitter.out_of_fold(self._method(name))

    def _ranks_anew(self, name: str) -> bool:
        """Whether the method can change which question is the surer, without learning the data's layout."""
        method = self._method(name)
        is_unsound = isinstance(method, Recipe) and method.could_learn_layout(self.raw)
        return method.learns_ranking(self.raw) and not is_unsound

    def _method_metrics(self, name: str) -> MethodMetrics:
        after, bins, binning = self._out_of_fold(name), self.settings["bins"], self.settings["binning"]
        before = self.before.at_rows(after.rows)
        found = cast(MethodMetrics, metrics.headline(after, bins, binning))
        found["gain"] = details.gain(before, after)
        found["auroc"] = metrics.auroc(after.confidence, after.correct)
        found["aurc"] = metrics.aurc(after.confidence, after.correct)
        found["classwise_ece"] = metrics.classwise_ece(after, bins, binning)
        found["changes_answer"] = bool(np.any(after.answers != before.answers))
        if name == STORED:
            return found
        if name in self.own:
            found["is_own"] = True
        else:  # it may change other answers than these
            found["changes_answer"] = self._method(name).changes_answer(self.raw)
        # ECE's intervals are simulated, which is too slow for every task.
        if self.is_whole_run:
            found["intervals"] = {"ece": details.interval_of_ece(after, self.settings)}
        if self.after and name != self.simplest:
            found["less_simplest"] = details.paired_tests(self.after, after)
            if self.is_whole_run:
                found["less_simplest"]["ece"] = details.ece_change(self.after, after, self.settings)
        return found

    def _corrected(self, name: str, after: Batch, task: "Calibration") -> Corrected:
        before, stage = self.before.at_rows(after.rows), details.stage(after, self.settings)
        found = Corrected(method=name, accuracy=float(after.correct.mean()), figures=stage)
        found["gain"] = details.gain(before, after)
        found.update(details.errors_by_label(after, task.labelled.option_names))
        if len(after) < len(task.before):
            found["before"] = details.stage(before, self.settings)
        return found

    def _add_decisions(self, content: Metrics) -> Batch | None:
        """Adds how much each method could automate, and the settings of `fit` that the report recommends.

        If those guarantee an error rate, returns the questions on which `fit` will judge the calibrator.
        """
        content["decisions"] = {}
        content["recommended"] = {}
        if self.pool.bias or self.pool.scores.first_part.any():
            return None
        judged = None
        for name in content["calibrators"]:
            if name in self.own:
                continue  # `fit` does not have it
            if name not in (self.simplest, self.default) and not self._ranks_anew(name):
                continue  # it would answer the same questions as the simplest method
            try:
                split = split_labels(self.fitter, self._method(name), Plan(has_threshold=True))
                self.pool.require_mass(split.steps)
            except LlmcalError:  # `fit` would refuse this method
                continue
            evidence = Evidence(split, self.pool)
            content["decisions"][name] = decision = self._decision(name, evidence)
            if name == self.default:
                lost = [label for share in decision["shares"] for label in share.get("min_recall", ())]
                labels = dict.fromkeys([*lost, *rare_labels(self.pool)])
                content["rare_labels"] = [standing(evidence, label, DELTA) for label in labels]
                content["recommended"] = _guarantee_settings(decision)
                judged = split.judged if content["recommended"] else None
        return judged

    def _decision(self, name: str, evidence: Evidence) -> Decision:
        """The share that `fit` would certify at each target, beside the best threshold in hindsight."""
        split, is_default = evidence.split, name == self.default
        ranked = self._out_of_fold(name) if split.learns_ranking else self.before
        ranks = ranked.confidence if split.learns_ranking else ranked.log_odds()
        scale = len(ranked) / len(self.labelled)  # a question set aside is not answered
        coverage, risk = metrics.risk_coverage(ranks, ~ranked.correct, len(ranks))
        shares = {}
        for target in OFFERED if is_default else TARGETS:
            rule = protected(evidence, target, DELTA)
            recalls = recalls_of(rule)
            fit_refuses = any(one.label not in recalls for one in neglected(evidence, rule))
            share: Share = {
                "max_error": target,
                "guaranteed": 0.0 if fit_refuses else evidence.share_answered(rule),
                "hindsight": scale * float(np.max(coverage[risk <= target], initial=0)),
            }
            if recalls:
                share["min_recall"] = recalls
            elif share["guaranteed"] < WORTH_IT and (errors := evidence.sure_errors(target)):
                share["sure_errors"] = errors
            shares[target] = share
        curve = details.risk_coverage(ranks, ranked.correct, scale)
        decision = Decision(curve=curve, shares=[shares[one] for one in TARGETS], guarantee=split.validation)
        if is_default:
            decision["offers"] = list(shares.values())
        return decision


def _guarantee_settings(decision: Decision) -> dict[str, Any]:
    """The settings of `fit` for the strictest target that answers a tenth, or else the loosest reached."""
    reached = [share for share in decision["shares"] if share["guaranteed"]]
    if not reached:
        return {}
    share = next((one for one in reached if one["guaranteed"] >= WORTH_IT), reached[-1])
    return {name: share.get(name) for name in ("max_error", "min_recall") if name in share}
