"""The two ends of an edge's control link: one encrypted ZeroMQ connection that is made once and never mended.

The outlet dials and says the edge's key; the inlet answers with its own; if they are equal the link is up. Each end has
a thread that sleeps until the connection changes. Messages never pass through it: they are sent and received on the
callers' threads.
"""

import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from uuid import uuid4

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from .address import listening_address, with_port
from .edge import Edge, RingError
from .endpoint import Endpoint

# ZeroMQ counts only a whole part as a sign of life, so one big part on a slow link would pass for silence.
PART_BYTES = 1 << 17
_PART_OVERHEAD = 1 << 10  # CURVE's, with room to spare
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2  # seconds between calls
_INTERRUPT = "inproc://interrupt"

_Socket = zmq.Socket[bytes]


class _End(ABC):
    def __init__(
        self,
        endpoint: Endpoint,
        edge: Edge,
        silence_limit: float,
        on_up: Callable[[], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._endpoint = endpoint
        self._edge = edge
        self._key = edge.key.encode()
        self._silence_limit = silence_limit
        self._on_up = on_up
        self._on_lost = on_lost
        self._stopped = threading.Event()
        self._lock = threading.Lock()  # held by whoever is using `_socket`
        self._socket: _Socket | None = None  # set while callers may use it
        # A context of its own keeps the allow-list to this epoch, and ending it frees the port there and then.
        self._context: zmq.Context[_Socket] = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        # No queue is bounded: a full one would block `send`, or stop the reading of heartbeats.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._alarm, self._alarm_cord = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name=f"ring-{type(self).__name__.lower()}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._alarm_cord.close()
        if self._thread is not threading.current_thread():
            self._thread.join(5)

    @abstractmethod
    def _watch(self) -> None:
        """Makes the connection and reports its loss."""

    def _run(self) -> None:
        try:
            self._watch()
        except (zmq.ZMQError, OSError, ValueError, RingError) as error:
            self._on_lost(str(error))
        finally:
            self._context.term()
            self._alarm.close()

    @contextmanager
    def _open(self, kind: int, events: int) -> Iterator[tuple[_Socket, _Socket]]:
        """A socket, and another that tells of `events` on it."""
        silence = int(self._silence_limit * 1000)
        with self._context.socket(kind) as link:
            link.ipv6 = ":" in self._edge.target.address
            link.curve_publickey = self._endpoint.public_key.encode()
            link.curve_secretkey = self._endpoint.secret_key
            link.maxmsgsize = PART_BYTES + _PART_OVERHEAD
            # ZeroMQ's own thread sends these, without the GIL. Both ends do, as an answer can be stuck behind data.
            link.heartbeat_ivl = max(silence // 5, 1)
            link.heartbeat_timeout = link.handshake_ivl = link.connect_timeout = silence
            link.reconnect_ivl = -1  # a silent reconnect would lose messages
            with link.get_monitor_socket(events, f"inproc://monitor-{uuid4()}") as monitor:
                try:
                    yield link, monitor
                finally:
                    with self._lock:
                        self._socket = None
                    link.disable_monitor()  # or ZeroMQ's thread blocks on telling a closed socket

    def _wait(self, *sockets: _Socket) -> list[_Socket]:
        """Those that can be read; none once this end is closed."""
        ready, _, _ = zmq.select([*sockets, self._alarm], [], [])
        return [] if self._stopped.is_set() else ready

    def _report_loss(self) -> None:
        self._on_lost(
            f"the connection was closed, or was silent for {self._silence_limit:g} s. "
            "Check that both workers are running and can reach each other."
        )


class Outlet(_End):
    """Calls the next rank until it answers for this epoch, however long that takes."""

    def send(self, message: bytes) -> None:
        """Queues a message. It is dropped if the link is down, which has been or will be reported."""
        view = memoryview(message)
        with self._lock, suppress(zmq.Again):
            if self._socket is not None:
                for start in range(0, len(view), PART_BYTES):
                    end = start + PART_BYTES
                    self._socket.send(view[start:end], zmq.DONTWAIT | (zmq.SNDMORE if end < len(view) else 0))

    def _watch(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self._open(zmq.DEALER, zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED) as (dealer, monitor):
                if self._call(dealer, monitor):
                    self._socket = dealer
                    self._on_up()
                    if self._wait(monitor):
                        self._report_loss()
                    return
            if self._stopped.wait(pause):
                return
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _call(self, dealer: _Socket, monitor: _Socket) -> bool:
        target = self._edge.target
        dealer.curve_serverkey = target.public_key.encode()
        dealer.connect(f"tcp://{with_port(target.address, target.port)}")
        try:
            dealer.send(self._key, zmq.DONTWAIT)
            return dealer in self._wait(dealer, monitor) and dealer.recv(zmq.DONTWAIT) == self._key
        except zmq.Again:  # already refused
            return False


class Inlet(_End):
    """Listens for the previous rank, admits no other key, and takes one connection only."""

    _caller: bytes | None = None  # the connection's routing id

    def receive(self, limit: int) -> bytes | None:
        """Waits for the next message, of at most `limit` bytes. None once closed. Call it only after `on_up`."""
        with self._lock:
            while self._socket is not None and not self._stopped.is_set():
                caller, *parts = self._socket.recv_multipart()
                if caller == self._caller:
                    if sum(map(len, parts)) > limit:
                        raise RingError(f"a message is over the limit of {limit} bytes")
                    return b"".join(parts)
        return None

    def _watch(self) -> None:
        with ExitStack() as stack:
            # CURVE admits anyone unless this socket is there to be asked.
            gate = stack.enter_context(self._context.socket(zmq.REP))
            gate.bind("inproc://zeromq.zap.01")
            interrupter = stack.enter_context(self._context.socket(zmq.DEALER))
            router, monitor = stack.enter_context(self._open(zmq.ROUTER, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED))
            router.curve_server = True
            router.bind(_INTERRUPT)
            interrupter.connect(_INTERRUPT)
            stack.callback(interrupter.send, b"")  # wakes `receive`, which holds the lock
            stack.callback(self._stopped.set)
            self._listen(router)
            self._serve(gate, router, monitor)

    def _listen(self, router: _Socket) -> None:
        where = with_port(listening_address(self._edge.target.address), self._endpoint.port)
        try:
            router.bind(f"tcp://{where}")
        except zmq.ZMQError as error:
            raise RingError(f"cannot listen on {where} ({error}). Give the worker another port.") from None

    def _serve(self, gate: _Socket, router: _Socket, monitor: _Socket) -> None:
        # Strangers come and go too, and events tell connections apart only by descriptor.
        connections: set[int] = set()
        neighbour: int | None = None
        while ready := self._wait(gate, monitor, *([router] if neighbour is None else [])):
            if gate in ready:
                self._judge(gate)
            # Read before the events, so that those of an earlier holder of its descriptor are all in.
            call = router.recv_multipart(copy=False) if router in ready else None
            while monitor.poll(0):
                event = recv_monitor_message(monitor)
                if event["event"] == zmq.EVENT_ACCEPTED:
                    connections.add(event["value"])
                    continue
                connections.discard(event["value"])
                if event["value"] == neighbour:
                    self._report_loss()
            if call is not None:
                caller, greeting = call[0].bytes, call[1]
                descriptor = int(greeting.get(zmq.SRCFD))
                if descriptor not in connections:
                    continue
                router.send_multipart([caller, self._key])
                if greeting.bytes == self._key:
                    neighbour, self._caller, self._socket = descriptor, caller, router
                    self._on_up()

    def _judge(self, gate: _Socket) -> None:
        """Answers one ZAP request (ZeroMQ RFC 27)."""
        version, request, _domain, _address, _identity, mechanism, *keys = gate.recv_multipart()
        known = mechanism == b"CURVE" and z85.encode(keys[0]).decode() == self._edge.source.public_key
        status = b"200" if known and self._caller is None else b"400"
        gate.send_multipart([version, request, status, b"", b"", b""])
