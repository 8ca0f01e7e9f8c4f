"""From a pile to a sheet, and from a sheet to a promise."""

from dataclasses import replace

import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from llmcal.data.reading import read_table
from llmcal.data.writing import write_table, written_texts
from llmcal.record.prompts import PromptFormat
from llmcal.scoring.scorer import questions_of
from llmcal.serving.answer_files import Log
from tests.helpers import ROUGH_FIT, allowing, next_commands, planted, read_csv, write_csv

pytestmark = [ROUGH_FIT, allowing("only those are used", "abstains on everything", "holds overall")]
NAMES = ["billing", "@tech", "sales"]


def pile(n=3000, seed=0, task="pile"):
    """Unlabelled scores, and each id's label."""
    logits, labels = planted(n, 2, seed, options=3, spread=3)
    texts = [f"={task} message, number {row} é" for row in range(n)]
    scores = Scores.from_logits(logits, tasks=task).with_features(options=[NAMES] * n, question=texts)
    return scores, {str(row): NAMES[label] for row, label in enumerate(labels)}


def rows_of(path):
    table = read_table(path, lambda keys: "drawn" in keys)
    columns = {key: written_texts(table, key) for key in table.names}
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def fill(path, truth, change=lambda rows: rows):
    write_table(path, change([row | {"label": truth[row["id"]]} for row in rows_of(path)]))
    return path


def sheet_of(scores, truth, path, rounds=1, n=200, **settings):
    for _ in range(rounds):
        llmcal.label(scores, n=n, out=path, **settings)
        fill(path, truth)
    return path


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx"])
def test_a_second_round_adds_rows_and_keeps_all_that_was_typed(name, tmp_path):
    (scores, truth), path = pile(), tmp_path / name
    first = llmcal.label(scores, n=20, out=path)
    assert list(first[0]) == ["id", "question", "label", "drawn"]
    fill(path, truth, lambda rows: [row | {"note": "mine"} for row in rows[::-1]])
    typed = rows_of(path)
    llmcal.label(scores, n=10, out=path)
    assert rows_of(path)[:20] == typed and [row["label"] for row in rows_of(path)[20:]] == [""] * 10
    at_once = llmcal.label(scores, n=30, out=tmp_path / "other.csv")
    assert {row["id"] for row in rows_of(path)} == {row["id"] for row in at_once}
    assert at_once != llmcal.label(scores, n=30, out=tmp_path / "third.csv", seed=1)


def test_a_sheet_of_questions_has_the_ids_of_their_scores(tmp_path):
    scores, truth = pile(200)
    questions = write_csv(tmp_path / "pile.csv", [["text"], *([text] for text in scores.questions)])
    from_file, from_scores = (
        llmcal.label(one, n=50, out=tmp_path / f"{i}.csv") for i, one in enumerate([questions, scores])
    )
    assert list(from_file) == list(from_scores)
    assert llmcal.load_scores(scores, answer_key=fill(tmp_path / "0.csv", truth)).labelled.sum() == 50


def test_a_sheet_of_another_pile_and_a_file_that_is_no_sheet_are_refused(tmp_path):
    path = sheet_of(*pile(), tmp_path / "sheet.csv", n=5)
    with pytest.raises(LlmcalError, match="(?s)5 problems.*line 2: its question is not that of the id"):
        llmcal.fit(pile(task="other")[0], answer_key=path)
    with pytest.raises(LlmcalError, match="without max_error"):
        llmcal.label(pile()[0], n=5, out=path, max_error=0.1)
    mine = write_csv(tmp_path / "mine.csv", [["id", "label"], [1, "sales"]])
    with pytest.raises(LlmcalError, match="is not a sheet"):
        llmcal.label(pile()[0], n=5, out=mine)
    assert read_csv(mine) == [{"id": "1", "label": "sales"}]


def test_a_refit_takes_two_piles_with_the_same_ids_and_a_sheet_of_each(tmp_path):
    piles = [pile(500, seed, task) for seed, task in enumerate(["june", "july"])]
    sheets = [sheet_of(*one, tmp_path / f"{place}.csv", n=100) for place, one in enumerate(piles)]
    with pytest.warns(LlmcalWarning, match="200 of the 1,000 questions") as notices:
        fit = llmcal.fit([scores for scores, _ in piles], answer_key=sheets, max_error=0.3).fits[0]
    assert (fit.n, len(notices)) == (200, 1) and fit.out_of_sample["after"]["accuracy"] > 0.7


