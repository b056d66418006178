"""Turns a layout into each worker's assignment: how neighbours reach each other, and by which channel."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from ...comm.http import is_loopback
from ...comm.messages import Assignment, Channel, Layers, Member, WorkerInfo
from ..layout import Links
from ..layout.costs import NEAR_SECONDS


def assign(
    pipeline: str, epoch: int, workers: Sequence[WorkerInfo], layers: Sequence[Layers], links: Links, silence: float
) -> list[Assignment]:
    """A place for each of `workers`, who are in rank order."""
    members = [replace(member_for(worker, workers), cpus=worker.cpus) for worker in workers]
    channels = [_channel(sender, receiver, workers[0], links) for sender, receiver in pairwise(workers)]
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
        )
        for rank, own in enumerate(layers)
    ]


def member_for(worker: WorkerInfo, seen_by: Sequence[WorkerInfo]) -> Member:
    """One that joined over loopback shares the coordinator's machine, so others reach it where they reach that."""
    address = worker.address
    if is_loopback(address):
        remote = (other.coordinator_address for other in seen_by if not is_loopback(other.address))
        address = next((each for each in remote if not is_loopback(each)), address)
    return Member(worker.id, address, worker.port, worker.public_key, worker.gpu_id)


def _channel(sender: WorkerInfo, receiver: WorkerInfo, prime: WorkerInfo, links: Links) -> Channel:
    wishes = {sender.channel, receiver.channel}
    if "inline" in wishes or (wishes == {"auto"} and not _suits_a_group(sender, receiver, prime, links)):
        return "inline"
    if sender.gpu_id and receiver.gpu_id:
        return "nccl" if sender.gpu_id != receiver.gpu_id or wishes == {"distributed"} else "inline"
    return "inline" if sender.gpu_id or receiver.gpu_id else "gloo"


def _suits_a_group(sender: WorkerInfo, receiver: WorkerInfo, prime: WorkerInfo, links: Links) -> bool:
    """gloo and NCCL meet at rank 0's store, dial either way on any port, and add round trips to each transfer."""
    # NCCL keeps to the first interface that a process uses, which for a worker that joined over loopback may be that.
    if sender.gpu_id and is_loopback(sender.address) != is_loopback(receiver.address):
        return False
    for end in (sender, receiver):
        link = links.get((end.id, prime.id))
        # A rank 0 that wishes inline may have only its one port open.
        if (link and link.delay is None) or (prime.channel == "inline" and end.address != prime.address):
            return False
    tried = [link for pair in ((sender.id, receiver.id), (receiver.id, sender.id)) if (link := links.get(pair))]
    delays = [link.delay for link in tried if link.delay is not None]
    if len(delays) < len(tried):
        return False
    # On one machine, a long delay means only that it was busy.
    return sender.address == receiver.address or min(delays, default=0.0) <= NEAR_SECONDS
