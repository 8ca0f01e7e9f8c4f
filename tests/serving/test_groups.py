"""A served model's questions, calibrated by a column that was added after scoring."""

import numpy as np
import pytest

import llmcal
from tests.adapters.served.mock import running
from tests.helpers import RANDOM_MODEL, allowing, read_lines, write_csv
from tests.serving.running import body_of, started

pytestmark = RANDOM_MODEL
COLOURS = ["blue", "green", "red"]


@allowing("repeat another", "different answers", "this server", "No labels")
def test_a_column_reaches_the_fit_the_predictor_and_the_service(tmp_path):
    texts = [f"message {row % 110}" for row in range(120)]  # the last ten are repeats
    file = write_csv(tmp_path / "colour.csv", [["text", "label"], *zip(texts, COLOURS * 40, strict=True)])
    with running() as mock:
        given = mock.score(file, labels=COLOURS, limit=None, out=tmp_path / "run").logprobs.argmax(axis=1)
        # The model is right on nine in ten of the English rows, and guesses on the German ones.
        languages = ["en", "de"] * 60
        labels = [COLOURS[(k + (row % 3 if row % 2 else row % 20 == 0)) % 3] for row, k in enumerate(given)]
        mails = [f"person{row}@example.org" for row in range(120)]
        rows = zip(texts, labels, languages, mails, strict=True)
        write_csv(file, [["text", "label", "language", "mail"], *rows])
        asked = len(mock.asked)
        mock.score(file, labels=COLOURS, limit=None, out=tmp_path / "run")
        assert len(mock.asked) == asked
        assert list(llmcal.load_scores(tmp_path / "run").columns["language"]) == languages

        calibrator = llmcal.fit(tmp_path / "run", by="language", out=tmp_path / "colour.json")
        expected = calibrator.predict(llmcal.load_scores(tmp_path / "run")).confidence
        predicted = llmcal.predict(calibrator, file, base_url=mock.url)
        assert [row["confidence"] for row in predicted] == pytest.approx(expected)
        predictor = llmcal.Predictor(calibrator, base_url=mock.url)
        assert predictor.ask(texts[0], group="en").confidence == pytest.approx(expected[0])
        assert predictor.ask(texts[1], task="de").confidence == pytest.approx(expected[1])
        assert not np.isclose(predictor.ask(texts[0]).confidence, expected[0])
        (english,) = predictor.ask_many([{"question": texts[0], "group": "en"}])
        assert english.confidence == pytest.approx(expected[0])
        with pytest.raises(llmcal.LlmcalError, match="takes no language"):
            predictor.ask_many([{"question": texts[0], "language": "en"}])

        log = tmp_path / "answers.jsonl"
        with started([tmp_path / "colour.json"], "--base-url", mock.url, "--log", log) as service:
            questions = [{"question": texts[0], "group": "en"}, {"question": texts[1], "group": "de"}]
            service.client.post("/v1/predict", json=body_of(questions))
    assert [line["slice"] for line in read_lines(log)] == ["en", "de"]
    assert [line["confidence"] for line in read_lines(log)] == pytest.approx(expected[:2])
    assert llmcal.check(calibrator, log)["n"] == 2
