"""`--quantize`: the rounding itself, the choice of schemes, and stages that load with it."""

from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from tests.pipeline.model.driver import CPU, load_pipeline, random_sequences, worst_error
from tests.pipeline.quantization.rounded import BITS, bell_curve, digest, rounded
from tests.support.models import Oracle, save_tiny_model, tiny_config
from towline.pipeline.backends.cpu.jit.target import host_target
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model.loader import WeightLoader
from towline.pipeline.model.sources import open_weights
from towline.pipeline.quantization import rounding
from towline.pipeline.quantization.rounding import QUANTIZATIONS, choose_scheme, round_weight
from towline.pipeline.quantization.tensor import QuantizedTensor
from towline.pipeline.stage import StageOptions
from towline.pipeline.tensor_parallel.group import ShardGroup
from towline.pipeline.tensor_parallel.sharding import shard_model
from towline.worker.options import Quantization

needs_kernels = pytest.mark.skipif(host_target() is None, reason="the CPU kernels do not run on this processor")


@st.composite
def awkward_weights(draw):
    inputs = draw(st.sampled_from([17, 32, 100, 128, 384, 512]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    weight = torch.randn(6, inputs, generator=generator, dtype=torch.float64)
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -1
    weight[3, draw(st.integers(0, inputs - 1))] *= 10.0 ** draw(st.integers(0, 9))
    weight[4, ::2] = 0
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16]))
    largest = torch.finfo(dtype).max
    return (weight * 10.0 ** draw(st.integers(-42, 39))).clamp(-largest, largest).to(dtype)


@settings(max_examples=120)
@given(awkward_weights(), st.sampled_from(BITS))
def test_any_finite_weights_come_back_finite_and_near_with_their_zeros_exact(weight, bits):
    back, weight = rounded(weight, bits).dequantize().double(), weight.double()
    assert back.isfinite().all()
    assert not back[weight == 0].any()
    if weight.abs().max() < 1e37:
        step = 2 * weight.abs().amax(dim=1, keepdim=True) / (2**bits - 1)
        assert ((back - weight).abs() <= 1.5 * step + 1e-29).all()


@pytest.mark.parametrize("inputs", [96, 384, 512])
@pytest.mark.parametrize(("bits", "limit"), [(4, 0.078), (5, 0.038), (6, 0.019), (8, 0.008)])
def test_the_error_is_less_than_a_grid_from_least_to_greatest_gives(bits, limit, inputs):
    weight = bell_curve(64, inputs).float()
    assert (rounded(weight, bits).dequantize() - weight).norm() < limit * weight.norm()


def test_an_outlier_spoils_only_its_own_group():
    weight = bell_curve(64, 256).float()
    weight[:, 0] = 50 * weight.std()
    error = rounded(weight, 4).dequantize() - weight
    assert error[:, 32:].norm() < 0.08 * weight[:, 32:].norm()
    assert error[:, 0].norm() < 0.01 * weight[:, 0].norm()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("inputs", [96, 256])
