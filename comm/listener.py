"""A worker's one open port. Its thread answers probes, and puts neighbours through to their edges."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Protocol

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from .address import with_port
from .callers import Callers
from .edge import RingError, summary
from .messages import Member
from .wire import EXPECTED, HEARD, PROBE, READY, UP, WAITING, Alarm, Keys, Parts, open_socket, send_parts

_PATROL_SECONDS = 0.05  # between looks at the guests, while there are any


class Door(Protocol):
    """This worker's end of an edge. The listener's thread calls it, so it must not block."""

    peer: Member

    def answer(self, line: "Line", ready: bool) -> bool:
        """The neighbour calls. True takes the line for the edge."""

    def hear(self, message: bytes) -> None: ...

    def lose(self, cause: str | None = None) -> None: ...


@dataclass
class Admissions:
    """Who may call. Other threads replace these fields whole, so the listener needs no lock."""

    doors: dict[bytes, Door] = field(default_factory=dict)  # by the edge's key
    probers: frozenset[str] = frozenset()
    on_probe: Callable[[str], None] = lambda key: None

    def __contains__(self, key: str) -> bool:
        return key in self.probers or any(door.peer.public_key == key for door in self.doors.values())


@dataclass(eq=False)
class Line:
    """An admitted caller's connection."""

    listener: "Listener"
    name: bytes  # its routing id
    descriptor: int
    knocked_at: Door | None = None
    door: Door | None = None  # that has taken it
    parts: Parts = field(default_factory=Parts)

    def send(self, message: bytes) -> None:
        self.listener.post(lambda: self.listener.send(self, message))

    def hang_up(self) -> None:
        self.listener.post(lambda: self.listener.hang_up(self))


class Listener:
    """`send` and `hang_up` are for its own thread. Others go through a `Line`."""

    def __init__(self, keys: Keys, address: str, port: int, silence: float, admissions: Admissions) -> None:
        self.silence = silence
        self._port = port
        self._admissions = admissions
        self._lines: dict[bytes, Line] = {}
        self._errands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._closed = False
        with ExitStack() as stack:
            self._alarm = stack.enter_context(closing(Alarm()))
            self._callers = stack.enter_context(closing(Callers(port)))
            events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
            self._router, self._monitor = stack.enter_context(open_socket(zmq.ROUTER, keys, silence, events))
            # CURVE admits anyone unless this socket is there to be asked.
            self._gate = stack.enter_context(self._router.context.socket(zmq.REP))
            self._gate.bind("inproc://zeromq.zap.01")
            self._router.curve_server = True
            self._bind(address)
            self._owned = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="listener", daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return not self._closed

    def post(self, errand: Callable[[], None]) -> None:
        """Has the listener's thread run it."""
        if not self._closed:
            self._errands.put(errand)
            self._alarm.ring()

    def close(self) -> None:
        self.post(lambda: setattr(self, "_closed", True))
        self._thread.join()

    def listen_also(self, address: str) -> None:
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

    def send(self, line: Line, message: bytes) -> None:
        if self._lines.get(line.name) is line:
            send_parts(self._router, message, to=line.name)

    def hang_up(self, line: Line) -> None:
        if self._lines.get(line.name) is line:
            del self._lines[line.name]
            self._callers.hang_up(line.descriptor)

    def _run(self) -> None:
        cause = "this worker has stopped listening"
        try:
            self._serve()
        except Exception as error:  # whatever it is, no ring may go quiet without a word
            cause = f"{cause} ({summary(error)})"
            raise
        finally:
            self._closed = True
            self._owned.close()
            for door in self._admissions.doors.values():
                door.lose(cause)

    def _serve(self) -> None:
        sources = [(each, zmq.POLLIN) for each in (self._router, self._monitor, self._gate, self._alarm.fileno())]
        next_patrol = 0.0
        while not self._closed:
            wait = int(_PATROL_SECONDS * 1000) if self._callers.has_guests else -1
            ready: set[object] = {source for source, _ in zmq.zmq_poll(sources, wait)}
            if self._router in ready:
                self._take_message()
            if self._monitor in ready:
                self._take_events()
            if self._gate in ready and self._router not in ready:  # or a guest could pile up floods by calling again
                self._judge()
            if self._alarm.fileno() in ready:
                self._alarm.reset()
                while not self._errands.empty():
                    self._errands.get()()
            if self._callers.has_guests and time.monotonic() > next_patrol:
                self._callers.hang_up_on_floods()
                next_patrol = time.monotonic() + _PATROL_SECONDS / 2

    def _take_message(self) -> None:
        with suppress(zmq.Again):
            name = self._router.recv(zmq.DONTWAIT)
            line = self._lines.get(name)
            if line is None or line.door is None:
                self._greet(name, self._router.recv_multipart(copy=False)[0])
            elif (message := line.parts.add(self._router.recv_multipart()[0])) is not None:
                line.door.hear(message)

    def _greet(self, name: bytes, frame: zmq.Frame) -> None:
        self._take_events()  # which tell connections apart only by descriptor, so all so far must be in
        descriptor, key = int(frame.get(zmq.SRCFD)), str(frame.get("User-Id"))
        if not self._callers.is_guest(descriptor):
            return
        line = self._lines.setdefault(name, Line(self, name, descriptor))
        if (message := line.parts.add(frame.bytes)) is None:
            return
        kind, door = message[:1], self._admissions.doors.get(message[1:])
        if key not in self._admissions or kind not in (PROBE, WAITING, READY):
            self.hang_up(line)
        elif kind == PROBE:
            self._admissions.on_probe(key)
            self.send(line, HEARD)
        elif door is None or door.peer.public_key != key:
            self.send(line, HEARD)
        # A first knock may be from a caller that has gone, and left its descriptor to another. A second proves not.
        elif door.answer(line, kind == READY and line.knocked_at is door):
            line.door = door
            self._callers.promote(descriptor)
            self.send(line, UP)
        else:
            line.knocked_at = door
            self.send(line, EXPECTED)

    def _take_events(self) -> None:
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._callers.add(event["value"])
                continue
            self._callers.forget(event["value"])
            for line in [line for line in self._lines.values() if line.descriptor == event["value"]]:
                del self._lines[line.name]
                if line.door is not None:
                    line.door.lose()

    def _judge(self) -> None:
        """Answers one ZAP request (ZeroMQ RFC 27). The key becomes the User-Id of the caller's messages."""
        version, request, _domain, _address, _identity, mechanism, *keys = self._gate.recv_multipart()
        key = z85.encode(keys[0]) if mechanism == b"CURVE" else b""
        status = b"200" if key.decode() in self._admissions else b"400"
        self._gate.send_multipart([version, request, status, b"", key, b""])
