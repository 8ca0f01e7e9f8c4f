"""A tiny model of each family and of each kind of PEFT adapter, by name."""

from functools import partial

import torch
import transformers

from tests.helpers import SIZES, tiny_model, tiny_tokenizer

WINDOW = {"sliding_window": 9, "head_dim": 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "rope_theta": 1e4}
SHARING = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 9},
    "qwen3": {"head_dim": 16},
    "mistral": WINDOW,
    "gemma2": WINDOW
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 5},
    "gemma3_text": WINDOW | MIXED,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "phi3": {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {},
    "gpt_oss": WINDOW | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 4.0},  # not among the trusted ones, so the run checks it
}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
COPYING = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": LINEAR
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4, "head_dim": 16},
    "llama4_text": {
        "attention_chunk_size": 16,
        "num_local_experts": 2,
        "intermediate_size_mlp": 48,
        "head_dim": 8,
    },
    "bloom": {},
    "mpt": {},
}
MULTIMODAL_TEXT = {"qwen2_5_vl_text", "qwen3_vl_text"}  # test_loading.py has these
TOKENS = {name: SIZES[name] for name in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")}
SEQ2SEQ = {
    "t5": {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "bart": {
        "d_model": 32,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
    },
}
# Their layers take several streams of states, as (streams, B, L, d) and as (B, L, streams, d).
STREAMS = {
    "gemma3n_text": WINDOW
    | MIXED
    | {"vocab_size_per_layer_input": 700, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
    | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]},
    "deepseek_v4": {"num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.5, "q_lora_rank": 16}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "sliding_window": 9}
    | {"o_groups": 2, "o_lora_rank": 8, "index_n_heads": 2, "index_head_dim": 16, "hc_sinkhorn_iters": 3}
    | {"layer_types": ["compressed_sparse_attention", "sliding_attention"], "mlp_layer_types": ["moe"] * 2},
}
OTHERS = {"mamba": {"state_size": 4}, "falcon": {"alibi": True}, "rwkv": {"rescale_every": 0}}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "mistral3": ({"model_type": "mistral", "head_dim": 8}, PIXTRAL),
    "qwen2_5_vl": (ROPE, VISION),
    "qwen3_vl": (ROPE | {"head_dim": 8}, VISION | {"deepstack_visual_indexes": []}),
    "qwen3_5": (COPYING["qwen3_5_text"], VISION),
}
PROJECTIONS = {"llama": ["q_proj", "v_proj"], "t5": ["q", "v"]}


def wrapper(kind):
    text, vision = WRAPPERS[kind]
    config = transformers.AutoConfig.for_model(kind, text_config=SIZES | text, vision_config=dict(vision))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "A_log" not in name:
            parameter.data.normal_(0, 0.25)
    return model


def language_model(kind):
    if kind in SEQ2SEQ:
        return tiny_model(kind, sizes=TOKENS, **SEQ2SEQ[kind])
    return tiny_model(kind, **(SHARING | COPYING | STREAMS | OTHERS)[kind])


def tuned(method, kind="llama"):
    """Every weight of the adapter is random, so that leaving it out would show."""
    import peft

    task = {"task_type": "CAUSAL_LM" if kind == "llama" else "SEQ_2_SEQ_LM"}
    lora = partial(peft.LoraConfig, target_modules=PROJECTIONS[kind], **task)
    invocation = tiny_tokenizer().encode("?", add_special_tokens=False)
    config = {
        "lora": lora,
        "dora": partial(lora, use_dora=True),
        "alora": partial(lora, alora_invocation_tokens=invocation),
        "ia3": partial(peft.IA3Config, **task),
        "prompt tuning": partial(peft.PromptTuningConfig, num_virtual_tokens=3, **task),
        "p-tuning": partial(peft.PromptEncoderConfig, num_virtual_tokens=3, encoder_hidden_size=8, **task),
        "prefix tuning": partial(peft.PrefixTuningConfig, num_virtual_tokens=3, **task),
    }[method]()
    model = peft.get_peft_model(language_model(kind), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.5)
    return model


METHODS = ["lora", "dora", "alora", "ia3", "prompt tuning", "p-tuning", "prefix tuning"]
MAKERS = {
    **{kind: partial(language_model, kind) for kind in SHARING | COPYING | STREAMS | OTHERS | SEQ2SEQ},
    **{kind: partial(wrapper, kind) for kind in WRAPPERS},
    **{method: partial(tuned, method) for method in METHODS},
    **{f"t5, {method}": partial(tuned, method, "t5") for method in METHODS if method != "alora"},
}
