"""Draw real samples through transformers' `generate`, and count which option each one is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from transformers import GenerationConfig

from llmcal.adapters.local import MODEL_LOCK, LocalAdapter
from llmcal.adapters.patches import scoring_mode, wrapped
from llmcal.prompts import Request

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def sample_counts(
    adapter: LocalAdapter,
    request: Request,
    temperature: float,
    samples: int,
    seed: int,
    top_k: int | None = None,
    top_p: float | None = None,
) -> np.ndarray:
    """(K + 1,): how many samples start with each option's tokens; last, how many with none."""
    (encoded,) = adapter.encoder.encode([request])
    context, options = encoded.contexts[0], encoded.continuations
    length = max(map(len, options))
    settings: dict[str, Any] = {"max_new_tokens": length, "do_sample": temperature > 0}
    if temperature > 0:
        settings |= {"temperature": temperature, "top_k": top_k or 0, "top_p": top_p or 1.0}
    draws = samples if temperature > 0 else 1
    step = adapter.max_reads if length == 1 else max(1, 4 * adapter.pass_tokens // len(context))
    ids, mask = adapter.padded([context])
    start = 1 if adapter.model.config.is_encoder_decoder else len(context)
    counts = np.zeros(len(options) + 1, int)
    with MODEL_LOCK, scoring_mode(adapter.model), torch.random.fork_rng(), _neutral(adapter.model, length == 1):
        torch.manual_seed(seed)
        for done in range(0, draws, step):
            rows = adapter.model.generate(
                input_ids=ids, attention_mask=mask, num_return_sequences=min(step, draws - done), **settings
            )
            for row in rows[:, start:].tolist():
                counts[next((i for i, o in enumerate(options) if row[: len(o)] == o), -1)] += samples // draws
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
            stack.enter_context(wrapped(inner, _first_row_for_all))
        yield


def _first_row_for_all(forward: Callable[..., Any], **inputs: Any) -> Any:
    """For the first token every row of the batch is the same prompt, so the model runs on one."""
    rows = len(inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["decoder_input_ids"])
    output = forward(**recursively_apply(lambda x: x[:1] if x.ndim > 1 and len(x) == rows else x, inputs))
    output.logits = output.logits[:, -1:].expand(rows, -1, -1)
    return output
