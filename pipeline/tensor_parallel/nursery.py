"""The process that helpers are forked from.

It kills them when its line to the worker closes, as that does however the worker ends or restarts.
"""

import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn


class Nursery:
    """The worker's end of the line. Any thread may use it."""

    def __init__(self, line: Connection) -> None:
        self._line = line
        self._lock = threading.Lock()

    @property
    def alive(self) -> bool:
        with self._lock:
            return not self._line.poll()  # it never speaks first

    def launch(self) -> "Helper":
        ours, theirs = Pipe()
        with self._lock, theirs:
            self._line.send(None)
            send_handle(self._line, theirs.fileno(), 0)
            return Helper(self._line.recv(), ours, self)

    def end(self, pid: int) -> int | None:
        """Kills a helper, waits until its memory is free, and returns its exit code."""
        with self._lock, suppress(EOFError, OSError):
            self._line.send(pid)
            return int(self._line.recv())
        return None


@dataclass(frozen=True)
class Helper:
    pid: int
    line: Connection
    nursery: Nursery


_current: Nursery | None = None


def fork_nursery() -> None:
    """Spares helpers their imports. Only for a process that has yet to start torch's threads, and never uses CUDA."""
    global _current
    ours, theirs = Pipe()
    if not os.fork():
        gc.freeze()  # or garbage that owned one of these descriptors might close its number again
        os.closerange(3, theirs.fileno())
        os.closerange(theirs.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        serve(theirs, warm=True)
    theirs.close()
    _current = Nursery(ours)


def launch_helper() -> Helper:
    global _current
    if _current is None or not _current.alive:
        _current = _spawn()
    return _current.launch()


def _spawn() -> Nursery:
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
        subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    return Nursery(ours)


def serve(line: Connection, warm: bool) -> NoReturn:
    """Unless `warm`, helpers do their own imports: an import may start CUDA, which no later fork could use."""
    helpers: set[int] = set()
    try:
        # These reach a worker's whole process group, and a worker that drains needs its helpers to the last.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if warm:
            from . import helper  # noqa: F401
        gc.freeze()
        while True:
            if (pid := line.recv()) is not None:
                helpers.remove(pid)  # its number is its own until it has been waited for
                os.kill(pid, signal.SIGKILL)
                line.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            with Connection(recv_handle(line)) as own:
                if not (pid := os.fork()):
                    helpers.clear()
                    line.close()
                    from .helper import work

                    work(own)
                    break
            helpers.add(pid)
            line.send(pid)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:  # a fork must not return into its parent's code
        for pid in helpers:
            os.kill(pid, signal.SIGKILL)
        os._exit(0)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), warm=False)
