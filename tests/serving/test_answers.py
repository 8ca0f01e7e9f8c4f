"""The record of answers: each row stands alone, and every format reads back."""

import gzip
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from llmcal.data.writing import SUFFIXES, write_table
from llmcal.record.prompts import PromptFormat
from llmcal.scoring.scorer import questions_of
from llmcal.serving import answer_files
from llmcal.serving.answer_files import Log, answer_tables, read_answers
from tests.helpers import ROUGH_FIT, allowing, planted, write_csv, write_lines

pytestmark = [ROUGH_FIT, allowing("repeat another", "holds overall")]
NAMES = ["@billing", "-other", "'=tech", "1.50"]


def named(n, seed=0, names=NAMES):
    scores = Scores.from_logits(*planted(n, 2, seed, len(names), spread=4), tasks="@tickets")
    scores = scores.with_features(options=[names] * n, question=[f"=text {seed} {row}" for row in range(n)])
    prompts = {"@tickets": PromptFormat("cloze", "{{ question }}", labels=names)}
    return replace(scores, ids=np.array([f"-{row}x" for row in range(n)], object), prompts=prompts)


@pytest.fixture(scope="module")
def calibrator():
    return llmcal.fit(named(1500), method="vector", max_error=0.1, coverage=0.95)


@given(st.lists(st.permutations(range(4)), min_size=1, max_size=6))
def test_a_row_s_answer_does_not_change_with_its_batch_or_the_order_of_its_options(calibrator, orders):
    plain = named(len(orders), seed=1)
    mixed = plain.with_features(
        logprobs=np.take_along_axis(plain.logprobs, np.array(orders), axis=1),
        options=[[NAMES[slot] for slot in order] for order in orders],
    )
    expected, together = calibrator.predict(plain), calibrator.predict(mixed)
    for row in range(len(orders)):
        for found in (together.row(row), calibrator.predict(mixed.take([row])).row(0)):
            wanted = expected.row(row)
            assert (found.text, found.abstain) == (wanted.text, wanted.abstain)
            assert found.confidence == pytest.approx(wanted.confidence)
            assert sorted(found.answer_set) == sorted(wanted.answer_set)


def test_labels_that_differ_only_in_case_are_matched_exactly():
    scores = named(300, names=["m", "M"])
    calibrator = llmcal.fit(scores, method="vector")
    swapped = scores.with_options_at(np.array([1, 0]))
    assert calibrator.predict(swapped).confidence == pytest.approx(calibrator.predict(scores).confidence)


def assert_equal(found, written):
    for name in ("tasks", "ids", "answers", "abstain", "answer_sets"):
        assert getattr(found, name).tolist() == getattr(written, name).tolist(), name
    assert found.confidence == pytest.approx(written.confidence)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_reads_back_and_gives_one_verdict(calibrator, suffix, tmp_path):
    new = named(200, seed=2)
    llmcal.predict(calibrator, new, out=(out := tmp_path / f"answers{suffix}"))
    found = read_answers(next(answer_tables([out])), calibrator)
    assert_equal(found, calibrator.predict(new))
    assert found.questions.tolist() == new.questions.tolist()
    checked, expected = (llmcal.check(calibrator, source)["tests"] for source in (out, new))
    assert [test["value"] for test in checked] == pytest.approx([test["value"] for test in expected])
    with pytest.raises(LlmcalError, match="calibrated twice"):
        llmcal.predict(calibrator, out)


def key_of(folder, rows):
    write_table(folder / "key.csv", [{"id": name, "label": label} for name, label in rows])
    return folder / "key.csv"


def logged(path, calibrator, scores, with_text=False):
    log, answers = Log(path, with_text), calibrator.predict(scores)
    for row, question in enumerate(questions_of(scores)):
        log.append([log.entry("tickets", calibrator, answers.take(np.array([row])), question)])
    return path


def test_the_log_reads_back_with_its_abstentions(calibrator, tmp_path):
    new = named(100, seed=3)
    (table,) = answer_tables([logged(tmp_path / "log.jsonl", calibrator, new)])
    assert_equal(found := read_answers(table, calibrator), calibrator.predict(new))
    assert 0 < found.abstain.sum() < 100 and "=text" not in (tmp_path / "log.jsonl").read_text()


