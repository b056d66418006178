"""The relay itself: it pairs the two ends of an edge by their tickets, and passes their bytes on. It dials nothing."""

import asyncio
import re
import socket
import ssl
from collections.abc import Callable
from http import HTTPStatus
from typing import cast

from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from ...comm.relay_protocol import (
    FRAME_BYTES,
    MIN_PAIRING_SECONDS,
    PAIRED,
    QUIET,
    REFUSAL_HEADER,
    TICKET_HEADER,
    CarriedEdge,
    EdgeTable,
    epoch_of,
)
from ...comm.secrets import digest_of

# A connection is pending until its ticket is admitted. A probe is pending throughout.
MAX_PENDING = 128
PENDING_SECONDS = 10.0
MAX_UNPAIRED_BYTES = 16 << 10
TABLE_SECONDS = 5.0  # for which a ticket of a new epoch waits for the table that has it
_BUFFER_BYTES = 256 << 10  # unsent to one end, after which the other is not read
_CLOSING_SECONDS = 1.0  # for a refusal or a reason to be sent
_IDLE_IN_SILENCES = 2  # heartbeats cross five times in one

_UPGRADE = re.compile(rb"\r\nupgrade:[ \t]*websocket", re.IGNORECASE)
_NO_UPGRADE = (
    "The request reached the relay without its Upgrade header, which a proxy must pass on. In nginx, add: "
    'proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection "upgrade";'
)


def refusal(status: HTTPStatus, cause: str) -> bytes:
    """A whole HTTP response. Its header tells it from a proxy's."""
    lines = [f"HTTP/1.1 {status.value} {status.phrase}", f"{REFUSAL_HEADER}: 1", "Content-Type: text/plain"]
    lines += [f"Content-Length: {len(cause) + 1}", "Connection: close", "", f"{cause}\n"]
    return "\r\n".join(lines).encode()


