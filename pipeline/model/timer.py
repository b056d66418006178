"""Times work on a machine that may be throttled, or busy for a moment with a neighbour's start-up."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from ..cgroups import throttled_periods

_WINDOW_SECONDS = 0.5
_WINDOW_RUNS = 100  # are enough for very short work
_WINDOWS = 3  # together, several periods of anything that throttles a process
_UNDISTURBED = 0.85  # the share of a window in which the thread must have run
_CROWDED = 0.45  # a neighbour or two leave it more than this. Less is a quota, or a machine that is full.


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
    """By the wall clock, so that a throttled process is seen to be slow, but for some waiting behind neighbours."""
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
    passing = spent.running > _CROWDED * (spent.running + spent.queued)
    counted = max(spent.running, spent.wall - passing * spent.queued)
    return Speed(counted / all_runs, spent.running / counted or 1.0)


def _read_clocks() -> _Clocks:
    try:
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:  # only Linux has it
        queued = 0.0
    return _Clocks(time.perf_counter(), time.thread_time(), queued)
