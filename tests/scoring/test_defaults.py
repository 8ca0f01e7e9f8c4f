"""What `score` does with no optional flag."""

import numpy as np
import pytest

import llmcal
from llmcal.adapters.hf import passes
from tests.helpers import RANDOM_MODEL, STARTER, write_csv, write_questions, write_texts

pytestmark = RANDOM_MODEL
LABELS = "red,green,blue"


@pytest.fixture
def texts(tmp_path):
    return write_texts(tmp_path / "texts.csv", 6)


def has_states(scores):
    return "hidden_state" in scores.features


def test_a_classification_keeps_the_states_that_the_flag_would(tiny_folder, texts, tmp_path):
    default, asked, without = (
        llmcal.score(tiny_folder, texts, labels=LABELS, hidden_states=value) for value in (None, True, False)
    )
    assert np.array_equal(default.features["hidden_state"], asked.features["hidden_state"])
    assert default.prompts == asked.prompts and not has_states(without)
    assert not has_states(llmcal.score(tiny_folder, write_questions(tmp_path / "quiz.jsonl", 3)))


@pytest.mark.parametrize("flag", ["--hidden-states", "--no-hidden-states"])
def test_a_stored_run_resumes_as_it_began(cli, tiny_folder, texts, tmp_path, flag):
    command = ["score", texts, "--model", tiny_folder, "--no-report", "--out", out := tmp_path / "run"]
    cli(*command, flag, "--limit", 3)
    cli(*command)
    scores = llmcal.load_scores(out)
    assert (len(scores), has_states(scores)) == (6, flag == "--hidden-states")
    cli(*command, "--overwrite")
    assert has_states(llmcal.load_scores(out))


def test_what_cannot_give_states_is_scored_without(tiny_folder, texts, monkeypatch):
    monkeypatch.setattr(passes, "layers_of", lambda *_: [])
    scores = llmcal.score(tiny_folder, texts, labels=LABELS)
    assert scores.answered.all() and not has_states(scores)
    with pytest.raises(llmcal.LlmcalError, match="hidden states"):
        llmcal.score(tiny_folder, texts, labels=LABELS, hidden_states=True)


@pytest.mark.filterwarnings("ignore::llmcal.LlmcalWarning")
def test_a_signal_without_logits_is_scored_without_states(tiny_folder, texts):
    scores = llmcal.score(tiny_folder, texts, labels=LABELS, confidence="votes", votes=2, limit=1)
    assert len(scores) == 1 and not has_states(scores)


def test_a_file_without_labels_needs_no_flag_and_one_refusal_names_all(cli, tiny_folder, tmp_path):
    pool = write_csv(tmp_path / "pool.csv", [["text"], *([row["question"]] for row in STARTER[:4])])
    (refusal,) = cli("score", pool, status=1).err.splitlines()
    assert all(flag in refusal for flag in ("--model", "--out", "--labels"))
    assert "3 of 4 questions" in cli("preview", pool, "--labels", LABELS).out
    cli("score", "--model", tiny_folder, pool, "--labels", LABELS, "--out", tmp_path / "run")
    scores = llmcal.load_scores(tmp_path / "run", labelled=False)
    assert len(scores) == 4 and not scores.labelled.any()
