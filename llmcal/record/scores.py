"""The record in the middle: scoring writes it, and everything else reads it."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from llmcal.errors import LlmcalError, first_few, first_line, warn
from llmcal.record.files import PathLike, check_version, write_whole
from llmcal.record.provenance import Provenance

FORMAT_VERSION = 1
UNLABELLED = -1
SAMPLING_GRID = (0.0, 0.3, 0.7, 1.0, 1.5, 2.0)  # sampling temperatures; 0 is greedy
SMALLEST_PROBABILITY = 1e-12
PROBABILITY_SUM_SLACK = 0.05  # room for probabilities that were rounded before they were saved


class NotScoresError(LlmcalError):
    """A sound Parquet file that holds something other than llmcal's scores."""


# Columns that a source may lack: attribute -> (name in the file, type, value of a gap).
_OPTIONAL: dict[str, tuple[str, pa.DataType, Any]] = {
    "fold_keys": ("fold_key", pa.string(), None),
    "questions": ("question", pa.string(), None),
    "options": ("options", pa.list_(pa.string()), None),
    "prompt_digests": ("prompt_digest", pa.string(), None),
    "shots_dropped": ("shots_dropped", pa.int32(), 0),
    "truncated": ("truncated", pa.bool_(), False),
    "lengths": ("lengths", pa.list_(pa.int32()), 0),
    "bounded": ("bounded", pa.list_(pa.bool_()), False),
    "tempered": ("tempered_logprobs", pa.list_(pa.list_(pa.float64())), np.nan),
}
_PER_OPTION = ("logprobs", "lengths", "bounded", "tempered")


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """Each option's log-probability, for n questions with up to K options."""

    logprobs: np.ndarray  # (n, K); -inf where a question lacks the option
    labels: np.ndarray  # (n,) index of the right option, or UNLABELLED
    tasks: np.ndarray  # (n,) str
    ids: np.ndarray  # (n,)
    provenance: dict[str, Provenance]  # by task, in the order of the report
    fold_keys: np.ndarray | None = None  # (n,) hex digest of the question and its options
    questions: np.ndarray | None = None  # (n,) str
    options: np.ndarray | None = None  # (n,) list of str
    prompt_digests: np.ndarray | None = None  # (n,) str
    shots_dropped: np.ndarray | None = None  # (n,) int
    truncated: np.ndarray | None = None  # (n,) bool
    lengths: np.ndarray | None = None  # (n, K) characters
    bounded: np.ndarray | None = None  # (n, K) the value is only an upper bound
    tempered: np.ndarray | None = None  # (n, K, G) under each sampling temperature; NaN if not stored
    sampling_temperatures: tuple[float, ...] = ()  # (G,); 0 is greedy

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Scores({len(self):,} questions; tasks: {first_few(self.provenance)})"

    @property
    def mask(self) -> np.ndarray:
        """(n, K): which options exist."""
        return self.logprobs > -np.inf

    @classmethod
    def from_logits(
        cls, logits: ArrayLike, labels: ArrayLike | None = None, *, tasks: ArrayLike = "logits"
    ) -> "Scores":
        """Wrap any classifier's logits, a row per question. Rows may differ in length."""
        values = as_logits(logits)
        names = np.asarray(tasks, dtype=str).astype(object)
        if names.ndim and names.shape != (len(values),):
            raise LlmcalError(f"there are {len(values)} rows of logits but {names.size} task names")
        provenance = {name: Provenance() for name in dict.fromkeys(names.ravel())}
        names = np.broadcast_to(names, len(values))
        return cls(values, _as_labels(labels, values), names, np.arange(len(values)), provenance)

    @classmethod
    def from_probabilities(
        cls, probabilities: ArrayLike, labels: ArrayLike | None = None, *, tasks: ArrayLike = "probabilities"
    ) -> "Scores":
        """Wrap probabilities, a row per question. A flat list is P(class 1) of a binary classifier."""
        p = _as_rows(probabilities)
        if p.ndim == 1:
            p = np.column_stack([1 - p, p])
        present = p != -np.inf
        total = np.where(present, p, 0).sum(axis=-1)
        bad = (present & ~((p >= 0) & (p <= 1))).any(axis=-1) | ~(total > 0)
        if (bad := bad | (total > 1 + PROBABILITY_SUM_SLACK)).any():
            raise LlmcalError(f"rows {first_few(np.flatnonzero(bad))} are not probabilities: use from_logits")
        logits = np.where(present, np.log(np.maximum(p, SMALLEST_PROBABILITY)), -np.inf)
        scores = cls.from_logits(logits, labels, tasks=tasks)
        if zeros := np.sum((scores.labels >= 0) & (p[np.arange(len(p)), scores.labels] == 0)):
            warn(
                f"{zeros} right answer(s) had probability 0, which would make NLL infinite. Zeros count as "
                f"{SMALLEST_PROBABILITY:g}, so NLL and T depend on that choice: give unrounded values"
            )
        return scores

    def take(self, rows: np.ndarray | Sequence[int]) -> "Scores":
        """The questions at these indexes, or under this boolean mask."""
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        width = np.flatnonzero((arrays["logprobs"] > -np.inf).any(axis=0)).max(initial=0) + 1
        arrays |= {name: arrays[name][:, :width] for name in _PER_OPTION if name in arrays}
        kept = set(arrays["tasks"])
        changes: dict[str, Any] = {"provenance": {t: p for t, p in self.provenance.items() if t in kept}}
        changes |= arrays
        return replace(self, **changes)

    def task_rows(self) -> dict[str, np.ndarray]:
        if len(self.provenance) == 1:
            return {next(iter(self.provenance)): np.arange(len(self))}
        rows: dict[str, list[int]] = {name: [] for name in self.provenance}
        for row, name in enumerate(self.tasks):
            rows[name].append(row)
        return {name: np.array(indexes) for name, indexes in rows.items()}

    def save(self, path: PathLike) -> None:
        columns = {
            "task": pa.array(self.tasks, pa.string()),
            "id": pa.array([str(name) for name in self.ids], pa.string()),
            "label": pa.array(self.labels, pa.int32(), mask=self.labels == UNLABELLED),
        }
        mask = self.mask
        counts = mask.shape[1] - mask[:, ::-1].argmax(axis=1)
        layout = {"logprobs": ("logprobs", pa.list_(pa.float64()), None), **_OPTIONAL}
        for attribute, (name, kind, _) in layout.items():
            if (values := getattr(self, attribute)) is not None:
                if attribute in _PER_OPTION:
                    values = [row[:count].tolist() for row, count in zip(values, counts, strict=True)]
                columns[name] = pa.array(values, kind)
        header = {
            "format_version": FORMAT_VERSION,
            "sampling_temperatures": self.sampling_temperatures,
            "provenance": {task: asdict(source) for task, source in self.provenance.items()},
        }
        buffer = pa.BufferOutputStream()
        table = pa.table(columns, metadata={"llmcal": json.dumps(header)})
        pq.write_table(table, buffer, compression="zstd", write_page_checksum=True)
        write_whole(path, buffer.getvalue().to_pybytes())


