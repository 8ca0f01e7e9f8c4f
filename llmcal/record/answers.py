"""The second record: what a calibrator made of some questions. A row's answer depends on that row alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from llmcal.errors import Shown
from llmcal.record.features import Truth
from llmcal.record.labels import Labels
from llmcal.record.prompts import option_name
from llmcal.record.scores import Kind

if TYPE_CHECKING:
    import pandas

NO_ANSWER = -1
MODEL, FALLBACK = "model", "fallback"  # which model of a cascade gave an answer
CALIBRATOR_COLUMN = "calibrator"  # marks a table of answers, so that it is never calibrated again
# The columns that `Answers.columns` computes, besides the options' probabilities.
ANSWER_COLUMNS = ("answer", "confidence", "abstain", "answer_set", "answered_by", "calibrated")
ORIGIN_COLUMNS = ("task", "id", "slice", "first_part", "label_skipped", CALIBRATOR_COLUMN)
TEXT_COLUMNS = ("question", "problem", "answer_text", "options")  # these may hold users' text
# `check` reads these wherever it finds them, so an input's column never keeps such a name.
RESERVED = ("options", "answer_text", "abstain", "answer_set", "answered_by", "first_part", "label_skipped")

Columns = dict[str, list[Any]]


@dataclass(frozen=True)
class Answer:
    """One row of Answers."""

    index: int  # of the option; -1 for an open question, and where there is no answer
    text: str
    confidence: float  # NaN where there is no answer
    probabilities: list[float]  # empty without a score for each option
    abstain: bool  # where there is no answer, or the calibrator's rule says so
    answer_set: list[str] | None  # if the calibrator has a coverage
    problem: str | None = None  # why the answer is missing, or not to be trusted
    answered_by: str | None = None  # in a cascade: model or fallback
    calibrated: bool = True  # False in a cascade, where no labels calibrated that model's confidence

    @classmethod
    def missing(cls, problem: str) -> "Answer":
        return cls(NO_ANSWER, "", np.nan, [], True, None, problem)

    @property
    def has_answer(self) -> bool:
        return not np.isnan(self.confidence)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Answers(Shown):
    """Every array has a row for each of n questions."""

    calibrator: str  # its digest
    kind: Kind
    tasks: np.ndarray
    ids: np.ndarray
    answers: np.ndarray  # the option's index, or 0 with confidence alone; NO_ANSWER where there is none
    confidence: np.ndarray  # NaN where there is no answer
    probabilities: np.ndarray  # (n, K); 0 where a question lacks the option
    problems: np.ndarray  # why an answer is missing or not to be trusted, or None
    abstain: np.ndarray | None = None  # if the calibrator has a rule for that
    answer_sets: np.ndarray | None = None  # (n, K) bool, if it has a coverage
    answered_by: np.ndarray | None = None  # in a cascade
    calibrated: np.ndarray | None = None  # in a cascade: labels calibrated this confidence
    slices: np.ndarray | None = None  # each row's group, if the calibrator was fitted with --by
    # What the source holds of the questions.
    options: np.ndarray | None = None  # lists of text
    texts: np.ndarray | None = None  # with confidence alone: the answer, as the model wrote it
    questions: np.ndarray | None = None
    question_keys: np.ndarray | None = None  # equal for repeats of a question
    labels: np.ndarray | None = None  # as in Scores
    first_part: np.ndarray | None = None  # --limit took the row for its place, and not at random
    skipped: np.ndarray | None = None  # as in Labels
    accepted: np.ndarray | None = None  # the right answers as text, where a label is only right or wrong
    other_label: str = "other"  # what Truth.OTHER is called
    others: dict[str, np.ndarray] = field(default_factory=dict)  # the input's other columns, by header

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        abstained = "" if self.abstain is None else f", of which {self.abstain.sum():,} abstain"
        return f"Answers({len(self):,} questions{abstained})"

    def to_frame(self) -> "pandas.DataFrame":
        """A DataFrame with the columns that `llmcal predict` writes."""
        import pandas

        return pandas.DataFrame(self.columns())

    @property
    def has_answer(self) -> np.ndarray:
        return ~np.isnan(self.confidence)

    @property
    def abstains(self) -> np.ndarray:
        """The same as `abstain`, but all false where the calibrator has no rule."""
        return np.zeros(len(self), bool) if self.abstain is None else self.abstain

    @property
    def labelled_as(self) -> Labels:
        """The labels that came with the questions."""
        truth = np.full(len(self), Truth.UNLABELLED) if self.labels is None else self.labels
        labels = Labels.plain(truth, self.question_keys)
        return labels if self.skipped is None else replace(labels, skipped=self.skipped & ~labels.known)

    def take(self, rows: np.ndarray) -> "Answers":
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        taken: dict[str, Any] = {name: v[rows] for name, v in values.items() if isinstance(v, np.ndarray)}
        return replace(self, **taken, others={name: cells[rows] for name, cells in self.others.items()})

    def row(self, row: int) -> Answer:
        answered_by = None if self.answered_by is None else self.answered_by[row]
        calibrated = self.calibrated is None or bool(self.calibrated[row])
        if np.isnan(self.confidence[row]):
            return replace(Answer.missing(self.problems[row]), answered_by=answered_by, calibrated=calibrated)
        options, index = self.options_of(row), self._index(row)
        has_probabilities = self.kind is Kind.OPTIONS and self.probabilities[row].any()
        return Answer(
            index=index,
            text=options[index] if self.texts is None else self.texts[row],
            confidence=float(self.confidence[row]),
            probabilities=self.probabilities[row, : len(options)].tolist() if has_probabilities else [],
            abstain=self.abstain is not None and bool(self.abstain[row]),
            answer_set=None if self.answer_sets is None else list(compress(options, self.answer_sets[row])),
            problem=self.problems[row],
            answered_by=answered_by,
            calibrated=calibrated,
        )

    def columns(self, by_letter: bool = False) -> Columns:
        """The one layout of `predict`'s files and the service's log.

        An option goes by its text where all questions share it, as labels do, and else by its letter.
        """
        shared = None if by_letter else self.shared_options
        width = max([self.probabilities.shape[1], *map(len, map(self.options_of, range(len(self))))])
        names = shared or [option_name(index) for index in range(width)]
        columns: Columns = {"task": list(self.tasks), "id": [str(name) for name in self.ids]}
        if self.questions is not None:
            columns["question"] = list(self.questions)
        columns |= self._answer_columns(names, are_letters=not shared, by_letter=by_letter)
        columns["confidence"] = [None if np.isnan(value) else value for value in self.confidence.tolist()]
        if self.abstain is not None:
            columns["abstain"] = self.abstain.tolist()
        if self.answer_sets is not None:
            columns["answer_set"] = [list(compress(names, kept)) for kept in self.answer_sets.tolist()]
        if self.answered_by is not None and self.calibrated is not None:
            columns |= {"answered_by": list(self.answered_by), "calibrated": self.calibrated.tolist()}
        if self.slices is not None:
            columns["slice"] = list(self.slices)
        for header, marks in (("first_part", self.first_part), ("label_skipped", self.skipped)):
            if marks is not None and marks.any():
                columns[header] = marks.tolist()
        if any(self.problems):
            columns["problem"] = list(self.problems)
        columns |= self._label_column(names)
        if self.kind is Kind.OPTIONS:
            values = np.where(self.probabilities > 0, self.probabilities.astype(object), None)  # type: ignore[call-overload]
            columns |= {f"prob_{name}": list(column) for name, column in zip(names, values.T, strict=False)}
        columns[CALIBRATOR_COLUMN] = [self.calibrator] * len(self)
        ours = {*map(_folded, columns), *RESERVED}
        for header, cells in self.others.items():
            columns[f"input_{header}" if _folded(header) in ours else header] = list(cells)
        return columns

    def _answer_columns(self, names: list[str], are_letters: bool, by_letter: bool) -> Columns:
        has_options = self.options is not None and any(self.options)
        if self.kind is Kind.CONFIDENCE and not (has_options and by_letter):
            if self.texts is None:
                return {}
            columns: Columns = {"answer": [text or None for text in self.texts]}
        else:
            indexes = [self._index(row) for row in range(len(self))]
            columns = {"answer": [names[index] if index >= 0 else None for index in indexes]}
            if has_options and are_letters:
                columns["answer_text"] = [self.row(row).text or None for row in range(len(self))]
        if self.options is not None and has_options and are_letters:
            columns["options"] = list(self.options)
        return columns

    def _label_column(self, names: list[str]) -> Columns:
        labels = self.labelled_as
        if not labels.known.any():
            return {}
        if self.kind is Kind.CONFIDENCE:
            return {"correct": np.where(labels.known, labels.truth == 0, np.array(None)).tolist()}
        return {"label": labels.names(names, self.other_label).tolist()}

    @cached_property
    def shared_options(self) -> list[str] | None:
        first = self.options[0] if self.options is not None and len(self) else None
        if not first or len(set(map(_folded, first))) < len(first):  # their columns' names must differ
            return None
        return list(first) if all(self.options_of(row) == list(first) for row in range(len(self))) else None

    def options_of(self, row: int) -> list[str]:
        if self.options is not None and self.options[row]:
            return list(self.options[row])
        count = self.probabilities.shape[1] if self.kind is Kind.OPTIONS else 0
        return [option_name(index) for index in range(count)]

    def _index(self, row: int) -> int:
        if self.texts is None:
            return int(self.answers[row])
        options = self.options_of(row)
        return options.index(self.texts[row]) if self.texts[row] in options else NO_ANSWER


def joined(parts: Sequence[Answers]) -> Answers:
    """Puts the parts end to end. A field that only some of them have is left out."""
    columns: dict[str, Any] = {}
    for one in fields(Answers):
        arrays = [getattr(part, one.name) for part in parts]
        if all(isinstance(array, np.ndarray) for array in arrays):
            width = max(array.shape[-1] for array in arrays)
            padded = [np.pad(a, ((0, 0), (0, width - a.shape[1]))) if a.ndim == 2 else a for a in arrays]
            columns[one.name] = np.concatenate(padded)
    first = parts[0]
    return Answers(calibrator=first.calibrator, kind=first.kind, other_label=first.other_label, **columns)


def is_computed(column: str) -> bool:
    return column in (*ANSWER_COLUMNS, *ORIGIN_COLUMNS, *TEXT_COLUMNS) or column.startswith("prob_")


def _folded(header: str) -> str:
    return "_".join(header.casefold().split())
