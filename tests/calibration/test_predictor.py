import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError
from tests.helpers import STARTER, read_csv, tiny_model, tiny_tokenizer, write_csv

LABELS = ["card", "card lost", "=refund please"]


def test_a_service_gets_what_the_batch_got(tiny_folder, tmp_path):
    scores = llmcal.score(tiny_folder, "starter", limit=40, shots=2)
    (calibrator := llmcal.fit(scores, coverage=0.8)).save(tmp_path / "c.json")
    predictor, batch = llmcal.Predictor(tmp_path / "c.json"), calibrator.predict(scores)
    for row in (3, 0):
        answer = predictor.ask(STARTER[row]["question"], STARTER[row]["choices"])
        np.testing.assert_allclose(answer.probabilities, batch.probabilities[row], atol=1e-4)
        assert answer.text == STARTER[row]["choices"][batch.answers[row]]
        assert answer.text in answer.answer_set
    with pytest.raises(LlmcalError, match="--force"):
        llmcal.Predictor(calibrator, tiny_model(seed=1), tokenizer=tiny_tokenizer())


@pytest.mark.parametrize(
    ("labels", "style"), [(LABELS, "cloze"), (LABELS, "letter"), ([f"t{i}" for i in range(100)], "cloze")]
)
def test_classification_through_score_fit_and_predict(tiny_folder, tmp_path, cli, labels, style):
    texts = [row["question"] for row in STARTER[:40]]
    known = write_csv(
        tmp_path / "known.csv", [["text", "label"], *([t, labels[i % 3]] for i, t in enumerate(texts))]
    )
    new = write_csv(
        tmp_path / "new.csv",
        [["Ticket", "Text", "Answer"], *([f"0{i}", texts[i], "?"] for i in range(39, -1, -1))],
    )
    flags = "--labels", ",".join(labels), "--instruction", "Sort it.", "--style", style
    cli("score", "--model", tiny_folder, "--task", known, *flags, "--out", tmp_path / "run")
    cli(
        "fit",
        tmp_path / "run",
        "--cost-wrong",
        5,
        "--cost-abstain",
        1,
        "--out",
        calibrator := tmp_path / "c.json",
    )
    cli("predict", "--calibrator", calibrator, tmp_path / "run", "--out", tmp_path / "stored.csv")
    cli("predict", "--calibrator", calibrator, new, "--model", tiny_folder, "--out", tmp_path / "asked.csv")
    stored, asked = read_csv(tmp_path / "stored.csv"), read_csv(tmp_path / "asked.csv")[::-1]
    assert [row["question"] for row in asked] == texts
    assert (asked[7]["Ticket"], asked[7]["input_Answer"]) == ("07", "?")
    for first, second in zip(stored, asked, strict=True):
        assert (first["answer"], first["abstain"]) == (second["answer"], second["abstain"])
        assert float(first[f"prob_{labels[1]}"]) == pytest.approx(
            float(second[f"prob_{labels[1]}"]), abs=1e-4
        )
    predictor = llmcal.Predictor(calibrator)
    assert predictor.ask(texts[0]).confidence == pytest.approx(float(stored[0]["confidence"]), abs=1e-4)
    for question, options in [
        (texts[0], "a, b"),
        (texts[0], ["other", "labels"]),
        ("", None),
        (float("nan"), None),
    ]:
        with pytest.raises(LlmcalError):
            predictor.ask(question, options)
    with pytest.raises(LlmcalError, match="labels, not 2"):
        predictor.calibrator.predict_proba([1, 2])
    assert (
        "add --model"
        in cli("predict", "--calibrator", calibrator, new, "--out", tmp_path / "x.csv", status=1).err
    )
