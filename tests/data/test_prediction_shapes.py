"""The usual shapes of other tools' predictions."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from tests.helpers import ROUGH_FIT, allowing, planted, read_lines, write_csv, write_lines

pytestmark = ROUGH_FIT
LOGITS, LABELS = [[2.0, 0.0, 1.0], [0.0, 3.0, 1.0], [1.0, 0.0, 0.5], [0.0, 0.1, 2.0]], [0, 1, 2, 2]
# Each has an accuracy of 3/4.
TABLES = {
    "one logit": ("logit,label\n2,1\n-1,0\n0.5,0\n-3,0", {}),
    "one probability": ("prob,label\n.9,1\n.2,0\n.6,0\n.1,0", {}),
    "of a named class": ("prob_spam,label\n.9,spam\n.2,ham\n.6,ham\n.1,ham", {}),
    "true and predicted": ("y_true,y_pred,confidence\ncat,Cat,.9\ndog,dog,.8\ncat,dog,.6\nowl,owl,.3", {}),
    "suffixes": ("Yes_Prob,No_Prob,Key\n.9,.1,Yes\n.2,.8,no\n.6,.4,No\n.1,.9,No", {"label_column": "Key"}),
    "other names": ("u,v,gold\n1,0,u\n0,1,v\n1,0,v\n0,1,v", {"score_columns": "u,v", "score_type": "logit"}),
    "minus one": ("prob_-1,prob_1,label\n.9,.1,-1\n.2,.8,1\n.6,.4,1\n.1,.9,1", {}),
    "just over one": ("prob_A,prob_B,label\n1.0000001,0,A\n.2,.8,B\n.6,.4,B\n.1,.9,B", {}),
    "list cells": (
        "logits,label\n" + "\n".join(f'"{z}",{y}' for z, y in zip(LOGITS, LABELS, strict=True)),
        {},
    ),
    "NumPy's lists": (
        "logits,label\n" + "\n".join(f"{np.array(z)},{y}" for z, y in zip(LOGITS, LABELS, strict=True)),
        {},
    ),
    "the key in correct": ("predicted,correct,confidence\nA,A,.9\nB,B,.8\nC,D,.6\nD,D,.5", {}),
}
UNCLEAR = {
    "prob_yes,prob_no,label\n.9,.1,1\n.2,.8,0": "answer_format=",
    "logprob_A,logprob_B,logprob_margin,label\n-1,-2,1,A": 'margin.*score_columns="logprob_A,logprob_B"',
    "true_label,pred_prob,conf_prob,correct_prob\n1,1,0.8,1": 'confidence_column="conf_prob"',
    "max_prob,mean_prob,label\n.6,.3,1": 'confidence_column="max_prob"',
    "Yes_Prob,No_Prob,Key\n.9,.1,Yes": "label_column=",
    "pred,prob,label\n0,.9,0\n1,.8,1": 'confidence_column="prob"',
}


def saved(tmp_path, text, name="p.csv"):
    (path := tmp_path / name).write_text(text, encoding="utf-8")
    return path


def figures(path, **flags):
    return llmcal.evaluate(path, **flags)["pooled"]


@pytest.mark.parametrize("name", TABLES)
def test_tables_of_other_shapes(tmp_path, name):
    text, flags = TABLES[name]
    assert figures(saved(tmp_path, text), **flags)["accuracy"] == 0.75


@pytest.mark.parametrize("text", UNCLEAR)
def test_an_unclear_table_names_the_flag_that_settles_it(tmp_path, text):
    with pytest.raises(LlmcalError, match=UNCLEAR[text]):
        figures(saved(tmp_path, text))


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_one_logit_is_the_log_odds_of_class_1(shape):
    found = figures(Scores.from_logits(np.reshape([2.0, -1.0, 1.0], shape), [1, 0, 0]))
    assert (found["accuracy"], found["before"]["confidence"]) == pytest.approx(
        (2 / 3, expit([2, 1, 1]).mean())
    )


def test_arrays_are_read_and_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", logits=LOGITS, labels=LABELS)
    assert figures(tmp_path / "a.npz")["accuracy"] == 0.75
    np.savez(tmp_path / "a.npz", logits=LOGITS, labels=np.array(LABELS, object))
    with pytest.raises(LlmcalError, match="never unpickled"):
        figures(tmp_path / "a.npz")


def test_class_10_is_class_10_wherever_it_stands(tmp_path):
    names = sorted(f"logit_class_{slot}" for slot in range(12))
    records = [{name: 5 * (name == f"logit_class_{y}") for name in names} | {"label": y} for y in (10, 2, 0)]
    assert figures(write_lines(tmp_path / "p.jsonl", records))["accuracy"] == 1


def test_stated_per_cent_by_model_with_a_gap(tmp_path):
    path = saved(tmp_path, "model,confidence,correct\nx,90,True\nx,70,False\ny,,True\ny,80,True")
    with (
        pytest.warns(LlmcalWarning, match="read as per cent"),
        pytest.warns(LlmcalWarning, match=r"no confidence.*line 4"),
    ):
        tasks = llmcal.evaluate(path, task_column="model")["tasks"]
    assert [(t["n"], t["before"]["confidence"], t.get("set_aside")) for t in tasks.values()] == [
        (2, 0.8, None),
        (1, 0.8, 1),
    ]


def test_minus_9999_is_an_absent_option(tmp_path):
    with pytest.warns(LlmcalWarning, match="-9999 marks an absent option"):
        found = figures(saved(tmp_path, "logprob_A,logprob_B,label\n-0.1,-9999,B\n-0.1,-3,A"))
    assert found["before"]["nll"] < 3


def test_batch_output_needs_its_answer_key(tmp_path):
    def reply(name, top):
        content = [{"top_logprobs": [{"token": token, "logprob": value} for token, value in top.items()]}]
        return {"custom_id": name, "response": {"body": {"choices": [{"logprobs": {"content": content}}]}}}

    tops = {"q1": {"B": -0.2, "A": -2.0}, "q0": {"A": -0.1, " B": -3.0}, "q2": {"A": -0.5, "B": -1.0}}
    path = write_lines(tmp_path / "batch.jsonl", [reply(*item) for item in tops.items()])
    with pytest.raises(LlmcalError, match="answer_key="):
        figures(path)
    key = saved(tmp_path, "id,label\nq0,A\nq1,B\nq2,B", "key.csv")
    assert figures(path, answer_key=key)["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("tool", "content"),
    [
        ("inspect", {"eval": {"task_id": "a"}, "samples": []}),
        ("HELM", {"adapter_spec": {}, "request_states": []}),
    ],
)
def test_results_without_option_scores_say_so(tmp_path, tool, content):
    with pytest.raises(LlmcalError, match=f"{tool}.*no score for"):
        figures(saved(tmp_path, json.dumps(content), "log.json"))


def test_predict_matches_columns_by_name_and_keeps_the_others(tmp_path, cli):
    logits, labels = planted(300, options=3)
    rows = [[*z, ["ham", "spam", "junk"][y]] for z, y in zip(logits + [2, 0, 0], labels, strict=True)]
    calibrator = llmcal.fit(
        write_csv(tmp_path / "fit.csv", [["logit_ham", "logit_spam", "logit_junk", "label"], *rows]),
        method="vector",
        out=tmp_path / "c.json",
    )
    new = saved(tmp_path, "ticket,amount,logit_spam,logit_junk,logit_ham\n007,-1.5,1,-2,2")
    cli("predict", "--calibrator", tmp_path / "c.json", new, "--out", tmp_path / "p.jsonl")
    (row,) = read_lines(tmp_path / "p.jsonl")
    assert (row["answer"], row["ticket"], row["amount"]) == ("spam", "007", -1.5)
    assert row["prob_spam"] == pytest.approx(calibrator.predict_proba([2, 1, -2])[1])


@pytest.mark.parametrize(
    ("column", "classes"), [("prob_ham", ["spam", "ham"]), ("prob_-1", ["1", "-1"]), ("prob", ["-1", "1"])]
)
def test_one_score_keeps_its_classes_in_a_table_without_labels(column, classes):
    logits, labels = planted(60, options=2)
    fitted = pd.DataFrame({column: expit(logits[:, 1] - logits[:, 0]), "label": np.array(classes)[labels]})
    answers = llmcal.predict(llmcal.fit(fitted), pd.DataFrame({column: [0.1, 0.9]}))
    assert [row["answer"] for row in answers] == classes


def test_a_calibrator_remembers_the_user_s_column_names(tmp_path):
    logits, labels = planted(60, 2, options=2)
    table = pd.DataFrame({"u": logits[:, 0], "v": logits[:, 1], "gold": np.array(["u", "v"])[labels]})
    table.to_parquet(tmp_path / "t.parquet")
    llmcal.fit(tmp_path / "t.parquet", score_columns="u,v", score_type="logit", out=tmp_path / "c.json")
    assert len(llmcal.predict(tmp_path / "c.json", tmp_path / "t.parquet")) == 60


def test_twins_that_macos_leaves_are_passed_over(tmp_path):
    Scores.from_logits(LOGITS, LABELS).save(tmp_path / "t.parquet")
    (tmp_path / "._t.parquet").write_bytes(b"\0\5\26\7")
    assert figures(tmp_path)["n"] == 4


SHARED = {
    "one_logit.csv": 0.6,
    "one_prob.csv": 0.6,
    "true_pred.csv": 0.75,
    "logit_list.jsonl": 2 / 3,
    "arrays.npz": 2 / 3,
    "minus_one.csv": 0.75,
    "over_one.csv": 1,
    "class_order.jsonl": 1,
}
SHARED_LOGS = {"stars": [0, 1, 2, 3, 1, 3], "gold_list": [1, 0, 2], "schema": [0, 1, 0]}


@allowing("per cent", "no confidence", "-9999")
def test_the_shared_files(shared, tmp_path):
    folder = shared / "inputs/predictions"
    for name, accuracy in SHARED.items():
        assert figures(folder / name)["accuracy"] == pytest.approx(accuracy), name
    for name, labels in SHARED_LOGS.items():
        assert llmcal.load_scores(folder / f"samples_{name}.jsonl").labels.tolist() == labels
    for name, message in {
        "yes_first.csv": "answer_format=",
        "extra_column.csv": "logprob_margin",
        "batch.jsonl": "answer_key=",
        "key_in_correct.csv": 'label_column="correct"',
    }.items():
        with pytest.raises(LlmcalError, match=message):
            figures(folder / name)
    flags = {"score_columns": "Yes_Prob,No_Prob", "label_column": "Correct_Answer"}
    assert figures(folder / "suffix_prob.csv", **flags)["accuracy"] == pytest.approx(2 / 3)
    key = saved(tmp_path, "id,label\nq0,A\nq1,B\nq2,B")
    assert figures(folder / "batch.jsonl", answer_key=key)["accuracy"] == pytest.approx(2 / 3)
    assert len(llmcal.evaluate(folder / "verbal.csv", task_column="model")["tasks"]) == 2
    assert figures(folder / "absent.csv")["before"]["nll"] < 10
    assert figures(folder / "samples_chat.jsonl")["calibration_temperature"]
    calibrator = llmcal.fit(folder / "order_fit.csv", method="vector")
    assert llmcal.predict(calibrator, folder / "order_new.csv")[0]["answer"] == "spam"


@pytest.mark.parametrize("gap", ["", "NA", "NaN", "#N/A", "null"])
def test_a_missing_confidence_is_counted_however_it_is_written(tmp_path, gap):
    path = saved(tmp_path, f"said,token,correct\n0.9,0.8,1\n{gap},0.7,0\n0.6,{gap},0")
    with pytest.warns(LlmcalWarning, match=r"1 row\(s\) have no confidence.*line 3"):
        scores = llmcal.load_scores(path, confidence_column="said,token")
    np.testing.assert_array_equal(scores.signals["token"], [0.8, 0.7, np.nan])
    assert scores.answered.tolist() == [True, False, True]


def test_stated_confidence_as_its_authors_saved_it(shared):
    flags = {"confidence_column": "stated_confidence,chosen_token_confidence", "task_column": "llm,qset"}
    with pytest.warns(LlmcalWarning):
        tasks = llmcal.load_scores(shared / "predictions/stated_confidence.csv", **flags).by_task()
    (sciq,) = (scores for name, scores in tasks.items() if "3.1-8B" in name and "sciq" in name)
    found = llmcal.evaluate(sciq)["pooled"]
    aurocs = {signal["name"]: round(signal["auroc"], 2) for signal in found["signals"]}
    assert aurocs == {"stated_confidence": 0.69, "chosen_token_confidence": 0.84}
    assert found["calibrators"]["auto"]["auroc"] >= 0.835


@pytest.mark.parametrize("classes", [[0, 1, 2], ["cat", "dog", "eel"]])
@pytest.mark.parametrize("save", ["to_csv", "to_excel"])
def test_predict_proba_as_pandas_saves_it_with_its_index(tmp_path, classes, save):
    path = tmp_path / ("p.csv" if save == "to_csv" else "p.xlsx")
    getattr(pd.DataFrame(LOGITS, columns=classes).assign(y=[classes[y] for y in LABELS]), save)(path)
    with pytest.raises(LlmcalError, match=f"it has {classes[0]}, {classes[1]}, {classes[2]}, y.*score_type="):
        llmcal.load_scores(path)
    scores = llmcal.load_scores(path, score_columns=list(map(str, classes)), score_type="logit")
    assert (scores.logprobs.tolist(), scores.labels.tolist()) == (LOGITS, LABELS)


def test_the_probability_of_class_1_is_not_taken_for_a_confidence(tmp_path):
    path = saved(tmp_path, "y_true,y_pred,confidence\n1,1,.9\n0,0,.2\n0,1,.6\n0,0,.1")
    with pytest.raises(LlmcalError, match='score_columns="confidence", score_type="prob"'):
        llmcal.load_scores(path)
    found = llmcal.evaluate(path, score_columns="confidence", score_type="prob")["pooled"]
    assert found["before"]["confidence"] == pytest.approx(0.8)
