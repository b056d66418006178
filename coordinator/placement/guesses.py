"""Rings worth trying where there are too many to try all: greedy ones, and those near a good one."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice

from .candidate import Candidate, Ring
from .costs import FOLLOWERS, Network

_SEEDS = 8
_RUNG = 1.6  # from one limit on a stage's time to the next
_CHOICE = 16  # each member is picked from so many of the best offers near the last stage


def ladders(candidates: Sequence[Candidate], network: Network, stages: int | None) -> Iterator[Iterator[Ring]]:
    """For each of a few last stages, the greedy rings under an ever lower limit on a stage's time."""
    lasts = [each for each in candidates if each.most_last]
    rankings = (
        sorted(lasts, key=lambda each: (-each.claim, each.speed.layer, -each.most_last)),
        sorted(lasts, key=lambda each: (-each.most_last, each.speed.layer)),
    )
    for last in islice(dict.fromkeys(chain.from_iterable(zip(*rankings, strict=True))), _SEEDS):
        yield _ladder(last, [each for each in candidates if each.index != last.index], network, stages)


def neighbours(ring: Ring, outsiders: Sequence[Candidate], resize: bool) -> Iterator[Ring]:
    """The rings that one change makes of this one. Some may name a node twice."""
    ranks = range(len(ring))
    if resize and len(ring) > 1:
        yield from (ring[:rank] + ring[rank + 1 :] for rank in ranks)
    yield from (ring[rank:] + ring[:rank] for rank in ranks[1:])
    for other in outsiders:
        yield from ((*ring[:rank], other, *ring[rank + 1 :]) for rank in ranks)
        if resize:
            yield from ((*ring[:rank], other, *ring[rank:]) for rank in range(len(ring) + 1))
    for low, high in combinations(ranks, 2):
        before, between, after = ring[:low], ring[low + 1 : high], ring[high + 1 :]
        yield (*before, ring[high], *between, ring[low], *after)
        if between:
            yield (*before, ring[high], *between[::-1], ring[low], *after)
            yield (*before, ring[high], ring[low], *between, *after)
            yield (*before, *between, ring[high], ring[low], *after)


def _ladder(last: Candidate, others: list[Candidate], network: Network, stages: int | None) -> Iterator[Ring]:
    fixed = [each for each in others if each.fixed]
    free = [each for each in others if not each.fixed and (each.most_first or each.most_between)]
    offers = [(each, max(each.most_first, each.most_between), network.edge(last.node, each.node)) for each in free]
    count, everyone = last.num_layers, [last, *others]
    limit = max(each.speed.layer * max(each.most_first, each.most_between, each.most_last) for each in everyone)
    lowest = min(each.speed.layer for each in everyone) * count / (stages or min(count, len(everyone)))
    before = None
    while True:
        prices = [_price(each, _share(each, most, limit), edge, limit) for each, most, edge in offers]
        pool = fixed + [free[number] for number in sorted(range(len(free)), key=prices.__getitem__)]
        if (ring := _grow(last, pool, network, limit, stages)) and ring != before:
            yield (before := ring)
        if limit <= lowest:
            return
        limit /= _RUNG


def _price(member: Candidate, share: int, edge: tuple[float, float], limit: float) -> float:
    """For each layer that `member` takes. A place in the ring costs `limit`, which favours those that take many."""
    delay, transfer = edge
    queueing = FOLLOWERS * (transfer - limit) if transfer > limit else 0.0
    return member.speed.layer + (limit + delay + transfer + queueing) / share


def _share(member: Candidate, most: int, limit: float) -> int:
    """At least 1."""
    if member.fixed or most * member.speed.layer <= limit:
        return most
    return int(limit / member.speed.layer) if limit > member.speed.layer else 1


def _grow(last: Candidate, pool: list[Candidate], network: Network, limit: float, stages: int | None) -> Ring | None:
    """`pool` has the fixed ones first, and then the best offers."""
    fixed = [each.fixed for each in pool if each.fixed]
    goal = last.num_layers - _share(last, last.most_last, limit - last.speed.head)
    ring: list[Candidate] = []
    position = 0
    while len(ring) + 1 < stages if stages else position < goal:
        # Stop where a fixed range starts, and leave a layer for each member that is still to come.
        wall = min((first for first, end in fixed if position < first and end <= goal), default=goal)
        if stages:
            wall = min(max(wall, position + 1), last.num_layers - last.least - (stages - len(ring) - 2))
        offers = []
        for each in pool[: len(fixed) + _CHOICE]:
            ends = each.ends(position)
            if ends and not (each.fixed and ends[0] > goal):
                share = each.least if each.fixed else max(1, _share(each, min(ends[-1], wall) - position, limit))
                price = _price(each, share, network.edge((ring[-1] if ring else last).node, each.node), limit)
                if price < math.inf:
                    offers.append((-each.claim, price, each.index, share, each))
        if not offers:
            return None
        *_, share, member = min(offers)
        ring.append(member)
        position += share
        pool = [each for each in pool if each.index != member.index]
    return (*ring, last)
