"""A table in memory gives what the same table gives as a file."""

import re
import warnings
from functools import partial

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import llmcal
from llmcal import LlmcalError
from llmcal.data.reading import read_table
from tests.helpers import RANDOM_MODEL, allowing, planted, read_lines, write_lines

pytestmark = [*RANDOM_MODEL, allowing("the labels come from")]
KINDS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.Table.from_pylist,
    "datasets": datasets.Dataset.from_list,
    "dicts": list,
}
QUESTIONS = [
    {"passage": None, "question": "Which agent?", "choices": ["007", "None", "1.50"], "answer": 0},
    {"passage": "It is dark.", "question": "Is it night?", "choices": ["no", "yes"], "answer": 1},
]
LOGITS, LABELS = planted(80, 2.0, options=3)
PREDICTIONS = [
    {"id": f"q{80 - row}", "logits": LOGITS[row].tolist(), "label": int(LABELS[row]), "shop": row % 3}
    for row in range(80)
]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_holds_questions_predictions_and_keys(kind, tmp_path):
    make = KINDS[kind]
    assert llmcal.preview(make(QUESTIONS)) == llmcal.preview(write_lines(tmp_path / "table.jsonl", QUESTIONS))
    unlabelled = make([{"id": row["id"], "logits": row["logits"]} for row in PREDICTIONS])
    key = make([{"id": row["id"], "label": row["label"]} for row in reversed(PREDICTIONS)])
    for scores in (llmcal.load_scores(make(PREDICTIONS)), llmcal.load_scores(unlabelled, answer_key=key)):
        assert np.array_equal(scores.logprobs, LOGITS) and np.array_equal(scores.labels, LABELS)
    with pytest.raises(LlmcalError, match="^table, row 1: it has no answer$"):
        llmcal.preview(make([QUESTIONS[0], QUESTIONS[1] | {"answer": None}]))


@pytest.mark.parametrize("make", [pd.DataFrame, list])
def test_every_function_takes_one(make, tmp_path):
    table, path = make(PREDICTIONS), write_lines(tmp_path / "table.jsonl", PREDICTIONS)
    calibrator = llmcal.fit(table, out=tmp_path / "c.json")
    assert calibrator.calibration_temperature == llmcal.fit(path).calibration_temperature
    answers = llmcal.predict(calibrator, table, out=tmp_path / "answers.csv")
    assert [(row["id"], row["shop"]) for row in answers] == [(row["id"], row["shop"]) for row in PREDICTIONS]
    assert [row["confidence"] for row in answers] == [
        row["confidence"] for row in llmcal.predict(calibrator, path)
    ]
    check = partial(llmcal.check, calibrator, force=True)  # these are the rows that it was fitted on
    assert check(table) == check(path)
    assert check(make(answers)) == check(tmp_path / "answers.csv")


def test_reports_on_tables_name_no_file(tmp_path):
    path, frame = write_lines(tmp_path / "table.jsonl", PREDICTIONS[:9]), pd.DataFrame(PREDICTIONS[:9])
    expected = llmcal.evaluate(path)["tasks"]
    for report in (llmcal.evaluate(frame), llmcal.compare(frame), llmcal.evaluate(path, answer_key=frame)):
        assert report["tasks"] == expected and "source" not in report
    assert list(llmcal.evaluate([frame, PREDICTIONS[:9]])["runs"]) == ["table_1", "table_2"]


def test_the_rows_of_two_tables_are_no_repeats_of_each_other():
    frame = pd.DataFrame(PREDICTIONS).drop(columns="id")
    pooled = llmcal.fit([frame[:40], frame[40:]]).calibration_temperature
    assert pooled == pytest.approx(llmcal.fit(frame).calibration_temperature)


