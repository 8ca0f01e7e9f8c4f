"""Open a Hugging Face model by id or folder, or wrap one that is already loaded."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from transformers.utils import cached_file

from llmcal.adapters.hf.causal import CausalAdapter
from llmcal.adapters.hf.local import LocalAdapter
from llmcal.adapters.hf.seq2seq import Seq2SeqAdapter
from llmcal.errors import LlmcalError, first_few, first_line

ADAPTER_CONFIG = "adapter_config.json"


def open_local(
    model: Any,
    tokenizer: Any = None,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    chat: bool = False,
    trust_remote_code: bool = False,
    max_length: int | None = None,
    share_prefixes: bool = True,
) -> LocalAdapter:
    name = None
    if isinstance(model, str | os.PathLike):
        name = str(Path(model).resolve()) if Path(model).is_dir() else str(model)
        place = _placement(device)
        try:
            model, tokenizer = _load(name, tokenizer, revision, dtype, place, chat, trust_remote_code)
        except LlmcalError:
            raise
        except Exception as error:  # the Hub client and each file format have errors of their own
            raise LlmcalError(f"cannot load the model {name}: {_explain(name, error)}") from error
        revision = _commit(name, revision)
    elif tokenizer is None:
        raise LlmcalError("a loaded model needs its tokenizer: pass tokenizer=")
    elif dtype or device:
        raise LlmcalError("a loaded model is scored as it is: leave out dtype and device")
    kind = Seq2SeqAdapter if model.config.is_encoder_decoder else CausalAdapter
    return kind(
        model, tokenizer, name=name, revision=revision, max_length=max_length, share_prefixes=share_prefixes
    )


def _placement(device: str | None) -> Any:
    """One device, or "auto" to spread the model over all of them."""
    if device == "auto":
        return device
    if device is None or (device == "cuda" and PartialState._shared_state):
        return PartialState().device
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise LlmcalError(f"the device {device} is not available: {first_line(error)}") from error


def _load(
    name: str, tokenizer: Any, revision: str | None, dtype: str | None, place: Any, chat: bool, trust: bool
) -> tuple[Any, Any]:
    source = {"revision": revision, "trust_remote_code": trust}
    base, base_source = name, source
    optional = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    if not cached_file(name, "config.json", **optional) and (
        peft := cached_file(name, ADAPTER_CONFIG, **optional)
    ):
        if not find_spec("peft"):
            raise LlmcalError(f"{name} is a PEFT adapter: `pip install peft` to load it")
        settings = json.loads(Path(peft).read_text(encoding="utf-8"))
        base, base_source = (
            settings["base_model_name_or_path"],
            {**source, "revision": settings.get("revision")},
        )
    config = transformers.AutoConfig.from_pretrained(base, **base_source)
    if tokenizer is None:
        own = base == name or cached_file(name, "tokenizer_config.json", **optional)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name if own else base, **(source if own else base_source)
        )
    if chat and not tokenizer.chat_template:
        raise LlmcalError(f"{name} has no chat template: leave out --chat")
    if any(kind.endswith(("ForMaskedLM", "Classification")) for kind in config.architectures or ()):
        raise LlmcalError(f"{name} is a {config.architectures[0]}, not a causal or seq2seq language model")
    on_cuda = torch.cuda.is_available() if place == "auto" else place.type == "cuda"
    dtype = dtype or ("bfloat16" if on_cuda and torch.cuda.is_bf16_supported() else "float32")
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    model, loading = kind.from_pretrained(
        base,
        dtype=getattr(torch, dtype),
        device_map=place if place == "auto" else {"": place},
        output_loading_info=True,
        **base_source,
    )
    if loading["missing_keys"]:
        raise LlmcalError(
            f"{name} lacks weights, which would be random: {first_few(sorted(loading['missing_keys']))}"
        )
    if base != name:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, name, revision=revision)
    return model, tokenizer


def _commit(name: str, revision: str | None) -> str | None:
    for file in () if Path(name).is_dir() else ("config.json", ADAPTER_CONFIG):
        if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(path).parent.name  # the cache keeps files in snapshots/<commit>/
    return revision


def _explain(name: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, GatedRepoError):
            return f"it is gated. Ask for access at huggingface.co/{name}, then run `hf auth login`"
        if isinstance(cause, RevisionNotFoundError):
            return "it has no such revision"
        if isinstance(cause, RepositoryNotFoundError) or "Repo id must" in str(cause):
            return "there is no such folder, and no such model on the Hub (if it is private: `hf auth login`)"
        cause = cause.__cause__
    if "trust_remote_code" in str(error):
        return "it runs code of its own. If you trust that code, pass --trust-remote-code"
    return first_line(error)
