"""The architectures that are read from GGUF: each one's config, and what llama.cpp's converter did to its weights.

Each has been checked against that converter. What a file does not say is as llama.cpp has it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import UnsupportedError
from .gguf import Metadata, Value
from .gguf_config import (
    ModelKeys,
    Settings,
    read_attention,
    read_biases,
    read_experts,
    read_grouped_experts,
    read_num_kv_heads,
    read_rope,
    read_windows,
    rotary_share,
    with_sliding_rope,
)

_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func
_UNROTATED = 1e20  # a frequency with such a divisor is as good as zero


def _llama(file: ModelKeys) -> Settings:
    """Mistral's older models and Mixtral are stored as llama too."""
    if file.count("expert_count", 0):
        return {"model_type": "mixtral"} | read_attention(file) | read_experts(file)
    return {"model_type": "llama"} | read_attention(file) | read_biases(file)


def _mistral3(file: ModelKeys) -> Settings:
    if "attention.temperature_scale" not in file:
        return _llama(file)
    settings = read_attention(file)
    if settings["rope_parameters"]["rope_type"] != "yarn":
        raise UnsupportedError("it scales its queries by position without YaRN")
    settings["rope_parameters"] |= {
        "mscale": 1.0,
        "mscale_all_dim": file.number("rope.scaling.yarn_log_multiplier", 0),
        "llama_4_scaling_beta": file.number("attention.temperature_scale"),
    }
    return {"model_type": "ministral3"} | settings


def _smollm3(file: ModelKeys) -> Settings:
    key = "attention.rope_pattern"
    rotates = file.items(key, bool, int) if key in file else [(index + 1) % 4 for index in range(file.num_layers)]
    return {"model_type": "smollm3", "no_rope_layers": [int(bool(each)) for each in rotates]} | read_attention(file)


def _granite(file: ModelKeys) -> Settings:
    if not file.flag("rope.scaling.finetuned", True):  # Granite's switch for rotary positions
        raise UnsupportedError("it is a Granite without rotary positions")
    kind = (
        {"model_type": "granitemoe"} | read_experts(file)
        if file.count("expert_count", 0)
        else {"model_type": "granite"}
    )
    return kind | _granite_multipliers(file) | read_attention(file) | read_biases(file)


def _granite_multipliers(file: ModelKeys) -> Settings:
    return {
        "attention_multiplier": file.number("attention.scale", 0) or file.head_dim**-0.5,
        "embedding_multiplier": file.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": file.number("residual_scale", 0) or 1.0,
        "logits_scaling": file.number("logit_scale", 0) or 1.0,
    }


def _qwen2(file: ModelKeys) -> Settings:
    return {"model_type": "qwen2"} | read_attention(file)


def _qwen3(file: ModelKeys) -> Settings:
    return {"model_type": "qwen3", "attention_bias": file.has_attention_bias} | read_attention(file)


def _qwen2_moe(file: ModelKeys) -> Settings:
    own = {"norm_topk_prob": False, "shared_expert_intermediate_size": file.shape("ffn_down_shexp.weight")[-1]}
    return _qwen2(file) | read_experts(file, "num_experts", "moe_intermediate_size") | own | {"model_type": "qwen2_moe"}


def _qwen3_moe(file: ModelKeys) -> Settings:
    experts = read_experts(file, "num_experts", "moe_intermediate_size")
    return _qwen3(file) | experts | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _query_scalar(file: ModelKeys, num_layers_of_27b: int) -> int:
    """No key holds it. Of each Gemma, only the 27B model differs from the usual."""
    return file.hidden_size // file.num_heads if file.num_layers == num_layers_of_27b else file.head_dim


def _gemma2(file: ModelKeys) -> Settings:
    own = {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(file, 46),
        "attn_logit_softcapping": file.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.number("final_logit_softcapping", 30.0) or None,
    }
    return own | read_attention(file) | read_windows(file, 2, 4096)


def _gemma3(file: ModelKeys) -> Settings:
    own = {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _query_scalar(file, 62),
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
    }
    return own | with_sliding_rope(file, read_attention(file), 10000.0) | read_windows(file, 6, 0)


