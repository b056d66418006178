"""The kernels as a stage uses them."""

import gc
import weakref

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.pipeline.model.driver import load, load_pipeline, random_sequences, run_sequences, run_step, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.backends.cpu import fused_layer
from towline.pipeline.backends.cpu.linear import PackedLinear, PackedLinearMethod
from towline.pipeline.backends.cpu.matmul import unchanged
from towline.pipeline.errors import ModelError

WINDOWS = {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16)


def slow_paths(stages):
    return [note for stage in stages for note in stage.slow_paths]


@pytest.mark.parametrize(
    ("architecture", "dtype", "config"),
    [
        ("llama", torch.bfloat16, {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
        ("llama", torch.bfloat16, {"hidden_size": 40, "intermediate_size": 72, "head_dim": 6}),
        ("mistral", torch.float16, {"sliding_window": 9}),
        ("qwen2", torch.float32, WINDOWS),
        ("qwen3", torch.bfloat16, WINDOWS),
        ("granite", torch.bfloat16, {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.3}),
    ],
)
def test_llama_shaped_layers_are_fused_and_match_the_unsplit_model(tmp_path, architecture, dtype, config):
    oracle = Oracle(save_tiny_model(tmp_path, architecture, dtype=dtype, **config))
    stages = load_pipeline(tmp_path, backend="cpu")
    assert worst_error(stages, oracle) < 1e-4
    assert not slow_paths(stages)
    assert worst_error(load_pipeline(tmp_path, (0, 4), backend="reference"), oracle) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "config", "count", "reason"),
    [
        ("gpt2", {}, 4, "does not have the parts"),
        ("llama", {"intermediate_size": 100}, 4, "multiple of 8"),
        ("llama", {"hidden_act": "gelu"}, 4, "computes something else"),
        ("gemma", {}, 4, "computes something else"),
        ("granite", {"residual_multiplier": 0.99}, 4, "computes something else"),
        ("smollm3", {"no_rope_layer_interval": 2}, 2, "computes something else"),
    ],
)
def test_other_layers_are_not_fused_and_say_why_once(tmp_path, architecture, config, count, reason):
    save_tiny_model(tmp_path, architecture, dtype=torch.bfloat16, **config)
    stages = load_pipeline(tmp_path, (0, 4), backend="cpu")  # nothing is broken, so a named backend serves them too
    assert worst_error(stages, Oracle(tmp_path)) < 1e-4
    [line] = [note for note in slow_paths(stages) if "not fused" in note]
    assert line.startswith(f"{count} of this stage's 4 layers") and reason in line


def test_a_layer_that_treats_only_far_positions_differently_is_not_fused(tmp_path):
    rope = YARN | {"llama_4_scaling_beta": 0.5}
    save_tiny_model(tmp_path, "ministral3", dtype=torch.bfloat16, rope_parameters=rope)
    stages = load_pipeline(tmp_path, (0, 4))
    assert worst_error(stages, Oracle(tmp_path), random_sequences([200]), chunk=200) < 1e-4
    assert slow_paths(stages)


def test_a_limit_that_no_probe_would_reach_is_noticed(llama, monkeypatch):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, hidden: forward(mlp, hidden).clamp(max=1e4))
    assert "with clamp" in load(llama, (1, 2)).slow_paths[0]


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_wrong_matmul_is_refused(llama, monkeypatch, quantize):
    multiply = PackedLinear.multiply
    monkeypatch.setattr(PackedLinear, "multiply", lambda linear, rows: multiply(linear, rows) * 1.01)
    with pytest.raises(ModelError, match=r"matmul kernel is wrong here.*--backend reference"):
        load(llama, (1, 2), quantize=quantize)


