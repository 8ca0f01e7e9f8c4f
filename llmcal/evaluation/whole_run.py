"""All that a report says of one run."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np
from tqdm import tqdm

from llmcal.calibration.samples import labelled
from llmcal.errors import LlmcalError, first_few
from llmcal.evaluation import verdicts
from llmcal.evaluation.one_task import TaskEvaluation
from llmcal.evaluation.transfer import transfer
from llmcal.record.scores import Scores
from llmcal.report.schema import Figures, Run, Settings, Transfer

MAX_TASKS = 500
QUIET_SECONDS = 2  # a quicker report shows no progress bar


class RunEvaluation:
    def __init__(self, scores: Scores, settings: Settings) -> None:
        if len(scores.prompts) > MAX_TASKS:
            raise LlmcalError(f"{len(scores.prompts):,} tasks are over a report's limit of {MAX_TASKS}")
        self.scores = scores
        batches, rows = labelled(scores), scores.task_rows()
        several = len(batches.tasks) > 1
        self.tasks: dict[str, TaskEvaluation] = {}
        found: list[tuple[Figures, verdicts.Evidence]] = []
        total = 2 * len(batches.pooled) if several else len(batches.pooled)
        with tqdm(total=total, desc="statistics", unit="question", delay=QUIET_SECONDS, leave=False) as bar:
            for name, batch in batches.tasks.items():
                # A run's only task also answers for any whose questions were all set aside.
                self.tasks[name] = TaskEvaluation(
                    scores, rows[name] if several else np.arange(len(scores)), batch, settings
                )
                found.append(self.tasks[name].figures(not several, _ticking(bar, len(batch))))
            figures = dict(zip(self.tasks, _judged(found), strict=True))
            if not several:
                (self.pooled,), (pooled,) = self.tasks.values(), figures.values()
            else:
                self.pooled = TaskEvaluation(scores, np.arange(len(scores)), batches.pooled, settings)
                (pooled,) = _judged([self.pooled.figures(True, _ticking(bar, len(batches.pooled)))])
                pooled["warnings"] = []  # they stand with their tasks
        if lost := [name for name in scores.prompts if name not in self.tasks]:
            pooled["warnings"].append(f"every question of {first_few(lost)} was set aside")
        self.content: Run = {
            "tasks": figures,
            "pooled": pooled,
            "transfer": self._transfer(figures),
            "provenance": {name: asdict(facts) for name, facts in scores.provenance.items()},
        }
        if scores.run.stopped:
            self.content["stopped"] = scores.run.stopped

    def _transfer(self, figures: dict[str, Figures]) -> Transfer | None:
        scaled = {name: task.scaled for name, task in self.tasks.items() if task.scaled}
        if len(scaled) < 2 or not self.pooled.scaled:
            return None
        temperatures = {name: figures[name]["calibration_temperature"] or 1.0 for name in scaled}
        return transfer(
            {name: self.tasks[name].batch for name in scaled}, temperatures, scaled, self.pooled.scaled
        )


def _judged(found: list[tuple[Figures, verdicts.Evidence]]) -> list[Figures]:
    for (figures, _), judgement in zip(
        found, verdicts.judge([evidence for _, evidence in found]), strict=True
    ):
        figures["verdict"], figures["verdict_text"] = judgement.verdict.value, judgement.text
        figures["calibration_verdict"] = judgement.calibration.value
    return [figures for figures, _ in found]


def _ticking(bar: tqdm, questions: int) -> Callable[[float], object]:
    """Moves the bar by a share of one task's questions."""
    return lambda share: bar.update(int(share * questions))
