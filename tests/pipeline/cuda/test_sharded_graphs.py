"""Shards that capture and replay graphs together: real processes, each on a stand-in GPU, with gloo for NCCL."""

import threading
import weakref
from contextlib import closing
from functools import partial
from multiprocessing.connection import Pipe
from types import SimpleNamespace

import pytest
import torch

from tests.pipeline.cuda import fake_shard
from tests.pipeline.model.driver import CPU, load, random_sequences, run_step
from tests.support.cluster import wait_for
from tests.support.forking import CONTEXT
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ShardLost
from towline.pipeline.stage import StageOptions
from towline.pipeline.tensor_parallel import executor, fork_server, group, shard

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tensor_parallel/test_stage.py uses the real one")

SEQUENCES = random_sequences((10,))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 10}
    return save_tiny_model(tmp_path_factory.mktemp("llama"), **config)


@pytest.fixture(scope="module")
def shard_server():
    ours, theirs = Pipe()
    process = CONTEXT.Process(target=fake_shard.serve, args=(theirs,), daemon=True)
    with ours:
        with theirs:
            process.start()
        yield fork_server.ForkServer(ours)
    process.join()


@pytest.fixture
def sharded(model, interpreted, shard_server, monkeypatch):
    interpreted.num_shards, interpreted.is_async = 2, True
    monkeypatch.setattr(fork_server, "_current", shard_server)
    monkeypatch.setattr(executor, "_capture_failure", None)

    def start(fault=None, main=None, model=model, chunk_size=0, **options):
        monkeypatch.setattr(executor, "run_shard", main or partial(fake_shard.run_shard, fault=fault))
        options = StageOptions(CPU, cache_tokens=32, batch_size=1, chunk_size=chunk_size, **options)
        return closing(executor.load_sharded_stage(Checkpoint(str(model)), (0, 1), options, lambda *_: None, 2))

    return start


def replays_in_a_prompt_and_a_decode(stage, model, limit=3e-4):
    """Once they have matched the unsplit model."""
    runner = stage.local.runner
    before = getattr(runner, "num_replays", 0)
    actual = torch.cat([run_step([stage], [Span(0, *ends, [1])], SEQUENCES) for ends in ((0, 9), (9, 10))])
    stage.check()
    assert (actual - Oracle(model).logprobs(SEQUENCES[0])).abs().max() < limit
    return getattr(runner, "num_replays", 0) - before


def test_shards_replay_their_all_reduces_and_a_failure_of_one_costs_both_the_same_graphs(sharded, model, stand_in):
    with sharded(fake_shard.no_memory_for_prompts, chunk_size=9, backend="cuda") as stage:
        assert [note.split(". ")[0] for note in stage.slow_paths] == [
            "Not using CUDA graphs for prompts, because shard 1 cannot: they do not fit in the GPU's memory",
            "Not using CUDA graphs for prompts, because they do not fit in the GPU's memory",
        ]
        assert replays_in_a_prompt_and_a_decode(stage, model) == 1
        stage.offload()
        stage.restore()
        assert not stage.slow_paths and replays_in_a_prompt_and_a_decode(stage, model) == 2

        stand_in.launches.clear(), stand_in.waits.clear()
        stage.forward([Span(0, 0, 1, [0])], torch.tensor([5]))
        (graph,) = (launch for launch in stand_in.launches if launch.kind == "graph")
        assert [part.name for part in graph.parts if part.kind == "collective"] == ["allreduce"] * 2
        assert [launch.name for launch in stand_in.launches if launch.kind == "collective"] == ["broadcast"]
        assert not stand_in.waits


def test_a_graph_that_fails_its_probe_on_shard_0_is_dropped_by_both(sharded, model, interpreted, monkeypatch):
    fake_shard.wrong_replays(interpreted, monkeypatch)
    with sharded() as stage:
        ours, theirs = stage.slow_paths
        assert "because a trial failed (MismatchError" in ours and "because shard 0 cannot: a trial failed" in theirs
        assert replays_in_a_prompt_and_a_decode(stage, model) == 0


@pytest.mark.parametrize(("quantize", "limit"), [(None, 3e-4), ("int8", 0.3)])
def test_beside_a_shard_on_other_kernels_a_fused_one_runs_eagerly(sharded, model, quantize, limit):
    with sharded(main=shard.run_shard, quantize=quantize) as stage:
        (note,) = stage.local.slow_paths
        assert note.startswith("Not using CUDA graphs, because shard 1 cannot: it is on the ")
        assert replays_in_a_prompt_and_a_decode(stage, model, limit) == 0


def test_if_one_shard_runs_a_mixer_s_own_code_both_do(sharded, tmp_path, interpreted, monkeypatch):
    """That code all-reduces once for each length of span, and the kernels once for the step."""
    config = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    hybrid = save_tiny_model(tmp_path, "qwen3_5_text", **config)
    with sharded(fake_shard.no_mixer_kernels, model=hybrid) as stage:
        assert "Recurrent layers run their own code, because another shard's may have to." in stage.slow_paths
        spans, ids = [Span(0, 0, 2, [0]), Span(1, 0, 1, [1])], torch.tensor([5, 6, 5])
        actual = stage.forward(spans, ids)
    monkeypatch.setattr(interpreted, "num_shards", 1)
    expected = load(hybrid, (0, 1), backend="reference").forward(spans, ids)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_shards_that_are_lost_in_a_trial_of_their_graphs_load_without_them_next_time(sharded, model):
    with pytest.raises(ShardLost, match=r"Shard 1 of the stage failed \(ZeroDivisionError"):
        sharded(fake_shard.broken_replays)
    with sharded(fake_shard.broken_replays) as stage:
        (note,) = stage.slow_paths
        assert "CUDA graphs, because shard 0 cannot: the shards were lost" in note and "ZeroDivisionError" in note
        assert replays_in_a_prompt_and_a_decode(stage, model) == 0


def test_a_queued_step_that_hangs_is_aborted_and_its_results_are_refused(sharded, interpreted, monkeypatch):
    """As NCCL's does, this abort frees the GPU at once, and returns only when the graphs have been destroyed."""
    monkeypatch.setattr(executor, "_TICK_SECONDS", 0.01)
    freed, aborted = threading.Event(), []
    with sharded() as stage:
        runner = stage.local.runner  # a traceback would hold it too
        graphs = [weakref.ref(graph) for graph in runner.graphs.values()]

        def abort():
            aborted.append(stage.broken)
            freed.set()
            wait_for(lambda: not any(graph() for graph in graphs), "the graphs to be destroyed")
            aborted.append(True)

        def hung_mark():
            monkeypatch.setattr(group, "_GPU_STEP_SECONDS", 0.05)
            return SimpleNamespace(is_done=False)

        stage.executor.group._group.abort, interpreted.mark = abort, hung_mark
        stage.forward([Span(0, 0, 1, [0])], torch.tensor([5]))
        assert freed.wait(30)
        with pytest.raises(ShardLost, match="stopped answering"):
            stage.check()
    assert aborted == [True, True]
