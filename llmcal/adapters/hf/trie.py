"""The fast path of causal models: prompts are packed into a token trie, so each prefix is computed once.

The trie is laid out depth first, and goes through the model as one sequence with an attention of its own.
Each layer keeps the keys and values of one root-to-node path. Nodes are taken in small blocks, and a
block attends to its first node's ancestors and to itself, so the cost follows a node's depth and not the
pass's size.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from llmcal.adapters.hf.passes import Job, Pair, Passes, Unshareable, joined, layers_of, logits_at, tapping
from llmcal.adapters.hf.patches import attention_named, wrapped
from llmcal.adapters.hf.prompting import Ids, common_length

NAME = "llmcal_trie"
# Of the tensors that models hand to their attention, the first is in `Form`, and the rest change nothing.
KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position", "position_embeddings"}

MAX_PADDING = 1.5  # of a block's keys, to share a kernel call with a deeper block
FUSED_FROM_KEYS = 256  # with fewer keys, plain matrix products beat the CPU's fused kernel
MAX_KEYS_PER_QUERY = 8  # bounds the copies of a long prefix that one call holds

P = ParamSpec("P")
PathCache = dict[int, tuple[Tensor, Tensor]]  # by layer: keys and values, each (depth, Hk, D)
# Nodes to a block of attention. A larger block wastes work on its own mask, and copies a prefix less often.
SHALLOW_BLOCK_SIZE, DEEP_BLOCK_SIZE, ACCELERATOR_BLOCK_SIZE = 32, 64, 128
DEEP_FROM = 256


@dataclass(frozen=True)
class Trie:
    tokens: np.ndarray  # (N,) in depth-first order
    depths: np.ndarray  # (N,) the position of each node in its sequence
    reads: np.ndarray  # (R, 3) node, token predicted there, index of the pair; sorted by node
    last_path: Ids  # the tokens from the root to the last node
    questions: dict[int, np.ndarray]  # by the index of each watched pair: the nodes of its question


def build(pairs: Sequence[Pair], cached: Ids) -> Trie:
    """Lay out the pairs, leaving out the start that they share with `cached`."""
    inputs = [pair.context + pair.continuation[:-1] for pair in pairs]
    # A position whose logits or states are read must be computed, even if its keys and values are at hand.
    first_read = min(pair.question.start if pair.watched else len(pair.context) - 1 for pair in pairs)
    previous = cached[:first_read]
    path = [-1] * len(previous)  # the node at each depth of the previous sequence
    tokens: Ids = []
    depths: list[int] = []
    reads: list[tuple[int, int, int]] = []
    questions = {}
    for index in sorted(range(len(pairs)), key=inputs.__getitem__):
        sequence, pair = inputs[index], pairs[index]
        shared = common_length(previous, sequence)
        path[shared:] = range(len(tokens), len(tokens) + len(sequence) - shared)
        tokens += sequence[shared:]
        depths += range(shared, len(sequence))
        for place, token in enumerate(pair.continuation, len(pair.context) - 1):
            reads.append((path[place], token, index))
        if pair.watched:
            questions[index] = np.array(path[pair.question.start : pair.question.stop])
        previous = sequence
    return Trie(np.array(tokens), np.array(depths), np.array(sorted(reads)), previous, questions)


def visibility(depths: np.ndarray) -> np.ndarray:
    """(B, depths[0] + B): what each of B consecutive nodes may attend to.

    The first columns are the ancestors of the first node, by depth; the rest are the B nodes.
    """
    order = np.arange(len(depths))
    on_path = np.arange(depths[0]) < np.minimum.accumulate(depths)[:, None]
    # In depth-first order, j is an ancestor of i until a node no deeper than j comes between them.
    ended = (order[:, None] > order) & (depths[:, None] <= depths)
    within = (order[:, None] >= order) & ~np.logical_or.accumulate(ended, axis=0)
    return np.hstack([on_path, within])


class Form(TypedDict, total=False):
    """How one layer attends, in the names that transformers passes."""

    scaling: float | None
    sliding_window: int | None
    softcap: float | None
    s_aux: Tensor | None  # (H,) each head's sink: a logit that takes attention and gives nothing


def _mixed(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, form: Form) -> Tensor:
    """q (blocks, Hk, H / Hk * B, D), k and v (blocks, Hk, L, D) -> like q"""
    scale, cap, sinks = form.get("scaling") or q.shape[-1] ** -0.5, form.get("softcap"), form.get("s_aux")
    few_keys = q.is_cpu and q.dtype == torch.float32 and k.shape[2] < FUSED_FROM_KEYS
    if not few_keys and not cap and sinks is None:
        return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    logits = q @ k.mT
    if cap:
        logits.mul_(scale / cap).tanh_()
    torch.add(mask, logits, alpha=cap or scale, out=logits)
    mixed = logits.softmax(dim=-1, dtype=torch.float32).to(v.dtype) @ v
    if sinks is None:
        return mixed
    sinks = sinks.repeat_interleave(q.shape[1] * q.shape[2] // len(sinks)).view(*q.shape[1:3], 1)
    return mixed * torch.sigmoid(logits.float().logsumexp(dim=-1, keepdim=True) - sinks).to(v.dtype)


class _Block(NamedTuple):
    queries: np.ndarray  # (B,) nodes; a short block repeats its last
    keys: np.ndarray  # (L,) rows of the path followed by the pass
    visible: np.ndarray  # (B, L)


class _Batch:
    """Blocks that see about as many keys, padded to one shape. The first block has the most."""

    def __init__(self, blocks: list[_Block], depths: np.ndarray, known: int) -> None:
        self.queries = np.stack([block.queries for block in blocks])  # (blocks, B)
        self.keys = np.zeros((len(blocks), len(blocks[0].keys)), int)  # (blocks, L)
        self.visible = np.zeros((len(blocks), *blocks[0].visible.shape), bool)  # (blocks, B, L)
        for number, block in enumerate(blocks):
            self.keys[number, : len(block.keys)] = block.keys
            self.visible[number, :, : len(block.keys)] = block.visible
        self.query_depths, self.key_depths = depths[self.queries + known], depths[self.keys]
        self.tensors: dict[Any, tuple[Tensor, ...]] = {}  # layers of one shape share what `on` gives

    def on(self, query: Tensor, key_heads: int, window: int | None) -> tuple[Tensor, ...]:
        """Flat (token, head) indexes of the queries and of the keys, and the additive mask.

        Heads that share keys become extra rows of queries, so that the keys are never repeated.
        """
        heads = query.shape[1]
        if (place := (query.device, query.dtype, heads, key_heads, window)) not in self.tensors:
            visible = self.visible
            if window:
                visible = visible & (self.query_depths[:, :, None] - self.key_depths[:, None, :] < window)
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
            blocks.append(_Block(nodes[filled], keys, visible[filled]))
        self.path = torch.from_numpy(path)
        self.batches = list(self._batched(blocks))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        """query (N, H, D), key (N, Hk, D), value (N, Hk, Dv) -> (N, H, Dv)"""
        output = query.new_empty(*query.shape[:2], value.shape[2])
        key, value = self._after_path(key, value)
        flat = [x.reshape(-1, x.shape[2]) for x in (query, key, value)]
        for batch in self.batches:
            nodes, rows, mask = batch.on(query, key.shape[1], form.get("sliding_window"))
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

    def _batched(self, blocks: list[_Block]) -> Iterator[_Batch]:
        blocks.sort(key=lambda block: -len(block.keys))
        while blocks:
            width = len(blocks[0].keys)
            most = max(1, MAX_KEYS_PER_QUERY * self.size // width)
            count = sum(len(block.keys) * MAX_PADDING >= width for block in blocks[:most])
            yield _Batch(blocks[:count], self.depths, self.known)
            blocks = blocks[count:]


_current: ContextVar[TriePass] = ContextVar(NAME)


@contextmanager
def attending(config: Any, trie_pass: TriePass) -> Iterator[None]:
    AttentionInterface.register(NAME, trie_attention)
    token = _current.set(trie_pass)
    try:
        with attention_named(config, NAME):
            yield
    finally:
        _current.reset(token)


def trie_attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **form: Unpack[Form]
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, in place of its own attention."""
    trie_pass = _current.get()
    extras = {name for name, option in form.items() if isinstance(option, Tensor)} - KNOWN_TENSORS
    if extras or attention_mask is not None:
        raise Unshareable(f"its attention takes {', '.join(sorted(extras)) or 'a mask of its own'}")
    if query.shape[2] != trie_pass.size or key.shape[2] != trie_pass.size:
        raise Unshareable("it adds tokens of its own to the input")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return trie_pass.attend(query, key, value, form)[None], None


