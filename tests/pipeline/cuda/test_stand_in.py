"""The stand-in fails where a GPU would, or its other tests would prove nothing."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch

from tests.support.stand_in.device import StandIn
from tests.support.stand_in.graphs import CaptureError
from tests.support.stand_in.repeats import run_or_repeat
from tests.support.stand_in.tensors import CUDA
from tests.support.stand_in.timeline import gpu_waits
from towline.pipeline.backends.cuda.fused_layer import rms_norm
from towline.pipeline.backends.ops import to_device
from towline.pipeline.slow_paths import NoFastPath

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its kernels need the interpreter")
either_memory = pytest.mark.parametrize("stand_in", ["cpu", "cuda:0"], indirect=True)
own_memory = pytest.mark.parametrize("stand_in", ["cuda:0"], indirect=True)


def capture(work, pool=None):
    """With no run before it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = work()
    return graph, result


@either_memory
def test_a_replay_follows_its_buffers_and_keeps_the_host_values_of_its_capture(gpu):
    rows, weight = torch.ones(2, 4, device=gpu.device), torch.ones(4, device=gpu.device)
    host = {"num_rows": 1, "eps": 0.0, "scale": 2.0}

    def work():
        return rms_norm(rows[: host["num_rows"]], weight, host["eps"]) * host["scale"]

    replay = gpu.graph_recorder()(work)
    weight.fill_(3)
    host.update(num_rows=2, eps=3.0, scale=10.0)
    assert work().tolist() == [[15.0] * 4] * 2
    assert replay().tolist() == [[6.0] * 4]


@either_memory
def test_nothing_takes_effect_until_a_replay(gpu):
    state = torch.zeros(2, device=gpu.device)
    graph, doubled = capture(lambda: state.add_(1) * 2)
    assert state.tolist() == [0, 0] and doubled.isnan().all()
    graph.replay()
    graph.replay()
    assert state.tolist() == [2, 2] and doubled.tolist() == [4, 4]


@either_memory
@pytest.mark.parametrize(
    "work",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x[: len(x.tolist())],
        lambda x: x + torch.tensor([1.0, 2.0], device=x.device),
        lambda x: x + to_device(torch.tensor([1.0, 2.0]), x.device),
        lambda x: x[[1, 0]],
    ],
)
def test_a_capture_refuses_a_wait_and_data_from_the_host(gpu, work):
    values = torch.ones(2, device=gpu.device)
    with pytest.raises(CaptureError):
        capture(lambda: work(values))


@either_memory
def test_the_platform_finds_a_wait_before_it_captures(gpu):
    values = torch.ones(2, device=gpu.device)
    with pytest.raises(NoFastPath, match="waits for the GPU"):
        gpu.graph_recorder()(lambda: values * float(values[0]))


@either_memory
def test_a_replay_spoils_the_results_of_later_graphs_in_its_pool(gpu):
    values, pool = torch.ones(2, device=gpu.device), torch.cuda.graph_pool_handle()
    (first, earlier), (second, later), (third, apart) = (
        capture(lambda: values + 1, each) for each in (pool, pool, None)
    )
    for graph in (third, second, first):
        graph.replay()
    assert later.isnan().all() and earlier.tolist() == apart.tolist() == [2, 2]


@either_memory
def test_a_graph_does_not_keep_its_inputs_alive(gpu):
    inputs = [torch.ones(2, device=gpu.device)]
    graph, _ = capture(lambda: inputs[0] + 1)
    inputs.clear()
    with pytest.raises(CaptureError, match="freed"):
        graph.replay()


def test_a_launch_is_interpreted_again_only_if_its_arguments_or_what_it_read_have_changed(stand_in):
    run = Mock(wraps=stand_in.run_kernel)
    stand_in.run_kernel = partial(run_or_repeat, run)
    rows, weight = torch.ones(1, 4), torch.full((4,), 14.0)
    assert [rms_norm(rows.clone(), weight, 48.0).tolist() for _ in range(2)] == [[pytest.approx([2.0] * 4)]] * 2
    assert run.call_count == 1
    assert rms_norm(rows, weight, 3.0).tolist() == [[7.0] * 4]
    weight[3] = 2
    assert rms_norm(rows, weight, 3.0).tolist() == [[7.0, 7.0, 7.0, 1.0]]


