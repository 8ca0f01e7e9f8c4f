"""The one procedure that fits a calibrator and its rules, for a single model and for a cascade alike."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llmcal.calibration.grouping import FEWEST_IN_A_GROUP, Grouping, grouping_for
from llmcal.calibration.methods import (
    NORMALIZATIONS,
    Step,
    Temperature,
    apply_all,
    normalised,
    options_of,
    temperature_notes,
)
from llmcal.calibration.recipes import AUTO, Auto, Fitter, Method, default_method, method_for, simplest_method
from llmcal.calibration.samples import labelled
from llmcal.errors import LlmcalError, warn
from llmcal.record.health import inspect
from llmcal.record.joining import refuse_other_label_lists
from llmcal.record.scores import Kind, Scores, rows_by
from llmcal.risk.calibrator import Calibrator, fingerprints
from llmcal.risk.evidence import Evidence, answer_sets, shortfall
from llmcal.risk.guarantees import Guarantee, MaxError
from llmcal.risk.pool import Pool, refuse_first_part
from llmcal.risk.rare_labels import label_guarantees, refuse_neglect, uneven
from llmcal.risk.rules import Costs, Fit
from llmcal.risk.splits import Plan, Split, split_labels
from llmcal.settings import DecisionFlags, FitSettings, IncludedTemperature, NormalizeFlag, changed
from llmcal.stats import monitoring
from llmcal.stats.batch import MIN_QUESTIONS, SLICE, TASK, Batch, OptionBatch, Positions, numbered, once_each
from llmcal.stats.metrics import headline
from llmcal.stats.temperature import Likelihood, both_fits

FEW_ALIKE = 0.1  # up to this share of near-duplicates, as ordinary traffic has, needs no note
SAMPLE_KEYS = 100
RARE = 0.02  # the share of the rows that may have one confidence


def fit_calibrator(pool: Pool, settings: FitSettings, guarantees: Sequence[Guarantee]) -> Calibrator:
    """Fits one model's scores: pooled, or each task or group apart."""
    settings = with_method(settings, pool)
    batch = labelled(pool.scores, pool.sampling_temperature).pooled
    if by := _grouping(pool, batch, settings):
        pool = replace(pool, scores=by.attach(pool.scores))
        batch = replace(batch, features=batch.features | {SLICE: pool.scores.features[SLICE][batch.rows]})
    scores, fitter = pool.scores, Fitter(batch)
    warn_of_health(scores)
    if by or not settings["per_task"]:
        refuse_other_label_lists(scores)
    pooled, fits, prompts = None, {}, scores.prompts
    if settings["per_task"]:
        fits = _fit_each(pool, fitter, by, settings, guarantees)
        prompts = prompts if by else {task: prompts[task] for task in fits}
    else:
        pooled, _ = fit_pool(pool, settings, guarantees, fitter=fitter)
        if by and not pooled.own_temperatures.keys() & by.groups:
            alike = isinstance(pooled.steps[-1], Temperature)
            cause = "they do not clearly differ" if alike else "another method does better"
            warn(f"no group of {by.column} gets its own T, as {cause}. --per-task gives each its own fit")
    method, normalize = settings["method"] or AUTO, settings["normalize"]
    return Calibrator(method, normalize, scores.kind, pooled, fits, scores.run, prompts, by=by)


def _grouping(pool: Pool, batch: Batch, settings: FitSettings) -> Grouping | None:
    """The groups of --by. Tasks need none, as each has its own T anyway."""
    if not settings["by"] or (by := grouping_for(settings["by"], pool.scores, batch)).source == "task":
        return None
    if len(by.groups) < 2:
        raise LlmcalError(
            f"--by {by.column} needs two groups or more, each with {FEWEST_IN_A_GROUP} labelled questions"
        )
    has_temperature = settings["method"] in (Temperature.method, AUTO) and pool.scores.kind is Kind.OPTIONS
    if not has_temperature and not settings["per_task"]:
        raise LlmcalError("this calibrator has no T to give each group. Add --per-task, to fit each apart")
    return by


def _fit_each(
    pool: Pool, whole: Fitter, by: Grouping | None, settings: FitSettings, guarantees: Sequence[Guarantee]
) -> dict[str, Fit]:
    """A fit for each group, or else for each task that has labels."""
    rows = rows_by(pool.scores.features[SLICE]) if by else pool.scores.task_rows()
    names = by.groups if by else numbered(whole.batch.features[TASK])[0]
    fits = {}
    for name in names:
        part, fitter = pool.take(rows[name]), None
        try:
            if len(names) > 1:
                # A part keeps the folds of the whole, so that the labels that it holds out never shape its T.
                batch = labelled(part.scores, part.sampling_temperature).pooled
                folds = whole.batch.at_rows(rows[name][batch.rows]).folds
                fitter = Fitter(replace(batch, folds=folds), whole)
            fits[name], _ = fit_pool(part, settings, guarantees, f"{name}: ", fitter=fitter)
        except LlmcalError as error:
            error.args = (f"{name}: {error}",)
            raise
    if by and len({str(fit.option_names) for fit in fits.values()}) > 1:
        raise LlmcalError(f"the groups of {by.column} differ in their options: leave out --by")
    return fits


