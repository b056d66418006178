"""Turns a layout into each worker's assignment: its place, and how neighbours reach each other."""

from collections.abc import Sequence

from msgspec.structs import replace

from ...comm.http import is_loopback
from ...comm.messages import Assignment, Channel, Layers, Member, WorkerInfo


def assign(
    pipeline: str,
    epoch: int,
    workers: Sequence[WorkerInfo],
    layers: Sequence[Layers],
    channels: list[Channel],
    silence: float,
) -> list[Assignment]:
    """A place for each of `workers`, who are in rank order."""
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
