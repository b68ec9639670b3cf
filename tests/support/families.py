"""A tiny random checkpoint of each native family that is more than a Llama."""

from tests.support.tiny import save_model

_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 0.8}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_GEMMA4 = {**_WINDOWS, "head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0}

FAMILIES = {
    "granite": ("granite", {**_GRANITE, "attention_bias": True, "mlp_bias": True}),
    "granitemoe": (
        "granitemoe",
        {**_GRANITE, "num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 40},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 44, "sliding_window": 20}),
    "qwen3_moe": ("qwen3_moe", {**_EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False}),
    "gpt_oss": (
        "gpt_oss",
        {**_WINDOWS, "head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
        | {
            "swiglu_limit": 1.5,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1.5e5,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
                "truncate": False,
            },
        },
    ),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 24}),
    "gemma3": (
        "gemma3_text",
        {**_WINDOWS, "head_dim": 16, "query_pre_attn_scalar": 24, "final_logit_softcapping": 5.0},
    ),
    # Like the small ones: the last layers share KV, and each layer has an embedding.
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 320},
    ),
    # Like the large ones: experts beside the MLP, and full layers whose keys are their values too.
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
}
"""Each is a `model_type` and its options. Every window is 20 tokens."""


def save_family(folder, family, **changes):
    """`changes` are those of `save_model`, such as `noise` for a drafter that is right only part of the time."""
    model_type, options = FAMILIES[family]
    return save_model(folder, model_type, **options | changes)
