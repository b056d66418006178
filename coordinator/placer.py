"""Puts questions about workers to `layout`, and remembers its answers, since they come several times a second."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..comm.messages import Layers
from .layout import Layout, Links, Node, Shortfall, place
from .membership import Pipeline
from .worker import Worker


@dataclass(frozen=True)
class Formation:
    model: str
    workers: list[Worker]  # by rank. Any that are in other pipelines leave them
    layers: list[Layers]
    replaces: Pipeline | None = None


class Placer:
    def __init__(self) -> None:
        self._answers: dict[Hashable, Layout | Shortfall | None] = {}
        self._older: dict[Hashable, Layout | Shortfall | None] = {}

    def forget_unasked(self) -> None:
        """Drops what has not been asked since the last call."""
        self._older, self._answers = self._answers, {}

    def place(
        self, model: str, workers: list[Worker], counts: Sequence[int | None], frugal: bool, ceiling: float = math.inf
    ) -> Formation | Shortfall | None:
        """With the first count of stages that works, or else what the first lacks."""
        reports = tuple((w.info.id, w.info.incarnation, w.report.serial) for w in workers)
        question = model, tuple(counts), frugal, ceiling, reports
        found = self._answers.get(question) or self._older.get(question)
        found = self._answers[question] = found or _solve(model, workers, counts, frugal, ceiling)
        if not isinstance(found, Layout):
            return found
        by_id = {worker.info.id: worker for worker in workers}
        return Formation(model, [by_id[id] for id in found.members], found.layers)


def stage_counts(wanted: int | None, workers: int, fewest: int) -> list[int | None]:
    return [None] if wanted is None else [*range(min(wanted, workers), fewest - 1, -1)]


def links_among(workers: Sequence[Worker]) -> Links:
    return {(worker.info.id, link.peer): link for worker in workers for link in worker.report.links}


def nodes_for(model: str, workers: Sequence[Worker]) -> list[Node]:
    stocks = ((worker.info, worker.report.stocks.get(model)) for worker in workers)
    return [Node(info.id, stock.profile, stock.held, info.layers) for info, stock in stocks if stock]


def _solve(
    model: str, workers: list[Worker], counts: Sequence[int | None], frugal: bool, ceiling: float
) -> Layout | Shortfall | None:
    nodes, links, shortfall = nodes_for(model, workers), links_among(workers), None
    for count in counts:
        found = place(nodes, links, count, frugal)
        if isinstance(found, Layout) and found.cost < ceiling:
            return found
        shortfall = shortfall or (found if isinstance(found, Shortfall) else Shortfall("a quicker layout"))
    return shortfall
