"""The `transformers` config of a GGUF file, from its keys and its tensors' shapes.

A wrong config gives wrong text and no error. So an architecture is in the table only once it has been checked against
llama.cpp's converter, and a key that nothing here reads is refused. What a file does not say is as llama.cpp has it.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from ..errors import UnsupportedError
from .gguf import Metadata, Value, weight_shape
from .source import StoredTensor

_Settings = dict[str, Any]  # a config's arguments, and its "model_type"

# Keys that change no result, or that repeat what the tensors' names and shapes say.
_REDUNDANT = re.compile(
    r"vocab_size|tensor_data_layout|rope\.scaling\.(finetuned|original_context_length)|ssm\..*"
    r"|expert_(shared_)?feed_forward_length|attention\.(key|value)_length|expert_used_count"
)
_MAX_SIZE = 1 << 24  # of any dimension, and of the context
_MAX_LAYERS = 1024
_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class _File(Metadata):
    """The keys of one architecture, and the tensors."""

    def __init__(self, values: dict[str, Value], tensors: Mapping[str, StoredTensor], architecture: str) -> None:
        super().__init__(values, f"{architecture}.")
        self.whole = Metadata(values)
        self._tensors = tensors
        # Layers that predict further tokens follow the model's own, and are not run.
        self.num_layers = self.size("block_count") - self.count("nextn_predict_layers", 0)
        if not 0 < self.num_layers <= min(len(tensors), _MAX_LAYERS):
            raise ValueError(f"it has {len(tensors)} tensors for {self.num_layers:,} layers")
        self.num_heads = self.size("attention.head_count")
        self.hidden_size = self.size("embedding_length")
        self.head_dim = self.size("attention.key_length", self.hidden_size // self.num_heads)
        self.context = self.size("context_length")

    def size(self, key: str, default: int | None = None) -> int:
        if not 0 < (size := self.count(key, default)) <= _MAX_SIZE:
            raise ValueError(f"its {self.prefix}{key} is {size:,}")
        return size

    def has(self, tensor: str) -> bool:
        """Of a tensor outside the layers, or in the last."""
        return tensor in self._tensors or f"blk.{self.num_layers - 1}.{tensor}" in self._tensors

    def shape(self, tensor: str) -> tuple[int, ...]:
        name = tensor if tensor in self._tensors else f"blk.{self.num_layers - 1}.{tensor}"
        if name not in self._tensors:
            raise ValueError(f"it lacks the tensor {name}")
        return weight_shape(self._tensors[name])

    def expect(self, key: str, value: float) -> None:
        """Of a setting that the `transformers` model has fixed."""
        if not math.isclose(found := self.number(key, value), value, rel_tol=1e-5):
            raise UnsupportedError(f"its {self.prefix}{key} is {found:g}, and only {value:g} is supported")


def _common(file: _File) -> _Settings:
    *leading, hidden_size = file.shape("token_embd.weight")
    if len(leading) != 1 or hidden_size != file.hidden_size:
        raise ValueError(f"its token_embd.weight does not suit its {file.prefix}embedding_length")
    if not file.flag("attention.causal", True) or file.count("pooling_type", 0):
        raise UnsupportedError("it is an embedding or ranking model, which does not generate text")
    num_kv_heads = file.size("attention.head_count_kv", file.num_heads)
    if file.num_heads % num_kv_heads:
        raise ValueError(f"its {file.num_heads} attention heads cannot share {num_kv_heads} key-value heads")
    return {
        "vocab_size": leading[0],
        "hidden_size": hidden_size,
        "intermediate_size": file.size("feed_forward_length"),
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": file.num_heads,
        "num_key_value_heads": num_kv_heads,
        "max_position_embeddings": file.context,
        "rms_norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not file.has("output.weight"),
        # The tokenizer has these. A config's class would fill in those of some other vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _attention(file: _File, partial_rope: bool = False) -> _Settings:
    if file.shape("attn_output.weight")[-1] != file.num_heads * file.head_dim:
        raise ValueError(f"its attn_output.weight does not suit {file.num_heads} heads of {file.head_dim}")
    if not partial_rope:
        file.expect("rope.dimension_count", file.head_dim)
    if (rotated := file.size("rope.dimension_count", file.head_dim)) > file.head_dim or rotated % 2:
        raise ValueError(f"it rotates {rotated} dimensions of a head of {file.head_dim}")
    rope = _rope(file, rotated)
    if partial_rope:  # `transformers` multiplies, and rounds down
        share = rotated / file.head_dim
        rope["partial_rotary_factor"] = share if int(share * file.head_dim) == rotated else math.nextafter(share, 1)
    return {"head_dim": file.head_dim, "rope_parameters": rope}


def _rope(file: _File, rotated: int) -> _Settings:
    if not (theta := file.number("rope.freq_base", 10000.0)) > 1:
        raise ValueError(f"its {file.prefix}rope.freq_base is {theta}")
    kind = file.text("rope.scaling.type", "linear")
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 0)) or 1.0
    has_divisors = file.has("rope_freqs.weight") or file.has("rope_factors_short.weight")
    if kind == "none" or (kind in ("linear", "longrope") and factor == 1):
        scaling = _rope_divisors(file, theta, rotated) if has_divisors else {"rope_type": "default"}
    elif kind not in ("linear", "yarn") or has_divisors:
        raise UnsupportedError(
            f"its rope scaling, {kind!r}{' with a table of factors' * has_divisors}, is not supported"
        )
    else:
        scaling = {"rope_type": kind, "factor": factor} | (_yarn(file, factor) if kind == "yarn" else {})
    if "attention_factor" not in scaling:
        file.expect("rope.scaling.attn_factor", 1)
    return {"rope_theta": theta} | scaling


def _yarn(file: _File, factor: float) -> _Settings:
    file.expect("rope.scaling.yarn_ext_factor", 1)
    # Converters write either of two settings here, of which one replaces the usual factor and one multiplies it.
    file.expect("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(factor))
    return {
        "original_max_position_embeddings": file.size("rope.scaling.original_context_length", file.context),
        "beta_fast": file.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": file.number("rope.scaling.yarn_beta_slow", 1.0),
        # The first files of gpt-oss do not say so.
        "truncate": file.flag("rope.scaling.yarn_truncate", file.prefix != "gpt-oss."),
    }


def _rope_divisors(file: _File, theta: float, rotated: int) -> _Settings:
    """Llama 3's scaling and LongRoPE are stored as a divisor for each frequency."""

    def read(name: str) -> list[float]:
        divisors: list[float] = file.whole.items(f"{name}.weight", float)
        if len(divisors) != rotated // 2 or not all(0 < each < math.inf for each in divisors):
            raise ValueError(f"its {name}.weight is not {rotated // 2} positive numbers")
        return divisors

    if file.has("rope_freqs.weight"):
        short = long = read("rope_freqs")
        if _are_llama3(short, theta):
            return {"rope_type": "llama3", "factor": max(short)} | _LLAMA3_ROPE
        switch = file.context  # LongRoPE that never switches takes any divisors
    else:
        short, long = read("rope_factors_short"), read("rope_factors_long")
        switch = file.size("rope.scaling.original_context_length")
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": file.context / switch,
        "original_max_position_embeddings": switch,
        "attention_factor": file.number("rope.scaling.attn_factor", 1.0),
    }


