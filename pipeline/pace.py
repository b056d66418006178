"""How many steps keep the ring full, from what its stages and links have been measured to take."""

from collections import deque
from math import ceil

from ..comm.frames import Cost, Timing
from .meter import Meter

MOST_STEPS = 64  # in flight, unless there are more stages than that
_WORTH_A_STEP = 0.99  # a step also has costs that no stage times, so one more must gain something


class Pace:
    """Rank 0's picture of the ring. Until there are measurements it keeps one step in flight for each stage."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.lap = Cost()  # of a step that waits nowhere
        self._stations = [Cost()]  # where steps can queue
        self._wire = Meter()
        self._in_flight: deque[tuple[int, int]] = deque()  # rows and draws

    @property
    def measured(self) -> bool:
        return self.lap.seconds(1, 1) > 0

    @property
    def depth(self) -> int:
        """How many steps like those in flight give the slowest stage a whole lap's work."""
        if self.stages == 1 or not self.measured:
            return self.stages
        sizes = self._in_flight or [(1, 1)]
        rows, draws = (sum(column) / len(sizes) for column in zip(*sizes, strict=True))
        slowest = self.slowest(rows, draws).seconds(rows, draws)
        steps = ceil(self.lap.seconds(rows, draws) / slowest) if slowest else 0
        return max(self.stages, min(steps, MOST_STEPS))

    @property
    def idle(self) -> bool:
        return not self._in_flight

    @property
    def has_room(self) -> bool:
        return len(self._in_flight) < self.depth

    def start(self, rows: int, draws: int) -> None:
        self._in_flight.append((rows, draws))

    def finish(self, timing: Timing, lap: float) -> None:
        rows, _ = self._in_flight.popleft()
        if not timing.costs:
            return
        self._stations = list(timing.costs)
        parts = timing.costs
        if self.stages > 1:
            self._wire.add(rows, lap - timing.held)
            parts = [*parts, self._wire.cost]
            # Any number of steps can share a link's delay, but they take turns at its bandwidth.
            self._stations.append(Cost(0.0, self._wire.cost.per_row / (self.stages - 1)))
        self.lap = Cost(
            sum(part.fixed for part in parts), sum(part.per_row for part in parts), sum(part.per_draw for part in parts)
        )

    def slowest(self, rows: float, draws: float) -> Cost:
        return max(self._stations, key=lambda cost: cost.seconds(rows, draws))

    def steps_for(self, decodes: int) -> int:
        """How many steps to share so many decodes between. Too few leave stages idle, and each reads the weights."""
        steps = self.stages
        turn = self.turn(decodes, steps)
        while steps < min(decodes, MOST_STEPS) and (shorter := self.turn(decodes, steps + 1)) < _WORTH_A_STEP * turn:
            steps, turn = steps + 1, shorter
        return steps

    def turn(self, decodes: int, steps: int) -> float:
        """The seconds from one token of a sequence to its next."""
        steps = max(1, min(steps, decodes))
        rows = decodes / steps
        return max(self.lap.seconds(rows, rows), steps * self.slowest(rows, rows).seconds(rows, rows))
