"""A probe's speed: `predict`, one request to the service, and the report. `--old FOLDER` runs another llmcal
beside this one. Each version fits its own probe on the same scores, which are kept in --out.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import service
from common import INSTRUCTIONS, SHARED, SMOL, in_turns, processor, show, start

import llmcal

SETS = {"banking20": ("banking20_fit", "banking20_test", None), "banking77": ("banking77", "banking77", 600)}
PER_TURN = 100
SCORE = """import json, sys, llmcal
llmcal.score(*sys.argv[1:3], **json.loads(sys.argv[3]))"""
PREDICT = """import json, sys, time, llmcal, transformers as hf
model = hf.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
tokenizer = hf.AutoTokenizer.from_pretrained(sys.argv[1])
llmcal.Predictor(sys.argv[2], model, tokenizer=tokenizer).ask("Warm up")
began = time.perf_counter()
rows = llmcal.predict(sys.argv[2], sys.argv[3], model=model, tokenizer=tokenizer)
print(json.dumps([time.perf_counter() - began, [row["answer"] for row in rows]]))"""
SIMULATE = """import sys, numpy as np, llmcal
n, rng = int(sys.argv[1]), np.random.default_rng(0)
labels, centres = rng.integers(77, size=n), rng.normal(0, 0.1, (77, 5760)).astype("float32")
states = (centres[labels] + rng.standard_normal((n, 5760), "float32")).astype("float16")
scores = llmcal.Scores.from_logits(rng.normal(size=(n, 77)) + np.eye(77)[labels], labels)
scores.with_features(hidden_state=states).save(sys.argv[2])"""


def python(version: str, *arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=versions[version], check=True, capture_output=True, text=True).stdout


def prepared(name: str) -> tuple[dict[str, Path], list[list[str]]]:
    """Each version's calibrator, and the texts and labels of rows that it was not fitted on."""
    (fitting, test, subset), calibrators = SETS[name], {}
    run = Path(arguments.out, fitting).resolve()
    if not (run / f"{fitting}.parquet").exists():
        settings = {"instruction": INSTRUCTIONS["banking20"], "hidden_states": True, "subset": subset}
        file = (SHARED / f"labelled/{fitting}.csv").resolve()
        python(oldest, "-c", SCORE, SMOL, file, json.dumps(settings | {"out": str(run)}))
    for version in versions:
        calibrators[version] = out = scratch / f"{name}_{version}.json"
        python(version, "-m", "llmcal", "fit", run, "--method", "probe", "--out", out)
    seen = set(llmcal.load_scores(run).questions)
    with (SHARED / f"labelled/{test}.csv").open(encoding="utf-8", newline="") as file:
        rows = [row[:2] for row in list(csv.reader(file))[1:] if row[0].strip() not in seen]
    return calibrators, [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]


def answering() -> None:
    table = []
    for name in SETS:
        calibrators, rows = prepared(name)
        seconds, right = ({version: [] for version in versions} for _ in range(2))
        for turn in range(arguments.turns):
            part = rows[turn * PER_TURN : (turn + 1) * PER_TURN]
            with (scratch / "new.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([["text"], *([text] for text, _ in part)])
            for version, calibrator in calibrators.items():
                taken, answers = json.loads(python(version, "-c", PREDICT, SMOL, calibrator, file.name))
                seconds[version].append(taken)
                right[version] += [answer == label for answer, (_, label) in zip(answers, part, strict=True)]
        for version, calibrator in calibrators.items():
            with service.serving(version, calibrator) as (port, _):
                waits = [reply.seconds for reply in service.load(port, [text for text, _ in rows[:30]], 1)]
            rate, accuracy = PER_TURN / median(seconds[version]), np.mean(right[version])
            table.append([name, version, f"{rate:.1f}", f"{accuracy:.3f}", f"{1000 * median(waits):.0f}"])
    show(processor(), ["", "version", "questions a second", "accuracy", "ms for one request"], table)


def reports() -> None:
    jobs = {}
    for n in (3000, 30_000):
        python(oldest, "-c", SIMULATE, n, file := scratch / f"{n}.parquet")
        for version in versions if n == 3000 else ["now"]:
            command = ["-m", "llmcal", "report", file, "--out", scratch / "report"]
            jobs[f"{version}, {n:,} rows"] = partial(python, version, *command)
    seconds, _ = in_turns(jobs, 1)
    rows = [[name, f"{taken:.1f}"] for name, taken in seconds.items()]
    show(f"`report` on 77 labels and 5,760 values of hidden state; {processor()}", ["", "seconds"], rows)


if __name__ == "__main__":
    arguments = start(__doc__, old="", out="runs/automation", turns=5, only="answering,reports")
    versions = {"now": service.ROOT} | ({"old": Path(arguments.old)} if arguments.old else {})
    oldest = list(versions)[-1]  # it writes the scores, so that every version reads them
    os.environ["PYTHONPATH"] = "."  # each version runs in its own folder
    with tempfile.TemporaryDirectory() as folder:
        service.versions, service.scratch = versions, (scratch := Path(folder))
        for chosen in arguments.only.split(","):
            {"answering": answering, "reports": reports}[chosen]()
