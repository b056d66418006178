"""This machine's addresses: which to listen on, and how private they are."""

import socket
from contextlib import suppress
from ipaddress import ip_address, ip_interface, ip_network

import netifaces

# RFC 1918 and IPv6's unique local addresses. Not 100.64.0.0/10, which carriers share out among strangers.
_PRIVATE = [ip_network(each) for each in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")]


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
    return next((name for name in netifaces.interfaces() if address in addresses_of(name)), None)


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
    firsts = ((name, address) for name in chosen for address in addresses_of(name)[:1])
    return [name for name, address in firsts if not (_is_private(address) or ip_address(address).is_loopback)]


def _is_private(address: str) -> bool:
    return any(ip_address(address) in network for network in _PRIVATE)


def addresses_of(interface: str) -> list[str]:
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