def _are_llama3(divisors: list[float], theta: float) -> bool:
    """Whether they blend from 1 to their largest over the band of wavelengths that Meta's models use."""
    low, high, context = _LLAMA3_ROPE.values()
    turns = context / (2 * math.pi) * theta ** -(torch.arange(len(divisors), dtype=torch.float64) / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.allclose(1 / (kept + (1 - kept) / max(divisors)), turns.new_tensor(divisors), rtol=1e-5, atol=0)


def _windows(file: _File, period: int, default: int | None = None) -> _Settings:
    """The last layer of each `period` has full attention."""
    key, window = "attention.sliding_window_pattern", file.count("attention.sliding_window", default)
    if file.is_list(key):
        if len(slides := file.items(key, bool, int)) != file.num_layers:
            raise ValueError(f"its {file.prefix}{key} does not have an entry for each layer")
    else:
        period = file.count(key, period)
        slides = [not period or (index + 1) % period for index in range(file.num_layers)]
    types = ["sliding_attention" if each and window else "full_attention" for each in slides]
    return {"sliding_window": window or file.context, "layer_types": types}


def _rope_by_layer_type(file: _File, settings: _Settings, theta: float) -> _Settings:
    """Sliding layers are never scaled."""
    sliding = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", theta)}
    return settings | {"rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": sliding}}


