"""A token trie laid out depth first, so that each distinct prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmcal.adapters.hf.tokens import Ids, common_length


@dataclass(frozen=True)
class Trie:
    tokens: np.ndarray  # (N,) in depth-first order
    depths: np.ndarray  # (N,) the position of each node in its sequence
    reads: np.ndarray  # (R, 3) node, token predicted there, index of the pair; sorted by node
    last_path: Ids  # the tokens from the root to the last node


def build(pairs: Sequence[tuple[Ids, Ids]], cached: Ids) -> Trie:
    """Lay out (context, continuation) pairs, leaving out the start that they share with `cached`."""
    inputs = [context + continuation[:-1] for context, continuation in pairs]
    # A position whose logits are read must be computed, even if its keys and values are at hand.
    previous = cached[: min(len(context) for context, _ in pairs) - 1]
    path = [-1] * len(previous)  # the node at each depth of the previous sequence
    tokens: Ids = []
    depths: list[int] = []
    reads: list[tuple[int, int, int]] = []
    for index in sorted(range(len(pairs)), key=inputs.__getitem__):
        sequence, (context, continuation) = inputs[index], pairs[index]
        shared = common_length(previous, sequence)
        path[shared:] = range(len(tokens), len(tokens) + len(sequence) - shared)
        tokens += sequence[shared:]
        depths += range(shared, len(sequence))
        reads += [(path[len(context) - 1 + i], token, index) for i, token in enumerate(continuation)]
        previous = sequence
    return Trie(np.array(tokens), np.array(depths), np.array(sorted(reads)), previous)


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
