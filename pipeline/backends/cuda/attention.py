"""Paged causal attention that reads the KV cache in place, in Triton.

A program takes the heads that share one KV head, for one tile of `attention_metadata.py`, so keys are read once for all
of them. It passes over the keys with an online softmax. Where the keys are split between several programs
(split-KV), a second kernel merges their sums.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....comm.frames import BLOCK_SIZE
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import KVCache, KVSpec
from .attention_metadata import MERGE_WORDS, TILE_WORDS, AttentionMetadata, Tiles
from .hardware import AMPERE, capability

_NO_WINDOW = 1 << 30
_MIN_DOT = 16  # each side of a matrix that `tl.dot` takes
_HOPPER = 90
_MERGE_PROGRAMS = 8  # for one head of a prefill's tile. With one for each row, a graph would start thousands in vain

_BLOCK = tl.constexpr(BLOCK_SIZE)
_TILE_WORDS = tl.constexpr(TILE_WORDS)
_MERGE_WORDS = tl.constexpr(MERGE_WORDS)
_LOG2_E = tl.constexpr(math.log2(math.e))  # scores are in base 2, the one that the hardware raises
_MERGED_AT_ONCE = tl.constexpr(16)
# The running maximum starts here, not at -inf: a row that has seen no key yet would get exp(-inf + inf).
_FLOOR = tl.constexpr(-1e30)


class Tiling(NamedTuple):
    lanes: int  # of one program. A *lane* is one head of one row
    keys: int  # at a time
    num_warps: int


# By a key's and a value's width together, up to which each serves. They are the largest that the compiler fits in
# registers and in shared memory: 64 KiB below sm_80, 227 KiB on sm_90, and at least 99 KiB on the rest.
_WITHOUT_TENSOR_CORES = {256: Tiling(32, 32, 8), 512: Tiling(32, 16, 8), 1024: Tiling(8, 16, 8)}
_FEW_LANES = {256: Tiling(16, 64, 4), 576: Tiling(16, 32, 4), 1024: Tiling(16, 16, 4)}
_MMA = {256: Tiling(128, 64, 8), 512: Tiling(64, 32, 8), 576: Tiling(64, 16, 8), 1024: Tiling(32, 16, 8)}
# Hopper's own instruction takes no fewer than 64 lanes.
_WGMMA = {256: Tiling(128, 64, 8), 512: Tiling(128, 32, 8), 576: Tiling(64, 32, 8), 1024: Tiling(64, 16, 8)}


def paged_attention(inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
    """Stores the rows' keys and values, and returns [rows, heads, value dim], with zeros for padding."""
    output = inputs.new_output()
    # All are written before any is read, because a span may share blocks with an earlier span of its step.
    store_kv(inputs, cache, metadata, output)
    with torch.cuda.device_of(output):
        for work in (metadata.prefills, metadata.decodes):
            if len(work.tiles):
                _attend(inputs, cache, metadata.block_tables, work, output)
    return output


def store_kv(
    inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata, output: Tensor | None = None
) -> None:
    """Padding rows store nothing. They are zeroed in `output`, which must be contiguous."""
    key, value, spec = _dense_heads(inputs.key), _dense_heads(inputs.value), inputs.cache_spec
    tables = metadata.block_tables
    with torch.cuda.device_of(key):
        _store_kernel[len(key), spec.num_kv_heads](
            *(key, key.stride(0), key.stride(1)),
            *(value, value.stride(0), value.stride(1)),
            *(cache.keys, cache.values, output),
            *(metadata.num_rows, metadata.positions, metadata.row_tables, tables, tables.stride(0)),
            KV_HEADS=spec.num_kv_heads,
            GROUP=inputs.query.shape[1] // spec.num_kv_heads,
            KEY_DIM=spec.key_dim,
            VALUE_DIM=spec.value_dim,
            PADDED=_padded(max(spec.key_dim, spec.value_dim)),
            num_warps=1,
        )


