"""Ask a model new questions in the way that its calibrator's own questions were asked."""

import copy
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from llmcal.adapters.contract import Adapter
from llmcal.adapters.opening import open_adapter, traits_of
from llmcal.calibration.methods import LessPrior
from llmcal.data.definitions import field_of
from llmcal.data.questions import Question, Task, option_problem, with_columns
from llmcal.data.reading import read_settings
from llmcal.data.table import cell_text, column_key
from llmcal.errors import LlmcalError, first_few, first_line, warn
from llmcal.keywords import checked, public, settled
from llmcal.record.answers import FALLBACK, NO_ANSWER, Answer, Answers, joined
from llmcal.record.files import PathLike
from llmcal.record.joining import concat
from llmcal.record.prompts import PromptFormat, variables
from llmcal.record.scores import Kind, Scores, rows_by
from llmcal.risk.calibrator import Calibrator
from llmcal.risk.cascade import with_deferred
from llmcal.risk.stored import as_calibrator
from llmcal.scoring.collecting import Progress, announce_requests
from llmcal.scoring.scorer import Journal, Scorer
from llmcal.settings import ModelSettings, PredictorSettings, RunConfig, changed, without_effect

AS_FITTED = "this calibrator was fitted without context, and goes on asking in that way"
NO_CASCADE = "this calibrator is no cascade: leave out --fallback, or fit it with one"
BLOCK = 1024  # questions
UNNAMED = "(unnamed)"
MOST_FAILURES = 3  # after so many in a row, a fallback model is taken to be down


@dataclass(frozen=True)
class Asked:
    task: str
    question: Question


@dataclass(frozen=True)
class ModelConfig:
    """Which model to open, and how. Whatever it leaves out is taken from the calibrator."""

    model: Any = None
    tokenizer: Any = None
    settings: dict[str, Any] = field(default_factory=dict)  # the ModelSettings that the user changed
    journal: Journal | None = None  # keeps the replies, so that an interrupted `predict` goes on from them


def first_task(calibrator: Calibrator) -> str:
    """The first task that has a prompt, if any has."""
    return max(calibrator.prompts, key=lambda task: calibrator.prompts[task] is not None)


def default_task(calibrator: Calibrator) -> str:
    """The task of a question that names none. It gets the pooled T, and never some task's own."""
    has_own = any(fit.own_temperatures for fit in calibrator.fits)
    return UNNAMED if has_own and len(calibrator.prompts) > 1 else first_task(calibrator)


def prompt_for(calibrator: Calibrator, task: str | None) -> PromptFormat:
    for prompt in calibrator.prompts_for(task):
        prompt.require_own()
    if task not in calibrator.prompts and len(calibrator.tasks) > 1 and not calibrator.by:
        raise LlmcalError(f"say which task each question belongs to: {first_few(calibrator.tasks)}")
    prompts = calibrator.prompts_for(task)
    if not prompts:
        raise LlmcalError("this calibrator was fitted on imported scores, so it has no prompt to ask with")
    if any(other != prompts[0] for other in prompts[1:]):
        raise LlmcalError(
            f"the calibrator's tasks differ in their prompts: say which, of {first_few(calibrator.prompts)}"
        )
    return prompts[0]


def as_tasks(calibrator: Calibrator, asked: Sequence[Asked]) -> list[Task]:
    """Group the questions by their task. The model computes only what the calibrator reads."""
    steps = tuple(step for fit in calibrator.fits for step in fit.steps)
    needs = {
        "pmi": any(isinstance(step, LessPrior) for step in steps),
        "hidden_states": any(fit.reads_states for fit in calibrator.fits),
        "states_only": not any(step.reads_scores for step in steps),
    }
    tasks = []
    for name, rows in rows_by(np.array([one.task for one in asked], object)).items():
        prompt = prompt_for(calibrator, name)
        asking = replace(prompt.asking, **needs)  # type: ignore[arg-type]
        if asking != prompt.asking:  # a copy has to render its shots again
            prompt = replace(prompt, asking=asking)
        tasks.append(Task(name, prompt, [asked[row].question for row in rows]))
    return tasks


