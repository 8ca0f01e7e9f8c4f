import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta, binomtest, kstwobign

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from llmcal.record.prompts import fold_key
from llmcal.report.deployment import FORMAT_VERSION
from tests.helpers import (
    ROOT,
    allowing,
    planted,
    planted_scores,
    read_lines,
    with_states,
    write_csv,
    write_lines,
)


def scores(n, seed, temperature=2, spread=4):
    return planted_scores(n, temperature, seed, spread=spread)


def test_traffic_that_names_no_task_shows_no_drift_for_getting_the_pooled_temperature():
    def two_tasks(seed, names, spread=4):
        parts = planted(1500, 0.5, seed, spread=spread), planted(1500, 3, seed + 1, spread=spread)
        logits, labels = map(np.concatenate, zip(*parts, strict=True))
        return Scores.from_logits(logits, labels, tasks=np.repeat(names, 1500))

    calibrator = llmcal.fit(two_tasks(0, ["a", "b"]))
    with pytest.warns(LlmcalWarning):
        assert not llmcal.check(calibrator, two_tasks(2, ["log", "log"]).without_labels()).alarms
    assert llmcal.check(calibrator, two_tasks(2, ["a", "b"], spread=1).without_labels()).alarms


def worse(n, seed, share=0.3):
    """As sure as ever, but some labels are now others."""
    logits, labels = planted(n, 2, seed, spread=4)
    return Scores.from_logits(logits, (labels + (np.arange(n) < share * n)) % 4)


def as_table(path, record, with_labels=True, label_header="label"):
    header = ["id", "logit_A", "logit_B", "logit_C", "logit_D", label_header]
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
    assert few["verdict"] == "too few to tell" and few["more_labels"] >= 10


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
    rows = np.arange(150)
    key = [
        [f"q{row}", "ABCD"[result.answers[row]] if place >= 10 else "other"] for place, row in enumerate(rows)
    ]
    found = llmcal.check(
        calibrator, table, answer_key=write_csv(tmp_path / "key.csv", [["id", "label"], *key])
    )
    assert (found["labelled"], found["unknown_labels"]) == (150, 10)
    assert found["tests"][0]["value"] == np.sum(~result.abstain[:10]) / np.sum(~result.abstain[:150])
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


def test_a_check_on_the_fit_s_own_questions_is_refused(tmp_path):
    llmcal.fit(own := with_states(300), method="probe", out=tmp_path / "c.json")
    llmcal.predict(tmp_path / "c.json", own, out=tmp_path / "answers.csv")
    for source in (own, tmp_path / "answers.csv"):
        with pytest.raises(LlmcalError, match="fitted on"):
            llmcal.check(tmp_path / "c.json", source)
    assert llmcal.check(tmp_path / "c.json", with_states(300, seed=1))["labelled"] == 300


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl", ".parquet"])
def test_the_answers_to_the_first_rows_of_a_file_get_no_verdict(calibrator, suffix, tmp_path):
    new, out = scores(200, 1), tmp_path / f"answers{suffix}"
    llmcal.predict(calibrator, new.with_features(first_part=np.ones(200, bool)), out=out)
    with pytest.raises(LlmcalError, match="only the first rows"):
        llmcal.check(calibrator, out)
    rows = llmcal.predict(calibrator, new, out=out)
    assert "first_part" not in rows[0] and llmcal.check(calibrator, out)["labelled"] == 200


def stated(confidence, n, errors, **options):
    return Scores.from_confidence(np.full(n, confidence), np.arange(n) >= errors, **options)


