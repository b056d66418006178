"""Says what is missing when no layout fits, as a phrase that completes "waiting for ..."."""

import math
from collections.abc import Sequence
from itertools import accumulate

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
    return f"{_size(_missing_memory(nodes, stages))} more memory"


def _hole(pins: list[Layers], count: int) -> Layers | None:
    """The first gap after the longest chain of pinned ranges that starts at layer 0."""
    reached = {0}
    for first, end in pins:
        if first in reached:
            reached.add(end)
    start = max(reached)
    return None if start == count else (start, min((first for first, _ in pins if first > start), default=count))


def _missing_memory(nodes: Sequence[Node], stages: int | None) -> int:
    """The least that the roomiest nodes would need between them, with the two largest at the ends."""
    count = len(nodes[0].profile.layer_bytes)
    largest, *others = sorted((node.profile for node in nodes), key=lambda each: -each.memory)[: stages or count]
    ring = [*others, largest]
    missing = {0: 0}  # by the layer that has been reached
    for rank, profile in enumerate(ring):
        sums = [0, *accumulate(size + profile.least_tokens * profile.token_bytes for size in profile.layer_bytes)]
        further = {} if stages else missing.copy()  # without `stages`, a node may be left out
        for first, before in missing.items():
            if rank == len(ring) - 1:
                further[count] = min(
                    further.get(count, 1 << 62), before + max(0, profile.needs((first, count)) - profile.memory)
                )
                continue
            base = (first == 0) * profile.embedding_bytes - sums[first] - profile.memory
            for end in range(first + 1, count):
                further[end] = min(further.get(end, 1 << 62), before + max(0, base + sums[end]))
        missing = further
    return missing[count]


def _workers(number: int) -> str:
    return f"{number} more worker{'s' * (number > 1)}"


def _layers(layers: Layers) -> str:
    first, last = layers[0], layers[1] - 1
    return f"layer {first}" if first == last else f"layers {first} to {last}"


def _size(size: int) -> str:
    """Rounded up, so that it is enough."""
    unit, name = (10**9, "GB") if size >= 10**9 else (10**6, "MB")
    return f"{max(1, math.ceil(size * 10 / unit)) / 10:g} {name}"
