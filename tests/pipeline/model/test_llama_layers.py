"""Layers that pass for Llama's until they meet an input that no probe has. No backend may fuse them."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP

from tests.support.models import save_tiny_model
from towline.pipeline.backends import llama as recogniser
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.meta_model import build_meta_model
from towline.pipeline.slow_paths import NoFastPath

VARIANTS = {
    "minimum": lambda mlp, x: torch.minimum(mlp(x), x * 0 + 1e4),
    "hardtanh": lambda mlp, x: torch.nn.functional.hardtanh(mlp(x), -1e4, 1e4),
    "a branch on values": lambda mlp, x: mlp(x) if x.mean() < 1e4 else x,
    "two calls": lambda mlp, x: 0.05 * mlp(-x) + 0.95 * mlp(x),
    "a clamp in float16": lambda mlp, x: mlp(x).clamp(max=1e4) if x.dtype == torch.float16 else mlp(x),
}


def recognize(folder):
    model = build_meta_model(Checkpoint(str(folder)), torch.float16)
    return recogniser.recognize(model, recogniser.probe_calls(model)[1])


def test_a_llama_layer_is_recognised_in_16_bits_with_no_weights(llama):
    layer = recognize(llama)
    assert (layer.index, layer.num_heads, layer.num_kv_heads, layer.head_dim) == (1, 4, 2, 16) and layer.swiglu


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_of_the_mlp_keeps_its_own_code(llama, monkeypatch, variant):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: VARIANTS[variant](lambda x: forward(mlp, x), x))
    assert not recognize(llama).swiglu


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_of_the_rest_is_not_recognised(llama, monkeypatch, variant):
    def forward(layer, hidden_states, **arguments):
        hidden = hidden_states + layer.self_attn(layer.input_layernorm(hidden_states), **arguments)[0]
        return hidden + VARIANTS[variant](layer.mlp, layer.post_attention_layernorm(hidden))

    monkeypatch.setattr(LlamaDecoderLayer, "forward", forward)
    with pytest.raises(NoFastPath, match="computes something else"):
        recognize(llama)


@pytest.mark.parametrize(("architecture", "config"), [("qwen3_moe", {}), ("llama", {"hidden_act": "gelu"})])
def test_llama_s_attention_is_recognised_beside_another_mlp(tmp_path, architecture, config):
    layer = recognize(save_tiny_model(tmp_path, architecture, **config))
    assert len(layer.attention) == 4 and not layer.swiglu


@pytest.mark.parametrize(
    ("architecture", "config", "reason"),
    [
        ("gpt2", {}, "does not have the parts"),
        ("gemma", {}, "computes something else"),
        ("granite", {"residual_multiplier": 0.99}, "computes something else"),
        ("smollm3", {"no_rope_layer_interval": 2}, "computes something else"),
        ("ministral3", {}, "computes something else"),  # only at far positions
    ],
)
def test_other_architectures_are_not_recognised(tmp_path, architecture, config, reason):
    if architecture == "ministral3":
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
        config = {"rope_parameters": yarn | {"llama_4_scaling_beta": 0.5}}
    with pytest.raises(NoFastPath, match=reason):
        recognize(save_tiny_model(tmp_path, architecture, **config))