def fit_pool(
    pool: Pool,
    settings: FitSettings,
    guarantees: Sequence[Guarantee],
    heading: str = "",
    fallback_wrong: np.ndarray | None = None,
    fitter: Fitter | None = None,
) -> tuple[Fit, Evidence | None]:
    """Makes one fit, and warns of its notes under the `heading`. Also returns what tested its threshold."""
    scores, coverage = pool.scores, settings["coverage"]
    if scores.kind is Kind.CONFIDENCE and coverage:
        raise LlmcalError(
            "with only confidence and correct, use --method platt or isotonic, and no --coverage"
        )
    fitter = fitter or Fitter(labelled(scores, pool.sampling_temperature).pooled)
    method = method_for(settings["method"] or AUTO, settings["normalize"], settings["guard"])
    recalls = settings["min_recall"] or {}
    guarantees = [*guarantees, *label_guarantees(pool, recalls, settings["min_precision"] or {})]
    _check_sample(pool, settings, guarantees, method.learns_ranking(fitter.batch))
    rejects = False if pool.surest_for else settings["reject_unfamiliar"]
    plan = Plan(bool(guarantees), bool(coverage), rejects, settings["guarantee"], bool(costs_of(settings)))
    split = split_labels(fitter, method, plan)
    if guarantees or coverage:
        refuse_first_part(scores)
        pool.require_mass(split.steps)
    notes = pool.notes() + _notes_on_rows(split, pool)
    if isinstance(last := split.steps[-1], Temperature) and fallback_wrong is None and not fitter.whole:
        likelihood = Likelihood.of(options_of(normalised(split.steps, split.fitting)))
        notes += temperature_notes(both_fits(likelihood, last.calibration_temperature))

    evidence, abstention, sheet = None, None, None
    if guarantees:
        evidence = Evidence(split, pool, fallback_wrong)
        abstention = evidence.abstention(guarantees, settings["delta"])
        sheet = evidence.anytime_valid_sheet(guarantees)
        if abstention.is_certified:
            notes += uneven(evidence, abstention)
        else:
            notes.append(shortfall(evidence, abstention, method))
    conformal = answer_sets(split, pool, coverage) if coverage else None
    is_guaranteed = conformal or (abstention and abstention.is_certified)
    if is_guaranteed and fallback_wrong is None and not pool.surest_for:
        refuse_neglect(evidence or Evidence(split, pool), abstention, conformal, recalls, settings["delta"])
    if conformal and not conformal.threshold:
        notes.append(
            f"{conformal.n} held-out questions are too few for that coverage: every set holds every option"
        )
    if pool.labels.on_sheet.any() and abstention and not sheet and not split.allows_refits:
        notes.append(
            "this guarantee is valid at one look only. If you label more and fit again until it passes, "
            "divide --delta by the number of fits"
        )
    for note in notes:
        warn(heading + note)

    fit = Fit(
        steps=split.steps,
        n=len(split.batch),
        n_fitted=len(split.fitting),
        out_of_sample=None if pool.surest_for else _out_of_sample(split, settings["normalize"]),
        notes=notes,
        costs=costs_of(settings),
        abstention=abstention,
        conformal=conformal,
        option_names=scores.option_names,
        guarantee=split.validation,
        familiarity=split.familiarity,
        sheet=sheet.design if sheet else None,
        plain_temperature=_plain_temperature(split, method),
        sample_keys=sample_keys(split.steps, split.batch, scores),
    )
    return replace(fit, seen=_reference(fit, split, pool)), evidence


def with_method(settings: FitSettings, pool: Pool) -> FitSettings:
    """Fills in the default method. The surest rows can test only the ranking by the raw scores."""
    default = simplest_method(pool.batch) if pool.surest_for else default_method(pool.batch)
    return {**settings, "method": settings["method"] or default}


def warn_of_health(scores: Scores, heading: str = "") -> None:
    for task, part in scores.by_task().items():
        for warning in inspect(part).warnings:
            warn(f"{heading}{task}: {warning}")


def costs_of(settings: FitSettings) -> Costs | None:
    wrong, abstain = settings["cost_wrong"], settings["cost_abstain"]
    if wrong is None and abstain is None:
        return None
    if wrong is None or abstain is None or not (0 < wrong < np.inf and 0 <= abstain < np.inf):
        raise LlmcalError("give both --cost-wrong, above 0, and --cost-abstain, 0 or more")
    return Costs(wrong, abstain)


