"""Rows whose label is none of the options, rows without a label, and sheets."""

import datasets
import pytest

from llmcal import LlmcalError
from llmcal.questions.load import load_tasks
from llmcal.record.features import OTHER
from llmcal.scoring.config import run_config
from tests.helpers import RANDOM_MODEL, allowing, write_csv, write_lines

pytestmark = [*RANDOM_MODEL, allowing("the labels come from")]


def load(path, **flags):
    (task,) = load_tasks([str(path)], run_config(None, flags))
    return task


def labels_of(path, **flags):
    return [question.label for question in load(path, **flags).questions]


def messages(tmp_path, labels):
    rows = ([f"message {place}", label] for place, label in enumerate(labels))
    return write_csv(tmp_path / "m.csv", [["text", "label"], *rows])


def defined(tmp_path, more):
    (path := tmp_path / "t.yaml").write_text(f"file: m.csv\nquestion: text\nanswer: label\n{more}")
    return path


def test_the_other_label_is_no_option(tmp_path):
    path = messages(tmp_path, ["up", "Spam", "down", "spam "])
    assert load(path, other_label="spam").prompt.labels == ["down", "up"]
    assert labels_of(path, other_label="spam") == [1, OTHER, 0, OTHER]
    assert labels_of(defined(tmp_path, "labels: up,down"), other_label="spam") == [0, OTHER, 1, OTHER]
    with pytest.raises(LlmcalError, match="is one of the options"):
        load(path, other_label="spam", labels="up,down,spam")
    with pytest.raises(LlmcalError, match="leave out --other-label"):
        load(path, other_label="spam", style="open")


def test_an_other_row_does_not_change_how_the_rest_are_read(tmp_path):
    assert labels_of(messages(tmp_path, "12x"), labels="2,1,3", other_label="x") == [1, 0, OTHER]
    choices = {"text": ["owl", "cod"], "label": ["B", "A"]}
    keyed = [{"question": f"Is it {key}?", "choices": choices, "answer": key} for key in "ABx"]
    assert labels_of(write_lines(tmp_path / "q.jsonl", keyed), other_label="x") == [1, 0, OTHER]


@pytest.mark.parametrize(("labels", "expected"), [(None, [1, OTHER, 0]), ("good,bad", [0, OTHER, 1])])
def test_the_other_label_may_be_a_stored_class(tmp_path, labels, expected):
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [2, 0, 1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["oos", "bad", "good"]))
    rows.to_parquet(path := tmp_path / "c.parquet")
    assert labels_of(path, other_label="oos", labels=labels) == expected


def test_an_other_row_keeps_its_label_when_the_options_are_shuffled(tmp_path):
    messages(tmp_path, ["down", "spam"])
    task = load(defined(tmp_path, "options: [up, down, left]\nshuffle: true"), other_label="spam")
    assert task.questions[0].right_option == "down" and task.questions[1].label == OTHER


@pytest.mark.parametrize("labels", [["up", "down", "up", "x", "x"], ["up", "down", "down", "x", "x", "x"]])
def test_an_other_row_is_never_a_shot(tmp_path, labels):
    task = load(messages(tmp_path, labels), other_label="x", shots=2)
    assert sorted(shot["label"] for shot in task.prompt.shots) == [0, 1]
    assert [question.label for question in task.questions].count(OTHER) == labels.count("x")
    with pytest.raises(LlmcalError, match="too few labelled"):
        load(messages(tmp_path, labels), other_label="x", shots=4)
