"""What a relay and its callers agree on. A relay's process imports this, so it must stay light."""

import logging
import re
import secrets

from msgspec import Struct

from .messages import RelayAddress

PATH = "/relay"
RELAY_URL = re.compile(r"https://([a-z0-9_.:\[\]-]{1,260})#sha256=[0-9a-f]{64}")  # of a `towline relay`
ALPN_NAME = "towline-relay/1"  # in a ClientHello, it marks a connection for the relay. No host's name has a slash
TICKET_HEADER = "Towline-Ticket"  # a connection without one is a probe, which may only ping
REFUSAL_HEADER = "Towline-Refusal"  # marks a response whose body is the cause, in plain text
PAIRED = "paired"  # the one text message, sent to both ends. Binary ones follow
FRAME_BYTES = (1 << 14) - 8  # with its header, a frame fills one TLS record
MIN_PAIRING_SECONDS = 5.0  # for an edge's other end to connect, however short the silence timeout is

# At debug level, `websockets` would log tickets with the other headers.
QUIET = logging.getLogger("towline.relay")
QUIET.setLevel(logging.ERROR)


class CarriedEdge(Struct, frozen=True, array_like=True):
    digests: tuple[bytes, bytes]  # of its two tickets
    silence: float


class EdgeTable(Struct, frozen=True):
    """All that one relay may carry."""

    epoch: int = 0  # the newest that the table covers. A later one's tickets are yet to come
    edges: list[CarriedEdge] = []

    @property
    def version(self) -> tuple[int, int]:
        """Edges are added only with a new epoch."""
        return self.epoch, len(self.edges)


class RelayPoll(Struct, frozen=True):
    """The heartbeat of a `towline relay`, answered with its table. The first one joins."""

    address: RelayAddress
    version: tuple[int, int] | None = None  # of the table that it has


def make_ticket(epoch: int) -> str:
    return f"{epoch}.{secrets.token_hex(16)}"


def epoch_of(ticket: str) -> int | None:
    epoch, dot, _ = ticket.partition(".")
    return int(epoch) if dot and epoch.isascii() and epoch.isdecimal() and len(epoch) < 20 else None
