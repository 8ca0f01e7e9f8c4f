"""What report.json holds, and how to find one's way in it, whether it has one run or several.

Keys are only ever added, so older files may lack those that are not required.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NotRequired, TypedDict, cast

from llmcal.risk.rare_labels import LabelStanding

Interval = list[float]
POOLED = "All tasks, pooled"
STORED = "stored"  # stands for a method's name where the report judges a stored calibrator


class Verdict(StrEnum):
    """The values are what is stored."""

    CHANCE = "no better than chance"
    OVER = "overconfident"
    UNDER = "underconfident"
    BOTH = "miscalibrated in both directions"
    NO_PROBABILITIES = "not probabilities"  # of an encoder
    CALIBRATED = "not distinguishable from calibrated"


class Cause(StrEnum):
    """Why a model may be at chance, where the way of asking can mend it."""

    LENGTH = "length"  # short options win, and the scores per character are clearly above chance
    ONE_LETTER = "one letter"  # it gives nearly every question the same letter


class Outcome(StrEnum):
    OPTIONS = "every option"
    CONFIDENCE = "right against wrong"


class Bins(TypedDict):
    count: list[int]
    confidence: list[float]
    accuracy: list[float]


class RiskCoverage(TypedDict):
    coverage: list[float]
    risk: list[float]


class Stage(TypedDict):
    """The metrics before calibration, or after it."""

    ece: float
    nll: float
    brier: float
    confidence: float
    auroc: float | None
    ece_floor: float
    smooth_ece: float
    intervals: dict[str, Interval | None]
    bins: Bins
    histogram: list[int]
    risk_coverage: RiskCoverage
    classwise_ece: NotRequired[float | None]
    aurc: NotRequired[float]


class Gain(TypedDict):
    nll: float
    brier: float
    intervals: dict[str, Interval | None]


class Difference(TypedDict):
    difference: float
    interval: Interval | None
    p_value: NotRequired[float]


class MethodMetrics(TypedDict):
    accuracy: float
    confidence: float
    ece: float
    nll: float
    brier: float
    changes_answer: bool
    gain: Gain
    auroc: NotRequired[float | None]
    classwise_ece: NotRequired[float | None]
    aurc: NotRequired[float]
    is_own: NotRequired[bool]  # a user's method, which `fit` does not have
    intervals: NotRequired[dict[str, Interval | None]]  # of ECE, for a run as a whole
    less_simplest: NotRequired[dict[str, Difference]]  # less temperature, or Platt with confidence alone


class LabelErrors(TypedDict):
    label: str
    n: int  # questions that have it
    missed: int  # of those, answered otherwise
    given: int  # times that it was the answer
    wrongly_given: int


class Confusion(TypedDict):
    label: str
    answer: str
    count: int


class ByLabel(TypedDict):
    """Only a classification, whose options are the same in every question, has these."""

    labels: NotRequired[list[LabelErrors]]
    confusions: NotRequired[list[Confusion]]


class Corrected(ByLabel):
    """The run's default calibrator, where that is not temperature scaling."""

    method: str
    accuracy: float
    figures: Stage
    gain: NotRequired[Gain]
    before: NotRequired[Stage]  # of the held-out questions, if only those judge it


class Share(TypedDict):
    max_error: float
    guaranteed: float  # the share answered
    hindsight: float
    min_recall: NotRequired[dict[str, float]]  # without these, `fit` would neglect those labels
    sure_errors: NotRequired[int]  # if these block the guarantee, and look like wrong labels


class Decision(TypedDict):
    curve: RiskCoverage
    shares: list[Share]
    offers: NotRequired[list[Share]]  # of the default method, at each rate that the page lets a reader pick
    guarantee: NotRequired[str]  # exact, or cross-validated


class Estimate(TypedDict):
    value: float
    interval: Interval


class Estimates(TypedDict):
    """Estimates for all n questions, from those that are labelled."""

    n: int
    labelled: int
    accuracy: Estimate
    shares: dict[str, Estimate]  # by label


class SampledRow(TypedDict):
    sampling_temperature: float
    accuracy: float
    off_option: float | None
    ece: float
    nll: float | None
    vote_accuracy: float
    vote_ece: float
    vote_nll: float


class Rate(TypedDict):
    predicted: float
    observed: float
    interval: Interval | None


class ObservedRow(TypedDict):
    sampling_temperature: float
    accuracy: Rate
    off_option: Rate


class Observed(TypedDict):
    questions: int
    seed: int
    samples: int
    top_k: int | None
    top_p: float | None
    grid: list[ObservedRow]


class Sampling(TypedDict):
    whole_vocabulary: bool
    votes: int
    grid: list[SampledRow]
    observed: NotRequired[Observed]
    tau_at_t: NotRequired[float]  # T to three digits. The grid has this τ if the stored values allow it.


