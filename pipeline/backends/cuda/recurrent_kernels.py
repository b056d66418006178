"""The kernels of mixers, in Triton: a causal convolution, the gated delta rule and Mamba 2's scan.

A program holds one strip of a state in registers while a segment's rows pass, so it reads and writes the state once,
in place. It takes the segments of one *lane*, in order. Lanes run at the same time, so segments that depend on each
other must share one. All compute in float32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...model.hf_recurrences import NORM_EPSILON, Recurrences
from ...model.kv_cache import StateCache, StateName
from ...slow_paths import NoFastPath

# A table is where each lane's segments start, where the last lane's end, and then the segments.
MAX_LANES = 64  # enough to fill any GPU, and few enough that the idle lanes of a padded step cost little
SEGMENT_WORDS = 4  # its first row, its number of rows, its source and its target
NO_SOURCE = -1

_STRIP = 4096  # floats of a state, which is 32 registers for each thread
_CONV_ROWS, _CONV_CHANNELS = 8, 128  # more rows would take registers, and so programs, from the decodes

_SEGMENTS = tl.constexpr(MAX_LANES + 1)
_WORDS = tl.constexpr(SEGMENT_WORDS)
_EPSILON = tl.constexpr(NORM_EPSILON)


class TritonRecurrences(Recurrences):
    """Takes nothing from the host but shapes. Rows that are in no segment give zeros."""

    def __init__(self, table: Tensor, cache: StateCache) -> None:
        self._table = table
        self._states = cache.tensors

    def convolve(self, state: StateName, conv1d: nn.Conv1d, inputs: Tensor, activation: str | None) -> Tensor:
        channels, size, is_silu = inputs.shape[2], conv1d.kernel_size[0], activation in ("silu", "swish")
        output, width = inputs.new_zeros(inputs.shape), min(_CONV_CHANNELS, triton.next_power_of_2(channels))
        _convolution_kernel[triton.cdiv(channels, width), _num_lanes(inputs)](
            *(self._table, self._state(state, channels, size), *_rows(inputs), conv1d.weight.contiguous()),
            *(conv1d.bias, output),
            CHANNELS=channels,
            SIZE=size,
            SIZE_PADDED=triton.next_power_of_2(size),
            ROWS=_CONV_ROWS,
            WIDTH=width,
            SILU=is_silu,
        )
        return output if is_silu or activation is None else ACT2FN[activation](output)

    def delta_rule(
        self, state: StateName, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, normalizes: bool
    ) -> Tensor:
        (key_heads, key_dim), (heads, value_dim) = key.shape[2:], value.shape[2:]
        output, width = query.new_zeros(value.shape), _strip_width(value_dim, key_dim)
        _delta_rule_kernel[triton.cdiv(value_dim, width), heads, _num_lanes(value)](
            *(self._table, self._state(state, heads, key_dim, value_dim)),
            *(argument for each in (query, key, value, g, beta) for argument in _rows(each)),
            *(output, key_dim**-0.5),
            HEADS=heads,
            GROUP=heads // key_heads,
            KEY_DIM=key_dim,
            KEY_PADDED=triton.next_power_of_2(key_dim),
            VALUE_DIM=value_dim,
            WIDTH=width,
            NORMALIZES=normalizes,
            DECAYS_BY_CHANNEL=g.shape != beta.shape,
        )
        return output

    def scan(self, state: StateName, module: Any, inputs: Tensor, b: Tensor, c: Tensor, dt: Tensor) -> Tensor:
        heads, head_dim, size = module.num_heads, module.head_dim, module.ssm_state_size
        output, width = inputs.new_zeros(inputs.shape, dtype=torch.float32), _strip_width(head_dim, size)
        _scan_kernel[triton.cdiv(head_dim, width), heads, _num_lanes(inputs)](
            *(self._table, self._state(state, heads, head_dim, size)),
            *(argument for each in (inputs, b, c, dt) for argument in _rows(each)),
            *(each.contiguous() for each in (module.dt_bias, module.A_log, module.D)),
            *(output, *map(float, module.time_step_limit)),
            HEADS=heads,
            GROUP=heads // module.n_groups,
            HEAD_DIM=head_dim,
            WIDTH=width,
            SIZE=size,
            SIZE_PADDED=triton.next_power_of_2(size),
        )
        return output

    def _state(self, name: StateName, *shape: int) -> Tensor:
        if (slots := self._states.get(name)) is None or slots.shape[1:] != shape:
            raise NoFastPath("its mixer's state does not have the shape that the kernels take")
        return slots


def _num_lanes(packed: Tensor) -> int:
    return min(packed.shape[1], MAX_LANES)


def _strip_width(columns: int, column_size: int) -> int:
    return min(triton.next_power_of_2(columns), max(1, _STRIP // triton.next_power_of_2(column_size)))


def _rows(packed: Tensor) -> tuple[Tensor, int]:
    """[1, rows, ...] with dense rows, and their stride. Most are columns of a wider matrix, and are not copied."""
    rows = packed[0] if packed[0, 0].is_contiguous() else packed[0].contiguous()
    # One row can have any stride, and Triton would compile anew for an odd one.
    return rows, rows.stride(0) if len(rows) > 1 else 0


@triton.jit
def _segment(table: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    record = table + _SEGMENTS + index * _WORDS
    return tl.load(record), tl.load(record + 1), tl.load(record + 2), tl.load(record + 3)


@triton.jit
def _save(states: tl.tensor, values: tl.tensor, valid: tl.tensor) -> None:
    # Another thread of the program may be yet to read what this overwrites, or may read it for the next segment.
    tl.debug_barrier()
    tl.store(states, values, valid)
    tl.debug_barrier()


@triton.jit
def _history(
    earlier: tl.tensor, inputs: tl.tensor, stride: tl.tensor, at: tl.tensor, has_earlier: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """The inputs at these rows of a segment. Those before its first are in its state, which ends at `earlier`."""
    if earlier is None:
        found = tl.load(inputs + at * stride, valid, 0.0).to(tl.float32)
    else:
        found = tl.load(earlier + at, valid & has_earlier & (at < 0), 0.0).to(tl.float32)
        found += tl.load(inputs + at * stride, valid & (at >= 0), 0.0).to(tl.float32)
    return found


@triton.jit
def _convolved(
    earlier: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    has_earlier: tl.tensor,
    valid: tl.tensor,
    taps: tl.tuple,
    bias: tl.tensor,
    SIZE: tl.constexpr,
    SILU: tl.constexpr,
) -> tl.tensor:
    """The outputs at these rows of a segment."""
    sums = tl.full(valid.shape, 0.0, tl.float32)
    for tap in tl.static_range(SIZE):
        sums += taps[tap].to(tl.float32) * _history(earlier, inputs, stride, row + (tap + 1 - SIZE), has_earlier, valid)
    sums += bias
    if SILU:
        sums = sums.to(taps[0].dtype).to(tl.float32)  # as the mixer's own code rounds them
        sums *= tl.sigmoid(sums)
    return sums


@triton.jit
def _convolution_kernel(
    table: tl.tensor,
    states: tl.tensor,
    inputs: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    channel, lane = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :], table + tl.program_id(1)
    is_channel, place = channel < CHANNELS, tl.arange(0, SIZE_PADDED)[:, None]
    taps: tl.tuple = ()
    for tap in tl.static_range(SIZE):
        taps += (tl.load(weight + channel * SIZE + tap, is_channel, 0.0),)
    offset = 0.0 if bias is None else tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
    for index in range(tl.load(lane), tl.load(lane + 1)):
        first, length, source, target = _segment(table, index)
        earlier, own = states + (source * CHANNELS + channel + 1) * SIZE, inputs + first * stride + channel
        results, valid = output + first * CHANNELS + channel, (place < length) & is_channel
        sums = _convolved(earlier, own, stride, place, source >= 0, valid, taps, offset, SIZE, SILU)
        tl.store(results + place * CHANNELS, sums, valid)
        # The rest of a prompt needs no state. Without it, the compiler needs no barrier in a pass.
        for start in range(SIZE_PADDED, length, ROWS):
            row = start + tl.arange(0, ROWS)[:, None]
            wanted = (row < length) & is_channel
            rest = _convolved(None, own, stride, row, None, wanted, taps, offset, SIZE, SILU)
            tl.store(results + row * CHANNELS, rest, wanted)
        is_kept = (place < SIZE) & is_channel
        latest = _history(earlier, own, stride, length - SIZE + place, source >= 0, is_kept)
        _save(states + (target * CHANNELS + channel) * SIZE + place, latest, is_kept)


@triton.jit
def _delta_rule_kernel(
    table: tl.tensor,
    states: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    log_decays: tl.tensor,
    decay_stride: tl.tensor,
    betas: tl.tensor,
    beta_stride: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMALIZES: tl.constexpr,
    DECAYS_BY_CHANNEL: tl.constexpr,
) -> None:
    head, lane = tl.program_id(1), table + tl.program_id(2)
    channel, column = tl.arange(0, KEY_PADDED), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    is_channel, is_column = channel < KEY_DIM, column < VALUE_DIM
    in_keys, in_values = head // GROUP * KEY_DIM + channel, head * VALUE_DIM + column
    strip = states + (head * KEY_DIM + channel[:, None]) * VALUE_DIM + column[None, :]
    valid = is_channel[:, None] & is_column[None, :]
    for index in range(tl.load(lane), tl.load(lane + 1)):
        first, length, source, target = _segment(table, index)
        state = tl.load(strip + source * (HEADS * KEY_DIM * VALUE_DIM), valid & (source >= 0), 0.0).to(tl.float32)
        for row in range(first, first + length):
            query = tl.load(queries + row * query_stride + in_keys, is_channel, 0.0).to(tl.float32)
            key = tl.load(keys + row * key_stride + in_keys, is_channel, 0.0).to(tl.float32)
            value = tl.load(values + row * value_stride + in_values, is_column, 0.0).to(tl.float32)
            beta = tl.load(betas + row * beta_stride + head).to(tl.float32)
            if DECAYS_BY_CHANNEL:
                log_decay = tl.load(log_decays + row * decay_stride + head * KEY_DIM + channel, is_channel, 0.0)
                state *= tl.exp(log_decay.to(tl.float32))[:, None]
            else:
                state *= tl.exp(tl.load(log_decays + row * decay_stride + head).to(tl.float32))
            if NORMALIZES:
                query *= tl.rsqrt(tl.sum(query * query, 0) + _EPSILON)
                key *= tl.rsqrt(tl.sum(key * key, 0) + _EPSILON)
            correction = (value - tl.sum(state * key[:, None], 0)) * beta
            state += key[:, None] * correction[None, :]
            result = tl.sum(state * query[:, None], 0) * scale
            tl.store(output + row * (HEADS * VALUE_DIM) + in_values, result, is_column)
        _save(strip + target * (HEADS * KEY_DIM * VALUE_DIM), state, valid)


@triton.jit
def _scan_kernel(
    table: tl.tensor,
    states: tl.tensor,
    inputs: tl.tensor,
    input_stride: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    c: tl.tensor,
    c_stride: tl.tensor,
    dt: tl.tensor,
    dt_stride: tl.tensor,
    dt_bias: tl.tensor,
    a_log: tl.tensor,
    d: tl.tensor,
    output: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
) -> None:
    head, lane = tl.program_id(1), table + tl.program_id(2)
    channel, place = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.arange(0, SIZE_PADDED)
    is_channel, is_place = channel < HEAD_DIM, place < SIZE
    in_heads, in_groups = head * HEAD_DIM + channel, head // GROUP * SIZE + place
    strip, valid = states + in_heads[:, None] * SIZE + place[None, :], is_channel[:, None] & is_place[None, :]
    bias, skip = tl.load(dt_bias + head).to(tl.float32), tl.load(d + head).to(tl.float32)
    rate = -tl.exp(tl.load(a_log + head).to(tl.float32))
    for index in range(tl.load(lane), tl.load(lane + 1)):
        first, length, source, target = _segment(table, index)
        state = tl.load(strip + source * (HEADS * HEAD_DIM * SIZE), valid & (source >= 0), 0.0).to(tl.float32)
        for row in range(first, first + length):
            given = tl.load(inputs + row * input_stride + in_heads, is_channel, 0.0).to(tl.float32)
            written = tl.load(b + row * b_stride + in_groups, is_place, 0.0).to(tl.float32)
            read = tl.load(c + row * c_stride + in_groups, is_place, 0.0).to(tl.float32)
            step = tl.load(dt + row * dt_stride + head).to(tl.float32) + bias
            step = tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step)))  # softplus
            step = tl.minimum(tl.maximum(step, min_step), max_step)
            state = state * tl.exp(step * rate) + (given * step)[:, None] * written[None, :]
            result = tl.sum(state * read[None, :], 1) + given * skip
            tl.store(output + row * (HEADS * HEAD_DIM) + in_heads, result, is_channel)
        _save(strip + target * (HEADS * HEAD_DIM * SIZE), state, valid)
