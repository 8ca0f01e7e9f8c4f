"""Score one set of weights through a real llama.cpp server and through the local adapter, and compare.

Needs the `bench` extra, and `llama-server` on the PATH.
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import gguf
import numpy as np
from scipy.special import softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmcal

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 0.02


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    ids, kinds = range(config.vocab_size), gguf.TokenType
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    special = set(tokenizer.added_tokens_decoder)
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in ids])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:
            # transformers rotates a head's two halves against each other; llama.cpp rotates neighbours.
            halves = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weights = halves.transpose(0, 2, 1, 3).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(program: str, weights: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = weights.with_suffix(".log")
    command = [program, "--model", str(weights), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            for _ in range(120):
                try:
                    urlopen(f"http://127.0.0.1:{port}/health", timeout=1).close()
                    break
                except OSError:
                    time.sleep(0.5)
            else:
                sys.exit(f"llama-server did not start:\n{log.read_text()[-2000:]}")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def main() -> None:
    if not (program := shutil.which("llama-server")):
        sys.exit("llama-server is not on the PATH. conda-forge has it, as llama.cpp")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, tokenizer, weights := Path(folder, "model.gguf"))
        with serving(program, weights) as url:
            for chat in (False, True):
                job = {"task": "starter", "style": "letter", "limit": 40, "chat": chat}
                served = llmcal.score("smol", base_url=url, top_logprobs=200, **job)
                local = llmcal.score(model, tokenizer=tokenizer, **job)
                gap = np.abs(softmax(served.logprobs, axis=1) - softmax(local.logprobs, axis=1)).max()
                print(
                    f"chat={chat}: probabilities differ by {gap:.4f} at most; {served.bounded.sum()} bounded"
                )
                if gap > TOLERANCE:
                    sys.exit(f"that is over {TOLERANCE}")


if __name__ == "__main__":
    main()
