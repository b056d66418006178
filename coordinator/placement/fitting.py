"""Goes through the rings that can hold the model, whatever their speed."""

from collections.abc import Hashable, Iterator, Sequence

from .candidate import Candidate, Ring
from .costs import Network

_PATIENCE = 100_000  # candidates looked at. With broken links the question is a Hamiltonian cycle, so there is a limit.


class Fitting:
    """A depth-first search. It settles the two ends first, since they hold more than layers."""

    def __init__(self, candidates: Sequence[Candidate], network: Network, stages: int | None) -> None:
        self._roomiest = sorted(candidates, key=lambda each: (-each.most_between, -each.node.profile.memory))
        self._network = network
        self._stages = stages
        self._count = candidates[0].num_layers
        self._patience = _PATIENCE
        self._dead_ends: set[Hashable] = set()

    def rings(self) -> Iterator[Ring]:
        if self._stages in (None, 1):
            yield from ((each,) for each in self._roomiest if each.finishes(0))
        if self._stages == 1 or (self._stages or 0) > self._count:
            return
        # Those that lose the least room to the head or the embedding come first.
        lasts = sorted((each for each in self._roomiest if each.most_last), key=lambda c: c.most_between - c.most_last)
        firsts = [each for each in self._roomiest if each.most_first]
        firsts.sort(key=lambda each: each.most_between - each.most_first)
        pairs = ((first, last) for last in lasts for first in firsts if first.index != last.index)
        if self._stages:  # then room itself counts, and not only what is lost of it
            lasts.sort(key=lambda each: -each.most_last)
            firsts.sort(key=lambda each: -each.most_first)
        for first, last in pairs:
            self._patience -= 1
            if self._patience < 0:
                return
            if self._joined(last, first):
                yield from self._extend((first,), first.onward(1), last)

    def _extend(self, start: Ring, ends: int, last: Candidate) -> Iterator[Ring]:
        """`ends` are all the layers at which `start` can stop, as bits."""
        wanted = self._stages - len(start) - 1 if self._stages else None
        if not wanted and ends & last.finishing_bits and self._joined(start[-1], last):
            yield (*start, last)
        used = frozenset(member.index for member in (*start, last))
        state = (used, ends, start[-1].index, last)
        if wanted == 0 or state in self._dead_ends:
            return
        others = [each for each in self._roomiest if each.most_between and each.index not in used]
        self._patience -= len(others)
        if ends.bit_length() - 1 + sum(each.most_between for each in others[:wanted]) + last.most_last < self._count:
            return
        found = False
        for member in others:
            if self._patience < 0:
                return
            self._patience -= 1 + ends.bit_count() // 4
            further = member.onward(ends)
            # Some way must leave a layer for each member that is still to come.
            if further % (2 << (self._count - (wanted or 1))) and self._joined(start[-1], member):
                for ring in self._extend((*start, member), further, last):
                    found = True
                    yield ring
        if not found:
            self._dead_ends.add(state)

    def _joined(self, one: Candidate, other: Candidate) -> bool:
        return self._network.joins(one.node.id, other.node.id)
