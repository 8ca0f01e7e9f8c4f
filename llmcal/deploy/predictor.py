"""Put new questions to a model in the way that its calibrator expects."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from llmcal.adapters.contract import Adapter
from llmcal.adapters.opening import open_adapter, traits_of
from llmcal.calibration.calibrator import Calibrator
from llmcal.calibration.rules import UNFAMILIAR
from llmcal.calibration.stored import as_calibrator
from llmcal.deploy.new_questions import Asked, as_tasks, new_question, prompt_for
from llmcal.errors import LlmcalError, warn
from llmcal.record.answers import Answer, Answers
from llmcal.record.files import PathLike
from llmcal.record.joining import concat
from llmcal.scoring.journal import Journal
from llmcal.scoring.progress import Progress, announce_requests
from llmcal.scoring.scorer import Scorer
from llmcal.scoring.signals import UNREADABLE
from llmcal.settings.for_results import PredictorSettings
from llmcal.settings.for_scoring import ModelSettings
from llmcal.settings.validation import checked, settled


class Predictor:
    """Load a model and its calibrator once, then ask questions.

    `model` defaults to the calibrator's. `options` are the model flags of `llmcal score`.
    """

    def __init__(
        self,
        calibrator: Calibrator | PathLike,
        model: Any = None,
        *,
        tokenizer: Any = None,
        **options: Unpack[PredictorSettings],
    ) -> None:
        given = checked(PredictorSettings, options)
        force = given.pop("force", False)
        self.calibrator, self.force = as_calibrator(calibrator), force
        prompts = self.calibrator.prompts_for(None)
        if not prompts:
            raise LlmcalError(
                "this calibrator was fitted on imported scores, so it has no prompt to ask with"
            )
        run = self.calibrator.run
        model = run.model if model is None else model
        if run.is_served and not (options.get("base_url") or force or isinstance(model, Adapter)):
            raise LlmcalError(
                "this calibrator belongs to a served model: give its --base-url, or pass --force"
            )
        settings = settled(ModelSettings, self._as_fitted(model, options) | given)
        self.adapter = open_adapter(model, tokenizer, prompts[0], settings, run.settings.get("max_length"))
        self.calibrator.check_source(Scorer(self.adapter).provenance(prompts[0]), {}, force=force)

    def ask(
        self,
        question: str,
        options: Sequence[str] | None = None,
        *,
        task: str | None = None,
        context: str | Mapping[str, Any] | None = None,
    ) -> Answer:
        """`options` default to the calibrator's labels. `context` is a passage, or texts by column."""
        answer = self.answer(
            [new_question(self.calibrator, question, options, task, context, self.force)]
        ).row(0)
        if not answer.has_answer and answer.problem != UNREADABLE:
            raise LlmcalError(f"cannot ask this question: {answer.problem}")
        if answer.problem and answer.problem != UNFAMILIAR:
            warn(f"this answer is not to be trusted: {answer.problem}")
        return answer

    def ask_many(
        self, questions: Sequence[Any], options: Sequence[Any] | None = None, *, task: str | None = None
    ) -> list[Answer]:
        """Several questions share their forward passes. One that cannot be answered has a `problem`.

        Each is a text, a pair of text and options, or a dictionary of `ask`'s arguments. `options` is one
        list for all of them, or a list for each.
        """
        if isinstance(questions, str | Mapping):
            raise LlmcalError("ask_many takes a list of questions")
        questions = list(questions)
        for_each = options is not None and len(options) > 0 and not isinstance(options[0], str | int | float)
        if for_each and len(options or ()) != len(questions):
            raise LlmcalError(
                f"there are {len(questions)} questions but {len(options or ())} lists of options"
            )
        asked = []
        for place, given in enumerate(questions):
            if not isinstance(given, Mapping):
                parts = given if isinstance(given, tuple | list) else (given,)
                given = dict(zip(("question", "options"), parts, strict=False))
            shared = options[place] if options and for_each else options
            fields = given.get("options", shared), given.get("task", task), given.get("context")
            try:
                asked.append(new_question(self.calibrator, given.get("question"), *fields, self.force))
            except LlmcalError as error:
                raise LlmcalError(f"question {place}: {error}") from error
        answers = self.answer(asked) if asked else None
        return [answers.row(row) for row in range(len(asked))] if answers else []

    def answer(
        self, asked: Sequence[Asked], journal: Journal | None = None, show_progress: bool = False
    ) -> Answers:
        """In the order in which they are given."""
        # Ids may repeat, so each question goes by its place while it is scored.
        numbered = [
            replace(one, question=replace(one.question, id=str(place))) for place, one in enumerate(asked)
        ]
        scorer, parts, places = Scorer(self.adapter, journal), [], []
        tasks, traits = as_tasks(self.calibrator, numbered), traits_of(self.adapter)
        if show_progress and traits.is_remote:
            announce_requests([(task, task.questions) for task, _ in tasks], traits.url)
        with Progress(len(asked)) if show_progress else nullcontext() as progress:
            for task, rows in tasks:
                if progress:
                    progress.start(task)
                parts.append(scorer.score(task, progress.add if progress else None))
                places += rows
        scores = concat(parts).take(np.argsort(places))
        scores = replace(scores, ids=np.array([one.question.id for one in asked], object))
        return self.calibrator.apply(scores, force=self.force)

    def with_calibrator(self, calibrator: Calibrator) -> "Predictor":
        """On the same loaded model, with a cache of its own for its instruction and shots."""
        other = copy.copy(self)
        other.calibrator = calibrator
        other.adapter = self.adapter.twin() if hasattr(self.adapter, "twin") else self.adapter
        prompt = prompt_for(calibrator, None if len(calibrator.prompts) == 1 else list(calibrator.prompts)[0])
        calibrator.check_source(Scorer(other.adapter).provenance(prompt), {}, force=self.force)
        return other

    def _as_fitted(self, model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that a model by name takes from the calibrator, wherever its folder now lies."""
        run = self.calibrator.run
        if options.get("base_url"):
            return {"api": run.settings.get("api")}
        if not isinstance(model, str | os.PathLike):
            return {}
        same_name = run.model in (str(model), str(Path(model).resolve()))
        if self.force and not same_name:
            return {}
        dtype = run.dtype if run.dtype in ("float32", "bfloat16", "float16") else None
        return {"dtype": dtype, "revision": run.revision if same_name else None}
