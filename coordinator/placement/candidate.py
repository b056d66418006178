"""A node as the search sees it: which ranges it can take, answered quickly."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from itertools import accumulate

from ...comm.messages import Layers
from .costs import Speed
from .records import Node


class Candidate:
    """With `fixed` it takes that range or none. A node that may keep what it holds stands twice, once each way."""

    def __init__(self, node: Node, index: int, speed: Speed, fixed: Layers | None) -> None:
        profile = node.profile
        self.node, self.index, self.speed, self.fixed = node, index, speed, fixed
        self.num_layers = count = len(profile.layer_bytes)
        cache = profile.least_tokens * profile.token_bytes
        self._sums = sums = [0, *accumulate(size + cache for size in profile.layer_bytes)]
        self._alone = profile.needs((0, count)) <= profile.memory
        head = profile.head_bytes + profile.least_tokens * profile.score_bytes
        self._tail = min(count, max(1, bisect_left(sums, sums[-1] + head - profile.memory)))
        # Layers that it takes at least, and at most: as the first stage, as a middle one, and as the last.
        self.least = fixed[1] - fixed[0] if fixed else 1
        if fixed:
            first, last = fixed[0] == 0, fixed[1] == count
            self.most_first = self.least * (first and not last)
            self.most_between = self.least * (not first and not last)
            self.most_last = self.least * (last and not first)
        else:
            smallest_first = accumulate(size + cache for size in sorted(profile.layer_bytes[1:-1]))
            self.most_first = len(self.ends(0))
            self.most_between = bisect_right(list(smallest_first), profile.memory)
            self.most_last = count - self._tail
        self.likeness = (*speed, self.least, self.most_first, self.most_between, self.most_last, self.finishes(0))
        # A user's pin outweighs any number of layers that merely need no loading.
        self.claim = (self.least * (count + 1) if node.pinned else self.least) if fixed else 0

    def ends(self, first: int) -> range:
        """Where a stage that starts at `first` can end, short of the model's end."""
        if self.fixed:
            start, end = self.fixed
            return range(end, end + (start == first and end < self.num_layers))
        profile = self.node.profile
        room = profile.memory - (first == 0) * profile.embedding_bytes
        return range(first + 1, min(self.num_layers, bisect_right(self._sums, self._sums[first] + room)))

    def onward(self, firsts: int) -> int:
        """`ends` for many starts at once. Both are sets of layers, as bits."""
        ends = 0
        for first in range((firsts & -firsts).bit_length() - 1, firsts.bit_length()):
            if firsts >> first & 1:
                ends |= self._end_bits[first]
        return ends

    @cached_property
    def _end_bits(self) -> list[int]:
        return [((1 << len(ends)) - 1) << ends.start for ends in map(self.ends, range(self.num_layers))]

    @cached_property
    def finishing_bits(self) -> int:
        return sum(self.finishes(first) << first for first in range(self.num_layers))

    def finishes(self, first: int) -> bool:
        """Whether it can be the last stage, from `first` on."""
        if self.fixed:
            return self.fixed == (first, self.num_layers)
        return first >= self._tail if first else self._alone

    def takes(self, layers: Layers) -> bool:
        return self.finishes(layers[0]) if layers[1] == self.num_layers else layers[1] in self.ends(layers[0])


Ring = tuple[Candidate, ...]  # in rank order


def can_hold(node: Node, layers: Layers) -> bool:
    profile = node.profile
    return 0 <= layers[0] < layers[1] <= len(profile.layer_bytes) and profile.needs(layers) <= profile.memory
