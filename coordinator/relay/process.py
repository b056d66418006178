"""The built-in relay's process, and the unix socket over which its coordinator sends it edges and connections.

It is started with one such socket, and listens in the state folder for a later coordinator.
"""

import asyncio
import os
import socket
import ssl
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvloop
from msgspec import Struct, msgpack

from ...comm.relay_protocol import EdgeTable
from .accepting import Acceptor
from .pipes import Relay, tls_context

SOCKET_NAME = "relay.sock"
DONE = b"."  # the answer to each message
LENGTH = struct.Struct("!I")  # ahead of each message
_LONGEST_PATH = 100  # of a unix socket, on any system
_EXIT_CHECK_SECONDS = 0.2


class Hello(Struct, frozen=True, tag=True):
    """A coordinator's first message. Every release must be able to read it, so it takes no new field."""

    release: str  # a relay of another release or another store hangs up, and ends with its edges
    tls: tuple[bytes, bytes] | None  # the paths of the certificate and its key


class Table(Struct, frozen=True, tag=True):
    table: EdgeTable


class Handover(Struct, frozen=True, tag=True):
    """Comes with a connection's descriptor."""

    head: bytes  # what the coordinator has read of it


Message = Hello | Table | Handover


@contextmanager
def socket_path(state: Path) -> Iterator[str]:
    """A short name for the socket, however deep the state folder is."""
    path = str(state / SOCKET_NAME)
    if len(os.fsencode(path)) <= _LONGEST_PATH or sys.platform != "linux":
        yield path
        return
    folder = os.open(state, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_NAME}"
    finally:
        os.close(folder)


def own_peer(channel: socket.socket, state: Path) -> int | None:
    """The pid at the other end, which is 0 where it cannot be told. None if that is another user's process."""
    if sys.platform != "linux":  # only its owner can connect to the socket
        return 0 if (state / SOCKET_NAME).lstat().st_uid == os.geteuid() else None
    pid, uid, _ = struct.unpack("iII", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(pid) if uid == os.geteuid() else None


class _Channel:
    """From one coordinator, which waits for the answer to each message. So a descriptor belongs to the next one."""

    def __init__(self, channel: socket.socket, relay: Relay, release: str, channels: set["_Channel"]) -> None:
        channel.setblocking(False)
        self._channel = channel
        self._relay = relay
        self._release = release
        self._channels = channels
        self._received = bytearray()
        self._descriptors: list[int] = []
        self._tls: ssl.SSLContext | None = None
        channels.add(self)
        asyncio.get_running_loop().add_reader(channel.fileno(), self._read)

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._channel, 1 << 16, 1)
            self._received += data
            self._descriptors += descriptors
            if not data:
                self._close()
                return
            if len(self._received) >= LENGTH.size + int.from_bytes(self._received[: LENGTH.size]):
                message, self._received = msgpack.decode(self._received[LENGTH.size :], type=Message), bytearray()
                if isinstance(message, Hello) and message.release != self._release:
                    self._close()
                    return
                self._handle(message)
                self._channel.send(DONE)
        except BlockingIOError:
            pass
        except Exception as error:
            self._close()
            if not isinstance(error, ConnectionError):
                raise

    def _handle(self, message: Message) -> None:
        match message:
            case Hello(_, tls):
                self._tls = None if tls is None else tls_context(*tls)
            case Table(table):
                self._relay.set_table(table)
            case Handover(head) if self._descriptors:  # the kernel drops one for which there is no room
                self._relay.adopt(socket.socket(fileno=self._descriptors.pop()), self._tls, head)

    def _close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._channel.fileno())
        self._channel.close()
        self._channels.discard(self)
        for descriptor in self._descriptors:
            os.close(descriptor)


@contextmanager
def _listening(state: Path) -> Iterator[socket.socket]:
    path = state / SOCKET_NAME
    with socket.socket(socket.AF_UNIX) as listener:
        path.unlink(missing_ok=True)
        with socket_path(state) as name:
            listener.bind(name)
        bound = path.lstat()
        try:
            yield listener
        finally:
            with suppress(OSError):
                if os.path.samestat(path.lstat(), bound):  # a newer relay may have taken the name
                    path.unlink()


async def _serve(first: socket.socket, state: Path, release: str) -> None:
    relay, channels = Relay(), set[_Channel]()

    def take(channel: socket.socket) -> None:
        if own_peer(channel, state) is not None:
            _Channel(channel, relay, release, channels)
        else:
            channel.close()

    with ExitStack() as stack:
        try:
            stack.callback(Acceptor(stack.enter_context(_listening(state)), take).close)
        except OSError as error:
            print(f"Cannot listen in {state} ({error}), so a later coordinator will start another relay.", flush=True)
        _Channel(first, relay, release, channels)
        while channels or relay.admitted:
            await asyncio.sleep(_EXIT_CHECK_SECONDS)
        relay.close()


if __name__ == "__main__":
    os.umask(0o077)
    uvloop.run(_serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), sys.argv[3]))
