import os
import signal
import socket
import threading
from functools import partial

import psutil

from towline.scripts.processes.children import restart


def restart_on_signal(port):
    """Also holds a socket as native code would, which an exec does not close."""
    os.set_inheritable(socket.create_connection(("127.0.0.1", port)).detach(), True)
    signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=restart).start())


def block_sigint():
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def test_a_restarted_child_keeps_its_secrets_and_lifeline_and_drops_its_sockets(cluster):
    with socket.create_server(("127.0.0.1", 0)) as peer:
        before = partial(restart_on_signal, peer.getsockname()[1])
        child = cluster.start_coordinator(before=before, env={"TOWLINE_API_KEY": "key"}).coordinator
        child.lines.clear()
        child.process.send_signal(signal.SIGUSR1)
        child.says("Coordinator at")
        with peer.accept()[0] as held:
            held.settimeout(60)
            assert held.recv(1) == b""
    assert "towline.scripts" in psutil.Process(child.process.pid).cmdline()
    assert cluster.get("/jobs").status_code == 401
    child.process.stdin.close()
    assert child.exit_code() == 0


def test_a_child_born_with_sigint_blocked_as_under_ray_still_ends_with_its_parent(cluster):
    child = cluster.start_coordinator(before=block_sigint).coordinator
    child.process.stdin.close()
    assert child.exit_code() == 0
