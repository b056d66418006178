"""GGUF files of models with recurrent layers, whose tensors the converter reorders, splits and merges."""

import numpy as np
import pytest
import torch

from tests.pipeline.gguf.test_models import GRANITE, error_of, weights_of
from tests.pipeline.model.driver import load
from tests.support.gguf import tiny_gguf
from towline.pipeline.errors import ModelError
from towline.pipeline.quantization.tensor import Concatenated, QuantizedTensor


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


TWO = layers("linear_attention", "full_attention")
# Three value heads to each of two key heads, so that their order is not its own inverse.
DELTA = TWO | {"linear_num_value_heads": 6, "linear_value_head_dim": 32}
NEMOTRON = {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"], "routed_scaling_factor": 2.5}
MODELS = {
    "qwen35moe": ("qwen3_5_moe_text", DELTA),
    "qwen3next": ("qwen3_next", DELTA),
    "lfm2": ("lfm2", layers("conv", "full_attention") | {"block_auto_adjust_ff_dim": False, "norm_eps": 0.01}),
    "lfm2moe": ("lfm2_moe", layers("conv", "full_attention") | {"num_dense_layers": 1}),
    "granitehybrid": ("granitemoehybrid", TWO | GRANITE | {"mamba_n_groups": 2}),
    "granitehybrid without experts": ("granitemoehybrid", TWO | {"num_local_experts": 0}),
    "nemotron_h_moe": ("nemotron_h", NEMOTRON | {"moe_latent_size": 32, "layer_norm_epsilon": 0.01}),
}
MIXER = "model.layers.0.linear_attn"


@pytest.mark.parametrize("name", MODELS)
def test_each_hybrid_matches_the_unsplit_model(tmp_path, name):
    model_type, config = MODELS[name]
    assert error_of(tiny_gguf(model_type, "Q4_0", **config), tmp_path / "m.gguf", backend="reference") < 2e-3


@pytest.mark.parametrize(("kind", "held_as"), [("Q4_K", QuantizedTensor), ("F16", torch.Tensor)])
def test_value_heads_that_share_a_block_are_put_in_order_without_widening(tmp_path, kind, held_as):
    tiny = tiny_gguf("qwen3_5_text", kind, **DELTA | {"linear_value_head_dim": 128})
    assert tiny.tensors["blk.0.ssm_out.weight"][1] == kind
    assert error_of(tiny, tmp_path / "m.gguf") < 2e-3
    source = weights_of(tmp_path / "m.gguf")
    ((_, weight),) = source.read([f"{MIXER}.out_proj.weight"])
    assert isinstance(weight, held_as) and weight.nbytes == source.describe(f"{MIXER}.out_proj.weight").nbytes


def test_a_fused_projection_whose_parts_differ_in_type_stays_packed(tmp_path):
    tiny = tiny_gguf("qwen3_next", lambda name: "Q5_0" if "attn_qkv" in name else "Q4_0", **DELTA)
    assert error_of(tiny, tmp_path / "m.gguf") < 2e-3
    weight = weights_of(tmp_path / "m.gguf").describe(f"{MIXER}.in_proj_qkvz.weight")
    assert isinstance(weight, Concatenated) and [part.scheme.name for part in weight.parts] == ["Q5_0", "Q4_0"]
    assert not load(tmp_path / "m.gguf", (0, 1), backend="reference").slow_paths


def test_projections_may_be_merged_and_a_block_for_further_tokens_may_follow(tmp_path):
    tiny = tiny_gguf("qwen3_5_text", "Q4_0", **DELTA)
    merges = {
        "0.attn_qkv_gate": ("0.attn_qkv", "0.attn_gate"),
        "0.ssm_beta_alpha": ("0.ssm_beta", "0.ssm_alpha"),
        "1.attn_qkv": ("1.attn_q", "1.attn_k", "1.attn_v"),
    }
    for merged, parts in merges.items():
        rows = [tiny.tensors.pop(f"blk.{part}.weight")[0] for part in parts]
        tiny.tensors[f"blk.{merged}.weight"] = np.concatenate(rows), "Q4_0"
    tiny.tensors |= {name.replace("blk.1", "blk.2"): each for name, each in tiny.tensors.items() if "blk.1" in name}
    tiny.keys |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    assert error_of(tiny, tmp_path / "m.gguf", backend="reference") < 2e-3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"qwen35.ssm.group_count": 4}, "ssm.inner_size of 192 does not make 6 heads in 4 groups"),
        ({"qwen35.ssm.conv_kernel": 3}, r"ssm_conv1d.weight has the shape \[256, 4\]"),
        ({"prism.hadamard.version": 1}, "inputs rotated by a Hadamard transform"),
    ],
)
def test_settings_that_would_be_misread_are_refused_by_name(tmp_path, keys, message):
    tiny = tiny_gguf("qwen3_5_text", **DELTA)
    tiny.keys |= keys
    with pytest.raises(ModelError, match=message):
        weights_of(tiny.write(tmp_path / "m.gguf"))


def test_a_rate_of_decay_that_is_not_negative_is_refused(tmp_path):
    tiny = tiny_gguf("qwen3_5_text", **DELTA)
    tiny.tensors["blk.0.ssm_a"] = np.ones(6, np.float32), "F32"
    with pytest.raises(ModelError, match=r"blk\.0\.ssm_a has values that .*A_log cannot have"):
        list(weights_of(tiny.write(tmp_path / "m.gguf")).read([f"{MIXER}.A_log"]))