def _attend(inputs: AttentionInputs, cache: KVCache, block_tables: Tensor, work: Tiles, output: Tensor) -> None:
    query, spec, (_, heads, width) = _dense_heads(inputs.query), inputs.cache_spec, output.shape
    group = heads // spec.num_kv_heads
    tiling = _tiling(capability(output.device), spec, work.height * group)
    parts = triton.cdiv(work.height * group, tiling.lanes)
    sums = output.new_empty(max(1, work.num_split_tiles // parts), work.height, heads, width + 2, dtype=torch.float32)
    _attend_kernel[len(work.tiles) * parts * spec.num_kv_heads,](
        *(query, query.stride(0), query.stride(1)),
        *(cache.keys, cache.values, work.tiles, block_tables, block_tables.stride(0), output, sums),
        None if inputs.sinks is None else inputs.sinks.contiguous(),
        float(inputs.scale) * _LOG2_E.value,
        None if inputs.softcap is None else float(inputs.softcap) * _LOG2_E.value,
        min(inputs.window or _NO_WINDOW, _NO_WINDOW),
        KV_HEADS=spec.num_kv_heads,
        GROUP=group,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        KEY_PADDED=_padded(spec.key_dim),
        VALUE_PADDED=_padded(spec.value_dim),
        HEIGHT=work.height,
        PARTS=parts,
        LANES=tiling.lanes,
        KEYS=tiling.keys,
        CHUNKED=inputs.is_chunked,
        LATENT=inputs.is_latent,
        num_warps=tiling.num_warps,
        num_stages=2,
    )
    if len(work.merges):
        _merge_kernel[len(work.merges), heads, min(work.height, _MERGE_PROGRAMS)](
            sums, work.merges, output, HEADS=heads, WIDTH=width, PADDED=_padded(width), HEIGHT=work.height, PARTS=parts
        )


def _tiling(capability: int, spec: KVSpec, num_lanes: int) -> Tiling:
    """For a tile with so many lanes."""
    width, lanes = _padded(spec.key_dim) + _padded(spec.value_dim), triton.next_power_of_2(num_lanes)
    # Triton has no tensor-core instructions for older GPUs, and true float32 products have none on any.
    if capability < AMPERE or spec.dtype == torch.float32:
        tilings = _WITHOUT_TENSOR_CORES
    elif lanes <= _MIN_DOT:
        tilings, lanes = _FEW_LANES, _MIN_DOT
    else:
        tilings = _WGMMA if capability == _HOPPER else _MMA
    tiling = tilings[min((each for each in tilings if each >= width), default=max(tilings))]
    if lanes < tiling.lanes and width <= min(tilings):  # too small a product for more warps
        return Tiling(lanes, tiling.keys, 4)
    return tiling._replace(lanes=min(lanes, tiling.lanes))


def _dense_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _padded(size: int) -> int:
    return max(_MIN_DOT, 1 << (size - 1).bit_length())


# Triton compiles a kernel again for each alignment of a pointer or an integer, unless it is told not to.
@triton.jit(do_not_specialize=["num_rows", "positions", "row_tables", "table_width"])
def _store_kernel(
    key: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    positions: tl.tensor,
    row_tables: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    position, table = tl.load(positions + row), tl.load(row_tables + row).to(tl.int64)
    if row >= tl.load(num_rows):
        if output is not None:
            for each in range(GROUP):
                result = output + ((row * KV_HEADS + head) * GROUP + each) * VALUE_DIM
                tl.store(result + column, tl.full([PADDED], 0.0, tl.float32), column < VALUE_DIM)
        return
    block = tl.load(block_tables + table * table_width + position // _BLOCK).to(tl.int64)
    offset = (block * _BLOCK + position % _BLOCK) * KV_HEADS + head
    new_key = tl.load(key + row * key_row_stride + head * key_head_stride + column, column < KEY_DIM)
    new_value = tl.load(value + row * value_row_stride + head * value_head_stride + column, column < VALUE_DIM)
    tl.store(keys + offset * KEY_DIM + column, new_key, column < KEY_DIM)
    tl.store(values + offset * VALUE_DIM + column, new_value, column < VALUE_DIM)


@triton.jit
def _oldest(position: tl.tensor, window: tl.tensor, CHUNKED: tl.constexpr) -> tl.tensor:
    """The first key that a query sees."""
    return position - position % window if CHUNKED else tl.maximum(position - window + 1, 0)


@triton.jit(do_not_specialize=["tiles", "table_width", "window"])
def _attend_kernel(
    query: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    output: tl.tensor,
    sums: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    HEIGHT: tl.constexpr,
    PARTS: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNKED: tl.constexpr,
    LATENT: tl.constexpr,
) -> None:
    """A tile's lanes are cut into `PARTS` programs for each KV head."""
    program = tl.program_id(0)
    tile, key_head, first_lane = program // (KV_HEADS * PARTS), program // PARTS % KV_HEADS, program % PARTS * LANES
    words = tiles + tile * _TILE_WORDS
    first_row, first_position, num_lanes = tl.load(words).to(tl.int64), tl.load(words + 1), tl.load(words + 2) * GROUP
    block_table = block_tables + tl.load(words + 3).to(tl.int64) * table_width
    # The plan counts one program for each KV head. Where the heads take more, fewer splits fill the GPU.
    split, num_splits = tl.load(words + 4), tl.maximum(tl.load(words + 5) // PARTS, 1)
    if (first_lane >= num_lanes) | (split >= num_splits):
        return

    # Spare lanes repeat the last one, and are not stored.
    valid = first_lane + tl.arange(0, LANES) < num_lanes
    lane = tl.minimum(first_lane + tl.arange(0, LANES), num_lanes - 1)
    row, position, head = first_row + lane // GROUP, first_position + lane // GROUP, key_head * GROUP + lane % GROUP
    key_column, value_column = tl.arange(0, KEY_PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
    own_query = query + (row * row_stride + head * head_stride)[:, None]
    if LATENT:
        latent_queries = tl.load(own_query + value_column, value_column < VALUE_DIM, 0.0).to(values.dtype.element_ty)
        own_query += VALUE_DIM
    queries = tl.load(own_query + key_column, key_column < KEY_DIM, 0.0).to(keys.dtype.element_ty)

    first = first_position + first_lane // GROUP
    last = first_position + (tl.minimum(first_lane + LANES, num_lanes) - 1) // GROUP
    low, high, oldest = _oldest(first, window, CHUNKED), last + 1, _oldest(position, window, CHUNKED)
    length = (high - low + num_splits * KEYS - 1) // (num_splits * KEYS) * KEYS
    low += split * length
    high = tl.minimum(high, low + length)
    # Every lane sees the keys between these, so they need no mask.
    shared_low, shared_high = _oldest(last, window, CHUNKED), tl.minimum(high, first + 1)

    running_max = tl.full([LANES], _FLOOR, tl.float32)
    weight_sum = tl.full([LANES], 0.0, tl.float32)
    total = tl.full([LANES, VALUE_PADDED], 0.0, tl.float32)
    if sinks is not None:  # a sink is one more key, with no value, and belongs to the first split
        sink = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, float("-inf"))
        running_max = tl.maximum(running_max, sink)
        weight_sum = tl.exp2(sink - running_max)

    for start in range(low, high, KEYS):
        at = start + tl.arange(0, KEYS)
        # Slots past the end hold what an earlier sequence left. They are not even loaded, as 0 times NaN is NaN.
        written = at < high
        slot = tl.load(block_table + at // _BLOCK, written, 0).to(tl.int64) * _BLOCK + at % _BLOCK
        offset = (slot * KV_HEADS + key_head)[:, None]
        key = tl.load(keys + offset * KEY_DIM + key_column, written[:, None] & (key_column < KEY_DIM), 0.0)
        value = tl.load(values + offset * VALUE_DIM + value_column, written[:, None] & (value_column < VALUE_DIM), 0.0)
        # "ieee" keeps float32 from being rounded to 10 bits. It has no bearing on 16-bit types.
        # The wider product comes first, or without tensor cores its operands would spill.
        scores = tl.dot(latent_queries, tl.trans(value), input_precision="ieee") if LATENT else None
        scores = tl.dot(queries, tl.trans(key), scores, input_precision="ieee")
        scores *= scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)  # tanh
        if (start < shared_low) | (start + KEYS > shared_high):
            visible = written[None, :] & (at[None, :] <= position[:, None]) & (at[None, :] >= oldest[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None], input_precision="ieee")
        running_max = new_max

    wanted = valid[:, None] & (value_column < VALUE_DIM)
    if num_splits > 1:
        own_sums = (tile - split) // PARTS + split
        record = sums + ((own_sums * HEIGHT + lane // GROUP) * KV_HEADS * GROUP + head) * (VALUE_DIM + 2)
        tl.store(record[:, None] + value_column, total, wanted)
        tl.store(record + VALUE_DIM, running_max, valid)
        tl.store(record + VALUE_DIM + 1, weight_sum, valid)
    else:
        result = output + (row * KV_HEADS * GROUP + head) * VALUE_DIM
        tl.store(result[:, None] + value_column, total / weight_sum[:, None], wanted)


@triton.jit(do_not_specialize=["merges"])
def _merge_kernel(
    sums: tl.tensor,
    merges: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    HEIGHT: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A record of `sums` is one split's weighted values, then its highest score, then the sum of its weights."""
    words, head, column = merges + tl.program_id(0) * _MERGE_WORDS, tl.program_id(1), tl.arange(0, PADDED)
    first_row, num_rows = tl.load(words).to(tl.int64), tl.load(words + 1)
    first_sums, num_splits = tl.load(words + 2) // PARTS, tl.load(words + 3) // PARTS
    if num_splits <= 1:
        return

    for row in range(tl.program_id(2), num_rows, tl.num_programs(2)):
        # Each of these merges its own splits, so the loop has no sum across threads.
        running_max = tl.full([_MERGED_AT_ONCE], _FLOOR, tl.float32)
        weight_sum = tl.full([_MERGED_AT_ONCE], 0.0, tl.float32)
        total = tl.full([_MERGED_AT_ONCE, PADDED], 0.0, tl.float32)
        for first in range(0, num_splits, _MERGED_AT_ONCE):
            split = first + tl.arange(0, _MERGED_AT_ONCE)
            record = sums + (((first_sums + split) * HEIGHT + row) * HEADS + head) * (WIDTH + 2)
            valid = split < num_splits
            totals = tl.load(record[:, None] + column[None, :], valid[:, None] & (column[None, :] < WIDTH), 0.0)
            maxima, weight_sums = tl.load(record + WIDTH, valid, _FLOOR), tl.load(record + WIDTH + 1, valid, 0.0)
            new_max = tl.maximum(running_max, maxima)
            rescale, weight = tl.exp2(running_max - new_max), tl.exp2(maxima - new_max)
            total = total * rescale[:, None] + totals * weight[:, None]
            weight_sum = weight_sum * rescale + weight_sums * weight
            running_max = new_max
        factors = tl.exp2(running_max - tl.max(running_max, 0))
        merged = tl.sum(total * factors[:, None], 0) / tl.sum(weight_sum * factors, 0)
        tl.store(output + ((first_row + row) * HEADS + head) * WIDTH + column, merged, column < WIDTH)
