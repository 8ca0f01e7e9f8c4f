"""The fast path against the plain one, on a 1B-shaped Llama with random weights. It downloads nothing."""

import argparse
import time
from statistics import median

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from llmcal.adapters.hf.causal import CausalAdapter
from llmcal.record.prompts import Request

VOCABULARY = 128_256
# Tokens in the shots, in a question, and in each of its four options.
WORKLOADS = {"5-shot, letters": (400, 60, 1), "0-shot, cloze": (0, 30, 6)}
rng = np.random.default_rng(0)


def words(count: int) -> str:
    return "".join(f" w{token}" for token in rng.integers(VOCABULARY, size=count))


def make_requests(count: int, shots: int, question: int, option: int) -> list[Request]:
    preamble = words(shots)
    return [
        Request((words(question),) * 4, tuple(words(option) for _ in range(4)), preamble)
        for _ in range(count)
    ]


def timed(adapter: CausalAdapter, requests: list[Request]) -> tuple[float, float, np.ndarray]:
    if on_cuda := adapter.model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    chunks = (requests[at : at + adapter.chunk_size] for at in range(0, len(requests), adapter.chunk_size))
    values = np.array([reply.logprobs for chunk in chunks for _, reply in adapter.score(chunk)])
    return (
        time.perf_counter() - start,
        torch.cuda.max_memory_allocated() / 2**30 if on_cuda else np.nan,
        values,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--questions", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    arguments = parser.parse_args()
    core = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    shape = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=arguments.layers, tie_word_embeddings=True, **shape
    )
    with torch.device(arguments.device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, arguments.dtype))
    print(
        torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device, model.dtype
    )
    for name, lengths in WORKLOADS.items():
        requests, runs = make_requests(arguments.questions, *lengths), {True: [], False: []}
        for _ in range(3):
            for share, timings in runs.items():
                timings.append(timed(CausalAdapter(model, tokenizer, share_prefixes=share), requests))
        fast, plain = (median(seconds for seconds, _, _ in timings) for timings in runs.values())
        (_, fast_peak, ours), (_, plain_peak, theirs) = (timings[-1] for timings in runs.values())
        print(
            f"{name}: fast {fast:.2f} s, plain {plain:.2f} s ({plain / fast:.1f}x); "
            f"peak {fast_peak:.1f} and {plain_peak:.1f} GB; largest gap {np.abs(ours - theirs).max():.1e}"
        )


if __name__ == "__main__":
    main()
