"""The columns of a table that hold a score for each option, or a binary classifier's one score."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmcal.data.columns import EMPTY, first_cell, from_lists, holds_lists, labels_in, numbers_in
from llmcal.data.keys import LABEL
from llmcal.data.matching import READINGS, by_name
from llmcal.data.table import Table, caseless, cell_text, column_key, structured, truth, whole
from llmcal.errors import LlmcalError, first_few, warn
from llmcal.record.features import PROBABILITY_SUM_SLACK, ROUNDING
from llmcal.record.prompts import MAX_OPTIONS, are_positions
from llmcal.record.scores import Scores
from llmcal.record.top_lists import ABSENT, upper_bound
from llmcal.settings import ScoreType, SourceSettings

# The word in a score's name, and what it says of the score.
SCORE_WORDS: dict[str, ScoreType] = {"logit": "logit", "logprob": "logprob", "log_prob": "logprob"}
SCORE_WORDS |= dict.fromkeys(("prob", "proba", "probability"), "prob")
# The names of a column that holds all of a row's scores, or a binary classifier's one score.
ONE_COLUMN = SCORE_WORDS | {word + "s": kind for word, kind in SCORE_WORDS.items()}
ONE_COLUMN |= dict.fromkeys(("probabilities", "y_prob", "y_proba", "y_probs"), "prob")
CONFIDENCE = ("confidence",), ("conf", "stated_confidence", "confidence_score")

_NAMES_A_LIST = re.compile("label|class|name|token")  # in the header of a list that may name the scores
_WORDS = "|".join(sorted(SCORE_WORDS, key=len, reverse=True))
_PREFIXED = re.compile(rf"(?P<word>{_WORDS})[\s_-](?P<name>.+)", re.IGNORECASE | re.DOTALL)
_SUFFIXED = re.compile(rf"(?P<name>.+?)[\s_-]+(?P<word>{_WORDS})", re.IGNORECASE | re.DOTALL)
_SUMMARIES = "margin|max|min|mean|sum|top|gap|diff|entropy|score|chosen|pred(icted|iction)?|conf(idence)?"
_SUMMARY = re.compile(rf"(?<![a-z])({_SUMMARIES})(?![a-z])")


@dataclass(frozen=True)
class ScoreColumns:
    keys: list[str]
    type: ScoreType
    values: np.ndarray  # (n, K), or (n, 1) for a binary classifier's one score
    names: list[str]  # of the options; empty where nothing names them
    names_key: str | None = None  # a column of lists beside the scores that names them
    has_positions: bool = True  # the file lists the options in one order, so that a label may be an index

    @property
    def single_class(self) -> str:
        """The class that a binary classifier's one score is for."""
        return self.names[0] if self.names else "1"


def is_header(keys: list[str], named: list[str]) -> bool:
    """A table with labels is read even if no scores are known in it, so that its refusal can give advice."""
    known = {*ONE_COLUMN, *CONFIDENCE[0], *CONFIDENCE[1], *LABEL[0], *LABEL[1], "scores"} - {"true", "y"}
    known |= {column_key(name).partition(".")[0] for name in named}
    return any(key in known or _PREFIXED.fullmatch(key) or _SUFFIXED.fullmatch(key) for key in keys)


