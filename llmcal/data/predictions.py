"""A table of predictions: each option's score or each answer's confidence, with tasks, ids and labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
from scipy.special import softmax

from llmcal.data.columns import holds_lists, numbers_in, refuse_rivals, with_gaps
from llmcal.data.keys import CORRECT, DRAWN, ID, LABEL, TEXT, Key, LabelColumn
from llmcal.data.option_scores import (
    CONFIDENCE,
    ScoreColumns,
    against_top,
    are_probabilities,
    compare_with_top,
    from_one_column,
    from_options,
    is_header,
    score_columns,
    with_bounds,
)
from llmcal.data.reading import InMemory, NoHeaderError, read_table
from llmcal.data.table import ColumnUse, Ranks, Roles, Table, column_key, comparable, truth
from llmcal.data.writing import written_texts
from llmcal.errors import LlmcalError, first_few, tell, warn
from llmcal.record.features import ROUNDING, SIGNAL, Truth
from llmcal.record.files import PathLike
from llmcal.record.prompts import fold_key
from llmcal.record.provenance import Provenance
from llmcal.record.scores import Kind, Scores
from llmcal.settings import LabelFlags, SourceSettings, TableColumns, changed, without_effect

PREDICTED = ("predicted", "prediction", "pred", "pred_label", "predicted_label", "y_pred", "model_answer")
KINDS = {"logit": "logits", "logprob": "log-probabilities", "prob": "probabilities"}
MANY_ERRORS = 10  # where a model's confidence expects so many, labels that show none are in doubt
FEW_STRAYS = 0.1  # a larger share of unreadable confidences points to another scale, or another column
EXPECTED = "logit_* or prob_* columns and label, or else confidence and correct"
FLAGS = (
    "A header row must name the columns. For other names, pass --score-columns A,B --score-type "
    "logit|logprob|prob --label-column NAME, or --confidence-column and --correct-column"
)


def prediction_table(
    path: PathLike | InMemory, settings: SourceSettings, remembered: dict[str, Any]
) -> tuple[Table, SourceSettings]:
    """Returns the table, and the settings with those of a calibrator's column flags that fit it."""
    given = changed(settings, SourceSettings)
    flags = remembered | given
    named = [*flags.get("score_columns", []), *flags.get("confidence_column", [])]
    try:
        table = read_table(path, lambda keys: is_header(keys, named), EXPECTED)
    except NoHeaderError as error:
        raise NoHeaderError(f"{error}. {FLAGS}") from None
    found: dict[str, Any] = {}
    for flag, value in remembered.items():
        names = value if isinstance(value, list) else [value]
        if flag.endswith(("_column", "_columns")) and all(table.column([name]) for name in names):
            found[flag] = value
    if "score_columns" in found:
        found["score_type"] = remembered.get("score_type")
    return table, cast(SourceSettings, {**settings, **found, **given})


