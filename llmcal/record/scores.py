"""The record in the middle: scoring writes it, and everything else reads it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from llmcal.errors import LlmcalError, Shown, first_few, printable, warn
from llmcal.record.features import (
    COLUMN,
    OPTION,
    ROUNDING,
    SIGNAL,
    SMALLEST_PROBABILITY,
    Truth,
    as_array,
    as_numbers,
    checked_labels,
    checked_logits,
    checked_probabilities,
    checked_states,
    declared,
    refuse,
    write_parquet,
)
from llmcal.record.files import PathLike, digest
from llmcal.record.prompts import option_name
from llmcal.record.provenance import Prompts, Provenance, prompts_to_json

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 4
SAMPLING_GRID = (0.0, 0.3, 0.7, 1.0, 1.5, 2.0)  # sampling temperatures; 0 is greedy


class Kind(StrEnum):
    OPTIONS = "options"  # a score for each option, and the right one
    CONFIDENCE = "confidence"  # one answer's confidence, and whether it is right


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Shown):
    """One model's scores of n questions. `score`, `load_scores` and the `from_…` methods make them.

    `logprobs` (n, K) is -inf where a question lacks the option, and `mask` is True where it has it.
    `labels` (n,) is the right option's position, -1 if there is no label, and -2 if no option is right.
    `features` holds every value that is kept for a question, by name.

    Examples
    --------
    >>> scores = llmcal.load_scores("runs/smol")
    >>> print((scores.logprobs.argmax(axis=1) == scores.labels).mean())
    """

    tasks: np.ndarray  # (n,) str
    ids: np.ndarray  # (n,)
    features: dict[str, np.ndarray]  # each (n, …), as features.py declares it
    prompts: Prompts
    run: Provenance = field(default_factory=Provenance)
    sampling_temperatures: tuple[float, ...] = ()  # the axis of that name

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        model = f"; model: {self.run.model}" if self.run.model else ""
        labelled = "" if self.labelled.all() else f", {self.labelled.sum():,} labelled"
        return printable(
            f"Scores({len(self):,} questions{labelled}; tasks: {first_few(self.prompts)}{model})"
        )

    @classmethod
    def from_logits(
        cls,
        logits: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        tasks: ArrayLike = "logits",
        option_names: Sequence[str] | None = None,
        hidden_states: ArrayLike | None = None,
    ) -> "Scores":
        """Make `Scores` from any classifier's logits.

        Parameters
        ----------
        logits : array (n, K), or rows of different lengths
            A row for each question. A flat list holds the log-odds of class 1.
        labels : array (n,), optional
            The right class's index, or one of `option_names`. None or "" means that the row has no label.
        tasks : str or array of str
            The name of the task, or a name for each row. A report has metrics for each task.
        option_names : list of str, optional
            The name of each class, in the order of the columns.
        hidden_states : array (n, d), optional
            Any embeddings of the questions, for a probe.

        Examples
        --------
        >>> llmcal.Scores.from_logits([[2.0, 0.1], [0.3, 1.2]], ["ham", "spam"], option_names=["ham", "spam"])
        """
        values = checked_logits(as_numbers(logits))
        names, width = None, values.shape[1]
        if option_names is not None:
            names = [str(name) for name in option_names]
            if isinstance(option_names, str) or not len(set(names)) == len(names) == width:
                raise LlmcalError(f"option_names must be {width} distinct names, one for each column")
        scores = cls.of({"label": checked_labels(labels, values, names), "logprobs": values}, tasks)
        if names:
            scores = scores.with_features(options=[names] * len(values))
        if hidden_states is not None:
            scores = scores.with_features(hidden_state=checked_states(hidden_states, len(values)))
        return scores

    @classmethod
    def from_embeddings(
        cls, embeddings: Any, labels: ArrayLike | None = None, *, option_names: Sequence[str]
    ) -> "Scores":
        """Make `Scores` from any encoder's embeddings. They have no answers until `fit` learns a probe.

        Parameters
        ----------
        embeddings : array (n, d)
            A row for each text.
        labels : array (n,), optional
            The right class's index, or one of `option_names`. None or "" means that the row has no label.
        option_names : list of str
            The name of each class.

        Examples
        --------
        >>> llmcal.Scores.from_embeddings([[0.2, 0.9], [0.7, 0.1]], ["a", "b"], option_names=["a", "b"])
        """
        equal = np.zeros((len(embeddings), len(option_names)))
        scores = cls.from_logits(
            equal, labels, tasks="embeddings", option_names=option_names, hidden_states=embeddings
        )
        return replace(scores, run=Provenance(settings={"embedding": "given"}))

    @classmethod
    def from_probabilities(
        cls, probabilities: ArrayLike, labels: ArrayLike | None = None, *, tasks: ArrayLike = "probabilities"
    ) -> "Scores":
        """Make `Scores` from any classifier's probabilities.

        Parameters
        ----------
        probabilities : array (n, K), or rows of different lengths
            A row for each question. A flat list holds the probability of class 1.
        labels : array (n,), optional
            The right class's index.
        tasks : str or array of str
            The name of the task, or a name for each row. A report has metrics for each task.

        Examples
        --------
        >>> llmcal.Scores.from_probabilities([[0.9, 0.1], [0.3, 0.7]], [0, 1])
        """
        p = checked_probabilities(as_numbers(probabilities))
        logits = np.where(p == -np.inf, p, np.log(p.clip(SMALLEST_PROBABILITY, 1)))
        scores = cls.from_logits(logits, labels, tasks=tasks)
        warn_of_zeros(np.sum(scores.labelled & (p[np.arange(len(p)), scores.labels] <= 0)))
        return scores

    @classmethod
    def from_confidence(
        cls, confidence: ArrayLike, correct: ArrayLike | None = None, *, tasks: ArrayLike = "confidence"
    ) -> "Scores":
        """Make `Scores` from answers that have only a confidence.

        Parameters
        ----------
        confidence : array (n,)
            Each answer's confidence, from 0 to 1.
        correct : array (n,) of bool, optional
            Whether each answer was right.
        tasks : str or array of str
            The name of the task, or a name for each row. A report has metrics for each task.

        Examples
        --------
        >>> llmcal.Scores.from_confidence([0.9, 0.6, 0.8], [True, False, True])
        """
        values = as_numbers(confidence)
        if values.ndim != 1 or not len(values):
            raise LlmcalError(f"give one confidence for each question, not an array of shape {values.shape}")
        refuse(~((values >= 0) & (values <= 1 + ROUNDING)), "have a confidence outside 0 to 1")
        values = values.clip(max=1)
        if correct is None:
            return cls.of({"correct": np.full(len(values), Truth.UNLABELLED), "confidence": values}, tasks)
        given = np.asarray(correct)
        if given.shape != values.shape or given.dtype.kind not in "biuf" or not np.isin(given, (0, 1)).all():
            raise LlmcalError(f"correct must be true or false for each of the {len(values)} confidences")
        warn_of_zeros(np.sum(values == 1 - given))
        return cls.of({"correct": given.astype(int), "confidence": values}, tasks)

    @classmethod
    def of(cls, features: dict[str, np.ndarray], tasks: Any) -> "Scores":
        """Make a record of arrays that have been checked, with row numbers for ids."""
        n = len(next(iter(features.values())))
        names = np.asarray(tasks, dtype=str).astype(object)
        if names.ndim and names.shape != (n,):
            raise LlmcalError(f"there are {n} rows but {names.size} task names")
        return cls(np.broadcast_to(names, n), np.arange(n), features, dict.fromkeys(names.ravel()))

    @property
    def kind(self) -> Kind:
        return Kind.OPTIONS if "logprobs" in self.features else Kind.CONFIDENCE

    @property
    def logprobs(self) -> np.ndarray:
        """(n, K); -inf where a question lacks the option. Confidence alone shows as (right, wrong)."""
        if self.kind is Kind.OPTIONS:
            return self.features["logprobs"]
        confidence = self.features["confidence"]
        return np.log(np.maximum(np.column_stack([confidence, 1 - confidence]), SMALLEST_PROBABILITY))

    @property
    def labels(self) -> np.ndarray:
        """(n,): the column of `logprobs` that is true; Truth.UNLABELLED; or Truth.OTHER where none is."""
        if self.kind is Kind.OPTIONS:
            return self.features["label"]
        correct = self.features["correct"]
        return np.where(correct == Truth.UNLABELLED, Truth.UNLABELLED, 1 - correct)

    @property
    def mask(self) -> np.ndarray:
        """(n, K): which options exist."""
        return self.logprobs > -np.inf

    @property
    def labelled(self) -> np.ndarray:
        return self.labels != Truth.UNLABELLED

    @property
    def answered(self) -> np.ndarray:
        """(n,): the questions that were not set aside."""
        if "set_aside" not in self.features:
            return np.ones(len(self), bool)
        return np.array([reason is None for reason in self.features["set_aside"]], bool)

    @property
    def first_part(self) -> np.ndarray:
        """(n,): the questions that a run took because they come first in their task."""
        return self.features.get("first_part", np.zeros(len(self), bool))

    @property
    def questions(self) -> np.ndarray | None:
        return self.features.get("question")

    @property
    def options(self) -> np.ndarray | None:
        return self.features.get("options")

    @property
    def option_names(self) -> list[str] | None:
        """The options that every question shares, as a classifier's labels are."""
        if self.options is None or not len(self) or not (first := self.options[0]):
            return None
        shared = all(options is first or options == first for options in self.options)
        return list(first) if shared else None

    @property
    def signals(self) -> dict[str, np.ndarray]:
        return self._with_prefix(SIGNAL)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The source's other columns as text, by their headers."""
        return self._with_prefix(COLUMN)

    def _with_prefix(self, prefix: str) -> dict[str, np.ndarray]:
        names = [name for name in self.features if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.features[name] for name in names}

    def with_columns(self, columns: Mapping[str, Sequence[str | None]]) -> "Scores":
        """Replace the source's other columns."""
        features = {name: values for name, values in self.features.items() if not name.startswith(COLUMN)}
        added = {COLUMN + name: as_array(COLUMN, cells) for name, cells in columns.items()}
        return replace(self, features=features | added)

    def question_keys(self) -> np.ndarray | None:
        if "group" in self.features:
            return self.features["group"]
        return repeat_keys(self.tasks, self.ids, self.features.get("fold_key"))

    def with_features(self, **features: np.ndarray | Sequence[Any]) -> "Scores":
        """Add or replace features. Each is given as an array, or as a list with a value for each question."""
        added = {
            name: values if isinstance(values, np.ndarray) else as_array(name, values)
            for name, values in features.items()
        }
        return replace(self, features=self.features | added)

    def without_labels(self, rows: np.ndarray | bool = True) -> "Scores":
        name = "label" if self.kind is Kind.OPTIONS else "correct"
        return self.with_features(**{name: np.where(rows, Truth.UNLABELLED, self.features[name])})

    def take(self, rows: np.ndarray | Sequence[int]) -> "Scores":
        """Select some of the questions.

        Parameters
        ----------
        rows : array of int or bool
            Their positions, or a mask.

        Examples
        --------
        >>> scores.take(scores.tasks == "starter")
        """
        features = {name: values[rows] for name, values in self.features.items()}
        if self.kind is Kind.OPTIONS:
            width = np.flatnonzero((features["logprobs"] > -np.inf).any(axis=0)).max(initial=0) + 1
            for name, values in features.items():
                if OPTION in declared(name).axes:
                    features[name] = values[:, :width]
        tasks = self.tasks[rows]
        kept = set(tasks)
        prompts = {task: prompt for task, prompt in self.prompts.items() if task in kept}
        return replace(self, tasks=tasks, ids=self.ids[rows], features=features, prompts=prompts)

    def with_options_at(self, columns: np.ndarray) -> "Scores":
        """The same questions, which all have the same options, with those in another order."""
        if (columns == np.arange(len(columns))).all():
            return self
        features = {
            name: values[:, columns] if OPTION in declared(name).axes else values
            for name, values in self.features.items()
        }
        labels = np.where(self.labels >= 0, np.argsort(columns)[self.labels], self.labels)
        names = [(self.option_names or [])[column] for column in columns]
        return replace(self, features=features).with_features(label=labels, options=[names] * len(self))

    def by_task(self) -> dict[str, "Scores"]:
        if len(self.prompts) == 1:
            return dict.fromkeys(self.prompts, self)
        return {task: self.take(rows) for task, rows in self.task_rows().items()}

    def task_rows(self) -> dict[str, np.ndarray]:
        if len(self.prompts) == 1:
            return {task: np.arange(len(self)) for task in self.prompts}
        return rows_by(self.tasks, self.prompts)

    def complete_grid(self) -> dict[float, np.ndarray]:
        """The log-probabilities (n, K) under each sampling temperature that every question has."""
        if "tempered_logprobs" not in self.features:
            return {}
        tempered, mask = self.features["tempered_logprobs"], self.mask
        return {
            temperature: np.where(mask, tempered[..., place], -np.inf)
            for place, temperature in enumerate(self.sampling_temperatures)
            if not np.isnan(tempered[..., place][mask]).any()
        }

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each question, as a table of predictions that llmcal reads back.

        Examples
        --------
        >>> scores.to_frame().to_csv("scores.csv", index=False)
        """
        import pandas

        texts = {name: values for name, values in self.features.items() if name in ("question", "answer")}
        columns: dict[str, Any] = {"task": self.tasks, "id": self.ids, **texts}
        if self.kind is Kind.CONFIDENCE:
            correct = [None if label == Truth.UNLABELLED else bool(label == 0) for label in self.labels]
            return pandas.DataFrame(columns | {"confidence": self.features["confidence"], "correct": correct})
        names = self.option_names or [option_name(index) for index in range(self.mask.shape[1])]
        if self.options is not None and not self.option_names:
            columns["options"] = self.options
        named = np.array([*names, self.run.columns.get("other_label", "other"), None], object)
        scores = np.where(self.mask, self.logprobs, np.nan)
        prefix = "logprob" if self.run.raw else "logit"
        columns |= {f"{prefix}_{name}": column for name, column in zip(names, scores.T, strict=True)}
        return pandas.DataFrame(columns | {"label": named[self.labels]})

    def save(self, path: PathLike) -> None:
        """Store the scores, with what produced them, for `load_scores` to read.

        Parameters
        ----------
        path : path
            The Parquet file to write. Its name must end in .parquet.

        Examples
        --------
        >>> scores.save("scores.parquet")
        """
        file = Path(path).expanduser()
        if file.suffix.lower() != ".parquet":
            raise LlmcalError(
                f"{path}: scores are stored as Parquet, so the name must end in .parquet. For a table in "
                "another format, use to_frame()"
            )
        header = {
            "format_version": FORMAT_VERSION,
            "sampling_temperatures": self.sampling_temperatures,
            "run": asdict(self.run),
            "prompts": prompts_to_json(self.prompts),
        }
        ids = as_array("id", [str(name) for name in self.ids])
        write_parquet(file, header, {"task": self.tasks, "id": ids, **self.features})


def rows_by(names: np.ndarray, order: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """The rows that have each name. The names in `order` come first, also where no row has them."""
    rows: dict[str, list[int]] = {name: [] for name in order}
    for row, name in enumerate(names):
        rows.setdefault(name, []).append(row)
    return {name: np.array(indexes, int) for name, indexes in rows.items()}


def repeat_keys(tasks: np.ndarray, ids: np.ndarray, text_keys: np.ndarray | None) -> np.ndarray | None:
    """(n,): equal for repeats of a question, which are known by their text or by their id."""
    if len(set(ids.tolist())) == len(ids):
        return text_keys
    named = list(zip(tasks, map(str, ids), strict=True))
    if len(set(named)) == len(named):
        return text_keys
    first: dict[tuple[str, str], str] = {}
    for row, name in enumerate(named):
        first.setdefault(name, (None if text_keys is None else text_keys[row]) or digest(name))
    return np.array([first[name] for name in named], object)


def warn_of_zeros(count: int) -> None:
    if count:
        warn(
            f"{count} row(s) give the truth probability 0, as when a wrong answer has 1, which would make "
            f"NLL infinite. Zeros count as {SMALLEST_PROBABILITY:g}, so NLL and any T depend on that choice: "
            "give unrounded values"
        )


def from_rows(
    rows: Sequence[Mapping[str, Any]],
    prompts: Prompts,
    run: Provenance,
    sampling_temperatures: Sequence[float] = (),
) -> Scores:
    """Each row has a `task`, an `id`, and any features by name. A feature that it lacks is a gap."""
    names = dict.fromkeys(("task", "id"))
    names |= dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    features = {name: as_array(name, [row.get(name) for row in rows]) for name in names}
    tasks, ids = features.pop("task"), features.pop("id")
    return Scores(tasks, ids, features, prompts, run, tuple(sampling_temperatures))
