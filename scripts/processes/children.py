"""`towline` commands as supervised child processes, which never outlive their parent."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol, Self, TypeVar

from ...comm.http import Unavailable
from ..console import CommandError, escape_text

_PARENT_PIPE = "TOWLINE_LIFELINE"
_SECRET_PIPE = "TOWLINE_RESTART_PIPE"
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.2
# -P keeps a `towline` folder in the working directory from standing in for the package.
_COMMAND = [sys.executable, "-P", "-m", "towline.scripts"]
_has_parent = threading.Event()
T = TypeVar("T")


class Supervised(Protocol):
    """A command that runs here or on another machine."""

    def poll(self) -> int | None:
        """Its exit code, once it has ended."""

    def exit_report(self) -> str:
        """Once it has ended: how, with its error message or its last lines of output."""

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
        self.process = self._spawn(arguments, {**os.environ, **(env or {}), _PARENT_PIPE: "1"})
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def poll(self) -> int | None:
        return self.process.poll()

    def exit_summary(self) -> str:
        """Once it has ended: its exit code or signal, and its error message if it printed one."""
        self._reader.join(2)
        code = self.process.returncode
        ended = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return f"{self.name} {ended}: {error}" if (error := self._error()) else f"{self.name} {ended}."

    def exit_report(self) -> str:
        exit_summary = self.exit_summary()
        return exit_summary if self._error() else "\n".join([exit_summary, *self._last_lines])

    def interrupt(self) -> None:
        self._interrupted_at = time.monotonic()
        self.process.send_signal(signal.SIGINT)  # on SIGTERM a worker would drain first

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

    if os.environ.pop(_PARENT_PIPE, None):
        _has_parent.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})  # and Ray's processes start with it blocked
        threading.Thread(target=watch, daemon=True).start()


def restart(secret: bytes = b"") -> NoReturn:
    """Re-executes this command, keeping its pid, environment and parent's pipe. Safe to call from any thread.

    A short `secret` waits in a pipe for `inherited_secret`, so it shows in no process list.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    # Native libraries open sockets that would survive the exec, and their peers would wait on them.
    for descriptor in (int(entry.name) for entry in Path("/dev/fd").iterdir()):
        with suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)
    pipes = {_PARENT_PIPE: "1"} if _has_parent.is_set() else {}
    if secret:
        reader, writer = os.pipe()
        os.write(writer, secret)
        os.set_inheritable(reader, True)
        pipes[_SECRET_PIPE] = str(reader)
    os.execve(sys.executable, [*_COMMAND, *sys.argv[1:]], {**os.environ, **pipes})


def inherited_secret() -> bytes:
    """What `restart` was given. Call it before starting any child."""
    if not (descriptor := os.environ.pop(_SECRET_PIPE, None)):
        return b""
    with os.fdopen(int(descriptor), "rb") as pipe:
        return pipe.read()


@dataclass(frozen=True)
class Command:
    """A `towline` command to start. A flag that is None or False is left out, and a list repeats its flag."""

    name: str
    flags: Mapping[str, object]

    @property
    def options(self) -> list[str]:
        return [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, values in self.flags.items()
            for value in (values if isinstance(values, list) else [values])
            if value is not None and value is not False
        ]

    def start(self, label: str, env: Mapping[str, str]) -> Child:
        """Secrets go in `env`, since anyone on the machine can read the flags."""

        def show(line: str) -> None:
            print(f"[{label}] {line}\n", end="", file=sys.stderr, flush=True)

        return Child(label, [self.name, *self.options], show, env)


class Supervisor:
    """Watches a coordinator and workers, and stops them on any exit. Ctrl-C, SIGTERM and SIGHUP exit it quietly."""

    def __init__(self) -> None:
        self.coordinator: Supervised | None = None
        self.workers: list[Supervised] = []
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._stops = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]

    def __enter__(self) -> Self:
        for number in self._stops:
            signal.signal(number, signal.default_int_handler)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        for number in self._stops:
            signal.signal(number, signal.SIG_IGN)
        stop_all(self.workers)  # first, so that they can tell the coordinator that they are leaving
        stop_all([self.coordinator] if self.coordinator else [])
        return kind is KeyboardInterrupt

    def wait_until(self, condition: Callable[[], T | None]) -> T:
        """Returns the first true value of `condition`. The end of any process meanwhile is an error."""
        while True:
            for each in (self.coordinator, *self.workers):
                _require_running(each)
            with suppress(Unavailable):
                if value := condition():
                    return value
            time.sleep(_POLL_SECONDS)

    def watch(self) -> None:
        """Blocks until no worker is left. A lost one is only reported: its jobs move to the others, or wait."""
        left = list(self.workers)
        while left:
            time.sleep(_POLL_SECONDS)
            _require_running(self.coordinator)
            for worker in [worker for worker in left if worker.poll() is not None]:
                left.remove(worker)
                if worker.poll() and not left:
                    raise CommandError(worker.exit_report())
                if worker.poll():
                    print(f"{escape_text(worker.exit_report())}\n", end="", file=sys.stderr, flush=True)


def _require_running(command: Supervised | None) -> None:
    if command is not None and command.poll() is not None:
        raise CommandError(command.exit_report())