class PredictionTable:
    """A table whose columns have been given their roles. `scores` has what the model said, and no labels.

    The reading is checked against the labels of the answer `keys`, or else against the table's own. `keys`
    are None if no labels will be read. `known_options` are those that a calibrator was fitted on.
    """

    def __init__(
        self,
        table: Table,
        settings: SourceSettings,
        keys: list[Key] | None,
        needs_own_labels: bool,
        known_options: list[str],
    ) -> None:
        self.table, self.settings = table, settings
        task_keys = [table.required(name, "--task-column") for name in settings["task_column"] or ()]
        if not task_keys and table.holds("task"):
            task_keys = ["task"]
        names = zip(*(_filled(table, key) for key in task_keys), strict=True)
        tasks = [" / ".join(parts) for parts in names] or table.stem
        self.id_key, question_key = table.id_column(settings["id_column"], ID), table.column(["question"])
        ids = _filled(table, self.id_key) if self.id_key else None

        self.options = options = score_columns(table, settings)  # None for confidence alone
        self.score_keys = options.keys if options else _confidence_columns(table, settings)
        self.predicted = self._predicted_column(needs_own_labels)
        if self.predicted == "label":  # a calibrator remembers that, as later tables have no truth to show it
            self.settings = settings | {"prediction_column": table.names["label"]}
        own = None if keys is None else self.own_labels
        if options:
            columns = [key.labels for key in keys] if keys else [own]
            scores = self._from_options(options, _written(columns, options), known_options, tasks)
        else:
            scores = self._from_confidence(tasks)
        has_sheet = any(key.is_sheet for key in keys or ())
        if own and not (settings["label_column"] or table.problems or has_sheet):
            others = table.unused([*self.score_keys, own.column, self.predicted, *task_keys])
            _refuse_own_answers(own, scores, self.predicted, others)

        scores = replace(scores, run=Provenance(columns=changed(self.settings, TableColumns, LabelFlags)))
        if ids:
            scores = replace(scores, ids=np.array(ids, object))
        if question_key:
            scores = scores.with_features(question=written_texts(table, question_key))
        described = [*task_keys, self.id_key, question_key, self.predicted]
        labels = [*chain(*LABEL, *CORRECT), settings["label_column"] or "", settings["correct_column"] or ""]
        taken = [*self.score_keys, *described, question_key or "text", DRAWN, *map(column_key, labels)]
        self.scores = scores.with_columns(table.kept(taken))
        # `predict` copies every column except the scores, and those that it writes under the same name.
        rewritten = {"task", "id", "question", "answer"}.intersection(described)
        self.unused = table.unused([*self.score_keys, *rewritten])
        self.roles: Roles = {
            KINDS[options.type] if options else "confidence": self.score_keys,
            "scores' labels": [options.names_key if options else None],
            "prediction": [self.predicted],
            "question": [question_key],
            "id": [self.id_key],
            "task": task_keys,
        }
        if needs_own_labels and not own:
            self._refuse_as_unlabelled()

    @property
    def questions(self) -> list[str] | None:
        column = self.table.find(None, TEXT)
        return written_texts(self.table, column) if column else None

    @cached_property
    def own_labels(self) -> LabelColumn | None:
        """The column of right answers, or beside a confidence one that says right or wrong."""
        table, predicted, options = self.table, self.predicted, self.options
        given, given_marks = self.settings["label_column"], self.settings["correct_column"]
        if not options and not given and (correct := table.find(given_marks, CORRECT, "--correct-column")):
            if given_marks:
                return LabelColumn.beside(table, correct, are_marks=True)
            refuse_rivals(table, correct, [*chain(*CORRECT)], "--correct-column")
            holds_key = predicted and _holds_the_key(table, correct, predicted)
            return LabelColumn.beside(table, correct, are_marks=not holds_key)
        taken = [*options.keys, options.names_key, predicted] if options else [predicted]
        ranks = _without(LABEL, taken)
        key = table.find(given, ranks, "--label-column")
        if key and key in taken:
            raise LlmcalError(
                f"{table.path}: {table.names[key]} cannot be both the truth and the model's output"
            )
        if key and not given:
            refuse_rivals(table, key, ranks[1], "--label-column")
        return LabelColumn.beside(table, key) if key and (options or predicted) else None

    def finished(self, scores: Scores, own: LabelColumn | None = None) -> Scores:
        """Says what was read, and adds what depends on the labels: absent options' bounds, and duplicates."""
        roles = {own.role: [own.column], **self.roles} if own else self.roles
        tell(f"{Path(self.table.path).name} {ColumnUse.of(self.table, roles)}")
        self.table.refuse_problems()
        if self.options:
            scores = with_bounds(scores, self.table, self.options)
        texts = scores.questions
        if texts is None or not all(texts) or not _tell_questions_apart(list(texts), scores.labels):
            return scores
        keys = {text: fold_key(text, []) for text in set(texts)}
        return scores.with_features(fold_key=[keys[text] for text in texts])

    def _predicted_column(self, needs_own_labels: bool) -> str | None:
        """Finds the model's answers. transformers' pipelines call them `label`."""
        given, truth_key = self.settings["prediction_column"], column_key(self.settings["label_column"] or "")
        if column_key(given or "") == "none":
            return None
        if self.options:
            ranks = [[name] for name in PREDICTED if name not in self.score_keys]
        else:
            ranks = [[self.score_keys[0].removesuffix(".score") + ".label"], list(PREDICTED)]
            if not needs_own_labels:  # or else `answer` may as well be the right one
                ranks.append(["answer"])
            has_other_truth = truth_key or any(key in self.table.names for key in LABEL[1])
            if has_other_truth and not self.table.find(None, CORRECT):
                ranks.append(["label"])
        return self.table.find(given, _without(ranks, [truth_key]), "--prediction-column")

    def _from_options(
        self, options: ScoreColumns, written: list[str], known: list[str], tasks: Any
    ) -> Scores:
        table, settings = self.table, self.settings
        idle = [name for name in ("correct_column", "confidence_column") if settings.get(name)]
        without_effect(idle, "on a table of each option's score")
        if not settings["score_columns"] and _may_be_a_confidence(table, options, set(written)):
            raise LlmcalError(f"{table.path} has only one score. {_advice(table)}")
        if not written and options.values.shape[1] == 1 and options.single_class in known:
            written = known  # so that the other class keeps the name that it had in the fit
        scores = from_options(table, options, written, settings, tasks)
        if self.predicted and not table.problems:
            compare_with_top(table, self.predicted, scores, options)
        return scores

    def _from_confidence(self, tasks: Any) -> Scores:
        """The first score column is the confidence. Where there are several, each is also a signal."""
        table, (first, *others) = self.table, self.score_keys
        if self.settings["score_type"]:
            without_effect(["score_type"], "on a table of confidence alone")
        if self.predicted and not self.settings["confidence_column"]:
            _refuse_a_class_score(table, first, self.predicted)
        signals = {key: _confidence(table, key, FEW_STRAYS if key == first else 0) for key in self.score_keys}
        # A table with problems is refused later, once its labels' faults are known too.
        confidence = np.full(len(table), 0.5) if table.problems else signals[first]
        if np.isnan(confidence).all():
            raise LlmcalError(f"{table.path}: the column {table.names[first]} is empty")
        scores = _bare_scores(confidence, tasks)
        if others:
            scores = scores.with_features(**{SIGNAL + key: values for key, values in signals.items()})
        if self.predicted:
            scores = scores.with_features(answer=written_texts(table, self.predicted))
        missing = {row: table.numbers[row] for row in np.flatnonzero(np.isnan(confidence)).tolist()}
        if missing:
            warn(
                f"{table.path}: {len(missing):,} row(s) have no confidence that can be read, and count as "
                f"abstentions ({table.unit} {first_few(missing.values())})"
            )
            reasons = {row: f"{table.unit} {number} has no confidence" for row, number in missing.items()}
            scores = scores.with_features(set_aside=[reasons.get(row) for row in range(len(table))])
        return scores

    def _refuse_as_unlabelled(self) -> None:
        table = self.table
        table.refuse_problems()
        if not self.options:
            raise LlmcalError(
                f"{table.path} does not say which answers are right; it has {table.listing}. Name a column "
                "of true or false with --correct-column, or the right and the given answers with "
                "--label-column and --prediction-column. Or draw rows with `llmcal label`, and give "
                "--answer-key"
            )
        candidates = []
        for key in self.unused:
            is_read, is_top = against_top(table, key, self.scores)
            if is_read.all() and not is_top.all() and key not in (self.predicted, *chain(*CORRECT)):
                candidates.append(key)
        raise LlmcalError(
            f"{table.path} has no column named label; it has {table.listing}. Name the right answers' "
            f"column, as in --label-column {_one_of(table, candidates)}, or give --answer-key FILE"
        )


