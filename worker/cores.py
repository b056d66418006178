"""How many compute threads a worker uses: its share of the cores and CPU quotas that it shares with other stages."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..comm.messages import Cpus, Member
from ..pipeline import cgroups


def own_cpus() -> Cpus:
    return Cpus(_kernel_id(), tuple(cgroups.allowed_cores()), tuple(cgroups.cpu_quotas().items()))


def count_threads(torch_default: int, others: Sequence[Member] = ()) -> int:
    """`others` compute at the same time. One that is bound to other cores, or has its own quota, takes nothing."""
    own = own_cpus()
    sharers = [own, *(each.cpus for each in others if each.cpus and each.cpus.kernel == own.kernel)]
    num_on_core = Counter(core for each in sharers for core in each.cores)
    num_in_cgroup = Counter(cgroup for each in sharers for cgroup, _ in each.quotas)
    cores = sum(1 / num_on_core[core] for core in own.cores)
    # torch's default is a thread for each physical core. OMP_NUM_THREADS replaces it, and is for one process already.
    if not os.environ.get("OMP_NUM_THREADS"):
        cores *= min(1, torch_default / len(own.cores))
    share = min(torch_default, cores, *(quota / num_in_cgroup[cgroup] for cgroup, quota in own.quotas))
    return max(1, int(round(share, 6)))  # thirds do not add up exactly


def _kernel_id() -> str:
    """Identifies the machine. Its containers differ in name and address, while machines behind one NAT share one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # only Linux has it
        return socket.gethostname()
