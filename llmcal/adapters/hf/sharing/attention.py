"""Attention over a depth-first trie, registered with transformers as an attention implementation.

Each layer keeps the keys and values of one root-to-node path. Nodes are taken in small blocks, and a
block attends to its first node's ancestors and to itself, so the cost follows a node's depth and not the
pass's size.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from llmcal.adapters.hf.internals import attention_named
from llmcal.adapters.hf.job import Unshareable
from llmcal.adapters.hf.sharing.trie import visibility

NAME = "llmcal_trie"
# Tensors that models hand to every attention implementation, and that do not change its result.
HARMLESS_ARGUMENTS = {"position_ids", "cache_position", "position_embeddings"}

MAX_PADDING = 1.5  # of a block's keys, to share a kernel call with a deeper block
FUSED_FROM_KEYS = 256  # with fewer keys, plain matrix products beat the CPU's fused kernel
MAX_KEYS_PER_QUERY = 8  # bounds the copies of a long prefix that one call holds

PathCache = dict[int, tuple[Tensor, Tensor]]  # by layer: keys and values, each (depth, Hk, D)


@dataclass(frozen=True)
class Form:
    """How one layer attends."""

    scale: float
    window: int | None
    cap: float | None
    sinks: Tensor | None  # (H,) a logit for each head, which takes attention and gives nothing


def _mixed(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, form: Form) -> Tensor:
    """q (blocks, Hk, H / Hk * B, D), k and v (blocks, Hk, L, D) -> like q"""
    few_keys = q.is_cpu and q.dtype == torch.float32 and k.shape[2] < FUSED_FROM_KEYS
    if not few_keys and not form.cap and form.sinks is None:
        return scaled_dot_product_attention(q, k, v, mask, scale=form.scale)
    logits = q @ k.mT
    if form.cap:
        logits.mul_(form.scale / form.cap).tanh_()
    torch.add(mask, logits, alpha=form.cap or form.scale, out=logits)
    mixed = logits.softmax(dim=-1, dtype=torch.float32).to(v.dtype) @ v
    if form.sinks is None:
        return mixed
    sinks = form.sinks.repeat_interleave(q.shape[1] * q.shape[2] // len(form.sinks)).view(*q.shape[1:3], 1)
    return mixed * torch.sigmoid(logits.float().logsumexp(dim=-1, keepdim=True) - sinks).to(v.dtype)


@dataclass
class _Batch:
    """Blocks that see about as many keys, padded to one shape."""

    queries: np.ndarray  # (blocks, B) nodes; a short block repeats its last
    keys: np.ndarray  # (blocks, L) rows of the path followed by the pass
    visible: np.ndarray  # (blocks, B, L)
    depths: tuple[np.ndarray, np.ndarray]  # of the queries and of the keys
    tensors: dict[Any, tuple[Tensor, ...]] = field(default_factory=dict)

    def on(self, query: Tensor, key_heads: int, window: int | None) -> tuple[Tensor, ...]:
        """Flat (token, head) indexes of the queries and of the keys, and the additive mask.

        Heads that share keys become extra rows of queries, so that the keys are never repeated.
        """
        heads = query.shape[1]
        if (place := (query.device, query.dtype, heads, key_heads, window)) not in self.tensors:
            visible = self.visible
            if window:
                visible = visible & (self.depths[0][:, :, None] - self.depths[1][:, None, :] < window)
            arrays = (
                self.queries[:, None, :] * heads + np.arange(heads)[:, None],  # (blocks, H, B)
                self.keys[:, None, :] * key_heads + np.arange(key_heads)[:, None],  # (blocks, Hk, L)
                np.tile(~visible[:, None], (1, 1, heads // key_heads, 1)),  # (blocks, 1, H / Hk * B, L)
            )
            queries, keys, hidden = (torch.from_numpy(array).to(query.device) for array in arrays)
            mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            self.tensors[place] = queries.flatten(), keys.flatten(), mask
        return self.tensors[place]


class TriePass:
    """One forward pass over consecutive nodes of a trie."""

    def __init__(self, depths: np.ndarray, cache: PathCache, block_size: int) -> None:
        self.cache, self.size, self.layers_run = cache, len(depths), 0
        self.known = int(depths[0])  # how much of the cached path the first node hangs from
        self.depths = np.concatenate([np.arange(self.known), depths])
        path, blocks = np.arange(self.known), []
        for start in range(0, self.size, block_size):
            nodes = np.arange(start, min(start + block_size, self.size))
            keys = np.concatenate([path[: depths[start]], nodes + self.known])
            visible = visibility(depths[nodes])
            path = keys[visible[-1]]
            filled = np.minimum(np.arange(min(block_size, self.size)), len(nodes) - 1)
            blocks.append((nodes[filled], keys, visible[filled]))
        self.path = torch.from_numpy(path)
        self.batches = list(self._batched(blocks))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        """query (N, H, D), key (N, Hk, D), value (N, Hk, Dv) -> (N, H, Dv)"""
        output = query.new_empty(*query.shape[:2], value.shape[2])
        key, value = self._after_path(key, value)
        flat = [x.reshape(-1, x.shape[2]) for x in (query, key, value)]
        for batch in self.batches:
            nodes, rows, mask = batch.on(query, key.shape[1], form.window)
            q, k, v = (
                x.index_select(0, index).view(len(mask), key.shape[1], -1, x.shape[1])
                for x, index in zip(flat, (nodes, rows, rows), strict=True)
            )
            output.flatten(0, 1).index_copy_(0, nodes, _mixed(q, k, v, mask, form).flatten(0, 2))
        return output

    def _after_path(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Put this layer's cached path before the pass, and cache the path of the pass's last node."""
        layer = self.layers_run
        self.layers_run += 1
        if self.known:
            past_key, past_value = self.cache[layer]
            key = torch.cat([past_key[: self.known], key])
            value = torch.cat([past_value[: self.known], value])
        self.path = self.path.to(key.device)
        self.cache[layer] = key.index_select(0, self.path), value.index_select(0, self.path)
        return key, value

    def _batched(self, blocks: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Iterator[_Batch]:
        blocks.sort(key=lambda block: -len(block[1]))
        while blocks:
            width = len(blocks[0][1])
            most = max(1, MAX_KEYS_PER_QUERY * self.size // width)
            count = sum(len(keys) * MAX_PADDING >= width for _, keys, _ in blocks[:most])
            batch, blocks = blocks[:count], blocks[count:]
            queries = np.stack([nodes for nodes, _, _ in batch])
            keys, visible = np.zeros((count, width), int), np.zeros((*queries.shape, width), bool)
            for i, (_, rows, seen) in enumerate(batch):
                keys[i, : len(rows)], visible[i, :, : len(rows)] = rows, seen
            yield _Batch(queries, keys, visible, (self.depths[queries + self.known], self.depths[keys]))


_current: ContextVar[TriePass] = ContextVar(NAME)


@contextmanager
def attending(config: Any, trie_pass: TriePass) -> Iterator[None]:
    AttentionInterface.register(NAME, _trie_attention)
    token = _current.set(trie_pass)
    try:
        with attention_named(config, NAME):
            yield
    finally:
        _current.reset(token)


def _trie_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    trie_pass = _current.get()
    sinks = options.pop("s_aux", None)
    extras = {name for name, option in options.items() if isinstance(option, Tensor)} - HARMLESS_ARGUMENTS
    if extras or attention_mask is not None:
        raise Unshareable(f"its attention takes {', '.join(sorted(extras)) or 'a mask of its own'}")
    if query.shape[2] != trie_pass.size or key.shape[2] != trie_pass.size:
        raise Unshareable("it adds tokens of its own to the input")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    form = Form(scale, options.get("sliding_window"), options.get("softcap"), sinks)
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return trie_pass.attend(query, key, value, form)[None], None
