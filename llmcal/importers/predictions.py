"""A table of predictions, of either kind, with its tasks, ids and questions."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.errors import LlmcalError, warn
from llmcal.importers import columns, confidence_table
from llmcal.importers.columns import CALIBRATOR_COLUMN, CONFIDENCE, ID, LABEL, PREDICTED, TableOptions
from llmcal.importers.option_table import from_options
from llmcal.labels.keys import read_key
from llmcal.record.prompts import fold_key
from llmcal.record.provenance import Provenance
from llmcal.record.scores import Scores
from llmcal.tabular.reading import NoHeaderError, read_table
from llmcal.tabular.table import Table

EXPECTED = "logit_* or prob_* columns and label, or else confidence and correct"
FLAGS = (
    "A header row must name the columns. For other names, pass --score-columns A,B --score-type "
    "logit|logprob|prob --label-column NAME, or --confidence-column and --correct-column"
)


@dataclass(frozen=True)
class Imported:
    scores: Scores
    table: Table | None = None  # if the source is one
    options: TableOptions = TableOptions()  # with the remembered names that were found in it
    unused: tuple[str, ...] = ()  # the keys of its other columns


def read_predictions(
    path: Path, options: TableOptions, labelled: bool, remembered: dict[str, Any]
) -> Imported:
    flags = remembered | options.given
    named = [*flags.get("score_columns", []), *flags.get("confidence_column", [])]
    try:
        table = read_table(path, lambda keys: columns.is_header(keys, named), EXPECTED)
    except NoHeaderError as error:
        raise NoHeaderError(f"{error}. {FLAGS}") from None
    if table.column([CALIBRATOR_COLUMN]):
        warn(f"{path} is calibrated already. To judge its calibrator as it is, use `llmcal check`")
    options = options.over(remembered, table)
    task_keys = [table.required(name, "--task-column") for name in options.task_column or ()]
    task_keys = task_keys or [key for key in [table.column(["task"])] if key]
    tasks: Any = [
        " / ".join(parts) for parts in zip(*(_filled(table, key) for key in task_keys), strict=True)
    ]
    id_key, question_key = table.find(options.id_column, ID, "--id-column"), table.column(["question"])
    ids = _filled(table, id_key) if id_key else [str(row) for row in range(len(table))]
    key = None
    if options.answer_key and labelled:
        if not id_key:
            raise LlmcalError(
                f"--answer-key matches rows by id, and {path} has no id column: pass --id-column"
            )
        key = read_key(options.answer_key, ids, tasks or [path.stem] * len(table))
    if found := columns.score_columns(table, options):
        label = _label_column(table, options) if labelled and not key else None
        written = key.texts if key else table.texts(label) if label else None
        scores, used = from_options(table, found, written, options, tasks or path.stem), [*found.keys, label]
    else:
        scores, used = _confidence(table, options, labelled, key, tasks or path.stem)
    remembering = options.model_dump(exclude_none=True, exclude={"answer_key"})
    scores = replace(scores, run=Provenance(columns=remembering))
    if id_key:
        scores = replace(scores, ids=np.array(ids, object))
    if question_key:
        scores = _with_questions(scores, table.texts(question_key))
    ours = [key for key in (*task_keys, id_key, question_key) if key in ("task", "id", "question")]
    return Imported(scores, table, options, tuple(table.unused([*used, *ours])))


def _label_column(table: Table, options: TableOptions) -> str:
    if label := table.find(options.label_column, LABEL, "--label-column"):
        return label
    raise LlmcalError(
        f"{table.path} has no column named label; it has {table.listing}. Name the right answers' column "
        "with --label-column (and the scores' with --score-columns), or give --answer-key FILE"
    )


def _confidence(
    table: Table, options: TableOptions, labelled: bool, key: Any, tasks: Any
) -> tuple[Scores, list[str | None]]:
    keys = [table.required(name, "--confidence-column") for name in options.confidence_column or ()]
    keys = keys or [str(table.find(None, CONFIDENCE, "--confidence-column"))]
    if keys[0] not in table.names:
        raise LlmcalError(f"{table.path} needs {EXPECTED}; it has {table.listing}. {FLAGS}")
    predicted = table.find(
        options.prediction_column,
        (*PREDICTED, ("answer",)) if key or not labelled else PREDICTED,
        "--prediction-column",
    )
    if predicted and not options.confidence_column:
        confidence_table.refuse_a_class_score(table, keys[0], predicted)
    correct: np.ndarray | None = None
    used: list[str] = []
    if key and key.says_correct:
        correct = confidence_table.marks(table, key.texts, "its mark in the answer key")
    elif key and predicted:
        correct = confidence_table.matches(table, key.texts, table.texts(predicted))
    elif key:
        raise LlmcalError(f"{table.path}: name the answers that were given with --prediction-column")
    elif labelled:
        correct, used = confidence_table.outcomes(table, options)
    return confidence_table.from_confidence(table, keys, correct, predicted, tasks), [*keys, *used]


def _filled(table: Table, key: str) -> list[str]:
    texts = table.texts(key)
    empty = [number for number, text in zip(table.numbers, texts, strict=True) if not text]
    table.problems += [(number, f"its {table.names[key]} is empty") for number in empty]
    return texts


def _with_questions(scores: Scores, texts: list[str]) -> Scores:
    scores = scores.with_features(question=texts)
    if not all(texts) or not _tell_questions_apart(texts, scores.labels):
        return scores
    keys = {text: fold_key(text, []) for text in set(texts)}
    return scores.with_features(fold_key=[keys[text] for text in texts])


def _tell_questions_apart(texts: list[str], labels: np.ndarray) -> bool:
    """Without its options, one text may stand for many questions, as "Which is true?" does."""
    counts = Counter(texts)
    if len(counts) > len(texts) / 4:
        return True
    # Many copies of each text are repeats if they agree on the label, or if each was asked equally often.
    seen = defaultdict(set)
    for text, label in zip(texts, labels, strict=True):
        seen[text].add(label)
    agree = np.mean([len(found) == 1 for found in seen.values()]) > 0.9
    return len(counts) >= 10 and bool(agree or len(set(counts.values())) == 1)
