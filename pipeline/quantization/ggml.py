"""ggml's block types, which GGUF files hold, moved into our layout without decoding a weight.

Codes are handled as *quads*: 32-bit words that hold four consecutive codes, one to a byte.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .tensor import E2M1, QuantizedTensor, Scheme, byte_mask, pack_codes, row_slices

_IQ4 = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))

_Parts = dict[str, Tensor]  # a row for each block. "codes" are quads


@dataclass(frozen=True, slots=True)
class BlockType:
    scheme: Scheme
    field_bytes: tuple[int, ...]  # a block's fields, in the order in which `read` takes them
    read: Callable[..., _Parts]

    @property
    def num_weights(self) -> int:
        return self.scheme.block_size or self.scheme.group_size

    @property
    def num_bytes(self) -> int:
        return sum(self.field_bytes)


def repack(blocks: Tensor, into: QuantizedTensor) -> None:
    """`blocks` is uint8 [outputs, bytes] or [experts, outputs, bytes], of the type that `into`'s scheme is named for.

    `into` may be a view of some outputs of a larger weight.
    """
    if blocks.ndim > 2:
        for index, expert in enumerate(blocks):
            repack(expert, into.expert(index))
        return
    kind = BLOCK_TYPES[into.scheme.name]
    for rows in row_slices(into.shape):
        fields = blocks[rows].reshape(-1, kind.num_bytes).split(list(kind.field_bytes), dim=1)
        # Copies, because a field within a block is not aligned for a wider type.
        parts = kind.read(*(field.clone(memory_format=torch.contiguous_format) for field in fields))
        parts |= pack_codes(parts["codes"].view(torch.uint8), kind.scheme)
        for name, part in parts.items():
            target = into.parts[name][rows].view(torch.uint8)
            target.copy_(part.view(torch.uint8).reshape(target.shape))


def _quads(field: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold `run` consecutive codes in their lowest bits, the next `run` above those, and so on."""
    words = field.view(torch.int32).unflatten(1, (-1, run // 4))
    spread = torch.stack([words >> shift for shift in range(0, 8, bits)], dim=2)
    return spread.bitwise_and_(byte_mask(bits)).flatten(1)


def _in_order(field: Tensor, bits: int) -> Tensor:
    """The numbers that each byte holds, from its lowest bits up, one to a byte."""
    return torch.stack([field >> shift for shift in range(0, 8, bits)], dim=2).flatten(1) & ((1 << bits) - 1)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    """Bit i of `high` belongs to code i. The product moves a nibble's four bits to the four bytes of a word."""
    return _quads(low, 4, 16) | (_in_order(high, 4).int() * 0x00204081 & byte_mask(1)) << 4


def _negated(offsets: Tensor) -> Tensor:
    """Q4_1 and Q5_1 add what our layout subtracts."""
    return -offsets.view(torch.float16)


def _signed(six_bits: Tensor) -> Tensor:
    return six_bits.view(torch.int8) - 32


def _scales_and_mins(field: Tensor) -> _Parts:
    """Of Q4_K and Q5_K. The first four of each lie whole in a word, whose spare bits complete the other four."""
    scales, mins, nibbles = field.view(torch.int32).unbind(1)

    def eight(first: Tensor, low: Tensor) -> Tensor:
        return torch.stack([first & byte_mask(6), low & byte_mask(4) | (first >> 6 & byte_mask(2)) << 4], dim=1)

    return {"scales": eight(scales, nibbles), "mins": eight(mins, nibbles >> 4)}


def _nibbles(scale: Tensor, codes: Tensor) -> _Parts:
    return {"codes": _quads(codes, 4, 16), "scales": scale}


def _q4_1(scale: Tensor, offset: Tensor, codes: Tensor) -> _Parts:
    return {"codes": _quads(codes, 4, 16), "scales": scale, "mins": _negated(offset)}


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> _Parts:
    return {"codes": _five_bits(high, low), "scales": scale}


def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> _Parts:
    return {"codes": _five_bits(high, low), "scales": scale, "mins": _negated(offset)}


def _q8_0(scale: Tensor, codes: Tensor) -> _Parts:
    return {"codes": codes ^ 0x80, "scales": scale}


def _q2_k(scales: Tensor, codes: Tensor, block_scale: Tensor, block_min: Tensor) -> _Parts:
    return {"codes": _quads(codes, 2, 32), "scales": scales, "block_scales": block_scale, "block_mins": block_min}


def _q3_k(high: Tensor, low: Tensor, scales_low: Tensor, scales_high: Tensor, block_scale: Tensor) -> _Parts:
    codes = _quads(low, 2, 32) | _quads(high, 1, 32) << 2
    scales = _quads(scales_low, 4, 8) | _quads(scales_high, 2, 4) << 4
    return {"codes": codes, "scales": _signed(scales), "block_scales": block_scale}


def _q4_k(block_scale: Tensor, block_min: Tensor, scales: Tensor, codes: Tensor) -> _Parts:
    parts = {"codes": _quads(codes, 4, 32), "block_scales": block_scale, "block_mins": block_min}
    return parts | _scales_and_mins(scales)


def _q5_k(block_scale: Tensor, block_min: Tensor, scales: Tensor, high: Tensor, low: Tensor) -> _Parts:
    parts = _q4_k(block_scale, block_min, scales, low)
    parts["codes"] |= _quads(high, 1, 32) << 4
    return parts


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, block_scale: Tensor) -> _Parts:
    return {"codes": _quads(low, 4, 64) | _quads(high, 2, 32) << 4, "scales": scales, "block_scales": block_scale}


def _iq4_xs(block_scale: Tensor, scales_high: Tensor, scales_low: Tensor, codes: Tensor) -> _Parts:
    scales = _in_order(scales_low, 4) | _in_order(scales_high, 2) << 4
    return {"codes": _quads(codes, 4, 16), "scales": _signed(scales), "block_scales": block_scale}


def _one_level(name: str, bits: int, scale_dtype: torch.dtype = torch.float16, **rest: Any) -> Scheme:
    return Scheme(name=name, bits=bits, group_size=32, scale_dtype=scale_dtype, **rest)


def _two_levels(name: str, bits: int, group_size: int, has_mins: bool = False, **rest: Any) -> Scheme:
    dtype = torch.uint8 if has_mins else torch.int8
    return Scheme(
        name=name, bits=bits, group_size=group_size, scale_dtype=dtype, has_mins=has_mins, block_size=256, **rest
    )


BLOCK_TYPES = {
    kind.scheme.name: kind
    for kind in (
        BlockType(_one_level("Q4_0", 4, zero=8), (2, 16), _nibbles),
        BlockType(_one_level("Q4_1", 4, has_mins=True), (2, 2, 16), _q4_1),
        BlockType(_one_level("Q5_0", 5, zero=16), (2, 4, 16), _q5_0),
        BlockType(_one_level("Q5_1", 5, has_mins=True), (2, 2, 4, 16), _q5_1),
        BlockType(_one_level("Q8_0", 8, zero=128), (2, 32), _q8_0),
        BlockType(_two_levels("Q2_K", 2, 16, has_mins=True, mins_in_scales=True), (16, 64, 2, 2), _q2_k),
        BlockType(_two_levels("Q3_K", 3, 16, zero=4), (32, 64, 8, 4, 2), _q3_k),
        BlockType(_two_levels("Q4_K", 4, 32, has_mins=True), (2, 2, 12, 128), _q4_k),
        BlockType(_two_levels("Q5_K", 5, 32, has_mins=True), (2, 2, 12, 32, 128), _q5_k),
        BlockType(_two_levels("Q6_K", 6, 16, zero=32), (128, 64, 16, 2), _q6_k),
        BlockType(_one_level("IQ4_NL", 4, values=_IQ4), (2, 16), _nibbles),
        BlockType(_two_levels("IQ4_XS", 4, 32, values=_IQ4), (2, 2, 4, 128), _iq4_xs),
        BlockType(_one_level("MXFP4", 4, torch.float8_e8m0fnu, values=E2M1), (1, 16), _nibbles),
    )
}
