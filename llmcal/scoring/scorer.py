"""The one way from questions to scores, and the journal that keeps a model's replies on the way."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from llmcal.adapters.contract import Adapter, Embedder, Failed, Scored, Templated, Writer, Writing, Written
from llmcal.adapters.hf.processes import Processes
from llmcal.adapters.opening import traits_of
from llmcal.data.matching import is_accepted
from llmcal.data.questions import Question, Task
from llmcal.errors import LlmcalError
from llmcal.record.features import SIGNAL, Truth
from llmcal.record.files import digest
from llmcal.record.joining import concat
from llmcal.record.prompts import PromptFormat, Request
from llmcal.record.provenance import Prompts, Provenance
from llmcal.record.scores import Kind, Scores, from_rows
from llmcal.record.top_lists import Unread
from llmcal.scoring.reading import SIGNALS, Asker, Item, Replies, read_answers, read_logits, rotations

JOURNAL_VERSION = 1
THINKING_CHUNK = 16  # thoughts take many times as long as scores, and should not wait that long to be stored
_installed_version = cache(version)


class Journal:
    """Replies on disk as they come, so that none that was slow or paid for is asked for twice.

    Each is a line of JSON, under a digest of the model and of what it was asked.
    """

    def __init__(self, path: Path, keeps_local_scores: bool = False) -> None:
        self.path, self.keeps_local_scores = path, keeps_local_scores
        self._earlier: dict[str, dict[str, Any]] = {}
        if path.exists():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, KeyError, TypeError):  # a kill can cut a line short
                        entry = json.loads(line)
                        self._earlier[entry["key"]] = entry["reply"]

    def score(self, adapter: Adapter, requests: Sequence[Request], grid: Sequence[float]) -> Replies:
        run = adapter.provenance()
        if not (self.keeps_local_scores or traits_of(adapter).is_remote or run.is_served):
            return adapter.score(requests, grid)
        # This is what `asdict` gives, without its slow copy of every option.
        keys = [_key(run, vars(one) | {"bare": vars(one.bare)}, list(grid)) for one in requests]
        return self._replay(keys, requests, lambda missing: adapter.score(missing, grid), Scored)

    def write(self, adapter: Writer, writings: Sequence[Writing]) -> Replies:
        run = adapter.provenance()
        return self._replay([_key(run, asdict(one)) for one in writings], writings, adapter.write, Written)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _replay(self, keys: list[str], asked: Sequence, ask: Callable[..., Replies], kind: type) -> Replies:
        """Yield the replies that the journal has, and then those that `ask` gives for the rest."""
        missing = [place for place, key in enumerate(keys) if key not in self._earlier]
        for place, key in enumerate(keys):
            if key in self._earlier:
                yield place, kind(**{name: _unpacked(value) for name, value in self._earlier[key].items()})
        for at, reply in ask([asked[place] for place in missing]) if missing else ():
            if not isinstance(reply, Failed):
                self._append(keys[missing[at]], {name: _packed(value) for name, value in vars(reply).items()})
            yield missing[at], reply

    def _append(self, key: str, reply: dict[str, Any]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                # The line break comes first, so that a line that was cut short spoils no other.
                file.write("\n" + json.dumps({"key": key, "reply": reply}))
        except OSError as error:
            raise LlmcalError(f"cannot write {self.path}: {error.strerror}") from error


def _key(run: Provenance, *asked: Any) -> str:
    return digest([[JOURNAL_VERSION, run.model, run.revision, run.weights, run.dtype, run.settings], *asked])


def _packed(value: Any) -> Any:
    """An array is kept as its bytes, so that it comes back exactly."""
    if not isinstance(value, np.ndarray):
        return value.item() if isinstance(value, np.generic) else value
    data = base64.b64encode(value.tobytes()).decode()
    return {"dtype": value.dtype.str, "shape": value.shape, "data": data}


def _unpacked(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return np.frombuffer(base64.b64decode(value["data"]), value["dtype"]).reshape(value["shape"])


class Scorer:
    """Turns questions into `Scores`. With `processes`, each process scores its share of every chunk."""

    def __init__(
        self, adapter: Adapter, journal: Journal | None = None, processes: Processes | None = None
    ) -> None:
        self.adapter, self._journal, self._processes = adapter, journal, processes

    def provenance(self, prompt: PromptFormat) -> Provenance:
        """The adapter's own provenance, with the facts that depend on the prompt."""
        run = self.adapter.provenance()
        if prompt.chat and isinstance(self.adapter, Templated):
            place = self.adapter.answer_place(Request((), (), chat=True, chat_args=prompt.chat_args))
            run = replace(run, settings=run.settings | {"answer_place": place})
        versions = {**run.details.get("versions", {}), "llmcal": _installed_version("llmcal")}
        # Vote shares, and the placeholders beside hidden states, are not the model's log-probabilities.
        raw = run.raw and "logits" in prompt.asking.confidence and not prompt.asking.states_only
        return replace(run, raw=raw, details=run.details | {"versions": versions})

    def chunks(
        self, task: Task, questions: Sequence[Question], grid: Sequence[float] = ()
    ) -> Iterator[Scores]:
        """Score in the order of the prompts, so that those that start alike can share their prefix."""
        items = [_item(task, question) for question in questions]
        items.sort(key=lambda item: item.request.contexts)
        size = self.adapter.chunk_size
        if task.prompt.asking.think:
            size = min(size, THINKING_CHUNK)
        size *= self._processes.size if self._processes else 1
        for start in range(0, len(items), size):
            chunk = items[start : start + size]
            mine = self._processes.share(chunk) if self._processes else chunk
            rows = _read(Asker(task.prompt, self._score, self._write), mine, grid)
            rows = self._processes.gather(rows) if self._processes else rows
            prompts: Prompts = {row["task"]: task.prompt for row in rows}
            scores = from_rows(rows, prompts, self.provenance(task.prompt), grid)
            yield graded(scores, [item.question for item in chunk], task.prompt)

    def score(self, task: Task, on_chunk: Callable[[Scores], Any] | None = None) -> Scores:
        """Score all of a task's questions, and return them in the task's order."""
        parts = []
        for chunk in self.chunks(task, task.questions):
            parts.append(chunk)
            if on_chunk:
                on_chunk(chunk)
        scores = concat(parts)
        return scores.take(np.argsort(task.positions(scores)))

    def sample_counts(
        self,
        task: Task,
        question: Question,
        grid: Sequence[float],
        samples: int,
        seed: int,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> np.ndarray:
        """Sample the model at each sampling temperature, and count the samples that start with each option.

        Returns (temperatures, K + 1). The last column counts those that start with none.
        """
        item = _item(task, question)
        places = [place for place, tau in enumerate(grid) for _ in range(samples if tau else 1)]
        writings = [Writing(item.request, 1, (), grid[at], seed + at, top_k, top_p) for at in places]
        replies = Asker(task.prompt, self._score, self._write).write({item: writings}).get(item)
        if not replies or any(written.choice is None for written in replies):
            cause = item.row.get("set_aside", "the adapter does not say which option a sample starts with")
            raise LlmcalError(f"{task.name}, question {question.id} cannot be sampled: {cause}")
        counts = np.zeros((len(grid), len(question.options) + 1), int)
        for place, written in zip(places, replies, strict=True):
            counts[place, written.choice] += 1 if grid[place] else samples  # greedy always gives the same
        return counts

    def _score(self, requests: Sequence[Request], grid: Sequence[float]) -> Replies:
        if self._journal:
            return self._journal.score(self.adapter, requests, grid)
        return self.adapter.score(requests, grid)

    def _write(self, writings: Sequence[Writing]) -> Replies:
        if not isinstance(self.adapter, Writer):
            raise LlmcalError("this model cannot write, which --think, --style open, votes and stated need")
        return self._journal.write(self.adapter, writings) if self._journal else self.adapter.write(writings)


def with_new_labels(stored: Scores, task: Task, adapter: Embedder) -> Scores:
    """An encoder's stored scores, as they would be with the task's labels. No text is encoded again."""
    stored = stored.take(stored.answered)
    questions = [replace(one, options=task.prompt.labels or [], label=None) for one in questions_of(stored)]
    rows = []
    for row, question in enumerate(questions):
        item, kept = _item(task, question), {name: values[row] for name, values in stored.features.items()}
        rows.append(kept | item.row | {"logprobs": adapter.similarities(kept["hidden_state"], item.request)})
    return from_rows(rows, dict.fromkeys(map(task.group, questions), task.prompt), stored.run, ())


def kind_of(prompt: PromptFormat) -> Kind:
    scores_options = prompt.style != "open" and not {"logits", "votes"}.isdisjoint(prompt.asking.confidence)
    return Kind.OPTIONS if scores_options else Kind.CONFIDENCE


def graded(scores: Scores, questions: Sequence[Question], prompt: PromptFormat) -> Scores:
    """Give the scores the questions' labels as they are now, so that a corrected one needs no scoring."""
    if scores.kind is Kind.OPTIONS:
        return scores.with_features(label=[question.label for question in questions])
    correct = []
    for question, answer in zip(questions, scores.features["answer"], strict=True):
        if question.label is not None:
            correct.append(int(bool(answer) and answer == question.right_option))
        elif question.accepted:
            correct.append(int(bool(answer) and is_accepted(answer, question.accepted, prompt.grading)))
        else:
            correct.append(Truth.UNLABELLED)
    accepted = [[q.right_option] if q.right_option else q.accepted for q in questions]
    return scores.with_features(correct=correct, accepted=accepted)


def requests_for(prompt: PromptFormat, question: Question) -> int:
    """How many requests a server gets for one question."""
    asking, signals = prompt.asking, prompt.asking.confidence
    per_answer = 2 if asking.think else 1  # a thought is a request of its own
    count = ("stated" in signals) + ("self-check" in signals)
    if "votes" in signals:
        count += asking.votes * per_answer
    if kind_of(prompt) is Kind.CONFIDENCE:
        count += per_answer
    elif "logits" in signals:
        count += len(rotations(question.options, asking.orders)) * (per_answer + asking.pmi)
    return count


def questions_of(scores: Scores) -> list[Question]:
    """The questions of a record that llmcal scored."""
    assert scores.questions is not None and scores.options is not None
    contexts = scores.features.get("context", [None] * len(scores))
    labels = [None if label == Truth.UNLABELLED else label for label in scores.labels.tolist()]
    return [
        Question(str(name), text, list(options), label, context=json.loads(context or "{}"))
        for name, text, options, label, context in zip(
            scores.ids, scores.questions, scores.options, labels, contexts, strict=True
        )
    ]


def _item(task: Task, question: Question) -> Item:
    """A question with the features that are known before the model is asked."""
    prompt, request = task.prompt, task.request(question)
    context = json.dumps(question.context, ensure_ascii=False, default=str) if question.context else None
    row: dict[str, Any] = {
        "task": task.group(question),
        "id": question.id,
        "fold_key": question.key,
        "question": question.text,
        "context": context,
        "options": question.options or None,
        "prompt_digest": request.digest(),
    }
    if kind_of(prompt) is Kind.CONFIDENCE:
        row |= {"correct": Truth.UNLABELLED, "confidence": np.nan, "answer": ""}
    else:
        scored = request.continuations if prompt.blank else question.options
        scores_text = prompt.style == "cloze" and "logits" in prompt.asking.confidence
        lengths = [max(1, len(text)) if scores_text else 1 for text in scored]
        row |= {"label": Truth.UNLABELLED, "lengths": lengths}
    return Item(question, prompt, request, row)


def _read(asker: Asker, items: Sequence[Item], grid: Sequence[float]) -> list[dict[str, Any]]:
    """Ask the model for all that the prompt format wants, and return each question's features."""
    wanted, kind = asker.prompt.asking.confidence, kind_of(asker.prompt)
    if kind is Kind.CONFIDENCE:
        read_answers(asker, items)
    elif "logits" in wanted:
        read_logits(asker, items, grid)
    for name, read in SIGNALS.items():
        if name in wanted and not asker.prompt.asking.states_only:
            read(asker, items)
    signals = [SIGNAL + name for name in wanted if name != "logits" or kind is Kind.CONFIDENCE]
    for item in items:
        for name in signals:  # each gets its column, even if no question has a value
            if item.row.get(name) is None:
                item.row[name] = np.nan
        if kind is Kind.OPTIONS:
            if not item.is_live:
                item.row["logprobs"] = np.full(len(item.question.options), -np.inf)
        elif np.isnan(item.row[signals[0]]):  # the first signal is the answer's confidence
            item.set_aside(Unread.UNPARSED)
        elif item.is_live:
            item.row["confidence"] = item.row[signals[0]]
    return [item.row for item in items]
