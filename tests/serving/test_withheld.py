"""Where a calibrator's number would be wrong, the command line gives the right one or none."""

import json

import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError
from tests.adapters.served.mock import completion, top_list
from tests.helpers import (
    RANDOM_MODEL,
    STARTER,
    allowing,
    planted,
    read_csv,
    read_lines,
    write_csv,
    write_lines,
    write_texts,
)

pytestmark = [
    *RANDOM_MODEL,
    allowing("sampling temperature", "top list", "by force", "no answer", "no effect"),
]

TEAMS = ["account", "billing", "shipping", "technical"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def confidences(path):
    return [float(row["confidence"]) for row in read_csv(path)]


def logit_table(path, options):
    logits, labels = planted(200, 2, options=options)
    header = [*(f"logit_{option}" for option in range(options)), "label"]
    return write_csv(path, [header, *([*row, label] for row, label in zip(logits, labels, strict=True))])


def test_a_server_is_asked_for_as_long_a_top_list_as_at_the_fit(cli, server, tmp_path):
    def answer(body):
        ranked = sorted(top_list(body).items(), key=lambda pair: -pair[1])
        return completion(body, dict(ranked[: body["logprobs"]]))

    server.answer, file = answer, write_texts(tmp_path / "t.csv", 40, TEAMS)
    served = "--base-url", server.url
    for length in (3, 20):
        cli(
            "score",
            "--model",
            "m",
            "--task",
            file,
            *served,
            "--top-logprobs",
            length,
            "--out",
            f"top{length}",
        )
    cli("fit", "top3", "--out", "c.json")
    predict = "predict", "--calibrator", "c.json"
    cli(*predict, "top3", "--out", "stored.csv")
    for place, flags in enumerate([(), ("--top-logprobs", 10)]):
        cli(*predict, file, *served, *flags, "--out", f"{place}.csv")
        assert confidences(tmp_path / f"{place}.csv") == pytest.approx(confidences(tmp_path / "stored.csv"))
    assert "top_logprobs" in cli(*predict, "top20", "--out", "other.csv", status=1).err
    cli(*predict, "top20", "--force", "--out", "other.csv")
    assert confidences(tmp_path / "other.csv") != pytest.approx(confidences(tmp_path / "stored.csv"))


def test_a_server_is_not_asked_without_the_extra_fields_of_the_fit(cli, server, tmp_path):
    file, extra = write_texts(tmp_path / "t.csv", 40, TEAMS), ("--extra-body", '{"provider": "one"}')
    cli("score", "--model", "m", "--task", file, "--base-url", server.url, *extra, "--out", "run")
    cli("fit", "run", "--out", "c.json")
    predict = "predict", "--calibrator", "c.json", file, "--base-url", server.url, "--out", "a.csv"
    assert "extra_body" in cli(*predict, status=1).err
    cli(*predict, *extra)


def test_a_column_that_the_questions_were_made_from_must_be_there(cli, server, tmp_path):
    rows = [{"passage": f"Story {row}.", "question": f"Is {row} odd", "label": row % 2} for row in range(40)]
    write_lines(tmp_path / "q.jsonl", rows)
    task = {"file": "q.jsonl", "question": "{{ passage }}\nQuestion: {{ question }}?", "answer": "label"}
    (tmp_path / "task.yaml").write_text(json.dumps(task | {"labels": ["no", "yes"]}))
    cli("score", "--model", "m", "--task", "task.yaml", "--base-url", server.url, "--out", "run")
    cli("fit", "run", "--out", "c.json")
    predict = "predict", "--calibrator", "c.json"
    cli(*predict, "run", "--out", "stored.csv")
    expected = confidences(tmp_path / "stored.csv")

    write_lines(tmp_path / "bare.jsonl", [{"question": row["question"]} for row in rows])
    assert "passage" in cli(*predict, "bare.jsonl", "--base-url", server.url, "--out", "a.csv", status=1).err
    whole = [{"question": row["question"]} for row in read_csv(tmp_path / "stored.csv")]
    for file in ("q.jsonl", write_lines(tmp_path / "whole.jsonl", whole)):
        cli(*predict, file, "--base-url", server.url, "--out", "a.csv")
        assert confidences(tmp_path / "a.csv") == pytest.approx(expected)
        (tmp_path / "a.csv").unlink()

    predictor = llmcal.Predictor("c.json", base_url=server.url)
    assert predictor.ask(whole[0]["question"]).confidence == pytest.approx(expected[0])
    assert predictor.ask("Is 0 odd", context="Story 0.").confidence == pytest.approx(expected[0])
    with pytest.raises(LlmcalError, match="passage"):
        predictor.ask("Is 0 odd")


def test_far_more_options_than_were_fitted_are_refused(cli, tmp_path):
    cli("fit", logit_table(tmp_path / "four.csv", 4), "--out", "c.json")
    predict = "predict", "--calibrator", "c.json"
    cli(*predict, logit_table(tmp_path / "ten.csv", 10), "--out", "a.csv")
    many = logit_table(tmp_path / "many.csv", 77)
    assert "77" in cli(*predict, many, "--out", "b.csv", status=1).err and not (tmp_path / "b.csv").exists()
    cli(*predict, many, "--force", "--out", "b.csv")


@pytest.mark.parametrize("rule", [(), ("--coverage", 0.8), ("--cost-wrong", 1, "--cost-abstain", 1)])
def test_a_truncated_question_gets_no_answer(cli, tiny_folder, tmp_path, rule):
    llmcal.score(tiny_folder, "starter", subset=12, out="run")
    cli("fit", "run", *rule, "--out", "c.json")
    write_lines(tmp_path / "q.jsonl", [STARTER[0], {"question": "Why so? " * 500, "choices": ["yes", "no"]}])
    cli("predict", "--calibrator", "c.json", "q.jsonl", "--model", tiny_folder, "--out", "a.jsonl")
    whole, cut = read_lines(tmp_path / "a.jsonl")
    assert whole["answer"] and whole["confidence"] and not whole["problem"]
    assert [cut[key] for key in ("answer", "confidence", "prob_A")] == [None] * 3 and cut["problem"]
    assert cut.get("abstain", True) and cut.get("answer_set", ["A", "B"]) == ["A", "B"]
    answer = llmcal.Predictor("c.json").ask("Why so? " * 500, ["yes", "no"])
    assert answer.abstain and np.isnan(answer.confidence)


def test_calibrated_answers_are_not_calibrated_again(cli, tmp_path):
    table = logit_table(tmp_path / "logits.csv", 4)
    cli("fit", table, "--out", "c.json")
    cli("predict", "--calibrator", "c.json", table, "--out", "answers.csv")
    for command in (
        ("fit", "answers.csv", "--out", "twice.json"),
        ("report", "answers.csv"),
        ("predict", "--calibrator", "c.json", "answers.csv", "--force", "--out", "twice.csv"),
    ):
        assert "llmcal check" in cli(*command, status=1).err
    assert not list(tmp_path.glob("twice*"))
    cli("check", "--calibrator", "c.json", "answers.csv", "--force")


@allowing("labels come from")
def test_a_model_s_earlier_answers_are_never_taken_for_labels(server, tmp_path):
    calibrator = llmcal.fit(server.score(write_texts(tmp_path / "t.csv", 40, TEAMS), limit=None))
    new = write_csv(tmp_path / "new.csv", [["text"], *([f"message {row}"] for row in range(40))])
    llmcal.predict(calibrator, new, base_url=server.url, out="first.csv")
    assert llmcal.check(calibrator, "first.csv", base_url=server.url)["labelled"] == 0
    llmcal.predict(calibrator, "first.csv", base_url=server.url, out="second.csv")
    assert llmcal.check(calibrator, "second.csv")["labelled"] == 0
