"""The named values that a record holds for each question.

First come the features and their axes, then the checks that turn users' arrays into features, and last the
way in which they are stored, as the columns of a Parquet file.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from llmcal.errors import LlmcalError, first_few, first_line
from llmcal.record.files import Output, PathLike, check_replaceable, check_version, write_whole

SMALLEST_PROBABILITY = 1e-12
PROBABILITY_SUM_SLACK = 0.05  # room for probabilities that were rounded before they were saved
ROUNDING = 1e-6  # float32 can take a probability this far past 1
HEADER_KEY = b"llmcal"  # of a Parquet file's metadata


class Truth(IntEnum):
    """What a label says where it names no option. The values are those of `Scores.labels`."""

    UNLABELLED = -1
    OTHER = -2  # the right answer is none of the options


SIGNAL = "signal:"  # before the name of one more measure of confidence, from 0 to 1
COLUMN = "column:"  # before the header of one of the user's other columns

OPTION, SAMPLING_TEMPERATURE, ORDER, DIMENSION = "option", "sampling_temperature", "order", "dimension"


@dataclass(frozen=True)
class Feature:
    dtype: Any
    stored_as: pa.DataType  # of one value
    gap: Any  # stands where a question, or an option, has no value
    axes: tuple[str, ...] = ()  # those that follow the axis of the questions


NUMBER = Feature(np.float64, pa.float64(), np.nan)
COUNT = Feature(np.int64, pa.int32(), 0)
FLAG = Feature(bool, pa.bool_(), False)
TEXT = Feature(object, pa.string(), None)
TEXTS = Feature(object, pa.list_(pa.string()), None)

# By the name of its column in the file.
FEATURES = {
    # Every record has these two, which `Scores` holds apart from the others.
    "task": TEXT,
    "id": TEXT,
    # A record of options has these two.
    "label": replace(COUNT, gap=Truth.UNLABELLED),  # index of the right option
    "logprobs": replace(NUMBER, gap=-np.inf, axes=(OPTION,)),
    # A record of confidence alone has these two.
    "correct": replace(COUNT, gap=Truth.UNLABELLED),  # 1 or 0
    "confidence": NUMBER,
    # The question.
    "fold_key": TEXT,
    "group": TEXT,  # stands in for fold_key once near-duplicates are grouped, which is never stored
    "slice": TEXT,  # its group under --by, which is never stored either
    "question": TEXT,
    "context": TEXT,  # its other columns in the prompt, as a JSON object
    "options": TEXTS,
    "lengths": replace(COUNT, axes=(OPTION,)),  # characters
    "accepted": TEXTS,  # the right answers of an open question
    "drawn": TEXT,  # the sampling design that put it on a sheet
    "skipped": FLAG,  # it was left blank there, though a later row has a label
    "first_part": FLAG,  # it was scored for its place in the task, as under --limit, and not at random
    # How it was put.
    "prompt_digest": TEXT,
    "shots_dropped": COUNT,
    "truncated": FLAG,
    "set_aside": TEXT,  # why it has no answer
    "server_reply": TEXT,  # what a server said of that, in its own words
    "kept_order": FLAG,  # its options refer to each other, so they were not rotated
    # What else the model gave.
    "bounded": replace(FLAG, axes=(OPTION,)),  # the log-probability is only an upper bound
    "tempered_logprobs": replace(NUMBER, axes=(OPTION, SAMPLING_TEMPERATURE)),
    "order_logprobs": replace(NUMBER, axes=(OPTION, ORDER)),
    "prior_logprobs": replace(NUMBER, axes=(OPTION,)),  # without the question
    "hidden_state": Feature(np.float16, pa.float16(), np.nan, (DIMENSION,)),
    "votes": replace(COUNT, axes=(OPTION,)),
    "answer": TEXT,  # as it was written
    "reasoning": TEXT,
    "thought_cut": FLAG,
    "replies": TEXTS,  # every sample and stated confidence, as it was written
    "unparsed": TEXTS,  # those of them that could not be read
}


def declared(name: str) -> Feature:
    if name.startswith(COLUMN):
        return TEXT
    return NUMBER if name.startswith(SIGNAL) else FEATURES[name]


def as_array(name: str, values: Sequence[Any]) -> np.ndarray:
    """Pad one value for each question into one array. None is a gap."""
    feature = declared(name)
    if feature.dtype is object:
        return np.fromiter(values, object, len(values))
    if not feature.axes:
        return np.array([feature.gap if value is None else value for value in values], feature.dtype)
    shapes = [np.shape(value) for value in values if value is not None]
    array = np.full((len(values), *np.max(shapes, axis=0)), feature.gap, feature.dtype)
    for row, value in zip(array, values, strict=True):
        if value is not None:
            row[tuple(slice(size) for size in np.shape(value))] = value
    return array


def as_numbers(rows: Any) -> np.ndarray:
    """Turn a user's lists, arrays or tensors into one array. Rows of unequal length are padded with -inf."""
    try:
        if isinstance(rows, list | tuple):  # perhaps of torch's tensors
            rows = [row.tolist() if hasattr(row, "detach") else row for row in rows]
        if isinstance(rows, list | tuple) and rows and np.ndim(rows[0]) == 1:
            return as_array("logprobs", rows)
        return np.array(rows.tolist() if hasattr(rows, "detach") else rows, dtype=float)
    except (TypeError, ValueError) as error:
        raise LlmcalError(f"expected rows of numbers: {first_line(error)}") from error


