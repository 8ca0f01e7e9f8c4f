"""Forward passes over padded batches, within budgets that halve when memory runs out, and what they give."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from llmcal.adapters.contract import Failed
from llmcal.adapters.hf.internals import execution_device
from llmcal.adapters.hf.job import Job, Row, joined, tapping
from llmcal.adapters.hf.patches import MODEL_LOCK, wrapped
from llmcal.adapters.hf.tokens import Ids

Result = TypeVar("Result")

CPU_PASS_TOKENS, ACCELERATOR_PASS_TOKENS = 1024, 8192
LOGITS_PER_PASS_TOKEN = 18_000  # caps a pass's logits at 70 MB on a CPU and 600 MB on an accelerator
MOST_PADDING = 1 / 16  # of a full pass; more than that costs more than another pass does
UNLIMITED_LENGTH = 10**6
# As CUDA, Linux, Windows, MPS, and cuBLAS and cuDNN word it.
OUT_OF_MEMORY = "out of memory|can't allocate memory|not enough memory|Invalid buffer size|_ALLOC_FAILED"
MODEL_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError)
MEMORY_ADVICE = "try fewer --shots, --max-length, --dtype bfloat16 or --device auto"
MOST_SHRINKING = 16  # if a pass this many times smaller does not fit either, one prompt is the likely cause
CPU_ELEMENTS, ACCELERATOR_ELEMENTS = 2**19, 2**26  # of one softmax; the first stays in a CPU's cache
SMALLEST_EXPONENT = -80.0  # below this exp() is denormal: slow, and too small to count


class Passes:
    def __init__(self, model: Any, name: str, pause: Callable[[], bool] | None = None) -> None:
        self.model, self.name, self.config = model, name, model.config.get_text_config()
        self.device, self.alone_above = execution_device(model), _alone_above(self.config)
        self.tokens = CPU_PASS_TOKENS if self.device.type == "cpu" else ACCELERATOR_PASS_TOKENS
        self.pause = pause  # called before each pass over a trie; True asks for a short pass

    def give_way(self) -> int:
        """Lets other threads use the model during `pause`. Gives the most tokens for the next pass."""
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

    def within_memory(
        self, work: Callable[[list[Any]], list[Result]], items: list[Any], divisible: bool = True
    ) -> list[Result | Failed]:
        """A result for each item. When memory runs out the passes are halved, and then the items.

        An item that fails even alone is Failed. The next call starts with a full pass again.
        """
        full, divisible = self.tokens, divisible and len(items) > 1
        try:
            while items and self.tokens > (full // (2 * MOST_SHRINKING) if divisible else 0):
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
        for row in sorted(rows, key=lambda row: len(row.context) + len(row.forced)):
            length = len(row.context) + len(row.forced)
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

    def padded(self, sequences: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        """Token ids and attention mask (B, L). Padding on the right leaves positions as they are."""
        lengths = torch.tensor([len(ids) for ids in sequences])
        width = int(lengths.max())
        ids = torch.tensor([[*ids, *[0] * (width - len(ids))] for ids in sequences])
        mask = torch.arange(width) < lengths[:, None]
        return ids.to(self.device), mask.long().to(self.device)

    @contextmanager
    def watching(self, job: Job, batch: list[Row], skipped: int = 0) -> Iterator[None]:
        """Around one pass over a padded batch, whose contexts lack their first `skipped` tokens."""
        stack = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model.get_decoder()
        with tapping(stack, self.config.num_hidden_layers, job.watches, job.states_only) as tapped:
            yield
        if not tapped:
            return
        width = max(len(row.context) + len(row.forced) for row in batch)
        for row, states in zip(batch, joined(tapped, width), strict=True):
            for index in row.pairs:
                if job.pairs[index].watched:
                    question = job.pairs[index].question
                    job.add_states(states[question.start - skipped : question.stop - skipped], index)

    def read(self, job: Job, batch: Sequence[Row], mask: Tensor, **inputs: Any) -> None:
        """Run a batch whose rows are padded as in `mask`, and add what it gives to the job's totals."""
        places: list[tuple[int, int]] = []
        reads = []
        for number, (row, padding) in enumerate(zip(batch, (mask == 0).sum(dim=1).tolist(), strict=True)):
            for index in row.pairs:
                continuation = job.pairs[index].continuation[-len(row.forced) - 1 :]
                reads += [(len(places) + i, token, index) for i, token in enumerate(continuation)]
            places += [(number, column - padding) for column in range(-len(row.forced) - 1, 0)]
        logits = logits_at(self.model, *zip(*places, strict=True), **inputs)
        rows, tokens, owners = zip(*reads, strict=True)
        np.add.at(job.totals, list(owners), token_logprobs(logits, rows, tokens, job.temperatures))


def is_out_of_memory(error: BaseException) -> bool:
    says_so = re.search(OUT_OF_MEMORY, str(error)) is not None
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def needs_whole_prompts(model: Any) -> bool:
    """Prompt and prefix tuning put tokens before each input, and aLoRA searches each for its invocation."""
    tuning = getattr(model, "active_peft_config", None)
    return bool(tuning and (tuning.is_prompt_learning or getattr(tuning, "alora_invocation_tokens", None)))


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


def logits_at(model: nn.Module, rows: Sequence[int], columns: Sequence[int], **inputs: Any) -> Tensor:
    """Run the model, and compute logits (m, V) only at the m places (rows[i], columns[i]).

    The model still calls its own output layer, so its soft cap or logit scale applies. Columns count
    back from the end (-1 is the last token), because prompt tuning adds tokens at the start.
    """
    selected = False
    where = torch.tensor(rows, dtype=torch.long), torch.tensor(columns, dtype=torch.long)

    def select(forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        nonlocal selected
        selected = hidden.ndim == 3
        return forward(hidden[where][None] if selected else hidden)

    head = model.get_output_embeddings()
    with wrapped(head, select) if head is not None else nullcontext():
        logits = model(**inputs).logits
    return (logits[0] if selected else logits[where]).float()


def token_logprobs(
    logits: Tensor, rows: Sequence[int], tokens: Sequence[int], temperatures: Sequence[float]
) -> np.ndarray:
    """(reads, G): log P(tokens[i]) under softmax(logits[rows[i]] / temperature). 0 is greedy."""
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
