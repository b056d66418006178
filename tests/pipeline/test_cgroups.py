"""Limits, in the cgroup trees that Slurm, systemd, Docker and Kubernetes make."""

from functools import partial

import psutil
import pytest

from tests.pipeline.model.driver import load
from tests.support.cgroups import V1, V2, invent_cgroups
from towline.pipeline import cgroups
from towline.pipeline.backends.cpu.platform import free_host_memory
from towline.scripts.launchers.node_agent import NodeAgent

MB = 1 << 20
HOST = 100_000 * MB
UNLIMITED_V1 = 9223372036854771712
JOB = "system.slice/slurmstepd.scope/job_7"
UNIT = "system.slice/system-towline\\x2dworker.slice/towline-worker@0.service"
IN_DOCKER_V1 = [(kind, options, "/docker/a:b", point) for kind, options, _, point in V1]

MEMORY = {
    "Slurm limits the job, and a sibling task has used some": (
        f"0::/{JOB}/step_0/user/task_1",
        V2,
        {
            f"{JOB}/memory.max": 800 * MB,
            f"{JOB}/memory.current": 300 * MB,
            f"{JOB}/step_0/user/task_1/memory.max": "max",
            f"{JOB}/step_0/user/task_1/memory.current": 100 * MB,
        },
        500 * MB,
    ),
    "systemd's MemoryHigh is below its MemoryMax": (
        f"0::/{UNIT}",
        V2,
        {f"{UNIT}/memory.max": 800 * MB, f"{UNIT}/memory.high": 600 * MB, f"{UNIT}/memory.current": 100 * MB},
        500 * MB,
    ),
    "a larger limit on the parent has less left": (
        "0::/pod/app",
        V2,
        {"pod/memory.max": 900 * MB, "pod/memory.current": 850 * MB, "pod/app/memory.max": 400 * MB},
        50 * MB,
    ),
    "page cache can be reclaimed, and tmpfs cannot": (
        "0::/",
        V2,
        {
            "memory.max": 1000 * MB,
            "memory.current": 1000 * MB,
            "memory.stat": {
                "anon": 100 * MB,
                "file": 880 * MB,
                "shmem": 200 * MB,
                "active_file": 280 * MB,
                "inactive_file": 400 * MB,
                "slab_reclaimable": 20 * MB,
            },
        },
        700 * MB,
    ),
    "it is past its limit": ("0::/", V2, {"memory.high": 100 * MB, "memory.current": 120 * MB}, 0),
    "Slurm on v1, beside an empty v2": (
        "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/\n1:name=systemd:/other\n0::/other",
        [*V1, ("cgroup2", "rw", "/", "unified")],
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/slurm/job_7/memory.limit_in_bytes": 800 * MB,
            "memory/slurm/job_7/memory.usage_in_bytes": 700 * MB,
            "memory/slurm/job_7/memory.stat": {
                "hierarchical_memory_limit": 800 * MB,
                "inactive_file": 0,
                "total_active_file": 100 * MB,
                "total_inactive_file": 300 * MB,
            },
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1,
        },
        500 * MB,
    ),
    "Docker on v1 mounts only the container's cgroup": (
        "5:memory:/docker/a:b",
        IN_DOCKER_V1,
        {"memory/memory.limit_in_bytes": 600 * MB, "memory/memory.usage_in_bytes": 100 * MB},
        500 * MB,
    ),
    "v1 tells of a limit above the container": (
        "5:memory:/docker/a:b",
        IN_DOCKER_V1,
        {"memory/memory.limit_in_bytes": UNLIMITED_V1, "memory/memory.stat": {"hierarchical_memory_limit": 500 * MB}},
        500 * MB,
    ),
    "a v1 parent that is not hierarchical": (
        "5:memory:/a/b",
        V1,
        {"memory/a/memory.use_hierarchy": 0, "memory/a/memory.limit_in_bytes": MB, "memory/a/b/tasks": 1},
        HOST,
    ),
    "the limit is above the host's memory": ("0::/", V2, {"memory.max": 2 * HOST}, HOST),
    "the limit is another cgroup's": ("0::/a", V2, {"a/memory.max": "max", "b/memory.max": MB}, HOST),
    "the process is outside the namespace that is mounted": ("0::/../a", V2, {"memory.max": MB}, HOST),
    "no cgroups are mounted": ("0::/a", [], {}, HOST),
}

CORES = {
    "docker --cpus 4": ("0::/", V2, {"cpu.max": "400000 100000"}, range(64), 4),
    "a part of a core": ("0::/", V2, {"cpu.max": "50000 100000"}, range(64), 1),
    "a quota on the slice": (
        f"0::/{UNIT}",
        V2,
        {"system.slice/cpu.max": "125000 50000", f"{UNIT}/cpu.max": "max 100000"},
        range(64),
        2,
    ),
    "a cpuset within the quota": ("0::/", V2, {"cpu.max": "800000 100000"}, [4, 5, 6], 3),
    "v1": (
        "4:cpuset:/\n3:cpu,cpuacct:/pod/app",
        [("cgroup", "rw,cpuset", "/", "cpuset"), *V1],
        {
            "cpu,cpuacct/pod/cpu.cfs_quota_us": 300000,
            "cpu,cpuacct/pod/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/pod/app/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/pod/app/cpu.cfs_period_us": 100000,
        },
        range(64),
        3,
    ),
    "no quota": ("0::/", V2, {"cpu.max": "max 100000"}, range(64), 64),
}


@pytest.fixture
def invent(monkeypatch, tmp_path):
    memory = psutil.virtual_memory()._replace(available=HOST)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    return partial(invent_cgroups, monkeypatch, tmp_path)


@pytest.mark.parametrize(("own", "mounts", "files", "free"), MEMORY.values(), ids=MEMORY)
def test_free_memory_is_what_the_tightest_limit_leaves(invent, own, mounts, files, free):
    invent(own, files, mounts)
    assert free_host_memory() == free


@pytest.mark.parametrize(("own", "mounts", "files", "cores", "usable"), CORES.values(), ids=CORES)
def test_a_launch_counts_the_cores_that_quotas_and_affinity_leave(invent, own, mounts, files, cores, usable):
    invent(own, files, mounts, cores)
    assert NodeAgent().answer("poll").about.cores == usable


def test_throttling_is_seen_in_whichever_ancestor_has_the_quota(invent):
    invent("0::/pod/app", {"pod/cpu.stat": {"nr_periods": 90, "nr_throttled": 7}, "pod/app/cpu.stat": "usage_usec 5"})
    assert cgroups.throttled_periods() == 7


def test_the_default_cache_fits_in_a_jobs_limit(invent, tiny_model):
    invent(f"0::/{JOB}/step_0", {f"{JOB}/memory.max": 500 * MB, f"{JOB}/memory.current": 480 * MB})
    assert 2 * MB < load(tiny_model, (0, 4), cache_tokens=None).cache_bytes < 10 * MB
