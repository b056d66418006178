"""What each layer caches, and where a step's rows go in it. Rank 0's scheduler owns the blocks and the state slots.

Keys and values are paged. A token's *slot* is the number of its block times `BLOCK_SIZE`, plus its offset in the block.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from ...comm.cache_size import CacheCost, CacheShape, CacheSize
from ...comm.frames import BLOCK_SIZE, Span, StateSlot

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]
StateName = tuple[Literal["conv", "recurrent"], int]  # with its `state_idx`

_TOKENS_PER_STATE = (BLOCK_SIZE, 2048)  # at least, and at most


@dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of one call of attention. Most layers make one."""

    keys: Tensor  # [slots, KV heads, key dim]
    values: Tensor  # [slots, KV heads, value dim]
    is_windowed: bool = False  # its blocks are those of `Span.window_table`

    @property
    def num_blocks(self) -> int:
        return len(self.keys) // BLOCK_SIZE

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def fill(self, value: float) -> "KVCache":
        self.keys.fill_(value)
        self.values.fill_(value)
        return self


@dataclass(frozen=True, eq=False)
class StateCache:
    """The states of one mixer, in the shapes that `transformers` gives them."""

    tensors: dict[StateName, Tensor]  # each [state slots, ...]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def fill(self, value: float) -> "StateCache":
        for tensor in self.tensors.values():
            tensor.fill_(value)
        return self


@dataclass(frozen=True, slots=True)
class KVSpec:
    num_kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window: int | None = None
    owner: int | None = None  # a layer whose keys and values others use. Equal specs that name one have one cache

    @property
    def cost(self) -> CacheCost:
        num_bytes = self.num_kv_heads * (self.key_dim + self.value_dim) * self.dtype.itemsize
        return CacheCost(per_window_token=num_bytes) if self.window else CacheCost(per_token=num_bytes)

    def allocate(self, size: CacheSize, empty: Allocator) -> KVCache:
        """Not cleared, so that on a CPU it takes memory only as blocks are first written."""
        slots = size.num_window_tokens if self.window else size.num_tokens, self.num_kv_heads
        keys, values = (empty((*slots, dim), self.dtype) for dim in (self.key_dim, self.value_dim))
        return KVCache(keys, values, bool(self.window))


@dataclass(frozen=True, slots=True)
class StateSpec:
    tensors: tuple[tuple[StateName, tuple[int, ...], torch.dtype], ...]  # of one sequence

    @property
    def cost(self) -> CacheCost:
        return CacheCost(per_state=sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in self.tensors))

    def allocate(self, size: CacheSize, empty: Allocator) -> StateCache:
        return StateCache({name: empty((size.num_states, *shape), dtype) for name, shape, dtype in self.tensors})


# One for each call of attention or of a mixer. Allocation, cache sizing and memory estimates all ask the spec.
CacheSpec = KVSpec | StateSpec
LayerCache = KVCache | StateCache


def cost_of(specs: Iterable[CacheSpec]) -> CacheCost:
    return CacheCost.sum(spec.cost for spec in dict(_by_cache(specs)).values())


def allocate_caches(specs: Sequence[CacheSpec], size: CacheSize, empty: Allocator) -> list[LayerCache]:
    """One for each spec. A layer that uses its owner's cache stores the same keys and values there again."""
    caches = {key: spec.allocate(size, empty) for key, spec in dict(_by_cache(specs)).items()}
    return [caches[key] for key, _ in _by_cache(specs)]


def _by_cache(specs: Iterable[CacheSpec]) -> Iterator[tuple[Hashable, CacheSpec]]:
    for index, spec in enumerate(specs):
        yield spec if isinstance(spec, KVSpec) and spec.owner is not None else index, spec


def shape_of(specs: Sequence[CacheSpec]) -> CacheShape:
    """From a whole model's specs. States get about the memory that 16-bit keys and values do, whatever the dtype."""
    paged = [spec for spec in specs if isinstance(spec, KVSpec)]
    per_token = sum(spec.num_kv_heads * (spec.key_dim + spec.value_dim) for spec in paged if not spec.window)
    per_state = sum(math.prod(each[1]) for spec in specs if isinstance(spec, StateSpec) for each in spec.tensors)
    least, most = _TOKENS_PER_STATE
    tokens_per_state = per_state and min(max(2 * per_state // max(per_token, 1), least), most)
    return CacheShape(max((spec.window or 0 for spec in paged), default=0), tokens_per_state)


def uniform_size(num_blocks: int) -> CacheSize:
    """For a probe: so many blocks of each kind, and as many state slots."""
    return CacheSize(num_blocks * BLOCK_SIZE, num_blocks * BLOCK_SIZE, num_blocks)


def kv_caches(cache: Iterable[LayerCache]) -> Iterator[KVCache]:
    return (each for each in cache if isinstance(each, KVCache))


def kv_kinds(cache: Iterable[LayerCache]) -> dict[bool, KVCache]:
    """One cache for each kind of block table that the layers need, by `is_windowed`."""
    return {each.is_windowed: each for each in kv_caches(cache)}


def state_caches(cache: Iterable[LayerCache]) -> Iterator[StateCache]:
    return (each for each in cache if isinstance(each, StateCache))


class Segment(NamedTuple):
    """Consecutive rows of a span, which take one recurrent state to another."""

    row: int
    length: int
    source: int | None  # None at the start of a sequence
    target: int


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

    @cached_property
    def segments(self) -> list[Segment]:
        """In order. One may read a slot that an earlier one wrote."""
        segments, row = [], 0
        for span in self.spans:
            start, source = span.start, span.state if span.checkpoints else span.sequence
            for end, target in span.checkpoints or [StateSlot(span.end, span.sequence)]:
                segments.append(Segment(row, end - start, source if start else None, target))
                row, start, source = row + end - start, end, target
        return segments

    def as_seen_by(self, cache: KVCache) -> "Batch":
        """With the block tables of this cache."""
        return self._windowed if cache.is_windowed else self

    @cached_property
    def _windowed(self) -> "Batch":
        return Batch([in_window(span) for span in self.spans], self.device)


def in_window(span: Span) -> Span:
    """Blocks that have left the window are never read, so any valid number stands for them."""
    if not (table := span.window_table):
        return span
    return replace(span, block_table=table[:1] * (len(span.block_table) - len(table)) + table)


def slots_of(span: Span) -> list[int]:
    table = span.block_table
    return [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(span.start, span.end)]
