"""How long some work takes by its number of rows, from the times that it took lately."""

from collections import defaultdict, deque
from functools import partial

from ..comm.frames import Cost

_KEPT = 15  # times for each size of step


class Meter:
    """Fits a line through one typical time for each size, where sizes double.

    So a long run of equal steps does not wipe out the slope, and a stall or a first compilation does not bend it.
    """

    def __init__(self) -> None:
        self.cost = Cost()
        self._recent: defaultdict[int, deque[tuple[float, int]]] = defaultdict(partial(deque, maxlen=_KEPT))
        self._typical: dict[int, tuple[float, int]] = {}

    def add(self, rows: int, seconds: float) -> None:
        if rows == 0:
            return
        recent = self._recent[rows.bit_length()]
        recent.append((max(seconds, 1e-6), rows))
        self._typical[rows.bit_length()] = sorted(recent)[(len(recent) - 1) // 2]
        self.cost = self._fit()

    def _fit(self) -> Cost:
        """Least squares of the relative error, in which a size that has been seen more often counts for more."""
        points = [(rows, time, len(self._recent[size]) / time**2) for size, (time, rows) in self._typical.items()]
        total = sum(weight for _, _, weight in points)
        mean_rows = sum(weight * rows for rows, _, weight in points) / total
        mean_time = sum(weight * time for _, time, weight in points) / total
        if len(points) == 1:
            return Cost(mean_time)
        spread = sum(weight * (rows - mean_rows) ** 2 for rows, _, weight in points)
        slope = sum(weight * (rows - mean_rows) * time for rows, time, weight in points) / spread
        slope = min(max(slope, 0.0), mean_time / mean_rows)
        return Cost(mean_time - slope * mean_rows, slope)
