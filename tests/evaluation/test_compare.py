import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import binom

import llmcal
from llmcal import LlmcalError, Scores
from llmcal.report import documents
from tests.helpers import allowing, planted, planted_scores, read_csv, tiny_model, tiny_tokenizer


def grid_of(report):
    return {row["sampling_temperature"]: row for row in report["pooled"]["sampling"]["grid"]}


def assert_predicted(report):
    (task,) = report["tasks"].values()
    seen = task["sampling"]["observed"]
    for row in seen["grid"]:
        for rate in (row["accuracy"], row["off_option"]):
            error = np.sqrt(
                rate["predicted"] * (1 - rate["predicted"]) / (seen["questions"] * seen["samples"])
            )
            assert rate["observed"] == pytest.approx(rate["predicted"], abs=3.5 * error + 1e-3), row


def test_sampling_and_voting_against_their_closed_forms():
    report = llmcal.compare(Scores.from_logits([[1, 0]] * 40, [0] * 40), votes=3)
    for tau in (0.3, 1.0, 2.0):
        p, row = expit(1 / tau), grid_of(report)[tau]
        assert (row["accuracy"], row["ece"], row["nll"]) == pytest.approx((p, 1 - p, -np.log(p)))
        assert row["vote_accuracy"] == pytest.approx(binom.sf(1, 3, p), abs=0.01)
    assert report["pooled"]["sampling"]["whole_vocabulary"] is False


def test_tau_changes_sampled_accuracy_and_t_changes_no_answer():
    report = llmcal.compare(planted_scores(500, 2))
    accuracies = [row["accuracy"] for row in grid_of(report).values()]
    assert (
        accuracies[0]
        == report["pooled"]["accuracy"]
        == report["pooled"]["calibrators"]["temperature"]["accuracy"]
    )
    assert accuracies[0] - accuracies[-1] > 0.05


def test_the_grid_reaches_t_and_is_exported(tmp_path):
    logits, labels = planted(500, 17)
    report = llmcal.compare(Scores.from_logits(logits, labels))
    tau = max(grid_of(report))
    assert tau == pytest.approx(report["pooled"]["calibration_temperature"], rel=0.005)
    accuracy = softmax(logits / tau, axis=1)[np.arange(500), labels].mean()
    report.write(tmp_path)
    assert float(read_csv(tmp_path / "report.csv")[0]["tau_T_accuracy"]) == pytest.approx(accuracy)
    for name in ("report.md", "report.tex", "tables/temperatures.tex"):
        line = next(one for one in (tmp_path / name).read_text("utf-8").splitlines() if "= T =" in one)
        assert f"{accuracy:.3f}" in line
    with pytest.raises(LlmcalError, match="evaluate"):
        llmcal.load_report(tmp_path).out_of_sample()

    llmcal.evaluate(Scores.from_confidence([0.7] * 40, [True, False] * 20)).write(tmp_path)
    assert not (tmp_path / "tables/temperatures.tex").exists()
    (tmp_path / "tables/ranking.tex").write_text("my own table")
    with pytest.raises(LlmcalError, match=r"ranking\.tex"):
        report.write(tmp_path)


@allowing("options hold", "option letters hold")
def test_a_stored_grid_without_t_names_the_flag_that_stores_it(tiny_folder):
    def compared(**more):
        return llmcal.compare(llmcal.score(tiny_folder, "starter", style="letter", subset=40, **more))

    tau = (report := compared())["pooled"]["sampling"]["tau_at_t"]
    assert tau not in grid_of(report)
    assert f"--sampling-temperatures {tau:g}" in documents.markdown(report.content)
    assert compared(sampling_temperatures=[tau]).to_frame().tau_T_accuracy[0] > 0


@pytest.mark.parametrize("name", ["smol", "flan"])
def test_real_samples_match_the_prediction_whatever_the_generation_config(name, request, monkeypatch):
    adapter = request.getfixturevalue(name)
    for key, value in {"top_k": 2, "repetition_penalty": 3.0, "do_sample": True}.items():
        monkeypatch.setattr(adapter.model.generation_config, key, value)
    loaded = {"model": adapter.model, "tokenizer": adapter.tokenizer}
    scores = llmcal.score(task="starter", style="letter", limit=4, **loaded)
    report = llmcal.compare(scores, sample=True, samples=100, **loaded)
    assert_predicted(report)
    assert grid_of(report)[2.0]["off_option"] > grid_of(report)[1.0]["off_option"] + 0.05
    assert adapter.model.generation_config.top_k == 2


def test_options_of_several_tokens_are_sampled_whole(tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    (path := tmp_path / "q.csv").write_text("question,A,B,answer\nWhy?,A B,B A,A B\nHow?,A A,B,B\n")
    head = type(model.lm_head)(model.lm_head.in_features, model.lm_head.out_features)
    head.bias.data[tokenizer(" A B", add_special_tokens=False)["input_ids"]] = 7
    model.lm_head = head
    scores = llmcal.score(model, path, tokenizer=tokenizer, style="cloze", store_grid=True)
    report = llmcal.compare(scores, sample=True, samples=400, model=model, tokenizer=tokenizer)
    assert_predicted(report)
    assert 0.05 < grid_of(report)[1.0]["accuracy"] < 0.9


def test_top_k_applies_when_asked_for(smol):
    loaded = {"model": smol.model, "tokenizer": smol.tokenizer}
    scores = llmcal.score(task="starter", style="letter", limit=3, **loaded)
    report = llmcal.compare(scores, sample=True, samples=5, top_k=1, **loaded)
    rows = report["tasks"]["starter"]["sampling"]["observed"]["grid"]
    assert len({(row["accuracy"]["observed"], row["off_option"]["observed"]) for row in rows}) == 1


def test_real_samples_need_the_stored_grid():
    with pytest.raises(LlmcalError, match="store_grid=True"):
        llmcal.compare(planted_scores(40), sample=True)


@pytest.mark.parametrize("settings", [{"bins": 2}, {"bins": 7, "binning": "mass"}])
def test_the_row_at_a_sampling_temperature_of_1_has_the_ece_before_calibration(settings):
    report = llmcal.evaluate(planted_scores(300, 1.2), **settings)
    assert grid_of(report)[1.0]["ece"] == pytest.approx(report["pooled"]["before"]["ece"])
    default = llmcal.evaluate(planted_scores(300, 1.2))
    assert grid_of(report)[1.0]["vote_ece"] != grid_of(default)[1.0]["vote_ece"]


def test_on_several_tasks_no_single_t_is_credited_with_the_gain_of_a_t_for_each():
    logits, labels = map(np.concatenate, zip(planted(600, 0.4), planted(600, 4, 1), strict=True))
    report = llmcal.compare(Scores.from_logits(logits, labels, tasks=np.repeat(["a", "b"], 600)))
    printed = documents.comparison(report.content)
    pooled_row = [line for line in printed.splitlines() if " calibration " in line and "  " in line][-1]
    single = f"T = {report['pooled']['calibration_temperature']:.2f}"
    assert f"{report['pooled']['after']['nll']:.3f}" in pooled_row and single not in pooled_row
    assert f"by {single}" not in " ".join(printed.split())
