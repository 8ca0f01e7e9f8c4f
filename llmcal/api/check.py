"""`check`: judge a stored calibrator, unchanged, on new data."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from llmcal.data.keys import CLIENT_ID, CORRECT, LABEL, Key, LabelColumn, Rows, is_same_text, lots, read_keys
from llmcal.data.marking import AS_TEXT, Grader
from llmcal.data.predictions import MANY_ERRORS
from llmcal.data.question_files import ANSWER
from llmcal.data.reading import as_sources, from_columns
from llmcal.data.sources import Source, replaces_all
from llmcal.data.table import Table, column_key
from llmcal.errors import LlmcalError, first_few, flag, warn
from llmcal.keywords import public
from llmcal.record.answers import CALIBRATOR_COLUMN, FALLBACK, Answers, joined
from llmcal.record.features import Truth
from llmcal.record.files import PathLike
from llmcal.record.labels import Labels
from llmcal.record.prompts import fold_key
from llmcal.record.scores import Kind, Scores, repeat_keys
from llmcal.report.deployment import FORMAT_VERSION, Check
from llmcal.risk.calibrator import Calibrator
from llmcal.risk.cascade import answer_texts, refuse_misaligned
from llmcal.risk.check import (
    ALPHA,
    NewTraffic,
    describe_groups,
    labels_needed,
    run_tests,
    verdict,
    would_flatter,
)
from llmcal.risk.pool import grouped, refuse_first_part
from llmcal.risk.stored import as_calibrator
from llmcal.serving.answer_files import FINGERPRINT, answer_tables, are_logs, read_answers
from llmcal.serving.predict import answers_to, fallback_scores, read_fallback
from llmcal.serving.predictor import ModelConfig, is_config
from llmcal.settings import (
    CheckSettings,
    IncludedTemperature,
    ModelSettings,
    QuestionColumns,
    TableColumns,
    changed,
    without_effect,
)

LABEL_FLAGS = ("correct_column", "label_column", "answer_column")
ROLE_FLAGS = (*LABEL_FLAGS, "prediction_column")  # these say which columns hold labels, and which do not
UNLABELLED_KEPT = 10_000  # random rows of a long log, with which the labelled ones are compared

Part = tuple[Answers, Table]  # some answers, beside the columns in which they may have labels


@public
def check(
    calibrator: Calibrator | PathLike,
    source: Source | Sequence[PathLike],
    *,
    model: Any = None,
    tokenizer: Any = None,
    fallback: Source | None = None,
    out: PathLike | None = None,
    **settings: Unpack[CheckSettings],
) -> Check:
    """Test whether a calibrator's guarantees hold or, without labels, whether its traffic has drifted.

    Parameters
    ----------
    calibrator : Calibrator or path
        It is judged as it is, and never fitted again.
    source : Scores, path or DataFrame, or a list of paths
        What `predict` takes, its output, or one or more of the service's logs.
    model : str or model, optional
        The model to ask, where `source` holds questions. The default is the one that was calibrated.
    tokenizer : optional
        The tokenizer of a model that is loaded already.
    fallback : Scores, path or DataFrame, optional
        For a cascade, the fallback model's answers to a random sample of those questions.
    out : path, optional
        The folder that gets check.json and check.html.

    Examples
    --------
    >>> print(llmcal.check("calibrator.json", new_scores))
    """
    sources = as_sources(source)
    if out:
        Check.check_folder(out, [calibrator, sources, fallback, settings["answer_key"]])
    is_traffic = are_logs(sources)
    fitted, keys = as_calibrator(calibrator), read_keys(settings, for_logs=is_traffic)
    if fitted.answers_nothing and not any(fit.guarantees for fit in fitted.fits):
        warn("this calibrator answers nothing and guarantees nothing, so only its confidence is checked")
    if surest := [key.path for key in keys if key.is_surest]:
        raise LlmcalError(
            f"the rows of {surest[0]} were chosen for a fit, and are no random sample: draw them without "
            "--max-error"
        )
    by_agreement = bool(fitted.fallback and fitted.fallback.agreement)
    sample = _fallback_sample(fitted, fallback, keys) if by_agreement else None
    config = ModelConfig(model, tokenizer, changed(settings, ModelSettings))
    # For agreement, only the share that is deferred matters, so no fallback model is asked.
    parts = _parts(sources, fitted, config, None if by_agreement else fallback, settings)
    prompt = next(iter(fitted.prompts_for(None)), None)
    grader = Grader(settings, prompt, fitted.run.columns, takes_unknown=True)

    traffic, kept = NewTraffic(fitted), []
    fingerprints: dict[tuple[str, str], str] = {}
    for answers, table in parts:
        refuse_first_part(answers)
        if answers.questions is None and (key := table.column(["text"])):
            answers = _with_texts(answers, table.texts(key))
        traffic.add(answers, is_traffic)
        if by_agreement:
            answers = _graded_by(sample, answers)
        elif column := _label_column(table, fitted, settings):
            answers = grader.graded(answers, column)
            if not any(map(settings.get, LABEL_FLAGS)):
                _refuse_own_answers(answers, column)
        answers = _under_client_ids(answers, table, keys, fingerprints)
        kept.append(replace(answers, labels=answers.labelled_as.truth))
        if is_traffic and sum(map(len, kept[1:])) > 5 * UNLABELLED_KEPT:
            kept = [_thinned(joined(kept), keys)]
    answers, labels = _with_keys(joined(kept), keys, grader, is_traffic)

    is_labelled = labels.known | labels.skipped
    if sample and not is_labelled.any():
        raise LlmcalError("--fallback has an answer to none of these questions, which are matched by id")
    if not settings["force"] and would_flatter(fitted, answers.take(is_labelled), is_traffic):
        raise LlmcalError(
            "these are the questions that the calibrator was fitted on, so a check would flatter it. Label "
            "fresh ones, or pass --force if new traffic really repeats them"
        )
    tests = run_tests(fitted, answers, labels, settings["margin"]) if is_labelled.any() else []
    shifts = traffic.shifts(settings["drift_size"])
    result = Check(
        format_version=FORMAT_VERSION,
        verdict=verdict(tests, shifts).value,
        calibrator=fitted.digest,
        n=traffic.n,
        labelled=int(is_labelled.sum()),
        unknown_labels=int(labels.fits_no_option.sum()),
        more_labels=labels_needed(tests),
        alpha=ALPHA,
        tests=tests,
        drift_size=settings["drift_size"],
        drift=shifts,
        groups=describe_groups(answers, labels),
    )
    if out:
        result.write(out)
    return result


def _parts(
    sources: list[Any],
    calibrator: Calibrator,
    config: ModelConfig,
    fallback: Source | None,
    settings: CheckSettings,
) -> Iterable[Part]:
    """Reads answers that were given already, a part at a time, or else answers the source now."""
    if tables := answer_tables(sources):
        given = changed(settings, ModelSettings, QuestionColumns, TableColumns, IncludedTemperature)
        given |= {"model": config.model, "fallback": fallback}
        idle = [name for name, value in given.items() if value is not None and name not in ROLE_FLAGS]
        without_effect(idle, "on answers that were given already")
        return _own_answers(calibrator, tables, is_traffic=are_logs(sources))
    second = None if fallback is None else read_fallback(calibrator, fallback, settings["force"])
    unlabelled: Any = {**settings, **dict.fromkeys(LABEL_FLAGS)}
    answers = answers_to(sources[0], calibrator, config, second, unlabelled)
    others = [(header, cells.tolist()) for header, cells in answers.others.items()]
    return [(answers, from_columns(str(sources[0]), others))]


def _own_answers(calibrator: Calibrator, tables: Iterator[Table], is_traffic: bool) -> Iterator[Part]:
    """Reads the tables as answers, and leaves out those of other calibrators."""
    own, others = 0, 0
    for table in tables:
        if CALIBRATOR_COLUMN in table.names:
            is_own = np.array(table.texts(CALIBRATOR_COLUMN), object) == calibrator.digest
            others += int(np.sum(~is_own))
            table = table.take(np.flatnonzero(is_own).tolist())
        else:
            warn(f"{table.path} names no calibrator, and is taken for the output of `predict` with this one")
        own += len(table)
        if len(table):
            answers = read_answers(table, calibrator, is_traffic)
            table.names.pop("answer", None)  # that one is the model's own, and no label
            yield answers, table
    if not own:
        raise LlmcalError(f"{table.path} holds the answers of another calibrator than this one")
    if others:
        warn(f"{others:,} of the {own + others:,} rows are another calibrator's, and are left out")


def _under_client_ids(
    answers: Answers, table: Table, keys: list[Key], fingerprints: dict[tuple[str, str], str]
) -> Answers:
    """A logged answer goes by its client's id where a key has that. `fingerprints` are those seen so far."""
    keys = [key for key in keys if key.takes_client_ids]
    if not keys or not {CLIENT_ID, FINGERPRINT} <= table.names.keys():
        return answers
    by_client = replace(answers, ids=np.array(table.texts(CLIENT_ID), object))
    is_named = _mentioned(by_client, keys) & (by_client.ids != "")
    for row in np.flatnonzero(is_named).tolist():
        name, fingerprint = by_client.ids[row], table.cells(FINGERPRINT)[row]
        if fingerprints.setdefault((answers.tasks[row], name), fingerprint) != fingerprint:
            raise LlmcalError(
                f"{table.path}, line {table.numbers[row]}: the client's id {name} was given to different "
                "questions. In the answer key, name the one that you labelled by the service's id"
            )
    return replace(answers, ids=np.where(is_named, by_client.ids, answers.ids))


