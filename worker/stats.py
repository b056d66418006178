"""Samples the worker's load and memory on its own thread, so the step loop only reads a clock around its waits."""

import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

import psutil
from msgspec.structs import astuple

from ..comm.messages import Counters, StageLoad, WorkerStats
from ..pipeline.backends.base import Platform
from ..pipeline.scheduler.scheduler import Scheduler

_SAMPLE_SECONDS = 1.0
_BUSY_SAMPLES = 3


class BusyClock:
    """Runs while the engine thread or its device works. Any thread may read it, even in the middle of a long step."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (0.0, None)  # seconds so far, and since when it has been running
        self._samples = deque([(time.monotonic(), 0.0)], maxlen=_BUSY_SAMPLES)  # the time, and the reading then

    def start(self, now: float) -> None:
        self._state = (self._state[0], now)

    def stop(self, now: float) -> None:
        self._state = (self.read(now), None)

    def read(self, now: float) -> float:
        seconds, since = self._state
        return seconds if since is None else seconds + now - since

    def sample(self, now: float) -> tuple[float, float]:
        """The busy share over the last few samples, and the busy seconds in all."""
        worked, (then, before) = self.read(now), self._samples[0]
        self._samples.append((now, worked))
        return min(1.0, max(0.0, worked - before) / max(now - then, _SAMPLE_SECONDS)), worked


class _Serving(NamedTuple):
    epoch: int
    model: str
    scheduler: Scheduler | None
    clock: BusyClock

    def load(self, now: float) -> StageLoad:
        kv_use = self.scheduler.cache.usage if self.scheduler else None
        return StageLoad(self.epoch, *self.clock.sample(now), kv_use)


class StatsMonitor:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._lock = threading.Lock()
        self._earlier: dict[str, Counters] = {}  # by model, over the epochs that have ended
        self._serving: _Serving | None = None

    @contextmanager
    def serving(self, epoch: int, model: str, scheduler: Scheduler | None) -> Iterator[BusyClock]:
        self._serving = _Serving(epoch, model, scheduler, clock := BusyClock())
        try:
            yield clock
        finally:
            with self._lock:
                self._earlier, self._serving = self._counters(), None

    def run(self, tell: Callable[[WorkerStats], None]) -> NoReturn:
        while True:
            time.sleep(_SAMPLE_SECONDS)
            with suppress(psutil.Error, OSError):  # an unreadable /proc is no reason to stop serving
                tell(self.sample(time.monotonic()))

    def sample(self, now: float) -> WorkerStats:
        used, limit = self._platform.memory_use()
        with self._lock:
            load = self._serving.load(now) if self._serving else None
            return WorkerStats(memory_used=used, memory_limit=limit, counters=self._counters(), load=load)

    def _counters(self) -> dict[str, Counters]:
        if self._serving is None or (own := self._serving.scheduler) is None:
            return self._earlier
        latest = (own.num_prompt_tokens, own.num_cached_tokens, own.num_drafts, own.num_accepted_drafts)
        earlier = self._earlier.get(self._serving.model, Counters())
        return self._earlier | {self._serving.model: Counters(*map(operator.add, astuple(earlier), latest))}
