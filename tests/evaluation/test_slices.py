"""The user's other columns: reporting by them, searching them, and fitting by them."""

import json
import re
import shlex

import numpy as np
import pandas
import pytest
from scipy.special import log_softmax, softmax

import llmcal
from llmcal import LlmcalError
from llmcal.evaluation.schema import Verdict
from tests.helpers import allowing, planted, with_states

TRUE = {"de": 2.5, "en": 0.6}
HTML = "<script>alert(1)</script>"
LOGITS = [f"logit_{letter}" for letter in "ABCD"]


def table(n=2000, seed=0, temperatures=TRUE, spread=2.0):
    rng = np.random.default_rng(seed + 100)
    logits, labels = planted(n, seed=seed, spread=spread)
    language = rng.choice(list(temperatures), n)
    frame = pandas.DataFrame(logits * np.vectorize(temperatures.get)(language)[:, None], columns=LOGITS)
    return frame.assign(
        label=np.array(list("ABCD"))[labels],
        language=language,
        age=rng.integers(18, 90, n),
        mail=[f"person{row}@example.org" for row in range(n)],
        note="",
        markup=rng.choice([HTML, "$x^$"], n),
    )


def test_the_report_names_the_failing_column_and_its_command_mends_it(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, new = table(), table(20_000, seed=1)
    frame.to_csv("rows.csv", index=False)
    printed = cli("report", "rows.csv", "--by", "age,mail,note,markup", "--out", "report").out
    pooled = llmcal.load_report("report")["pooled"]
    assert [one["column"] for one in pooled["failing_slices"]] == ["language"]
    german = frame[frame.language == "de"]
    logp = log_softmax(german[LOGITS].to_numpy(), axis=1)[
        np.arange(len(german)), german.label.map("ABCD".index)
    ]
    found = pooled["slices"]["language"]["de"]
    assert (found["n"], found["before"]["nll"]) == (len(german), pytest.approx(-logp.mean()))
    ranges = pooled["slices"]["age"]
    lowest = next(iter(ranges))
    assert len(ranges) == 4 and ranges[lowest]["n"] == (frame.age <= float(lowest.split()[-1])).sum()
    assert list(pooled["slices"]["mail"]) == ["(other)"] and list(pooled["slices"]["note"]) == ["(empty)"]
    assert (tmp_path / "report/plots/slices.png").exists()
    assert HTML not in (tmp_path / "report/report.html").read_text()

    (command,) = [line for line in printed.splitlines() if "--by language" in line]
    cli(*shlex.split(command)[1:])
    for file in [tmp_path / "calibrator.json", *(tmp_path / "report").glob("*.*")]:
        assert "example.org" not in file.read_text()
    judged = llmcal.evaluate(new, calibrator="calibrator.json")["pooled"]
    assert not judged["failing_slices"]
    assert all(group["after"]["ece"] < 0.025 for group in judged["slices"]["language"].values())


def test_each_group_gets_a_verdict_on_its_confidence_after_calibration():
    report = llmcal.evaluate(table(), by="language,note")
    assert re.search(r"^de .* overconfident\nen .* underconfident$", str(report), re.M)
    groups = llmcal.evaluate(table(temperatures={"de": 3.0, "en": 3.0}), by="language")["pooled"]["slices"]
    assert {one["verdict_after"] for one in groups["language"].values()} == {Verdict.CALIBRATED}


def test_the_plot_of_groups_sets_a_probe_s_confidence_beside_the_probe_s_accuracy():
    report = llmcal.evaluate(with_states(300), by="answer")
    groups = report["pooled"]["slices"]["answer"].values()
    drawn = {line.get_label(): list(line.get_xdata()) for line in report.figure("slices").axes[0].lines}
    assert drawn["accuracy after"] == [group["accuracy_after"] for group in groups]
    assert drawn["accuracy after"] != drawn["accuracy, 95% interval"]


def test_the_search_is_silent_on_calibrated_rows_and_on_what_follows_from_the_label():
    frame = table(temperatures={"de": 1.0, "en": 1.0})
    p, truth = softmax(frame[LOGITS].to_numpy(), axis=1), frame.label.map("ABCD".index).to_numpy()
    is_right, noise = p.argmax(axis=1) == truth, np.random.default_rng(0).random(len(frame)) < 0.05
    frame = frame.assign(ok=is_right, nearly=is_right ^ noise, kind=truth // 2, p=p[np.arange(len(p)), truth])
    pooled = llmcal.evaluate(frame)["pooled"]
    assert pooled["failing_slices"] == [] and "slices" not in pooled
    for column in ("label", "ok", "kind"):
        with pytest.raises(LlmcalError, match=column):
            llmcal.fit(frame, by=column)


def test_each_group_gets_its_own_temperature_and_any_other_the_pooled_one(tmp_path):
    llmcal.fit(table(), by="Language", out=tmp_path / "c.json")
    calibrator, new = llmcal.load_calibrator(tmp_path / "c.json"), table(6, seed=2)
    own, pooled = calibrator.pooled.own_temperatures, calibrator.calibration_temperature
    assert own == pytest.approx(TRUE, rel=0.12)
    new["language"] = ["de", "DE ", "en", "fr", "", "en"]
    temperatures = np.array([own["de"], own["de"], own["en"], pooled, pooled, own["en"]])
    expected = softmax(new[LOGITS].to_numpy() / temperatures[:, None], axis=1)
    assert [row["confidence"] for row in llmcal.predict(calibrator, new)] == pytest.approx(
        expected.max(axis=1)
    )
    assert calibrator.predict_proba(new[LOGITS].to_numpy()[0], task="de") == pytest.approx(expected[0])
    with pytest.raises(LlmcalError, match="language"):
        llmcal.predict(calibrator, new.drop(columns="language"))


def test_groups_and_tasks_both_count():
    frame = table(6000).assign(task=["a", "b"] * 3000)
    frame.loc[frame.task == "b", LOGITS] *= 2
    new = frame.groupby(["task", "language"]).head(1)
    true = np.where(new.task == "b", 2, 1) * new.language.map(TRUE).to_numpy()
    expected = softmax(new[LOGITS].to_numpy() / true[:, None], axis=1).max(axis=1)
    found = [
        [row["confidence"] for row in llmcal.predict(llmcal.fit(frame, by="language", per_task=apart), new)]
        for apart in (False, True)
    ]
    assert found[0] == pytest.approx(expected, abs=0.04) and found[0] == pytest.approx(found[1])


@allowing("holds overall", "marked in the column", "have a label")
def test_each_group_can_have_its_own_guarantee_which_check_tests(tmp_path):
    frame, new = table(4000, spread=4), table(8000, seed=3, spread=4)
    frame.loc[3000:, "label"] = ""
    new.loc[:4, "language"] = "fr"
    calibrator = llmcal.fit(frame, by="language", per_task=True, max_error=0.05)
    rows = llmcal.predict(calibrator, new, out=tmp_path / "answers.csv").to_frame()
    assert rows.abstain[:5].all()
    result = llmcal.check(calibrator, tmp_path / "answers.csv", out=tmp_path)
    tested = {test["task"]: test["value"] for test in result["tests"] if test["name"] == "error"}
    for group in json.loads((tmp_path / "check.json").read_text())["groups"]:
        answered = rows[(rows.language == group["name"]) & ~rows.abstain]
        assert (
            group["error"]
            == tested[group["name"]]
            == pytest.approx((answered.answer != answered.label).mean())
        )
        assert 0 < group["error"] < 0.055
    assert tested.keys() == TRUE.keys()


def test_a_pooled_guarantee_names_a_group_that_is_far_above_it():
    frame = table(4000, spread=4, temperatures={"de": 4.0, "en": 1.0, "es": 1.0, "fr": 1.0, "it": 1.0})
    with pytest.warns(llmcal.LlmcalWarning, match=r"\d+ of \d+ in de"):
        llmcal.fit(frame, by="language", max_error=0.05)


def test_what_cannot_be_fitted_by_a_column_is_refused():
    frame = table(300)
    for flags in ({"by": "mail"}, {"by": "note"}, {"by": "town"}, {"by": "language", "method": "platt"}):
        with pytest.raises(LlmcalError):
            llmcal.fit(frame, **flags)
    with pytest.raises(LlmcalError, match="by"):
        llmcal.fit(frame, fallback=frame, agreement=0.9, by="language")


def test_a_stored_calibrator_is_judged_as_it_is():
    first, second = table(500, temperatures={"en": 3.0}), table(500, seed=4, temperatures={"en": 1.0})
    calibrator = llmcal.fit(first)
    report = llmcal.evaluate(second, calibrator=calibrator)
    logp = log_softmax(second[LOGITS].to_numpy() / calibrator.calibration_temperature, axis=1)
    assert report["pooled"]["after"]["nll"] == pytest.approx(
        -logp[range(500), second.label.map("ABCD".index)].mean()
    )
    assert "stored calibrator" in str(report)
    with pytest.raises(LlmcalError, match="fitted on"):
        llmcal.evaluate(first, calibrator=calibrator)


def test_a_group_of_many_repeats_gets_no_verdict_beside_the_metrics_of_all_its_rows():
    frame = table(600).assign(question=[f"q{row}" for row in range(600)])
    report = llmcal.evaluate(pandas.concat([frame, frame[frame.language == "de"]]), by="language")
    groups = report["pooled"]["slices"]["language"]
    assert "verdict_after" in groups["en"] and "verdict_after" not in groups["de"] and "de" in str(report)
