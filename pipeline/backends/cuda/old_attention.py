"""Paged causal attention that reads the KV cache in place, in Triton.

A program takes the heads that share one KV head, for one tile of rows, so keys are read once for all of them. It
passes over the keys with an online softmax. A decode has too few programs to fill a GPU, so its keys are split between
several (split-KV), and a second kernel merges their sums.

A step's metadata is one array of integers, so that one copy to the device tells the kernels all that they need.
"""

import functools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import KVCache, slots_of
from ...scheduler.block_pool import num_blocks_for

_TILE_WORDS = 4  # its first row, that row's position, its number of rows, and where its blocks start in `block_tables`
_PREFILL_ROWS = 64
# Up to this length a span's rows attend one by one, as decodes do, and so can have a long context split.
_SHORT_SPAN = 8
_MAX_SPLITS = 32
_NO_WINDOW = 1 << 30
_MIN_DOT = 16  # each side of a matrix that `tl.dot` takes
_TILE_BYTES = 16 << 10  # of keys at a time, which keeps a program within any GPU's shared memory

_BLOCK = tl.constexpr(BLOCK_SIZE)
_WORDS = tl.constexpr(_TILE_WORDS)
# The running maximum starts here, not at -inf: a row that has seen no key yet would get exp(-inf + inf).
_FLOOR = tl.constexpr(-1e30)


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Views of one array on the device. A *tile* is consecutive rows of one span."""

    positions: Tensor  # [rows]
    slot_mapping: Tensor  # [rows]
    decodes: Tensor  # [tiles, TILE_WORDS], of one row each
    prefills: Tensor  # [tiles, TILE_WORDS], of up to `_PREFILL_ROWS`
    block_tables: Tensor  # every span's, end to end


@dataclass(frozen=True, slots=True)
class HostMetadata:
    words: Tensor  # on the host
    num_rows: int
    num_decodes: int  # tiles
    num_prefills: int

    def on_device(self, words: Tensor) -> AttentionMetadata:
        """Reads a copy of the words, which may have room to spare at its end."""
        sizes = [self.num_rows, self.num_rows, self.num_decodes * _TILE_WORDS, self.num_prefills * _TILE_WORDS]
        positions, slot_mapping, decodes, prefills, block_tables = words.split([*sizes, len(words) - sum(sizes)])
        return AttentionMetadata(
            positions,
            slot_mapping,
            decodes.view(self.num_decodes, _TILE_WORDS),
            prefills.view(self.num_prefills, _TILE_WORDS),
            block_tables,
        )


def build_metadata(spans: Sequence[Span]) -> HostMetadata:
    positions, slot_mapping, decodes, prefills, block_tables = (array("q") for _ in range(5))
    for span in spans:
        tiles, height = (decodes, 1) if is_short(span) else (prefills, _PREFILL_ROWS)
        for start in range(span.start, span.end, height):
            tiles.extend((len(positions) + start - span.start, start, min(height, span.end - start), len(block_tables)))
        positions.extend(range(span.start, span.end))
        slot_mapping.fromlist(slots_of(span))
        block_tables.fromlist(span.block_table[: num_blocks_for(span.end)])
    words = torch.frombuffer(positions + slot_mapping + decodes + prefills + block_tables, dtype=torch.int64)
    return HostMetadata(words, len(positions), len(decodes) // _TILE_WORDS, len(prefills) // _TILE_WORDS)


def is_short(span: Span) -> bool:
    return span.end - span.start <= _SHORT_SPAN


def max_metadata_words(num_rows: int, blocks_each: int) -> int:
    """The size of the largest encoding of short spans."""
    return num_rows * (2 + _TILE_WORDS + blocks_each)


def paged_attention(inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
    """Stores the rows' keys and values, and returns [rows, heads, value dim]."""
    output = inputs.new_output()
    with torch.cuda.device_of(output):
        # All are written before any is read, because a span may share blocks with an earlier span of its step.
        _store(inputs, cache, metadata.slot_mapping)
        if len(metadata.prefills):
            _attend(inputs, cache, metadata.prefills, metadata.block_tables, _PREFILL_ROWS, output, num_splits=1)
        if len(metadata.decodes):
            _attend_decodes(inputs, cache, metadata, output)
    return output


