"""What a proposer's pass costs on an idle machine, which is its latency until real passes have been timed."""

import time
from collections.abc import Callable, Iterable

from ..scheduler.microbatch import LatencyModel

_NUM_TRIALS = 3

Trials = dict[int, float]  # the seconds of a pass, by its number of rows


def time_trials(run_pass: Callable[[int], object], sizes: Iterable[int]) -> Trials:
    def seconds(num_rows: int) -> float:
        started = time.perf_counter()
        run_pass(num_rows)
        return time.perf_counter() - started

    return {size: min(seconds(size) for _ in range(_NUM_TRIALS)) for size in sizes}


def initial_latency(trials: Trials) -> LatencyModel:
    latency = LatencyModel()
    for num_rows, seconds in [*trials.items()] * _NUM_TRIALS:
        latency.add(num_rows, seconds)
    return latency
