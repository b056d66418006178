"""What lies between a Llama layer's matrix products, as one Triton kernel each. All compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_COLUMNS = 1024


def rms_norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    rows = rows.contiguous()
    output, width = torch.empty_like(rows), rows.shape[1]
    padded = triton.next_power_of_2(width)
    with torch.cuda.device_of(rows):
        _norm_kernel[(len(rows),)](
            rows, weight, output, float(epsilon), WIDTH=width, PADDED=padded, num_warps=8 if padded > 2048 else 4
        )
    return output


def rotate(
    heads: Tensor, cos: Tensor, sin: Tensor, query_heads: int, norms: tuple[Tensor, Tensor] | None, epsilon: float
) -> Tensor:
    """Rotary positions for [rows, query heads and then key heads, width], after each head's RMS norm, if any."""
    rows, count, width = heads.shape
    if heads.stride()[1:] != (width, 1) or not cos.shape == sin.shape == (rows, width) or width % 2:
        raise ValueError(f"cannot rotate heads of shape {tuple(heads.shape)} by angles of shape {tuple(cos.shape)}")
    output = heads.new_empty(heads.shape)
    with torch.cuda.device_of(heads):
        _rotate_kernel[rows, count](
            *(heads, heads.stride(0), cos.contiguous(), sin.contiguous(), output),
            *(norms or (None, None)),
            float(epsilon),
            HEADS=count,
            QUERY_HEADS=query_heads,
            WIDTH=width,
            PADDED=triton.next_power_of_2(width),
            num_warps=1,
        )
    return output


def gate(both: Tensor) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    rows, width = len(both), both.shape[1] // 2
    output = both.new_empty(rows, width)
    with torch.cuda.device_of(both):
        _gate_kernel[rows, triton.cdiv(width, _GATE_COLUMNS)](
            both.contiguous(), output, WIDTH=width, COLUMNS=_GATE_COLUMNS
        )
    return output


@triton.jit
def _norm_kernel(
    rows: tl.tensor, weight: tl.tensor, output: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    column = tl.arange(0, PADDED)
    place, live = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = tl.load(rows + place, live, 0.0).to(tl.float32)
    gain = tl.load(weight + column, live, 0.0).to(tl.float32)
    tl.store(output + place, row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon) * gain, live)


@triton.jit
def _rotate_kernel(
    heads: tl.tensor,
    row_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    opposite, live = (column + WIDTH // 2) % WIDTH, column < WIDTH
    source = heads + row * row_stride + head * WIDTH
    own = tl.load(source + column, live, 0.0).to(tl.float32)
    other = tl.load(source + opposite, live, 0.0).to(tl.float32)
    if query_norm is not None:
        shrink, is_query = tl.rsqrt(tl.sum(own * own, 0) / WIDTH + epsilon), head < QUERY_HEADS
        own_gain = tl.where(is_query, tl.load(query_norm + column, live, 0.0), tl.load(key_norm + column, live, 0.0))
        other_gain = tl.where(is_query, tl.load(query_norm + opposite), tl.load(key_norm + opposite))
        own *= shrink * own_gain.to(tl.float32)
        other *= shrink * other_gain.to(tl.float32)
    cosine = tl.load(cos + row * WIDTH + column, live, 0.0).to(tl.float32)
    sine = tl.load(sin + row * WIDTH + column, live, 0.0).to(tl.float32)
    turned = own * cosine + tl.where(column < WIDTH // 2, -other, other) * sine
    tl.store(output + (row * HEADS + head) * WIDTH + column, turned, live)


@triton.jit
def _gate_kernel(both: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source, live = both + row * 2 * WIDTH + column, column < WIDTH
    new_sequence = tl.load(source, live, 0.0).to(tl.float32)
    passing = tl.load(source + WIDTH, live, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, new_sequence * tl.sigmoid(new_sequence) * passing, live)
