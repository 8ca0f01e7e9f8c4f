import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError
from tests.helpers import ROUGH_FIT, write_texts

pytestmark = ROUGH_FIT


def decide(body):
    """Sure of the label that ends the text. It rounds, and lists the labels in an order of its own."""
    (name, question), *_ = body["questions"].items()
    p = {label: 1.0 if body["state"].endswith(label) else 0.0 for label in sorted(question["criteria"])}
    return {"answers": {name: {"type": "choice", "probabilities": p}}}


def test_a_decision_model_from_score_to_ask(server, tmp_path):
    server.answer = decide
    path = write_texts(tmp_path / "t.csv", 12)
    scores = server.score(path, api="systemone", labels="red,green,blue", instruction="Which colour?")
    assert (scores.logprobs.argmax(axis=1) == scores.labels).all()
    assert scores.logprobs.min() == pytest.approx(np.log(0.005))  # a rounded 0 is a bound
    assert scores.features["bounded"].sum() == 24
    assert server.asked[0]["questions"]["answer"]["instructions"] == "Which colour?"
    with pytest.warns(llmcal.LlmcalWarning, match="upper bound"):
        calibrator = llmcal.fit(scores)
    assert llmcal.Predictor(calibrator, base_url=server.url).ask("It is green").text == "green"


def test_what_a_decision_model_cannot_take_is_refused(server):
    with pytest.raises(LlmcalError, match="leave out --shots"):
        server.score(api="systemone", chat=True)
