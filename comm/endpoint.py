"""A worker's keys, its ports and its listener, all of which outlive its epochs.

The listener's thread authenticates peers, answers probes, and hands each neighbour's connection to its edge's handler.
No relayed connection comes through it, and it admits a peer by its key alone, never by its address.
"""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from queue import SimpleQueue
from typing import Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from .address import ends_of_route, listening_address, with_port
from .edge import RingError, summary
from .messages import SILENCE_SECONDS, Member
from .transport import (
    ACK,
    EXPECTED,
    PROBE,
    READY,
    UP,
    WAITING,
    Keys,
    Reassembler,
    Waker,
    authenticate,
    bind_authenticator,
    open_socket,
    send_parts,
)

# A connection is pending unless it is a ring's link: an unknown client's, a probe's, or a neighbour's in its handshake.
MAX_PENDING_CONNECTIONS = 64
MAX_PENDING_BYTES = 4 << 20
_FLOOD_CHECK_SECONDS = 0.05
_BYTES_RECEIVED = slice(128, 136)  # in Linux's `struct tcp_info`


class _TcpConnections:
    """The TCP connections under the router, because ZeroMQ can neither close one nor bound the memory that it takes.

    Keyed by ZeroMQ's descriptor. ZeroMQ may close and reuse that at any moment, so the value is a duplicate.
    """

    def __init__(self, port: int) -> None:
        self._port = port
        self.pending: dict[int, socket.socket] = {}  # oldest first
        self._links: dict[int, socket.socket] = {}

    def add(self, descriptor: int) -> None:
        if (connection := self._copy(descriptor)) is not None:
            self.pending[descriptor] = connection
        if len(self.pending) > MAX_PENDING_CONNECTIONS:
            self.drop(next(iter(self.pending)), disconnect=True)

    def promote(self, descriptor: int) -> None:
        self._links[descriptor] = self.pending.pop(descriptor)

    def drop(self, descriptor: int, disconnect: bool) -> None:
        """Closes the duplicate. That alone leaves ZeroMQ's connection open."""
        if connection := self.pending.pop(descriptor, None) or self._links.pop(descriptor, None):
            with connection, suppress(OSError):
                if disconnect:
                    connection.shutdown(socket.SHUT_RDWR)

    def disconnect_flooders(self) -> None:
        """ZeroMQ buffers an unfinished multipart message without limit or notice, so ask the kernel for byte counts."""
        if sys.platform == "linux":
            for descriptor, connection in list(self.pending.items()):
                counters = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)
                if int.from_bytes(counters[_BYTES_RECEIVED], sys.byteorder) > MAX_PENDING_BYTES:
                    self.drop(descriptor, disconnect=True)

    def close(self) -> None:
        for descriptor in [*self.pending, *self._links]:
            self.drop(descriptor, disconnect=False)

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


class EdgeHandler(Protocol):
    """This worker's end of an edge. The listener's thread calls it, so it must not block."""

    peer: Member

    def accept(self, connection: "InboundConnection", ready: bool) -> bool:
        """Called for each handshake message from the neighbour. True makes this connection the edge's link."""

    def on_message(self, message: bytes) -> None: ...

    def on_lost(self, cause: str | None = None) -> None: ...


@dataclass
class _AllowList:
    """The peers that may connect. Other threads replace these fields whole, so the listener needs no lock."""

    handlers: dict[bytes, EdgeHandler] = field(default_factory=dict)  # by the edge's key
    probers: frozenset[str] = frozenset()
    on_probe: Callable[[str], None] = lambda key: None

    def __contains__(self, key: str) -> bool:
        return key in self.probers or any(handler.peer.public_key == key for handler in self.handlers.values())


@dataclass(eq=False)
class InboundConnection:
    """An authenticated peer's connection. Any thread may send on it or disconnect it."""

    listener: "_Listener"
    routing_id: bytes
    descriptor: int
    requested: EdgeHandler | None = None  # the edge that its last handshake message asked for
    handler: EdgeHandler | None = None  # the edge whose link it is
    parts: Reassembler = field(default_factory=Reassembler)

    def send(self, message: bytes) -> None:
        self.listener.post(lambda: self.listener.send(self, message))

    def disconnect(self) -> None:
        self.listener.post(lambda: self.listener.disconnect(self))