def test_chosen_rows_earn_more_than_random_ones_and_describe_nothing_else(tmp_path):
    scores, truth = pile()
    chosen = sheet_of(scores, truth, tmp_path / "chosen.csv", rounds=4, n=30, max_error=0.1)
    random = sheet_of(scores, truth, tmp_path / "random.csv", n=120)
    calibrator, by_random = (llmcal.fit(scores, answer_key=key, max_error=0.1) for key in (chosen, random))
    answers, fit = calibrator.predict(scores), calibrator.fits[0]
    share = 1 - answers.abstain.mean()
    assert share > 0.3 and share > 1 - by_random.predict(scores).abstain.mean()
    assert f"about {share:.0%} of the pool" in str(llmcal.label(scores, n=0, out=chosen, max_error=0.1))
    assert fit.out_of_sample is None and (fit.seen.n, fit.seen.abstained) == (3000, pytest.approx(1 - share))
    assert llmcal.check(calibrator, pile(seed=1)[0])["verdict"] == "no drift seen"
    for settings in (
        {},
        {"max_error": 0.2},
        {"max_error": 0.1, "method": "vector"},
        {"max_error": 0.1, "coverage": 0.9},
    ):
        with pytest.raises(LlmcalError, match="max_error=0.1"):
            llmcal.fit(scores, answer_key=chosen, **settings)
    for refused in (
        lambda: llmcal.evaluate(scores, answer_key=chosen),
        lambda: llmcal.check(calibrator, scores, answer_key=chosen),
    ):
        with pytest.raises(LlmcalError, match="were chosen"):
            refused()
    with pytest.raises(LlmcalError, match="only the very scores"):
        llmcal.fit(scores.with_features(logprobs=pile(seed=1)[0].logprobs), answer_key=chosen, max_error=0.1)
    with pytest.warns(LlmcalWarning, match="are left out"):
        assert llmcal.fit(scores, answer_key=[chosen, random]).fits[0].n == 120


def test_chosen_rows_without_their_marks_are_found_out(tmp_path):
    scores, truth = pile()
    chosen = sheet_of(scores, truth, tmp_path / "chosen.csv", max_error=0.1)
    key = write_csv(
        tmp_path / "key.csv", [["id", "label"], *([row["id"], row["label"]] for row in rows_of(chosen))]
    )
    with pytest.raises(LlmcalError, match="no random sample.*confidence"):
        llmcal.fit(scores, answer_key=key, max_error=0.1)
    pooled = llmcal.evaluate(scores, answer_key=key)["pooled"]
    assert (
        "estimates" not in pooled and not pooled["decisions"] and "no random sample" in pooled["warnings"][0]
    )


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "vector", "guarantee": "cross-validated"}, {"method": "vector", "guarantee": "exact"}],
)
def test_skipping_the_hard_rows_earns_nothing(settings, tmp_path):
    scores, truth = pile()
    scores = scores.with_features(
        logprobs=scores.logprobs + 9 * np.eye(3)[np.arange(3000) % 3] * (np.arange(3000) % 2)[:, None]
    )
    given = {str(row): NAMES[slot] for row, slot in enumerate(scores.logprobs.argmax(axis=1))}
    easy = {name: label if label == given[name] else "" for name, label in truth.items()}
    path = sheet_of(scores, easy, tmp_path / "sheet.csv", n=400)
    with pytest.warns(LlmcalWarning) as notices:
        calibrator = llmcal.fit(scores, answer_key=path, max_error=0.04, **settings)
    assert "are blank, though later ones are filled (line" in str(notices[0].message)
    assert calibrator.fits[0].abstention.threshold is None
    assert (settings.get("guarantee") == "exact") == any(
        "one look only" in str(notice.message) for notice in notices
    )


