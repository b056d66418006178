"""`towline serve` with forks for children. In tests/access/test_keys.py it starts them from nothing."""

import signal
import socket

import pytest
import requests

from tests.support.cluster import wait_for
from tests.support.models import save_tiny_model
from tests.support.warm_children import borrow


@pytest.fixture
def start_serve(warm_children, cluster):
    def start(model, *flags, port=cluster.port):
        flags = ["--port", port, "--state", cluster.state, "--device", "cpu", "--threads", 1, *flags]
        return cluster.start_command("serve", model, *flags, env=warm_children.env, before=borrow)

    return start


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_serve_says_when_it_is_ready_and_leaves_no_process_behind(start_serve, warm_children, tiny_model, number):
    serve = start_serve(tiny_model, "--stages", 2)
    url = serve.says("Towline is ready at ").split()[4].rstrip(",")
    reply = requests.post(f"{url}/v1/completions", json={"model": str(tiny_model), "prompt": "Hi"}, timeout=60)
    assert reply.json()["usage"]["completion_tokens"] > 0
    assert [fork.arguments[0] for fork in warm_children.running()] == ["coordinator", "worker", "worker"]

    serve.process.send_signal(number)
    assert serve.exit_code() == (0 if number == signal.SIGINT else -number)
    if number == signal.SIGKILL:
        wait_for(lambda: not warm_children.running(), "the orphans to stop")
    assert not warm_children.running()


def test_serve_shows_why_a_worker_died_at_start_up(start_serve, warm_children, tmp_path):
    serve = start_serve(save_tiny_model(tmp_path / "model", "bloom"), port=0)
    assert serve.exit_code() == 1
    assert "bloom" in serve.says("Error: worker 0 exited").lower()
    assert (len(warm_children.forks), warm_children.running()) == (2, [])


def test_serve_names_a_taken_port(start_serve, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        serve = start_serve(tiny_model, port=port)
        assert serve.exit_code() == 1
        assert serve.says(f"Port {port} is taken")
