"""Shrinks the config of any architecture in transformers, with those of its towers, to a tiny one."""

import copy
import importlib.util
import inspect
import re
from contextlib import suppress
from dataclasses import fields
from itertools import cycle, islice

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCAB_SIZE = 512  # a few more than either tokenizer has, as in many real models

# Each is applied to the architectures whose config has such a field.
_TINY = {
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 4,
    "max_position_embeddings": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "ffn_dim": 96,
    "word_embed_proj_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rotary_dim": 8,
    "num_local_experts": 4,
    "num_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "head_dim": 8,
}
_RECURRENT = {
    "linear_head_dim": 16,
    "linear_num_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_n_heads": 8,
    "mamba_num_heads": 8,
    "n_mamba_heads": 8,
    "mamba_d_head": 16,
    "mamba_head_dim": 16,
    "mamba_d_ssm": 128,
    "mamba_d_state": 8,
    "mamba_dt_rank": 4,
    "mamba_chunk_size": 8,
    "ssm_state_size": 8,
    "state_size": 8,
    "chunk_size": 8,
    "n_groups": 2,
    "lru_width": 64,
    "block_multiple_of": 32,
    "moe_shared_expert_intermediate_size": 32,
}
_RARE = {
    **dict.fromkeys(("decoder_layers", "num_decoder_layers", "num_encoder_layers"), 4),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads", "num_sliding_attention_heads"), 4),
    **dict.fromkeys(("decoder_ffn_dim", "encoder_ffn_dim", "dense_intermediate_size", "intermediate_size_mlp"), 96),
    **dict.fromkeys(("moe_hidden_size", "share_expert_dim", "shared_experts_intermediate_size"), 32),
    **dict.fromkeys(("first_dense_intermediate_size", "mlp_only_intermediate_size", "expert_ffn_hidden_size"), 32),
    **dict.fromkeys(("vocab_size_per_layer_input", "unpadded_vocab_size", "decoder_vocab_size"), VOCAB_SIZE),
    **dict.fromkeys(("ngram_vocab_size_base", "encoder_hash_byte_group_vocab"), VOCAB_SIZE),
    "hidden_size_per_layer_input": 32,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 16,
    "ple_embed_dim": 64,
    "moe_num_experts": 4,
    "moe_k": 2,
}
# What the defaults of these lack. Each hybrid gets layers of all its kinds.
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, "shared_intermediate_size": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "cosmos3_edge_text": {"head_dim": 128},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64, "head_dim": 64},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1, 3], "kv_source_layers": [0, 1, 2, 3]},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 24},
    "dots1": {"n_shared_experts": 1},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 16]},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_unified_text": {"pad_token_id": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": (32, 32)},
    "zaya": {"num_experts_per_tok": 1},
    # Wrappers and their towers.
    "apertus1p5": {"image_token_offset": 496, "audio_token_offset": 504},
    "apertus1p5_vision_tokenizer": {"codebook_size": 8},
    "wavtokenizer_encoder": {"codebook_size": 8},
    "muse_spark_audio": {"hidden_sizes": (8, 8, 8, 8)},
    "radio": {"video_temporal_patch_size": 2},
    "chameleon": {"vocabulary_map": {"<image>": VOCAB_SIZE - 1}},
    "emu3": {"vocabulary_map": {"<image>": VOCAB_SIZE - 1}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]},
    "inkling_vision": {"patch_size": 4, "num_hidden_layers": 2},
    "molmo2_adapter": {"vision_feature_layer": [0]},
    "molmo3_adapter": {"vision_feature_layer": [0]},
    "qwen2_5_omni": {"enable_audio_output": False},
    "florence_vision": {"embed_dim": (32, 32, 32, 32), "num_heads": (2, 2, 2, 2), "num_groups": (2, 2, 2, 2)},
    "qwen2_5_omni_thinker": {"vision_start_token_id": VOCAB_SIZE - 9},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCAB_SIZE - 9},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
}
# A tower is never run, so its sizes need only let it be built. The first pattern that fits a field is taken.
_TOWER = {
    r"(num|n)_\w*(layers|blocks)|\w*(depth|_layers)": 1,
    r"\w*heads": 2,
    r"\w*head_(dim|size)": 32,
    r"\w*(hidden_size|hidden_dim|intermediate_size|_dim|dim|d_model|channels|width)": 64,
    r"\w*(vocab_size|codebook_size|num_embeddings)": VOCAB_SIZE,
    r"\w*experts": 4,
}
_PLAIN_ATTENTION = {"full_attention", "sliding_attention"}
_WINDOWS = ("sliding_window", "sliding_window_size", "attention_window_size", "attention_chunk_size", "local_attention")


