"""The output file of OpenAI's Batch API, read against an answer key."""

import re
from pathlib import Path
from typing import Any

from llmcal.errors import LlmcalError, first_few, first_line, refuse_rows
from llmcal.record.features import UNLABELLED
from llmcal.record.prompts import LETTERS
from llmcal.record.provenance import Provenance
from llmcal.record.scores import Scores, from_rows
from llmcal.record.top_lists import Unread, first_token, fitting, read_options
from llmcal.tabular.cells import caseless
from llmcal.tabular.records import json_records

Top = dict[str, float]


def is_batch(start: bytes) -> bool:
    return b'"custom_id"' in start and b'"response"' in start and b'"body"' in start


def read_batch(path: Path, names: list[str] | None, labels: list[str]) -> Scores:
    """Without labels. Unless the options have `names`, they are found from the `labels` of its answer key."""
    replies, models = _replies(path)
    tops = [reply for reply in replies.values() if isinstance(reply, dict)]
    if not tops:
        raise LlmcalError(
            f"{path} has no reply with top log-probabilities: ask for logprobs and top_logprobs"
        )
    names = names or _option_names(path, labels, tops)
    rows = [
        {"task": path.stem, "id": name, "label": UNLABELLED, "options": names, **_read(path, reply, names)}
        for name, reply in replies.items()
    ]
    if len(models) > 1:
        raise LlmcalError(f"{path} mixes the models {', '.join(sorted(models))}: give each a file of its own")
    run = Provenance(min(models, default=None), raw=True, details={"imported_from": "OpenAI batch output"})
    return from_rows(rows, {path.stem: None}, run)


def _replies(path: Path) -> tuple[dict[str, Top | str], set[str]]:
    """By id: the first token's top list, or why there is none. And the models that replied."""
    records = json_records(path)
    replies: dict[str, Top | str] = {}
    models, problems = set(), []
    for number, record in records.numbered:
        if not isinstance(record, dict) or "custom_id" not in record:
            problems.append((number, "it is not a row of batch output; the file may be truncated"))
        elif (name := str(record["custom_id"])) in replies:
            problems.append((number, f"the custom_id {name} is used twice"))
        else:
            try:
                body = record["response"]["body"]
                replies[name] = _answer(body)
                models |= {body["model"]} if body.get("model") else set()
            except (LookupError, TypeError, ValueError, AttributeError):
                replies[name] = _failure(record)
    refuse_rows(path, problems, records.unit)
    return replies, models


def _answer(body: dict[str, Any]) -> Top | Unread:
    """The top list after any opening `**` or quote. The body is of /v1/responses, or of completions."""
    if "output" in body:
        message = [item for item in body["output"] if item["type"] == "message"][0]
        logprobs = {"content": message["content"][0]["logprobs"]}
    else:
        logprobs = body["choices"][0]["logprobs"]
    tokens = logprobs.get("content") or []
    while len(tokens) > 1 and not tokens[0]["token"].strip(' \n*`"'):
        tokens = tokens[1:]
    if len(tokens) > 1 and (tokens[0]["token"].strip() + tokens[1]["token"]).isdecimal():
        return Unread.SHARED_TOKEN  # each digit is a token, so 10 would count for 1
    return first_token(logprobs | {"content": tokens})


def _failure(record: dict[str, Any]) -> str:
    if record.get("error"):
        return f"its request failed: {first_line(ValueError(record['error']))[:100]}"
    return "its reply has no top log-probabilities"


def _option_names(path: Path, labels: list[str], tops: list[Top]) -> list[str]:
    """The key's labels, or letters from A. Without an option that the key lacks, the others would gain."""
    given = {max(top, key=top.__getitem__).strip() for top in tops}
    # Labels that differ in case are one, unless they are single characters that the model gives.
    names = sorted(
        {text if len(text) == 1 and text in given else caseless(text): text for text in labels}.values()
    )
    if labels and all(re.fullmatch("[A-Za-z]", text) for text in labels):
        count = max(LETTERS.index(max(map(str.upper, labels))) + 1, 2)
        while count < len(LETTERS) and LETTERS[count] in given:
            count += 1
        # Y and N are no letters from A, as the ones between are never listed.
        if {*labels, *(token.strip() for top in tops for token in top)}.issuperset(LETTERS[:count]):
            names, given = list(LETTERS[:count]), given & set(LETTERS) - {"I"}
    strays = sorted(text for text in given if re.search(r"\w", text) and not fitting(text, names))
    if strays or len(names) < 2:
        beyond = f", and the model gave {first_few(strays)} beside the key's labels" if strays else ""
        raise LlmcalError(f"{path} does not list the options{beyond}: name them, as in --score-columns A,B,C")
    return names


def _read(path: Path, top: Top | str, names: list[str]) -> dict[str, Any]:
    found = top if isinstance(top, str) else read_options(names, top)
    if found in (Unread.NOT_LOGPROBS, Unread.SHARED_TOKEN):  # setting those rows aside would bias the rest
        raise LlmcalError(f"{path}: {found}")
    return (
        {"set_aside": str(found)} if isinstance(found, str) else {"logprobs": found[0], "bounded": found[1]}
    )
