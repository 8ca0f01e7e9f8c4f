import numpy as np
import pytest

import llmcal
from llmcal import Scores
from llmcal.evaluation import verdicts
from llmcal.stats.metrics import binned
from tests.helpers import batch_of, planted, planted_scores

CALIBRATED, CHANCE = "not distinguishable from calibrated", "no better than chance"


def pooled(scores):
    return llmcal.evaluate(scores)["pooled"]


def judged(batches):
    return verdicts.judge(
        [verdicts.evidence(batch, binned(batch.confidence, batch.correct)) for batch in batches]
    )


@pytest.mark.parametrize("tasks", [1, 12])
def test_calibrated_models_seldom_raise_an_alarm_however_many_tasks(tasks):
    reports = [
        judged([batch_of(*planted(150, seed=tasks * seed + task)) for task in range(tasks)])
        for seed in range(60)
    ]
    assert sum(any(said.calibration != CALIBRATED for said in report) for report in reports) <= 6


def test_a_repeated_question_counts_once():
    once = planted_scores(100, 1.15).with_features(fold_key=[f"{7919 * (row + 1):x}" for row in range(100)])
    single, repeated = pooled(once), pooled(once.take(np.arange(100).repeat(8)))
    assert (single["verdict"], repeated["verdict"], repeated["repeats"]) == (CALIBRATED, CALIBRATED, 700)
    for name in ("accuracy_interval", "calibration_temperature_interval"):
        assert repeated[name] == pytest.approx(single[name])


def test_chance_names_its_baseline_and_hides_no_overconfidence():
    rng = np.random.default_rng(0)
    found = pooled(Scores.from_logits(rng.normal(0, 5, (400, 3)), rng.choice(3, 400, p=[0.7, 0.2, 0.1])))
    assert (found["verdict"], found["calibration_verdict"]) == (CHANCE, "overconfident")
    assert "commonest label" in found["verdict_text"]
    assert found["calibration_temperature_unbounded"] == "above"


def test_ranking_a_rare_class_well_is_not_chance():
    rng = np.random.default_rng(0)
    truth = rng.normal(-6, 1.8, 4000)
    labels = (rng.random(4000) < 1 / (1 + np.exp(-truth))).astype(int)
    assert pooled(Scores.from_logits(3 * truth, labels))["verdict"] == "overconfident"


def test_far_below_chance_asks_whether_labels_count_from_one():
    logits, labels = planted(200, spread=8)
    (warning,) = pooled(Scores.from_logits(logits, (labels + 1) % 4))["warnings"]
    assert "count from 1" in warning


def test_verdicts_agree_with_t_on_large_models(shared):
    small, large = (
        llmcal.evaluate(shared / f"predictions/mmlu_llama31_{name}_instruct.csv")["tasks"]
        for name in ("8b", "70b")
    )
    high = [task["verdict"] for task in small.values() if task["calibration_temperature_interval"][0] > 1.3]
    assert len(high) > 11 and high.count(CALIBRATED) <= 2
    assert large["anatomy"]["verdict"] == "overconfident"
