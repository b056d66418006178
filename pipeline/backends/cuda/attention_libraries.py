"""Paged attention by other projects' kernels, where installed. `attention_probe.py` decides whether they serve.

A library has to take blocks of 16 tokens, and to read the lengths on the device, since a graph replays its launches.
That rules out upstream FlashAttention 2 and torch's `varlen_attn`, which is built on it: their blocks are multiples of
256. It also rules out FlashInfer's wrappers, which plan each step on the host.
"""

from abc import ABC, abstractmethod
from importlib import import_module
from importlib.util import find_spec
from typing import ClassVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....comm.frames import BLOCK_SIZE
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import KVCache
from .attention import store_kv
from .attention_metadata import AttentionMetadata

_TABLE_STEP = 256  # entries that are copied at a time. The last of them repeat the sequence's last block
_NO_WINDOW = 1 << 30
_DECODE_SPLITS = 16  # at most. Left to itself, FlashAttention 3 would size its sums for the longest possible sequence
_XQA_WORKSPACE = 64 << 20

_BLOCK = tl.constexpr(BLOCK_SIZE)


class Library(ABC):
    """Is called as `paged_attention` is. Making one imports it."""

    name: ClassVar[str]
    module_name: ClassVar[str]
    generations: ClassVar[tuple[int, ...]]  # 8 for sm_86. On another GPU, a library may end the process
    takes_prefills: ClassVar[bool] = True

    def __init__(self, device: torch.device) -> None:
        self._module = import_module(self.module_name)

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec(cls.module_name.partition(".")[0]) is not None

    @classmethod
    def supports(cls, call: AttentionInputs) -> bool:
        is_half = call.value.dtype in (torch.float16, torch.bfloat16)
        return is_half and (call.window or BLOCK_SIZE) >= BLOCK_SIZE and cls._supports(call)

    def __call__(self, inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        store_kv(inputs, cache, metadata)
        output = self._attend(inputs, inputs.query.to(cache.keys.dtype), cache, metadata)
        is_padding = torch.arange(len(output), device=output.device) >= metadata.num_rows
        return output.masked_fill_(is_padding[:, None, None], 0)

    @staticmethod
    @abstractmethod
    def _supports(call: AttentionInputs) -> bool: ...

    @abstractmethod
    def _attend(self, inputs: AttentionInputs, query: Tensor, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        """Rows that pad the step may be left unwritten."""


class FlashAttention3(Library):
    name = "FlashAttention 3"
    module_name = "flash_attn_interface"
    generations = (9,)

    @staticmethod
    def _supports(call: AttentionInputs) -> bool:
        return call.sinks is None and _fits_flash_attention_3(call)

    def _attend(self, inputs: AttentionInputs, query: Tensor, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        query, latent_query = _split_query(inputs, query)
        output: Tensor = self._module.flash_attn_with_kvcache(
            query,
            *_pages(cache),
            qv=latent_query,
            cache_seqlens=metadata.span_ends,
            page_table=_span_tables(inputs, cache, metadata),
            cu_seqlens_q=metadata.span_starts,
            max_seqlen_q=metadata.max_span_rows,
            softmax_scale=inputs.scale,
            causal=True,
            window_size=(-1, -1) if inputs.is_chunked else _window_size(inputs),
            attention_chunk=inputs.window if inputs.is_chunked else 0,
            softcap=inputs.softcap or 0.0,
            num_splits=1 if metadata.has_prefills else _DECODE_SPLITS,
        )
        return output


class VllmFlashAttention2(Library):
    name = "vLLM's FlashAttention 2"
    module_name = "vllm.vllm_flash_attn"
    generations: ClassVar[tuple[int, ...]] = (8, 9, 10, 12)
    version: ClassVar[int] = 2

    @staticmethod
    def _supports(call: AttentionInputs) -> bool:
        return call.sinks is None and not call.is_chunked and _has_plain_heads(call)

    def _attend(self, inputs: AttentionInputs, query: Tensor, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        (query, latent_query), tables = _split_query(inputs, query), _span_tables(inputs, cache, metadata)
        output: Tensor = self._module.flash_attn_varlen_func(
            query,
            *_pages(cache),
            max_seqlen_q=metadata.max_span_rows,
            cu_seqlens_q=metadata.span_starts,
            max_seqlen_k=tables.shape[1] * BLOCK_SIZE,
            seqused_k=metadata.span_ends,
            q_v=latent_query,
            softmax_scale=inputs.scale,
            causal=True,
            window_size=_window_size(inputs),
            softcap=inputs.softcap or 0.0,
            block_table=tables,
            num_splits=0 if self.version == 2 else 1 if metadata.has_prefills else _DECODE_SPLITS,
            fa_version=self.version,
            s_aux=inputs.sinks,
        )
        return output


class VllmFlashAttention3(VllmFlashAttention2):
    name = "vLLM's FlashAttention 3"
    generations = (9,)
    version = 3

    @staticmethod
    def _supports(call: AttentionInputs) -> bool:
        takes_sinks = call.sinks is None or call.sinks.dtype == call.value.dtype == torch.bfloat16
        return takes_sinks and not call.is_chunked and _fits_flash_attention_3(call)


class FlashInferXqa(Library):
    """FlashInfer's decode kernel that needs no plan. It is compiled by nvcc at its first use, and cached."""

    name = "FlashInfer's XQA"
    module_name = "flashinfer.decode"
    generations = (9, 10, 12)
    takes_prefills = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._workspace = torch.zeros(_XQA_WORKSPACE, dtype=torch.uint8, device=device)

    @staticmethod
    def _supports(call: AttentionInputs) -> bool:
        fits = _has_plain_heads(call) and call.key.shape[2] in (64, 128, 256)
        return fits and call.query.shape[1] <= 32 * call.key.shape[1] and not (call.is_chunked or call.softcap)

    def _attend(self, inputs: AttentionInputs, query: Tensor, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        """Each row is a sequence of its own."""
        ends = metadata.positions.to(torch.int32) + 1
        tables = _copy_tables(inputs, cache, metadata, metadata.row_tables, ends, None)
        output: Tensor = self._module.xqa_batch_decode_with_kv_cache(
            query.contiguous(),
            _pages(cache),
            self._workspace,
            tables,
            ends,
            tables.shape[1] * BLOCK_SIZE,
            bmm1_scale=float(inputs.scale),
            window_left=_window_size(inputs)[0],
            sinks=None if inputs.sinks is None else inputs.sinks.float(),
            kv_layout="NHD",
        )
        return output


LIBRARIES: tuple[type[Library], ...] = (FlashAttention3, VllmFlashAttention3, VllmFlashAttention2, FlashInferXqa)


def _has_plain_heads(call: AttentionInputs) -> bool:
    width = call.key.shape[2]
    return not call.is_latent and width == call.value.shape[2] and width % 8 == 0 and width <= 256


def _fits_flash_attention_3(call: AttentionInputs) -> bool:
    widths = call.key.shape[2], call.value.shape[2]
    return _has_plain_heads(call) or widths == ((64, 512) if call.is_latent else (192, 128))


def _split_query(inputs: AttentionInputs, query: Tensor) -> tuple[Tensor, Tensor | None]:
    """The part that meets the keys, and in latent attention the part that meets the values."""
    width = inputs.value.shape[2]
    return (query[..., width:], query[..., :width]) if inputs.is_latent else (query, None)


def _pages(cache: KVCache) -> tuple[Tensor, Tensor]:
    return cache.keys.unflatten(0, (-1, BLOCK_SIZE)), cache.values.unflatten(0, (-1, BLOCK_SIZE))


def _window_size(inputs: AttentionInputs) -> tuple[int, int]:
    return (inputs.window - 1, 0) if inputs.window else (-1, -1)


def _span_tables(inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
    return _copy_tables(inputs, cache, metadata, metadata.span_tables, metadata.span_ends, metadata.span_starts)


def _copy_tables(
    inputs: AttentionInputs,
    cache: KVCache,
    metadata: AttentionMetadata,
    indices: Tensor,
    ends: Tensor,
    first_rows: Tensor | None,
) -> Tensor:
    """The block tables at `indices`, for spans that start at `first_rows`, or else have one row each.

    A library loads whole tiles of keys, and so reaches blocks that have left the window. It gives them no weight, but
    0 times NaN is NaN. So their entries name the window's first block, all of which has been written.
    """
    source = metadata.block_tables
    tables = source.new_empty(len(indices), triton.cdiv(source.shape[1], _TABLE_STEP) * _TABLE_STEP)
    with torch.cuda.device_of(tables):
        _copy_tables_kernel[(len(tables),)](
            *(source, source.stride(0), tables, tables.stride(0), indices, ends, first_rows),
            *(min(inputs.window or _NO_WINDOW, _NO_WINDOW), cache.num_blocks),
            STEP=_TABLE_STEP,
        )
    return tables


@triton.jit(do_not_specialize=["source_width", "width", "indices", "ends", "first_rows", "window", "num_blocks"])
def _copy_tables_kernel(
    source: tl.tensor,
    source_width: tl.tensor,
    tables: tl.tensor,
    width: tl.tensor,
    indices: tl.tensor,
    ends: tl.tensor,
    first_rows: tl.tensor,
    window: tl.tensor,
    num_blocks: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    span = tl.program_id(0).to(tl.int64)
    end = tl.load(ends + span)
    start = end - 1 if first_rows is None else end - (tl.load(first_rows + span + 1) - tl.load(first_rows + span))
    first, last = tl.maximum(start - window + 1, 0) // _BLOCK, tl.maximum(end - 1, 0) // _BLOCK
    own = source + tl.load(indices + span).to(tl.int64) * source_width
    for offset in range(0, last + 1, STEP):
        entry = offset + tl.arange(0, STEP)
        block = tl.load(own + tl.minimum(tl.maximum(entry, first), last))
        # Padding has no table of its own, and the one that it names may be left from a larger cache.
        tl.store(tables + span * width + entry, tl.minimum(block, num_blocks - 1))
