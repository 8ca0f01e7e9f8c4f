"""Attention over a depth-first trie, registered with transformers as an attention implementation.

Each layer keeps the keys and values of one root-to-node path. Nodes are taken in small blocks, and a
block attends to that path and to itself, so the cost follows a node's depth and not the pass's size.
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

from llmcal.adapters.trie import visibility

NAME = "llmcal_trie"
# Tensors that models hand to every attention implementation, and that do not change its result.
HARMLESS_ARGUMENTS = {"position_ids", "cache_position", "position_embeddings"}

PathCache = list[Tensor]  # by layer: (key-value heads, capacity, key size + value size)


class Unshareable(Exception):
    """This model's attention cannot be run over a trie."""


@dataclass
class _Block:
    nodes: slice
    depths: np.ndarray  # (B,)
    visible: np.ndarray  # (B, depths[0] + B)
    masks: dict[Any, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The last node's ancestors in this block become the end of the path.
        own = np.flatnonzero(self.visible[-1, self.depths[0] :])
        self.kept = torch.from_numpy(own + self.depths[0])
        self.path_end = slice(self.depths[own[0]], self.depths[-1] + 1)
        self.is_chain = len(own) == len(self.depths)

    def mask(self, like: Tensor, groups: int, window: int | None) -> Tensor:
        key = like.device, like.dtype, groups, window
        if key not in self.masks:
            visible = self.visible
            if window:
                key_depths = np.concatenate([np.arange(self.depths[0]), self.depths])
                visible = visible & (self.depths[:, None] - key_depths < window)
            hidden = torch.from_numpy(~visible).to(like.device).repeat(groups, 1)
            self.masks[key] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            self.kept = self.kept.to(like.device)
        return self.masks[key]


class TriePass:
    """One forward pass over consecutive nodes of a trie."""

    def __init__(self, depths: np.ndarray, cache: PathCache, block_size: int) -> None:
        self.cache, self.size, self.layers_run = cache, len(depths), 0
        self.capacity = int(depths.max()) + block_size
        spans = [slice(start, start + block_size) for start in range(0, len(depths), block_size)]
        self.blocks = [_Block(span, depths[span], visibility(depths[span])) for span in spans]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """query (H, N, D), key (Hk, N, D), value (Hk, N, Dv) -> (N, H, Dv)"""
        heads, key_size = key.shape[0], key.shape[2]
        groups = query.shape[0] // heads
        path = self._path(key, key_size + value.shape[2])
        output = query.new_empty(self.size, query.shape[0], value.shape[2])
        for block in self.blocks:
            start, size = block.depths[0], len(block.depths)
            keys, values = path[None, :, : start + size].split([key_size, value.shape[2]], dim=-1)
            keys[0, :, start:], values[0, :, start:] = key[:, block.nodes], value[:, block.nodes]
            # Heads that share keys become extra rows of queries, so the keys are never repeated.
            queries = query[:, block.nodes].reshape(1, heads, groups * size, key_size)
            mask = block.mask(query, groups, window)
            if cap is None:
                mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            else:
                weights = (queries @ keys.mT * (scale / cap)).tanh() * cap + mask
                mixed = weights.softmax(dim=-1, dtype=torch.float32).to(values.dtype) @ values
            output[block.nodes] = mixed.reshape(heads * groups, size, -1).transpose(0, 1)
            if not block.is_chain:
                path[:, block.path_end] = path[:, block.kept.to(path.device)]
        return output

    def _path(self, key: Tensor, width: int) -> Tensor:
        layer = self.layers_run
        self.layers_run += 1
        if layer == len(self.cache):
            self.cache.append(key.new_empty(key.shape[0], 0, width))
        if (missing := self.capacity - self.cache[layer].shape[1]) > 0:
            self.cache[layer] = nn.functional.pad(self.cache[layer], (0, 0, 0, missing))
        return self.cache[layer]


_current: ContextVar[TriePass] = ContextVar(NAME)


@contextmanager
def attending(config: Any, trie_pass: TriePass) -> Iterator[None]:
    original, token = config._attn_implementation, _current.set(trie_pass)
    config._attn_implementation = NAME
    try:
        yield
    finally:
        config._attn_implementation = original
        _current.reset(token)


def _trie_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    trie_pass = _current.get()
    extras = {name for name, option in options.items() if isinstance(option, Tensor)} - HARMLESS_ARGUMENTS
    if extras or attention_mask is not None:
        raise Unshareable(f"its attention takes {', '.join(sorted(extras)) or 'a mask of its own'}")
    if query.shape[2] != trie_pass.size or key.shape[2] != trie_pass.size:
        raise Unshareable("it adds tokens of its own to the input")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window, cap = options.get("sliding_window"), options.get("softcap")
    return trie_pass.attend(query[0], key[0], value[0], scale, window, cap)[None], None


AttentionInterface.register(NAME, _trie_attention)
