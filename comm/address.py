"""Which of this machine's addresses to give to other workers, which to listen on, and how private they are."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_interface, ip_network
from urllib.parse import urlsplit

import netifaces

from .http import Target, dial
from .messages import LOOPBACK

# RFC 1918 and IPv6's unique local addresses. Not 100.64.0.0/10, which carriers share out among strangers.
_PRIVATE = [ip_network(each) for each in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")]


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


def ends_of_route(target: str) -> tuple[str, str]:
    """The address from which this machine reaches `target`, and the target's."""
    with socket.socket(family_of(target), socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))  # on a datagram socket this only asks the routing table
        return probe.getsockname()[0], probe.getpeername()[0]


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def with_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def is_local(address: str) -> bool:
    """False behind NAT, where others know this machine by an address that it does not have."""
    return _bound_address(address) is not None


def listening_address(address: str) -> str:
    """Where to listen so as to be reached at `address`. Numeric, because ZeroMQ cannot listen on a host's name."""
    return _bound_address(address) or ("::" if ":" in address else "0.0.0.0")


def _bound_address(address: str) -> str | None:
    with suppress(OSError), socket.socket(family_of(address)) as probe:
        probe.bind((address, 0))
        return str(probe.getsockname()[0])
    return None


def interface_of(address: str) -> str | None:
    return next((name for name in netifaces.interfaces() if address in _addresses(name)), None)


def private_subnet(address: str) -> str | None:
    """None unless `address` is private and is its interface's first, which is the one that NCCL uses."""
    interface = interface_of(address)
    own, mask = next(iter(_masked_addresses(interface) if interface else ()), (None, ""))
    if own != address or not _is_private(address):
        return None
    return str(ip_interface(f"{address}/{mask.rpartition('/')[2]}").network)


def public_interfaces(wanted: str) -> list[str]:
    """Among those that a value of NCCL_SOCKET_IFNAME selects: prefixes, exact names after "=", all others after "^"."""
    negated, names = wanted.startswith("^"), wanted.removeprefix("^")
    exact, items = names.startswith("="), tuple(filter(None, names.removeprefix("=").split(",")))
    chosen = (
        name for name in netifaces.interfaces() if (name in items if exact else name.startswith(items)) != negated
    )
    firsts = ((name, address) for name in chosen for address in _addresses(name)[:1])
    return [name for name, address in firsts if not (_is_private(address) or ip_address(address).is_loopback)]


def _is_private(address: str) -> bool:
    return any(ip_address(address) in network for network in _PRIVATE)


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
    usable = {name: addresses[0] for name in netifaces.interfaces() if (addresses := _addresses(name))}
    if interface in usable:
        return usable[interface]
    problem = "has no IP address" if interface in netifaces.interfaces() else "does not exist"
    choices = ", ".join(f"{name} ({address})" for name, address in usable.items())
    raise AddressError(f"The network interface {interface!r} {problem}. Choose one of: {choices}.")


def _addresses(interface: str) -> list[str]:
    return [address for address, _ in _masked_addresses(interface)]


def _masked_addresses(interface: str) -> list[tuple[str, str]]:
    """IPv4 first. Link-local IPv6 is left out: it needs a zone, which means nothing on another machine."""
    try:
        by_family = netifaces.ifaddresses(interface)
    except ValueError:  # it has just gone, as containers' interfaces do
        return []
    four = [(entry["addr"], entry.get("netmask", "32")) for entry in by_family.get(netifaces.AF_INET, [])]
    six = [(entry["addr"], entry.get("netmask", "128")) for entry in by_family.get(netifaces.AF_INET6, [])]
    return four + [(address, mask) for address, mask in six if not ip_address(address).is_link_local]
