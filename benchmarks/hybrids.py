"""The fast path against the plain one on 5-shot MMLU, for hybrid and sink models with random weights."""

import numpy as np
import torch
from common import SMOL, in_turns, processor, show, start
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import first_questions, score

from llmcal.adapters.hf.loading import open_local

COMMON = {"vocab_size": 49152, "hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
COMMON |= {"tie_word_embeddings": True, "pad_token_id": 0}
SHAPES = {
    "qwen3_5_text": {
        "num_hidden_layers": 24,
        "intermediate_size": 1728,
        "head_dim": 64,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "gpt_oss": {
        "num_hidden_layers": 12,
        "intermediate_size": 576,
        "head_dim": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "lfm2": {
        "num_hidden_layers": 27,
        "intermediate_size": 2304,
        "layer_types": ["conv", "conv", "full_attention"] * 9,
    },
}


def compare(kind: str, limit: int, repeats: int) -> list[str]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **COMMON, **SHAPES[kind]), dtype="float32"
    )
    tokenizer, task = AutoTokenizer.from_pretrained(SMOL), first_questions("mmlu_anatomy", limit, shots=5)
    fast, plain = (open_local(model, tokenizer, share_prefixes=share) for share in (True, False))
    for adapter in (fast, plain):
        score(adapter, first_questions("mmlu_anatomy", 2))
    seconds, scores = in_turns(
        {"fast": lambda: score(fast, task), "plain": lambda: score(plain, task)}, repeats
    )
    return [
        f"{kind}, {model.num_parameters() / 1e6:.0f}M",
        scores["fast"].run.details["path"],
        *(
            f"{value:.1f}"
            for value in (seconds["fast"], seconds["plain"], seconds["plain"] / seconds["fast"])
        ),
        f"{np.abs(scores['fast'].logprobs - scores['plain'].logprobs).max():.0e}",
    ]


if __name__ == "__main__":
    arguments = start(__doc__, limit=135, repeats=1, kinds=",".join(SHAPES))
    show(
        f"mmlu_anatomy, 5-shot, {arguments.limit} questions; {processor()}",
        ["model", "path", "fast s", "plain s", "speed-up", "largest gap"],
        [compare(kind, arguments.limit, arguments.repeats) for kind in arguments.kinds.split(",")],
    )
