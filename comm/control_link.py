"""One end of an edge's control link: a single encrypted connection, which is never reconnected.

Both ends dial as soon as they have their assignment, and keep sending whether they are ready. So a neighbour that is
loading weights is known to be alive, whichever of the two has the open port. The source chooses which connection
becomes the link. It prefers its outbound one, because sending on an inbound one goes through the listener's thread.
"""

import threading
import time
from collections.abc import Callable

from .address import with_port
from .edge import Edge, RingError, summary
from .endpoint import Endpoint, InboundConnection
from .transport import EXPECTED, READY, UP, WAITING, ConnectionEnded, NotAdmitted, OutboundConnection, Waker, dial

MIN_CONNECT_SECONDS = 5.0  # for either end to connect, however short the silence timeout is
_PREFER_OUTBOUND_SECONDS = 0.5  # for which the source waits for its outbound connection
_FIRST_PAUSE, _MAX_PAUSE = 0.002, 0.2  # seconds between tries


class ControlLink:
    """The callbacks run on its own thread or the listener's, and must not block. Only the target gets messages."""

    def __init__(
        self,
        endpoint: Endpoint,
        edge: Edge,
        on_up: Callable[[], None],
        on_message: Callable[[bytes], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._is_source = edge.is_outgoing
        self.peer = edge.peer
        self._endpoint = endpoint
        self._edge = edge
        self._key = edge.key.encode()
        self._silence = edge.assignment.silence
        self._on_up = on_up
        self._on_message = on_message
        self._on_lost = on_lost
        self._started = self._last_heard = time.monotonic()
        self._was_expected = False
        self._pause = _FIRST_PAUSE
        self._retry_now = threading.Event()
        self._waker = Waker()
        self._thread = threading.Thread(target=self._run, name="ring-dialler", daemon=True)

        self._lock = threading.Lock()  # guards what follows
        self._ready = False
        self._outbound_connected = False
        self._decided = False  # the link is up, or never will be
        self._connection: OutboundConnection | InboundConnection | None = None

    def start(self) -> None:
        try:
            self._endpoint.register(self._key, self, self._silence)
        except RingError as error:
            self.on_lost(str(error))
        else:
            self._thread.start()

    def set_ready(self) -> None:
        """The link comes up once both ends have said so."""
        self._ready = True
        self._pause = _FIRST_PAUSE
        self._retry_now.set()

    def send(self, message: bytes) -> None:
        """Queues a message. It is dropped if the link is down, which has been or will be reported."""
        with self._lock:
            if self._connection is not None:
                self._connection.send(message)

    def close(self) -> None:
        self._endpoint.unregister(self._key, self)
        with self._lock:
            self._decided = True
            connection, self._connection = self._connection, None
            self._stop_dialling()
        if isinstance(connection, InboundConnection):
            connection.disconnect()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(5)
        with self._lock:
            if not self._thread.is_alive():
                self._waker.close()

    def accept(self, connection: InboundConnection, ready: bool) -> bool:
        self._last_heard = time.monotonic()
        with self._lock:
            if self._decided or not (ready and self._ready):
                return False
            if self._is_source and self._outbound_connected:
                self._retry_now.set()
                return False
            if self._is_source and self._last_heard < self._started + _PREFER_OUTBOUND_SECONDS:
                return False
            self._decided, self._connection = True, connection
            self._stop_dialling()
        self._on_up()
        return True

    def on_message(self, message: bytes) -> None:
        if not self._is_source:
            self._on_message(message)

    def on_lost(self, cause: str | None = None) -> None:
        self._on_lost(
            cause
            or f"the connection was closed, or was silent for {self._silence:g} s. "
            "Check that both workers are running and can reach each other."
        )

    def _run(self) -> None:
        try:
            self._keep_dialling()
        except Exception as error:  # the ring must learn of it, or it would hang
            self.on_lost(summary(error))

    def _keep_dialling(self) -> None:
        while not self._decided:
            try:
                with dial(self._endpoint.keys, self.peer, self._silence, self._waker) as connection:
                    if self._handshake(connection):
                        self._serve(connection)
            except NotAdmitted:
                self._on_reply(expected=False)
            except ConnectionEnded as error:
                if not self._decided and time.monotonic() > self._last_heard + max(self._silence, MIN_CONNECT_SECONDS):
                    self.on_lost(self._unreachable_message(str(error)))
                    return
            self._outbound_connected = False
            self._back_off()

    def _handshake(self, connection: OutboundConnection) -> bool:
        with self._lock:
            self._outbound_connected = True  # the source now accepts no inbound one, so both ends choose the same
        while not self._decided:
            connection.send((READY if self._ready else WAITING) + self._key)
            reply = connection.receive()
            self._on_reply(expected=reply in (EXPECTED, UP))
            if reply == UP:
                with self._lock:
                    if not self._decided:
                        self._decided, self._connection = True, connection
                        return True
            self._back_off()
        return False

    def _on_reply(self, expected: bool) -> None:
        self._last_heard = time.monotonic()
        if self._was_expected and not expected and not self._decided:
            self._decided = True
            self.on_lost(f"{self.peer.id} has left this epoch")
        self._was_expected |= expected

    def _serve(self, connection: OutboundConnection) -> None:
        try:
            self._on_up()
            while not self._is_source:
                self._on_message(connection.receive())
            connection.wait_for_end()
        except ConnectionEnded:
            pass
        finally:
            with self._lock:
                lost, self._connection = self._connection is not None, None
        if lost:
            self.on_lost()

    def _back_off(self) -> None:
        if not self._decided:
            self._retry_now.wait(self._pause)
            self._retry_now.clear()
            self._pause = min(2 * self._pause, _MAX_PAUSE)

    def _stop_dialling(self) -> None:
        self._waker.wake()
        self._retry_now.set()

    def _unreachable_message(self, why: str) -> str:
        source, target = self._edge.source, self._edge.target
        return (
            f"neither worker can dial the other (to {with_port(self.peer.address, self.peer.port)}: {why}). "
            f"Open TCP port {source.port} on {source.id} or port {target.port} on {target.id}. "
            "--port fixes a worker's port, and --advertise gives the address at which others reach it."
        )
