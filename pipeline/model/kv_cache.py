"""The paged KV cache: what each layer keeps, and where a step's rows go in it. Rank 0's scheduler owns the blocks.

A *slot* holds one token: its number is that of its block times `BLOCK_SIZE`, plus its offset in the block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...comm.frames import BLOCK_SIZE, Span

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True, eq=False)
class LayerCache:
    """The keys and values of one call of attention. Nearly every model makes one in each layer."""

    keys: Tensor  # [slots, KV heads, key dim]
    values: Tensor  # [slots, KV heads, value dim]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def fill(self, value: float) -> "LayerCache":
        self.keys.fill_(value)
        self.values.fill_(value)
        return self


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """What one call of attention caches. Allocation, cache sizing and memory estimates all ask it."""

    num_kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.num_kv_heads * (self.key_dim + self.value_dim) * self.dtype.itemsize

    def allocate(self, num_blocks: int, empty: Allocator) -> LayerCache:
        """Not cleared, so that on a CPU it takes memory only as blocks are first written."""
        slots = num_blocks * BLOCK_SIZE, self.num_kv_heads
        return LayerCache(empty((*slots, self.key_dim), self.dtype), empty((*slots, self.value_dim), self.dtype))


class Batch:
    """One step's spans, packed end to end with a row for each token. Its tensors are built once, for all layers."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans = spans
        self.device = device
        self.num_rows = sum(span.end - span.start for span in spans)

    @cached_property
    def positions(self) -> Tensor:
        positions = [position for span in self.spans for position in range(span.start, span.end)]
        return torch.tensor(positions, device=self.device)

    @cached_property
    def slot_mapping(self) -> Tensor:
        """The slot that each row's key and value go to."""
        return torch.tensor([slot for span in self.spans for slot in slots_of(span)], device=self.device)


def slots_of(span: Span) -> list[int]:
    table = span.block_table
    return [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(span.start, span.end)]
