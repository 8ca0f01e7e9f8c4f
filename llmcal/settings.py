"""Every setting, declared once: its type, default and help serve Python, the command line and configs.

Settings come in groups, which are TypedDicts, so that editors complete them as keywords. The docstring of
the group that declares a setting is its heading in --help.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from os import PathLike
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, Union, get_args, get_origin, is_typeddict

from annotated_types import Ge, Gt, Interval, MinLen

from llmcal.errors import LlmcalError, flag, warn


@dataclass(frozen=True, eq=False)
class Flag:
    """What is declared of a setting beside its type."""

    help: str
    metavar: str | None = None  # if it ends in "[,…]", the flag takes several values, with commas
    default: Any = None
    needs: tuple[str, ...] = ()  # it has an effect only beside one of these settings
    not_with: str | None = None  # it has no effect beside this one
    negatable: bool = False  # the command line has --no-NAME too
    read: Callable[[Any], Any] | None = None  # turns what people type into the declared type


class Setting(NamedTuple):
    hint: Any  # Annotated[its type, any bounds, its Flag]

    @property
    def flag(self) -> Flag:
        return self.hint.__metadata__[-1]

    @property
    def kind(self) -> Any:
        """The type of its value, or the first of several."""
        hint = self.hint
        while get_origin(hint) in (Annotated, Union, UnionType):
            hint = next(one for one in get_args(hint) if one is not NoneType)
        return hint

    @property
    def default(self) -> Any:
        """A switch is off by default, unless its type allows None for "not said"."""
        is_switch = self.kind is bool and NoneType not in get_args(get_args(self.hint)[0])
        return bool(self.flag.default) if is_switch else self.flag.default


@cache
def declared(settings: Any) -> dict[str, Setting]:
    """The settings of a TypedDict, by name."""
    return {name: Setting(hint) for name, hint in settings.__annotations__.items()}


def changed(values: Mapping[str, Any], *groups: Any) -> dict[str, Any]:
    """Those of the groups' settings that differ from their defaults."""
    defaults = {name: setting.default for group in groups for name, setting in declared(group).items()}
    return {name: value for name, value in values.items() if name in defaults and value != defaults[name]}


def without_effect(names: Mapping[str, Any] | list[str], reason: str) -> None:
    """Warn that these settings were given, and can change nothing."""
    if names:
        warn(f"{', '.join(map(flag, names))} {'has' if len(names) == 1 else 'have'} no effect {reason}")


Style = Literal["letter", "cloze", "open"]
AnswerFormat = Literal["letter", "text", "index0", "index1"]
Signal = Literal["logits", "votes", "stated", "self-check"]
ScoreType = Literal["logit", "logprob", "prob"]
Method = Literal["temperature", "platt", "vector", "combined", "isotonic", "probe", "auto"]
Validation = Literal["exact", "cross-validated"]
Share = Annotated[float, Interval(gt=0, lt=1)]
Path = str | PathLike[str]

MAX_SAMPLING_TEMPERATURE = 100
NAMES = "NAME[,…]"
SERVED, SAMPLED, GUARANTEED = (
    ("base_url",),
    ("sample",),
    ("max_error", "agreement", "min_recall", "min_precision"),
)


def _template_arguments(given: Any) -> Any:
    """Read a dictionary or a list of KEY=VALUE. To a chat template, the text "false" would be true."""

    def typed(value: Any) -> Any:
        if isinstance(value, str) and value.lower() in ("true", "false"):
            return value.lower() == "true"
        return int(value) if isinstance(value, str) and value.isdecimal() else value

    if isinstance(given, list):
        pairs = [[part.strip() for part in str(item).split("=", 1)] for item in given]
        given = dict(pair for pair in pairs if len(pair) == 2)
        if len(given) < len(pairs):
            raise LlmcalError("--chat-args takes KEY=VALUE, with commas between several, and each key once")
    return {key: typed(value) for key, value in given.items()} if isinstance(given, dict) else given


def _json_object(given: Any) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise LlmcalError(f'--extra-body must be a JSON object, such as {{"seed": 1}} ({error})') from error


