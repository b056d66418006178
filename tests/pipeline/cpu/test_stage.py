"""The kernels as a stage uses them."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.pipeline.model.architectures import ARCHITECTURES
from tests.pipeline.model.driver import load, load_pipeline, random_sequences, run_sequences, run_step, worst_error
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.backends.cpu import lowering
from towline.pipeline.backends.cpu.compiled_layer import CompiledLayers
from towline.pipeline.backends.cpu.linear import PackedLinearMethod, PackedMatrix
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
        ("granitemoe", torch.bfloat16, {"residual_multiplier": 0.22, "logits_scaling": 6.0}),
        ("smollm3", torch.bfloat16, {"no_rope_layer_interval": 2}),
    ],
)
def test_layers_are_compiled_and_match_the_unsplit_model(tmp_path, architecture, dtype, config):
    oracle = Oracle(save_tiny_model(tmp_path, architecture, dtype=dtype, **config))
    stages = load_pipeline(tmp_path, backend="cpu")
    assert worst_error(stages, oracle) < 1e-4
    assert not slow_paths(stages)
    assert worst_error(load_pipeline(tmp_path, (0, 4), backend="reference"), oracle) < 1e-4


def test_a_layer_with_a_matrix_that_cannot_be_packed_runs_its_own_code_and_says_why_once(tmp_path):
    save_tiny_model(tmp_path, dtype=torch.bfloat16, intermediate_size=100)
    stages = load_pipeline(tmp_path, (0, 4), backend="cpu")  # nothing is broken, so a named backend serves it too
    assert worst_error(stages, Oracle(tmp_path)) < 1e-4
    plain, eager = slow_paths(stages)
    assert "down_proj.weight, run in plain PyTorch" in plain
    assert eager.startswith("4 of this stage's 4 layers are not compiled") and "can be packed" in eager


@pytest.mark.parametrize("architecture", ["gpt_oss", "deepseek_v3", "gemma2"])
def test_a_layer_that_is_not_compiled_still_attends_in_place(tmp_path, monkeypatch, architecture):
    monkeypatch.delitem(lowering.LOWERINGS, "mean")
    stages = load_pipeline(save_tiny_model(tmp_path, architecture, **ARCHITECTURES[architecture]), (0, 4))
    assert slow_paths(stages) == [
        "4 of this stage's 4 layers are not compiled. Layer 0 is not, because it uses mean, which the row kernel lacks."
    ]
    oracle = Oracle(tmp_path)
    monkeypatch.setattr("towline.pipeline.backends.reference.backend.paged_attention", None)
    assert worst_error(stages, oracle) < 3e-4


def test_more_heads_than_the_kernel_has_room_for_attend_in_groups(tmp_path):
    save_tiny_model(tmp_path, num_hidden_layers=1, num_attention_heads=32, num_key_value_heads=1, head_dim=160)
    stages = load_pipeline(tmp_path, (0, 1))
    assert worst_error(stages, Oracle(tmp_path)) < 1e-4
    assert not slow_paths(stages)


def test_a_layer_that_treats_only_far_positions_differently_still_does(tmp_path):
    rope = YARN | {"llama_4_scaling_beta": 0.5}
    save_tiny_model(tmp_path, "ministral3", dtype=torch.bfloat16, rope_parameters=rope)
    stages = load_pipeline(tmp_path, (0, 4))
    assert worst_error(stages, Oracle(tmp_path), random_sequences([200]), chunk=200) < 1e-4
    assert not slow_paths(stages)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_wrong_matmul_is_refused(llama, monkeypatch, quantize):
    multiply = PackedMatrix.multiply
    monkeypatch.setattr(PackedMatrix, "multiply", lambda *arguments: multiply(*arguments) * 1.01)
    with pytest.raises(ModelError, match=r"matmul kernel is wrong here.*--backend reference"):
        load(llama, (1, 2), quantize=quantize)


def test_a_wrong_kernel_is_left_out_and_reported_and_a_named_backend_fails(llama, monkeypatch):
    monkeypatch.setitem(lowering.LOWERINGS, "silu", lowering.LOWERINGS["gelu"])
    stages = load_pipeline(llama, (0, 4))
    assert worst_error(stages, Oracle(llama)) < 1e-4
    assert "Layer 0 is not, because a trial failed (MismatchError" in slow_paths(stages)[0]
    with pytest.raises(ModelError, match=r"Cannot use the kernels for layer 1, .* off by .* --backend auto"):
        load(llama, (1, 2), backend="cpu")


def test_asking_for_float32_changes_no_bit(llama):
    default, asked = (load_pipeline(llama, (0, 4), dtype=dtype) for dtype in ("auto", "float32"))
    assert torch.equal(*(torch.cat(run_sequences(stages, random_sequences())) for stages in (default, asked)))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("llama", {"quantize": "int8"}),
        ("gpt_oss", {}),
        ("qwen3_moe", {"quantize": "int4"}),
        ("qwen3_moe", {"quantize": "int4", "dtype": "int8"}),
    ],
)
def test_batch_mates_chunks_stages_and_threads_change_no_bit(host, tmp_path, architecture, options):
    if "dtype" in options and host.vectors == "portable":
        pytest.skip("only x86 has these kernels")
    save_tiny_model(tmp_path, architecture, dtype=torch.bfloat16)
    sequences = random_sequences([500, 300, 40, 3])
    whole = load_pipeline(tmp_path, (0, 4), **options)
    alone = [run_sequences(whole, [ids], chunk=2000, decodes=0)[0] for ids in sequences]
    torch.set_num_threads(3)
    split = load_pipeline(tmp_path, **options)
    for chunk in [19, 2000]:  # the second makes a step larger than the kernels' buffers
        assert torch.equal(torch.cat(run_sequences(split, sequences, chunk=chunk)), torch.cat(alone))


def test_a_span_reads_what_an_earlier_one_wrote_even_when_the_step_takes_several_passes(llama):
    first, tail = random_sequences([400, 180])
    second = first[:320] + tail
    spans = [Span(0, 0, 400, list(range(25))), Span(1, 320, 500, [*range(20), *range(30, 42)])]
    logprobs = run_step(load_pipeline(llama), spans, [first, second])
    assert (logprobs[400:] - Oracle(llama).logprobs(second)[320:]).abs().max() < 1e-4


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_int8_stays_close_to_the_unsplit_model(tmp_path, architecture):
    oracle, sequences = Oracle(save_tiny_model(tmp_path, architecture)), random_sequences()
    stages = load_pipeline(tmp_path, quantize="int8")
    actual = torch.cat(run_sequences(stages, sequences))
    expected = torch.cat([oracle.logprobs(ids) for ids in sequences])
    assert 1e-6 < (expected.exp() * (expected - actual)).sum(dim=1).mean() < 5e-3
    assert not slow_paths(stages)


def test_rounded_inputs_stay_close_to_the_exact_result_in_a_cache_of_half_the_size(host, llama):
    if host.vectors == "portable":
        pytest.skip("only x86 has these kernels")
    exact, rounded = (load_pipeline(llama, (0, 4), quantize="int4", dtype=dtype) for dtype in ("auto", "int8"))
    expected, actual = (torch.cat(run_sequences(stages, random_sequences())) for stages in (exact, rounded))
    assert 1e-6 < (expected.exp() * (expected - actual)).sum(dim=1).mean() < 5e-3
    assert (2 * rounded[0].cache_bytes, slow_paths(rounded)) == (exact[0].cache_bytes, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "has none. Add --quantize int4"),
        ({"dtype": "int8", "quantize": "int8"}, "rounds its inputs already"),
        ({"dtype": "int8", "quantize": "int4", "backend": "reference"}, "only the cpu backend"),
        ({"dtype": "bfloat16", "quantize": "int4"}, "needs the native kernels"),
    ],
)
def test_a_dtype_that_does_not_suit_the_weights_is_refused(host, llama, options, message):
    with pytest.raises(ModelError, match=f"{message}|only on x86" if host.vectors == "portable" else message):
        load(llama, (0, 1), **options)


def test_dropping_a_stage_frees_its_packed_weights_and_cache_at_once(llama, monkeypatch):
    load(llama, (0, 4))  # lazy imports leave cycles of their own
    held, pack = [], PackedLinearMethod.create

    def spy(*arguments):
        matrix = pack(*arguments)
        held.append(weakref.ref(matrix.weights.data))
        return matrix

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


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"quantize": "int4", "dtype": "int8"}])
def test_a_layer_whose_keys_float16_cannot_hold_is_still_compiled_and_keeps_them_in_float32(host, tmp_path, options):
    if "dtype" in options and host.vectors == "portable":
        pytest.skip("only x86 has these kernels")
    path = save_tiny_model(tmp_path, "gpt2", num_hidden_layers=2) / "model.safetensors"
    tensors = load_file(path)
    tensors["transformer.h.1.attn.c_attn.bias"][64:128] = 1500  # as in Pythia's later layers
    save_file(tensors, path)
    stage = load(tmp_path, (0, 2), backend="cpu", **options)
    assert [cache.keys.dtype for cache in stage.cache] == [torch.float16, torch.float32]
    (note,) = stage.slow_paths
    assert note.startswith("1 of this stage's 2 layers keep their KV cache in float32")
    assert run_step([stage], [Span(0, 0, 3, [0])], [[1, 2, 3]]).isfinite().all()


@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "dtype": "int8"}])
@pytest.mark.parametrize("spoil", [torch.neg, lambda rows: rows * torch.nan])
def test_a_mixture_that_is_wrong_only_for_decodes_is_not_excused_as_rerouted(
    host, tmp_path, monkeypatch, spoil, options
):
    if options and host.vectors == "portable":
        pytest.skip("only x86 has these kernels")
    forward = CompiledLayers.forward

    def wrong_for_decodes(self, batch, *tensors):
        lengths = [span.end - span.start for span in batch.spans]
        parts = forward(self, batch, *tensors).split(lengths)
        return torch.cat([spoil(rows) if len(rows) == 1 else rows for rows in parts])

    monkeypatch.setattr(CompiledLayers, "forward", wrong_for_decodes)
    with pytest.raises(ModelError, match="off by"):
        load(save_tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=1), (0, 1), backend="cpu", **options)


@pytest.mark.parametrize("name", ["lookup", "multiply_by_expert"])
def test_a_wrong_lookup_or_a_wrong_choice_of_expert_is_refused(tmp_path, monkeypatch, name):
    right = getattr(PackedMatrix, name)
    monkeypatch.setattr(PackedMatrix, name, lambda *arguments: right(*arguments[:-1], arguments[-1] // 2))
    with pytest.raises(ModelError, match="matmul kernel is wrong here"):
        load(save_tiny_model(tmp_path, "qwen3_moe", num_hidden_layers=1), (0, 1))
