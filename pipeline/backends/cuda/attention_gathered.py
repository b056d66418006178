"""Long chunks of prompts by FlashAttention 2, upstream's or torch's, which cannot read blocks of under 256 tokens.

So the chunks' keys and values are gathered into one buffer first, which costs little beside attending to them from
hundreds of rows. The Triton kernel takes the step's decodes. The sizes come from the host, so no graph can replay it.
"""

from abc import abstractmethod
from dataclasses import replace
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....comm.frames import BLOCK_SIZE, Span
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import KVCache, in_window
from ..ops import to_device
from .attention import paged_attention
from .attention_libraries import Library, has_plain_heads, window_size
from .attention_metadata import AttentionMetadata, has_prefills
from .hardware import SCRATCH_BYTES

_MIN_ROWS = 256  # of a step's longest chunk
_MIN_KEYS = 4096  # that the buffer must have room for

_by_step = WeakIdKeyDictionary()  # by a step's positions, so that its layers share them and they end with it


class Chunks(NamedTuple):
    """A step's prefills, end to end."""

    rows: Tensor  # in the step
    slots: Tensor  # of the keys that they see
    row_starts: Tensor  # [chunks + 1]
    key_starts: Tensor  # [chunks + 1]
    max_rows: int
    max_keys: int


def chunks_to_gather(inputs: AttentionInputs, metadata: AttentionMetadata) -> Chunks | None:
    """None in a graph, or if they are all short, or their keys are too many."""
    if not metadata.spans:
        return None
    known: dict[tuple[int | None, int], Chunks | None] = _by_step.setdefault(metadata.positions, {})
    if (sizes := (inputs.window, _capacity(inputs))) not in known:
        known[sizes] = _find_chunks(metadata, *sizes)
    return known[sizes]


def _capacity(call: AttentionInputs) -> int:
    """Of the buffer, in tokens."""
    return SCRATCH_BYTES // (2 * call.key.shape[1] * call.key.shape[2] * call.value.itemsize)


def _find_chunks(metadata: AttentionMetadata, window: int | None, capacity: int) -> Chunks | None:
    def first_key(span: Span) -> int:
        return max(0, span.start - window + 1) if window else 0

    def slots(span: Span) -> np.ndarray:
        positions = np.arange(first_key(span), span.end)
        table = np.array((in_window(span) if window else span).block_table)
        return np.asarray(table[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE)

    first_rows = accumulate((span.end - span.start for span in metadata.spans), initial=0)
    chunks = [(row, span) for row, span in zip(first_rows, metadata.spans, strict=False) if has_prefills([span])]
    num_rows = [span.end - span.start for _, span in chunks]
    num_keys = [span.end - first_key(span) for _, span in chunks]
    if max(num_rows, default=0) < _MIN_ROWS or sum(num_keys) > capacity:
        return None
    lists = (
        np.concatenate([np.arange(row, row + span.end - span.start) for row, span in chunks]),
        np.concatenate([slots(span) for _, span in chunks]),
        *(np.cumsum([0, *counts], dtype=np.int32) for counts in (num_rows, num_keys)),
    )
    rows, keys, row_starts, key_starts = (
        to_device(torch.from_numpy(each), metadata.positions.device) for each in lists
    )
    return Chunks(rows, keys, row_starts, key_starts, max(num_rows), max(num_keys))


class GatheredLibrary(Library):
    generations = (8, 9, 10, 12)
    steps = ("long chunks",)

    @classmethod
    def _supports(cls, call: AttentionInputs) -> bool:
        return has_plain_heads(call) and call.sinks is None and not call.is_chunked and _capacity(call) >= _MIN_KEYS

    def __call__(self, inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        """For a step that has `chunks_to_gather`."""
        chunks = chunks_to_gather(inputs, metadata)
        assert chunks is not None
        no_prefills = metadata.prefills._replace(tiles=metadata.prefills.tiles[:0])
        output = paged_attention(inputs, cache, replace(metadata, prefills=no_prefills))
        # Always of the full size, so that the trial step measures it, and a growing prompt leaves no fragments.
        keys, values = cache.keys.new_empty(2, _capacity(inputs), *cache.keys.shape[1:])[:, : len(chunks.slots)]
        torch.index_select(cache.keys, 0, chunks.slots, out=keys)
        torch.index_select(cache.values, 0, chunks.slots, out=values)
        query = inputs.query.index_select(0, chunks.rows).to(keys.dtype)
        return output.index_copy_(0, chunks.rows, self._attend(inputs, query, keys, values, chunks))

    @abstractmethod
    def _attend(self, inputs: AttentionInputs, query: Tensor, keys: Tensor, values: Tensor, chunks: Chunks) -> Tensor:
        """A chunk's last row is at its last key."""


class TorchFlashAttention(GatheredLibrary):
    """The operator behind `varlen_attn`, whose own arguments change from one release of torch to the next."""

    name = "PyTorch's FlashAttention"
    module_name = "torch"

    @classmethod
    def is_installed(cls) -> bool:
        return torch.cuda.is_available() and torch.backends.cuda.is_flash_attention_available()

    @classmethod
    def _supports(cls, call: AttentionInputs) -> bool:
        return not call.softcap and super()._supports(call)

    def _attend(self, inputs: AttentionInputs, query: Tensor, keys: Tensor, values: Tensor, chunks: Chunks) -> Tensor:
        left, right = window_size(inputs)
        output: Tensor = torch.ops.aten._flash_attention_forward(
            *(query, keys, values, chunks.row_starts, chunks.key_starts, chunks.max_rows, chunks.max_keys),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=inputs.scale,
            window_size_left=left,
            window_size_right=right,
        )[0]
        return output


class FlashAttention2(GatheredLibrary):
    name = "FlashAttention 2"
    module_name = "flash_attn"

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec("flash_attn_2_cuda") is not None  # FlashAttention 4 has a package of the same name

    def _attend(self, inputs: AttentionInputs, query: Tensor, keys: Tensor, values: Tensor, chunks: Chunks) -> Tensor:
        output: Tensor = self._module.flash_attn_varlen_func(
            *(query, keys, values, chunks.row_starts, chunks.key_starts, chunks.max_rows, chunks.max_keys),
            softmax_scale=inputs.scale,
            causal=True,
            window_size=window_size(inputs),
            softcap=inputs.softcap or 0.0,
        )
        return output
