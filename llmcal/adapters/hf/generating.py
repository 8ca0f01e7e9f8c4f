"""Draw real samples through transformers' `generate`, and count which option each one is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from transformers import GenerationConfig

from llmcal.adapters.hf.local import MODEL_LOCK, LocalAdapter
from llmcal.adapters.hf.patches import scoring_mode, wrapped
from llmcal.record.prompts import Request

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def sample_counts(
    adapter: LocalAdapter,
    request: Request,
    temperatures: Sequence[float],
    samples: int,
    seed: int,
    top_k: int | None = None,
    top_p: float | None = None,
) -> np.ndarray:
    """(G, K + 1): how many samples start with each option's tokens; last, how many with none."""
    (encoded,) = adapter.encoder.encode([request])
    model, context, options = adapter.model, encoded.contexts[0], encoded.continuations
    length = max(map(len, options))
    step = adapter.max_reads if length == 1 else max(1, 4 * adapter.pass_tokens // len(context))
    ids, mask = adapter.padded([context])
    start = 1 if model.config.is_encoder_decoder else len(context)
    counts = np.zeros((len(temperatures), len(options) + 1), int)
    with (
        MODEL_LOCK,
        scoring_mode(model, adapter.scratch),
        torch.random.fork_rng(),
        _neutral(model, one_token=length == 1),
    ):
        torch.manual_seed(seed)
        for tally, temperature in zip(counts, temperatures, strict=True):
            filters = {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p or 1.0}
            settings = {"do_sample": True, **filters} if temperature else {"do_sample": False}
            draws = samples if temperature else 1  # greedy decoding always gives the same
            for done in range(0, draws, step):
                size = min(step, draws - done)
                rows = model.generate(
                    input_ids=ids,
                    attention_mask=mask,
                    max_new_tokens=length,
                    num_return_sequences=size,
                    **settings,
                )
                for row in rows[:, start:].tolist():
                    tally[next((i for i, o in enumerate(options) if row[: len(o)] == o), -1)] += (
                        samples // draws
                    )
    return counts


@contextmanager
def _neutral(model: Any, one_token: bool) -> Iterator[None]:
    """Keep the model's own generation config, with its top_k or penalties, out of the samples."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    tokens = {name: getattr(model.generation_config, name, None) for name in SPECIAL_TOKENS}
    with ExitStack() as stack:
        for owner in {model, inner}:
            stack.callback(setattr, owner, "generation_config", owner.generation_config)
        for owner in {model, inner}:
            owner.generation_config = GenerationConfig(**tokens)
        if one_token:
            stack.enter_context(wrapped(inner, partial(_run_once, [])))
        yield


def _run_once(memo: list[Any], forward: Callable[..., Any], **inputs: Any) -> Any:
    """For the first token every sample has the same input, so the model runs on one row, once."""
    rows = len(inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["decoder_input_ids"])
    if not memo:
        memo.append(
            forward(**recursively_apply(lambda x: x[:1] if x.ndim > 1 and len(x) == rows else x, inputs))
        )
    memo[0].logits = memo[0].logits[:1, -1:].expand(rows, -1, -1)
    return memo[0]
