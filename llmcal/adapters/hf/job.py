"""Pairs of context and continuation to be scored together, and what the forward passes have given so far."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from llmcal.adapters.hf.tokens import Ids
from llmcal.errors import LlmcalError

WATCHED_LAYERS = 5
# Some layers take several streams of states. By the setting that counts them: their axis.
STREAM_AXES = {"altup_num_inputs": 0, "hc_mult": 2}


class Unshareable(Exception):
    """This way of sharing prefixes does not work on this model."""


class _DeepEnough(Exception):
    """Ends a forward pass at the last layer whose input is read."""


@dataclass(frozen=True)
class Pair:
    context: Ids
    continuation: Ids
    question_start: int = 0  # the tokens before this are the instruction and the shots
    watched: bool = False  # summarise the hidden states of its question

    @property
    def length(self) -> int:
        """The last token is predicted, and never read."""
        return len(self.context) + len(self.continuation) - 1

    @property
    def question(self) -> range:
        """Its positions, less the very first token: that is an attention sink, whose state says nothing."""
        return range(min(max(self.question_start, 1), len(self.context) - 1), len(self.context))


@dataclass(frozen=True)
class Row:
    """One distinct input of a padded batch, and the pairs whose continuations are read from its end."""

    context: Ids
    forced: Ids  # the continuation less its last token
    pairs: list[int]


def question_row(options: Sequence[Row]) -> Row:
    """The context that these rows share, with all of their pairs."""
    return Row(options[0].context, [], [index for row in options for index in row.pairs])


@dataclass
class Job:
    pairs: Sequence[Pair]
    temperatures: Sequence[float]
    states_only: float = 0  # above 0: passes end after this share of the watched layers, and score nothing
    totals: np.ndarray = field(init=False)  # (pairs, G) log-probabilities
    summaries: dict[int, np.ndarray] = field(default_factory=dict)  # by pair: (2, d), last state and mean

    def __post_init__(self) -> None:
        self.totals = np.zeros((len(self.pairs), len(self.temperatures)))

    @property
    def watches(self) -> bool:
        return any(pair.watched for pair in self.pairs)

    def part(self, indexes: Sequence[int]) -> "Job":
        return Job([self.pairs[index] for index in indexes], self.temperatures, self.states_only)

    def readings(self) -> np.ndarray:
        """What two paths must agree on. Rounding in a log-probability grows with the root of its tokens."""
        if self.states_only:
            return np.array([self.summaries[index] for index in range(len(self.pairs))])
        tokens = [len(pair.continuation) for pair in self.pairs]
        return self.totals[:, list(self.temperatures).index(1.0)] / np.sqrt(tokens)

    def absorb(self, indexes: Sequence[int], part: "Job") -> None:
        self.totals[list(indexes)] = part.totals
        self.summaries |= {indexes[place]: summary for place, summary in part.summaries.items()}

    def rows(self) -> list[Row]:
        """Options that differ only in their last token, as letters do, share one input."""
        rows: dict[tuple[Any, ...], Row] = {}
        for index, pair in enumerate(self.pairs):
            forced = pair.continuation[:-1]
            row = rows.setdefault((tuple(pair.context), tuple(forced)), Row(pair.context, forced, []))
            row.pairs.append(index)
        return list(rows.values())

    def add_states(self, states: np.ndarray, index: int, ends_question: bool = True) -> None:
        """`states` (tokens, d) are of some of this pair's question tokens, in their order."""
        summary = self.summaries.setdefault(index, np.zeros((2, states.shape[1]), np.float32))
        summary[1] += states.sum(axis=0) / len(self.pairs[index].question)
        if ends_question:
            summary[0] = states[-1]


@contextmanager
def tapping(stack: nn.Module, depth: int, wanted: bool, share: float = 0) -> Iterator[list[Tensor]]:
    """Collects what goes into five layers, from a third of the depth up, during one forward pass.

    With a `share`, the block is left once that share of them is in, and zeros stand for the others.
    """
    tapped: list[Tensor] = []
    places = np.unique(np.linspace(depth / 3, depth - 1, WATCHED_LAYERS).round())

    def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        states = (args[0] if args else kwargs["hidden_states"]).float()
        if states.ndim != 3:
            axes = [axis for setting, axis in STREAM_AXES.items() if hasattr(stack.config, setting)]
            if not axes:
                raise LlmcalError("cannot read this model's hidden states: leave out --hidden-states")
            states = states.mean(dim=axes[0])
        # Each token's state is scaled to one size, so that a few huge ones do not rule the mean.
        tapped.append(nn.functional.rms_norm(states, states.shape[-1:]))
        if len(tapped) == ceil(share * len(places)):
            tapped.extend([torch.zeros_like(states)] * (len(places) - len(tapped)))
            raise _DeepEnough

    with ExitStack() as hooks, suppress(_DeepEnough):
        if wanted:
            if not (layers := layers_of(stack, depth)):
                raise LlmcalError("cannot find this model's layers, to read their hidden states")
            for place in places:
                hooks.enter_context(layers[int(place)].register_forward_pre_hook(keep, with_kwargs=True))
        yield tapped


def joined(tapped: list[Tensor], width: int) -> np.ndarray:
    """(B, width, layers * d): the last `width` tokens, as prompt tuning adds some at the start."""
    return torch.cat([states[:, -width:].cpu() for states in tapped], dim=-1).numpy()


def layers_of(stack: nn.Module, depth: int) -> Sequence[nn.Module]:
    lists = (module for module in stack.modules() if isinstance(module, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == depth), [])
