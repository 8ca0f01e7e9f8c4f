"""Is this the same model, asked the same way?"""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError, LlmcalWarning, Scores
from tests.helpers import CHAT_TEMPLATE, RANDOM_MODEL, STARTER, save_tiny, tiny_model

pytestmark = RANDOM_MODEL


def fitted(folder, **options):
    return llmcal.fit(llmcal.score(folder, "starter", limit=8, **options))


@pytest.mark.parametrize(
    ("first", "second"), [("bfloat16", "float32"), ("float32", "float16"), ("float16", "bfloat16")]
)
def test_the_same_weights_pass_in_another_dtype_and_other_weights_do_not(tmp_path, first, second):
    calibrator = fitted(folder := save_tiny(tmp_path), dtype=first)
    assert llmcal.Predictor(calibrator, dtype=second).adapter.dtype == second
    tiny_model(seed=1).save_pretrained(folder)
    with pytest.raises(LlmcalError, match="belongs to"):
        llmcal.Predictor(calibrator, dtype=second)


def test_a_file_without_fingerprints_warns_that_it_cannot_tell(tiny_folder):
    calibrator = fitted(tiny_folder, dtype="bfloat16")
    older = replace(calibrator, run=replace(calibrator.run, fingerprints={}))
    with pytest.warns(LlmcalWarning, match="cannot show whether they have changed"):
        llmcal.Predictor(older, dtype="float32")


def test_a_changed_chat_template_matters_only_in_a_chat(tmp_path):
    chatting, plain = (fitted(save_tiny(tmp_path), chat=chat) for chat in (True, False))
    save_tiny(tmp_path, chat_template="Be brief. " + CHAT_TEMPLATE)
    llmcal.Predictor(plain)
    with pytest.raises(LlmcalError, match="chat template has changed"):
        llmcal.Predictor(chatting)


def test_a_chat_calibrator_from_the_wrong_place_is_told_so(tmp_path):
    thinking = CHAT_TEMPLATE.replace("[assistant]\n{% endif %}", "[assistant]\n<think>{% endif %}")
    calibrator = fitted(save_tiny(tmp_path, chat_template=thinking), chat=True)
    settings = {"setup": calibrator.run.settings["setup"]}  # all that version 1 kept
    with pytest.raises(LlmcalError, match="another place in the model's reply"):
        llmcal.Predictor(replace(calibrator, run=replace(calibrator.run, settings=settings)))


def test_a_relative_or_moved_folder_keeps_the_dtype_and_the_length(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_folder, "model")
    calibrator = fitted("model", dtype="bfloat16", max_length=99)
    for name in ("./model", shutil.copytree("model", "moved")):
        adapter = llmcal.Predictor(calibrator, name).adapter
        assert (adapter.dtype, adapter.encoder.max_length) == ("bfloat16", 99)


def test_other_shots_or_orders_are_another_prompt(tiny_folder):
    calibrator = fitted(tiny_folder, style="letter")
    for change in ({"shots": 1}, {"orders": 2}):
        with pytest.raises(LlmcalError, match="another prompt format"):
            calibrator.predict(llmcal.score(tiny_folder, "starter", limit=2, style="letter", **change))
    assert llmcal.Predictor(calibrator).ask(STARTER[0]["question"], STARTER[0]["choices"]).confidence > 0


def test_a_calibrator_of_confidence_takes_two_columns_and_not_four():
    scores = Scores.from_confidence(np.linspace(0.3, 0.9, 40), np.arange(40) % 3 > 0)
    calibrator = llmcal.fit(scores, method="platt")
    assert calibrator.predict_proba(np.log([0.3, 0.7]))[0] == pytest.approx(
        calibrator.predict(scores).confidence[0]
    )
    with pytest.raises(LlmcalError, match="two columns"):
        calibrator.predict_proba([1, 2, 3, 4])


@pytest.mark.parametrize("shots", [0, 2])
def test_a_prompt_that_has_been_used_is_still_the_same_prompt(tiny_folder, tmp_path, shots):
    scores = llmcal.score(tiny_folder, "starter", limit=8, shots=shots, out=tmp_path)
    calibrator, stored = llmcal.fit(scores), llmcal.load_scores(tmp_path)
    llmcal.Predictor(calibrator).ask("Which?", ["this", "that"])
    assert calibrator.predict(stored).confidence == pytest.approx(
        llmcal.fit(stored).predict(scores).confidence
    )
