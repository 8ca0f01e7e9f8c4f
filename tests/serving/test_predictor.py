import json
import re
import shutil

import numpy as np
import pytest
from scipy.special import softmax

import llmcal
from llmcal import LlmcalError
from llmcal.serving.predictor import new_question
from tests.adapters.served.mock import completion
from tests.helpers import (
    RANDOM_MODEL,
    ROOT,
    SMOL,
    STARTER,
    allowing,
    planted_scores,
    read_csv,
    tiny_model,
    tiny_tokenizer,
    write_csv,
    write_lines,
    write_texts,
)

pytestmark = [*RANDOM_MODEL, allowing("labels come from")]

LABELS = ["card", "card lost", "=refund please"]


def test_a_service_gets_what_the_batch_got(tiny_folder, tmp_path):
    scores = llmcal.score(tiny_folder, "starter", subset=40, shots=2)
    (calibrator := llmcal.fit(scores, coverage=0.8)).save(tmp_path / "c.json")
    predictor, batch = llmcal.Predictor(tmp_path / "c.json"), calibrator.predict(scores)
    for row in (3, 0):
        answer = predictor.ask(scores.questions[row], scores.options[row])
        np.testing.assert_allclose(answer.probabilities, batch.probabilities[row], atol=1e-4)
        assert answer.text == scores.options[row][batch.answers[row]]
        assert answer.text in answer.answer_set
    with pytest.raises(LlmcalError, match="force=True"):
        llmcal.Predictor(calibrator, tiny_model(seed=1), tokenizer=tiny_tokenizer())


@pytest.mark.parametrize(
    ("labels", "style"), [(LABELS, "cloze"), (LABELS, "letter"), ([f"t{i}" for i in range(100)], "cloze")]
)
def test_classification_through_score_fit_and_predict(tiny_folder, tmp_path, cli, labels, style):
    texts = [row["question"] for row in STARTER[:40]]
    known = write_csv(
        tmp_path / "known.csv", [["text", "label"], *([t, labels[i % 3]] for i, t in enumerate(texts))]
    )
    new = write_csv(
        tmp_path / "new.csv",
        [["Ticket", "Text", "Answer"], *([f"0{i}", texts[i], "?"] for i in range(39, -1, -1))],
    )
    flags = "--labels", ",".join(labels), "--instruction", "Sort it.", "--style", style
    cli("score", "--model", tiny_folder, "--task", known, *flags, "--out", tmp_path / "run")
    cli(
        "fit",
        tmp_path / "run",
        "--cost-wrong",
        5,
        "--cost-abstain",
        1,
        "--out",
        calibrator := tmp_path / "c.json",
    )
    cli("predict", "--calibrator", calibrator, tmp_path / "run", "--out", tmp_path / "stored.csv")
    cli("predict", "--calibrator", calibrator, new, "--out", tmp_path / "asked.csv")
    stored, asked = read_csv(tmp_path / "stored.csv"), read_csv(tmp_path / "asked.csv")[::-1]
    assert [row["question"] for row in asked] == texts
    assert (asked[7]["Ticket"], asked[7]["input_Answer"]) == ("07", "?")
    for first, second in zip(stored, asked, strict=True):
        assert (first["answer"], first["abstain"]) == (second["answer"], second["abstain"])
        assert float(first[f"prob_{labels[1]}"]) == pytest.approx(
            float(second[f"prob_{labels[1]}"]), abs=1e-4
        )
    predictor = llmcal.Predictor(calibrator)
    assert predictor.ask(texts[0]).confidence == pytest.approx(float(stored[0]["confidence"]), abs=1e-4)
    for question, options in [
        (texts[0], "a, b"),
        (texts[0], ["other", "labels"]),
        ("", None),
        (float("nan"), None),
    ]:
        with pytest.raises(LlmcalError):
            predictor.ask(question, options)
    with pytest.raises(LlmcalError, match="labels, not 2"):
        predictor.calibrator.predict_proba([1, 2])


