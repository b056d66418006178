"""What `towline plan` prints."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from rich.console import Group, RenderableType
from rich.text import Text

from ...comm.messages import Layers
from ...coordinator.placement import Layout, Node, place
from ..console import escape_line
from ..display.tables import table
from .machines import Machines


@dataclass(frozen=True)
class _Stage:
    worker: str
    layers: Layers
    weight_bytes: int
    memory: int  # for its weights and its cache
    cache_tokens: int  # that fit in the memory left after the weights
    step_seconds: float | None  # if it was measured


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
                layout = place(list(free.values()), machines.links, wanted)
                if not isinstance(layout, Layout):
                    missing = missing or layout.reason
                    break
                assignments = zip(layout.members, layout.layers, layout.stage_seconds, strict=True)
                timed = machines.source == "workers"
                pipelines.append([_stage(free.pop(id), own, time if timed else None) for id, own, time in assignments])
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
        if self.spares:
            parts.append(
                Text(escape_line(f"Spare: {', '.join(self.spares)}. A further pipeline needs {self.missing}."))
            )
        return Group(*parts)


def _stage(node: Node, layers: Layers, seconds: float | None) -> _Stage:
    profile = node.profile
    weights = profile.weight_bytes(layers)
    tokens = (profile.memory - weights) // profile.cache_bytes(layers)
    return _Stage(node.id, layers, weights, profile.memory, tokens, seconds)


def _cells(stage: _Stage) -> tuple[str, ...]:
    layers = f"{stage.layers[0]}-{stage.layers[1] - 1}"
    step = f"{1000 * (stage.step_seconds or 0):,.1f} ms"
    return stage.worker, layers, _size(stage.weight_bytes), _size(stage.memory), f"{stage.cache_tokens:,}", step


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
