"""Evaluates one run: each of its tasks, and all of them pooled."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, cast

import numpy as np

from llmcal.calibration.grouping import Grouping, grouping_for
from llmcal.calibration.recipes import Fitter, Recipe
from llmcal.calibration.samples import labelled
from llmcal.errors import LlmcalError, first_few
from llmcal.evaluation import details, slices, temperatures, verdicts
from llmcal.evaluation.recommending import Calibration, with_progress
from llmcal.evaluation.schema import STORED, Metrics, Outcome, Run, Settings, Verdict
from llmcal.record.health import inspect
from llmcal.record.provenance import prompts_to_json
from llmcal.record.scores import Kind, Scores
from llmcal.risk.calibrator import Calibrator
from llmcal.risk.check import are_its_own_questions
from llmcal.risk.pool import Pool
from llmcal.stats.batch import TASK, Batch, OptionBatch

MAX_TASKS = 500

Measured = tuple[Calibration, Metrics]  # a task or a whole run, and its part of report.json


class RunEvaluation:
    """One run. `content` is its part of report.json. `whole` and `tasks` keep the fits behind that."""

    def __init__(
        self,
        scores: Scores,
        settings: Settings,
        own: Mapping[str, Recipe],
        by: Sequence[str],
        stored: Calibrator | None,
    ) -> None:
        if len(scores.prompts) > MAX_TASKS:
            raise LlmcalError(f"{len(scores.prompts):,} tasks are over a report's limit of {MAX_TASKS}")
        pool = Pool.join(scores)
        if pool.surest_for:
            raise LlmcalError(
                f"these rows were chosen for --max-error {pool.surest_for:g}, so their accuracy is not the "
                "pool's. `llmcal fit` takes them with that flag. For a report, draw a random sheet"
            )
        self.scores = scores = pool.scores
        batches = labelled(scores)
        # The user's columns and calibrator may be refused, so they come before the slow work.
        groupings = [grouping_for(name, scores, batches.pooled) for name in by]
        by_stored = _apply(stored, scores, batches.pooled) if stored else None

        self.whole = whole = Calibration(scores, scores, Fitter(batches.pooled), settings, own)
        # A run's only task also speaks for any task whose questions were all set aside.
        self.tasks = dict.fromkeys(batches.tasks, whole)
        if len(self.tasks) > 1:
            rows = scores.task_rows()
            for name, raw in batches.tasks.items():
                fitter = Fitter(raw, whole.fitter)
                self.tasks[name] = Calibration(scores, scores.take(rows[name]), fitter, settings, own)
        parts = _measure_all(list(self.tasks.values()))
        tasks = {name: content for name, (_, content) in zip(self.tasks, parts, strict=True)}
        if len(tasks) > 1:
            parts += _measure_all([whole])
        _, pooled = parts[-1]
        self.content = Run(tasks=tasks, pooled=pooled, transfer=None, provenance=_provenance(scores))
        labelled_tasks = set(whole.labelled.tasks)
        if lost := [name for name in scores.prompts if name in labelled_tasks and name not in tasks]:
            pooled["warnings"].append(f"every question of {first_few(lost)} was set aside")

        after = whole.add_default(pooled, parts) if whole.after else None
        if stored and by_stored:
            after, abstains = by_stored
            self._add_stored(parts, after, abstains)
            groupings = [stored.by, *groupings] if stored.by else groupings
        self._add_slices(after, groupings)
        if len(tasks) > 1:
            self.content["transfer"] = temperatures.transfer(self.tasks, tasks, whole)
            self.content["mean_over_tasks"] = slices.mean_over_tasks(self.content)
        if scores.run.stopped:
            self.content["stopped"] = scores.run.stopped

    def _add_stored(self, parts: list[Measured], after: Batch, abstains: np.ndarray | None) -> None:
        for part, content in parts:
            part.add_stored(content, after)
        pooled = self.content["pooled"]
        if lacking := len(self.whole.raw) - len(after):
            warning = f'the calibrator has no answer to {lacking:,} rows, which "after" lacks'
            pooled["warnings"].append(warning)
        if abstains is not None:
            wrong = ~after.correct[~abstains]
            n = len(self.whole.labelled)
            pooled["stored_rule"] = {"n": n, "answered": len(wrong), "wrong": int(wrong.sum())}

    def _add_slices(self, after: Batch | None, groupings: list[Grouping]) -> None:
        """Adds the groups of the columns that the user named, and of any in which the calibrator fails."""
        whole, pooled = self.whole, self.content["pooled"]
        shown: dict[str, Grouping] = {}
        for grouping in groupings:
            shown.setdefault(grouping.column, grouping)
        if after:
            # By default each task has its own T already, and its own row.
            left_out = ["task"] if whole.simplest == "temperature" and STORED not in whole.given else []
            pooled["failing_slices"] = []
            for grouping, found in slices.search(self.scores, after, left_out):
                if whole.after:
                    found["mend"] = whole.mend(grouping.column)
                pooled["failing_slices"].append(found)
                shown.setdefault(grouping.column, grouping)
        if shown:
            before = whole.before.at_rows(after.rows) if after else whole.before
            pooled["slices"] = {
                column: slices.measure(grouping, self.scores, before, after, whole.settings)
                for column, grouping in shown.items()
            }


def _measure_all(parts: list[Calibration]) -> list[Measured]:
    """Measures some tasks, whose verdicts share one chance of a false alarm."""
    evidence = []
    for part in parts:
        distinct = part.before.distinct()
        bins = details.bins_of(distinct, part.settings)
        evidence.append(verdicts.evidence(distinct, bins, part.labelled.option_names))
    judged = list(zip(parts, verdicts.judge(evidence), strict=True))
    in_turn = with_progress(judged, "task", is_shown=len(parts) > 1)
    return [(part, _measure(part, judgement)) for part, judgement in in_turn]


def _measure(part: Calibration, judgement: verdicts.Judgement) -> Metrics:
    batch, names, health = part.before, part.labelled.option_names, inspect(part.labelled)
    if part.record.run.is_encoder:
        judgement = verdicts.of_encoder(batch)
    baseline = verdicts.baseline(batch, names)
    content: Metrics = {
        "n": len(batch),
        "accuracy": float(batch.correct.mean()),
        "accuracy_interval": details.interval_of_accuracy(batch),
        "accuracy_norm": _accuracy_by_characters(part),
        "baseline_accuracy": baseline.accuracy if baseline else None,
        "outcome": (Outcome.OPTIONS if isinstance(batch, OptionBatch) else Outcome.CONFIDENCE).value,
        "verdict": judgement.verdict.value,
        "verdict_text": judgement.text,
        "calibration_verdict": judgement.calibration.value,
        "calibration_temperature": None,
        "before": details.stage(batch, part.settings),
        "after": None,
        "gain": None,
        "calibrators": {},
        "sampling": None,
        "notes": [],
        "warnings": health.warnings,
        "wrong_answers": details.wrong_answers(part.record, batch),
    }
    content.update(cast(Metrics, health.counts))
    cause = verdicts.chance_cause(batch.distinct(), names, content["accuracy_norm"])
    if cause and judgement.verdict is Verdict.CHANCE:
        content["chance_cause"] = cause.value
    temperatures.add_both(content, part)
    part.add_methods(content)
    _add_details(content, part)
    _add_remarks_on_labels(content, part)
    return content


def _is_imported(scores: Scores) -> bool:
    """Whether the scores come from another tool, so that llmcal did not put the questions itself."""
    return not any(scores.prompts.values())


def _accuracy_by_characters(part: Calibration) -> float | None:
    """This is lm-evaluation-harness's acc_norm. Letters and bare logits have none."""
    lengths = part.raw.features.get("lengths")
    if lengths is None or lengths.max() <= 1 or not (_is_imported(part.labelled) or part.record.run.raw):
        return None
    answers = (part.record.logprobs[part.raw.rows] / np.maximum(lengths, 1)).argmax(axis=1)
    return float(np.mean(answers == part.raw.labels))