def read_scores(path: PathLike) -> Scores:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            if b"llmcal" not in (metadata := file.schema_arrow.metadata or {}):
                raise NotScoresError(f"{path} is a Parquet file, but not one of llmcal's scores")
            header = json.loads(metadata[b"llmcal"])
            check_version(path, header.get("format_version"), FORMAT_VERSION)
            columns = file.read().to_pydict()
        columns["label"] = [UNLABELLED if label is None else label for label in columns["label"]]
        provenance = {task: Provenance.from_json(source) for task, source in header["provenance"].items()}
        scores = from_columns(
            provenance,
            header["sampling_temperatures"],
            logprobs=columns["logprobs"],
            labels=columns["label"],
            tasks=columns["task"],
            ids=columns["id"],
            **{attribute: columns.get(name) for attribute, (name, _, _) in _OPTIONAL.items()},
        )
        scores.task_rows()
    except LlmcalError:
        raise
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise LlmcalError(
            f"{path} is truncated or corrupt ({first_line(error)}). Restore it, or delete it and score again"
        ) from error
    return scores


def from_columns(
    provenance: dict[str, Provenance], sampling_temperatures: Sequence[float] = (), **columns: Any
) -> Scores:
    """Build a record from plain lists, named as its attributes. Per-option lists may be ragged."""
    gaps = {"logprobs": -np.inf, "labels": UNLABELLED} | {a: gap for a, (_, _, gap) in _OPTIONAL.items()}
    arrays: dict[str, Any] = {}
    for name, rows in columns.items():
        if rows is None:
            continue
        if name in _PER_OPTION:
            arrays[name] = _pad(rows, gaps[name])
        elif gaps.get(name) is None:
            arrays[name] = np.fromiter(rows, object, len(rows))
        else:
            arrays[name] = np.array(rows, type(gaps[name]))
    return Scores(provenance=provenance, sampling_temperatures=tuple(sampling_temperatures), **arrays)


