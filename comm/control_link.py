"""One end of an edge's control link: one encrypted connection that is made once and never mended.

Both ends dial from the moment that they learn of the edge, and say again and again whether they are ready. So a
neighbour that is loading weights is heard from, whichever of the two has the open port. The source chooses which
connection becomes the link. It prefers its own, on which it sends without handing over to another thread.
"""

import threading
import time
from collections.abc import Callable

from .address import with_port
from .dialling import Call, CallEnded, NotAdmitted, dial
from .edge import Edge, RingError, summary
from .endpoint import Endpoint
from .listener import Line
from .wire import EXPECTED, READY, UP, WAITING, Alarm

LEAST_PATIENCE = 5.0  # seconds in which one of the two ends must get through, however short the silence limit is
_HEAD_START = 0.5  # seconds for which the source waits for its own call to get through
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.2  # seconds between tries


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
        self._is_source = edge.assignment.rank == edge.source_rank
        self.peer = edge.target if self._is_source else edge.source
        self._endpoint = endpoint
        self._edge = edge
        self._key = edge.key.encode()
        self._silence = edge.assignment.silence
        self._on_up = on_up
        self._on_message = on_message
        self._on_lost = on_lost
        self._begun = self._last_heard = time.monotonic()
        self._was_expected = False
        self._pause = _FIRST_PAUSE
        self._nudged = threading.Event()
        self._alarm = Alarm()
        self._thread = threading.Thread(target=self._run, name="ring-dialler", daemon=True)

        self._lock = threading.Lock()  # guards what follows
        self._ready = False
        self._through = False  # its own call is connected
        self._settled = False  # the link is up, or never will be
        self._line: Call | Line | None = None

    def start(self) -> None:
        try:
            self._endpoint.open_door(self._key, self, self._silence)
        except RingError as error:
            self.lose(str(error))
        else:
            self._thread.start()

    def set_ready(self) -> None:
        """The link comes up once both ends have said so."""
        self._ready = True
        self._pause = _FIRST_PAUSE
        self._nudged.set()

    def send(self, message: bytes) -> None:
        """Queues a message. It is dropped if the link is down, which has been or will be reported."""
        with self._lock:
            if self._line is not None:
                self._line.send(message)

    def close(self) -> None:
        self._endpoint.close_door(self._key, self)
        with self._lock:
            self._settled = True
            line, self._line = self._line, None
            self._stop_dialling()
        if isinstance(line, Line):
            line.hang_up()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(5)
        with self._lock:
            if not self._thread.is_alive():
                self._alarm.close()

    def answer(self, line: Line, ready: bool) -> bool:
        self._last_heard = time.monotonic()
        with self._lock:
            if self._settled or not (ready and self._ready):
                return False
            if self._is_source and (self._through or self._last_heard < self._begun + _HEAD_START):
                if self._through:
                    self._nudged.set()
                return False
            self._settled, self._line = True, line
            self._stop_dialling()
        self._on_up()
        return True

    def hear(self, message: bytes) -> None:
        if not self._is_source:
            self._on_message(message)

    def lose(self, cause: str | None = None) -> None:
        self._on_lost(
            cause
            or f"the connection was closed, or was silent for {self._silence:g} s. "
            "Check that both workers are running and can reach each other."
        )

    def _run(self) -> None:
        try:
            self._keep_dialling()
        except Exception as error:  # whatever it is, the ring must not go quiet without a word
            self.lose(summary(error))

    def _keep_dialling(self) -> None:
        while not self._settled:
            try:
                with dial(self._endpoint.keys, self.peer, self._silence, self._alarm) as call:
                    if self._ask_until_up(call):
                        self._hold(call)
            except NotAdmitted:
                self._note_answer(expected=False)
            except CallEnded as error:
                if not self._settled and time.monotonic() > self._last_heard + max(self._silence, LEAST_PATIENCE):
                    self.lose(self._no_way_through(str(error)))
                    return
            self._through = False
            self._rest()

    def _ask_until_up(self, call: Call) -> bool:
        with self._lock:
            self._through = True  # from now on the source takes no call, so the two ends cannot choose differently
        while not self._settled:
            call.send((READY if self._ready else WAITING) + self._key)
            reply = call.receive()
            self._note_answer(expected=reply in (EXPECTED, UP))
            if reply == UP:
                with self._lock:
                    if not self._settled:
                        self._settled, self._line = True, call
                        return True
            self._rest()
        return False

    def _note_answer(self, expected: bool) -> None:
        self._last_heard = time.monotonic()
        if self._was_expected and not expected and not self._settled:
            self._settled = True
            self.lose(f"{self.peer.id} has left this epoch")
        self._was_expected |= expected

    def _hold(self, call: Call) -> None:
        try:
            self._on_up()
            while not self._is_source:
                self._on_message(call.receive())
            call.wait_for_end()
        except CallEnded:
            pass
        finally:
            with self._lock:
                lost, self._line = self._line is not None, None
        if lost:
            self.lose()

    def _rest(self) -> None:
        if not self._settled:
            self._nudged.wait(self._pause)
            self._nudged.clear()
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _stop_dialling(self) -> None:
        self._alarm.ring()
        self._nudged.set()

    def _no_way_through(self, why: str) -> str:
        source, target = self._edge.source, self._edge.target
        return (
            f"neither worker can dial the other (to {with_port(self.peer.address, self.peer.port)}: {why}). "
            f"Open TCP port {source.port} on {source.id} or port {target.port} on {target.id}. "
            "--port fixes a worker's port, and --advertise gives the address at which others reach it."
        )
