"""Each task's verdict, such as overconfident or no better than chance, allowing for the number of tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmcal.evaluation.schema import Cause, Verdict
from llmcal.record.prompts import LETTERS
from llmcal.stats import significance
from llmcal.stats.batch import Batch, OptionBatch, Positions
from llmcal.stats.intervals import ece_floor
from llmcal.stats.metrics import Bins
from llmcal.stats.temperature import Likelihood, fit_temperature

ALPHA = 0.05
LOPSIDED = 0.15  # accuracy says little once the commonest label's share exceeds guessing by this
MATERIAL = 0.25  # the share of the ECE from which a gap in the other direction counts
STUCK = 0.9  # the share of the answers from which one letter is all that a model says
FAR_BELOW = 1e-3  # a p-value
CHANCE_CAVEAT = "a low ECE after scaling only means that the model now admits to guessing"


@dataclass(frozen=True)
class Baseline:
    accuracy: float
    name: str
    guessing: float
    commonest: int | None  # the label, if giving it always beats guessing


@dataclass(frozen=True)
class Evidence:
    """What a task's distinct questions show, before the number of tasks is allowed for."""

    n: int
    bins: Bins
    # The rest need a score for each option.
    baseline: Baseline | None = None
    p_skill: float = 0.0  # the p-value of doing this well with no more skill than the baseline
    beats_baseline: bool = True  # in accuracy, and not only in how it ranks
    plain_temperature: float | None = None
    p_temperature: float | None = None


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    calibration: Verdict  # the verdict on the confidence alone, even if the answers are at chance
    text: str


def baseline(batch: Batch, names: Sequence[str] | None = None) -> Baseline | None:
    """Chance is 1/K. In a classification it is the commonest label's share, if that is more."""
    if not isinstance(batch, OptionBatch):
        return None
    guessing = float(np.mean(1 / batch.present.sum(axis=1)))
    shares = np.bincount(batch.on_topic().labels, minlength=1) / len(batch)
    label = int(shares.argmax())
    # Where the model does not see the order, as in TruthfulQA's cloze form, a common place is only layout.
    # So is a common letter, but a model that always gives one letter earns nothing by it.
    is_layout = batch.positions is Positions.NOTHING or (_is_lettered(batch, names) and not _is_stuck(batch))
    if is_layout or shares[label] == 1 or shares[label] <= guessing:
        return Baseline(guessing, "guessing", guessing, None)
    name = "always giving the commonest label" + (f" ({names[label]})" if names else "")
    return Baseline(float(shares[label]), name, guessing, label)


def _is_lettered(batch: OptionBatch, names: Sequence[str] | None) -> bool:
    are_letters = names is not None and "".join(names) == LETTERS[: len(names)]
    return are_letters or batch.positions is Positions.LETTERS


def _is_stuck(batch: Batch) -> bool:
    return bool(np.bincount(batch.answers).max() >= STUCK * len(batch))


def chance_cause(batch: Batch, names: Sequence[str] | None, by_length: float | None) -> Cause | None:
    """Why a model is at chance, where its scores show it. `by_length` is its acc_norm."""
    if not isinstance(batch, OptionBatch) or not (base := baseline(batch, names)):
        return None
    if _is_lettered(batch, names):
        return Cause.ONE_LETTER if _is_stuck(batch) else None
    right = round((by_length or 0) * len(batch))
    helps = significance.p_count(right, len(batch), base.accuracy, "greater") <= ALPHA
    return Cause.LENGTH if helps and right > batch.correct.sum() else None


def evidence(batch: Batch, bins: Bins, names: Sequence[str] | None = None) -> Evidence:
    """The batch must hold each question once."""
    base = baseline(batch, names)
    if base is None or not isinstance(batch, OptionBatch):
        return Evidence(len(batch), bins)
    right = int(batch.correct.sum())
    p_skill = p_accuracy = significance.p_count(right, len(batch), base.accuracy, "greater")
    if base.commonest is not None and base.accuracy > base.guessing + LOPSIDED:
        # With a rare class, a model can rank well and still never beat the commonest label.
        p_ranks = significance.p_ranks(batch.logp[:, base.commonest], batch.labels == base.commonest)
        p_guessing = significance.p_count(right, len(batch), base.guessing, "greater")
        p_skill = min(1.0, 2 * p_accuracy, 2 * max(p_ranks, p_guessing))
    likelihood = Likelihood.of(batch)
    plain = fit_temperature(likelihood, guard=False)
    p_temperature = significance.p_temperature(likelihood, plain)
    return Evidence(len(batch), bins, base, p_skill, p_accuracy <= ALPHA, plain, p_temperature)


