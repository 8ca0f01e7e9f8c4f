"""The settings that say which questions a model gets, how they are put, and how the model is run."""

import json
from os import PathLike
from typing import Annotated, Any, Literal, TypedDict

from annotated_types import Ge, Gt, Interval, MinLen

from llmcal.settings.flag import Flag

Style = Literal["letter", "cloze", "open"]
AnswerFormat = Literal["letter", "text", "index0", "index1"]
Signal = Literal["logits", "votes", "stated", "self-check"]
SERVED = ("base_url",)


def _template_arguments(given: Any) -> Any:
    """A template tests `enable_thinking` for truth, and the text "false" is true."""

    def typed(value: Any) -> Any:
        if isinstance(value, str) and value.lower() in ("true", "false"):
            return value.lower() == "true"
        return int(value) if isinstance(value, str) and value.isdecimal() else value

    return {key: typed(value) for key, value in given.items()} if isinstance(given, dict) else given


def _json_object(given: Any) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise ValueError(f'must be a JSON object, such as {{"seed": 1}} ({error})') from error


def _none_or_names(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    return [] if str(names).casefold() == "['none']" else given


def _greedy_as_zero(given: Any) -> Any:
    items = given.split(",") if isinstance(given, str) else given
    if not isinstance(items, list | tuple):
        return items
    return [0 if str(item).strip() == "greedy" else item for item in items]


def _folded(given: Any) -> Any:
    return given.strip().lower() if isinstance(given, str) else given


class CommonFlags(TypedDict, total=False):
    """what most runs need"""

    limit: Annotated[int | None, Gt(0), Flag("take each task's first N questions", "N")]
    chat: Annotated[bool, Flag("use the model's chat template", negatable=True)]


class PromptFlags(TypedDict, total=False):
    """the prompt"""

    chat_args: Annotated[
        dict[str, Any],
        Flag("for the chat template", "KEY=VALUE[,…]", {}, ("chat", "think"), read=_template_arguments),
    ]
    shots: Annotated[int, Ge(0), Flag("examples before each question", "K", 0)]
    style: Annotated[Style | None, Flag("score the options' letters or their text, or let the model write")]
    instruction: Annotated[str | None, Flag("put before the questions", "TEXT")]
    labels: Annotated[list[str] | None, Flag("the fixed labels of a classification task", "LABEL")]
    unlabelled: Annotated[bool, Flag("ignore the answers; with --answer-column, allow blank ones")]


class QuestionColumns(TypedDict, total=False):
    """your own questions"""

    question_column: Annotated[str | None, Flag("default: question or text; a.b is a nested field", "NAME")]
    option_columns: Annotated[list[str] | None, Flag("default: choices, options, or A, B, …", "NAME")]
    context_columns: Annotated[
        list[str] | None,
        Flag("put before the question (default: passage or context; or none)", "NAME", read=_none_or_names),
    ]
    no_header: Annotated[bool, Flag("the columns are the question, the options and the answer")]


class AnswerColumn(TypedDict, total=False):
    """your own questions"""

    answer_column: Annotated[str | None, Flag("default: answer or label", "NAME")]


class LabelFlags(TypedDict, total=False):
    """ids and labels"""

    id_column: Annotated[str | None, Flag("default: id; none numbers the rows from 0", "NAME")]
    answer_format: Annotated[AnswerFormat | None, Flag("where the answers leave a doubt")]
    other_label: Annotated[str | None, Flag("the label of rows that fit none of the options", "NAME")]


class SignalFlags(TypedDict, total=False):
    """more to go by"""

    hidden_states: Annotated[bool, Flag("keep a summary of them, for `fit --method probe` or auto")]
    orders: Annotated[
        Annotated[int, Gt(0)] | Literal["all"],
        Flag("put each question in K rotations of its options", "K|all", 1, read=_folded),
    ]
    pmi: Annotated[bool, Flag("also score each option without the question")]
    think: Annotated[
        int,
        Interval(ge=0, le=100_000),
        Flag("let the model reason for up to so many tokens first", "TOKENS", 0),
    ]
    confidence: Annotated[
        list[Signal], MinLen(1), Flag("logits (default), votes, stated, self-check", "SIGNAL", ["logits"])
    ]
    votes: Annotated[int | None, Interval(ge=2, le=1000), Flag("samples for each question (default 10)", "K")]
    sampling_temperature: Annotated[
        float | None, Interval(gt=0, le=100), Flag("of the votes (default 1)", "TAU")
    ]


class SelectionFlags(TypedDict, total=False):
    """the run"""

    subset: Annotated[int | None, Gt(0), Flag("take N random questions of each task", "N")]
    seed: Annotated[int, Ge(0), Flag("for --subset, --stop-within, votes and chosen shots", "N", 0)]
    data_dir: Annotated[
        str | PathLike[str] | None,
        Flag("local copies of the data sets (default: $LLMCAL_DATA_DIR, or the Hub)", "DIR"),
    ]


class RunFlags(TypedDict, total=False):
    """the run"""

    stop_within: Annotated[
        float | None, Interval(gt=0, lt=1), Flag("stop once T is known so well: 0.1 is ±10%", "SHARE")
    ]
    overwrite: Annotated[bool, Flag("replace all scores in the folder")]
    no_report: Annotated[bool, Flag("only store the scores")]
    store_grid: Annotated[
        bool | None, Flag("store what `compare` needs to be exact (default: in letter style)", negatable=True)
    ]
    sampling_temperatures: Annotated[
        list[Annotated[float, Interval(ge=0, le=100)]],
        Flag("add these to that grid", "TAU", [], read=_greedy_as_zero),
    ]


class LocalFlags(TypedDict, total=False):
    """local models"""

    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None, Flag("default: bfloat16 on CUDA, else float32")
    ]
    device: Annotated[
        str | None, Flag("cpu, cuda, cuda:1, mps, or auto to spread over all GPUs", "D", read=_folded)
    ]
    revision: Annotated[str | None, Flag("a branch, tag or commit of the model")]
    max_length: Annotated[int | None, Gt(0), Flag("default: the model's own limit", "TOKENS")]
    share_prefixes: Annotated[
        bool, Flag("the fast path (default: on)", default=True, not_with="base_url", negatable=True)
    ]
    trust_remote_code: Annotated[bool, Flag("run code that comes with the model", not_with="base_url")]


