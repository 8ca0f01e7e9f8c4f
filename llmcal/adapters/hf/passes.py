"""Forward passes over padded batches, within budgets that halve when memory runs out, and what they give."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from llmcal.adapters.hf.job import Job, Row
from llmcal.adapters.hf.patches import MODEL_LOCK, wrapped
from llmcal.adapters.hf.tokens import Ids
from llmcal.errors import LlmcalError

Result = TypeVar("Result")

CPU_PASS_TOKENS, ACCELERATOR_PASS_TOKENS = 1024, 8192
LOGITS_PER_PASS_TOKEN = 18_000  # caps a pass's logits at 70 MB on a CPU and 600 MB on an accelerator
MOST_PADDING = 1 / 16  # of a full pass; more than that costs more than another pass does
UNLIMITED_LENGTH = 10**6
# As CUDA and MPS, Linux, and Windows word it.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
CPU_ELEMENTS, ACCELERATOR_ELEMENTS = 2**19, 2**26  # of one softmax; the first stays in a CPU's cache
SMALLEST_EXPONENT = -80.0  # below this exp() is denormal: slow, and too small to count


class Passes:
    def __init__(self, model: Any, name: str, pause: Callable[[], bool] | None = None) -> None:
        self.model, self.name, self.config = model, name, model.config.get_text_config()
        self.tokens = CPU_PASS_TOKENS if model.device.type == "cpu" else ACCELERATOR_PASS_TOKENS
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

    def within_memory(self, work: Callable[[], Result]) -> Result:
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.tokens == 1:
                    raise LlmcalError(
                        f"{self.name} runs out of memory on a single prompt: try fewer --shots, "
                        "--max-length, --dtype bfloat16 or --device auto"
                    ) from error
                self.tokens //= 2

    def batches(
        self, rows: Sequence[Row], alone_above: int = UNLIMITED_LENGTH, most_rows: int = UNLIMITED_LENGTH
    ) -> Iterator[list[Row]]:
        """Group rows of like length, within the budgets for tokens and logits."""
        batch: list[Row] = []
        reads = filled = 0
        for row in sorted(rows, key=lambda row: len(row.context) + len(row.forced)):
            length = len(row.context) + len(row.forced)
            reads += len(row.forced) + 1
            full = (len(batch) + 1) * length > self.tokens or reads > self.reads or len(batch) >= most_rows
            padding = len(batch) * length - filled
            if batch and (full or length > alone_above or padding > MOST_PADDING * self.tokens):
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
        return ids.to(self.model.device), mask.long().to(self.model.device)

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
    says_so = any(sign in str(error) for sign in OUT_OF_MEMORY)
    return says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)


def context_window(config: Any, tokenizer: Any) -> int:
    for name in ("max_position_embeddings", "n_positions", "max_seq_len"):
        if (limit := getattr(config, name, None)) and limit > 0:
            return limit
    return min(int(tokenizer.model_max_length), UNLIMITED_LENGTH)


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
