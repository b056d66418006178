"""Rings worth trying where there are too many to try all: greedy ones, and those near a good one."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice

from .candidate import Candidate, Ring
from .costs import FOLLOWERS, Network

_SEEDS = 8
_RUNG = 1.6  # from one limit on a stage's time to the next
_CHOICE = 3  # a ring is picked from nodes that could hold the model this many times


def greedy_rings(candidates: Sequence[Candidate], network: Network, stages: int | None) -> Iterator[Ring]:
    """One for each of a few last stages and each of a ladder of limits on a stage's time."""
    count = candidates[0].layer_count
    lasts = [each for each in candidates if each.most_last]
    rankings = (
        sorted(lasts, key=lambda each: (-each.claim, each.speed.layer, -each.most_last)),
        sorted(lasts, key=lambda each: (-each.most_last, each.speed.layer)),
    )
    paces = [each.speed.layer for each in candidates]
    top = max(each.speed.layer * max(each.most_first, each.most_between) for each in candidates)
    for last in islice(dict.fromkeys(chain.from_iterable(zip(*rankings, strict=True))), _SEEDS):
        limit = min(paces) * count / (stages or min(count, len(candidates)))
        while True:
            if ring := _grow(last, _near(last, candidates, network, limit, stages), network, limit, stages):
                yield ring
            if limit > top:
                break
            limit *= _RUNG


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


def _price(sender: Candidate, member: Candidate, share: int, network: Network, limit: float) -> float:
    """For each layer that `member` takes. A place in the ring costs `limit`, which favours those that take many."""
    delay, transfer = network.edge(sender.node, member.node)
    return member.speed.layer + (limit + delay + transfer + FOLLOWERS * max(0.0, transfer - limit)) / share


def _share(member: Candidate, most: int, limit: float) -> int:
    return most if member.fixed else min(most, max(1, int(limit / member.speed.layer)))


def _near(
    last: Candidate, candidates: Sequence[Candidate], network: Network, limit: float, stages: int | None
) -> list[Candidate]:
    offers = [
        (_price(last, each, share, network, limit), each.index, share, each)
        for each in candidates
        if not each.fixed and (share := _share(each, max(each.most_first, each.most_between), limit))
    ]
    chosen, room = [each for each in candidates if each.fixed], 0
    for number, (_, _, share, each) in enumerate(sorted(offers)):
        if room >= _CHOICE * last.layer_count and number >= _CHOICE * (stages or _SEEDS):
            break
        chosen.append(each)
        room += share
    return [each for each in chosen if each.index != last.index]


def _grow(last: Candidate, pool: list[Candidate], network: Network, limit: float, stages: int | None) -> Ring | None:
    goal = last.layer_count - _share(last, last.most_last, limit - last.speed.head)
    ring: list[Candidate] = []
    position = 0
    while len(ring) + 1 < stages if stages else position < goal:
        # Stop where a fixed range starts, and leave a layer for each member that is still to come.
        starts = (each.fixed[0] for each in pool if each.fixed and position < each.fixed[0] and each.fixed[1] <= goal)
        wall = min(starts, default=goal)
        if stages:
            wall = min(max(wall, position + 1), last.layer_count - last.least - (stages - len(ring) - 2))
        offers = []
        for each in pool:
            ends = each.ends(position)
            if ends and not (each.fixed and ends[0] > goal):
                share = each.least if each.fixed else max(1, _share(each, min(ends[-1], wall) - position, limit))
                price = _price(ring[-1] if ring else last, each, share, network, limit)
                if price < math.inf:
                    offers.append((-each.claim, price, each.index, share, each))
        if not offers:
            return None
        *_, share, member = min(offers)
        ring.append(member)
        position += share
        pool = [each for each in pool if each.index != member.index]
    return (*ring, last)
