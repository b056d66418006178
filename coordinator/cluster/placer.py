"""Puts questions about workers to `layout`, and remembers its answers, since they come several times a second."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ...comm.messages import Layers
from ..placement import Layout, Links, Node, Shortfall, place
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
        self._answers: dict[Hashable, Layout | Shortfall] = {}
        self._older: dict[Hashable, Layout | Shortfall] = {}

    def forget_unasked(self) -> None:
        """Drops what has not been asked since the last call."""
        self._older, self._answers = self._answers, {}

    def place(
        self, model: str, workers: list[Worker], counts: Sequence[int | None], frugal: bool, ceiling: float = math.inf
    ) -> Formation | None:
        """With the first count of stages that has a layout cheaper than `ceiling`."""
        for count in counts:
            found = self._ask(model, workers, count, frugal)
            if isinstance(found, Layout) and found.cost < ceiling:
                by_id = {worker.info.id: worker for worker in workers}
                return Formation(model, [by_id[id] for id in found.members], found.layers)
        return None

    def shortfall(self, model: str, workers: list[Worker], counts: Sequence[int | None], frugal: bool) -> str | None:
        """What the first count lacks, after `place` has found nothing."""
        answers = (self._ask(model, workers, count, frugal) for count in counts)
        return next((found.reason for found in answers if isinstance(found, Shortfall)), None)

    def _ask(self, model: str, workers: list[Worker], count: int | None, frugal: bool) -> Layout | Shortfall:
        question = model, count, frugal, tuple((worker, worker.changes) for worker in workers)
        found = self._answers.get(question) or self._older.get(question)
        self._answers[question] = found or place(nodes_for(model, workers), links_among(workers), count, frugal)
        return self._answers[question]


def stage_counts(wanted: int | None, workers: int, fewest: int) -> list[int | None]:
    """The most first, and none that is more than the workers."""
    if wanted is None:
        return [None] if workers else []
    return [*range(min(wanted, workers), fewest - 1, -1)]


def links_among(workers: Sequence[Worker]) -> Links:
    return {(worker.info.id, link.peer): link for worker in workers for link in worker.report.links}


def nodes_for(model: str, workers: Sequence[Worker]) -> list[Node]:
    model_statuses = ((worker.info, worker.report.model_statuses.get(model)) for worker in workers)
    return [
        Node(info.id, model_status.profile, model_status.held, info.layers)
        for info, model_status in model_statuses
        if model_status
    ]
