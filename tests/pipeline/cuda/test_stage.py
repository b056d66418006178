"""Whole stages on the CUDA backend, with a fake GPU and Triton's interpreter."""

import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention

from tests.pipeline.cuda.fake_gpu import num_replays
from tests.pipeline.model.driver import CPU, random_sequences, run_sequences, run_step, worst_error
from tests.support.models import Oracle, save_tiny_model
from tests.support.schemes import use_random_weights
from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline import stage as stages
from towline.pipeline.backends.cuda import attention_probe, fused_layer, runner
from towline.pipeline.backends.cuda import linear as cuda_linear
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError, ModelTooLarge
from towline.pipeline.quantization.tensor import QuantizedTensor
from towline.pipeline.slow_paths import NoFastPath

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_real_gpu.py uses the real one")

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 24}
OPTIONS = stages.StageOptions(CPU, "float32", cache_tokens=64, batch_size=1, chunk_size=0)
SEQUENCES = random_sequences((12, 3, 3))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), **SMALL)


def load(model, cuts=(0, 1), **options):
    """Stages whose caches are full of NaN. With no `chunk_size`, they have graphs only for decodes."""
    options = replace(OPTIONS, **options)
    loaded = [stages.load_stage(Checkpoint(str(model)), layers, options, lambda *_: None) for layers in pairwise(cuts)]
    for cache in (cache for stage in loaded for cache in stage.cache):
        cache.fill(torch.nan)
    return loaded


def test_a_fused_stage_with_padded_replays_matches_the_unsplit_model(tmp_path, interpreted):
    config = {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 0, "attention_bias": True}
    save_tiny_model(tmp_path, "qwen3", **SMALL | config | {"head_dim": 12})
    (stage,) = load(tmp_path, batch_size=3, backend="cuda")
    before = num_replays([stage])
    assert worst_error([stage], Oracle(tmp_path), SEQUENCES, chunk=30, decodes=2) < 3e-4 and not stage.slow_paths
    assert num_replays([stage]) == before + 2  # after the prompts, two steps of three rows


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gemma2", {"sliding_window": 9, "attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 9}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
    ],
)
def test_other_architectures_keep_their_layers_and_match(tmp_path, interpreted, architecture, config):
    save_tiny_model(tmp_path, architecture, **SMALL | config)
    (stage,) = load(tmp_path, backend="cuda")
    assert worst_error([stage], Oracle(tmp_path), SEQUENCES[:1], chunk=30, decodes=2) < 3e-4
    (note,) = stage.slow_paths
    assert "layers are not fused" in note and num_replays([stage])


def test_replays_carry_per_layer_inputs_and_share_keys_and_values(tmp_path, interpreted):
    config = {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 3}
    save_tiny_model(tmp_path, "gemma4_text", **SMALL | config, global_head_dim=16)
    loaded = load(tmp_path, (0, 1, 3), backend="cuda")
    before = [stage.runner.num_replays for stage in loaded]
    assert worst_error(loaded, Oracle(tmp_path), SEQUENCES[:1], chunk=30, decodes=2) < 3e-4
    assert [stage.runner.num_replays for stage in loaded] == [count + 2 for count in before]


@pytest.mark.parametrize(("dtype", "chosen"), [("auto", torch.float32), ("bfloat16", torch.bfloat16)])
def test_a_gpu_takes_int8_weights_with_any_arithmetic(llama, dtype, chosen):
    backend = stages.StageOptions(torch.device("cuda"), dtype, quantize="int8").create_backend(Checkpoint(str(llama)))
    assert (backend.name, backend.dtype, type(backend.linear_method)) == ("cuda", chosen, cuda_linear.CudaLinearMethod)


def assert_same_logprobs(stage, other):
    actual, expected = (run_sequences([each], SEQUENCES[1:], decodes=1) for each in (stage, other))
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-4)


def test_a_quantised_mixture_replays_graphs_and_never_widens_its_weights(tmp_path, interpreted, monkeypatch):
    save_tiny_model(tmp_path, "qwen3_moe", **SMALL)
    (stage,) = load(tmp_path, quantize="int8", backend="cuda", batch_size=2)
    assert_same_logprobs(stage, *load(tmp_path, quantize="int8", backend="reference"))
    assert not stage.slow_paths
    monkeypatch.delattr(QuantizedTensor, "dequantize")
    before = num_replays([stage])
    logprobs = run_step([stage], [Span(0, 0, 2, [0])], SEQUENCES)
    assert num_replays([stage]) == before + 1
    assert 1e-3 < (logprobs - Oracle(tmp_path).logprobs(SEQUENCES[0][:2])).abs().max() < 0.3


