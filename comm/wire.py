"""What both ends of a connection between workers agree on: its encryption, its heartbeats and its first words."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import zmq

# ZeroMQ counts only a whole part as a sign of life, so one big part on a slow link would pass for silence.
PART_BYTES = 1 << 17
_PART_OVERHEAD = 1 << 10  # CURVE's, with room to spare

# A caller begins each message with one of these, until it is answered with UP. After that, all is ring traffic.
PROBE = b"P"  # then any padding
WAITING, READY = b"W", b"R"  # then an edge's key
HEARD = b"H"  # the answer to a probe, or about an edge that is not this worker's
EXPECTED, UP = b"E", b"U"  # the link is not up yet, or is

Socket = zmq.Socket[bytes]


@dataclass(frozen=True)
class Keys:
    public: bytes
    secret: bytes = field(repr=False)


class Alarm:
    """Wakes a thread that waits for sockets."""

    def __init__(self) -> None:
        self._bell, self._cord = socket.socketpair()
        self._cord.setblocking(False)

    def fileno(self) -> int:
        return self._bell.fileno()

    def ring(self) -> None:
        with suppress(OSError):  # it is ringing already, or closed
            self._cord.send(b"\0")

    def reset(self) -> None:
        self._bell.recv(1 << 12)

    def close(self) -> None:
        self._cord.close()
        self._bell.close()


@contextmanager
def open_socket(kind: int, keys: Keys, silence: float, events: int) -> Iterator[tuple[Socket, Socket]]:
    """A socket, and another that tells of `events` on it. With a context of their own, they leave nothing behind."""
    limit = int(silence * 1000)
    with zmq.Context() as context:
        context.setsockopt(zmq.LINGER, 0)
        # No queue is bounded: a full one would block `send`, or stop the reading of heartbeats.
        context.setsockopt(zmq.SNDHWM, 0)
        context.setsockopt(zmq.RCVHWM, 0)
        with context.socket(kind) as link:
            link.curve_publickey, link.curve_secretkey = keys.public, keys.secret
            link.maxmsgsize = PART_BYTES + _PART_OVERHEAD
            # ZeroMQ's own thread sends these, without the GIL. Both ends do, as an answer can be stuck behind data.
            link.heartbeat_ivl = max(limit // 5, 1)
            link.heartbeat_timeout = link.handshake_ivl = limit
            link.reconnect_ivl = -1  # a silent reconnect would lose messages
            with link.get_monitor_socket(events, "inproc://monitor") as monitor:
                try:
                    yield link, monitor
                finally:
                    link.disable_monitor()  # or ZeroMQ's thread blocks on telling a closed socket


def send_parts(link: Socket, message: bytes, to: bytes | None = None) -> None:
    """Queues a message, for the caller `to` on a router. It is dropped if the connection is gone, as the monitor tells.

    The last part is the only short one, and may be empty. Each is a ZeroMQ message of its own, because ZeroMQ aborts
    the process if a connection times out as it is closed with a multipart message half sent (libzmq 4.3.5).
    """
    view = memoryview(message)
    with suppress(zmq.Again):
        for start in range(0, len(view) + 1, PART_BYTES):
            if to is not None:
                link.send(to, zmq.SNDMORE)
            link.send(view[start : start + PART_BYTES], zmq.DONTWAIT)


class Parts:
    """Joins what `send_parts` sent on one connection."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def add(self, part: bytes) -> bytes | None:
        """Returns the message, if this part ends one."""
        self._parts.append(part)
        if len(part) == PART_BYTES:
            return None
        parts, self._parts = self._parts, []
        return b"".join(parts)
