"""A reading that the rest of the file contradicts is refused, with advice that works."""

from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning
from llmcal.data.tasks import load_tasks
from llmcal.keywords import settled
from llmcal.settings import TaskSettings
from tests.helpers import accuracy_of, allowing, following_advice, planted, read_lines

pytestmark = allowing("the labels come from")


def table(classes=("cat", "dog", "eel"), n=60):
    """Returns columns of probabilities, the true classes, the top ones, and the accuracy."""
    logits, labels = planted(n, options=len(classes))
    scores = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    true, top = np.array(classes)[labels], np.array(classes)[logits.argmax(axis=1)]
    return pd.DataFrame(scores, columns=[f"prob_{name}" for name in classes]), true, top, np.mean(true == top)


def test_each_table_is_described_in_one_line(tmp_path, cli):
    scores, true, top, _ = table(n=8)
    scores.assign(id=range(8), gold=true, pred=top, shop="x").to_csv(path := tmp_path / "p.csv")
    pd.DataFrame({"id": [0], "label": true[:1], "note": "y"}).to_csv(key := tmp_path / "key.csv")
    lines = cli("report", path, "--answer-key", key, "--out", tmp_path / "out").err.splitlines()
    (ours,), (keys,) = ([line for line in lines if line.startswith(file.name)] for file in (path, key))
    for said in ("gold as the truth", "prob_eel as the probabilities", "pred as the prediction", "to shop"):
        assert said in ours
    assert "label as the truth" in keys and "to note" in keys


@pytest.mark.parametrize("name", ["true_label", "sentiment"])
def test_a_label_that_is_the_model_s_answer_is_not_the_truth(name):
    scores, true, top, accuracy = table()
    found, flags = following_advice(llmcal.load_scores, scores.assign(label=top, **{name: true}))
    assert (accuracy_of(found), flags) == (accuracy, {"label_column": name})


def test_a_perfect_label_is_doubted_only_where_the_model_expects_many_errors():
    scores, _, top, _ = table()
    with pytest.raises(LlmcalError, match="label_column"):
        llmcal.load_scores(scores.assign(label=top))
    assert accuracy_of(llmcal.load_scores(scores.assign(label=top), label_column="label")) == 1
    assert accuracy_of(llmcal.load_scores(scores.assign(label=top)[:10])) == 1


@pytest.mark.parametrize("guarantee", [{"max_error": 0.1}, {"agreement": 0.8}])
def test_a_cascade_s_tables_are_held_to_the_same_checks(guarantee):
    scores, _, top, _ = table()
    fallback = scores.assign(id=range(60), label=top)
    for primary in (fallback, fallback.drop(columns="label")):
        with pytest.raises(LlmcalError, match="label is the model's answer"):
            llmcal.fit(primary, fallback=fallback, **guarantee)


def test_a_column_of_another_kind_is_no_rival():
    scores, true, _, accuracy = table()
    frame = scores.assign(label=true, target=[f"Sentence {row}" for row in range(60)], gold=true)
    assert (
        accuracy_of(llmcal.load_scores(frame.assign(y=np.unique(true, return_inverse=True)[1]))) == accuracy
    )


def test_rivals_are_refused_in_questions_and_keys_too():
    scores, true, top, _ = table()
    rows = pd.DataFrame(
        {"id": range(60), "text": [f"t{row}" for row in range(60)], "label": top, "gold": true}
    )
    shown, _ = following_advice(llmcal.preview, rows)
    assert [row["options"][row["label"]] for row in shown] == list(true)
    with pytest.raises(LlmcalError, match="label and gold"):
        llmcal.load_scores(scores.assign(id=range(60)), answer_key=rows)


def test_no_column_is_both_truth_and_prediction():
    frame = pd.DataFrame({"label": ["a", "b"], "confidence": [0.6, 0.7]})
    with pytest.raises(LlmcalError, match="label cannot be both"):
        llmcal.load_scores(frame, label_column="label", prediction_column="label")


def test_a_few_predictions_may_differ_from_the_top_score_but_a_class_may_not():
    scores, true, top, accuracy = table(classes=list("abcdefghijkl"), n=200)
    with pytest.warns(LlmcalWarning, match=r"in 1 of 200 rows \(row 0\)"):
        sampled = ["a" if top[0] != "a" else "b", *top[1:]]
        assert accuracy_of(llmcal.load_scores(scores.assign(label=true, predicted=sampled))) == accuracy
    swapped = scores.rename(columns={"prob_a": "prob_b", "prob_b": "prob_a"})
    with pytest.raises(LlmcalError, match='prediction_column="none"'):
        llmcal.load_scores(swapped.assign(label=true, predicted=top))


