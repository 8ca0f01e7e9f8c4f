"""A task's questions, and the choices that users make about how they are read and asked."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, field_validator

from llmcal.errors import LlmcalError
from llmcal.record.prompts import MAX_OPTIONS, PromptFormat, Request, fold_key
from llmcal.record.scores import Scores
from llmcal.tabular.answers import caseless
from llmcal.tabular.settings import AnyCase, CommaList

LETTER_PROMPT = "Question: {{ question }}\n{{ options }}\nAnswer:"
CLOZE_PROMPT = "Question: {{ question }}\nAnswer:"

Style = Annotated[Literal["letter", "cloze"], AnyCase]
AnswerFormat = Annotated[Literal["letter", "text", "index0", "index1"], AnyCase]


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    options: list[str]
    label: int | None
    group: str | None = None  # from a `task` column
    others: dict[str, str] = field(default_factory=dict)  # an unlabelled row's other cells, by header

    @property
    def key(self) -> str:
        return fold_key(self.text, self.options)


@dataclass(frozen=True)
class Task:
    name: str
    prompt: PromptFormat
    questions: list[Question]  # all of them, whatever the limit, less any set aside as shots

    def request(self, question: Question) -> Request:
        try:
            return self.prompt.request(question.text, question.options)
        except LlmcalError as error:
            raise LlmcalError(f"{self.name}, question {question.id}: {error}") from error

    def positions(self, scores: Scores) -> list[int]:
        """Where each scored row stands among the questions; -1 if it is not there."""
        index = {(question.group or self.name, question.id): i for i, question in enumerate(self.questions)}
        return [index.get(key, -1) for key in zip(scores.tasks, scores.ids, strict=True)]


class TaskOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    shots: NonNegativeInt = 0
    limit: PositiveInt | None = None
    style: Style | None = None
    chat: bool = False
    chat_args: dict[str, Any] = {}
    data_dir: str | None = None
    instruction: str | None = None
    labels: CommaList | None = None
    question_column: str | None = None
    option_columns: CommaList | None = None
    answer_column: str | None = None
    answer_format: AnswerFormat | None = None
    unlabelled: bool = False

    @field_validator("chat_args")
    @classmethod
    def _typed(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """A template tests `enable_thinking` for truth, and the text "false" is true."""

        def typed(value: Any) -> Any:
            plain = isinstance(value, str) and (value.isdecimal() or value.lower() in ("true", "false"))
            return yaml.safe_load(value.lower()) if plain else value

        return {key: typed(value) for key, value in arguments.items()}

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str] | None) -> list[str] | None:
        if labels is not None and not 2 <= len(set(map(caseless, labels))) == len(labels) <= MAX_OPTIONS:
            raise ValueError(f"give 2 to {MAX_OPTIONS} distinct labels")
        return labels


def option_problem(options: list[str]) -> str | None:
    if not 2 <= len(options) <= MAX_OPTIONS:
        return f"it has {len(options):,} option(s); a question takes 2 to {MAX_OPTIONS:,}"
    return None
