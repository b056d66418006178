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
# Those with recurrent layers, windows or other caches of their own, which are also run under the scheduler.
SPECIAL_CACHES = {
    "deepseek_v3": {},
    "gemma3_text": ARCHITECTURES["gemma3_text"],
    "granitemoehybrid": {},
    "lfm2": {},
    # Its layers without rotary positions scale their queries by position, from `floor_scale` on.
    "llama4_text": {"attention_chunk_size": 20, "floor_scale": 8, "attn_scale": 1.0, "no_rope_layer_interval": 2},
    "nemotron_h": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_next": {},
}
