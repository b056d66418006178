"""Where an invite sends workers, and whether it pins the coordinator's key."""

import ipaddress
import re
import socket
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from ..comm.http import Target, TowlineError, is_loopback
from ..comm.invite import MAX_URL_BYTES
from ..comm.tls import general_name
from .errors import bad_request, conflict
from .listener import EVERYWHERE, ListenError, Tls, as_url, own_addresses

_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")
_MAX_LISTED = 4
_USE_URL = "give the URL that they reach with --url"


@dataclass(frozen=True)
class Destination:
    url: str
    pin: str | None
    notes: list[str] = field(default_factory=list)  # for the operator


@dataclass(frozen=True)
class Site:
    """How the coordinator listens."""

    host: str  # the address that it is bound to
    port: int
    tls: Tls | None
    public_url: str | None = None

    def destination(self, url: str | None, called: str, is_proxied: bool, pin: bool | None) -> Destination:
        """The first of: `url`, the public URL, the one that the operator `called` from afar, this machine's own."""
        notes: list[str] = []
        named, afar = self.public_url if url is None else url, self._from_afar(called)
        target = (afar or Target(self._own_url(notes))) if named is None else self._parse(named)
        is_proxied &= target == afar
        host = urlsplit(target.url).hostname or ""
        if target.plain and self.tls:
            raise bad_request("This coordinator speaks TLS, so an invite's URL starts with https://.", "url")
        if target.pin:
            return Destination(target.url, target.pin, notes)
        if pin and not self.tls:
            raise bad_request("This coordinator has no key to pin. Put a proxy's after its URL: #sha256=HEX.", "pin")
        if pin is None:  # a proxy shows a certificate of its own, and a public one gets a new key when it is renewed
            pin = self.tls is not None and not is_proxied and not _public_names(self.tls, [host])
        if target.plain and not _is_local(host):
            notes.append("Without TLS, the invite's token and all prompts cross the network in plain text.")
        elif not target.plain and not pin:
            notes.append("It pins no key: a worker checks the certificate with the public authorities, or --ca-file.")
        return Destination(target.url, self.tls.pin if self.tls and pin else None, notes)

    def is_local(self, url: str) -> bool:
        """Whether neither the coordinator nor an invite to `url` is for other machines."""
        return is_loopback(self.host) and _is_local(urlsplit(url).hostname or "")

    def _parse(self, url: str) -> Target:
        """A bare host gets this coordinator's scheme and port. The URL is not quoted: it may hold a password."""
        url, mark, pin = url.strip().partition("#")
        if target := _checked(url, self.port, self.tls is not None or bool(mark)):
            try:
                return Target.parse(target.url + mark + pin)
            except TowlineError as error:
                raise bad_request(str(error), "url") from None
        rule = f"It has no user or query, and {MAX_URL_BYTES} characters at most."
        raise bad_request(f"Give a URL that workers can dial, like https://head.example.org:5000. {rule}", "url")

    def _own_url(self, notes: list[str]) -> str:
        if is_loopback(self.host):
            host = self.host
            notes.append(
                "The coordinator listens only on loopback. For workers on other machines, start it with "
                f"--host 0.0.0.0 or, behind a proxy or a tunnel, {_USE_URL}."
            )
        elif self.tls and (names := _public_names(self.tls)):
            host = names[0]
        else:
            host = self._own_address(notes)
        return as_url(host, self.port, self.tls is not None)

    def _own_address(self, notes: list[str]) -> str:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        found = own_addresses(family) if self.host in EVERYWHERE else {self.host: ""}
        if not found:
            raise conflict(f"This machine has no address that workers could dial. Connect it, or {_USE_URL}.", "no_url")
        best, *others = found
        if not ipaddress.ip_address(best).is_global:
            place = "container's" if any(Path(mark).exists() for mark in _CONTAINER_MARKS) else "machine's"
            notes.append(f"{best} is a private address. For workers beyond this {place} network, {_USE_URL}.")
        if others:
            listed = ", ".join(f"{address} ({found[address]})" for address in others[:_MAX_LISTED])
            notes.append(f"This machine is also at {listed}. To use one of those, give it with --url.")
        return best

    def _from_afar(self, called: str) -> Target | None:
        """The URL that a caller used, unless it means something else on another machine."""
        target = _checked(called, self.port, self.tls is not None)
        return None if target is None or _is_local(urlsplit(target.url).hostname or "") else target


def _checked(url: str, port: int, encrypted: bool) -> Target | None:
    with suppress(ListenError, TowlineError):
        whole = as_url(url, port, encrypted) if len(url) <= MAX_URL_BYTES else ""
        if re.fullmatch(f"[!-~]{{1,{MAX_URL_BYTES}}}", whole):
            return Target.parse(whole)
    return None


def _is_local(host: str) -> bool:
    """Debian points a machine's own name at loopback, and other machines need not know that name."""
    names = ("localhost", socket.gethostname().lower().partition(".")[0])
    return is_loopback(host) or host.rstrip(".") in names or host.rstrip(".").endswith(".localhost")


def _public_names(tls: Tls, hosts: list[str] | None = None) -> list[str]:
    """Those of `hosts`, by default the certificate's own names, for which a public authority vouches for it."""
    import certifi
    from cryptography import x509
    from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

    leaf, *chain = x509.load_pem_x509_certificates(tls.chain_pem)
    if leaf.issuer == leaf.subject:
        return []
    with warnings.catch_warnings(action="ignore"):  # of old roots with odd serial numbers
        policy = PolicyBuilder().store(Store(x509.load_pem_x509_certificates(Path(certifi.where()).read_bytes())))
    if hosts is None:
        alternatives = (each.value for each in leaf.extensions if isinstance(each.value, x509.SubjectAlternativeName))
        hosts = [name for each in alternatives for name in each.get_values_for_type(x509.DNSName) if "*" not in name]
    vouched = []
    for host in hosts:
        with suppress(VerificationError, ValueError):
            policy.build_server_verifier(general_name(host)).verify(leaf, chain)
            vouched.append(host)
    return vouched
