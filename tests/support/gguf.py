"""Tiny GGUF files, written by `gguf` as llama.cpp's converter lays them out, and the model that each one holds."""

import json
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
}
_PERMUTED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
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
    for name, view, shape in _views(model, architecture):
        is_matrix = len(shape) > 1 and name.endswith(".weight") and "gate_inp" not in name
        kind = (types(name) if callable(types) else types) if is_matrix else "F32"
        if shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]:
            kind = "F16" if shape[-1] % 32 else "Q8_0"  # llama-quantize falls back too
        shift = float(architecture.startswith("gemma") and name.endswith("norm.weight"))
        data = encode((view + shift).reshape(shape).contiguous().numpy(), kind, seed=len(tensors))
        view.copy_(torch.tensor(gguf.dequantize(data, GGMLQuantizationType[kind])).view(view.shape) - shift)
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
    """Each stored tensor's name, the view of a weight that has its numbers in their stored order, and its shape."""
    config = model.config
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(key, config.num_hidden_layers)
    others = {"sinks": "attn_sinks.weight", "e_score_correction_bias": "exp_probs_b.bias"}
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        block, last = f"blk.{name.split('.')[2]}." if ".layers." in name else "", name.rpartition(".")[2]
        if ".experts." in name:
            suffix = "bias" if last.endswith("bias") else "weight"
            stack = weight.mT if architecture == "gpt-oss" and suffix == "weight" else weight
            halves = (stack[:, ::2], stack[:, 1::2]) if architecture == "gpt-oss" else stack.chunk(2, dim=1)
            parts = {"down": stack} if last.startswith("down") else dict(zip(("gate", "up"), halves, strict=True))
            views = {f"{block}ffn_{part}_exps.{suffix}": view for part, view in parts.items()}
        elif "kv_b_proj" in name:
            by_head = weight.unflatten(0, (config.num_attention_heads, -1))
            keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
            views = {f"{block}attn_k_b.weight": keys.mT, f"{block}attn_v_b.weight": values}
        elif name.endswith("moe.router.weight"):
            views = {f"{block}ffn_gate_inp.weight": weight}
        elif last in others:
            views = {block + others[last]: weight}
        elif architecture in _PERMUTED and (".q_proj." in name or ".k_proj." in name):
            heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
            paired = weight.unflatten(0, (heads, 2, -1)).transpose(1, 2)
            yield names.get_name(name, (".weight", ".bias")), paired, weight.shape
            continue
        else:
            views = {names.get_name(name, (".weight", ".bias")): weight.squeeze(0)}
        yield from ((stored, view, view.shape) for stored, view in views.items())


def _model_keys(config, architecture):
    keys = {key: value for field, key in _KEYS.items() if (value := getattr(config, field, None))}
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


def _rope_tensors(model):
    rope = model.config.rope_parameters
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        return {
            "rope_freqs.weight": (rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled).tolist()
        }
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{kind}.weight": rope[f"{kind}_factor"] for kind in ("short", "long")}
    return {}
