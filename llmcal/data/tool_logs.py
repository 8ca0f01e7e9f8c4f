"""The logs of other tools: lm-evaluation-harness with --log_samples, and OpenAI's Batch API."""

import glob
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.data.reading import json_records
from llmcal.data.table import caseless
from llmcal.errors import LlmcalError, first_few, first_line, refuse_rows
from llmcal.record.features import Truth
from llmcal.record.files import digest, read_text, visible
from llmcal.record.prompts import LETTERS, fold_key
from llmcal.record.provenance import Provenance
from llmcal.record.scores import Scores, from_rows
from llmcal.record.top_lists import Unread, first_token, fitting, read_options

MAX_MEGABYTES = 4000
_NAME = re.compile(r"(?:samples_)?(.*?)(?:_(\d{4}-\d\d-\d\dT.*))?", re.DOTALL)
# The ways in which a log may give the right option. Where several fit equally well, the first one counts.
TARGET_READINGS = ("text", "position", "answer from 1", "label", "gold", "answer", "verdict")
Top = dict[str, float]  # the likeliest first tokens of a reply, with their log-probabilities


class UnsuitableLog(LlmcalError):
    """A sound log of a task that has no single right option."""


class _LogRow:
    """One question in a log of lm-evaluation-harness."""

    def __init__(self, number: int, record: dict[str, Any]) -> None:
        responses, arguments = record["filtered_resps"], record["arguments"]
        if not all(isinstance(response, list) and len(response) == 2 for response in responses):
            raise UnsuitableLog("it is a generation or perplexity task, which scores no options")
        count = len(responses) // 2 if "acc_mutual_info" in record else len(responses)
        if count < 2:
            raise UnsuitableLog("its questions have one continuation, not a choice of options")
        self.logprobs = np.array([float(response[0]) for response in responses[:count]])
        if not np.isfinite(self.logprobs).all():
            raise LlmcalError("a log-probability is NaN or infinite")
        if isinstance(arguments, dict):
            arguments = [(pair["arg_0"], pair["arg_1"]) for pair in arguments.values()]
        # A log may hold half of a character, which could not be stored.
        self.contexts = [arguments[index][0].encode(errors="replace").decode() for index in range(count)]
        self.continuations = [arguments[index][1].encode(errors="replace").decode() for index in range(count)]
        self.options = [text.removeprefix(" ") for text in self.continuations]
        self.lengths = [max(1, len(option)) for option in self.options]
        self.fills_blank = len(set(self.contexts)) > 1

        accuracy, ranked = record.get("acc"), self.logprobs
        if accuracy is None and "acc_norm" in record:
            accuracy, ranked = record["acc_norm"], self.logprobs / self.lengths
        targets = _targets(record["target"], self.options)
        # truthfulqa_mc2's `acc` is the probability on its several true answers.
        if len(targets) != 1 or float(accuracy or 0) not in (0, 1):
            raise UnsuitableLog("its questions have several right answers")
        self.target = str(targets[0]).strip()
        self.top = int(ranked.argmax())  # the option that the harness took as the answer
        self.is_right = None if accuracy is None else bool(float(accuracy))  # as the harness counted it
        self.number, self.doc_id = number, int(record["doc_id"])
        self.doc = record["doc"] if isinstance(record["doc"], dict) else {}

    def readings(self) -> dict[str, int]:
        """Returns the label that each of TARGET_READINGS gives, if it gives one."""
        found, texts = {}, [option.strip() for option in self.options]
        if re.fullmatch("[A-Z]", self.target):
            found["position"] = LETTERS.index(self.target)
        if not self.fills_blank:
            if self.target in texts:
                found["text"] = texts.index(self.target)
            if self.target.isdecimal():
                found["position"] = int(self.target)
            return found
        # Where the options fill a blank, the target is their shared ending, and the label is in the row.
        for name in ("label", "gold", "answer"):
            if str(self.doc.get(name)).isdecimal():
                found[name] = int(self.doc[name])
        if "answer" in found:
            found["answer from 1"] = found["answer"] - 1
        # With two options, the label follows from whether the harness counted its answer as right.
        if len(texts) == 2 and self.is_right is not None and "answer" not in self.doc:
            found["verdict"] = self.top if self.is_right else 1 - self.top
        return found

    def agrees(self, label: int | None) -> bool:
        return label in range(len(self.options)) and self.is_right in (None, self.top == label)


