"""The coordinator's listening socket, its TLS certificate, and who may call it: users and workers."""

import errno
import hashlib
import hmac
import ipaddress
import re
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..comm.secrets import API_KEY, JOIN_TOKEN


class ListenError(Exception):
    """The coordinator cannot, or must not, listen as it was asked to."""


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ListenError(f"Port {port} is taken. Stop what holds it, or choose another with --port.") from None
        raise ListenError(f"Cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit this. Without it a reply's body waits 40 ms for its header to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_exposed(listener: socket.socket) -> bool:
    """Whether other machines can reach the socket."""
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, encrypted: bool) -> str:
    """The URL at which this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if encrypted else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class Secrets:
    """The secrets that admit one kind of caller. With none, anyone is admitted."""

    def __init__(self, name: str, variable: str, values: Sequence[str]) -> None:
        self.name = name
        self.source = f"{variable} or --{variable.removeprefix('TOWLINE_').lower().replace('_', '-')}-file"
        self._digests = [_digest(value) for value in values]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def __contains__(self, given: str) -> bool:
        # Digests have one length and all are compared, so the timing reveals nothing about any secret.
        digest = _digest(given)
        return sum(hmac.compare_digest(digest, known) for known in self._digests) > 0


class Access:
    def __init__(self, api_keys: Sequence[str], join_tokens: Sequence[str], insecure: bool) -> None:
        if set(api_keys) & set(join_tokens):
            raise ListenError("The join token is also an API key, so users could join as workers. Make them differ.")
        self.users = Secrets("API key", API_KEY, api_keys)
        self.workers = Secrets("join token", JOIN_TOKEN, join_tokens)
        self.insecure = insecure

    def check_exposure(self, host: str) -> None:
        """Refuses to listen without secrets on an address that other machines can reach."""
        missing = [f"no {secrets.name} ({secrets.source})" for secrets in (self.users, self.workers) if not secrets]
        if missing and not self.insecure:
            raise ListenError(
                f"Other machines can reach {host}, and there is {' and '.join(missing)}. "
                "Make each with `openssl rand -hex 32`, or pass --insecure on a network that you trust."
            )

    def warnings(self, exposed: bool, encrypted: bool) -> list[str]:
        found = []
        anyone = "anyone who can reach the port" if exposed else "any program on this machine"
        if not self.users and (exposed or self.workers):
            found.append(f"There is no API key: {anyone} can submit and read jobs.")
        if not self.workers and (exposed or self.users):
            found.append(f"There is no join token: {anyone} can join as a worker, and so read prompts.")
        if exposed and not encrypted and (self.users or self.workers):
            found.append("Without --tls-cert, secrets and prompts cross the network in plain text.")
        return found


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


_FIRST_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)


class Tls:
    """A certificate and its key, validated at once so that a bad file stops start-up with its name."""

    def __init__(self, certificate: Path, key: Path | None) -> None:
        self.certificate = certificate.expanduser()
        self.key = (key or certificate).expanduser()
        try:
            found = _FIRST_CERTIFICATE.search(self.certificate.read_text("latin-1"))
            self.key.open().close()
        except OSError as error:
            raise ListenError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if found is None:
            raise ListenError(f"{certificate} holds no PEM certificate. Give --tls-cert one that does.")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, self._no_password)
        except ssl.SSLError as error:
            cause = f" ({error.reason.lower().replace('_', ' ')})" if error.reason else ""
            raise ListenError(
                f"Cannot use {certificate} with a key from {self.key}{cause}. Give --tls-key its private key, as PEM."
            ) from None
        self.fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(found[0])).hexdigest()

    def _no_password(self) -> NoReturn:
        raise ListenError(f"{self.key} has a password. Write a copy without one: openssl pkey -in KEY -out COPY")


def load_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    if key and not certificate:
        raise ListenError("--tls-key needs --tls-cert.")
    return Tls(certificate, key) if certificate else None
