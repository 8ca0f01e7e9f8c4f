"""The one way to mark an answer right or wrong, for a report, a fit and a check alike."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress
from typing import Any

import numpy as np

from llmcal.data.columns import labels_in
from llmcal.data.keys import LabelColumn
from llmcal.data.matching import (
    READINGS,
    Label,
    answer_indexes,
    bare_letters,
    by_name,
    is_accepted,
    table_readings,
)
from llmcal.data.table import caseless, comparable, structured, truth
from llmcal.data.writing import written_texts
from llmcal.errors import LlmcalError, first_few, suggestion, warn
from llmcal.record.answers import Answers
from llmcal.record.features import SMALLEST_PROBABILITY, Truth
from llmcal.record.labels import Labels
from llmcal.record.prompts import PromptFormat, are_positions, option_name
from llmcal.record.scores import Kind, Scores, warn_of_zeros
from llmcal.settings import LabelFlags

Options = tuple[str, ...]
FEW_CLASSES = 200
AS_TEXT: LabelFlags = {"answer_format": None, "other_label": None, "id_column": None}


@dataclass(frozen=True)
class Grader:
    """How labels are read. Every result has Truth.UNLABELLED where a row has no label."""

    settings: LabelFlags
    prompt: PromptFormat | None = None  # None for imported scores
    remembered: Mapping[str, Any] = field(default_factory=dict)  # the flags of the file that was scored
    takes_unknown: bool = False  # a label that is no option makes the answer wrong, and is no error

    def right_options(self, labels: LabelColumn, options: Sequence[Options]) -> np.ndarray:
        """(n,): the index of each label among its row's options."""
        if labels.are_marks:
            raise LlmcalError(
                f"{labels.table.path} must give each question's right option, in a column named label"
            )
        form = self.settings["answer_format"]
        other_label = self.settings["other_label"] or self.remembered.get("other_label")
        classes = {} if form else labels.table.classes(labels.column, options[0])
        rows = zip(labels.numbers, labels.texts, options, strict=True)
        written = [Label(number, classes.get(text, text), listed) for number, text, listed in rows if text]

        shared = options[0] if all(listed is options[0] or listed == options[0] for listed in options) else ()
        readings = READINGS | {"text": by_name}
        if shared and not self.prompt and not labels.are_answers:
            readings = table_readings(shared)
        preferred = [self.remembered.get("answer_format", "")]
        names = set(map(caseless, shared))
        is_named = not are_positions(shared) and any(caseless(one.text) in names for one in written)
        if (self.prompt and is_named) or labels.are_answers:
            preferred.append("text")  # the labels' own names are what was meant, even if they are 1 to 5

        indexes = np.full(len(options), Truth.UNLABELLED)
        indexes[labels.is_filled] = answer_indexes(
            labels.table,
            written,
            form,
            readings,
            preferred=preferred,
            other_label=other_label,
            takes_unknown=self.takes_unknown,
        )
        return indexes

    def outcomes(
        self, labels: LabelColumn, answers: np.ndarray | None, options: Sequence[Options] | None = None
    ) -> tuple[np.ndarray, list[list[str] | None]]:
        """Grades answers that are text. Returns (n,) 0 if right and 1 if wrong, and the accepted answers."""
        # With no answer to hold it against, a label can only say whether the answer was right.
        only_marks = answers is None and all(truth(text) is not None for text in set(labels.texts) if text)
        if labels.are_marks or only_marks:
            return _marks(labels), [None] * len(labels.places)
        if answers is None:
            raise LlmcalError(
                f"there are no answers to mark against {labels.table.path}. Name their column with "
                "--prediction-column, or say which are right, in a column named correct"
            )
        if options:
            chosen = zip(options, self.right_options(labels, options), strict=True)
            accepted = [[listed[index]] if index >= 0 else [] for listed, index in chosen]
            right = [answer in texts for answer, texts in zip(answers, accepted, strict=True)]
        else:
            written = labels.lined_up(written_texts(labels.table, labels.column), "")
            accepted = [_accepted(text) for text in written]
            given = [answer or "" for answer in answers]
            if self.prompt or any(isinstance(structured(text), list) for text in set(written)):
                grading = self.prompt.grading if self.prompt else "match"
                pairs = zip(given, accepted, strict=True)
                right = [bool(answer) and is_accepted(answer, texts, grading) for answer, texts in pairs]
            else:
                right = _match_classes(given, accepted, labels)
        wrong = np.where(labels.is_filled, np.logical_not(right), Truth.UNLABELLED)
        return wrong, [texts or None for texts in accepted]

    def graded(self, answers: Answers, labels: LabelColumn) -> Answers:
        """Returns the answers with these labels. An answer is right where its index equals its label's."""
        options = option_texts(answers.options, answers.probabilities.shape)
        if answers.kind is Kind.OPTIONS and not labels.are_marks:
            return replace(answers, labels=self.right_options(labels, options))
        has_options = answers.kind is Kind.CONFIDENCE and answers.options is not None
        wrong, accepted = self.outcomes(labels, answers.texts, options if has_options else None)
        truth = np.where(wrong == Truth.UNLABELLED, Truth.UNLABELLED, answers.answers.clip(0) + wrong)
        right_answers = _laid_over(answers.accepted, accepted, labels)
        # A mark does not say which option is right, nor so whether an answer set holds it.
        return replace(answers, labels=truth, accepted=right_answers, answer_sets=None)