def concat(parts: Sequence[Scores]) -> Scores:
    """Join records end to end. What only some of them hold is a gap in the others."""
    if len(parts) == 1:
        return parts[0]
    grid = sorted({tau for part in parts for tau in part.sampling_temperatures})
    width = max(part.logprobs.shape[1] for part in parts)
    starts = np.cumsum([0, *map(len, parts)])
    arrays: dict[str, Any] = {}
    for name in (column.name for column in fields(Scores)):
        held = [(s, p, v) for s, p in zip(starts, parts, strict=False) if (v := getattr(p, name)) is not None]
        if not held or not isinstance(held[0][2], np.ndarray):
            continue
        gap = _OPTIONAL[name][2] if name in _OPTIONAL else {"logprobs": -np.inf, "labels": 0}.get(name)
        joined = np.full((starts[-1], width, len(grid))[: held[0][2].ndim], gap)
        for start, part, values in held:
            where: list[Any] = [slice(start, start + len(part)), slice(part.logprobs.shape[1])]
            where.append([grid.index(tau) for tau in part.sampling_temperatures])
            joined[tuple(where[: values.ndim])] = values
        arrays[name] = joined
    provenance = {task: source for part in parts for task, source in part.provenance.items()}
    return Scores(provenance=provenance, sampling_temperatures=tuple(grid), **arrays)


def pool(parts: Sequence[Scores]) -> Scores:
    """Join scores that may stand together: one model's, and no task twice."""
    sources = [source for part in parts for source in part.provenance.values()]
    if not sources:
        raise LlmcalError("there are no scores")
    if other := next((source for source in sources if not source.same_model(sources[0])), None):
        raise LlmcalError(f"cannot mix models: {sources[0].model_label()} and {other.model_label()}")
    if twice := [task for task, n in Counter(t for part in parts for t in part.provenance).items() if n > 1]:
        raise LlmcalError(f"{first_few(twice)} is given twice, and two runs of one task are never pooled")
    return concat(parts)


def as_logits(logits: ArrayLike, one_row: bool = False) -> np.ndarray:
    """Check users' logits, and pad them to (n, K) with -inf. With `one_row`, (K,) passes too."""
    given = _as_rows(logits)
    values = given[None] if one_row and given.ndim == 1 else given
    if values.ndim != 2 or not len(values):
        raise LlmcalError(f"logits must have a row per question and a column per option, not {values.shape}")
    if not np.isfinite(values).all() or values.shape[1] < 2:
        if (bad := ~(values < np.inf).all(axis=1)).any():
            raise LlmcalError(f"rows {first_few(np.flatnonzero(bad))} hold NaN or +inf; mark a gap with -inf")
        if (bad := (values > -np.inf).sum(axis=1) < 2).any():
            raise LlmcalError(f"rows {first_few(np.flatnonzero(bad))} have fewer than two options")
    return given


def _as_rows(rows: Any) -> np.ndarray:
    try:
        if isinstance(rows, list | tuple) and rows and np.ndim(rows[0]) == 1:
            return _pad(rows, -np.inf)
        return np.array(rows.tolist() if hasattr(rows, "detach") else rows, dtype=float)
    except (TypeError, ValueError) as error:
        raise LlmcalError(f"expected rows of numbers: {first_line(error)}") from error


def _pad(rows: Sequence[Any], gap: Any) -> np.ndarray:
    counts = np.array([len(row) for row in rows])
    flat = np.array([value for row in rows for value in row], dtype=type(gap))
    padded = np.full((len(rows), counts.max(), *flat.shape[1:]), gap)
    padded[np.arange(counts.max()) < counts[:, None]] = flat
    return padded


def _as_labels(labels: ArrayLike | None, logits: np.ndarray) -> np.ndarray:
    n, width = logits.shape
    if labels is None:
        return np.full(n, UNLABELLED)
    given = np.asarray(labels)
    if given.shape != (n,) or given.dtype.kind not in "biuf":
        raise LlmcalError(f"labels must be {n} option indexes, one for each row")
    valid = (given >= 0) & (given < width) & (given == np.floor(given))
    indexes = np.where(valid, given, 0).astype(int)
    if not (valid := valid & (logits[np.arange(n), indexes] > -np.inf)).all():
        raise LlmcalError(
            f"the labels of rows {first_few(np.flatnonzero(~valid))} are not indexes of an option"
        )
    return indexes
