"""The coordinator's listening socket and its TLS certificate."""

import errno
import ipaddress
import re
import socket
import ssl
from pathlib import Path
from typing import NoReturn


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
        from ..comm.tls import pin_of

        self.pin = pin_of(ssl.PEM_cert_to_DER_cert(found[0]))

    def _no_password(self) -> NoReturn:
        raise ListenError(f"{self.key} has a password. Write a copy without one: openssl pkey -in KEY -out COPY")


def load_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    if key and not certificate:
        raise ListenError("--tls-key needs --tls-cert.")
    return Tls(certificate, key) if certificate else None
