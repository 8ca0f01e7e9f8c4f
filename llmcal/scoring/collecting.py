"""Collect a run's scores: keep the stored ones that still fit, score the rest, and store them."""

import warnings
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.adapters.contract import Adapter, Embedder
from llmcal.adapters.hf.processes import Processes
from llmcal.data.keys import IDS_BY_PLACE
from llmcal.data.questions import Question, Task, with_columns
from llmcal.errors import LlmcalError, first_few, printable, tell, warn
from llmcal.record import provenance
from llmcal.record.folder import RunFolder
from llmcal.record.health import failed, mass_warnings, set_aside_causes
from llmcal.record.joining import concat
from llmcal.record.prompts import PromptFormat
from llmcal.record.provenance import Provenance
from llmcal.record.scores import Scores
from llmcal.scoring.scorer import Scorer, graded, requests_for, with_new_labels
from llmcal.stats.batch import log_softmax
from llmcal.stats.temperature import FIRST_LOOK, MOST_GROWTH, Look, take_look

# tqdm shows a widget in a notebook, and warns needlessly where it has to fall back to a line of text.
with warnings.catch_warnings(action="ignore"):
    from tqdm.auto import tqdm

progress_bar = partial(tqdm, unit="question", mininterval=1)
FEW_FAILURES = 10
FAILING_SHARE = 0.1
# Tasks differ in their templates, but one run has one way of asking.
RUN_WIDE = {"shots", "chat", "chat_args", "orders", "think", "confidence", "votes", "sampling_temperature"}


class OtherSettingsError(LlmcalError):
    """A folder holds scores that this run's could not stand beside."""


class Progress(AbstractContextManager["Progress"]):
    """Watches chunks as they come: it shows the bar, warns early, and stops a run in which many fail."""

    def __init__(self, total: int, shown: bool = True) -> None:
        self.total, self.shown = total, shown
        self.bar = progress_bar(total=total, disable=not shown)
        self._failed_ids: list[str] = []
        self._causes: list[str] = []
        self._seen = 0
        self._checked_styles: set[str] = set()

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def start(self, task: Task, stored: int = 0) -> None:
        self.bar.set_description(printable(task.name), refresh=False)
        self.bar.update(stored)
        self._seen += stored

    def add(self, chunk: Scores, failed_before: Container[tuple[str, str]] = ()) -> None:
        """Questions that failed in an earlier run do not count as failures, so a resume gets past them."""
        self._seen += len(chunk)
        causes = set_aside_causes(chunk)
        for row in np.flatnonzero(failed(chunk)):
            if (chunk.tasks[row], chunk.ids[row]) not in failed_before:
                if not self._failed_ids:
                    tell(f"Question {chunk.ids[row]} is set aside: {causes[row]}")
                self._failed_ids.append(chunk.ids[row])
                self._causes.append(causes[row])
        self._stop_if_many_fail()
        self._warn_early(chunk)
        self.bar.update(len(chunk))

    def _stop_if_many_fail(self) -> None:
        count = len(self._failed_ids)
        all_so_far = count == self._seen and (count > FEW_FAILURES or count == self.total)
        most_of_run = count > max(self.total / 2, 2)
        if all_so_far or most_of_run or count > max(FEW_FAILURES, FAILING_SHARE * self.total):
            raise LlmcalError(
                f"{count} of {self._seen} questions failed (ids {first_few(self._failed_ids)}), so the run "
                f"stops: {first_few(dict.fromkeys(self._causes), 1)}. The same command goes on past those "
                "that are stored"
            )

    def _warn_early(self, chunk: Scores) -> None:
        style = next(prompt.style for prompt in chunk.prompts.values() if prompt)
        if style in self._checked_styles or not self.shown:
            return
        self._checked_styles.add(style)
        for warning in mass_warnings(chunk):
            warn(f"on the first {len(chunk)} questions, {warning}")
        unread = [texts[0] for texts in chunk.features.get("unparsed", ()) if texts]
        if np.sum(~chunk.answered & ~failed(chunk)) > len(chunk) / 2:
            example = f"such as {unread[0][:80]!r}" if unread else "as they list no option"
            warn(
                f"most of the first {len(chunk)} replies cannot be read, {example}. The model may need "
                "--chat, --shots or --think"
            )


def announce_requests(work: Sequence[tuple[Task, Sequence[Question]]], url: str | None) -> None:
    """Say how many requests a remote model will get, as each may be paid for."""
    questions = sum(len(asked) for _, asked in work)
    requests = sum(requests_for(task.prompt, question) for task, asked in work for question in asked)
    if requests:
        probes = ", and a few to probe the server" if url else ""
        tell(f"Up to {requests:,} requests go to {url or 'the model'} for {questions:,} questions{probes}")


