"""Jobs of (context, continuation) pairs, and the forward passes that score them within the memory at hand."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from llmcal.adapters.contract import Failed
from llmcal.adapters.hf.patches import MODEL_LOCK, execution_device, takes_the_usual_cache, wrapped
from llmcal.adapters.hf.prompting import Ids
from llmcal.errors import LlmcalError

WATCHED_LAYERS = 5
# Some layers take several streams of states. This maps the setting that counts them to their axis.
STREAM_AXES = {"altup_num_inputs": 0, "hc_mult": 2}

Result = TypeVar("Result")
Inputs = dict[str, Any]  # the keyword arguments of a forward pass

CPU_PASS_TOKENS, ACCELERATOR_PASS_TOKENS = 1024, 8192
LOGITS_PER_PASS_TOKEN = 18_000  # caps a pass's logits at 70 MB on a CPU and 600 MB on an accelerator
STATE_PER_PASS_TOKEN = 16  # tokens of copied state that a batch may hold, for each that a pass may compute
MOST_PADDING = 1 / 16  # of a full pass; more than that costs more than another pass does
UNLIMITED_LENGTH = 10**6
# torch has no one type for it, so these are the words of CUDA, Linux, Windows, MPS, cuBLAS and cuDNN.
OUT_OF_MEMORY = "out of memory|can't allocate memory|not enough memory|Invalid buffer size|_ALLOC_FAILED"
MODEL_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError)
MEMORY_ADVICE = "try fewer --shots, --max-length, --dtype bfloat16 or --device auto"
MOST_SHRINKING = 16  # if a pass this many times smaller does not fit either, one prompt is the likely cause
CPU_ELEMENTS, ACCELERATOR_ELEMENTS = 2**19, 2**26  # of one softmax; the first stays in a CPU's cache
SMALLEST_EXPONENT = -80.0  # below this exp() is denormal: slow, and too small to count


class Unshareable(Exception):
    """This way of sharing prefixes does not work on this model."""


@dataclass(frozen=True)
class Pair:
    context: Ids
    continuation: Ids
    question_start: int = 0  # the tokens before this are the instruction and the shots
    watched: bool = False  # summarise the hidden states of its question

    @property
    def length(self) -> int:
        """The number of input tokens. The last token is only predicted, so it does not count."""
        return len(self.context) + len(self.continuation) - 1

    @property
    def question(self) -> range:
        """The question's positions, without position 0: that is an attention sink, and says nothing."""
        return range(min(max(self.question_start, 1), len(self.context) - 1), len(self.context))


@dataclass(frozen=True)
class Row:
    """One distinct input of a padded batch, and the pairs whose continuations are read from its end."""

    context: Ids
    forced: Ids  # the continuation less its last token
    pairs: list[int]

    @property
    def ids(self) -> Ids:
        return self.context + self.forced


def question_row(options: Sequence[Row]) -> Row:
    """Return the context that these rows share, with all of their pairs."""
    return Row(options[0].context, [], [index for row in options for index in row.pairs])


class Job:
    """Pairs that are scored together, and what the forward passes have given for them so far."""

    def __init__(self, pairs: Sequence[Pair], sampling_temperatures: Sequence[float] = (1.0,)) -> None:
        self.pairs, self.sampling_temperatures = pairs, sampling_temperatures  # the first is always 1
        self.watches = any(pair.watched for pair in pairs)
        self.totals = np.zeros((len(pairs), len(sampling_temperatures)))  # log-probabilities
        self.summaries: dict[int, np.ndarray] = {}  # by pair: (2, d), its last hidden state and their mean

    def part(self, indexes: Sequence[int]) -> "Job":
        return Job([self.pairs[index] for index in indexes], self.sampling_temperatures)

    def absorb(self, indexes: Sequence[int], part: "Job") -> None:
        """Take over the results of the part that has these pairs."""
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

    def add_logprobs(self, logits: Tensor, reads: np.ndarray) -> None:
        """Add to the totals. Each of the reads (R, 3) is a row of the logits, a token, and a pair's index."""
        rows, tokens, pairs = reads.T
        np.add.at(self.totals, pairs, _token_logprobs(logits, rows, tokens, self.sampling_temperatures))

    def add_states(self, states: np.ndarray, index: int, ends_question: bool = True) -> None:
        """Add the states (tokens, d) of some consecutive tokens of a pair's question to its summary."""
        summary = self.summaries.setdefault(index, np.zeros((2, states.shape[1]), np.float32))
        summary[1] += states.sum(axis=0) / len(self.pairs[index].question)
        if ends_question:
            summary[0] = states[-1]


