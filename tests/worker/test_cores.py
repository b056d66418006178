"""How the stages of a pipeline share a machine's cores."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from tests.support.cgroups import invent_cgroups
from tests.support.messages import make_worker
from towline.coordinator.cluster.assignments import assign
from towline.worker import engine
from towline.worker.cores import count_threads, own_cpus


@pytest.fixture
def threads(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def of_the_last(torch_default, bindings, quotas=(), elsewhere=0):
        """Each binding is a cgroup and its cores. The first `elsewhere` are on another machine, at the same address."""
        files = {f"{cgroup}/cpu.max": f"{cores * 1000} 1000" for cgroup, cores in dict(quotas).items()}
        workers = []
        for rank, (cgroup, cores) in enumerate(bindings):
            invent_cgroups(monkeypatch, tmp_path, f"0::/{cgroup}", files, cores=cores)
            cpus = replace(own_cpus(), kernel="another") if rank < elsewhere else own_cpus()
            workers.append(make_worker(str(rank), cpus=cpus))
        assignment = assign("p", 1, workers, [(rank, rank + 1) for rank in range(len(workers))], [], {}, 4.0)[-1]
        return count_threads(torch_default, assignment.members[:-1])

    return of_the_last


def test_stages_on_the_same_cores_divide_them(threads):
    assert threads(12, [("a", range(12))] * 3) == 4
    assert threads(6, [("a", range(12))] * 3) == 2  # two hardware threads to a core
    assert threads(2, [("a", range(2))] * 3) == 1


def test_tasks_that_are_bound_to_their_own_cores_do_not_divide_them_again(threads):
    tasks = [(f"job/task_{task}", range(4 * task, 4 * task + 4)) for task in range(4)]
    assert threads(4, tasks) == 4
    assert threads(64, tasks) == 4  # some builds of torch count the whole machine


def test_tasks_that_are_bound_to_sockets_divide_their_socket(threads):
    assert threads(8, [("job", range(8)), ("job", range(8, 16))] * 2) == 4


def test_a_quota_is_divided_only_among_those_under_it(threads):
    containers = [("pod/a", range(64)), ("pod/b", range(64))]
    assert threads(64, containers[:1], {"pod": 8}) == 8
    assert threads(64, containers, {"pod": 8}) == 4
    assert threads(64, containers, {"pod/a": 2, "pod/b": 6}) == 4  # the pod's quota is still there
    assert threads(64, containers, {"pod": 32}) == 6


def test_another_machine_behind_the_same_address_takes_nothing(threads):
    assert threads(8, [("a", range(8))] * 2, {"a": 8}, elsewhere=1) == 8


def test_a_count_that_ray_or_a_job_script_gave_each_process_is_not_divided_again(threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert threads(4, [("a", range(16))] * 2) == 4
    assert threads(4, [("a", range(16))] * 8) == 2


def bind(cores, log):
    """In a worker: it seems to be bound to `cores`, and notes its counts of threads instead of setting them."""
    os.sched_getaffinity = lambda _: set(cores)
    torch.set_num_threads(1)
    counts = {"get_num_threads": lambda: len(cores), "set_num_threads": lambda count: log.write_text(str(count))}
    engine.torch = mock.Mock(wraps=torch, **counts)


def test_real_workers_learn_from_the_coordinator_which_of_them_share_cores(cluster, tiny_model, tmp_path):
    cluster.start_coordinator("--silence-timeout", 120)
    flags = ["--coordinator", cluster.url, "--model", tiny_model, "--stages", 3, "--device", "cpu"]
    logs = [tmp_path / str(number) for number in range(3)]
    workers = [
        cluster.start_command("worker", *flags, env={"OMP_NUM_THREADS": ""}, before=partial(bind, cores, log))
        for cores, log in zip([range(4), range(4, 8), range(4, 8)], logs, strict=True)
    ]
    cluster.ready(workers, spares=0)
    assert [log.read_text() for log in logs] == ["4", "2", "2"]
