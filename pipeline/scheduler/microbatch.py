"""How many steps keep the ring full, from what its stages and links have been measured to take."""

from collections import deque
from dataclasses import dataclass, field
from math import ceil

from ...comm.frames import StepLatency, Timing

MOST_STEPS = 64  # in flight, unless there are more stages than that
_WORTH_A_STEP = 0.99  # a step also has costs that no stage times, so one more must gain something


class Pace:
    """Rank 0's picture of the ring. Until there are measurements it keeps one step in flight for each stage."""

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.lap = StepLatency()  # of a step that waits nowhere
        self._stations = [StepLatency()]  # where steps can queue
        self._wire = LatencyModel()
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
            self._stations.append(StepLatency(0.0, self._wire.cost.per_row / (self.stages - 1)))
        self.lap = StepLatency(
            sum(part.fixed for part in parts),
            sum(part.per_row for part in parts),
            sum(part.per_sample for part in parts),
        )

    def slowest(self, rows: float, draws: float) -> StepLatency:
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


# MERGED: How long some work takes by its number of rows, from the times that it took lately.


_KEPT = 11  # times for each size of step
_MEMORY = 0.98  # what is left of a size's weight after each step of another size
_FORGOTTEN = 0.25


@dataclass
class _Size:
    recent: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_KEPT))
    freshness: float = 1.0
    seconds: float = 0.0  # with `rows`, the median of the recent
    rows: int = 0


class LatencyModel:
    """Fits a line through one typical time for each size of step, where sizes double.

    So a long run of equal steps does not wipe out the slope, and a stall or a first compilation does not bend it.
    """

    def __init__(self) -> None:
        self.cost = StepLatency()
        self._sizes: dict[int, _Size] = {}

    def add(self, rows: int, seconds: float) -> None:
        if rows == 0:
            return
        size = self._sizes.setdefault(rows.bit_length(), _Size())
        if size.freshness < _FORGOTTEN:
            size.recent.clear()
        size.recent.append((max(seconds, 1e-6), rows))
        size.seconds, size.rows = sorted(size.recent)[(len(size.recent) - 1) // 2]
        for other in self._sizes.values():
            other.freshness *= _MEMORY
        size.freshness = 1.0
        self.cost = self._fit()

    def _fit(self) -> StepLatency:
        """Least squares of the relative error. The slope stays as it was while the sizes tell nothing of it."""
        points = [
            (size, size.freshness * len(size.recent) / max(size.seconds, self.cost.seconds(size.rows, 0)) ** 2)
            for size in self._sizes.values()
        ]
        total = sum(weight for _, weight in points)
        rows = sum(weight * size.rows for size, weight in points) / total
        seconds = sum(weight * size.seconds for size, weight in points) / total
        inertia = total * (rows / 10) ** 2
        rise = sum(weight * (size.rows - rows) * (size.seconds - seconds) for size, weight in points)
        spread = sum(weight * (size.rows - rows) ** 2 for size, weight in points)
        slope = min(max((rise + inertia * self.cost.per_row) / (spread + inertia), 0.0), seconds / rows)
        return StepLatency(seconds - slope * rows, slope)