def _gemma4(file: ModelKeys) -> Settings:
    """Its full layers have wider heads than its sliding ones, and may have fewer."""
    windows = read_windows(file, 6)
    slides = [kind == "sliding_attention" for kind in windows["layer_types"]]
    if slides[-1]:
        raise UnsupportedError("its last layer has a sliding window")
    head_dim, num_shared = file.size("attention.key_length_swa"), file.count("attention.shared_kv_layers", 0)
    if num_shared >= file.num_layers:
        raise ValueError(f"{num_shared:,} of its {file.num_layers} layers share others' keys and values")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        file.expect(key, head_dim)
    has_own = [index < file.num_layers - num_shared for index in range(file.num_layers)]
    is_full = [not each for each in slides]
    full = {"head_dim": file.head_dim, "num_key_value_heads": read_num_kv_heads(file, is_full)}
    width = file.size_in_layers("feed_forward_length", among=has_own)
    shared_width = file.size_in_layers("feed_forward_length", among=[not each for each in has_own]) if num_shared else 0
    settings = {
        "model_type": "gemma4_text",
        "head_dim": head_dim,
        "num_key_value_heads": read_num_kv_heads(file, slides),
        "per_layer_config": {index: full for index, each in enumerate(is_full) if each},
        "attention_k_eq_v": not file.layers_with("attn_v.weight")[is_full.index(True)],
        "num_kv_shared_layers": num_shared,
        "intermediate_size": width,
        "use_double_wide_mlp": shared_width > width,
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
        "rope_parameters": _proportional_rope(file),
    }
    if settings["hidden_size_per_layer_input"]:
        settings["vocab_size_per_layer_input"] = file.shape("per_layer_token_embd.weight")[0]
    if file.count("expert_count", 0) and file.has("ffn_gate_inp.weight"):
        settings |= read_experts(file, "num_experts", "moe_intermediate_size") | {"enable_moe_block": True}
        settings["top_k_experts"] = settings.pop("num_experts_per_tok")
    return with_sliding_rope(file, settings, 10000.0) | windows


def _proportional_rope(file: ModelKeys) -> Settings:
    """Only a head's highest frequencies rotate. The file gives the others a huge divisor."""
    file.expect("rope.dimension_count", file.head_dim)
    divisors = file.whole.items("rope_freqs.weight", float)
    num_rotated = divisors.count(1)
    if 2 * len(divisors) != file.head_dim or not all(each > _UNROTATED for each in divisors[num_rotated:]):
        raise UnsupportedError("its rope_freqs.weight does more than stop the lowest frequencies")
    share = rotary_share(2 * num_rotated, file.head_dim)
    return {"rope_type": "proportional", "rope_theta": file.number("rope.freq_base"), "partial_rotary_factor": share}


def _phi3(file: ModelKeys) -> Settings:
    window = file.count("attention.sliding_window", 0)
    own = {
        "model_type": "phi3",
        "sliding_window": window if 0 < window < file.context else None,
        "original_max_position_embeddings": file.size("rope.scaling.original_context_length", file.context),
    }
    return own | read_attention(file, partial_rope=True)


def _gpt_oss(file: ModelKeys) -> Settings:
    return {"model_type": "gpt_oss"} | read_attention(file) | read_windows(file, 2) | read_experts(file)


def _olmo2(file: ModelKeys) -> Settings:
    """OLMo 3 is stored as olmo2 with a window."""
    settings = read_attention(file)
    if not file.count("attention.sliding_window", 0):
        return {"model_type": "olmo2"} | settings
    theta = settings["rope_parameters"]["rope_theta"]
    return {"model_type": "olmo3"} | with_sliding_rope(file, settings, theta) | read_windows(file, 4)


def _olmoe(file: ModelKeys) -> Settings:
    return {"model_type": "olmoe", "norm_topk_prob": False} | read_attention(file) | read_experts(file, "num_experts")


def _glm4_moe(file: ModelKeys) -> Settings:
    file.expect("expert_gating_func", _SIGMOID)
    own = {
        "model_type": "glm4_moe",
        "attention_bias": file.has_attention_bias,
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }
    return own | read_attention(file, partial_rope=True) | read_grouped_experts(file)


def _deepseek2(file: ModelKeys) -> Settings:
    """DeepSeek V2, and V3 with its kin. Newer files give the latent's sizes as those of one key-value head."""
    file.ignore("attention.head_count_kv")
    is_v3 = file.has("exp_probs_b.bias")
    file.expect("expert_gating_func", _SIGMOID if is_v3 else _SOFTMAX)
    key_size = file.size("attention.key_length_mla", file.head_dim)
    if (rotated := file.size("rope.dimension_count")) >= key_size or key_size > file.hidden_size:
        raise ValueError(f"it rotates {rotated} dimensions of a head of {key_size}")
    rope = read_rope(file, rotated)
    if multiplier := file.number("rope.scaling.yarn_log_multiplier", 0):  # stored as a tenth
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    settings: Settings = read_grouped_experts(file) | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "num_key_value_heads": file.num_heads,
        "q_lora_rank": file.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_size - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": file.size("attention.value_length_mla", file.size("attention.value_length")),
        "rope_parameters": rope,
    }
    if is_v3:
        return settings
    if settings["norm_topk_prob"]:
        raise UnsupportedError("it is a DeepSeek V2 that normalises its experts' weights")
    return settings | {"topk_method": "group_limited_greedy" if settings["n_group"] > 1 else "greedy"}


