"""Whole stages on the GPU path, with a pretended card and Triton's interpreter."""

import sys
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.pipeline.cuda.pretend import PretendCard
from tests.pipeline.model.driver import CPU, random_sequences, run_sequences, run_step, worst_error
from tests.pipeline.tensor_parallel.conftest import warm_nursery  # noqa: F401
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import BLOCK_SIZE, Span
from towline.pipeline import stage as stages
from towline.pipeline.backends.cuda import attention, layer, matmul, probes
from towline.pipeline.backends.cuda.card import Memory
from towline.pipeline.backends.cuda.graphs import buckets_for
from towline.pipeline.backends.cuda.path import GpuPath
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError, ModelTooLarge
from towline.pipeline.model.precision import Precision, choose_precision

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_card.py uses the real card")

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 24}
ALL_PIECES = ["the Triton attention kernel", "fused layers", "CUDA graphs"]
SEQUENCES = random_sequences((12, 3, 3))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), **SMALL)


@pytest.fixture
def card(monkeypatch, request):
    card = PretendCard()
    monkeypatch.setattr(stages, "card_of", lambda device, sharers: card)
    # The interpreter takes milliseconds for each program.
    monkeypatch.setattr(attention, "_programs_to_fill", lambda device: 1)
    monkeypatch.setattr(probes, "_GRAPH_POSITIONS", 4)
    if "no_triton" not in request.fixturenames:  # the trial step has tests of its own, without the interpreter
        monkeypatch.setattr(GpuPath, "tokens_that_fit", lambda *_: 1 << 20)
    return card


@pytest.fixture
def no_triton(monkeypatch):
    for name in ("attention", "graphs", "layer", "matmul", "pointwise", "probes", "runner"):
        monkeypatch.delitem(sys.modules, f"towline.pipeline.backends.cuda.{name}")
    monkeypatch.setitem(sys.modules, "triton", None)


@pytest.fixture
def int8(monkeypatch):
    monkeypatch.setattr(stages, "choose_precision", lambda *_: Precision(torch.float32, gpu_int8=True))


def load(model, cuts=(0, 1), **options):
    """Stages whose caches are full of NaN."""
    options = replace(stages.StageOptions(CPU, "float32", cache_tokens=64, sequences=1, chunk=30), **options)
    loaded = [stages.load_stage(Checkpoint(str(model)), layers, options, lambda *_: None) for layers in pairwise(cuts)]
    for pages in (pages for stage in loaded for pages in stage.cache):
        pages.keys[: 4 * BLOCK_SIZE] = pages.values[: 4 * BLOCK_SIZE] = torch.nan
    return loaded


def pieces(log):
    return [line.removeprefix("Using ").split(" for ")[0] for line in log if line.startswith("Using ")]


def refusals(log):
    return [line for line in log if line.startswith("Not using ")]


def test_fused_stages_with_padded_replays_match_the_unsplit_model(tmp_path, card, log):
    config = {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1, "attention_bias": True}
    save_tiny_model(tmp_path, "qwen3", **SMALL | config | {"num_hidden_layers": 2, "head_dim": 12})
    loaded = load(tmp_path, (0, 1, 2), sequences=3)
    assert pieces(log) == ALL_PIECES * 2
    before = [stage._runner.replays for stage in loaded]
    assert worst_error(loaded, Oracle(tmp_path), SEQUENCES, chunk=30, decodes=2) < 3e-4
    # After the prompts, two steps of three rows.
    assert [stage._runner.replays for stage in loaded] == [count + 2 for count in before]


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gemma2", {"sliding_window": 9, "attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"sliding_window": 9}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
    ],
)
def test_other_architectures_keep_their_layers_and_match(tmp_path, card, log, architecture, config):
    save_tiny_model(tmp_path, architecture, **SMALL | config)
    assert worst_error(load(tmp_path), Oracle(tmp_path), SEQUENCES[:1], chunk=30, decodes=2) < 3e-4
    assert pieces(log) == ["the Triton attention kernel", "CUDA graphs"]


def test_padding_writes_to_the_scratch_block_alone(llama, card):
    (stage,) = load(llama, sequences=4)
    logprobs = run_step([stage], [Span(0, 0, 2, [3]), Span(1, 0, 1, [0])], SEQUENCES)
    assert logprobs.shape[0] == 3 and logprobs.isfinite().all()
    written = stage.cache[0].keys[: stage.num_blocks * BLOCK_SIZE].isfinite().flatten(1).any(1)
    assert written.nonzero().flatten().tolist() == [0, 48, 49]
    assert len(stage.cache[0].keys) == (stage.num_blocks + 1) * BLOCK_SIZE


@pytest.mark.parametrize(("sequences", "largest"), [(1, 1), (3, 4), (16, 16), (17, 32), (256, 256), (9999, 512)])
def test_the_graphs_reach_just_past_the_batch_size(sequences, largest):
    assert buckets_for(sequences)[-1] == largest


@pytest.mark.parametrize(("dtype", "chosen"), [("auto", torch.float32), ("bfloat16", torch.bfloat16)])
def test_a_gpu_takes_int8_weights_with_any_arithmetic(llama, dtype, chosen):
    assert choose_precision(Checkpoint(str(llama)), dtype, torch.device("cuda"), "int8") == Precision(
        chosen, gpu_int8=True
    )


