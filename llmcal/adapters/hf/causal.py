"""Causal models: shared prefixes where they give the plain forward pass's numbers, else that pass."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from llmcal.adapters.hf.local import UNLIMITED_LENGTH, LocalAdapter, Pair, distinct_rows, is_out_of_memory
from llmcal.adapters.hf.sharing.attention import Unshareable
from llmcal.adapters.hf.sharing.packed import SharedPrefixes
from llmcal.errors import first_line, warn

# Architectures whose fast path the test suite holds against a plain forward pass.
TESTED = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma2", "gemma3_text", "gpt2", "gpt_neox", "phi3"),
}
PROBE_TOKENS = 8
# The largest gap between the two paths that rounding explains, for one token.
TOLERANCE = {"bfloat16": 0.5, "float16": 0.1}
FLOAT32_TOLERANCE = 5e-4


class CausalAdapter(LocalAdapter):
    def __init__(self, model: Any, tokenizer: Any, **options: Any) -> None:
        super().__init__(model, tokenizer, **options)
        self._shared: SharedPrefixes | None = None
        self._checked_length = 0
        self._rope_limit = _rope_limit(self.config)
        own_code = all(type(m).__module__.startswith(("transformers.", "torch.")) for m in model.modules())
        self._tested = self.config.model_type in TESTED and own_code

    def score_pairs(self, pairs: Sequence[Pair], temperatures: Sequence[float]) -> np.ndarray:
        totals = np.zeros((len(pairs), len(temperatures)))
        plain = np.array([not self.share_prefixes or _length(pair) > self._rope_limit for pair in pairs])
        if not plain.all():
            try:
                totals[~plain] = self._fast(list(compress(pairs, ~plain)), temperatures)
            except Exception as error:  # unknown model code can fail in any way on a trie
                if is_out_of_memory(error):
                    raise
                warn(f"{self.name} is scored on the slower plain path: {first_line(error)}")
                self.share_prefixes, self._shared, plain[:] = False, None, True
        if plain.any():
            totals[plain] = self._plain(list(compress(pairs, plain)), temperatures)
        return totals

    def _plain(self, pairs: Sequence[Pair], temperatures: Sequence[float]) -> np.ndarray:
        totals = np.zeros((len(pairs), len(temperatures)))
        for batch in self.batches(distinct_rows(pairs), alone_above=self._rope_limit):
            ids, mask = self.padded([row.context + row.forced for row in batch])
            padding = (mask == 0).sum(dim=1).tolist()
            self.read_batch(batch, padding, pairs, temperatures, totals, input_ids=ids, attention_mask=mask)
        return totals

    def _fast(self, pairs: Sequence[Pair], temperatures: Sequence[float]) -> np.ndarray:
        if self._shared is None:
            _refuse_known_obstacles(self.model, self.config)
            self._shared = self._probed(SharedPrefixes(self.model), pairs[0])
        totals = self._shared.score(pairs, temperatures, self.pass_tokens, self.max_reads)
        longest = max(range(len(pairs)), key=lambda i: _length(pairs[i]))
        # Windows and chunked attention show only past some length, so each new record is checked.
        if not self._tested and _length(pairs[longest]) > self._checked_length:
            last = max(range(len(pairs)), key=pairs.__getitem__)  # the farthest into the trie
            checked = [longest, last]
            self._compare([pairs[i] for i in checked], totals[checked, temperatures.index(1.0)])
            self._checked_length = _length(pairs[longest])
        return totals

    def _probed(self, shared: SharedPrefixes, pair: Pair) -> SharedPrefixes:
        """A cheap check that every model gets: a small trie that branches, cut from a real prompt."""
        ids = (pair[0] + pair[1])[-PROBE_TOKENS - 1 :]
        probe = [(ids[:1], ids[1:]), (ids[:1], ids[:0:-1])]
        self._compare(probe, shared.score(probe, [1.0], self.pass_tokens, self.max_reads)[:, 0])
        return shared

    def _compare(self, pairs: Sequence[Pair], fast: np.ndarray) -> None:
        gaps = np.abs(fast - self._plain(pairs, [1.0])[:, 0])
        allowed = TOLERANCE.get(self.dtype, FLOAT32_TOLERANCE) * np.sqrt([len(c) for _, c in pairs])
        if (gaps > allowed).any():
            raise Unshareable(f"sharing prefixes moved a log-probability by {gaps.max():.2g}")


def _length(pair: Pair) -> int:
    return len(pair[0]) + len(pair[1]) - 1


def _refuse_known_obstacles(model: Any, config: Any) -> None:
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or getattr(model, "_is_stateful", False):
        raise Unshareable(f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers")
    if not model._can_set_attn_implementation():
        raise Unshareable("its attention does not use transformers' attention interface")


def _rope_limit(config: Any) -> int:
    """The length past which LongRoPE changes every position's encoding, by the input's length."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return UNLIMITED_LENGTH
    return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
