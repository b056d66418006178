"""How many cores this machine lets its workers share."""

import os
import sys


def usable_cores() -> int:
    """Slurm, `taskset` and a container's cpuset may leave only a few of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
