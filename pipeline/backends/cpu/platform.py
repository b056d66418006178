"""The host's cores and memory, as a platform."""

import contextlib
import ctypes
import math
import mmap
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from rich.filesize import decimal

from ....comm.process_group import gloo_group
from ...cgroups import memory_headroom, usable_cores
from ...checkpoint.checkpoint import Checkpoint
from ..base import Platform

_HUGE_PAGE = 2 << 20
# A whole pipeline's KV cache takes this much of the host's free memory, and leaves the rest to replicas and to steps.
_CACHE_SHARE = 0.3
_MIN_CACHE_SHARE = 0.1


class CpuPlatform(Platform):
    batch_size = 64
    chunk_size = 64
    draft_chunk_size = 32
    prefill_cost = 1.0
    min_step_timeout = 30.0
    collectives = "gloo"
    uses_host_memory = True
    is_async = False
    can_fork = True

    @property
    def hardware(self) -> str:
        name = platform.node()  # where a processor has no name, it is at least the same as its neighbours'
        with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
            name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
        return f"{torch.get_num_threads()} threads of {name}"

    def describe(self) -> str:
        cores, free = usable_cores(), decimal(self.free_memory())
        return f"On the CPU, this process may use {cores} core{'s' * (cores > 1)} and {free} more memory."

    def default_dtype(self, checkpoint: Checkpoint) -> torch.dtype:
        return torch.float32

    def process_group(self, store: Any, rank: int, size: int, address: str, name: str) -> Any:
        return gloo_group(store, rank, address, size)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return empty_in_pages(shape, dtype, huge=True)

    def free_memory(self) -> int:
        return free_host_memory()

    def memory_use(self) -> tuple[int, int]:
        process = psutil.Process()
        used = process.memory_info().rss
        for shard in process.children(recursive=True) if self.num_shards > 1 else ():
            with contextlib.suppress(psutil.Error):  # it has just ended
                used += shard.memory_info().rss
        return used, used + self.free_memory()

    def release_memory(self) -> None:
        with contextlib.suppress(AttributeError):  # only glibc has it, and keeps what loading freed until it is called
            ctypes.CDLL(None).malloc_trim(0)

    def cache_budget(self, layer_share: float, run_largest_step: Callable[[], None]) -> int:
        budget = int(self.free_memory() * max(_CACHE_SHARE * layer_share, _MIN_CACHE_SHARE))
        return budget // self.num_shards  # all the shards draw on this host's memory


def free_host_memory() -> int:
    free: int = psutil.virtual_memory().available  # the whole host's, even in a container or a job
    headroom = memory_headroom()
    return free if headroom is None else min(free, headroom)


def empty_in_pages(shape: tuple[int, ...], dtype: torch.dtype, huge: bool = False) -> torch.Tensor:
    """Like `torch.empty`. The memory is committed only when touched, and is unmapped with the tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype)
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system refused {size:,} bytes") from error
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    return memory[start : start + size].view(dtype).view(shape)