def _store(inputs: AttentionInputs, cache: KVCache, slot_mapping: Tensor) -> None:
    key, value, spec = _dense_heads(inputs.key), _dense_heads(inputs.value), inputs.cache_spec
    _store_kernel[len(slot_mapping), spec.num_kv_heads](
        *(key, key.stride(0), key.stride(1)),
        *(value, value.stride(0), value.stride(1)),
        *(cache.keys, cache.values, slot_mapping),
        KV_HEADS=spec.num_kv_heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        PADDED=_padded(max(spec.key_dim, spec.value_dim)),
        num_warps=1,
    )


def _attend_decodes(inputs: AttentionInputs, cache: KVCache, metadata: AttentionMetadata, output: Tensor) -> None:
    tiles, (_, heads, width) = len(metadata.decodes), output.shape
    # From the step's shape alone, never from its lengths, so that a graph can replay the launch.
    num_splits = max(1, min(_MAX_SPLITS, programs_to_fill(output.device) // (tiles * inputs.key.shape[1])))
    sums = output.new_empty(tiles, heads, num_splits, width + 2, dtype=torch.float32)
    _attend(inputs, cache, metadata.decodes, metadata.block_tables, 1, sums, num_splits)
    _merge_kernel[tiles, heads](
        sums, metadata.decodes, output, num_splits, HEADS=heads, WIDTH=width, PADDED=_padded(width), SPLITS=_MAX_SPLITS
    )


def _attend(
    inputs: AttentionInputs,
    cache: KVCache,
    tiles: Tensor,
    block_tables: Tensor,
    height: int,
    output: Tensor,
    num_splits: int,
) -> None:
    query, spec = _dense_heads(inputs.query), inputs.cache_spec
    group = query.shape[1] // spec.num_kv_heads
    head_bytes = _padded(max(spec.key_dim, spec.value_dim)) * spec.dtype.itemsize
    # True float32 products do without the tensor cores, and need more registers.
    keys = max(_MIN_DOT, min(_TILE_BYTES // head_bytes, 32 if spec.dtype == torch.float32 else 64))
    lanes = min(keys, _padded(height * group))
    parts = triton.cdiv(height * group, lanes)
    _attend_kernel[len(tiles) * parts, spec.num_kv_heads, num_splits](
        *(query, query.stride(0), query.stride(1)),
        *(cache.keys, cache.values, tiles, block_tables, output),
        None if inputs.sinks is None else inputs.sinks.contiguous(),
        float(inputs.scale),
        None if inputs.softcap is None else float(inputs.softcap),
        min(inputs.window or _NO_WINDOW, _NO_WINDOW),
        num_splits,
        KV_HEADS=spec.num_kv_heads,
        GROUP=group,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        KEY_PADDED=_padded(spec.key_dim),
        VALUE_PADDED=_padded(spec.value_dim),
        PARTS=parts,
        LANES=lanes,
        KEYS=keys,
        SPLIT_KV=height == 1,
        CHUNKED=inputs.is_chunked,
        LATENT=inputs.is_latent,
        num_stages=2,
    )


def _dense_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _padded(size: int) -> int:
    return max(_MIN_DOT, 1 << (size - 1).bit_length())


@functools.cache
def programs_to_fill(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 12
    return 2 * int(torch.cuda.get_device_properties(device).multi_processor_count)


# Triton compiles a kernel again for each alignment of a pointer or an integer, unless it is told not to.
@triton.jit(do_not_specialize=["slot_mapping"])
def _store_kernel(
    key: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slot_mapping: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    offset = tl.load(slot_mapping + row) * KV_HEADS + head
    new_key = tl.load(key + row * key_row_stride + head * key_head_stride + column, column < KEY_DIM)
    new_value = tl.load(value + row * value_row_stride + head * value_head_stride + column, column < VALUE_DIM)
    tl.store(keys + offset * KEY_DIM + column, new_key, column < KEY_DIM)
    tl.store(values + offset * VALUE_DIM + column, new_value, column < VALUE_DIM)


@triton.jit(do_not_specialize=["tiles", "block_tables", "window", "num_splits"])
def _attend_kernel(
    query: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    block_tables: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    num_splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    PARTS: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT_KV: tl.constexpr,
    CHUNKED: tl.constexpr,
    LATENT: tl.constexpr,
) -> None:
    """A *lane* is one head of one row. A tile's lanes are cut into `PARTS` programs."""
    tile, first_lane = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * LANES
    key_head, split = tl.program_id(1), tl.program_id(2)
    first_row = tl.load(tiles + tile * _WORDS)
    first_position = tl.load(tiles + tile * _WORDS + 1).to(tl.int32)
    num_lanes = tl.load(tiles + tile * _WORDS + 2).to(tl.int32) * GROUP
    block_table = block_tables + tl.load(tiles + tile * _WORDS + 3)
    if first_lane >= num_lanes:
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
    low = first - first % window if CHUNKED else tl.maximum(first - window + 1, 0)
    oldest = position - position % window if CHUNKED else position - window + 1
    high = first_position + (tl.minimum(first_lane + LANES, num_lanes) - 1) // GROUP + 1
    if SPLIT_KV:
        length = (high - low + num_splits * KEYS - 1) // (num_splits * KEYS) * KEYS
        low += split * length
        high = tl.minimum(high, low + length)

    running_max = tl.full([LANES], _FLOOR, tl.float32)
    weight_sum = tl.full([LANES], 0.0, tl.float32)
    total = tl.full([LANES, VALUE_PADDED], 0.0, tl.float32)
    if sinks is not None:  # a sink is one more key, with no value, and belongs to the first split
        sink = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), float("-inf"))
        running_max = tl.maximum(running_max, sink)
        weight_sum = tl.exp(sink - running_max)

    for start in range(low, high, KEYS):
        at = start + tl.arange(0, KEYS)
        # Slots past the end hold what an earlier sequence left. They are not even loaded, as 0 times NaN is NaN.
        written = at < high
        slot = tl.load(block_table + at // _BLOCK, written, 0) * _BLOCK + at % _BLOCK
        offset = (slot * KV_HEADS + key_head)[:, None]
        key = tl.load(keys + offset * KEY_DIM + key_column, written[:, None] & (key_column < KEY_DIM), 0.0)
        value = tl.load(values + offset * VALUE_DIM + value_column, written[:, None] & (value_column < VALUE_DIM), 0.0)
        # "ieee" keeps float32 from being rounded to 10 bits. It has no bearing on 16-bit types.
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if LATENT:
            scores = tl.dot(latent_queries, tl.trans(value), scores, input_precision="ieee")
        scores *= scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)  # tanh
        visible = written[None, :] & (at[None, :] <= position[:, None]) & (at[None, :] >= oldest[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None], input_precision="ieee")
        running_max = new_max

    wanted = valid[:, None] & (value_column < VALUE_DIM)
    if SPLIT_KV:
        record = output + ((tile.to(tl.int64) * KV_HEADS * GROUP + head) * num_splits + split) * (VALUE_DIM + 2)
        tl.store(record[:, None] + value_column, total, wanted)
        tl.store(record + VALUE_DIM, running_max, valid)
        tl.store(record + VALUE_DIM + 1, weight_sum, valid)
    else:
        result = output + (row * KV_HEADS * GROUP + head) * VALUE_DIM
        tl.store(result[:, None] + value_column, total / weight_sum[:, None], wanted)


@triton.jit(do_not_specialize=["tiles", "num_splits"])
def _merge_kernel(
    sums: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A record of `sums` is one split's weighted values, then its highest score, then the sum of its weights."""
    tile, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, column = tl.arange(0, SPLITS), tl.arange(0, PADDED)
    record, valid = sums + ((tile * HEADS + head) * num_splits + split) * (WIDTH + 2), split < num_splits
    totals = tl.load(record[:, None] + column[None, :], valid[:, None] & (column[None, :] < WIDTH), 0.0)
    maxima, weight_sums = tl.load(record + WIDTH, valid, _FLOOR), tl.load(record + WIDTH + 1, valid, 0.0)
    rescale = tl.exp(maxima - tl.max(maxima, 0))
    merged = tl.sum(totals * rescale[:, None], 0) / tl.sum(weight_sums * rescale, 0)
    tl.store(output + (tl.load(tiles + tile * _WORDS) * HEADS + head) * WIDTH + column, merged, column < WIDTH)