def test_a_rare_class_that_never_wins_is_no_sign_of_sorting():
    rows = [{"probs": [1 - row / 100, row / 100], "label": int(row == 30)} for row in range(1, 41)]
    assert accuracy_of(llmcal.load_scores(rows)) == 39 / 40


def test_one_hot_labels_and_a_question_s_options_do_not_name_the_scores():
    rows = [
        {"logits": [2, 0], "label": 0, "label_vector": [1, 0], "choices": ["yes", "no"]},
        {"logits": [2, 1], "label": 1, "label_vector": [0, 1], "choices": ["no", "yes"]},
    ]
    scores = llmcal.load_scores(rows)
    assert (scores.logprobs.tolist(), scores.labels.tolist()) == ([[2, 0], [2, 1]], [0, 1])


def test_a_correct_of_0_and_1_needs_a_flag_unless_the_labels_confirm_it():
    frame = pd.DataFrame({"predicted": [0, 0, 0, 1], "correct": [1, 1, 0, 1], "confidence": 0.7})
    with pytest.raises(LlmcalError, match="correct_column.*label_column"):
        llmcal.load_scores(frame)
    assert accuracy_of(llmcal.load_scores(frame.assign(label=[0, 0, 1, 1]))) == 0.75
    with pytest.raises(LlmcalError, match="correct_column"):
        llmcal.load_scores(frame.assign(label=frame["correct"]))


@pytest.mark.parametrize(
    ("spelling", "accuracy"),
    [("(B)", 1), ("B. twelve", 1), ("", 0.5), ("Answer: B", None), ("A. No, it is B.", None), ("two", None)],
)
def test_a_prediction_in_another_spelling_is_never_counted_as_wrong(spelling, accuracy):
    frame = pd.DataFrame({"gold": ["A", "B"] * 10, "predicted": ["A", spelling] * 10, "confidence": 0.7})
    if accuracy is None:
        with pytest.raises(LlmcalError, match="different ways"):
            llmcal.load_scores(frame)
    else:
        assert accuracy_of(llmcal.load_scores(frame)) == accuracy


def test_a_respelt_letter_is_stored_as_it_was_graded():
    frame = pd.DataFrame({"gold": ["A", "B"], "predicted": ["(A)", "B. twelve"], "confidence": 0.7})
    assert list(llmcal.load_scores(frame).features["answer"]) == ["A", "B"]


def test_a_few_unreadable_confidences_are_set_aside_and_many_are_one_message():
    frame = pd.DataFrame({"confidence": ["high", "174", *["0.8"] * 38], "correct": 1})
    with pytest.warns(LlmcalWarning, match=r"\(row 0, 1\)"):
        assert llmcal.load_scores(frame).answered.tolist() == [False] * 2 + [True] * 38
    with pytest.raises(LlmcalError, match="^table, row 0: .* rows 1, 2, .* and 19 more$"):
        llmcal.load_scores(frame.assign(confidence=[f"level {row}" for row in range(40)]))


def test_discarded_responses_are_no_labels():
    responses = [["up", "down"], ["down"], ["up"]]
    statuses = [["submitted", "discarded"], ["submitted"], ["discarded"]]
    frame = pd.DataFrame(
        {"text": list("abc"), "label.responses": responses, "label.responses.status": statuses}
    )
    shown, _ = following_advice(llmcal.preview, frame)
    assert [row["label"] for row in shown] == [1, 0, None]


def test_two_labels_joined_by_a_hash_are_no_class_of_their_own():
    def labels(*written):
        return llmcal.preview([{"text": f"t{row}", "label": one} for row, one in enumerate(written)])

    with pytest.raises(LlmcalError, match="row 2: it has several labels"):
        labels("billing", "post", "billing#post")
    assert len(labels("C", "C#", "food#price")[0]["options"]) == 3


def test_excel_s_escape_for_a_carriage_return_is_a_line_break(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["question", "A", "B", "answer"], ["One_x000D_\ntwo_x000D_three?", "so", "no", "A"]):
        workbook.active.append(row)
    workbook.save(path := tmp_path / "q.xlsx")
    assert "One\ntwo\nthree?" in llmcal.preview(path)[0]["prompt"]


def test_mmlu_pro_s_rows_with_one_option_are_counted_and_left_out(shared):
    with pytest.warns(LlmcalWarning, match=r"5 question\(s\) have one option"):
        (task,) = load_tasks(["mmlu_pro"], settled(TaskSettings, {"data_dir": shared / "benchmarks"}))
    assert len(task.questions) == 12_032 - 5