def _none_or_names(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    return [] if str(names).casefold() == "['none']" else given


def _greedy_as_zero(given: Any) -> Any:
    items = given.split(",") if isinstance(given, str) else given
    if not isinstance(items, list | tuple):
        return items
    return [0 if str(item).strip() == "greedy" else item for item in items]


def _lower_case(given: Any) -> Any:
    return given.strip().lower() if isinstance(given, str) else given


def _each_a_file(given: Any) -> Any:
    """A file's name may hold a comma, so text is not split."""
    return given if isinstance(given, list | tuple) else [given]


# Scoring: which questions a model gets, how they are put, and how the model is run.

Limit = Annotated[int | None, Gt(0), Flag("take each task's first N questions", "N")]
DataDir = Annotated[
    Path | None, Flag("local copies of the data sets (default: $LLMCAL_DATA_DIR, or the Hub)", "DIR")
]


class CommonFlags(TypedDict, total=False):
    """the run"""

    limit: Limit
    chat: Annotated[bool, Flag("use the model's chat template", negatable=True)]


class PromptFlags(TypedDict, total=False):
    """the prompt"""

    chat_args: Annotated[
        dict[str, Any],
        Flag("the template's arguments", "KEY=VALUE[,…]", {}, ("chat", "think"), read=_template_arguments),
    ]
    shots: Annotated[
        int | None, Ge(0), Flag("solved examples before each question (default: 0, or lm-eval's own)", "K")
    ]
    style: Annotated[Style | None, Flag("score the options' letters or their text, or let the model write")]
    instruction: Annotated[str | None, Flag("a text to put before the questions", "TEXT")]
    labels: Annotated[list[str] | None, Flag("the fixed labels of a classification task", "LABEL[,…]")]
    unlabelled: Annotated[bool, Flag("ignore the right answers; with --answer-column, allow blank ones")]


class QuestionColumns(TypedDict, total=False):
    """your own questions"""

    question_column: Annotated[
        str | None, Flag("the column of questions (default: question or text); a.b is a nested field", "NAME")
    ]
    option_columns: Annotated[
        list[str] | None, Flag("the columns of options (default: choices, options, or A, B, …)", NAMES)
    ]
    context_columns: Annotated[
        list[str] | None,
        Flag("columns to put first, or none (default: passage or context)", NAMES, read=_none_or_names),
    ]
    no_header: Annotated[bool, Flag("the file has no header: it holds question, options and answer")]


class AnswerColumn(TypedDict, total=False):
    """your own questions"""

    answer_column: Annotated[str | None, Flag("the right answers' column (default: answer or label)", "NAME")]


class LabelFlags(TypedDict, total=False):
    """ids and labels"""

    id_column: Annotated[
        str | Literal["none"] | None,
        Flag("the column of ids (default: id); none numbers the rows from 0", "NAME"),
    ]
    answer_format: Annotated[AnswerFormat | None, Flag("how the right answers are written, if in doubt")]
    other_label: Annotated[str | None, Flag("the label of rows that fit none of the options", "NAME")]


class SignalFlags(TypedDict, total=False):
    """confidence signals"""

    hidden_states: Annotated[
        bool | None,
        Flag("store hidden states for a probe (default: for a local classification)", negatable=True),
    ]
    orders: Annotated[
        Annotated[int, Gt(0)] | Literal["all"],
        Flag("put each question in so many rotations of its options", "K|all", 1, read=_lower_case),
    ]
    pmi: Annotated[bool, Flag("also score each option without the question")]
    think: Annotated[
        int,
        Interval(ge=0, le=100_000),
        Flag("let the model first reason for up to so many tokens", "TOKENS", 0),
    ]
    confidence: Annotated[
        list[Signal],
        MinLen(1),
        Flag("what to record: logits (default), votes, stated, self-check", "SIGNAL[,…]", ["logits"]),
    ]
    votes: Annotated[int | None, Interval(ge=2, le=1000), Flag("votes on each question (default: 10)", "K")]
    sampling_temperature: Annotated[
        float | None,
        Interval(gt=0, le=100),
        Flag("the temperature at which votes are sampled (default: 1)", "TAU"),
    ]


class SelectionFlags(TypedDict, total=False):
    """the run"""

    subset: Annotated[int | None, Gt(0), Flag("take N random questions of each task", "N")]
    seed: Annotated[int, Ge(0), Flag("the seed of --subset, --stop-within, votes and chosen shots", "N", 0)]
    data_dir: DataDir


class RunFlags(TypedDict, total=False):
    """the run"""

    stop_within: Annotated[
        Share | None, Flag("stop once the calibration temperature is known so well: 0.1 is ±10%", "SHARE")
    ]
    overwrite: Annotated[bool, Flag("replace all scores in the folder")]
    no_report: Annotated[bool, Flag("store the scores, and write no report")]
    store_grid: Annotated[
        bool | None,
        Flag("store the grid of temperatures for `compare` (default: in letter style)", negatable=True),
    ]
    sampling_temperatures: Annotated[
        list[Annotated[float, Interval(ge=0, le=MAX_SAMPLING_TEMPERATURE)]],
        Flag("more sampling temperatures for the stored grid", "TAU[,…]", [], read=_greedy_as_zero),
    ]


class LocalFlags(TypedDict, total=False):
    """local models"""

    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Flag("the weights' type (default: bfloat16 on CUDA, else float32)"),
    ]
    device: Annotated[
        str | Literal["cpu", "cuda", "mps", "auto"] | None,
        Flag("where to run: cpu, cuda, cuda:1, mps, or auto to spread over all GPUs", "D", read=_lower_case),
    ]
    revision: Annotated[str | None, Flag("a branch, tag or commit of the model")]
    max_length: Annotated[int | None, Gt(0), Flag("the longest input (default: the model's limit)", "TOKENS")]
    share_prefixes: Annotated[
        bool, Flag("reuse shared prefixes (default: on)", default=True, not_with="base_url", negatable=True)
    ]
    trust_remote_code: Annotated[bool, Flag("run code that comes with the model", not_with="base_url")]


