"""Workers and coordinators that come and go."""

import ctypes
import os
import signal
from contextlib import closing
from functools import partial

import requests
from safetensors.torch import load_file, save_file

from tests.support.cluster import wait_for
from tests.support.hub import REPOSITORY, Hub, use_hub
from tests.support.models import save_tiny_model
from tests.support.replies import texts
from tests.support.traps import Trap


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
    one, other = sorted(cluster.view()["workers"], key=lambda worker: worker["rank"])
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
    cluster.coordinator.kill()

    cluster.start(tiny_model, 1, "--served-name", "tiny")
    assert cluster.result(unnamed)["model"] == "tiny"
    assert cluster.result(chat)["object"] == "chat.completion"
    assert "999999" in cluster.job(bad, wait=60)["error"]["message"]
    assert cluster.job(cancelled)["status"] == "cancelled"


def test_every_rank_stops_cleanly_when_told_to_and_a_running_job_waits_for_the_next_worker(cluster, tiny_model):
    cluster.start_coordinator()
    trap = Trap(cluster.state / "trap")
    ranks = cluster.start_pipeline(tiny_model, 3, before=trap.install)
    body = {"prompt": [5, 6, 7], "max_tokens": 40, "seed": 1, "ignore_eos": True}
    expected = texts(cluster.complete(**body))
    trap.hold(20)
    job = cluster.submit(**body)
    trap.wait_until_sprung()
    cluster.post("/cluster/stop")
    assert [worker.exit_code() for worker in ranks] == [0, 0, 0]
    assert (cluster.view()["workers"], cluster.job(job)["status"]) == ([], "submitted")

    cluster.start_worker(tiny_model, 1)
    assert texts(cluster.result(job)) == expected
    cluster.coordinator.process.send_signal(signal.SIGINT)
    assert cluster.coordinator.exit_code() == 0
    assert not [line for each in [*cluster.workers, cluster.coordinator] for line in each.lines if "Traceback" in line]


def test_a_worker_that_leaves_and_rejoins_at_once_leaves_no_ghost(cluster, tiny_model):
    cluster.start_coordinator("--silence-timeout", 600)  # so that time alone removes nobody
    (worker,) = cluster.start_pipeline(tiny_model, 1, "--id", "same")
    for way in (signal.SIGINT, signal.SIGSTOP):  # with a farewell, and without
        worker.process.send_signal(way)
        old, worker = worker, cluster.start_worker(tiny_model, 1, "--id", "same")
        cluster.ready([worker])
        assert cluster.complete(prompt="Hello", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2

    old.process.send_signal(signal.SIGCONT)
    assert old.exit_code() == 1
    assert "--id" in old.says("Another worker has since joined as same")
    view = cluster.view()
    assert [(each["id"], each["pid"], each["state"]) for each in view["workers"]] == [
        ("same", worker.process.pid, "ready")
    ]
    assert [pipeline["workers"] for pipeline in view["pipelines"]] == [["same"]]


def test_a_second_worker_with_the_same_id_is_refused_and_the_first_serves_on(cluster, tiny_model):
    cluster.start_coordinator("--silence-timeout", 600)
    flags = ["--id", f"twin-{cluster.port}"]
    (first,) = cluster.start_pipeline(tiny_model, 1, *flags)
    second = cluster.start_worker(tiny_model, 1, *flags)
    assert f"pid {first.process.pid}" in second.says("Give this one another --id")
    assert second.exit_code() == 1
    view = cluster.view()
    assert [(each["pid"], each["state"], each["epoch"]) for each in view["workers"]] == [
        (first.process.pid, "ready", 1)
    ]
    assert "was refused" in view["incidents"][-1]["message"]

    # No poll is cut off here, so only the lock shows that the first has gone.
    cluster.coordinator.kill()
    first.kill()
    cluster.start_coordinator("--silence-timeout", 600)
    (third,) = cluster.start_pipeline(tiny_model, 1, *flags)
    assert not [line for line in third.lines if "already called" in line]
    assert [each["message"].rpartition(" was ")[2] for each in cluster.view()["incidents"]] == ["refused", "restarted"]


def _hold_the_gil_while_measuring():
    from towline.worker import opening

    describe = opening.load_metadata

    def slowly(*arguments, **options):
        wait_for(lambda: requests.get(os.environ["CLUSTER_URL"], timeout=60).json()["workers"], "itself to join")
        ctypes.PyDLL(None).sleep(5)  # as reading a tokenizer does on a loaded host
        return describe(*arguments, **options)

    opening.load_metadata = slowly


def test_a_worker_that_cannot_poll_while_it_measures_is_not_lost(cluster, tiny_model):
    cluster.start_coordinator("--silence-timeout", 3)
    env = {"CLUSTER_URL": f"{cluster.url}/cluster"}
    cluster.start_worker(tiny_model, 2, before=_hold_the_gil_while_measuring, env=env).says("Waiting for 1 more worker")
    assert cluster.view()["incidents"] == []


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


def test_a_worker_that_fails_while_downloading_goes_and_its_cause_shows(cluster, tiny_model, tmp_path):
    with closing(Hub()) as hub:
        hub.publish(tiny_model)
        cluster.start_coordinator("--replicas", 1)
        homes = [partial(use_hub, hub.url, tmp_path / name) for name in ("one", "other")]
        workers = [cluster.start_worker(REPOSITORY, 1, before=home) for home in homes]
        serving, spare = cluster.ready(workers, spares=1)
        hub.refused.add("model.safetensors")
        serving.process.send_signal(signal.SIGINT)
        assert spare.exit_code() == 1
    spare.says("downloading")
    view = cluster.view()
    assert (view["workers"], view["pipelines"]) == ([], [])
    cause = f"failed: Cannot download model.safetensors of {REPOSITORY} (HTTP 403"
    assert any(cause in incident["message"] for incident in view["incidents"])


def test_a_taken_port_or_state_folder_is_named(cluster, tmp_path):
    cluster.start_coordinator()
    same_port = cluster.start_command("coordinator", "--port", cluster.port, "--state", tmp_path / "other")
    same_state = cluster.start_command("coordinator", "--port", 0, "--state", cluster.state)
    assert (same_port.exit_code(), same_state.exit_code()) == (1, 1)
    assert "--port" in same_port.says(f"Port {cluster.port} is taken")
    assert "--state" in same_state.says("Another coordinator")