# What each shared file gives, after its refusals' advice is followed.
ACCURACIES = dict.fromkeys(("pipeline_label_probs.csv", "text_sorted_columns.csv", "own_names_prob.csv"), 0.8)
ACCURACIES |= dict.fromkeys(("sorted_scores.jsonl", "probs_map.jsonl", "label_score_maps.jsonl"), 0.8)
ACCURACIES |= {"letter_with_text.csv": 0.8}
ACCURACIES |= {"one_stray_confidence.csv": 31 / 39, "suffix_prob.csv": 2 / 3, "yes_first.csv": 5 / 6}
ACCURACIES |= {"conf_suffix.csv": 0.5, "extra_column.csv": 1}
# No flag can mend these. Each message names the fault, or what the file lacks.
TO_MEND = {
    "alternatives.jsonl": "line 8: .*'void'",
    "bad_rows.csv": "line 3",
    "half_emoji.jsonl": "line 2",
    "label_first.csv": "Add a header",
    "windows_1252.csv": "UTF-8",
    "batch.jsonl": "answer_key",
    "batch_shared_prefix.jsonl": "same token",
    "not_probabilities.csv": "line 4",
    "order_new.csv": "answer_key",
    "probs_text_labels.jsonl": "map from label to score",
    "token_logprobs.csv": "tokens",
}


@pytest.mark.filterwarnings("ignore::llmcal.LlmcalWarning")
@pytest.mark.parametrize(
    ("kind", "read"), [("questions", llmcal.preview), ("predictions", llmcal.load_scores)]
)
def test_the_advice_of_each_refusal_works(shared, kind, read):
    paths = [path for path in (shared / "inputs" / kind).iterdir() if not path.stem.endswith("_key")]
    paths = [path for path in paths if path.name != "several_labels.jsonl"]  # its advice is tested below
    assert len(paths) > 40
    for path in paths:
        key = path.with_name(f"{path.stem}_key.csv")
        reader = partial(read, answer_key=key) if key.exists() else read
        if path.name in TO_MEND:
            with pytest.raises(LlmcalError, match=TO_MEND[path.name]) as refusal:
                following_advice(reader, path)
            assert str(refusal.value).count("\n") <= 2
            continue
        result, _ = following_advice(reader, path)
        if path.name in ACCURACIES:
            assert accuracy_of(result) == pytest.approx(ACCURACIES[path.name]), path.name


def test_the_shared_predictions_that_must_not_be_read_as_they_stand(shared):
    folder = shared / "inputs/predictions"
    with pytest.raises(LlmcalError, match="20 of 40 rows"):
        llmcal.load_scores(folder / "swapped_names.csv")
    with pytest.raises(LlmcalError, match="answer_format"):
        llmcal.load_scores(folder / "sorted_scores.jsonl", label_column="gold_id")
    with pytest.warns(LlmcalWarning, match="line 9"):
        llmcal.load_scores(folder / "one_stray_confidence.csv")
    rows = read_lines(folder / "probs_text_labels.jsonl")
    names = ["billing", "returns", "shipping", "technical"]
    as_maps = [row | {"probs": dict(zip(names, row["probs"], strict=True))} for row in rows]
    as_positions = [row | {"label": names.index(row["label"])} for row in rows]
    assert accuracy_of(llmcal.load_scores(as_maps)) == accuracy_of(llmcal.load_scores(as_positions)) == 0.8


def test_rows_without_ids_are_paired_only_if_their_right_answers_agree(shared):
    small, large = (shared / f"inputs/predictions/indexed_{size}.csv" for size in ("small", "large"))
    flags = {"agreement": 0.8, "method": "platt"}
    assert "on 60 questions" in repr(llmcal.fit(small, fallback=large, **flags))
    with pytest.raises(LlmcalError, match="60 of the questions"):
        llmcal.fit(small, fallback=pd.read_csv(large)[::-1], **flags)


def test_the_shared_questions_that_were_misread(shared):
    folder = shared / "inputs/questions"
    shown, _ = following_advice(llmcal.preview, read_lines(folder / "alternatives.jsonl")[:-1])
    assert "A. a ripe pear" in shown[0]["prompt"]
    shown = llmcal.preview(folder / "dotted_references.csv", orders="all")
    assert [row["options"][0] for row in shown] == ["Pears", "Zinc"]
    shown, _ = following_advice(llmcal.preview, folder / "studio_skipped.json")
    assert [row["label"] for row in shown] == [0, 1, 0, 1, None]
    shown, flags = following_advice(llmcal.preview, folder / "worked_answers.jsonl")
    assert flags == {"labels": "A,B"} and not shown.columns["worked_answers"].context_flag
    with pytest.raises(LlmcalError, match="line 3: it has several labels"):
        llmcal.preview(path := folder / "several_labels.jsonl")
    rows = read_lines(path)
    assert len(llmcal.preview([row | {"label": row["label"][0]} for row in rows])) == 5
    asked = [row | {"label": "yes" if "billing" in row["label"] else "no"} for row in rows]
    assert [row["label"] for row in llmcal.preview(asked, labels="yes,no")] == [0, 1, 0, 0, 1]
