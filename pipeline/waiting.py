"""The order in which rank 0 starts the sequences that it holds."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator

from .sequence import Sequence

_BULK_EVERY = 4  # batch work gets one start in so many, when others are waiting too


class Waiting:
    """Preempted sequences go first, then interactive ones, then batch work. Within a lane, jobs take turns."""

    def __init__(self) -> None:
        self._preempted: deque[Sequence] = deque()
        self._lanes: dict[bool, OrderedDict[str, deque[Sequence]]] = {False: OrderedDict(), True: OrderedDict()}
        self._since_bulk = 0

    def __iter__(self) -> Iterator[Sequence]:
        """The first is the next to start."""
        bulk_first = self._since_bulk >= _BULK_EVERY - 1
        queues = itertools.chain(self._lanes[bulk_first].values(), self._lanes[not bulk_first].values())
        return itertools.chain(self._preempted, itertools.chain.from_iterable(queues))

    def add(self, sequence: Sequence) -> None:
        self._lanes[sequence.bulk].setdefault(sequence.job, deque()).append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        self._preempted.appendleft(sequence)

    def start(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._since_bulk = 0 if sequence.bulk else self._since_bulk + 1

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._preempted:
            self._preempted.remove(sequence)
            return
        lane = self._lanes[sequence.bulk]
        queue = lane.pop(sequence.job)
        queue.remove(sequence)
        if queue:
            lane[sequence.job] = queue  # now last in turn

    def of(self, job: str) -> list[Sequence]:
        queued = (sequence for lane in self._lanes.values() for sequence in lane.get(job, ()))
        return [*(sequence for sequence in self._preempted if sequence.job == job), *queued]