def test_rotated_logs_read_in_parts_give_what_one_gives(calibrator, tmp_path, monkeypatch):
    new = named(300, seed=4)
    rows = [(new.ids[row], NAMES[new.labels[row]]) for row in range(0, 300, 2)]
    key = key_of(tmp_path, rows)
    lines = logged(tmp_path / "whole.jsonl", calibrator, new).read_bytes().splitlines(keepends=True)
    expected = llmcal.check(calibrator, tmp_path / "whole.jsonl", answer_key=key)
    parts = {
        "a.jsonl": b"",
        "a.jsonl.1": b"".join(lines[:120]),
        "a.jsonl.2.gz": gzip.compress(b"".join(lines[120:])),
    }
    for name, content in parts.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.setattr(answer_files, "LINES_AT_ONCE", 50)
    found = llmcal.check(calibrator, [tmp_path / name for name in parts], answer_key=key)
    assert (found["n"], found["labelled"], found["drift"]) == (300, 150, expected["drift"])
    assert [test["value"] for test in found["tests"]] == pytest.approx(
        [t["value"] for t in expected["tests"]]
    )
    with pytest.raises(LlmcalError, match="each of them once"):
        llmcal.check(calibrator, [tmp_path / "a.jsonl.1"] * 2)


def test_copies_are_no_new_evidence_but_a_log_is_traffic(calibrator, tmp_path):
    once = named(60, seed=5)
    copies = once.take(np.arange(60).repeat(10))
    sizes = [test["n"] for test in llmcal.check(calibrator, once)["tests"]]
    llmcal.predict(calibrator, replace(copies, ids=np.arange(600)), out=tmp_path / "by_text.csv")
    for source in (copies, tmp_path / "by_text.csv"):
        found = llmcal.check(calibrator, source)
        assert [test["n"] for test in found["tests"]] == sizes and found["verdict"] == "too few to tell"
    traffic = replace(copies, ids=np.arange(600))
    key = key_of(tmp_path, enumerate(NAMES[slot] for slot in copies.labels))
    found = llmcal.check(
        calibrator, logged(tmp_path / "log.jsonl", calibrator, traffic, True), answer_key=key
    )
    assert [test["n"] for test in found["tests"]] == [10 * size for size in sizes]


def test_the_shared_labels_that_start_like_formulas(shared, tmp_path):
    source = shared / "inputs/predictions/at_labels.csv"
    calibrator = llmcal.fit(source, max_error=0.3)
    expected = llmcal.check(calibrator, source, force=True)
    for suffix in (".csv", ".tsv", ".xlsx", ".jsonl"):
        llmcal.predict(calibrator, source, out=tmp_path / f"answers{suffix}")
        found = llmcal.check(calibrator, tmp_path / f"answers{suffix}", force=True)
        assert (found["verdict"], found["tests"][0]) == (expected["verdict"], expected["tests"][0])
    assert expected["verdict"] != "broken"


def test_a_column_of_the_model_s_own_answers_is_never_taken_for_labels(tmp_path):
    rng = np.random.default_rng(0)
    calibrator = llmcal.fit(Scores.from_confidence(rng.random(200), rng.random(200) < 0.5), method="platt")
    source = write_csv(
        tmp_path / "new.csv", [["answer", "confidence"], *(["yes", p] for p in rng.random(50))]
    )
    assert llmcal.check(calibrator, source)["labelled"] == 0


@pytest.mark.parametrize("header", ["answer_text", "Options", "answered_by", "label_skipped", "first_part"])
def test_a_copied_column_is_never_read_as_one_of_predict_s_own(header, tmp_path):
    def table(name, seed):
        logits, labels = planted(400, 2, seed, options=2, spread=4)
        rows = [[*scores, ["cat", "dog"][label], "yes"] for scores, label in zip(logits, labels, strict=True)]
        return write_csv(tmp_path / name, [["logit_cat", "logit_dog", "label", header], *rows])

    calibrator, new = llmcal.fit(table("old.csv", 0), max_error=0.1), table("new.csv", 1)
    rows = llmcal.predict(calibrator, new, out=tmp_path / "answers.csv")
    found, expected = (llmcal.check(calibrator, one)["tests"][0] for one in (tmp_path / "answers.csv", new))
    assert found == expected and rows[0][f"input_{header}"] == "yes"


def test_the_first_line_says_when_a_promise_holds_on_far_fewer_answers(calibrator):
    logits, labels = planted(6000, 2, 6, spread=1.5)
    vague = named(6000, 6).with_features(logprobs=logits, label=labels)
    found = llmcal.check(calibrator, vague, margin=0.1)
    before, now = calibrator.fits[0].seen.abstained, calibrator.predict(vague).abstain.mean()
    assert f"abstention went from {before:.0%} to {now:.0%}" in str(found).partition("\n")[0]


@pytest.mark.parametrize(
    ("call", "notice"),
    [
        (lambda c, folder: llmcal.fit(named(100), delta=0.05), "delta.* no effect without .*max.error"),
        (
            lambda c, folder: llmcal.check(c, folder / "a.csv", dtype="float16", force=True),
            "dtype.* no effect on answers",
        ),
        (
            lambda c, folder: llmcal.load_scores(folder / "t.csv", correct_column="nope"),
            "correct_column= has no",
        ),
        (
            lambda c, folder: llmcal.preview("starter", retries=4),
            "retries= has no effect without base_url=",
        ),
        (lambda c, folder: llmcal.preview("starter", chat_args={"a": 1}), "chat_args= has no effect"),
    ],
)
@allowing("fitted the calibrator")
def test_a_flag_without_effect_gets_a_notice(calibrator, tmp_path, call, notice):
    llmcal.predict(calibrator, named(50), out=tmp_path / "a.csv")
    write_csv(tmp_path / "t.csv", [["logit_a", "logit_b", "label"], [1, 2, "a"]])
    with pytest.warns(LlmcalWarning, match=notice):
        call(calibrator, tmp_path)


