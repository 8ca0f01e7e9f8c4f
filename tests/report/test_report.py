import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import llmcal
from llmcal import Scores
from llmcal.evaluation.schema import overall
from llmcal.report import canvas, plots
from llmcal.report.summary import summarize
from tests.helpers import allowing, planted, planted_scores, read_csv

NAMES = ["<script>alert(1)</script>", "$x^2$ and $\\bad{$", "=1+1", "../a|b"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    scores = planted_scores(200, 2, tasks=np.repeat(NAMES, 50))
    scores = scores.with_features(question=['<img src=x onerror="alert(2)">'] * 200)
    (report := llmcal.evaluate(scores)).write(folder := tmp_path_factory.mktemp("report"))
    return report, folder


def test_report_json_has_the_promised_shape_and_opens_again(written):
    report, folder = written
    stored = json.loads((folder / "report.json").read_text())
    assert stored["format_version"] == 1
    for entry in (stored["pooled"], *stored["tasks"].values()):
        assert entry["calibration_temperature"] > 1
        assert {"ece", "nll", "brier", "confidence", "auroc"} <= entry["before"].keys() & entry[
            "after"
        ].keys()
    assert str(llmcal.load_report(folder)) == str(report)


def test_names_stay_text_in_the_tables_and_stay_in_the_folder(written):
    report, folder = written
    rows = read_csv(folder / "report.csv")
    assert [row["task"] for row in rows[:4]] == [NAMES[0], NAMES[1], "'=1+1", NAMES[3]]
    assert float(rows[0]["ece_after"]) == report["tasks"][NAMES[0]]["after"]["ece"]
    markdown = (folder / "report.md").read_text()
    assert "\\<script\\>" in markdown and "a\\|b" in markdown
    diagrams = list((folder / "plots").glob("*.reliability.png"))
    assert [Image.open(io.BytesIO(path.read_bytes())).size for path in diagrams] == [(1080, 540)] * 4


@pytest.mark.parametrize("kind", ["reliability", "histogram", "risk_coverage", "temperatures", "transfer"])
def test_figures_show_names_as_text(written, kind, tmp_path):
    figure = written[0].figure(kind, NAMES[1])
    figure.savefig(tmp_path / "figure.svg")
    texts = [t for t in figure.findobj(lambda artist: hasattr(artist, "get_text")) if "x^2" in t.get_text()]
    assert texts and not any(text.get_parse_math() for text in texts)


def test_a_reused_frame_paints_what_a_fresh_figure_would(written):
    (entry,), painter = overall(written[0]), canvas.Painter()
    painter.paint(plots.reliability(replace(entry, task="=1+1"))[0])
    panel = plots.reliability(entry)[0]
    different = (
        np.abs(np.array(painter.paint(panel), int) - np.array(canvas.pixels(canvas.to_figure([panel])))).max(
            axis=2
        )
        > 40
    )
    assert different.mean() < 5e-4


@allowing("different numbers of questions")
def test_runs_stand_side_by_side_and_are_paired_on_shared_questions(tmp_path):
    logits, labels = planted(300)
    noisy = logits + np.random.default_rng(1).normal(0, 3, logits.shape)
    runs = {
        "good": Scores.from_logits(logits, labels),
        "noisy": Scores.from_logits(noisy[:200], labels[:200]),
    }
    report = llmcal.evaluate(runs)
    assert "pooled" not in report
    assert [run["pooled"]["n"] for run in report["runs"].values()] == [300, 200]
    pair = report["paired"]["noisy"]["logits"]
    change = np.mean(noisy[:200].argmax(1) == labels[:200]) - np.mean(logits[:200].argmax(1) == labels[:200])
    assert (pair["n"], pair["accuracy"]["difference"]) == (200, pytest.approx(change))
    assert pair["accuracy"]["interval"][1] < 0
    report.write(tmp_path)
    assert (tmp_path / "plots/noisy/logits.reliability.png").exists()


def test_unrelated_tables_are_not_paired():
    report = llmcal.evaluate({"a": planted_scores(50), "b": planted_scores(50, seed=1)})
    assert "nothing is paired" in str(report)


@pytest.mark.parametrize(
    ("logits", "labels"),
    [([[1, 0]], [0]), ([[0, 0]] * 40, [0, 1] * 20), ([[900, 0]] * 40, [0] * 40), ([[900, 0]] * 40, [1] * 40)],
)
def test_extreme_scores_give_a_finite_report(tmp_path, logits, labels):
    llmcal.evaluate(Scores.from_logits(logits, labels)).write(tmp_path)
    assert "nan" not in (tmp_path / "report.md").read_text()


def test_a_rewritten_report_takes_away_its_earlier_plots_and_no_other_file(tmp_path):
    llmcal.evaluate({name: planted_scores(40, tasks="old") for name in "ab"}).write(tmp_path)
    (tmp_path / "plots/mine.png").write_text("")
    llmcal.evaluate(planted_scores(40, tasks="new")).write(tmp_path, figures="svg")
    left = {path.name for path in (tmp_path / "plots").iterdir()}
    assert {name for name in left if not name.endswith(".svg")} == {"mine.png"}
    assert "new.reliability.svg" in left


def test_the_terminal_opens_with_the_answer_and_fits_100_columns(cli, tmp_path):
    tasks = np.repeat(["a_rather_long_name_of_a_task_" * 2, "short"], 300)
    (scores := planted_scores(600, 2.5, tasks=tasks, spread=4)).save(tmp_path / "scores.parquet")
    printed = str(llmcal.evaluate(tmp_path / "scores.parquet"))
    assert "overconfident" in printed.splitlines()[0]
    assert max(len(line) for line in printed.splitlines() if str(tmp_path) not in line) <= 100
    share, error = re.search(r"automate about (\d+)% with at most (\d+)%", " ".join(printed.split())).groups()
    rule = llmcal.fit(scores, max_error=int(error) / 100).fits[0].abstention
    assert int(share) == round(100 * rule.answered / rule.n)


@pytest.mark.parametrize(
    ("n", "temperature", "said"),
    [(8, 1, "too few to judge"), (400, 1, "no clear gain"), (400, 3, "never saw")],
)
def test_the_summary_claims_no_more_than_the_questions_show(n, temperature, said):
    summary = " ".join(str(llmcal.evaluate(planted_scores(n, temperature))).split())
    assert said in summary
    assert ("llmcal fit" in summary) == (n >= 30)


@pytest.mark.parametrize(("n", "is_trusted"), [(100, False), (8000, True)])
def test_only_many_questions_show_that_confidence_can_be_trusted(n, is_trusted):
    summary = " ".join(str(llmcal.evaluate(planted_scores(n, seed=1))).split())
    assert ("can be trusted" in summary, "cannot rule out" in summary) == (is_trusted, not is_trusted)


def test_an_older_report_on_bare_confidences_still_gives_the_command_that_fits_them():
    logits, labels = planted(300, 3)
    rows = zip(softmax(logits, axis=1).max(axis=1), logits.argmax(axis=1) == labels, strict=True)
    report = llmcal.evaluate([{"confidence": sure, "correct": right} for sure, right in rows])
    for later_key in ("corrected", "recommended", "decisions"):
        del report["pooled"][later_key]
    assert summarize(report).step.command == "llmcal fit SOURCE --out calibrator.json"
