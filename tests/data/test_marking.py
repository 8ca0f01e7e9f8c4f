import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from tests.helpers import ROUGH_FIT, allowing, planted, planted_scores, write_csv, write_lines

pytestmark = [ROUGH_FIT, allowing("have no label", "corrects")]


def key_of(path, scores, task=None):
    rows = [[name, "ABCD"[label], *([task] if task else [])] for name, label in enumerate(scores.labels)]
    return write_csv(path, [["id", "label", *(["task"] if task else [])], *rows])


def stored(path, scores, labelled=True):
    (scores if labelled else scores.with_features(label=np.full(len(scores), -1))).save(path)
    return path


@pytest.fixture
def runs():
    return [planted_scores(200, seed=seed, tasks=name, spread=5) for seed, name in enumerate(["old", "new"])]


def test_a_key_labels_only_the_unlabelled_rows_of_pooled_sources(runs, tmp_path):
    old, new = stored(tmp_path / "old.parquet", runs[0]), stored(tmp_path / "new.parquet", runs[1], False)
    keyed = llmcal.fit([old, new], answer_key=key_of(tmp_path / "key.csv", runs[1]))
    assert keyed.fits[0] == llmcal.fit(runs).fits[0]


def test_a_key_corrects_pooled_sources_that_are_all_labelled(runs, tmp_path):
    key = write_csv(
        tmp_path / "key.csv", [["id", "task", "label"], [5, "new", "ABCD"[runs[1].labels[5] - 1]]]
    )
    with pytest.warns(LlmcalWarning, match="corrects 1 "):
        keyed = llmcal.fit(runs, answer_key=key)
    runs[1].labels[5] = (runs[1].labels[5] - 1) % 4
    assert keyed.fits[0] == llmcal.fit(runs).fits[0]


def test_a_second_key_corrects_the_first_and_erases_nothing(tmp_path):
    first = write_csv(tmp_path / "first.csv", [["id", "label"], [0, "A"], [1, "B"], [2, "C"]])
    second = write_csv(tmp_path / "second.csv", [["id", "label"], [1, ""], [2, "D"], [3, "A"]])
    with pytest.warns(LlmcalWarning, match="second.csv corrects 1 "):
        scores = llmcal.load_scores(Scores.from_logits(np.zeros((5, 4))), answer_key=[first, second])
    assert scores.labels.tolist() == [0, 1, 3, 0, -1]


def test_a_key_mends_a_label_that_cannot_be_read():
    table = [{"id": name, "prob_A": 0.6, "prob_B": 0.4, "label": label} for name, label in enumerate("BZ")]
    assert llmcal.load_scores(table, answer_key=[{"id": 1, "label": "A"}]).labels.tolist() == [1, 0]
    with pytest.raises(LlmcalError, match="row 1: .*'Z'"):
        llmcal.load_scores(table, answer_key=[{"id": 0, "label": "A"}])


def test_an_id_that_fits_two_unlabelled_rows_is_refused_with_the_way_out(runs, tmp_path):
    paths = [stored(tmp_path / f"{place}.parquet", run, False) for place, run in enumerate(runs)]
    with pytest.raises(LlmcalError, match="0 fits a row of each of new, old.*needs a task column"):
        llmcal.fit(paths, answer_key=key_of(tmp_path / "key.csv", runs[1]))
    keys = [
        key_of(tmp_path / f"{name}.csv", run, name) for name, run in zip(["old", "new"], runs, strict=True)
    ]
    assert llmcal.fit(paths, answer_key=keys).fits[0] == llmcal.fit(runs).fits[0]


def test_with_one_source_or_compared_runs_a_key_wins(runs, tmp_path):
    paths = [stored(tmp_path / f"{place}.parquet", run) for place, run in enumerate(runs)]
    key = key_of(tmp_path / "key.csv", runs[1])
    assert (llmcal.load_scores(paths[0], answer_key=key).labels == runs[1].labels).all()
    accuracies = [
        run["pooled"]["accuracy"] for run in llmcal.evaluate(paths, answer_key=key)["runs"].values()
    ]
    assert accuracies == [np.mean(run.logprobs.argmax(axis=1) == runs[1].labels) for run in runs]


@pytest.mark.parametrize("kind", ["table", "stored"])
def test_report_fit_and_check_mark_an_open_answer_against_a_list_alike(kind, tmp_path):
    answers, confidence = ["Paris", "the Nile", "7", "Mars"] * 10, np.linspace(0.5, 0.9, 40)
    accepted = [["Paris", "City of Light"], ["Nile"], ["seven", "7"], ["Venus"]] * 10
    key = write_lines(tmp_path / "key.jsonl", [{"id": row, "label": one} for row, one in enumerate(accepted)])
    rows = zip(range(40), answers, confidence, strict=True)
    source = write_csv(tmp_path / "open.csv", [["id", "prediction", "confidence"], *rows])
    if kind == "stored":
        Scores.from_confidence(confidence).with_features(answer=answers).save(
            source := tmp_path / "open.parquet"
        )
    assert llmcal.evaluate(source, answer_key=key)["pooled"]["accuracy"] == 0.75
    calibrator = llmcal.fit(source, method="platt", answer_key=key, max_error=0.6)
    assert calibrator.fits[0].out_of_sample["after"]["accuracy"] == 0.75
    assert llmcal.check(calibrator, source, answer_key=key)["tests"][0]["value"] == 0.25


