"""A cascade: a primary model answers what it is sure of, and defers the rest to a fallback model."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llmcal.calibration.methods import NORMALIZATIONS, Platt, Step, Temperature
from llmcal.calibration.recipes import AUTO, Fitter, Method, Recipe, method_for, simplest_method
from llmcal.calibration.samples import labelled
from llmcal.data.keys import LabelColumn
from llmcal.data.marking import AS_TEXT, Grader, option_texts, with_labels
from llmcal.errors import LlmcalError, first_few, flag, warn
from llmcal.record.answers import NO_ANSWER, Answers
from llmcal.record.features import Truth
from llmcal.record.joining import are_misaligned, same_questions
from llmcal.record.labels import Labels
from llmcal.record.scores import Kind, Scores
from llmcal.risk.calibrator import Calibrator, Fallback
from llmcal.risk.evidence import Evidence
from llmcal.risk.fitting import fit_pool, sample_keys, warn_of_health, with_method
from llmcal.risk.guarantees import Agreement, Guarantee
from llmcal.risk.pool import Pool, refuse_first_part
from llmcal.risk.rules import Fit
from llmcal.settings import FitSettings
from llmcal.stats.batch import MIN_QUESTIONS


def fit_cascade(
    primary: Scores, fallback: Scores, settings: FitSettings, guarantees: Sequence[Guarantee]
) -> Calibrator:
    """An ordinary fit of the primary model, in which the rows that it defers get the fallback's answer."""
    _check_cascade(primary, fallback, settings, guarantees)
    by_agreement = isinstance(guarantees[0], Agreement)
    fallback = partners(primary, fallback)
    reading = settings["normalize"], settings["sampling_temperature"]
    own = Pool.join(_with_labels_of(primary, fallback), *reading)
    other = Pool.join(_with_labels_of(fallback, primary))
    if any(pool.bias or pool.labels.skipped.any() or pool.surest_for for pool in (own, other)):
        raise LlmcalError(
            "a cascade takes labels only of random rows, with none skipped: give others, or none"
        )
    if not by_agreement and not (own.labels.known & other.labels.known).any():
        raise LlmcalError(
            "--max-error needs labels for both models' answers. Without labels, use --agreement"
        )
    method = with_method(settings, own)["method"] or AUTO
    if method == Temperature.method:  # a bare confidence has no T
        method = simplest_method(own.batch)
    settings = {**settings, "method": method}
    warn_of_health(primary)
    warn_of_health(fallback, "the fallback model, on ")
    if unanswered := int((~fallback.answered).sum()):
        cost = "Keeping one counts as a disagreement" if by_agreement else "Deferring one counts as an error"
        warn(f"the fallback model gave no answer to {unanswered:,} of the questions. {cost}")

    if by_agreement:
        graded, fallback_wrong = _graded_by(primary, fallback), np.zeros(len(primary), bool)
    else:
        graded, fallback_wrong = own.labels.without(~other.labels.known).beside(own.scores), other.wrong
    fit, evidence = fit_pool(Pool.join(graded, *reading), settings, guarantees, fallback_wrong=fallback_wrong)
    assert evidence
    # The answers that go out are two models', so the primary's own metrics describe nothing.
    fit = replace(fit, out_of_sample=None, by_labels=not by_agreement, plain_temperature=None)
    if by_agreement and not evidence.split.learns_ranking:
        # These steps learnt the chance of agreeing. The raw scores decide, so better ones can replace them.
        plain = _calibration(own, method_for(method, settings["normalize"], settings["guard"]))
        fit = replace(fit, steps=plain.steps, n_fitted=plain.n_fitted, by_labels=plain.by_labels)
        fit = replace(fit, sample_keys=sample_keys(fit.steps, evidence.split.batch, primary))

    recipe = Recipe(simplest_method(other.batch), guard=settings["guard"])
    theirs = Calibrator(
        recipe.method, "none", fallback.kind, _calibration(other, recipe), {}, fallback.run, fallback.prompts
    )
    deferred_to = Fallback(theirs, settings["agreement"], _accuracy(fit, evidence, own, other))
    normalize = settings["normalize"]
    return Calibrator(method, normalize, primary.kind, fit, {}, primary.run, primary.prompts, deferred_to)


