"""The output file of OpenAI's Batch API, read against an answer key."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.errors import LlmcalError, first_line, refuse_rows
from llmcal.record.features import UNLABELLED
from llmcal.record.prompts import option_name
from llmcal.record.provenance import Provenance
from llmcal.record.scores import Scores, from_rows
from llmcal.record.top_lists import first_token, upper_bound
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
        {"task": path.stem, "id": name, "label": UNLABELLED, "options": names, **_read(reply, names)}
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
                replies[name] = first_token(body["choices"][0]["logprobs"])
                models |= {body["model"]} if body.get("model") else set()
            except (LookupError, TypeError, ValueError, AttributeError):
                replies[name] = _failure(record)
    refuse_rows(path, problems, records.unit)
    return replies, models


def _failure(record: dict[str, Any]) -> str:
    if record.get("error"):
        return f"its request failed: {first_line(ValueError(record['error']))[:100]}"
    return "its reply has no top log-probabilities"


def _option_names(path: Path, labels: list[str], tops: list[Top]) -> list[str]:
    """The key's labels. Letters run from A to the last that the key holds or the model gave."""
    given = [max(top, key=top.__getitem__).strip() for top in tops]
    letters = [text.upper() for text in labels if re.fullmatch("[A-Za-z]", text)]
    if labels and len(letters) == len(labels):
        seen = {*letters, *given}
        count = max(ord(max(letters)) - ord("A") + 1, 2)
        while option_name(count) in seen:
            count += 1
        return [option_name(slot) for slot in range(count)]
    names = sorted({caseless(text): text for text in labels if text}.values())
    if len(names) < 2:
        raise LlmcalError(f"{path} does not list the options: name them, as in --score-columns A,B,C,D")
    return names


def _read(top: Top | str, names: list[str]) -> dict[str, Any]:
    """A token counts for the option that it spells, or for the only one that starts with it."""
    if isinstance(top, str):
        return {"set_aside": top}
    found = np.full(len(names), -np.inf)
    for token, logprob in top.items():
        text = token.strip()
        exact = [
            slot
            for slot, name in enumerate(names)
            if text == name or (len(name) > 1 and caseless(text) == caseless(name))
        ]
        starts = [
            slot
            for slot, name in enumerate(names)
            if len(text) > 1 and caseless(name).startswith(caseless(text))
        ]
        if len(slots := exact or starts) == 1:
            found[slots[0]] = np.logaddexp(found[slots[0]], logprob)
    bounded = found == -np.inf
    return {"logprobs": np.where(bounded, upper_bound(top.values()), found), "bounded": bounded}
