"""How commands find a coordinator on their own machine: its URL, its pin, and the secrets that it made.

A running coordinator keeps a record in its state folder, and a pointer to that folder under its port's number. It holds
a lock on each, so what a dead one left behind is ignored.
"""

import os
import socket
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from .http import DEFAULT_URL, Busy, Connection, Refused, Target, TowlineError, Unavailable, is_loopback
from .paths import expand_home
from .secrets import API_KEY

if TYPE_CHECKING:
    import requests
if sys.platform != "win32":  # where a client can run, but no coordinator
    import fcntl

DEFAULT_STATE = Path("~/.local/state/towline")
STATE = "TOWLINE_STATE"
_RECORD = "running.json"
_POINTERS = "/tmp/towline-{uid}"


def _network() -> str:
    """Tells apart the machines and containers that may share a folder, but not a loopback."""
    with suppress(OSError):
        return (
            f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}-{Path('/proc/self/ns/net').stat().st_ino}"
        )
    return socket.gethostname()


class Running(msgspec.Struct, frozen=True):
    """A coordinator's record."""

    url: str  # from its own machine, with its pin if it speaks TLS
    hosts: list[str]  # the names and addresses that lead to it there
    secrets: dict[str, str]  # those that it made, by the variable that would have given each
    self_made: bool  # whether it made a secret or its certificate. If not, a URL that names it is taken as it is
    address: str | None = None  # by which other machines likely know it
    pid: int = msgspec.field(default_factory=os.getpid)
    network: str = msgspec.field(default_factory=_network)

    def __repr__(self) -> str:
        return f"Running({self.url})"

    @property
    def is_here(self) -> bool:
        return self.network == _network()

    def is_at(self, url: str) -> bool:
        return self.self_made and urlsplit(url).hostname in self.hosts and _port_of(url) == _port_of(self.url)


def connect(
    url: str | None = None,
    secret: str | None = None,
    ca_file: Path | None = None,
    state: Path | None = None,
    needs: str | None = API_KEY,
) -> Connection:
    """What is left out is found, if the coordinator runs here. `needs` is `API_KEY`, `JOIN_TOKEN` or None."""
    if url and url == os.environ.get("TOWLINE_COORDINATOR") and state and read_record(state):
        url = None  # an option wins over a variable
    return _FindingConnection(url, secret, ca_file, state, needs)


