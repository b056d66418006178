"""Finds the best layout: exhaustively for a few nodes, and otherwise by local search from greedy rings."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from ...comm.messages import Layers, parted, why_inseparable
from .costs import Infeasible, Layout, Links, Network, Node, cost_of, lm_head_penalty, speeds, stage_seconds
from .rings import FeasibleRings, greedy_series, neighbours
from .split import Candidate, Ring, Split, can_hold, fixed_in_order, least_cost, split_by_count, split_by_range

_FEW_RINGS = 400  # five nodes make 325
# Counted in work, not in time: the answer must not depend on the machine.
_WORK_BUDGET = 100_000
_MAX_MISSES = 3  # greedy rings of one series that are no better, after which the rest is skipped
_NUM_STARTS = 4
_MAX_OUTSIDERS = 16
_LOADING_PENALTY = 0.05  # how much worse a layout scores if every layer must be loaded
_KEEP_LAYERS_RATIO = 1.25  # how much costlier a layout may be if nodes keep exactly the layers that they hold


def find_layout(nodes: Sequence[Node], links: Links, stages: int | None, frugal: bool = True) -> Layout | Infeasible:
    """One pipeline, from nodes of one model. Ties go to those that come first.

    Without `stages` it picks their number too: for the lowest cost or, if `frugal`, for the lowest cost times members,
    since those that are left out can form further pipelines. Pinned nodes are used wherever they can be.

    Layers move among the members to make room for an MTP head, but the head never costs a member or a pipeline.
    """
    layout = _find_layout(nodes, links, stages, frugal)
    if isinstance(layout, Infeasible):
        return layout
    members = [node for node in nodes if node.id in layout.members]
    last = next(node for node in members if node.id == layout.members[-1])
    if last.held == layout.layers[-1] or not last.profile.lacks_room_for_mtp(layout.layers[-1]):
        return layout
    roomy = _find_layout(
        [replace(node, profile=node.profile.with_mtp()) for node in members], links, len(members), frugal
    )
    return roomy if isinstance(roomy, Layout) else layout


def _find_layout(nodes: Sequence[Node], links: Links, stages: int | None, frugal: bool) -> Layout | Infeasible:
    network = Network.of(nodes, links)
    candidates = [
        Candidate(node, index, speed, node.pinned)
        for index, (node, speed) in enumerate(zip(nodes, speeds(nodes), strict=True))
        if node.pinned is None or can_hold(node, node.pinned)
    ]
    enough = len(candidates) >= (stages or 1)
    best = Search(candidates, network, stages, frugal, math.inf).best() if enough else None
    if best is None:
        return Infeasible(_what_is_missing(nodes, candidates, network, stages))
    retaining = [
        Candidate(each.node, each.index, each.speed, held)
        for each in candidates
        if (held := each.node.held) and not each.fixed and can_hold(each.node, held)
    ]
    if retaining:
        kept = Search(retaining + candidates, network, stages, frugal, best.price * _KEEP_LAYERS_RATIO).best()
        if kept and kept.sort_key.unclaimed < best.sort_key.unclaimed and not _moves_a_survivor(kept):
            best = kept
    return _layout(best, links)


class SortKey(NamedTuple):
    """Less is better, field by field."""

    unclaimed: int  # minus the sum of its members' `claim`
    score: float
    size: int
    indices: tuple[int, ...]


class Choice(NamedTuple):
    sort_key: SortKey
    ring: Ring
    layers: list[Layers]
    price: float  # its cost, times its members if they count


class Search:
    def __init__(
        self, candidates: Sequence[Candidate], network: Network, stages: int | None, frugal: bool, most: float
    ) -> None:
        """`most` is the highest acceptable price."""
        self._candidates = candidates
        self._network = network
        self._stages = stages
        self._frugal = frugal
        self._most = most
        self._budget = _WORK_BUDGET
        self._splits: dict[Hashable, Split | None] = {}
        self._improved: set[Ring] = set()

    def best(self) -> Choice | None:
        feasible = FeasibleRings(self._candidates, self._network, self._stages).rings()
        nodes = len({each.index for each in self._candidates})
        sizes = [self._stages] if self._stages else range(1, min(nodes, 7) + 1)
        if sum(math.perm(nodes, size) for size in sizes) <= _FEW_RINGS:
            return self._best_of(feasible, None)
        found = [self._best_of(((each,) for each in self._candidates), None)] if self._stages in (None, 1) else []
        if self._stages != 1:
            for series in greedy_series(self._candidates, self._network, self._stages):
                if self._budget > _WORK_BUDGET * 0.6:
                    found += self._descend(series)
        if not any(found):
            found = [self._best_of(islice(feasible, 1), None)]
        starts = sorted(filter(None, found), key=lambda choice: choice.sort_key)
        favourites = list(dict.fromkeys(chain(*(start.ring for start in starts), self._candidates)))
        reordered = {start.ring: start for start in map(self._reorder, starts)}
        improved = [self._improve(start, favourites) for start in islice(reordered.values(), _NUM_STARTS)]
        return min(chain(improved, reordered.values()), key=lambda choice: choice.sort_key, default=None)

    def _descend(self, series: Iterable[Ring]) -> list[Choice]:
        """The last two rings of the series that were each the best so far."""
        choices: list[Choice] = []
        misses = 0
        for ring in series:
            self._spend(len(self._candidates) + 30 * len(ring))  # on growing it
            if choice := self._evaluate(ring, choices[-1] if choices else None):
                choices.append(choice)
            elif choices and (misses := misses + 1) == _MAX_MISSES:
                break
        return choices[-2:]

    def _reorder(self, choice: Choice) -> Choice:
        """Tries the obvious orders, which local search would reach only after a round for each member."""
        size = len(choice.ring)
        free = [each for each in self._candidates if not each.fixed]
        rings = [sorted(choice.ring, key=lambda member: member.index), free[:size]]
        rings.append(sorted((each for each in free if each.node.held), key=lambda each: each.node.held or ()))
        return self._best_of((tuple(ring) for ring in rings if len(ring) == size), choice) or choice

    def _improve(self, choice: Choice, favourites: list[Candidate]) -> Choice:
        while self._budget > 0 and choice.ring not in self._improved:
            self._improved.add(choice.ring)
            outsiders = [each for each in favourites if each not in choice.ring][:_MAX_OUTSIDERS]
            rings = (ring for ring in neighbours(choice.ring, outsiders, not self._stages) if self._budget > 0)
            choice = self._best_of(rings, choice) or choice
        return choice

    def _best_of(self, rings: Iterable[Ring], best: Choice | None) -> Choice | None:
        for ring in rings:
            best = self._evaluate(ring, best) or best
        return best

    def _evaluate(self, ring: Ring, best_so_far: Choice | None) -> Choice | None:
        """The ring with its layers, if it fits and beats `best_so_far`."""
        self._spend(10 + 2 * len(ring))
        indices = tuple(member.index for member in ring)
        unclaimed = -sum(member.claim for member in ring)
        if len(set(indices)) < len(ring) or (best_so_far and unclaimed > best_so_far.sort_key.unclaimed):
            return None
        if unclaimed and not fixed_in_order(ring):
            return None
        travel, transfer = self._network.travel([member.node for member in ring])
        if travel == math.inf:
            return None
        unsplit = travel + lm_head_penalty([member.speed for member in ring])  # the costs that no split changes

        def wanted(split: Split | None, kept: float | None) -> Choice | None:
            if split is None:
                return None
            price = (split.cost + unsplit) * (len(ring) if self._frugal else 1)
            score = price * (1 - _LOADING_PENALTY * (_kept_share(ring, split.layers) if kept is None else kept))
            sort_key = SortKey(unclaimed, float(f"{score:.9g}"), len(ring), indices)  # rounded, so that ties are ties
            if price > self._most or (best_so_far and sort_key >= best_so_far.sort_key):
                return None
            return Choice(sort_key, ring, split.layers, price)

        holders = float(any(member.node.held for member in ring))  # at best, they keep every layer
        if not wanted(Split(least_cost(ring, transfer), []), holders):
            return None
        split_key = (transfer, *[member.split_key for member in ring])
        if split_key not in self._splits:
            self._spend(20 + 8 * len(ring))
            self._splits[split_key] = split_by_count(ring, transfer)
        split = self._splits[split_key]
        if split is None or not wanted(split, holders):
            return None
        if not all(map(Candidate.takes, ring, split.layers)):
            split = split_by_range(ring, transfer, lambda ranges: self._spend(2 * ranges))
        return wanted(split, None)

    def _spend(self, effort: int) -> None:
        self._budget -= effort


def _kept_share(ring: Ring, layers: list[Layers]) -> float:
    pairs = ((member.node.held, own) for member, own in zip(ring, layers, strict=True))
    kept = sum(max(0, min(held[1], own[1]) - max(held[0], own[0])) for held, own in pairs if held)
    return kept / ring[0].num_layers


def _moves_a_survivor(choice: Choice) -> bool:
    """If a survivor must load other layers, the pipeline waits for that anyway, and the others may as well move too.

    A member is no survivor if its layers are left over from an older layout, and overlap those that others keep.
    """
    kept = [member.fixed for member in choice.ring if member.fixed]
    moved = [member.node.held for member in choice.ring if member.node.held and not member.fixed]
    return any(all(end <= other[0] or other[1] <= first for other in kept) for first, end in moved)


def _layout(choice: Choice, links: Links) -> Layout:
    members = [member.node for member in choice.ring]
    seconds = stage_seconds(members, choice.layers)
    return Layout([node.id for node in members], choice.layers, seconds, cost_of(members, choice.layers, links))


def _what_is_missing(
    nodes: Sequence[Node], candidates: Sequence[Candidate], network: Network, stages: int | None
) -> str:
    """What is missing when no layout fits, as a phrase that completes "waiting for"."""
    if not nodes:
        return _workers(stages or 1)
    count = len(nodes[0].profile.layer_bytes)
    if stages and stages > count:
        return f"workers with --stages {count} or fewer, since the model has no more layers"
    cuts, inseparable = nodes[0].profile.cuts(), nodes[0].profile.inseparable
    if stages and stages > len(cuts) + 1:
        return f"workers with --stages {len(cuts) + 1} or fewer ({why_inseparable(inseparable)})"
    if candidates and (ring := next(FeasibleRings(candidates, Network({}, {}), stages).rings(), None)):
        ids = [member.node.id for member in ring]
        for one, other in zip(ids, [*ids[1:], ids[0]], strict=True):
            if not network.joins(one, other):
                return f"a link between {' and '.join(sorted((one, other)))}"
    for node in nodes:
        if node.pinned and not can_hold(node, node.pinned):
            if not 0 <= node.pinned[0] < node.pinned[1] <= count:
                return f"{node.id} to be given --layers within the model's 0:{count}"
            if shared := parted(inseparable, node.pinned):
                return f"{node.id} to be given other --layers ({why_inseparable([shared])})"
            missing = node.profile.needs(node.pinned) - node.profile.memory
            return f"{_size(missing)} more memory on {node.id}, for {_layers(node.pinned)}"
    pins = sorted(node.pinned for node in nodes if node.pinned)
    if pins and (gap := _first_gap(pins, count)):
        return f"a worker for {_layers(gap)}"
    if stages and len(nodes) < stages:
        return _workers(stages - len(nodes))
    if pins:
        return f"workers whose --layers make {stages} stage{'s' * (stages != 1)}"
    reason = f" ({why_inseparable(inseparable)})" if inseparable else ""
    return f"{_size(_missing_memory(candidates, stages))} more memory{reason}"


def _first_gap(pins: list[Layers], count: int) -> Layers | None:
    """The first gap after the longest chain of pinned ranges that starts at layer 0."""
    reached = {0}
    for first, end in pins:
        if first in reached:
            reached.add(end)
    start = max(reached)
    return None if start == count else (start, min((first for first, _ in pins if first > start), default=count))


def _missing_memory(candidates: Sequence[Candidate], stages: int | None) -> int:
    """What the largest node lacks once the others are full, and what any that must take part lacks for a stage."""
    largest, *others = sorted(candidates, key=lambda each: -each.node.profile.memory)[:stages]
    count, first, missing = largest.num_layers, 0, 0
    for rank, member in enumerate(others):
        latest = largest.cuts[rank - len(others)] if stages else count  # which leaves a stage for each of the rest
        end = min(max(member.ends(first), default=first), latest)
        if stages and end == first:
            end = next(cut for cut in largest.cuts if cut > first)
            missing += member.node.profile.needs((first, end)) - member.node.profile.memory
        first = end
    return missing + max(0, largest.node.profile.needs((first, count)) - largest.node.profile.memory)


def _workers(number: int) -> str:
    return f"{number} more worker{'s' * (number > 1)}"


def _layers(layers: Layers) -> str:
    first, last = layers[0], layers[1] - 1
    return f"layer {first}" if first == last else f"layers {first} to {last}"


def _size(size: int) -> str:
    """Rounded up, so that it is enough."""
    unit, name = (10**9, "GB") if size >= 10**9 else (10**6, "MB")
    return f"{max(1, math.ceil(size * 10 / unit)) / 10:g} {name}"