def judge(tasks: Sequence[Evidence]) -> list[Judgement]:
    skilled = significance.discoveries(np.array([task.p_skill for task in tasks]), ALPHA)
    judgements = []
    for task, has_skill in zip(tasks, skilled, strict=True):
        calibration, text = _calibration(task, ALPHA / len(tasks))
        verdict = calibration
        if base := task.baseline:
            rates = f"accuracy {task.bins.accuracy @ task.bins.weights:.1%} against {base.accuracy:.1%}"
            if not has_skill:
                verdict = Verdict.CHANCE
                also = "" if calibration is Verdict.CALIBRATED else f" It is also {text[0].lower()}{text[1:]}"
                text = (
                    f"{verdict.capitalize()}, as far as {task.n:,} questions show ({rates} for {base.name}): "
                    f"{CHANCE_CAVEAT}.{also}"
                )
            elif not task.beats_baseline:
                text += f" It ranks well, but is no more accurate than {base.name} ({rates})."
        judgements.append(Judgement(verdict, calibration, text))
    return judgements


def of_encoder(batch: Batch) -> Judgement:
    """Similarities have no scale of their own, so they are neither too sure nor too timid."""
    text = "These are embeddings, which have no answers or confidence until a probe is fitted on them."
    if np.ptp(batch.values, axis=1).any():
        text = (
            "An encoder's scores are similarities to the labels' names, and not probabilities. The nearest "
            f"name is right {batch.correct.mean():.0%} of the time."
        )
    return Judgement(Verdict.NO_PROBABILITIES, Verdict.NO_PROBABILITIES, text)


def far_below_chance(batch: Batch) -> list[str]:
    """Gives a warning if the accuracy is so low that the labels may be off by one."""
    base = baseline(batch)
    if not base or batch.correct.mean() > base.guessing / 2:
        return []
    if significance.p_count(int(batch.correct.sum()), len(batch), base.guessing, "less") > FAR_BELOW:
        return []
    return [
        f"accuracy is {batch.correct.mean():.0%}, far below the {base.guessing:.0%} of guessing. Do the "
        "labels count from 1 (--answer-format index1), or stand in another order than the options?"
    ]


def _calibration(task: Evidence, level: float) -> tuple[Verdict, str]:
    """Three tests share the level: of T itself, of the mean gap, and of the ECE."""
    bins = task.bins
    sure, right = bins.confidence @ bins.weights, bins.accuracy @ bins.weights
    rates = f"{sure:.1%} sure on average, and right on {right:.1%} of {task.n:,} distinct questions"
    share = level / 2 if task.p_temperature is None else level / 4
    floor, ece_is_high = ece_floor(bins), significance.p_ece(bins) <= share
    gap = np.sum((bins.accuracy - bins.confidence) * bins.weights)
    is_one_sided = (bins.ece - abs(gap)) / 2 < floor / 4  # the gaps of the other sign are only noise
    found = set()
    if significance.p_gap(bins) <= share or (ece_is_high and is_one_sided):
        found.add(Verdict.UNDER if gap > 0 else Verdict.OVER)
    if task.plain_temperature and task.p_temperature is not None and task.p_temperature <= level / 2:
        if not found:
            rates += f"; T is clearly {'above' if task.plain_temperature > 1 else 'below'} 1"
        found.add(Verdict.OVER if task.plain_temperature > 1 else Verdict.UNDER)
    if found and _errs_both_ways(bins, level):
        found = {Verdict.OVER, Verdict.UNDER}
    noise = f"ECE is {bins.ece:.3f}, where noise alone gives {floor:.3f}"
    if len(found) == 1:
        (verdict,) = found
        return verdict, f"{verdict.capitalize()}: {rates}."
    if found or ece_is_high:
        both_ways = "too sure at some confidences and too timid at others"
        return Verdict.BOTH, f"{Verdict.BOTH.capitalize()}: {both_ways}; {noise}."
    return Verdict.CALIBRATED, f"{Verdict.CALIBRATED.capitalize()} on {task.n:,} questions: {noise}."


def _errs_both_ways(bins: Bins, level: float) -> bool:
    """Some bin is clearly too sure and another clearly too timid, and neither side is slight."""
    gaps = (bins.accuracy - bins.confidence) * bins.weights
    clear = significance.p_bins(bins) <= level / len(gaps)
    lesser_side = min(gaps[gaps > 0].sum(), -gaps[gaps < 0].sum())
    return bool((gaps[clear] > 0).any() and (gaps[clear] < 0).any() and lesser_side > MATERIAL * bins.ece)
