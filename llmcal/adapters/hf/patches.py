"""Temporary changes to a model that make scoring exact and fast. Each is undone on the way out.

Every private name of torch, transformers and accelerate that llmcal uses is in this file, and has a test.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from math import prod
from statistics import median
from timeit import timeit
from typing import Any
from weakref import WeakSet

import torch
from accelerate import PartialState
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear
from transformers.integrations import hub_kernels
from transformers.utils import cached_file, logging

from llmcal.errors import LlmcalError

HEAD_SLICE = 8192  # rows of the output layer that are held in float32 at one time
ONEDNN_MIN_WORK = 2**22  # multiplications; with fewer, the call costs more than it saves
ONEDNN_MIN_GAIN = 1.1
# cuDNN is left out. It builds a plan for each new shape, and is reported to corrupt generation on a B200.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Scoring patches the model for a moment, so two threads must not do it at once.
MODEL_LOCK = threading.RLock()
# Models that llmcal loaded without --trust-remote-code. Some layers fetch a kernel only when they first run.
UNTRUSTED: WeakSet[nn.Module] = WeakSet()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The plain tensors within one of torchao's quantised tensors, or None for any other tensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    names, _ = tensor.__tensor_flatten__()
    return [getattr(tensor, name) for name in names]


def execution_device(model: Any) -> torch.device:
    """Where the model's inputs go. If its first weights are offloaded, `model.device` is meta."""
    if model.device.type != "meta":
        return model.device
    return torch.device(next(filter(has_offloaded_params, model.modules()))._hf_hook.execution_device)


def offloaded_value(model: nn.Module, name: str) -> Tensor:
    """The values of a meta tensor, from wherever accelerate keeps them."""
    owner, _, own_name = name.rpartition(".")
    while owner and not has_offloaded_params(model.get_submodule(owner)):
        owner, _, child = owner.rpartition(".")
        own_name = f"{child}.{own_name}"
    return model.get_submodule(owner)._hf_hook.weights_map[own_name]


def has_process_group() -> bool:
    return bool(PartialState._shared_state)