def new_question(
    calibrator: Calibrator,
    question: Any = None,
    options: Any = None,
    task: str | None = None,
    context: Any = None,
    group: Any = None,
    force: bool = False,
) -> Asked:
    """Check one question before the model runs, so that a bad one is refused alone."""
    columns = {}
    if (by := calibrator.by) and by.source == "column":
        if group is None and task not in calibrator.prompts:  # a group may stand where a task does
            task, group = None, task
        if not any(by.column in prompt.context_columns for prompt in calibrator.prompts_for(task)):
            columns[by.column] = calibrator.group_for(None if group is None else cell_text(group))
    elif group is not None:
        raise LlmcalError("this calibrator was not fitted by one of your columns, so it takes no group")
    prompt = prompt_for(calibrator, task)
    may_be_empty = "question" not in variables(prompt.template)
    if not isinstance(question, str) or not (question.strip() or may_be_empty):
        raise LlmcalError(f"a question must be text, not {question!r:.40}")
    if isinstance(options, str):
        raise LlmcalError("give the options as a list")
    if options is None:
        options = prompt.labels or []
    choices = [str(option).strip() for option in options]
    if prompt.style == "open" and choices:
        raise LlmcalError("this calibrator belongs to open questions: give no options")
    problem = "an option is empty" if "" in choices else option_problem(choices)
    if prompt.style != "open" and problem:
        raise LlmcalError(f"cannot ask this question: {problem}")
    if choices and not force:
        if prompt.labels and choices != prompt.labels:
            labels = first_few(prompt.labels)
            raise LlmcalError(f"this calibrator belongs to the labels {labels}: give no options")
        known_task = task if task in calibrator.prompts else None
        calibrator.check_option_count(len(choices), known_task)
        calibrator.columns_for(calibrator.fit_for(known_task), choices, force)
    text, cells = _with_context(prompt, question.strip(), context, force)
    try:
        "".join([text, *choices, *map(str, cells.values())]).encode()
    except UnicodeEncodeError:
        raise LlmcalError("it holds half of a character, such as a cut emoji") from None
    prompt.request(text, choices, cells)
    made = Question(uuid.uuid4().hex, text, choices, context=cells, columns=columns)
    return Asked(task or default_task(calibrator), made)


def _with_context(prompt: PromptFormat, text: str, context: Any, force: bool) -> tuple[str, dict[str, Any]]:
    """Return the question's whole text, and the cells of the prompt's context columns."""
    wanted = context_names(prompt)
    if not wanted:
        if context:
            warn(f"{AS_FITTED}: the context is left out")
        return text, {}
    if context is None and not prompt.context_columns and (force or is_composed(prompt, text)):
        return text, {}
    if isinstance(context, str) and len(wanted) == 1:
        context = {wanted[0]: context}
    pairs = context.items() if isinstance(context, Mapping) else ()
    given = {column_key(name): value for name, value in pairs}
    if given.keys() != set(map(column_key, wanted)):
        raise LlmcalError(
            f"this calibrator's prompt takes a context with {first_few(wanted)}: give each, empty if need be"
        )
    cells = {name: given[column_key(name)] for name in wanted}
    cells = {name: cell if isinstance(cell, list | dict) else cell_text(cell) for name, cell in cells.items()}
    if prompt.question_template:
        text = composed(prompt, {**cells, "question": text})
    return text, {name: cells[name] for name in prompt.context_columns}


def question_parts(prompt: PromptFormat) -> frozenset[str]:
    """The columns from which a task's definition made each question."""
    return variables(prompt.question_template) if prompt.question_template else frozenset()


def context_names(prompt: PromptFormat) -> list[str]:
    """All that the prompt takes beside a question's own text."""
    return [*prompt.context_columns, *sorted(question_parts(prompt) - {"question"})]


def is_composed(prompt: PromptFormat, text: str) -> bool:
    """Whether a question holds all of its parts already, as the template's fixed text in it shows."""
    fixed = re.sub(r"\{[{%#].*?[}%#]\}", " ", prompt.question_template or "", flags=re.S).split()
    return bool(fixed) and all(word in text for word in fixed)