def test_int8_kernels_match_the_widened_weights_and_stay_near_the_model(llama, card, int8, log, monkeypatch):
    monkeypatch.setattr(probes, "PROBE_ROWS", matmul.PROBE_ROWS[:1])  # float32 has one tiling
    fast = run_sequences(load(llama), SEQUENCES[1:])
    assert pieces(log) == [*ALL_PIECES[:2], "the Triton int8 kernel", "CUDA graphs"]
    monkeypatch.setattr(probes, "paged_attention", None)
    monkeypatch.setattr(probes, "int8_product", lambda rows, codes, *_: rows.new_zeros(len(rows), len(codes)))
    torch.testing.assert_close(run_sequences(load(llama), SEQUENCES[1:]), fast, rtol=0, atol=3e-4)
    assert "int8 kernel (MismatchError" in refusals(log)[-1]
    assert 1e-3 < (fast[0] - Oracle(llama).logprobs(SEQUENCES[1])).abs().max() < 0.3


@pytest.mark.usefixtures("warm_nursery")
@pytest.mark.parametrize(("weights", "limit"), [("float32", 3e-4), ("int8", 0.3)])
def test_a_fused_shard_sums_with_its_helper_and_records_no_graphs(tmp_path, card, log, request, weights, limit):
    """The helper is on the plain path, as one is whose probes failed."""
    if weights == "int8":
        request.getfixturevalue("int8")
        request.getfixturevalue("monkeypatch").setattr(GpuPath, "_use_int8_kernel", lambda _: None)
    save_tiny_model(tmp_path, **SMALL | {"num_key_value_heads": 2})
    with closing(*load(tmp_path, tensor_parallel=2)) as stage:
        assert pieces(log) == ALL_PIECES[:2]
        assert worst_error([stage], Oracle(tmp_path), SEQUENCES[1:], decodes=1) < limit


def test_without_triton_the_plain_path_serves_and_says_why(llama, card, no_triton, log):
    assert worst_error(load(llama), Oracle(llama), SEQUENCES) < 3e-4
    (line,) = refusals(log)
    assert "attention kernel (ModuleNotFoundError" in line and not pieces(log)


def test_a_wrong_attention_kernel_is_not_used(llama, card, log, monkeypatch):
    kernel = probes.paged_attention
    monkeypatch.setattr(probes, "paged_attention", lambda *arguments: kernel(*arguments) * 1.001)
    assert worst_error(load(llama), Oracle(llama), SEQUENCES) < 3e-4
    (line,) = refusals(log)
    assert "attention kernel (MismatchError" in line and not pieces(log)


def test_a_wrong_fused_layer_and_a_graph_that_ignores_its_inputs_are_not_used(llama, card, log, monkeypatch):
    monkeypatch.setattr(layer, "gate", lambda both: both.chunk(2, 1)[0])
    card.capture = lambda work: work().clone
    assert worst_error(load(llama), Oracle(llama), SEQUENCES[2:]) < 3e-4
    assert pieces(log) == ["the Triton attention kernel"]
    assert [line.split(":")[0] for line in refusals(log)] == [
        "Not using fused layers (MismatchError",
        "Not using CUDA graphs (MismatchError",
    ]


def test_a_model_that_cannot_be_captured_runs_eagerly(llama, card, log):
    def refuse(work):
        raise RuntimeError("called a synchronizing CUDA operation")

    card.capture = refuse
    assert worst_error(load(llama), Oracle(llama), SEQUENCES[2:]) < 3e-4
    (line,) = refusals(log)
    assert "synchronizing" in line and pieces(log) == ALL_PIECES[:2]


def test_the_cache_leaves_room_for_the_largest_step_and_for_the_last_stage_s_scores(tmp_path, card, no_triton):
    save_tiny_model(tmp_path, **SMALL | {"num_hidden_layers": 2})
    card.memory = Memory(peak=2_000_000, free=(1 << 30) + 4_000_000)
    first, last = load(tmp_path, (0, 1, 2), cache_tokens=None)
    keys_and_values, hidden = 2 * 16 * 4, 64 * 4
    for stage, token_bytes in ((first, keys_and_values), (last, keys_and_values + hidden)):
        assert 900_000 < stage.num_blocks * BLOCK_SIZE * token_bytes < 1_000_000
    card.memory = Memory(peak=3_000_000, free=card.memory.free)
    with pytest.raises(ModelError, match="leave no memory"):
        load(tmp_path, cache_tokens=None)


def test_the_trial_is_as_large_as_a_step_can_be_and_is_refused_if_it_does_not_fit(llama, card, no_triton):
    rows = []

    def measure(work):
        with torch.nn.modules.module.register_module_forward_hook(note):
            work()
        raise torch.OutOfMemoryError("CUDA out of memory")

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear):
            rows.append(output.shape[-2])

    card.measure = measure
    with pytest.raises(ModelError, match=r"step of 37 rows does not fit.*--chunk-size"):
        load(llama, cache_tokens=None, sequences=7, chunk=30)
    assert rows == [37] * 7 + [64]
    with pytest.raises(ModelTooLarge, match=r"beside the largest step.*--cache-tokens"):
        load(llama, cache_tokens=64)


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_an_offloaded_stage_frees_its_weights_and_comes_back_with_new_graphs(llama, card, request, weights):
    if weights == "int8":
        request.getfixturevalue("int8")
        request.getfixturevalue("monkeypatch").setattr(GpuPath, "_use_int8_kernel", lambda _: None)
    (stage,) = load(llama)
    step = [Span(0, 0, 1, [0])], SEQUENCES
    before, graphs = run_step([stage], *step), stage._runner
    attention = stage._skeleton.layers[0].self_attn
    query, key = (part.codes if weights == "int8" else part.weight for part in (attention.q_proj, attention.k_proj))
    for _ in range(2):
        stage.offload()
    assert query.untyped_storage().nbytes() == stage.cache_bytes == 0
    with pytest.raises(RuntimeError, match="offloaded"):
        run_step([stage], *step)
    stage.restore()
    assert query.untyped_storage().data_ptr() == key.untyped_storage().data_ptr()
    assert torch.equal(run_step([stage], *step), before)
    assert stage._runner is not graphs and stage._runner.replays
