"""Forks for a `Child` in another process, such as one behind sshd or in a Ray actor, which saves a worker 15 seconds.

That process calls `borrow` with the server's `env` set, or is `python -m tests.support.warm_children ARGUMENTS`.
Its children are real, with their own pids, output and lifelines. Only their parent differs.
"""

import json
import os
import select
import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import suppress

from tests.support import forking
from towline.scripts.processes.children import Child


class WarmChildren(socketserver.ThreadingUnixStreamServer):
    """Use as a context manager. Each fork gets `env` too, and ends with this server."""

    def __init__(self, env=None):
        self._folder = tempfile.TemporaryDirectory()  # pytest's own are too long for a socket
        self._extra = env or {}
        self.forks = []
        self.env = {"TEST_WARM_CHILDREN": f"{self._folder.name}/socket"}
        super().__init__(self.env["TEST_WARM_CHILDREN"], None)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        for fork in self.running():
            fork.kill()
        self.server_close()
        self._folder.cleanup()

    def running(self):
        return [fork for fork in self.forks if not fork.ended]

    def finish_request(self, caller, _):
        with caller.makefile() as lines:
            parent, arguments, env = json.loads(lines.readline())
        fork = forking.Fork(arguments, env | self._extra)
        fork.parent, fork.arguments, fork.env, fork.ended = parent, arguments, env, False
        self.forks.append(fork)
        with fork.stdin, fork.stdout, suppress(BrokenPipeError):
            socket.send_fds(caller, [b"%10d" % fork.pid], [fork.stdin.fileno(), fork.stdout.fileno()])
        fork.wait()
        fork.ended = True
        with suppress(BrokenPipeError):
            caller.sendall(b"%d" % fork.returncode)


class _Borrowed:
    """As much of `subprocess.Popen` as a `Child` uses."""

    def __init__(self, arguments, env):
        self.returncode = None
        self._server = socket.socket(socket.AF_UNIX)
        self._server.connect(os.environ["TEST_WARM_CHILDREN"])
        self._server.sendall(json.dumps([os.getpid(), arguments, env]).encode() + b"\n")
        pid, (input, output), *_ = socket.recv_fds(self._server, 10, 2)
        self.pid, self.stdin, self.stdout = int(pid), os.fdopen(input, "w"), os.fdopen(output, errors="replace")

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._server], [], [], timeout)[0]:
            self.returncode = int(self._server.recv(10))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("towline", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(9)


def borrow():
    Child._spawn = lambda _, arguments, env: _Borrowed(arguments, env)


if __name__ == "__main__":
    from towline.scripts.main import main

    borrow()
    main()
