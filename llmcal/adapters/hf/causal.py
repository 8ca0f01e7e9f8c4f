"""Causal models: shared prefixes where they give the plain forward pass's numbers, and else that pass."""

import copy
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from llmcal.adapters.hf.local import LocalAdapter
from llmcal.adapters.hf.passes import (
    MODEL_ERRORS,
    Job,
    Pair,
    Passes,
    Row,
    Unshareable,
    is_out_of_memory,
    logits_at,
    question_row,
)
from llmcal.adapters.hf.patches import takes_other_attention
from llmcal.adapters.hf.prompting import Ids
from llmcal.adapters.hf.trie import PackedTrie, trie_attention
from llmcal.errors import LlmcalError, first_line, warn

# Architectures whose fast path the test suite holds against a plain forward pass.
TESTED = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl_text", "qwen3_vl_text"),
    *("gemma2", "gemma3_text", "gpt2", "gpt_neox", "phi3", "gpt_oss", "smollm3"),
    *("qwen3_5_text", "lfm2", "llama4_text"),
}
PROBE_TOKENS = 8
# The shared and the plain path may always differ by this much, for one token.
TOLERANCE, FLOAT32_TOLERANCE = {"bfloat16": 0.05, "float16": 0.01}, 5e-4
# A larger gap passes if it is at most this many times what rounding does to the plain path.
ROUNDING_MARGIN, ROUNDING_TRIALS = 2.5, 5

WORTH_A_PASS = 32  # tokens; a question is computed apart from its options only if that saves more
Tokens = tuple[int, ...]


class CopiedStates:
    """Where a trie cannot be packed, this copies the cache after the shots, and that after each question.

    It keeps the last shots' cache between calls, so that a task's shots are computed once.
    """

    name = "copied states"

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self._shots: Ids = []
        self._state: Any = None

    def run(self, job: Job) -> None:
        if not self.passes.cache_argument:
            raise Unshareable("it takes no cache that can be copied")
        by_shots: dict[Tokens, dict[Tokens, list[Row]]] = defaultdict(lambda: defaultdict(list))
        for row in job.rows():
            start = min(job.pairs[index].question_start for index in row.pairs)
            shots, question = tuple(row.context[:start]), tuple(row.context[start:])
            by_shots[shots][question].append(replace(row, context=list(question)))
        for shots, questions in by_shots.items():
            self._compute_shots(list(shots))
            whole, by_length = [], defaultdict(list)
            for question, options in questions.items():
                if (len(options) - 1) * len(question) > WORTH_A_PASS:
                    by_length[len(question)].append(options)
                else:
                    whole += options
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
        state = DynamicCache(config=self.passes.config)
        for first in range(0, len(shots), self.passes.tokens):
            self.passes.extend(state, [shots[first : first + self.passes.tokens]])
        self._shots, self._state = shots, state

    def _run_whole(self, job: Job, rows: list[Row]) -> None:
        """Nothing is kept after these rows, so padding at their end does no harm."""
        longest = max((len(row.ids) for row in rows), default=0)
        for batch in self.passes.batches(rows, most_rows=self._most_rows(longest)):
            inputs = self.passes.after(self._after_shots(len(batch)), [row.ids for row in batch])
            with self.passes.watching(job, batch, len(self._shots)):
                self.passes.read(job, batch, inputs)

    def _run_branching(self, job: Job, questions: list[list[Row]]) -> None:
        """Run each question once, which scores its options' first tokens. The rest go on from its cache."""
        asked, state = [question_row(rows) for rows in questions], self._after_shots(len(questions))
        with self.passes.watching(job, asked, len(self._shots)):
            logits = self.passes.extend(state, [row.context for row in asked])
        question_of = {index: number for number, row in enumerate(asked) for index in row.pairs}
        firsts = [(number, job.pairs[index].continuation[0], index) for index, number in question_of.items()]
        job.add_logprobs(logits, np.array(firsts))
        options = [Row(row.forced[:1], row.forced[1:], row.pairs) for row in chain(*questions) if row.forced]
        for batch in self.passes.batches(options, most_rows=self._most_rows(len(asked[0].context))):
            copied = self.passes.copied(state, [question_of[row.pairs[0]] for row in batch])
            self.passes.read(job, batch, self.passes.after(copied, [row.ids for row in batch]))

    def _after_shots(self, rows: int) -> Any:
        if not self._shots:
            return DynamicCache(config=self.passes.config)
        return self.passes.copied(self._state, [0] * rows)

    def _most_rows(self, length: int) -> int:
        return self.passes.most_copies(len(self._shots) + length + 1)


