"""The clocks of a profile run.

A GPU has its own. A CPU may be throttled, or busy for a moment with a neighbour's start-up, and the timing tells the
two apart.
"""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from .backends.base import Platform
from .cgroups import throttled_periods

Key = TypeVar("Key")
Work = Callable[[], object]

_SHORTEST = 1e-6  # seconds, for work that a clock is too coarse to see
_DEVICE_PASSES = 3  # the first may find the GPU at its idle clock speed

_WINDOW_SECONDS = 0.5
_WINDOW_RUNS = 20  # are enough for very short work
_WINDOWS = 3  # together, several periods of anything that throttles a process
_UNDISTURBED = 0.85  # the share of a window in which the thread must have run
_CROWDED = 0.45  # a neighbour or two leave it more than this. Less is a quota, or a machine that is full.


class Timing(NamedTuple):
    device: float  # seconds
    host: float  # that the host takes to queue it. On a CPU they are the same


def time_in_turns(works: Mapping[Key, Work], platform: Platform) -> tuple[dict[Key, Timing], float]:
    """Each one's time, and the share of it in which the thread ran.

    They take turns, so each finds the others' weights in the processor's cache, and a disturbance falls on them all.
    """
    # A thread that sleeps while it waits for a GPU or for shards must not be taken for a throttled one.
    sleeps = platform.is_async or platform.num_shards > 1
    laps = {key: _Laps(work, sleeps) for key, work in works.items()}
    if platform.is_async:
        passes = [platform.device_seconds(list(laps.values())) for _ in range(_DEVICE_PASSES)]
        best = (max(_SHORTEST, min(each)) for each in zip(*passes, strict=True))
        return {key: Timing(seconds, lap.best) for (key, lap), seconds in zip(laps.items(), best, strict=True)}, 1.0

    def run_all() -> None:
        for lap in laps.values():
            lap()

    # Throttling shows only over a long time, so the whole is timed, and is divided by the best laps.
    speed = Speed(time_work(run_all).seconds, 1.0) if sleeps else time_on_threads(run_all)
    scale = max(_SHORTEST, speed.seconds) / sum(lap.best for lap in laps.values())
    return {key: Timing(lap.best * scale, lap.best * scale) for key, lap in laps.items()}, speed.share


class _Laps:
    """Runs the work, and keeps its best time on the host."""

    def __init__(self, work: Work, sleeps: bool) -> None:
        self.best = math.inf
        self._work, self._sleeps = work, sleeps

    def __call__(self) -> None:
        wall, running = time.perf_counter(), time.thread_time()
        self._work()
        wall, running = time.perf_counter() - wall, time.thread_time() - running
        # In some sandboxes a thread's clock moves only every 10 ms.
        self.best = min(self.best, max(_SHORTEST, wall if self._sleeps else running or wall))


class Speed(NamedTuple):
    seconds: float  # for one run
    share: float  # of those, in which the thread ran


class _Clocks(NamedTuple):
    wall: float
    running: float
    queued: float  # ready to run, with no core

    def since(self, start: "_Clocks") -> "_Clocks":
        return _Clocks(self.wall - start.wall, self.running - start.running, self.queued - start.queued)


def time_on_threads(work: Callable[[], None]) -> Speed:
    """For work that torch's threads share. Beside a neighbour they wait for each other, which looks like throttling."""
    threads, before = torch.get_num_threads(), throttled_periods()
    together = time_work(work)
    if threads == 1 or together.share > _UNDISTURBED or throttled_periods() > before:
        return together
    torch.set_num_threads(1)
    try:
        alone = time_work(work)
    finally:
        torch.set_num_threads(threads)
    running = max(together.seconds * together.share, alone.seconds * alone.share / threads)
    return Speed(running / alone.share, alone.share)


def time_work(work: Callable[[], None]) -> Speed:
    """By the wall clock, so that throttling counts, less any time queued behind a neighbour or two."""
    work()  # compiles
    beginning, all_runs = _read_clocks(), 0
    for _ in range(_WINDOWS):
        start, runs, elapsed = _read_clocks(), 0, 0.0
        while elapsed < _WINDOW_SECONDS and (runs < _WINDOW_RUNS or elapsed > _WINDOW_SECONDS / 5):
            work()
            runs, elapsed = runs + 1, time.perf_counter() - start.wall
        spent = _read_clocks().since(start)
        if spent.running > _UNDISTURBED * spent.wall:
            return Speed(spent.wall / runs, 1.0)
        all_runs += runs
    spent = _read_clocks().since(beginning)
    transient = spent.running > _CROWDED * (spent.running + spent.queued)
    counted = max(spent.running, spent.wall - transient * spent.queued)
    return Speed(counted / all_runs, spent.running / counted or 1.0)


def _read_clocks() -> _Clocks:
    try:
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:  # only Linux has it
        queued = 0.0
    return _Clocks(time.perf_counter(), time.thread_time(), queued)
