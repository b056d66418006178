"""The TCP connections under a listener. ZeroMQ can neither hang up on one, nor bound what one makes it hold."""

import os
import socket
import sys
from contextlib import suppress

# A guest is any connection that is not a ring's: a stranger, a probe, or a neighbour that is still waiting.
MAX_GUESTS = 64
MAX_GUEST_BYTES = 4 << 20

_BYTES_RECEIVED = slice(128, 136)  # in Linux's `struct tcp_info`


class Callers:
    """Known by ZeroMQ's descriptors. Those can be closed and used again at any moment, so each has a copy here."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._guests: dict[int, socket.socket] = {}  # oldest first
        self._neighbours: dict[int, socket.socket] = {}

    def is_guest(self, descriptor: int) -> bool:
        return descriptor in self._guests

    @property
    def has_guests(self) -> bool:
        return bool(self._guests)

    def add(self, descriptor: int) -> None:
        if (connection := self._copy(descriptor)) is not None:
            self._guests[descriptor] = connection
        if len(self._guests) > MAX_GUESTS:
            self.hang_up(next(iter(self._guests)))

    def promote(self, descriptor: int) -> None:
        self._neighbours[descriptor] = self._guests.pop(descriptor)

    def forget(self, descriptor: int) -> None:
        if connection := self._take(descriptor):
            connection.close()

    def hang_up(self, descriptor: int) -> None:
        if connection := self._take(descriptor):
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def hang_up_on_floods(self) -> None:
        """ZeroMQ keeps the parts of an unfinished message out of sight, however many come. The kernel counts them."""
        if sys.platform == "linux":
            for descriptor, connection in list(self._guests.items()):
                counters = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)
                if int.from_bytes(counters[_BYTES_RECEIVED], sys.byteorder) > MAX_GUEST_BYTES:
                    self.hang_up(descriptor)

    def close(self) -> None:
        for descriptor in [*self._guests, *self._neighbours]:
            self.forget(descriptor)

    def _take(self, descriptor: int) -> socket.socket | None:
        return self._guests.pop(descriptor, None) or self._neighbours.pop(descriptor, None)

    def _copy(self, descriptor: int) -> socket.socket | None:
        """None if the connection has ended already, and its descriptor is closed or has become something else."""
        try:
            copy = os.dup(descriptor)
        except OSError:
            return None
        try:
            connection = socket.socket(fileno=copy)
        except OSError:
            os.close(copy)
            return None
        if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getsockname()[1] == self._port:
            return connection
        connection.close()
        return None