@own_memory
def test_the_host_s_tensors_do_not_mix_with_the_gpu_s(gpu):
    host, there = torch.ones(1, 4), torch.ones(1, 4, device=gpu.device)
    assert (there * torch.tensor(2.0) + host.to(there)).tolist() == [[3] * 4]
    assert there.to(gpu.device) is there
    with pytest.raises(RuntimeError, match="same device"):
        there + host
    with pytest.raises(ValueError, match="cpu tensor"):
        rms_norm(there, host[0], 0.0)


@either_memory
def test_a_number_that_is_assigned_in_a_capture_is_replayed(gpu):
    values = torch.zeros(2, device=gpu.device)
    graph, _ = capture(lambda: values.__setitem__(1, 5.0))
    graph.replay()
    assert values.tolist() == [0, 5]


@own_memory
def test_a_number_that_is_scattered_is_a_copy_from_the_host(gpu, stand_in):
    values, places = torch.zeros(2, device=gpu.device), torch.arange(1, device=gpu.device)
    values[values > 0] = values[0] = 5.0
    assert not stand_in.waits
    values[places] = 6.0
    assert len(stand_in.waits) == 1 and values.tolist() == [6, 0]


@pytest.mark.parametrize(("capability", "num_waits"), [((8, 6), 1), ((9, 0), 0)])
def test_torch_s_grouped_matmul_waits_on_most_gpus(capability, num_waits):
    with StandIn(CUDA, holds_values=False, capability=capability).installed() as gpu:
        stack = torch.empty(2, 16, 16, dtype=torch.bfloat16, device=CUDA)
        torch._grouped_mm(stack[0], stack, torch.arange(1, 3, dtype=torch.int32, device=CUDA))
    assert len(gpu.waits) == num_waits


@own_memory
def test_a_copy_to_the_host_arrives_when_it_is_waited_for(gpu):
    values = torch.ones(2, device=gpu.device)
    first, second = gpu.to_host(values), torch.empty(2, pin_memory=True).copy_(values.add_(1), non_blocking=True)
    assert first.wait().tolist() == [1, 1] and second.isnan().all()
    gpu.synchronize()
    assert second.tolist() == [2, 2]


@own_memory
def test_a_pinned_buffer_may_be_rewritten_only_after_a_wait(gpu):
    buffer = torch.ones(2, pin_memory=True)
    buffer.to(gpu.device, non_blocking=True)
    gpu.mark().wait()
    buffer.fill_(2).to(gpu.device, non_blocking=True)
    buffer.fill_(3)
    with pytest.raises(RuntimeError, match="rewritten"):
        gpu.synchronize()


@own_memory
@pytest.mark.parametrize(("runs_ahead", "idle", "idle_if_slow"), [(False, 0.002, 0.006), (True, 0.0, 0.001)])
def test_the_gpu_waits_for_the_host_only_when_its_queue_is_empty(gpu, stand_in, runs_ahead, idle, idle_if_slow):
    host_time = [0.0]
    stand_in.use_clock(lambda: host_time[0])
    torch.cuda._sleep(5_000_000)
    mark = gpu.mark()
    if runs_ahead:
        torch.cuda._sleep(5_000_000)
    mark.wait()
    host_time[0] += 0.002
    torch.cuda._sleep(5_000_000)
    assert stand_in.timeline.now == pytest.approx(0.007, abs=2e-4)
    assert gpu_waits([stand_in.timeline.calls]) == [pytest.approx(idle, abs=2e-4)]
    assert gpu_waits([stand_in.timeline.calls], slowdown=3) == [pytest.approx(idle_if_slow, abs=4e-4)]
