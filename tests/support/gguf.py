"""Tiny GGUF files, written by `gguf` as llama.cpp's converter lays them out, and the model that each one holds."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType
from transformers import AutoModelForCausalLM

from tests.support.models import Oracle, _randomize, tiny_config, tiny_tokenizer

# Where a block keeps its float16 scale and any min, for the types that `gguf` cannot encode.
_SCALE_OFFSETS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
}
_ARCHITECTURES = {
    "mixtral": "llama",
    "ministral3": "mistral3",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "olmo3": "olmo2",
    "glm4_moe": "glm4moe",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "gemma4_text": "gemma4",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "lfm2_moe": "lfm2moe",
    "granitemoehybrid": "granitehybrid",
    "nemotron_h": "nemotron_h_moe",
}
_PERMUTED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid", "nemotron_h_moe")
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")
# By the end of a weight's name, where the converter does not use `gguf`'s map.
_NAMES = {
    "sinks": "attn_sinks.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "moe.router.weight": "ffn_gate_inp.weight",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}
_NEVER_QUANTIZED = re.compile(r"gate_inp|conv1d|conv\.conv|ssm_norm")
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_head_dim": "attention.key_length_mla",
    "v_head_dim": "attention.value_length_mla",
    "qk_rope_head_dim": "rope.dimension_count",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "num_dense_layers": "leading_dense_block_count",
    "moe_latent_size": "moe_latent_size",
    "top_k_experts": "expert_used_count",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "conv_L_cache": "shortconv.l_cache",
    **dict.fromkeys(("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"), "ssm.conv_kernel"),
    **dict.fromkeys(("linear_key_head_dim", "mamba_d_state", "ssm_state_size"), "ssm.state_size"),
    **dict.fromkeys(("linear_num_key_heads", "mamba_n_groups", "n_groups"), "ssm.group_count"),
    **dict.fromkeys(("linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"), "ssm.time_step_rank"),
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.attn_factor",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


def random_blocks(kind, shape, seed=0):
    """Any bytes are valid blocks, though some hold infinite scales."""
    byte_shape = gguf.quant_shape_to_byte_shape(shape, GGMLQuantizationType[kind])
    return np.random.default_rng(seed).integers(0, 256, byte_shape, dtype=np.uint8)


def encode(weights, kind, seed):
    """`weights` as `gguf` rounds them, or if it cannot, random blocks whose weights are as large."""
    ggml_type = GGMLQuantizationType[kind]
    if kind not in _SCALE_OFFSETS:
        return gguf.quantize(weights, ggml_type)
    data, offsets = random_blocks(kind, weights.shape, seed), _SCALE_OFFSETS[kind]
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[ggml_type][1])

    def decoded(*scales):
        for offset, scale in zip(offsets, scales, strict=False):
            blocks[:, offset : offset + 2] = np.array([scale], np.float16).view(np.uint8)
        return gguf.dequantize(blocks[:64], ggml_type)

    centre = -decoded(1, 0).mean() / decoded(0, 1).mean() if len(offsets) > 1 else 0
    scale = weights.std() / decoded(1, centre).std()
    decoded(scale, scale * centre)
    return data


@dataclass
class TinyGguf:
    """Change `keys` or `tensors` before `write` to make an odd file."""

    architecture: str
    keys: dict
    tensors: dict  # by name, the data and its type
    oracle: Oracle  # with the weights that `gguf` decodes from those

    def write(self, path, alignment=None, **options):
        """Returns the file, or its first part. `options` are the writer's."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]


