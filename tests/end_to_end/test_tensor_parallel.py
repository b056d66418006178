"""A pipeline of two real workers, the first of which shards its stage."""

import psutil
import pytest
import torch

from tests.support.cluster import running, wait_for
from tests.support.models import Oracle
from tests.support.scores import NEW_TOKENS, PROMPTS, greedy_sequences, worst_error

REQUEST = {"prompt": PROMPTS, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
SCORED = {"echo": True, "logprobs": 5}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_sharded_worker_serves_outlives_its_shard_and_takes_its_shard_processes_with_it(cluster, tiny_model, device):
    if device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    cluster.start_coordinator()
    flags = ["--cache-tokens", 4096, "--device"]
    worker = cluster.start_worker(tiny_model, 2, "--layers", "0:3", "--tensor-parallel", 2, *flags, device)
    cluster.ready([worker, cluster.start_worker(tiny_model, 2, *flags, device.replace("0", "1"))])
    oracle = Oracle(tiny_model)
    sequences = greedy_sequences(oracle)
    assert worst_error(cluster.complete(**REQUEST, **SCORED)["choices"], oracle, sequences) < 3e-4

    (fork_server,) = psutil.Process(worker.process.pid).children()
    (shard,) = fork_server.children()
    shard.suspend()  # so that the job cannot end before the shard does
    job = cluster.submit(**REQUEST, **SCORED)
    wait_for(lambda: cluster.job(job)["status"] == "running", "the job to start")
    shard.kill()
    assert worst_error(cluster.result(job)["choices"], oracle, sequences) < 3e-4
    assert not any("Restarting" in line for line in worker.lines)

    (shard,) = fork_server.children()
    worker.process.kill()
    wait_for(lambda: not running([fork_server, shard]), "the shard processes to end")


def test_a_worker_whose_heads_cannot_be_shared_out_says_so_and_exits(cluster, tiny_model):
    worker = cluster.start_coordinator().start_worker(tiny_model, 1, "--tensor-parallel", 3)
    assert "3 does not divide its 4 attention heads. --tensor-parallel can be: 1, 2." in worker.says("Error: ")
    assert worker.exit_code() == 1