def score_columns(table: Table, settings: SourceSettings) -> ScoreColumns | None:
    """Reads the options' scores. Returns None for a table that has none, and may have a confidence."""
    keys = [table.required(name, "--score-columns") for name in settings["score_columns"] or ()]
    if not keys and not settings["confidence_column"]:
        keys = _usual_columns(table)
    if not keys:
        return None
    types = [_type_and_name(table, key)[0] for key in keys]
    names = [_type_and_name(table, key)[1] for key in keys]
    names_key, has_positions = None, True
    if len(keys) == 1 and holds_lists(table, keys[0]):
        names_key = _list_of_names(table, keys[0])
        values, names = from_one_column(table, keys[0], names_key)
        has_positions = len(set(table.texts(names_key))) == 1 if names_key else not names
        if not types[0] and are_probabilities(values):
            types = ["prob"]
    else:
        # `class_0` and `class_10` are the classes 0 and 10.
        numbered = [re.fullmatch(r"(class|label)[\s_-]?(\d+)", name, re.IGNORECASE) for name in names]
        names = [match[2] for match in numbered if match] if all(numbered) else list(filter(None, names))
        values = numbers_in(table, keys)
    score_type = settings["score_type"] or (None if None in types else types[0])
    if not score_type:
        raise LlmcalError(
            f"{table.path}: nothing says what kind of score is in {first_few(table.headers(keys))}. Pass "
            "--score-type logit, logprob or prob"
        )
    if not settings["score_type"] and len(set(types)) > 1:
        first = [key for key, kind in zip(keys, types, strict=True) if kind == types[0]]
        raise LlmcalError(
            f"{table.path} needs option columns of one kind; it has {first_few(table.headers(keys), 8)}. "
            f"Name them, as in --score-columns {table.quoted(first)}"
        )
    # Numbered or lettered options mean the same classes in whatever order they were saved.
    are_letters = not settings["score_columns"] and all(len(name) == 1 for name in names)
    ranks = _numbers_in(names) or [ord(name.upper()[0]) for name in names if are_letters]
    if len(ranks) > 1:
        order = np.argsort(ranks, kind="stable")
        values, names = values[:, order], [names[index] for index in order]
        keys = [keys[index] for index in order] if len(keys) > 1 else keys
    return ScoreColumns(keys, score_type, values, names, names_key, has_positions)


def are_probabilities(values: np.ndarray) -> bool:
    present = np.where(values == EMPTY, 0, values)
    return bool((present >= 0).all() and np.allclose(present.sum(axis=1), 1, atol=PROBABILITY_SUM_SLACK))


def _usual_columns(table: Table) -> list[str]:
    candidates = [key for key in table.names if key not in ONE_COLUMN]
    for pattern in (_PREFIXED, _SUFFIXED):
        keys = [key for key in candidates if pattern.fullmatch(table.names[key]) and table.column([key])]
        if len(keys) > 1:
            return _without_summaries(table, keys)
    single = [key for key in table.names if _type_and_name(table, key)[0]]
    found = [key for key in single if holds_lists(table, key)]
    if not found and not table.find(None, CONFIDENCE, "--confidence-column"):
        found = single or [key for key in table.names if key == "scores" and holds_lists(table, key)]
    if len(found) > 1:
        raise LlmcalError(
            f"{table.path} has the scores {first_few(table.headers(found))}: say which, as in "
            f"--score-columns {table.quoted(found[:1])}"
        )
    return found


def from_one_column(table: Table, key: str, names_key: str | None = None) -> tuple[np.ndarray, list[str]]:
    """Returns the scores, with their names if the cells or a list beside them give any."""
    if names_key:
        cells = zip(table.cells(names_key), table.cells(key), strict=True)
        rows = [_by_label({"labels": structured(names), "scores": structured(row)}) for names, row in cells]
    elif _by_label(first_cell(table, key)):
        rows = list(map(_by_label, table.cells(key)))
    else:
        return from_lists(table, key), []
    table.flag([not row for row in rows], f"its {table.names[key]} must give each label one score")
    table.refuse_problems()
    orders = {tuple(row) for row in rows}
    names = list(rows[0]) if len(orders) == 1 else sorted(set().union(*orders))
    if len(names) > MAX_OPTIONS:
        raise LlmcalError(f"{table.path}: {table.names[key]} has over {MAX_OPTIONS:,} different labels")
    in_order = replace(table, columns={key: [[row.get(name) for name in names] for row in rows]})
    return from_lists(in_order, key), names