def tiny_gguf(model_type="llama", types="F32", *, tokenizer="byte_level", seed=0, **config):
    """`types` is that of the matrices, or a function of a tensor's name. `config` overrides any field."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        settings = tiny_config(model_type, bos_token_id=None, eos_token_id=None, **config)
        model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval().requires_grad_(False)
        _randomize(model)
    architecture, tensors = _ARCHITECTURES.get(model_type, model_type), {}
    for name, views, shape in _views(model, architecture):
        is_matrix = len(shape) > 1 and name.endswith(".weight") and not _NEVER_QUANTIZED.search(name)
        kind = (types(name) if callable(types) else types) if is_matrix else "F32"
        if shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]:
            kind = "F16" if shape[-1] % 32 else "Q8_0"  # llama-quantize falls back too
        numbers = torch.cat([view.flatten() for view in views]).view(shape)
        if name.endswith("ssm_a"):
            numbers = -numbers.exp()
        elif architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and "ssm_norm" not in name:
            numbers = numbers + 1
        data = encode(numbers.numpy(), kind, seed=len(tensors))
        if is_matrix:
            decoded = torch.tensor(gguf.dequantize(data, GGMLQuantizationType[kind])).flatten()
            for view, part in zip(views, decoded.split([view.numel() for view in views]), strict=True):
                view.copy_(part.view(view.shape))
        tensors[name] = data, kind
    tensors |= {name: (np.array(factors, np.float32), "F32") for name, factors in _rope_tensors(model).items()}
    keys = {f"{architecture}.{key}": value for key, value in _model_keys(model.config, architecture).items()}
    oracle = Oracle.__new__(Oracle)
    oracle.tokenizer, oracle.model = tiny_tokenizer(tokenizer), model
    return TinyGguf(architecture, keys | tokenizer_keys(tokenizer, settings.vocab_size), tensors, oracle)


def tokenizer_keys(kind, vocab_size=512):
    tokenizer = tiny_tokenizer(kind)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [
        TokenType.CONTROL if id_ < 3 else TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL
        for id_, token in enumerate(tokens)
    ]
    keys = {
        "tokens": tokens + [f"[PAD{id_}]" for id_ in range(len(tokens), vocab_size)],
        "token_type": [*map(int, types), *[int(TokenType.UNUSED)] * (vocab_size - len(tokens))],
        "eos_token_id": tokenizer.eos_token_id,
    }
    if kind == "byte_level":
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        keys |= {"model": "gpt2", "pre": "gpt-2", "merges": [" ".join(pair) for pair in merges]}
    else:
        keys |= {"model": "llama", "scores": [-float(id_) for id_ in range(vocab_size)]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": tokenizer.chat_template
    }


def _views(model, architecture):
    """Each stored tensor's name, the views of a weight that have its numbers in their stored order, and its shape."""
    config = model.config
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(key, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        block = f"blk.{name.split('.')[2]}." if ".layers." in name else ""
        if "in_proj_qkvz" in name:
            sizes = [config.linear_key_head_dim] * 2
            by_head = weight.unflatten(0, (config.linear_num_key_heads, -1))
            *qkv, gates = by_head.split(sizes + [(by_head.shape[1] - sum(sizes)) // 2] * 2, dim=1)
            yield f"{block}attn_qkv.weight", qkv, (-1, config.hidden_size)
            yield f"{block}attn_gate.weight", [gates], (-1, config.hidden_size)
        elif parts := _parts(name, weight, config, architecture):
            yield from ((block + stored, [view], view.shape) for stored, view in parts.items())
        else:
            published = name.replace("model.", "backbone.", 1) if architecture == "nemotron_h_moe" else name
            own = next((block + stored for end, stored in _NAMES.items() if name.endswith(end)), None)
            stored = own or names.get_name(published, (".weight", ".bias"))
            yield stored, _in_stored_order(name, weight, config, architecture), _shape(stored, weight, config)


def _parts(name, weight, config, architecture):
    """Of a weight that is stored under names of its own, perhaps as several tensors."""
    last = name.rpartition(".")[2]
    if ".experts." in name:
        suffix = "bias" if last.endswith("bias") else "weight"
        stack = weight.mT if architecture == "gpt-oss" and suffix == "weight" else weight
        halves = (stack[:, ::2], stack[:, 1::2]) if architecture == "gpt-oss" else stack.chunk(2, dim=1)
        parts = dict(zip(("gate", "up"), halves, strict=True)) if "gate" in last else {last.partition("_")[0]: stack}
        return {f"ffn_{part}_exps.{suffix}": view for part, view in parts.items()}
    if ".shared_mlp." in name:
        parts = dict(zip(("gate", "up"), weight.chunk(2), strict=True)) if "input" in name else {"down": weight}
        return {f"ffn_{part}{'_shexp' * bool(config.num_local_experts)}.weight": view for part, view in parts.items()}
    if "kv_b_proj" in name:
        by_head = weight.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        return {"attn_k_b.weight": keys.mT, "attn_v_b.weight": values}
    return {}


def _in_stored_order(name, weight, config, architecture):
    if architecture in _PERMUTED and (".q_proj." in name or ".k_proj." in name):
        heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
        return [weight.unflatten(0, (heads, 2, -1)).transpose(1, 2)]
    if not architecture.startswith("qwen35") or ".linear_attn." not in name or ".norm." in name:
        return [weight]
    heads = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads, -1
    if "out_proj" in name:
        return [weight.unflatten(1, heads).transpose(1, 2)]
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim if "qkv" in name or "conv1d" in name else 0
    return [weight[:start], weight[start:].unflatten(0, heads).transpose(0, 1)]


def _shape(stored, weight, config):
    num_groups = getattr(config, "mamba_n_groups", getattr(config, "n_groups", None))  # only Mamba has them
    if num_groups and stored.endswith(("ssm_a", "ssm_d")):
        return len(weight), 1
    if num_groups and stored.endswith("ssm_norm.weight"):
        return num_groups, len(weight) // num_groups
    return weight.squeeze().shape or (1,)


def _model_keys(config, architecture):
    if architecture == "gemma4":
        return _gemma4_keys(config)
    keys = {key: value for field, key in _KEYS.items() if (value := getattr(config, field, None))}
    for field in ("linear_value_head_dim", "mamba_d_head", "mamba_head_dim"):
        if hasattr(config, field):
            keys["ssm.inner_size"] = keys["ssm.time_step_rank"] * getattr(config, field)
    if architecture.startswith(("lfm2", "granitehybrid", "nemotron_h")):
        num_heads = config.num_key_value_heads
        keys["attention.head_count_kv"] = [num_heads * (kind == "full_attention") for kind in config.layer_types]
    if architecture == "granitehybrid":
        keys["rope.scaling.finetuned"] = False
    if architecture == "nemotron_h_moe":
        widths = [config.intermediate_size * (kind == "mlp") for kind in config.layer_types]
        return keys | {"feed_forward_length": widths, "expert_weights_norm": config.norm_topk_prob}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys |= {key: rope[field] for field, key in _ROPE_KEYS.items() if field in rope}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] * (0.1 if architecture == "deepseek2" else 1)
    if share := rope.get("partial_rotary_factor"):
        keys["rope.dimension_count"] = int(share * config.hidden_size / config.num_attention_heads)
    if architecture in ("glm4moe", "deepseek2"):
        keys |= {"expert_count": config.n_routed_experts, "expert_weights_norm": config.norm_topk_prob}
    if architecture == "deepseek2":
        keys |= {"attention.head_count_kv": 1, "attention.value_length": config.kv_lora_rank}
    return keys


def _gemma4_keys(config):
    """Its layers differ, so its config is asked for each."""
    layers = list(config.per_layer_config)
    sliding, full, num_shared = layers[0], layers[-1], config.num_kv_shared_layers
    keys = {key: value for field, key in _KEYS.items() if (value := getattr(full, field, None))}
    doubled = [config.use_double_wide_mlp and index >= len(layers) - num_shared for index in range(len(layers))]
    return keys | {
        "attention.key_length_swa": sliding.head_dim,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "feed_forward_length": [config.intermediate_size * (1 + each) for each in doubled],
        "rope.freq_base": config.rope_parameters["full_attention"]["rope_theta"],
    }


def _rope_tensors(model):
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("full_attention", {}).get("rope_type") == "proportional":
        frequencies = model.model.rotary_emb.full_attention_inv_freq
        return {"rope_freqs.weight": [1.0 if each else 1e30 for each in frequencies]}
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        return {
            "rope_freqs.weight": (rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled).tolist()
        }
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{kind}.weight": rope[f"{kind}_factor"] for kind in ("short", "long")}
    return {}
