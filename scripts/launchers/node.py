"""The launcher's view of an attendant and its workers, kept up to date by a thread."""

import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from queue import Empty, SimpleQueue

from ..display.plain import many_lines
from .attendant import About, News, Order, Reply, Request

_LOOK_SECONDS = 0.3
_STOP_SECONDS = 15  # after which the attendant is left to finish alone


class NodeError(Exception):
    """A node cannot be reached or used."""


class Node:
    """Has room for `room` workers. `here` is this machine's address, for a node that cannot tell who is calling."""

    def __init__(self, label: str, ask: Callable[[Request], Reply], room: int, here: str, host: str = "") -> None:
        self.label = label
        self.room = room
        self.about: About | None = None
        self.failure: str | None = None
        self._ask = ask
        self._here = here
        self._host = host
        self._workers: dict[str, Worker] = {}
        self._requests: SimpleQueue[Request] = SimpleQueue()
        self._stopped_by: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def greeting(self) -> About:
        assert self.about is not None
        return self.about

    @property
    def host(self) -> str:
        """As the user knows it."""
        return self._host or self.greeting.hostname

    @property
    def way_back(self) -> str:
        """The address at which it reaches this machine."""
        return self.greeting.caller or ("127.0.0.1" if self.greeting.hostname == socket.gethostname() else self._here)

    def start(self, order: Order) -> list["Worker"]:
        self._workers = {name: Worker(name, self) for name in order.workers}
        self._requests.put(order)
        return list(self._workers.values())

    def interrupt(self) -> None:
        self._stopped_by = self._stopped_by or time.monotonic() + _STOP_SECONDS
        self._requests.put("stop")

    def close(self) -> None:
        self.interrupt()
        if self.about is not None and self._stopped_by is not None:
            self._thread.join(self._stopped_by - time.monotonic())

    def _run(self) -> None:
        request: Request = "greet"
        try:
            self._take(self._ask(request))
            while request != "stop":
                try:
                    request = self._requests.get(timeout=_LOOK_SECONDS)
                except Empty:
                    request = "look"
                self._take(self._ask(request))
        except NodeError as error:
            self.failure = str(error)
        except Exception as error:  # or the launcher would wait for this thread without end
            self.failure = f"{type(error).__name__}: {error}"

    def _take(self, reply: Reply) -> None:
        if reply.error is not None:
            raise NodeError(reply.error)
        if self.about is None and reply.about.version != (ours := version("towline")):
            raise NodeError(f"It has Towline {reply.about.version}, and this machine has {ours}. Install the same.")
        self.about = reply.about
        for name, news in reply.workers.items():
            self._workers[name].hear(news)


class Worker:
    """One that a node runs. It is `Supervised`, and stops with the others on its node."""

    def __init__(self, name: str, node: Node) -> None:
        self.name = name
        self.node = node
        self.news: News | None = None
        self._last_lines: deque[str] = deque(maxlen=20)

    def hear(self, news: News) -> None:
        self._last_lines.extend(line for line in news.lines if not line.startswith("Error: "))  # that is its ending
        # Without a terminal there is still the node to stop.
        with suppress(OSError):
            sys.stderr.write("".join(f"[{self.name}] {many_lines(line)}\n" for line in news.lines))
        self.news = news

    def poll(self) -> int | None:
        if self.news is not None and self.news.code is not None:
            return self.news.code
        return None if self.node.failure is None else 1

    def epitaph(self) -> str:
        if self.news is None:
            return f"{self.name} did not start. {self.node.failure}"
        ending = self.news.ending or f"{self.name} was lost. {self.node.failure}"
        lines = [f"    {line}" for line in self._last_lines]
        return "\n".join([ending, "Its last lines:", *lines]) if lines else ending

    def interrupt(self) -> None:
        self.node.interrupt()

    def reap(self) -> None:
        self.node.close()
