"""`fit`: from labelled scores, or their files, to a calibrator."""

from collections.abc import Sequence
from typing import Any, Unpack

from llmcal.calibration.recipes import AUTO, method_names
from llmcal.data.reading import as_sources
from llmcal.data.sources import Source, fallback_answers, labelled_scores, paths_among, pooled_scores
from llmcal.errors import LlmcalError, require_choice
from llmcal.keywords import public
from llmcal.record.files import PathLike, check_output
from llmcal.report.next_steps import Step, arguments
from llmcal.risk.calibrator import CALIBRATOR, Calibrator
from llmcal.risk.cascade import fit_cascade
from llmcal.risk.fitting import costs_of, fit_calibrator
from llmcal.risk.guarantees import Agreement, Guarantee, MaxError
from llmcal.risk.pool import Pool
from llmcal.risk.rare_labels import NeglectError
from llmcal.settings import FitSettings, changed


@public
def fit(
    scores: Source | Sequence[Source],
    *,
    fallback: Source | None = None,
    out: PathLike | None = None,
    guarantees: Sequence[Guarantee] = (),
    **settings: Unpack[FitSettings],
) -> Calibrator:
    """Fit a calibrator on labelled scores, with any rule for abstaining or for answer sets.

    Parameters
    ----------
    scores : Scores, path or DataFrame, or a list of them
        One model's scores. Several sources are pooled.
    fallback : Scores, path or DataFrame, optional
        A second model's scores of the same questions. The calibrator is then a cascade.
    out : path, optional
        The JSON file to write. Nothing is written where the calibrator `answers_nothing`.
    guarantees : list of Guarantee
        Guarantees of your own kinds. One threshold is certified for them and any `max_error` together.

    Examples
    --------
    >>> calibrator = llmcal.fit("runs/smol", max_error=0.1, out="calibrator.json")
    """
    require_choice("method", settings["method"] or AUTO, [*method_names(), AUTO])
    wanted = _guarantees(settings, guarantees)
    if costs_of(settings) and (wanted or settings["min_recall"] or settings["min_precision"]):
        raise LlmcalError("costs and a guarantee each set the threshold for abstaining: give one of them")
    sources = as_sources(scores)
    if out:
        check_output(out, CALIBRATOR, [sources, fallback, settings["answer_key"]])
    if fallback is None and settings["agreement"]:
        raise LlmcalError("--agreement is with a second model: give its scores with --fallback")
    if fallback is None:
        pool = Pool.join(
            pooled_scores(sources, settings), settings["normalize"], settings["sampling_temperature"]
        )
        try:
            calibrator = fit_calibrator(pool, settings, wanted)
        except NeglectError as error:
            raise LlmcalError(f"{error}. {_two_ways_on(error.recalls, sources, out, settings)}") from error
    elif len(sources) > 1:
        raise LlmcalError(
            "--fallback pairs two models' answers to the same questions: give one source of each"
        )
    else:
        primary = labelled_scores(sources[0], settings, needs_labels=False)
        calibrator = fit_cascade(primary, fallback_answers(fallback, settings), settings, wanted)
    if out and not calibrator.answers_nothing:
        calibrator.save(out)
    return calibrator


def _guarantees(settings: FitSettings, own: Sequence[Guarantee]) -> list[Guarantee]:
    if not isinstance(own, list | tuple) or not all(isinstance(one, Guarantee) for one in own):
        raise LlmcalError("guarantees must be a list of llmcal.Guarantee objects")
    for one in own:
        if not (hasattr(one, "name") and hasattr(one, "subject") and 0 < one.bound < 1):
            raise LlmcalError(f"{type(one).__name__} needs a name, a subject, and a bound between 0 and 1")
    found: list[Guarantee] = []
    if settings["max_error"]:
        found.append(MaxError(settings["max_error"]))
    if settings["agreement"]:
        found.append(Agreement(round(1 - settings["agreement"], 12)))
    return [*found, *own]


def _two_ways_on(
    recalls: dict[str, float], sources: list[Any], out: PathLike | None, settings: FitSettings
) -> str:
    """The same command with those labels protected, and with their loss accepted."""

    def command(added: dict[str, float]) -> str:
        given = changed(settings, FitSettings) | {"min_recall": (settings["min_recall"] or {}) | added}
        words = arguments(paths_among(sources) or ["SOURCE"], given | {"out": out or "calibrator.json"})
        return Step("", "fit", words).command

    return (
        f"To catch them, and leave more rows to people:\n  {command(recalls)}\n"
        f"To accept that loss:\n  {command(dict.fromkeys(recalls, 0))}"
    )
