"""What the time spent on drafts costs, in the tokens that the pipeline would have made with it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..scheduler.microbatch import Pace

_MARGIN = 1.2  # a draft must promise this much more than it costs, since both figures are estimates


class Prices:
    """For a pipeline with so many sequences decoding. A draft that holds gains one token."""

    def __init__(self, pace: Pace, decodes: int) -> None:
        steps = min(pace.steps_for(decodes), decodes)
        rows = decodes / steps
        self.stage = pace.slowest(rows, rows)
        self.row_seconds = pace.lap.per_row + pace.lap.per_sample  # by which one more row delays its step
        self._decodes = decodes
        self._turn = pace.turn(decodes, steps)

    @property
    def busy(self) -> bool:
        """Whether a step for each sequence would leave the slowest stage no time."""
        return self._decodes * self.stage.seconds(1, 1) >= self._turn

    def row(self, riders: int) -> float:
        """One more row delays the sequences that ride in its step, and takes the slowest stage from all."""
        delay = max(riders * self.row_seconds, self._decodes * (self.stage.per_row + self.stage.per_sample))
        return _MARGIN * delay / self._turn

    def aside(self, seconds: float) -> float:
        """Work beside the sequences' own steps costs only as often as it gets in their way."""
        in_the_way = min(1.0, self._decodes * max(seconds, self.stage.seconds(1, 1)) / self._turn)
        return _MARGIN * in_the_way * self._decodes * seconds / self._turn

    def holding(self, seconds: float) -> float:
        """The least chance at which a step is better held so long for a draft, than sent ahead of it."""
        return _MARGIN * seconds / (seconds + self.stage.fixed)


# MERGED: How often each kind of guess has held lately.


_MEMORY = 0.98  # what is left of the earlier verdicts on a kind after each new one
_PRIOR_WEIGHT = 6.0  # in verdicts


class Kind(NamedTuple):
    source: Literal["lookup", "model"]
    expected: float  # its chance before anything is known, which also tells kinds apart


@dataclass(slots=True)
class _Tally:
    hits: float = 0.0
    tries: float = 0.0


class Odds:
    """A sequence's odds start from those of the whole pipeline, which are its `parent`."""

    def __init__(self, parent: "Odds | None" = None) -> None:
        self._parent = parent
        self._tallies: dict[Kind, _Tally] = {}

    def chance(self, kind: Kind) -> float:
        prior = self._parent.chance(kind) if self._parent else kind.expected
        if (tally := self._tallies.get(kind)) is None:
            return prior
        return (tally.hits + _PRIOR_WEIGHT * prior) / (tally.tries + _PRIOR_WEIGHT)

    def record(self, kind: Kind, hit: bool) -> None:
        self._change(kind, _MEMORY, hit, 1)
        if self._parent:
            self._parent.record(kind, hit)

    def fade(self, kind: Kind, memory: float) -> None:
        """Forgets a little, so that a kind which is no longer tried gets another chance some time."""
        self._change(kind, memory, 0, 0)
        if self._parent:
            self._parent.fade(kind, memory)

    def _change(self, kind: Kind, memory: float, hits: int, tries: int) -> None:
        tally = self._tallies.setdefault(kind, _Tally())
        tally.hits, tally.tries = tally.hits * memory + hits, tally.tries * memory + tries
