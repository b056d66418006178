"""The one decision: which nodes, in which order, with which layers."""

import math
from collections.abc import Sequence

from .candidate import Candidate, can_hold
from .costs import Network, cost_of, speeds, stage_seconds
from .records import Layout, Links, Node, Shortfall
from .search import Choice, Search
from .shortfall import explain

_KEEPING = 1.25  # how much dearer a layout may be in which nodes go on with exactly the layers that they hold


def place(nodes: Sequence[Node], links: Links, stages: int | None, frugal: bool = True) -> Layout | Shortfall:
    """One pipeline, from nodes of one model. Ties go to those that come first.

    Without `stages` it picks their number too: for the lowest cost or, if `frugal`, for the lowest cost times members,
    since those that are left out can form further pipelines. Pinned nodes are used wherever they can be.
    """
    network = Network(links)
    candidates = [
        Candidate(node, index, speed, node.pinned)
        for index, (node, speed) in enumerate(zip(nodes, speeds(nodes), strict=True))
        if node.pinned is None or can_hold(node, node.pinned)
    ]
    enough = len(candidates) >= (stages or 1)
    best = Search(candidates, network, stages, frugal, math.inf).best() if enough else None
    if best is None:
        return Shortfall(explain(nodes, candidates, network, stages))
    keepers = [
        Candidate(each.node, each.index, each.speed, held)
        for each in candidates
        if (held := each.node.held) and not each.fixed and can_hold(each.node, held)
    ]
    if keepers:
        kept = Search(keepers + candidates, network, stages, frugal, best.price * _KEEPING).best()
        if kept and kept.merit.unclaimed < best.merit.unclaimed and not _moves_a_survivor(kept):
            best = kept
    return _layout(best, links)


def _moves_a_survivor(choice: Choice) -> bool:
    """Then the pipeline waits for that one to load, and the others may as well move too.

    A member is no survivor if what it holds is left over from some older layout, and clashes with what others keep.
    """
    kept = [member.fixed for member in choice.ring if member.fixed]
    moved = [member.node.held for member in choice.ring if member.node.held and not member.fixed]
    return any(all(end <= other[0] or other[1] <= first for other in kept) for first, end in moved)


def _layout(choice: Choice, links: Links) -> Layout:
    members = [member.node for member in choice.ring]
    seconds = stage_seconds(members, choice.layers)
    return Layout([node.id for node in members], choice.layers, seconds, cost_of(members, choice.layers, links))
