import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError, Scores
from llmcal.record.joining import concat
from tests.helpers import RANDOM_MODEL, write_questions

pytestmark = RANDOM_MODEL


def test_every_feature_survives_its_file(tiny_folder, tmp_path):
    path = write_questions(tmp_path / "q.jsonl", 4)
    with open(path, "a") as file:
        file.write('{"question": "Two?", "choices": ["yes", "no"], "answer": "B"}')
    scores = llmcal.score(
        tiny_folder, path, orders="all", pmi=True, hidden_states=True, confidence="logits,self-check"
    )
    scores.save(tmp_path / "s.parquet")
    again = llmcal.load_scores(tmp_path / "s.parquet")
    assert (again.run, again.prompts) == (scores.run, scores.prompts)
    assert again.features.keys() >= {"order_logprobs", "prior_logprobs", "hidden_state", "signal:self-check"}
    np.testing.assert_equal(again.features, scores.features)


def test_tasks_with_different_grids_keep_their_exact_figures_when_joined(tiny_folder, tmp_path):
    first = llmcal.score(tiny_folder, "starter", limit=5, style="letter", sampling_temperatures=[0.5])
    second = llmcal.score(tiny_folder, write_questions(tmp_path / "own.jsonl", 5), sampling_temperatures=[3])
    joined = llmcal.evaluate(concat([first, second]))["tasks"]
    for name, alone in (("starter", first), ("own", second)):
        assert joined[name]["sampling"] == llmcal.evaluate(alone)["pooled"]["sampling"]
        assert joined[name]["sampling"]["whole_vocabulary"]


def test_confidence_alone_is_a_kind_of_its_own(tmp_path):
    Scores.from_confidence([0.9, 0.2], [True, True]).save(tmp_path / "c.parquet")
    scores = llmcal.load_scores(tmp_path / "c.parquet")
    assert set(scores.features) == {"confidence", "correct"}
    figures = llmcal.evaluate(scores)["pooled"]
    assert (figures["accuracy"], figures["before"]["ece"]) == pytest.approx((1, 0.45))
    with pytest.raises(LlmcalError, match="cannot be pooled"):
        concat([scores, Scores.from_logits([[0, 1]], [0])])


@pytest.mark.parametrize(
    ("confidence", "correct"), [([1.2], [1]), ([np.nan], [1]), ([0.5], [2]), ([0.5], [1, 0])]
)
def test_bad_confidence_is_refused(confidence, correct):
    with pytest.raises(LlmcalError):
        Scores.from_confidence(confidence, correct)


@pytest.mark.parametrize("name", ["scores.npz", "scores.csv", "scores", ".parquet"])
def test_scores_are_not_saved_under_a_name_that_could_not_be_read_back(tmp_path, name):
    with pytest.raises(LlmcalError, match="must end in .parquet"):
        Scores.from_logits([[0, 1]], [0]).save(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["SCORES.PARQUET", "~/scores.parquet"])
def test_scores_are_read_back_by_the_name_that_saved_them(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    Scores.from_logits([[0, 1]], [0]).save(name)
    assert llmcal.load_scores(name).labels.tolist() == [0]


@pytest.mark.parametrize(
    ("labels", "names", "wanted"),
    [
        ([1, None, 0], None, [1, -1, 0]),
        ([1, "", 0], ["a", "b"], [1, -1, 0]),
        (["b", np.nan, "a"], ["a", "b"], [1, -1, 0]),
        (["1", None, "2"], ["1", "2"], [0, -1, 1]),
        (["nan", None, "None"], ["None", "nan"], [1, -1, 0]),
        ([None] * 3, ["1", "2"], [-1] * 3),
        ([True, False, None], ["False", "True"], [1, 0, -1]),
    ],
)
def test_a_row_may_lack_its_label(labels, names, wanted):
    assert Scores.from_logits(np.zeros((3, 2)), labels, option_names=names).labels.tolist() == wanted


@pytest.mark.parametrize(
    ("labels", "names"),
    [([1, 1], ["1", "2"]), ([1, None], ["1", "2"]), ([True, False], ["True", "False"])],
)
def test_labels_that_could_be_indexes_or_names_are_refused(labels, names):
    with pytest.raises(LlmcalError, match="could be indexes"):
        Scores.from_logits(np.zeros((2, 2)), labels, option_names=names)


def test_hidden_states_of_two_widths_are_not_pooled():
    parts = [
        Scores.from_logits(np.eye(2), [0, 1], tasks=f"width {width}", hidden_states=np.ones((2, width)))
        for width in (4, 6)
    ]
    with pytest.raises(LlmcalError, match="cannot mix models.*4, 6"):
        llmcal.fit(parts, method="probe")
