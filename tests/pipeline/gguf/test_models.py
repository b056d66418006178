"""GGUF files through two stages, against the unsplit float32 model with the weights that `gguf` decodes."""

import numpy as np
import pytest
import torch

from tests.pipeline.model.driver import load, load_pipeline, random_sequences, worst_error
from tests.support.gguf import tiny_gguf
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model.meta_model import build_meta_model
from towline.pipeline.model.sources import open_weights
from towline.pipeline.quantization.ggml import BLOCK_TYPES
from towline.pipeline.quantization.tensor import Concatenated, QuantizedTensor
from towline.pipeline.stage import StageOptions

WINDOW = {"sliding_window": 9}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.5, 2.0, 2.5, 3.0], "long_factor": [4.0] * 6}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3}
GEMMA = WINDOW | {"query_pre_attn_scalar": 16}
UNSCALED = {"rope_type": "default", "rope_theta": 1e4}


def rope(settings, **more):
    return {"rope_parameters": {"rope_theta": 5000.0} | settings | more}


def only_full_layers(scaling):
    return {"rope_parameters": {"sliding_attention": UNSCALED, "full_attention": scaling}}


MODELS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "rms_norm_eps": 0.01}),
    "llama 3": ("llama", rope(LLAMA3, original_max_position_embeddings=8192) | {"max_position_embeddings": 16384}),
    "llama with other rope factors": ("llama", rope(LLAMA3, original_max_position_embeddings=64)),
    "mixtral": ("mixtral", {}),
    "ministral3": (
        "ministral3",
        rope(YARN, factor=32.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.1)
        | {"sliding_window": None},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", GRANITE | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", rope(YARN)),
    "qwen2moe": ("qwen2_moe", {"shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6} | only_full_layers({"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}),
    ),
    "phi3": (
        "phi3",
        WINDOW
        | {"original_max_position_embeddings": 64}
        | rope(LONG_ROPE, factor=8.0, partial_rotary_factor=0.75, attention_factor=1.2),
    ),
    "gpt-oss": ("gpt_oss", WINDOW | rope(YARN, truncate=False)),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", WINDOW | {"num_hidden_layers": 4} | only_full_layers(UNSCALED | YARN)),
    "olmoe": ("olmoe", {}),
    "glm4moe": ("glm4_moe", {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5}),
    "deepseek v2": ("deepseek_v2", rope(YARN, mscale=0.7, mscale_all_dim=0.7) | {"q_lora_rank": None, "n_group": 1}),
    "deepseek v3": ("deepseek_v3", {"kv_lora_rank": 32, "qk_nope_head_dim": 32}),
}


_GEMMA4 = WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 3, "final_logit_softcapping": 3.0}
GEMMA4 = {
    "shared keys and per-layer inputs": _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "experts, and keys as values": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
}


def error_of(tiny, path, **options):
    cuts = 0, 1, tiny.oracle.model.config.num_hidden_layers
    stages = load_pipeline(tiny.write(path), cuts, **options)
    return worst_error(stages, tiny.oracle, random_sequences((30, 3)), decodes=2)


def weights_of(path):
    checkpoint = Checkpoint(str(path))
    return open_weights(checkpoint, build_meta_model(checkpoint))


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_matches_the_unsplit_model(tmp_path, name):
    model_type, config = MODELS[name]
    tiny = tiny_gguf(model_type, "Q4_0", **{"num_hidden_layers": 2} | config)
    assert error_of(tiny, tmp_path / "m.gguf", backend="reference") < 2e-3


def test_a_mixture_with_every_type_matches_on_the_default_path(tmp_path):
    kinds = iter([*BLOCK_TYPES, "F16", "BF16", "F32"])
    tiny = tiny_gguf(
        "mixtral", lambda _: next(kinds), num_hidden_layers=2, hidden_size=256, head_dim=64, intermediate_size=256
    )
    assert {kind for _, kind in tiny.tensors.values()} == {*BLOCK_TYPES, "F16", "BF16", "F32"}
    assert error_of(tiny, tmp_path / "m.gguf") < 2e-3
    assert isinstance(weights_of(tmp_path / "m.gguf").describe("model.layers.0.mlp.experts.gate_up_proj"), Concatenated)


@pytest.mark.parametrize("kind", ["MXFP4", "F16"])
def test_the_experts_of_gpt_oss_are_interleaved_packed_or_not(tmp_path, kind):
    config = MODELS["gpt-oss"][1] | {"num_hidden_layers": 2}
    tiny = tiny_gguf("gpt_oss", lambda name: kind if "_exps" in name else "Q8_0", **config)
    assert error_of(tiny, tmp_path / "m.gguf") < 2e-3