def test_a_wrong_kernel_is_left_out_and_reported_and_a_named_backend_fails(llama, monkeypatch):
    monkeypatch.setattr(fused_layer, "silu_gated", lambda source, offset, width, up: unchanged(up, offset, width))
    stages = load_pipeline(llama, (0, 4))
    assert worst_error(stages, Oracle(llama)) < 1e-4
    assert "Layer 0 is not, because a trial failed (MismatchError" in slow_paths(stages)[0]
    with pytest.raises(ModelError, match=r"Cannot use the fused kernels for layer 1, .* off by .* --backend auto"):
        load(llama, (1, 2), backend="cpu")


def test_asking_for_float32_changes_no_bit(llama):
    default, asked = (load_pipeline(llama, (0, 4), dtype=dtype) for dtype in ("auto", "float32"))
    assert torch.equal(*(torch.cat(run_sequences(stages, random_sequences())) for stages in (default, asked)))


def test_weights_that_stay_in_plain_pytorch_are_reported(tmp_path):
    save_tiny_model(tmp_path, "mixtral", num_hidden_layers=1)
    assert (
        "experts.gate_up_proj, run in plain PyTorch and are not quantised"
        in load(tmp_path, (0, 1), quantize="int8").slow_paths[0]
    )


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_batch_mates_chunks_stages_and_threads_change_no_bit(llama, quantize):
    sequences = random_sequences([500, 300, 40, 3])
    whole = load_pipeline(llama, (0, 4), quantize=quantize)
    alone = [run_sequences(whole, [ids], chunk=2000, decodes=0)[0] for ids in sequences]
    torch.set_num_threads(3)
    split = load_pipeline(llama, quantize=quantize)
    for chunk in [19, 2000]:  # the second makes a step larger than the kernels' buffers
        assert torch.equal(torch.cat(run_sequences(split, sequences, chunk=chunk)), torch.cat(alone))


def test_a_span_reads_what_an_earlier_one_wrote_even_when_the_step_takes_several_passes(llama):
    first, tail = random_sequences([400, 180])
    second = first[:320] + tail
    spans = [Span(0, 0, 400, list(range(25))), Span(1, 320, 500, [*range(20), *range(30, 42)])]
    logprobs = run_step(load_pipeline(llama), spans, [first, second])
    assert (logprobs[400:] - Oracle(llama).logprobs(second)[320:]).abs().max() < 1e-4


@pytest.mark.parametrize(("architecture", "fused"), [("qwen3", True), ("gpt2", False)])
def test_int8_stays_close_to_the_unsplit_model(tmp_path, architecture, fused):
    oracle, sequences = Oracle(save_tiny_model(tmp_path, architecture)), random_sequences()
    stages = load_pipeline(tmp_path, quantize="int8")
    actual = torch.cat(run_sequences(stages, sequences))
    expected = torch.cat([oracle.logprobs(ids) for ids in sequences])
    assert 1e-6 < (expected.exp() * (expected - actual)).sum(dim=1).mean() < 5e-3
    assert bool(slow_paths(stages)) != fused


def test_dropping_a_stage_frees_its_packed_weights_and_cache_at_once(llama, monkeypatch):
    load(llama, (0, 4))  # lazy imports leave cycles of their own
    held, pack = [], PackedLinearMethod.create

    def spy(*arguments):
        linear = pack(*arguments)
        held.append(weakref.ref(linear.matrix.panels))
        return linear

    monkeypatch.setattr(PackedLinearMethod, "create", spy)
    gc.disable()
    try:
        stage = load(llama, (0, 4))
        held.append(weakref.ref(stage.cache[0].keys))
        run_step([stage], [Span(0, 0, 3, [0])], [[1, 2, 3]])
        del stage
        assert not any(tensor() is not None for tensor in held)
    finally:
        gc.enable()


def test_an_offloaded_stage_frees_its_cache_and_gives_the_same_when_restored(llama):
    stage, step = load(llama, (0, 4)), ([Span(0, 0, 3, [0])], [[1, 2, 3]])
    before, keys = run_step([stage], *step), weakref.ref(stage.cache[0].keys)
    stage.offload()
    assert keys() is None
    stage.restore()
    assert torch.equal(run_step([stage], *step), before)