def test_a_layer_of_mixed_schemes_is_fused_and_offloaded_with_a_packed_embedding(tmp_path, interpreted, monkeypatch):
    save_tiny_model(tmp_path, "qwen2", tie_word_embeddings=True, **SMALL)
    use_random_weights(monkeypatch, v_proj="Q6_K", down_proj="GPTQ_act_order", _proj="Q4_K", embed_tokens="Q5_1")
    (stage,), (reference,) = load(tmp_path, backend="cuda"), load(tmp_path, backend="reference")
    assert not stage.slow_paths and stage.model.module.get_input_embeddings().matrix.uses_lookup_kernel
    modules = [*stage.model.module.modules(), *stage.model.layers[0].modules()]
    weights = [module.weight for module in modules if isinstance(module, cuda_linear.CudaMatrix)]
    tensors = [part for weight in weights for part in (*weight.parts.values(), weight.permutation) if part is not None]
    stage.offload()
    assert len(weights) == 8 and sum(tensor.untyped_storage().nbytes() for tensor in tensors) == 0
    stage.restore()
    assert_same_logprobs(stage, reference)


@pytest.mark.parametrize(
    ("kernel", "piece"),
    [("matmul", "matmul for Q4_0"), ("grouped_matmul", "grouped matmul for float32"), ("lookup", "lookup for Q8_0")],
)
def test_a_wrong_weight_kernel_is_not_used_and_a_named_backend_fails(tmp_path, interpreted, monkeypatch, kernel, piece):
    save_tiny_model(tmp_path, "mixtral", **SMALL)
    use_random_weights(monkeypatch, o_proj="Q4_0", embed_tokens="Q8_0")
    right = getattr(cuda_linear, kernel)
    monkeypatch.setattr(cuda_linear, kernel, lambda *arguments: right(*arguments) * 1.001)
    with pytest.raises(ModelError, match=f"Cannot use the Triton {piece} weights"):
        load(tmp_path, backend="cuda")
    monkeypatch.setattr(attention_probe, "paged_attention", None)  # which spares the interpreter the rest
    (stage,) = load(tmp_path)
    assert f"Not using the Triton {piece} weights, because a trial failed (MismatchError" in stage.slow_paths[0]
    assert_same_logprobs(stage, *load(tmp_path, backend="reference"))