class ServerFlags(TypedDict, total=False):
    """served models"""

    base_url: Annotated[str | None, Flag("the model's server, such as http://localhost:8000/v1", "URL")]
    api: Annotated[Literal["openai", "systemone"] | None, Flag("the server's API (default: openai)")]
    api_key_env: Annotated[
        str | None, Flag("the key's variable (default: OPENAI_API_KEY, for OpenAI only)", "VAR", needs=SERVED)
    ]
    extra_body: Annotated[
        dict[str, Any] | None,
        Flag("fields to add to each request; null takes one out", "JSON", read=_json_object),
    ]
    concurrency: Annotated[int, Interval(ge=1, le=256), Flag("requests to send at once", "N", 8, SERVED)]
    timeout: Annotated[float, Gt(0), Flag("seconds to wait for one reply", "SECONDS", 60, SERVED)]
    retries: Annotated[int, Interval(ge=0, le=100), Flag("times to repeat a failed request", "N", 4, SERVED)]
    top_logprobs: Annotated[int, Gt(0), Flag("likeliest tokens to ask the server for", "K", 20, SERVED)]


class ModelSettings(LocalFlags, ServerFlags, total=False):
    """How to open a model."""


class TaskSettings(
    CommonFlags, PromptFlags, QuestionColumns, AnswerColumn, LabelFlags, SignalFlags, SelectionFlags
):
    """How to read a task, and put its questions."""


class ScoreSettings(TaskSettings, RunFlags, ModelSettings):
    """The keywords of `score`, `preview` and `sweep`."""


class MainFlags(TypedDict, total=False):
    """the run"""

    model: Annotated[str | None, Flag("a Hugging Face id, a folder, or a served model's name", "ID_OR_DIR")]
    task: Annotated[
        list[Any],
        Flag("see `llmcal tasks`; or lm-eval:NAME, a file of questions, or YAML", "NAME_OR_FILE[,…]", []),
    ]
    out: Annotated[str | None, Flag("the run's folder, where it also resumes; for `preview`, a file", "PATH")]


class RunConfig(MainFlags, ScoreSettings):
    """The keys of a config."""


class RunArguments(RunConfig, total=False):
    """a config"""

    config: Annotated[str, Flag("these settings as YAML, or a shipped config's name; flags win", "FILE")]


# All that comes after scoring: reports, fits, and a calibrator at work.


