"""Finds the best ring: among all where they are few, and otherwise by improving on good guesses."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from ...comm.messages import Layers
from .candidate import Candidate, Ring
from .costs import Network
from .fitting import Fitting
from .guesses import greedy_rings, neighbours
from .split import Split, split_by_count, split_by_place

_FEW_RINGS = 400  # five nodes make 325
_EFFORT = 200_000  # in layers placed, not in seconds, so that the answer never depends on the machine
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

    def best(self) -> Choice | None:
        fitting = Fitting(self._candidates, self._network, self._stages).rings()
        nodes = len({each.index for each in self._candidates})
        sizes = [self._stages] if self._stages else range(1, min(nodes, 7) + 1)
        if sum(math.perm(nodes, size) for size in sizes) <= _FEW_RINGS:
            return self._best_of(fitting, None)
        guesses = list(dict.fromkeys(greedy_rings(self._candidates, self._network, self._stages)))
        if self._stages in (None, 1) and (alone := self._best_of(((each,) for each in self._candidates), None)):
            guesses.append(alone.ring)
        starts = self._starts(guesses) or self._starts(islice(fitting, 1))
        favourites = dict.fromkeys(chain(*(start.ring for start in starts), self._candidates))
        improved = [self._improve(start, list(favourites)) for start in starts[:_STARTS]]
        return min(improved, key=lambda choice: choice.merit, default=None)

    def _starts(self, rings: Iterable[Ring]) -> list[Choice]:
        """Best first. Once half the effort is spent, a ring must have a chance of being the best to be split."""
        choices: list[Choice] = []
        for ring in rings:
            if choice := self._judge(ring, choices[0] if choices and self._effort < _EFFORT / 2 else None):
                choices = sorted([*choices, choice], key=lambda choice: choice.merit)
        return choices

    def _improve(self, choice: Choice, favourites: list[Candidate]) -> Choice:
        while self._effort > 0:
            outsiders = [each for each in favourites if each not in choice.ring][:_OUTSIDERS]
            rings = (ring for ring in neighbours(choice.ring, outsiders, not self._stages) if self._effort > 0)
            better = self._best_of(rings, choice)
            if better is None or better is choice:
                break
            choice = better
        return choice

    def _best_of(self, rings: Iterable[Ring], best: Choice | None) -> Choice | None:
        for ring in rings:
            best = self._judge(ring, best) or best
        return best

    def _judge(self, ring: Ring, rival: Choice | None) -> Choice | None:
        """The ring with its layers, if it fits and beats `rival`."""
        self._spend(len(ring))
        indices = tuple(member.index for member in ring)
        unclaimed = -sum(member.claim for member in ring)
        if len(set(indices)) < len(ring) or (rival and unclaimed > rival.merit.unclaimed):
            return None
        travel, transfer = self._network.travel([member.node for member in ring])
        if travel == math.inf:
            return None

        def wanted(split: Split | None, kept: float | None) -> Choice | None:
            if split is None:
                return None
            price = (split.cost + travel) * (len(ring) if self._frugal else 1)
            score = price * (1 - _LOADING * (_kept_share(ring, split.layers) if kept is None else kept))
            merit = Merit(unclaimed, float(f"{score:.9g}"), len(ring), indices)  # rounded, so that ties are ties
            if price > self._most or (rival and merit >= rival.merit):
                return None
            return Choice(merit, ring, split.layers, price)

        self._spend(ring[0].layer_count)
        split = split_by_count(ring, transfer)
        if split is None or all(map(Candidate.takes, ring, split.layers)):
            return wanted(split, None)
        if not wanted(split, float(any(member.node.held for member in ring))):
            return None
        return wanted(split_by_place(ring, transfer, self._spend), None)

    def _spend(self, effort: int) -> None:
        self._effort -= effort


def _kept_share(ring: Ring, layers: list[Layers]) -> float:
    pairs = ((member.node.held, own) for member, own in zip(ring, layers, strict=True))
    kept = sum(max(0, min(held[1], own[1]) - max(held[0], own[0])) for held, own in pairs if held)
    return kept / ring[0].layer_count
