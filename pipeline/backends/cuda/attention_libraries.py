"""Paged attention by other projects' kernels, where installed. `attention_probe.py` decides whether they serve.

To serve in a graph, a library has to take blocks of 16 tokens, and to read the lengths on the device. That rules out
FlashInfer's wrappers, which plan each step on the host, and leaves FlashAttention 2 to `attention_gathered.py`.
"""

import sys
from abc import ABC, abstractmethod
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import ClassVar, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....comm.frames import BLOCK_SIZE
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import KVCache
from .attention import store_kv
from .attention_metadata import AttentionMetadata
from .hardware import SCRATCH_BYTES

_TABLE_STEP = 256  # entries that are copied at a time. The last of them repeat the sequence's last block
_NO_WINDOW = 1 << 30
_MAX_SPLITS = 16
_XQA_WORKSPACE = 64 << 20

_BLOCK = tl.constexpr(BLOCK_SIZE)

Steps = Literal["decodes", "steps with a prompt", "long chunks"]


class Library(ABC):
    """Is called as `paged_attention` is. Making one imports it."""

    name: ClassVar[str]
    module_name: ClassVar[str]
    generations: ClassVar[tuple[int, ...]]  # 8 for sm_86. On another GPU, a library may end the process
    steps: ClassVar[tuple[Steps, ...]] = ("decodes", "steps with a prompt")  # that it can take

    def __init__(self, device: torch.device) -> None:
        self._module = import_module(self.module_name)

    @classmethod
    def is_installed(cls) -> bool:
        return find_spec(cls.module_name.partition(".")[0]) is not None

    @classmethod
    def supports(cls, call: AttentionInputs) -> bool:
        is_half = call.value.dtype in (torch.float16, torch.bfloat16)
        return is_half and (call.window or BLOCK_SIZE) >= BLOCK_SIZE and cls._supports(call)

    @classmethod
    @abstractmethod
    def _supports(cls, call: AttentionInputs) -> bool: ...

    @abstractmethod
    def __call__(self, inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor: ...


class PagedLibrary(Library):
    def __call__(self, inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        store_kv(inputs, cache, metadata)
        output = self._attend(inputs, inputs.query.to(cache.keys.dtype), cache, metadata)
        is_padding = torch.arange(len(output), device=output.device) >= metadata.num_rows
        return output.masked_fill_(is_padding[:, None, None], 0)

    @abstractmethod
    def _attend(self, inputs: AttentionInputs, query: Tensor, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        """Rows that pad the step may be left unwritten."""


class FlashAttention3(PagedLibrary):
    name = "FlashAttention 3"
    module_name = "flash_attn_interface"
    generations = (9,)

    @classmethod
    def _supports(cls, call: AttentionInputs) -> bool:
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
            window_size=(-1, -1) if inputs.is_chunked else window_size(inputs),
            attention_chunk=inputs.window if inputs.is_chunked else 0,
            softcap=inputs.softcap or 0.0,
            num_splits=_num_splits(inputs, metadata),
        )
        return output


class VllmFlashAttention2(PagedLibrary):
    name = "vLLM's FlashAttention 2"
    module_name = "vllm.vllm_flash_attn.flash_attn_interface"
    generations: ClassVar[tuple[int, ...]] = (8, 9, 10, 12)
    version: ClassVar[int] = 2

    def __init__(self, device: torch.device) -> None:
        self._module = _import_alone(self.module_name)

    @classmethod
    def _supports(cls, call: AttentionInputs) -> bool:
        return call.sinks is None and not call.is_chunked and has_plain_heads(call)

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
            window_size=window_size(inputs),
            softcap=inputs.softcap or 0.0,
            block_table=tables,
            num_splits=0 if self.version == 2 else _num_splits(inputs, metadata),
            fa_version=self.version,
            s_aux=inputs.sinks,
        )
        return output


class VllmFlashAttention3(VllmFlashAttention2):
    name = "vLLM's FlashAttention 3"
    generations = (9,)
    version = 3

    @classmethod
    def _supports(cls, call: AttentionInputs) -> bool:
        takes_sinks = call.sinks is None or call.sinks.dtype == call.value.dtype == torch.bfloat16
        return takes_sinks and not call.is_chunked and _fits_flash_attention_3(call)


class FlashInferXqa(PagedLibrary):
    """FlashInfer's decode kernel that needs no plan. It is compiled by nvcc at its first use, and cached."""

    name = "FlashInfer's XQA"
    module_name = "flashinfer.decode"
    generations = (9, 10, 12)
    steps = ("decodes",)

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._workspace = torch.zeros(_XQA_WORKSPACE, dtype=torch.uint8, device=device)

    @classmethod
    def _supports(cls, call: AttentionInputs) -> bool:
        fits = has_plain_heads(call) and call.key.shape[2] in (64, 128, 256)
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
            window_left=window_size(inputs)[0],
            sinks=None if inputs.sinks is None else inputs.sinks.float(),
            kv_layout="NHD",
        )
        return output


def _import_alone(name: str) -> ModuleType:
    """Without running the packages that it is in. vLLM's sets variables for torch and NCCL, and patches torch."""
    top, *folders, last = name.split(".")
    spec, package = find_spec(top), ModuleType(f"_{top}_kernels")
    roots = spec and spec.submodule_search_locations
    package.__path__ = [str(Path(root, *folders)) for root in roots or ()]
    sys.modules.setdefault(package.__name__, package)
    return import_module(f"{package.__name__}.{last}")


def _num_splits(inputs: AttentionInputs, metadata: AttentionMetadata) -> int:
    """At most. Each takes a float32 copy of the output, and FlashAttention 3 would make as many as any length needs."""
    rows, heads, _ = inputs.query.shape
    fitting = SCRATCH_BYTES // (rows * heads * inputs.value.shape[2] * torch.float32.itemsize)
    return 1 if metadata.has_prefills else max(1, min(fitting, _MAX_SPLITS))


def has_plain_heads(call: AttentionInputs) -> bool:
    width = call.key.shape[2]
    return not call.is_latent and width == call.value.shape[2] and width % 8 == 0 and width <= 256


def _fits_flash_attention_3(call: AttentionInputs) -> bool:
    widths = call.key.shape[2], call.value.shape[2]
    return has_plain_heads(call) or widths == ((64, 512) if call.is_latent else (192, 128))


def _split_query(inputs: AttentionInputs, query: Tensor) -> tuple[Tensor, Tensor | None]:
    """The part that meets the keys, and in latent attention the part that meets the values."""
    width = inputs.value.shape[2]
    return (query[..., width:], query[..., :width]) if inputs.is_latent else (query, None)


def _pages(cache: KVCache) -> tuple[Tensor, Tensor]:
    return cache.keys.unflatten(0, (-1, BLOCK_SIZE)), cache.values.unflatten(0, (-1, BLOCK_SIZE))


def window_size(inputs: AttentionInputs) -> tuple[int, int]:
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
