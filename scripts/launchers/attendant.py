"""The launcher's stand-in on a node, which starts workers there and tells what becomes of them.

It is the same in the launcher's own process, behind ssh, and as a Ray actor.
"""

import os
import socket
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Literal

from msgspec import Struct

from ...comm.http import Connection, TowlineError
from ...pipeline.cgroups import usable_cores
from ..console import CommandError
from ..processes.children import Child, stop_all
from ..processes.host import require_engine


class Order(Struct, frozen=True):
    coordinator: str
    authority: bytes | None  # the CA file, which the node may not have
    folder: str
    env: dict[str, str]  # secrets are here
    workers: dict[str, list[str]]  # each one's name and options

    def __repr__(self) -> str:
        return f"Order({list(self.workers)})"


class About(Struct, frozen=True):
    version: str
    hostname: str
    cores: int
    caller: str | None  # the launcher's address, as the node sees it


class News(Struct, frozen=True):
    """Of one worker. Each line is told once."""

    pid: int
    lines: list[str]
    code: int | None
    ending: str


class Reply(Struct, frozen=True):
    about: About
    workers: dict[str, News]
    error: str | None = None


Request = Order | Literal["greet", "look", "stop"]


class Attendant:
    def __init__(self, caller: str | None = None) -> None:
        self._about = About(version("towline"), socket.gethostname(), usable_cores(), caller)
        self._workers: dict[Child, SimpleQueue[str]] = {}
        self._files = ExitStack()

    def answer(self, request: Request) -> Reply:
        try:
            match request:
                case "greet":
                    require_engine()
                case Order():
                    self._start(request)
                case "stop":
                    stop_all(list(self._workers))
                    self._files.close()
        except (CommandError, OSError) as error:
            return Reply(self._about, {}, str(error))
        return Reply(self._about, {child.name: _news(child, lines) for child, lines in self._workers.items()})

    def _start(self, order: Order) -> None:
        with suppress(OSError):  # where the launcher's folder is shared, relative paths mean the same here
            os.chdir(order.folder)
        shared, ca_file = [f"--coordinator={order.coordinator}"], None
        if order.authority is not None:
            ca_file = Path(self._files.enter_context(TemporaryDirectory(prefix="towline-")), "ca.pem")
            ca_file.write_bytes(order.authority)
            shared.append(f"--ca-file={ca_file}")
        try:  # a worker would wait for it without end
            Connection(order.coordinator, ca_file=ca_file).call("GET", "/health", timeout=30)
        except TowlineError as error:
            remedy = "Open its port to that host, or give an address that it reaches with --host or --coordinator."
            raise CommandError(f"{error} {remedy}") from None
        for name, options in order.workers.items():
            lines: SimpleQueue[str] = SimpleQueue()
            self._workers[Child(name, ["worker", *shared, *options], lines.put, order.env)] = lines


def _news(child: Child, lines: SimpleQueue[str]) -> News:
    code = child.poll()
    ending = "" if code is None else child.ending()  # first, since it waits for the last lines
    return News(child.process.pid, [lines.get() for _ in range(lines.qsize())], code, ending)
