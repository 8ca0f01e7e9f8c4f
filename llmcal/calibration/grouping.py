"""The groups into which a column sorts questions, for --by and for the report's search.

A column may hold names or addresses. So only a value that many questions share names a group.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from scipy.sparse import coo_array
from scipy.special import bdtr

from llmcal.data.marking import option_texts
from llmcal.data.table import caseless, cell_text, column_key, is_plain_number, whole
from llmcal.errors import LlmcalError, first_few
from llmcal.record.prompts import option_name
from llmcal.record.scores import Kind, Scores
from llmcal.stats.batch import OTHER_SLICE, Batch, OptionBatch, numbered
from llmcal.stats.metrics import auroc

FEWEST_IN_A_GROUP = 20  # distinct labelled questions
MOST_GROUPS = 100
MOST_CODES = 10  # a column with more distinct numbers is cut into ranges
RANGES = 4
LONGEST_NAME = 200  # characters
EMPTY = "(empty)"
# Hendrycks et al. (2021) sort MMLU's subjects into these.
MMLU_CATEGORIES = {
    "STEM": "abstract_algebra astronomy college_biology college_chemistry college_computer_science "
    "college_mathematics college_physics computer_security conceptual_physics electrical_engineering "
    "elementary_mathematics high_school_biology high_school_chemistry high_school_computer_science "
    "high_school_mathematics high_school_physics high_school_statistics machine_learning",
    "humanities": "formal_logic high_school_european_history high_school_us_history "
    "high_school_world_history international_law jurisprudence logical_fallacies moral_disputes "
    "moral_scenarios philosophy prehistory professional_law world_religions",
    "social sciences": "econometrics high_school_geography high_school_government_and_politics "
    "high_school_macroeconomics high_school_microeconomics high_school_psychology human_sexuality "
    "professional_psychology public_relations security_studies sociology us_foreign_policy",
    "other": "anatomy business_ethics clinical_knowledge college_medicine global_facts human_aging "
    "management marketing medical_genetics miscellaneous nutrition professional_accounting "
    "professional_medicine virology",
}
CATEGORY_OF = {subject: name for name, subjects in MMLU_CATEGORIES.items() for subject in subjects.split()}

Source = Literal["column", "task", "category", "length", "answer", "letter"]

FEWEST_IN_A_CLASS = 5  # a class of one row would predict any column
BELOW_CHANCE = 1e-4  # the p-value at which a group is right less often than guessing could make it


@dataclass(frozen=True)
class Grouping:
    column: str
    source: Source  # one of the user's columns, or what llmcal makes this one from
    cuts: list[float]  # between the ranges, if it holds numbers. A range includes its upper end.
    groups: list[str]  # any other value falls under OTHER_SLICE

    @classmethod
    def of(cls, column: str, source: Source, cells: np.ndarray) -> Self:
        """Finds the groups among these cells, which are those of distinct labelled questions."""
        counts = Counter(cells.tolist())
        unlisted = cls(column, source, _cuts(counts) if source in ("column", "length") else [], [])
        sizes: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        for cell, count in counts.most_common():
            name = unlisted._range_or_text(cell)
            sizes[spellings.setdefault(_comparable(name), name)] += count
        large = [name for name, size in sizes.most_common(MOST_GROUPS) if size >= FEWEST_IN_A_GROUP]
        places = {name: place for place, name in enumerate(unlisted._ranges)}
        groups = sorted(large, key=lambda name: (places.get(name, len(places)), name))
        if len(cells) - sum(sizes[name] for name in groups) >= FEWEST_IN_A_GROUP:
            groups.append(OTHER_SLICE)
        return cls(column, source, unlisted.cuts, list(dict.fromkeys(groups)))

    def group_of(self, cell: str | None) -> str:
        """The cell may also be a group's name."""
        return self._by_key.get(_comparable(self._range_or_text(cell)), OTHER_SLICE)

    def groups_of(self, cells: np.ndarray) -> np.ndarray:
        distinct, places = numbered(cells)
        return np.array([self.group_of(cell) for cell in distinct], object)[places]

    def attach(self, scores: Scores) -> Scores:
        """Gives each question its group. Without the column, all fall under OTHER_SLICE."""
        cells = cells_of(scores, self.column, self.source)
        names = np.full(len(scores), OTHER_SLICE, object) if cells is None else self.groups_of(cells)
        return scores.with_features(slice=names)

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {_comparable(name): name for name in self.groups}

    @cached_property
    def _ranges(self) -> list[str]:
        ends = [f"{cut:.15g}" for cut in self.cuts]
        inner = [f"{low} to {high}" for low, high in pairwise(ends)]
        return [f"up to {ends[0]}", *inner, f"over {ends[-1]}"] if ends else []

    def _range_or_text(self, cell: str | None) -> str:
        if cell and self.cuts and is_plain_number(cell):
            return self._ranges[sum(float(cell) > cut for cut in self.cuts)]
        return cell[:LONGEST_NAME] if cell else EMPTY


