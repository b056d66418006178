"""A worker's keys and ports, which outlive its rings."""

import socket
from contextlib import ExitStack

import zmq

from .edge import RingError


class Endpoint:
    """Holds its ports bound but not listening: nobody else is given them, and between epochs nothing answers."""

    def __init__(self, port: int = 0) -> None:
        public_key, self.secret_key = zmq.curve_keypair()
        self.public_key = public_key.decode()
        self._held = ExitStack()
        try:
            self.port = self._reserve(port)
            self.store_port = self._reserve(0)
        except (OSError, OverflowError) as error:
            self.close()
            raise RingError(f"Cannot use port {port} ({error}). Choose another, or 0 for any free one.") from None

    def close(self) -> None:
        self._held.close()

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
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # lets each epoch's listener bind beside it
        return int(holder.getsockname()[1])
