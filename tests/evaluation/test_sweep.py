import shutil
import subprocess

import numpy as np
import pytest
import yaml

import llmcal
from llmcal.adapters.hf import loading
from llmcal.adapters.hf.local import LocalAdapter
from tests.helpers import RANDOM_MODEL, allowing, planted, planted_scores, read_csv

pytestmark = [*RANDOM_MODEL, allowing("the sweep goes on")]


def test_a_sweep_loads_once_goes_past_a_failure_and_resumes(cli, tiny_folder, tmp_path, monkeypatch):
    settings = {
        "model": [tiny_folder, str(tmp_path / "absent")],
        "shots": [0, 1],
        "style": ["letter", "cloze"],
    }
    (config := tmp_path / "sweep.yaml").write_text(
        yaml.safe_dump(settings | {"task": "starter", "limit": 40})
    )
    loads, load = [], loading._load
    monkeypatch.setattr(loading, "_load", lambda *given: loads.append(given) or load(*given))
    report = llmcal.sweep(config, tmp_path / "out", figures="pdf")
    assert (len(loads), len(report["runs"]), len(report["failures"])) == (1, 4, 4)
    rows = [row for row in read_csv(tmp_path / "out/report.csv") if row["task"] == "starter"]
    assert sorted((row["model"], row["shots"]) for row in rows) == [(tiny_folder, shots) for shots in "0011"]
    assert (tmp_path / "out/plots/runs.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "out/report.md").read_text().count(" failed: ") == 4
    (name,) = (name for name in report["runs"] if name.endswith("1-shot_cloze"))
    alone = llmcal.score(tiny_folder, "starter", limit=40, shots=1, style="cloze")
    np.testing.assert_allclose(
        llmcal.load_scores(tmp_path / "out" / name).logprobs, alone.logprobs, atol=1e-4
    )

    monkeypatch.setattr(LocalAdapter, "score", lambda *_: pytest.fail("a question was scored again"))
    assert "absent" in cli("sweep", config, "--out", tmp_path / "out", status=1).out
    again = llmcal.evaluate([tmp_path / "out" / name for name in report["runs"]])
    assert again["ranking"] == report["ranking"]


def test_the_ranking_tells_a_lead_from_noise():
    logits, labels = planted(600)
    noise = np.random.default_rng(1).normal(size=logits.shape)
    sizes = {"poor": 4, "good": 0, "as good": 0.05}
    report = llmcal.evaluate(
        {name: llmcal.Scores.from_logits(logits + size * noise, labels) for name, size in sizes.items()}
    )
    _, second, third = report["ranking"]
    assert (second["within_noise"], third["run"], third["within_noise"]) == (True, "poor", False)
    assert report["paired"]["good"]["logits"]["before"]["ece"]["interval"][1] < 0


def test_a_real_latex_compiles_the_tables(tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex on the PATH")
    tasks = np.repeat(["a_b", "50% & $5", "x^2 {#} ~\\", "[é] 中文"], 40)
    llmcal.evaluate({name: planted_scores(160, 2, tasks=tasks) for name in ("run_1", "run $2")}).write(
        tmp_path
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    assert r"50\% \& \$5" in (tmp_path / "report.tex").read_text()
