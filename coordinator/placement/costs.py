"""Placement's inputs and its cost model: the seconds in which eight consecutive steps get round a ring."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from statistics import fmean, median
from typing import NamedTuple, Self

from ...comm.messages import Layers, Link, Profile

Links = Mapping[tuple[str, str], Link]  # by (dialling node, dialled node)

# Steps behind the first, each of which adds the slowest stage or transfer. With none, a lone stream would be all that
# counts, and with very many, distance would not count at all.
NUM_QUEUED_STEPS = 7
NEAR_SECONDS = 0.002  # a shorter delay or transfer says more about a host's load than about its link

_STEP_SECONDS = 0.004  # to take a step in, set it up and pass it on, as measured on a 2 GHz core. A GPU hides a part
_SAME_SPEED = 1.35  # equal cores commonly differ by almost this much from one second to the next
_SAME_HARDWARE = 2.2  # and on a shared host, now and then by almost this much
_SAME_GPU_SPEED = 1.05  # by their own clocks
_SHARE_EXPONENT = 1.15  # an exponent, as each preemption also cools the caches: 0.37 of the CPU ran at under a third
_NEGLIGIBLE_SECONDS = 0.02  # of a CPU's work for a whole model, below which a step is mostly overhead
_SAMPLE = 1000  # links that say what is typical
_USUAL_BANDWIDTH = 125e6  # 1 Gbit/s, while nothing is measured
_RELAY_BANDWIDTH = 12.5e6  # at most, since one core serves all of a relay's edges
_RELAY_HANDICAP = 1.25  # on a detour's delay: a relay is one more thing that can fail


@dataclass(frozen=True)
class Node:
    id: str
    profile: Profile
    held: Layers | None = None  # in its memory already
    pinned: Layers | None = None  # the only ones that it will hold
    relay_links: Sequence[Link] = ()  # to the live relays, if it is cut off from some other node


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
    layer: float  # seconds, for a typical step's decodes and prompt tokens
    lm_head: float  # with its sampler
    step: float  # that a stage spends on a step, whatever its layers

    def seconds(self, layers: Layers, num_layers: int) -> float:
        return self.step + (layers[1] - layers[0]) * self.layer + (layers[1] == num_layers) * self.lm_head


class Detour(NamedTuple):
    """A pair's route through a relay. Less is better."""

    delay: float
    relay: str
    bandwidth: float


class Network:
    def __init__(self, links: Links, relay_links: Mapping[str, Sequence[Link]]) -> None:
        """`relay_links` are by node."""
        self._links = links
        self._relay_links = relay_links
        self._edges: dict[tuple[str, str], tuple[float, float]] = {}

    @classmethod
    def of(cls, nodes: Sequence[Node], links: Links) -> Self:
        return cls(links, {node.id: node.relay_links for node in nodes if node.relay_links})

    def joins(self, one: str, other: str) -> bool:
        """An edge works if either end can dial the other, or both can dial one relay."""
        return not self._is_blocked(one, other) or self.detour(one, other) is not None

    def is_direct(self, one: str, other: str) -> bool:
        """Whether either has been seen to dial the other."""
        return any(link.delay is not None for link in self._probes(one, other))

    def detour(self, one: str, other: str) -> Detour | None:
        """The shortest, for a pair that needs one.

        Two nodes that are each cut off from some other need one until a probe shows otherwise. Or else, with many
        nodes behind NAT, each unprobed pair would look better than the known ones, and would have to fail in its turn.
        """
        if not (self._relay_links.get(one) and self._relay_links.get(other)) or self.is_direct(one, other):
            return None
        far = {link.peer: link for link in self._relay_links[other]}
        legs = ((near, far[near.peer]) for near in self._relay_links[one] if near.peer in far)
        detours = (
            Detour(near.delay + on.delay, near.peer, min(self._relay_bandwidth(near), self._relay_bandwidth(on)))
            for near, on in legs
            if near.delay is not None and on.delay is not None
        )
        return min(detours, default=None)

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
        if detour := self.detour(one, other):
            return _RELAY_HANDICAP * max(detour.delay, 2 * NEAR_SECONDS), detour.bandwidth
        delay, bandwidth = math.inf, 0.0
        for link in self._probes(one, other):
            if link.delay is not None:
                delay, bandwidth = min(delay, link.delay), max(bandwidth, link.bandwidth or 0.0)
        if delay == math.inf and self.joins(one, other):
            delay = self._typical_delay
        return delay, bandwidth or self._typical_bandwidth

    def _probes(self, one: str, other: str) -> Iterator[Link]:
        return filter(None, (self._links.get((one, other)), self._links.get((other, one))))

    def _is_blocked(self, one: str, other: str) -> bool:
        there = self._links.get((one, other))
        if there is None or there.delay is not None:
            return False
        back = self._links.get((other, one))
        return back is not None and back.delay is None

    def _relay_bandwidth(self, leg: Link) -> float:
        return min(leg.bandwidth or self._typical_bandwidth, _RELAY_BANDWIDTH)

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
    travel, transfer = Network.of(nodes, links).travel(nodes)
    return sum(seconds) + travel + NUM_QUEUED_STEPS * max(transfer, *seconds) + lm_head_penalty(speeds(nodes))


