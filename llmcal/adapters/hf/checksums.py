"""Identify a loaded model: its weights, in any dtype, and what else shapes its scores."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from llmcal.adapters.hf.internals import execution_device, inner_tensors, offloaded_value
from llmcal.record.files import digest
from llmcal.record.provenance import Provenance

SAMPLED = 4096  # values of each tensor go into a fingerprint


def describe(
    model: Any, tokenizer: Any, name: str, revision: str | None, max_length: int, opening: list[int]
) -> Provenance:
    """`opening` are the tokens that start every prompt."""
    config = model.config.to_diff_dict()
    config = {k: v for k, v in config.items() if k not in ("transformers_version", "use_cache", "dtype")}
    layers = [module for module in model.modules() if hasattr(module, "adapter_layer_names")]  # PEFT's
    adapters = [(m.active_adapters, m.disable_adapters, getattr(m, "scaling", None)) for m in layers]
    vocabulary = tokenizer.get_vocab()
    settings = {
        # Version 1 stored only this digest of the other four, and its runs resume by it.
        "setup": digest([config, adapters, (vocabulary, tokenizer.chat_template, opening), max_length]),
        "config": digest([_without_dtypes(config), adapters]),
        "tokenizer": digest([vocabulary, opening]),
        "chat_template": digest(tokenizer.chat_template),
        "max_length": max_length,
    }
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    # Offloading splits tied weights into two tensors, which must still count once.
    is_offloaded = any(parameter.is_meta for parameter in model.parameters())
    tied = tuple(model.all_tied_weights_keys) if is_offloaded else ()
    parameters = {key: parameter for key, parameter in model.named_parameters() if not key.endswith(tied)}
    return Provenance(
        name,
        revision,
        _checksum(_loaded(model, parameters)),
        dtype_name(model),
        fingerprints=_fingerprints(_loaded(model, model.state_dict())),  # some keep weights in buffers
        settings=settings,
        details={"device": execution_device(model).type, "versions": versions},
    )


def dtype_name(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")


def _without_dtypes(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_dtypes(value) for key, value in config.items() if key not in ("dtype", "use_cache")}


def _loaded(model: Any, named: dict[str, Any]) -> Iterator[Any]:
    """Offloaded weights are read one at a time, so that where they lie does not change the identity."""
    for name, value in named.items():
        yield offloaded_value(model, name).to(value.dtype) if getattr(value, "is_meta", False) else value


def _plain(values: Iterable[Any]) -> Iterator[Tensor]:
    """Flat, ordinary tensors."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _plain(value)
        elif not isinstance(value, Tensor) or not value.numel():
            continue
        elif (inner := inner_tensors(value)) is not None:
            yield from _plain(inner)
        else:
            yield (value.int_repr() if value.is_quantized else value.detach()).reshape(-1)


def _checksum(parameters: Iterable[Tensor]) -> str:
    checksum = hashlib.blake2b(digest_size=8)
    for values in _plain(parameters):
        # A wrapping integer sum sees every weight, and is the same on every device.
        kind = {4: torch.int32, 2: torch.int16}.get(values.element_size(), torch.int8)
        bits = values.view(kind)
        sample = bits[:: len(bits) // 64 + 1]
        checksum.update(torch.cat([bits.sum(dtype=kind)[None], sample]).cpu().numpy().tobytes())
    return checksum.hexdigest()


def _fingerprints(state: Iterable[Any]) -> dict[str, str]:
    sums = {name: hashlib.blake2b(digest_size=8) for name in ("bfloat16", "float16", "signs")}
    for values in _plain(state):
        sample = values[:: len(values) // SAMPLED + 1].cpu().float()
        forms = {
            "bfloat16": sample.bfloat16().float(),
            "float16": sample.half().float(),
            "signs": sample.signbit(),
        }
        for name, form in forms.items():
            sums[name].update(form.numpy().tobytes())
    return {name: checksum.hexdigest() for name, checksum in sums.items()}
