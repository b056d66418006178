"""The architectures that are tested, each with the settings that bring out what is odd about it."""

WINDOW = {"sliding_window": 9}
SOME_WINDOWS = WINDOW | {"use_sliding_window": True, "max_window_layers": 2}
ARCHITECTURES = {
    "deepseek_v3": {},
    "gemma2": WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "gemma3_text": WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "glm4": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": WINDOW,
    "gptj": {},
    "granite": {
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.3,
    },
    "llama": {},
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 12},  # so that experts 10 and 11 sort after 9
    "olmo2": {},
    "opt": {"word_embed_proj_dim": 32},
    "phi": {},
    "phi3": WINDOW,
    "qwen2": SOME_WINDOWS,
    "qwen3": SOME_WINDOWS,
    "qwen3_moe": WINDOW | {"use_sliding_window": True},
    "starcoder2": WINDOW,
}
# Layers 4 and 5 use the keys and values of layers 2 and 3, and heads with full attention are wider.
SHARED_KV = WINDOW | {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "global_head_dim": 32,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# Wrappers, and those with recurrent layers, windows or other caches, which are also run under the scheduler.
SPECIAL_CACHES = {
    "deepseek_v3": {},
    "gemma3_text": ARCHITECTURES["gemma3_text"],
    "gemma4": SHARED_KV | {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0},  # with per-layer inputs
    "gemma4_text": WINDOW | KEYS_AS_VALUES | {"global_head_dim": 32, "enable_moe_block": True, "top_k_experts": 2},
    "gemma4_unified": SHARED_KV | KEYS_AS_VALUES,
    "granitemoehybrid": {},
    "lfm2": {},
    # Its layers without rotary positions scale their queries by position, from `floor_scale` on.
    "llama4_text": {"attention_chunk_size": 20, "floor_scale": 8, "attn_scale": 1.0, "no_rope_layer_interval": 2},
    "mistral3": {},
    "nemotron_h": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_next": {},
    "qwen3_vl": {},
}