def is_log(path: Path, start: bytes) -> bool:
    return b'"filtered_resps"' in start or (path.name.startswith("samples_") and b'"doc_id"' in start)


def read_log(path: Path) -> Scores:
    records = json_records(path, MAX_MEGABYTES)
    found, problems = {}, []
    for number, record in records.numbered:
        try:
            if isinstance(record, Exception):
                raise LlmcalError("it is not valid JSON; the log may be truncated")
            row = _LogRow(number, record)
            found[row.doc_id] = row  # several processes log in turn, and pad the last batch with repeats
        except UnsuitableLog as error:
            raise UnsuitableLog(f"{path} cannot be calibrated: {error}") from None
        except LlmcalError as error:
            problems.append((number, str(error)))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            problems.append((number, f"it is not a row of an lm-eval log ({first_line(error)})"))
    rows = [found[doc_id] for doc_id in sorted(found)]
    labels = _labels(rows, problems)
    refuse_rows(path, problems, records.unit)
    if not rows:
        raise LlmcalError(f"{path} has no rows")
    task, run = _task_and_run(path)
    described = _texts(rows)
    for features, row, label in zip(described, rows, labels, strict=True):
        features.update(
            task=task, id=str(row.doc_id), label=label, logprobs=row.logprobs, lengths=row.lengths
        )
    return from_rows(described, {task: None}, run)


def _targets(target: Any, options: list[str]) -> list[Any]:
    """A target may be a list of positions, which newer logs write as text."""
    is_option = str(target).strip() in map(str.strip, options)
    if not is_option and re.fullmatch(r"\[\d+(, \d+)*\]", str(target)):
        return re.findall(r"\d+", str(target))
    return target if isinstance(target, list) else [target]


def _labels(rows: list[_LogRow], problems: list[tuple[int, str]]) -> list[int | None]:
    """One reading must fit the whole log: a target of 2 may be an index, or the option that reads 2."""
    readings = [row.readings() for row in rows]
    candidates = [[found.get(name) for found in readings] for name in TARGET_READINGS]
    labels = max(candidates, key=lambda found: (sum(map(_LogRow.agrees, rows, found)), -found.count(None)))
    for row, label in zip(rows, labels, strict=True):
        target = f"its target {row.target[:40]!r}"
        if label not in range(len(row.options)):
            problems.append((row.number, f"{target} is none of its options"))
        elif not row.agrees(label):
            problems.append((row.number, f"{target} does not agree with its own acc, {row.is_right:d}"))
    return labels


def _texts(rows: list[_LogRow]) -> list[dict[str, Any]]:
    """Returns each row's question, options and fold key."""
    # A chat template, or a closing instruction, ends every prompt with paragraphs of its own.
    ending = os.path.commonprefix([context[::-1] for row in rows for context in row.contexts])[::-1]
    cut = len(ending) if "\n\n" in ending and len(rows) > 1 else 0
    texts = []
    for row in rows:
        # The last paragraph is the question: the shots before it differ between duplicates.
        questions = [context[: len(context) - cut].rpartition("\n\n")[2] for context in row.contexts]
        options = row.options
        if row.fills_blank:
            options = [start + end for start, end in zip(questions, row.continuations, strict=True)]
        key = fold_key(questions[0], options)
        texts.append({"question": questions[0], "options": options, "fold_key": key})
    # Where that paragraph is not all of a question, the data set's own row is.
    docs = [digest(row.doc) for row in rows]
    if len({text["fold_key"] for text in texts}) < 0.9 * len(set(docs)):
        texts = [text | {"fold_key": doc} for text, doc in zip(texts, docs, strict=True)]
    return texts


