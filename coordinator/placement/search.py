"""Finds the best ring: among all where they are few, and otherwise by improving on good guesses."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from ...comm.messages import Layers
from .candidate import Candidate, Ring
from .costs import Network, sway
from .fitting import Fitting
from .guesses import ladders, neighbours
from .split import Split, fixed_in_order, least_cost, split_by_count, split_by_place

_FEW_RINGS = 400  # five nodes make 325
# Counted in work, and not by a clock: the answer must not depend on the machine.
_EFFORT = 100_000
_MISSES = 3  # rungs of a ladder that are no better, after which the rest is skipped
_STARTS = 4
_OUTSIDERS = 16
_LOADING = 0.05  # how much worse a layout counts if none of its layers is where it is now


class Merit(NamedTuple):
    """Less is better, field by field."""

    unclaimed: int
    score: float
    size: int
    indices: tuple[int, ...]


class Choice(NamedTuple):
    merit: Merit
    ring: Ring
    layers: list[Layers]
    price: float  # its cost, times its members if they count


class Search:
    def __init__(
        self, candidates: Sequence[Candidate], network: Network, stages: int | None, frugal: bool, most: float
    ) -> None:
        """`most` is the highest price that will do."""
        self._candidates = candidates
        self._network = network
        self._stages = stages
        self._frugal = frugal
        self._most = most
        self._effort = _EFFORT
        self._splits: dict[Hashable, Split | None] = {}
        self._improved: set[Ring] = set()

    def best(self) -> Choice | None:
        fitting = Fitting(self._candidates, self._network, self._stages).rings()
        nodes = len({each.index for each in self._candidates})
        sizes = [self._stages] if self._stages else range(1, min(nodes, 7) + 1)
        if sum(math.perm(nodes, size) for size in sizes) <= _FEW_RINGS:
            return self._best_of(fitting, None)
        found = [self._best_of(((each,) for each in self._candidates), None)] if self._stages in (None, 1) else []
        if self._stages != 1:
            for ladder in ladders(self._candidates, self._network, self._stages):
                if self._effort > _EFFORT * 0.6:
                    found += self._descend(ladder)
        if not any(found):
            found = [self._best_of(islice(fitting, 1), None)]
        starts = sorted(filter(None, found), key=lambda choice: choice.merit)
        favourites = list(dict.fromkeys(chain(*(start.ring for start in starts), self._candidates)))
        tidied = {start.ring: start for start in map(self._tidy, starts)}
        improved = [self._improve(start, favourites) for start in islice(tidied.values(), _STARTS)]
        return min(chain(improved, tidied.values()), key=lambda choice: choice.merit, default=None)

    def _descend(self, ladder: Iterable[Ring]) -> list[Choice]:
        """The last two that were the best so far."""
        choices: list[Choice] = []
        misses = 0
        for ring in ladder:
            self._spend(len(self._candidates) + 30 * len(ring))  # on growing it
            if choice := self._judge(ring, choices[-1] if choices else None):
                choices.append(choice)
            elif choices and (misses := misses + 1) == _MISSES:
                break
        return choices[-2:]

    def _tidy(self, choice: Choice) -> Choice:
        """Tries the obvious orders, which improving would reach only after a round for each member."""
        size = len(choice.ring)
        free = [each for each in self._candidates if not each.fixed]
        rings = [sorted(choice.ring, key=lambda member: member.index), free[:size]]
        rings.append(sorted((each for each in free if each.node.held), key=lambda each: each.node.held or ()))
        return self._best_of((tuple(ring) for ring in rings if len(ring) == size), choice) or choice

    def _improve(self, choice: Choice, favourites: list[Candidate]) -> Choice:
        while self._effort > 0 and choice.ring not in self._improved:
            self._improved.add(choice.ring)
            outsiders = [each for each in favourites if each not in choice.ring][:_OUTSIDERS]
            rings = (ring for ring in neighbours(choice.ring, outsiders, not self._stages) if self._effort > 0)
            choice = self._best_of(rings, choice) or choice
        return choice

    def _best_of(self, rings: Iterable[Ring], best: Choice | None) -> Choice | None:
        for ring in rings:
            best = self._judge(ring, best) or best
        return best

    def _judge(self, ring: Ring, rival: Choice | None) -> Choice | None:
        """The ring with its layers, if it fits and beats `rival`."""
        self._spend(10 + 2 * len(ring))
        indices = tuple(member.index for member in ring)
        unclaimed = -sum(member.claim for member in ring)
        if len(set(indices)) < len(ring) or (rival and unclaimed > rival.merit.unclaimed):
            return None
        if unclaimed and not fixed_in_order(ring):
            return None
        travel, transfer = self._network.travel([member.node for member in ring])
        if travel == math.inf:
            return None
        unsplit = travel + sway([member.speed for member in ring])  # the costs that no split changes

        def wanted(split: Split | None, kept: float | None) -> Choice | None:
            if split is None:
                return None
            price = (split.cost + unsplit) * (len(ring) if self._frugal else 1)
            score = price * (1 - _LOADING * (_kept_share(ring, split.layers) if kept is None else kept))
            merit = Merit(unclaimed, float(f"{score:.9g}"), len(ring), indices)  # rounded, so that ties are ties
            if price > self._most or (rival and merit >= rival.merit):
                return None
            return Choice(merit, ring, split.layers, price)

        holders = float(any(member.node.held for member in ring))  # at best, they keep every layer
        if not wanted(Split(least_cost(ring, transfer), []), holders):
            return None
        likeness = (transfer, *[member.likeness for member in ring])
        if likeness not in self._splits:
            self._spend(20 + 8 * len(ring))
            self._splits[likeness] = split_by_count(ring, transfer)
        split = self._splits[likeness]
        if split is None or not wanted(split, holders):
            return None
        if not all(map(Candidate.takes, ring, split.layers)):
            split = split_by_place(ring, transfer, lambda ranges: self._spend(2 * ranges))
        return wanted(split, None)

    def _spend(self, effort: int) -> None:
        self._effort -= effort


def _kept_share(ring: Ring, layers: list[Layers]) -> float:
    pairs = ((member.node.held, own) for member, own in zip(ring, layers, strict=True))
    kept = sum(max(0, min(held[1], own[1]) - max(held[0], own[0])) for held, own in pairs if held)
    return kept / ring[0].num_layers
