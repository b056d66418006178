"""Accepts connections as bare sockets, and tells the relay's from the rest before any TLS is spoken."""

import asyncio
import socket
from collections.abc import Callable

from ...comm.relay_protocol import ALPN_NAME

HELLO_SECONDS = 30.0  # for a client to send its ClientHello
_BACKLOG = 2048
_PAUSE_SECONDS = 0.1  # while there is no descriptor to spare
_TLS_HANDSHAKE = 0x16
_RECORD_HEADER_BYTES, _MAX_RECORD_BYTES = 5, 1 << 14
_MARK = bytes([len(ALPN_NAME)]) + ALPN_NAME.encode()  # as the ALPN extension lists it


class Acceptor:
    def __init__(self, listener: socket.socket, take: Callable[[socket.socket], None]) -> None:
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._listener = listener
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._resume()

    def close(self) -> None:
        """Leaves the listening socket open."""
        self._loop.remove_reader(self._listener.fileno())
        if self._pause is not None:
            self._pause.cancel()

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_BACKLOG):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                self.close()
                self._pause = self._loop.call_later(_PAUSE_SECONDS, self._resume)
                return
            connection.setblocking(False)
            self._take(connection)


async def wants_relay(connection: socket.socket) -> bool:
    """Whether the ClientHello names the relay. It is left unread. Raises `OSError` if none comes in time."""
    loop, pause = asyncio.get_running_loop(), 0.001
    async with asyncio.timeout(HELLO_SECONDS):
        while True:
            try:
                hello = connection.recv(_RECORD_HEADER_BYTES + _MAX_RECORD_BYTES, socket.MSG_PEEK)
            except BlockingIOError:
                await _readable(loop, connection)
                continue
            if not hello:
                raise ConnectionResetError
            size = _RECORD_HEADER_BYTES + min(int.from_bytes(hello[3:_RECORD_HEADER_BYTES]), _MAX_RECORD_BYTES)
            if hello[0] != _TLS_HANDSHAKE or len(hello) >= size:
                return hello[0] == _TLS_HANDSHAKE and _MARK in hello
            await asyncio.sleep(pause)  # what was peeked at keeps the socket readable, so this has to poll
            pause = min(2 * pause, 0.5)


async def _readable(loop: asyncio.AbstractEventLoop, connection: socket.socket) -> None:
    ready, descriptor = asyncio.Event(), connection.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