@contextmanager
def tapping(stack: nn.Module, depth: int, wanted: bool) -> Iterator[list[Tensor]]:
    """Collect the inputs of five layers, from a third of the depth up, during one forward pass."""
    tapped: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        states = (args[0] if args else kwargs["hidden_states"]).float()
        if states.ndim != 3:
            axes = [axis for setting, axis in STREAM_AXES.items() if hasattr(stack.config, setting)]
            if not axes:
                raise LlmcalError("cannot read this model's hidden states: leave out --hidden-states")
            states = states.mean(dim=axes[0])
        # Each token's state is scaled to one size, so that a few huge ones do not rule the mean.
        tapped.append(nn.functional.rms_norm(states, states.shape[-1:]))

    with ExitStack() as hooks:
        if wanted:
            if not (layers := layers_of(stack, depth)):
                raise LlmcalError("cannot find this model's layers, to read their hidden states")
            for place in np.unique(np.linspace(depth / 3, depth - 1, WATCHED_LAYERS).round()):
                hooks.enter_context(layers[int(place)].register_forward_pre_hook(keep, with_kwargs=True))
        yield tapped


def joined(tapped: list[Tensor], width: int) -> np.ndarray:
    """The states (B, width, layers * d) of the last tokens. Prompt tuning adds others at the start."""
    return torch.cat([states[:, -width:].cpu() for states in tapped], dim=-1).numpy()


def layers_of(stack: nn.Module, depth: int) -> Sequence[nn.Module]:
    """Models name their layers differently, so this finds the first list of that length."""
    lists = (module for module in stack.modules() if isinstance(module, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == depth), [])


