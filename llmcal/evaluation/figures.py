"""One task's figures, with their intervals, as they stand in report.json."""

from typing import Any

import numpy as np

from llmcal.calibration.methods import METHODS, Temperature, cross_fit
from llmcal.stats import metrics
from llmcal.stats.batch import MIN_QUESTIONS, Sample
from llmcal.stats.intervals import auroc_interval, calibrated_null, ece_interval, mean_interval, wilson
from llmcal.stats.temperature import Likelihood, explained_fit, temperature_interval

HISTOGRAM_BINS = 20


def can_fit(sample: Sample) -> bool:
    return len(sample) >= MIN_QUESTIONS and len(np.unique(sample.folds)) > 1


def scaled_out_of_sample(sample: Sample) -> Sample | None:
    return cross_fit(Temperature, sample) if can_fit(sample) and not sample.top_only else None


def summarise(sample: Sample, after: Sample | None, bins: int, binning: str) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "n": len(sample),
        "accuracy": float(sample.correct.mean()),
        "accuracy_interval": wilson(sample.correct.sum(), len(sample)).tolist(),
        "outcome": "right against wrong" if sample.top_only else "every option",
        "calibration_temperature": None,
        "before": figures(sample, bins, binning),
        "after": None,
        "gain": None,
        "notes": [],
    }
    if after is not None:
        likelihood = Likelihood(sample)
        fit = explained_fit(likelihood, guard=True)
        summary |= {
            "calibration_temperature": fit.value,
            "calibration_temperature_interval": temperature_interval(likelihood, fit.plain, fit.value),
            "unguarded_calibration_temperature": fit.plain,
            "guard_acted": fit.guard_acted,
            "after": figures(after, bins, binning),
            "gain": gain(sample, after),
            "notes": fit.notes,
        }
    summary["calibrators"] = _calibrators(sample, after, bins, binning) if can_fit(sample) else {}
    return summary


def figures(sample: Sample, bins: int, binning: str) -> dict[str, Any]:
    own = metrics.binned(sample.confidence, sample.correct, bins, binning)
    placements = metrics.auroc_placements(sample)
    coverage, risk = metrics.risk_coverage(sample)
    histogram = np.bincount(metrics.bin_indexes(sample.confidence, HISTOGRAM_BINS), minlength=HISTOGRAM_BINS)
    point = metrics.headline(sample, bins, binning)
    return {
        **{name: point[name] for name in ("ece", "nll", "brier", "confidence")},
        "auroc": float(placements[0].mean()) if placements else None,
        "ece_floor": calibrated_null(own).floor,
        "smooth_ece": metrics.smooth_ece(sample.confidence, sample.correct),
        "intervals": {
            "ece": ece_interval(own),
            "nll": mean_interval(metrics.log_losses(sample), 0),
            "brier": mean_interval(metrics.brier_scores(sample), 0, 2),
            "confidence": mean_interval(sample.confidence, 0, 1),
            "auroc": auroc_interval(*placements) if placements else None,
        },
        "bins": {
            "count": own.counts.tolist(),
            "confidence": own.confidence.round(5).tolist(),
            "accuracy": own.accuracy.round(5).tolist(),
        },
        "histogram": histogram.tolist(),
        "risk_coverage": {"coverage": coverage.round(4).tolist(), "risk": risk.round(4).tolist()},
    }


def gain(before: Sample, after: Sample) -> dict[str, Any]:
    """How much calibration lowers each loss, paired by question."""
    gains: dict[str, Any] = {"intervals": {}}
    for name, losses in (("nll", metrics.log_losses), ("brier", metrics.brier_scores)):
        differences = losses(before) - losses(after)
        # Pairing alone misses the noise of the fit, which moves a mean loss by about 1 / n.
        gains["intervals"][name] = mean_interval(differences, extra_variance=len(before) ** -2.0)
        gains[name] = float(differences.mean())
    return gains


def _calibrators(sample: Sample, scaled: Sample | None, bins: int, binning: str) -> dict[str, Any]:
    compared = {}
    for name, method in METHODS.items():
        if not (sample.top_only and method.needs_all_options):
            after = scaled if method is Temperature and scaled else cross_fit(method, sample)
            compared[name] = {
                **metrics.headline(after, bins, binning),
                "changes_answer": method.changes_answer,
                "gain": gain(sample, after),
            }
    return compared
