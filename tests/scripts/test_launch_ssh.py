"""`towline launch --hostfile`, through a real sshd."""

import getpass
import os
import re
import shlex
import signal
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest
import requests

from tests.scripts.launching import KEY, launch
from tests.support.cluster import running, wait_for
from tests.support.network import Network
from tests.support.sshd import Sshd
from tests.support.warm_children import WarmChildren
from towline.scripts.launchers.ssh import Host, open_hosts

AWKWARD = 'it\'s $(echo a) `name`; "é" *'


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("ssh")) as sshd:
        yield sshd


@pytest.fixture
def over_ssh(tmp_path):
    def options(sshd, hosts, warm_children=None, python=("-m", "tests.support.warm_children")):
        """With a `warm_children`, the hosts' workers come from it."""
        (tmp_path / "hosts").write_text(hosts)
        found = ["--hostfile", tmp_path / "hosts", "--ssh", sshd.ssh, "--device", "cpu"]
        if warm_children:
            command = ["env", *map("=".join, warm_children.env.items()), sys.executable, *python]
            found += ["--remote-command", shlex.join(command)]
        return found

    return options


def test_secrets_stay_off_command_lines_and_a_killed_launcher_leaves_nothing(
    cluster, warm_children, sshd, over_ssh, tiny_model, tmp_path
):
    """The host finds `towline` by itself and starts its worker from nothing, as for a user."""
    options = [*over_ssh(sshd, "alpha"), "--model", os.path.relpath(tiny_model), "--served-name", AWKWARD]
    options += ["--model", tiny_model, "--served-name", "second", "--swap-wait", 1]
    env = {"TOWLINE_API_KEY": KEY, "HF_TOKEN": "the-hub-token", "TOWLINE_CACHE_TOKENS": "640", "UNASKED": "1"}
    run = launch(cluster, warm_children, *options, "--env", "HF_TOKEN", env=env).ready()
    assert run.process.says("Towline is ready").endswith(f"serving {AWKWARD}, second")
    assert run.text(AWKWARD) == run.text("second") != ""
    view = run.call("/cluster")
    assert view["pipelines"][0]["cache_tokens"] == 640
    assert requests.post(f"{run.url}/workers/join", timeout=60).status_code == 401

    worker = psutil.Process(view["workers"][0]["pid"])
    variables = worker.environ()
    assert variables["HF_TOKEN"] == "the-hub-token"
    assert KEY not in variables.values() and "UNASKED" not in variables
    started = [*sshd.sessions(), *psutil.Process(run.process.process.pid).children(recursive=True)]
    assert worker in started
    shown = repr([process.cmdline() for process in started] + [warm_children.forks[0].arguments, run.process.lines])
    assert not [secret for secret in (KEY, "the-hub-token", variables["TOWLINE_JOIN_TOKEN"]) if secret in shown]

    run.process.process.kill()
    run.leaves_nothing()
    wait_for(lambda: not running(started), "ssh and the host's processes to end")


def test_lost_workers_are_reported_with_their_hosts_while_the_rest_serve(
    cluster, warm_children, sshd, over_ssh, tiny_model
):
    hosts = over_ssh(sshd, f"alpha slots=2\n{getpass.getuser()}@beta slots=1\n", warm_children)
    run = launch(cluster, warm_children, *hosts, "--model", tiny_model, "--", "--stages", 3, "--threads", 1).ready()
    assert [worker["state"] for worker in run.call("/cluster")["workers"]] == ["ready"] * 3
    text = run.text(tiny_model)

    to_beta = next(ssh for ssh in psutil.Process(run.process.process.pid).children() if "@beta" in str(ssh.cmdline()))
    to_beta.kill()
    assert "@beta was lost" in run.process.says("The SSH connection ended")
    wait_for(lambda: len(warm_children.running()) == 3, "beta's worker to stop")
    os.kill(next(worker.pid for worker in run.workers() if not worker.ended), signal.SIGKILL)
    crash = run.process.says("on alpha was killed by SIGKILL")
    assert run.text(tiny_model) == text
    lines = run.process.lines
    heading, last_line = wait_for(lambda: len(found := lines[lines.index(crash) + 1 :]) > 1 and found)[:2]
    assert heading == "Its last lines:"
    assert f"[{crash.split(' was ')[0]}] {last_line.strip()}" in lines

    run.process.process.send_signal(signal.SIGINT)
    assert run.process.exit_code() == 0
    assert not warm_children.running()