class Passes:
    """Cuts work into forward passes of about `tokens` tokens, and runs them."""

    def __init__(self, model: Any, name: str, pause: Callable[[], bool] | None = None) -> None:
        self.model, self.name, self.config = model, name, model.config.get_text_config()
        self.device, self.alone_above = execution_device(model), _alone_above(self.config)
        self.tokens = CPU_PASS_TOKENS if self.device.type == "cpu" else ACCELERATOR_PASS_TOKENS
        self.pause = pause  # called before each pass over a trie; True asks for a short pass

    def give_way(self) -> int:
        """Let other threads use the model during `pause`, and return the size of the next pass in tokens."""
        if not self.pause:
            return self.tokens
        MODEL_LOCK.release()
        try:
            return max(1, self.tokens // 16) if self.pause() else self.tokens
        finally:
            MODEL_LOCK.acquire()

    @property
    def reads(self) -> int:
        """The most places at which one pass may compute logits."""
        return max(1, self.tokens * LOGITS_PER_PASS_TOKEN // self.config.vocab_size)

    @cached_property
    def cache_argument(self) -> str | None:
        """The name under which the model takes its cache, or None if it takes none of the usual kind."""
        names = input_names(self.model) if takes_the_usual_cache(self.model) else ()
        return next((name for name in ("cache", "past_key_values", "cache_params") if name in names), None)

    def most_copies(self, length: int) -> int:
        """The most rows that a batch may have, if each holds a cache of this many tokens."""
        return max(1, STATE_PER_PASS_TOKEN * self.tokens // length)

    def copied(self, cache: Any, rows: list[int]) -> Any:
        """Return a new cache with these rows of the old one."""
        cache = copy.deepcopy(cache)
        cache.reorder_cache(torch.tensor(rows, device=self.device))
        return cache

    def within_memory(
        self, work: Callable[[list[Any]], list[Result]], items: list[Any], divisible: bool = True
    ) -> list[Result | Failed]:
        """Return a result for each item. When memory runs out the passes are halved, and then the items.

        An item that fails even alone is Failed. The next call starts with a full pass again.
        """
        full, divisible = self.tokens, divisible and len(items) > 1
        too_small = full // (2 * MOST_SHRINKING) if divisible else 0
        try:
            while items and self.tokens > too_small:
                try:
                    return list(work(items))
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                self.tokens //= 2
        finally:
            self.tokens = full
        if not divisible:
            return [Failed(f"{self.name} runs out of memory on this prompt: {MEMORY_ADVICE}")] * len(items)
        middle = len(items) // 2
        return self.within_memory(work, items[:middle]) + self.within_memory(work, items[middle:])

    def batches(self, rows: Sequence[Row], most_rows: int = UNLIMITED_LENGTH) -> Iterator[list[Row]]:
        """Group rows of like length, within the budgets for tokens and logits."""
        batch: list[Row] = []
        reads = filled = 0
        for row in sorted(rows, key=lambda row: len(row.ids)):
            length = len(row.ids)
            reads += len(row.forced) + 1
            full = (len(batch) + 1) * length > self.tokens or reads > self.reads or len(batch) >= most_rows
            padding = len(batch) * length - filled
            if batch and (full or length > self.alone_above or padding > MOST_PADDING * self.tokens):
                yield batch
                batch, reads, filled = [], len(row.forced) + 1, 0
            batch.append(row)
            filled += length
        if batch:
            yield batch

    def padded(self, sequences: Sequence[Ids], side: Literal["left", "right"] = "right") -> Inputs:
        """Return the token ids and the attention mask (B, L). Padding on the right changes no position."""
        rows = [torch.tensor(ids, dtype=torch.long) for ids in sequences]
        ids = pad_sequence(rows, batch_first=True, padding_side=side)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
        return {"input_ids": ids.to(self.device), "attention_mask": mask.to(self.device)}

    def after(self, cache: Any, sequences: Sequence[Ids]) -> Inputs:
        """Return the inputs of a pass that goes on from a cache, and adds to it."""
        ids = self.padded(sequences)["input_ids"]
        return {"input_ids": ids, str(self.cache_argument): cache, "use_cache": True}

    def extend(self, cache: Any, sequences: Sequence[Ids]) -> Tensor:
        """Add sequences of one length to the cache's rows, and return the logits (B, V) that follow them."""
        ends = [(row, -1) for row in range(len(sequences))]
        return logits_at(self.model, ends, self.after(cache, sequences))

    @contextmanager
    def watching(self, job: Job, batch: list[Row], skipped: int = 0) -> Iterator[None]:
        """Summarise the hidden states of one pass, whose contexts lack their first `skipped` tokens."""
        stack = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model.get_decoder()
        with tapping(stack, self.config.num_hidden_layers, job.watches) as tapped:
            yield
        if not tapped:
            return
        width = max(len(row.ids) for row in batch)
        for row, states in zip(batch, joined(tapped, width), strict=True):
            for index in row.pairs:
                if job.pairs[index].watched:
                    question = job.pairs[index].question
                    job.add_states(states[question.start - skipped : question.stop - skipped], index)

    def read(self, job: Job, batch: Sequence[Row], inputs: Inputs) -> None:
        """Run a batch whose rows are padded on the right, and add what it gives to the job's totals."""
        width = max(len(row.ids) for row in batch)
        places: list[tuple[int, int]] = []
        reads = []  # each has the number of a place, the token that is predicted there, and its pair
        for number, row in enumerate(batch):
            for index in row.pairs:
                tokens = [*row.forced, job.pairs[index].continuation[-1]]
                reads += [(place, token, index) for place, token in enumerate(tokens, len(places))]
            places += [(number, column - width) for column in range(len(row.context) - 1, len(row.ids))]
        job.add_logprobs(logits_at(self.model, places, inputs), np.array(reads))


def is_out_of_memory(error: BaseException) -> bool:
    says_so = re.search(OUT_OF_MEMORY, str(error)) is not None
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def needs_whole_prompts(model: Any) -> bool:
    """Prompt and prefix tuning put tokens before each input, and aLoRA searches each for its invocation."""
    tuning = getattr(model, "active_peft_config", None)
    return bool(tuning and (tuning.is_prompt_learning or getattr(tuning, "alora_invocation_tokens", None)))


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def input_names(model: Any) -> set[str]:
    return set(inspect.signature(type(without_peft(model)).forward).parameters)


def context_window(config: Any, tokenizer: Any) -> int:
    for name in ("max_position_embeddings", "n_positions", "max_seq_len"):
        if (limit := getattr(config, name, None)) and limit > 0:
            return limit
    return min(int(tokenizer.model_max_length), UNLIMITED_LENGTH)


def _alone_above(config: Any) -> int:
    """The length past which a token's state depends on the length of the input that it is in."""
    # Sparse attention then chooses among the keys, and how it breaks ties depends on their number.
    if chosen := getattr(config, "index_topk", None):
        return chosen * min(getattr(config, "compress_rates", {}).values(), default=1)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":  # which changes every position's encoding in a long input
        return UNLIMITED_LENGTH
    return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings


def logits_at(model: nn.Module, places: Sequence[tuple[int, int]], inputs: Inputs) -> Tensor:
    """Run the model, and compute logits (m, V) only at the m places, each a (row, column).

    The model still calls its own output layer, so its soft cap or logit scale applies. Columns count
    back from the end (-1 is the last token), because prompt tuning adds tokens at the start.
    """
    selected = False
    where = tuple(torch.tensor(places).T)

    def select(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        nonlocal selected
        selected = hidden.ndim == 3
        return forward(hidden[where][None] if selected else hidden)

    head = model.get_output_embeddings()
    with wrapped(head, select) if head is not None else nullcontext():
        logits = model(**({"use_cache": False} | inputs)).logits
    return (logits[0] if selected else logits[where]).float()


def _token_logprobs(
    logits: Tensor, rows: np.ndarray, tokens: np.ndarray, temperatures: Sequence[float]
) -> np.ndarray:
    """Return log softmax(logits[rows[i]] / temperature)[tokens[i]], as (reads, G). 0 is greedy."""
    index, wanted = (torch.tensor(x, dtype=torch.long, device=logits.device) for x in (rows, tokens))
    top = logits.amax(dim=1, keepdim=True)
    gaps = logits[index, wanted] - top[index, 0]
    step = max(1, (CPU_ELEMENTS if logits.is_cpu else ACCELERATOR_ELEMENTS) // logits.shape[1])
    columns = []
    for temperature in temperatures:
        if temperature == 0:
            columns.append((logits.argmax(dim=1)[index] == wanted).float().log())
            continue
        totals = [
            (part - peak).div_(temperature).clamp_(min=SMALLEST_EXPONENT).exp_().sum(dim=1)
            for part, peak in zip(logits.split(step), top.split(step), strict=True)
        ]
        columns.append(gaps / temperature - torch.cat(totals).log()[index])
    return torch.stack(columns, dim=1).cpu().numpy().astype(float)
