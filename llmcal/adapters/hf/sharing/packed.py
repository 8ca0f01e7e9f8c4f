"""The fast path of causal models: run a trie through the model, a pass at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmcal.adapters.hf.job import Job, Unshareable, joined, layers_of, tapping
from llmcal.adapters.hf.passes import Passes, logits_at, token_logprobs
from llmcal.adapters.hf.patches import wrapped
from llmcal.adapters.hf.sharing import trie
from llmcal.adapters.hf.sharing.attention import PathCache, TriePass, attending
from llmcal.adapters.hf.tokens import Ids

# Nodes to a block of attention. A larger block wastes work on its own mask, and copies a prefix less often.
SHALLOW_BLOCK_SIZE, DEEP_BLOCK_SIZE, ACCELERATOR_BLOCK_SIZE = 32, 64, 128
DEEP_FROM = 256


class PackedTrie:
    """Keeps the last path between calls, so that a task's shots are computed once."""

    name = "shared prefixes"

    def __init__(self, passes: Passes) -> None:
        self.passes, self.model, self.config = passes, passes.model, passes.config
        self.decoder = self.model.get_decoder()
        self.cache: PathCache = {}
        self.cached: Ids = []
        self.cached_share = 0.0  # a pass that ends early leaves the deeper layers' cache stale
        layers = layers_of(self.decoder, self.config.num_hidden_layers)
        self.last_mlp = getattr(layers[-1], "mlp", None) if layers else None

    def run(self, job: Job) -> None:
        if not self.cached or job.states_only != self.cached_share:
            self.cache, self.cached = {}, []
        tree = trie.build(job.pairs, self.cached)
        self.cached = []  # the cache is in no known state if a pass fails
        read_nodes = np.unique(tree.reads[:, 0])
        start = 0
        while start < len(tree.tokens):
            stop = self._end_of_pass(start, len(tree.tokens), read_nodes, self.passes.give_way())
            self._run_pass(job, tree, start, stop)
            start = stop
        self.cached, self.cached_share = tree.last_path, job.states_only

    def _end_of_pass(self, start: int, size: int, read_nodes: np.ndarray, tokens: int) -> int:
        """What is left goes into passes of even size, unless one would read too many logits."""
        passes_left = ceil((size - start) / tokens)
        stop = start + ceil((size - start) / passes_left)
        ahead = read_nodes[read_nodes >= start]
        return min(stop, int(ahead[self.passes.reads])) if len(ahead) > self.passes.reads else stop

    def _run_pass(self, job: Job, tree: trie.Trie, start: int, stop: int) -> None:
        reads = tree.reads[slice(*np.searchsorted(tree.reads[:, 0], [start, stop]))]
        nodes, rows = np.unique(reads[:, 0], return_inverse=True)
        with tapping(self.decoder, self.config.num_hidden_layers, job.watches, job.states_only) as tapped:
            logits = self._forward(tree.tokens[start:stop], tree.depths[start:stop], nodes - start)
        if len(reads) and not job.states_only:
            values = token_logprobs(logits, rows.tolist(), reads[:, 1].tolist(), job.temperatures)
            np.add.at(job.totals, reads[:, 2], values)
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
        with attending(self.config, trie_pass), self._last_mlp_only_at(torch.from_numpy(read)):
            logits = logits_at(
                self.model,
                [0] * len(read),
                (read - len(tokens)).tolist(),
                input_ids=torch.tensor(tokens[None], device=device),
                position_ids=torch.tensor(depths[None], device=device),
                use_cache=False,
            )
        if trie_pass.layers_run < self.config.num_hidden_layers:
            raise Unshareable("not all of its layers use transformers' attention interface")
        return logits

    def _last_mlp_only_at(self, read: Tensor) -> AbstractContextManager[None]:
        """No later token depends on the last layer's output, so it is needed only where it is read."""

        def forward(original: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if args or kwargs or hidden.ndim != 3:
                return original(hidden, *args, **kwargs)
            result = original(hidden[:, read])
            # Some mixtures of experts also give their router's scores.
            output, *others = result if isinstance(result, tuple) else (result,)
            whole = output.new_zeros(hidden.shape).index_copy_(1, read.to(output.device), output)
            return (whole, *others) if isinstance(result, tuple) else whole

        return wrapped(self.last_mlp, forward) if self.last_mlp is not None else nullcontext()
