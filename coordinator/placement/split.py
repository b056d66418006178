"""Shares the layers out along a ring whose members and order are given."""

import heapq
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from ...comm.messages import Layers
from .candidate import Ring
from .costs import FOLLOWERS

_EVENNESS = 1e-6  # enough to settle a tie, and no more


class Split(NamedTuple):
    cost: float  # without the lap's travel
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
    """A quick bound: as if layers could be cut, and memory were no limit."""
    count, pace = ring[0].num_layers, [member.speed.layer for member in ring]
    return count * min(pace) + FOLLOWERS * max(transfer, count / sum([1 / each for each in pace]))


def split_by_count(ring: Ring, transfer: float) -> Split | None:
    """The cheapest split if only the number of each member's layers mattered, so none that fits is cheaper.

    It fits unless layers differ in size or some are pinned. `transfer` is the ring's slowest.
    """
    count = ring[0].num_layers
    least = [member.least for member in ring]
    most = [ring[0].most_first, *(member.most_between for member in ring[1:-1]), ring[-1].most_last]
    if len(ring) == 1:
        most = [count * ring[0].finishes(0)]
    if not all(most) or not sum(least) <= count <= sum(most):
        return None
    pace = [member.speed.layer for member in ring]
    extra = [member.speed.step for member in ring]
    extra[-1] += ring[-1].speed.head
    # Fill everyone to a level that cannot be too high, and then go on a layer at a time.
    level = (count - sum(least)) / sum([1 / each for each in pace])
    shares = [
        max(low, min(high, int((level - more) / each)))
        for low, high, each, more in zip(least, most, pace, extra, strict=True)
    ]
    seconds = [share * each + more for share, each, more in zip(shares, pace, extra, strict=True)]
    total, slowest = sum(seconds), max(transfer, *seconds)
    # Each member's time with one more layer. Rank 0 loses ties, because it also schedules.
    offers = [(seconds[rank] + pace[rank], -rank) for rank in range(len(ring)) if shares[rank] < most[rank]]
    heapq.heapify(offers)

    def give() -> None:
        nonlocal total, slowest
        time, negated = heapq.heappop(offers)
        rank = -negated
        shares[rank] += 1
        total += pace[rank]
        if time > slowest:
            slowest = time
        if shares[rank] < most[rank]:
            heapq.heappush(offers, ((shares[rank] + 1) * pace[rank] + extra[rank], negated))

    for _ in range(count - sum(shares)):
        give()
    cost, best = total + FOLLOWERS * slowest, shares.copy()
    # Balanced now. Moving layers on from slow members to fast ones may shorten the lap by more than it costs.
    shortest = count * min(pace) + sum(extra)
    while offers and shortest + FOLLOWERS * offers[0][0] < cost:
        donors = (rank for rank in range(len(ring)) if shares[rank] > least[rank])
        donor = max(donors, key=lambda rank: (pace[rank], shares[rank]), default=None)
        if donor is None or pace[donor] <= pace[-offers[0][1]]:
            heapq.heappop(offers)
            continue
        give()
        shares[donor] -= 1
        total -= pace[donor]
        if total + FOLLOWERS * slowest < cost:
            cost, best = total + FOLLOWERS * slowest, shares.copy()
    return Split(cost, list(pairwise(accumulate(best, initial=0))))


def split_by_place(ring: Ring, transfer: float, spend: Callable[[int], None]) -> Split | None:
    """Slower, but it finds a split that fits whenever there is one. `spend` is told of the ranges that it tries."""
    # The first pass finds how slow the slowest stage must be, and the second the shortest lap given that.
    balanced = _walk(ring, transfer, 0.0, spend)
    path = balanced and _walk(ring, balanced.slowest, 1.0, spend)
    if not path:
        return None
    layers = list(pairwise(path.cuts))
    seconds = [member.speed.seconds(own, member.num_layers) for member, own in zip(ring, layers, strict=True)]
    return Split(sum(seconds) + FOLLOWERS * max(transfer, *seconds), layers)


class _Path(NamedTuple):
    cost: float
    lap: float
    slowest: float
    cuts: tuple[int, ...]


def _walk(ring: Ring, floor: float, lap_weight: float, spend: Callable[[int], None]) -> _Path | None:
    """Keeps the cheapest way to each layer, rank by rank."""
    count = ring[0].num_layers
    paths = {0: _Path(0.0, 0.0, floor, (0,))}
    rest = sum(member.most_between for member in ring[1:-1]) + ring[-1].most_last  # layers that later ranks can take
    for rank, member in enumerate(ring):
        last = rank == len(ring) - 1
        longer: dict[int, _Path] = {}
        for first, path in paths.items():
            if last:
                ends = range(count, count + member.finishes(first))
            else:
                ends = member.ends(first)
                ends = range(max(ends.start, count - rest), min(ends.stop, count - len(ring) + rank + 2))
            spend(1 + len(ends))
            for end in ends:
                seconds = member.speed.seconds((first, end), count)
                lap, slowest = path.lap + seconds * (1 + _EVENNESS * (end - first)), max(path.slowest, seconds)
                cost = lap_weight * lap + FOLLOWERS * slowest
                if end not in longer or cost < longer[end].cost:
                    longer[end] = _Path(cost, lap, slowest, (*path.cuts, end))
        paths = longer
        if not last:
            rest -= ring[rank + 1].most_between if rank + 2 < len(ring) else 0
    return paths.get(count)