def read_past_answers(path: PathLike | InMemory, settings: SourceSettings) -> Scores:
    """Read a table of questions and a model's answers. With no confidence given, each counts alike."""
    expected = "the columns question and prediction, or else scores or a confidence"
    table = read_table(path, lambda keys: "question" in keys or "text" in keys, expected)
    answer = table.find(settings["prediction_column"], (PREDICTED, ("answer",)), "--prediction-column")
    if not answer:
        raise LlmcalError(f"{table.path} has {table.listing}: name its answers with --prediction-column")
    table.refuse_problems()
    question = "question" if "question" in table.names else "text"
    tell(f"{Path(table.path).name} {ColumnUse.of(table, {'question': [question], 'prediction': [answer]})}")
    scores = _bare_scores(np.ones(len(table)), table.stem)
    return scores.with_features(question=written_texts(table, question), answer=written_texts(table, answer))


def _bare_scores(confidence: np.ndarray, tasks: Any) -> Scores:
    return Scores.of({"correct": np.full(len(confidence), Truth.UNLABELLED), "confidence": confidence}, tasks)


def _confidence_columns(table: Table, settings: SourceSettings) -> list[str]:
    if named := settings["confidence_column"]:
        return [table.required(name, "--confidence-column") for name in named]
    if key := table.find(None, CONFIDENCE, "--confidence-column"):
        return [key]
    raise NoHeaderError(f"{table.path} needs {EXPECTED}; it has {table.listing}. {_advice(table)}")


