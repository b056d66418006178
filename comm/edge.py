"""One edge of a ring: the members at its ends, its channel, and its name in error messages."""

from dataclasses import dataclass

from .address import with_port
from .messages import Assignment, Channel, Member


class RingError(Exception):
    """A ring could not be formed."""


@dataclass(frozen=True)
class Edge:
    assignment: Assignment
    source_rank: int

    @property
    def target_rank(self) -> int:
        return (self.source_rank + 1) % self.assignment.world_size

    @property
    def is_outgoing(self) -> bool:
        """Whether this worker is the source."""
        return self.assignment.rank == self.source_rank

    @property
    def source(self) -> Member:
        return self.assignment.members[self.source_rank]

    @property
    def target(self) -> Member:
        return self.assignment.members[self.target_rank]

    @property
    def peer(self) -> Member:
        """The end that is not this worker."""
        return self.target if self.is_outgoing else self.source

    @property
    def own(self) -> Member:
        return self.assignment.members[self.assignment.rank]

    @property
    def channel(self) -> Channel | None:
        """None on the edge back to rank 0, which carries no tensors."""
        return self.assignment.channels[self.source_rank] if self.target_rank else None

    @property
    def has_group(self) -> bool:
        return self.channel in ("nccl", "gloo")

    @property
    def key(self) -> str:
        """The same at both ends, and at no other edge of any epoch."""
        return f"{self.assignment.pipeline}/{self.assignment.epoch}/{self.source_rank}"

    def __str__(self) -> str:
        return f"link from {self._name(self.source_rank)} to {self._name(self.target_rank)}"

    def _name(self, rank: int) -> str:
        member = self.assignment.members[rank]
        return f"rank {rank} ({member.id} at {with_port(member.address, member.port)})"


def summary(error: Exception) -> str:
    """The message on one line, without the C++ stack that torch adds."""
    message = str(error).partition("\nException raised from")[0]
    return " ".join(message.split()) or type(error).__name__
