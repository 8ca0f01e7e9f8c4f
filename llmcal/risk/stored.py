"""Read a calibrator from its file, of any version, and refuse one that was edited into nonsense."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import ConfigDict, ValidationError, create_model

from llmcal.calibration.methods import NORMALIZATIONS, LessPrior, PerCharacter, Step
from llmcal.calibration.recipes import AUTO, STEPS, method_names
from llmcal.errors import LlmcalError, first_line, require_choice
from llmcal.keywords import public
from llmcal.record import migrations
from llmcal.record.files import PathLike, read_versioned_json
from llmcal.record.folder import check_prompt
from llmcal.risk.calibrator import FORMAT_VERSION, Calibrator
from llmcal.risk.guarantees import Guarantee, kinds
from llmcal.risk.rules import Fit

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)


@public
def load_calibrator(path: PathLike) -> Calibrator:
    """Read a calibrator that this or any earlier release stored.

    Parameters
    ----------
    path : path
        The JSON file that `fit` wrote.

    Examples
    --------
    >>> calibrator = llmcal.load_calibrator("calibrator.json")
    """
    content = read_versioned_json(path, FORMAT_VERSION)
    if "method" not in content:
        raise LlmcalError(f"{path} is not a calibrator: `llmcal fit` makes one")
    try:
        return _from_json(content)
    except ValidationError as error:
        fault = error.errors()[0]
        problem = "is an unknown key" if fault["type"] == "unexpected_keyword_argument" else fault["msg"]
        cause = f"{'.'.join(map(str, fault['loc'][1:]))}: {problem}"
    except KeyError as error:
        cause = f"it lacks {error}"
    except (ValueError, TypeError, AttributeError) as error:
        cause = first_line(error)
    raise LlmcalError(f"{path} is not a sound calibrator: {cause}")


def _from_json(content: dict[str, Any]) -> Calibrator:
    stated_temperature = content.pop("calibration_temperature", None)
    require_choice("method", content["method"], [*method_names(), AUTO])
    require_choice("normalize", content["normalize"], NORMALIZATIONS)
    parsed = _parsed(Calibrator, migrations.calibrator(content))
    fallback = parsed.fallback and replace(parsed.fallback, calibrator=_from_json(parsed.fallback.calibrator))
    tasks = {task: _with_types(fit) for task, fit in parsed.tasks.items()}
    pooled = parsed.pooled and _with_types(parsed.pooled)
    calibrator = replace(parsed, pooled=pooled, tasks=tasks, fallback=fallback)
    for prompt in calibrator.prompts_for(None):
        check_prompt(prompt)
    if not calibrator.prompts or bool(pooled) == bool(tasks):
        raise ValueError("it must hold one pooled fit, or one for each task")
    if len({(fit.can_abstain, bool(fit.conformal)) for fit in calibrator.fits}) > 1:
        raise ValueError("only some of its tasks have a rule")
    if fallback and not all(fit.abstention for fit in calibrator.fits):
        raise ValueError("it has a fallback, and no rule for deferring")
    if stated_temperature != calibrator.calibration_temperature:
        raise ValueError("calibration_temperature differs from the one among its steps")
    return calibrator


def as_calibrator(calibrator: Calibrator | PathLike) -> Calibrator:
    if not isinstance(calibrator, Calibrator | str | os.PathLike):
        raise LlmcalError(f"give a Calibrator or its file first, not a {type(calibrator).__name__}")
    return calibrator if isinstance(calibrator, Calibrator) else load_calibrator(calibrator)


def _parsed(kind: type, content: Any) -> Any:
    """A dataclass takes its strictness from the model that holds it."""
    holder = create_model("Stored", __config__=STRICT, content=(kind, ...))
    return holder(content=content).content  # type: ignore[attr-defined]


def _with_types(fit: Fit) -> Fit:
    """Turns the stored steps and guarantees into objects of their classes."""
    steps = [_step(stored) for stored in fit.steps]
    if not steps:
        raise LlmcalError("a fit has no steps")
    _check_metrics(fit)
    if (biases := getattr(steps[-1], "biases", None)) and fit.option_names:
        options = len(biases) - getattr(steps[-1], "extra_classes", 0)
        if options != len(fit.option_names):
            raise LlmcalError(f"it has {len(fit.option_names)} option names for {options} options")
    rule = fit.abstention
    if rule:
        rule = replace(rule, guarantees=[_guarantee(stored) for stored in rule.guarantees])
    if rule and rule.is_certified and len(rule.cuts) != len(rule.about_labels):
        raise LlmcalError("abstention.cuts must have one cut for each guarantee about a label")
    return replace(fit, steps=steps, abstention=rule)


def _step(stored: dict[str, Any]) -> Step:
    step_types: list[type[Step]] = [PerCharacter, LessPrior, *STEPS]
    fields, known = dict(stored), {kind.name: kind for kind in step_types}
    require_choice("a step", name := fields.pop("step"), known)
    return _parsed(known[name], fields)


def _guarantee(stored: dict[str, Any]) -> Guarantee:
    fields = dict(stored)
    if (name := fields.pop("kind")) not in kinds():
        raise LlmcalError(f"it has a guarantee of the kind {name}: import the class that defines that first")
    return _parsed(kinds()[name], fields)


def _check_metrics(fit: Fit) -> None:
    if fit.n_fitted > fit.n:
        raise LlmcalError("n_fitted is more than n")
    for stage in ("before", "after") if fit.out_of_sample is not None else ():
        for name, most in {"accuracy": 1, "confidence": 1, "ece": 1, "brier": 2, "nll": np.inf}.items():
            if not 0 <= (value := (fit.out_of_sample or {})[stage][name]) <= most:
                raise LlmcalError(f"out_of_sample.{stage}.{name} cannot be {value}")
    if fit.seen and fit.seen.answers and fit.option_names and len(fit.seen.answers) != len(fit.option_names):
        raise LlmcalError("seen.answers must have one share for each option")
