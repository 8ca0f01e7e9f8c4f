"""Measure and correct how well a language model's confidence matches its accuracy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llmcal.errors import LlmcalError, LlmcalWarning

if TYPE_CHECKING:
    from llmcal.calibration.calibrator import Calibrator, load_calibrator
    from llmcal.calibration.fitting import fit
    from llmcal.calibration.predictor import Predictor
    from llmcal.evaluation.compare import compare
    from llmcal.importers.sources import load_scores
    from llmcal.record.scores import Scores
    from llmcal.report.report import Report, evaluate, load_report
    from llmcal.scoring.run import score

__all__ = [
    "Calibrator",
    "LlmcalError",
    "LlmcalWarning",
    "Predictor",
    "Report",
    "Scores",
    "compare",
    "evaluate",
    "fit",
    "load_calibrator",
    "load_report",
    "load_scores",
    "score",
]

# Each name is imported on first use, which keeps `llmcal --help` instant.
_HOMES = {
    "calibration.calibrator": ("Calibrator", "load_calibrator"),
    "scoring.run": ("score",),
    "evaluation.compare": ("compare",),
    "calibration.fitting": ("fit",),
    "importers.sources": ("load_scores",),
    "calibration.predictor": ("Predictor",),
    "report.report": ("Report", "evaluate", "load_report"),
    "record.scores": ("Scores",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"llmcal.{module}"), name)
    raise AttributeError(f"module 'llmcal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