def _layer_types(file: ModelKeys, tensor: str, kind: str) -> Settings:
    """A layer with that tensor is of that kind, and any other attends."""
    return {"layer_types": [kind if each else "full_attention" for each in file.layers_with(tensor)]}


def _state_heads(file: ModelKeys) -> tuple[int, int, int]:
    """Of a recurrent layer: the groups that share keys, the heads, and a head's size."""
    num_groups, num_heads, width = (file.size(f"ssm.{key}") for key in ("group_count", "time_step_rank", "inner_size"))
    if num_heads % num_groups or width % num_heads:
        raise ValueError(f"its ssm.inner_size of {width:,} does not make {num_heads:,} heads in {num_groups:,} groups")
    return num_groups, num_heads, width // num_heads


def _qwen3_5(file: ModelKeys) -> Settings:
    num_groups, num_heads, head_dim = _state_heads(file)
    own = {
        "model_type": "qwen3_5_text",
        "attention_bias": file.has_attention_bias,
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_num_key_heads": num_groups,
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_num_value_heads": num_heads,
        "linear_value_head_dim": head_dim,
    }
    return own | read_attention(file, partial_rope=True) | _layer_types(file, "ssm_a", "linear_attention")


def _qwen3_5_moe(file: ModelKeys) -> Settings:
    width = file.shape("ffn_down_shexp.weight")[-1]
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": width, "intermediate_size": width}
    return _qwen3_5(file) | read_experts(file, "num_experts", "moe_intermediate_size") | own


def _qwen3_next(file: ModelKeys) -> Settings:
    return _qwen3_5_moe(file) | {"model_type": "qwen3_next", "norm_topk_prob": True}


def _lfm2(file: ModelKeys) -> Settings:
    own = {
        "model_type": "lfm2",
        "norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": file.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,  # the file has the adjusted width
    }
    return own | read_attention(file) | _layer_types(file, "shortconv.conv.weight", "conv")


def _lfm2_moe(file: ModelKeys) -> Settings:
    file.expect("expert_gating_func", _SIGMOID)
    own = {
        "model_type": "lfm2_moe",
        "num_dense_layers": file.count("leading_dense_block_count", 0),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        "norm_topk_prob": True,
        "routed_scaling_factor": file.number("expert_weights_scale", 0) or 1.0,
    }
    return _lfm2(file) | read_experts(file, "num_experts", "moe_intermediate_size") | own