def test_a_misspelt_keyword_gets_the_nearest_name(calibrator):
    with pytest.raises(LlmcalError, match=r"margn \(did you mean margin"):
        llmcal.check(calibrator, named(50), margn=0.1)


def test_bare_logits_go_by_the_names_of_their_options(calibrator):
    logits, order = np.array([2.0, 0.5, -1.0, 0.0]), [2, 0, 3, 1]
    found = calibrator.predict_proba(logits[order], options=[NAMES[slot] for slot in order])
    assert found == pytest.approx(calibrator.predict_proba(logits)[order])
    assert found != pytest.approx(calibrator.predict_proba(logits[order]))


def test_a_key_may_name_a_logged_answer_by_its_client_s_id(calibrator, tmp_path):
    scores, log = named(60, 8), Log(tmp_path / "log.jsonl", with_text=False)
    answers, questions = calibrator.predict(scores), list(questions_of(scores))

    def logged(row, ticket):
        log.append([log.entry("c", calibrator, answers.take(np.array([row])), questions[row], ticket)])

    def checked(names):
        rows = [
            {"id": name, "label": NAMES[label]} for name, label in zip(names, scores.labels, strict=False)
        ]
        key = write_lines(tmp_path / "key.jsonl", rows)
        return llmcal.check(calibrator, log.path, answer_key=key)

    for row in range(60):
        logged(row, f"T{row}" if row < 40 else None)
    mixed = [*(f"T{row}" for row in range(30)), *scores.ids[30:50]]
    assert checked(mixed) == checked(scores.ids[:50]) and checked(mixed)["labelled"] == 50
    logged(3, "T3")  # a retry
    assert checked(mixed)["tests"][-1]["n"] == 50
    logged(59, "T4")
    with pytest.raises(
        LlmcalError, match="log.jsonl, line 62: the client's id T4 was given to different questions"
    ):
        checked(mixed)


def test_options_in_another_order_are_no_drift(calibrator):
    scores = named(1000, 9)
    scores = scores.take(scores.logprobs.argmax(axis=1) != 0)
    turned = scores.with_features(
        logprobs=scores.logprobs[:, ::-1], options=[NAMES[::-1]] * len(scores), label=3 - scores.labels
    )
    first, second = (llmcal.check(calibrator, one)["drift"][1] for one in (scores, turned))
    assert first == second and (first["part"], first["drifted"]) == (NAMES[0], True)


def test_a_label_that_is_always_the_model_s_answer_checks_nothing(tmp_path):
    calibrator = llmcal.fit(Scores.from_logits(*planted(900, 2, 0, options=2, spread=4)), max_error=0.2)
    logits, _ = planted(400, 2, 1, options=2, spread=4)
    rows = [[*scores, scores.argmax()] for scores in logits]
    new = write_csv(tmp_path / "new.csv", [["logit_0", "logit_1", "label"], *rows])
    llmcal.predict(calibrator, new, out=tmp_path / "answers.csv")
    for source in (new, tmp_path / "answers.csv"):
        with pytest.raises(llmcal.LlmcalError, match="the model's answer in all 400 rows"):
            llmcal.check(calibrator, source)
        assert llmcal.check(calibrator, source, label_column="label")["labelled"] == 400
        assert llmcal.check(calibrator, source, prediction_column="label")["labelled"] == 0


def test_the_column_that_held_the_model_s_answers_at_the_fit_is_no_label_later(tmp_path):
    rng = np.random.default_rng(0)
    rows = [["cat", p, "cat" if rng.random() < p else "dog"] for p in rng.uniform(0.9, 1, 400)]
    rows += [["dog", 0.95, "dog"]] * 20
    old = write_csv(tmp_path / "old.csv", [["label", "confidence", "true_label"], *rows])
    new = write_csv(tmp_path / "new.csv", [["label", "confidence"], *([row[0], 0.999] for row in rows[:60])])
    assert llmcal.check(llmcal.fit(old, max_error=0.2), new)["labelled"] == 0


def test_a_calibrator_s_own_answers_keep_the_rows_that_were_skipped(calibrator):
    skipped = np.arange(50) % 10 == 0
    new = named(50, seed=7).without_labels(skipped).with_features(skipped=skipped)
    assert calibrator.predict(new).to_frame()["label_skipped"].tolist() == skipped.tolist()
