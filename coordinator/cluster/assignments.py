"""Turns a layout into each worker's assignment: its rank, its layers, and the addresses and channels of the ring."""

from collections.abc import Container, Sequence
from itertools import pairwise

from msgspec.structs import replace

from ...comm.http import is_loopback
from ...comm.messages import Assignment, Channel, GroupFailure, Layers, Member, RelayedEdge, WorkerInfo
from ..placement import Links
from ..placement.costs import NEAR_SECONDS


def assign(
    pipeline: str,
    epoch: int,
    workers: Sequence[WorkerInfo],
    layers: Sequence[Layers],
    channels: list[Channel],
    relayed: dict[int, RelayedEdge],
    silence: float,
) -> list[Assignment]:
    """An assignment for each of `workers`, which are in rank order."""
    members = [replace(member_for(worker, workers), cpus=worker.cpus) for worker in workers]
    return [
        Assignment(
            pipeline=pipeline,
            epoch=epoch,
            rank=rank,
            prime_ip=members[0].address,
            nccl_port=workers[0].store_port,
            layers=own,
            members=members,
            channels=channels,
            silence=silence,
            relayed=relayed,
        )
        for rank, own in enumerate(layers)
    ]


def member_for(worker: WorkerInfo, seen_by: Sequence[WorkerInfo]) -> Member:
    """A worker that joined over loopback is on the coordinator's machine, so others reach it at that address."""
    address = worker.address
    if is_loopback(address):
        remote = (other.coordinator_address for other in seen_by if not is_loopback(other.address))
        address = next((each for each in remote if not is_loopback(each)), address)
    return Member(worker.id, address, worker.port, worker.public_key, worker.gpu_id)


class Channels:
    """Chooses each edge's channel. If a gloo or NCCL group cannot form, the edge is inline: results are the same."""

    def __init__(self) -> None:
        self._failures: dict[frozenset[str], str] = {}  # causes, by the ids at an edge's ends

    def note_failure(self, failure: GroupFailure) -> None:
        self._failures |= dict.fromkeys(map(frozenset, failure.edges), failure.cause)

    def forget(self, worker: str) -> None:
        self._failures = {ends: cause for ends, cause in self._failures.items() if worker not in ends}

    def choose(
        self, workers: Sequence[WorkerInfo], links: Links, relayed: Container[int]
    ) -> tuple[list[Channel], list[str]]:
        """For `workers` in rank order: each edge's channel, and a message for each edge that falls back to inline."""
        channels: list[Channel] = []
        fallbacks = []
        for rank, (sender, receiver) in enumerate(pairwise(workers)):
            channel = "inline" if rank in relayed else _preferred(sender, receiver, workers[0], links)
            if channel != "inline" and (obstacle := self._obstacle(sender, receiver)):
                fallbacks.append(
                    f"Activations from {sender.id} to {receiver.id} go inline, not by {channel}. {obstacle}"
                )
                channel = "inline"
            channels.append(channel)
        return channels, fallbacks

    def _obstacle(self, sender: WorkerInfo, receiver: WorkerInfo) -> str | None:
        if sender.nccl_version != receiver.nccl_version:
            return (
                f"Their NCCL versions differ: {sender.nccl_version} and {receiver.nccl_version}. "
                "Install the same torch on both."
            )
        cause = self._failures.get(frozenset((sender.id, receiver.id)))
        return cause and f"{cause} Restart either worker to try again."


def _preferred(sender: WorkerInfo, receiver: WorkerInfo, rank0: WorkerInfo, links: Links) -> Channel:
    wanted = {sender.channel, receiver.channel}
    if "inline" in wanted or (wanted == {"auto"} and not _suits_a_group(sender, receiver, rank0, links)):
        return "inline"
    if sender.gpu_id and receiver.gpu_id:
        return "nccl" if sender.gpu_id != receiver.gpu_id or wanted == {"distributed"} else "inline"
    return "inline" if sender.gpu_id or receiver.gpu_id else "gloo"


def _suits_a_group(sender: WorkerInfo, receiver: WorkerInfo, rank0: WorkerInfo, links: Links) -> bool:
    """gloo and NCCL meet at rank 0's store, dial either way on any port, and add round trips to each transfer."""
    # NCCL keeps to the first interface that a process uses, which may be loopback if the worker joined over that.
    if sender.gpu_id and is_loopback(sender.address) != is_loopback(receiver.address):
        return False
    for end in (sender, receiver):
        link = links.get((end.id, rank0.id))
        # A rank 0 with `--channel inline` may have only its one port open.
        if (link and link.delay is None) or (rank0.channel == "inline" and end.address != rank0.address):
            return False
    tried = [link for pair in ((sender.id, receiver.id), (receiver.id, sender.id)) if (link := links.get(pair))]
    delays = [link.delay for link in tried if link.delay is not None]
    if len(delays) < len(tried):
        return False
    # On one machine, a long delay means only that it was busy.
    return sender.address == receiver.address or min(delays, default=0.0) <= NEAR_SECONDS