def _by_label(cell: Any) -> dict[str, Any]:
    """Reads a map from label to score, or the output of transformers' pipelines. Anything else gives {}."""
    cell = structured(cell)
    if isinstance(cell, list) and len(cell) == 1:  # the result for one text may come in a list of its own
        cell = cell[0]
    with suppress(KeyError, TypeError, ValueError, IndexError):
        if not isinstance(cell, dict):
            pairs = [(item["label"], item["score"]) for item in cell]
        elif "scores" in cell:
            pairs = list(zip(cell["labels"], cell["scores"], strict=True))
        else:
            pairs = [] if "score" in cell and "label" in cell else list(cell.items())
        by_label = {cell_text(label): score for label, score in pairs}
        return by_label if len(by_label) == len(pairs) else {}
    return {}


def _list_of_names(table: Table, key: str) -> str | None:
    """Finds a list beside the scores that has the same labels in every row, in any order."""
    orders, first = {}, first_cell(table, key)
    for other in filter(_NAMES_A_LIST.search, table.names):
        names = first_cell(table, other)
        if other == key or _by_label(first) or not isinstance(names, list) or len(names) != len(first):
            continue
        found = {tuple(labels_in(structured(cell))) for cell in table.cells(other)}
        is_one_hot = set(map(cell_text, names)) <= {"0", "1"}
        if len(set(map(frozenset, found))) == 1 and not is_one_hot:
            orders[other] = len(found)
        elif "token" in other:
            raise LlmcalError(
                f"{table.path}: {table.names[key]} has a value for each of the {table.names[other]} of a "
                "reply, not for each option. Save the answer's own probability in a column named confidence"
            )
    return max(orders, key=orders.__getitem__, default=None)


def _numbers_in(names: list[str]) -> list[int]:
    """Returns each name's number, if the names are numbers or a series such as p_0, p_1 and p_2."""
    if all(re.fullmatch(r"-?\d{1,9}", name) for name in names):
        return list(map(int, names))
    numbers = [int(digits) for name in names for digits in re.findall(r"\d{1,9}", name)]
    is_series = len({re.sub(r"\d+", "#", name) for name in names}) == 1
    counts = [list(range(first, first + len(names))) for first in (0, 1)]
    return numbers if is_series and sorted(numbers) in counts else []


def _type_and_name(table: Table, key: str) -> tuple[ScoreType | None, str]:
    if key in ONE_COLUMN:
        return ONE_COLUMN[key], ""
    header = table.names[key]
    if match := _PREFIXED.fullmatch(header) or _SUFFIXED.fullmatch(header):
        return SCORE_WORDS[match["word"].lower()], re.sub(r"^([\s_]|-\s)+", "", match["name"])
    return None, header


def _without_summaries(table: Table, keys: list[str]) -> list[str]:
    """`logprob_margin` is named like an option, and would win every row."""
    names = {key: _type_and_name(table, key)[1] for key in keys}
    doubtful = [key for key in keys if _SUMMARY.search(names[key].casefold())]
    others = [key for key in keys if key not in doubtful]
    if len(others) > 2 and are_positions([names[key] for key in others[:-1]]) and len(names[others[-1]]) > 2:
        doubtful.append(others[-1])
    if doubtful and (label := table.find(None, LABEL, "--label-column")):
        classes = set(map(str.casefold, table.texts(label)))
        doubtful = [key for key in doubtful if names[key].casefold() not in classes]
    sound = [key for key in keys if key not in doubtful]
    if doubtful and len(sound) > 1:
        raise LlmcalError(
            f"{table.path}: {first_few(table.headers(doubtful))} may not be an option. Name the options' "
            f"columns, as in --score-columns {table.quoted(sound)}"
        )
    return [] if doubtful else keys


