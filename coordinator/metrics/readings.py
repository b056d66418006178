"""What workers' vitals and reports say of each stage and pipeline."""

import operator
import re
from weakref import WeakKeyDictionary

from msgspec.structs import astuple

from ...comm.messages import Counters, StageLoad, WorkerStats
from ..cluster.worker import Worker
from .metrics import Metrics

_AT_WORK = 0.2  # a busy share. Below it, a job's first or last moments would decide which stage looks slowest.
_AMOUNT = r"(\d[\d,]*(?:\.\d+)?) (?:bytes?|([kMGT])B)"


class Readings:
    """Each worker's latest vitals, which go when it does."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._latest: WeakKeyDictionary[Worker, WorkerStats | None] = WeakKeyDictionary()

    def hear(self, worker: Worker, stats: WorkerStats | None) -> None:
        """A worker's first poll only sets the mark: what it had counted by then was told before it joined again."""
        before, after = _counts(self._latest.setdefault(worker, stats)), _counts(stats)
        if after != before:
            gains = {model: _gain(before.get(model), after.get(model)) for model in before | after}
            if any(min(astuple(gain)) < 0 for gain in gains.values()):
                return  # a poll that was overtaken
            for model, gain in gains.items():
                self._metrics.note_counts(model, gain)
        self._latest[worker] = stats

    def stats(self, worker: Worker) -> WorkerStats | None:
        return self._latest.get(worker)

    def load(self, worker: Worker) -> StageLoad | None:
        """None until it serves in its present place."""
        stats, place = self.stats(worker), worker.place
        return stats.load if stats and stats.load and place and stats.load.epoch == place.epoch else None

    def slowest(self, ranks: list[Worker]) -> int | None:
        """Every stage takes the same steps, so the slowest is the busiest: lately or, at rest, over the epoch."""
        loads = [load for worker in ranks if (load := self.load(worker))]
        if len(ranks) == 1 or len(loads) < len(ranks):
            return None
        at_work = any(load.busy >= _AT_WORK for load in loads)
        times = [load.busy if at_work else load.worked for load in loads]
        return times.index(max(times)) if any(times) else None


def link_delay(worker: Worker) -> float | None:
    """One way to the next rank, as probed when they met. Either end's probe will do."""
    place = worker.place
    if place is None or (peer := worker.peers.get(place.members[(place.rank + 1) % place.world_size].id)) is None:
        return None
    probes = worker.delays.get(peer.info.id), peer.delays.get(worker.info.id)
    return min((delay for delay in probes if delay is not None), default=None)


def progress(state: str, detail: str) -> float | None:
    """The share of a download or a load that is done, from the words in which its worker tells of it."""
    if state == "loading" and (found := re.match(r"layer (\d{1,9}) of (\d{1,9})", detail)):
        done, total = int(found[1]) - 1.0, float(found[2])
    elif state == "downloading" and (found := re.match(f"{_AMOUNT} of {_AMOUNT}", detail)):
        done, total = _bytes(found[1], found[2]), _bytes(found[3], found[4])
    else:
        return None
    return round(done / total, 3) if 0 <= done <= total > 0 else None


def _bytes(number: str, prefix: str | None) -> float:
    return float(number.replace(",", "")) * 1e3 ** " kMGT".index(prefix or " ")


def _counts(stats: WorkerStats | None) -> dict[str, Counters]:
    return stats.counters if stats else {}


def _gain(before: Counters | None, after: Counters | None) -> Counters:
    return Counters(*map(operator.sub, astuple(after or Counters()), astuple(before or Counters())))
