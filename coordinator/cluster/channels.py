"""Which channel carries each edge's tensors. Plain data: no store, no sockets, no clock."""

from collections.abc import Sequence
from itertools import pairwise

from ...comm.http import is_loopback
from ...comm.messages import Channel, GroupFailure, WorkerInfo
from ..placement import Links
from ..placement.costs import NEAR_SECONDS


class Channels:
    """An edge whose group cannot form is inline, even if its workers asked for a group: the numbers are the same."""

    def __init__(self) -> None:
        self._failures: dict[frozenset[str], str] = {}  # causes, by the ids at an edge's ends

    def note_failure(self, failure: GroupFailure) -> None:
        self._failures |= dict.fromkeys(map(frozenset, failure.edges), failure.cause)

    def forget(self, worker: str) -> None:
        self._failures = {ends: cause for ends, cause in self._failures.items() if worker not in ends}

    def choose(self, workers: Sequence[WorkerInfo], links: Links) -> tuple[list[Channel], list[str]]:
        """For `workers` in rank order: each edge's channel, and a message for each edge that falls back to inline."""
        channels: list[Channel] = []
        fallbacks = []
        for sender, receiver in pairwise(workers):
            channel = _preferred(sender, receiver, workers[0], links)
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


def _preferred(sender: WorkerInfo, receiver: WorkerInfo, prime: WorkerInfo, links: Links) -> Channel:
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
