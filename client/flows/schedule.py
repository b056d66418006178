"""Which calls start next. Plain data: no threads, sockets or clock.

Short batches and swaps of models are wasteful, so both are put off until the reader is waiting for a row that needs
one. The window is then full, or the input has ended, and nothing would be gained by waiting for more rows.
"""

import heapq
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from .graph import Flow, Node
from .rows import Call, Outcome, Passage

Work = list[Call]  # what one of a step's `width` places is given: a call, or a batch of them


@dataclass
class _Lane:
    node: Node
    queue: list[Call] = field(default_factory=list)  # a heap
    under_way: int = 0

    def take(self, short: bool) -> list[Work]:
        step, taken = self.node.step, []
        size = step.batch or 1
        while self.under_way < step.width and len(self.queue) >= (1 if short else size):
            taken.append([heapq.heappop(self.queue) for _ in range(min(size, len(self.queue)))])
            self.under_way += 1
        return taken


class Schedule:
    """`rivals` names, for each of the flow's models, those that share nodes with it."""

    def __init__(self, flow: Flow, rivals: Mapping[str, Collection[str]]) -> None:
        self.awaited: Passage | None = None  # the oldest row, once the reader can do nothing but wait for it
        self._lanes = {name: _Lane(node) for name, node in flow.nodes.items()}
        self._rivals = rivals
        self._in_turn: set[str] = set()  # models, no two of them rivals

    def advance(self, row: Passage) -> None:
        for call in row.advance():
            heapq.heappush(self._lanes[call.node.name].queue, call)

    def finish(self, work: Work, outcomes: list[Outcome]) -> None:
        self._lanes[work[0].node.name].under_way -= 1
        for call, outcome in zip(work, outcomes, strict=True):
            call.row.record(call, outcome)
            self.advance(call.row)

    def take(self) -> list[Work]:
        taken = self._take_ready()
        for lane in self._lanes.values():
            if lane.queue and lane.queue[0].row is self.awaited:
                model = lane.node.step.model
                taken += self._take_short(lane) if model is None else self._take_turn(model)
        return taken

    def _take_ready(self) -> list[Work]:
        taken = []
        for lane in self._lanes.values():
            model = lane.node.step.model
            if lane.queue and (model is None or not self._in_the_way(model)):
                self._in_turn |= {model} if model else set()
                taken += lane.take(short=False)
        return taken

    def _take_short(self, lane: _Lane) -> list[Work]:
        return lane.take(short=True) if self._idle(lane.node.upstream) else []

    def _take_turn(self, model: str) -> list[Work]:
        """The models in its way first get all that can still reach them."""
        leaving = self._in_the_way(model)
        theirs = [lane.node for lane in self._lanes.values() if lane.node.step.model in leaving]
        feeding = {name for node in theirs for name in (node.name, *node.upstream)}
        taken = []
        for name, lane in self._lanes.items():
            if name in feeding and lane.node.step.batch:
                taken += self._take_short(lane)
        if self._idle(feeding):
            self._in_turn = (self._in_turn - leaving) | {model}
            taken += self._take_ready()
        return taken

    def _in_the_way(self, model: str) -> set[str]:
        return self._in_turn.intersection(self._rivals[model])

    def _idle(self, steps: Iterable[str]) -> bool:
        return not any(self._lanes[name].under_way for name in steps)