class TableColumns(TypedDict, total=False):
    """your own predictions"""

    score_columns: Annotated[
        list[str] | None,
        Flag("the columns of the options' scores (default: logit_*, logprob_* or prob_*)", NAMES),
    ]
    score_type: Annotated[ScoreType | None, Flag("what the scores are, if their columns' names do not say")]
    label_column: Annotated[str | None, Flag("the right answers' column (default: label)", "NAME")]
    prediction_column: Annotated[str | None, Flag("the column of the model's answers", "NAME")]
    confidence_column: Annotated[
        list[str] | None,
        Flag("the column of confidences (default: confidence); several can be combined", NAMES),
    ]
    correct_column: Annotated[str | None, Flag("the column of right or wrong (default: correct)", "NAME")]
    task_column: Annotated[list[str] | None, Flag("the columns that group the rows (default: task)", NAMES)]


class KeyFlag(TypedDict, total=False):
    """ids and labels"""

    answer_key: Annotated[
        list[Any] | Path | None,
        Flag("a table of id and label; several may be given", "FILE", read=_each_a_file),
    ]


class SourceSettings(TableColumns, KeyFlag, LabelFlags):
    """How to read scores or a table of predictions, and their labels."""


class NormalizeFlag(TypedDict, total=False):
    """the scores"""

    normalize: Annotated[
        Literal["none", "chars", "pmi"],
        Flag(
            "divide each option's score by its length, or subtract its score with no question", default="none"
        ),
    ]


class IncludedTemperature(TypedDict, total=False):
    """the scores"""

    sampling_temperature: Annotated[
        float,
        Interval(gt=0, lt=1000),
        Flag("a sampling temperature that the scores include, to be undone", "TAU", 1.0),
    ]


class VotesFlag(TypedDict, total=False):
    """the report"""

    votes: Annotated[int, Interval(ge=1, le=1000), Flag("samples in a simulated majority vote", "K", 5)]


class ReportFlags(TypedDict, total=False):
    """the report"""

    bins: Annotated[int, Interval(ge=1, le=1000), Flag("bins of the expected calibration error", "N", 10)]
    binning: Annotated[Literal["width", "mass"], Flag("bins of equal width or equal count", default="width")]
    by: Annotated[
        list[str] | None,
        Flag("give the metrics of each group of these columns, or of length, answer or category", NAMES),
    ]
    fail_if_worse: Annotated[
        bool, Flag("test whether the second of two runs is clearly worse; if so, the command exits with 3")
    ]


class ReportSettings(ReportFlags, VotesFlag, NormalizeFlag, SourceSettings):
    """The keywords of `evaluate`."""


class SampleFlags(TypedDict, total=False):
    """real samples"""

    sample: Annotated[bool, Flag("load the model, and check the prediction by sampling")]
    samples: Annotated[int, Gt(0), Flag("samples for each question and temperature", "N", 50, SAMPLED)]
    limit: Annotated[int, Gt(0), Flag("sample on each task's first N questions", "N", 50, SAMPLED)]
    seed: Annotated[int, Flag("the seed of the samples", "N", 0, SAMPLED)]
    top_k: Annotated[int | None, Gt(0), Flag("sample only from the K likeliest tokens", "K")]
    top_p: Annotated[float | None, Interval(gt=0, le=1), Flag("sample only from the nucleus of mass P", "P")]


class CompareSettings(VotesFlag, SampleFlags, SourceSettings, ModelSettings):
    """The keywords of `compare`."""


ByLabel = dict[str, Annotated[float, Interval(ge=0, lt=1)]] | None


def _by_label(given: Any) -> Any:
    """The command line gives each as LABEL=SHARE, and a label may itself hold an equals sign."""
    if isinstance(given, dict):
        return {str(label): share for label, share in given.items()}
    if not isinstance(given, str | list | tuple):
        raise LlmcalError(f'give a share for each label, as in {{"fraud": 0.9}}, not {given!r:.60}')
    pairs = [str(item).rpartition("=") for item in (given if isinstance(given, list | tuple) else [given])]
    found = {label.strip(): share.strip() for label, _, share in pairs}
    if "" in found or len(found) < len(pairs):
        raise LlmcalError(f"write LABEL=SHARE once for each label, as in fraud=0.9, not {given!r:.60}")
    return found


class MethodFlags(TypedDict, total=False):
    """the method"""

    method: Annotated[
        str | Method | None,
        Flag(
            f"one of {', '.join(get_args(Method))} (default: auto with hidden states, several signals or "
            "only a confidence, and else temperature)",
            "METHOD",
        ),
    ]
    guard: Annotated[bool, Flag("guard a fit on few labels against overconfidence", default=True)]
    by: Annotated[
        str | None, Flag("give each group of this column its own T, or with --per-task its own fit", "COLUMN")
    ]
    per_task: Annotated[bool, Flag("give each task its own guarantee, or its own fit of another method")]


