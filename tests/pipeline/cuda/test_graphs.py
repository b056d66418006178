"""Steps of every kind as replays of graphs, on a stand-in GPU that replays what was recorded."""

import weakref
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from tests.pipeline.cuda import fake_shard
from tests.pipeline.cuda.fake_gpu import num_replays
from tests.pipeline.cuda.test_stage import SMALL, load
from tests.pipeline.model.driver import random_sequences
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.backends.base import ALONE
from towline.pipeline.backends.cuda import linear
from towline.pipeline.backends.cuda.attention_metadata import TABLE_ROWS, MetadataWriter, StepShape, has_prefills
from towline.pipeline.backends.cuda.graph_capture import GraphCapture, _Probes
from towline.pipeline.backends.cuda.runner import GraphRunner, TritonRunner
from towline.pipeline.backends.cuda.sizes import decode_shapes, graph_bytes, prefill_shapes
from towline.pipeline.errors import ShardLost
from towline.pipeline.model.kv_cache import slots_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_real_gpu.py uses the real one")

SEQUENCES = random_sequences((21, 2))
# A prompt, its next chunk beside a new sequence, a decode, and another: a graph of 12 rows pads the first two.
STEPS = (
    [Span(0, 0, 10, [2])],
    [Span(1, 0, 1, [3]), Span(0, 10, 20, [2, 0])],
    [Span(0, 20, 21, [2, 0])],
    [Span(1, 1, 2, [3])],
)
SIZES = {"batch_size": 1, "chunk_size": 11}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), **SMALL)


def replays_in(stages, model, steps=STEPS):
    """Once they have matched the unsplit model. Each step's output is read only when all have run."""
    before, outputs = num_replays(stages), []
    for spans in steps:
        rows = torch.tensor([token for span in spans for token in SEQUENCES[span.sequence][span.start : span.end]])
        for stage in stages:
            rows = stage.forward(spans, rows)
        outputs.append(rows)
    expected = list(map(Oracle(model).logprobs, SEQUENCES))
    torch.testing.assert_close(
        stages[-1].logits(torch.cat(outputs)).log_softmax(-1),
        torch.cat([expected[span.sequence][span.start : span.end] for spans in steps for span in spans]),
        rtol=0,
        atol=3e-4,
    )
    return num_replays(stages) - before


def test_mixed_steps_replay_through_a_window_and_full_attention_in_few_launches(tmp_path, interpreted, stand_in):
    config = {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1, "num_hidden_layers": 2}
    (stage,) = load(save_tiny_model(tmp_path, "qwen3", **SMALL | config), (0, 2), backend="cuda", **SIZES)
    assert replays_in([stage], tmp_path) == len(STEPS) and not stage.slow_paths
    written = stage.cache[0].keys.isfinite().flatten(1).any(1)
    assert written.nonzero().flatten().tolist() == [*range(5), *range(32, 50)]  # padding writes nothing
    ids = torch.arange(11)
    stand_in.launches.clear(), stand_in.waits.clear()
    with stand_in.watching():
        stage.forward(STEPS[1], ids)
    kinds = [launch.kind for launch in stand_in.launches]
    # Each of the two kinds of cache has its metadata and its tables' changes.
    assert kinds.count("graph") == 1 and len(kinds) <= 4 + 2 * 2 and not stand_in.waits, stand_in.launches


def test_a_mixture_replays_and_its_padding_wakes_no_further_experts(tmp_path, interpreted, monkeypatch):
    config = {"num_experts": 4, "num_experts_per_tok": 1}
    visits, multiply = [], linear.grouped_matmul

    def noting(rows, weight, experts, *others):
        if interpreted.is_capturing:  # so each replay writes it
            visits.append(experts)
        return multiply(rows, weight, experts, *others)

    monkeypatch.setattr(linear, "grouped_matmul", noting)
    (stage,) = load(save_tiny_model(tmp_path, "qwen3_moe", **SMALL | config), backend="cuda", **SIZES)
    routes = next(each for each in visits if len(each) == 12)
    drafts = [Span(0, 10, 13, [2])]  # too many rows for the decodes' graph
    assert replays_in([stage], tmp_path, [STEPS[0], drafts]) == 2
    assert routes.tolist() == routes.tolist()[:3] * 4


def test_a_hybrid_replays_on_a_stage_with_no_attention(tmp_path, interpreted):
    config = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    stages = load(save_tiny_model(tmp_path, "lfm2", **SMALL | config), (0, 1, 2), backend="cuda", **SIZES)
    assert replays_in(stages, tmp_path) == 2 * len(STEPS), [stage.slow_paths for stage in stages]


def test_prompts_graphs_that_do_not_fit_leave_those_of_decodes_even_on_a_named_backend(llama, interpreted, monkeypatch):
    fake_shard.no_memory_for_prompts(interpreted, monkeypatch)
    (stage,) = load(llama, backend="cuda", **SIZES)
    (note,) = stage.slow_paths
    assert note.startswith("Not using CUDA graphs for prompts, because they do not fit in the GPU's memory.")
    assert replays_in([stage], llama, [STEPS[0], [Span(0, 10, 11, [2])]]) == 1


