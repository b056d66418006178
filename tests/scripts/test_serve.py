import signal
import socket
from contextlib import contextmanager, suppress

import psutil
import pytest
import requests

from tests.support.cluster import Process, wait_for
from tests.support.models import save_tiny_model
from towline.scripts.children import stop_all


@contextmanager
def serving(model, state, *flags):
    serve = Process("serve", model, "--port", 0, "--state", state, "--device", "cpu", *flags)
    try:
        yield serve
    finally:
        stop_all([serve])


def running(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_running(process)]


@pytest.mark.parametrize(("number", "stages"), [(signal.SIGINT, 2), (signal.SIGKILL, 1)])
def test_serve_says_when_it_is_ready_and_leaves_no_process_behind(tiny_model, tmp_path, number, stages):
    with serving(tiny_model, tmp_path, "--stages", stages) as serve:
        url = serve.says("Towline is ready at ").split()[4].rstrip(",")
        reply = requests.post(f"{url}/v1/completions", json={"model": str(tiny_model), "prompt": "Hi"}, timeout=60)
        assert reply.json()["usage"]["completion_tokens"] > 0
        children = psutil.Process(serve.process.pid).children(recursive=True)
        assert len(children) == 1 + stages
        serve.process.send_signal(number)
        assert serve.exit_code() == (0 if number == signal.SIGINT else -number)
        if number == signal.SIGKILL:
            wait_for(lambda: not running(children), "the orphans to stop")
        assert not running(children)


def test_serve_shows_why_a_worker_died_at_start_up(tmp_path):
    with serving(save_tiny_model(tmp_path / "model", "bloom"), tmp_path / "state") as serve:
        serve.says("Coordinator at")
        children = psutil.Process(serve.process.pid).children()
        assert serve.exit_code() == 1
        assert "bloom" in serve.says("Error: worker 0 exited").lower()
        assert not running(children)


def test_serve_names_a_taken_port(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with serving(tiny_model, tmp_path, "--port", port) as serve:
            assert serve.exit_code() == 1
            assert serve.says(f"Port {port} is taken")
