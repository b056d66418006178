"""Which layers a node can hold, and the cheapest split of the layers along a ring whose order is given."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from ...comm.messages import Layers, parted
from .costs import NUM_QUEUED_STEPS, Node, Speed

_TIE_BREAK = 1e-6  # enough to settle a tie, and no more


class Candidate:
    """A node as the search sees it, with precomputed answers to which ranges of layers it can hold.

    With `fixed` it takes that range or none. A node that may keep its loaded layers is two candidates, one each way.
    """

    def __init__(self, node: Node, index: int, speed: Speed, fixed: Layers | None) -> None:
        profile = node.profile
        self.node, self.index, self.speed, self.fixed = node, index, speed, fixed
        self.num_layers = count = len(profile.layer_bytes)
        needs = profile.layer_needs()
        self._sums = sums = [0, *accumulate(needs)]
        self._alone = profile.needs((0, count)) <= profile.memory
        lm_head = profile.head_bytes + profile.sampling_bytes + profile.min_cache_tokens * profile.score_bytes
        self.cuts = cuts = profile.cuts()
        tail = bisect_left(sums, sums[-1] + lm_head - profile.memory)
        self._tail = next((cut for cut in cuts if cut >= tail), count)
        # Layers that it takes at least, and at most: as the first stage, as a middle one, and as the last.
        self.least = fixed[1] - fixed[0] if fixed else 1
        if fixed:
            first, last = fixed[0] == 0, fixed[1] == count
            self.most_first = self.least * (first and not last)
            self.most_between = self.least * (not first and not last)
            self.most_last = self.least * (last and not first)
        else:
            smallest_first = accumulate(sorted(needs[1:-1]))
            self.most_first = max(self.ends(0), default=0)
            self.most_between = bisect_right(list(smallest_first), profile.memory)
            self.most_last = count - self._tail
        self.split_key = (*speed, self.least, self.most_first, self.most_between, self.most_last, self.finishes(0))
        # A user's pin outweighs any number of layers that merely need no loading.
        self.claim = (self.least * (count + 1) if node.pinned else self.least) if fixed else 0

    def ends(self, first: int) -> Sequence[int]:
        """Where a stage that starts at `first` can end, short of the model's end."""
        if self.fixed:
            start, end = self.fixed
            return range(end, end + (start == first and end < self.num_layers))
        profile = self.node.profile
        room = profile.memory - (first == 0) * profile.embedding_bytes
        return _between(self.cuts, first + 1, bisect_right(self._sums, self._sums[first] + room))

    def onward(self, firsts: int) -> int:
        """`ends` for many starts at once. Both are bit sets of layers."""
        ends = 0
        for first in range((firsts & -firsts).bit_length() - 1, firsts.bit_length()):
            if firsts >> first & 1:
                ends |= self._end_bits[first]
        return ends

    @cached_property
    def _end_bits(self) -> list[int]:
        cuts = sum(1 << cut for cut in self.cuts)
        return [
            cuts & (2 << ends[-1]) - (1 << ends[0]) if ends else 0 for ends in map(self.ends, range(self.num_layers))
        ]

    @cached_property
    def finishing_bits(self) -> int:
        return sum(self.finishes(first) << first for first in range(self.num_layers))

    def finishes(self, first: int) -> bool:
        """Whether it can be the last stage, from `first` on."""
        if self.fixed:
            return self.fixed == (first, self.num_layers)
        return first >= self._tail if first else self._alone

    def takes(self, layers: Layers) -> bool:
        return self.finishes(layers[0]) if layers[1] == self.num_layers else layers[1] in self.ends(layers[0])


def _between(cuts: Sequence[int], start: int, stop: int) -> Sequence[int]:
    return cuts[bisect_left(cuts, start) : bisect_left(cuts, stop)]


Ring = tuple[Candidate, ...]  # in rank order


def can_hold(node: Node, layers: Layers) -> bool:
    profile = node.profile
    is_stage = 0 <= layers[0] < layers[1] <= len(profile.layer_bytes) and not parted(profile.inseparable, layers)
    return is_stage and profile.needs(layers) <= profile.memory


class Split(NamedTuple):
    cost: float  # without the round trip's network time
    layers: list[Layers]


def fixed_in_order(ring: Ring) -> bool:
    """Whether the fixed ranges follow each other, with gaps just where there are members to fill them."""
    end, between = 0, 0
    for member in ring:
        if member.fixed is None:
            between += 1
            continue
        gap = member.fixed[0] - end
        if gap < between or (gap and not between):
            return False
        end, between = member.fixed[1], 0
    return True


def least_cost(ring: Ring, transfer: float) -> float:
    """A quick lower bound: as if layers were divisible, and memory unlimited."""
    count, layer_seconds = ring[0].num_layers, [member.speed.layer for member in ring]
    return count * min(layer_seconds) + NUM_QUEUED_STEPS * max(
        transfer, count / sum([1 / each for each in layer_seconds])
    )


