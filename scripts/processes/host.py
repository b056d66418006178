"""What this machine has for workers: the engine's packages, and cores to share."""

import os
import sys
from importlib.util import find_spec

from ..console import CommandError


def require_engine() -> None:
    if not all(map(find_spec, ("torch", "transformers", "zmq", "netifaces"))):
        raise CommandError("This needs the engine's packages. In Towline's folder, run: pip install \".[worker]\"")


def usable_cores() -> int:
    """Slurm, `taskset` and a container's cpuset may leave only a few of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