def _match_classes(answers: list[str], accepted: list[list[str]], labels: LabelColumn) -> list[bool]:
    """Says which of a table's predicted classes are right. In a class's name, every character counts."""
    written = [texts[0] for texts in accepted if texts]
    answers = bare_letters(answers, written)
    counts, predicted = Counter(map(comparable, written)), set(map(comparable, answers))
    never_predicted = counts.keys() - predicted

    # A prediction that is none of the labels is wrong, unless it seems to be one in another spelling.
    strays = [answer for answer in compress(answers, accepted) if answer and comparable(answer) not in counts]
    are_classes = len(written) >= 5 * len(counts)
    holds_a_label = any(counts.keys() & re.findall(r"\w+", comparable(stray)) for stray in set(strays))
    replaces_a_label = never_predicted and len(strays) >= len(written) / 10
    is_respelt = are_classes and strays and (holds_a_label or replaces_a_label)
    if is_respelt or (len(written) > 3 and predicted.isdisjoint(counts)):
        raise LlmcalError(
            f"{labels.table.path}: the right answers ({first_few(dict.fromkeys(written), 3)}) and some given "
            f"ones ({first_few(dict.fromkeys(strays), 3)}) are written in different ways. Write them alike, "
            "or say which answers are right in a column named correct"
        )
    for label in sorted(never_predicted):
        if len(predicted) <= FEW_CLASSES and (hint := suggestion(label, predicted)):
            warn(
                f"{labels.table.path}: {counts[label]:,} row(s) have the label {label}, which the model "
                f"never gives{hint}. They count as wrong answers"
            )
    pairs = zip(answers, accepted, strict=True)
    return [comparable(answer) in map(comparable, texts) for answer, texts in pairs]


def with_labels(scores: Scores, column: LabelColumn, settings: LabelFlags) -> Scores:
    """Returns the scores with this column's labels. A row that it does not cover keeps its own label."""
    if all(place is None for place in column.places):
        return scores
    prompt = next(filter(None, scores.prompts.values()), None)
    grader = Grader(settings, prompt, scores.run.columns, takes_unknown=column.are_answers)
    if settings["other_label"]:
        columns = scores.run.columns | {"other_label": settings["other_label"]}
        scores = replace(scores, run=replace(scores.run, columns=columns))
    options = option_texts(scores.options, scores.mask.shape)
    if scores.kind is Kind.OPTIONS:
        truth = grader.right_options(column, options)
    else:
        has_options = scores.options is not None and all(scores.options)
        answers = scores.features.get("answer")
        truth, accepted = grader.outcomes(column, answers, options if has_options else None)
        if any(accepted):
            earlier = scores.features.get("accepted")
            scores = scores.with_features(accepted=_laid_over(earlier, accepted, column))
        if any(accepted) and not prompt:  # so that the metrics of each class count them as they were graded
            given = [answer or "" for answer in scores.features["answer"]]
            scores = scores.with_features(answer=bare_letters(given, column.texts))
    named = np.flatnonzero(Labels.plain(truth).is_option & scores.answered)
    of_labels = scores.logprobs[named, truth[named]]
    for row in named[of_labels == -np.inf].tolist():
        cause = f"the label is {column.texts[row]}, but that option's score is empty"
        column.table.problems.append((column.numbers[row], cause))
    column.table.refuse_problems()
    if not column.are_answers:
        warn_of_zeros(np.sum(of_labels == np.log(SMALLEST_PROBABILITY)))
    return column.correcting(Labels.of(scores), truth).beside(scores)


def option_texts(options: np.ndarray | None, shape: tuple[int, ...]) -> list[Options]:
    """Each of n questions' options, or K letters where their text is unknown."""
    letters = tuple(option_name(index) for index in range(shape[1]))
    if options is None:
        return [letters] * shape[0]
    # Equal lists become one tuple, for which each distinct label is read only once.
    known: dict[Options, Options] = {}
    tuples = (tuple(listed or letters) for listed in options)
    return [known.setdefault(texts, texts) for texts in tuples]


def _laid_over(earlier: Any, accepted: list[list[str] | None], labels: LabelColumn) -> np.ndarray:
    """Returns the accepted answers of the rows that have these labels, and the earlier ones of the rest."""
    return np.where(labels.is_filled, np.fromiter(accepted, object), earlier)


def comparables(texts: Iterable[str | None]) -> np.ndarray:
    return np.array(list(map(cache(comparable), (text or "" for text in texts))), object)


def accepted_names(accepted: np.ndarray | None, known: np.ndarray) -> np.ndarray | None:
    """Returns each row's right answer, or None if some labelled row says only right or wrong."""
    if accepted is None or not all(accepted[known]):
        return None
    return comparables(texts and texts[0] for texts in accepted)


def _accepted(label: str) -> list[str]:
    listed = structured(label)
    return labels_in(listed if isinstance(listed, list | dict) else label)


def _marks(labels: LabelColumn) -> np.ndarray:
    meanings = {text: truth(text) for text in set(labels.texts)}
    header = labels.table.names[labels.column]
    for number, text in zip(labels.numbers, labels.texts, strict=True):
        if text and meanings[text] is None:
            cause = f"{header} is {text[:30]!r}: write true or false, or 1 or 0"
            labels.table.problems.append((number, cause))
    labels.table.refuse_problems()
    return np.array([int(not meanings[text]) if text else Truth.UNLABELLED for text in labels.texts])
