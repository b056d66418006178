"""Which of this machine's addresses to give to other workers: the one from which it reaches the coordinator."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import netifaces

from .address import addresses_of, ends_of_route
from .http import Target, dial
from .messages import LOOPBACK


class AddressError(Exception):
    """No usable address was found."""


class NoRouteYet(AddressError):
    """The coordinator's name or network may still come up."""


@dataclass(frozen=True)
class Route:
    address: str  # this machine's
    coordinator_address: str  # loopback if only a tunnel or a proxy leads there


def find_route(coordinator_url: str, interface: str | None) -> Route:
    """This machine's address is that of `interface`, or else the one from which it reaches the coordinator."""
    chosen = None if interface is None else _address_of(interface)
    try:
        near, far = _ends_of_route_to(coordinator_url)
    except NoRouteYet:
        if (through_proxy := _address_through_proxy(coordinator_url)) is None:
            raise
        near, far = through_proxy, LOOPBACK
    return Route(chosen or near, far)


def _address_through_proxy(url: str) -> str | None:
    """Where a forward proxy is the only way out, there may be neither a route nor DNS."""
    if url.startswith("https://") and (proxy := Target(url).proxy):
        with suppress(OSError), dial(url, proxy) as tunnel:
            return str(tunnel.getsockname()[0])
    return None


def _ends_of_route_to(coordinator_url: str) -> tuple[str, str]:
    failure = None
    for target in _resolve(coordinator_url):
        try:
            return ends_of_route(target)
        except OSError as error:
            failure = error
    raise NoRouteYet(
        f"This machine has no route to the coordinator at {coordinator_url} ({failure}). Check the URL and the network."
    )


def _resolve(url: str) -> list[str]:
    try:
        host = urlsplit(url).hostname
    except ValueError:
        host = None
    if not host:
        raise AddressError(f"The coordinator's URL {url!r} names no host. Write it as http://HOST:PORT.")
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError) as error:
        raise NoRouteYet(
            f"Cannot resolve the coordinator's host {host!r} ({error}). Check the name, or give its IP address."
        ) from None
    return sorted((str(entry[4][0]) for entry in found), key=lambda address: ":" in address)


def _address_of(interface: str) -> str:
    usable = {name: addresses[0] for name in netifaces.interfaces() if (addresses := addresses_of(name))}
    if interface in usable:
        return usable[interface]
    problem = "has no IP address" if interface in netifaces.interfaces() else "does not exist"
    choices = ", ".join(f"{name} ({address})" for name, address in usable.items())
    raise AddressError(f"The network interface {interface!r} {problem}. Choose one of: {choices}.")
