from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import binom

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from llmcal.report.deployment import describe
from llmcal.stats.thresholds import BELOW_ALL
from tests.helpers import ROUGH_FIT, allowing, cut_for_agreement, planted, with_states, write_csv

pytestmark = [
    ROUGH_FIT,
    allowing("marked in the column", "repeat another", "are set aside", "abstains on everything"),
]
NAMES = ["red", "green", "blue", "grey"]


def pair(n, seed=0, labelled=True):
    """A primary model that sees the fallback one's logits through noise."""
    logits, labels = planted(n, seed=seed, spread=4)
    noisy = 2 * (logits + np.random.default_rng([seed, 1]).normal(0, 2, logits.shape))
    ids = np.array([f"q{row}" for row in range(n)], object)
    both = (Scores.from_logits(one, labels if labelled else None) for one in (noisy, logits))
    return [replace(one.with_features(options=[NAMES] * n), ids=ids) for one in both]


def columns(rows, *names):
    return [np.array([row[name] for row in rows]) for name in names]


def test_the_cut_lies_just_above_the_first_disagreement_too_many():
    ranks, differs = np.arange(300.0), np.arange(300) % 10 == 0
    allowed = max(k for k in range(300) if binom.cdf(k, 300, 0.05) <= 0.05)
    cut = cut_for_agreement(ranks, differs, 0.05, 0.05)
    assert differs[ranks >= cut].sum() == allowed and differs[ranks >= cut - 1e-6].sum() == allowed + 1
    assert cut_for_agreement(ranks, ranks < allowed, 0.05, 0.05) == BELOW_ALL
    assert cut_for_agreement(ranks[:50], ranks[:50] < 0, 0.05, 0.05) is None


def test_agreement_is_missed_just_as_often_as_the_binomial_test_allows():
    # Every answer disagrees, so the true share that disagrees is the share kept.
    rng = np.random.default_rng(0)
    missed = [
        1 - cut_for_agreement(rng.random(100), np.ones(100, bool), 0.1, 0.06) > 0.1 for _ in range(4000)
    ]
    assert np.mean(missed) == pytest.approx(binom.cdf(5, 100, 0.1), abs=0.01)


def test_without_labels_a_cascade_agrees_as_guaranteed_and_says_that_nothing_is_calibrated(tmp_path):
    primary, fallback = pair(1000, labelled=False)
    calibrator = llmcal.fit(primary, fallback=fallback, agreement=0.95, out=tmp_path / "c.json")
    assert llmcal.load_calibrator(tmp_path / "c.json").digest == calibrator.digest
    assert "Agreement is not accuracy" in describe(calibrator)
    primary, fallback = pair(5000, 1, labelled=False)
    shuffled = fallback.take(np.random.default_rng(0).permutation(5000)).with_options_at(
        np.array([3, 1, 0, 2])
    )
    rows = llmcal.predict(tmp_path / "c.json", primary, fallback=shuffled)
    answers, by, confidence, red = columns(rows, "answer", "answered_by", "confidence", "prob_red")
    assert 0.95 < np.mean(answers == np.array(NAMES)[fallback.logprobs.argmax(axis=1)]) < 0.98
    assert 0.4 < np.mean(by == "model") < 0.9 and not np.any(columns(rows, "abstain", "calibrated"))
    for name, scores in (("model", primary), ("fallback", fallback)):
        p = np.exp(scores.logprobs) / np.exp(scores.logprobs).sum(axis=1, keepdims=True)
        assert confidence[by == name] == pytest.approx(p.max(axis=1)[by == name])
        assert red[by == name] == pytest.approx(p[by == name, 0])


@pytest.mark.parametrize("unlabelled", [0, 1])
def test_with_labels_on_either_side_each_confidence_is_calibrated_and_the_accuracy_is_given(unlabelled):
    both = pair(600)
    expected = [llmcal.fit(one).calibration_temperature for one in both]
    labels = np.array(NAMES)[both[0].labels]
    both[unlabelled] = both[unlabelled].without_labels()
    calibrator = llmcal.fit(both[0], fallback=both[1], agreement=0.9)
    assert [
        calibrator.calibration_temperature,
        calibrator.fallback.calibrator.calibration_temperature,
    ] == expected
    answers, calibrated = columns(
        llmcal.predict(calibrator, both[0], fallback=both[1]), "answer", "calibrated"
    )
    assert calibrated.all() and f"right {np.mean(answers == labels):.1%} of the time" in describe(calibrator)


def test_with_labels_every_question_is_answered_within_the_error(tmp_path):
    primary, fallback = pair(1000)
    calibrator = llmcal.fit(primary, fallback=fallback, max_error=0.24)
    primary, fallback = pair(5000, 1)
    rows = llmcal.predict(calibrator, primary, fallback=fallback, out=tmp_path / "answers.csv")
    answers, labels, by = columns(rows, "answer", "label", "answered_by")
    assert np.mean(answers != labels) < 0.24 and 0.3 < np.mean(by == "model") < 1
    for source, flags in ((tmp_path / "answers.csv", {}), (primary, {"fallback": fallback})):
        (test,) = llmcal.check(calibrator, source, **flags)["tests"]
        assert (test["n"], test["value"], test["verdict"]) == (5000, np.mean(answers != labels), "holds")
    with pytest.raises(LlmcalError, match="fallback model's answers"):
        llmcal.check(calibrator, primary)


