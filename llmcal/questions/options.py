"""The choices that users make about how questions are read and asked."""

from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from llmcal.record.prompts import ALL_ORDERS, MAX_OPTIONS, Asking
from llmcal.tabular.cells import caseless
from llmcal.tabular.yaml_files import AnyCase, CommaList, as_list

Style = Annotated[Literal["letter", "cloze", "open"], AnyCase]
AnswerFormat = Annotated[Literal["letter", "text", "index0", "index1"], AnyCase]
Signal = Annotated[Literal["logits", "votes", "stated", "self-check"], AnyCase]
COLUMN_FLAGS = ("question_column", "option_columns", "answer_column", "answer_format")


class TaskOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    shots: NonNegativeInt = 0
    limit: PositiveInt | None = None
    subset: PositiveInt | None = None
    seed: NonNegativeInt = 0
    style: Style | None = None
    chat: bool = False
    chat_args: dict[str, Any] = {}
    data_dir: str | None = None
    instruction: str | None = None
    labels: CommaList | None = None
    question_column: str | None = None
    option_columns: CommaList | None = None
    context_columns: CommaList | None = None
    answer_column: str | None = None
    answer_format: AnswerFormat | None = None
    no_header: bool = False
    unlabelled: bool = False
    orders: PositiveInt = 1
    pmi: bool = False
    hidden_states: bool = False
    think: Annotated[int, Field(ge=0, le=100_000)] = 0
    confidence: Annotated[list[Signal], BeforeValidator(as_list), Field(min_length=1)] = ["logits"]
    votes: Annotated[int, Field(ge=2, le=1000)] | None = None
    sampling_temperature: Annotated[float, Field(gt=0, le=100)] | None = None

    @property
    def asking(self) -> Asking:
        return Asking(
            orders=min(self.orders, ALL_ORDERS),
            pmi=self.pmi,
            hidden_states=self.hidden_states,
            think=self.think,
            confidence=list(dict.fromkeys(self.confidence)),
            votes=self.votes or Asking.votes,
            sampling_temperature=self.sampling_temperature or Asking.sampling_temperature,
            seed=self.seed if "votes" in self.confidence else 0,
        )

    @property
    def column_flags(self) -> dict[str, Any]:
        """What a calibrator remembers of the user's file."""
        return {name: value for name in COLUMN_FLAGS if (value := getattr(self, name))}

    @field_validator("orders", mode="before")
    @classmethod
    def _all(cls, orders: Any) -> Any:
        return ALL_ORDERS if str(orders).strip().lower() == "all" else orders

    @field_validator("context_columns")
    @classmethod
    def _none(cls, names: list[str] | None) -> list[str] | None:
        return [] if names and [caseless(name) for name in names] == ["none"] else names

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

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        if self.limit and self.subset:
            raise ValueError("--limit takes the first questions and --subset random ones: give one of them")
        if (self.votes or self.sampling_temperature) and "votes" not in self.confidence:
            raise ValueError("--votes and --sampling-temperature belong to --confidence votes: add that")
        if (self.orders > 1 or self.pmi or self.hidden_states) and "logits" not in self.confidence:
            raise ValueError(
                "--orders, --pmi and --hidden-states read the logits: add logits to --confidence"
            )
        return self
