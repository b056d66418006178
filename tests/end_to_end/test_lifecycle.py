"""Workers and coordinators that come and go."""

import signal

from safetensors.torch import load_file, save_file

from tests.support.cluster import Process, wait_for
from tests.support.models import save_tiny_model

LONG = {"prompt": "Once upon a time", "max_tokens": 200, "n": 2, "seed": 1, "ignore_eos": True}


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def start_long_job(cluster):
    job = cluster.submit(**LONG)
    wait_for(lambda: cluster.job(job)["progress"]["completion_tokens"] > 10, "the job to be under way")
    return job


def test_things_can_start_in_any_order(cluster, tiny_model):
    first = cluster.start_worker(tiny_model, 2)
    first.says("No answer from the coordinator")
    cluster.start_coordinator()
    first.says("Waiting for 1 more worker")
    job = cluster.submit(prompt="Hello", max_tokens=3, ignore_eos=True)
    (waiting,) = cluster.view()["workers"]
    assert (waiting["state"], waiting["rank"], waiting["pid"]) == ("spare", None, first.process.pid)
    assert "1 more worker" in waiting["detail"]
    assert "1 more worker" in cluster.job(job)["waiting_for"]

    cluster.start_worker(tiny_model, 2)
    assert cluster.result(job)["usage"]["completion_tokens"] == 3
    one, other = cluster.view()["workers"]
    assert (one["rank"], other["rank"], one["layers"][0], other["layers"][1]) == (0, 1, 0, 4)
    assert (one["prime_ip"], one["nccl_port"], one["layers"][1]) == (
        "127.0.0.1",
        other["nccl_port"],
        other["layers"][0],
    )
    assert cluster.get(f"/v1/models/{tiny_model}").json()["max_model_len"] == 512


def test_jobs_stored_before_any_worker_survive_a_kill_and_are_checked_later(cluster, tiny_model):
    cluster.start_coordinator()
    assert cluster.post("/v1/completions", {"model": "tiny", "prompt": "a"}).status_code == 404
    unnamed = cluster.submit(prompt="Hello", max_tokens=2, ignore_eos=True)
    chat = cluster.submit(model="tiny", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    bad = cluster.submit(model="tiny", prompt=[999999])
    cancelled = cluster.submit(model="tiny", prompt="Hello")
    cluster.post(f"/jobs/{cancelled}/cancel")
    cluster.coordinator.process.kill()
    cluster.coordinator.exit_code()

    cluster.start(tiny_model, 1, "--served-name", "tiny")
    assert cluster.result(unnamed)["model"] == "tiny"
    assert cluster.result(chat)["object"] == "chat.completion"
    assert "999999" in cluster.job(bad, wait=60)["error"]["message"]
    assert cluster.job(cancelled)["status"] == "cancelled"


def test_every_rank_stops_cleanly_on_a_signal_and_a_running_job_goes_on_unchanged(cluster, tiny_model):
    cluster.start_coordinator()
    ranks = cluster.start_pipeline(tiny_model, 3)
    expected = texts(cluster.complete(**LONG))
    for rank, number in enumerate([signal.SIGTERM, signal.SIGINT, signal.SIGTERM]):
        job = start_long_job(cluster)
        ranks[rank].process.send_signal(number)
        assert ranks[rank].exit_code() == 0
        assert ranks[rank].process.pid not in [worker["pid"] for worker in cluster.view()["workers"]]
        assert cluster.job(job)["status"] == "submitted"
        ranks[rank] = cluster.start_worker(tiny_model, 3)
        assert texts(cluster.result(job)) == expected
        assert cluster.ready(ranks) == ranks

    start_long_job(cluster)
    cluster.post("/cluster/stop")
    assert [worker.exit_code() for worker in ranks] == [0, 0, 0]
    assert cluster.view()["workers"] == []
    cluster.coordinator.process.send_signal(signal.SIGINT)
    assert cluster.coordinator.exit_code() == 0
    assert not [line for each in [*cluster.workers, cluster.coordinator] for line in each.lines if "Traceback" in line]


def test_a_job_outlives_a_killed_coordinator_and_a_killed_worker(cluster, tiny_model):
    cluster.start_coordinator()
    ranks = cluster.start_pipeline(tiny_model, 2)
    cluster.start_worker(tiny_model, 2).says("Waiting for 1 more worker")
    expected = texts(cluster.complete(**LONG))

    job = start_long_job(cluster)
    cluster.coordinator.process.kill()
    cluster.coordinator.exit_code()
    cluster.start_coordinator()
    assert texts(cluster.result(job)) == expected
    assert cluster.view()["pipelines"][0]["epoch"] == 1

    job = start_long_job(cluster)
    ranks[1].process.kill()
    assert texts(cluster.result(job)) == expected
    assert cluster.view()["pipelines"][0]["epoch"] > 1


def test_a_worker_that_cannot_load_exits_and_its_cause_shows_in_the_cluster(cluster, tmp_path):
    weights = save_tiny_model(tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    del tensors["model.layers.2.mlp.up_proj.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, weights)
    cluster.start_coordinator()
    worker = cluster.start_worker(weights.parent, 1)
    assert worker.exit_code() == 1
    assert "layers.2.mlp.up_proj" in worker.says("Error: ")
    assert any("layers.2.mlp.up_proj" in incident["message"] for incident in cluster.view()["incidents"])


def test_a_taken_port_or_state_folder_is_named(cluster, tmp_path):
    cluster.start_coordinator()
    same_port = Process("coordinator", "--port", cluster.port, "--state", tmp_path / "other")
    same_state = Process("coordinator", "--port", 0, "--state", cluster.state)
    assert (same_port.exit_code(), same_state.exit_code()) == (1, 1)
    assert "--port" in same_port.says(f"Port {cluster.port} is taken")
    assert "--state" in same_state.says("Another coordinator")
