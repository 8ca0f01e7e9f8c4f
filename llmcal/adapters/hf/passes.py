"""Forward passes over padded batches, within budgets that halve when memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from llmcal.adapters.hf.job import Job, Row
from llmcal.adapters.hf.readout import logits_at, token_logprobs
from llmcal.adapters.hf.tokens import Ids
from llmcal.errors import LlmcalError

Result = TypeVar("Result")

CPU_PASS_TOKENS, ACCELERATOR_PASS_TOKENS = 1024, 8192
LOGITS_PER_PASS_TOKEN = 18_000  # caps a pass's logits at 70 MB on a CPU and 600 MB on an accelerator
MOST_PADDING = 1 / 16  # of a full pass; more than that costs more than another pass does
UNLIMITED_LENGTH = 10**6
# As CUDA and MPS, Linux, and Windows word it.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


class Passes:
    def __init__(self, model: Any, name: str) -> None:
        self.model, self.name = model, name
        self.tokens = CPU_PASS_TOKENS if model.device.type == "cpu" else ACCELERATOR_PASS_TOKENS

    @property
    def reads(self) -> int:
        """The most places at which one pass may compute logits."""
        return max(1, self.tokens * LOGITS_PER_PASS_TOKEN // self.model.config.get_text_config().vocab_size)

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
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in OUT_OF_MEMORY
    )


def context_window(config: Any, tokenizer: Any) -> int:
    for name in ("max_position_embeddings", "n_positions", "max_seq_len"):
        if (limit := getattr(config, name, None)) and limit > 0:
            return limit
    return min(int(tokenizer.model_max_length), UNLIMITED_LENGTH)
