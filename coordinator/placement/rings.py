"""Generates candidate rings: all that fit in memory, greedy ones, and the neighbours of a good one."""

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, combinations, islice

from .costs import NUM_QUEUED_STEPS, Network
from .split import Candidate, Ring

_MAX_VISITS = 100_000  # of candidates. With broken links this is the Hamiltonian cycle problem, so it needs a limit

_NUM_SEEDS = 8  # last stages that greedy rings are grown from
_LIMIT_RATIO = 1.6  # from one limit on a stage's time to the next
_SHORTLIST = 16  # each member is picked from so many of the cheapest candidates near the last stage


class FeasibleRings:
    """A depth-first search for rings that fit, however slow. It picks the ends first, as they hold more than layers."""

    def __init__(self, candidates: Sequence[Candidate], network: Network, stages: int | None) -> None:
        self._by_capacity = sorted(candidates, key=lambda each: (-each.most_between, -each.node.profile.memory))
        self._network = network
        self._stages = stages
        self._count = candidates[0].num_layers
        self._visits_left = _MAX_VISITS
        self._dead_ends: set[Hashable] = set()

    def rings(self) -> Iterator[Ring]:
        if self._stages in (None, 1):
            yield from ((each,) for each in self._by_capacity if each.finishes(0))
        if self._stages == 1 or (self._stages or 0) > self._count:
            return
        # Those that lose the least memory to the LM head or the embedding come first.
        lasts = sorted(
            (each for each in self._by_capacity if each.most_last), key=lambda c: c.most_between - c.most_last
        )
        firsts = [each for each in self._by_capacity if each.most_first]
        firsts.sort(key=lambda each: each.most_between - each.most_first)
        pairs = ((first, last) for last in lasts for first in firsts if first.index != last.index)
        if self._stages:  # then total memory counts, and not only what is lost of it
            lasts.sort(key=lambda each: -each.most_last)
            firsts.sort(key=lambda each: -each.most_first)
        for first, last in pairs:
            self._visits_left -= 1
            if self._visits_left < 0:
                return
            if self._joined(last, first):
                yield from self._extend((first,), first.onward(1), last)

    def _extend(self, start: Ring, ends: int, last: Candidate) -> Iterator[Ring]:
        """`ends` are all the layers at which `start` can stop, as bits."""
        wanted = self._stages - len(start) - 1 if self._stages else None
        if not wanted and ends & last.finishing_bits and self._joined(start[-1], last):
            yield (*start, last)
        used = frozenset(member.index for member in (*start, last))
        state = (used, ends, start[-1].index, last)
        if wanted == 0 or state in self._dead_ends:
            return
        others = [each for each in self._by_capacity if each.most_between and each.index not in used]
        self._visits_left -= len(others)
        if ends.bit_length() - 1 + sum(each.most_between for each in others[:wanted]) + last.most_last < self._count:
            return
        found = False
        for member in others:
            if self._visits_left < 0:
                return
            self._visits_left -= 1 + ends.bit_count() // 4
            further = member.onward(ends)
            # Some way must leave a layer for each member that is still to come.
            if further % (2 << (self._count - (wanted or 1))) and self._joined(start[-1], member):
                for ring in self._extend((*start, member), further, last):
                    found = True
                    yield ring
        if not found:
            self._dead_ends.add(state)

    def _joined(self, one: Candidate, other: Candidate) -> bool:
        return self._network.joins(one.node.id, other.node.id)


def greedy_series(candidates: Sequence[Candidate], network: Network, stages: int | None) -> Iterator[Iterator[Ring]]:
    """For each of a few last stages, the greedy rings under an ever lower limit on a stage's time."""
    lasts = [each for each in candidates if each.most_last]
    rankings = (
        sorted(lasts, key=lambda each: (-each.claim, each.speed.layer, -each.most_last)),
        sorted(lasts, key=lambda each: (-each.most_last, each.speed.layer)),
    )
    for last in islice(dict.fromkeys(chain.from_iterable(zip(*rankings, strict=True))), _NUM_SEEDS):
        yield _greedy_rings(last, [each for each in candidates if each.index != last.index], network, stages)


def neighbours(ring: Ring, outsiders: Sequence[Candidate], resize: bool) -> Iterator[Ring]:
    """The rings that differ from this one by one move. Some may name a node twice."""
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


def _greedy_rings(last: Candidate, others: list[Candidate], network: Network, stages: int | None) -> Iterator[Ring]:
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
        limit /= _LIMIT_RATIO


def _price(member: Candidate, share: int, edge: tuple[float, float], limit: float) -> float:
    """The cost per layer that `member` takes. Each member adds `limit`, which favours those that take many."""
    delay, transfer = edge
    queueing = NUM_QUEUED_STEPS * (transfer - limit) if transfer > limit else 0.0
    return member.speed.layer + (limit + member.speed.step + delay + transfer + queueing) / share


def _share(member: Candidate, most: int, limit: float) -> int:
    """The number of layers that it can run within `limit`, and at least 1."""
    if member.fixed or most * member.speed.layer <= limit:
        return most
    return int(limit / member.speed.layer) if limit > member.speed.layer else 1


def _grow(last: Candidate, pool: list[Candidate], network: Network, limit: float, stages: int | None) -> Ring | None:
    """Builds one ring greedily. `pool` has the fixed candidates first, and then the cheapest."""
    fixed = [each.fixed for each in pool if each.fixed]
    goal = last.num_layers - _share(last, last.most_last, limit - last.speed.lm_head)
    goal = min((cut for cut in last.cuts if cut >= goal), default=max(last.cuts, default=0)) if goal else 0
    ring: list[Candidate] = []
    position = 0
    while len(ring) + 1 < stages if stages else position < goal:
        # Stop where a fixed range starts, and leave a layer for each member that is still to come.
        wall = min((first for first, end in fixed if position < first and end <= goal), default=goal)
        if stages:
            wall = min(max(wall, position + 1), last.num_layers - last.least - (stages - len(ring) - 2))
        offers = []
        for each in pool[: len(fixed) + _SHORTLIST]:
            ends = each.ends(position)
            if ends and not (each.fixed and ends[0] > goal):
                share = each.least if each.fixed else max(1, _share(each, min(ends[-1], wall) - position, limit))
                share = ends[max(0, bisect_right(ends, position + share) - 1)] - position  # some layers are inseparable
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
