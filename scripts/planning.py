"""What `towline plan` plans for (a cluster's workers, invented machines or this one), and what it prints."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from ..client.routes import Routes
from ..comm.messages import Layers, Link, ModelStatus
from ..coordinator.placement import Layout, Links, Node, find_layout
from ..coordinator.placement.costs import Network
from ..worker.options import WorkerError, WorkerOptions
from .console import CommandError, escape_line, note, require_engine
from .display.tables import table


@dataclass(frozen=True)
class Machines:
    source: Literal["workers", "invented", "this machine"]
    groups: dict[int | None, list[Node]]  # by the --stages that they were started with
    links: Links


class _Worker(msgspec.Struct):
    id: str
    stages: int | None
    draining: bool
    model_statuses: dict[str, ModelStatus]  # by model
    pinned: Layers | None
    links: list[Link]
    relay_links: list[Link]


def joined_workers(routes: Routes, model: str) -> Machines | None:
    """None if no worker has measured the model."""
    groups: dict[int | None, list[Node]] = {}
    links = {}
    for worker in msgspec.convert(routes.cluster(detail=True)["workers"], list[_Worker]):
        if (status := worker.model_statuses.get(model)) and status.profile and not worker.draining:
            node = Node(worker.id, status.profile, status.held, worker.pinned, worker.relay_links)
            groups.setdefault(worker.stages, []).append(node)
            links.update({(worker.id, link.peer): link for link in worker.links})
    return Machines("workers", groups, links) if groups else None


def invented_machines(options: WorkerOptions, sizes: list[int] | None, stages: int | None) -> Machines:
    """Equally fast ones. Without `sizes`, one for each stage, which share what is free on this machine."""
    require_engine()
    import torch

    from ..pipeline.backends.registry import create_platform
    from ..pipeline.errors import ModelError, as_unsupported
    from ..pipeline.memory_estimate import estimate
    from ..pipeline.model.metadata import load_metadata
    from ..worker.devices import choose_device
    from ..worker.opening import open_checkpoint, stage_options

    try:
        if sizes:
            # Their GPUs need not be here, nor Triton. Without it, `auto` gives the same sizes.
            device = torch.device("cuda") if options.device == "cuda" else choose_device(options.device, 0)
            options, memories = replace(options, backend="auto") if options.backend == "cuda" else options, sizes
        else:
            num_gpus = torch.cuda.device_count() if options.device in ("auto", "cuda") else 0
            local_ranks = range(stages or num_gpus // options.tensor_parallel or 1)
            devices = [choose_device(options.device, rank, options.tensor_parallel) for rank in local_ranks]
            device = devices[0]
            memories = [create_platform(each).free_memory() // devices.count(each) for each in devices]
        checkpoint = open_checkpoint(options, options.revision)
        metadata, architecture = load_metadata(checkpoint), checkpoint.config.model_type
        wanted = stage_options(options, create_platform(device))
        with as_unsupported(checkpoint.name, architecture):
            profiles = estimate(checkpoint, wanted, memories, options.tensor_parallel)
    except (ModelError, WorkerError) as error:
        raise CommandError(str(error)) from error
    facts = f"{architecture}, {metadata.num_layers} layers, a context of {metadata.context_limit:,} tokens"
    facts += ", an MTP head" * (profiles[0].mtp is not None)
    facts += f", with the adapter {options.adapter}" if options.adapter else ""
    note(f"{options.model} ({facts}) is supported.")
    nodes = [Node(f"{device.type}-{number}", profile) for number, profile in enumerate(profiles, 1)]
    return Machines("invented" if sizes else "this machine", {None: nodes}, {})


@dataclass(frozen=True)
class _Stage:
    worker: str
    layers: Layers
    weight_bytes: int
    memory: int  # for its weights and its cache
    cache_tokens: int  # that fit in the memory left after the weights
    step_seconds: float | None  # if it was measured
    relay: str | None  # that its edge to the next rank goes through


@dataclass(frozen=True)
class PlanReport:
    model: str
    source: str
    pipelines: list[list[_Stage]]
    spares: list[str]
    missing: str | None  # what a first pipeline, or one more, would need

    @classmethod
    def of(cls, model: str, machines: Machines, stages: int | None) -> Self:
        """Forms as many pipelines as fit, as a coordinator without --replicas does."""
        groups = {stages: [node for group in machines.groups.values() for node in group]} if stages else machines.groups
        pipelines, missing = [], None
        spares: list[str] = []
        for wanted, nodes in groups.items():
            free = {node.id: node for node in nodes}
            while free:
                layout = find_layout(list(free.values()), machines.links, wanted)
                if not isinstance(layout, Layout):
                    missing = missing or layout.reason
                    break
                pipelines.append(_stages([free.pop(id) for id in layout.members], layout, machines))
            spares += free
        return cls(model, machines.source, pipelines, spares, missing)

    def data(self) -> dict[str, Any]:
        return asdict(self)

    def view(self) -> RenderableType:
        if not self.pipelines:
            return Text(escape_line(f"{self.model} does not fit. It needs {self.missing}."))
        headers = ("PIPELINE", "RANK", "WORKER", "LAYERS", "WEIGHTS", "OF", "CACHE TOKENS", "STEP")
        rows = [
            (str(number), str(rank), *_cells(stage))
            for number, pipeline in enumerate(self.pipelines)
            for rank, stage in enumerate(pipeline)
        ]
        end = len(headers) - (self.source != "workers")
        parts: list[RenderableType] = [table(headers[:end], [row[:end] for row in rows])]
        parts += (
            Text(escape_line(f"{stage.worker} sends to {onward.worker} through relay {stage.relay}."))
            for pipeline in self.pipelines
            for stage, onward in zip(pipeline, [*pipeline[1:], pipeline[0]], strict=True)
            if stage.relay is not None
        )
        if self.spares:
            parts.append(
                Text(escape_line(f"Spare: {', '.join(self.spares)}. A further pipeline needs {self.missing}."))
            )
        return Group(*parts)


def _stages(ring: list[Node], layout: Layout, machines: Machines) -> list[_Stage]:
    network, stages = Network.of(ring, machines.links), []
    for rank, (node, layers) in enumerate(zip(ring, layout.layers, strict=True)):
        profile = node.profile.as_loaded(layers)
        weights, tokens = profile.weight_bytes(layers), profile.max_cache_tokens(layers)
        seconds = layout.stage_seconds[rank] if machines.source == "workers" else None
        detour = network.detour(node.id, ring[(rank + 1) % len(ring)].id) if len(ring) > 1 else None
        stages.append(_Stage(node.id, layers, weights, profile.memory, tokens, seconds, detour and detour.relay))
    return stages


def _cells(stage: _Stage) -> tuple[str, ...]:
    layers = f"{stage.layers[0]}-{stage.layers[1] - 1}"
    step = f"{1000 * (stage.step_seconds or 0):,.1f} ms"
    return stage.worker, layers, _size(stage.weight_bytes), _size(stage.memory), f"{stage.cache_tokens:,}", step


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
