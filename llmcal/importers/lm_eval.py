"""The `samples_*` logs that lm-evaluation-harness writes with --log_samples."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.errors import LlmcalError, first_line, refuse_rows
from llmcal.record.files import read_text
from llmcal.record.prompts import fold_key
from llmcal.record.provenance import Provenance
from llmcal.record.scores import Scores, from_columns
from llmcal.tabular.reading import json_records

MAX_MEGABYTES = 4000
_NAME = re.compile(r"(?:samples_)?(.*?)(?:_(\d{4}-\d\d-\d\dT.*))?")


class UnsuitableLog(LlmcalError):
    """A sound log of a task that has no single right option."""


def is_log(path: Path) -> bool:
    if path.suffix.lower() not in (".json", ".jsonl"):
        return False
    with path.open("rb") as file:
        start = file.read(2**20)
    return b'"filtered_resps"' in start or (path.name.startswith("samples_") and b'"doc_id"' in start)


def read_log(path: Path) -> Scores:
    unit, records = json_records(path, MAX_MEGABYTES)
    rows, problems = [], []
    for number, record in records:
        try:
            if isinstance(record, Exception):
                raise LlmcalError("it is not valid JSON; the log may be truncated")
            rows.append(_row(record))
        except UnsuitableLog as error:
            raise UnsuitableLog(f"{path} cannot be calibrated: {error}") from None
        except LlmcalError as error:
            problems.append((number, str(error)))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problems.append((number, f"it is not a row of an lm-eval log ({first_line(error)})"))
    refuse_rows(path, problems, unit)
    if not rows:
        raise LlmcalError(f"{path} has no rows")
    # Several processes log in turn, and pad the last batch with repeats.
    rows = [row for _, row in sorted({int(row["ids"]): row for row in rows}.items())]
    match = _NAME.fullmatch(path.stem)
    assert match
    source = _provenance(path.with_name(f"results_{match[2]}.json"))
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return from_columns({match[1]: source}, tasks=[match[1]] * len(rows), **columns)


def _row(record: dict[str, Any]) -> dict[str, Any]:
    responses, arguments = record["filtered_resps"], record["arguments"]
    if not all(isinstance(response, list) and len(response) == 2 for response in responses):
        raise UnsuitableLog("it is a generation or perplexity task, with no log-probability for each option")
    if isinstance(arguments, dict):
        arguments = [(pair["arg_0"], pair["arg_1"]) for pair in arguments.values()]
    count = len(responses) // 2 if "acc_mutual_info" in record else len(responses)
    if count < 2:
        raise UnsuitableLog("its questions have one continuation, not a choice of options")
    logprobs = np.array([float(response[0]) for response in responses[:count]])
    if not np.isfinite(logprobs).all():
        raise LlmcalError("a log-probability is NaN or infinite")
    contexts, continuations = zip(*arguments[:count], strict=True)
    if len(contexts) != count:
        raise LlmcalError("it has more responses than requests")
    # The last paragraph is the question: the shots before it differ between duplicates.
    questions = [context.rpartition("\n\n")[2] for context in contexts]
    options = [text.removeprefix(" ") for text in continuations]
    lengths = [max(1, len(option)) for option in options]
    fills_blank = len(set(contexts)) > 1
    label = _label(record, logprobs, options, fills_blank)
    if fills_blank:
        options = [start + ending for start, ending in zip(questions, continuations, strict=True)]
    return {
        "ids": str(int(record["doc_id"])),
        "logprobs": logprobs,
        "labels": label,
        "lengths": lengths,
        "questions": questions[0],
        "options": options,
        "fold_keys": fold_key(questions[0], options),
    }


def _label(record: dict[str, Any], logprobs: np.ndarray, options: list[str], fills_blank: bool) -> int:
    target, doc = record["target"], record["doc"]
    listed = isinstance(target, list) or (
        re.fullmatch(r"\[\d+(, \d+)+\]", str(target)) and target not in options
    )
    accuracy = float(record["acc"]) if "acc" in record else None
    # truthfulqa_mc2's `acc` is the probability on its several true answers.
    if listed or accuracy not in (None, 0, 1):
        raise UnsuitableLog("its questions have several right answers")
    target = str(target).strip()
    if fills_blank:
        candidates = [int(doc["answer"]) - 1]
    else:
        candidates = [int(target)] if target.isdecimal() else []
        candidates += [i for i, option in enumerate(options) if option.strip() == target][:1]
        if not candidates and re.fullmatch("[A-Z]", target):
            candidates = [ord(target) - ord("A")]
    candidates = [index for index in candidates if 0 <= index < len(options)]
    if not candidates:
        raise LlmcalError(f"its target {target[:40]!r} is none of its options")
    if accuracy is None and "acc_norm" in record:
        accuracy, logprobs = float(record["acc_norm"]), logprobs / [max(1, len(option)) for option in options]
    for index in candidates:
        if accuracy is None or (logprobs.argmax() == index) == accuracy:
            return index
    raise LlmcalError(f"its target {target[:40]!r} does not agree with its own acc, {accuracy:g}")


def _provenance(results: Path) -> Provenance:
    """The harness names the model in a results file beside the logs."""
    details = {"imported_from": "lm-evaluation-harness"}
    if not results.is_file():
        return Provenance(raw=True, details=details)
    try:
        content = json.loads(read_text(results, MAX_MEGABYTES))
        return Provenance(
            content["model_name"], content["config"].get("model_sha") or None, raw=True, details=details
        )
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise LlmcalError(f"{results} does not name the model ({first_line(error)}): move it away") from error