class _Listener:
    """`send` and `disconnect` are for its own thread. Others go through an `InboundConnection`."""

    def __init__(self, keys: Keys, address: str, port: int, silence: float, allowed: _AllowList) -> None:
        self.silence = silence
        self._port = port
        self._allowed = allowed
        self._connections: dict[bytes, InboundConnection] = {}
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.closed = False
        with ExitStack() as stack:
            self._waker = stack.enter_context(closing(Waker()))
            self._tcp = stack.enter_context(closing(_TcpConnections(port)))
            events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
            self._router, self._monitor = stack.enter_context(open_socket(zmq.ROUTER, keys, silence, events))
            self._zap = stack.enter_context(bind_authenticator(self._router))
            self._bind(address)
            self._owned = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="listener", daemon=True)
        self._thread.start()

    def post(self, task: Callable[[], None]) -> None:
        """Runs the task on the listener's thread."""
        if not self.closed:
            self._tasks.put(task)
            self._waker.wake()

    def close(self) -> None:
        self.post(lambda: setattr(self, "closed", True))
        self._thread.join()

    def add_address(self, address: str) -> None:
        def bind() -> None:
            with suppress(RingError):  # this worker can still dial out
                self._bind(address)

        self.post(bind)

    def _bind(self, address: str) -> None:
        where = with_port(address, self._port)
        try:
            self._router.ipv6 = ":" in address
            self._router.bind(f"tcp://{where}")
        except zmq.ZMQError as error:
            raise RingError(f"Cannot listen on {where} ({error}). Give the worker another --port.") from None

    def send(self, connection: InboundConnection, message: bytes) -> None:
        if self._connections.get(connection.routing_id) is connection:
            send_parts(self._router, message, to=connection.routing_id)

    def disconnect(self, connection: InboundConnection) -> None:
        if self._connections.get(connection.routing_id) is connection:
            del self._connections[connection.routing_id]
            self._tcp.drop(connection.descriptor, disconnect=True)

    def _run(self) -> None:
        cause = "this worker has stopped listening"
        try:
            self._serve()
        except Exception as error:  # every ring must learn of it, or it would hang
            cause = f"{cause} ({summary(error)})"
            raise
        finally:
            self.closed = True
            self._owned.close()
            for handler in self._allowed.handlers.values():
                handler.on_lost(cause)

    def _serve(self) -> None:
        sources = [(each, zmq.POLLIN) for each in (self._router, self._monitor, self._zap, self._waker.fileno())]
        next_check = 0.0
        while not self.closed:
            wait = int(_FLOOD_CHECK_SECONDS * 1000) if self._tcp.pending else -1
            ready: set[object] = {source for source, _ in zmq.zmq_poll(sources, wait)}
            if self._router in ready:
                self._read_message()
            if self._monitor in ready:
                self._read_events()
            # Queued messages go first, or a peer could get round the byte limit by reconnecting.
            if self._zap in ready and self._router not in ready:
                authenticate(self._zap, self._allowed.__contains__)
            if self._waker.fileno() in ready:
                self._waker.clear()
                while not self._tasks.empty():
                    self._tasks.get()()
            if self._tcp.pending and time.monotonic() > next_check:
                self._tcp.disconnect_flooders()
                next_check = time.monotonic() + _FLOOD_CHECK_SECONDS / 2

    def _read_message(self) -> None:
        with suppress(zmq.Again):
            routing_id = self._router.recv(zmq.DONTWAIT)
            connection = self._connections.get(routing_id)
            if connection is None or connection.handler is None:
                self._handshake(routing_id, self._router.recv_multipart(copy=False)[0])
            elif (message := connection.parts.add(self._router.recv_multipart()[0])) is not None:
                connection.handler.on_message(message)

    def _handshake(self, routing_id: bytes, frame: zmq.Frame) -> None:
        self._read_events()  # events name a connection only by its descriptor, so none may be outstanding
        descriptor, key = int(frame.get(zmq.SRCFD)), str(frame.get("User-Id"))
        if descriptor not in self._tcp.pending:
            return
        connection = self._connections.setdefault(routing_id, InboundConnection(self, routing_id, descriptor))
        if (message := connection.parts.add(frame.bytes)) is None:
            return
        kind, handler = message[:1], self._allowed.handlers.get(message[1:])
        if key not in self._allowed or kind not in (PROBE, WAITING, READY):
            self.disconnect(connection)
        elif kind == PROBE:
            self._allowed.on_probe(key)
            self.send(connection, ACK)
        elif handler is None or handler.peer.public_key != key:
            self.send(connection, ACK)
        # A first request may come from a closed connection whose descriptor has been reused. A second proves it alive.
        elif handler.accept(connection, kind == READY and connection.requested is handler):
            connection.handler = handler
            self._tcp.promote(descriptor)
            self.send(connection, UP)
        else:
            connection.requested = handler
            self.send(connection, EXPECTED)

    def _read_events(self) -> None:
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._tcp.add(event["value"])
                continue
            self._tcp.drop(event["value"], disconnect=False)
            for connection in [each for each in self._connections.values() if each.descriptor == event["value"]]:
                del self._connections[connection.routing_id]
                if connection.handler is not None:
                    connection.handler.on_lost()


