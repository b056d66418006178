"""`towline` commands run as child processes, which never outlive their parent."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Protocol

_LIFELINE = "TOWLINE_LIFELINE"
_GRACE_SECONDS = 10
# -P keeps a `towline` folder in the working directory from standing in for the package.
_COMMAND = [sys.executable, "-P", "-m", "towline.scripts"]
_has_parent = threading.Event()


class Supervised(Protocol):
    """A command that runs here or on another machine."""

    def poll(self) -> int | None:
        """Its exit code, once it has ended."""

    def epitaph(self) -> str:
        """Why it ended, once it has."""

    def interrupt(self) -> None:
        """Tells it to stop, without waiting."""

    def reap(self) -> None:
        """After `interrupt`: waits until it has gone, by force if need be."""


class Child:
    def __init__(
        self, name: str, arguments: Sequence[str], show: Callable[[str], None], env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self._show = show
        self._last_lines: deque[str] = deque(maxlen=20)
        self._interrupted_at = 0.0
        self.process = self._spawn(arguments, {**os.environ, **(env or {}), _LIFELINE: "1"})
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def poll(self) -> int | None:
        return self.process.poll()

    def ending(self) -> str:
        """How it ended, once it has, with its own error message if it left one."""
        self._reader.join(2)
        code = self.process.returncode
        ended = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return f"{self.name} {ended}: {error}" if (error := self._error()) else f"{self.name} {ended}."

    def epitaph(self) -> str:
        ending = self.ending()
        return ending if self._error() else "\n".join([ending, *self._last_lines])

    def interrupt(self) -> None:
        self._interrupted_at = time.monotonic()
        self.process.send_signal(signal.SIGINT)  # on SIGTERM a worker would first hand its work over

    def reap(self) -> None:
        try:
            self.process.wait(max(0, self._interrupted_at + _GRACE_SECONDS - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        assert self.process.stdin is not None
        self.process.stdin.close()

    def _error(self) -> str | None:
        errors = [line.removeprefix("Error: ") for line in list(self._last_lines) if line.startswith("Error: ")]
        return errors[-1] if errors else None

    def _spawn(self, arguments: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[str]:
        # In a session of its own, so that Ctrl-C reaches only the parent, which stops its children in order.
        return subprocess.Popen(
            [*_COMMAND, *arguments],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            text=True,
            errors="replace",
        )

    def _read(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as output:
            for line in output:
                self._last_lines.append(line.rstrip())
                self._show(line.rstrip())


def stop_all(children: Sequence[Supervised]) -> None:
    for child in children:
        child.interrupt()
    for child in children:
        child.reap()


def follow_parent() -> None:
    """In a child: stop when standard input closes, as it does even if the parent is killed."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGINT)

    if os.environ.pop(_LIFELINE, None):
        _has_parent.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job is born ignoring it
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # and all that Ray starts has it blocked
        threading.Thread(target=watch, daemon=True).start()


def restart() -> NoReturn:
    """Becomes the same command anew, with the same pid, environment and lifeline. From any thread."""
    sys.stdout.flush()
    sys.stderr.flush()
    # Native libraries open sockets that would outlive this, and their peers would wait on them.
    for descriptor in (int(entry.name) for entry in Path("/dev/fd").iterdir()):
        with suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)
    lifeline = {_LIFELINE: "1"} if _has_parent.is_set() else {}
    os.execve(sys.executable, [*_COMMAND, *sys.argv[1:]], {**os.environ, **lifeline})