def test_gates_and_ups_may_be_stored_as_one_tensor(tmp_path):
    tiny = tiny_gguf("mixtral", "Q5_0", num_hidden_layers=2)
    for index in range(2):
        halves = [tiny.tensors.pop(f"blk.{index}.ffn_{half}_exps.weight")[0] for half in ("gate", "up")]
        tiny.tensors[f"blk.{index}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1), "Q5_0"
    assert error_of(tiny, tmp_path / "m.gguf", backend="reference") < 2e-3


def test_llama_3s_factors_become_its_own_kind_of_scaling(tmp_path):
    config = MODELS["llama 3"][1]
    found = Checkpoint(str(tiny_gguf(num_hidden_layers=1, **config).write(tmp_path / "m.gguf"))).config
    assert found.rope_parameters == pytest.approx(config["rope_parameters"])


def test_the_text_of_qwen3_vl_is_read_as_qwen3(tmp_path):
    tiny = tiny_gguf("qwen3", num_hidden_layers=2)
    tiny.architecture, tiny.keys = "qwen3vl", {key.replace("qwen3", "qwen3vl"): each for key, each in tiny.keys.items()}
    tiny.keys |= {"qwen3vl.rope.dimension_sections": [4, 2, 2, 0], "qwen3vl.n_deepstack_layers": 3}
    assert error_of(tiny, tmp_path / "m.gguf", backend="reference") < 2e-3


@pytest.mark.parametrize("name", GEMMA4)
def test_gemma_4_matches(tmp_path, name):
    assert (
        error_of(tiny_gguf("gemma4_text", global_head_dim=32, num_hidden_layers=6, **GEMMA4[name]), tmp_path / "m.gguf")
        < 3e-4
    )


def test_a_tied_head_is_read_once_and_stays_packed(tmp_path):
    tiny = tiny_gguf(types="Q4_0", tie_word_embeddings=True, num_hidden_layers=1)
    names = ["lm_head.weight", "model.embed_tokens.weight"]
    ((aliases, weight),) = weights_of(tiny.write(tmp_path / "m.gguf")).read(names)
    assert aliases == names and isinstance(weight, QuantizedTensor)


def test_the_memory_estimate_counts_the_files_bytes(tmp_path):
    tiny = tiny_gguf("mixtral", "Q4_K", num_hidden_layers=1, hidden_size=256, head_dim=64, intermediate_size=256)
    checkpoint = Checkpoint(str(tiny.write(tmp_path / "m.gguf")))
    (profile,) = estimate(checkpoint, StageOptions(torch.device("cpu")), [0])
    stored = sum(data.nbytes for name, (data, _) in tiny.tensors.items() if name.startswith("blk."))
    assert stored <= profile.layer_bytes[0] < 1.1 * stored


def test_layers_that_predict_further_tokens_are_left_out(tiny, tmp_path):
    tiny.keys |= {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    tiny.tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32), "F32"
    assert error_of(tiny, tmp_path / "m.gguf", backend="reference") < 2e-3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"llama.rope.scaling.type": "ntk"}, "rope scaling, 'ntk', is not supported"),
        ({"llama.rope.scaling.attn_factor": 1.5}, "attn_factor is 1.5, and only 1 is supported"),
        ({"llama.rope.dimension_count": 8}, "dimension_count is 8, and only 16 is supported"),
        ({"llama.attention.max_alibi_bias": 8.0}, "sets llama.attention.max_alibi_bias, which is not supported"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv is not the same for every layer"),
        ({"llama.attention.causal": False}, "an embedding or ranking model"),
        ({"llama.block_count": 2_000_000}, "21 tensors for 2,000,000 layers"),
        ({"llama.block_count": 1}, "has the tensor blk.1.attn_k.weight, for which llama has no place"),
        ({"llama.block_count": "two"}, "block_count is not a whole number"),
        ({"llama.attention.key_length": 1 << 24}, "does not suit 4 heads"),
        ({"llama.feed_forward_length": 128}, r"ffn_gate.weight has the shape \[96, 64\] where .* imply \[128, 64\]"),
        ({"general.type": "adapter"}, "of the kind 'adapter', not a language model"),
        ({"tokenizer.ggml.pre": "viking"}, "pre-tokenizer, 'viking', is not supported. These are: .*qwen2"),
        ({"tokenizer.ggml.pre": "default"}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer is of the kind 't5'"),
    ],
)
def test_settings_that_would_be_misread_are_refused_by_name(tiny, tmp_path, keys, message):
    tiny.keys |= keys
    with pytest.raises(ModelError, match=message):
        weights_of(tiny.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(("name", "message"), [("mamba", "architecture, 'mamba', is not read"), ("clip", "'mmproj'")])
def test_an_architecture_that_is_not_checked_is_refused_by_name(tiny, tmp_path, name, message):
    tiny.architecture = name
    with pytest.raises(ModelError, match=message):
        Checkpoint(str(tiny.write(tmp_path / "m.gguf")))


def test_a_missing_tensor_and_one_that_would_be_ignored_are_refused(tiny, tmp_path):
    tiny.tensors["output.bias"] = np.ones(512, np.float32), "F32"
    with pytest.raises(ModelError, match=r"has the tensor output\.bias, for which llama has no place"):
        load(tiny.write(tmp_path / "m.gguf"), (0, 1))
    del tiny.tensors["output.bias"], tiny.tensors["blk.1.ffn_up.weight"]
    with pytest.raises(ModelError, match=r"lacks the tensor blk\.1\.ffn_up\.weight"):
        load(tiny.write(tmp_path / "m.gguf"), (0, 1))


def test_an_old_mixtral_is_refused_as_old_and_not_as_damaged(tmp_path):
    old = tiny_gguf("mixtral")
    for name in [name for name in old.tensors if "_exps" in name]:
        stack, kind = old.tensors.pop(name)
        old.tensors |= {name.replace("_exps", f".{index}"): (each, kind) for index, each in enumerate(stack)}
    with pytest.raises(ModelError, match="an old conversion that stores its experts one by one"):
        Checkpoint(str(old.write(tmp_path / "m.gguf")))


@pytest.mark.parametrize("key", ["expert_group_count", "expert_group_used_count"])
def test_groups_that_the_experts_cannot_form_are_refused(tmp_path, key):
    odd = tiny_gguf("glm4_moe")
    odd.keys[f"glm4moe.{key}"] = 1 << 30
    with pytest.raises(ModelError, match=r"its router cannot choose .* groups"):
        Checkpoint(str(odd.write(tmp_path / "m.gguf")))
