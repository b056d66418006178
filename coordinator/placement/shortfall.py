"""Says what is missing when no layout fits, as a phrase that completes "waiting for ..."."""

import math
from collections.abc import Sequence

from ...comm.messages import Layers
from .candidate import Candidate, can_hold
from .costs import Network
from .fitting import Fitting
from .records import Node


def explain(nodes: Sequence[Node], candidates: Sequence[Candidate], network: Network, stages: int | None) -> str:
    if not nodes:
        return _workers(stages or 1)
    count = len(nodes[0].profile.layer_bytes)
    if stages and stages > count:
        return f"workers with --stages {count} or fewer, since the model has no more layers"
    if candidates and (ring := next(Fitting(candidates, Network({}), stages).rings(), None)):
        ids = [member.node.id for member in ring]
        for one, other in zip(ids, [*ids[1:], ids[0]], strict=True):
            if not network.joins(one, other):
                return f"a link between {' and '.join(sorted((one, other)))}"
    for node in nodes:
        if node.pinned and not can_hold(node, node.pinned):
            if not 0 <= node.pinned[0] < node.pinned[1] <= count:
                return f"{node.id} to be given --layers within the model's 0:{count}"
            missing = node.profile.needs(node.pinned) - node.profile.memory
            return f"{_size(missing)} more memory on {node.id}, for {_layers(node.pinned)}"
    pins = sorted(node.pinned for node in nodes if node.pinned)
    if pins and (hole := _hole(pins, count)):
        return f"a worker for {_layers(hole)}"
    if stages and len(nodes) < stages:
        return _workers(stages - len(nodes))
    if pins:
        return f"workers whose --layers make {stages} stage{'s' * (stages != 1)}"
    return f"{_size(_missing_memory(candidates, stages))} more memory"


def _hole(pins: list[Layers], count: int) -> Layers | None:
    """The first gap after the longest chain of pinned ranges that starts at layer 0."""
    reached = {0}
    for first, end in pins:
        if first in reached:
            reached.add(end)
    start = max(reached)
    return None if start == count else (start, min((first for first, _ in pins if first > start), default=count))


def _missing_memory(candidates: Sequence[Candidate], stages: int | None) -> int:
    """What the roomiest node lacks once the others are full, and what any that must take part lacks for one layer."""
    largest, *others = sorted(candidates, key=lambda each: -each.node.profile.memory)[:stages]
    count, first, missing = largest.num_layers, 0, 0
    for rank, member in enumerate(others):
        end = min(max(member.ends(first), default=first), count - (len(others) - rank if stages else 1))
        if stages and end == first:
            end += 1
            missing += member.node.profile.needs((first, end)) - member.node.profile.memory
        first = end
    return missing + max(0, largest.node.profile.needs((first, count)) - largest.node.profile.memory)


def _workers(number: int) -> str:
    return f"{number} more worker{'s' * (number > 1)}"


def _layers(layers: Layers) -> str:
    first, last = layers[0], layers[1] - 1
    return f"layer {first}" if first == last else f"layers {first} to {last}"


def _size(size: int) -> str:
    """Rounded up, so that it is enough."""
    unit, name = (10**9, "GB") if size >= 10**9 else (10**6, "MB")
    return f"{max(1, math.ceil(size * 10 / unit)) / 10:g} {name}"