def from_options(
    table: Table, columns: ScoreColumns, written: list[str], settings: SourceSettings, tasks: Any
) -> Scores:
    """Returns unlabelled scores. The `written` labels are needed to tell what the scores are for."""
    values, names = columns.values, columns.names
    if values.shape[1] == 1:
        values, names = _both_classes(table, columns, values[:, 0], written)
    elif written and not settings["answer_format"]:
        _refuse_doubtful_positions(table, columns, Counter(map(whole, written)))
    if columns.type == "prob":
        values = _checked_probabilities(table, values)
    table.flag((values != EMPTY).sum(axis=1) < 2, "it has fewer than two options")
    if table.problems:  # it is refused once its labels' faults are known too
        values = np.full(values.shape, 1 / values.shape[1])
    names = names or [str(index) for index in range(values.shape[1])]
    wrap = Scores.from_probabilities if columns.type == "prob" else Scores.from_logits
    return wrap(values, tasks=tasks).with_features(options=[names] * len(table))


def _both_classes(
    table: Table, columns: ScoreColumns, score: np.ndarray, written: list[str]
) -> tuple[np.ndarray, list[str]]:
    """One column is the score of class 1, or of the class in its name."""
    table.flag(score == EMPTY, f"its {table.names[columns.keys[0]]} is empty")
    score = np.where(score == EMPTY, np.nan, score)
    if columns.type == "logprob":
        other = np.log(np.maximum(-np.expm1(np.minimum(score, 0)), 1e-12))
    else:
        other = 1 - score if columns.type == "prob" else np.zeros(len(score))
    seen = {caseless(whole(text)): whole(text) for text in written}
    name = columns.single_class
    if caseless(name) in seen and len(seen) == 2 and truth(name) is None:
        return np.column_stack([other, score]), [*(seen.keys() - {caseless(name)}), name]
    if len(seen) > 2 or any(truth(text) is None and text != "-1" for text in seen):
        # prob_1 could be the class named 1, or the second of the classes 1 and 2.
        words = [text for text in seen.values() if not text.isdecimal()]
        naming = f", or name the column after its class, as in {columns.type}_{words[0]}" if words else ""
        raise LlmcalError(
            f"{table.path} has one score, but its labels are {first_few(seen.values())}. Write them as 1 for "
            f"the class that the score is for and 0 for the other{naming}"
        )
    pair = [score, other] if truth(name) is False else [other, score]
    return np.column_stack(pair), ["-1" if "-1" in seen else "0", "1"]


def _refuse_doubtful_positions(table: Table, columns: ScoreColumns, labels: Counter[str]) -> None:
    """A score's position may be no class: pipelines sort by score, and may not keep their classes' order."""
    values, numbers, is_listed = columns.values, _numbers_in(columns.names), len(columns.keys) == 1
    by_position = columns.has_positions and (is_listed or len(numbers) > 2 or numbers == [1, 2])
    is_sorted = (values[:, 1:] <= values[:, :-1]).all() or (values[:, 1:] >= values[:, :-1]).all()
    has_rare_class = len(labels) <= 2 and max(labels.values()) >= 0.9 * labels.total()  # it may never win
    if by_position and is_sorted and len(set(values[:1000, 0])) >= 10 and not has_rare_class:
        raise LlmcalError(
            f"{table.path}: the scores are sorted in every row, so their positions seem to be ranks. Save "
            "each with its label. If they are in the classes' order, pass --answer-format index0|letter|text"
        )
    are_indexes = all(label.isdecimal() and label not in columns.names for label in labels)
    may_count_from_1 = numbers[:1] == [1] and "0" not in labels
    if are_indexes and (may_count_from_1 or not (numbers or columns.has_positions)):
        raise LlmcalError(
            f"{table.path}: the labels are numbers, and the scores are named {first_few(columns.names, 12)}. "
            "Write the labels as those names. If they count in that order, from 0 or from 1, pass "
            "--answer-format index0|index1"
        )


