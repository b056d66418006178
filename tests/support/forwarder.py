"""A TCP forwarder on loopback, which needs no root: it adds delay, caps bandwidth, and breaks connections on cue."""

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


class Forwarder:
    """Passes connections on to `target_port`. Use as a context manager. `link` may be changed at any time.

    `spoil` sees each piece that the target sends, and `spoil_requests` each that it is sent. If one returns bytes,
    those go instead, and the connection ends there.
    """

    def __init__(self, target_port, spoil=None, spoil_requests=None):
        self.link = Link()
        self.breaks = 0
        self._target_port = target_port
        self._spoil, self._spoil_requests = spoil, spoil_requests
        self._server = socket.create_server(("127.0.0.1", 0))
        self._connected = []
        self.port = self._server.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in [self._server, *self._connected]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                _start(self._join, self._server.accept()[0])

    def _join(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._target_port)) as far:
            self._connected += [near, far]
            threads = []
            for source, sink, spoil in (near, far, self._spoil_requests), (far, near, self._spoil):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                wire = SimpleQueue()
                threads += [_start(self._take, source, wire, spoil), _start(_give, wire, sink)]
            for thread in threads:
                thread.join()

    def _take(self, source, wire, spoil):
        sent = 0.0  # when the last byte so far has got on to the wire
        with suppress(OSError):
            while data := source.recv(_SLICE):
                sent = max(sent, time.monotonic()) + 8 * len(data) / self.link.bits_per_second
                if spoil and (spoilt := spoil(data)) is not None:
                    self.breaks += 1
                    wire.put((sent + self.link.delay, spoilt))
                    break
                wire.put((sent + self.link.delay, data))
        wire.put(None)


def _give(wire, sink):
    with suppress(OSError):
        for due, data in iter(wire.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _start(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