def _written(columns: Sequence[LabelColumn | None], options: ScoreColumns) -> list[str]:
    """Returns the labels that are filled in, with a ClassLabel's names in place of its numbers."""
    written = []
    for column in filter(None, columns):
        classes = column.table.classes(column.column, options.names)
        written += [classes.get(text, text) for text in column.texts if text]
    return written


def _without(ranks: Ranks, taken: Sequence[str | None]) -> Ranks:
    return [[name for name in names if name not in taken] for names in ranks]


def _may_be_a_confidence(table: Table, columns: ScoreColumns, labels: set[str]) -> bool:
    """One score is that of class 1, unless there are more classes, or class 0 never wins."""
    if columns.values.shape[1] != 1:
        return False
    score = columns.values[:, 0]
    never_below_half = columns.type == "prob" and score.min() >= 0.5 and len(set(score[:1000])) >= 10
    has_more_classes = len(set(map(comparable, labels))) > 2
    return bool(has_more_classes or (labels and never_below_half) or table.find(None, CORRECT))


def _advice(table: Table) -> str:
    """Names the flags that the contents of the first rows call for."""
    top = table.take(range(min(len(table), 100)))
    for key in [key for key in top.names if holds_lists(top, key)]:
        with suppress(LlmcalError):
            if are_probabilities(from_one_column(replace(top, problems=[]), key)[0]):
                return f"Pass --score-columns {top.quoted([key])}"
        top.find(None, [[f"{key}.0.score"], [f"{key}.score"]])  # a pipeline's top answer becomes a column
    values = dict(zip(top.names, numbers_in(top, list(top.names)).T, strict=True))
    fractions = [key for key, column in values.items() if ((column > 0) & (column < 1)).mean() > 0.2]
    if not fractions:
        return FLAGS
    if are_probabilities(np.column_stack([values[key] for key in fractions])):
        return f"Pass --score-columns {top.quoted(fractions)} --score-type prob"
    score = top.quoted([max(fractions, key=lambda key: bool(re.search("conf|prob|score", key)))])
    answers = [key for key in top.unused(fractions) if "pred" in key]
    naming = f" --prediction-column {top.quoted(answers[:1])}" if answers else ""
    return (
        f"If {score} is the confidence in the model's answer, pass --confidence-column {score}{naming}. If "
        f"it is the probability of class 1, pass --score-columns {score} --score-type prob"
    )


def _one_of(table: Table, keys: list[str]) -> str:
    """Writes the columns among which the user must choose as the value of a flag."""
    return "|".join(table.quoted([key]) for key in keys[:5]) or "NAME"


def _filled(table: Table, key: str) -> list[str]:
    texts = written_texts(table, key)
    table.flag([not text for text in texts], f"its {table.names[key]} is empty")
    return texts


def _tell_questions_apart(texts: list[str], labels: np.ndarray) -> bool:
    """Without its options, one text may stand for many questions, as "Which is true?" does."""
    counts = Counter(texts)
    if len(counts) > len(texts) / 4:
        return True
    # Many copies of each text are repeats if they agree on the label, or if each was asked equally often.
    seen: dict[str, set[int]] = defaultdict(set)
    for text, label in zip(texts, labels, strict=True):
        seen[text] |= {label} - {Truth.UNLABELLED}
    agree = np.mean([len(found) <= 1 for found in seen.values()]) > 0.9
    return len(counts) >= 10 and bool(agree or len(set(counts.values())) == 1)