def _label_column(table: Table, calibrator: Calibrator, settings: CheckSettings) -> LabelColumn | None:
    """`predict` puts `input_` before a copied column's name where that is also one of its own."""
    for name in LABEL_FLAGS:
        if given := str(settings.get(name) or ""):
            column = table.column([f"input_{given}"]) or table.required(given, flag(name))
            return LabelColumn.beside(table, column, are_marks=name == "correct_column")
    remembered = calibrator.run.columns
    marks = [(name, True) for name in (remembered.get("correct_column"), *CORRECT[0], *CORRECT[1])]
    names = [remembered.get("label_column"), remembered.get("answer_column"), *LABEL[0], *ANSWER[0]]
    names += [*LABEL[1], *ANSWER[1]]
    predicted = column_key(settings["prediction_column"] or remembered.get("prediction_column") or "")
    labels = [(name, False) for name in names if name and column_key(name) != predicted]
    for known, are_marks in marks + labels if calibrator.kind is Kind.CONFIDENCE else labels + marks:
        found = known and (table.column([f"input_{known}"]) or table.column([known]))
        if found and any(table.texts(found)):
            return LabelColumn.beside(table, found, are_marks)
    return None


def _refuse_own_answers(answers: Answers, column: LabelColumn) -> None:
    """Labels that agree with every answer, where many errors are expected, may be the model's own."""
    labels = answers.labelled_as
    judged = labels.known & answers.has_answer
    if column.are_marks or labels.is_wrong(answers.answers)[judged].any():
        return
    if np.sum(1 - answers.confidence[judged]) >= MANY_ERRORS:
        header = column.table.quoted([column.column])
        raise LlmcalError(
            f"{column.table.path}: {header} is the model's answer in all {judged.sum():,} rows. If it is "
            f"really the truth, pass --label-column {header}. If not, pass --prediction-column {header}"
        )