def _experts(file: _File, count: str = "num_local_experts", width: str = "intermediate_size") -> _Settings:
    if file.has("ffn_down.0.weight"):
        raise UnsupportedError("it is an old conversion that stores its experts one by one")
    num_experts, num_used = file.size("expert_count"), file.size("expert_used_count")
    if file.shape("ffn_gate_inp.weight")[0] != num_experts or num_used > num_experts:
        raise ValueError(f"its router cannot choose {num_used} of {num_experts} experts")
    return {count: num_experts, "num_experts_per_tok": num_used, width: file.shape("ffn_down_exps.weight")[-1]}


def _grouped_experts(file: _File) -> _Settings:
    """DeepSeek's mixture, which GLM shares."""
    num_groups, num_used = (file.count(key, 0) or 1 for key in ("expert_group_count", "expert_group_used_count"))
    if (num_experts := file.size("expert_count")) % num_groups or num_used > num_groups:
        raise ValueError(f"its router cannot choose {num_used:,} of {num_groups:,} groups of its {num_experts} experts")
    return _experts(file, "n_routed_experts", "moe_intermediate_size") | {
        "n_shared_experts": file.count("expert_shared_count"),
        "first_k_dense_replace": file.count("leading_dense_block_count", 0),
        "routed_scaling_factor": file.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": file.flag("expert_weights_norm", False),
        "n_group": num_groups,
        "topk_group": num_used,
    }


def _biases(file: _File) -> _Settings:
    return {"attention_bias": file.has("attn_q.bias"), "mlp_bias": file.has("ffn_down.bias")}


def _llama(file: _File) -> _Settings:
    """Mistral's older models and Mixtral are stored as llama too."""
    if file.count("expert_count", 0):
        return {"model_type": "mixtral"} | _attention(file) | _experts(file)
    return {"model_type": "llama"} | _attention(file) | _biases(file)


def _mistral3(file: _File) -> _Settings:
    if "attention.temperature_scale" not in file:
        return _llama(file)
    settings = _attention(file)
    if settings["rope_parameters"]["rope_type"] != "yarn":
        raise UnsupportedError("it scales its queries by position without YaRN")
    settings["rope_parameters"] |= {
        "mscale": 1.0,
        "mscale_all_dim": file.number("rope.scaling.yarn_log_multiplier", 0),
        "llama_4_scaling_beta": file.number("attention.temperature_scale"),
    }
    return {"model_type": "ministral3"} | settings


def _smollm3(file: _File) -> _Settings:
    key = "attention.rope_pattern"
    rotates = file.items(key, bool, int) if key in file else [(index + 1) % 4 for index in range(file.num_layers)]
    return {"model_type": "smollm3", "no_rope_layers": [int(bool(each)) for each in rotates]} | _attention(file)


def _granite(file: _File) -> _Settings:
    if not file.flag("rope.scaling.finetuned", True):  # Granite's switch for rotary positions
        raise UnsupportedError("it is a Granite without rotary positions")
    kind = {"model_type": "granitemoe"} | _experts(file) if file.count("expert_count", 0) else {"model_type": "granite"}
    multipliers = {
        "attention_multiplier": file.number("attention.scale", 0) or file.head_dim**-0.5,
        "embedding_multiplier": file.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": file.number("residual_scale", 0) or 1.0,
        "logits_scaling": file.number("logit_scale") or 1.0,
    }
    return kind | multipliers | _attention(file) | _biases(file)


def _qwen2(file: _File) -> _Settings:
    return {"model_type": "qwen2"} | _attention(file)


def _qwen3(file: _File) -> _Settings:
    return {"model_type": "qwen3", "attention_bias": file.has("attn_q.bias")} | _attention(file)


def _qwen2_moe(file: _File) -> _Settings:
    own = {"norm_topk_prob": False, "shared_expert_intermediate_size": file.shape("ffn_down_shexp.weight")[-1]}
    return _qwen2(file) | _experts(file, "num_experts", "moe_intermediate_size") | own | {"model_type": "qwen2_moe"}


def _qwen3_moe(file: _File) -> _Settings:
    experts = _experts(file, "num_experts", "moe_intermediate_size")
    return _qwen3(file) | experts | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _query_scalar(file: _File, num_layers_of_27b: int) -> int:
    """No key holds it. Of each Gemma, only the 27B model differs from the usual."""
    return file.hidden_size // file.num_heads if file.num_layers == num_layers_of_27b else file.head_dim


