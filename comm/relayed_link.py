"""One end of a relayed edge's control link: the same CURVE connection as on a direct edge, through a tunnel.

Both ends connect to the relay as soon as they have their assignment, so ZeroMQ's heartbeats show a neighbour to be
alive while it loads weights. Neither dials the other, whose address may belong to some other machine here.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

from .edge import Edge, summary
from .relay_protocol import MIN_PAIRING_SECONDS
from .transport import READY, ConnectionEnded, Keys, OutboundConnection, Waker, dial_tunnel
from .tunnel import RelayClient, RelaySocket, Tunnel

_SPARE_SECONDS = 2.0  # past the relay's own limit on pairing, so that its reason comes first


class RelayedLink:
    """Used as a `ControlLink` is. The callbacks run on its own thread, and must not block."""

    def __init__(
        self,
        keys: Keys,
        relays: RelayClient,
        edge: Edge,
        on_up: Callable[[], None],
        on_message: Callable[[bytes], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._keys = keys
        self._relays = relays
        self._is_source = edge.is_outgoing
        self._peer = edge.peer
        self._relayed = edge.assignment.relayed[edge.source_rank]
        self._silence = edge.assignment.silence
        self._on_up = on_up
        self._on_message = on_message
        self._on_lost = on_lost
        self._thread = threading.Thread(target=self._run, name="ring-relayed", daemon=True)

        self._lock = threading.Lock()  # guards what follows
        self._stop, self._ready = Waker(), Waker()
        self._is_paired = self._closed = False
        self._connection: OutboundConnection | None = None

    def start(self) -> None:
        self._thread.start()

    def set_ready(self) -> None:
        with self._lock:
            self._ready.wake()

    def send(self, message: bytes) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.send(message)

    def close(self) -> None:
        with self._lock:
            self._closed, self._connection = True, None
            self._stop.wake()
        # Before that, it may be inside a DNS query or a connect, which nothing interrupts.
        if self._is_paired and self._thread is not threading.current_thread():
            self._thread.join(5)

    def _run(self) -> None:
        try:
            with self._relays.connect(self._relayed.relay, self._relayed.ticket, self._stop) as relay_socket:
                relay_socket.await_pairing(max(self._silence, MIN_PAIRING_SECONDS) + _SPARE_SECONDS)
                self._is_paired = True
                cause = self._carry(relay_socket)
        except Exception as error:  # the ring must learn of it, or it would hang
            cause = summary(error)
        with self._lock:
            self._stop.close()
            self._ready.close()
        if not self._closed:
            self._on_lost(f"through relay {self._relayed.relay.id}, {cause}")

    def _carry(self, relay_socket: RelaySocket) -> str:
        """Returns why it ended."""
        with ExitStack() as stack:
            tunnel = stack.enter_context(closing(Tunnel(relay_socket, self._stop)))
            stack.callback(self._stop.wake)
            try:
                with dial_tunnel(
                    self._keys, self._peer, tunnel.address, not self._is_source, self._silence, self._stop
                ) as connection:
                    self._serve(connection)
            except ConnectionEnded as error:
                return tunnel.cause or str(error)
            return tunnel.cause or f"nothing came from {self._peer.id} for {self._silence:g} s"

    def _serve(self, connection: OutboundConnection) -> None:
        try:
            connection.wait_for(self._ready)
            connection.send(READY)
            connection.receive()  # the other end's
            with self._lock:
                self._connection = None if self._closed else connection
            self._on_up()
            while not self._is_source:
                self._on_message(connection.receive())
            connection.wait_for_end()
        except ConnectionEnded:
            pass
        finally:
            with self._lock:
                self._connection = None
