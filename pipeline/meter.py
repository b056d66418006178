"""How long some work takes by its number of rows, from the times that it took lately."""

from collections import deque
from dataclasses import dataclass, field

from ..comm.frames import Cost

_KEPT = 11  # times for each size of step
_MEMORY = 0.98  # what is left of a size's weight after each step of another size
_FORGOTTEN = 0.25


@dataclass
class _Size:
    recent: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_KEPT))
    freshness: float = 1.0
    seconds: float = 0.0  # with `rows`, the median of the recent
    rows: int = 0


class Meter:
    """Fits a line through one typical time for each size of step, where sizes double.

    So a long run of equal steps does not wipe out the slope, and a stall or a first compilation does not bend it.
    """

    def __init__(self) -> None:
        self.cost = Cost()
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

    def _fit(self) -> Cost:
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
        return Cost(seconds - slope * rows, slope)