def _check_cascade(
    primary: Scores, fallback: Scores, settings: FitSettings, guarantees: Sequence[Guarantee]
) -> None:
    by_agreement = any(isinstance(one, Agreement) for one in guarantees)
    if not guarantees or (by_agreement and len(guarantees) > 1):
        raise LlmcalError("--fallback takes one guarantee: --agreement A, or with labels --max-error E")
    for name in ("per_task", "by", "coverage", "cost_wrong", "min_recall", "min_precision"):
        if settings.get(name):
            raise LlmcalError(
                f"a cascade has one rule for all tasks, and answers everything: leave out {flag(name)}"
            )
    refuse_first_part(primary)
    refuse_first_part(fallback)
    if len(primary) != len(fallback):
        raise LlmcalError(
            f"the two models must answer the same questions, and there are {len(primary):,} against "
            f"{len(fallback):,}"
        )


def _calibration(pool: Pool, method: Method) -> Fit:
    """Calibrates one model's confidence if there are labels enough, and else leaves it as it is."""
    scores = pool.scores
    if np.sum(scores.answered & pool.labels.is_option) < MIN_QUESTIONS:
        unchanged: Step = Temperature(1.0) if scores.kind is Kind.OPTIONS else Platt(1.0, 0.0)
        return Fit([*NORMALIZATIONS[pool.normalize], unchanged], len(scores), 0, None, by_labels=False)
    batch = labelled(scores, pool.sampling_temperature).pooled
    return Fit(Fitter(batch).steps(method), len(batch), len(batch), None, option_names=scores.option_names)


def _accuracy(fit: Fit, evidence: Evidence, own: Pool, other: Pool) -> dict[str, float] | None:
    """The accuracy of each model and of the cascade, on those of the tested questions that have labels."""
    rows = evidence.once.rows
    if not (known := (own.labels.known & other.labels.known)[rows]).any():
        return None
    ours = own.labels.take(rows).is_wrong(evidence.once.answers) | ~own.scores.answered[rows]
    theirs = other.wrong[rows]
    both = np.where(evidence.kept(fit.abstention), ours, theirs)
    wrong = {"model": ours, "fallback": theirs, "cascade": both}
    return {name: float(np.mean(~one[known])) for name, one in wrong.items()}


def partners(primary: Scores, fallback: Scores, wanted: np.ndarray | None = None) -> Scores:
    """The fallback model's rows for the primary's `wanted` rows, in their order."""
    refuse_misaligned(primary, fallback)
    rows = np.full(len(primary), -1)
    for _, ours, theirs in same_questions(primary, fallback):
        rows[ours] = theirs
    wanted = np.arange(len(primary)) if wanted is None else wanted
    if len(lacking := wanted[rows[wanted] < 0]):
        raise LlmcalError(
            f"--fallback has no answer to {len(lacking):,} of the questions (ids "
            f"{first_few(primary.ids[lacking])}). Rows are matched by their text, or else by an id column "
            "and their labels: score both models on one file"
        )
    return fallback.take(rows[wanted])


def refuse_misaligned(primary: Scores | Answers, fallback: Scores) -> None:
    has_text = primary.questions is not None and fallback.questions is not None
    if not has_text and are_misaligned(primary.ids, fallback.ids):
        raise LlmcalError(
            f"--fallback has {len(fallback):,} rows for {len(primary):,} questions, and nothing but their "
            "place tells which is which. Give both tables an id column, or a question column"
        )


def answer_texts(scores: Scores) -> list[str]:
    """A model's own answers. One that it did not give is empty."""
    if scores.kind is Kind.OPTIONS:
        texts = _texts_at(scores, scores.logprobs.argmax(axis=1))
    elif "answer" in scores.features:
        texts = list(scores.features["answer"])
    else:
        raise LlmcalError(
            "agreement is about answers, and a table has none: name their column with --prediction-column"
        )
    return [text if text and answered else "" for text, answered in zip(texts, scores.answered, strict=True)]


