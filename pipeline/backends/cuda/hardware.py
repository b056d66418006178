"""What the kernels' launchers need to know of a GPU."""

import functools
from dataclasses import dataclass

import torch

AMPERE = 80  # the first compute capability with bfloat16 arithmetic and asynchronous copies
SCRATCH_BYTES = 128 << 20  # the most that a step takes at a time for widened weights, gathered keys or a library's sums


@dataclass(frozen=True)
class Gpu:
    capability: int  # 86 for sm_86
    num_multiprocessors: int
    l2_bytes: int


_ABSENT = Gpu(capability=AMPERE, num_multiprocessors=6, l2_bytes=1 << 10)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """Under Triton's interpreter, and where `towline plan` estimates for a GPU that is not here, it is an sm_80."""
    if device.type != "cuda" or device.index is None or not torch.cuda.is_available():
        return _ABSENT
    found = torch.cuda.get_device_properties(device)
    return Gpu(10 * found.major + found.minor, found.multi_processor_count, found.L2_cache_size)


def capability(device: torch.device) -> int:
    return gpu_of(device).capability


def programs_to_fill(device: torch.device) -> int:
    return 2 * gpu_of(device).num_multiprocessors
