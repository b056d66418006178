"""Takes the worker's vitals from a thread of its own, so that the step loop only reads the clock around its waits."""

import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

import psutil
import torch
from msgspec.structs import astuple

from ..comm.messages import Counters, StageLoad, WorkerStats
from ..pipeline.scheduler.scheduler import Scheduler
from . import machine

_SAMPLE_SECONDS = 1.0
_BUSY_SAMPLES = 3


class BusyClock:
    """Runs while the engine thread works. Any thread may read it, even in the middle of a long step."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = (0.0, None)  # seconds so far, and since when it has been running

    def start(self, now: float) -> None:
        self._state = (self._state[0], now)

    def stop(self, now: float) -> None:
        self._state = (self.read(now), None)

    def read(self, now: float) -> float:
        seconds, since = self._state
        return seconds if since is None else seconds + now - since


@dataclass(frozen=True)
class _Serving:
    epoch: int
    model: str
    scheduler: Scheduler | None
    clock: BusyClock
    marks: deque[tuple[float, float]]  # the time and the clock's reading, at the last few samples

    def load(self, now: float) -> StageLoad:
        worked, (then, before) = self.clock.read(now), self.marks[0]
        self.marks.append((now, worked))
        busy = min(1.0, max(0.0, worked - before) / max(now - then, _SAMPLE_SECONDS))
        pool = self.scheduler.pool if self.scheduler else None
        return StageLoad(self.epoch, busy, worked, max(0.0, 1 - pool.available / pool.count) if pool else None)


class Sampler:
    def __init__(self, device: torch.device, sharded: bool) -> None:
        self._device = device
        self._sharded = sharded
        self._lock = threading.Lock()
        self._earlier: dict[str, Counters] = {}  # in the epochs that have ended
        self._serving: _Serving | None = None

    @contextmanager
    def watching(self, epoch: int, model: str, scheduler: Scheduler | None) -> Iterator[BusyClock]:
        clock = BusyClock()
        marks = deque([(time.monotonic(), 0.0)], maxlen=_BUSY_SAMPLES)
        self._serving = _Serving(epoch, model, scheduler, clock, marks)
        try:
            yield clock
        finally:
            with self._lock:
                self._earlier, self._serving = self._counts(), None

    def run(self, tell: Callable[[WorkerStats], None]) -> NoReturn:
        while True:
            time.sleep(_SAMPLE_SECONDS)
            with suppress(psutil.Error, OSError):  # an unreadable /proc is no reason to stop serving
                tell(self.sample(time.monotonic()))

    def sample(self, now: float) -> WorkerStats:
        used, limit = self._memory()
        with self._lock:
            load = self._serving.load(now) if self._serving else None
            return WorkerStats(memory_used=used, memory_limit=limit, counters=self._counts(), load=load)

    def _counts(self) -> dict[str, Counters]:
        if self._serving is None or (own := self._serving.scheduler) is None:
            return self._earlier
        latest = (own.prompt_tokens, own.cached_tokens, own.drafts_made, own.drafts_accepted)
        earlier = self._earlier.get(self._serving.model, Counters())
        return self._earlier | {self._serving.model: Counters(*map(operator.add, astuple(earlier), latest))}

    def _memory(self) -> tuple[int, int]:
        device = self._device
        if device.type == "cuda":  # these ask PyTorch's own records: a call to the driver could spoil a graph's capture
            return torch.cuda.memory_reserved(device), torch.cuda.get_device_properties(device).total_memory
        process = psutil.Process()
        used = process.memory_info().rss
        for helper in process.children(recursive=True) if self._sharded else ():
            with suppress(psutil.Error):  # it has just ended
                used += helper.memory_info().rss
        return used, used + machine.free_memory(device)