def with_deferred(
    answers: Answers, rows: np.ndarray, theirs: Answers, their_calibrator: Calibrator
) -> Answers:
    """Puts the fallback model's answers in these rows. Where it has none, the row abstains."""
    merged = answers.take(np.arange(len(answers)))  # a copy
    assert merged.abstain is not None and merged.calibrated is not None
    merged.confidence[rows] = theirs.confidence
    merged.problems[rows] = theirs.problems
    merged.calibrated[rows] = their_calibrator.fits[0].by_labels
    merged.probabilities[rows] = 0
    if merged.kind is Kind.OPTIONS:
        _put_options(merged, rows, theirs)
    else:
        _put_texts(merged, rows, theirs)
    merged.abstain[rows] = np.isnan(merged.confidence[rows])
    return merged


def _put_options(merged: Answers, rows: np.ndarray, theirs: Answers) -> None:
    """The fallback model may list the options in another order, or have written its answer as text."""
    given = [theirs.row(row) for row in range(len(theirs))]
    all_options = option_texts(merged.options, merged.probabilities.shape)
    options = [all_options[row] for row in rows]
    column = LabelColumn.of_answers([one.text for one in given])
    chosen = Labels.plain(Grader(AS_TEXT, takes_unknown=True).right_options(column, options))
    merged.answers[rows] = np.where(chosen.is_option, chosen.truth, NO_ANSWER)
    merged.confidence[rows[~chosen.is_option]] = np.nan
    merged.problems[rows[chosen.fits_no_option]] = "the fallback model's answer is none of the options"
    for place, (row, names) in enumerate(zip(rows, options, strict=True)):
        values = given[place].probabilities
        by_name = dict(zip(theirs.options_of(place), values, strict=False))
        if by_name.keys() == set(names):
            values = [by_name[name] for name in names]
        merged.probabilities[row, : len(values)] = values


def _put_texts(merged: Answers, rows: np.ndarray, theirs: Answers) -> None:
    """Beside a bare confidence, a label only says whether that model's own answer is right."""
    if merged.texts is not None:
        merged.texts[rows] = [theirs.row(row).text for row in range(len(theirs))]
    if merged.labels is None:
        return
    marks = theirs.labelled_as
    if np.any(merged.labelled_as.known[rows] & ~marks.known & theirs.has_answer):
        merged.labels[:] = Truth.UNLABELLED  # labels of the kept answers alone would flatter the cascade
    else:
        merged.labels[rows] = np.where(marks.known, marks.is_wrong(theirs.answers), Truth.UNLABELLED)


def _graded_by(primary: Scores, fallback: Scores) -> Scores:
    """The primary's scores with the fallback's answers for labels. Where it gave none, no answer agrees."""
    bare = Labels.of(primary).without(np.ones(len(primary), bool)).beside(primary)
    graded = with_labels(bare, LabelColumn.of_answers(answer_texts(fallback)), AS_TEXT)
    return _with_no_right_answer(graded, ~graded.labelled)


def _with_labels_of(scores: Scores, other: Scores) -> Scores:
    """Takes the other model's labels, if only its rows have any, and those say what is right."""
    if other.kind is Kind.OPTIONS:
        right = _texts_at(other, other.labels)
    else:
        accepted = [texts or [""] for texts in other.features.get("accepted", ())]
        right = [texts[0] if len(texts) == 1 else json.dumps(texts) for texts in accepted]
    has_answers = scores.kind is Kind.OPTIONS or "answer" in scores.features
    if scores.labelled.any() or not any(right) or not has_answers:
        return scores
    graded = with_labels(scores, LabelColumn.of_answers(right), AS_TEXT)
    return _with_no_right_answer(graded, Labels.of(other).fits_no_option)


def _with_no_right_answer(scores: Scores, rows: np.ndarray) -> Scores:
    return replace(Labels.of(scores), truth=np.where(rows, Truth.OTHER, scores.labels)).beside(scores)


def _texts_at(scores: Scores, indexes: np.ndarray) -> list[str]:
    pairs = zip(option_texts(scores.options, scores.mask.shape), indexes, strict=True)
    return [options[index] if index >= 0 else "" for options, index in pairs]