def composed(prompt: PromptFormat, row: dict[str, Any]) -> str:
    try:
        return cell_text(field_of(str(prompt.question_template), row))
    except Exception as error:  # a user's template can raise anything
        raise LlmcalError(f"the template {prompt.question_template!r} fails: {first_line(error)}") from error


class CalibratedModel:
    """An open model with its calibrator. Without a `fallback`, a cascade's deferred questions abstain."""

    fallback: "CalibratedModel | None" = None

    def __init__(self, calibrator: Calibrator, config: ModelConfig, force: bool) -> None:
        self.calibrator, self.force, self.journal = calibrator, force, config.journal
        run, prompt = calibrator.run, prompt_for(calibrator, first_task(calibrator))
        model = run.model if config.model is None else config.model
        if run.is_served and not (config.settings.get("base_url") or force or isinstance(model, Adapter)):
            raise LlmcalError(
                "this calibrator belongs to a served model: give its --base-url, or pass --force"
            )
        settings = settled(ModelSettings, self._as_fitted(model, config.settings))
        self.adapter = open_adapter(model, config.tokenizer, prompt, settings, run.settings.get("max_length"))
        self._check_model()

    def with_calibrator(self, calibrator: Calibrator) -> "CalibratedModel":
        """Share the loaded model with another calibrator, which gets a prefix cache of its own."""
        other = copy.copy(self)
        other.calibrator, other.fallback = calibrator, None
        other.adapter = self.adapter.twin() if hasattr(self.adapter, "twin") else self.adapter
        other._check_model()
        return other

    def score(self, asked: Sequence[Asked], show_progress: bool = False) -> Scores:
        return concat(list(self.blocks(asked, show_progress)))

    def blocks(self, asked: Sequence[Asked], show_progress: bool) -> Iterator[Scores]:
        """Score the questions in order, a block at a time, so that their states need not all be held."""
        traits = traits_of(self.adapter)
        if show_progress and traits.is_remote:
            work = [(task, task.questions) for task in as_tasks(self.calibrator, asked)]
            announce_requests(work, traits.url)
        with Progress(len(asked)) if show_progress else nullcontext() as progress:
            for start in range(0, len(asked), BLOCK):
                yield self._block(asked[start : start + BLOCK], progress)

    def _block(self, asked: Sequence[Asked], progress: Progress | None) -> Scores:
        # Ids may repeat, so each question goes by its index while it is scored.
        numbered = [Asked(one.task, replace(one.question, id=str(row))) for row, one in enumerate(asked)]
        scorer, parts = Scorer(self.adapter, self.journal), []
        for task in as_tasks(self.calibrator, numbered):
            if progress:
                progress.start(task)
            parts.append(scorer.score(task, progress.add if progress else None))
        by_task = concat(parts)
        scores = by_task.take(np.argsort(by_task.ids.astype(int)))
        scores = with_columns(scores, [one.question for one in asked])
        return replace(scores, ids=np.array([one.question.id for one in asked], object))

    def answer(self, asked: Sequence[Asked], show_progress: bool = False) -> Answers:
        answers = self.calibrator.apply(self.score(asked, show_progress), force=self.force)
        return self.fallback.take_over(answers, asked) if self.fallback else answers

    def take_over(self, answers: Answers, asked: Sequence[Asked], show_progress: bool = False) -> Answers:
        """As a cascade's fallback model, answer the deferred questions. Those that it fails on abstain."""
        rows = np.flatnonzero(answers.answered_by == FALLBACK)
        if not len(rows):
            return answers
        deferred = [self.as_own(asked[row]) for row in rows.tolist()]
        try:
            theirs = self.answer(deferred, show_progress)
        except LlmcalError:
            theirs = joined(list(self._one_by_one(deferred)))
        return with_deferred(answers, rows, theirs, self.calibrator)

    def as_own(self, one: Asked) -> Asked:
        """Put the labels of a deferred question in the order that this calibrator was fitted on."""
        labels = prompt_for(self.calibrator, one.task).labels
        if labels and sorted(labels) == sorted(one.question.options):
            return Asked(one.task, replace(one.question, options=labels))
        return one

    def failed(self, asked: Sequence[Asked], reason: str) -> Answers:
        n = len(asked)
        return Answers(
            calibrator=self.calibrator.digest,
            kind=self.calibrator.kind,
            tasks=np.array([one.task for one in asked], object),
            ids=np.array([one.question.id for one in asked], object),
            answers=np.full(n, NO_ANSWER),
            confidence=np.full(n, np.nan),
            probabilities=np.zeros((n, 0)),
            problems=np.full(n, reason, object),
            options=np.fromiter((one.question.options for one in asked), object),
            texts=np.full(n, "", object) if self.calibrator.kind is Kind.CONFIDENCE else None,
        )

    def _one_by_one(self, asked: Sequence[Asked]) -> Iterator[Answers]:
        """Ask each question alone, so that its failure does not fail the others."""
        failures, reason = 0, ""
        for row, one in enumerate(asked):
            if failures == MOST_FAILURES:
                yield self.failed(asked[row:], reason)
                return
            try:
                yield self.answer([one])
                failures = 0
            except LlmcalError as error:
                failures, reason = failures + 1, f"the fallback model failed: {error}"
                yield self.failed([one], reason)

    def _as_fitted(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Add the calibrator's settings to the user's. A model's folder may have moved since the fit."""
        run = self.calibrator.run
        if given.get("base_url"):
            # The length of the top list decides which options get only a bound, so it is the fitted one.
            length = run.settings.get("top_logprobs") or given.get("top_logprobs")
            if given.get("top_logprobs") not in (None, length):
                without_effect(["top_logprobs"], f"with this calibrator, which was fitted with {length}")
            return {"api": run.settings.get("api")} | given | {"top_logprobs": length}
        if not isinstance(model, str | os.PathLike):
            return given
        same_name = run.model in (str(model), str(Path(model).resolve()))
        if self.force and not same_name:
            return given
        dtype = run.dtype if run.dtype in ("float32", "bfloat16", "float16") else None
        return {"dtype": dtype, "revision": run.revision if same_name else None} | given

    def _check_model(self) -> None:
        prompt = prompt_for(self.calibrator, first_task(self.calibrator))
        self.calibrator.check_source(Scorer(self.adapter).provenance(prompt), {}, force=self.force)


class Predictor(CalibratedModel):
    """A model with its calibrator, loaded once, which answers new questions.

    Examples
    --------
    >>> predictor = llmcal.Predictor("calibrator.json")
    >>> print(predictor.ask("Is ice cold?", ["yes", "no"]).confidence)
    """

    @public
    def __init__(
        self,
        calibrator: Calibrator | PathLike,
        model: Any = None,
        *,
        tokenizer: Any = None,
        fallback: PathLike | Mapping[str, Any] | None = None,
        **options: Unpack[PredictorSettings],
    ) -> None:
        """Load the model, and check that it is the one that was calibrated.

        Parameters
        ----------
        calibrator : Calibrator or path
            What `fit` returned or wrote.
        model : str, path or object, optional
            A model's id or folder, or a loaded model. The default is the one that was calibrated.
        tokenizer : optional
            The tokenizer of a loaded model.
        fallback : path or dict, optional
            For a cascade: a config with the fallback model and its connection, or those settings.
        """
        calibrator, force = as_calibrator(calibrator), options["force"]
        self.fallback = open_fallback(calibrator, read_config(fallback), force)
        super().__init__(calibrator, ModelConfig(model, tokenizer, changed(options, ModelSettings)), force)

    @public
    def ask(
        self,
        question: str,
        options: Sequence[str] | None = None,
        *,
        task: str | None = None,
        context: str | Mapping[str, Any] | None = None,
        group: str | float | None = None,
    ) -> Answer:
        """Answer one question.

        The result has `index`, `text`, `confidence`, `probabilities`, `abstain`, `answer_set` and `problem`.

        Parameters
        ----------
        question : str
            The question, or the text to classify.
        options : list of str, optional
            The possible answers. The default is the calibrator's fixed labels.
        task : str, optional
            Whose prompt and fit to use, if the calibrator has several.
        context : str or dict, optional
            A passage to put before the question, or several texts by the name of their column.
        group : str or number, optional
            The question's value in the column that the calibrator was fitted `by`.

        Examples
        --------
        >>> answer = predictor.ask("What color is grass?", ["green", "purple", "red"])
        """
        asked = new_question(self.calibrator, question, options, task, context, group, self.force)
        answer = self.answer([asked]).row(0)
        if not answer.has_answer:
            warn(f"this question has no answer: {answer.problem}")
        return answer

    @public
    def ask_many(
        self, questions: Sequence[Any], options: Sequence[Any] | None = None, *, task: str | None = None
    ) -> list[Answer]:
        """Answer several questions in shared forward passes. One that cannot be answered has a `problem`.

        Parameters
        ----------
        questions : list
            Each is a text, a pair of a text and its options, or a dictionary of `ask`'s arguments.
        options : list, optional
            One list of options for all the questions, or a list for each.
        task : str, optional
            Whose prompt and fit to use, if the calibrator has several.

        Examples
        --------
        >>> answers = predictor.ask_many(["Is ice cold?", "Is fire cold?"], ["yes", "no"])
        """
        if isinstance(questions, str | Mapping):
            raise LlmcalError("ask_many takes a list of questions")
        questions = list(questions)
        is_shared = options is None or not len(options) or isinstance(options[0], str | int | float)
        lists: Any = [options] * len(questions) if is_shared else options
        if len(lists) != len(questions):
            raise LlmcalError(f"there are {len(questions)} questions but {len(lists)} lists of options")
        asked = []
        for place, (given, listed) in enumerate(zip(questions, lists, strict=True)):
            if not isinstance(given, Mapping):
                parts = given if isinstance(given, tuple | list) else (given,)
                given = dict(zip(("question", "options"), parts, strict=False))
            if unknown := given.keys() - {"question", "options", "task", "context", "group"}:
                raise LlmcalError(f"question {place}: `ask` takes no {first_few(sorted(map(str, unknown)))}")
            arguments = {"options": listed, "task": task, **given}
            try:
                asked.append(new_question(self.calibrator, **arguments, force=self.force))
            except LlmcalError as error:
                raise LlmcalError(f"question {place}: {error}") from error
        return list(map(self.answer(asked).row, range(len(asked)))) if asked else []


def is_config(fallback: object) -> bool:
    is_yaml = isinstance(fallback, str | os.PathLike) and Path(fallback).suffix.lower() in (".yaml", ".yml")
    return is_yaml or isinstance(fallback, Mapping)


def read_config(fallback: PathLike | Mapping[str, Any] | None) -> ModelConfig | None:
    """Read a fallback model's config. The config of the run that scored that model serves as one."""
    if fallback is None:
        return None
    if not is_config(fallback):
        raise LlmcalError("--fallback takes a YAML config here, with that model's `model` and any `base_url`")
    if not isinstance(fallback, Mapping):
        fallback = checked(RunConfig, read_settings(fallback), fallback)
    return ModelConfig(fallback.get("model"), fallback.get("tokenizer"), changed(fallback, ModelSettings))


def open_fallback(calibrator: Calibrator, config: ModelConfig | None, force: bool) -> CalibratedModel | None:
    """Open a cascade's fallback model. A local one needs no config, as it is loaded by its name."""
    if not calibrator.fallback:
        if config:
            raise LlmcalError(NO_CASCADE)
        return None
    own = calibrator.fallback.calibrator
    if not config and calibrator.prompts_for(None) and not own.prompts_for(None):
        return None  # only its past answers are known, so the caller sends it what is deferred
    if not config and (own.run.is_served or not own.prompts_for(None)):
        raise LlmcalError("this cascade needs --fallback: that model's scores, or a config with `base_url`")
    try:
        return CalibratedModel(own, config or ModelConfig(), force)
    except LlmcalError as error:
        raise LlmcalError(f"the fallback model: {error}") from error
