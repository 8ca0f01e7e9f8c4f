"""A token trie laid out depth first, so that each distinct prefix is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmcal.adapters.hf.job import Pair
from llmcal.adapters.hf.tokens import Ids, common_length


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
