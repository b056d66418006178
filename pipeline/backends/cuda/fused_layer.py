"""A Llama layer in eleven kernels, not forty: even in a graph each one costs microseconds.

What lies between its matmuls is one Triton kernel each. All compute in float32. Any other MLP than Llama's, such as a
mixture, runs its own code.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ...model.hf_attention import AttentionInputs, BoundMask
from ..llama import LlamaLayer
from .linear import merge

_GATE_COLUMNS = 1024


class FusedLayer(nn.Module):
    """Is called as the model's own layer is, and shares its weights. Works in place."""

    def __init__(self, parts: LlamaLayer) -> None:
        super().__init__()
        self._parts = parts
        # One large matmul keeps the memory busier than several small ones.
        self._qkv_proj, self._o_proj = merge(parts.attention[:3]), parts.attention[3]
        self._gate_up_proj = merge(parts.swiglu[:2]) if parts.swiglu else None

    @property
    def is_whole(self) -> bool:
        """Whether none of the model's own code is left in it."""
        return self._gate_up_proj is not None

    def forward(
        self, hidden: Tensor, *, attention_mask: BoundMask, position_embeddings: tuple[Tensor, Tensor], **_: object
    ) -> Tensor:
        parts, rows = self._parts, hidden[0]
        normed = rms_norm(rows, parts.norms[0], parts.eps)
        _add_to_residual(rows, self._o_proj, self._attend(normed, attention_mask, *position_embeddings))
        normed = rms_norm(rows, parts.norms[1], parts.eps)
        if self._gate_up_proj is None:
            output = parts.mlp(normed[None])
            return hidden.add_(output if isinstance(output, Tensor) else output[0])
        _add_to_residual(rows, parts.swiglu[2], silu_and_mul(self._gate_up_proj(normed)))
        return hidden

    def _attend(self, normed: Tensor, mask: BoundMask, cos: Tensor, sin: Tensor) -> Tensor:
        parts = self._parts
        heads = self._qkv_proj(normed).view(len(normed), -1, parts.head_dim)
        num_rotated = parts.num_heads + parts.num_kv_heads
        rotated = rotate(heads[:, :num_rotated], cos[0], sin[0], parts.num_heads, parts.head_norms, parts.eps)
        inputs = AttentionInputs(
            query=rotated[:, : parts.num_heads],
            key=rotated[:, parts.num_heads :],
            value=heads[:, num_rotated:],
            scale=parts.scale,
            window=parts.window,
            is_chunked=mask.is_chunked,
        )
        return mask.attend(inputs).flatten(1)


def _add_to_residual(rows: Tensor, linear: nn.Module, inputs: Tensor) -> None:
    if type(linear) is nn.Linear and linear.bias is None and not linear._forward_hooks:
        rows.addmm_(inputs, linear.weight.T)  # the sum comes free with the product
    else:
        rows.add_(linear(inputs))


def rms_norm(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows = rows.contiguous()
    output, width = torch.empty_like(rows), rows.shape[1]
    padded = triton.next_power_of_2(width)
    with torch.cuda.device_of(rows):
        _norm_kernel[(len(rows),)](
            rows, weight, output, float(eps), WIDTH=width, PADDED=padded, num_warps=8 if padded > 2048 else 4
        )
    return output


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, query_heads: int, norms: tuple[Tensor, ...], eps: float) -> Tensor:
    """Rotary positions for [rows, query heads and then KV heads, width], after each head's RMS norm, if any."""
    rows, count, width = heads.shape
    if heads.stride()[1:] != (width, 1) or not cos.shape == sin.shape == (rows, width) or width % 2:
        raise ValueError(f"cannot rotate heads of shape {tuple(heads.shape)} by angles of shape {tuple(cos.shape)}")
    output = heads.new_empty(heads.shape)
    with torch.cuda.device_of(heads):
        _rotate_kernel[rows, count](
            *(heads, heads.stride(0), cos.contiguous(), sin.contiguous(), output),
            *(norms or (None, None)),
            float(eps),
            HEADS=count,
            QUERY_HEADS=query_heads,
            WIDTH=width,
            PADDED=triton.next_power_of_2(width),
            num_warps=1,
        )
    return output


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """SiLU of the first half of each row, times the second half."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    with torch.cuda.device_of(gate_up):
        _silu_and_mul_kernel[rows, triton.cdiv(width, _GATE_COLUMNS)](
            gate_up.contiguous(), output, WIDTH=width, COLUMNS=_GATE_COLUMNS
        )
    return output


@triton.jit
def _norm_kernel(
    rows: tl.tensor, weight: tl.tensor, output: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> None:
    column = tl.arange(0, PADDED)
    offset, valid = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = tl.load(rows + offset, valid, 0.0).to(tl.float32)
    gain = tl.load(weight + column, valid, 0.0).to(tl.float32)
    tl.store(output + offset, row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * gain, valid)


@triton.jit
def _rotate_kernel(
    heads: tl.tensor,
    row_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    output: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    opposite, valid = (column + WIDTH // 2) % WIDTH, column < WIDTH
    source = heads + row * row_stride + head * WIDTH
    own = tl.load(source + column, valid, 0.0).to(tl.float32)
    other = tl.load(source + opposite, valid, 0.0).to(tl.float32)
    if query_norm is not None:
        inverse_rms, is_query = tl.rsqrt(tl.sum(own * own, 0) / WIDTH + eps), head < QUERY_HEADS
        own_gain = tl.where(is_query, tl.load(query_norm + column, valid, 0.0), tl.load(key_norm + column, valid, 0.0))
        other_gain = tl.where(is_query, tl.load(query_norm + opposite), tl.load(key_norm + opposite))
        own *= inverse_rms * own_gain.to(tl.float32)
        other *= inverse_rms * other_gain.to(tl.float32)
    cosine = tl.load(cos + row * WIDTH + column, valid, 0.0).to(tl.float32)
    sine = tl.load(sin + row * WIDTH + column, valid, 0.0).to(tl.float32)
    rotated = own * cosine + tl.where(column < WIDTH // 2, -other, other) * sine
    tl.store(output + (row * HEADS + head) * WIDTH + column, rotated, valid)


@triton.jit
def _silu_and_mul_kernel(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source, valid = gate_up + row * 2 * WIDTH + column, column < WIDTH
    gate = tl.load(source, valid, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, valid, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, gate * tl.sigmoid(gate) * up, valid)
