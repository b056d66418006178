"""Commands as forks of a process that has done their imports, which saves a worker 15 seconds and a coordinator two.

A setting that a library reads as it is imported, such as HF_ENDPOINT, does not reach a fork. Start such a command cold.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
from multiprocessing import connection, forkserver
from unittest import mock

BENCHMARK = "TEST_BENCHMARK"  # a variable, with which a forked worker times its profile run in full
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.warm_engine"])

# Every command but the worker comes from a second server, which holds no torch.
_WITHOUT_ENGINE = forkserver.ForkServer()
_WITHOUT_ENGINE.set_forkserver_preload(["towline.coordinator.server", "tests.support.warm_commands"])
# A start polls every other fork, and of two threads that poll one at once, only one gets its exit code.
_STARTING = threading.RLock()


class Fork:
    """As much of `subprocess.Popen` as a `Child` uses. `before` is pickled, and is called ahead of the command."""

    def __init__(self, arguments, env, before=None):
        far_input, self.stdin = CONTEXT.Pipe(duplex=False)
        output, far_output = CONTEXT.Pipe(duplex=False)
        self._process = CONTEXT.Process(target=_run, args=(arguments, env, before, far_input, far_output), daemon=True)
        with far_input, far_output, output, _STARTING:
            server = forkserver if arguments[0] == "worker" else _WITHOUT_ENGINE
            with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
                self._process.start()
            self.stdout = os.fdopen(os.dup(output.fileno()), errors="replace")
        self.pid = self._process.pid

    @property
    def returncode(self):
        with _STARTING:
            return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            connection.wait([self._process.sentinel], timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("towline", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def as_a_fork():
    """A `before` that does nothing. A command that has one is a fork, even in a benchmark."""


def _run(arguments, env, before, input, output):
    from towline.scripts.main import main

    for end, descriptor in ((input, 0), (output, 1), (output, 2)):
        os.dup2(end.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["towline", *arguments]
    sys.orig_argv = [sys.executable, "-P", "-m", "towline.scripts", *arguments]
    if before:
        before()
    main()
