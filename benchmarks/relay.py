"""A slow link that needs no root: a relay on loopback that adds delay and caps bandwidth."""

import math
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

_SLICE = 1 << 16


@dataclass(frozen=True)
class Link:
    delay: float = 0.0  # seconds, each way
    bits_per_second: float = math.inf


class Relay:
    """Passes connections on to `target_port`. `link` may be changed at any time."""

    def __init__(self, target_port: int) -> None:
        self.link = Link()
        self._target_port = target_port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Connections end when their processes do."""
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=(self._server.accept()[0],), daemon=True).start()

    def _join(self, near: socket.socket) -> None:
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._target_port)) as far:
            threads = []
            for source, sink in (near, far), (far, near):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                wire: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
                threads.append(threading.Thread(target=self._take, args=(source, wire), daemon=True))
                threads.append(threading.Thread(target=_give, args=(wire, sink), daemon=True))
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _take(self, source: socket.socket, wire: SimpleQueue[tuple[float, bytes]]) -> None:
        sent = 0.0  # when the last byte so far has got on to the wire
        with suppress(OSError):
            while data := source.recv(_SLICE):
                sent = max(sent, time.monotonic()) + 8 * len(data) / self.link.bits_per_second
                wire.put((sent + self.link.delay, data))
        wire.put((0.0, b""))


def _give(wire: SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
    with suppress(OSError):
        for due, data in iter(wire.get, (0.0, b"")):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