@pytest.mark.parametrize(
    ("max_error", "given", "margin"), [(0.06, None, 0.03), (0.3, None, 0.05), (0.3, 0.2, 0.2)]
)
def test_each_promise_has_its_value_and_its_margin(max_error, given, margin):
    fitted = llmcal.fit(stated(0.9, 1000, 20), method="platt", max_error=max_error)
    error, calibration = llmcal.check(fitted, stated(0.9, 500, 10), margin=given)["tests"]
    assert error == {
        "name": "error",
        "subject": error["subject"],
        "task": None,
        "n": 500,
        "value": 0.02,
        "interval": pytest.approx(binomtest(10, 500).proportion_ci(0.95)),
        "promise": max_error,
        "margin": margin,
        "verdict": "holds",
        "more_labels": None,
    }
    ece = fitted.fits[0].out_of_sample["after"]["ece"]
    assert calibration["promise"] == pytest.approx(ece + 0.5 / np.sqrt(1000))
    assert (calibration["n"], calibration["margin"]) == (500, given or 0.05)


def test_the_sets_misses_are_counted_against_what_one_calibrator_may_miss(calibrator):
    new, rule = scores(600, 4), calibrator.fits[0].conformal
    missed = ~calibrator.predict(new).answer_sets[np.arange(600), new.labels]
    found, rank = llmcal.check(calibrator, new)["tests"][1], np.ceil(0.9 * (rule.n + 1))
    assert (found["n"], found["value"], found["margin"]) == pytest.approx((600, missed.mean(), 0.05))
    assert found["promise"] == pytest.approx(beta.isf(0.05 / 3, rule.n + 1 - rank, rank))


def test_too_few_labels_say_how_many_more_would_tell():
    fitted = llmcal.fit(stated(0.9, 1000, 20), method="platt", max_error=0.1)
    result = llmcal.check(fitted, stated(0.9, 10, 0))
    error, calibration = result["tests"]
    assert 0 <= 10 + error["more_labels"] - np.log(0.025) / np.log(0.85) < 3.5
    assert (calibration["value"], calibration["interval"], calibration["more_labels"]) == (None, [0, 1], 190)
    assert (result["more_labels"], result["n"], result["alpha"]) == (error["more_labels"], 10, 0.05)
    assert (result["format_version"], result["calibrator"]) == (FORMAT_VERSION, fitted.digest)
    assert llmcal.check(fitted, stated(0.9, 30, 0))["tests"][1]["value"] is not None


@pytest.mark.parametrize(("repeated", "rate"), [(0, 60 / 150), (99, 0.1)])
def test_repeats_get_the_worse_rate_on_the_distinct_questions(repeated, rate):
    fitted = llmcal.fit(stated(0.9, 1000, 20), method="platt", max_error=0.1)
    new = stated(0.9, 100, 10).with_features(fold_key=[f"{row + 1:x}" for row in range(100)])
    error, calibration = llmcal.check(fitted, new.take(np.append(np.arange(100), [repeated] * 50)))["tests"]
    exact = binomtest(round(100 * rate), 100).proportion_ci(1 - 2 * 0.05 / 4)
    assert (error["n"], calibration["n"], error["value"], *error["interval"]) == pytest.approx(
        (100, 100, rate, *exact)
    )


def test_each_task_is_judged_by_its_own_fit():
    fitted = llmcal.fit(
        stated(0.9, 800, 8, tasks=["art", "law"] * 400), method="platt", max_error=0.1, per_task=True
    )
    result = llmcal.check(fitted, stated(0.9, 400, 80, tasks=["law"] * 200 + ["art"] * 200))
    errors = [(test["task"], test["value"]) for test in result["tests"] if test["name"] == "error"]
    assert errors == [("art", 0), ("law", 0.4)] and {one["task"] for one in result["drift"]} == {"art", "law"}


