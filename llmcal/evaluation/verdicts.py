"""One line for each task, allowing for the number of tasks."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc

from llmcal.stats.batch import Sample
from llmcal.stats.intervals import NULL_DRAWS, calibrated_null
from llmcal.stats.metrics import Bins

ALPHA = 0.05
CHANCE = "no better than chance"
OVER, UNDER = "overconfident", "underconfident"
BOTH = "miscalibrated in both directions"
CALIBRATED = "not distinguishable from calibrated"
CHANCE_CAVEAT = "a low ECE after scaling only means that the model now admits to guessing"


@dataclass(frozen=True)
class Verdict:
    label: str
    text: str


def baseline(sample: Sample) -> float | None:
    """The accuracy of guessing, or of always giving the commonest label. Unknown without the options."""
    if sample.top_only:
        return None
    guessing = np.mean(1 / (sample.logp > -np.inf).sum(axis=1))
    commonest = np.bincount(sample.labels).max() / len(sample)
    # A right answer that is always first, as in TruthfulQA's cloze form, is the data's layout only.
    return float(guessing if commonest == 1 else max(guessing, commonest))


def verdicts(samples: list[Sample], bins: list[Bins]) -> list[Verdict]:
    baselines = [baseline(sample) for sample in samples]
    p_values = np.array(
        [
            0.0 if rate is None else bdtrc(sample.correct.sum() - 1, len(sample), rate)
            for sample, rate in zip(samples, baselines, strict=True)
        ]
    )
    # Benjamini-Hochberg: strict when every task is at chance, and no harder on a task among good ones.
    ranked = np.sort(p_values)
    passing = ranked[ranked <= ALPHA * np.arange(1, len(ranked) + 1) / len(ranked)]
    above_chance = p_values <= passing.max(initial=-1)
    return [
        _calibration(own, len(samples)) if above or rate is None else _at_chance(sample, rate)
        for sample, own, rate, above in zip(samples, bins, baselines, above_chance, strict=True)
    ]


def _at_chance(sample: Sample, rate: float) -> Verdict:
    return Verdict(
        CHANCE,
        f"No better than chance or the commonest label, as far as {len(sample):,} questions show (accuracy "
        f"{sample.correct.mean():.0%} against {rate:.0%}): {CHANCE_CAVEAT}.",
    )


def _calibration(bins: Bins, tasks: int) -> Verdict:
    level = ALPHA / (2 * tasks)  # Bonferroni, over two tests for each task
    null = calibrated_null(bins, max(NULL_DRAWS, min(int(10 / level), 400_000)))
    gaps = (bins.accuracy - bins.confidence) * bins.weights
    sure, right = bins.confidence @ bins.weights, bins.accuracy @ bins.weights
    rates = f"{sure:.1%} sure on average, and right {right:.1%} of the time"
    noise = f"ECE is {bins.ece:.3f}, where noise alone gives {null.floor:.3f}"
    minor_side = (bins.ece - abs(gaps.sum())) / 2
    if null.p_gap <= level or (null.p_ece <= level and minor_side < null.floor / 4):
        label = UNDER if gaps.sum() > 0 else OVER
        return Verdict(label, f"{label.capitalize()}: {rates}.")
    if null.p_ece <= level:
        return Verdict(
            BOTH, f"{BOTH.capitalize()}: too sure at some confidences and too timid at others; {noise}."
        )
    return Verdict(CALIBRATED, f"{CALIBRATED.capitalize()} on {bins.counts.sum():,} questions: {noise}.")