class Endpoint:
    """Keeps its ports bound from the start, so that no other process is given them."""

    def __init__(self, port: int = 0) -> None:
        self.keys = Keys(*zmq.curve_keypair())
        self.public_key = self.keys.public.decode()
        self._lock = threading.RLock()
        self._addresses: list[str] = []
        self._allowed = _AllowList()
        self._listener: _Listener | None = None
        self._reservations = ExitStack()
        try:
            self.port = self._reserve(port)
            self.store_port = self._reserve(0)
        except (OSError, OverflowError) as error:
            self.close()
            raise RingError(f"Cannot use port {port} ({error}). Choose another, or 0 for any free one.") from None

    def listen(self, address: str) -> None:
        """Call it once, with the address that this worker gives to others."""
        with self._lock:
            self._addresses = [listening_address(address)]
            self._start_listener(SILENCE_SECONDS)

    def admit_probes(self, peers: list[Member], on_probe: Callable[[str], None]) -> None:
        """Lets these peers, and no others, probe. `on_probe` is given the peer's key, and must not block."""
        self._allowed.on_probe = on_probe
        self._allowed.probers = frozenset(peer.public_key for peer in peers)
        for peer in peers:
            self._listen_for(peer)

    def register(self, key: bytes, handler: EdgeHandler, silence: float) -> None:
        with self._lock:
            if self._listener is None:
                raise RingError("This worker is not listening.")
            # ZeroMQ fixes the heartbeat settings when a socket binds.
            if self._listener.silence != silence or self._listener.closed:
                self._listener.close()
                self._start_listener(silence)
            self._allowed.handlers = self._allowed.handlers | {key: handler}
            self._listen_for(handler.peer)

    def unregister(self, key: bytes, handler: EdgeHandler) -> None:
        with self._lock:
            if self._allowed.handlers.get(key) is handler:
                self._allowed.handlers = {other: each for other, each in self._allowed.handlers.items() if other != key}

    def close(self) -> None:
        with self._lock:
            listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()
        self._reservations.close()

    def _start_listener(self, silence: float) -> None:
        self._listener = _Listener(self.keys, self._addresses[0], self.port, silence, self._allowed)
        for address in self._addresses[1:]:
            self._listener.add_address(address)

    def _listen_for(self, peer: Member) -> None:
        """A worker that joined over loopback also listens on the address by which a remote peer will dial it."""
        with self._lock, suppress(OSError, ValueError):  # no route, or a name: this worker can still dial out
            if (listener := self._listener) is None or not ip_address(self._addresses[0]).is_loopback:
                return
            address, _ = ends_of_route(str(ip_address(peer.address)))
            if address not in self._addresses and not ip_address(address).is_loopback:
                self._addresses.append(address)
                listener.add_address(address)

    def _reserve(self, port: int) -> int:
        dual_stack = socket.has_dualstack_ipv6()
        holder = self._reservations.enter_context(socket.socket(socket.AF_INET6 if dual_stack else socket.AF_INET))
        if dual_stack:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if port:
            # A restarted worker must get its port back while old connections linger. That takes SO_REUSEADDR, which
            # would let two workers hold one port, so they also contend for the UDP port of the same number.
            self._reservations.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", port))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets the listener bind beside it
        return int(holder.getsockname()[1])
