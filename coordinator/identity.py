"""Settles a coordinator's secrets, certificate and URLs as it starts. It makes what it needs and was not given."""

import os
import shlex
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from secrets import token_hex
from urllib.parse import urlsplit

from loguru import logger
from sqlalchemy import Engine

from ..comm.http import is_loopback, pinned
from ..comm.local import DEFAULT_STATE, Running, announce
from ..comm.paths import expand_home
from ..comm.secrets import API_KEY, JOIN_TOKEN, read_secrets
from ..comm.tls import expiry_of, hosts_of, make_certificate, make_key
from .access import Access
from .defaults import MadeSecret
from .invite_url import Site
from .listener import Security, Tls, as_url, is_exposed, own_hosts, url_of
from .store.errors import StoreError
from .store.identity import IdentityStore
from .store.invites import InviteStore
from .store.keys import KeyStore

OPERATOR_KEY_FILE = "operator-key"
CERTIFICATE_FILE = "certificate.pem"
_TLS_KEY_FILE = "certificate-key.pem"
_RENEW_AHEAD = timedelta(days=90)
_MAX_HOSTS = 100


@dataclass(frozen=True)
class Given:
    """The options that decide who can reach a coordinator, and how."""

    api_keys: Sequence[str] = field(repr=False)
    join_tokens: Sequence[str] = field(repr=False)
    security: Security