def _granite_hybrid(file: ModelKeys) -> Settings:
    num_groups, num_heads, head_dim = _state_heads(file)
    if num_heads * head_dim % file.hidden_size:
        raise UnsupportedError("its ssm.inner_size is not a multiple of its embedding_length")
    own = {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if file.flag("rope.scaling.finetuned", True) else "nope",
        "attention_bias": file.has_attention_bias,
        "mamba_n_groups": num_groups,
        "mamba_n_heads": num_heads,
        "mamba_d_head": head_dim,
        "mamba_expand": num_heads * head_dim // file.hidden_size,
        "mamba_d_state": file.size("ssm.state_size"),
        "mamba_d_conv": file.size("ssm.conv_kernel"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
    }
    if file.count("expert_count", 0):
        own |= read_experts(file) | {"shared_intermediate_size": file.shape("ffn_down_shexp.weight")[-1]}
    else:
        own |= {"num_local_experts": 0, "shared_intermediate_size": file.shape("ffn_down.weight")[-1]}
    return own | _granite_multipliers(file) | read_attention(file) | _layer_types(file, "ssm_a", "linear_attention")


def _nemotron_h(file: ModelKeys) -> Settings:
    """Each layer has one part. Its attention has no rotary positions, whatever the file's keys for them say."""
    num_groups, num_heads, head_dim = _state_heads(file)
    file.ignore("rope.dimension_count", "rope.freq_base")
    kinds = _layer_types(file, "ssm_a", "linear_attention")["layer_types"]
    for tensor, kind in ("ffn_up.weight", "mlp"), ("ffn_gate_inp.weight", "moe"):
        kinds = [kind if has else other for has, other in zip(file.layers_with(tensor), kinds, strict=True)]
    epsilon = file.number("attention.layer_norm_rms_epsilon", 0) or file.number("attention.layer_norm_epsilon")
    file.expect("attention.layer_norm_epsilon", epsilon)
    settings = {
        "model_type": "nemotron_h",
        "layers_block_type": kinds,
        "head_dim": file.head_dim,
        **dict.fromkeys(("layer_norm_epsilon", "rms_norm_eps"), epsilon),
        "mlp_bias": file.has("ffn_down.bias"),
        "n_groups": num_groups,
        "mamba_num_heads": num_heads,
        "mamba_head_dim": head_dim,
        "ssm_state_size": file.size("ssm.state_size"),
        "conv_kernel": file.size("ssm.conv_kernel"),
        "use_conv_bias": file.has("ssm_conv1d.bias"),
    }
    if "moe" not in kinds:
        return settings
    own = {
        "moe_shared_expert_intermediate_size": file.shape("ffn_down_shexp.weight")[-1],
        "moe_latent_size": file.count("moe_latent_size", 0) or None,
    }
    return settings | read_grouped_experts(file) | own


@dataclass(frozen=True, slots=True)
class Architecture:
    """Its config, and what llama.cpp's converter did to its weights."""

    settings: Callable[[ModelKeys], Settings]
    pairs_rotary_rows: bool = False  # in Q and K, the two rows that rotate together are neighbours
    norms_plus_one: bool = False  # all but a recurrent layer's gated norm
    tiles_value_heads: bool = False  # the first value head of every key head, then the second of each, and so on
    interleaves_experts: bool = False  # the model's gate and up rows take turns


ARCHITECTURES = {
    "llama": Architecture(_llama, pairs_rotary_rows=True),
    "mistral3": Architecture(_mistral3, pairs_rotary_rows=True),
    "smollm3": Architecture(_smollm3, pairs_rotary_rows=True),
    "granite": Architecture(_granite, pairs_rotary_rows=True),
    "granitemoe": Architecture(_granite, pairs_rotary_rows=True),
    "qwen2": Architecture(_qwen2),
    "qwen2moe": Architecture(_qwen2_moe),
    "qwen3": Architecture(_qwen3),
    "qwen3moe": Architecture(_qwen3_moe),
    # With text alone, their three kinds of position are equal, so they are Qwen3.
    "qwen3vl": Architecture(_qwen3),
    "qwen3vlmoe": Architecture(_qwen3_moe),
    "qwen3next": Architecture(_qwen3_next, norms_plus_one=True),
    "qwen35": Architecture(_qwen3_5, norms_plus_one=True, tiles_value_heads=True),
    "qwen35moe": Architecture(_qwen3_5_moe, norms_plus_one=True, tiles_value_heads=True),
    "gemma2": Architecture(_gemma2, norms_plus_one=True),
    "gemma3": Architecture(_gemma3, norms_plus_one=True),
    "gemma4": Architecture(_gemma4),
    "phi3": Architecture(_phi3),
    "gpt-oss": Architecture(_gpt_oss, interleaves_experts=True),
    "olmo2": Architecture(_olmo2),
    "olmoe": Architecture(_olmoe),
    "glm4moe": Architecture(_glm4_moe),
    "deepseek2": Architecture(_deepseek2),
    "lfm2": Architecture(_lfm2),
    "lfm2moe": Architecture(_lfm2_moe),
    "granitehybrid": Architecture(_granite_hybrid, pairs_rotary_rows=True),
    "nemotron_h": Architecture(_nemotron_h, pairs_rotary_rows=True),
    "nemotron_h_moe": Architecture(_nemotron_h, pairs_rotary_rows=True),
}


def read_architecture(values: dict[str, Value]) -> str:
    metadata = Metadata(values)
    name, kind = metadata.text("general.architecture", ""), metadata.text("general.type", "model")
    if kind != "model" or name == "clip":
        what = "mmproj" if kind == "model" else kind
        raise UnsupportedError(f"it is a file of the kind {what[:50]!r}, not a language model")
    if name not in ARCHITECTURES:
        raise UnsupportedError(
            f"its architecture, {name[:50]!r}, is not read from GGUF. These are: {', '.join(sorted(ARCHITECTURES))}"
        )
    if any(key.startswith("prism.hadamard.") for key in values):
        raise UnsupportedError("its weights need their inputs rotated by a Hadamard transform")
    return name
