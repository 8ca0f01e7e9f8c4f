"""llmcal in a notebook, and in the user's own code."""

from types import SimpleNamespace

import matplotlib.figure
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from nbclient import NotebookClient
from openai.types.chat.chat_completion_token_logprob import TopLogprob
from scipy.special import softmax

import llmcal
from llmcal import LlmcalError, Scores
from llmcal.report.plots import _merged
from tests.helpers import ROOT, ROUGH_FIT, SMOL, allowing, planted, planted_scores, with_states

pytestmark = ROUGH_FIT
HOSTILE = "<script>alert(1)</script>"


def test_the_notebook_runs_in_a_real_kernel_and_is_stored_without_outputs(tiny_folder, tmp_path):
    text = (ROOT / "examples/tour.ipynb").read_text().replace(SMOL, tiny_folder)
    notebook = nbformat.reads(text, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [cell.outputs[-1].data for cell in cells]
    assert "<img" in shown[1]["text/html"] and "image/png" in shown[-1]
    assert all(len(data["text/plain"]) < 1000 for data in shown)
    printed = "".join(
        output.text for cell in cells for output in cell.outputs if output.get("name") == "stderr"
    )
    lines = [line for line in printed.replace("\r", "\n").splitlines() if line.strip() and line[0] != " "]
    assert [
        line
        for line in lines
        if "question/s" not in line and "s/question" not in line and "LlmcalWarning" not in line
    ] == []


@allowing("fitted the calibrator")
def test_results_are_short_and_users_text_stays_text():
    scores = with_states(100, width=500)
    scores = Scores.from_logits(
        scores.logprobs, scores.labels, tasks=HOSTILE, hidden_states=scores.features["hidden_state"]
    )
    calibrator = llmcal.fit(scores, method="probe", per_task=True, reject_unfamiliar=True)
    results = [scores, calibrator, calibrator.predict(scores), llmcal.predict(calibrator, scores)]
    for result in [*results, llmcal.evaluate(scores), llmcal.check(calibrator, scores, force=True)]:
        assert len(repr(result)) < 400 and "<script" not in result._repr_html_()
    assert "&lt;script&gt;" in calibrator._repr_html_() and len(repr(calibrator.fits)) < 1500


def test_frames_come_back_and_read_back():
    logits, labels = planted(60, options=3)
    names = ["ham", "spam", "-"]
    written = [names[label] if row % 9 else None for row, label in enumerate(labels)]
    scores = Scores.from_logits(logits, pd.Series(written), option_names=names)
    assert scores.labels.tolist() == [label if row % 9 else -1 for row, label in enumerate(labels)]
    again = llmcal.load_scores(scores.to_frame())
    assert (again.labels == scores.labels).all() and again.logprobs == pytest.approx(logits)
    calibrator = llmcal.fit(scores.take(scores.labelled))
    frame = calibrator.predict(scores).to_frame()
    assert frame["answer"].tolist() == [names[slot] for slot in logits.argmax(axis=1)]
    assert llmcal.evaluate(scores).to_frame()["n"].tolist() == [53]
    with pytest.raises(LlmcalError, match="rows 0 have labels that are none of the option_names"):
        Scores.from_logits(logits[:1], ["eggs"], option_names=names)


def test_a_figure_draws_on_the_user_s_axes():
    report, figure = llmcal.evaluate(planted_scores(400, 3)), matplotlib.figure.Figure()
    one, *two = figure.subplots(1, 3)
    assert report.figure(ax=one) is figure is report.figure(ax=two)
    assert [len(axes.collections) for axes in figure.axes] == [2, 1, 1]
    assert report.figure()._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(LlmcalError, match="2 panel"):
        report.figure("temperatures", ax=one)


def test_thin_bins_are_drawn_together():
    bins = {
        "count": [4, 13, 9, 30, 240, 4],
        "confidence": [0.4, 0.5, 0.6, 0.7, 0.9, 1],
        "accuracy": [0, 1, 0, 0.5, 1, 0],
    }
    counts, _, accuracy = _merged(bins)
    assert counts.tolist() == [26, 30, 244] and accuracy == pytest.approx([0.5, 0.5, 240 / 244])


def test_predict_proba_takes_tensors_and_top_lists():
    calibrator, logprobs = llmcal.fit(planted_scores(300, 3)), np.log([0.5, 0.25, 0.125, 0.0625])
    expected = softmax(logprobs / calibrator.calibration_temperature)
    top = dict(zip([" A", " B", " C", " D"], logprobs, strict=True)) | {" The": -5.0}
    for given in (
        torch.tensor(logprobs, requires_grad=True),
        top,
        {
            place: SimpleNamespace(decoded_token=token, logprob=value)
            for place, (token, value) in enumerate(top.items())
        },
        [TopLogprob(token=token, logprob=value) for token, value in top.items()],
        [{"token": token, "logprob": value} for token, value in top.items()],
    ):
        assert calibrator.predict_proba(given) == pytest.approx(expected)
    assert calibrator.predict_proba([torch.tensor(logprobs, requires_grad=True)])[0] == pytest.approx(
        expected
    )
    assert calibrator.predict_proba({"yes": -0.1, "no": -3.0}, options=["no", "yes"]).argmax() == 1
    assert len(calibrator.predict_proba(np.zeros(10))) == 10
    with pytest.raises(LlmcalError, match="700"):
        calibrator.predict_proba(np.zeros(700))


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (np.zeros(49_152), "whole vocabulary"),
        ({"**": -0.1}, "no answer"),
        ({"A": 0.9, "B": 0.1}, "no answer"),
        ({7: -1.0}, "token's text"),
    ],
)
def test_what_is_no_distribution_over_the_options_is_refused(given, said):
    calibrator = llmcal.fit(planted_scores(300, 3))
    with pytest.raises(LlmcalError, match=said):
        calibrator.predict_proba(given)
    with pytest.raises(LlmcalError, match="predict_proba"):
        calibrator.predict(np.zeros((1, 4)))
