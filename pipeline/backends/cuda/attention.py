"""Causal attention that reads the paged cache in place, in Triton.

A program takes the heads that share one key head, for one tile of rows, so keys are read once for all of them. It
passes over the keys with a running softmax. A single row has too few programs to fill a card, so its keys are shared
out among several, and a second kernel merges their sums.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....comm.frames import BLOCK_SIZE
from ...model.attention import AttentionInputs
from ...model.cache import Pages
from .rows import RUN_ROWS, TILE_WORDS, RowTable

_MOST_SHARES = 32
_NO_WINDOW = 1 << 30
_LEAST_DOT = 16  # each side of a matrix that `tl.dot` takes
_TILE_BYTES = 16 << 10  # of keys at a time, which keeps a program within any card's shared memory

_BLOCK = tl.constexpr(BLOCK_SIZE)
_WORDS = tl.constexpr(TILE_WORDS)
# The running maximum starts here, not at -inf: a row that has seen no key yet would get exp(-inf + inf).
_FLOOR = tl.constexpr(-1e30)


def paged_attention(inputs: AttentionInputs, pages: Pages, table: RowTable) -> Tensor:
    """Stores the rows' keys and values, and returns [rows, heads, value width]."""
    output = inputs.new_output()
    with torch.cuda.device_of(output):
        # All are written before any is read, because a span may share blocks with an earlier span of its step.
        _store(inputs, pages, table.slots)
        if len(table.runs):
            _attend(inputs, pages, table.runs, table.blocks, RUN_ROWS, output, shares=1)
        if len(table.singles):
            _attend_singles(inputs, pages, table, output)
    return output


def _store(inputs: AttentionInputs, pages: Pages, slots: Tensor) -> None:
    key, value, shape = _dense_heads(inputs.key), _dense_heads(inputs.value), inputs.cache_shape
    _store_kernel[len(slots), shape.heads](
        *(key, key.stride(0), key.stride(1)),
        *(value, value.stride(0), value.stride(1)),
        *(pages.keys, pages.values, slots),
        KEY_HEADS=shape.heads,
        KEY_WIDTH=shape.key_width,
        VALUE_WIDTH=shape.value_width,
        PADDED=_padded(max(shape.key_width, shape.value_width)),
        num_warps=1,
    )


