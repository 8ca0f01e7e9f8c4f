import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError
from tests.helpers import ROUGH_FIT, write_csv, write_lines

pytestmark = ROUGH_FIT


def tokens(*tops):
    """Each top list is of probabilities, and its first token is the one that was written."""
    return [
        {
            "token": next(iter(top)),
            "top_logprobs": [{"token": t, "logprob": np.log(p)} for t, p in top.items()],
        }
        for top in tops
    ]


def chat(*tops):
    return {"choices": [{"logprobs": {"content": tokens(*tops)}}]}


def load(tmp_path, bodies, labels, **flags):
    rows = [{"custom_id": f"q{i}", "response": {"body": body}} for i, body in enumerate(bodies)]
    key = write_csv(tmp_path / "key.csv", [["id", "label"], *([f"q{i}", y] for i, y in enumerate(labels))])
    return llmcal.load_scores(write_lines(tmp_path / "batch.jsonl", rows), answer_key=key, **flags)


def right(scores):
    return (scores.logprobs.argmax(axis=1) == scores.labels).tolist()


@pytest.mark.parametrize("names", ["mM", "NY", "FT", "ab"])
def test_single_characters_are_labels_of_their_own(tmp_path, names):
    bodies = [chat({first: 0.9, second: 0.05}) for first, second in (names, names[::-1])]
    scores = load(tmp_path, bodies, names)
    assert (scores.option_names, right(scores)) == (sorted(names), [True, True])
    assert right(load(tmp_path, bodies, names[::-1])) == [False, False]


def test_a_reply_is_read_at_its_answer_or_set_aside(tmp_path):
    bodies = [
        chat({"A": 0.8, "B": 0.1}),
        chat({"**": 0.9, "A": 0.01}, {"B": 0.7, "A": 0.2}),
        chat({"**": 0.9}),
    ]
    scores = load(tmp_path, bodies, "ABA")
    np.testing.assert_allclose(np.exp(scores.logprobs), [[0.8, 0.1], [0.2, 0.7], [0, 0]])
    assert scores.answered.tolist() == [True, True, False]


def test_output_of_the_responses_endpoint(tmp_path):
    message = {"type": "message", "content": [{"logprobs": tokens({"B": 0.7, "A": 0.2})}]}
    refusal = {"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}
    scores = load(
        tmp_path, [{"model": "m", "output": [{"type": "reasoning"}, one]} for one in (message, refusal)], "BA"
    )
    np.testing.assert_allclose(np.exp(scores.logprobs), [[0.2, 0.7], [0, 0]])
    assert scores.run.model == "m"


@pytest.mark.parametrize(
    ("body", "labels", "cause"),
    [
        (chat({"card": 0.9}, {"_lost": 0.9}), ["card_lost", "card_late"], "same token"),
        (chat({"1": 0.9, "2": 0.05}, {"0": 0.9}), ["10", "1", "2"], "same token"),
        (chat({"A": 0.95, "B": 0.4}), "AB", "no natural log-probabilities"),
        (chat({"other": 0.9, "spam": 0.05}), ["spam", "ham"], "gave other.*score_columns="),
        (chat({"D": 0.9, "A": 0.05}), "AB", "gave D.*score_columns="),
    ],
)
def test_what_cannot_be_told_is_refused(tmp_path, body, labels, cause):
    sound = [chat({label: 0.9}) for label in labels[1:]]
    with pytest.raises(LlmcalError, match=cause):
        load(tmp_path, [body, *sound], labels)


def test_replies_that_hold_none_of_the_options_are_refused(tmp_path):
    with pytest.raises(LlmcalError, match="batch.jsonl: no reply has any of the options A, B"):
        load(tmp_path, [chat({"Sure": 0.9})] * 2, "AB", score_columns="A,B")


def test_files_as_users_bring_them(shared):
    def figures(name):
        folder = shared / "inputs/predictions"
        return llmcal.evaluate(folder / f"{name}.jsonl", answer_key=folder / f"{name}_key.csv")["pooled"]

    assert [figures(name)["accuracy"] for name in ("batch_case", "batch_bold")] == [1, 1]
    assert figures("batch_yn")["before"]["confidence"] == pytest.approx(0.947, abs=1e-3)
    with pytest.raises(LlmcalError, match="same token"):
        figures("batch_shared_prefix")