class Votes(TypedDict):
    """Real samples, from `--confidence votes`."""

    samples: int
    sampling_temperature: float
    accuracy: float
    ece: float
    nll: float
    calibration_temperature: float | None
    ece_after: float | None
    nll_after: float | None
    right: Rate | None  # the share of samples that are right, beside what the logits predict


class Signal(TypedDict):
    name: str
    n: int
    auroc: float | None
    auroc_interval: Interval | None
    ece_before: float
    ece_after: float | None


class WrongAnswer(TypedDict):
    task: str
    id: str
    question: str | None
    answer: str | None
    right_answer: str | None
    confidence: float


class Slice(TypedDict):
    """One group of a column, before and after the default calibrator."""

    n: int
    accuracy: float
    accuracy_interval: Interval
    accuracy_after: float | None
    before: Stage
    after: Stage | None
    verdict_after: NotRequired[str]  # a `Verdict` on the confidence after calibration


class FailingSlice(TypedDict):
    column: str
    value: str
    n: int  # distinct questions
    confidence: float  # after calibration, as the accuracy is
    accuracy: float
    mend: NotRequired[dict[str, Any]]  # the settings of `fit` that mend it, if any do


class Metrics(ByLabel):
    """All that a report says of one task, or of a run's tasks pooled."""

    n: int
    accuracy: float
    accuracy_interval: Interval
    accuracy_norm: float | None
    baseline_accuracy: float | None
    outcome: str
    calibration_temperature: float | None
    before: Stage
    after: Stage | None
    gain: Gain | None
    calibrators: dict[str, MethodMetrics]
    sampling: Sampling | None
    wrong_answers: list[WrongAnswer]
    verdict: str
    verdict_text: str
    notes: list[str]
    warnings: list[str]
    calibration_verdict: NotRequired[str]  # on the confidence alone, even if the answers are at chance
    shrunk_calibration_temperature: NotRequired[float]  # what `fit` writes for one of several tasks
    chance_cause: NotRequired[str]  # a `Cause`
    calibration_temperature_interval: NotRequired[Interval]
    calibration_temperature_unbounded: NotRequired[Literal["below", "above"] | None]
    unguarded_calibration_temperature: NotRequired[float]
    guard_acted: NotRequired[bool]
    favours_options: NotRequired[bool]  # vector scaling clearly lifts the accuracy
    option_mass: NotRequired[float]
    truncated: NotRequired[int]
    with_shots_dropped: NotRequired[int]
    with_bounded_options: NotRequired[int]
    set_aside: NotRequired[int]  # beside the n
    set_aside_ids: NotRequired[list[str]]
    unparsed_replies: NotRequired[int]
    thoughts_cut: NotRequired[int]
    kept_order: NotRequired[int]
    repeats: NotRequired[int]
    order_flips: NotRequired[float]
    votes: NotRequired[Votes]
    signals: NotRequired[list[Signal]]
    corrected: NotRequired[Corrected]
    decisions: NotRequired[dict[str, Decision]]  # by method
    rare_labels: NotRequired[list[LabelStanding]]  # under the default calibrator
    recommended: NotRequired[dict[str, Any]]  # the settings of `fit` that the summary describes
    estimates: NotRequired[Estimates]
    slices: NotRequired[dict[str, dict[str, Slice]]]  # by column and group
    failing_slices: NotRequired[list[FailingSlice]]  # the clearest first
    stored_rule: NotRequired[dict[str, int]]  # n, answered and wrong, under a stored calibrator that abstains
    suspects: NotRequired[list[WrongAnswer]]  # the labels that the fit disputes most, out of sample
    blind_sheet: NotRequired[list[dict[str, Any]]]  # those rows among random ones, as a labeller sees them


class Harm(TypedDict):
    fitted_on: str
    judged_on: str
    nll_change: float


class Transfer(TypedDict):
    tasks: list[str]
    nll_change: list[list[float]]
    harmful: list[Harm]
    nll_pooled_temperature: float
    nll_temperature_per_task: float
    per_task_gain_interval: Interval


class Run(TypedDict):
    tasks: dict[str, Metrics]
    pooled: Metrics
    transfer: Transfer | None
    provenance: dict[str, dict[str, Any]]
    mean_over_tasks: NotRequired[dict[str, float]]
    stopped: NotRequired[dict[str, Any]]
    in_cloze_style: NotRequired[list[str]]  # the arguments of `llmcal score` that would score it so
    source: NotRequired[list[str]]  # how `llmcal fit` would be given these scores
    label: NotRequired[str]  # a sweep's run, named by the settings that vary


class Paired(TypedDict):
    n: int
    accuracy: Difference
    before: dict[str, Difference] | None
    after: dict[str, Difference] | None


