"""What the time spent on drafts costs, in the tokens that the pipeline would have made with it."""

from .pace import Pace

_MARGIN = 1.2  # a draft must promise this much more than it costs, since both figures are estimates


class Prices:
    """For a pipeline with so many sequences decoding. A draft that holds gains one token."""

    def __init__(self, pace: Pace, decodes: int) -> None:
        steps = min(pace.steps_for(decodes), decodes)
        rows = decodes / steps
        self.stage = pace.slowest(rows, rows)
        self.row_seconds = pace.lap.per_row + pace.lap.per_draw  # by which one more row delays its step
        self._decodes = decodes
        self._turn = pace.turn(decodes, steps)

    @property
    def busy(self) -> bool:
        """Whether a step for each sequence would leave the slowest stage no time."""
        return self._decodes * self.stage.seconds(1, 1) >= self._turn

    def row(self, riders: int) -> float:
        """One more row delays the sequences that ride in its step, and takes the slowest stage from all."""
        delay = max(riders * self.row_seconds, self._decodes * (self.stage.per_row + self.stage.per_draw))
        return _MARGIN * delay / self._turn

    def aside(self, seconds: float) -> float:
        """Work beside the sequences' own steps costs only as often as it gets in their way."""
        in_the_way = min(1.0, self._decodes * max(seconds, self.stage.seconds(1, 1)) / self._turn)
        return _MARGIN * in_the_way * self._decodes * seconds / self._turn

    def holding(self, seconds: float) -> float:
        """The least chance at which a step is better held so long for a draft, than sent ahead of it."""
        return _MARGIN * seconds / (seconds + self.stage.fixed)