def _is_one_score(values: np.ndarray) -> bool:
    """A binary classifier gives only the score of class 1, as (n,) or (n, 1)."""
    return values.ndim == 1 or values.shape[1:] == (1,)


def checked_logits(values: np.ndarray) -> np.ndarray:
    """(n, K). One logit a row is the log-odds of class 1."""
    if _is_one_score(values):
        values = np.column_stack([np.zeros(len(values)), values])
    if values.ndim != 2 or not len(values):
        raise LlmcalError(f"logits must have a row per question and a column per option, not {values.shape}")
    if values.shape[1] < 2 or not np.isfinite(values).all():
        refuse(~(values < np.inf).all(axis=1), "hold NaN or +inf; mark a gap with -inf")
        refuse((values > -np.inf).sum(axis=1) < 2, "have fewer than two options")
    return values


def checked_probabilities(values: np.ndarray) -> np.ndarray:
    """(n, K). One probability a row is that of class 1."""
    if _is_one_score(values):
        values = np.column_stack([1 - values, values])
    present = values != -np.inf
    total = np.where(present, values, 0).sum(axis=-1)
    outside = (present & ~((values >= -ROUNDING) & (values <= 1 + ROUNDING))).any(axis=-1)
    sums_well = (total > 0) & (total <= 1 + PROBABILITY_SUM_SLACK)
    refuse(outside | ~sums_well, "are not probabilities: use from_logits")
    return values


def checked_labels(labels: Any, logits: np.ndarray, names: list[str] | None) -> np.ndarray:
    """(n,): the index of each row's label, which is given as that index or as one of the names."""
    n, width = logits.shape
    if labels is None:
        return np.full(n, Truth.UNLABELLED)
    given = np.asarray(labels.tolist() if hasattr(labels, "detach") else labels)
    if given.shape != (n,):
        raise LlmcalError(f"labels must be {n} option indexes or names, one for each row")
    is_missing = np.zeros(n, bool)
    if given.dtype.kind not in "biuf":
        cells = np.asarray(labels, object)
        blanks = {"", "nan", "<NA>"} - set(names or ())  # as NaN and pandas' NA print
        is_missing[:] = [cell is None or str(cell) in blanks for cell in cells]
        given = np.array(np.where(is_missing, False, cells).tolist())  # False leaves numbers their type
        if is_missing.all() or given.dtype.kind not in "biuf":
            positions = {name: index for index, name in enumerate(names or ())}
            indexes = np.array([positions.get(str(cell), Truth.UNLABELLED) for cell in cells])
            refuse((indexes < 0) & ~is_missing, "have labels that are none of the option_names")
            return np.where(is_missing, Truth.UNLABELLED, indexes)
    if names and _could_be_names(given, names):
        raise LlmcalError("these labels could be indexes, or the options of those names: give them as text")
    valid = (given >= 0) & (given < width) & (given == np.floor(given))
    indexes = np.where(valid, given, 0).astype(int)
    valid &= logits[np.arange(n), indexes] > -np.inf
    refuse(~valid & ~is_missing, "have labels that are not indexes of an option")
    return np.where(is_missing, Truth.UNLABELLED, indexes)


def _could_be_names(labels: np.ndarray, names: list[str]) -> bool:
    """Whether numbers, or True and False, would mean other options as names than they do as indexes."""
    if labels.dtype == bool and [name.lower() for name in names] == ["true", "false"]:
        return True
    return all(name.isdecimal() for name in names) and names != list(map(str, range(len(names))))


