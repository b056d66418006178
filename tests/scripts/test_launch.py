"""`towline launch` on its own machine, and what it refuses before it starts anything."""

import re
import signal
import sys
from contextlib import ExitStack
from inspect import signature
from itertools import count
from types import SimpleNamespace

import pytest

from tests.scripts.launching import KEY, launch
from tests.support.warm_children import borrow
from towline.scripts.commands.coordinator import coordinator
from towline.scripts.commands.launch import launch as launch_command
from towline.scripts.console import CommandError
from towline.scripts.launchers import startup
from towline.scripts.launchers.ray_cluster import open_actors


def test_workers_join_a_coordinator_that_runs_and_leave_it_running(cluster, warm_children, tiny_model):
    secrets = {"TOWLINE_API_KEY": KEY, "TOWLINE_JOIN_TOKEN": "token"}
    cluster.headers["Authorization"] = f"Bearer {KEY}"
    cluster.start_coordinator(env=secrets)
    options = ["--coordinator", cluster.url, "--model", tiny_model, "--device", "cpu", "--stages", 2, "--workers", 3]

    assert "API key" in launch(cluster, warm_children, *options, own_coordinator=False).error()
    assert not warm_children.forks

    run = launch(cluster, warm_children, *options, env=secrets, own_coordinator=False).ready()
    view = cluster.view()
    assert sorted(worker["state"] for worker in view["workers"]) == ["ready", "ready", "spare"]
    assert view["jobs"]["finished"] == 1
    assert [worker.env["TOWLINE_API_KEY"] for worker in run.workers()] == [""] * 3
    run.process.process.send_signal(signal.SIGTERM)
    assert run.process.exit_code() == 0
    assert not warm_children.running()
    assert cluster.get("/health").ok


def test_workers_with_no_model_wait_for_a_request(cluster, warm_children):
    cluster.start_coordinator()
    options = ["--coordinator", cluster.url, "--device", "cpu", "--allow-model", "/models/*"]
    run = launch(cluster, warm_children, *options, own_coordinator=False).ready()
    run.process.says("towline models add")
    assert [(worker["state"], worker["models"]) for worker in cluster.view()["workers"]] == [("spare", [])]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--stagse", 2], "No such option"),
        (["--", "--dtype", "float8"], "--dtype"),
        (["--", "--coordinator", "127.0.0.1:1"], "before the `--`"),
        (["--id", "one"], "--id differs between workers"),
        (["--env", "NAME=value"], "--env takes only a name"),
        (["--env", "TEST_NEVER_SET"], "TEST_NEVER_SET, which is not set"),
        (["--workers", 2, "--stages", 3], "--stages 3 needs as many workers, and this launch has 2"),
        (["--model", "n", "--served-name", "one"], "--served-name has 1 value for 2 models"),
        (["--layers", "2:1"], "'2:1' is no range"),
        (["--ssh", "ssh -p 2222"], "--ssh is for the hosts of a hostfile"),
        (["--hostfile", "hosts", "--ray"], "Leave out --ray"),
        (["--hostfile", "no-such-file"], "Cannot read no-such-file"),
        (["--coordinator", "127.0.0.1:1"], "--port is for a coordinator that launch starts"),
    ],
)
def test_a_usage_error_is_reported_before_anything_starts(cluster, warm_children, options, complaint):
    process = launch(cluster, warm_children, "--model", "m", *options).process
    assert complaint in process.says("Error: ")
    assert process.exit_code() in (1, 2)
    assert not warm_children.forks


def stop_the_clock():
    """After SIGUSR1, each reading of it is a minute later."""
    borrow()
    startup.time = clock = SimpleNamespace(monotonic=lambda: 0)
    signal.signal(signal.SIGUSR1, lambda *_: setattr(clock, "monotonic", count(0, 60).__next__))


def test_workers_that_can_form_no_pipeline_end_the_launch_with_what_they_lack(cluster, warm_children, tiny_model):
    options = ["--model", tiny_model, "--device", "cpu", "--threads", 1, "--max-memory", "250kB"]
    run = launch(cluster, warm_children, *options, before=stop_the_clock)
    run.process.says("more memory")
    run.process.process.send_signal(signal.SIGUSR1)
    assert re.match("Error: The workers cannot form a pipeline. They are waiting for .*memory", run.error())
    assert not warm_children.running()


def test_a_ray_address_that_would_start_a_cluster_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setitem(sys.modules, "ray", None)  # so that no Ray can start, even if this test fails
    with ExitStack() as held, pytest.raises(CommandError, match="RAY_ADDRESS must be"):
        open_actors(startup.read_worker_spec(["--model", "m"], []), None, 1, held)


def test_launch_has_every_option_of_the_coordinator():
    assert signature(coordinator).parameters.keys() <= signature(launch_command).parameters.keys()


def test_workers_on_one_host_get_their_own_ports_and_share_its_cores():
    spec = startup.read_worker_spec(["--model", "m", "--port", "7000"], [])
    assert [spec.arguments_for(n, 4)[-2:] for n in (0, 1)] == [[f"--port={7000 + n}", "--threads=4"] for n in (0, 1)]
    spec = startup.read_worker_spec(["--model", "m", "--threads", "2"], [])
    assert spec.arguments_for(1, 4) == spec.arguments