def test_scoring_and_answering_keep_the_rows_and_their_columns(tiny_folder, tmp_path):
    texts = [f"message {number}" for number in range(32, 0, -1)]
    frame = pd.DataFrame({"key": [text[8:] for text in texts], "text": texts, "label": ["up", "down"] * 16})
    scores = llmcal.score(tiny_folder, frame, id_column="key", out=tmp_path / "run")
    assert list(scores.questions) == texts
    new = frame[:3].assign(shop=[7, 8, 9])
    answers = llmcal.predict(calibrator := llmcal.fit(scores), new, model=tiny_folder)
    assert [(row["id"], row["question"], row["shop"]) for row in answers] == [
        ("32", texts[0], 7),
        ("31", texts[1], 8),
        ("30", texts[2], 9),
    ]
    assert [row["text"] for row in answers] == texts[:3]
    with pytest.raises(LlmcalError, match="row 1: the id 32 is used twice"):
        llmcal.predict(calibrator, new.iloc[[0, 0]], model=tiny_folder)


def test_a_class_label_keeps_its_names_in_a_part_of_a_data_set():
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "kind": [2, 0, 1]})
    rows = rows.cast_column("kind", datasets.ClassLabel(names=["low", "mid", "high"]))
    shown = llmcal.preview(rows.rename_column("kind", "label").select([2, 0]).with_format("numpy"))
    assert [(row["prompt"][-8], row["options"][row["label"]]) for row in shown] == [
        ("c", "mid"),
        ("a", "high"),
    ]


def test_a_class_label_in_a_key_is_matched_by_its_name():
    key = datasets.Dataset.from_dict({"id": ["a", "b"], "label": [0, 1]})
    key = key.cast_column("label", datasets.ClassLabel(names=["up", "down"]))
    for first, second, expected in (("down", "up", [1, 0]), ("0", "1", [0, 1])):
        table = [{"id": name, f"prob_{first}": 0.4, f"prob_{second}": 0.6} for name in "ab"]
        assert llmcal.load_scores(table, answer_key=key).labels.tolist() == expected


def test_a_field_is_one_column_in_whatever_letter_case():
    first = QUESTIONS[1] | {"answer": "B"}
    respelt = {"Passage" if name == "passage" else name: cell for name, cell in first.items()}
    assert all("It is dark." in row["prompt"] for row in llmcal.preview([first, respelt]))


def test_dicts_name_their_own_fields():
    with pytest.raises(LlmcalError, match="names its own fields"):
        llmcal.preview([{0: "Why?", 1: "so", 2: "no", 3: "A"}], no_header=True)


def test_an_index_counts_only_if_it_has_a_name():
    frame = pd.DataFrame({"text": ["a", "b"], "label": pd.Categorical(["up", "down"])}, index=[9, 4])
    assert [row["id"] for row in llmcal.preview(frame)] == ["0", "1"]
    for named in (frame.rename_axis("id"), frame.assign(id=[9, 4]).set_index("id", drop=False)):
        assert [row["id"] for row in llmcal.preview(named)] == ["9", "4"]


def test_cells_that_arrow_would_refuse_or_change():
    mixed = {"question": ["a", 2], "A": [7, "007"], "B": [1.5, True], "C": [pd.NA, "x"], "answer": list("BC")}
    options = [row["options"] for row in llmcal.preview(pd.DataFrame(mixed))]
    assert options == [["7", "1.5"], ["007", "true", "x"]]
    maps = pd.DataFrame({"input": ["a", "b"], "target_scores": [{"x": 0, "y": 1}, {"v": 1, "w": 0}]})
    assert [row["options"][row["label"]] for row in llmcal.preview(maps)] == ["y", "v"]
    arrays = pd.DataFrame({"logits": list(LOGITS), "label": LABELS})
    assert np.array_equal(llmcal.load_scores(arrays).logprobs, LOGITS)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame(), "it is empty"),
        (pd.DataFrame(columns=["text", "label"]), "no rows"),
        (pd.DataFrame([["a", "b", "up"]], columns=["text", "text", "label"]), "two columns named text"),
        ([{"text": "a", "label": "up"}, {"text": None, "label": None}], "row 1: its text is empty"),
        ([{"text": "cut \ud83d", "label": "up"}], "row 0: it holds half of a character"),
        (pd.Series(["a", "b"]), "a task is a name, a path or a table"),
    ],
)
def test_faults_are_named(table, message):
    with pytest.raises(LlmcalError, match=message):
        llmcal.preview(table, labels="up,down")


