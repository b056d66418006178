"""How often each kind of guess has held lately."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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
