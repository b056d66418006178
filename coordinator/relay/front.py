"""The relay's share of the coordinator's port: its connections are picked out, and handed to its process."""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ...comm.relay_protocol import PATH
from ..plain_http import is_plain, refuse_plain
from .accepting import Acceptor, wants_relay
from .built_in import BuiltInRelay
from .pipes import refusal

_REQUEST = re.compile(f"GET /+{PATH.lstrip('/')} ".encode())
_BEHIND_TLS = (
    "The relay cannot be reached through a proxy that speaks TLS to the coordinator. "
    "Start the coordinator with --no-tls behind the proxy, or have the proxy pass TCP on as it is."
)


def handing_over(protocol: type[HttpToolsProtocol], relay: BuiltInRelay) -> type[HttpToolsProtocol]:
    """For plain HTTP, where any request may be the relay's: a proxy reuses its connections."""

    class HandingOver(protocol):  # type: ignore[valid-type,misc]
        _in_request = False

        def data_received(self, data: bytes) -> None:
            if self._in_request or not _REQUEST.match(data) or not (self.cycle is None or self.cycle.response_complete):
                super().data_received(data)
            elif self.scheme == "https":  # its keys cannot go with the descriptor
                self.transport.write(refusal(HTTPStatus.MISDIRECTED_REQUEST, _BEHIND_TLS))
                self.transport.close()
            else:
                relay.hand_over(socket.socket(fileno=os.dup(self.transport.get_extra_info("socket").fileno())), data)
                self.transport.abort()

        def on_message_begin(self) -> None:
            self._in_request = True
            super().on_message_begin()

        def on_message_complete(self) -> None:
            self._in_request = False
            super().on_message_complete()

    return HandingOver


class TlsFront:
    """For TLS, where a connection must be handed over, or told to use TLS, before any handshake."""

    def __init__(
        self,
        listener: socket.socket,
        tls: ssl.SSLContext,
        protocol: Callable[[], asyncio.Protocol],
        relay: BuiltInRelay | None,
    ) -> None:
        self._tls = tls
        self._protocol = protocol
        self._relay = relay
        self._opening: set[asyncio.Task[None]] = set()
        self._acceptor = Acceptor(listener, self._take)

    def close(self) -> None:
        self._acceptor.close()
        for task in self._opening:
            task.cancel()

    def _take(self, connection: socket.socket) -> None:
        task = asyncio.create_task(self._open(connection))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            is_relays = await wants_relay(connection)
            if is_plain(connection):
                await refuse_plain(connection)
                return
            taken = socket.socket(connection.family, connection.type, fileno=connection.detach())
            if is_relays and self._relay is not None:
                self._relay.hand_over(taken)
            else:
                await asyncio.get_running_loop().connect_accepted_socket(self._protocol, taken, ssl=self._tls)
