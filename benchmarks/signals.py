"""Each measure of confidence in short answers: how well it ranks, how it calibrates, and what it costs."""

from functools import partial

from common import in_turns, processor, show, start
from workloads import first_questions, score

import llmcal
from llmcal.adapters.hf.loading import open_local

SIGNALS = ("logits", "votes", "stated", "self-check")

if __name__ == "__main__":
    arguments = start(
        __doc__, model="HuggingFaceTB/SmolLM2-360M-Instruct", limit=200, timed=16, dtype="float32"
    )
    adapter = open_local(arguments.model, dtype=arguments.dtype)
    timed = {
        name: first_questions("triviaqa", arguments.timed, shots=5, confidence=["logits", name])
        for name in SIGNALS
    }
    seconds, _ = in_turns({name: partial(score, adapter, task) for name, task in timed.items()}, 1)
    scores = score(adapter, first_questions("triviaqa", arguments.limit, shots=5, confidence=list(SIGNALS)))
    found = llmcal.evaluate(scores)["pooled"]
    rows = [
        [
            signal["name"],
            signal["n"],
            "{:.2f} ({:.2f} to {:.2f})".format(signal["auroc"] or 0, *(signal["auroc_interval"] or (0, 0))),
            f"{signal['ece_before']:.3f}",
            f"{signal['ece_after']:.3f}" if signal["ece_after"] is not None else "",
            f"{seconds[signal['name']] / arguments.timed:.2f}",
        ]
        for signal in found["signals"]
    ]
    for name in ("combined", "auto"):
        method = found["calibrators"][name]
        rows.append(
            [f"--method {name}", found["n"], f"{method['auroc']:.2f}", "", f"{method['ece']:.3f}", ""]
        )
    show(
        f"{arguments.model} on triviaqa, 5-shot: accuracy {found['accuracy']:.3f}; {processor()}",
        ["signal", "n", "AUROC", "ECE before", "ECE after", "seconds a question, with the answer"],
        rows,
    )