class CausalAdapter(LocalAdapter):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._ways: list[PackedTrie | CopiedStates] = []  # of sharing that are left to try, the fastest first
        if self.share_prefixes:
            # A trie needs attention in every layer, and through transformers' interface for it.
            layer_types = set(getattr(self.config, "layer_types", None) or ())
            if layer_types <= {"full_attention", "sliding_attention"} and takes_other_attention(self.model):
                self._ways.append(PackedTrie(self.passes))
            self._ways.append(CopiedStates(self.passes))
        self._checked_length = 0  # how long a prompt the first way has passed on; 0 before its first check
        sources = [type(module).__module__ for module in self.model.modules()]
        is_known_code = all(source.startswith(("transformers.", "torch.")) for source in sources)
        self._tested = self.config.model_type in TESTED and is_known_code

    @property
    def path(self) -> str:
        return self._ways[0].name if self._ways else "plain"

    def twin(self, pause: Callable[[], bool] | None = None) -> "CausalAdapter":
        """Return an adapter on the same weights, with its own cached prefix. `Passes` calls `pause`."""
        other = copy.copy(self)
        other.passes = Passes(self.model, self.name, pause)
        other._ways = [type(way)(other.passes) for way in self._ways]
        return other

    def run(self, job: Job) -> None:
        short = [index for index, pair in enumerate(job.pairs) if pair.length <= self.passes.alone_above]
        long = [index for index, pair in enumerate(job.pairs) if pair.length > self.passes.alone_above]
        if short:
            job.absorb(short, self._shared(job, short))
        job.absorb(long, self._plain(job.part(long)))

    def _plain(self, job: Job) -> Job:
        for batch in self.passes.batches(job.rows()):
            with self.passes.watching(job, batch):
                self.passes.read(job, batch, self.passes.padded([row.ids for row in batch]))
        return job

    def _shared(self, job: Job, indexes: list[int]) -> Job:
        """Run a part of the job in the fastest way that gives this model's own numbers."""
        while self._ways:
            try:
                with _refusing_on_model_errors(not self._tested):
                    return self._checked(self._ways[0], job.part(indexes))
            except Unshareable as reason:
                self._ways.pop(0)
                self._checked_length = 0
                slower = "by copying states, which is slower" if self._ways else "on the slower plain path"
                warn(f"{self.name} is scored {slower}: {reason}")
        return self._plain(job.part(indexes))

    def _checked(self, way: PackedTrie | CopiedStates, job: Job) -> Job:
        if not self._checked_length:
            # A cheap check that every model gets: a small trie that branches, cut from a real prompt.
            ids = (job.pairs[0].context + job.pairs[0].continuation)[-PROBE_TOKENS - 1 :]
            split = min(4, len(ids) - 1)
            endings = ids[split:], ids[split:][::-1]
            probe = Job([Pair(ids[:split], ending, split // 2) for ending in endings])
            way.run(probe)
            self._compare(probe, [0, 1])
            self._checked_length = 1
        way.run(job)
        longest = max(range(len(job.pairs)), key=lambda index: job.pairs[index].length)
        # Windows and chunked attention show only past some length, so each new longest prompt is checked.
        if not self._tested and job.pairs[longest].length > self._checked_length:
            last_in_trie = max(range(len(job.pairs)), key=lambda index: job.pairs[index].context)
            self._compare(job, [longest, last_in_trie])
            self._checked_length = job.pairs[longest].length
        return job

    def _compare(self, job: Job, indexes: list[int]) -> None:
        plain = self._plain(job.part(indexes))
        gap = _gap(job.totals[indexes], plain)
        if gap <= TOLERANCE.get(self.dtype, FLOAT32_TOLERANCE):
            return
        trials = [self._rounding(plain, seed) for seed in range(ROUNDING_TRIALS)]
        # Now and then rounding picks another expert. Only a tested architecture is allowed such a jump.
        if gap > ROUNDING_MARGIN * (max(trials) if self._tested else np.median(trials)):
            raise Unshareable(f"sharing prefixes moved a log-probability by {gap:.2g}")

    def _rounding(self, plain: Job, seed: int) -> float:
        """How far the plain path's scores move if each embedding is rounded up or down at random."""
        generator = torch.Generator().manual_seed(seed)

        def nudged(_module: Any, _ids: Any, embedded: Tensor) -> Tensor:
            steps = torch.randint(-1, 2, embedded.shape, generator=generator).to(embedded)
            return embedded + embedded * steps * torch.finfo(self.model.dtype).eps / 2

        with self.model.get_input_embeddings().register_forward_hook(nudged):
            return _gap(self._plain(Job(plain.pairs)).totals, plain)


def _gap(totals: np.ndarray, plain: Job) -> float:
    """The largest difference for one token. Rounding errors grow with the root of the number of tokens."""
    tokens = [len(pair.continuation) for pair in plain.pairs]
    return np.max(np.abs(totals[:, 0] - plain.totals[:, 0]) / np.sqrt(tokens))


@contextmanager
def _refusing_on_model_errors(model_is_unknown: bool) -> Iterator[None]:
    """Unknown code may trip over a packed or cached input. Only an error from within it is a refusal."""
    try:
        yield
    except MODEL_ERRORS as error:
        calls = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        # `logits_at` calls the model, which calls back into our attention.
        in_model = logits_at.__code__ in calls[:-1] and trie_attention.__code__ not in calls
        if not (model_is_unknown and in_model) or is_out_of_memory(error) or isinstance(error, LlmcalError):
            raise
        raise Unshareable(f"its own code fails on a shared input ({first_line(error)})") from error