def _task_and_run(path: Path) -> tuple[str, Provenance]:
    """The harness names the model in a results file beside the logs."""
    match = _NAME.fullmatch(path.stem)
    assert match
    task, date = match.groups()
    run = Provenance(raw=True, details={"imported_from": "lm-evaluation-harness"})
    # With `--output_path out.json`, that file is out_DATE.json in place of results_DATE.json.
    beside = visible(path.parent, f"*_{glob.escape(date)}.json" if date else "results.json")
    if not (results := next((file for file in beside if not file.name.startswith("samples_")), None)):
        return task, run
    try:
        content = json.loads(read_text(results, MAX_MEGABYTES))
        config = content["config"]
        if date:
            model = content["model_name"]
        else:  # 0.4.0 to 0.4.2 name the model among its arguments, and put those before the task's name
            argument = re.search(r"(?:pretrained|model)=([^,]+)", str(config["model_args"]))
            model = argument[1] if argument else config["model"]
            names = [name for name in content["results"] if task.endswith(f"_{name}")]
            task = max(names, key=len, default=task)
        return task, replace(run, model=model, revision=config.get("model_sha") or None)
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise LlmcalError(f"{results} does not name the model ({first_line(error)}): move it away") from error


def is_batch(start: bytes) -> bool:
    return b'"custom_id"' in start and b'"response"' in start and b'"body"' in start


def read_batch(path: Path, names: list[str] | None, labels: list[str]) -> Scores:
    """Returns unlabelled scores. Without `names`, the options come from the answer key's `labels`."""
    replies, models = _replies(path)
    tops = [reply for reply in replies.values() if isinstance(reply, dict)]
    if not tops:
        raise LlmcalError(
            f"{path} has no reply with top log-probabilities: ask for logprobs and top_logprobs"
        )
    names = names or _option_names(path, labels, tops)
    rows = []
    for name, reply in replies.items():
        row: dict[str, Any] = {"task": path.stem, "id": name, "label": Truth.UNLABELLED, "options": names}
        found = reply if isinstance(reply, str) else read_options(names, reply)
        if found in (Unread.NOT_LOGPROBS, Unread.SHARED_TOKEN):  # to set those aside would bias the rest
            raise LlmcalError(f"{path}: {found}")
        if isinstance(found, str):
            row["set_aside"] = str(found)
        else:
            row["logprobs"], row["bounded"] = found
        rows.append(row)
    if all("set_aside" in row for row in rows):
        raise LlmcalError(
            f"{path}: no reply has any of the options {first_few(names)}. Name them with --score-columns"
        )
    if len(models) > 1:
        raise LlmcalError(f"{path} mixes the models {', '.join(sorted(models))}: give each a file of its own")
    run = Provenance(min(models, default=None), raw=True, details={"imported_from": "OpenAI batch output"})
    return from_rows(rows, {path.stem: None}, run)


def _replies(path: Path) -> tuple[dict[str, Top | str], set[str]]:
    """Returns for each id its top list, or the reason that it has none, and the models that replied."""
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
                replies[name] = _top_list(body)
                models |= {body["model"]} if body.get("model") else set()
            except (LookupError, TypeError, ValueError, AttributeError):
                replies[name] = "its reply has no top log-probabilities"
                if record.get("error"):
                    replies[name] = f"its request failed: {first_line(ValueError(record['error']))[:100]}"
    refuse_rows(path, problems, records.unit)
    return replies, models


def _top_list(body: dict[str, Any]) -> Top | Unread:
    """Reads a body of /v1/responses or of completions, at the first token after any `**` or quote."""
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


def _option_names(path: Path, labels: list[str], tops: list[Top]) -> list[str]:
    """Returns the key's labels, or letters from A. A missing option would inflate the others."""
    given = {max(top, key=top.__getitem__).strip() for top in tops}
    # Labels that differ in case are one, unless they are single characters that the model gives.
    spellings = {text if len(text) == 1 and text in given else caseless(text): text for text in labels}
    names = sorted(spellings.values())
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
