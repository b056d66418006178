"""ZeroMQ connections between workers: CURVE encryption, heartbeats, message framing, the handshake, and dialling."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from uuid import uuid4

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from .address import with_port
from .messages import Member

# Messages are split into parts of this size. ZeroMQ counts only a whole part as a heartbeat, so one large part on a
# slow link would time out.
PART_BYTES = 1 << 17
_PART_OVERHEAD = 1 << 10  # CURVE's, with room to spare

# The handshake. The dialling end starts each message with one of these bytes until it gets UP. Ring packets follow.
PROBE = b"P"  # then any padding
WAITING, READY = b"W", b"R"  # then an edge's key
ACK = b"H"  # the reply to a probe, or to a request for an edge that this worker does not have
EXPECTED, UP = b"E", b"U"  # the link is not up yet, or is

_CONNECT_SECONDS = 2.0  # for TCP alone; enough to retransmit a lost SYN
_DIAL_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_CLOSED
    | zmq.EVENT_DISCONNECTED
)

Socket = zmq.Socket[bytes]


@dataclass(frozen=True)
class Keys:
    public: bytes
    secret: bytes = field(repr=False)


class Waker:
    """A socket pair that wakes a thread which is polling sockets."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        with suppress(OSError):  # a wake-up is pending already, or it is closed
            self._writer.send(b"\0")

    def clear(self) -> None:
        self._reader.recv(1 << 12)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()


