"""A loopback relay in front of a coordinator, which breaks connections where a test tells it to."""

import socket
import threading
from contextlib import suppress


class BreakingRelay:
    """`spoil(data)` sees each piece of each reply. If it returns bytes, those go instead and the connection breaks."""

    def __init__(self, target_port, spoil):
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.getsockname()[1]}"
        self.breaks = 0
        self._target_port = target_port
        self._spoil = spoil
        self._sockets = [self._server]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(*self._sockets)
        for each in self._sockets:
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._server.accept()
                far = socket.create_connection(("127.0.0.1", self._target_port))
                self._sockets += [near, far]
                threading.Thread(target=self._pump, args=(near, far, lambda _: None), daemon=True).start()
                threading.Thread(target=self._pump, args=(far, near, self._spoil), daemon=True).start()

    def _pump(self, source, sink, spoil):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if (spoilt := spoil(data)) is not None:
                    self.breaks += 1
                    sink.sendall(spoilt)
                    break
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