def test_a_blank_key_is_refused(tmp_path):
    scores = planted_scores(100)
    key = write_csv(tmp_path / "key.csv", [["id", "label"], *([row, ""] for row in range(100))])
    with pytest.raises(LlmcalError, match="key.csv holds no label yet"):
        llmcal.check(llmcal.fit(scores), scores, answer_key=key)


@pytest.mark.parametrize("names", [["-", "neutral", "+"], ["O-", "O", "-O"], ["--", "-", "=x"]])
def test_signs_in_option_names_are_kept(names, tmp_path):
    logits, labels = planted(40, options=3)
    rows = [[*row, names[label]] for row, label in zip(logits, labels, strict=True)]
    scores = llmcal.load_scores(
        write_csv(tmp_path / "t.csv", [[*(f"logit_{n}" for n in names), "label"], *rows])
    )
    assert scores.option_names == names and (scores.labels == labels).all()


def test_the_shared_signs(shared):
    assert llmcal.load_scores(shared / "inputs/predictions/sign_labels.csv").option_names == [
        "-",
        "neutral",
        "+",
    ]


def test_a_ranking_of_confidence_tables_gives_the_ece_after_calibration():
    rng = np.random.default_rng(0)
    runs = {name: Scores.from_confidence(rng.uniform(0.9, 0.99, 400), rng.random(400) < 0.6) for name in "ab"}
    report = llmcal.evaluate(runs)
    for rank in report["ranking"]:
        figures = report["runs"][rank["run"]]["pooled"]
        assert rank["ece"] == pytest.approx(figures["calibrators"]["platt"]["ece"])
        assert rank["ece"] < 0.1 < figures["before"]["ece"]


def test_a_ranking_of_runs_with_different_answers_gets_a_notice():
    run = planted_scores(200).with_features(fold_key=[f"{row + 1:x}" for row in range(200)])
    with pytest.warns(LlmcalWarning) as said:
        llmcal.evaluate({"all": run, "some": run.take(np.arange(150))})
    assert any("different numbers of questions (200, 150)" in str(one.message) for one in said)


def test_a_key_whose_texts_stand_under_other_ids_is_refused(tmp_path):
    texts = [f"message number {row}" for row in range(4)]
    scores = planted_scores(4).with_features(question=texts)
    rows = [[row, text, "A"] for row, text in enumerate(texts[::-1])]
    with pytest.raises(LlmcalError, match="line 2: its question is not that of the id 0"):
        llmcal.load_scores(scores, answer_key=write_csv(tmp_path / "k.csv", [["id", "text", "label"], *rows]))
    rows = [[row, "in other words", "A"] for row in range(4)]
    key = write_csv(tmp_path / "k.csv", [["id", "text", "label"], *rows])
    assert llmcal.load_scores(scores, answer_key=key).labels.tolist() == [0] * 4


def test_a_label_that_looks_like_a_misspelt_class_is_named(tmp_path):
    rows = [["polite", "polite", 0.9], ["rude", "rude", 0.8], ["polite", "polit", 0.7]] * 2
    table = write_csv(tmp_path / "t.csv", [["prediction", "label", "confidence"], *rows])
    with pytest.warns(LlmcalWarning, match="2 row.s. have the label polit,.*did you mean polite"):
        assert llmcal.load_scores(table).features["correct"].tolist() == [1, 1, 0] * 2


def test_a_label_named_other_points_to_its_flag_wherever_it_stands(tmp_path):
    key = write_csv(tmp_path / "k.csv", [["id", "label"], [0, "A"], [1, "Z"], [2, "Other"], [3, "B"]])
    with pytest.raises(LlmcalError, match="line 4: the answer 'Other' .* pass other_label=\"Other\""):
        llmcal.load_scores(planted_scores(4), answer_key=key)


def test_a_key_that_is_not_read_gets_a_notice(tmp_path):
    scores = planted_scores(4)
    with pytest.warns(LlmcalWarning, match="answer.key"):
        llmcal.load_scores(scores, labelled=False, answer_key=key_of(tmp_path / "k.csv", scores))


@pytest.mark.parametrize(
    ("written", "form"), [(["A", "B", "A", "", "C"], "letter"), (["red", "green", "red", "", "blue"], None)]
)
def test_a_key_marks_a_stated_answer_by_its_options(written, form, tmp_path):
    scores = Scores.from_confidence([0.7] * 5).with_features(
        answer=["red", "green", "blue", "red", "red"], options=[["red", "green", "blue"]] * 5
    )
    marked = llmcal.load_scores(
        scores,
        answer_key=write_csv(tmp_path / "k.csv", [["id", "label"], *enumerate(written)]),
        answer_format=form,
    )
    assert marked.features["correct"].tolist() == [1, 1, 0, -1, 0]
    assert marked.features["accepted"].tolist() == [["red"], ["green"], ["red"], None, ["blue"]]


def test_a_label_that_looks_like_a_number_or_a_truth_is_kept_as_written(tmp_path):
    labels = ["7", "true", "null", "cat"]
    scores = Scores.from_confidence([0.7] * 4).with_features(answer=["7", "true", "null", "dog"])
    marked = llmcal.load_scores(
        scores, answer_key=write_csv(tmp_path / "k.csv", [["id", "label"], *enumerate(labels)])
    )
    assert marked.features["accepted"].tolist() == [[label] for label in labels]
    assert marked.features["correct"].tolist() == [1, 1, 1, 0]
