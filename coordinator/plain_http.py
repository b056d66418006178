"""The answer to a caller that speaks plain HTTP to a port that speaks TLS."""

import asyncio
import json
import socket

from ..comm.http import TLS_REQUIRED
from .errors import Problem

_DRAIN_SECONDS = 5
_DRAIN_READS, _READ_BYTES = 1024, 1 << 16
# It gives no pin, since whoever could forge this answer would then choose the key.
_PROBLEM = Problem(
    400,
    "This coordinator speaks only TLS, so its URL starts with https://. Its operator has the pinned URL or the "
    "certificate for a user, and `towline invite` for a worker. To keep http://, as behind a reverse proxy, start the "
    "coordinator with --no-tls.",
    TLS_REQUIRED,
)
_BODY = json.dumps({"error": _PROBLEM.body()}) + "\n"
_HEADERS = f"Content-Type: application/json\r\nContent-Length: {len(_BODY)}\r\nConnection: close\r\n"
_RESPONSE = f"HTTP/1.1 400 Bad Request\r\n{_HEADERS}\r\n{_BODY}".encode()


def is_plain(connection: socket.socket) -> bool:
    """Once the caller has sent something, which is left unread. A method starts with a letter, and TLS never does."""
    return connection.recv(1, socket.MSG_PEEK).isalpha()


async def refuse_plain(connection: socket.socket) -> None:
    """Raises `OSError` if the caller is slow or has gone."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(_DRAIN_SECONDS):
        await loop.sock_sendall(connection, _RESPONSE)
        connection.shutdown(socket.SHUT_WR)
        # Closing with the request unread would reset the connection, and the caller might lose the answer.
        for _ in range(_DRAIN_READS):
            if not await loop.sock_recv(connection, _READ_BYTES):
                return
