"""Starts or connects to the coordinator of `serve` and `launch`, and runs the local cluster of `serve`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from secrets import token_hex
from urllib.parse import urlsplit

from ...comm.http import Connection, is_loopback, pinned
from ...comm.secrets import API_KEY, JOIN_TOKEN
from ...coordinator.listener import ListenError, is_exposed, listen, load_tls, url_of
from ..console import CommandError
from .children import Command, Supervisor

_EVERYWHERE = ("0.0.0.0", "::")
_DATABASE = "TOWLINE_DATABASE"
_NOT_FOR_WORKERS = (API_KEY, f"{API_KEY}_FILE", _DATABASE, "PGPASSWORD")


@dataclass(frozen=True)
class CoordinatorHandle:
    """A running coordinator, and what a worker needs to join it."""

    url: str
    connection: Connection
    token: str | None = field(repr=False)
    ca_pem: bytes | None = None
    everywhere: bool = False  # whether it listens on all of this machine's addresses

    @property
    def worker_env(self) -> dict[str, str]:
        """Of the secrets, a worker gets only the join token."""
        token = {JOIN_TOKEN: self.token, f"{JOIN_TOKEN}_FILE": ""} if self.token else {}
        return dict.fromkeys(_NOT_FOR_WORKERS, "") | token

    def url_from(self, launcher_address: str) -> str:
        """The URL for a node that reaches this machine at `launcher_address`."""
        if not self.everywhere or is_loopback(launcher_address):
            return self.url
        parts = urlsplit(self.url)
        host = f"[{launcher_address}]" if ":" in launcher_address else launcher_address
        return parts._replace(netloc=f"{host}:{parts.port}").geturl()


@dataclass(frozen=True)
class Secrets:
    keys: list[str] = field(repr=False)
    tokens: list[str] = field(repr=False)


def connect_coordinator(url: str, secrets: Secrets, ca_file: Path | None) -> CoordinatorHandle:
    connection = Connection(url, next(iter(secrets.keys), None), ca_file)
    connection.call("GET", "/cluster")  # fails early on a wrong URL or key
    ca_pem = ca_file.expanduser().read_bytes() if ca_file else None
    return CoordinatorHandle(url, connection, next(iter(secrets.tokens), None), ca_pem)


@dataclass(frozen=True)
class CoordinatorSpec:
    """How to start a coordinator as a child process."""

    host: str | None
    port: int
    tls_cert: Path | None
    tls_key: Path | None
    insecure: bool
    database: str | None = field(repr=False)
    other_flags: Mapping[str, object]

    def start(self, secrets: Secrets, launcher_addresses: Sequence[str], supervisor: Supervisor) -> CoordinatorHandle:
        """By default it listens beyond loopback only if a node needs that."""
        far = [address for address in launcher_addresses if not is_loopback(address)]
        host = self.host or ("127.0.0.1" if not far else "::" if all(":" in each for each in far) else "0.0.0.0")
        keys, tokens = secrets.keys, secrets.tokens or ([token_hex(32)] if secrets.keys else [])
        try:
            tls = load_tls(self.tls_cert, self.tls_key)
            # Bind first as a test, or the workers could join whatever already holds the port.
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
            url = pinned(url, tls.pin)  # a certificate seldom names each address at which it is reached
        flags = {"host": host, "port": port, "tls_cert": self.tls_cert, "tls_key": self.tls_key}
        env = {API_KEY: ",".join(keys), JOIN_TOKEN: ",".join(tokens), _DATABASE: self.database or ""}
        env |= {f"{API_KEY}_FILE": "", f"{JOIN_TOKEN}_FILE": ""}  # read once, since they may be pipes
        command = Command("coordinator", {**flags, "insecure": self.insecure, **self.other_flags})
        supervisor.coordinator = command.start("coordinator", env)
        connection = Connection(url, next(iter(keys), None))
        supervisor.wait_until(lambda: connection.call("GET", "/health", timeout=5))
        return CoordinatorHandle(url, connection, next(iter(tokens), None), everywhere=host in _EVERYWHERE)


def run_cluster(coordinator: CoordinatorSpec, secrets: Secrets, worker: Command, num_workers: int, model: str) -> None:
    with Supervisor() as supervisor:
        handle, pids = coordinator.start(secrets, [], supervisor), set()
        worker = replace(worker, flags={"coordinator": handle.url, **worker.flags})
        for index in range(num_workers):
            supervisor.workers.append(child := worker.start(f"worker {index}", handle.worker_env))
            pids.add(child.process.pid)

        def all_ready() -> bool:
            listed = handle.connection.call("GET", "/cluster", timeout=5).json()["workers"]
            return pids <= {each["pid"] for each in listed if each["state"] == "ready"}

        supervisor.wait_until(all_ready)
        print(f"Towline is ready at {handle.connection.url}, serving {model}", flush=True)
        supervisor.watch()
