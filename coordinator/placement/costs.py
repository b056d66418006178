"""Placement's inputs and its cost model: the seconds in which eight consecutive steps get round a ring."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from statistics import fmean, median
from typing import NamedTuple

from ...comm.messages import Layers, Link, Profile

Links = Mapping[tuple[str, str], Link]  # by (dialling node, dialled node)

# Steps behind the first, each of which adds the slowest stage or transfer. With none, a lone stream would be all that
# counts, and with very many, distance would not count at all.
NUM_QUEUED_STEPS = 7
NEAR_SECONDS = 0.002  # a shorter delay or transfer says more about a host's load than about its link

_STEP_SECONDS = 0.004  # to take a step in, set it up and pass it on, as measured on a 2 GHz core
_SAME_SPEED = 1.35  # equal cores commonly differ by almost this much from one second to the next
_SAME_HARDWARE = 2.2  # and on a shared host, now and then by almost this much
_SHARE_EXPONENT = 1.15  # an exponent, as each preemption also cools the caches: 0.37 of the CPU ran at under a third
_NEGLIGIBLE_SECONDS = 0.01  # of work for all a model's layers, below which a step is mostly overhead
_SAMPLE = 1000  # links that say what is typical
_USUAL_BANDWIDTH = 125e6  # 1 Gbit/s, while nothing is measured


@dataclass(frozen=True)
class Node:
    id: str
    profile: Profile
    held: Layers | None = None  # in its memory already
    pinned: Layers | None = None  # the only ones that it will hold


@dataclass(frozen=True)
class Layout:
    """One pipeline, in rank order."""

    members: list[str]
    layers: list[Layers]
    stage_seconds: list[float]
    cost: float  # as `cost_of` gives it


@dataclass(frozen=True)
class Infeasible:
    reason: str  # completes "waiting for ..."


class Speed(NamedTuple):
    layer: float  # seconds
    lm_head: float
    step: float  # that any stage spends on a step, outside the model

    def seconds(self, layers: Layers, num_layers: int) -> float:
        return self.step + (layers[1] - layers[0]) * self.layer + (layers[1] == num_layers) * self.lm_head


class Network:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._edges: dict[tuple[str, str], tuple[float, float]] = {}

    def joins(self, one: str, other: str) -> bool:
        """An edge works if either end can dial the other."""
        there = self._links.get((one, other))
        if there is None or there.delay is not None:
            return True
        back = self._links.get((other, one))
        return back is None or back.delay is not None

    def edge(self, sender: Node, receiver: Node) -> tuple[float, float]:
        """The link's delay, infinite if there is no link, and the seconds that a step's activations take to send."""
        pair = sender.id, receiver.id
        if (edge := self._edges.get(pair)) is None:
            delay, bandwidth = self._measured(*pair)
            transfer = sender.profile.step_bytes / bandwidth
            edge = self._edges[pair] = max(delay, NEAR_SECONDS), transfer if transfer > NEAR_SECONDS else 0.0
        return edge

    def travel(self, ring: Sequence[Node]) -> tuple[float, float]:
        """The seconds that a round trip spends between its stages, and those of its slowest transfer."""
        if len(ring) == 1:
            return 0.0, 0.0
        total, slowest = self.edge(ring[-1], ring[0])[0], 0.0  # only tokens come back
        for sender, receiver in pairwise(ring):
            delay, transfer = self.edge(sender, receiver)
            total += delay + transfer
            slowest = max(slowest, transfer)
        return total, slowest

    def _measured(self, one: str, other: str) -> tuple[float, float]:
        """Noise only ever makes a link look worse, so the better of two measurements counts."""
        delay, bandwidth = math.inf, 0.0
        for link in (self._links.get((one, other)), self._links.get((other, one))):
            if link and link.delay is not None:
                delay, bandwidth = min(delay, link.delay), max(bandwidth, link.bandwidth or 0.0)
        if delay == math.inf and self.joins(one, other):
            delay = self._typical_delay
        return delay, bandwidth or self._typical_bandwidth

    @cached_property
    def _sample(self) -> list[Link]:
        return list(islice(self._links.values(), 0, None, len(self._links) // _SAMPLE + 1))

    @cached_property
    def _typical_delay(self) -> float:
        return median([link.delay for link in self._sample if link.delay is not None] or [0.0])

    @cached_property
    def _typical_bandwidth(self) -> float:
        return median([link.bandwidth for link in self._sample if link.bandwidth] or [_USUAL_BANDWIDTH])


def cost_of(nodes: Sequence[Node], layers: Sequence[Layers], links: Links) -> float:
    """For `nodes` in rank order. Infinite if two neighbours cannot reach each other. Memory is not checked."""
    seconds = stage_seconds(nodes, layers)
    travel, transfer = Network(links).travel(nodes)
    return sum(seconds) + travel + NUM_QUEUED_STEPS * max(transfer, *seconds) + lm_head_penalty(speeds(nodes))


def lm_head_penalty(ring: Sequence[Speed]) -> float:
    """The extra cost if the LM head is not on the fastest member.

    The LM head takes twice its mean time in a decode step and none in a prefill step, so whatever the split, it delays
    half the steps.
    """
    return NUM_QUEUED_STEPS / 2 * (ring[-1].lm_head - min(speed.lm_head for speed in ring))


def stage_seconds(nodes: Sequence[Node], layers: Sequence[Layers]) -> list[float]:
    count = len(nodes[0].profile.layer_bytes)
    return [speed.seconds(own, count) for speed, own in zip(speeds(nodes), layers, strict=True)]


def speeds(nodes: Sequence[Node]) -> list[Speed]:
    """Nodes that differ by no more than noise share their mean."""
    seconds = [node.profile.layer_seconds for node in nodes]
    shares = [node.profile.share**_SHARE_EXPONENT for node in nodes]
    by_hardware = defaultdict(list)
    for index, node in enumerate(nodes):
        if node.profile.hardware:
            by_hardware[node.profile.hardware].append(index)
    # On equal hardware the work itself takes equally long. Only the share of CPU time differs, and that is not noisy.
    for indices in by_hardware.values():
        work = {index: seconds[index] * shares[index] for index in indices}
        negligible = min(work.values()) * len(nodes[0].profile.layer_bytes) < _NEGLIGIBLE_SECONDS
        for group in _clusters(work, math.inf if negligible else _SAME_HARDWARE):
            mean = fmean([work[index] for index in group])
            for index in group:
                seconds[index] = mean if negligible else mean / shares[index]
    found = {}
    for group in _clusters(dict(enumerate(seconds)), _SAME_SPEED):
        layer = fmean([seconds[index] for index in group])
        lm_head = fmean([nodes[index].profile.head_seconds / nodes[index].profile.layer_seconds for index in group])
        share = fmean([shares[index] for index in group])
        found.update(dict.fromkeys(group, Speed(layer, layer * lm_head, _STEP_SECONDS / share)))
    return [found[index] for index in range(len(nodes))]


def _clusters(seconds: dict[int, float], span: float) -> Iterator[list[int]]:
    """Clusters the times by cutting at the widest gap until each group is within a factor of `span`."""
    order = sorted(seconds, key=seconds.__getitem__)
    gaps = [seconds[slower] / seconds[faster] for faster, slower in pairwise(order)]
    groups = [(0, len(order))] if order else []
    while groups:
        first, end = groups.pop()
        if seconds[order[end - 1]] <= seconds[order[first]] * span:
            yield order[first:end]
        else:
            cut = max(range(first, end - 1), key=gaps.__getitem__) + 1
            groups += (first, cut), (cut, end)