@dataclass
class Work:
    """One task's part of a run."""

    task: Task
    wanted: list[int]  # the positions, among its questions, of those that the run takes
    grid: tuple[float, ...]  # the sampling temperatures to score under
    is_first_part: bool = False  # --limit leaves some of its questions out
    parts: list[Scores] = field(default_factory=list)
    have: set[int] = field(default_factory=set)  # the positions of the questions that need no more asking
    failed_before: set[tuple[str, str]] = field(default_factory=set)  # by task and id

    def resume(self, stored: Scores) -> None:
        """Questions that failed keep their rows until they are asked again."""
        self.add(stored)
        to_retry = stored.take(failed(stored))
        self.have.difference_update(self.task.positions(to_retry))
        self.failed_before = set(zip(to_retry.tasks, to_retry.ids, strict=True))

    def keep_states(self) -> None:
        prompt = self.task.prompt
        asking = replace(prompt.asking, hidden_states=True)
        self.task = replace(self.task, prompt=replace(prompt, asking=asking))

    def add(self, part: Scores) -> None:
        self.parts.append(part)
        self.have.update(self.task.positions(part))

    def missing(self, positions: Sequence[int]) -> list[int]:
        return [position for position in positions if position not in self.have]

    def whole(self) -> tuple[Scores, np.ndarray]:
        """Return each question's latest row, in the task's order, and the positions of those questions."""
        joined = concat(self.parts)
        latest = {position: row for row, position in enumerate(self.task.positions(joined))}
        positions, rows = np.array(sorted(latest.items())).T
        questions = [self.task.questions[position] for position in positions]
        scores = with_columns(graded(joined.take(rows), questions, self.task.prompt), questions)
        return replace(scores, prompts=dict.fromkeys(scores.tasks, self.task.prompt)), positions


