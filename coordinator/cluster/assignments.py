"""Turns a layout into each worker's assignment: its rank, its layers, and the addresses and channels of the ring."""

from collections.abc import Container, Sequence
from itertools import pairwise

from msgspec.structs import replace

from ...comm.http import is_loopback
from ...comm.messages import LOOPBACK, Assignment, Channel, GroupFailure, Layers, Member, RelayedEdge, WorkerInfo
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
    meet_on_loopback = channels[:1] in (["gloo"], ["nccl"]) and workers[0].host == workers[1].host
    return [
        Assignment(
            pipeline=pipeline,
            epoch=epoch,
            rank=rank,
            prime_ip=LOOPBACK if meet_on_loopback else member_for(workers[0], workers).address,
            nccl_port=workers[0].store_port,
            layers=own,
            members=[_ring_member(worker, workers if worker is viewer else [viewer]) for worker in workers],
            channels=channels,
            silence=silence,
            relayed=relayed,
        )
        for rank, (viewer, own) in enumerate(zip(workers, layers, strict=True))
    ]


def member_for(worker: WorkerInfo, seen_by: Sequence[WorkerInfo]) -> Member:
    """A worker that joined over loopback is likely on the coordinator's machine, so other hosts try that address.

    If it came through a tunnel instead, their probes fail, and it dials them or is relayed.
    """
    address = worker.address
    if is_loopback(address):
        remote = (other for other in seen_by if other.host != worker.host and not is_loopback(other.address))
        address = next(
            (each.coordinator_address for each in remote if not is_loopback(each.coordinator_address)), address
        )
    return Member(worker.id, address, worker.port, worker.public_key, worker.gpu_id)


def _ring_member(worker: WorkerInfo, seen_by: Sequence[WorkerInfo]) -> Member:
    nccl_address = None if worker.channel == "distributed" else worker.nccl_address
    return replace(member_for(worker, seen_by), cpus=worker.cpus, host=worker.host, nccl_address=nccl_address)


class Channels:
    """Chooses each edge's channel. If a gloo or NCCL group cannot form, the edge is inline: results are the same."""

    def __init__(self) -> None:
        self._failures: dict[frozenset[str], str] = {}  # causes, by the ids at an edge's ends

    def note_failure(self, reporter: str, failure: GroupFailure) -> None:
        if reporter in failure.edge:  # nobody speaks for an edge between others
            self._failures[frozenset(failure.edge)] = failure.cause

    def forget(self, worker: str) -> None:
        self._failures = {ends: cause for ends, cause in self._failures.items() if worker not in ends}

    def choose(
        self, workers: Sequence[WorkerInfo], links: Links, relayed: Container[int]
    ) -> tuple[list[Channel], list[str]]:
        """For `workers` in rank order: each edge's channel, and what the operator should know of them."""
        channels: list[Channel] = []
        notices = []
        for rank, (sender, receiver) in enumerate(pairwise(workers)):
            channel, asked = _library(sender, receiver), "distributed" in (sender.channel, receiver.channel)
            activations = f"Activations from {sender.id} to {receiver.id}"
            if channel == "inline" or not (asked or _suits_a_group(sender, receiver, links, rank in relayed)):
                channel = "inline"
            elif obstacle := self._obstacle(sender, receiver, rank in relayed):
                notices.append(f"{activations} go inline, not by {channel}. {obstacle}")
                channel = "inline"
            elif asked and sender.host != receiver.host:
                notices.append(
                    f"{activations} cross the network in plain text by {channel}, for --channel distributed."
                )
            channels.append(channel)
        return channels, notices

    def _obstacle(self, sender: WorkerInfo, receiver: WorkerInfo, is_relayed: bool) -> str | None:
        if is_relayed:
            return "Neither can dial the other, and a relay carries only the encrypted link."
        if sender.channel != receiver.channel and not _stays_private(sender, receiver):
            other = sender if sender.channel == "auto" else receiver
            return (
                "They are not both on private subnets, and a group is plain text. "
                f"To allow that, give {other.id} --channel distributed too."
            )
        if sender.nccl_version != receiver.nccl_version:
            return (
                f"Their NCCL versions differ: {sender.nccl_version} and {receiver.nccl_version}. "
                "Install the same torch on both."
            )
        cause = self._failures.get(frozenset((sender.id, receiver.id)))
        return cause and f"{cause} Restart either worker to try again."


def _library(sender: WorkerInfo, receiver: WorkerInfo) -> Channel:
    """What their devices and options allow."""
    wanted = {sender.channel, receiver.channel}
    if "inline" in wanted:
        return "inline"
    if sender.gpu_id and receiver.gpu_id:
        return "nccl" if sender.gpu_id != receiver.gpu_id or wanted == {"distributed"} else "inline"
    return "inline" if sender.gpu_id or receiver.gpu_id else "gloo"


def _suits_a_group(sender: WorkerInfo, receiver: WorkerInfo, links: Links, is_relayed: bool) -> bool:
    """gloo and NCCL are plain text, dial either way on any port, and add round trips to each transfer."""
    tried = [link for pair in ((sender.id, receiver.id), (receiver.id, sender.id)) if (link := links.get(pair))]
    delays = [link.delay for link in tried if link.delay is not None]
    if is_relayed or len(delays) < len(tried):
        return False
    if sender.host == receiver.host:  # where a long delay means only that it was busy
        return True
    shares_subnet = sender.private_subnet is not None and sender.private_subnet == receiver.private_subnet
    is_near = sender.address != receiver.address and min(delays, default=0.0) <= NEAR_SECONDS
    return bool(sender.gpu_id) and shares_subnet and is_near


def _stays_private(*ends: WorkerInfo) -> bool:
    """Whether their group would use no public address."""
    if ends[0].host != ends[1].host:
        return all(end.private_subnet for end in ends)
    return all(not end.gpu_id or end.private_subnet or is_loopback(end.nccl_address) for end in ends)
