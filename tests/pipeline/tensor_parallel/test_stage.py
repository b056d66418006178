"""Sharded stages with real shard processes, over gloo."""

import json
import os
import signal
from contextlib import closing
from functools import partial

import psutil
import pytest
import torch

from tests.pipeline.model.architectures import SHARED_KV
from tests.pipeline.model.driver import CPU, load, random_sequences, run_sequences, run_step, worst_error
from tests.support.cluster import running, wait_for
from tests.support.forking import CONTEXT
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.backends.cpu.jit.target import host_target
from towline.pipeline.backends.cuda.platform import CudaPlatform
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError, ShardLost
from towline.pipeline.profile import measure
from towline.pipeline.stage import StageOptions
from towline.pipeline.tensor_parallel import executor, fork_server, group
from towline.pipeline.tensor_parallel.shard import Connect

pytestmark = pytest.mark.usefixtures("warm_fork_server")
needs_kernels = pytest.mark.skipif(host_target() is None, reason="the CPU kernels do not run on this processor")
SEQUENCES = random_sequences((21, 9, 3))
STEP = [Span(0, 0, 3, [0])], SEQUENCES


def sharded(model, layers=(0, 4), count=2, backend="reference", device=CPU, progress=lambda *_: None, **options):
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(str(model))
    options = StageOptions(device, "float32", 1024, backend=backend, **options)
    return closing(executor.load_sharded_stage(checkpoint, layers, options, progress, count))


def processes_of(stage):
    return [psutil.Process(process.pid) for process in stage.executor.processes]


@pytest.mark.parametrize(
    ("architecture", "count", "config"),
    [
        ("llama", 3, {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3, "mlp_bias": True}),
        ("gemma3_text", 2, {"sliding_window": 9}),  # norms on queries and keys, and after each sum
        ("gpt_neox", 2, {}),  # one matrix for queries, keys and values, by head
        ("phi3", 2, {}),  # one matrix for them end to end, whose output is gathered
        ("deepseek_v3", 2, {}),  # latent attention, with stacked and shared experts
    ],
)
def test_reference_shards_match_the_unsplit_model(tmp_path, architecture, count, config):
    save_tiny_model(tmp_path, architecture, num_hidden_layers=2, **config)
    with sharded(tmp_path, (0, 2), count) as stage:
        assert worst_error([stage], Oracle(tmp_path), SEQUENCES) < 3e-4


def test_shards_are_sent_per_layer_inputs_and_share_their_own_heads_of_keys_and_values(tmp_path):
    save_tiny_model(tmp_path, "gemma4_text", **SHARED_KV)
    with sharded(tmp_path, (0, 6)) as stage:
        assert worst_error([stage], Oracle(tmp_path), SEQUENCES) < 3e-4


def test_shards_of_a_quantised_mixture_match_the_decoded_model(tmp_path):
    from tests.support.quantized import Awq, write_quantized  # it needs packages that the GPU check does without

    plain = save_tiny_model(tmp_path / "plain", "qwen3_moe", num_hidden_layers=2, moe_intermediate_size=64)
    packed, decoded = write_quantized(plain, tmp_path, Awq())
    with sharded(packed, (0, 2)) as stage:
        assert worst_error([stage], Oracle(decoded), SEQUENCES) < 3e-4


def test_shards_with_a_dora_whose_norms_are_of_whole_rows_match_pefts_merge(tmp_path):
    from tests.support.adapters import merged_oracle, save_adapter  # the GPU check does without PEFT

    model = save_tiny_model(tmp_path / "model", num_hidden_layers=1)
    adapter = save_adapter(model, tmp_path / "adapter", target_modules="all-linear", use_dora=True)
    with sharded(Checkpoint(str(model), adapter=str(adapter)), (0, 1)) as stage:
        assert worst_error([stage], merged_oracle(model, adapter), SEQUENCES) < 3e-4


