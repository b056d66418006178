"""The machines that `towline plan` plans for: a cluster's workers, invented ones, or this one."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from ...client.routes import Routes
from ...comm.messages import Layers, Link, ModelStatus
from ...coordinator.placement import Links, Node
from ...worker.options import WorkerError, WorkerOptions
from ..console import CommandError
from ..processes.host import require_engine


@dataclass(frozen=True)
class Machines:
    source: Literal["workers", "invented", "this machine"]
    groups: dict[int | None, list[Node]]  # by the --stages that they were started with
    links: Links


class _Worker(msgspec.Struct):
    id: str
    stages: int | None
    draining: bool
    model_statuses: dict[str, ModelStatus] = msgspec.field(name="stocks")
    pinned: Layers | None
    links: list[Link]


def joined_workers(routes: Routes, model: str) -> Machines | None:
    """None if no worker has measured the model."""
    groups: dict[int | None, list[Node]] = {}
    links = {}
    for worker in msgspec.convert(routes.cluster(detail=True)["workers"], list[_Worker]):
        if (status := worker.model_statuses.get(model)) and status.profile and not worker.draining:
            groups.setdefault(worker.stages, []).append(Node(worker.id, status.profile, status.held, worker.pinned))
            links.update({(worker.id, link.peer): link for link in worker.links})
    return Machines("workers", groups, links) if groups else None


def invented_machines(options: WorkerOptions, sizes: list[int] | None, stages: int | None) -> Machines:
    """Equally fast ones. Without `sizes`, one for each stage, which share what is free on this machine."""
    require_engine()
    import torch

    from ...pipeline.backends.registry import create_platform
    from ...pipeline.checkpoint.checkpoint import Checkpoint
    from ...pipeline.errors import ModelError
    from ...pipeline.memory_estimate import estimate
    from ...worker.devices import choose_device
    from ...worker.model_manager import stage_options

    try:
        if sizes:
            # Their GPUs need not be here.
            device = torch.device("cuda") if options.device == "cuda" else choose_device(options.device, 0)
            memories = sizes
        else:
            num_gpus = torch.cuda.device_count() if options.device in ("auto", "cuda") else 0
            local_ranks = range(stages or num_gpus // options.tensor_parallel or 1)
            devices = [choose_device(options.device, rank, options.tensor_parallel) for rank in local_ranks]
            device, memories = (
                devices[0],
                [create_platform(each).free_memory() // devices.count(each) for each in devices],
            )
        checkpoint = Checkpoint(options.model, options.revision, options.trust_remote_code)
        profiles = estimate(
            checkpoint, stage_options(options, create_platform(device)), memories, options.tensor_parallel
        )
    except (ModelError, WorkerError) as error:
        raise CommandError(str(error)) from error
    nodes = [Node(f"{device.type}-{number}", profile) for number, profile in enumerate(profiles, 1)]
    return Machines("invented" if sizes else "this machine", {None: nodes}, {})
