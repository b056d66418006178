"""The parts of a `transformers` config that architectures share, from a GGUF file's keys and its tensors' shapes.

A wrong config gives wrong text and no error, so a key that nothing reads is refused.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

from ..errors import UnsupportedError
from .gguf import Metadata, Value, weight_shape
from .source import StoredTensor

Settings = dict[str, Any]  # a config's arguments, and its "model_type"

# Keys that change no result, or that repeat what the tensors' names and shapes say.
_REDUNDANT = re.compile(
    r"vocab_size|tensor_data_layout|rope\.scaling\.(finetuned|original_context_length)|ssm\..*"
    r"|expert_(shared_)?feed_forward_length|attention\.(key|value)_length|expert_used_count"
    r"|feed_forward_length|attention\.recurrent_layers|full_attention_interval"
    r"|rope\.dimension_sections|n_deepstack_layers"  # for images
)
_MAX_SIZE = 1 << 24  # of any dimension
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class ModelKeys(Metadata):
    """The keys of one architecture, and the tensors."""

    def __init__(self, values: dict[str, Value], tensors: Mapping[str, StoredTensor], architecture: str) -> None:
        super().__init__(values, f"{architecture}.")
        self.whole = Metadata(values)
        # Layers that predict further tokens follow the model's own.
        self.num_layers = self.size("block_count") - self.count("nextn_predict_layers", 0)
        if not 0 < self.num_layers <= len(tensors):
            raise ValueError(f"it has {len(tensors)} tensors for {self.num_layers:,} layers")
        self._names = tensors.keys()
        self._tensors = dict(tensors)  # also by their names within a layer
        for name, stored in tensors.items():
            if (match := _IN_LAYER.fullmatch(name)) and int(match[1]) < self.num_layers:
                self._tensors.setdefault(match[2], stored)
        self.num_heads = self.size("attention.head_count")
        self.hidden_size = self.size("embedding_length")
        self.head_dim = self.size("attention.key_length", self.hidden_size // self.num_heads)
        self.context = self.size("context_length")
        self.has_attention_bias = self.has("attn_q.bias") or self.has("attn_qkv.bias")

    def size(self, key: str, default: int | None = None) -> int:
        return self._checked(key, self.count(key, default))

    def size_in_layers(self, key: str, default: int | None = None, among: Sequence[bool] | None = None) -> int:
        """The one size that the layers have, or those `among` them. A layer without such a part has 0."""
        if not self.is_list(key):
            return self.size(key, default)
        chosen = among or [True] * self.num_layers
        if len(sizes := set(compress(self.items(key, int), chosen)) - {0}) != 1:
            raise UnsupportedError(f"its {self.prefix}{key} is not the same for every layer")
        return self._checked(key, sizes.pop())

    def has(self, tensor: str) -> bool:
        """Of a tensor outside the layers, or in any of them."""
        return tensor in self._tensors

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{index}.{tensor}" in self._names for index in range(self.num_layers)]

    def shape(self, tensor: str) -> tuple[int, ...]:
        if not self.has(tensor):
            raise ValueError(f"it lacks the tensor {tensor}")
        return weight_shape(self._tensors[tensor])

    def expect(self, key: str, value: float) -> None:
        """Of a setting that the `transformers` model has fixed."""
        if not math.isclose(found := self.number(key, value), value, rel_tol=1e-5):
            raise UnsupportedError(f"its {self.prefix}{key} is {found:g}, and only {value:g} is supported")

    def _checked(self, key: str, size: int) -> int:
        if not 0 < size <= _MAX_SIZE:
            raise ValueError(f"its {self.prefix}{key} is {size:,}")
        return size


def build_config(file: ModelKeys, read_own: Callable[[ModelKeys], Settings]) -> PreTrainedConfig:
    """Raises `ValueError` for a damaged file, and `UnsupportedError` for a sound one that cannot be served."""
    settings = _common(file) | read_own(file)
    if "intermediate_size" not in settings:
        settings["intermediate_size"] = file.size_in_layers("feed_forward_length")
    if "num_key_value_heads" not in settings:
        settings["num_key_value_heads"] = read_num_kv_heads(file)
    if "rms_norm_eps" not in settings:
        settings["rms_norm_eps"] = file.number("attention.layer_norm_rms_epsilon")
    for key, value in file.unread().items():
        if value and not _REDUNDANT.fullmatch(key):  # 0 and false turn a feature off
            raise UnsupportedError(f"it sets {file.prefix}{key}, which is not supported")
    try:
        config: PreTrainedConfig = CONFIG_MAPPING[settings.pop("model_type")](**settings)
    except Exception as error:  # the configs' validators have classes of their own
        raise ValueError(f"its settings do not fit together: {error}") from error
    return config


def _common(file: ModelKeys) -> Settings:
    *leading, hidden_size = file.shape("token_embd.weight")
    if len(leading) != 1 or hidden_size != file.hidden_size:
        raise ValueError(f"its token_embd.weight does not suit its {file.prefix}embedding_length")
    if not file.flag("attention.causal", True) or file.count("pooling_type", 0):
        raise UnsupportedError("it is an embedding or ranking model, which does not generate text")
    return {
        "vocab_size": leading[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": file.num_heads,
        "max_position_embeddings": file.context,
        "tie_word_embeddings": not file.has("output.weight"),
        # The tokenizer has these. A config's class would fill in those of some other vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def read_num_kv_heads(file: ModelKeys, among: Sequence[bool] | None = None) -> int:
    num_kv_heads = file.size_in_layers("attention.head_count_kv", file.num_heads, among)
    if file.num_heads % num_kv_heads:
        raise ValueError(f"its {file.num_heads} attention heads cannot share {num_kv_heads} key-value heads")
    return num_kv_heads


def read_attention(file: ModelKeys, partial_rope: bool = False) -> Settings:
    if file.shape("attn_output.weight")[-1] != file.num_heads * file.head_dim:
        raise ValueError(f"its attn_output.weight does not suit {file.num_heads} heads of {file.head_dim}")
    if not partial_rope:
        file.expect("rope.dimension_count", file.head_dim)
    if (rotated := file.size("rope.dimension_count", file.head_dim)) > file.head_dim or rotated % 2:
        raise ValueError(f"it rotates {rotated} dimensions of a head of {file.head_dim}")
    rope = read_rope(file, rotated)
    if partial_rope:
        rope["partial_rotary_factor"] = rotary_share(rotated, file.head_dim)
    return {"head_dim": file.head_dim, "rope_parameters": rope}


def rotary_share(rotated: int, head_dim: int) -> float:
    """`transformers` multiplies by it, and rounds down."""
    share = rotated / head_dim
    return share if int(share * head_dim) == rotated else math.nextafter(share, 1)


def read_rope(file: ModelKeys, rotated: int) -> Settings:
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


def _yarn(file: ModelKeys, factor: float) -> Settings:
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


def _rope_divisors(file: ModelKeys, theta: float, rotated: int) -> Settings:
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


def read_windows(file: ModelKeys, period: int, default: int | None = None) -> Settings:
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


def with_sliding_rope(file: ModelKeys, settings: Settings, theta: float) -> Settings:
    """Sliding layers are never scaled."""
    sliding = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", theta)}
    return settings | {"rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": sliding}}


def read_experts(file: ModelKeys, count: str = "num_local_experts", width: str = "intermediate_size") -> Settings:
    if file.has("ffn_down.0.weight"):
        raise UnsupportedError("it is an old conversion that stores its experts one by one")
    num_experts, num_used = file.size("expert_count"), file.size("expert_used_count")
    if file.shape("ffn_gate_inp.weight")[0] != num_experts or num_used > num_experts:
        raise ValueError(f"its router cannot choose {num_used} of {num_experts} experts")
    return {count: num_experts, "num_experts_per_tok": num_used, width: file.shape("ffn_down_exps.weight")[-1]}


def read_grouped_experts(file: ModelKeys) -> Settings:
    """DeepSeek's mixture, which GLM and Nemotron share."""
    num_groups, num_used = (file.count(key, 0) or 1 for key in ("expert_group_count", "expert_group_used_count"))
    if (num_experts := file.size("expert_count")) % num_groups or num_used > num_groups:
        raise ValueError(f"its router cannot choose {num_used:,} of {num_groups:,} groups of its {num_experts} experts")
    return read_experts(file, "n_routed_experts", "moe_intermediate_size") | {
        "n_shared_experts": file.count("expert_shared_count"),
        "first_k_dense_replace": file.count("leading_dense_block_count", 0),
        "routed_scaling_factor": file.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": file.flag("expert_weights_norm", False),
        "n_group": num_groups,
        "topk_group": num_used,
    }


def read_biases(file: ModelKeys) -> Settings:
    return {"attention_bias": file.has_attention_bias, "mlp_bias": file.has("ffn_down.bias")}