@allowing("are blank")
def test_a_check_counts_skipped_rows_as_errors_however_their_sheet_came(tmp_path):
    calibrator = llmcal.fit(Scores.from_logits(*planted(900, 2, 1, 3, 3)), max_error=0.2)
    scores, truth = pile(600)
    some = {name: "" if int(name) % 5 == 0 else label for name, label in truth.items()}
    sheet = sheet_of(scores, some, tmp_path / "sheet.csv")
    expected = llmcal.check(calibrator, scores, answer_key=sheet)["tests"][0]
    joined = llmcal.load_scores(scores, answer_key=sheet)
    llmcal.predict(calibrator, joined, out=tmp_path / "answers.csv")
    for source in (joined, tmp_path / "answers.csv"):
        assert llmcal.check(calibrator, source)["tests"][0] == expected


def test_blank_rows_at_the_end_are_only_unlabelled_and_deleted_rows_come_back(tmp_path):
    scores, truth = pile()
    path = sheet_of(scores, truth, tmp_path / "sheet.csv", n=100)
    whole = rows_of(path)
    write_table(path, [row | {"label": ""} if place >= 60 else row for place, row in enumerate(whole)])
    assert llmcal.fit(scores, answer_key=path).fits[0].n == 60
    write_table(path, whole[:5] + whole[7:])
    with pytest.raises(LlmcalError, match="lacks draw 6, 7"):
        llmcal.fit(scores, answer_key=path)
    assert [row["id"] for row in llmcal.label(scores, n=0, out=path)[-2:]] == [
        row["id"] for row in whole[5:7]
    ]


def test_the_first_rows_of_a_file_are_promised_no_share_of_answers(tmp_path):
    scores, truth = pile(500)
    path = sheet_of(scores, truth, tmp_path / "sheet.csv")
    first_rows = scores.with_features(first_part=np.ones(500, bool))
    assert "% wrong" in str(llmcal.label(scores, n=0, out=path))
    printed = str(llmcal.label(first_rows, n=0, out=path))
    assert "--limit" in printed and "% wrong" not in printed and "llmcal fit" not in printed


def test_a_table_of_confidence_alone_takes_true_and_false(tmp_path):
    confidence = np.linspace(0.5, 1, 1000)
    table = write_csv(tmp_path / "t.csv", [["confidence"], *([value] for value in confidence)])
    truth = {str(row): str(value > 0.7) for row, value in enumerate(confidence)}
    path = sheet_of(table, truth, tmp_path / "sheet.csv", rounds=3, n=60, max_error=0.1)
    calibrator = llmcal.fit(table, answer_key=path, method="platt", max_error=0.1)
    assert 0.5 <= np.mean([not row["abstain"] for row in llmcal.predict(calibrator, table)]) <= 0.66


def test_a_sheet_from_the_log_hides_the_answers_and_checks_it(tmp_path):
    scores, truth = pile(600)
    calibrator = llmcal.fit(
        Scores.from_logits(*planted(900, 2, 1, 3, 3)).with_features(options=[NAMES] * 900), max_error=0.2
    )
    llmcal.predict(calibrator, scores, out=tmp_path / "answers.csv")
    log = Log(tmp_path / "log.jsonl", with_text=True)
    answers = calibrator.predict(scores)
    for row, question in enumerate(questions_of(scores)):
        log.append([log.entry("pile", calibrator, answers.take(np.array([row])), question)])
    for source in (tmp_path / "answers.csv", log.path):
        path = sheet_of(source, truth, tmp_path / f"{source.stem}-sheet.csv", n=150)
        assert not {"answer", "confidence", "answer_text"} & rows_of(path)[0].keys()
        checked = llmcal.check(calibrator, source, answer_key=path)
        assert checked["labelled"] == 150 and checked["tests"][0]["value"] < 0.25
    fill(path, truth, lambda rows: [row | {"label": ""} for row in rows[:100]] + rows[100:])
    with pytest.warns(LlmcalWarning, match="100 row.s. are blank"):
        assert llmcal.check(calibrator, log.path, answer_key=path)["verdict"] == "broken"


