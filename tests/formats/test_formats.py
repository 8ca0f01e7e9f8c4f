"""Files that a release wrote must open in every later one. Never change those in the version folders."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

import llmcal
from llmcal import LlmcalError
from llmcal.scoring.config import run_config
from tests.helpers import RANDOM_MODEL, SMOL, STARTER

pytestmark = RANDOM_MODEL

V1 = Path(__file__).parent / "v1"


def test_scores_open_whole(tmp_path):
    scores = llmcal.load_scores(V1 / "starter.parquet")
    assert scores.questions.tolist() == [row["question"] for row in STARTER[:60]]
    assert scores.provenance["starter"].model == SMOL
    scores.save(tmp_path / "again.parquet")
    stored, again = (
        pq.read_table(path).to_pydict() for path in (V1 / "starter.parquet", tmp_path / "again.parquet")
    )
    assert stored.items() <= again.items()


def test_a_stored_run_goes_on(tmp_path):
    (tmp_path / "starter.parquet").write_bytes((V1 / "starter.parquet").read_bytes())
    scores = llmcal.score(config=V1 / "config.yaml", limit=61, out=tmp_path, device="cpu")
    assert (scores.logprobs[:60] == llmcal.load_scores(V1 / "starter.parquet").logprobs).all()


def test_the_calibrator_predicts_as_it_did():
    fit = json.loads((V1 / "calibrator.json").read_text())["pooled"]
    scores = llmcal.load_scores(V1 / "starter.parquet")
    result = llmcal.load_calibrator(V1 / "calibrator.json").predict(scores)
    expected = softmax(scores.logprobs / fit["parameters"]["calibration_temperature"], axis=1)
    np.testing.assert_allclose(result.probabilities, expected)
    assert (result.abstain == (expected.max(axis=1).round(12) < fit["abstention"]["threshold"])).all()
    assert result.answer_sets[expected >= fit["conformal"]["threshold"]].all()


def test_the_report_opens_and_renders(tmp_path):
    report = llmcal.load_report(V1 / "report.json")
    assert report == json.loads((V1 / "report.json").read_text())
    report.write(tmp_path)
    assert f"{report['pooled']['accuracy']:.3f}" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("calibrator.json", llmcal.load_calibrator),
        ("report.json", llmcal.load_report),
        ("config.yaml", lambda path: run_config(path, {})),
        ("starter.parquet", llmcal.load_scores),
    ],
)
def test_a_file_from_a_newer_version_says_so(tmp_path, name, load):
    def newer(text):
        return text.replace(b'format_version": 1', b'format_version": 99').replace(
            b"version: 1", b"version: 99"
        )

    if name.endswith(".parquet"):
        table = pq.read_table(V1 / name)
        pq.write_table(
            table.replace_schema_metadata({"llmcal": newer(table.schema.metadata[b"llmcal"])}),
            tmp_path / name,
        )
    else:
        (tmp_path / name).write_bytes(newer((V1 / name).read_bytes()))
    with pytest.raises(LlmcalError, match="version 99, from a newer llmcal"):
        load(tmp_path / name)
