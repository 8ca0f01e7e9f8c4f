"""A real small model, served before a mock dear one."""

import json
import warnings

import pytest

import llmcal
from llmcal import LlmcalError
from tests.adapters.served.mock import completion, prompt_of, running
from tests.deploy.service.running import started
from tests.helpers import ROOT, SMOL, allowing, read_csv, read_lines, write_csv

pytestmark = allowing("sampling temperature")

TEAMS = ["account", "billing", "shipping", "technical"]
TICKETS = {row["text"]: row["label"] for row in read_csv(ROOT / "tasks/tickets.csv")}
OLD, NEW = list(TICKETS)[:60], list(TICKETS)[60:84]


def ticket_in(body):
    return max((text for text in TICKETS if text in prompt_of(body)), key=len, default=None)


def rightly(body):
    if not (ticket := ticket_in(body)):
        return None
    right = "ABCD"[TEAMS.index(TICKETS[ticket])]
    return completion(body, {f" {letter}": -0.3 if letter == right else -2.5 for letter in "ABCD"})


@pytest.fixture(scope="module")
def dear():
    with running() as mock:
        mock.answer = rightly
        yield mock


@pytest.fixture(scope="module")
def folder(smol, dear, tmp_path_factory):
    """With the cascade, and what `predict` gives from both models' stored scores of new tickets."""
    folder, scores = tmp_path_factory.mktemp("cascade"), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", llmcal.LlmcalWarning)
        for texts in (OLD, NEW):
            file = write_csv(folder / "tickets.csv", [["text"], *([text] for text in texts)])
            flags = {"labels": TEAMS, "unlabelled": True, "limit": None}
            cheap = llmcal.score(smol.model, file, tokenizer=smol.tokenizer, **flags)
            scores.append((cheap, dear.score(file, **flags)))
        llmcal.fit(scores[0][0], fallback=scores[0][1], agreement=0.6, out=folder / "colour.json")
        llmcal.fit(scores[0][0], fallback=scores[0][1], agreement=0.99, out=folder / "strict.json")
        llmcal.predict(
            folder / "colour.json", scores[1][0], fallback=scores[1][1], out=folder / "stored.jsonl"
        )
    (folder / "dear.yaml").write_text(json.dumps({"model": "served", "base_url": dear.url, "retries": 0}))
    return folder


def test_the_dear_model_is_asked_only_what_is_handed_on_and_its_failure_abstains(folder, dear):
    stored, log = read_lines(folder / "stored.jsonl"), folder / "log.jsonl"
    handed = [row["question"] for row in stored if row["answered_by"] == "fallback"]
    assert 2 < len(handed) < len(NEW) - 2
    flags = ["--model", SMOL, "--fallback", folder / "dear.yaml", "--log", log]
    with started([folder / "colour.json"], *flags) as service:
        dear.asked.clear()
        answers = service.answers(*NEW)
        assert sorted(map(ticket_in, dear.asked)) == sorted(handed)
        for answer, line, row in zip(answers, read_lines(log), stored, strict=True):
            assert (answer["text"], answer["answered_by"]) == (row["answer"], row["answered_by"])
            assert (line["answer"], line["answered_by"]) == (row["answer"], row["answered_by"])
            assert answer["confidence"] == pytest.approx(row["confidence"], abs=1e-3)
            assert not answer["abstain"] and not answer["calibrated"]
        assert service.metric("llmcal_handed_on_total") == len(handed)

        dear.answer = lambda _: (500, "raw words")
        for answer, before in zip(service.answers(*NEW), answers, strict=True):
            failed = before["answered_by"] == "fallback"
            assert (answer["abstain"], answer["text"]) == (failed, None if failed else before["text"])
            assert answer.get("error") == ("the fallback model failed: try again" if failed else None)
        assert service.client.get("/readyz").status_code == 200

        dear.answer = rightly
        (folder / "strict.json").replace(folder / "colour.json")
        service.reload("Reloaded")
        assert [answer["text"] for answer in service.answers(*NEW)] == [TICKETS[text] for text in NEW]


def test_a_fallback_without_a_cascade_is_refused(calibrators):
    with pytest.raises(LlmcalError, match="no calibrator is a cascade"):
        llmcal.serve(calibrators / "colour.json", fallback="dear.yaml", port=0)