def test_a_worker_that_dies_at_the_start_ends_the_launch(cluster, warm_children, sshd, over_ssh, tmp_path):
    (tmp_path / "empty").mkdir()
    run = launch(cluster, warm_children, *over_ssh(sshd, "alpha slots=2", warm_children), "--model", tmp_path / "empty")
    assert "on alpha exited with code 1: " in run.error()
    assert "config.json" in run.error()
    assert not warm_children.running()


def test_every_host_that_cannot_be_used_is_named_before_anything_starts(cluster, warm_children, sshd, over_ssh):
    options = [*over_ssh(sshd, "alpha\n# away\ngone slots=2\n"), "--remote-command", "/no/such/towline"]
    alpha, gone = launch(cluster, warm_children, *options, "--model", "m").error().splitlines()
    assert all(part in alpha for part in ("alpha", "line 1", "/no/such/towline", "--remote-command"))
    assert all(part in gone for part in ("gone", "line 3", "Connection refused", "`ssh gone`"))
    assert not warm_children.forks


def test_another_machine_gets_the_pin_and_the_token_unseen_and_stops_when_cut_off(
    cluster, over_ssh, tiny_model, tmp_path
):
    # The host's limit on silence is cut short on SIGUSR1, so that nothing else is timed.
    short_timeout = (
        "import runpy, signal; signal.signal(signal.SIGUSR1, lambda *_: signal.alarm(0) and signal.alarm(1));"
        "runpy.run_module('tests.support.warm_children', run_name='__main__')"
    )
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        here, there = network.add_host(), network.add_host()
        near, far = (stack.enter_context(WarmChildren(host.env)) for host in (here, there))
        with there.inside():
            sshd = stack.enter_context(Sshd(tmp_path, there.address))
        options = [*over_ssh(sshd, "beta", far, ("-c", short_timeout)), "--model", tiny_model]

        run = launch(cluster, near, *options, env=here.env).ready()
        (worker,) = far.forks
        assert re.fullmatch(rf"https://{here.address}:\d+#sha256=\w{{64}}", worker.env["TOWLINE_COORDINATOR"])
        assert len(token := worker.env["TOWLINE_JOIN_TOKEN"]) == 64
        assert not re.search(f"{token}|sha256", repr(worker.arguments))
        assert (cluster.state / "operator-key").read_text().strip() not in repr([worker.env, run.process.lines])
        agent = next(each for each in running(sshd.sessions()) if each.cmdline()[-1:] == ["attend"])
        network.cut(there)

        def stopped():
            with suppress(psutil.NoSuchProcess):
                agent.send_signal(signal.SIGUSR1)
            return not far.running()

        wait_for(stopped, "the host to stop its worker", pause=1.5)
        for ssh in psutil.Process(run.process.process.pid).children():
            ssh.kill()  # as it would end by itself, after a minute
        assert "worker 0 on beta was lost" in run.error()


@pytest.mark.parametrize(
    "settings",
    [
        "RemoteCommand tmux new-session -A\nRequestTTY force\nIgnoreUnknown UseKeychain\nUseKeychain yes",
        "SessionType none\nForkAfterAuthentication yes\nStdinNull yes",
    ],
    ids=["for logins", "for tunnels"],
)
def test_what_the_ssh_config_sets_for_other_uses_does_not_break_a_launch(sshd, tmp_path, settings):
    own = shlex.split(sshd.ssh)[2]
    (tmp_path / "config").write_text(f"{settings}\nInclude {own}\n")
    with ExitStack() as stack:
        ssh = sshd.ssh.replace(own, str(tmp_path / "config"))
        (node,) = open_hosts([Host("alpha", 1, "hosts, line 1")], ssh, None, stack)
        wait_for(lambda: node.about or node.failure, "the host to answer")
        assert node.failure is None
