"""A worker's keys, ports and listener, which outlive its rings."""

import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ipaddress import ip_address

import zmq

from .address import ends_of_route, listening_address
from .edge import RingError
from .listener import Admissions, Door, Listener
from .messages import SILENCE_SECONDS, Member
from .wire import Keys


class Endpoint:
    """Holds its ports bound from the start, so that nobody else is given them."""

    def __init__(self, port: int = 0) -> None:
        self.keys = Keys(*zmq.curve_keypair())
        self.public_key = self.keys.public.decode()
        self._lock = threading.RLock()
        self._addresses: list[str] = []
        self._admissions = Admissions()
        self._listener: Listener | None = None
        self._held = ExitStack()
        try:
            self.port = self._reserve(port)
            self.store_port = self._reserve(0)
        except (OSError, OverflowError) as error:
            self.close()
            raise RingError(f"Cannot use port {port} ({error}). Choose another, or 0 for any free one.") from None

    def listen(self, address: str) -> None:
        """Call it once, with the address that this worker gives to others."""
        with self._lock:
            self._addresses = [listening_address(address)]
            self._start_listener(SILENCE_SECONDS)

    def admit_probes(self, peers: list[Member], on_probe: Callable[[str], None]) -> None:
        """Of these peers and no others. `on_probe` is given the caller's key, and must not block."""
        self._admissions.on_probe = on_probe
        self._admissions.probers = frozenset(peer.public_key for peer in peers)
        for peer in peers:
            self._listen_towards(peer)

    def open_door(self, key: bytes, door: Door, silence: float) -> None:
        with self._lock:
            if self._listener is None:
                raise RingError("This worker is not listening.")
            # ZeroMQ fixes a connection's heartbeats when it begins to listen.
            if self._listener.silence != silence or not self._listener.is_open:
                self._listener.close()
                self._start_listener(silence)
            self._admissions.doors = self._admissions.doors | {key: door}
            self._listen_towards(door.peer)

    def close_door(self, key: bytes, door: Door) -> None:
        with self._lock:
            if self._admissions.doors.get(key) is door:
                self._admissions.doors = {other: each for other, each in self._admissions.doors.items() if other != key}

    def close(self) -> None:
        with self._lock:
            listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()
        self._held.close()

    def _start_listener(self, silence: float) -> None:
        self._listener = Listener(self.keys, self._addresses[0], self.port, silence, self._admissions)
        for address in self._addresses[1:]:
            self._listener.listen_also(address)

    def _listen_towards(self, peer: Member) -> None:
        """A worker that joined over loopback is known to other machines by an address of the coordinator's."""
        with self._lock, suppress(OSError, ValueError):  # no route, or a name: this worker can still dial out
            if (listener := self._listener) is None or not ip_address(self._addresses[0]).is_loopback:
                return
            address, _ = ends_of_route(str(ip_address(peer.address)))
            if address not in self._addresses and not ip_address(address).is_loopback:
                self._addresses.append(address)
                listener.listen_also(address)

    def _reserve(self, port: int) -> int:
        both = socket.has_dualstack_ipv6()
        holder = self._held.enter_context(socket.socket(socket.AF_INET6 if both else socket.AF_INET))
        if both:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if port:
            # A restarted worker must get its port back while old connections linger. That takes SO_REUSEADDR, which
            # would let two workers hold one port, so they also contend for the UDP port of the same number.
            self._held.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", port))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets the listener bind beside it
        return int(holder.getsockname()[1])
