import shlex

import numpy as np
import pytest

from llmcal import Scores
from tests.helpers import planted


@pytest.fixture
def follow_the_advice(cli, tmp_path, monkeypatch):
    """Reports on two tasks with planted temperatures, and runs the command that the report gives."""
    monkeypatch.chdir(tmp_path)

    def follow(temperatures, spread):
        tasks = [planted(600, t, seed, spread=spread) for seed, t in enumerate(temperatures)]
        logits, labels = map(np.concatenate, zip(*tasks, strict=True))
        Scores.from_logits(logits, labels, tasks=["a"] * 600 + ["b"] * 600).save("my scores.parquet")
        said = cli("report", "my scores.parquet", "--out", "report").out
        command = shlex.split(said.partition("Next: llmcal ")[2].partition("\n")[0])
        cli(*command)
        return command

    return follow


@pytest.mark.parametrize(("temperatures", "per_task"), [((1, 8), True), ((3, 3), False)])
def test_the_next_command_fits_each_task_where_that_is_clearly_better(
    follow_the_advice, temperatures, per_task
):
    command = follow_the_advice(temperatures, spread=0.5)
    assert "--max-error" not in command
    assert ("--per-task" in command) == per_task


def test_the_next_command_keeps_to_the_pooled_rule_whose_share_was_quoted(follow_the_advice):
    command = follow_the_advice((1, 8), spread=4)
    assert "--max-error" in command and "--per-task" not in command