def _attend_singles(inputs: AttentionInputs, pages: Pages, table: RowTable, output: Tensor) -> None:
    tiles, (_, heads, width) = len(table.singles), output.shape
    # From the step's shape alone, never from its lengths, so that a graph can replay the launch.
    shares = max(1, min(_MOST_SHARES, _programs_to_fill(output.device) // (tiles * inputs.key.shape[1])))
    sums = output.new_empty(tiles, heads, shares, width + 2, dtype=torch.float32)
    _attend(inputs, pages, table.singles, table.blocks, 1, sums, shares)
    _merge_kernel[tiles, heads](
        sums, table.singles, output, shares, HEADS=heads, WIDTH=width, PADDED=_padded(width), SHARES=_MOST_SHARES
    )


def _attend(
    inputs: AttentionInputs, pages: Pages, tiles: Tensor, blocks: Tensor, height: int, output: Tensor, shares: int
) -> None:
    query, shape = _dense_heads(inputs.query), inputs.cache_shape
    group = query.shape[1] // shape.heads
    head_bytes = _padded(max(shape.key_width, shape.value_width)) * shape.dtype.itemsize
    # True float32 products do without the tensor cores, and need more registers.
    keys = max(_LEAST_DOT, min(_TILE_BYTES // head_bytes, 32 if shape.dtype == torch.float32 else 64))
    lanes = min(keys, _padded(height * group))
    parts = triton.cdiv(height * group, lanes)
    _attend_kernel[len(tiles) * parts, shape.heads, shares](
        *(query, query.stride(0), query.stride(1)),
        *(pages.keys, pages.values, tiles, blocks, output),
        None if inputs.sinks is None else inputs.sinks.contiguous(),
        float(inputs.scale),
        None if inputs.softcap is None else float(inputs.softcap),
        min(inputs.window or _NO_WINDOW, _NO_WINDOW),
        shares,
        KEY_HEADS=shape.heads,
        GROUP=group,
        KEY_WIDTH=shape.key_width,
        VALUE_WIDTH=shape.value_width,
        KEY_PADDED=_padded(shape.key_width),
        VALUE_PADDED=_padded(shape.value_width),
        PARTS=parts,
        LANES=lanes,
        KEYS=keys,
        SHARED_OUT=height == 1,
        num_stages=2,
    )


def _dense_heads(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


def _padded(size: int) -> int:
    return max(_LEAST_DOT, 1 << (size - 1).bit_length())


@cache
def _programs_to_fill(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 12
    return 2 * int(torch.cuda.get_device_properties(device).multi_processor_count)


# Triton compiles a kernel again for each alignment of a pointer or an integer, unless it is told not to.
@triton.jit(do_not_specialize=["slots"])
def _store_kernel(
    key: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    place = tl.load(slots + row) * KEY_HEADS + head
    new_key = tl.load(key + row * key_row_stride + head * key_head_stride + column, column < KEY_WIDTH)
    new_value = tl.load(value + row * value_row_stride + head * value_head_stride + column, column < VALUE_WIDTH)
    tl.store(keys + place * KEY_WIDTH + column, new_key, column < KEY_WIDTH)
    tl.store(values + place * VALUE_WIDTH + column, new_value, column < VALUE_WIDTH)


@triton.jit(do_not_specialize=["tiles", "blocks", "window", "shares"])
def _attend_kernel(
    query: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    blocks: tl.tensor,
    output: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    shares: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    PARTS: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    SHARED_OUT: tl.constexpr,
) -> None:
    """A *lane* is one head of one row. A tile's lanes are cut into `PARTS` programs."""
    tile, first_lane = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * LANES
    key_head, share = tl.program_id(1), tl.program_id(2)
    first_row = tl.load(tiles + tile * _WORDS)
    first_position = tl.load(tiles + tile * _WORDS + 1).to(tl.int32)
    lane_count = tl.load(tiles + tile * _WORDS + 2).to(tl.int32) * GROUP
    own_blocks = blocks + tl.load(tiles + tile * _WORDS + 3)
    if first_lane >= lane_count:
        return

    # Spare lanes repeat the last one, and are not stored.
    live = first_lane + tl.arange(0, LANES) < lane_count
    lane = tl.minimum(first_lane + tl.arange(0, LANES), lane_count - 1)
    row, position, head = first_row + lane // GROUP, first_position + lane // GROUP, key_head * GROUP + lane % GROUP
    key_column, value_column = tl.arange(0, KEY_PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
    query_place = (row * row_stride + head * head_stride)[:, None] + key_column
    queries = tl.load(query + query_place, key_column < KEY_WIDTH, 0.0).to(keys.dtype.element_ty)

    low = tl.maximum(first_position + first_lane // GROUP - window + 1, 0)
    high = first_position + (tl.minimum(first_lane + LANES, lane_count) - 1) // GROUP + 1
    if SHARED_OUT:
        length = (high - low + shares * KEYS - 1) // (shares * KEYS) * KEYS
        low += share * length
        high = tl.minimum(high, low + length)

    peak = tl.full([LANES], _FLOOR, tl.float32)
    mass = tl.full([LANES], 0.0, tl.float32)
    total = tl.full([LANES, VALUE_PADDED], 0.0, tl.float32)
    if sinks is not None:  # a sink is one more key, with no value, and belongs to the first share
        sink = tl.where(share == 0, tl.load(sinks + head).to(tl.float32), float("-inf"))
        peak = tl.maximum(peak, sink)
        mass = tl.exp(sink - peak)

    for start in range(low, high, KEYS):
        at = start + tl.arange(0, KEYS)
        # Slots past the end hold what an earlier sequence left. They are not even loaded, as 0 times NaN is NaN.
        written = at < high
        slot = tl.load(own_blocks + at // _BLOCK, written, 0) * _BLOCK + at % _BLOCK
        place = (slot * KEY_HEADS + key_head)[:, None]
        key = tl.load(keys + place * KEY_WIDTH + key_column, written[:, None] & (key_column < KEY_WIDTH), 0.0)
        value = tl.load(
            values + place * VALUE_WIDTH + value_column, written[:, None] & (value_column < VALUE_WIDTH), 0.0
        )
        # "ieee" keeps float32 from being rounded to 10 bits. It has no bearing on 16-bit types.
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)  # tanh
        distance = position[:, None] - at[None, :]
        scores = tl.where(written[None, :] & (distance >= 0) & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * fade[:, None], input_precision="ieee")
        peak = new_peak

    wanted = live[:, None] & (value_column < VALUE_WIDTH)
    if SHARED_OUT:
        record = output + ((tile.to(tl.int64) * KEY_HEADS * GROUP + head) * shares + share) * (VALUE_WIDTH + 2)
        tl.store(record[:, None] + value_column, total, wanted)
        tl.store(record + VALUE_WIDTH, peak, live)
        tl.store(record + VALUE_WIDTH + 1, mass, live)
    else:
        result = output + (row * KEY_HEADS * GROUP + head) * VALUE_WIDTH
        tl.store(result[:, None] + value_column, total / mass[:, None], wanted)


@triton.jit(do_not_specialize=["tiles", "shares"])
def _merge_kernel(
    sums: tl.tensor,
    tiles: tl.tensor,
    output: tl.tensor,
    shares: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    """A record of `sums` is one share's weighted values, then its highest score, then the sum of its weights."""
    tile, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    share, column = tl.arange(0, SHARES), tl.arange(0, PADDED)
    record, live = sums + ((tile * HEADS + head) * shares + share) * (WIDTH + 2), share < shares
    totals = tl.load(record[:, None] + column[None, :], live[:, None] & (column[None, :] < WIDTH), 0.0)
    peaks, masses = tl.load(record + WIDTH, live, _FLOOR), tl.load(record + WIDTH + 1, live, 0.0)
    fade = tl.exp(peaks - tl.max(peaks, 0))
    merged = tl.sum(totals * fade[:, None], 0) / tl.sum(masses * fade, 0)
    tl.store(output + (tl.load(tiles + tile * _WORDS) * HEADS + head) * WIDTH + column, merged, column < WIDTH)
