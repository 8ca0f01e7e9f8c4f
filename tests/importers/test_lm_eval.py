import json

import numpy as np
import pytest

import llmcal
from llmcal import LlmcalError


def row(number=0, logprobs=(-1.0, -2.0), **changes):
    return {
        "doc_id": number,
        "doc": {},
        "target": "0",
        "arguments": {
            f"gen_args_{i}": {"arg_0": f"Q{number}", "arg_1": f" option {i}"} for i in range(len(logprobs))
        },
        "filtered_resps": [[str(value), "False"] for value in logprobs],
        "acc": 1.0,
    } | changes


def load(tmp_path, *rows, array=False):
    path = tmp_path / "samples_quiz_2025-01-01T00-00-00.jsonl"
    path.write_text(json.dumps(rows) if array else "\n".join(map(json.dumps, rows)))
    return llmcal.load_scores(path)


def test_every_shared_log_has_its_own_accuracy_and_only_broken_ones_warn(shared):
    logs = sorted((shared / "lm-eval/logs").glob("*/samples_*"))
    assert len(logs) == 11
    for log in logs:
        found = llmcal.evaluate(llmcal.load_scores(log))["pooled"]
        assert found["accuracy"] == pytest.approx(np.mean([json.loads(line)["acc"] for line in log.open()]))
        broken = "broken" in log.parent.name
        assert ["no probability mass" in warning for warning in found["warnings"]] == [True] * broken, log
    assert len(llmcal.load_scores(shared / "lm-eval/logs/smollm2-135m")) == 9 * 20


@pytest.mark.parametrize("array", [False, True])
def test_targets_repeats_and_mutual_information(tmp_path, array):
    both = row(2, (-1.0, -2.0, -9.0, -8.0), acc_mutual_info=1.0)
    scores = load(tmp_path, row(1, target="B", acc=0.0), row(0), both, row(0), array=array)
    assert (scores.labels.tolist(), scores.logprobs.tolist()) == ([0, 1, 0], [[-1, -2]] * 3)
    assert list(scores.provenance) == ["quiz"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"acc": 0.0}, "does not agree with its own acc"),
        ({"acc": 0.4}, "several right answers"),
        ({"filtered_resps": ["The answer is 4"]}, "generation"),
        ({"logprobs": (np.nan, -1)}, "NaN"),
    ],
)
def test_logs_that_cannot_be_used_say_why(tmp_path, changes, message):
    with pytest.raises(LlmcalError, match=message):
        load(tmp_path, row(**changes))


def test_letters_with_little_mass_name_the_likely_causes(tmp_path):
    letters = {f"gen_args_{i}": {"arg_0": "Q", "arg_1": f" {letter}"} for i, letter in enumerate("AB")}
    (warning,) = llmcal.evaluate(load(tmp_path, row(0, (-7, -8), arguments=letters)))["pooled"]["warnings"]
    assert "thinking tag" in warning
    assert llmcal.evaluate(load(tmp_path, row(0, (-17, -18))))["pooled"]["warnings"] == []