def split_by_count(ring: Ring, transfer: float) -> Split | None:
    """The cheapest split if only the number of each member's layers mattered, so none that fits is cheaper.

    It fits unless layers differ in size, or some are pinned or inseparable. `transfer` is the ring's slowest.
    """
    count = ring[0].num_layers
    least = [member.least for member in ring]
    most = [ring[0].most_first, *(member.most_between for member in ring[1:-1]), ring[-1].most_last]
    if len(ring) == 1:
        most = [count * ring[0].finishes(0)]
    if not all(most) or not sum(least) <= count <= sum(most):
        return None
    layer_seconds = [member.speed.layer for member in ring]
    extra = [member.speed.step for member in ring]
    extra[-1] += ring[-1].speed.lm_head
    # Fill everyone to a level that cannot be too high, and then go on a layer at a time.
    level = (count - sum(least)) / sum([1 / each for each in layer_seconds])
    shares = [
        max(low, min(high, int((level - more) / each)))
        for low, high, each, more in zip(least, most, layer_seconds, extra, strict=True)
    ]
    seconds = [share * each + more for share, each, more in zip(shares, layer_seconds, extra, strict=True)]
    total, slowest = sum(seconds), max(transfer, *seconds)
    # Each member's time with one more layer. Rank 0 loses ties, because it also schedules.
    offers = [(seconds[rank] + layer_seconds[rank], -rank) for rank in range(len(ring)) if shares[rank] < most[rank]]
    heapq.heapify(offers)

    def give() -> None:
        nonlocal total, slowest
        time, negated = heapq.heappop(offers)
        rank = -negated
        shares[rank] += 1
        total += layer_seconds[rank]
        if time > slowest:
            slowest = time
        if shares[rank] < most[rank]:
            heapq.heappush(offers, ((shares[rank] + 1) * layer_seconds[rank] + extra[rank], negated))

    for _ in range(count - sum(shares)):
        give()
    cost, best = total + NUM_QUEUED_STEPS * slowest, shares.copy()
    # Balanced now. Moving layers on from slow members to fast ones may shorten the round trip by more than it costs.
    shortest = count * min(layer_seconds) + sum(extra)
    while offers and shortest + NUM_QUEUED_STEPS * offers[0][0] < cost:
        donors = (rank for rank in range(len(ring)) if shares[rank] > least[rank])
        donor = max(donors, key=lambda rank: (layer_seconds[rank], shares[rank]), default=None)
        if donor is None or layer_seconds[donor] <= layer_seconds[-offers[0][1]]:
            heapq.heappop(offers)
            continue
        give()
        shares[donor] -= 1
        total -= layer_seconds[donor]
        if total + NUM_QUEUED_STEPS * slowest < cost:
            cost, best = total + NUM_QUEUED_STEPS * slowest, shares.copy()
    return Split(cost, list(pairwise(accumulate(best, initial=0))))


def split_by_range(ring: Ring, transfer: float, spend: Callable[[int], None]) -> Split | None:
    """Slower, but finds a split that fits whenever there is one. `spend` is called with the number of ranges tried."""
    # The first pass finds how slow the slowest stage must be, and the second the shortest round trip given that.
    balanced = _walk(ring, transfer, 0.0, spend)
    path = balanced and _walk(ring, balanced.slowest, 1.0, spend)
    if not path:
        return None
    layers = list(pairwise(path.cuts))
    seconds = [member.speed.seconds(own, member.num_layers) for member, own in zip(ring, layers, strict=True)]
    return Split(sum(seconds) + NUM_QUEUED_STEPS * max(transfer, *seconds), layers)


class _Path(NamedTuple):
    cost: float
    round_trip: float
    slowest: float
    cuts: tuple[int, ...]


def _walk(ring: Ring, floor: float, round_trip_weight: float, spend: Callable[[int], None]) -> _Path | None:
    """Dynamic programming: keeps the cheapest path to each layer, rank by rank."""
    count = ring[0].num_layers
    paths = {0: _Path(0.0, 0.0, floor, (0,))}
    rest = sum(member.most_between for member in ring[1:-1]) + ring[-1].most_last  # layers that later ranks can take
    for rank, member in enumerate(ring):
        last = rank == len(ring) - 1
        longer: dict[int, _Path] = {}
        for first, path in paths.items():
            if last:
                ends: Sequence[int] = range(count, count + member.finishes(first))
            else:
                ends = _between(member.ends(first), count - rest, count - len(ring) + rank + 2)
            spend(1 + len(ends))
            for end in ends:
                seconds = member.speed.seconds((first, end), count)
                round_trip, slowest = (
                    path.round_trip + seconds * (1 + _TIE_BREAK * (end - first)),
                    max(path.slowest, seconds),
                )
                cost = round_trip_weight * round_trip + NUM_QUEUED_STEPS * slowest
                if end not in longer or cost < longer[end].cost:
                    longer[end] = _Path(cost, round_trip, slowest, (*path.cuts, end))
        paths = longer
        if not last:
            rest -= ring[rank + 1].most_between if rank + 2 < len(ring) else 0
    return paths.get(count)