@needs_kernels
def test_compiled_shards_match_the_unsplit_model_in_a_pipeline_and_in_a_long_step(tmp_path):
    save_tiny_model(tmp_path, "qwen3", attention_bias=True, tie_word_embeddings=True, dtype=torch.bfloat16)
    with sharded(tmp_path, (1, 4), backend="cpu") as last:
        stages, oracle = [load(tmp_path, (0, 1), backend="reference"), last], Oracle(tmp_path)
        assert not last.slow_paths
        assert worst_error(stages, oracle, SEQUENCES) < 3e-4
        long = random_sequences((300, 300))
        spans = [Span(number, 0, 300, list(range(20 * number, 20 * number + 19))) for number in range(2)]
        assert (run_step(stages, spans, long) - torch.cat([oracle.logprobs(ids) for ids in long])).abs().max() < 3e-4


@needs_kernels
def test_int8_shards_are_as_close_as_an_unsharded_int8_stage(tiny_model):
    oracle = Oracle(tiny_model)
    unsharded = worst_error([load(tiny_model, (0, 4), quantize="int8")], oracle, SEQUENCES)
    with sharded(tiny_model, backend="cpu", quantize="int8") as stage:
        assert not stage.slow_paths
        assert 1e-3 < worst_error([stage], oracle, SEQUENCES) < 1.5 * unsharded


def test_a_sharded_stage_gives_the_same_after_being_offloaded(tmp_path):
    save_tiny_model(tmp_path, num_hidden_layers=1)
    with sharded(tmp_path, (0, 1)) as stage:
        (shard,) = processes_of(stage)
        before = run_sequences([stage], SEQUENCES)
        stage.offload()
        assert stage.local.cache_bytes == 0
        stage.restore()
        torch.testing.assert_close(run_sequences([stage], SEQUENCES), before, rtol=0, atol=0)
    assert not running([shard])


def test_shards_meet_on_loopback_in_a_group_of_their_own(tiny_model):
    earlier = set(psutil.Process().net_connections())
    with sharded(tiny_model, (0, 1)) as stage:
        sockets = {*psutil.Process().net_connections(), *processes_of(stage)[0].net_connections()} - earlier
        listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
        assert [each.ip for each in listening] == ["127.0.0.1"] * 2  # gloo's. The store has closed
        assert not torch.distributed.is_initialized()