def test_new_questions_take_the_same_context(tiny_folder, tmp_path):
    rows = [row | {"passage": f"Story {place}."} for place, row in enumerate(STARTER[:6])]
    scores = llmcal.score(tiny_folder, path := write_lines(tmp_path / "q.jsonl", rows))
    calibrator = llmcal.fit(scores)
    expected, predictor = calibrator.predict(scores).confidence, llmcal.Predictor(calibrator)
    asked = [row["confidence"] for row in llmcal.predict(calibrator, path, model=tiny_folder)]
    many = predictor.ask_many(
        [{"question": r["question"], "options": r["choices"], "context": r["passage"]} for r in rows]
    )
    np.testing.assert_allclose([asked, [answer.confidence for answer in many]], [expected] * 2, atol=1e-4)
    with pytest.raises(LlmcalError, match="takes a context"):
        predictor.ask(rows[0]["question"], rows[0]["choices"])


def test_a_calibrator_without_context_goes_on_asking_as_it_was_fitted(tiny_folder, tmp_path):
    scores = llmcal.score(tiny_folder, "starter", limit=6)
    calibrator = llmcal.fit(scores)
    path = write_lines(tmp_path / "q.jsonl", [STARTER[0] | {"passage": "A story."}])
    with pytest.warns(llmcal.LlmcalWarning, match="passage is left out"):
        (row,) = llmcal.predict(calibrator, path, model=tiny_folder)
    assert row["confidence"] == pytest.approx(calibrator.predict(scores).confidence[0], abs=1e-4)


def test_a_question_that_was_cut_is_marked_and_abstains(tiny_folder):
    calibrator = llmcal.fit(llmcal.score(tiny_folder, "starter", limit=6), cost_wrong=1, cost_abstain=1)
    short, long = llmcal.Predictor(calibrator).ask_many(["Why?", "Why so? " * 500], ["yes", "no"])
    assert (short.abstain, short.problem, long.abstain) == (False, None, True)
    assert "was cut" in long.problem


@pytest.mark.parametrize("method", ["probe", "temperature"])
def test_a_model_gives_only_what_its_calibrator_reads_and_the_answers_are_the_same(
    tiny_folder, tmp_path, method
):
    file = write_texts(tmp_path / "t.csv", 150)
    scores = llmcal.score(tiny_folder, file, labels=["red", "green", "blue"], hidden_states=True)
    calibrator = llmcal.fit(scores, method=method, reject_unfamiliar=True)
    predictor, stored = llmcal.Predictor(calibrator), calibrator.predict(scores)
    asked = [new_question(calibrator, text) for text in scores.questions]
    assert np.ptp(predictor.score(asked).logprobs, axis=1).any() == (method == "temperature")
    answers = predictor.answer(asked)
    np.testing.assert_allclose(answers.probabilities, stored.probabilities, atol=5e-3)
    assert 0 < stored.abstain.sum() < 30 and (answers.abstain != stored.abstain).sum() <= 2


def test_check_loads_the_calibrators_own_model_for_questions(cli, tiny_folder, tmp_path):
    old, new = write_texts(tmp_path / "old.csv", 40), write_texts(tmp_path / "new.csv", 40, start=40)
    llmcal.fit(llmcal.score(tiny_folder, old), method="temperature", out=tmp_path / "c.json")
    expected = llmcal.check(tmp_path / "c.json", llmcal.score(tiny_folder, new))
    command = "check", "--calibrator", tmp_path / "c.json", new, "--device", "cpu", "--out", tmp_path / "out"
    cli(*command, status=3 if expected.alarms else 0)
    found = json.loads((tmp_path / "out/check.json").read_text())
    values = [[test["value"] for test in one["tests"]] for one in (found, expected)]
    assert found["labelled"] == 40 and values[0] == pytest.approx(values[1], abs=1e-4) and values[0]


@allowing("sampling temperature")
def test_a_served_model_is_never_opened_by_its_name(cli, server, tiny_folder, tmp_path):
    file = write_texts(tmp_path / "t.csv", 40)
    llmcal.fit(llmcal.score(tiny_folder, file, base_url=server.url), out=tmp_path / "c.json")
    server.reset()
    refusal = cli("predict", "--calibrator", tmp_path / "c.json", file, "--out", tmp_path / "a.csv", status=1)
    assert "--base-url" in refusal.err and not server.asked and not server.probes


