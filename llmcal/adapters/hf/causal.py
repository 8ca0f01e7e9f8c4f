"""Causal models: shared prefixes where they give the plain forward pass's numbers, else that pass."""

import copy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmcal.adapters.hf import internals
from llmcal.adapters.hf.job import Job, Pair, Unshareable
from llmcal.adapters.hf.local import LocalAdapter
from llmcal.adapters.hf.passes import MODEL_ERRORS, Passes, is_out_of_memory, logits_at
from llmcal.adapters.hf.patches import wrapped
from llmcal.adapters.hf.sharing import attention
from llmcal.adapters.hf.sharing.copied import CopiedStates
from llmcal.adapters.hf.sharing.packed import PackedTrie
from llmcal.errors import LlmcalError, first_line, warn

# Architectures whose fast path the test suite holds against a plain forward pass.
TESTED = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl_text", "qwen3_vl_text"),
    *("gemma2", "gemma3_text", "gpt2", "gpt_neox", "phi3", "gpt_oss", "smollm3"),
    *("qwen3_5_text", "lfm2", "llama4_text"),
}
PROBE_TOKENS = 8
# A gap between the two paths that always passes, for one token.
TOLERANCE, FLOAT32_TOLERANCE = {"bfloat16": 0.05, "float16": 0.01}, 5e-4
# A larger gap passes if it is at most this many times what rounding does to the plain path.
ROUNDING_MARGIN, ROUNDING_TRIALS = 2.5, 5

Sharing = PackedTrie | CopiedStates


class CausalAdapter(LocalAdapter):
    def __post_init__(self) -> None:
        super().__post_init__()
        model = self.model
        # The ways to share that are left to try, the fastest first.
        self._ways: list[Sharing] = [PackedTrie(self.passes)] if _can_pack(model, self.config) else []
        self._ways = [*self._ways, CopiedStates(self.passes)] if self.share_prefixes else []
        self._checked_length = 0
        known_code = all(type(m).__module__.startswith(("transformers.", "torch.")) for m in model.modules())
        self._tested = self.config.model_type in TESTED and known_code

    @property
    def path(self) -> str:
        return self._ways[0].name if self._ways else "plain"

    def twin(self, pause: Callable[[], bool] | None = None) -> "CausalAdapter":
        """On the same weights, with a cached prefix of its own. `pause` is as in `Passes`."""
        other = copy.copy(self)
        other.passes = Passes(self.model, self.name, pause)
        other._ways = [type(way)(other.passes) for way in self._ways]
        return other

    def run(self, job: Job) -> None:
        short = [index for index, pair in enumerate(job.pairs) if pair.length <= self.passes.alone_above]
        shared = self._shared(job.part(short)) if short else None
        if shared:
            job.absorb(short, shared)
        rest = sorted(set(range(len(job.pairs))) - set(short if shared else ()))
        job.absorb(rest, self._plain(job.part(rest)))

    def _plain(self, job: Job) -> Job:
        for batch in self.passes.batches(job.rows()):
            ids, mask = self.passes.padded([row.context + row.forced for row in batch])
            with self.passes.watching(job, batch):
                self.passes.read(job, batch, mask, input_ids=ids, attention_mask=mask, use_cache=False)
        return job

    def _shared(self, job: Job) -> Job | None:
        """None if no way of sharing gives this model's own numbers."""
        while self._ways:
            try:
                with _refusing_on_model_errors(not self._tested):
                    return self._checked(self._ways[0], replace(job, summaries={}))
            except Unshareable as reason:
                self._ways.pop(0)
                self._checked_length = 0
                slower = "by copying states, which is slower" if self._ways else "on the slower plain path"
                warn(f"{self.name} is scored {slower}: {reason}")
        return None

    def _checked(self, way: Sharing, job: Job) -> Job:
        if not self._checked_length:
            # A cheap check that every model gets: a small trie that branches, cut from a real prompt.
            ids = (job.pairs[0].context + job.pairs[0].continuation)[-PROBE_TOKENS - 1 :]
            split = min(4, len(ids) - 1)
            endings = ids[split:], ids[split:][::-1]
            probe = Job([Pair(ids[:split], ending, split // 2) for ending in endings], [1.0])
            way.run(probe)
            self._compare(probe, [0, 1])
            self._checked_length = 1
        way.run(job)
        longest = max(range(len(job.pairs)), key=lambda index: job.pairs[index].length)
        # Windows and chunked attention show only past some length, so each new longest prompt is checked.
        if not self._tested and job.pairs[longest].length > self._checked_length:
            deepest = max(range(len(job.pairs)), key=lambda index: job.pairs[index].context)
            self._compare(job, [longest, deepest])
            self._checked_length = job.pairs[longest].length
        return job

    def _compare(self, job: Job, indexes: list[int]) -> None:
        plain = self._plain(job.part(indexes))
        gap = np.abs(job.readings()[indexes] - plain.readings()).max()
        if gap <= TOLERANCE.get(self.dtype, FLOAT32_TOLERANCE):
            return
        trials = [self._rounding(plain, seed) for seed in range(ROUNDING_TRIALS)]
        # Now and then rounding picks another expert. Only a tested architecture is allowed such a jump.
        if gap > ROUNDING_MARGIN * (max(trials) if self._tested else np.median(trials)):
            moved = "a hidden state" if job.states_only else "a log-probability"
            raise Unshareable(f"sharing prefixes moved {moved} by {gap:.2g}")

    def _rounding(self, plain: Job, seed: int) -> float:
        """How far the plain path's readings move if each embedding is rounded up or down at random."""
        generator = torch.Generator().manual_seed(seed)

        def nudged(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            embedded = original(*args, **kwargs)
            steps = torch.randint(-1, 2, embedded.shape, generator=generator).to(embedded)
            return embedded + embedded * steps * torch.finfo(self.model.dtype).eps / 2

        with wrapped(self.model.get_input_embeddings(), nudged):
            again = self._plain(replace(plain, summaries={}))
        return np.abs(again.readings() - plain.readings()).max()


@contextmanager
def _refusing_on_model_errors(model_is_unknown: bool) -> Iterator[None]:
    """Unknown code may trip over a packed or cached input. Only an error from within it is a refusal."""
    try:
        yield
    except MODEL_ERRORS as error:
        calls = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        # `logits_at` calls the model, which calls back into our attention.
        in_our_attention = any(call.co_filename == attention.__file__ for call in calls)
        in_model = logits_at.__code__ in calls[:-1] and not in_our_attention
        if not (model_is_unknown and in_model) or is_out_of_memory(error) or isinstance(error, LlmcalError):
            raise
        raise Unshareable(f"its own code fails on a shared input ({first_line(error)})") from error


def _can_pack(model: Any, config: Any) -> bool:
    """A trie needs attention in every layer, and through transformers' interface for it."""
    kinds = set(getattr(config, "layer_types", None) or ())
    only_attention = kinds <= {"full_attention", "sliding_attention"}
    return only_attention and internals.takes_other_attention(model)