def test_a_sheet_of_answers_lists_the_labels_and_leads_to_a_check(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores, truth = pile(60)
    labelled = Scores.from_logits(*planted(200, 2, 1, 3, 3)).with_features(options=[NAMES] * 200)
    calibrator, log = llmcal.fit(labelled, out="teams.json"), Log("log.jsonl", with_text=True)
    calibrator.save("calibrator.json")
    llmcal.predict(calibrator, scores, out="answers.csv")
    calibrator = replace(calibrator, prompts={"pile": PromptFormat("cloze", "{{ question }}", labels=NAMES)})
    for row, question in enumerate(questions_of(scores)):
        log.append([log.entry("teams", calibrator, calibrator.predict(scores.take([row])), question)])
    for source, file in (("log.jsonl", "teams.json"), ("answers.csv", "calibrator.json")):
        printed = cli("label", source, "--n", 40, "--out", f"{source}.csv").out
        (command,) = next_commands(printed)
        assert all(name in printed for name in NAMES) and file in command
        fill(tmp_path / f"{source}.csv", truth)
        assert "40 labelled" in cli(*command).out


def test_a_partly_filled_column_says_how_many_rows_it_used(tmp_path):
    logits, labels = planted(400, options=2)
    rows = [[*logits[row], "ab"[labels[row]] if row % 4 == 0 else ""] for row in range(400)]
    table = write_csv(tmp_path / "t.csv", [["logit_a", "logit_b", "label"], *rows])
    with pytest.warns(LlmcalWarning, match="100 of the 400 questions have a label"):
        partly = llmcal.fit(table)
    assert (
        partly.calibration_temperature
        == llmcal.fit(Scores.from_logits(logits[::4], labels[::4])).calibration_temperature
    )
    assert llmcal.evaluate(table)["pooled"]["n"] == 100


def test_a_sheet_with_a_gap_is_no_labelled_task(tmp_path):
    path = sheet_of(*pile(), tmp_path / "sheet.csv", n=40)
    whole = rows_of(path)
    assert "number" in str(llmcal.preview(path, labels=NAMES))
    for rows in (whole[:5] + whole[6:], [whole[0] | {"label": ""}, *whole[1:]]):
        write_table(path, rows)
        with pytest.raises(LlmcalError, match="blank or missing rows.*answer_key="):
            llmcal.preview(path, labels=NAMES)


def test_a_sheet_without_text_must_have_only_the_pool_s_ids(tmp_path):
    logits, labels = planted(300)
    truth = {str(row): "ABCD"[label] for row, label in enumerate(labels)}
    path = sheet_of(Scores.from_logits(logits), truth, tmp_path / "sheet.csv", n=100)
    with pytest.raises(LlmcalError, match="It was drawn from other rows"):
        llmcal.fit(Scores.from_logits(logits[:200]), answer_key=path)


def test_no_row_is_drawn_that_a_replaced_calibrator_answered(tmp_path):
    scores, log = pile(60)[0], Log(tmp_path / "log.jsonl", with_text=True)
    old, new = (llmcal.fit(Scores.from_logits(*planted(200, 2, seed, 3))) for seed in (1, 2))
    for row, question in enumerate(questions_of(scores)):
        calibrator = old if row < 40 else new
        log.append([log.entry("pile", calibrator, calibrator.predict(scores.take([row])), question)])
    with pytest.warns(LlmcalWarning, match="40 answers are of a calibrator that was replaced"):
        sheet = llmcal.label(log.path, n=30, out=tmp_path / "sheet.csv")
    assert sorted(int(row["id"]) for row in sheet) == list(range(40, 60))


def test_the_labeller_is_told_how_the_model_spells_its_answers(tmp_path):
    rows = [[name, 0.5 + row / 100] for row, name in enumerate(["polite", "rude"] * 20)]
    table = write_csv(tmp_path / "t.csv", [["prediction", "confidence"], *rows])
    assert "(polite, rude)" in " ".join(str(llmcal.label(table, n=10, out=tmp_path / "s.csv")).split())


@pytest.mark.parametrize("max_error", [0.1, None])
def test_a_sheet_that_is_too_short_is_told_to_go_on(max_error, tmp_path):
    scores, truth = pile(500)
    path = sheet_of(scores, truth, tmp_path / "sheet.csv", n=35, max_error=max_error)
    with pytest.warns(LlmcalWarning) as said:
        llmcal.fit(scores, answer_key=path, max_error=0.1)
    (message,) = (str(one.message) for one in said if "abstains on everything" in str(one.message))
    assert "35" in message and "llmcal label" in message and ("vector" in message) == (max_error is None)
