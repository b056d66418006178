"""A worker's connections to relays: the WebSocket, and the tunnel that joins one to a ZeroMQ socket."""

import os
import select
import socket
import ssl
import struct
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache
from urllib.parse import urlsplit
from uuid import uuid4

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import Event, State
from websockets.uri import parse_uri

from .address import with_port
from .http import Connection, Target, TowlineError, is_loopback
from .messages import RelayAddress
from .relay_protocol import ALPN_NAME, FRAME_BYTES, PATH, QUIET, REFUSAL_HEADER, RELAY_URL, TICKET_HEADER
from .transport import ConnectionEnded, Waker

_ANSWER_SECONDS = 10.0  # the relay's process may have to start first
_BUFFER_BYTES = 1 << 18  # in each direction, after which the tunnel stops reading
_RECORD_BYTES = 1 << 14
_NUM_REMEMBERED = 64  # relays
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class RelaySocket:
    """A WebSocket to a relay, for one thread at a time. Once the waker is woken, every wait raises `ConnectionEnded`.

    It drives the protocol itself, since the library's own client would add a thread's wake-up to every message.
    """

    def __init__(self, opened: socket.socket, url: str, waker: Waker) -> None:
        opened.setblocking(False)
        self._socket = opened
        self._waker = waker
        self._protocol = ClientProtocol(parse_uri(f"ws{url.removeprefix('http')}{PATH}"), logger=QUIET)
        self._events: deque[Event] = deque()
        self._unsent: deque[bytes] = deque()

    def handshake(self, ticket: str | None) -> None:
        request = self._protocol.connect()
        if ticket is not None:
            request.headers[TICKET_HEADER] = ticket
        self._protocol.send_request(request)
        response = self._next_event(_ANSWER_SECONDS, "it did not answer")
        if self._protocol.handshake_exc is not None:
            assert isinstance(response, Response)
            raise ConnectionEnded(_refusal(response))

    def round_trip(self) -> float:
        self._raise_if_closed()
        started = time.perf_counter()
        self._protocol.send_ping(b"")
        self._await_frame(Opcode.PONG, _ANSWER_SECONDS, "it did not answer")
        return time.perf_counter() - started

    def await_pairing(self, seconds: float) -> None:
        self._await_frame(Opcode.TEXT, seconds, "it did not answer")

    def carry(self, local: socket.socket) -> None:
        """Passes bytes both ways until `local` closes. Raises `ConnectionEnded` if the relay's side ends first."""
        local.setblocking(False)
        arrived = bytearray()
        poller = select.poll()
        poller.register(self._waker, select.POLLIN)
        while True:
            while self._events:
                event = self._events.popleft()
                if isinstance(event, Frame) and event.opcode in (Opcode.BINARY, Opcode.CONT):
                    arrived += event.data
            try:
                if arrived:
                    del arrived[: local.send(arrived)]
            except BlockingIOError:
                pass
            except OSError:
                return
            self._raise_if_closed()
            self._write()
            takes_more = len(arrived) < _BUFFER_BYTES
            poller.register(self._socket, select.POLLIN * takes_more | select.POLLOUT * bool(self._unsent))
            poller.register(local, select.POLLIN * (not self._unsent) | select.POLLOUT * bool(arrived))
            for descriptor, flags in poller.poll():
                if descriptor == self._waker.fileno():
                    return
                if flags == select.POLLOUT:
                    continue
                if descriptor == self._socket.fileno():
                    self._read()
                elif not self._take(local):
                    return

    def _take(self, local: socket.socket) -> bool:
        """False once `local` has closed."""
        try:
            data = memoryview(local.recv(_BUFFER_BYTES))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self._raise_if_closed()
        for start in range(0, len(data), FRAME_BYTES):
            self._protocol.send_binary(data[start : start + FRAME_BYTES])
        return bool(data)

    def _await_frame(self, opcode: Opcode, seconds: float, if_late: str) -> None:
        deadline = time.monotonic() + seconds
        while getattr(self._next_event(deadline - time.monotonic(), if_late), "opcode", None) is not opcode:
            pass

    def _next_event(self, seconds: float, if_late: str) -> Event:
        deadline = time.monotonic() + seconds
        poller = select.poll()
        poller.register(self._waker, select.POLLIN)
        while not self._events:
            self._raise_if_closed()
            self._write()
            poller.register(self._socket, select.POLLIN | select.POLLOUT * bool(self._unsent))
            left = deadline - time.monotonic()
            if left <= 0 or not (ready := dict(poller.poll(1000 * left))):
                raise ConnectionEnded(if_late)
            if self._waker.fileno() in ready:
                raise ConnectionEnded("given up")
            self._read()
        return self._events.popleft()

    def _read(self) -> None:
        try:
            for _ in range(_BUFFER_BYTES // _RECORD_BYTES):  # TLS gives one record at a time
                if data := self._socket.recv(_RECORD_BYTES):
                    self._protocol.receive_data(data)
                else:
                    self._protocol.receive_eof()
                if len(data) < FRAME_BYTES:
                    break
        except _WOULD_BLOCK:
            pass
        except OSError:
            self._protocol.receive_eof()
        self._events += self._protocol.events_received()

    def _write(self) -> None:
        self._unsent += filter(None, self._protocol.data_to_send())
        try:
            while self._unsent:
                sent = self._socket.send(self._unsent[0])
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
        except _WOULD_BLOCK:
            pass
        except OSError:  # the next read finds the end, after the relay's reason if it gave one
            self._unsent.clear()

    def _raise_if_closed(self) -> None:
        protocol = self._protocol
        if protocol.close_rcvd is not None and protocol.close_rcvd.reason:
            raise ConnectionEnded(protocol.close_rcvd.reason)
        if protocol.state in (State.CLOSING, State.CLOSED) or protocol.handshake_exc is not None:
            raise ConnectionEnded("the connection to it was closed")


def _refusal(response: Response) -> str:
    if REFUSAL_HEADER in response.headers:
        return bytes(response.body or b"")[:500].decode(errors="replace").strip().rstrip(".")
    answer = f"{response.status_code} {response.reason_phrase[:50]}"
    return f"a proxy or another server answered {answer}. A proxy must pass WebSockets on to {PATH}"


class RelayClient:
    """Reaches the coordinator's own relay as the worker's calls reach the coordinator, and any other by its pin."""

    def __init__(self, coordinator: Connection) -> None:
        self._coordinator = coordinator
        self._connection_to = lru_cache(_NUM_REMEMBERED)(Connection)  # each learns whether it needs a forward proxy

    @contextmanager
    def connect(self, relay: RelayAddress, ticket: str | None, waker: Waker) -> Iterator[RelaySocket]:
        """Raises `ConnectionEnded` with the cause. Without a ticket, the socket is good only for round trips."""
        # Or a coordinator could have this worker request any page on its network, and be told the status.
        if relay.url is not None and not RELAY_URL.fullmatch(relay.url):
            raise ConnectionEnded("its URL is not an address with a pin")
        try:
            connection = self._coordinator if relay.url is None else self._connection_to(self._from_here(relay.url))
            # A TLS proxy may refuse a client that offers no protocol which it knows.
            opened = connection.open_socket([ALPN_NAME, "http/1.1"])
        except TowlineError as error:
            if relay.url is not None and isinstance(cause := error.__cause__, OSError):
                raise ConnectionEnded(f"no answer from it ({cause.strerror or cause})") from None
            raise ConnectionEnded(str(error).rstrip(".")) from None
        with opened:
            relay_socket = RelaySocket(opened, connection.url, waker)
            relay_socket.handshake(ticket)
            yield relay_socket

    def _from_here(self, url: str) -> str:
        """A relay that joined over loopback is on the coordinator's machine."""
        Target.parse(url)  # a relay gives its own URL, and a bad one must not end the worker
        parts, host = urlsplit(url), urlsplit(self._coordinator.url).hostname or ""
        if not is_loopback(parts.hostname or "") or is_loopback(host):
            return url
        return parts._replace(netloc=with_port(host, parts.port or 443)).geturl()


class Tunnel:
    """Passes one ZeroMQ connection to `address` through a paired socket, on a thread of its own.

    The address is a unix socket that admits only this process, once. The worker's listener has no part in it.
    """

    def __init__(self, relay_socket: RelaySocket, waker: Waker) -> None:
        """Wake `waker`, which is the socket's too, before `close`."""
        self.cause: str | None = None  # why the relay's side ended, set before ZeroMQ can notice
        self._relay_socket = relay_socket
        self._waker = waker
        with ExitStack() as stack:
            self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            if sys.platform == "linux":  # an abstract name needs no writable folder
                self.address = f"ipc://@towline-{uuid4().hex}"
                self._listener.bind(self.address.replace("ipc://@", "\0"))
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="towline-", dir="/tmp"))
                self.address = f"ipc://{folder}/link"
                self._listener.bind(f"{folder}/link")
            self._listener.listen()
            self._listening = stack.pop_all()
        self._thread = threading.Thread(target=self._run, name="ring-tunnel", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        with self._listening:
            local = self._accept()
        if local is not None:
            with closing(local):
                try:
                    self._relay_socket.carry(local)
                except ConnectionEnded as error:
                    self.cause = str(error)

    def _accept(self) -> socket.socket | None:
        poller = select.poll()
        for source in (self._listener, self._waker):
            poller.register(source, select.POLLIN)
        while self._waker.fileno() not in dict(poller.poll()):
            with suppress(ConnectionError):
                local, _ = self._listener.accept()
                if _is_from_this_process(local):
                    return local
                local.close()
        return None


def _is_from_this_process(local: socket.socket) -> bool:
    if sys.platform != "linux":  # its folder is private
        return True
    pid, _, _ = struct.unpack("3i", local.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(pid == os.getpid())