class _FindingConnection(Connection):
    """Looks again after a failure, since the coordinator may start later, or restart with other settings."""

    def __init__(
        self, url: str | None, secret: str | None, ca_file: Path | None, state: Path | None, needs: str | None
    ) -> None:
        super().__init__(url or DEFAULT_URL, secret, ca_file)
        self._given, self._has_url, self._state, self._needs = self.target, bool(url), state, needs
        self._found: tuple[Path, Running] | None = None
        self._failed = False
        self._look()

    def call(self, method: str, path: str, **options: Any) -> "requests.Response":
        if self._failed or not self._answered:
            self._look()
        if self._state and not self._has_url and not self._found:
            raise Unavailable(f"No coordinator is running with its state in {self._state}.")
        used, self._failed = self.target, False
        try:
            return super().call(method, path, **options)
        except Unavailable as error:
            self._failed = not isinstance(error, Busy)
            raise
        except Refused as error:
            if error.status in (0, HTTPStatus.UNAUTHORIZED):
                self._look()
                if self.target != used:
                    raise Unavailable(f"The coordinator at {self.url} has just started.") from None
            raise

    def _look(self) -> None:
        # Once one is found, no other takes its place.
        for state in [self._found[0]] if self._found else self._candidates():
            running = read_record(state, must_read=state == self._state and not self._has_url)
            if running and self._is_meant(state, running):
                self.target, self._found = self._target_for(state, running), (state, running)
                return

    def _is_meant(self, state: Path, running: Running) -> bool:
        # Where an address may lead elsewhere than it does for the coordinator, only a pin would notice.
        can_call = running.is_here or (state == self._state and Target.parse(running.url).pin is not None)
        return can_call and (not self._has_url or running.is_at(self._given.url))

    def _candidates(self) -> list[Path]:
        named = self._state or os.environ.get(STATE)
        if named and not self._has_url:
            return [Path(named)]
        pointed = _states_at(_port_of(self._given.url))
        return [Path(named), *pointed] if named else [*pointed, DEFAULT_STATE]

    def _target_for(self, state: Path, running: Running) -> Target:
        given = self._given
        found = Target.parse(running.url, given.secret or (self._needs and running.secrets.get(self._needs)))
        if running.is_here and not self._has_url:
            found = replace(found, network_address=running.address)
        if given.pin:
            return replace(given, secret=found.secret) if given.pin == found.pin else given
        named = urlsplit(given.url)
        # A worker gives others the address from which it calls, and a certificate is checked against the name.
        joins_from_network = self._needs != API_KEY and not is_loopback(named.hostname or "")
        name_matters = joins_from_network or given.ca_file or not running.is_here
        if self._has_url and name_matters and (found.pin or found.secret == given.secret):
            found = replace(found, url=urlsplit(found.url)._replace(netloc=named.netloc).geturl())
        if found.pin:
            return replace(found, ca_file=given.ca_file)
        if not running.secrets:
            return found

        def is_still_running() -> None:
            """It holds its port for longer than its lock. So if it has the lock still, the new socket leads to it."""
            if read_record(state) != running:
                raise Unavailable(f"The coordinator at {found.url} has stopped, and something else holds its port.")

        return replace(found, check=is_still_running)


def read_record(state: Path, must_read: bool = False) -> Running | None:
    """Of the coordinator that runs with this state folder, if there is one."""
    try:
        return msgspec.json.decode(_read_held(expand_home(state) / _RECORD) or b"", type=Running)
    except PermissionError:
        if must_read:
            raise TowlineError(f"Cannot read {state}. Run this as the coordinator's user.") from None
        return None
    except (OSError, msgspec.DecodeError):
        return None


@contextmanager
def announce(state: Path, running: Running) -> Iterator[None]:
    """Leave it before the listening socket closes."""
    with ExitStack() as stack:
        stack.enter_context(_held(state / _RECORD, msgspec.json.encode(running)))
        if running.self_made:
            with suppress(OSError):  # then commands need --state
                if folder := _pointers(create=True):
                    for stale in [each for each in folder.glob("[0-9]*") if _read_held(each) is None]:
                        stale.unlink(missing_ok=True)
                    pointer = folder / f"{_port_of(running.url)}.{running.network}.{running.pid}"
                    stack.enter_context(_held(pointer, os.fsencode(state.absolute())))
        yield


def _states_at(port: int) -> list[Path]:
    with suppress(OSError):
        if folder := _pointers():
            held = map(_read_held, sorted(folder.glob(f"{port}.{_network()}.*")))
            return [Path(os.fsdecode(state)) for state in held if state]
    return []


def _pointers(create: bool = False) -> Path | None:
    """The same folder in all of a user's sessions, whatever their variables. None if others could write to it."""
    if sys.platform == "win32":
        return None
    folder = Path(_POINTERS.format(uid=os.getuid()))
    if create:
        folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    return folder if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077 else None


@contextmanager
def _held(path: Path, data: bytes) -> Iterator[None]:
    """A private file that appears whole and already locked."""
    descriptor, draft = tempfile.mkstemp(prefix=".", dir=path.parent)
    with os.fdopen(descriptor, "wb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(data)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(descriptor)):  # PostgreSQL's coordinators can share a folder
                    path.unlink()


def _read_held(path: Path) -> bytes | None:
    """None if its writer has gone."""
    if sys.platform == "win32":
        return None
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None


def _port_of(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)
