"""Which labels may touch what."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import pytest

import llmcal
from llmcal import LlmcalWarning, Scores
from llmcal.calibration import recipes
from llmcal.calibration.methods import Step
from llmcal.calibration.recipes import Auto, Fitter, method_for
from llmcal.calibration.samples import labelled
from llmcal.record.files import digest
from llmcal.risk.splits import FITTING_FOLDS, Plan, split_labels
from tests.helpers import PROVED, ROUGH_FIT, allowing, certify, planted, with_states

pytestmark = [ROUGH_FIT, allowing("abstains on everything", "repeat another", "holds overall")]


def relabelled(scores, rows, seed=1):
    labels = scores.labels.copy()
    labels[rows] = np.random.default_rng(seed).integers(scores.logprobs.shape[1], size=len(rows))
    return scores.with_features(label=labels)


@pytest.mark.parametrize("method", ["vector", "probe", "auto"])
def test_held_out_labels_leave_the_steps_as_they_were(method):
    scores = with_states(300)
    scores = scores.with_features(logprobs=scores.logprobs + 1.5 * np.eye(4)[scores.labels])
    batch = labelled(scores).pooled
    held_out, fitting = batch.rows[batch.folds >= FITTING_FOLDS], batch.rows[batch.folds < FITTING_FOLDS]
    first, with_other_held_out, with_other_fitting = (
        llmcal.fit(record, method=method, max_error=0.2, **PROVED).fits[0]
        for record in (scores, relabelled(scores, held_out), relabelled(scores, fitting))
    )
    assert first.steps == with_other_held_out.steps != with_other_fitting.steps
    assert first.abstention.answered > with_other_held_out.abstention.answered


def test_a_fold_s_labels_do_not_touch_its_own_predictions():
    batch = labelled(with_states(200)).pooled
    other = replace(batch, labels=np.where(batch.folds == 0, (batch.labels + 1) % 4, batch.labels))
    first, second = (Fitter(one).out_of_fold(Auto()).values for one in (batch, other))
    assert (first == second)[batch.folds == 0].all() and not (first == second).all()


def test_the_rule_counts_what_the_deployed_calibrator_does_on_the_held_out_rows():
    scores = with_states(400)
    calibrator = llmcal.fit(scores, method="probe", max_error=0.15, **PROVED)
    batch = labelled(scores).pooled
    held_out = scores.take(batch.rows[batch.folds >= FITTING_FOLDS])
    answers, rule = calibrator.predict(held_out), calibrator.fits[0].abstention
    wrong = (answers.answers != held_out.labels)[~answers.abstain]
    assert (rule.n, rule.answered, rule.errors) == (len(held_out), len(wrong), wrong.sum()) and rule.answered


def test_a_probe_on_noise_promises_nothing():
    rng = np.random.default_rng(0)
    scores = with_states(300).with_features(
        label=rng.integers(4, size=300), hidden_state=rng.normal(size=(300, 400))
    )
    assert llmcal.fit(scores, method="probe", max_error=0.3).fits[0].abstention.threshold is None


@pytest.mark.parametrize("method", ["temperature", "vector"])
@pytest.mark.parametrize("key", range(1, 6))
def test_one_frequent_wrong_question_blocks_the_promise_in_whichever_fold_it_lies(method, key):
    logits, labels = planted(600, spread=8)
    keys = [digest(row) for row in range(600)]
    clean = Scores.from_logits(logits, labels).with_features(fold_key=keys)
    logits[:150], labels[:150], keys[:150] = [30, 0, 0, 0], 1, [f"{key:x}"] * 150
    traffic = Scores.from_logits(logits, labels).with_features(fold_key=keys)
    assert llmcal.fit(clean, method=method, max_error=0.15).fits[0].abstention.answered
    answers = llmcal.fit(traffic, method=method, max_error=0.15).predict(traffic)
    wrong = (answers.answers != labels)[~answers.abstain]
    assert not len(wrong) or wrong.mean() < 0.15


def test_answer_sets_cover_every_row_of_traffic():
    logits, labels = planted(600, spread=4)
    keys = [digest(row) for row in range(600)]
    logits[:150], labels[:150], keys[:150] = [4, 0, 0, 0], 1, ["5"] * 150
    traffic = Scores.from_logits(logits, labels).with_features(fold_key=keys)
    sets = llmcal.fit(traffic, coverage=0.9).predict(traffic).answer_sets
    assert sets[np.arange(600), labels].mean() >= 0.9


def test_the_counts_of_every_row_score_the_fitted_part_out_of_fold():
    scores = with_states(200)
    batch = labelled(scores.take(np.arange(200).repeat(2))).pooled
    split = split_labels(Fitter(batch), method_for("probe"), Plan(True, validation="exact"))
    once, out_of_fold, deployed = split.counts()
    assert (len(once), len(out_of_fold), len(deployed)) == (len(split.judged) // 2, 400, 400)
    assert (
        out_of_fold.at_rows(split.fitting_out_of_fold.rows).values == split.fitting_out_of_fold.values
    ).all()
    assert deployed.log_losses().mean() < out_of_fold.log_losses().mean()


def test_real_traffic_and_copies(shared):
    folder = shared / "inputs/predictions"
    calibrator = llmcal.fit(folder / "traffic_fit.csv", method="platt", max_error=0.1)
    new = llmcal.load_scores(folder / "traffic_new.csv")
    assert calibrator.predict(new).abstain[new.questions == "the usual message"].all()

    others = llmcal.load_scores(folder / "traffic_fit.csv")
    trusting = llmcal.fit(others.take(others.questions != "the usual message"), method="platt", max_error=0.1)
    assert not trusting.predict(new).abstain.any()
    checked = llmcal.check(trusting, folder / "traffic_new.csv")
    assert checked["verdict"] == "broken" and checked["tests"][0]["value"] == pytest.approx(0.198, abs=1e-3)

    with pytest.warns(LlmcalWarning, match="240 row.s. repeat"):
        copies = llmcal.fit(folder / "copies_by_id.csv", method="platt", max_error=0.2)
    assert copies.fits[0].abstention.n == 60


def test_a_task_far_above_a_pooled_promise_is_named():
    correct = np.ones(1000, int)
    correct[:30] = 0
    scores = Scores.from_confidence(np.full(1000, 0.9), correct, tasks=["law"] * 50 + ["art"] * 950)
    with pytest.warns(LlmcalWarning, match="not for each task. Wrong were 30 of 50 in law$"):
        llmcal.fit(scores, method="platt", max_error=0.1)


def test_a_method_is_added_by_the_recipe_in_the_docs(request, cli, tmp_path):
    @dataclass(frozen=True)
    class Constant(Step):
        name = method = "constant"
        about = "gives every answer one confidence"
        learns_ranking = follows_temperature = True
        accuracy: float

        @classmethod
        def fit(cls, batch, guard=True):
            return cls(float(batch.correct.mean()))

        def apply(self, batch):
            return batch.with_confidence(np.full(len(batch), self.accuracy))

    recipes.STEPS.append(Constant)
    request.addfinalizer(recipes.STEPS.pop)
    (scores := Scores.from_logits(*planted(200, spread=4))).save(tmp_path / "s.parquet")
    cli("fit", tmp_path / "s.parquet", "--method", "constant", "--out", tmp_path / "c.json")
    confidence = llmcal.load_calibrator(tmp_path / "c.json").predict(scores).confidence
    assert confidence == pytest.approx(np.mean(scores.logprobs.argmax(axis=1) == scores.labels))
    cli("report", tmp_path / "s.parquet", "--out", tmp_path)
    assert "constant" in llmcal.load_report(tmp_path)["pooled"]["decisions"]
    assert Constant.about in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("method", "plan", "is_held_out", "learns"),
    [
        ("temperature", Plan(has_threshold=True), False, False),
        ("temperature", Plan(has_sets=True), True, False),
        ("temperature", Plan(has_threshold=True, rejects_unfamiliar=True), True, True),
        ("probe", Plan(), False, True),
        ("probe", Plan(has_threshold=True), True, True),
        ("probe", Plan(has_threshold=True, validation="cross-validated"), False, True),
    ],
)
def test_labels_are_held_out_only_where_a_promise_needs_it(method, plan, is_held_out, learns):
    batch = labelled(with_states(200)).pooled
    plan = replace(
        plan, validation=plan.validation or "exact", rejects_unfamiliar=bool(plan.rejects_unfamiliar)
    )
    split = split_labels(Fitter(batch), method_for(method), plan)
    fitting = set(batch.rows[batch.folds < FITTING_FOLDS] if is_held_out else batch.rows)
    assert (split.learns_ranking, split.validation, set(split.fitting.rows)) == (
        learns,
        plan.validation,
        fitting,
    )
    assert set(split.judged.rows) == set(batch.rows) - (fitting if is_held_out else set())
    assert (
        set(split.fitting_out_of_fold.rows) == fitting if is_held_out else split.fitting_out_of_fold is None
    )
    assert (split.typical is split.judged) == learns
    if plan.rejects_unfamiliar:
        held_out = set(split.judged.rows[split.familiarity.rejects(split.judged)])
        assert set(split.rejected_rows) - fitting == held_out and set(split.rejected_rows) & fitting


@pytest.mark.parametrize(
    ("n", "classes", "reason"),
    [
        (89, 4, "it takes about 100 distinct labelled questions, and there are 89"),
        (90, 31, "90 questions are fewer than 3 for each of the 31 labels"),
        (90, 30, None),
    ],
)
def test_where_cross_validation_begins(n, classes, reason):
    fitter = Fitter(labelled(with_states(n, classes=classes, width=200, signal=0.3)).pooled)
    refusal = f"^a cross-validated guarantee cannot be trusted here: {reason}. Use --guarantee exact$"
    with pytest.raises(llmcal.LlmcalError, match=refusal) if reason else nullcontext():
        assert (
            len(split_labels(fitter, method_for("probe"), Plan(True, validation="cross-validated")).judged)
            == n
        )


def test_the_fitting_part_is_dealt_into_five_folds_that_keep_repeats_together():
    scores = with_states(200).take(np.arange(200).repeat(2))
    fitting = split_labels(
        Fitter(labelled(scores).pooled), method_for("probe"), Plan(True, validation="exact")
    ).fitting
    pairs = set(zip(fitting.rows // 2, fitting.folds, strict=True))
    assert len(pairs) == len(fitting) / 2 and set(fitting.folds) == set(range(5))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("guarantee", ["exact", "cross-validated"])
def test_a_learned_ranking_is_tested_on_the_rows_that_it_never_saw(guarantee, seed):
    scores = with_states(300, seed, signal=0.35)
    split = split_labels(
        Fitter(labelled(scores).pooled), method_for("probe"), Plan(True, validation=guarantee)
    )
    for max_error in (0.05, 0.1, 0.15, 0.2):
        rule = (
            llmcal.fit(
                scores, method="probe", max_error=max_error, guarantee=guarantee, reject_unfamiliar=False
            )
            .fits[0]
            .abstention
        )
        tested = split.judged
        expected = certify(
            tested.confidence, ~tested.correct, max_error, 0.05 if guarantee == "exact" else 0.035
        )
        assert (rule.answered, rule.errors) == expected[1:]


@pytest.mark.parametrize("validation", ["exact", "cross-validated"])
def test_answer_sets_also_cover_callers_who_name_no_task(validation):
    def two_tasks(n, seed, names):
        logits, labels = map(np.concatenate, zip(planted(n, 0.3, seed), planted(n, 5, seed + 1), strict=True))
        return Scores.from_logits(logits, labels, tasks=np.repeat(names, n))

    calibrator = llmcal.fit(two_tasks(1500, 0, ["a", "b"]), coverage=0.8, guarantee=validation)
    new = two_tasks(10_000, 2, ["unknown", "unknown"])
    assert calibrator.predict(new).answer_sets[np.arange(len(new)), new.labels].mean() > 0.78