def _check_sample(
    pool: Pool, settings: FitSettings, guarantees: Sequence[Guarantee], learns_ranking: bool
) -> None:
    """A guarantee about a pool needs rows that were drawn from it at random, or for that very guarantee."""
    if target := pool.surest_for:
        others = set(changed(settings, DecisionFlags, NormalizeFlag, IncludedTemperature))
        others -= {"max_error", "delta", "guarantee"}
        if not settings["reject_unfamiliar"]:
            others.discard("reject_unfamiliar")
        is_split = settings["per_task"] or settings["by"]
        if list(guarantees) != [MaxError(target)] or others or learns_ranking or is_split:
            raise LlmcalError(
                f"these rows were chosen for --max-error {target:g}, and are no random sample. They serve "
                "that guarantee alone, with --method temperature, platt or isotonic. For anything else, draw "
                "a random sheet"
            )
    elif (guarantees or settings["coverage"]) and pool.bias:
        raise LlmcalError(
            f"the labelled rows are no random sample of the others ({pool.bias}), so nothing can be "
            "guaranteed for those. Draw the rows to label with `llmcal label`"
        )


def _notes_on_rows(split: Split, pool: Pool) -> list[str]:
    batch, notes = split.batch, []
    if len(split.fitting) < MIN_QUESTIONS:
        notes.append(f"only {len(split.fitting)} questions fit the calibrator, so it is rough")
    repeats = int((~batch.once).sum())
    if repeats > (FEW_ALIKE * len(batch) if "group" in pool.scores.features else 0):
        notes.append(
            f"{repeats:,} row(s) repeat another's question, or nearly. They may be copies or real traffic, "
            "so a guarantee must hold both over every row and with each question counted once"
        )
    one_label = len(batch) > 1 and len(set(batch.labels)) == 1
    if isinstance(batch, OptionBatch) and batch.positions is not Positions.NOTHING and one_label:
        notes.append(
            "every question has the same label, so these metrics say nothing of the others. If the file is "
            "sorted by label, score it with --subset in place of --limit"
        )
    if pool.bias:
        notes.append(
            f"the labelled rows are no random sample ({pool.bias}), so the metrics describe them alone"
        )
    if split.familiarity and not split.familiarity.centre:
        notes.append("without hidden states, --reject-unfamiliar has only a floor on confidence to go by")
    return notes


def _out_of_sample(split: Split, normalize: str) -> dict[str, dict[str, float]] | None:
    if not split.judged:
        return None
    before = apply_all(NORMALIZATIONS[normalize], split.batch.at_rows(split.judged.rows))
    return {"before": headline(before), "after": headline(split.judged)}


def _plain_temperature(split: Split, method: Method) -> float | None:
    """The options' T, where `auto` chose something else."""
    is_plain = len(split.steps) == 1 and isinstance(split.steps[0], Temperature)
    if is_plain or not isinstance(split.batch, OptionBatch):
        return None
    if not isinstance(method, Auto) or method.normalize != "none":
        return None
    return Temperature.fit(split.batch, method.guard).calibration_temperature


def sample_keys(steps: list[Step], batch: Batch, scores: Scores) -> list[str]:
    """Fingerprints of a few questions. Without text, only a rare confidence tells a row apart."""
    rows, confidence = batch.rows, np.zeros(0)
    if scores.questions is None:
        confidence = apply_all(steps, batch).confidence
        _, level, counts = np.unique(confidence.round(6), return_inverse=True, return_counts=True)
        is_rare = counts[level] <= RARE * len(rows)
        rows, confidence = rows[is_rare], confidence[is_rare]
    questions = None if scores.questions is None else scores.questions[rows]
    return sorted(fingerprints(scores.ids[rows], questions, confidence))[:SAMPLE_KEYS]


def _reference(fit: Fit, split: Split, pool: Pool) -> monitoring.Reference:
    """The distribution that `check` holds new traffic against. Every row counts, as it does in a log."""
    calibrated: Batch = split.typical
    raw, distinct = split.batch.at_rows(calibrated.rows), int(calibrated.once.sum())
    share_answered = len(split.batch) / int(pool.labels.known.sum())
    if not pool.labels.known.all() and (not split.learns_ranking or pool.bias):
        # The whole pool shows the traffic, however its labelled rows were picked.
        raw, calibrated = pool.batch, apply_all(split.steps, pool.batch)
        distinct = int(once_each(pool.labels.groups[raw.rows]).sum())
        share_answered = len(raw) / len(pool.scores)
    abstain = replace(fit, option_names=pool.class_names).abstains(raw, calibrated)
    abstained = None
    if abstain is not None:
        # A question looks familiar to a fit that saw it, so the verdict of the other folds counts too.
        abstain = abstain | np.isin(raw.rows, split.rejected_rows)
        abstained = 1 - (1 - float(abstain.mean())) * share_answered
    answers = calibrated.answers if isinstance(calibrated, OptionBatch) else None
    return monitoring.reference(
        calibrated.confidence, answers, calibrated.values.shape[-1], abstained, distinct
    )
