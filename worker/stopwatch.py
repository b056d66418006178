"""Times a stage's work with no wait for its device beyond the one that a step has anyway."""

import time
from collections import deque

import torch

from ..comm.frames import StepLatency
from ..pipeline.scheduler.microbatch import LatencyModel


class Stopwatch:
    """A GPU works behind the host's back, so its times are marked in its queue and read once it has passed them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._meter = LatencyModel()
        self._started = 0.0
        self._mark: torch.cuda.Event | None = None
        self._unread: deque[tuple[int, torch.cuda.Event, torch.cuda.Event]] = deque()

    @property
    def cost(self) -> StepLatency:
        while self._unread and self._unread[0][2].query():
            rows, start, end = self._unread.popleft()
            self._meter.add(rows, start.elapsed_time(end) / 1000)
        return self._meter.cost

    def start(self) -> None:
        self._started = time.perf_counter()
        if self._device.type == "cuda":
            self._mark = self._marked()

    def stop(self, rows: int) -> None:
        if self._mark is None:
            self._meter.add(rows, time.perf_counter() - self._started)
        else:
            self._unread.append((rows, self._mark, self._marked()))

    def wait(self) -> None:
        """Until the device has done all the work that was timed."""
        if self._unread:
            self._unread[-1][2].synchronize()

    def _marked(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
