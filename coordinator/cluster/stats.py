"""Per-worker statistics for `/cluster` and `/metrics`: memory, busy share, link delay and loading progress."""

import operator
import re
from weakref import WeakKeyDictionary

from msgspec.structs import astuple

from ...comm.messages import Counters, StageLoad, WorkerStats, without_keys
from ..metrics import Metrics
from .membership import Worker

_MIN_BUSY = 0.2  # below this busy share, a job's first or last moments would decide which stage looks slowest
_AMOUNT = r"(\d[\d,]*(?:\.\d+)?) (?:bytes?|([kMGT])B)"


class StatsTracker:
    """Each worker's latest `WorkerStats`, which are dropped with the worker."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._latest: WeakKeyDictionary[Worker, WorkerStats | None] = WeakKeyDictionary()

    def update(self, worker: Worker, stats: WorkerStats | None) -> None:
        """A worker's first poll only sets the baseline: its counts until then were reported before it rejoined."""
        before, after = (each.counters if each else {} for each in (self._latest.setdefault(worker, stats), stats))
        if after != before:
            gains = {model: _gain(before.get(model), after.get(model)) for model in before | after}
            if any(min(astuple(gain)) < 0 for gain in gains.values()):
                return  # an older poll that arrived late
            for model, gain in gains.items():
                self._metrics.note_counts(without_keys(model), gain)
        self._latest[worker] = stats

    def stats(self, worker: Worker) -> WorkerStats | None:
        return self._latest.get(worker)

    def load(self, worker: Worker) -> StageLoad | None:
        """None until the worker serves its current assignment."""
        stats, assignment = self.stats(worker), worker.assignment
        return stats.load if stats and stats.load and assignment and stats.load.epoch == assignment.epoch else None

    def slowest(self, ranks: list[Worker]) -> int | None:
        """Every stage runs the same steps, so the slowest is the busiest: lately or, when idle, over the epoch."""
        loads = [load for worker in ranks if (load := self.load(worker))]
        if len(ranks) == 1 or len(loads) < len(ranks):
            return None
        at_work = any(load.busy >= _MIN_BUSY for load in loads)
        times = [load.busy if at_work else load.worked for load in loads]
        return times.index(max(times)) if any(times) else None


def link_delay(worker: Worker) -> float | None:
    """The one-way delay to the next rank, as either end probed it, or as both probed their relay."""
    assignment = worker.assignment
    if (
        assignment is None
        or (peer := worker.peers.get(assignment.members[(assignment.rank + 1) % assignment.world_size].id)) is None
    ):
        return None
    if edge := assignment.relayed.get(assignment.rank):
        legs = [link.delay for end in (worker, peer) for link in end.report.relay_links if link.peer == edge.relay.id]
        return sum(filter(None, legs)) if len(legs) == 2 and None not in legs else None
    probes = worker.delays.get(peer.info.id), peer.delays.get(worker.info.id)
    return min((delay for delay in probes if delay is not None), default=None)


def progress(state: str, detail: str) -> float | None:
    """The fraction of a download or a load that is done, parsed from the worker's status text."""
    if state == "loading" and (found := re.match(r"layer (\d{1,9}) of (\d{1,9})", detail)):
        done, total = int(found[1]) - 1.0, float(found[2])
    elif state == "downloading" and (found := re.match(f"{_AMOUNT} of {_AMOUNT}", detail)):
        done, total = _bytes(found[1], found[2]), _bytes(found[3], found[4])
    else:
        return None
    return round(done / total, 3) if 0 <= done <= total > 0 else None


def _bytes(number: str, prefix: str | None) -> float:
    return float(number.replace(",", "")) * 1e3 ** " kMGT".index(prefix or " ")


def _gain(before: Counters | None, after: Counters | None) -> Counters:
    return Counters(*map(operator.sub, astuple(after or Counters()), astuple(before or Counters())))