def _with_texts(answers: Answers, texts: list[str]) -> Answers:
    """Gives the answers their questions' text, by which repeats are known if every row has one."""
    keys = answers.question_keys
    if all(texts):
        text_keys = np.array([fold_key(text, []) for text in texts], object)
        keys = repeat_keys(answers.tasks, answers.ids, text_keys)
    return replace(answers, questions=np.array(texts, object), question_keys=keys)


def _rows(answers: Answers) -> Rows:
    return Rows(answers.tasks, answers.ids, answers.questions, answers.confidence)


def _mentioned(answers: Answers, keys: list[Key]) -> np.ndarray:
    found = np.zeros(len(answers), bool)
    for key in keys:
        found |= key.mentions(_rows(answers))
    return found


def _thinned(answers: Answers, keys: list[Key]) -> Answers:
    """Keeps the rows that may have a label, and those of the others that a sheet would draw first."""
    is_kept = answers.labelled_as.known | _mentioned(answers, keys)
    sheets = [key for key in keys if key.is_sheet]
    order = np.argsort(sheets[0].lots(_rows(answers)) if sheets else lots(None, answers.ids, 0))
    others = order[~is_kept[order]]
    is_kept[others[:UNLABELLED_KEPT]] = True
    return answers.take(is_kept)


def _with_keys(answers: Answers, keys: list[Key], grader: Grader, is_traffic: bool) -> tuple[Answers, Labels]:
    """Joins the keys to the answers by the rule of `fit`: each corrects the labels before it."""
    if keys:  # an answer that stands in two logs has one id, and so counts as one question
        question_keys = repeat_keys(answers.tasks, answers.ids, answers.question_keys)
        answers = replace(answers, question_keys=question_keys)
    labels = answers.labelled_as
    columns = [_sample(key, answers, is_traffic) for key in keys]
    if replaces_all(labels.known, columns):
        labels = labels.without(labels.known)
    for column in columns:
        answers = grader.graded(answers, column)
        labels = column.correcting(labels, answers.labelled_as.truth)
    if not is_traffic:  # in traffic, a repeat is one more question
        options = None if answers.shared_options else answers.options
        merged = grouped(answers.question_keys, labels.known | labels.skipped, answers.questions, options)
        labels = replace(labels, groups=Labels.plain(labels.truth, merged).groups)
    return answers, labels


