"""The paged KV cache: its tensors and its size. Rank 0's scheduler decides who uses which block."""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from ...comm.frames import BLOCK_SIZE
from ..backends.cpu.memory import reserve
from ..cgroups import memory_headroom

# By default a cache holds no more than this, or one whole context if that is more.
_AMPLE_TOKENS = 1 << 18
# A whole pipeline on one host takes this much of its free memory, and leaves the rest to replicas and to steps.
_HOST_SHARE = 0.3
_LEAST_HOST_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class CacheShape:
    """What one call of attention keeps for one token."""

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Pages:
    """The cache of one call of attention."""

    keys: Tensor  # [slots, heads, key width]
    values: Tensor  # [slots, heads, value width]


def allocate(shapes: Sequence[CacheShape], num_blocks: int, device: torch.device) -> list[Pages]:
    """Never cleared, so on a CPU it takes memory only as blocks are first written."""

    def empty(shape: CacheShape, width: int) -> Tensor:
        size = (num_blocks * BLOCK_SIZE, shape.heads, width)
        return (
            reserve(size, shape.dtype) if device.type == "cpu" else torch.empty(size, dtype=shape.dtype, device=device)
        )

    return [Pages(empty(shape, shape.key_width), empty(shape, shape.value_width)) for shape in shapes]


def ample_tokens(context_limit: int) -> int:
    return max(_AMPLE_TOKENS, context_limit)


def host_tokens(token_bytes: int, layer_share: float) -> int:
    """The room on a CPU for a stage that holds `layer_share` of a model's layers, and has loaded them."""
    return int(free_host_memory() * max(_HOST_SHARE * layer_share, _LEAST_HOST_SHARE)) // token_bytes


def free_host_memory() -> int:
    free: int = psutil.virtual_memory().available  # the whole host's, even in a container or a job
    headroom = memory_headroom()
    return free if headroom is None else min(free, headroom)
