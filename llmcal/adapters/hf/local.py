"""What causal and seq2seq adapters share: tokenising, the size of a pass, and checking the result."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from llmcal.adapters.contract import Scored
from llmcal.adapters.hf.patches import scoring_mode
from llmcal.adapters.hf.readout import logits_at, token_logprobs
from llmcal.adapters.hf.tokens import Encoder, Ids
from llmcal.errors import LlmcalError
from llmcal.record.files import digest
from llmcal.record.prompts import Request
from llmcal.record.provenance import Provenance

Pair = tuple[Ids, Ids]  # (context, continuation)

CPU_PASS_TOKENS, ACCELERATOR_PASS_TOKENS = 1024, 8192
LOGITS_PER_PASS_TOKEN = 18_000  # caps a pass's logits at 70 MB on a CPU and 600 MB on an accelerator
UNLIMITED_LENGTH = 10**6
# Scoring patches the model for a moment, so two threads must not do it at once.
MODEL_LOCK = threading.RLock()


@dataclass(frozen=True)
class Row:
    """One distinct input of a padded batch, and the pairs whose continuations are read from its end."""

    context: Ids
    forced: Ids  # the continuation less its last token
    pairs: list[int]


class LocalAdapter(ABC):
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        name: str | None = None,
        revision: str | None = None,
        max_length: int | None = None,
        share_prefixes: bool = True,
    ) -> None:
        self.model, self.tokenizer, self.share_prefixes = model, tokenizer, share_prefixes
        self.name = name or model.config.name_or_path or type(model).__name__
        self.revision = revision
        self.config = model.config.get_text_config()
        self.dtype = str(model.dtype).removeprefix("torch.")
        limit = _context_window(self.config, tokenizer)
        seq2seq = model.config.is_encoder_decoder
        if max_length and max_length > limit and not hasattr(self.config, "relative_attention_num_buckets"):
            raise LlmcalError(f"--max-length is {max_length}, but {self.name} takes {limit} tokens at most")
        self.encoder = Encoder(tokenizer, max_length or limit, seq2seq=seq2seq)
        on_cpu = model.device.type == "cpu"
        self.pass_tokens = CPU_PASS_TOKENS if on_cpu else ACCELERATOR_PASS_TOKENS
        self.scratch = torch.empty(on_cpu * self.pass_tokens * LOGITS_PER_PASS_TOKEN, dtype=torch.float32)
        # Once it has freed a block this large, glibc reuses smaller ones and does not page them in afresh.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        # On a CPU, a chunk is some tens of seconds of work.
        self.chunk_size = int(np.clip(1e10 / model.num_parameters(), 8, 64)) if on_cpu else 512

    @abstractmethod
    def score_pairs(self, pairs: Sequence[Pair], temperatures: Sequence[float]) -> np.ndarray:
        """(pairs, G): the log-probability of each continuation under each temperature."""

    @property
    def max_reads(self) -> int:
        return max(1, self.pass_tokens * LOGITS_PER_PASS_TOKEN // self.config.vocab_size)

    def provenance(self) -> Provenance:
        details = {
            "setup": self._setup,
            "device": self.model.device.type,
            "max_length": self.encoder.max_length,
            "path": "shared prefixes" if self.share_prefixes else "plain",
            "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
        }
        return Provenance(self.name, self.revision, self._weights, self.dtype, raw=True, details=details)

    def score(
        self, requests: Sequence[Request], sampling_temperatures: Sequence[float] = ()
    ) -> Iterator[tuple[int, Scored]]:
        temperatures = list(dict.fromkeys([1.0, *sampling_temperatures]))
        with MODEL_LOCK, scoring_mode(self.model, self.scratch):
            encoded = self.encoder.encode(requests)
            pairs = [pair for e in encoded for pair in zip(e.contexts, e.continuations, strict=True)]
            values = self._within_memory(lambda: self.score_pairs(pairs, temperatures))
        if not np.isfinite(values[:, 0]).all():
            advice = "its weights may be damaged" if self.dtype == "float32" else "use --dtype float32"
            raise LlmcalError(f"{self.name} gave NaN or infinite logits in {self.dtype}: {advice}")
        grid = [temperatures.index(temperature) for temperature in sampling_temperatures]
        parts = np.split(values, np.cumsum([len(e.contexts) for e in encoded])[:-1])
        for index, (e, part) in enumerate(zip(encoded, parts, strict=True)):
            yield (
                index,
                Scored(part[:, 0], part[:, grid] if grid else None, None, e.shots_dropped, e.truncated),
            )

    def _within_memory(self, work: Callable[[], np.ndarray]) -> np.ndarray:
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.pass_tokens == 1:
                    raise LlmcalError(
                        f"{self.name} runs out of memory on a single prompt: try fewer --shots, "
                        "--max-length, --dtype bfloat16 or --device auto"
                    ) from error
                self.pass_tokens //= 2

    def batches(self, rows: Sequence[Row], alone_above: int = UNLIMITED_LENGTH) -> Iterator[list[Row]]:
        """Group rows of like length, within the budgets for tokens and logits."""
        batch: list[Row] = []
        reads = 0
        for row in sorted(rows, key=lambda row: len(row.context) + len(row.forced)):
            length = len(row.context) + len(row.forced)
            reads += len(row.forced) + 1
            full = (len(batch) + 1) * length > self.pass_tokens or reads > self.max_reads
            if batch and (full or length > alone_above):
                yield batch
                batch, reads = [], len(row.forced) + 1
            batch.append(row)
        yield batch

    def padded(self, sequences: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        """Token ids and attention mask (B, L). Padding on the right leaves positions as they are."""
        width = max(map(len, sequences))
        ids = torch.tensor([[*ids, *[0] * (width - len(ids))] for ids in sequences])
        mask = torch.arange(width) < torch.tensor([len(ids) for ids in sequences])[:, None]
        return ids.to(self.model.device), mask.long().to(self.model.device)

    def read_batch(
        self,
        batch: Sequence[Row],
        padding: Sequence[int],
        pairs: Sequence[Pair],
        temperatures: Sequence[float],
        totals: np.ndarray,
        **inputs: Any,
    ) -> None:
        """Run a batch whose rows end in so much padding, and add what it gives to the pairs' totals."""
        places: list[tuple[int, int]] = []
        reads = []
        for number, (row, pad) in enumerate(zip(batch, padding, strict=True)):
            reads += [(len(places) + i, token, p) for p in row.pairs for i, token in enumerate(pairs[p][1])]
            places += [(number, column - pad) for column in range(-len(row.forced) - 1, 0)]
        logits = logits_at(self.model, *zip(*places, strict=True), **inputs)
        rows, tokens, owners = zip(*reads, strict=True)
        np.add.at(totals, list(owners), token_logprobs(logits, rows, tokens, temperatures))

    @cached_property
    def _weights(self) -> str:
        checksum = hashlib.blake2b(digest_size=8)
        for parameter in self.model.parameters():
            if parameter.is_meta or not parameter.numel():  # offloaded: the revision stands for it
                continue
            # A wrapping integer sum sees every weight, and is the same on every device.
            kind = {4: torch.int32, 2: torch.int16}.get(parameter.element_size(), torch.int8)
            bits = parameter.detach().reshape(-1).view(kind)
            sample = bits[:: len(bits) // 64 + 1]
            checksum.update(torch.cat([bits.sum(dtype=kind)[None], sample]).cpu().numpy().tobytes())
        return checksum.hexdigest()

    @cached_property
    def _setup(self) -> str:
        config = self.model.config.to_diff_dict()
        config = {k: v for k, v in config.items() if k not in ("transformers_version", "use_cache", "dtype")}
        layers = [m for m in self.model.modules() if hasattr(m, "adapter_layer_names")]  # PEFT's
        adapters = [(m.active_adapters, m.disable_adapters, getattr(m, "scaling", None)) for m in layers]
        tokenizer = self.tokenizer.get_vocab(), self.tokenizer.chat_template, self.encoder.opening
        return digest([config, adapters, tokenizer, self.encoder.max_length])


def distinct_rows(pairs: Sequence[Pair]) -> list[Row]:
    """Options that differ only in their last token, as letters do, share one input."""
    rows: dict[tuple[Any, ...], Row] = {}
    for index, (context, continuation) in enumerate(pairs):
        key = tuple(context), tuple(continuation[:-1])
        rows.setdefault(key, Row(context, continuation[:-1], [])).pairs.append(index)
    return list(rows.values())


def is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(s in str(error) for s in signs)


def _context_window(config: Any, tokenizer: Any) -> int:
    for name in ("max_position_embeddings", "n_positions", "max_seq_len"):
        if (limit := getattr(config, name, None)) and limit > 0:
            return limit
    return min(int(tokenizer.model_max_length), UNLIMITED_LENGTH)