@pytest.mark.parametrize("damage", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_not_hidden(bits, inputs, damage):
    weight = bell_curve(2, inputs)
    weight[0, 5] = damage
    assert rounded(weight, bits).dequantize().isfinite().all(dim=1).tolist() == [False, True]


@pytest.mark.parametrize("bits", BITS)
def test_pieces_stacks_and_strides_change_no_code(bits, monkeypatch):
    stack = bell_curve(3, 20, 256)
    whole = rounded(stack.flatten(0, 1), bits)
    monkeypatch.setattr(rounding, "_PIECE_PER_THREAD", 700)
    assert digest(rounded(stack.mT.contiguous().mT, bits)) == digest(whole)


def test_the_flag_offers_every_quantization():
    assert get_args(Quantization) == QUANTIZATIONS


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_routers_and_gates_are_not_rounded(quantization):
    def is_rounded(name, *shape):
        return bool(choose_scheme(quantization, f"model.layers.1.{name}.weight", "linear", torch.Size(shape), 8))

    assert not is_rounded("mlp.gate", 128, 2048)
    assert not is_rounded("block_sparse_moe.router.layer", 32, 1024)
    assert not is_rounded("mlp.shared_expert_gate", 1, 2048)
    assert is_rounded("mlp.gate_proj", 768, 2048)
    assert is_rounded("mlp.gate", 8192, 2048)


def test_a_shard_holds_its_slice_of_what_the_whole_would(tmp_path):
    """Or the profile run would take their difference for a wrong cut."""
    config = {"num_hidden_layers": 3, "hidden_size": 1024, "intermediate_size": 2048, "dtype": torch.bfloat16}
    checkpoint, held = Checkpoint(str(save_tiny_model(tmp_path, **config))), []
    backend = StageOptions(CPU, quantize="int4", backend="reference").create_backend(checkpoint)
    for num_shards in (1, 2):
        model = shard_model(backend.build_model(checkpoint), ShardGroup(0, create_platform(CPU, 1, num_shards)))
        loader = WeightLoader(open_weights(checkpoint, model), backend.linear_method)
        loader.load(["model.layers.0.mlp.down_proj.weight"])
        held.append(model.layers[0].mlp.down_proj.matrix.weight)
    assert digest(held[0].cut_inputs(0, 1024)) == digest(held[1])


def matrices(model):
    """The name, role and tensor of each, with a tied one once."""
    roles = {model.get_output_embeddings().weight: "head", model.get_input_embeddings().weight: "embedding"}
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            yield name, roles.get(weight, "experts" if weight.ndim == 3 else "linear"), weight


SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"


@pytest.mark.parametrize(
    ("architecture", "sizes", "config", "q4_k_m_bytes"),
    [
        ("llama", (576, 1536, 30, 9, 3), {"head_dim": 64}, 103_668_480),  # SmolLM2-135M
        ("llama", (2048, 8192, 24, 32, 32), {"head_dim": 64}, 1_053_827_072),  # SmolLM2-1.7B
        ("granitemoe", (1024, 512, 24, 16, 8), {"num_local_experts": 32}, 820_107_736),  # granite-3.1-1b-a400m
    ],
)
def test_int4_takes_no_more_bytes_than_the_tensors_of_a_q4_k_m_file(architecture, sizes, config, q4_k_m_bytes):
    config = config | dict(zip(SIZES, sizes, strict=True)) | {"vocab_size": 49155, "tie_word_embeddings": True}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(architecture, **config))
    num_bytes = 4 * model.num_parameters()
    for name, role, weight in matrices(model):
        if scheme := choose_scheme("int4", name, role, weight.shape, config["num_hidden_layers"]):
            num_bytes += round_weight(weight, scheme, CPU).nbytes - 4 * weight.numel()
    assert 0.95 * q4_k_m_bytes < num_bytes <= q4_k_m_bytes


def held_bytes(stage):
    tensors = []
    for root in (stage.model.module, *stage.model.layers[slice(*stage.layers)]):
        tensors += root.state_dict().values()
        for value in (value for module in root.modules() for value in vars(module).values()):
            tensors += value.parts.values() if isinstance(value, QuantizedTensor) else [value]
    # Placeholders have no strides, and other stages' weights are on the meta device.
    real = [each for each in tensors if type(each) is torch.Tensor and not each.is_meta and any(each.stride())]
    return sum({each.data_ptr(): each.nbytes for each in real}.values())


@pytest.fixture(scope="module", params=["llama", "qwen2_moe"])
def model(request, tmp_path_factory):
    """With one and two levels of scale, and with 4, 5 and 6 bits if it is a mixture, which also has a gate."""
    config = {"num_hidden_layers": 3, "intermediate_size": 128, "dtype": torch.bfloat16}
    config |= {"moe_intermediate_size": 128} if request.param == "qwen2_moe" else {}
    return save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, **config)


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=needs_kernels)])
@pytest.mark.parametrize("quantize", QUANTIZATIONS)
def test_two_stages_match_the_unsplit_model_with_the_rounded_weights(model, quantize, backend):
    oracle = Oracle(model)
    for name, role, weight in matrices(oracle.model):
        if scheme := choose_scheme(quantize, name, role, weight.shape, 3):
            weight.data = round_weight(weight.data, scheme, CPU).dequantize()
    stages = load_pipeline(model, (0, 2, 3), quantize=quantize, backend=backend)
    limit = 2e-2 if (quantize, backend) == ("int8", "cpu") else 2e-3  # which rounds its inputs and its KV cache too
    assert worst_error(stages, oracle, random_sequences((21, 9, 3))) < limit
    assert not [note for stage in stages for note in stage.slow_paths if "not quantised" in note]


@pytest.mark.parametrize("quantize", QUANTIZATIONS)
def test_the_estimate_is_what_stages_hold(model, quantize):
    options = {"quantize": quantize, "backend": "reference"}
    (profile,) = estimate(Checkpoint(str(model)), StageOptions(CPU, **options), [10**9])
    for stage in load_pipeline(model, (0, 2, 3), **options):
        assert profile.weight_bytes(stage.layers) == held_bytes(stage)


def test_a_tied_embedding_and_head_are_held_once(tmp_path):
    save_tiny_model(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    options = {"quantize": "int4", "backend": "reference"}
    (stage,) = load_pipeline(tmp_path, (0, 1), **options)
    (profile,) = estimate(Checkpoint(str(tmp_path)), StageOptions(CPU, **options), [10**9])
    assert profile.tied_bytes == profile.embedding_bytes
    assert profile.weight_bytes((0, 1)) == held_bytes(stage)
