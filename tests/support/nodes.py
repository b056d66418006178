"""Invented machines, for placement."""

import math
import random

from towline.comm.cache_size import CacheCost
from towline.comm.messages import Link, Profile
from towline.coordinator.placement import Node

GB = 10**9

# Llama-3-8B in 16 bits.
_LLAMA = {
    "memory": 1000 * GB,
    "layer_bytes": [436_224_000] * 32,
    "embedding_bytes": 1_050_673_152,
    "head_bytes": 1_050_681_344,
    "tied_bytes": 0,
    "score_bytes": 8361,
    "min_cache_tokens": 4096,
    "step_bytes": 262_144,
}


def make_node(id, seconds=0.01, *, head=0.0, held=None, pinned=None, **changes):
    """`seconds` are a layer's for the decodes, and `head` is in those."""
    fields = _LLAMA | changes
    caches = {"layer_caches": [CacheCost(4096)] * len(fields["layer_bytes"])}
    profile = Profile(**caches | fields, layer_seconds=seconds, head_seconds=head * seconds)
    return Node(id, profile, held, pinned)


def make_gpu(id, bandwidth, flops, **changes):
    """As its profile run would find it, if only its bytes and its arithmetic in a second limited it."""
    weights = _LLAMA["layer_bytes"][0]
    times = {"fixed_seconds": 1e-4, "prefill_seconds": 32 * weights / flops, "head": _LLAMA["head_bytes"] / weights}
    return make_node(id, weights / bandwidth, **times | {"hardware": id, "has_own_clock": True} | changes)


def make_links(delays, bandwidth=None):
    """`delays` are by pair, and hold both ways. None is a pair that cannot connect."""
    pairs = [(*ids, delay) for (one, other), delay in delays.items() for ids in ((one, other), (other, one))]
    return {(one, other): Link(other, delay, bandwidth) for one, other, delay in pairs}


def scattered_cluster(count, seed=0, layers=80):
    """Mixed GPUs in six regions, for a model of Llama-3-70B's size. One in ten cannot be dialled."""
    generator = random.Random(seed)
    model = {"layer_bytes": [1_711_000_000] * layers, "embedding_bytes": 2_101_000_000, "head_bytes": 2_101_000_000}
    nodes = [
        make_node(
            f"n{number}",
            generator.uniform(0.001, 0.006),
            head=0.6,
            memory=generator.choice([10, 14, 22, 22, 46, 78]) * GB,
            step_bytes=524_288,
            **model,
        )
        for number in range(count)
    ]
    regions = [(generator.uniform(0, 0.1), generator.uniform(0, 0.06)) for _ in range(6)]
    sites = {node.id: [generator.gauss(axis, 0.004) for axis in generator.choice(regions)] for node in nodes}
    speeds = {node.id: generator.choice([12.5e6, 60e6, 125e6]) for node in nodes}
    closed = {node.id for node in nodes if generator.random() < 0.1}
    links = {
        (one, other): Link(other, None)
        if other in closed
        else Link(other, math.dist(sites[one], sites[other]), min(speeds[one], speeds[other]))
        for one in sites
        for other in sites
        if one != other
    }
    return nodes, links