def takes_other_attention(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def takes_the_usual_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


def optional_file(model: str, name: str, revision: str | None) -> str | None:
    """The path of one of a model's files, or None if it has none of that name."""
    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def prepare_process() -> None:
    """Keep memory from growing. Call this before a model first runs on a CPU."""
    # oneDNN and torch each keep a kernel for the last 1,024 shapes. Every pass has new ones, so memory
    # would grow for thousands of questions. Both read their variable on first use.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "16")
    # glibc pages a large block in afresh each time, until it has once freed a larger one, up to 32 MB.
    torch.empty(31 * 2**20, dtype=torch.uint8)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value within the block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def attention_named(config: Any, name: str) -> AbstractContextManager[None]:
    return replaced(config, "_attn_implementation", name)


@contextmanager
def refusing_hub_kernels() -> Iterator[None]:
    """Despite `use_kernels=False`, transformers fetches any kernel that a config or a quantisation needs."""

    def refuse(name: str, **_: object) -> None:
        raise LlmcalError(
            f"the model needs code from the Hub ({name}). If you trust it, pass --trust-remote-code"
        )

    # transformers calls one function under two names. They exist only if the package `kernels` is installed.
    with ExitStack() as stack:
        for module, name in ((hub_kernels, "get_kernel_hub"), (sys.modules.get("kernels"), "get_kernel")):
            if hasattr(module, name):
                stack.enter_context(replaced(module, name, refuse))
        yield


@contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Run `wrapper(original_forward, ...)` in place of the module's forward."""
    # accelerate moves inputs and offloaded weights in `forward`, and calls `_old_forward` from there.
    name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
    earlier = vars(module).get(name)
    original = getattr(module, name)
    vars(module)[name] = replacement = partial(wrapper, original)
    vars(replacement)["__wrapped__"] = original  # `generate` reads the signature
    try:
        yield
    finally:
        del vars(module)[name]
        if earlier is not None:
            vars(module)[name] = earlier


def linears(module: nn.Module) -> Iterable[nn.Linear]:
    """The unquantised linear layers in a module."""
    return (m for m in module.modules() if type(m) is nn.Linear and type(m.weight) is nn.Parameter)


@contextmanager
def quietly() -> Iterator[None]:
    """Holds MODEL_LOCK, and hides transformers' own bars and notices unless the user has asked for more."""
    with MODEL_LOCK, ExitStack() as stack:
        if (level := logging.get_verbosity()) >= logging.WARNING:
            hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
            stack.callback(logging.set_tqdm_hook, hook)
            stack.callback(logging.set_verbosity, level)
            logging.set_verbosity(max(level, logging.ERROR))
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the model without dropout or gradients, in one thread, and with no state from an earlier call."""
    with quietly(), torch.inference_mode(), sdpa_kernel(SDPA_BACKENDS), ExitStack() as stack:
        if model in UNTRUSTED:
            stack.enter_context(refusing_hub_kernels())
        for module in model.modules():
            # Qwen's vision models keep the last batch's position offsets, and add them to the next.
            if "rope_deltas" in vars(module):
                stack.enter_context(replaced(module, "rope_deltas", None))
            # SDPA ignores a soft cap on attention, and transformers 5.17 still chooses it for Gemma 2.
            config: Any = vars(module).get("config")
            if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
                stack.enter_context(attention_named(config, "eager"))
            if module.training:
                stack.enter_context(replaced(module, "training", False))
        yield


@contextmanager
def scoring_mode(model: nn.Module, scratch: Tensor | None = None) -> Iterator[None]:
    """Like `evaluating`, but with the faster matrix product and a float32 output layer.

    Logits may be written to `scratch`, so they last only until the next forward pass.
    """
    head = model.get_output_embeddings()
    with evaluating(model), ExitStack() as stack:
        for layer in linears(model):
            if _suits_onednn(layer.weight):
                stack.enter_context(wrapped(layer, partial(_onednn_forward, layer)))
        with in_float32([] if head is None else list(linears(head)), scratch):
            yield


@contextmanager
def in_float32(layers: list[nn.Linear], scratch: Tensor | None = None) -> Iterator[None]:
    """Run these output layers in float32, because logits in 16 bits often tie."""
    space = scratch if len(layers) == 1 else None  # the parts of a LoRA layer cannot share it
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(wrapped(layer, partial(_head_forward, layer, space)))
        yield


def _head_forward(layer: nn.Linear, scratch: Tensor | None, _: Any, hidden: Tensor) -> Tensor:
    hidden, shape = hidden.float(), (*hidden.shape[:-1], len(layer.weight))
    # Logits are large enough for every new array to be paged in afresh, so each pass overwrites the last.
    if scratch is not None and hidden.is_cpu and prod(shape) <= len(scratch):
        logits = scratch[: prod(shape)].view(shape)
    else:
        logits = hidden.new_empty(shape)
    for start in range(0, len(layer.weight), HEAD_SLICE):  # slices avoid a float32 copy of the whole matrix
        weight = layer.weight[start : start + HEAD_SLICE].float()
        product = onednn_linear if _suits_onednn(weight) else linear
        logits[..., start : start + HEAD_SLICE] = product(hidden, weight)
    return logits if layer.bias is None else logits.add_(layer.bias)


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and onednn_is_faster()


def _onednn_forward(layer: nn.Linear, original: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.numel() * layer.out_features < ONEDNN_MIN_WORK:
        return original(x)
    return onednn_linear(x, layer.weight, layer.bias)


@cache
def onednn_is_faster() -> bool:
    """Time both float32 products once: torch's default is good on Intel processors and poor on AMD."""
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    x, weight = torch.ones(256, 512, dtype=torch.float32), torch.ones(1024, 512, dtype=torch.float32)

    def seconds(product: Callable[[Tensor, Tensor], Tensor]) -> float:
        return timeit(partial(product, x, weight), number=1)

    # The two are timed in turn, and the median decides, so that another busy process cannot tip the choice.
    return median(seconds(linear) / seconds(onednn_linear) for _ in range(31)) > ONEDNN_MIN_GAIN
