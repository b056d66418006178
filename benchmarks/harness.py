"""What the benchmarks share: a Towline to measure, and the way results are printed."""

import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from tests.support.cluster import Cluster


@contextmanager
def towline(model: str, stages: int, threads: int, *flags: object) -> Iterator[Cluster]:
    """Without speculation, which is off in the peers too."""
    with tempfile.TemporaryDirectory() as state, Cluster(state, benchmark=True) as cluster:
        yield cluster.start(model, stages, "--threads", threads, "--speculation", "off", *flags)


def peak_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def proportional_bytes(pids: Iterable[int]) -> int:
    """The proportional set size that these processes and their children would have if nothing else ran.

    The kernel's own figure would share a library or a mapped model with the other systems that are up.
    """
    parents = [psutil.Process(pid) for pid in pids]
    total, files = 0, dict[str, int]()
    for process in {each for parent in parents for each in (parent, *parent.children(recursive=True))}:
        with suppress(psutil.NoSuchProcess):
            for mapping in process.memory_maps():
                if Path(mapping.path).is_file() and not mapping.path.startswith("/dev/"):
                    total += mapping.anonymous
                    files[mapping.path] = max(files.get(mapping.path, 0), mapping.rss - mapping.anonymous)
                else:
                    total += mapping.pss
    return total + sum(files.values())


def use_two_cores() -> None:
    """Children inherit this, so on a larger host the coordinator and the load still get no cores of their own."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def wait_until_idle() -> None:
    """Until this process's servers use under a tenth of a core. Some spin for a while after their last request."""

    def cpu_seconds() -> float:
        total = 0.0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += sum(child.cpu_times()[:2])
        return total

    for _ in range(60):
        before = cpu_seconds()
        time.sleep(0.5)
        if (cores := (cpu_seconds() - before) / 0.5) < 0.1:
            return
    print(f"Idle servers still use {cores:.0%} of a core, which slows the next run.", flush=True)


def print_machine() -> None:
    processor = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).split(": ")[1]
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"{len(os.sched_getaffinity(0))} cores of {processor}, {vectors}, torch {torch.__version__}")


def print_goal(
    what: str,
    value: float,
    unit: str,
    *,
    least: float | None = None,
    most: float | None = None,
    at_most: float | None = None,
) -> bool:
    """Returns whether it is met."""
    if least is not None:
        goal, met = f"at least {least:g}", value >= least
    elif most is not None:
        goal, met = f"under {most:g}", value < most
    else:
        goal, met = f"at most {at_most:g}", value <= at_most
    print(f"{what}: {value:.2f}{unit} (goal: {goal}{unit}, {'met' if met else 'MISSED'})", flush=True)
    return met


def print_runs(what: str, runs: list[float], unit: str) -> float:
    """Returns the median."""
    middle = statistics.median(runs)
    print(f"{what}: {middle:.2f} {unit} (runs: {', '.join(f'{run:.2f}' for run in runs)})", flush=True)
    return middle


def in_turns(
    rates: Mapping[str, Callable[[int], float]], runs: int, unit: str, *, rotate: bool = False
) -> dict[str, list[float]]:
    """Taking turns spreads the host's drift over all. With `rotate`, each round starts with another."""
    names, found = list(rates), {name: [] for name in rates}
    for run in range(runs):
        first = run % len(names) if rotate else 0
        for name in names[first:] + names[:first]:
            found[name].append(rates[name](run))
    for name in names:
        print_runs(name, found[name], unit)
    return found