def _refuse_a_class_score(table: Table, key: str, predicted: str) -> None:
    """With two classes, a column named confidence may hold the probability of one, whichever is predicted."""
    answers = np.array(table.texts(predicted))
    if len(set(answers)) != 2:
        return
    high = with_gaps(table, key) >= 0.5
    if high.any() and not high.all() and set(answers[high]).isdisjoint(answers[~high]):
        header = table.quoted([key])
        raise LlmcalError(
            f"{table.path}: {header} is under 0.5 just where the prediction is {answers[~high][0]}. If it is "
            f"the probability of class 1, pass --score-columns {header} --score-type prob. If it is the "
            f"confidence in the answer that was given, pass --confidence-column {header}"
        )


def _holds_the_key(table: Table, correct: str, predicted: str) -> bool:
    """Beside a prediction, a column named `correct` may hold the right answer, and not a verdict."""
    written, given = (list(map(comparable, table.texts(key))) for key in (correct, predicted))
    if (set(written) - {""}).isdisjoint(given):
        return False
    if any(truth(text) is None for text in set(written) - {""}):
        return True
    if any(truth(text) is None for text in set(given) - {""}):
        return False
    if label := table.find(None, LABEL):
        rows = zip(written, given, map(comparable, table.texts(label)), strict=True)
        if all(truth(mark) == (answer == right) for mark, answer, right in rows if mark and right):
            return False
    header = table.quoted([correct])
    raise LlmcalError(
        f"{table.path}: if {header} says whether {table.names[predicted]} is right, pass --correct-column "
        f"{header}. If it holds the right answer, pass --label-column {header}"
    )


def _refuse_own_answers(own: LabelColumn, scores: Scores, predicted: str | None, unused: list[str]) -> None:
    """A `label` that agrees with the model in every row is likely to be the model's own answer."""
    table = own.table
    if "label" not in (own.column, predicted) or own.are_marks:
        return
    if scores.kind is Kind.OPTIONS:
        agrees = against_top(table, own.column, scores)[1].all().item()
    else:
        agrees = list(map(comparable, own.texts)) == list(map(comparable, table.texts(str(predicted))))
    if not agrees:
        return
    classes, rivals = len(set(own.texts)), []
    for key in unused:
        texts = table.texts(key)
        # It takes about as few values as the labels do, and is no other spelling of them.
        is_few = 1 < len(set(texts)) <= min(classes + 1, len(table) / 4)
        if is_few and len(set(zip(texts, own.texts, strict=True))) > classes:
            rivals.append(key)
    expected_errors = np.nansum(1 - softmax(scores.logprobs, axis=1).max(axis=1))
    if rivals or expected_errors >= MANY_ERRORS:
        header = table.quoted([own.column])
        raise LlmcalError(
            f"{table.path}: {header} is the model's answer in all {len(table):,} rows, so it may not be the "
            f"truth. Name that, as in --label-column {_one_of(table, rivals)}. If it is the "
            f"truth, pass --label-column {header}. If no column is, pass --prediction-column {header}"
        )


def _confidence(table: Table, key: str, most_strays: float) -> np.ndarray:
    """Reads a column of confidence as fractions, with NaN where a row has none or a stray value."""
    faults = replace(table, problems=[])
    values = with_gaps(faults, key)
    stated = values[values <= 100]
    # A scale of 1 to 10 is not per cent, and a fraction among whole numbers is neither.
    has_fractions = ((stated > 0) & (stated < 1)).any()
    if stated.max(initial=0) > 10 and np.median(stated) > 1 and not has_fractions:
        warn(f"{table.path}: {table.names[key]} runs up to {stated.max():g}, so it is read as per cent")
        values = values / 100
    cause = f"its {table.names[key]} lies outside 0 to 1: write a percentage as 72%"
    faults.flag((values < 0) | (values > 1 + ROUNDING), cause)
    if len(faults.problems) > most_strays * len(table):
        table.problems += faults.problems
    values[np.isin(table.numbers, [number for number, _ in faults.problems])] = np.nan
    return values.clip(max=1)