def tls_context(certificate: bytes, key: bytes) -> ssl.SSLContext:
    """From the files at these paths."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


class Relay:
    """Make it and use it on one event loop."""

    def __init__(self) -> None:
        self.epoch = 0
        self.edges: dict[bytes, CarriedEdge] = {}  # by the digest of either ticket
        self.admitted: dict[bytes, _End] = {}  # by the digest of its ticket
        self.pending: dict[_End, None] = {}  # oldest first

    def adopt(self, connection: socket.socket, tls: ssl.SSLContext | None, head: bytes = b"") -> None:
        """Takes over an accepted connection, of which `head` has been read."""
        self.pending[_End(self, connection, tls, head)] = None
        if len(self.pending) > MAX_PENDING:
            next(iter(self.pending)).abort()

    def set_table(self, table: EdgeTable) -> None:
        self.epoch = table.epoch
        self.edges = {digest: edge for edge in table.edges for digest in edge.digests}
        for end in [end for digest, end in self.admitted.items() if digest not in self.edges]:
            end.close("its epoch has ended")
        for end in list(self.pending):
            end.answer()

    def close(self) -> None:
        for end in [*self.pending, *self.admitted.values()]:
            end.abort()


class _End(asyncio.Protocol):
    """One connection, which has one timer running from first to last."""

    def __init__(self, relay: Relay, connection: socket.socket, tls: ssl.SSLContext | None, head: bytes) -> None:
        self._relay = relay
        self._loop = asyncio.get_running_loop()
        self._protocol = ServerProtocol(origins=[None], max_size=FRAME_BYTES, logger=QUIET)
        self._head: bytes | None = head  # until the request is whole
        self._request: Request | None = None  # until it is answered
        self._num_unpaired_bytes = 0
        self._digest: bytes | None = None
        self._other: _End | None = None
        self._transport: asyncio.Transport | None = None
        self._is_stalled = self._is_closing = self._has_moved = False
        self._timer = self._loop.call_later(PENDING_SECONDS, self.abort)
        self._table_due = self._loop.time() + TABLE_SECONDS
        self._socket: socket.socket | None = connection  # until the loop has it
        self._opening = self._loop.create_task(self._open(tls))

    async def _open(self, tls: ssl.SSLContext | None) -> None:
        connection, self._socket = self._socket, None
        assert connection is not None
        try:
            await self._loop.connect_accepted_socket(lambda: self, connection, ssl=tls)
        except OSError:
            self.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_BUFFER_BYTES)
        if self._is_closing:
            self._transport.abort()
        elif head := self._head:
            self._head = b""
            self.data_received(head)

    def data_received(self, data: bytes) -> None:
        if self._other is None:
            self._num_unpaired_bytes += len(data)
        if self._is_closing:
            return
        if self._num_unpaired_bytes > MAX_UNPAIRED_BYTES:
            self.abort()
        elif self._head is None:
            self._receive(data)
        elif b"\r\n\r\n" not in (head := self._head + data):
            self._head = head
        elif _UPGRADE.search(head):
            self._head = None
            self._receive(head)
        else:  # `websockets` would hang up on the HTTP/1.0 that nginx speaks by default
            self._refuse(HTTPStatus.UPGRADE_REQUIRED, _NO_UPGRADE)

    def _receive(self, data: bytes) -> None:
        self._has_moved = True
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Request):
                self._request = event
                self.answer()
            elif isinstance(event, Frame) and event.opcode in (Opcode.BINARY, Opcode.CONT):
                if self._other is None:
                    self.close("data came before the pairing")
                    return
                self._other._protocol.send_binary(event.data)
        if self._other is not None:
            self._other._flush()
        if self._is_stalled:
            self._protocol.data_to_send()  # pongs, which would pile up
        self._flush()
        if self._protocol.state is State.CLOSING or self._protocol.eof_sent:
            self.close("")

    def pause_writing(self) -> None:
        self._is_stalled = True
        if self._other is not None and self._other._transport is not None:
            self._other._transport.pause_reading()

    def resume_writing(self) -> None:
        self._is_stalled = False
        if self._other is not None and self._other._transport is not None:
            self._other._transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.abort()

    def answer(self, may_wait: bool = True) -> None:
        """Admits or refuses the request, if one is waiting and the table can tell."""
        if (request := self._request) is None or self._is_closing:
            return
        relay, ticket = self._relay, next(iter(request.headers.get_all(TICKET_HEADER)), None)
        if ticket is None:
            self._accept(request)
            return
        digest, epoch = digest_of(ticket), epoch_of(ticket)
        if digest in relay.admitted:
            self._refuse(HTTPStatus.CONFLICT, "This ticket is in use.")
        elif edge := relay.edges.get(digest):
            if self._accept(request):
                self._admit(digest, edge)
        elif may_wait and epoch is not None and epoch > relay.epoch:
            self._after(self._table_due - self._loop.time(), lambda: self.answer(may_wait=False))
        elif epoch is None:
            self._refuse(HTTPStatus.FORBIDDEN, "That is not a relay's ticket.")
        else:
            why = "has ended, or has no such edge here" if epoch <= relay.epoch else "the relay has not heard of"
            self._refuse(HTTPStatus.FORBIDDEN, f"The ticket is unknown: it is for epoch {epoch}, which {why}.")

    def close(self, reason: str) -> None:
        if self._is_closing:
            return
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(CloseCode.GOING_AWAY, reason)
        self._flush()
        self._retire(reason)
        if self._transport is not None:
            self._transport.close()
        self._after(_CLOSING_SECONDS, self.abort)  # a stalled reader would never let it finish

    def abort(self) -> None:
        self._retire("")
        self._relay.pending.pop(self, None)
        self._timer.cancel()
        if self._socket is not None:
            self._socket.close()
        if self._transport is not None:
            self._transport.abort()
        else:
            self._opening.cancel()

    def _retire(self, reason: str) -> None:
        self._is_closing = True
        if self._digest is not None:
            del self._relay.admitted[self._digest]
        other, self._other, self._digest = self._other, None, None
        if other is not None:
            other._other = None
            other.close(reason or "the other end's connection was closed")

    def _accept(self, request: Request) -> bool:
        self._request = None
        self._protocol.send_response(self._protocol.accept(request))
        self._flush()
        if self._protocol.state is not State.OPEN:
            self.close("")
        return not self._is_closing

    def _refuse(self, status: HTTPStatus, cause: str) -> None:
        if self._transport is not None:
            self._transport.write(refusal(status, cause))
        self.close("")

    def _admit(self, digest: bytes, edge: CarriedEdge) -> None:
        relay = self._relay
        del relay.pending[self]
        self._digest, relay.admitted[digest] = digest, self
        if (other := relay.admitted.get(edge.digests[edge.digests[0] == digest])) is None:
            seconds = max(edge.silence, MIN_PAIRING_SECONDS)
            self._after(seconds, lambda: self.close(f"the other end did not connect in {seconds:g} s"))
            return
        self._other, other._other = other, self
        for end in (self, other):
            end._protocol.send_text(PAIRED.encode())
            end._flush()
        other._timer.cancel()
        self._has_moved = True
        self._watch(other, _IDLE_IN_SILENCES * edge.silence)

    def _watch(self, other: "_End", seconds: float) -> None:
        """Closes a pipe whose ends have both vanished, which no coordinator may be there to do."""
        if self._has_moved or other._has_moved:
            self._has_moved = other._has_moved = False
            self._after(seconds, lambda: self._watch(other, seconds))
        else:
            self.close(f"nothing crossed for {seconds:g} s")

    def _after(self, seconds: float, act: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, act)

    def _flush(self) -> None:
        data = b"".join(self._protocol.data_to_send())
        if data and self._transport is not None and not self._transport.is_closing():
            self._transport.write(data)