def _gemma2(file: _File) -> _Settings:
    own = {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(file, 46),
        "attn_logit_softcapping": file.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": file.number("final_logit_softcapping", 30.0) or None,
    }
    return own | _attention(file) | _windows(file, 2, 4096)


def _gemma3(file: _File) -> _Settings:
    own = {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _query_scalar(file, 62),
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
    }
    return own | _rope_by_layer_type(file, _attention(file), 10000.0) | _windows(file, 6, 0)


def _phi3(file: _File) -> _Settings:
    window = file.count("attention.sliding_window", 0)
    own = {
        "model_type": "phi3",
        "sliding_window": window if 0 < window < file.context else None,
        "original_max_position_embeddings": file.size("rope.scaling.original_context_length", file.context),
    }
    return own | _attention(file, partial_rope=True)


def _gpt_oss(file: _File) -> _Settings:
    return {"model_type": "gpt_oss"} | _attention(file) | _windows(file, 2) | _experts(file)


def _olmo2(file: _File) -> _Settings:
    """OLMo 3 is stored as olmo2 with a window."""
    settings = _attention(file)
    if not file.count("attention.sliding_window", 0):
        return {"model_type": "olmo2"} | settings
    theta = settings["rope_parameters"]["rope_theta"]
    return {"model_type": "olmo3"} | _rope_by_layer_type(file, settings, theta) | _windows(file, 4)


def _olmoe(file: _File) -> _Settings:
    return {"model_type": "olmoe", "norm_topk_prob": False} | _attention(file) | _experts(file, "num_experts")


def _glm4_moe(file: _File) -> _Settings:
    file.expect("expert_gating_func", _SIGMOID)
    own = {
        "model_type": "glm4_moe",
        "attention_bias": file.has("attn_q.bias"),
        "use_qk_norm": file.has("attn_q_norm.weight"),
    }
    return own | _attention(file, partial_rope=True) | _grouped_experts(file)


def _deepseek2(file: _File) -> _Settings:
    """DeepSeek V2, and V3 with its kin. Newer files give the latent's sizes as those of one key-value head."""
    is_v3 = file.has("exp_probs_b.bias")
    file.expect("expert_gating_func", _SIGMOID if is_v3 else _SOFTMAX)
    key_size = file.size("attention.key_length_mla", file.head_dim)
    if (rotated := file.size("rope.dimension_count")) >= key_size or key_size > file.hidden_size:
        raise ValueError(f"it rotates {rotated} dimensions of a head of {key_size}")
    rope = _rope(file, rotated)
    if multiplier := file.number("rope.scaling.yarn_log_multiplier", 0):  # stored as a tenth
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    settings: _Settings = _grouped_experts(file) | {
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


@dataclass(frozen=True, slots=True)
class Architecture:
    """Its config, and what llama.cpp's converter did to its weights."""

    settings: Callable[[_File], _Settings]
    pairs_rotary_rows: bool = False  # in Q and K, the two rows that rotate together are neighbours
    norms_plus_one: bool = False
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
    "gemma2": Architecture(_gemma2, norms_plus_one=True),
    "gemma3": Architecture(_gemma3, norms_plus_one=True),
    "phi3": Architecture(_phi3),
    "gpt-oss": Architecture(_gpt_oss, interleaves_experts=True),
    "olmo2": Architecture(_olmo2),
    "olmoe": Architecture(_olmoe),
    "glm4moe": Architecture(_glm4_moe),
    "deepseek2": Architecture(_deepseek2),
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
    return name


def read_config(architecture: str, values: dict[str, Value], tensors: Mapping[str, StoredTensor]) -> PreTrainedConfig:
    """Raises `ValueError` for a damaged file, and `UnsupportedError` for a sound one that cannot be served."""
    file = _File(values, tensors, architecture)
    settings = _common(file) | ARCHITECTURES[architecture].settings(file)
    for key, value in file.unread().items():
        if value and not _REDUNDANT.fullmatch(key):  # 0 and false turn a feature off
            raise UnsupportedError(f"it sets {file.prefix}{key}, which is not supported")
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[settings.pop("model_type")](**settings)
    except Exception as error:  # the configs' validators have classes of their own
        raise ValueError(f"its settings do not fit together: {error}") from error
    return config
