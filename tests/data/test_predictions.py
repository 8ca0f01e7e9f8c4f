import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning

NLL = -np.log([0.7, 0.25, 0.5]).mean()
SAVED = {
    "clean": "prob_A,prob_B,prob_C,label\n0.7,0.2,0.1,A\n0.75,0.25,,B\n0.2,0.3,0.5,C\n",
    "excel": "\ufeffResults;;\r\n\r\nProb A; PROB_B;prob_c;Label\r\n"
    "0,7;0,2;0,1;a\r\n;;;\r\n0,75;0,25;;b \r\n0,2;0,3;0,5;C",
    "percent": "prob_C,prob_A,prob_B,label\n10%,70%,20%,0\n,75 %,25%,1\n50%,20%,30%,2\n",
    "named": "prob_no,prob_yes,prob_maybe,label\n.7,.2,.1,No\n.75,.25,,yes\n.2,.3,.5,maybe\n",
    "logits": f"logit_0,logit_1,logit_2,label\n"
    f"{np.log(7)},{np.log(2)},0,0\n{np.log(3)},0,,1\n0,{np.log(1.5)},{np.log(2.5)},2",
}


def figures(path):
    return llmcal.evaluate(llmcal.load_scores(path))["pooled"]


def saved(tmp_path, text):
    (path := tmp_path / "p.csv").write_bytes(text.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them(tmp_path, name):
    found = figures(saved(tmp_path, SAVED[name]))
    assert (found["accuracy"], found["before"]["confidence"], found["before"]["nll"]) == pytest.approx(
        (2 / 3, 0.65, NLL)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prob_A,prob_B,label\n2,-1,A\nx,0.5,A\n", "(?s)line 2.*logit_.*line 3.*not a number"),
        ("prob_A,prob_B,label\n0.9,0.9,A\n", "sum to 1.8"),
        ("logit_A,logit_B,label\nnan,1,A\n", "not a number"),
        ("logit_A,logit_B,logit_C,label\n1,2,,C\n", "line 2: the label is C.*is empty"),
        ("logit_1,logit_2,label\n1,2,1\n", "answer_format="),
        ("logit_A,prob_B,label\n1,0.5,A\n", "one kind"),
        ("confidence,correct\n72,1\n0.5,maybe\n", "(?s)line 2.*72%.*line 3.*true or false"),
        ("a,b\n1,2\n", "needs logit_"),
    ],
)
def test_bad_tables_name_the_row_and_cause(tmp_path, text, message):
    with pytest.raises(LlmcalError, match=message):
        figures(saved(tmp_path, text))


def test_a_zero_for_the_answer_is_finite_and_announced(tmp_path):
    with pytest.warns(LlmcalWarning, match="^1 .*probability 0"):
        assert figures(saved(tmp_path, "prob_A,prob_B,label\n1,0,B\n"))["before"]["nll"] == pytest.approx(
            -np.log(1e-12)
        )


def test_confidence_alone_gives_what_can_be_known(tmp_path):
    path = saved(tmp_path, "confidence,correct\n" + "30%,TRUE\n0.3,no\n0.9,1\n0.9,0\n" * 10)
    found = figures(path)
    assert (found["calibration_temperature"], found["outcome"]) == (None, "right against wrong")
    assert (found["before"]["confidence"], found["before"]["brier"]) == pytest.approx((0.6, 0.35))
    assert set(found["calibrators"]) == {"platt", "isotonic", "auto"}
    scores = llmcal.load_scores(path)
    with pytest.raises(LlmcalError, match="platt.*isotonic"):
        llmcal.fit(scores, method="temperature")
    np.testing.assert_allclose(llmcal.fit(scores, method="platt").predict(scores).confidence, 0.5, atol=0.01)


def test_the_shared_prediction_files(shared):
    folder = shared / "inputs/predictions"
    expected = {"confidence": 0.74875, "ece": 0.32625, "nll": 0.84458, "brier": 0.50008}
    for name, known in (("clean", 4), ("excel", 4), ("logits", 4), ("percent", 2)):
        found = figures(folder / f"{name}.csv")
        assert (found["n"], found["accuracy"]) == (8, 0.625)
        for key in list(expected)[:known]:
            assert found["before"][key] == pytest.approx(expected[key], abs=1e-4)
    with pytest.raises(LlmcalError, match="(?s)line 3.*logit_.*line 4.*not a number"):
        figures(folder / "not_probabilities.csv")
    with pytest.warns(LlmcalWarning, match="probability 0"):
        assert np.isfinite(figures(folder / "zero_for_the_answer.csv")["before"]["nll"])


def test_what_llama_s_averages_hide(shared):
    report = llmcal.evaluate(llmcal.load_scores(shared / "predictions/llama_mmlu.csv"))
    pooled = report["pooled"]
    assert pooled["unguarded_calibration_temperature"] == pytest.approx(0.93, abs=0.01)
    assert (pooled["before"]["ece"], pooled["before"]["ece_floor"]) == pytest.approx((0.055, 0.016), abs=2e-3)
    assert pooled["verdict"] == "miscalibrated in both directions"
    assert report["tasks"]["marketing"]["verdict"] == "underconfident"
    assert report["tasks"]["college_chemistry"]["verdict"] == "no better than chance"
