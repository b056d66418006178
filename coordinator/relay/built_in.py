"""The coordinator's side of its own relay: it starts the process or takes it back, and hands connections over."""

import hashlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue

from loguru import logger
from msgspec import msgpack

from ...comm.messages import PROTOCOL
from ...comm.relay_protocol import EdgeTable
from ..listener import Tls
from . import process
from .pipes import MAX_PENDING
from .process import DONE, LENGTH, Handover, Hello, Message, Table, own_peer, socket_path

LOG_NAME = "relay.log"
ANSWER_SECONDS = 8.0  # after which the process is taken to be stuck, and is replaced
_CHECK_SECONDS = 1.0
_RESTART_SECONDS = 1.0  # at least, between two starts


@dataclass(frozen=True)
class _Waiting:
    connection: socket.socket
    head: bytes


class BuiltInRelay:
    """No method blocks: a thread of its own talks to the process."""

    def __init__(self, state: Path, store: str, tls: Tls | None) -> None:
        """`store` names the database, since the coordinators of several can share a state folder."""
        self._state = state.absolute()
        release = f"{version('towline')}/{PROTOCOL}/{hashlib.sha256(os.fsencode(store)).hexdigest()[:8]}"
        self._hello = Hello(release, (bytes(tls.certificate.absolute()), bytes(tls.key.absolute())) if tls else None)
        self._table = EdgeTable()
        self._tasks: SimpleQueue[_Waiting | EdgeTable | None] = SimpleQueue()
        self._channel: socket.socket | None = None
        self._pid = 0  # of the process at its other end, if that is known
        self._started = -_RESTART_SECONDS
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)

    def set_table(self, table: EdgeTable) -> None:
        """Call it first. Connections are taken only from then on, lest an empty table close a running relay's pipes."""
        self._tasks.put(table)
        if self._thread.ident is None:
            self._thread.start()

    def hand_over(self, connection: socket.socket, head: bytes = b"") -> None:
        if self._tasks.qsize() < MAX_PENDING:
            self._tasks.put(_Waiting(connection, head))
        else:
            connection.close()

    def close(self) -> None:
        """The process goes on for as long as it has edges."""
        self._tasks.put(None)

    def _run(self) -> None:
        while (task := self._next_task()) is not None:
            if isinstance(task, EdgeTable):
                self._table = task
                self._deliver(Table(task), None)
            else:
                with task.connection:
                    self._deliver(Handover(task.head), task.connection)
        self._drop_channel()

    def _next_task(self) -> _Waiting | EdgeTable | None:
        try:
            return self._tasks.get(timeout=None if self._channel is None else _CHECK_SECONDS)
        except Empty:  # to learn whether the process still answers
            return self._table

    def _deliver(self, message: Message, connection: socket.socket | None) -> None:
        """To the process that it knows, or else to one that is running, or else, for a connection, to a new one."""
        if self._channel is not None:
            if (error := self._try(None, message, connection)) is None:
                return
            is_stuck = isinstance(error, TimeoutError)
            logger.warning("The relay's process {}", "is stuck, and will be replaced" if is_stuck else "has ended")
            if is_stuck:  # it may yet read from the connection
                return
        is_missing = self._try(self._take_back, message, connection) is not None
        if is_missing and connection is not None and (error := self._try(self._start, message, connection)):
            logger.error("The relay did not start ({}). See {}", error, self._state / LOG_NAME)

    def _try(
        self, open_channel: Callable[[], None] | None, message: Message, connection: socket.socket | None
    ) -> OSError | None:
        try:
            if open_channel is not None:
                open_channel()
                self._send(self._hello, None)
                self._send(Table(self._table), None)
            self._send(message, connection)
        except OSError as error:
            self._give_up(isinstance(error, TimeoutError))
            return error
        return None

    def _take_back(self) -> None:
        self._channel = socket.socket(socket.AF_UNIX)
        self._channel.settimeout(ANSWER_SECONDS)
        with socket_path(self._state) as name:
            self._channel.connect(name)
        if (pid := own_peer(self._channel, self._state)) is None:
            raise PermissionError
        self._pid = pid

    def _start(self) -> None:
        time.sleep(max(0.0, self._started + _RESTART_SECONDS - time.monotonic()))
        self._started = time.monotonic()
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(ANSWER_SECONDS)
        # It gets no secret, signal or descriptor of the coordinator's. Whoever reads our output waits for its end.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("TOWLINE_", "PG"))}
        arguments = [process.__name__, str(theirs.fileno()), str(self._state), self._hello.release]
        with theirs, ExitStack() as stack:
            log = subprocess.DEVNULL
            with suppress(OSError):
                log = stack.enter_context((self._state / LOG_NAME).open("ab")).fileno()
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=child.wait, name="relay-reaper", daemon=True).start()
        self._pid = child.pid
        logger.info("Started the relay, with pid {}", child.pid)

    def _send(self, message: Message, connection: socket.socket | None) -> None:
        assert self._channel is not None
        data = msgpack.encode(message)
        socket.send_fds(self._channel, [LENGTH.pack(len(data))], [connection.fileno()] if connection else [])
        self._channel.sendall(data)
        if self._channel.recv(1) != DONE:
            raise ConnectionResetError("it hung up")

    def _give_up(self, is_stuck: bool) -> None:
        if is_stuck:  # its end of the channel is open, so the pid is still its own
            with suppress(OSError):
                (self._state / process.SOCKET_NAME).unlink()
            with suppress(OSError):
                if self._pid:
                    os.kill(self._pid, signal.SIGKILL)
        self._drop_channel()

    def _drop_channel(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel, self._pid = None, 0
