"""A slow link: a TCP relay on loopback that passes a set number of bytes a second."""

import socket
import threading
from contextlib import suppress

_SLICE = 1 << 14


class Relay:
    def __init__(self, target_port, bytes_per_second):
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self._target_port = target_port
        self._rate = bytes_per_second
        self._closed = threading.Event()
        self._sockets = [self._server]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._server.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._target_port))
                except ConnectionRefusedError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(_SLICE)) and not self._closed.wait(len(data) / self._rate):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
