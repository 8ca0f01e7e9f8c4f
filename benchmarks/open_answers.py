"""Greedy short answers beside lm-evaluation-harness's: the text, the grading and the time."""

from contextlib import chdir
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lm_eval
from common import DATA_DIR, SMOL, in_turns, processor, show, start
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from workloads import first_questions, score

from llmcal.adapters.hf.loading import open_local

UPSTREAM = {"triviaqa": "triviaqa/default.yaml", "nq_open": "nq_open/nq_open.yaml"}
BATCH_SIZES = (4, 16, 50)


def harness_samples(peer: HFLM, name: str, limit: int) -> list[dict[str, Any]]:
    """By its own task's file, less the split that the local copy lacks."""
    folder = Path(find_spec("lm_eval").origin).parent / "tasks"
    Path("local.yaml").write_text(f"include: {folder / UPSTREAM[name]}\ntask: local\ntraining_split: null\n")
    manager = TaskManager(include_path=".", include_defaults=False)
    found = lm_eval.simple_evaluate(
        peer, tasks=["local"], limit=limit, task_manager=manager, bootstrap_iters=0
    )
    return sorted(found["samples"]["local"], key=lambda sample: sample["doc_id"])


def generate(peer: HFLM, samples: list[dict[str, Any]], batch_size: int) -> None:
    peer.batch_size_per_gpu = batch_size
    asked = [Instance("generate_until", {}, tuple(sample["arguments"][0]), 0) for sample in samples]
    peer.generate_until(asked, disable_tqdm=True)


if __name__ == "__main__":
    arguments, rows = start(__doc__, model=SMOL, limit=50, repeats=1), []
    adapter = open_local(arguments.model, device="cpu")
    peer = HFLM(pretrained=arguments.model, dtype="float32", device="cpu", batch_size=4)
    with TemporaryDirectory() as scratch:
        # The harness finds a data set's copy under the current folder.
        for owner in Path(DATA_DIR).resolve().iterdir():
            Path(scratch, owner.name).symlink_to(owner)
        with chdir(scratch):
            samples = {name: harness_samples(peer, name, arguments.limit) for name in UPSTREAM}
    for name, theirs in samples.items():
        jobs = {"llmcal": partial(score, adapter, first_questions(name, arguments.limit))}
        jobs |= {f"batch {size}": partial(generate, peer, theirs, size) for size in BATCH_SIZES}
        seconds, results = in_turns(jobs, arguments.repeats)
        ours, our_seconds = results["llmcal"].features, seconds.pop("llmcal")
        same = [
            row
            for row, sample in enumerate(theirs)
            if sample["filtered_resps"][0].strip() == ours["answer"][row]
        ]
        graded_alike = sum(theirs[row]["exact_match"] == ours["correct"][row] for row in same)
        best = min(seconds, key=seconds.__getitem__)
        rows.append(
            [
                name,
                len(same),
                graded_alike,
                ours["correct"].sum(),
                f"{our_seconds:.1f}",
                f"{seconds[best]:.1f} ({best})",
            ]
        )
    show(
        f"{arguments.limit} questions, 0-shot; {processor()}",
        ["task", "same answer", "of those, graded alike", "right", "llmcal s", "lm-eval s"],
        rows,
    )
