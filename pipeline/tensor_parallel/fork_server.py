"""The fork server that a worker's other processes come from, which spares each the seconds that importing torch takes.

It kills them when its connection to the worker closes, which happens however the worker ends or restarts.
"""

import gc
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn


class ForkServer:
    """The worker's end of the connection. Any thread may use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()

    @property
    def alive(self) -> bool:
        with self._lock:
            return not self._connection.poll()  # it sends nothing unasked

    def fork(self) -> "ForkedProcess":
        ours, theirs = Pipe()
        with self._lock, theirs:
            self._connection.send(None)
            send_handle(self._connection, theirs.fileno(), 0)
            return ForkedProcess(self._connection.recv(), ours, self)

    def kill(self, pid: int) -> int | None:
        """Kills a process, waits until its memory is free, and returns its exit code."""
        with self._lock, suppress(EOFError, OSError):
            self._connection.send(pid)
            return int(self._connection.recv())
        return None


@dataclass(frozen=True)
class ForkedProcess:
    pid: int
    connection: Connection
    server: ForkServer

    def kill(self) -> int | None:
        return self.server.kill(self.pid)


_current: ForkServer | None = None
_starting = threading.Lock()


def start_fork_server() -> None:
    """One that has the imports done. Only for a process that has yet to start torch's threads, and never uses CUDA."""
    global _current
    ours, theirs = Pipe()
    if not os.fork():
        gc.freeze()  # or garbage that owned one of these descriptors might close its number again
        os.closerange(3, theirs.fileno())
        os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        serve(theirs, warm=True)
    theirs.close()
    _current = ForkServer(ours)


def start_process(main: Callable[[Connection], None]) -> ForkedProcess:
    """The process calls `main`, a module's own function, with its end of the connection."""
    global _current
    with _starting:
        if _current is None or not _current.alive:
            _current = _spawn()
        process = _current.fork()
    process.connection.send(main)
    return process


def _spawn() -> ForkServer:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    return ForkServer(ours)


def serve(connection: Connection, warm: bool) -> NoReturn:
    """Unless `warm`, processes do their own imports: an import may start CUDA, which no later fork could use."""
    pids: set[int] = set()
    try:
        # These reach a worker's whole process group, and a worker that drains needs its shards to the last.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if warm:
            import torch._dynamo  # noqa: F401  # the meta device imports it on first use, which takes seconds

            from . import shard  # noqa: F401
        gc.freeze()
        while True:
            if (pid := connection.recv()) is not None:
                pids.remove(pid)  # its number is its own until it has been waited for
                os.kill(pid, signal.SIGKILL)
                connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            with Connection(recv_handle(connection)) as own:
                if not (pid := os.fork()):
                    pids.clear()
                    connection.close()
                    own.recv()(own)
                    break
            pids.add(pid)
            connection.send(pid)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:  # a fork must not return into its parent's code
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        os._exit(0)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), warm=False)
