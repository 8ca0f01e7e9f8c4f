"""The Scorer with adapters of a user's own, whose true scores are known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import llmcal
from llmcal import LlmcalError
from llmcal.adapters import Failed, Provenance, Scored
from llmcal.adapters.contract import Written
from llmcal.data.questions import Question, Task
from llmcal.record.features import Truth
from llmcal.record.prompts import PromptFormat
from llmcal.scoring import run
from llmcal.scoring.reading import rotations
from llmcal.scoring.scorer import Scorer, graded, questions_of
from tests.helpers import RANDOM_MODEL, STARTER, allowing, planted, write_lines

pytestmark = RANDOM_MODEL


class Own:
    chunk_size = 50

    def __init__(self, logits_of):
        self.logits_of, self.seen = logits_of, []

    def provenance(self):
        return Provenance("own")

    def score(self, requests, sampling_temperatures=()):
        self.seen += requests
        for index, request in reversed(list(enumerate(requests))):
            yield index, Scored(log_softmax(self.logits_of(request)))


def likes_a(request):
    """It knows which option is the longest, and adds 9 for the first place."""
    return np.array([len(option) for option in request.bare.options]) + 9.0 * (
        np.arange(len(request.continuations)) == 0
    )


def test_all_orders_cancel_a_liking_for_a_place_and_the_report_counts_the_flips():
    scores = llmcal.score(Own(likes_a), "starter", limit=20, orders="all")
    lengths = [[len(option) for option in row["choices"]] for row in STARTER[:20]]
    np.testing.assert_allclose(log_softmax(scores.logprobs, axis=1), log_softmax(lengths, axis=1))
    assert llmcal.evaluate(scores)["pooled"]["order_flips"] == 1


def test_with_all_orders_the_typed_order_does_not_matter(tiny_folder):
    calibrator = llmcal.fit(llmcal.score(tiny_folder, "starter", limit=10, orders="all", shots=1))
    options = ["red", "green", "blue", "grey"]
    typed, other = llmcal.Predictor(calibrator).ask_many(
        ["Sky?"] * 2, [options, [options[i] for i in (2, 0, 1, 3)]]
    )
    np.testing.assert_allclose(np.array(typed.probabilities)[[2, 0, 1, 3]], other.probabilities, atol=1e-4)


@given(st.lists(st.text("xyz", min_size=1, max_size=3), min_size=2, max_size=7, unique=True))
def test_over_all_rotations_each_option_takes_each_place_once(options):
    turns = np.array(rotations(options, 26))
    assert all(sorted(places) == list(range(len(options))) for places in (*turns, *turns.T))


@pytest.mark.parametrize(
    ("option", "refers"),
    [("None of the above", True), ("Both A and B", True), ("all of these", True), ("A and C only", True)]
    + [("None", False), ("above the clouds", False), ("Vitamin A and iron", False)],
)
def test_options_that_refer_to_each_other_keep_their_order(tmp_path, option, refers):
    path = write_lines(
        tmp_path / "q.jsonl", [{"question": "Q?", "choices": ["z", "y", option], "answer": "A"}]
    )
    figures = llmcal.evaluate(llmcal.score(adapter := Own(likes_a), path, orders=3))["pooled"]
    assert (figures["kept_order"], len(adapter.seen)) == ((1, 1) if refers else (0, 3))


def test_pmi_takes_off_what_an_option_gets_without_the_question():
    truth = {row["question"]: "ABCD".index(row["answer"]) for row in STARTER}

    def wordy(request):
        knows = np.arange(4) == truth.get(request.bare.question)
        return 2.0 * np.array([len(option) for option in request.bare.options]) + knows

    scores = llmcal.score(Own(wordy), "starter", limit=60, pmi=True)
    assert llmcal.evaluate(scores)["pooled"]["accuracy"] < 0.6
    assert llmcal.evaluate(scores, normalize="pmi")["pooled"]["accuracy"] == 1
    calibrator = llmcal.fit(scores, method="auto")
    assert (calibrator.predict(scores).answers == scores.labels).all()
    assert (
        llmcal.Predictor(calibrator, Own(wordy)).ask(STARTER[70]["question"], STARTER[70]["choices"]).index
        == truth[STARTER[70]["question"]]
    )


def test_an_adapter_that_breaks_its_contract_is_named():
    with pytest.raises(LlmcalError, match="finite score for each option"):
        llmcal.score(Own(lambda _: [0.0, 1.0]), "starter", limit=1)


@allowing("set aside")
def test_an_option_that_is_too_long_sets_only_its_question_aside(tiny_folder, tmp_path):
    rows = [*STARTER[:3], STARTER[3] | {"choices": ["very long " * 400, "b", "c", "d"]}]
    scores = llmcal.score(tiny_folder, write_lines(tmp_path / "q.jsonl", rows), style="cloze")
    assert llmcal.evaluate(scores)["pooled"]["set_aside_ids"] == ["3"]


def test_a_resume_asks_again_after_a_failure_and_not_after_a_reply_without_an_answer(tmp_path):
    refused, unread = (row["question"] for row in STARTER[:2])

    class Partly(Own):
        def score(self, requests, sampling_temperatures=()):
            for index, scored in super().score(requests):
                question = requests[index].bare.question
                bounded = np.full(4, question == unread)
                yield index, Failed("no", "busy") if question == refused else replace(scored, bounded=bounded)

    first = llmcal.score(Partly(likes_a), "starter", limit=5, out=tmp_path)
    second = llmcal.score(adapter := Own(likes_a), "starter", limit=5, out=tmp_path)
    assert first.answered.tolist() == [False, False, True, True, True]
    assert second.answered.tolist() == [True, False, True, True, True]
    assert [request.bare.question for request in adapter.seen] == [refused]


def planted_task(tmp_path, logits, labels):
    """Sorted by text, the questions of the first half would come first."""
    rows = [
        {"question": f"{i:05}", "choices": list("wxyz"), "answer": "ABCD"[y]} for i, y in enumerate(labels)
    ]
    return Own(lambda request: logits[int(request.bare.question)]), write_lines(tmp_path / "q.jsonl", rows)


def test_a_run_stops_on_a_random_sample_once_t_is_known_and_can_go_on(tmp_path):
    adapter, path = planted_task(tmp_path, *planted(3000, 2.0))
    adapter.chunk_size = 1000
    scores = llmcal.score(adapter, path, stop_within=0.1, out=tmp_path / "run")
    report = llmcal.evaluate(tmp_path / "run")
    low, high = (
        np.array(report["pooled"]["calibration_temperature_interval"])
        / report["pooled"]["calibration_temperature"]
    )
    assert 300 < len(scores) == len(adapter.seen) < 1500
    assert low >= 0.9 and high <= 1.1
    assert np.mean(scores.ids.astype(int)) == pytest.approx(1500, abs=120)
    assert "The run stopped" in str(report)
    assert len(llmcal.score(adapter, path, out=tmp_path / "run")) == len(adapter.seen) == 3000
    assert "stopped" not in llmcal.evaluate(tmp_path / "run")


def test_a_model_at_chance_stops_with_a_reason(tmp_path):
    adapter, path = planted_task(tmp_path, planted(3000)[0], planted(3000, seed=1)[1])
    assert "no better than chance" in llmcal.score(adapter, path, stop_within=0.1).run.stopped["reason"]


def test_an_answer_is_wrong_where_no_option_is_right():
    questions = [Question(str(label), "Q?", ["x", "y", "z"], label) for label in (1, Truth.OTHER, None)]
    scores = llmcal.Scores.from_confidence([0.5] * 3).with_features(answer=["y"] * 3)
    features = graded(scores, questions, PromptFormat("letter", "")).features
    assert features["correct"].tolist() == [1, 0, Truth.UNLABELLED]
    assert features["accepted"].tolist() == [["y"], None, None]


def test_labels_that_are_no_index_pass_through_a_preview_and_an_early_stop(tmp_path, monkeypatch):
    adapter, path = planted_task(tmp_path, *planted(2000, 2.0))
    (task,) = (work.task for work in run.plan(run.run_config(None, {"task": path}), adapter, {}))
    mixed = [replace(q, label=(Truth.OTHER, None, q.label)[i % 3]) for i, q in enumerate(task.questions)]
    monkeypatch.setattr(run, "load_tasks", lambda *_, **__: [replace(task, questions=mixed)])
    assert [row["label"] for row in llmcal.preview(path, limit=2)] == [Truth.OTHER, None]
    scores = llmcal.score(adapter, path, stop_within=0.25)
    assert scores.run.stopped["known"]
    assert {question.label for question in questions_of(scores)} == {Truth.OTHER, None, 0, 1, 2, 3}


@pytest.mark.parametrize("reply", [Failed("out of memory"), Written("A")])
def test_a_sample_without_a_known_choice_is_not_counted_as_naming_no_option(reply):
    class Sampling(Own):
        def write(self, writings):
            return ((index, reply) for index in range(len(writings)))

    question = Question("7", "Q?", ["x", "y"], 0)
    task = Task("quiz", PromptFormat("letter", "{{ question }} {{ options }}"), [question])
    with pytest.raises(LlmcalError, match="question 7 cannot be sampled"):
        Scorer(Sampling(likes_a)).sample_counts(task, question, [1.0], samples=3, seed=0)
