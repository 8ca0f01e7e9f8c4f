import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import ttest_1samp
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, precision_recall_curve

import llmcal
from llmcal import LlmcalError, Scores
from llmcal.stats.intervals import mean_interval
from llmcal.stats.metrics import aurc
from llmcal.stats.significance import p_mean
from tests.helpers import planted, planted_scores


class Fixed:
    """It learns nothing, and gives what `change` makes of the logits."""

    def __init__(self, change):
        self.change = change

    def fit(self, logits, labels):
        pass

    def predict_proba(self, logits):
        return self.change(logits)


@pytest.fixture(scope="module")
def compared():
    logits, labels = planted(600, 3)
    logits[:, 0] += 4
    methods = {"matrix": LogisticRegression(), "as is": Fixed(np.exp)}
    report = llmcal.evaluate(Scores.from_logits(logits, labels, tasks=["a", "b"] * 300), methods=methods)
    assert not hasattr(methods["matrix"], "coef_")
    return logits, labels, report, dict(list(report.out_of_sample().groupby("method")))


def test_a_method_of_ones_own_is_cross_fitted_in_the_same_folds(compared):
    logits, labels, report, rows = compared
    logp, folds = np.log(softmax(logits, axis=1)), rows["temperature"].fold.to_numpy()
    expected = np.zeros_like(logp)
    for fold in range(5):
        model = LogisticRegression().fit(logp[folds != fold], labels[folds != fold])
        expected[folds == fold] = model.predict_proba(logp[folds == fold])
    np.testing.assert_allclose(rows["matrix"].filter(like="p_"), expected, atol=1e-4)
    methods = report["pooled"]["calibrators"]
    assert (methods["matrix"]["changes_answer"], methods["as is"]["changes_answer"]) == (True, False)
    assert methods["as is"]["intervals"]["ece"] == report["pooled"]["before"]["intervals"]["ece"]
    assert "matrix" in report["tasks"]["a"]["calibrators"]
    assert "matrix" not in report["pooled"]["decisions"]


def test_the_summary_never_sends_a_method_of_ones_own_to_fit():
    logits, labels = planted(600)
    oracle = Fixed(lambda logp: np.roll(np.exp(logp), -1, axis=1))
    printed = str(
        llmcal.evaluate(
            Scores.from_logits(np.roll(logits, 1, axis=1) + logits / 2, labels), methods={"mine": oracle}
        )
    )
    assert "mine" in printed and "--method mine" not in printed


def test_every_metric_and_test_follows_from_the_frame(compared):
    _, labels, report, rows = compared
    losses = {}
    for name, method in report["pooled"]["calibrators"].items():
        p = rows[name].filter(like="p_").to_numpy()
        losses[name] = -np.log(p[np.arange(600), labels])
        assert method["nll"] == pytest.approx(log_loss(rows[name].label, p))
        gaps, p = 0, p.round(12)  # isotonic regression gives values on the bins' edges
        for k in range(4):
            counts = np.bincount(np.digitize(p[:, k], np.linspace(0, 1, 11)[1:-1], right=True))
            rates, means = calibration_curve(labels == k, p[:, k], n_bins=10)
            gaps += abs(rates - means) @ counts[counts > 0]
        assert method["classwise_ece"] == pytest.approx(gaps / 2400)
    precisions = precision_recall_curve(rows["temperature"].correct, rows["temperature"].confidence)[0]
    assert report["pooled"]["after"]["aurc"] == pytest.approx(1 - precisions[:-1].mean())
    for name, side in (("matrix", -1), ("as is", 1)):
        test = report["pooled"]["calibrators"][name]["less_simplest"]["nll"]
        assert test["difference"] == pytest.approx((losses[name] - losses["temperature"]).mean())
        assert np.sign(test["interval"]).tolist() == [side, side] and test["p_value"] < 0.001


def test_tied_answers_share_their_errors():
    # The two orders of the tie have the risks (0, 0, 1/3) and (0, 1/2, 1/3).
    assert aurc(np.array([0.9, 0.6, 0.6]), np.array([True, False, True])) == pytest.approx(7 / 36)


def test_the_p_value_is_students_and_agrees_with_the_interval():
    noise = np.random.default_rng(0).exponential(size=80)
    even = np.concatenate([noise, -noise]) + 0.2
    assert p_mean(even, 0) == pytest.approx(ttest_1samp(even, 0).pvalue)
    for skewed in (noise - 0.8, noise - 1.4, 1.4 - noise):
        ends = mean_interval(skewed, extra_variance=1e-3, tail=p_mean(skewed, 1e-3) / 2)
        assert min(map(abs, ends)) == pytest.approx(0, abs=1e-7)


def test_a_bare_confidence_is_two_columns_and_is_tested_against_platt():
    confidence = np.linspace(0.3, 0.99, 100)
    scores = Scores.from_confidence(confidence, np.arange(100) % 3 > 0)
    report = llmcal.evaluate(scores, methods={"as is": Fixed(np.exp)})
    methods, rows = report["pooled"]["calibrators"], report.out_of_sample()
    np.testing.assert_allclose(rows[rows.method == "as is"].confidence, confidence)
    difference = methods["as is"]["less_simplest"]["brier"]["difference"]
    assert difference == pytest.approx(report["pooled"]["before"]["brier"] - methods["platt"]["brier"])
    assert methods["as is"]["classwise_ece"] is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda logits: np.exp(logits).max(axis=1), "shape"),
        (lambda logits: logits, "negative"),
        (lambda logits: logits * np.nan, "NaN"),
        (lambda logits: np.exp(logits) / 2, "sum to 1"),
        (lambda logits: np.full(logits.shape, 0.25), "lacks"),
        (lambda logits: np.eye(4)[logits.argmax(axis=1)], "infinite"),
    ],
)
def test_what_are_not_probabilities_is_refused(change, cause):
    logits, labels = planted(60)
    logits[labels < 3, 3] = -np.inf
    with pytest.raises(LlmcalError, match=f"'mine'.*{cause}"):
        llmcal.evaluate(Scores.from_logits(logits, labels), methods={"mine": Fixed(change)})


@pytest.mark.parametrize(
    "methods", [{"platt": Fixed(np.exp)}, {"mine": Fixed}, {"mine": np.exp}, [Fixed(np.exp)]]
)
def test_what_is_no_named_method_is_refused(methods):
    with pytest.raises(LlmcalError, match="method"):
        llmcal.evaluate(planted_scores(40), methods=methods)


def test_with_repeats_a_difference_in_ece_is_that_of_the_eces_beside_it():
    logits, labels = planted(200, 3)
    rows = np.concatenate([np.arange(200), np.repeat(np.arange(10), 20)])
    table = [
        {"question": f"q{row}", "label": int(labels[row])} | {f"logit_{k}": logits[row, k] for k in range(4)}
        for row in rows
    ]
    methods = llmcal.evaluate(table, methods={"as is": Fixed(np.exp)})["pooled"]["calibrators"]
    change = methods["as is"]["less_simplest"]["ece"]
    assert change["difference"] == pytest.approx(methods["as is"]["ece"] - methods["temperature"]["ece"])
    assert change["interval"][0] <= change["difference"] <= change["interval"][1]