def test_each_shift_is_a_difference_of_shares_less_its_noise(calibrator):
    new = Scores.from_logits(np.sort(planted(900, 2, 6, spread=2)[0]))
    old, now = calibrator.predict(scores(2000, 0)), calibrator.predict(new)
    result = llmcal.check(calibrator, new, drift_size=0.5)
    confidence, answers, abstention = result["drift"]
    assert (result["drift_size"], [one["drifted"] for one in result["drift"]]) == (0.5, [False, True, False])
    assert (answers["part"], abstention["name"], abstention["part"]) == ("D", "abstention", "abstained")
    cut = float(confidence["part"].removeprefix("under "))
    for shift, shares, level in (
        (confidence, [np.mean(one.confidence < cut) for one in (old, now)], 0.05 / 3),
        (answers, [np.mean(old.answers == 3), 1], 0.05 / 12),
        (abstention, [old.abstain.mean(), now.abstain.mean()], 0.05 / 3),
    ):
        noise = kstwobign.isf(level) * np.sqrt(1 / 2000 + 1 / 900)
        assert [shift["before"], shift["now"]] == pytest.approx(shares, abs=0.005)
        assert shift["at_least"] == pytest.approx(abs(shift["now"] - shift["before"]) - noise, abs=1e-5)


@pytest.mark.parametrize("header", ["label", "gold", "verdict_of_ours"])
def test_labels_are_found_beside_the_answers(calibrator, header, tmp_path):
    new = scores(100, 12)
    table = as_table(tmp_path / "t.csv", new, label_header=header)
    flags = {"label_column": header} if header == "verdict_of_ours" else {}
    found, wanted = (
        result["tests"][0]
        for result in (llmcal.check(calibrator, table, **flags), llmcal.check(calibrator, new))
    )
    assert found == wanted


def test_answers_of_two_calibrators_are_told_apart(calibrator, tmp_path):
    for name, fitted, n in (
        ("own", calibrator, 60),
        ("other", llmcal.fit(scores(2000, 1), max_error=0.1, coverage=0.9), 40),
    ):
        llmcal.predict(fitted, scores(n, n), out=tmp_path / f"{name}.jsonl")
    both = write_lines(
        tmp_path / "both.jsonl", read_lines(tmp_path / "own.jsonl") + read_lines(tmp_path / "other.jsonl")
    )
    with pytest.warns(LlmcalWarning, match="^40 of the 100 rows are another calibrator's, and are left out"):
        assert llmcal.check(calibrator, both)["n"] == 60
    for sources in ([both, tmp_path / "own.jsonl"], []):
        with pytest.raises(LlmcalError, match="^only the service's logs"):
            llmcal.check(calibrator, sources)
    with pytest.warns(LlmcalWarning, match="question_column"):
        llmcal.check(calibrator, tmp_path / "own.jsonl", question_column="text")


@allowing("only those are used", "holds overall")
def test_a_probe_s_own_pool_shows_no_drift_though_it_is_surer_of_its_labelled_rows():
    pool = with_states(700, width=300, signal=0.2).with_features(question=[f"q{row}" for row in range(700)])
    pool = pool.without_labels(np.arange(700) >= 400)
    calibrator = llmcal.fit(pool, max_error=0.2)
    with pytest.warns(LlmcalWarning, match="fitted the calibrator"):
        assert not llmcal.check(calibrator, pool.without_labels()).alarms
    assert llmcal.check(calibrator, with_states(700, 1, width=300, signal=0).without_labels()).alarms


def test_swapped_arguments_are_named(calibrator):
    with pytest.raises(LlmcalError, match="first"):
        llmcal.predict(scores(50, 1), calibrator)


def test_near_duplicates_in_a_file_count_once(calibrator):
    texts = [" ".join(f"w{row}x{word}" for word in range(8)) for row in range(150)]
    new = scores(150, 1).take(np.tile(np.arange(150), 2))
    new = replace(new, ids=np.arange(300)).with_features(question=[*texts, *(f"Re: {one}" for one in texts)])
    new = new.with_features(fold_key=[fold_key(text, []) for text in new.questions])
    answered = int(np.sum(~calibrator.predict(new).abstain))
    assert llmcal.check(calibrator, new)["tests"][0]["n"] == answered / 2
