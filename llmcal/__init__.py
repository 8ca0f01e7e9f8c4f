"""Measure and correct how well a language model's confidence matches its accuracy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llmcal.errors import LlmcalError as LlmcalError
from llmcal.errors import LlmcalWarning as LlmcalWarning

if TYPE_CHECKING:
    from llmcal.api.check import check as check
    from llmcal.api.fit import fit as fit
    from llmcal.api.label import label as label
    from llmcal.api.reports import compare as compare
    from llmcal.api.reports import evaluate as evaluate
    from llmcal.api.reports import sweep as sweep
    from llmcal.data.sources import load_scores as load_scores
    from llmcal.record.scores import Scores as Scores
    from llmcal.report.report import Report as Report
    from llmcal.report.report import load_report as load_report
    from llmcal.risk.calibrator import Calibrator as Calibrator
    from llmcal.risk.guarantees import Guarantee as Guarantee
    from llmcal.risk.stored import load_calibrator as load_calibrator
    from llmcal.scoring.preview import preview as preview
    from llmcal.scoring.run import score as score
    from llmcal.serving.predict import predict as predict
    from llmcal.serving.predictor import Predictor as Predictor
    from llmcal.serving.serve import serve as serve

# Each name is imported from its home on first use, which keeps `llmcal --help` instant.
_HOMES = {
    "Calibrator": "risk.calibrator",
    "Guarantee": "risk.guarantees",
    "Predictor": "serving.predictor",
    "Report": "report.report",
    "Scores": "record.scores",
    "check": "api.check",
    "compare": "api.reports",
    "evaluate": "api.reports",
    "fit": "api.fit",
    "label": "api.label",
    "load_calibrator": "risk.stored",
    "load_report": "report.report",
    "load_scores": "data.sources",
    "predict": "serving.predict",
    "preview": "scoring.preview",
    "score": "scoring.run",
    "serve": "serving.serve",
    "sweep": "api.reports",
}
__all__ = sorted([*_HOMES, "LlmcalError", "LlmcalWarning"])


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llmcal' has no attribute {name!r}")
    return getattr(import_module(f"llmcal.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
