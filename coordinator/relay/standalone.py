"""`towline relay`: a relay on a port of its own, which learns its edges by polling the coordinator."""

import asyncio
import signal
import socket
import ssl
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import uvloop
from loguru import logger

from ...comm.http import Connection, Unavailable, pinned
from ...comm.messages import MEDIA_TYPE, POLL_SECONDS, PROTOCOL, RelayAddress
from ...comm.relay_protocol import EdgeTable, RelayPoll
from ...comm.tls import make_certificate, make_key
from ..listener import EVERYWHERE, ListenError, Tls, as_url, listen
from .accepting import Acceptor
from .pipes import Relay, tls_context

_RETRY_SECONDS = 0.5


def run_relay(coordinator: Connection, host: str, port: int, advertise: str | None) -> None:
    """Until SIGINT or SIGTERM. Raises `TowlineError` if the coordinator refuses it."""
    with listen(host, port) as listener:
        url = _own_url(listener, coordinator, advertise)
        with tempfile.TemporaryDirectory() as folder:  # Python reads a key only from a file
            key, path = make_key(), Path(folder, "relay.pem")
            path.write_bytes(make_certificate(key, ["relay.invalid"]) + key)  # workers check only its pin
            tls, pin = tls_context(bytes(path), bytes(path)), Tls(path, None).pin
        logger.info("Relay at {} (listening on {})", url, host)
        uvloop.run(_serve(listener, tls, coordinator, RelayAddress(urlsplit(url).netloc, pinned(url, pin))))


def _own_url(listener: socket.socket, coordinator: Connection, advertise: str | None) -> str:
    address, port = listener.getsockname()[:2]
    if advertise is not None:
        try:
            url = as_url(advertise, port, encrypted=True)
        except ListenError:
            url = ""
        if not url.startswith("https://") or urlsplit(url).path:
            raise ListenError("--advertise takes a name or an address, with a port if that differs: example.org:8443.")
        return url
    if address in EVERYWHERE:
        try:
            with socket.socket(listener.family, socket.SOCK_DGRAM) as probe:
                probe.connect((urlsplit(coordinator.url).hostname, 9))  # this only asks the routing table
                address = probe.getsockname()[0]
        except OSError as error:
            cause = f"This machine has no route to {coordinator.url} ({error.strerror})"
            raise ListenError(f"{cause}, and so cannot tell its own address. Give that with --advertise.") from None
    return as_url(address, port, encrypted=True)


async def _serve(listener: socket.socket, tls: ssl.SSLContext, coordinator: Connection, address: RelayAddress) -> None:
    loop, relay = asyncio.get_running_loop(), Relay()
    ends: asyncio.Queue[Exception | None] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, ends.put_nowait, None)

    def poll() -> None:
        try:
            _keep_polling(coordinator, address, lambda table: loop.call_soon_threadsafe(relay.set_table, table))
        except Exception as error:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ends.put_nowait, error)

    threading.Thread(target=poll, name="poll", daemon=True).start()
    with closing(relay), closing(Acceptor(listener, lambda connection: relay.adopt(connection, tls))):
        if error := await ends.get():
            raise error


def _keep_polling(coordinator: Connection, address: RelayAddress, take: Callable[[EdgeTable], object]) -> None:
    """The last table stands while the coordinator is away."""
    version, last_error = None, None
    while True:
        try:
            table = _poll(coordinator, RelayPoll(address, version))
        except Unavailable as error:
            if str(error) != last_error:
                logger.warning("{} Trying again.", last_error := str(error))
            time.sleep(_RETRY_SECONDS)
            continue
        if last_error != "":
            logger.info("Joined {} as {}", coordinator.url, address.id)
        if version is not None and version[1] != len(table.edges):
            logger.info("Edges to carry: {}", len(table.edges))
        version, last_error = table.version, ""
        take(table)


def _poll(coordinator: Connection, poll: RelayPoll) -> EdgeTable:
    response = coordinator.call(
        "POST",
        f"/workers/relay?protocol={PROTOCOL}",
        timeout=2 * POLL_SECONDS + 5,
        media_types=[MEDIA_TYPE],
        headers={"Content-Type": MEDIA_TYPE},
        data=msgspec.msgpack.encode(poll),
    )
    try:
        return msgspec.msgpack.decode(response.content, type=EdgeTable)
    except msgspec.DecodeError as error:
        raise Unavailable(f"What answered at {coordinator.url} sent no table of edges ({error}).") from None