def _add_details(content: Metrics, part: Calibration) -> None:
    scores, batch = part.labelled, part.before
    if not scores.answered.all():
        content["set_aside_ids"] = [str(name) for name in scores.ids[~scores.answered]]
    if (flips := details.order_flips(scores)) is not None:
        content["order_flips"] = flips
    asked_for_logits = all(not p or "logits" in p.asking.confidence for p in scores.prompts.values())
    with_logits = isinstance(batch, OptionBatch) and asked_for_logits
    if signals := details.signals(batch, with_logits, part.settings):
        content["signals"] = signals
    content.update(details.errors_by_label(batch, scores.option_names))


def _add_remarks_on_labels(content: Metrics, part: Calibration) -> None:
    batch = part.before
    # The labels and the options of imported scores may be counted in different ways.
    if _is_imported(part.labelled) and not part.record.run.is_encoder:
        content["warnings"] += verdicts.far_below_chance(batch.distinct())
    if len(set(batch.features[TASK])) > 1:
        content["warnings"] = []  # those above stand with their tasks
    estimated, withheld = details.estimates(part.pool)
    if estimated:
        content["estimates"] = estimated
    content["warnings"] += withheld
    content["notes"] += part.pool.notes()
    if others := int(np.sum(batch.labels < 0)):
        content["notes"].append(f"{others:,} row(s) fit no label, and any answer to them counts as wrong")
    if repeats := int(np.sum(~batch.once)):
        content["repeats"] = repeats
        content["notes"].append(
            f"{repeats:,} row(s) repeat another's question; intervals and verdicts count each question "
            "once, and guarantees must hold over every row too"
        )


def _apply(calibrator: Calibrator, scores: Scores, raw: Batch) -> tuple[Batch, np.ndarray | None]:
    """The questions to which a stored calibrator gives a confidence, and on which of those it abstains."""
    if calibrator.fallback:
        raise LlmcalError("a cascade's answers are two models': judge it with `llmcal check`")
    answers = calibrator.predict(scores).take(raw.rows)
    if are_its_own_questions(calibrator, answers, is_traffic=False):
        raise LlmcalError(
            "these are the questions that the calibrator was fitted on, which would flatter it. Leave out "
            "--calibrator: the report then judges such a fit out of sample"
        )
    if not answers.has_answer.any():
        raise LlmcalError(f"the calibrator answers none of these questions: {answers.problems[0]}")
    raw, answers = raw.take(answers.has_answer), answers.take(answers.has_answer)
    if not isinstance(raw, OptionBatch):
        return raw.with_values(answers.confidence), answers.abstain
    with np.errstate(divide="ignore"):
        return raw.with_values(np.log(answers.probabilities[:, : raw.logp.shape[1]])), answers.abstain


def _provenance(scores: Scores) -> dict[str, dict[str, Any]]:
    """report.json repeats the run's facts for each task, beside that task's prompt format."""
    run = scores.run
    return {
        task: {
            "model": run.model,
            "revision": run.revision,
            "weights": run.weights,
            "dtype": run.dtype,
            "prompt": prompt,
            "raw": run.raw,
            "top_only": scores.kind is Kind.CONFIDENCE,
            "details": deepcopy(run.settings | run.details),
        }
        for task, prompt in prompts_to_json(scores.prompts).items()
    }
