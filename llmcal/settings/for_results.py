"""The settings of all that comes after scoring: reports, fits, and a calibrator at work."""

from os import PathLike
from typing import Annotated, Any, Literal, TypedDict

from annotated_types import Ge, Gt, Interval

from llmcal.settings.flag import Flag
from llmcal.settings.for_scoring import AnswerColumn, LabelFlags, ModelSettings, QuestionColumns

Share = Annotated[float, Interval(gt=0, lt=1)]
ScoreType = Literal["logit", "logprob", "prob"]
Guarantee = Literal["exact", "cross-validated"]
SAMPLED = ("sample",)


def _each_a_file(given: Any) -> Any:
    """A file's name may hold a comma."""
    return given if isinstance(given, list | tuple) else [given]


class TableColumns(TypedDict, total=False):
    """your own predictions"""

    score_columns: Annotated[list[str] | None, Flag("default: logit_*, logprob_* or prob_*", "NAME")]
    score_type: Annotated[ScoreType | None, Flag("where their names do not say")]
    label_column: Annotated[str | None, Flag("the right answer (default: label)", "NAME")]
    prediction_column: Annotated[str | None, Flag("the answer that was given, beside a confidence", "NAME")]
    confidence_column: Annotated[
        list[str] | None, Flag("default: confidence; several are ranked and can be combined", "NAME")
    ]
    correct_column: Annotated[str | None, Flag("true or false (default: correct)", "NAME")]
    task_column: Annotated[list[str] | None, Flag("groups the rows (default: task)", "NAME")]


class KeyFlag(TypedDict, total=False):
    """ids and labels"""

    answer_key: Annotated[
        list[Any] | str | PathLike[str] | None,
        Flag("a table of id and label; give the flag again for another", "FILE", read=_each_a_file),
    ]


class SourceSettings(TableColumns, KeyFlag, LabelFlags, total=False):
    pass


class NormalizeFlag(TypedDict, total=False):
    """the scores"""

    normalize: Annotated[
        Literal["none", "chars", "pmi"],
        Flag(
            "first divide each option's score by its length, or take off its score without the question",
            default="none",
        ),
    ]


class IncludedTemperature(TypedDict, total=False):
    """the scores"""

    sampling_temperature: Annotated[
        float, Interval(gt=0, lt=1000), Flag("undo this, if the scores include it", "TAU", 1.0)
    ]


class VotesFlag(TypedDict, total=False):
    """the report"""

    votes: Annotated[int, Interval(ge=1, le=1000), Flag("samples in a majority vote", "K", 5)]


class ReportFlags(TypedDict, total=False):
    """the report"""

    bins: Annotated[int, Interval(ge=1, le=1000), Flag("for ECE", "N", 10)]
    binning: Annotated[Literal["width", "mass"], Flag("bins of equal width or equal count", default="width")]
    fail_if_worse: Annotated[bool, Flag("of two runs, OLD and NEW: exit with 3 if NEW is clearly worse")]


class ReportSettings(ReportFlags, VotesFlag, NormalizeFlag, SourceSettings, total=False):
    pass


class SampleFlags(TypedDict, total=False):
    """real samples"""

    sample: Annotated[bool, Flag("load the model, and check the prediction by sampling")]
    samples: Annotated[int, Gt(0), Flag("for each question and temperature", "N", 50, SAMPLED)]
    limit: Annotated[int, Gt(0), Flag("questions of each task", "N", 50, SAMPLED)]
    seed: Annotated[int, Flag("of the samples", "N", 0, SAMPLED)]
    top_k: Annotated[int | None, Gt(0), Flag("default: off", "K")]
    top_p: Annotated[float | None, Interval(gt=0, le=1), Flag("default: off", "P")]


class CompareSettings(VotesFlag, SampleFlags, SourceSettings, ModelSettings, total=False):
    pass


class MethodFlags(TypedDict, total=False):
    """the method"""

    method: Annotated[str, Flag("%(choices)s", "NAME", "temperature")]
    guard: Annotated[bool, Flag("plain maximum likelihood", default=True)]
    per_task: Annotated[bool, Flag("a fit for each task, and not one for all")]


class DecisionFlags(TypedDict, total=False):
    """decisions"""

    max_error: Annotated[Share | None, Flag("abstain so that at most this share of answers is wrong", "E")]
    agreement: Annotated[Share | None, Flag("with --fallback: give its answer on at least this share", "A")]
    delta: Annotated[
        Share, Flag("the chance that this guarantee fails", "D", 0.05, ("max_error", "agreement"))
    ]
    guarantee: Annotated[
        Guarantee,
        Flag(
            "exact holds labels out; cross-validated fits on all of them, and is approximate",
            default="exact",
            needs=("max_error", "agreement", "coverage"),
        ),
    ]
    reject_unfamiliar: Annotated[bool, Flag("also abstain on questions unlike those that it was fitted on")]
    coverage: Annotated[Share | None, Flag("give answer sets that hold the right option so often", "C")]
    cost_wrong: Annotated[float | None, Flag("abstain by cost: that of a wrong answer", "COST")]
    cost_abstain: Annotated[float | None, Flag("and that of abstaining", "COST")]


class FitSettings(
    MethodFlags, NormalizeFlag, IncludedTemperature, DecisionFlags, SourceSettings, total=False
):
    pass


class DrawFlags(TypedDict, total=False):
    """the draw"""

    max_error: Annotated[
        Share | None, Flag("pick from the surest rows, to promise this error with fewer labels", "E")
    ]
    seed: Annotated[int, Ge(0), Flag("of the random order", "N", 0)]


class LabelSettings(DrawFlags, QuestionColumns, TableColumns, LabelFlags, total=False):
    pass


class ForceFlag(TypedDict, total=False):
    """the calibrator"""

    force: Annotated[bool, Flag("accept another model or prompt format than the calibrator's")]


class PredictorSettings(ForceFlag, ModelSettings, total=False):
    pass


class PredictSettings(IncludedTemperature, QuestionColumns, SourceSettings, PredictorSettings, total=False):
    pass


class CheckFlags(TypedDict, total=False):
    """the check"""

    margin: Annotated[
        float | None,
        Interval(ge=0, lt=1),
        Flag("by which a promise may be missed and still hold (default: half of it, at most 0.05)", "SHARE"),
    ]
    drift_size: Annotated[
        float, Interval(ge=0, lt=1), Flag("the least shift that counts as drift", "SHARE", 0.05)
    ]


class CheckSettings(CheckFlags, AnswerColumn, PredictSettings, total=False):
    pass


class ServiceFlags(TypedDict, total=False):
    """the service"""

    host: Annotated[str, Flag("any other needs $LLMCAL_API_KEY or --allow-no-key", default="127.0.0.1")]
    port: Annotated[int, Interval(ge=0, le=65535), Flag("0 takes a free one", default=8080)]
    log: Annotated[str | PathLike[str] | None, Flag("record each answer, for `llmcal check`", "FILE.jsonl")]
    log_text: Annotated[bool, Flag("with the users' questions too")]
    max_queue: Annotated[int, Ge(1), Flag("questions that may wait before others get a 429", "N", 128)]
    grace: Annotated[float, Gt(0), Flag("for a body to arrive, and to finish after SIGTERM", "SECONDS", 20)]
    allow_no_key: Annotated[bool, Flag("listen beyond this machine without a key")]


class ServeSettings(ServiceFlags, PredictorSettings, total=False):
    pass
