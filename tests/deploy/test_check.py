import json

import numpy as np
import pytest
from scipy.stats import binomtest

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from tests.helpers import ROOT, allowing, planted, planted_scores, with_states, write_csv


def scores(n, seed, temperature=2, spread=4):
    return planted_scores(n, temperature, seed, spread=spread)


def worse(n, seed, share=0.3):
    """As sure as ever, but some labels are now others."""
    logits, labels = planted(n, 2, seed, spread=4)
    return Scores.from_logits(logits, (labels + (np.arange(n) < share * n)) % 4)


def as_table(path, record, with_labels=True):
    header = ["id", "logit_A", "logit_B", "logit_C", "logit_D", "label"]
    rows = [[f"q{i}", *record.logprobs[i], "ABCD"[record.labels[i]]] for i in range(len(record))]
    return write_csv(path, [row[: 5 + with_labels] for row in [header, *rows]])


@pytest.fixture(scope="module")
def calibrator():
    return llmcal.fit(scores(2000, 0), max_error=0.1, coverage=0.9)


@pytest.fixture
def stored(calibrator, tmp_path):
    calibrator.save(tmp_path / "c.json")
    return tmp_path / "c.json"


def test_the_three_verdicts(calibrator):
    assert llmcal.check(calibrator, scores(5000, 1))["verdict"] == "holds"
    assert llmcal.check(calibrator, worse(500, 2))["verdict"] == "broken"
    few = llmcal.check(calibrator, scores(40, 3))
    assert few["verdict"] == "too few to tell" and few["more_labels"] > 40


def test_the_error_has_the_exact_interval_at_its_share_of_five_per_cent(calibrator):
    new = scores(600, 4)
    result = calibrator.predict(new)
    wrong = (result.answers != new.labels)[~result.abstain]
    tests = llmcal.check(calibrator, new)["tests"]
    assert [test["name"] for test in tests] == ["error", "coverage", "calibration"]
    exact = binomtest(int(wrong.sum()), len(wrong)).proportion_ci(1 - 2 * 0.05 / 3)
    assert (tests[0]["value"], *tests[0]["interval"]) == pytest.approx((wrong.mean(), *exact))


def test_the_calibrator_is_not_refitted(calibrator):
    tests = llmcal.check(calibrator, scores(3000, 5, temperature=8))["tests"]
    assert tests[-1]["verdict"] == "broken"


def test_fresh_rows_seldom_raise_an_alarm():
    alarms = []
    for seed in range(20):
        fitted = llmcal.fit(scores(600, seed), max_error=0.15)
        logits, labels = planted(400, 2, 100 + seed, spread=4)
        alarms += [llmcal.check(fitted, Scores.from_logits(logits, known)).alarms for known in (labels, None)]
    assert sum(alarms) <= 2


@pytest.mark.parametrize(
    ("change", "moved"), [(lambda z: z / 3, "confidence"), (lambda z: np.sort(z), "answers")]
)
def test_drift_needs_no_labels(calibrator, change, moved):
    result = llmcal.check(calibrator, Scores.from_logits(change(planted(1500, 2, 6, spread=4)[0])))
    assert result["verdict"] == "drift"
    assert [shift["name"] for shift in result["drift"] if shift["drifted"]][0] == moved
    assert ("no proof of accuracy" in " ".join(str(result).split())) != result.alarms


def test_a_table_and_its_predictions_get_one_verdict_and_an_exit_status(cli, stored, tmp_path):
    table = as_table(tmp_path / "new.csv", worse(500, 7))
    cli("predict", "--calibrator", stored, table, "--out", tmp_path / "answers.csv")
    found = []
    for source in (table, tmp_path / "answers.csv"):
        cli("check", "--calibrator", stored, source, "--out", tmp_path / "check", status=3)
        found.append(
            [test["value"] for test in json.loads((tmp_path / "check/check.json").read_text())["tests"]]
        )
    assert found[0] == pytest.approx(found[1])
    assert "Broken" in (tmp_path / "check/check.html").read_text()
    cli("check", "--calibrator", stored, as_table(tmp_path / "fine.csv", scores(500, 8), with_labels=False))


@allowing("count as wrong")
def test_a_key_may_label_some_rows_and_an_unknown_label_is_wrong(calibrator, tmp_path):
    new = scores(400, 9)
    table, result = as_table(tmp_path / "new.csv", new, with_labels=False), calibrator.predict(new)
    rows = np.flatnonzero(~result.abstain)[:100]
    key = [
        [f"q{row}", "ABCD"[result.answers[row]] if place >= 10 else "other"] for place, row in enumerate(rows)
    ]
    found = llmcal.check(
        calibrator, table, answer_key=write_csv(tmp_path / "key.csv", [["id", "label"], *key])
    )
    assert (found["labelled"], found["unknown_labels"], found["tests"][0]["value"]) == (100, 10, 0.1)
    assert "chosen at random" in " ".join(str(found).split())


def test_another_calibrators_answers_are_refused(calibrator, tmp_path):
    llmcal.predict(llmcal.fit(scores(100, 10)), scores(50, 11), out=tmp_path / "answers.csv")
    with pytest.raises(LlmcalError, match="another calibrator"):
        llmcal.check(calibrator, tmp_path / "answers.csv")


def test_an_older_calibrator_takes_only_the_labelled_check():
    old = ROOT / "tests/formats/v1/calibrator.json"
    stored = llmcal.load_scores(old.with_name("starter.parquet"))
    assert llmcal.check(old, stored)["labelled"] == 60
    with pytest.raises(LlmcalError, match="older llmcal"):
        llmcal.check(old, stored.with_features(label=[None] * 60))


def test_a_large_model_on_other_subjects(shared):
    table = llmcal.load_scores(shared / "predictions/mmlu_llama31_70b_instruct.csv").by_task()
    fitted = llmcal.fit(table["miscellaneous"], max_error=0.1)
    assert llmcal.check(fitted, table["virology"])["verdict"] == "broken"
    assert llmcal.check(fitted, Scores.from_logits(table["professional_law"].logprobs))["verdict"] == "drift"


def test_a_check_on_the_fit_s_own_questions_is_called_flattering(tmp_path):
    llmcal.fit(own := with_states(300), method="probe", out=tmp_path / "c.json")
    llmcal.predict(tmp_path / "c.json", own, out=tmp_path / "answers.csv")
    for source in (own, tmp_path / "answers.csv"):
        with pytest.warns(LlmcalWarning, match="that the calibrator was fitted on are among these"):
            llmcal.check(tmp_path / "c.json", source)
    assert llmcal.check(tmp_path / "c.json", with_states(300, seed=1))["labelled"] == 300
