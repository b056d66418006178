"""One call to another worker's port: an encrypted connection that is made once and never mended."""

from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

import zmq
from zmq.utils.monitor import recv_monitor_message

from .address import with_port
from .messages import Member
from .wire import Alarm, Keys, Parts, Socket, open_socket, send_parts

CONNECT_SECONDS = 2.0  # for TCP alone; enough to send a lost first packet again

_EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_CLOSED
    | zmq.EVENT_DISCONNECTED
)


class CallEnded(Exception):
    """The call did not get through, was cut off, or was given up."""


class NotAdmitted(CallEnded):
    """The right worker answered, but has not been told of this one."""


class Call:
    """For one thread at a time, but for `wait_for_end`. All that waits raises `CallEnded` once the alarm rings."""

    def __init__(self, dealer: Socket, monitor: Socket, alarm: Alarm) -> None:
        self._dealer = dealer
        self._monitor = monitor
        self._alarm = alarm
        self._parts = Parts()

    def send(self, message: bytes) -> None:
        send_parts(self._dealer, message)

    def has_message(self, seconds: float | None) -> bool:
        ready = self._wait([self._dealer, self._monitor], seconds)
        if self._monitor in ready and not self._dealer.poll(0):
            raise CallEnded("the connection was lost")
        return bool(ready)

    def receive(self, seconds: float | None = None) -> bytes:
        while self.has_message(seconds):
            if (message := self._parts.add(self._dealer.recv())) is not None:
                return message
        raise CallEnded("no answer")

    def wait_for_end(self) -> None:
        """Another thread may send meanwhile."""
        self._wait([self._monitor], None)

    def connect(self, peer: Member, patience: float) -> None:
        try:
            self._dealer.curve_serverkey = peer.public_key.encode()
            self._dealer.ipv6 = ":" in peer.address
            self._dealer.routing_id = uuid4().hex.encode()  # so that no other caller can guess it
            self._dealer.connect(f"tcp://{with_port(peer.address, peer.port)}")
        except zmq.ZMQError as error:
            raise CallEnded(f"its address or key is not valid: {error}") from None
        if self._next_event(CONNECT_SECONDS) != zmq.EVENT_CONNECTED:
            raise CallEnded("refused, or no route")
        event = self._next_event(patience)
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise NotAdmitted("not admitted")
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise CallEnded("the port is open, but that worker does not answer on it")

    def _next_event(self, seconds: float) -> int:
        if not self._wait([self._monitor], seconds):
            raise CallEnded("no answer")
        return recv_monitor_message(self._monitor)["event"]

    def _wait(self, sockets: list[Socket], seconds: float | None) -> list[Socket]:
        ready, _, _ = zmq.select([*sockets, self._alarm.fileno()], [], [], seconds)
        if self._alarm.fileno() in ready:
            raise CallEnded("given up")
        return ready


@contextmanager
def dial(keys: Keys, peer: Member, silence: float, alarm: Alarm) -> Iterator[Call]:
    with open_socket(zmq.DEALER, keys, silence, _EVENTS) as (dealer, monitor):
        call = Call(dealer, monitor, alarm)
        call.connect(peer, silence)
        yield call
