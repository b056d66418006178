"""The coordinator's listening socket, the names and URLs that lead to it, and its options for TLS."""

import errno
import ipaddress
import re
import socket
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from ..comm.paths import expand_home

EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # and the loopback address of each
_CONTAINER_BRIDGE = re.compile("docker|br-|veth|virbr|vmnet|vboxnet|lx[cd]br|podman|cni|flannel|cali|cilium|kube")
_VPN = re.compile("u?tun|tap|wg|tailscale|zt|ipsec|nebula")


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
    return as_url(EVERYWHERE.get(host, host), port, encrypted)


def as_url(text: str, port: int, encrypted: bool) -> str:
    """A name or an address gets the coordinator's own scheme, and its port if it has none. A URL keeps its own."""
    whole, is_url = text.strip().rstrip("/"), "://" in text
    if not is_url:
        is_bare_ipv6 = whole.count(":") > 1 and not whole.startswith("[")
        whole = f"{'https' if encrypted else 'http'}://{f'[{whole}]' if is_bare_ipv6 else whole}"
    with suppress(ValueError):
        parts = urlsplit(whole)
        host, port = _as_host(parts.hostname or ""), parts.port or (0 if is_url else port)
        if host and host not in EVERYWHERE and parts.scheme in ("http", "https") and not re.search(r"[@?#\s]", whole):
            netloc = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
            return parts._replace(netloc=netloc).geturl()
    # It is not quoted, since it may hold a password.
    raise ListenError("--public-url takes a name, an address or a URL, like example.org or https://example.org:8443.")


def _as_host(text: str) -> str | None:
    """As a certificate spells it, if it can."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(text.partition("%")[0]))
    with suppress(UnicodeError):
        name = text.lower().removesuffix(".").encode("idna").decode()
        if len(name) <= 253 and re.fullmatch(r"([a-z0-9_-]+\.)*(?![0-9]+$)[a-z0-9_-]+", name):
            return name
    return None


@dataclass(frozen=True)
class Hosts:
    """The names and addresses of this machine that lead to a socket."""

    address: str  # the one that other machines are likeliest to reach
    main: list[str]  # that, and the names
    every: list[str]  # those, and the other addresses
    local: list[str]  # those, and what leads there only from this machine


def own_hosts(listener: socket.socket, asked: str) -> Hosts:
    """`asked` is what it was told to listen on, which may be a name."""
    bound = listener.getsockname()[0]
    addresses = list(own_addresses(listener.family)) if bound in EVERYWHERE else [bound]
    address = addresses[0] if addresses else EVERYWHERE[bound]
    names = [_as_host(asked), "localhost" if bound in EVERYWHERE.values() else None]
    names += [_as_host(socket.gethostname())] if is_exposed(listener) else []
    main = list(dict.fromkeys([address, *(name for name in names if name and name not in EVERYWHERE)]))
    every = list(dict.fromkeys([*main, *addresses]))
    loopback = ["localhost", bound, EVERYWHERE[bound]] if bound in EVERYWHERE else []
    return Hosts(address, main, every, every + loopback)


def own_addresses(family: int) -> dict[str, str]:
    """This machine's addresses, each with its interface. First come those that other machines most likely reach."""
    import psutil

    stats, default = psutil.net_if_stats(), _default_interface(family)
    ranked = []
    for name, entries in psutil.net_if_addrs().items():
        device = name.partition(":")[0]  # of an alias
        for address in (ipaddress.ip_address(entry.address) for entry in entries if entry.family == family):
            if address.is_loopback or address.is_link_local or device not in stats or not stats[device].isup:
                continue
            is_bridge = device != default and bool(_CONTAINER_BRIDGE.match(device))
            is_vpn = bool(_VPN.match(device)) or ("pointopoint" in stats[device].flags and not address.is_global)
            rank = is_bridge, is_vpn, device != default, not address.is_global
            ranked.append((rank, str(address), name))
    return {address: name for _, address, name in sorted(ranked, key=lambda entry: entry[0])}


def _default_interface(family: int) -> str | None:
    """That of the default route with the lowest metric. Only Linux tells."""
    routes = []
    with suppress(OSError):
        if family == socket.AF_INET:
            rows = [line.split() for line in Path("/proc/thread-self/net/route").read_text().splitlines()[1:]]
            routes = [(int(row[6]), row[0]) for row in rows if int(row[7], 16) == 0]
        else:
            rows = [line.split() for line in Path("/proc/thread-self/net/ipv6_route").read_text().splitlines()]
            routes = [(int(row[5], 16), row[9]) for row in rows if int(row[1], 16) == 0]
    return min(routes)[1] if routes else None


_FIRST_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)


class Tls:
    """A certificate and its key, validated at once so that a bad file stops start-up with its name."""

    def __init__(self, certificate: Path, key: Path | None) -> None:
        from ..comm.tls import pin_of

        self.certificate = expand_home(certificate)
        self.key = expand_home(key or certificate)
        try:
            self.chain_pem = self.certificate.read_bytes()  # as it is served, whatever a renewal does to the file
            found = _FIRST_CERTIFICATE.search(self.chain_pem.decode("latin-1"))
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
        self.pin = pin_of(ssl.PEM_cert_to_DER_cert(found[0]))

    def _no_password(self) -> NoReturn:
        raise ListenError(f"{self.key} has a password. Write a copy without one: openssl pkey -in KEY -out COPY")


def load_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    if key and not certificate:
        raise ListenError("--tls-key needs --tls-cert.")
    return Tls(certificate, key) if certificate else None


@dataclass(frozen=True)
class Security:
    """The options that say what a coordinator makes for itself. Each field is named as its flag is."""

    tls_cert: Path | None = None
    tls_key: Path | None = None
    no_tls: bool = False
    insecure: bool = False
    public_url: Sequence[str] = ()

    def load_tls(self) -> Tls | None:
        """The certificate that was given. It checks the other options too."""
        if self.no_tls and self.tls_cert:
            raise ListenError("--no-tls turns TLS off, and --tls-cert (or TOWLINE_TLS_CERT) on. Leave one out.")
        for each in self.public_url:
            as_url(each, 1, True)
        return load_tls(self.tls_cert, self.tls_key)

    def makes_secrets(self, exposed: bool) -> bool:
        """A public URL shows that a proxy or a tunnel exposes even loopback."""
        return (exposed or bool(self.public_url)) and not self.insecure

    def makes_certificate(self, exposed: bool) -> bool:
        return exposed and not (self.tls_cert or self.no_tls or self.insecure)
