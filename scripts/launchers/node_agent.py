"""The node agent, which starts a node's workers and reports their output and exits, and the launcher's side of it.

The agent is the same class in the launcher's own process, behind ssh, and as a Ray actor.
"""

import os
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import Literal

from msgspec import Struct

from ...comm.http import Connection, TowlineError
from ...pipeline.cgroups import usable_cores
from ..console import CommandError, escape_text, require_engine
from ..processes.children import Child, stop_all

_POLL_SECONDS = 0.3
_STOP_SECONDS = 15  # after which the agent is left to finish alone


class StartWorkers(Struct, frozen=True):
    coordinator: str
    ca_pem: bytes | None  # the CA file's contents, since the node may not have it
    folder: str
    env: dict[str, str]  # holds secrets, so `__repr__` leaves it out
    workers: dict[str, list[str]]  # each one's name and options

    def __repr__(self) -> str:
        return f"StartWorkers({list(self.workers)})"


class NodeInfo(Struct, frozen=True):
    """Its fields are the same in every version, so that a launcher can tell when a node's version differs."""

    version: str
    hostname: str
    cores: int
    caller: str | None  # the launcher's address, as the node sees it


class WorkerStatus(Struct, frozen=True):
    """One worker's state, with the output lines that are new since the last reply."""

    pid: int
    lines: list[str]
    code: int | None
    exit_summary: str


class Reply(Struct, frozen=True):
    about: NodeInfo
    workers: dict[str, WorkerStatus]
    error: str | None = None


Request = StartWorkers | Literal["greet", "poll", "stop"]
Ask = Callable[[Request], Reply]


class NodeAgent:
    def __init__(self, caller: str | None = None) -> None:
        self._about = NodeInfo(version("towline"), socket.gethostname(), usable_cores(), caller)
        self._workers: dict[Child, SimpleQueue[str]] = {}
        self._files = ExitStack()

    def answer(self, request: Request) -> Reply:
        try:
            match request:
                case "greet":
                    require_engine()
                case StartWorkers():
                    self._start(request)
                case "stop":
                    stop_all(list(self._workers))
                    self._files.close()
        except (CommandError, OSError) as error:
            return Reply(self._about, {}, str(error))
        return Reply(self._about, {child.name: _status(child, lines) for child, lines in self._workers.items()})

    def _start(self, request: StartWorkers) -> None:
        with suppress(OSError):  # where the launcher's folder is shared, relative paths mean the same here
            os.chdir(request.folder)
        shared, ca_file = [], None
        env = request.env | {"TOWLINE_COORDINATOR": request.coordinator}  # the URL may hold a pin or a password
        if request.ca_pem is not None:
            ca_file = Path(self._files.enter_context(TemporaryDirectory(prefix="towline-")), "ca.pem")
            ca_file.write_bytes(request.ca_pem)
            shared.append(f"--ca-file={ca_file}")
        try:  # a worker would wait for an unreachable coordinator for ever
            Connection(request.coordinator, ca_file=ca_file).call("GET", "/health", timeout=30)
        except TowlineError as error:
            remedy = "Open its port to that host, or give an address that it reaches with --host or --coordinator."
            raise CommandError(f"{error} {remedy}") from None
        for name, options in request.workers.items():
            lines: SimpleQueue[str] = SimpleQueue()
            self._workers[Child(name, ["worker", *shared, *options], lines.put, env)] = lines


def _status(child: Child, lines: SimpleQueue[str]) -> WorkerStatus:
    code = child.poll()
    exit_summary = "" if code is None else child.exit_summary()  # first, since it waits for the last lines
    return WorkerStatus(child.process.pid, [lines.get() for _ in range(lines.qsize())], code, exit_summary)


class NodeError(Exception):
    """A node cannot be reached or used."""


class Node:
    """The launcher's handle to an agent, which a thread polls through `ask`.

    `here` is the launcher's address, for an agent that cannot see who is calling.
    """

    def __init__(self, label: str, ask: Ask, num_workers: int, here: str, host: str = "") -> None:
        self.label = label
        self.num_workers = num_workers
        self.about: NodeInfo | None = None
        self.failure: str | None = None
        self._ask = ask
        self._here = here
        self._host = host
        self._workers: dict[str, RemoteWorker] = {}
        self._requests: SimpleQueue[Request] = SimpleQueue()
        self._stop_deadline: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def info(self) -> NodeInfo:
        assert self.about is not None
        return self.about

    @property
    def host(self) -> str:
        """The name from the hostfile, if there is one."""
        return self._host or self.info.hostname

    @property
    def launcher_address(self) -> str:
        """The address at which the node reaches the launcher's machine."""
        return self.info.caller or ("127.0.0.1" if self.info.hostname == socket.gethostname() else self._here)

    def start(self, request: StartWorkers) -> list["RemoteWorker"]:
        self._workers = {name: RemoteWorker(name, self) for name in request.workers}
        self._requests.put(request)
        return list(self._workers.values())

    def interrupt(self) -> None:
        self._stop_deadline = self._stop_deadline or time.monotonic() + _STOP_SECONDS
        self._requests.put("stop")

    def close(self) -> None:
        self.interrupt()
        if self.about is not None and self._stop_deadline is not None:
            self._thread.join(self._stop_deadline - time.monotonic())

    def _run(self) -> None:
        request: Request = "greet"
        try:
            self._take(self._ask(request))
            while request != "stop":
                try:
                    request = self._requests.get(timeout=_POLL_SECONDS)
                except Empty:
                    request = "poll"
                self._take(self._ask(request))
        except NodeError as error:
            self.failure = str(error)
        except Exception as error:  # or the launcher would wait for this thread for ever
            self.failure = f"{type(error).__name__}: {error}"

    def _take(self, reply: Reply) -> None:
        if reply.error is not None:
            raise NodeError(reply.error)
        if self.about is None and reply.about.version != (ours := version("towline")):
            raise NodeError(f"It has Towline {reply.about.version}, and this machine has {ours}. Install the same.")
        self.about = reply.about
        for name, status in reply.workers.items():
            self._workers[name].update(status)


class RemoteWorker:
    """The launcher's handle to a worker on a node. It is `Supervised`, and stops with the node's other workers."""

    def __init__(self, name: str, node: Node) -> None:
        self.name = name
        self.node = node
        self.status: WorkerStatus | None = None
        self._last_lines: deque[str] = deque(maxlen=20)

    def update(self, status: WorkerStatus) -> None:
        self._last_lines.extend(line for line in status.lines if not line.startswith("Error: "))  # see `exit_summary`
        # The terminal may be gone, and this thread must survive to stop the node.
        with suppress(OSError):
            sys.stderr.write("".join(f"[{self.name}] {escape_text(line)}\n" for line in status.lines))
        self.status = status

    def poll(self) -> int | None:
        if self.status is not None and self.status.code is not None:
            return self.status.code
        return None if self.node.failure is None else 1

    def exit_report(self) -> str:
        if self.status is None:
            return f"{self.name} did not start. {self.node.failure}"
        exit_summary = self.status.exit_summary or f"{self.name} was lost. {self.node.failure}"
        lines = [f"    {line}" for line in self._last_lines]
        return "\n".join([exit_summary, "Its last lines:", *lines]) if lines else exit_summary

    def interrupt(self) -> None:
        self.node.interrupt()

    def reap(self) -> None:
        self.node.close()
