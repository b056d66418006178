"""Real workers that are given nothing but an invite, to a coordinator that speaks TLS and made its own secrets."""

import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.cluster import Cluster, free_port, wait_for
from tests.support.traps import Trap
from towline.comm.invite import parse_invite
from towline.comm.local import connect
from towline.comm.tls import make_certificate, make_key

BODY = {"prompt": [5, 6, 7], "max_tokens": 12, "temperature": 0, "ignore_eos": True}


class Head:
    def __init__(self, cluster, folder, model):
        self.cluster, self._folder, self._model = cluster, folder, model
        (pem := folder / "both.pem").write_bytes(make_certificate(key := make_key(), ["localhost"]) + key)
        self._flags = "--port", cluster.port, "--state", cluster.state, "--tls-cert", pem, "--public-url", "127.0.0.1"
        self.start()

    def start(self):
        self.process = self.cluster.start_command("coordinator", *self._flags, "--silence-timeout", 120)
        self.process.says("To add a worker")

    def call(self, method, path, body=None):
        return connect(state=self.cluster.state).call(method, path, json=body, timeout=120).json()

    def start_worker(self, id, invite, **how):
        env = {"TOWLINE_INVITE": invite, "TOWLINE_STATE": str(self._folder / id)}
        flags = "--model", self._model, "--stages", 2, "--threads", 1, "--device", "cpu", "--id", id
        return self.cluster.start_command("worker", *flags, env=env, **how)

    def pipeline(self):
        return next((each for each in self.call("GET", "/cluster")["pipelines"] if each["state"] == "ready"), None)


@pytest.fixture(scope="module")
def head(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("invited")
    with Cluster(folder / "state") as cluster:
        yield Head(cluster, folder, tiny_model)


def test_a_job_outlives_a_restart_of_the_coordinator_and_the_revocation_of_one_of_its_workers(head, tmp_path):
    kept, lost = (head.call("POST", "/invites", {}) for _ in range(2))
    trap = Trap(tmp_path / "trap")
    workers = head.start_worker("kept", kept["invite"]), head.start_worker("lost", lost["invite"], before=trap.install)
    assert len(wait_for(head.pipeline, pause=0.1)["workers"]) == 2
    calm = head.call("POST", "/v1/completions", BODY)["choices"]

    trap.hold(8)
    job = head.call("POST", "/jobs", BODY)["id"]
    trap.wait_until_sprung()
    head.process.kill()
    head.start()
    assert head.call("DELETE", f"/invites/{lost['id']}")["workers"] == ["lost"]
    assert workers[1].exit_code() == 1
    workers[1].says(f"Error: Invite {lost['id']} was revoked")
    assert head.call("GET", f"/jobs/{job}?wait=100")["result"]["choices"] == calm
    assert head.pipeline()["workers"] == ["kept"]
    said = "\n".join(line for each in (head.process, *workers) for line in each.lines)
    for made in (kept, lost):
        assert made["invite"][16:48] not in said and parse_invite(made["invite"], "It").token.hex() not in said


def test_a_refused_worker_exits_before_it_imports_the_engine(head, tmp_path):
    invite = head.call("POST", "/invites", {"expires_in": 1e-6})
    command = [sys.executable, "-X", "importtime", "-m", "towline.scripts", "worker", "--state", tmp_path]
    done = subprocess.run([*command, "--invite-file", "-"], input=invite["invite"], text=True, capture_output=True)
    assert done.returncode == 1 and f"Error: Invite {invite['id']} has expired" in done.stderr
    assert "towline.comm.invite" in done.stderr and "torch" not in done.stderr


def test_a_coordinator_with_another_key_is_sent_nothing(head, tmp_path):
    (pem := tmp_path / "both.pem").write_bytes(make_certificate(key := make_key(), ["127.0.0.1"]) + key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)

    def receive():
        with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            try:
                return connection.recv(1)
            except OSError:
                return b""

    invite, port = parse_invite(head.call("POST", "/invites", {})["invite"], "It"), free_port()
    with socket.create_server(("127.0.0.1", port)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        received = pool.submit(receive)
        worker = head.start_worker("misled", replace(invite, url=f"https://127.0.0.1:{port}").encode())
        worker.says("has another key than the one pinned")
        assert (worker.exit_code(), received.result()) == (1, b"")