def lm_head_penalty(ring: Sequence[Speed]) -> float:
    """The extra cost if the LM head is not on the fastest member.

    Real steps are not all typical. The LM head takes long in those that decode and no time in those that read a prompt,
    so whatever the split, it delays about half of them.
    """
    return NUM_QUEUED_STEPS / 2 * (ring[-1].lm_head - min(speed.lm_head for speed in ring))


def stage_seconds(nodes: Sequence[Node], layers: Sequence[Layers]) -> list[float]:
    count = len(nodes[0].profile.layer_bytes)
    return [speed.seconds(own, count) for speed, own in zip(speeds(nodes), layers, strict=True)]


def speeds(nodes: Sequence[Node]) -> list[Speed]:
    """Nodes that differ by no more than noise share their mean."""
    profiles = [node.profile for node in nodes]
    seconds = [profile.mixed_layer_seconds for profile in profiles]
    heads = [profile.head_seconds / profile.mixed_layer_seconds for profile in profiles]  # in layers
    shares = [profile.share**_SHARE_EXPONENT for profile in profiles]
    by_hardware = defaultdict(list)
    for index, profile in enumerate(profiles):
        if profile.hardware:
            by_hardware[profile.hardware].append(index)
    # On equal hardware the work itself takes equally long. Only the share of CPU time differs, and that is not noisy.
    for indices in by_hardware.values():
        work = {index: seconds[index] * shares[index] for index in indices}
        # Times that were scaled from a model of another size can be wrong many times over.
        if timed := [index for index in indices if not profiles[index].is_scaled]:
            mean, head = fmean([work[index] for index in timed]), fmean([heads[index] for index in timed])
            for index in indices:
                if profiles[index].is_scaled:
                    work[index], heads[index] = mean, head
        sizes = profiles[indices[0]].layer_bytes
        negligible = not profiles[indices[0]].has_own_clock and (
            min(work[index] * (len(sizes) + heads[index]) for index in indices) < _NEGLIGIBLE_SECONDS
        )
        for group in _clusters(work, math.inf if negligible else _SAME_HARDWARE):
            mean = fmean([work[index] for index in group])
            for index in group:
                seconds[index] = mean if negligible else mean / shares[index]
                if (
                    negligible
                ):  # the head's time is overhead too, so it counts by its size, for a third of a step's rows
                    heads[index] = min(heads[index], profiles[index].head_bytes / 3 / fmean(sizes))
    found = {}
    for is_exact, span in ((False, _SAME_SPEED), (True, _SAME_GPU_SPEED)):
        alike = {index: each for index, each in enumerate(seconds) if profiles[index].has_own_clock == is_exact}
        for group in _clusters(alike, span):
            layer, head, share = (fmean([each[index] for index in group]) for each in (seconds, heads, shares))
            step = _STEP_SECONDS / share + fmean([profiles[index].fixed_seconds for index in group])
            found.update(dict.fromkeys(group, Speed(layer, layer * head, step)))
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
