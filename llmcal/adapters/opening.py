"""Choose the adapter for a model, and import only what that one needs."""

from collections.abc import Mapping
from typing import Any

from llmcal.adapters.contract import Adapter
from llmcal.errors import LlmcalError

SERVED_OPTIONS = ("base_url", "api_key_env", "concurrency", "timeout", "retries", "top_logprobs")


def open_adapter(model: Any, tokenizer: Any, chat: bool, options: Mapping[str, Any]) -> Adapter:
    if options["base_url"]:
        from llmcal.adapters.served.completions import ServedAdapter

        if local := [name for name in ("dtype", "device", "revision", "max_length") if options[name]]:
            raise LlmcalError(f"the server decides {' and '.join(local)}: leave that out with --base-url")
        return ServedAdapter(model, chat=chat, **{name: options[name] for name in SERVED_OPTIONS})

    from llmcal.adapters.hf.loading import open_local

    return open_local(
        model, tokenizer, chat=chat, **{k: v for k, v in options.items() if k not in SERVED_OPTIONS}
    )
