"""Choose the adapter for a model, and import only what that one needs."""

import os
from collections.abc import Mapping
from typing import Any

from llmcal.adapters.contract import Adapter
from llmcal.errors import LlmcalError, flag
from llmcal.record.prompts import PromptFormat

SERVER_OPTIONS = ("base_url", "api_key_env", "concurrency", "timeout", "retries", "extra_body")
LOCAL_OPTIONS = ("revision", "dtype", "device", "max_length", "share_prefixes", "trust_remote_code")


def open_adapter(
    model: Any,
    tokenizer: Any,
    prompt: PromptFormat,
    options: Mapping[str, Any],
    length_cap: int | None = None,
) -> Adapter:
    """`prompt` is how it will be asked. `length_cap` is a max_length, if the model has room for it."""
    if isinstance(model, Adapter):
        return model
    if options["base_url"]:
        return _served(model, prompt, options)
    if options["api"] or options["extra_body"]:
        raise LlmcalError(
            f"{flag('api' if options['api'] else 'extra_body')} is for a server: add --base-url"
        )

    from llmcal.adapters.hf.loading import open_local

    local = {name: options[name] for name in LOCAL_OPTIONS}
    return open_local(model, tokenizer, chat=prompt.chat, length_cap=length_cap, **local)


def _served(model: Any, prompt: PromptFormat, options: Mapping[str, Any]) -> Adapter:
    from llmcal.adapters.served.completions import CompletionsAdapter
    from llmcal.adapters.served.systemone import SystemOneAdapter

    if local := [name for name in ("dtype", "device", "revision", "max_length") if options[name]]:
        raise LlmcalError(f"the server decides {' and '.join(local)}: leave that out with --base-url")
    if not isinstance(model, str | os.PathLike):
        raise LlmcalError("with --base-url, give the model's name on that server")
    if prompt.asking.hidden_states:
        raise LlmcalError(
            "a server does not give hidden states: leave out --hidden-states, or load the model"
        )
    server = {name: options[name] for name in SERVER_OPTIONS}
    if options["api"] == "systemone":
        return SystemOneAdapter(str(model), prompt, **server)
    return CompletionsAdapter(str(model), prompt, top_logprobs=options["top_logprobs"], **server)
