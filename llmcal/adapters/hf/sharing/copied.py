"""Where a trie cannot be packed: copy the state after the shots, and that after each question."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from llmcal.adapters.hf.internals import takes_the_usual_cache
from llmcal.adapters.hf.job import Job, Row, Unshareable, question_row
from llmcal.adapters.hf.passes import Passes, logits_at, token_logprobs
from llmcal.adapters.hf.tokens import Ids

STATE_PER_PASS_TOKEN = 16  # tokens of copied state that a batch may hold, for each that a pass may compute
WORTH_A_PASS = 32  # tokens; a question is computed apart from its options only if that saves more
Tokens = tuple[int, ...]


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def input_names(model: Any) -> set[str]:
    return set(inspect.signature(type(without_peft(model)).forward).parameters)


def cache_argument(model: Any) -> str | None:
    """transformers has had several names for it. None if the model has a cache of its own kind, or none."""
    names = input_names(model) if takes_the_usual_cache(model) else ()
    return next((name for name in ("cache", "past_key_values", "cache_params") if name in names), None)


def copies(state: Any, rows: list[int], device: torch.device) -> Any:
    """A new cache with these rows of the old one."""
    state = copy.deepcopy(state)
    state.reorder_cache(torch.tensor(rows, device=device))
    return state


class CopiedStates:
    """Keeps the last state between calls, so that a task's shots are computed once."""

    name = "copied states"

    def __init__(self, passes: Passes) -> None:
        self.passes, self.model, self.config = passes, passes.model, passes.config
        self._argument = cache_argument(self.model)
        self._shots: Ids = []
        self._state: Any = None

    def run(self, job: Job) -> None:
        if not self._argument:
            raise Unshareable("it takes no cache that can be copied")
        by_shots: dict[Tokens, dict[Tokens, list[Row]]] = defaultdict(lambda: defaultdict(list))
        for row in job.rows():
            start = min(job.pairs[index].question_start for index in row.pairs)
            question = row.context[start:]
            by_shots[tuple(row.context[:start])][tuple(question)].append(Row(question, row.forced, row.pairs))
        for shots, questions in by_shots.items():
            self._compute_shots(list(shots))
            whole, by_length = [], defaultdict(list)
            for tokens, rows in questions.items():
                if (len(rows) - 1) * len(tokens) > WORTH_A_PASS:
                    by_length[len(tokens)].append(rows)
                else:
                    whole += rows
            self._run_whole(job, whole)
            # Padding would get into a recurrent state, so only questions of one length go together.
            for length, group in by_length.items():
                size = min(max(1, self.passes.tokens // length), self._most_rows(length), self.passes.reads)
                for first in range(0, len(group), size):
                    self._run_branching(job, group[first : first + size])

    def _compute_shots(self, shots: Ids) -> None:
        if shots == self._shots and self._state is not None:
            return
        self._state = None  # in case a pass fails
        state = DynamicCache(config=self.config)
        for first in range(0, len(shots), self.passes.tokens):
            ids, _ = self.passes.padded([shots[first : first + self.passes.tokens]])
            logits_at(self.model, [0], [-1], input_ids=ids, **self._with(state))
        self._shots, self._state = shots, state

    def _run_whole(self, job: Job, rows: list[Row]) -> None:
        """Nothing is kept after these rows, so padding at their end does no harm."""
        longest = max((len(row.context) + len(row.forced) for row in rows), default=0)
        for batch in self.passes.batches(rows, most_rows=self._most_rows(longest)):
            ids, mask = self.passes.padded([row.context + row.forced for row in batch])
            with self.passes.watching(job, batch, len(self._shots)):
                self.passes.read(job, batch, mask, input_ids=ids, **self._with(self._after_shots(len(batch))))

    def _run_branching(self, job: Job, questions: list[list[Row]]) -> None:
        """Each question once, for its options' first tokens; then their other tokens from its state."""
        asked, count = [question_row(rows) for rows in questions], len(questions)
        ids, _ = self.passes.padded([row.context for row in asked])
        state = self._after_shots(count)
        with self.passes.watching(job, asked, len(self._shots)):
            logits = logits_at(self.model, range(count), [-1] * count, input_ids=ids, **self._with(state))
        question_of = {index: number for number, row in enumerate(asked) for index in row.pairs}
        firsts = [job.pairs[index].continuation[0] for index in question_of]
        values = token_logprobs(logits, list(question_of.values()), firsts, job.temperatures)
        np.add.at(job.totals, list(question_of), values)
        options = [
            Row(row.forced[:1], row.forced[1:], row.pairs) for rows in questions for row in rows if row.forced
        ]
        for batch in self.passes.batches(options, most_rows=self._most_rows(ids.shape[1])):
            option_ids, mask = self.passes.padded([row.context + row.forced for row in batch])
            copied = copies(state, [question_of[row.pairs[0]] for row in batch], self.passes.device)
            self.passes.read(job, batch, mask, input_ids=option_ids, **self._with(copied))

    def _after_shots(self, rows: int) -> Any:
        if not self._shots:
            return DynamicCache(config=self.config)
        return copies(self._state, [0] * rows, self.passes.device)

    def _most_rows(self, length: int) -> int:
        return max(1, STATE_PER_PASS_TOKEN * self.passes.tokens // (len(self._shots) + length + 1))

    def _with(self, state: Any) -> dict[str, Any]:
        return {str(self._argument): state, "use_cache": True}
