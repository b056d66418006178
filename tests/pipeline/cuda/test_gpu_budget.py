"""The counts of `benchmarks.gpu_budget`, at full width, with few layers and a small vocabulary."""

import sys
from statistics import median

import pytest
import torch

from benchmarks import gpu_budget
from benchmarks.gpu import LLAMA_3_8B, QWEN3_30B_A3B
from benchmarks.gpu_budget import CHUNK, GOALS, NUM_DECODES, SM_86
from tests.support.stand_in.serving import config_of, stand_in_worker
from towline.pipeline.backends.cuda import sizes
from towline.pipeline.backends.cuda.block_tables import BlockTables
from towline.pipeline.backends.cuda.linear import CudaMatrix
from towline.pipeline.backends.reference.linear import ReferenceMatrix
from towline.pipeline.sampling.sampler import Sampler

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")

SMALL_VOCABULARY = {"vocab_size": 1 << 14}


@pytest.fixture(autouse=True)
def few_graphs(monkeypatch):
    monkeypatch.setattr(sizes, "_DECODE_ROWS", (NUM_DECODES, 2 * NUM_DECODES))
    monkeypatch.setattr(sizes, "_PREFILL_ROWS", (2 * CHUNK,))


def llama(num_layers=1):
    config = config_of("llama", LLAMA_3_8B | SMALL_VOCABULARY | {"num_hidden_layers": num_layers})
    return stand_in_worker(config, batch_size=2 * NUM_DECODES, chunk_size=CHUNK, cache_tokens=4096)


def mixture(num_layers=1):
    config = config_of("qwen3_moe", QWEN3_30B_A3B | SMALL_VOCABULARY | {"num_hidden_layers": num_layers})
    return stand_in_worker(config, SM_86, batch_size=NUM_DECODES, chunk_size=CHUNK, cache_tokens=4096)


@pytest.mark.parametrize(
    ("key", "load", "count"),
    [
        ("syncs_per_step_moe", mixture, gpu_budget.syncs_per_step),
        ("eager_launches_mixed_step", llama, gpu_budget.eager_launches),
    ],
)
def test_a_step_keeps_to_its_budget_at_any_depth(key, load, count):
    counts = []
    for num_layers in (1, 2):
        with load(num_layers) as worker:
            counts.append(count(worker)[0])
    assert 0 < counts[0] == counts[1] <= GOALS[key]


def test_sampling_keeps_to_its_budget_and_the_plain_sampler_would_not():
    with llama() as worker:
        assert 0.5 < gpu_budget.sampler_passes(worker, num_rows=2)[0] <= GOALS["sampler_passes"]
        worker.stage.sampler = Sampler()
        assert gpu_budget.sampler_passes(worker, num_rows=2)[0] > 50


def test_the_next_step_is_queued_before_the_host_waits_for_this_one():
    with llama(num_layers=4) as worker:
        steps = worker.serve(2 * NUM_DECODES, context=4, num_steps=4)
        assert [(len(step.waits), gpu_budget.is_queued_ahead(step)) for step in steps] == [(1, True)] * 4
        worker.stage.platform.is_async = False
        in_turns = worker.serve(2 * NUM_DECODES, context=4, num_steps=4)
    assert not any(map(gpu_budget.is_queued_ahead, in_turns))
    # No clock runs, so the host's time is only what its calls are charged.
    assert gpu_budget.gpu_waited_ms(steps) == 0 < gpu_budget.gpu_waited_ms(in_turns)
    assert gpu_budget.host_slowdown(steps) > 1
    assert gpu_budget.gpu_waited_ms(steps, gpu_budget.host_slowdown(steps) + 0.01) > gpu_budget.LEAST_WAIT_MS


def test_a_further_stream_costs_the_host_few_calls_in_a_step():
    """The host's clock counts calls here, which no load on the machine changes."""
    num_calls = 0

    def count(frame, event, argument):
        nonlocal num_calls
        num_calls += event in ("call", "c_call")

    with llama() as worker:
        worker.gpu.use_clock(lambda: num_calls)
        before = sys.getprofile()
        sys.setprofile(count)
        try:
            runs = [worker.serve(size, context=4, num_steps=3) for size in (44, 64)]  # too many to look for drafts
        finally:
            sys.setprofile(before)
    few, many = (median(step.host_seconds for step in steps) for steps in runs)
    assert 0 < (many - few) / 20 < 100


def test_a_stage_that_has_fallen_back_is_not_counted(monkeypatch):
    monkeypatch.setattr(CudaMatrix, "multiply_by_expert", ReferenceMatrix.multiply_by_expert)
    with mixture() as worker, pytest.raises(RuntimeError, match=r"fallen back.*waits for the GPU"):
        gpu_budget.syncs_per_step(worker)


def test_a_wait_that_comes_only_with_a_new_block_is_counted(monkeypatch):
    with mixture() as worker:
        monkeypatch.setattr(BlockTables, "apply", lambda self, indices, blocks: blocks.tolist())
        assert gpu_budget.syncs_per_step(worker)[0] == 2
