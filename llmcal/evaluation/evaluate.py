"""From scores to the content of report.json."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from llmcal.errors import LlmcalError, require_choice
from llmcal.evaluation import pairing
from llmcal.evaluation.figures import scaled_out_of_sample, summarise
from llmcal.evaluation.transfer import transfer
from llmcal.evaluation.verdicts import baseline, verdicts
from llmcal.record.prompts import option_name
from llmcal.record.scores import SAMPLING_GRID, Scores
from llmcal.scoring import health as checks
from llmcal.stats import metrics
from llmcal.stats import voting as sampling
from llmcal.stats.batch import Sample, by_task, pooled

WRONG_ANSWERS_SHOWN = 5
MAX_BINS, MAX_VOTES, MAX_TASKS = 1000, 1000, 500


@dataclass(frozen=True)
class Settings:
    bins: int = 10
    binning: str = "width"
    normalize: str = "none"
    votes: int = 5

    def __post_init__(self) -> None:
        require_choice("binning", self.binning, metrics.BINNINGS)
        for name, value, most in (("bins", self.bins, MAX_BINS), ("votes", self.votes, MAX_VOTES)):
            if not 1 <= value <= most:
                raise LlmcalError(f"{name} must be from 1 to {most}, not {value}")


class Evaluation:
    """One run's statistics."""

    def __init__(self, scores: Scores, settings: Settings) -> None:
        if len(scores.provenance) > MAX_TASKS:
            raise LlmcalError(f"{len(scores.provenance):,} tasks are over a report's limit of {MAX_TASKS}")
        self.scores, self.settings = scores, settings
        self.samples = by_task(scores, settings.normalize)
        # Sampling knows nothing of normalising by length.
        self.unnormalised = self.samples if settings.normalize == "none" else by_task(scores)
        self.scaled = {name: scaled_out_of_sample(sample) for name, sample in self.samples.items()}

    def content(self) -> dict[str, Any]:
        tasks = {}
        for name, sample in self.samples.items():
            counts, warnings = checks.inspect(self.scores.take(np.sort(sample.rows)))
            tasks[name] = self._entry(sample, self.scaled[name], self.unnormalised[name]) | counts
            tasks[name]["warnings"] = warnings
        self._add_verdicts(list(tasks.values()), list(self.samples.values()))
        content: dict[str, Any] = {"tasks": tasks, "pooled": next(iter(tasks.values())), "transfer": None}
        if len(tasks) > 1:
            everything = pooled(list(self.samples.values()))
            scaled = scaled_out_of_sample(everything)
            entry = self._entry(everything, scaled, pooled(list(self.unnormalised.values())))
            content |= {"pooled": entry | {"warnings": []}, "transfer": self._transfer(tasks, scaled)}
            self._add_verdicts([content["pooled"]], [everything])
        return content | {
            "provenance": {name: asdict(source) for name, source in self.scores.provenance.items()}
        }

    def _entry(self, sample: Sample, scaled: Sample | None, unnormalised: Sample) -> dict[str, Any]:
        return summarise(sample, scaled, self.settings.bins, self.settings.binning) | {
            "baseline_accuracy": baseline(sample),
            "accuracy_norm": self._accuracy_by_characters(sample.rows),
            "sampling": None if sample.top_only else self._sampling(unnormalised),
            "wrong_answers": self._wrong_answers(sample),
        }

    def _add_verdicts(self, entries: list[dict[str, Any]], samples: list[Sample]) -> None:
        bins = [
            metrics.binned(s.confidence, s.correct, self.settings.bins, self.settings.binning)
            for s in samples
        ]
        for entry, verdict in zip(entries, verdicts(samples, bins), strict=True):
            entry |= {"verdict": verdict.label, "verdict_text": verdict.text}

    def _accuracy_by_characters(self, rows: np.ndarray) -> float | None:
        """lm-evaluation-harness's acc_norm."""
        if self.scores.lengths is None or (lengths := self.scores.lengths[rows]).max() <= 1:
            return None
        answers = (self.scores.logprobs[rows] / np.maximum(lengths, 1)).argmax(axis=1)
        return float(np.mean(answers == self.scores.labels[rows]))

    def _sampling(self, sample: Sample) -> dict[str, Any]:
        stored = None if self.scores.tempered is None else self.scores.tempered[sample.rows]  # (n, K, G)
        present = sample.logp > -np.inf
        if stored is not None and not np.isnan(stored[present]).any():
            grid = self.scores.sampling_temperatures
            tempered = list(np.where(present[..., None], stored, -np.inf).transpose(2, 0, 1))
        else:
            stored, grid = None, SAMPLING_GRID
            tempered = [sampling.among_options(sample, temperature) for temperature in grid]
        rows = [
            sampling.at_temperature(sample, values, temperature, self.settings.votes)
            | ({"off_option": None} if stored is None else {})
            for temperature, values in zip(grid, tempered, strict=True)
        ]
        return {"whole_vocabulary": stored is not None, "votes": self.settings.votes, "grid": rows}

    def _wrong_answers(self, sample: Sample) -> list[dict[str, Any]]:
        scores, wrong = self.scores, np.flatnonzero(~sample.correct)
        shown = []
        for i in wrong[np.argsort(-sample.confidence[wrong], kind="stable")[:WRONG_ANSWERS_SHOWN]]:
            row = sample.rows[i]
            options = None if scores.options is None else scores.options[row]
            given, right = (
                None if sample.top_only else options[slot] if options else option_name(slot)
                for slot in (sample.answers[i], sample.labels[i])
            )
            shown.append(
                {
                    "task": scores.tasks[row],
                    "id": str(scores.ids[row]),
                    "question": None if scores.questions is None else scores.questions[row],
                    "answer": given,
                    "right_answer": right,
                    "confidence": float(sample.confidence[i]),
                }
            )
        return shown

    def _transfer(self, tasks: dict[str, Any], scaled: Sample | None) -> dict[str, Any] | None:
        own = {name: sample for name, sample in self.scaled.items() if sample is not None}
        if len(own) < 2 or scaled is None:
            return None
        shared = {name: scaled.at_rows(self.samples[name].rows) for name in own}
        return transfer(
            self.samples, {name: tasks[name]["calibration_temperature"] for name in own}, own, shared
        )

    def against(self, first: "Evaluation") -> dict[str, Any]:
        """Paired differences from another run, on each task that they share."""
        names = [(name, name) for name in self.samples if name in first.samples]
        if len(self.samples) == len(first.samples) == 1:  # two tables, each named after its file
            names = [(*first.samples, *self.samples)]  # type: ignore[list-item]
        paired = {}
        for theirs, mine in names:
            sides = [
                (run, name, np.sort(run.samples[name].rows)) for run, name in ((first, theirs), (self, mine))
            ]
            shared = pairing.shared_rows(*(run.scores.take(rows) for run, _, rows in sides))
            if len(shared[0]):
                stages = [
                    [
                        None if s is None else s.at_rows(rows[chosen])
                        for s in (run.samples[name], run.scaled[name])
                    ]
                    for (run, name, rows), chosen in zip(sides, shared, strict=True)
                ]
                paired[mine] = pairing.differences(*stages)
        return paired