class Identity:
    """`url` is for its own machine, and `public_url` for others. Neither has the pin."""

    def __init__(self, given: Given, host: str, listener: socket.socket, state: Path, engine: Engine) -> None:
        security, self._state, self._store = given.security, state, IdentityStore(engine)
        self._exposed, self._hosts = is_exposed(listener), own_hosts(listener, host)
        self._made: dict[str, str] = {}
        self._announcements = ExitStack()
        self.tls = security.load_tls()
        self._makes_certificate = security.makes_certificate(self._exposed)
        encrypted, port = self.tls is not None or self._makes_certificate, listener.getsockname()[1]
        public = [as_url(each, port, encrypted) for each in security.public_url]
        self.url = url_of(listener, encrypted)
        self.public_url = public[0] if public else as_url(self._hosts.address, port, encrypted)

        # Users' keys and invites are given out only beside both secrets, and a restart must not open a way round them.
        self._has_invites = bool(InviteStore(engine).all())
        has_given_out = bool(KeyStore(engine).all()) or (self._has_invites and bool(given.api_keys))
        makes_secrets = security.makes_secrets(self._exposed) or has_given_out
        api_keys, join_tokens = given.api_keys, given.join_tokens
        with _writing(state):
            if not api_keys and makes_secrets:
                api_keys = self._operator_keys()
                self._made[API_KEY] = api_keys[0]
            if not join_tokens and makes_secrets:
                join_tokens = [self._join_token()]
                self._made[JOIN_TOKEN] = join_tokens[0]
            if self._makes_certificate:
                # A container's own name and address change at each start, so with a public name they are not needed.
                needed = [urlsplit(url).hostname or "" for url in public] or self._hosts.main
                self.tls = self._own_certificate(needed)
        self.site = Site(listener.getsockname()[0], port, self.tls, public[0] if public else None)
        self.access = Access(api_keys, join_tokens, security.insecure)

    @contextmanager
    def announced(self) -> Iterator[None]:
        """Meanwhile, commands on this machine find the coordinator."""
        with self._announcements:
            try:
                self._announce(self._made)
            except StoreError:
                if self._made or self._makes_certificate:  # or it can do without, as on PostgreSQL with no folder
                    raise
            yield

    def make_join_token(self) -> str:
        """For one that is running without any. A worker on its machine finds it once it is refused."""
        made = self._made | {JOIN_TOKEN: self._join_token()}
        self._announce(made)
        self._made = made
        return made[JOIN_TOKEN]

    def explain(self) -> None:
        """Logs what is left open, where its files are, and how to add workers and users."""
        for warning in self.access.warnings(self._exposed, self.tls is not None):
            logger.warning(warning)
        if self._has_invites and not self.access.users:
            logger.warning("Without keys, an invite's expiry or revocation keeps out nobody who can reach the port.")
        if self._exposed and is_loopback(urlsplit(self.public_url).hostname or ""):
            logger.warning("It has no address that other machines reach. Connect this one, or give --public-url.")
        elif self._makes_certificate:
            logger.info("Other machines reach it at {}", self._with_pin(self.public_url))
        if self._makes_certificate:
            logger.info("Its certificate, for other programs to trust, is in {}", self._state / CERTIFICATE_FILE)
        if API_KEY in self._made:
            logger.info("Its operator key is in {}. Commands here find it", self._state / OPERATOR_KEY_FILE)
        if self._made or self._makes_certificate:
            is_default = self._state == expand_home(DEFAULT_STATE)
            where = "" if is_default else f" --state {shlex.quote(str(self._state.absolute()))}"
            logger.info("To add a worker, get an invite: towline invite{}", where)
            logger.info("To add a user, get a key: towline keys add NAME{}", where)

    def _announce(self, made: dict[str, str]) -> None:
        self_made = bool(made) or self._makes_certificate
        running = Running(self._with_pin(self.url), self._hosts.local, made, self_made, self._hosts.address)
        with _writing(self._state):
            self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._announcements.enter_context(announce(self._state, running))

    def _join_token(self) -> str:
        return (self._store.get("join-token") or self._store.put("join-token", token_hex(32).encode())).decode()

    def _with_pin(self, url: str) -> str:
        return pinned(url, self.tls.pin) if self.tls and url.startswith("https:") else url

    def _operator_keys(self) -> list[str]:
        """They are in no database, so a copy of the store does not make its reader an operator."""
        path = self._state / OPERATOR_KEY_FILE
        if not path.exists():
            _write_private(path, f"{token_hex(32)}\n".encode())
        elif path.stat().st_mode & 0o077:
            path.chmod(0o600)
        return read_secrets(API_KEY, path)

    def _own_certificate(self, needed: list[str]) -> Tls:
        """Those who trust its file must get a new one whenever it is issued again, so that is done seldom."""
        key = self._store.get("tls-key") or self._store.put("tls-key", make_key())
        certificate = self._store.get("certificate")
        named = hosts_of(certificate) if certificate else []
        missing = [host for host in needed if host not in named]
        if not certificate or missing or expiry_of(certificate) < datetime.now(UTC) + _RENEW_AHEAD:
            if certificate:
                cause = f"lacked {', '.join(missing)}" if missing else "was near its end"
                logger.warning("The certificate {}, and is issued again. Pins still hold; copies do not.", cause)
            others = dict.fromkeys(["localhost", "127.0.0.1", "::1", *self._hosts.every, *named])
            certificate = self._store.put("certificate", make_certificate(key, [*needed, *[*others][:_MAX_HOSTS]]))
        _write_private(self._state / _TLS_KEY_FILE, key)
        _write_private(self._state / CERTIFICATE_FILE, certificate)
        return Tls(self._state / CERTIFICATE_FILE, self._state / _TLS_KEY_FILE)


def forget(secret: MadeSecret, state: Path, engine: Engine) -> bool:
    """Returns whether there was one. The next start makes another."""
    if secret == "join-token":
        return IdentityStore(engine).delete("join-token")
    with _writing(state):
        if secret == "tls-key":
            for name in (_TLS_KEY_FILE, CERTIFICATE_FILE):
                (state / name).unlink(missing_ok=True)
            return IdentityStore(engine).delete("tls-key", "certificate")
        existed = (state / OPERATOR_KEY_FILE).exists()
        (state / OPERATOR_KEY_FILE).unlink(missing_ok=True)
        return existed


@contextmanager
def _writing(state: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Cannot keep files in {state}: {error.strerror}. Choose another --state.") from None


def _write_private(path: Path, data: bytes) -> None:
    """Whole or not at all. What is there already is left alone, so that a full disk does not prevent a start."""
    if path.is_file() and not path.stat().st_mode & 0o077 and path.read_bytes() == data:
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=".", dir=path.parent, delete=False) as draft:
        try:
            draft.write(data)
            draft.flush()
            os.fsync(draft)
            Path(draft.name).replace(path)
        finally:
            Path(draft.name).unlink(missing_ok=True)