def test_without_triton_auto_falls_back_and_says_why_and_cuda_fails(llama, gpu, monkeypatch):
    for name in [name for name in sys.modules if ".backends.cuda." in name and not name.endswith(".platform")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    (stage,) = load(llama)
    assert worst_error([stage], Oracle(llama), SEQUENCES) < 3e-4
    (note,) = stage.slow_paths
    assert "Triton cannot be imported (ModuleNotFoundError" in note
    with pytest.raises(ModelError, match="Cannot use --backend cuda, because Triton"):
        load(llama, backend="cuda")


def test_a_wrong_attention_kernel_is_not_used_and_a_named_backend_fails(llama, interpreted, monkeypatch):
    kernel = attention_probe.paged_attention
    monkeypatch.setattr(attention_probe, "paged_attention", lambda *arguments: kernel(*arguments) * 1.001)
    (stage,) = load(llama)
    assert worst_error([stage], Oracle(llama), SEQUENCES) < 3e-4
    (note,) = stage.slow_paths
    assert "attention kernel, because a trial failed (MismatchError" in note and not num_replays([stage])
    with pytest.raises(ModelError, match="Cannot use the Triton attention kernel"):
        load(llama, backend="cuda")


def test_a_wrong_fused_layer_and_a_graph_that_ignores_its_inputs_are_not_used(llama, interpreted, monkeypatch):
    monkeypatch.setattr(fused_layer, "silu_and_mul", lambda gate_up: gate_up.chunk(2, 1)[0])
    interpreted.capture = lambda work: work().clone
    (stage,) = load(llama)
    assert worst_error([stage], Oracle(llama), SEQUENCES[2:]) < 3e-4
    assert isinstance(stage.runner, runner.TritonRunner)
    assert [note.split(":")[0] for note in stage.slow_paths] == [
        "1 of this stage's 1 layers are not fused. Layer 0 is not, because a trial failed (MismatchError",
        "Not using CUDA graphs for the LM head, because a trial failed (MismatchError",
        "Not using CUDA graphs, because a trial failed (MismatchError",
    ]


def test_a_model_that_cannot_be_captured_runs_eagerly_even_on_a_named_backend(llama, interpreted):
    def refuse(work):
        raise NoFastPath("the model waits for the GPU within a step")

    interpreted.capture = refuse
    (stage,) = load(llama, backend="cuda")
    assert worst_error([stage], Oracle(llama), SEQUENCES[2:]) < 3e-4
    head, layers = stage.slow_paths
    assert "LM head, because the model waits" in head and "CUDA graphs, because the model waits" in layers


def test_a_failed_capture_is_no_longer_reported_once_one_has_worked(llama, interpreted):
    interpreted.capture = lambda work: 1 / 0
    (stage,) = load(llama)
    assert stage.slow_paths
    del interpreted.capture
    stage.offload()
    stage.restore()
    assert not stage.slow_paths


def test_a_fused_layer_keeps_to_the_window_that_the_layer_really_uses(llama, interpreted, monkeypatch):
    """The window is longer than any probe."""
    forward = LlamaAttention.forward

    def windowed(attention, *, attention_mask, **arguments):
        return forward(attention, attention_mask=replace(attention_mask, window=14), **arguments)

    monkeypatch.setattr(LlamaAttention, "forward", windowed)
    sequences, (fused,) = random_sequences([20]), load(llama)
    expected = run_sequences(load(llama, backend="reference"), sequences, decodes=0)
    assert not fused.slow_paths
    torch.testing.assert_close(run_sequences([fused], sequences, decodes=0), expected, rtol=0, atol=3e-4)


def test_the_cache_leaves_room_for_the_largest_step_and_for_the_last_stage_s_scores(tmp_path, gpu):
    save_tiny_model(tmp_path, **SMALL | {"num_hidden_layers": 2})
    gpu.peak, gpu.free = 2_000_000, (1 << 30) + 6_000_000
    first, last = load(tmp_path, (0, 1, 2), cache_tokens=None, backend="reference")
    keys_and_values, hidden = 2 * 16 * 4, 64 * 4
    for stage, token_bytes in ((first, keys_and_values), (last, keys_and_values + hidden)):
        assert 900_000 < stage.num_blocks * BLOCK_SIZE * token_bytes < 1_000_000
    gpu.peak = 3_000_000
    with pytest.raises(ModelError, match="leave no memory"):
        load(tmp_path, cache_tokens=None, backend="reference")


def test_the_trial_is_as_large_as_a_step_can_be_and_is_refused_if_it_does_not_fit(llama, gpu):
    rows = []

    def measure(work):
        with torch.nn.modules.module.register_module_forward_hook(note):
            work()
        raise torch.OutOfMemoryError("CUDA out of memory")

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            rows.append(output.shape[-2])

    gpu.measure_memory = measure
    with pytest.raises(ModelError, match=r"step of 37 rows does not fit.*--chunk-size"):
        load(llama, cache_tokens=None, backend="reference", batch_size=7, chunk_size=30)
    assert rows == [37] * 7 + [64]
    with pytest.raises(ModelTooLarge, match=r"beside the largest step.*--cache-tokens"):
        load(llama, cache_tokens=64, backend="reference")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_offloaded_stage_frees_its_weights_and_comes_back_with_new_graphs(llama, interpreted, quantize):
    (stage,) = load(llama, quantize=quantize)
    step = [Span(0, 0, 1, [0])], SEQUENCES
    before, graphs = run_step([stage], *step), stage.runner
    attention = stage.model.layers[0].self_attn
    query, key = (
        part.matrix.weight.parts["codes"] if quantize else part.weight for part in (attention.q_proj, attention.k_proj)
    )
    for _ in range(2):
        stage.offload()
    assert query.untyped_storage().nbytes() == stage.cache_bytes == 0
    with pytest.raises(RuntimeError, match="offloaded"):
        run_step([stage], *step)
    stage.restore()
    assert query.untyped_storage().data_ptr() == key.untyped_storage().data_ptr()
    assert torch.equal(run_step([stage], *step), before)
    assert stage.runner is not graphs and stage.runner.num_replays