@contextmanager
def open_socket(kind: int, keys: Keys, silence: float, events: int) -> Iterator[tuple[Socket, Socket]]:
    """A socket and its monitor for `events`. They have their own context, so closing them leaves no thread behind."""
    timeout_ms = int(silence * 1000)
    with zmq.Context() as context:
        context.setsockopt(zmq.LINGER, 0)
        # No queue is bounded: a full one would block `send`, or stop the reading of heartbeats.
        context.setsockopt(zmq.SNDHWM, 0)
        context.setsockopt(zmq.RCVHWM, 0)
        with context.socket(kind) as link:
            link.curve_publickey, link.curve_secretkey = keys.public, keys.secret
            link.maxmsgsize = PART_BYTES + _PART_OVERHEAD
            # ZeroMQ's own thread sends these, without the GIL. Both ends do, as an answer can be stuck behind data.
            link.heartbeat_ivl = max(timeout_ms // 5, 1)
            link.heartbeat_timeout = link.handshake_ivl = timeout_ms
            link.reconnect_ivl = -1  # a silent reconnect would lose messages
            with link.get_monitor_socket(events, "inproc://monitor") as monitor:
                try:
                    yield link, monitor
                finally:
                    link.disable_monitor()  # or ZeroMQ's thread blocks on sending an event to a closed socket


def bind_authenticator(link: Socket) -> Socket:
    """Makes `link` a CURVE server. Each request on the returned socket needs an `authenticate`."""
    zap: Socket = link.context.socket(zmq.REP)  # without it, CURVE admits any key
    zap.bind("inproc://zeromq.zap.01")
    link.curve_server = True
    return zap


def authenticate(zap: Socket, admits: Callable[[str], bool]) -> None:
    """Answers one ZAP request (ZeroMQ RFC 27). The key becomes the User-Id of the peer's messages."""
    version, request, _domain, _address, _identity, mechanism, *keys = zap.recv_multipart()
    key = z85.encode(keys[0]) if mechanism == b"CURVE" else b""
    status = b"200" if admits(key.decode()) else b"400"
    zap.send_multipart([version, request, status, b"", key, b""])


def send_parts(link: Socket, message: bytes, to: bytes | None = None) -> None:
    """Queues a message; on a router, for routing id `to`. It is dropped if the connection is gone (see the monitor).

    The last part is the only short one, and may be empty. Each is a ZeroMQ message of its own, because ZeroMQ aborts
    the process if a connection times out as it is closed with a multipart message half sent (libzmq 4.3.5).
    """
    view = memoryview(message)
    with suppress(zmq.Again):
        for start in range(0, len(view) + 1, PART_BYTES):
            if to is not None:
                link.send(to, zmq.SNDMORE)
            link.send(view[start : start + PART_BYTES], zmq.DONTWAIT)


class Reassembler:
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


class ConnectionEnded(Exception):
    """The connection failed, was lost, or was cancelled."""


class NotAdmitted(ConnectionEnded):
    """The right worker answered, but this worker's key is not on its allow list yet."""


class OutboundConnection:
    """Never reconnects. One thread uses it at a time. Once the waker is woken, every wait raises `ConnectionEnded`."""

    def __init__(self, dealer: Socket, monitor: Socket, waker: Waker) -> None:
        self._dealer = dealer
        self._monitor = monitor
        self._waker = waker
        self._parts = Reassembler()

    def send(self, message: bytes) -> None:
        send_parts(self._dealer, message)

    def has_message(self, seconds: float | None) -> bool:
        ready = self._wait([self._dealer, self._monitor], seconds)
        if self._monitor in ready and not self._dealer.poll(0):
            raise ConnectionEnded("the connection was lost")
        return bool(ready)

    def receive(self, seconds: float | None = None) -> bytes:
        while self.has_message(seconds):
            if (message := self._parts.add(self._dealer.recv())) is not None:
                return message
        raise ConnectionEnded("no answer")

    def wait_for_end(self) -> None:
        """Another thread may send meanwhile."""
        self._wait([self._monitor], None)

    def wait_for(self, waker: Waker) -> None:
        if self._monitor in self._wait([self._monitor, waker.fileno()], None):
            raise ConnectionEnded("the connection was lost")

    def connect(self, peer: Member, handshake_seconds: float) -> None:
        try:
            self._dealer.curve_serverkey = peer.public_key.encode()
            self._dealer.ipv6 = ":" in peer.address
            self._dealer.routing_id = uuid4().hex.encode()  # so that no other peer can guess it
            self._dealer.connect(f"tcp://{with_port(peer.address, peer.port)}")
        except zmq.ZMQError as error:
            raise ConnectionEnded(f"its address or key is not valid: {error}") from None
        if self._next_event(_CONNECT_SECONDS) != zmq.EVENT_CONNECTED:
            raise ConnectionEnded("refused, or no route")
        event = self._next_event(handshake_seconds)
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise NotAdmitted("not admitted")
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise ConnectionEnded("the port is open, but that worker does not answer on it")

    def connect_tunnel(self, peer: Member, address: str, zap: Socket | None, handshake_seconds: float) -> None:
        """Both ends of a tunnel connect. The one with `zap` is CURVE's server, and admits only the peer's key."""
        if zap is None:
            self._dealer.curve_serverkey = peer.public_key.encode()
        self._dealer.connect(address)
        if self._next_event(handshake_seconds) == zmq.EVENT_CONNECTED:
            if zap is not None and zap in self._wait([zap, self._monitor], handshake_seconds):
                authenticate(zap, lambda key: key == peer.public_key)
            if self._next_event(handshake_seconds) == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return
        raise ConnectionEnded(f"the other end did not prove to be {peer.id}")

    def _next_event(self, seconds: float) -> int:
        if not self._wait([self._monitor], seconds):
            raise ConnectionEnded("no answer")
        return recv_monitor_message(self._monitor)["event"]

    def _wait(self, sockets: list[Socket | int], seconds: float | None) -> list[Socket]:
        ready, _, _ = zmq.select([*sockets, self._waker.fileno()], [], [], seconds)
        if self._waker.fileno() in ready:
            raise ConnectionEnded("given up")
        return ready


@contextmanager
def dial(keys: Keys, peer: Member, silence: float, waker: Waker) -> Iterator[OutboundConnection]:
    with open_socket(zmq.DEALER, keys, silence, _DIAL_EVENTS) as (dealer, monitor):
        connection = OutboundConnection(dealer, monitor, waker)
        connection.connect(peer, silence)
        yield connection


@contextmanager
def dial_tunnel(
    keys: Keys, peer: Member, address: str, is_server: bool, silence: float, waker: Waker
) -> Iterator[OutboundConnection]:
    with (
        open_socket(zmq.DEALER, keys, silence, _DIAL_EVENTS) as (dealer, monitor),
        bind_authenticator(dealer) if is_server else nullcontext() as zap,
    ):
        connection = OutboundConnection(dealer, monitor, waker)
        connection.connect_tunnel(peer, address, zap, silence)
        yield connection