def test_a_calibrator_cannot_make_predict_run_a_models_own_code(cli, tiny_folder, tmp_path):
    folder, file = shutil.copytree(tiny_folder, tmp_path / "model"), write_texts(tmp_path / "t.csv", 40)
    stored = llmcal.fit(llmcal.score(folder, file), method="temperature").to_json()
    stored["run"]["settings"]["trust_remote_code"] = True
    (tmp_path / "c.json").write_text(json.dumps(stored))
    config = json.loads((folder / "config.json").read_text())
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config | own))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    refusal = cli("predict", "--calibrator", tmp_path / "c.json", file, "--out", tmp_path / "a.csv", status=1)
    assert "trust-remote-code" in refusal.err and not (tmp_path / "ran").exists()


def test_the_options_that_a_top_list_lacks_share_what_it_leaves():
    calibrator = llmcal.fit(planted_scores(300, 3))
    left = (1 - np.exp(-0.7)) / 3
    expected = softmax(np.log([left, left, left, np.exp(-0.7)]) / calibrator.calibration_temperature)
    assert calibrator.predict_proba({" D": -0.7}) == pytest.approx(expected, abs=1e-5)
    as_json = [{"token": " A", "logprob": -0.7}]
    batch = calibrator.predict_proba([{" D": -0.7}, as_json, {"token": -9.0, " D": -0.7}])
    assert batch[:2] == pytest.approx(np.array([expected, expected[::-1]]), abs=1e-5) and batch.shape == (
        3,
        4,
    )
    for bad in ({"**": -0.1}, None):
        with pytest.raises(LlmcalError, match="reply 1"):
            calibrator.predict_proba([as_json, bad])


@allowing("top list", "sampling temperature", "absent option")
def test_served_and_imported_scores_give_missing_options_no_more_than_is_left(server, tmp_path):
    server.answer = lambda body: completion(body, {" D": np.log(0.5), " the": np.log(0.2)})
    assert np.exp(server.score().logprobs[0]) == pytest.approx([0.1, 0.1, 0.1, 0.5], rel=1e-4)
    rows = [["logprob_A", "logprob_B", "logprob_C", "label"], [-9999, -9999, np.log(0.6), "C"]]
    imported = llmcal.load_scores(write_csv(tmp_path / "t.csv", rows))
    assert np.exp(imported.logprobs[0]) == pytest.approx([0.2, 0.2, 0.6])


def test_a_cloze_calibrator_refuses_a_top_list_of_letters(tiny_folder, tmp_path):
    file = write_texts(tmp_path / "t.csv", 12, ("Account", "Billing"))
    benchmark, labelled = (
        llmcal.fit(llmcal.score(tiny_folder, task, style="cloze", limit=12), method="temperature")
        for task in ("starter", file)
    )
    letters = {" B": -0.2, " A": -2.1}
    for calibrator, options in ((benchmark, None), (benchmark, ["A", "B"]), (labelled, None)):
        with pytest.raises(LlmcalError, match="cloze"):
            calibrator.predict_proba(letters, options=options)
    assert labelled.predict_proba({" Billing": -0.2, " Account": -2.1}).argmax() == 1


def test_the_manuals_generate_loop_gives_what_predict_gives(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = llmcal.score(smol.model, "starter", tokenizer=smol.tokenizer, style="letter", limit=3)
    calibrator = llmcal.fit(planted_scores(300, 3), out="letters.json")
    page = (ROOT / "docs/guides/python.md").read_text(encoding="utf-8")
    (recipe,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.S) if ".generate(" in block]
    names = {"llmcal": llmcal, "name": SMOL, "calibrator": llmcal.load_calibrator("letters.json")}
    exec(recipe, names)
    assert names["confidences"] == pytest.approx(calibrator.predict(scores).confidence, abs=1e-3)