def _sample(key: Key, answers: Answers, is_traffic: bool) -> LabelColumn:
    """A log goes on growing while its sheet is labelled, so a sheet speaks for the stretch that it covers."""
    rows = _rows(answers)
    (column,) = key.match([rows])
    if not (is_traffic and key.is_sheet):
        return key.as_sample(rows, column)
    drawn = [row for row, place in enumerate(column.places) if place is not None]
    start, end = drawn[0], drawn[-1] + 1
    stretch = _rows(answers.take(np.arange(start, end)))
    inside = key.as_sample(stretch, replace(column, places=column.places[start:end]))
    lots_of = key.lots(rows)
    if np.any(np.delete(lots_of, np.s_[start:end]) < lots_of[drawn].max()):
        warn(
            f"{key.path} was drawn from a part of this log, and the guarantees are tested on that part "
            "alone. For the other answers, draw a new sheet"
        )
    return replace(inside, places=[None] * start + list(inside.places) + [None] * (len(rows.ids) - end))


def _fallback_sample(cascade: Calibrator, source: Source | None, keys: list[Key]) -> Scores | None:
    assert cascade.fallback
    if keys:
        raise LlmcalError(
            "this cascade guarantees agreement, which labels cannot show: give --fallback in their place"
        )
    if source is None:
        return None
    if is_config(source):
        raise LlmcalError("--fallback takes scores here: have the fallback model score a sheet of these rows")
    scores = fallback_scores(cascade.fallback.calibrator, source)
    cascade.fallback.calibrator.check_source(scores.run, scores.prompts)
    return scores


def _graded_by(sample: Scores | None, answers: Answers) -> Answers:
    """Takes the fallback model's answers for labels, in the rows whose ids its sample has."""
    truth = np.full(len(answers), Truth.UNLABELLED)
    answers = replace(answers, labels=truth, skipped=None, abstain=np.zeros(len(answers), bool))
    if sample is None:
        return answers
    refuse_first_part(sample)
    refuse_misaligned(answers, sample)

    def name(task: str, row_id: object) -> tuple[str, str]:
        return task if len(sample.prompts) > 1 else "", str(row_id)

    row_of = {one: row for row, one in enumerate(map(name, sample.tasks, sample.ids))}
    found = np.array([row_of.get(one, -1) for one in map(name, answers.tasks, answers.ids)])
    is_sampled = found >= 0
    if not is_sampled.any():
        return answers
    ours, theirs = answers.take(is_sampled), sample.take(found[is_sampled])
    if ours.questions is not None and theirs.questions is not None:
        pairs = zip(ours.ids, ours.questions, theirs.questions, strict=True)
        if others := [row_id for row_id, text, other in pairs if text and not is_same_text(other, text)]:
            raise LlmcalError(f"--fallback has other questions under the ids {first_few(others)}")
    column = LabelColumn.of_answers(answer_texts(theirs))
    labels = Grader(AS_TEXT, takes_unknown=True).graded(ours, column).labelled_as
    # A deferred question has the fallback model's answer by design, unless that model failed at the time.
    is_deferred = ours.answered_by == FALLBACK
    is_lost, is_unmatched = is_deferred & ~ours.has_answer & labels.known, ~is_deferred & ~labels.known
    if is_lost.any() or is_unmatched.any():
        warn(
            f"the disagreements include {is_lost.sum():,} question(s) that were deferred and got no answer, "
            f"and {is_unmatched.sum():,} that were kept and have no answer in --fallback"
        )
    indexes = answers.answers.clip(0)  # a question that neither model answered is no disagreement
    agreed = np.where(is_deferred, indexes[is_sampled], labels.truth)
    truth[is_sampled] = np.where(is_lost | is_unmatched, Truth.OTHER, agreed)
    return replace(answers, answers=indexes)