class ServerFlags(TypedDict, total=False):
    """served models"""

    base_url: Annotated[str | None, Flag("such as http://localhost:8000/v1", "URL")]
    api: Annotated[
        Literal["openai", "systemone"] | None, Flag("the one that the server speaks (default: openai)")
    ]
    api_key_env: Annotated[
        str | None, Flag("the variable that holds the key (default OPENAI_API_KEY)", "NAME", needs=SERVED)
    ]
    extra_body: Annotated[
        dict[str, Any] | None,
        Flag("fields to add to each request; null takes one out", "JSON", read=_json_object),
    ]
    concurrency: Annotated[int, Interval(ge=1, le=256), Flag("requests at once", "N", 8, SERVED)]
    timeout: Annotated[float, Gt(0), Flag("for one request", "SECONDS", 60, SERVED)]
    retries: Annotated[int, Interval(ge=0, le=100), Flag("of a request that failed", "N", 4, SERVED)]
    top_logprobs: Annotated[int, Gt(0), Flag("tokens to ask for in the top list", "K", 20, SERVED)]


class ModelSettings(LocalFlags, ServerFlags, total=False):
    pass


class TaskSettings(
    CommonFlags,
    PromptFlags,
    QuestionColumns,
    AnswerColumn,
    LabelFlags,
    SignalFlags,
    SelectionFlags,
    total=False,
):
    pass


class ScoreSettings(TaskSettings, RunFlags, ModelSettings, total=False):
    pass


class MainFlags(TypedDict, total=False):
    """what most runs need"""

    model: Annotated[
        str | None, Flag("a Hugging Face model, a folder, or a served model's name", "ID_OR_DIR")
    ]
    task: Annotated[
        list[Any], Flag("see `llmcal tasks`; or a file of questions, or a task's YAML", "NAME_OR_FILE", [])
    ]
    out: Annotated[
        str | None, Flag("the run's folder, in which the same command resumes; for `preview`, a file", "PATH")
    ]


class RunConfig(MainFlags, ScoreSettings, total=False):
    """The keys of a config."""