def outcome(read, source):
    """The result and the messages, less the names of the source and its rows."""
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        try:
            result = read(source)
        except LlmcalError as error:
            result, notices = None, [*notices, warnings.WarningMessage(error, None, "", 0)]
    messages = "\n".join(str(notice.message) for notice in notices)
    return result, re.sub(r"\S+\.(csv|tsv|jsonl?)\b|\btable\b|(line|row)s? [\d, ]+", "", messages)


def questions(source):
    return [row | {"task": None} for row in llmcal.preview(source)]


def predictions(source):
    scores = llmcal.load_scores(source)
    return np.nan_to_num(scores.logprobs, nan=1).tolist(), scores.labels.tolist(), list(map(str, scores.ids))


def test_the_shared_inputs_give_the_same_as_frames(shared):
    # pandas cannot hold the first of these unchanged, and the rest are logs and no tables.
    left_out = ("excel", "windows", "quotes", "half_emoji", "headerless", "label_first", "batch", "samples")
    compared = 0
    for read in (questions, predictions):
        for path in sorted((shared / "inputs" / read.__name__).iterdir()):
            if path.name.startswith(left_out) or path.suffix not in (".csv", ".tsv", ".jsonl"):
                continue
            if path.suffix == ".jsonl":
                frame = pd.DataFrame(read_lines(path))
            else:
                separator = "\t" if path.suffix == ".tsv" else ","
                frame = pd.read_csv(path, sep=separator, keep_default_na=False, na_values="")
            assert outcome(read, frame) == outcome(read, path), path.name
            compared += 1
    assert compared > 50
    frame = pd.read_csv(shared / "inputs/questions/headerless.csv", header=None)
    assert [row["label"] for row in llmcal.preview(frame, no_header=True)] == [2, 0, 1, 3]


def test_sparse_columns_are_read_as_dense_ones():
    dense = pd.DataFrame(LOGITS, columns=["logit_a", "logit_b", "logit_c"]).assign(label=LABELS)
    sparse = dense.astype({"logit_a": pd.SparseDtype(float), "label": pd.SparseDtype(int, 0)})
    scores = llmcal.load_scores(sparse)
    assert np.array_equal(scores.logprobs, llmcal.load_scores(dense).logprobs)
    assert np.array_equal(scores.labels, LABELS)


@pytest.mark.parametrize("index", [None, "id", ["task", "id"]])
def test_answers_can_be_assigned_back_to_a_filtered_frame(index):
    frame = pd.DataFrame(LOGITS, columns=["logit_a", "logit_b", "logit_c"])
    frame = frame.assign(label=LABELS, id=range(80), task=["x", "y"] * 40)
    calibrator = llmcal.fit(frame)
    kept = (frame.set_index(index) if index else frame).iloc[::-3].copy()
    answers = llmcal.predict(calibrator, kept).to_frame()
    kept["answer"] = answers["answer"]
    assert list(kept["answer"]) == ["abc"[best] for best in LOGITS[::-3].argmax(axis=1)]
    assert answers.groupby("id").size().sum() == len(kept)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
@pytest.mark.parametrize("number", [2**53 + 1, 1234567890123456789, 10**20 + 1])
def test_a_long_integer_is_copied_exactly(tmp_path, suffix, number):
    rows = [
        {"logits": list(row), "label": int(label), "order": number}
        for row, label in zip(LOGITS, LABELS, strict=True)
    ]
    calibrator, out = llmcal.fit(rows), tmp_path / f"out{suffix}"
    for source in (rows, write_lines(tmp_path / "in.jsonl", rows)):
        llmcal.predict(calibrator, source, out=out)
        assert set(read_table(out, bool).texts("order")) == {str(number)}