class DecisionFlags(TypedDict, total=False):
    """guarantees and decisions"""

    max_error: Annotated[Share | None, Flag("abstain so that at most this share of answers is wrong", "E")]
    min_recall: Annotated[
        ByLabel,
        Flag(
            "answer rightly, or leave to a person, at least this share of a label's rows",
            "LABEL=R",
            read=_by_label,
        ),
    ]
    min_precision: Annotated[
        ByLabel,
        Flag(
            "abstain so that at least this share of the answers of a label is right",
            "LABEL=P",
            read=_by_label,
        ),
    ]
    agreement: Annotated[Share | None, Flag("in a cascade, the least rate of agreement with --fallback", "A")]
    delta: Annotated[Share, Flag("the chance that the guarantee fails", "D", 0.05, GUARANTEED)]
    guarantee: Annotated[
        Validation | None,
        Flag(
            "exact holds labels out; cross-validated fits on all of them, and is approximate (default: "
            "cross-validated for a learned ranking with few labels)",
            needs=(*GUARANTEED, "coverage"),
        ),
    ]
    reject_unfamiliar: Annotated[
        bool | None,
        Flag(
            "also abstain on questions that are out of distribution (default: with hidden states and a "
            "rule to abstain)",
            negatable=True,
        ),
    ]
    coverage: Annotated[Share | None, Flag("give conformal sets that hold the right option so often", "C")]
    cost_wrong: Annotated[float | None, Flag("the cost of a wrong answer, to abstain by cost", "COST")]
    cost_abstain: Annotated[float | None, Flag("the cost of abstaining, beside --cost-wrong", "COST")]


class FitSettings(MethodFlags, NormalizeFlag, IncludedTemperature, DecisionFlags, SourceSettings):
    """The keywords of `fit`."""


class DrawFlags(TypedDict, total=False):
    """the sampling design"""

    max_error: Annotated[
        Share | None, Flag("sample the most confident rows, to guarantee this error with fewer labels", "E")
    ]
    seed: Annotated[int, Ge(0), Flag("the seed of the rows' random order", "N", 0)]


class LabelSettings(DrawFlags, QuestionColumns, TableColumns, LabelFlags):
    """The keywords of `label`."""


class ForceFlag(TypedDict, total=False):
    """the calibrator"""

    force: Annotated[bool, Flag("accept another model or prompt format than the calibrator's")]


class PredictorSettings(ForceFlag, ModelSettings):
    """The keywords of `Predictor`."""


class PredictSettings(IncludedTemperature, QuestionColumns, SourceSettings, PredictorSettings):
    """The keywords of `predict`."""


class CheckFlags(TypedDict, total=False):
    """the check"""

    margin: Annotated[
        float | None,
        Interval(ge=0, lt=1),
        Flag("how far a guarantee may be missed and still hold (default: half of it, at most 0.05)", "SHARE"),
    ]
    drift_size: Annotated[float, Interval(ge=0, lt=1), Flag("the least shift that is drift", "SHARE", 0.05)]


class CheckSettings(CheckFlags, AnswerColumn, PredictSettings):
    """The keywords of `check`."""


class ServiceFlags(TypedDict, total=False):
    """the service"""

    host: Annotated[
        str, Flag("the address; a public one needs $LLMCAL_API_KEY or --allow-no-key", default="127.0.0.1")
    ]
    port: Annotated[int, Interval(ge=0, le=65535), Flag("the port; 0 takes a free one", default=8080)]
    log: Annotated[Path | None, Flag("record each answer in this file, for `llmcal check`", "FILE.jsonl")]
    log_text: Annotated[bool, Flag("record the users' questions in the log too")]
    max_queue: Annotated[int, Ge(1), Flag("questions that may wait before others get a 429", "N", 128)]
    grace: Annotated[
        float, Gt(0), Flag("seconds for a request to arrive, and to finish after SIGTERM", "SECONDS", 20)
    ]
    allow_no_key: Annotated[bool, Flag("listen beyond this machine without a key")]


class ServeSettings(ServiceFlags, PredictorSettings):
    """The keywords of `serve`."""


GROUPS = [one for one in list(globals().values()) if is_typeddict(one)]