def checked_states(states: Any, n: int) -> np.ndarray:
    """Hidden states are stored in float16, so they must fit into it."""
    values = np.asarray(states.detach().cpu().float() if hasattr(states, "detach") else states, np.float32)
    if values.ndim != 2 or len(values) != n:
        raise LlmcalError(f"hidden_states must have a row for each of the {n} questions, not {values.shape}")
    fits = np.abs(values) <= np.finfo(np.float16).max
    refuse(~fits.all(axis=1), "have hidden states that are NaN or over 65,504")
    return values.astype(np.float16)


def refuse(bad: ArrayLike, cause: str) -> None:
    """Raise an error that names the rows under this mask, if there are any."""
    if np.any(bad):
        raise LlmcalError(f"rows {first_few(np.flatnonzero(bad))} {cause}")


class NotScoresError(LlmcalError):
    """A sound Parquet file that holds something other than llmcal's scores."""


class DamagedError(LlmcalError):
    """A file that cannot be read to its end."""


def _has_header(path: PathLike) -> bool:
    with explaining_damage(path):
        return HEADER_KEY in (pq.read_schema(path).metadata or {})


SCORES = Output("a file of scores", _has_header)


def write_parquet(path: PathLike, header: dict[str, Any], features: dict[str, np.ndarray]) -> None:
    """Store each feature as a column, and the header as JSON in the schema's metadata."""
    check_replaceable(path, SCORES)
    option_counts = _option_counts(features["logprobs"]) if "logprobs" in features else None
    columns = {}
    for name, values in features.items():
        feature = declared(name)
        counts = option_counts if OPTION in feature.axes else None
        columns[name] = _nested(values, feature, counts) if feature.axes else _flat(values, feature)
    table = pa.table(columns, metadata={HEADER_KEY: json.dumps(header)})
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, compression="zstd", write_page_checksum=True)
    write_whole(path, buffer.getvalue().to_pybytes())


def read_parquet(path: PathLike, newest: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the features. `newest` is the last known format version."""
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        metadata = file.schema_arrow.metadata or {}
        if HEADER_KEY not in metadata:
            raise NotScoresError(f"{path} is a Parquet file, but not one of llmcal's scores")
        header = json.loads(metadata[HEADER_KEY])
        check_version(path, header.get("format_version"), newest)
        table = file.read()
    features = {}
    for name in table.column_names:
        feature, column = declared(name), table[name].combine_chunks()
        features[name] = padded(column, feature) if feature.axes else as_array(name, column.to_pylist())
    return header, features


@contextmanager
def explaining_damage(path: PathLike) -> Iterator[None]:
    try:
        yield
    except LlmcalError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        raise DamagedError(
            f"{path} is truncated or corrupt ({first_line(error)}). Restore it, or delete it and score again"
        ) from error


def padded(column: pa.Array, feature: Feature) -> np.ndarray:
    """A column of lists, or of lists of equally long lists, as one array."""
    counts = pc.list_value_length(column).fill_null(0).to_numpy()
    items = column.flatten()
    if len(feature.axes) == 2:
        inner = items.flatten().to_numpy(zero_copy_only=False)
        values = inner.reshape(len(items), len(inner) // max(len(items), 1))
    else:
        values = items.to_numpy(zero_copy_only=False)
    width = max(counts.max(initial=0), 1)
    array = np.full((len(counts), width, *values.shape[1:]), feature.gap, feature.dtype)
    array[np.arange(width) < counts[:, None]] = values
    return array


def _option_counts(logprobs: np.ndarray) -> np.ndarray:
    """(n,): how many columns each question has before its padding."""
    present = logprobs > -np.inf
    return np.where(present.any(axis=1), present.shape[1] - present[:, ::-1].argmax(axis=1), 0)


def _flat(values: np.ndarray, feature: Feature) -> pa.Array:
    if feature.dtype is object:
        return pa.array(list(values), feature.stored_as)
    # A count of 0 and a false flag are values. A missing label or confidence is a null.
    missing = (np.isnan(values) | (values == feature.gap)) if feature.gap else None
    return pa.array(values, feature.stored_as, mask=missing)


def _nested(values: np.ndarray, feature: Feature, counts: np.ndarray | None) -> pa.Array:
    width = values.shape[1]
    counts = np.full(len(values), width) if counts is None else np.minimum(counts, width)
    kept = values[np.arange(width) < counts[:, None]]  # (all options of all questions, …)
    items = pa.array(kept.ravel(), feature.stored_as)
    if kept.ndim == 2:
        items = pa.ListArray.from_arrays(np.arange(len(kept) + 1) * kept.shape[1], items)
    return pa.ListArray.from_arrays(np.concatenate([[0], counts.cumsum()]), items)