def test_the_layers_share_the_threads_out_and_the_head_has_them_all(tiny_model, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    seen = []
    with sharded(tiny_model, (3, 4)) as stage:
        for module in (stage.local.model.layers[3], stage.local.model.module.lm_head):
            module.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
        torch.set_num_threads(2)
        stage.logits(stage.forward(STEP[0], torch.ones(3, 64)))
    assert seen == [1, 2]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_shard_that_dies_or_hangs_within_a_step_fails_the_stage(tiny_model, monkeypatch, fault):
    with sharded(tiny_model) as stage:
        (shard,) = processes_of(stage)

        def strike(*_):
            monkeypatch.setattr(group, "_ALL_REDUCE_SECONDS", 0.1)
            shard.send_signal(fault)

        stage.local.model.layers[1].register_forward_pre_hook(strike)
        with pytest.raises(ShardLost):
            run_step([stage], *STEP)
        assert stage.broken and not running([shard])
        with pytest.raises(ShardLost):
            run_step([stage], *STEP)
        with pytest.raises(ShardLost):
            stage.offload()


def test_a_reply_that_cannot_be_read_fails_the_stage(tiny_model, monkeypatch):
    with sharded(tiny_model, (0, 1)) as stage:
        (shard,) = processes_of(stage)
        monkeypatch.setattr(stage.executor.monitor, "_receive", lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            stage.offload()
        assert stage.broken and not running([shard])


def test_a_load_that_is_given_up_or_a_stage_that_is_dropped_leaves_no_shard(tiny_model, warm_fork_server):
    def give_up(state, detail):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        sharded(tiny_model, progress=give_up)
    parent = psutil.Process(warm_fork_server.pid)
    assert not parent.children()
    sharded(tiny_model, (0, 1))
    wait_for(lambda: not parent.children(), "the other shard to end")


def test_a_plan_that_would_compute_something_else_is_refused_as_the_worker_measures(tmp_path):
    config = save_tiny_model(tmp_path, "phi3", num_hidden_layers=1) / "config.json"
    # Each shard would take half of the gates for its ups, or half of the ups for its gates.
    plan = {"layers.*.mlp.gate_up_proj": "colwise", "layers.*.mlp.down_proj": "rowwise"}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_tp_plan": plan}))
    with pytest.raises(ModelError, match=r"phi3, with --tensor-parallel 2, is not .* when they are cut"):
        measure(Checkpoint(str(tmp_path)), StageOptions(CPU, backend="reference"), 10**9, 2)


def hold_a_frozen_shard_and_restart(model, line):
    fork_server.start_fork_server()
    with sharded(model, (0, 1)) as stage:
        processes_of(stage)[0].suspend()
        line.send(None)
        line.recv()
        os.execvp("sleep", ["sleep", "600"])


def test_even_a_frozen_shard_ends_when_its_worker_restarts(tiny_model):
    ours, theirs = CONTEXT.Pipe()
    worker = CONTEXT.Process(target=hold_a_frozen_shard_and_restart, args=(tiny_model, theirs), daemon=True)
    with theirs:
        worker.start()
    try:
        ours.recv()
        family = psutil.Process(worker.pid).children(recursive=True)
        assert len(family) == 2
        ours.send(None)
        wait_for(lambda: not running(family), "the fork server and the other shard to end")
        assert worker.is_alive()
    finally:
        worker.kill()


@pytest.fixture
def dead_fork_server(monkeypatch):
    """The next one starts from nothing, as a GPU worker's always does."""
    ours, theirs = CONTEXT.Pipe()
    monkeypatch.setattr(fork_server, "_current", fork_server.ForkServer(ours))
    theirs.close()
    yield
    fork_server._current._connection.close()


def test_a_lost_fork_server_is_replaced_by_one_that_leaves_torch_to_its_shard_processes(tiny_model, dead_fork_server):
    with sharded(tiny_model) as stage:
        assert worst_error([stage], Oracle(tiny_model), SEQUENCES) < 3e-4
        assert not any("libtorch" in each.path for each in processes_of(stage)[0].parent().memory_maps())


@pytest.fixture
def first_gpu(monkeypatch, dead_fork_server):
    """Where there is no second, both shards take it. NCCL allows that if they seem to be on different hosts."""
    gpu = torch.device("cuda", 0)
    if torch.cuda.device_count() < 2:
        monkeypatch.setattr(CudaPlatform, "shard_device", lambda platform, rank: gpu)
        monkeypatch.setattr(executor, "Connect", lambda port, own: Connect(port, own | {"NCCL_HOSTID": "shard"}))
    return gpu


@pytest.mark.gpu
@pytest.mark.parametrize(("quantize", "limit"), [(None, 3e-4), ("int8", 0.5)])
def test_shards_on_gpus_match_the_unsplit_model_and_come_back(tiny_model, first_gpu, quantize, limit):
    with sharded(tiny_model, backend="auto", device=first_gpu, quantize=quantize) as stage:
        for _ in range(2):
            runner = stage.local.runner
            assert not any("CUDA graphs" in note for note in stage.slow_paths), stage.slow_paths
            before = runner.num_replays
            assert worst_error([stage], Oracle(tiny_model)) < limit
            assert runner.num_replays > before + 6  # the decodes, and the prompts too
            stage.check()
            stage.offload()
            stage.restore()


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_gpu_that_waits_for_a_lost_shard_is_freed_and_serves_again(tiny_model, first_gpu, monkeypatch, fault):
    with sharded(tiny_model, backend="auto", device=first_gpu) as stage, monkeypatch.context() as patch:
        run_step([stage], *STEP)
        patch.setattr(group, "_GPU_STEP_SECONDS", 1.0)
        (shard,) = processes_of(stage)
        shard.suspend()  # so the step is queued, and its graph waits on the GPU for an all-reduce
        stage.forward(STEP[0], torch.arange(3))
        shard.send_signal(fault)
        stage.platform.mark().wait()
        with pytest.raises(ShardLost):
            stage.check()
        stage.close()
        assert not running([shard]) and not stage.executor.monitor.thread.is_alive()
    with sharded(tiny_model, backend="auto", device=first_gpu) as stage:
        assert worst_error([stage], Oracle(tiny_model)) < 3e-4


@pytest.mark.gpu
def test_shards_on_gpus_pass_their_profile_run_in_bfloat16(tiny_model, first_gpu):
    options = StageOptions(first_gpu, "bfloat16")
    assert measure(Checkpoint(str(tiny_model)), options, 8 << 30, 2).hardware.endswith("2 shards")