def test_a_fallback_model_that_cannot_keep_the_guarantee_is_named():
    primary, fallback = pair(300)
    with pytest.warns(LlmcalWarning, match="the fallback model alone"):
        calibrator = llmcal.fit(primary, fallback=fallback, max_error=0.05)
    assert calibrator.answers_nothing and calibrator.predict(primary).abstain.all()


def test_check_tests_the_agreement_on_a_sample_and_the_share_deferred(tmp_path):
    primary, fallback = pair(1000, labelled=False)
    calibrator = llmcal.fit(primary, fallback=fallback, agreement=0.9)
    primary, fallback = pair(4000, 1, labelled=False)
    rows = llmcal.predict(calibrator, primary, fallback=fallback, out=(out := tmp_path / "answers.jsonl"))
    differs = columns(rows, "answer")[0] != np.array(NAMES)[fallback.logprobs.argmax(axis=1)]
    for source in (out, primary):
        found = llmcal.check(calibrator, source, fallback=fallback.take(np.arange(0, 4000, 2)))
        assert (found["verdict"], found["labelled"], found["tests"][0]["value"]) == (
            "holds",
            2000,
            differs[::2].mean(),
        )
    assert llmcal.check(calibrator, out, fallback=pair(500, 2, False)[1])["verdict"] == "broken"
    assert llmcal.check(calibrator, out)["verdict"] == "no drift seen"
    vague = llmcal.check(calibrator, primary.with_features(logprobs=primary.logprobs / 5))
    assert vague["verdict"] == "drift" and [one["name"] for one in vague["drift"]] == ["deferral"]


def test_a_probe_learns_from_the_fallback_model_s_answers_and_is_tested_on_others():
    def both(n, seed):
        primary = with_states(n, seed)
        return primary.without_labels(), primary.with_features(
            logprobs=3.0 * np.eye(4)[primary.labels]
        ).without_labels()

    (primary, fallback), (new, new_fallback) = both(600, 0), both(3000, 1)
    kept = {}
    for method, guarantee in [("temperature", "exact"), *product(["probe"], ["exact", "cross-validated"])]:
        calibrator = llmcal.fit(
            primary, fallback=fallback, agreement=0.95, method=method, guarantee=guarantee
        )
        answers, by = columns(llmcal.predict(calibrator, new, fallback=new_fallback), "answer", "answered_by")
        assert np.mean(answers == [f"class {slot}" for slot in new_fallback.logprobs.argmax(axis=1)]) > 0.945
        kept[method, guarantee] = np.mean(by == "model")
    assert (
        kept["temperature", "exact"] < 0.2 and 0.5 < kept["probe", "exact"] < kept["probe", "cross-validated"]
    )


def test_a_frequent_disagreement_counts_every_time():
    primary, fallback = (one.take(np.append(np.arange(500), [0] * 100)) for one in pair(500, labelled=False))
    primary.logprobs[primary.ids == "q0"], fallback.logprobs[fallback.ids == "q0"] = (
        [99, 0, 0, 0],
        [0, 9, 0, 0],
    )
    assert llmcal.fit(primary, fallback=fallback, agreement=0.9).predict(primary).abstain.all()


def test_tables_of_answers_and_a_fallback_answer_that_is_missing(tmp_path):
    paths = []
    for name, scores in zip(("primary", "fallback"), pair(400), strict=True):
        answers = llmcal.fit(scores).predict(scores)
        rows = zip(scores.ids, np.array(list("ABCD"))[answers.answers], answers.confidence, strict=True)
        rows = [
            [*row[:2], "" if name == "fallback" and place < 40 else row[2]] for place, row in enumerate(rows)
        ]
        paths.append(write_csv(tmp_path / f"{name}.csv", [["id", "prediction", "confidence"], *rows]))
    with (
        pytest.warns(LlmcalWarning, match="40 row.s. have no confidence"),
        pytest.warns(LlmcalWarning, match="gave no answer to 40"),
    ):
        calibrator = llmcal.fit(paths[0], fallback=paths[1], agreement=0.85)
        rows = llmcal.predict(calibrator, paths[0], fallback=paths[1])
    abstain, by = columns(rows, "abstain", "answered_by")
    assert abstain.any() and (abstain == ((by == "fallback") & (np.arange(400) < 40))).all()
    assert all("no confidence" in row["problem"] and row["answer"] is None for row in rows if row["abstain"])


@pytest.mark.parametrize(
    ("fallback", "settings", "said"),
    [
        (pair(100)[1].take(np.arange(90)), {"agreement": 0.9}, "100 against 90"),
        (pair(100, 1)[1], {"agreement": 0.9}, "no answer to 100 of the questions"),
        (pair(100)[1], {}, "one guarantee"),
        (pair(100)[1], {"agreement": 0.9, "per_task": True}, "per_task"),
        (None, {"agreement": 0.9}, "fallback="),
    ],
)
def test_what_cannot_be_made_right_is_refused(fallback, settings, said):
    with pytest.raises(LlmcalError, match=said):
        llmcal.fit(pair(100)[0], fallback=fallback, **settings)