class Rank(TypedDict):
    run: str
    n: int
    accuracy: float
    nll: float  # after a T for each task, or Platt's curve with confidence alone
    ece: float
    ece_before: NotRequired[float]
    behind: Difference | None  # in accuracy, less the first run's
    within_noise: bool  # of the first run
    within_noise_of_next: bool


class Worsening(TypedDict):
    by: float  # the fall in accuracy, or the rise in NLL after calibration
    is_clear: bool
    could_miss: float  # one of this size would be caught nine times in ten


class Gate(TypedDict):
    n: int
    worse: bool
    accuracy: Worsening | None
    nll: Worsening | None


class Settings(TypedDict):
    bins: int
    binning: str
    normalize: str
    votes: int


class Content(TypedDict):
    """With one run, the keys of a Run stand here too."""

    format_version: int
    settings: Settings
    runs: NotRequired[dict[str, Run]]
    paired: NotRequired[dict[str, dict[str, Paired]]]
    paired_pooled: NotRequired[dict[str, Paired]]  # all the shared tasks together
    ranking: NotRequired[list[Rank]]
    gate: NotRequired[Gate]  # the second of two runs against the first
    failures: NotRequired[dict[str, str]]  # of a sweep's runs


@dataclass(frozen=True)
class Calibrated:
    """What one calibrator does, on questions that its fit never saw."""

    method: str
    calibration_temperature: float | None  # if the method is temperature; of several tasks, the pooled T
    accuracy: float
    before: Stage  # on the same questions as `after`
    after: Stage
    gain: Gain
    by_label: ByLabel


@dataclass(frozen=True)
class Entry:
    """One row of a report: a task of a run, or the run's tasks pooled.

    The file keeps metrics after calibration under `after`, `corrected` and `calibrators`. Only this class
    reads those keys.
    """

    run: str  # empty if the report has one run
    task: str | None  # None for the tasks pooled
    run_content: Run

    @property
    def metrics(self) -> Metrics:
        return self.run_content["pooled"] if self.task is None else self.run_content["tasks"][self.task]

    @property
    def label(self) -> str:
        """The run's name for readers."""
        return self.run_content.get("label", self.run)

    @property
    def name(self) -> str:
        return POOLED if self.task is None else self.task

    @property
    def title(self) -> str:
        return f"{self.label}: {self.name}" if self.run else self.name

    @property
    def methods(self) -> dict[str, MethodMetrics]:
        """The main metrics after each method. This is empty if the questions are too few."""
        return self.metrics["calibrators"]

    @property
    def calibration_temperature(self) -> float | None:
        """The T that `fit` writes. One of several tasks has its own, shrunk towards the pooled one."""
        return self.metrics.get("shrunk_calibration_temperature", self.metrics["calibration_temperature"])

    @property
    def before(self) -> Stage:
        """The metrics before calibration, on the questions that judge the default calibrator."""
        return self.default.before if self.default else self.metrics["before"]

    @property
    def scaled(self) -> Calibrated | None:
        """Temperature scaling. It needs a score for each option."""
        task = self.metrics
        if not task["after"] or not task["gain"] or STORED in self.methods:
            return None
        fitted, before = self.calibration_temperature, task["before"]
        return Calibrated("temperature", fitted, task["accuracy"], before, task["after"], task["gain"], task)

    @property
    def default(self) -> Calibrated | None:
        """The calibrator that `fit` writes for the whole run, with no flag but the target."""
        if not (found := self.metrics.get("corrected")):
            return self.scaled
        method, before = found["method"], found.get("before", self.metrics["before"])
        gain = found.get("gain") or self.methods[method]["gain"]
        return Calibrated(method, None, found["accuracy"], before, found["figures"], gain, found)


def runs(report: Content) -> dict[str, Run]:
    return report.get("runs") or {"": cast(Run, report)}


def run_label(report: Content, run: str) -> str:
    return Entry(run, None, runs(report)[run]).label


def entries(report: Content) -> list[Entry]:
    """Task by task, with the runs side by side. Then each run that has several tasks, pooled."""
    found = [
        Entry(name, task, run)
        for task in task_names(report)
        for name, run in runs(report).items()
        if task in run["tasks"]
    ]
    return found + [entry for entry in overall(report) if entry.task is None]


def task_names(report: Content) -> list[str]:
    return list(dict.fromkeys(task for run in runs(report).values() for task in run["tasks"]))


def overall(report: Content) -> list[Entry]:
    """The entry that stands for each run: its only task, or its tasks pooled."""
    found = []
    for name, run in runs(report).items():
        first, *others = run["tasks"]
        found.append(Entry(name, None if others else first, run))
    return found


def ranked(report: Content) -> list[Entry]:
    """The same entries, the most accurate first. An older report has no ranking, and keeps its order."""
    places = {rank["run"]: place for place, rank in enumerate(report.get("ranking", []))}
    return sorted(overall(report), key=lambda entry: places.get(entry.run, 0))
