"""The coordinator that a command's workers join: one that runs already, or one that is started for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from urllib.parse import urlsplit

from ...comm.http import Connection, is_loopback, pinned
from ...comm.secrets import API_KEY, JOIN_TOKEN
from ...coordinator.listener import ListenError, is_exposed, listen, url_of
from ...coordinator.tls import load_tls
from ..console import CommandError
from .command import Command
from .supervisor import Supervisor

_EVERYWHERE = ("0.0.0.0", "::")
_DATABASE = "TOWLINE_DATABASE"
_NOT_FOR_WORKERS = (API_KEY, f"{API_KEY}_FILE", _DATABASE, "PGPASSWORD")


@dataclass(frozen=True)
class Head:
    url: str
    connection: Connection
    token: str | None = field(repr=False)
    authority: bytes | None = None
    everywhere: bool = False  # it listens at each of this machine's addresses

    @property
    def worker_env(self) -> dict[str, str]:
        """Of the secrets, a worker gets only the join token."""
        token = {JOIN_TOKEN: self.token, f"{JOIN_TOKEN}_FILE": ""} if self.token else {}
        return dict.fromkeys(_NOT_FOR_WORKERS, "") | token

    def url_from(self, way_back: str) -> str:
        """For a node that knows this machine by the address `way_back`."""
        if not self.everywhere or is_loopback(way_back):
            return self.url
        parts = urlsplit(self.url)
        return parts._replace(netloc=f"{f'[{way_back}]' if ':' in way_back else way_back}:{parts.port}").geturl()


@dataclass(frozen=True)
class Secrets:
    keys: list[str] = field(repr=False)
    tokens: list[str] = field(repr=False)


def find_head(url: str, secrets: Secrets, ca_file: Path | None) -> Head:
    connection = Connection(url, next(iter(secrets.keys), None), ca_file)
    connection.call("GET", "/cluster")  # so that a wrong URL or key is told first
    authority = ca_file.expanduser().read_bytes() if ca_file else None
    return Head(url, connection, next(iter(secrets.tokens), None), authority)


@dataclass(frozen=True)
class OwnHead:
    host: str | None
    port: int
    tls_cert: Path | None
    tls_key: Path | None
    insecure: bool
    database: str | None = field(repr=False)
    other_flags: Mapping[str, object]

    def start(self, secrets: Secrets, ways_back: Sequence[str], supervisor: Supervisor) -> Head:
        """By default it listens beyond loopback only if a node needs that."""
        far = [address for address in ways_back if not is_loopback(address)]
        host = self.host or ("127.0.0.1" if not far else "::" if all(":" in each for each in far) else "0.0.0.0")
        keys, tokens = secrets.keys, secrets.tokens or ([token_hex(32)] if secrets.keys else [])
        try:
            tls = load_tls(self.tls_cert, self.tls_key)
            # Tried first, or the workers could join whatever already holds the port.
            with listen(host, self.port) as listener:
                url, port, exposed = url_of(listener, tls is not None), listener.getsockname()[1], is_exposed(listener)
        except ListenError as error:
            raise CommandError(str(error)) from error
        if exposed and not keys and not self.insecure:
            raise CommandError(
                f"The coordinator would listen on {host} for other machines, so it needs an API key. Make one "
                f"with `openssl rand -hex 32` and give it in {API_KEY} or --api-key-file, or pass --insecure on a "
                "network that you trust."
            )
        if tls is not None:
            url = pinned(url, tls.fingerprint)  # a certificate seldom names each address at which it is reached
        flags = {"host": host, "port": port, "tls_cert": self.tls_cert, "tls_key": self.tls_key}
        env = {API_KEY: ",".join(keys), JOIN_TOKEN: ",".join(tokens), _DATABASE: self.database or ""}
        env |= {f"{API_KEY}_FILE": "", f"{JOIN_TOKEN}_FILE": ""}  # read once, since they may be pipes
        command = Command("coordinator", {**flags, "insecure": self.insecure, **self.other_flags})
        supervisor.coordinator = command.start("coordinator", env)
        connection = Connection(url, next(iter(keys), None))
        supervisor.wait_until(lambda: connection.call("GET", "/health", timeout=5))
        return Head(url, connection, next(iter(tokens), None), everywhere=host in _EVERYWHERE)