def marked_tables(folder, n, seed):
    """Each model's answer, confidence and mark."""
    paths = []
    for name, scores in zip(("primary", "fallback"), pair(n, seed), strict=True):
        answers = llmcal.fit(scores).predict(scores)
        cells = (
            scores.ids,
            np.array(NAMES)[answers.answers],
            answers.confidence,
            answers.answers == scores.labels,
        )
        header = ["id", "prediction", "confidence", "correct"]
        paths.append(write_csv(folder / f"{name}{seed}.csv", [header, *zip(*cells, strict=True)]))
    return paths


def test_the_primary_model_s_marks_are_not_taken_for_the_cascade_s(tmp_path):
    primary, fallback = marked_tables(tmp_path, 1000, 0)
    calibrator = llmcal.fit(primary, fallback=fallback, max_error=0.24)
    primary, fallback = marked_tables(tmp_path, 2000, 1)
    rows = llmcal.predict(calibrator, primary, fallback=fallback, out=tmp_path / "answers.csv")
    error = np.mean(columns(rows, "answer")[0] != np.array(NAMES)[pair(2000, 1)[0].labels])
    for source, flags in ((tmp_path / "answers.csv", {}), (primary, {"fallback": fallback})):
        assert llmcal.check(calibrator, source, **flags)["tests"][0]["value"] == error


def test_an_answer_that_the_fallback_model_failed_to_give_is_a_disagreement(tmp_path):
    primary, fallback = pair(500, labelled=False)
    calibrator = llmcal.fit(primary, fallback=fallback, agreement=0.9)
    primary, fallback = pair(1000, 1, labelled=False)
    failing = fallback.with_features(set_aside=["filtered" if row < 300 else None for row in range(1000)])
    with pytest.warns(LlmcalWarning, match="the fallback model gave no answer to 300|set aside"):
        llmcal.fit(primary, fallback=failing, agreement=0.9)
    rows = llmcal.predict(calibrator, primary, fallback=failing, out=tmp_path / "answers.csv")
    answers, abstain = columns(rows, "answer", "abstain")
    with pytest.warns(LlmcalWarning, match=f"include {abstain.sum()} question.s. that were deferred"):
        (test,) = llmcal.check(calibrator, tmp_path / "answers.csv", fallback=fallback)["tests"]
    assert abstain.any() and test["value"] == np.mean(
        answers != np.array(NAMES)[fallback.logprobs.argmax(axis=1)]
    )
    (tmp_path / "fallback.yaml").write_text("model: any")
    with pytest.raises(LlmcalError, match="takes scores"):
        llmcal.check(calibrator, tmp_path / "answers.csv", fallback=tmp_path / "fallback.yaml")


@pytest.mark.parametrize("wanted", [{"agreement": 0.9}, {"max_error": 0.3}])
def test_a_cascade_has_the_checks_of_an_ordinary_fit(wanted):
    texts = [f"message {row}" for row in range(500)]
    primary, fallback = (one.with_features(question=texts) for one in pair(500))
    with pytest.warns(LlmcalWarning, match="7 question.s. were too long"):
        calibrator = llmcal.fit(
            primary.with_features(truncated=np.arange(500) < 7), fallback=fallback, **wanted
        )
    with pytest.raises(LlmcalError, match="fitted on"):
        llmcal.check(calibrator, primary, fallback=fallback)


def test_a_probe_keeps_as_many_disagreements_as_the_binomial_test_allows():
    primary, fallback = with_states(300).without_labels(), with_states(300)
    fallback = fallback.with_features(logprobs=3.0 * np.eye(4)[fallback.labels]).without_labels()
    rule = llmcal.fit(primary, fallback=fallback, agreement=0.95, method="probe").fits[0].abstention
    assert binom.cdf(rule.errors, rule.n, 0.05) <= 0.05 < binom.cdf(rule.errors + 1, rule.n, 0.05)


def test_agreement_is_not_checked_on_the_questions_that_set_its_threshold():
    primary, fallback = pair(1000)
    calibrator = llmcal.fit(primary, fallback=fallback, agreement=0.9)
    with pytest.raises(LlmcalError, match="fitted on"):
        llmcal.check(calibrator, primary, fallback=fallback)
    primary, fallback = pair(1000, 1)
    assert llmcal.check(calibrator, primary, fallback=fallback)["labelled"] == 1000


def test_no_sheet_is_suggested_to_people_for_a_guarantee_of_agreement(cli, tmp_path):
    primary, fallback = pair(1000, labelled=False)
    llmcal.fit(primary, fallback=fallback, agreement=0.9, out=tmp_path / "c.json")
    pair(500, 1, labelled=False)[0].save(tmp_path / "new.parquet")
    printed = cli("check", tmp_path / "new.parquet", "--calibrator", tmp_path / "c.json").out
    assert "--fallback" in printed and "--answer-key" not in printed