def against_top(table: Table, key: str, scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows in which this column names an option, and those in which that has the top score."""
    texts, names, logprobs = table.texts(key), tuple(scores.option_names or ()), scores.logprobs
    found = []
    for read in (READINGS | {"text": by_name}).values():
        known = {text: read(text, names) for text in set(texts)}
        indexes = np.array([-1 if known[text] is None else known[text] for text in texts])
        is_top = logprobs[np.arange(len(texts)), indexes] >= logprobs.max(axis=1)
        found.append((indexes >= 0, (indexes >= 0) & is_top))
    return max(found, key=lambda masks: (masks[0].sum(), masks[1].sum()))


def compare_with_top(table: Table, predicted: str, scores: Scores, columns: ScoreColumns) -> None:
    """A few answers may differ from the top score, by sampling or a threshold. A whole class may not."""
    is_read, is_top = against_top(table, predicted, scores)
    if not (differing := np.flatnonzero(is_read & ~is_top).tolist()):
        return
    texts, is_single = np.array(table.texts(predicted)), columns.values.shape[1] == 1
    never_top = [count for text, count in Counter(texts[differing]).items() if text not in texts[is_top]]
    said = (
        f"{table.path}: {table.names[predicted]} is not the option with the top score in {len(differing):,} "
        f"of {len(table):,} rows ({table.unit} {first_few(table.numbers[row] for row in differing)})"
    )
    if len(differing) > is_read.sum() / 4 or max(never_top, default=0) >= (1 if is_single else 3):
        cause = "The scores may be misnamed: mend their names"
        if is_single and columns.type == "prob":
            cause = f"If the score is that answer's, pass --confidence-column {table.quoted(columns.keys)}"
        raise LlmcalError(f"{said}. {cause}. To judge the scores as they are, pass --prediction-column none")
    warn(f"{said}. It is the top score that is judged")


def _checked_probabilities(table: Table, values: np.ndarray) -> np.ndarray:
    present = (values != EMPTY) & ~np.isnan(values)
    totals = np.where(present, values, 0).sum(axis=1)
    if (np.abs(totals - 100) <= 100 * PROBABILITY_SUM_SLACK).all():
        warn(f"{table.path}: each row sums to 100, so its probabilities are read as per cent")
        values, totals = values / 100, totals / 100
    outside = (present & ((values < -ROUNDING) | (values > 1 + ROUNDING))).any(axis=1)
    advice = "name the columns logit_* or pass --score-type logit for logits, or write percentages as 72%"
    table.flag(outside, f"its values lie outside 0 to 1: {advice}")
    sound = outside | np.isnan(values).any(axis=1) | ((totals > 0) & (totals <= 1 + PROBABILITY_SUM_SLACK))
    for row in np.flatnonzero(~sound).tolist():
        table.problems.append((table.numbers[row], f"its probabilities sum to {totals[row]:.3g}"))
    return values


def with_bounds(scores: Scores, table: Table, columns: ScoreColumns) -> Scores:
    """Replaces each -9999, a server's mark for an option outside its top list, by an upper bound."""
    absent = scores.logprobs == ABSENT
    rows = np.flatnonzero(scores.labels >= 0)
    # Among bare logits it may only mask an option that the question lacks.
    hides_an_answer = absent[rows, scores.labels[rows]].any()
    if not absent.any() or (columns.type == "logit" and not hides_an_answer):
        return scores
    values = scores.logprobs.copy()
    for row in np.flatnonzero(absent.any(axis=1)):
        listed = values[row][(values[row] != EMPTY) & ~absent[row]]
        bound = upper_bound(listed, absent[row].sum()) if columns.type == "logprob" else listed.min(initial=0)
        values[row, absent[row]] = bound
    warn(
        f"{table.path}: -9999 marks an absent option in {absent.any(axis=1).sum():,} row(s). The most that "
        "such an option could have had stands in for its value"
    )
    return scores.with_features(logprobs=values, bounded=absent)