class PackedTrie:
    """Keeps the last path between calls, so that a task's shots are computed once."""

    name = "shared prefixes"

    def __init__(self, passes: Passes) -> None:
        self.passes, self.model, self.config = passes, passes.model, passes.config
        self.decoder = self.model.get_decoder()
        self.cache: PathCache = {}
        self.cached: Ids = []
        layers = layers_of(self.decoder, self.config.num_hidden_layers)
        self.last_mlp = getattr(layers[-1], "mlp", None) if layers else None

    def run(self, job: Job) -> None:
        if not self.cached:
            self.cache = {}
        tree = build(job.pairs, self.cached)
        self.cached = []  # the cache is in no known state if a pass fails
        read_nodes = np.unique(tree.reads[:, 0])
        start = 0
        while start < len(tree.tokens):
            stop = self._end_of_pass(start, len(tree.tokens), read_nodes, self.passes.give_way())
            self._run_pass(job, tree, start, stop)
            start = stop
        self.cached = tree.last_path

    def _end_of_pass(self, start: int, size: int, read_nodes: np.ndarray, tokens: int) -> int:
        """What is left goes into passes of even size, unless one would read too many logits."""
        passes_left = ceil((size - start) / tokens)
        stop = start + ceil((size - start) / passes_left)
        ahead = read_nodes[read_nodes >= start]
        return min(stop, int(ahead[self.passes.reads])) if len(ahead) > self.passes.reads else stop

    def _run_pass(self, job: Job, tree: Trie, start: int, stop: int) -> None:
        reads = tree.reads[slice(*np.searchsorted(tree.reads[:, 0], [start, stop]))]
        nodes, rows = np.unique(reads[:, 0], return_inverse=True)
        with tapping(self.decoder, self.config.num_hidden_layers, job.watches) as tapped:
            logits = self._forward(tree.tokens[start:stop], tree.depths[start:stop], nodes - start)
        if len(reads):
            job.add_logprobs(logits, np.column_stack([rows, reads[:, 1:]]))
        if tree.questions:
            (states,) = joined(tapped, stop - start)
            for index, question in tree.questions.items():
                if len(here := question[(question >= start) & (question < stop)]):
                    job.add_states(states[here - start], index, ends_question=question[-1] < stop)

    def _forward(self, tokens: np.ndarray, depths: np.ndarray, read: np.ndarray) -> Tensor:
        device = self.passes.device
        block_size = DEEP_BLOCK_SIZE if np.median(depths) >= DEEP_FROM else SHALLOW_BLOCK_SIZE
        block_size = block_size if device.type == "cpu" else ACCELERATOR_BLOCK_SIZE
        trie_pass = TriePass(depths, self.cache, block_size)
        read = read if len(read) else np.array([0])  # not every layer accepts an empty input
        ids, positions = (torch.tensor(array[None], device=device) for array in (tokens, depths))
        inputs = {"input_ids": ids, "position_ids": positions}
        only_read = partial(_only_at, torch.from_numpy(read))
        shortcut = nullcontext() if self.last_mlp is None else wrapped(self.last_mlp, only_read)
        with attending(self.config, trie_pass), shortcut:
            logits = logits_at(self.model, [(0, node - len(tokens)) for node in read.tolist()], inputs)
        if trie_pass.layers_run < self.config.num_hidden_layers:
            raise Unshareable("not all of its layers use transformers' attention interface")
        return logits


def _only_at(
    read: Tensor, mlp: Callable[Concatenate[Tensor, P], Any], x: Tensor, /, *args: P.args, **kwargs: P.kwargs
) -> Any:
    """No later token depends on the last layer's MLP, so it is needed only at the nodes that are read."""
    if args or kwargs or x.ndim != 3:
        return mlp(x, *args, **kwargs)
    result = mlp(x[:, read], *args, **kwargs)
    # Some mixtures of experts also give their router's scores.
    output, *others = result if isinstance(result, tuple) else (result,)
    whole = output.new_zeros(x.shape).index_copy_(1, read.to(output.device), output)
    return (whole, *others) if isinstance(result, tuple) else whole