class Stored:
    """The scores that a run finds in its folder, and whether the run may stand together with them."""

    def __init__(self, folder: RunFolder, tasks: Sequence[Task], overwrite: bool) -> None:
        self.folder = folder
        self.scores = {} if overwrite else folder.everything()  # by file stem
        self.to_replace = folder.replaceable([task.name for task in tasks]) if overwrite else []
        for task in tasks:
            file = folder.file(task.name)
            if file.exists() and file not in self.to_replace and file.stem not in self.scores:
                raise LlmcalError(f"{file} is in the way of the scores: use another --out")

    def has_states(self, task: Task) -> bool:
        """Whether the task was stored with hidden states. A new task follows the stored ones."""
        own = self._own(task)
        parts = [own] if own else self.scores.values()
        prompts = [prompt for part in parts for prompt in part.prompts.values() if prompt]
        return bool(prompts) and all(prompt.asking.hidden_states for prompt in prompts)

    def resume(self, work: Work) -> None:
        """Check the work's task against the stored scores, and give it those that it can keep."""
        if self._has_other_labels(work.task):
            return  # `take_new_labels` resumes it, once the model is loaded
        own = self._own(work.task)
        groups = {work.task.group(question) for question in work.task.questions}
        for stem, scores in self.scores.items():
            self._check_prompts(scores, work.task.prompt, is_same_task=scores is own)
            if scores is not own and (shared := groups.intersection(scores.prompts)):
                raise self._conflict(f"{stem} has a task named {first_few(shared)} too")
        if own:
            self._check_questions(own, work)
            work.resume(self._still_asked(own, work.task))

    def take_new_labels(self, work: Work, adapter: Adapter) -> None:
        """An encoder's stored states serve any list of labels."""
        if self._has_other_labels(work.task) and isinstance(adapter, Embedder):
            stem = self.folder.stem(work.task.name)
            self._check_questions(self.scores[stem], work)
            self.scores[stem] = with_new_labels(self.scores[stem], work.task, adapter)
            self.resume(work)
            self.folder.finish(work.task.name, work.whole()[0])

    def check_names(self, model: str | None, dtype: str | None) -> None:
        """Refuse another Hub id or dtype before the model loads. A local folder may just have moved."""
        for run in (scores.run for scores in self.scores.values()):
            is_hub_name = model and run.revision and not Path(model).is_dir()
            named = Provenance(model if is_hub_name else run.model, dtype=dtype)
            self._refuse(provenance.differences(run, named, chat=False))

    def check_model(self, current: Provenance, chat: bool) -> None:
        for run in (scores.run for scores in self.scores.values()):
            if bool(run.model) != bool(current.model) or run.is_served != current.is_served:
                raise self._conflict(f"it belongs to {run.model_label()}, run in another way")
            self._refuse(provenance.differences(run, current, chat))

    def _own(self, task: Task) -> Scores | None:
        return self.scores.get(self.folder.stem(task.name))

    def _has_other_labels(self, task: Task) -> bool:
        """Whether the task was stored by an encoder, and nothing but its list of labels has changed."""
        own = self._own(task)
        if not own or not own.run.is_encoder or not (prompt := next(iter(own.prompts.values()))):
            return False
        return [one.kind for one in provenance.prompt_differences(prompt, task.prompt)] == ["labels"]

    def _check_prompts(self, scores: Scores, current: PromptFormat, is_same_task: bool) -> None:
        for prompt in scores.prompts.values():
            if prompt is None:
                raise self._conflict("no prompt format")
            if (prompt.style == "open") != (current.style == "open"):
                raise self._conflict("open questions beside questions with options")
            # Each task of lm-evaluation-harness may have its own number of shots.
            are_ours = prompt.lm_eval_shots is None and current.lm_eval_shots is None
            run_wide = RUN_WIDE if are_ours else RUN_WIDE - {"shots"}
            found = provenance.prompt_differences(prompt, current)
            self._refuse([one for one in found if is_same_task or one.kind in run_wide])

    def _check_questions(self, scores: Scores, work: Work) -> None:
        if scores.sampling_temperatures != work.grid:
            raise self._conflict(f"{work.task.name} has another grid of sampling temperatures")
        if scores.labelled.any() and not any(question.is_labelled for question in work.task.questions):
            raise self._conflict(f"{work.task.name} is labelled, and this run has no labels")

    def _still_asked(self, scores: Scores, task: Task) -> Scores:
        """Keep the rows whose prompts the task still has, under the ids that their questions have now."""
        by_id = task.positions(scores)
        by_key = defaultdict(list)
        for position, question in enumerate(task.questions):
            by_key[question.key].append(position)
        rows: dict[int, int] = {}  # by the position of their question
        # A question may be stored twice, set aside and then answered. The answer comes first.
        for row in np.argsort(~scores.answered, kind="stable").tolist():
            digest, key = scores.features["prompt_digest"][row], scores.features["fold_key"][row]
            for position in [by_id[row], *by_key[key]]:
                is_free = position >= 0 and position not in rows
                if is_free and task.request(task.questions[position]).digest() == digest:
                    rows[position] = row
                    break
        if not rows:  # this may be another file of the same name, which must not cost the stored scores
            raise self._conflict(f"all the prompts of {task.name} have changed, or its shots have")
        kept, questions = scores.take(list(rows.values())), [task.questions[at] for at in rows]
        if gone := len(set(scores.features["prompt_digest"]) - set(kept.features["prompt_digest"])):
            tell(f"{gone:,} stored question(s) of {task.name} have changed or left it, and are dropped")
        groups = np.array([task.group(question) for question in questions], object)
        ids = np.array([question.id for question in questions], object)
        if moved := sum(str(old) != new for old, new in zip(kept.ids, ids, strict=True)):
            warn(
                f"{moved:,} question(s) of {task.name} have another id than before, so an answer key with "
                f"the old ids would label the wrong ones. {IDS_BY_PLACE}"
            )
        return replace(kept, tasks=groups, ids=ids, prompts=dict.fromkeys(groups, task.prompt))

    def _refuse(self, found: list[provenance.Difference]) -> None:
        """A run tolerates no difference at all from the scores that it resumes."""
        if found:
            raise self._conflict("; ".join(one.text for one in found))

    def _conflict(self, difference: str) -> OtherSettingsError:
        return OtherSettingsError(
            f"{self.folder.path} holds scores made with other settings ({difference}). "
            "Use another --out, or pass --overwrite to replace all of its scores"
        )


