"""Real models that are too large for the tests: one that thinks, and two classifiers. Needs ../shared."""

import sys
from pathlib import Path

import numpy as np
from scipy.special import softmax
from transformers import pipeline

import llmcal

SHARED = Path(__file__).parents[2] / "shared"
THINKER = "HuggingFaceTB/SmolLM3-3B"
SENTIMENT, NLI = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "facebook/bart-large-mnli"
ASKED = {"chat": True, "style": "letter", "dtype": "bfloat16", "data_dir": SHARED / "benchmarks"}


def answers_without_thinking() -> bool:
    accuracy = llmcal.evaluate(llmcal.score(THINKER, "arc_easy", limit=60, **ASKED))["pooled"]["accuracy"]
    print(f"{THINKER} on 60 of arc_easy: accuracy {accuracy:.3f}")
    return accuracy >= 0.85


def thinks() -> bool:
    scores = llmcal.score(THINKER, "arc_easy", limit=5, think=256, **ASKED)
    found = llmcal.evaluate(scores)["pooled"]
    print(f"with --think 256 on five: accuracy {found['accuracy']:.1f}, {found['thoughts_cut']} cut short")
    print(f"the first thought: {scores.features['reasoning'][0][:200]!r}")
    return all(scores.features["reasoning"]) and found["option_mass"] > 0.1


def matches_pipeline(model: str, scores: llmcal.Scores, theirs: list[dict[str, float]]) -> bool:
    expected = [[row[name.casefold()] for name in scores.option_names] for row in theirs]
    gap = np.abs(softmax(scores.logprobs, axis=1) - expected).max()
    accuracy = np.mean(scores.logprobs.argmax(axis=1) == scores.labels)
    print(f"{model} on {len(scores)} rows: accuracy {accuracy:.3f}, {gap:.0e} from the pipeline at most")
    return gap <= 1e-3


def classifies() -> bool:
    scores = llmcal.score(SENTIMENT, SHARED / "labelled/sst2_test.csv")
    rows = pipeline("text-classification", SENTIMENT)(list(scores.questions), top_k=None)
    return matches_pipeline(
        SENTIMENT, scores, [{one["label"].casefold(): one["score"] for one in row} for row in rows]
    )


def classifies_zero_shot() -> bool:
    scores = llmcal.score(NLI, SHARED / "labelled/agnews_test.csv", limit=100)
    rows = pipeline("zero-shot-classification", NLI)(list(scores.questions), scores.option_names)
    theirs = [dict(zip(map(str.casefold, row["labels"]), row["scores"], strict=True)) for row in rows]
    return matches_pipeline(NLI, scores, theirs)


if __name__ == "__main__":
    checks = classifies, classifies_zero_shot, answers_without_thinking, thinks
    if failed := [check.__name__ for check in checks if not check()]:
        sys.exit(f"failed: {', '.join(failed)}")