def columns_of(scores: Scores) -> dict[str, Source]:
    """What these questions can be grouped by. One of the user's columns hides `length` or `category`."""
    found: dict[str, Source] = {"task": "task"} if len(scores.prompts) > 1 else {}
    if len(scores.prompts) > 1 and all(map(category_of, scores.prompts)):
        found["category"] = "category"
    if scores.questions is not None:
        found["length"] = "length"
    context = [name for prompt in scores.prompts.values() if prompt for name in prompt.context_columns]
    found |= dict.fromkeys([*context, *scores.columns], "column")
    if scores.kind is Kind.OPTIONS or "answer" in scores.features:
        found["answer"] = "answer" if scores.option_names or scores.kind is Kind.CONFIDENCE else "letter"
    return found


def cells_of(scores: Scores, column: str, source: Source) -> np.ndarray | None:
    """(n,): each question's text in this column. None if the scores lack it."""
    contexts = (json.loads(text or "{}") for text in scores.features.get("context", [None] * len(scores)))
    if source == "column":
        key = column_key(column)
        if own := [cells for name, cells in scores.columns.items() if column_key(name) == key]:
            return own[0]
        cells = [cell_text(context.get(column)) for context in contexts]
        return np.array(cells, object) if any(cells) else None
    if source == "length":
        if scores.questions is None:
            return None
        rows = zip(scores.questions, contexts, strict=True)
        cells = [str(len(text or "") + sum(len(str(part)) for part in more.values())) for text, more in rows]
    elif source in ("task", "category"):
        names = {task: task if source == "task" else category_of(task) or "" for task in scores.prompts}
        cells = [names[task] for task in scores.tasks]
    elif scores.kind is Kind.CONFIDENCE:
        return scores.features.get("answer")
    else:
        answers = zip(option_texts(scores.options, scores.mask.shape), scores.logprobs.argmax(1), strict=True)
        cells = [options[k] if source == "answer" and options else option_name(k) for options, k in answers]
    return np.array(cells, object)


def category_of(task: str) -> str | None:
    return CATEGORY_OF.get(re.sub(r"^mmlu[\W_]+", "", task))


def grouping_for(name: str, scores: Scores, batch: Batch) -> Grouping:
    """The groups of a column that the user named. `batch` has the labelled questions."""
    columns = columns_of(scores)
    column = name if name in columns else {column_key(one): one for one in columns}.get(column_key(name))
    if column is None:
        raise LlmcalError(
            f"--by {name}: the questions can be grouped by {first_few(columns, 20) or 'no column'}, and "
            "never by their labels. If you added the column after scoring, run the same `llmcal score` "
            "again, which asks nothing anew"
        )
    grouping, cells = find_groups(column, columns[column], scores, batch.distinct())
    if grouping.source == "column" and tells_label(grouping, cells, scores, batch.distinct(), 0.99):
        raise LlmcalError(
            f"--by {name}: this column follows from the labels, and any model looks miscalibrated within "
            "such groups. Take one that is known before a question is labelled"
        )
    return grouping


