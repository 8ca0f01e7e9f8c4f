"""Put new questions to a model in the way that its calibrator expects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llmcal.adapters.opening import open_adapter
from llmcal.calibration.calibrator import Calibrator, load_calibrator
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.questions.own_file import read_questions
from llmcal.questions.task import Question, Task, TaskOptions, option_problem
from llmcal.record.files import PathLike
from llmcal.record.prompts import PromptFormat
from llmcal.record.scores import Scores, concat
from llmcal.scoring.config import ModelOptions
from llmcal.scoring.run import score_unstored, to_scores
from llmcal.tabular.settings import validated


@dataclass(frozen=True)
class Answer:
    index: int
    text: str
    confidence: float
    probabilities: list[float]
    abstain: bool  # never, unless the calibrator has a threshold
    answer_set: list[str] | None  # if the calibrator has a coverage


class Predictor:
    """Load a model and its calibrator once, then ask one question at a time.

    `model` defaults to the calibrator's. `options` are the model flags of `llmcal score`.
    """

    def __init__(
        self,
        calibrator: Calibrator | PathLike,
        model: Any = None,
        *,
        tokenizer: Any = None,
        force: bool = False,
        **options: Any,
    ) -> None:
        self.calibrator = calibrator if isinstance(calibrator, Calibrator) else load_calibrator(calibrator)
        self._force = force
        source = next(iter(self.calibrator.provenance.values()))
        prompt = prompt_for(self.calibrator, next(iter(self.calibrator.provenance)))
        model = source.model if model is None else model
        if "base_url" in source.details and not options.get("base_url") and not force:
            raise LlmcalError(
                "this calibrator belongs to a served model: give its --base-url, or pass --force"
            )
        if isinstance(model, str) and model == source.model and not options.get("base_url"):
            fitted_with = {"revision": source.revision, "dtype": source.dtype}
            options = fitted_with | {"max_length": source.details.get("max_length")} | options
        self._adapter = open_adapter(
            model, tokenizer, prompt.chat, validated(ModelOptions, options).model_dump()
        )
        self.calibrator.check(self._adapter.provenance(), force=force)

    def ask(self, question: str, options: Sequence[str] | None = None, *, task: str | None = None) -> Answer:
        """`options` default to the labels of a classification task."""
        prompt = prompt_for(self.calibrator, task)
        if not isinstance(question, str) or not question.strip():
            raise LlmcalError(f"ask takes one question as text, not {question!r:.40}")
        if isinstance(options, str):
            raise LlmcalError("give the options as a list")
        choices = [str(option).strip() for option in (prompt.labels or () if options is None else options)]
        if problem := option_problem(choices):
            raise LlmcalError(f"cannot ask this question: {problem}")
        if prompt.labels and choices != prompt.labels and not self._force:
            raise LlmcalError(
                f"this calibrator belongs to the labels {first_few(prompt.labels)}: give no options"
            )
        asked = Question("0", question.strip(), choices, None)
        job = Task(task or next(iter(self.calibrator.provenance)), prompt, [asked])
        ((_, reply),) = self._adapter.score([request := job.request(asked)])
        if reply.truncated:
            warn("the question is too long for the model, and lost its start")
        scores = to_scores(job, self._adapter.provenance(), (), [(asked, request, reply)])
        result = self.calibrator.predict(scores, force=self._force)
        sets = result.answer_sets
        return Answer(
            int(result.answers[0]),
            choices[result.answers[0]],
            float(result.confidence[0]),
            result.probabilities[0].tolist(),
            result.abstain is not None and bool(result.abstain[0]),
            None if sets is None else [choice for choice, kept in zip(choices, sets[0], strict=True) if kept],
        )

    def _score(self, tasks: list[Task]) -> Scores:
        return concat(score_unstored(self._adapter, tasks))


def prompt_for(calibrator: Calibrator, task: str | None) -> PromptFormat:
    if task not in calibrator.provenance and len(calibrator.tasks) > 1:
        raise LlmcalError(f"say which task each question belongs to: {first_few(calibrator.tasks)}")
    sources = (
        [calibrator.provenance[task]] if task in calibrator.provenance else calibrator.provenance.values()
    )
    first, *others = (source.prompt for source in sources)
    if first is None:
        raise LlmcalError("this calibrator was fitted on imported scores, so it has no prompt to ask with")
    if any(other != first for other in others):
        raise LlmcalError(
            f"the calibrator's tasks differ in their prompts: say which, of {first_few(calibrator.provenance)}"
        )
    return first


def score_new_questions(
    calibrator: Calibrator,
    path: str,
    model: str,
    force: bool,
    reading: dict[str, Any],
    options: dict[str, Any],
) -> tuple[Scores, list[dict[str, str]]]:
    """A file's scores and its other cells, in its own order. It is checked before the model loads."""
    default = next(iter(calibrator.provenance))
    labels = prompt_for(calibrator, default).labels
    questions, _ = read_questions(
        path, validated(TaskOptions, {**reading, "labels": labels, "unlabelled": True})
    )
    groups: dict[str | None, list[int]] = {}
    for row, question in enumerate(questions):
        groups.setdefault(question.group, []).append(row)
    tasks = [
        Task(group or default, prompt_for(calibrator, group), [questions[row] for row in rows])
        for group, rows in groups.items()
    ]
    for task in tasks:
        for question in task.questions:
            task.request(question)
    scores = Predictor(calibrator, model, force=force, **options)._score(tasks)
    order = [row for rows in groups.values() for row in rows]
    return scores.take(sorted(range(len(order)), key=order.__getitem__)), [q.others for q in questions]
