"""Memory for weights and caches: committed only when touched, and in huge pages where the system has them."""

import contextlib
import math
import mmap

import torch

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_LINE = 64


def reserve(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty`. The memory goes back to the system with the tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype)
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the system refused {size:,} bytes") from error
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    return memory[start : start + size].view(dtype).view(shape)


class Arena:
    """Lays tensors end to end, so that small ones share huge pages and a step reads its weights as one stream."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = reserve((max(size, _SLAB),), torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _LINE :]
        return taken.view(dtype).view(shape)