def find_groups(column: str, source: Source, scores: Scores, distinct: Batch) -> tuple[Grouping, np.ndarray]:
    """Also returns the cells of these questions."""
    cells = cells_of(scores, column, source)
    cells = np.full(len(distinct), "", object) if cells is None else cells[distinct.rows]
    return Grouping.of(column, source, cells), cells


def tells_label(grouping: Grouping, cells: np.ndarray, scores: Scores, batch: Batch, strength: float) -> bool:
    """Whether a column gives away these questions' labels, or which of their answers are wrong."""
    truth, chance = batch.labels, 0.0
    if isinstance(batch, OptionBatch):
        chance = 1 / batch.logp.shape[1]
    elif "accepted" in scores.features:
        truth = np.array(list(map(str, scores.features["accepted"][batch.rows])), object)
    groups = numbered(grouping.groups_of(cells))[1]
    numbers = None
    if grouping.cuts:
        numbers = np.array([float(cell) if cell and is_plain_number(cell) else 0.0 for cell in cells])
    return reveals_label(groups, numbers, numbered(truth)[1], batch.correct, chance, strength)


def _comparable(name: str) -> str:
    return whole(caseless(name))


def _cuts(counts: Counter[str | None]) -> list[float]:
    """Quartiles, rounded by the numbers' spread. A few cells may hold words, such as "n/a"."""
    numbers = {cell: count for cell, count in counts.items() if cell and is_plain_number(cell)}
    if len(numbers) <= MOST_CODES or len(numbers) < 0.75 * len(counts):
        return []
    values = np.repeat([float(cell) for cell in numbers], list(numbers.values()))
    quantiles = np.quantile(values, np.arange(1, RANGES) / RANGES, method="lower")
    gaps = np.diff(np.unique([values.min(), *quantiles, values.max()]))
    decimals = 1 - int(np.floor(np.log10(gaps.min(initial=1e100))))
    return sorted({round(float(cut), decimals) for cut in quantiles})


def reveals_label(
    groups: np.ndarray,
    numbers: np.ndarray | None,
    truth: np.ndarray,
    correct: np.ndarray,
    chance: float,
    strength: float,
) -> bool:
    """Whether a column follows from the labels. Within its groups a calibrated model looks miscalibrated.

    `groups` and `truth` number each row's class, and `numbers` are the column's values, if it has such.
    `strength`, up to 1, is how nearly the column must follow the label, or tell right answers from wrong.
    """
    if max(_predictability(truth, groups), _predictability(groups, truth)) >= strength:
        return True
    sizes, right = np.bincount(groups), np.bincount(groups, correct)
    for ranks in [(right / sizes)[groups], *([] if numbers is None else [numbers])]:
        area = auroc(ranks, correct)
        if area is not None and max(area, 1 - area) >= 0.8 + strength / 5:
            return True
    return strength < 0.9 and bool(np.any(bdtr(right.astype(int), sizes, 0.75 * chance) < BELOW_CHANCE))


def _predictability(known: np.ndarray, guessed: np.ndarray) -> float:
    """Goodman and Kruskal's lambda: the share of wrong guesses at one class that knowing the other spares."""
    is_common = np.bincount(known)[known] >= FEWEST_IN_A_CLASS
    known, guessed = known[is_common], guessed[is_common]
    if not len(known) or (blind := len(known) - np.bincount(guessed).max()) < FEWEST_IN_A_CLASS:
        return 0.0
    counts = coo_array((np.ones(len(known)), (known, guessed))).tocsr()
    return float(1 - (len(known) - counts.max(axis=1).sum()) / blind)
