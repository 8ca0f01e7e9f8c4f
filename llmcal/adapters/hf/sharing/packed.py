"""The fast path of causal models: run a trie through the model, a pass at a time."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from llmcal.adapters.hf.patches import wrapped
from llmcal.adapters.hf.readout import logits_at, token_logprobs
from llmcal.adapters.hf.sharing import trie
from llmcal.adapters.hf.sharing.attention import PathCache, TriePass, Unshareable, attending
from llmcal.adapters.hf.tokens import Ids

# Nodes to a block of attention. A larger block wastes work on its own mask, and copies a prefix less often.
SHALLOW_BLOCK_SIZE, DEEP_BLOCK_SIZE, ACCELERATOR_BLOCK_SIZE = 32, 64, 128
DEEP_FROM = 256


class SharedPrefixes:
    """Keeps the last path between calls, so that a task's shots are computed once."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.cache: PathCache = {}
        self.cached: Ids = []
        layers = getattr(model.get_decoder(), "layers", None) or getattr(model.get_decoder(), "h", [None])
        self.last_mlp = getattr(layers[-1], "mlp", None)

    def score(
        self, pairs: Sequence[tuple[Ids, Ids]], temperatures: Sequence[float], max_tokens: int, max_reads: int
    ) -> np.ndarray:
        """(pairs, G): the log-probability of each continuation under each temperature."""
        tree = trie.build(pairs, self.cached)
        self.cached = []  # the cache is in no known state if a pass fails
        totals = np.zeros((len(pairs), len(temperatures)))
        read_nodes = np.unique(tree.reads[:, 0])
        start, size = 0, len(tree.tokens)
        while start < size:
            stop = start + ceil((size - start) / ceil((size - start) / max_tokens))  # even passes
            stop = min([stop, *read_nodes[np.searchsorted(read_nodes, start) :][max_reads : max_reads + 1]])
            reads = tree.reads[slice(*np.searchsorted(tree.reads[:, 0], [start, stop]))]
            nodes, rows = np.unique(reads[:, 0], return_inverse=True)
            logits = self._forward(tree.tokens[start:stop], tree.depths[start:stop], nodes - start)
            if len(reads):
                values = token_logprobs(logits, rows.tolist(), reads[:, 1].tolist(), temperatures)
                np.add.at(totals, reads[:, 2], values)
            del logits
            start = stop
        self.cached = tree.last_path
        return totals

    def _forward(self, tokens: np.ndarray, depths: np.ndarray, read: np.ndarray) -> Tensor:
        device = self.model.device
        block_size = DEEP_BLOCK_SIZE if np.median(depths) >= DEEP_FROM else SHALLOW_BLOCK_SIZE
        trie_pass = TriePass(
            depths, self.cache, block_size if device.type == "cpu" else ACCELERATOR_BLOCK_SIZE
        )
        read = read if len(read) else np.array([0])  # not every layer accepts an empty input
        with attending(self.config, trie_pass), self._last_mlp_only_at(torch.from_numpy(read)):
            logits = logits_at(
                self.model,
                [0] * len(read),
                (read - len(tokens)).tolist(),
                input_ids=torch.tensor(tokens[None], device=device),
                position_ids=torch.tensor(depths[None], device=device),
            )
        if trie_pass.layers_run < self.config.num_hidden_layers:
            raise Unshareable("not all of its layers use transformers' attention interface")
        return logits

    def _last_mlp_only_at(self, read: Tensor) -> AbstractContextManager[None]:
        """No later token depends on the last layer's output, so it is needed only where it is read."""

        def forward(original: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if args or kwargs or hidden.ndim != 3:
                return original(hidden, *args, **kwargs)
            output = original(hidden[:, read])
            if not isinstance(output, Tensor):
                return original(hidden)
            return output.new_zeros(hidden.shape).index_copy_(1, read.to(output.device), output)

        return wrapped(self.last_mlp, forward) if self.last_mlp is not None else nullcontext()