@dataclass(frozen=True)
class Collector:
    """Scores what a run still lacks. Every process runs it, and the main one decides and stores."""

    scorer: Scorer
    processes: Processes
    folder: RunFolder | None
    progress: Progress
    columns: dict[str, Any]  # the flags that named the user's columns

    def everything(self, works: Sequence[Work]) -> list[Scores]:
        finished = []
        for work in works:
            self._collect(work, work.wanted)
            finished.append(self._finish(work, work.wanted))
        return finished

    def until_known(self, works: Sequence[Work], within: float, seed: int) -> list[Scores]:
        """Score in a seeded random order, in rounds, until the pooled calibration temperature is known.

        Each round is a random sample. Only within it are questions sorted, to share their prefixes.
        """
        processes = self.processes
        order = sorted(
            (work.task.lot(position, seed, "order"), index, position)
            for index, work in enumerate(works)
            for position in work.wanted
        )
        samples: list[list[int]] = [[] for _ in works]
        done, count, stopped = 0, FIRST_LOOK, None
        while done < len(order) and not stopped:
            for index, work in enumerate(works):
                positions = [position for _, owner, position in order[done:count] if owner == index]
                self._collect(work, positions)
                samples[index] += positions
            done = min(count, len(order))
            look = processes.from_main(_look(works, samples, within) if processes.is_main else None)
            count = ceil(done * (look.growth if look else MOST_GROWTH))
            if look and (look.known or look.hopeless) and done < len(order):
                stopped = {"reason": _reason(look, within), "known": look.known, "within": within}
                stopped |= {"scored": done, "of": len(order), "seed": seed}
        self.progress.bar.close()
        if processes.is_main and stopped:
            tell(f"Stopped after {done:,} of {len(order):,} questions: {stopped['reason']}")
        elif processes.is_main:
            tell(f"No early stop: scored all {done:,} questions. The first look at T is at {FIRST_LOOK}")
        return [
            self._finish(work, taken, stopped) for work, taken in zip(works, samples, strict=True) if taken
        ]

    def _collect(self, work: Work, positions: Sequence[int]) -> None:
        missing, failed_before = self.processes.from_main((work.missing(positions), work.failed_before))
        self.progress.start(work.task, stored=len(positions) - len(missing))
        for chunk in self.scorer.chunks(work.task, [work.task.questions[p] for p in missing], work.grid):
            # If everything fails, a setting may be wrong. Stored rows would forbid the user to change it.
            if self.folder and (work.parts or chunk.answered.any()):
                # Until its run finishes, a chunk is no random part of the task either.
                self.folder.add(work.task.name, chunk.with_features(first_part=np.ones(len(chunk), bool)))
            self.progress.add(chunk, failed_before)
            work.add(chunk)

    def _finish(self, work: Work, positions: Sequence[int], stopped: dict[str, Any] | None = None) -> Scores:
        """Store all of the task's scores as one file, and return those at these positions."""
        if not self.processes.is_main:
            return self.processes.from_main(None)
        scores, have = work.whole()
        # The model is the same as before, but today's record of it may say more.
        run = self.scorer.provenance(work.task.prompt)
        run = replace(run, details=scores.run.details, columns=self.columns, stopped=stopped)
        scores = replace(scores, run=run)
        is_taken = np.isin(have, positions)
        # A row that this run did not take keeps its mark. Once every question is stored, none has one.
        marks = np.where(is_taken, work.is_first_part, scores.first_part)
        if self.folder:
            is_partial = len(scores) < len(work.task.questions)
            self.folder.finish(work.task.name, _as_first_part(scores, marks & is_partial))
        if len(scores) > len(positions):
            name, stored = work.task.name, len(scores)
            warn(f"{name} keeps its {stored} stored questions; this run reports {len(positions)}")
        return self.processes.from_main(_as_first_part(scores.take(is_taken), marks[is_taken]))


def _as_first_part(scores: Scores, marks: np.ndarray) -> Scores:
    """Mark the rows that were taken for their place. A run with no such row does without the column."""
    return scores.with_features(first_part=marks) if marks.any() or scores.first_part.any() else scores


def _look(works: Sequence[Work], samples: list[list[int]], within: float) -> Look | None:
    """Estimate the calibration temperature from the sample so far. None if too little of it is usable."""
    parts = []
    for work, positions in zip(works, samples, strict=True):
        if positions:
            scores, have = work.whole()
            parts.append(scores.take(np.isin(have, positions) & scores.answered & (scores.labels >= 0)))
    sample = concat(parts)
    if len(sample) < FIRST_LOOK / 2:
        return None
    _, once = np.unique(sample.features["fold_key"].astype(str), return_index=True)
    return take_look(log_softmax(sample.logprobs[once]), sample.labels[once], within)


def _reason(look: Look, within: float) -> str:
    if look.known:
        return f"T is known within ±{100 * within:g}%"
    if look.calibration_temperature > 1:
        return "T does not settle, as the model does no better than chance"
    return "T does not settle, as nearly every answer is right"
