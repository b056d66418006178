"""Starts or connects to the coordinator of `serve` and `launch`, and runs the local cluster of `serve`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from secrets import token_hex
from urllib.parse import urlsplit

from ...comm.http import Connection, Target, is_loopback, pinned
from ...comm.invite import INVITE
from ...comm.local import connect, read_record
from ...comm.paths import expand_home
from ...comm.secrets import API_KEY, JOIN_TOKEN
from ...coordinator.listener import EVERYWHERE, ListenError, Security, is_exposed, listen, url_of
from ..console import CommandError
from .children import Command, Supervisor

_DATABASE = "TOWLINE_DATABASE"
_NOT_FOR_WORKERS = (API_KEY, f"{API_KEY}_FILE", _DATABASE, "PGPASSWORD", INVITE, f"{INVITE}_FILE")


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
    connection = connect(url, next(iter(secrets.keys), None), ca_file)
    connection.call("GET", "/cluster")  # fails early on a wrong URL or key
    target = connect(url, next(iter(secrets.tokens), None), ca_file, needs=JOIN_TOKEN).target
    # One that was found here is called over loopback, but the nodes need the name that was given.
    named = urlsplit(target.url)._replace(netloc=urlsplit(Target.parse(url).url).netloc).geturl()
    ca_pem = expand_home(ca_file).read_bytes() if ca_file else None
    return CoordinatorHandle(replace(target, url=named).pinned_url, connection, target.secret, ca_pem)


@dataclass(frozen=True)
class CoordinatorSpec:
    """How to start a coordinator as a child process."""

    host: str | None
    port: int
    state: Path
    security: Security
    database: str | None = field(repr=False)
    other_flags: Mapping[str, object]

    def start(self, secrets: Secrets, launcher_addresses: Sequence[str], supervisor: Supervisor) -> CoordinatorHandle:
        """By default it listens beyond loopback only if a node needs that."""
        far = [address for address in launcher_addresses if not is_loopback(address)]
        host = self.host or ("127.0.0.1" if not far else "::" if all(":" in each for each in far) else "0.0.0.0")
        try:
            tls = self.security.load_tls()
            # Bind first as a test, or the workers could join whatever already holds the port.
            with listen(host, self.port) as listener:
                port, exposed = listener.getsockname()[1], is_exposed(listener)
                url = url_of(listener, tls is not None or self.security.makes_certificate(exposed))
        except ListenError as error:
            raise CommandError(str(error)) from error
        keys, tokens = secrets.keys, secrets.tokens
        if keys and not tokens and not self.security.makes_secrets(exposed):
            tokens = [token_hex(32)]  # so that only its own workers can join
        flags = {"host": host, "port": port, "state": self.state, **asdict(self.security), **self.other_flags}
        env = {API_KEY: ",".join(keys), JOIN_TOKEN: ",".join(tokens), _DATABASE: self.database or ""}
        env |= {f"{API_KEY}_FILE": "", f"{JOIN_TOKEN}_FILE": ""}  # read once, since they may be pipes
        supervisor.coordinator = Command("coordinator", flags).start("coordinator", env)
        if self.security.makes_certificate(exposed):
            url = supervisor.wait_until(lambda: self._announced_url(url))
        elif tls is not None:
            url = pinned(url, tls.pin)  # a certificate seldom names each address at which it is reached
        supervisor.wait_until(lambda: Connection(url).call("GET", "/health", timeout=5))
        connection = connect(url, next(iter(keys), None), state=self.state)
        token = connect(url, next(iter(tokens), None), state=self.state, needs=JOIN_TOKEN).target.secret
        return CoordinatorHandle(url, connection, token, everywhere=host in EVERYWHERE)

    def _announced_url(self, url: str) -> str | None:
        """With the pin of the certificate that the coordinator has made."""
        running = read_record(self.state)
        return running.url if running and running.is_at(url) else None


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