def tiny_config(architecture, **overrides):
    """`overrides` go to the text model's config, and to a wrapper's if it has such a field."""
    return _shrink(CONFIG_MAPPING[architecture](), overrides)


def short_attention(architecture):
    """Overrides for windows and chunks that are shorter than the tests' sequences, and for layers of every kind."""
    text = CONFIG_MAPPING[architecture]().get_text_config()
    names = {field.name for field in fields(text)}
    settings = {name: 9 for name in _WINDOWS if name in names}
    if "use_sliding_window" in names:
        settings |= {"use_sliding_window": True} | ({"max_window_layers": 2} if "max_window_layers" in names else {})
    return settings | _every_kind(text)


def _shrink(default, overrides):
    text, kind = default.get_text_config(), type(default)
    if text is default:
        return _text_config(default, overrides)
    own = {field.name for field in fields(default)}
    settings = _tower_sizes(default) | {name: value for name, value in overrides.items() if name in own}
    for name, part in _parts(default).items():
        if part.get_text_config() is text:
            # A wrapper may give its text model other defaults than that has by itself.
            inner = {name: value for name, value in overrides.items() if name not in own or hasattr(text, name)}
            settings[name] = _shrink(part, inner)
        else:
            settings[name] = _tower_config(part)
    # Placeholders for images and sounds become the last ids, which the tokenizers do not use.
    stated = {name: vars(default).get(name) for name in sorted(own) if re.search(r"_token_(id|index)$", name)}
    outside = [name for name, id_ in stated.items() if isinstance(id_, int) and id_ >= VOCAB_SIZE]
    return kind(**{name: VOCAB_SIZE - 1 - index for index, name in enumerate(outside)} | settings)


def _text_config(default, overrides):
    kind, stated = type(default), default.to_dict()
    sizes = _TINY | _RECURRENT | _RARE | (_LATENT_ATTENTION if "kv_lora_rank" in stated else {})
    settings = {kind.attribute_map.get(name, name): value for name, value in sizes.items()}
    settings = {name: value for name, value in settings.items() if name in stated}
    settings["pad_token_id"] = 0 if "vocab_size_per_layer_input" in stated else None
    settings |= {name: _tower_config(part) for name, part in _parts(default).items()}
    if set(getattr(default, "layer_types", None) or ()) - _PLAIN_ATTENTION:
        settings |= _every_kind(default, overrides.get("num_hidden_layers", _TINY["num_hidden_layers"]))
    settings |= copy.deepcopy(_OWN.get(default.model_type, {}))
    settings |= {kind.attribute_map.get(name, name): value for name, value in overrides.items()}
    required = [field.name for field in fields(default) if field.name.endswith("_token_id") and field.type is int]
    config = kind(**settings | {name: 0 for name in required if settings.get(name, 0) is None})
    _fit_rope_sections(config)
    return config


def _every_kind(default, num_layers=_TINY["num_hidden_layers"]):
    name = default.attribute_map.get("layer_types", "layer_types")
    kinds = list(dict.fromkeys(getattr(default, name, None) or ()))
    is_field = name in {field.name for field in fields(default)}
    return {name: list(islice(cycle(kinds), num_layers))} if len(kinds) > 1 and is_field else {}


def _fit_rope_sections(config):
    """M-RoPE shares the rotary frequencies among time, height and width, and its defaults are for a full-sized head."""
    modeling = type(config).__module__.replace("configuration_", "modeling_")
    if not importlib.util.find_spec(modeling) or "mrope_section" not in inspect.getsource(
        importlib.import_module(modeling)
    ):
        return
    rope = getattr(config, "rope_parameters", None) or {}
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for settings in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        count = int(head_dim * settings.get("partial_rotary_factor", 1)) // 2
        share = max(1, 3 * count // 8)
        settings["mrope_section"] = [share, share, count - 2 * share]


def _tower_config(default):
    parts = {name: _tower_config(part) for name, part in _parts(default).items()}
    settings = _tower_sizes(default) | parts
    # Some describe each layer in a list, or tie their sizes together.
    for attempt in settings, {name: value for name, value in settings.items() if name != "num_hidden_layers"}:
        with suppress(StrictDataclassError, ValueError):
            return type(default)(**attempt)
    return default


def _tower_sizes(default):
    sizes = {}
    for name in (field.name for field in fields(default)):
        size = next((size for pattern, size in _TOWER.items() if re.fullmatch(pattern, name)), None)
        if size and type(value := vars(default).get(name)) is int and value > size:
            sizes[name] = size
        elif name.endswith("_token_id") and "vocab_size" in vars(default) and vars(default).get(name):
            sizes[name] = 0
    return sizes | copy.deepcopy(_OWN.get(default.model_type, {}))


def _parts(config):
    return {name: part for name in config.sub_configs if isinstance(part := getattr(config, name), PreTrainedConfig)}
