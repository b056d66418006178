"""Memory for weights and caches: committed only when touched, and in huge pages where the system has them."""

import contextlib
import math
import mmap

import torch

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_LINE = 64


def reserve(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A tensor of zeros in a mapping of its own, which goes back to the system with the tensor."""
    size = math.prod(shape) * dtype.itemsize
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Linux only, and only if built with them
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