def test_the_cache_leaves_room_for_the_graphs_buffers(tmp_path, interpreted):
    interpreted.cache_budget = lambda *_: 300_000
    (stage,) = load(save_tiny_model(tmp_path, **SMALL | {"num_hidden_layers": 2}), cache_tokens=None)
    reserved = graph_bytes(64, num_layers=1, batch_size=1, chunk_size=0)
    assert stage.runner._inputs.nbytes + stage.runner._outputs.nbytes < reserved
    assert abs(reserved + stage.cache_bytes - 300_000) < stage.cache_bytes / stage.num_blocks  # to within a block


def test_the_probe_finds_a_graph_that_keeps_the_block_tables_of_its_capture(llama, interpreted, monkeypatch):
    work_for, tables = GraphRunner.work_for, torch.zeros(512, 2, dtype=torch.int32)

    def frozen(runner, shape):
        with monkeypatch.context() as patch:
            if shape.has_prefills:
                views = MetadataWriter.views
                patch.setattr(MetadataWriter, "views", lambda *each: replace(views(*each), block_tables=tables))
            return work_for(runner, shape)

    monkeypatch.setattr(GraphRunner, "work_for", frozen)
    (stage,) = load(llama, **SIZES)
    (note,) = stage.slow_paths
    assert note.startswith("Not using CUDA graphs for prompts, because a trial failed (MismatchError")


@pytest.mark.parametrize("shape", [decode_shapes(200)[-1], *prefill_shapes(3, 100)[-2:], prefill_shapes(1, 4095)[-1]])
def test_a_probe_fills_its_graph_and_no_two_of_its_rows_write_one_slot(shape):
    inputs, batch = _Probes(torch.zeros(1, 4), length=16, num_blocks=256).step(shape)
    assert len({slot for span in batch.spans for slot in slots_of(span)}) == len(inputs) == shape.num_rows
    assert len(batch.spans) <= TABLE_ROWS and has_prefills(batch.spans) == shape.has_prefills


@pytest.mark.parametrize(
    ("dtype", "rows", "factor", "passes"),
    [
        (torch.bfloat16, slice(3, None, 5), 2, True),  # as where rounding sends rows to other experts
        (torch.bfloat16, slice(10, None), 2, False),
        (torch.bfloat16, slice(15, None, 16), 2, False),  # the decodes
        (torch.bfloat16, 3, torch.inf, False),
        (torch.float32, 3, 2, False),
    ],
)
def test_in_16_bits_the_probe_excuses_stray_rows_that_are_finite(dtype, rows, factor, passes):
    actual, expected = torch.ones(2, 64, 4, dtype=dtype)
    actual[rows] *= factor
    assert bool(_Probes(actual, 16, 4).error(StepShape(64, True), actual, expected) < 0.01) == passes


def test_layers_that_overflow_on_the_probe_run_eagerly_even_on_a_named_backend(llama, interpreted, monkeypatch):
    (stage,) = load(llama, backend="cuda")
    monkeypatch.setattr(TritonRunner, "forward_on_device", lambda *_: torch.full((1, 64), torch.inf))
    stage.bind_cache()
    (note,) = stage.slow_paths
    assert note.startswith("Not using CUDA graphs, because the layers' output is not finite.")


def test_an_error_s_traceback_keeps_no_graphs(llama, interpreted, monkeypatch):
    """NCCL's abort would wait for them."""
    graphs = []

    def lose_a_shard(capture, runner, shapes):
        graphs.extend(map(weakref.ref, runner.graphs.values()))
        raise ShardLost

    monkeypatch.setattr(GraphCapture, "worthwhile", lose_a_shard)
    with pytest.raises(ShardLost) as kept:
        load(llama)
    assert kept.tb and [graph() for graph in graphs] == [None]


def test_a_graph_shares_no_cublas_workspace_with_the_work_before_or_after_it(gpu, monkeypatch):
    events = []
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: events.append("clear"))
    gpu.graph_recorder()(lambda: events.append("capture" if gpu.is_capturing else "warm-up"))
    assert events[-4:] == ["warm-up", "clear", "capture", "clear"]


@pytest.mark.parametrize(("sequences", "largest"), [(1, 1), (3, 4), (16, 16), (17, 32), (256, 256), (9999, 512)])
def test_the_graphs_of_decodes_reach_just_past_the_batch_size(sequences, largest):
    assert decode_shapes(sequences)[-1].num_rows == largest


def test_the_graphs_of_prompts_reach_the_largest_step_and_pad_by_under_a_tile():
    sizes = [shape.num_rows for shape in prefill_shapes(256, 2048)]
    assert sizes[-1] == 2304 and 32 + 128 in sizes and len(sizes) < 30
    assert all(0 < larger - size <= min(128, max(32, size // 4)) for size, larger in pairwise(sizes))
    assert prefill_shapes(3, 100)[-1].num_rows == 103


@pytest.mark.parametrize(("row_seconds", "reach"), [(250e-6, 512), (50e-6, 1024), (10e-6, 2304)])
def test_large_steps_get_graphs_only_as_far_as_the_host_is_slower_than_the_gpu(row_seconds, reach):
    capture = GraphCapture(SimpleNamespace(context_limit=64), torch.zeros(1), None, ALONE)
    capture._eager_seconds = lambda runner, shape: max(0.025, shape.num_rows * row_seconds)
    assert capture.worthwhile(None, prefill_shapes(256, 2048))[-1].num_rows == reach
