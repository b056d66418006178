"""Reads the two packings that keep a matrix with its outputs last: GPTQ's and AWQ's. AutoRound writes both.

Each has `qweight` and `qzeros` as 32-bit words, and `scales` [groups, outputs]. GPTQ packs codes along the inputs, and
AWQ along the outputs.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .stored import FLOATS, Encoding, LazyWeight, StoredWeight, repack, unpack_bits
from .tensor import QuantizedTensor, Scheme

# The first two store each zero less one. GPTQModel subtracts from whole words, so a zero of 0 borrows from the next.
Packing = Literal["gptq", "gptqmodel", "gptq_v2", "awq"]

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word holds each of its eight outputs


def open_weight(stored: StoredWeight, encodings: Sequence[Encoding], packing: Packing) -> LazyWeight:
    stored.check_no_others("qweight", "qzeros", "scales", "g_idx")
    codes, scales = stored.check("qweight", [torch.int32]), stored.check("scales", FLOATS)
    if len(scales.shape) != 2 or 0 in scales.shape:
        raise stored.error(f"has its scales in the shape {list(scales.shape)}, and not [groups, outputs]")
    (num_groups, outputs), inputs = scales.shape, stored.in_features

    def meaning(each: Encoding) -> tuple[int, int] | None:
        shape = (inputs, _num_words(outputs, 4)) if packing == "awq" else (_num_words(inputs, each.bits), outputs)
        fits = codes.shape == shape and each.grid(outputs, inputs)[1] == num_groups
        return (each.bits, each.tile_in(outputs, inputs)[1]) if fits else None

    fitting = stored.choose(encodings, meaning)
    bits, group_size = fitting[0].bits, fitting[0].tile_in(outputs, inputs)[1]
    stored.check("qzeros", [torch.int32], [num_groups, _num_words(outputs, bits)])
    scheme = Scheme(
        name=fitting[0].name,
        bits=bits,
        group_size=group_size,
        scale_dtype=scales.dtype,
        zero=None,  # even if the config says `sym`: the makers' decoders go by the stored zeros
        is_permuted=stored.is_permuted("g_idx", fitting, group_size),
    )
    return LazyWeight(scheme, (outputs, inputs), lambda: _read(stored, scheme, outputs, packing))


def _read(stored: StoredWeight, scheme: Scheme, outputs: int, packing: Packing) -> QuantizedTensor:
    words, zero_words, inputs = stored.read("qweight"), stored.read("qzeros"), stored.in_features
    if packing == "gptqmodel" and scheme.bits != 3:
        zero_words = zero_words + sum(1 << shift for shift in range(0, 32, scheme.bits))
        packing = "gptq_v2"
    zeros = _unpack_awq(zero_words)[:outputs] if packing == "awq" else unpack_bits(zero_words, scheme.bits, outputs).T
    if packing in ("gptq", "gptqmodel"):  # a zero of 0 has wrapped round
        zeros = (zeros + 1) & ((1 << scheme.bits) - 1)

    def codes_of(rows: slice) -> Tensor:
        if packing == "awq":
            return _unpack_awq(words[:, rows.start // 8 : rows.stop // 8])[: outputs - rows.start]
        return unpack_bits(words[:, rows].contiguous().T, scheme.bits, inputs)

    parts = {"scales": stored.check_finite("scales", stored.read("scales")).T, "zeros": zeros}
    return repack(scheme, (outputs, inputs), codes_of, stored.read_permutation("g_idx", scheme), parts)


def _unpack_awq(words: Tensor) -> Tensor:
    """From [columns, outputs / 8] to [outputs, columns]."""
    words = words.contiguous().T.contiguous()  # the first copy gathers the columns, so that the second is in cache
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        codes[:, output] = (words >> 4 * nibble).bitwise_and_(15)
    return codes.flatten(0, 1)


def _num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)
