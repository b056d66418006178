"""The memory and CPU limits that Slurm, systemd, Docker and Kubernetes put on this process, in cgroups v2 and v1.

A limit on any ancestor of the process's cgroup holds too. This imports no engine, since launchers use it.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # past `high`, a process all but stops
# What the kernel drops before it enforces a limit. tmpfs is not among them.
_RECLAIMABLE_V2 = ("active_file", "inactive_file", "slab_reclaimable")
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")
_NO_LIMIT = 1 << 62  # v1 writes a number above this for none


def memory_headroom() -> int | None:
    """The bytes that this process can still take under its tightest limit. None if it has no limit."""
    return min((free for group in _groups("memory") if (free := _headroom(group)) is not None), default=None)


def allowed_cores() -> list[int]:
    """The kernel keeps a process's affinity within its cpuset, so this covers that and `taskset`."""
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def cpu_quotas() -> dict[int, float]:
    """In cores, for each cgroup that has one. The key is its inode, which unlike its path is the same in containers."""
    quotas = {}
    for group in _groups("cpu"):
        words = (_read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us")).split()
        with suppress(OSError, ValueError, ZeroDivisionError):  # "max", or no such file
            quota, period = map(int, [*words, *_read(group / "cpu.cfs_period_us").split()])
            if quota > 0:
                quotas[group.stat().st_ino] = quota / period
    return quotas


def usable_cores() -> int:
    """A quota is rounded down: threads that wait for each other all stall while one of them is throttled."""
    return max(1, int(min([len(allowed_cores()), *cpu_quotas().values()])))


def throttled_periods() -> int:
    """How often this process's cgroups have used up a CPU quota."""
    return sum(_counters(group / "cpu.stat").get("nr_throttled", 0) for group in _groups("cpu"))


def _headroom(group: Path) -> int | None:
    stat = _counters(group / "memory.stat")
    reclaimable: tuple[str, ...]
    if "hierarchical_memory_limit" in stat:  # v1, where this includes the ancestors that a container cannot see
        limits, reclaimable = [stat["hierarchical_memory_limit"]], _RECLAIMABLE_V1
    else:
        limits, reclaimable = [], _RECLAIMABLE_V2
    limit = min([_NO_LIMIT, *limits, *_numbers(group, *_MEMORY_LIMITS)])
    if limit == _NO_LIMIT:
        return None
    charged = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
    # The two files are read at different moments, so the difference alone can come out too small.
    used = max(charged - sum(stat.get(name, 0) for name in reclaimable), stat.get("anon", stat.get("total_rss", 0)))
    return max(0, limit - used)


def _groups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of each ancestor that is mounted here."""
    paths: dict[str, PurePosixPath] = {}  # by v1 controller, and by "" for v2
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    version_1 = controller in paths  # on a hybrid system a controller is in one version only
    if (own := paths.get(controller if version_1 else "")) is None:
        return []
    mounts = _mounts("cgroup", controller) if version_1 else _mounts("cgroup2", None)
    # A container may be given only its own part of the tree, or only its own cgroup under another name.
    root = min((root for root in mounts if own.is_relative_to(root)), key=lambda root: len(root.parts), default=None)
    if root is None or ".." in (inside := own.relative_to(root)).parts:
        return []
    groups = [mounts[root] / inside]
    for parent in (mounts[root] / each for each in inside.parents):
        if _numbers(parent, "memory.use_hierarchy") == [0]:  # in old v1, such a parent does not limit its children
            break
        groups.append(parent)
    return groups


def _mounts(filesystem: str, controller: str | None) -> dict[PurePosixPath, Path]:
    """Mount points, by the cgroup that is mounted at each."""
    roots = {}
    for line in _read(_PROCESS / "mountinfo").split("\n"):
        mount, found, source = line.partition(f" - {filesystem} ")
        if found and (controller is None or controller in source.split(" ")[-1].split(",")):
            root, point = map(_unescape, mount.split(" ")[3:5])
            roots[point] = root  # a later mount hides an earlier one
    return {PurePosixPath(root): Path(point) for point, root in roots.items()}


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\S+) (\d+)$", _read(file), re.MULTILINE)}


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in these files, skipping any that is absent or says "max"."""
    return [int(text) for file in files if (text := _read(group / file).strip()).isdecimal()]


def _read(file: Path) -> str:
    """Empty if it is absent, as a controller's files are wherever that controller is off."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
