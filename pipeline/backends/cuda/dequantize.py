"""Widens a tile of a `QuantizedTensor` inside a Triton kernel, for every `Scheme`. The weights never leave the chip.

A matmul of few rows has time for only a handful of instructions for each weight, and a GPU converts integers slowly.
So codes become floats by having their bits moved into one, which also needs no FP8 hardware.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...quantization.tensor import CODE_ALIGNMENT, E2M1, QuantizedTensor, Scheme
from ...slow_paths import NoFastPath

_PARTS = ("codes", "high_codes", "scales", "zeros", "mins", "block_scales", "block_mins")
# Triton has no such types on every GPU, so kernels read their bytes.
_BYTE_FLOATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}
_PLAIN = Scheme(name="plain", bits=8, group_size=1, scale_dtype=torch.float32)

_ALIGNMENT = tl.constexpr(CODE_ALIGNMENT)
# The bits of the float 2 ** 23, whose last place is worth one. With a small integer in them, they are its sum with it.
_BIAS_BITS = tl.constexpr(0x4B000000)
_BIAS = tl.constexpr(float(1 << 23))


def weight_arguments(weight: Tensor | QuantizedTensor, tile_inputs: int) -> dict[str, object]:
    """What a kernel passes on to `load_weights`, by name. A plain tensor takes the place of the codes."""
    arguments: dict[str, object] = dict.fromkeys(_PARTS) | {"lifts": _lifts(weight.device)}
    if isinstance(weight, Tensor):
        return arguments | _constants(_PLAIN, weight.shape[-1], tile_inputs) | {"codes": weight, "VALUES": "plain"}
    for name, part in weight.parts.items():
        if name.endswith("codes"):
            arguments[name] = part.view(torch.int32)
        else:
            arguments[name] = part.view(torch.uint8) if part.dtype in _BYTE_FLOATS else part
    return arguments | _constants(weight.scheme, weight.in_features, tile_inputs)


@functools.cache
def _lifts(device: torch.device) -> Tensor:
    """For a plane with n codes to a word, entry n + i is the power of two that lifts code i to the top of its word.

    Kernels load these although they could compute them: Triton widens weights right in the tensor cores' registers only
    if all that goes into them is loaded or constant. Otherwise each tile takes a detour through shared memory.
    """
    lifts = torch.zeros(64, dtype=torch.int32, device=device)
    for bits in (1, 2, 4, 8):
        index = torch.arange(32 // bits, dtype=torch.int32, device=device)
        lifts[len(index) : 2 * len(index)] = 1 << (32 - bits - index % 4 * 8 - index // 4 * bits)
    return lifts


@functools.cache
def _constants(scheme: Scheme, inputs: int, tile_inputs: int) -> dict[str, object]:
    values, table = _encode_values(scheme)
    sizes = [size for size in (scheme.group_size, scheme.block_size) if 0 < size < inputs]
    return {
        "INPUTS": inputs,
        "LOW_BITS": scheme.planes[0],
        "BITS": scheme.bits,
        "VALUES": values,
        "TABLE": table,
        "ZERO": scheme.zero or 0,
        "GROUP": scheme.group_size,
        "BLOCK": scheme.block_size,
        "RUN": math.gcd(tile_inputs, *sizes),
        "SCALE_TYPE": "nibbles" if scheme.mins_in_scales else _BYTE_FLOATS.get(scheme.scale_dtype, "native"),
        "BLOCK_TYPE": _BYTE_FLOATS.get(scheme.block_dtype, "native"),
        "BLOCK_DIVIDES": scheme.block_divides,
    }


def _encode_values(scheme: Scheme) -> tuple[str, int]:
    """How codes are decoded, and any table as one integer with its first entry lowest, to be compiled in."""
    if isinstance(scheme.values, str):
        return scheme.values, 0
    if scheme.values == E2M1:
        return "e2m1", 0
    if not all(value in range(-128, 128) for value in scheme.values):
        raise NoFastPath("their table of values is not one of 8-bit integers")
    return "byte_table", int.from_bytes(bytes(int(value) + 128 for value in scheme.values), "little")


@triton.jit
def load_weights(
    output: tl.tensor,
    start: tl.tensor,
    codes: tl.tensor,
    high_codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    mins: tl.tensor,
    block_scales: tl.tensor,
    block_mins: tl.tensor,
    lifts: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    TABLE: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    BLOCK_TYPE: tl.constexpr,
    BLOCK_DIVIDES: tl.constexpr,
) -> tl.tensor:
    """[outputs, WIDTH]: the weights of `output`, an int64 column, from input `start` on. Those past the end are finite.

    A *run* is as many inputs as are sure to share their group and their block. Scales are loaded once for each.
    """
    if VALUES == "plain":
        weights = _load_columns(codes, output, start + tl.arange(0, WIDTH), INPUTS, INPUTS % WIDTH != 0, 0.0)
    else:
        code = _load_plane(codes, lifts, output, start, WIDTH, INPUTS, LOW_BITS)
        if high_codes is not None:
            code += _load_plane(high_codes, lifts, output, start, WIDTH, INPUTS, BITS - LOW_BITS) << LOW_BITS
        value, bias = _decode(code, VALUES, TABLE)

        scale = _load_runs(scales, output, start, WIDTH, INPUTS, GROUP, RUN)
        minimum = None
        if SCALE_TYPE == "nibbles":
            minimum, scale = (scale >> 4).to(tl.float32), scale & 15
        elif mins is not None:
            minimum = _to_float(_load_runs(mins, output, start, WIDTH, INPUTS, GROUP, RUN), SCALE_TYPE)
        scale = _to_float(scale, SCALE_TYPE)
        if block_scales is not None:
            block_scale = _to_float(_load_runs(block_scales, output, start, WIDTH, INPUTS, BLOCK, RUN), BLOCK_TYPE)
            scale = scale / block_scale if BLOCK_DIVIDES else scale * block_scale
        if block_mins is not None:
            minimum *= _to_float(_load_runs(block_mins, output, start, WIDTH, INPUTS, BLOCK, RUN), BLOCK_TYPE)

        value = tl.reshape(value, [output.shape[0], WIDTH // RUN, RUN])
        if zeros is not None:
            value -= (_load_runs(zeros, output, start, WIDTH, INPUTS, GROUP, RUN).to(tl.float32) + bias)[:, :, None]
        else:
            value -= bias + ZERO
        value *= scale[:, :, None]
        if minimum is not None:
            value -= minimum[:, :, None]
        weights = tl.reshape(value, [output.shape[0], WIDTH])
    return weights


@triton.jit
def _load_columns(
    part: tl.tensor, output: tl.tensor, column: tl.tensor, LENGTH: tl.constexpr, RAGGED: tl.constexpr, PAD: tl.constexpr
) -> tl.tensor:
    source = part + output * LENGTH + column[None, :]
    return tl.load(source, column[None, :] < LENGTH, PAD) if RAGGED else tl.load(source)


@triton.jit
def _load_plane(
    plane: tl.tensor,
    lifts: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Loads whole words, and undoes `pack_codes`."""
    PER_WORD: tl.constexpr = 32 // BITS
    PADDED: tl.constexpr = (INPUTS + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    word = start // WIDTH * (WIDTH // PER_WORD) + tl.arange(0, WIDTH // PER_WORD)
    words = _load_columns(plane, output, word, PADDED // PER_WORD, PADDED % WIDTH != 0, 0)
    lifted = words[:, :, None] * tl.load(lifts + PER_WORD + tl.arange(0, PER_WORD))[None, None, :]
    code = (lifted.to(tl.uint32, bitcast=True) >> (32 - BITS)).to(tl.int32, bitcast=True)
    return tl.reshape(code, [output.shape[0], WIDTH])


@triton.jit
def _load_runs(
    part: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Each run's entry, or the one that all share, from a part that has one for every `SIZE` inputs."""
    run = tl.arange(0, WIDTH // RUN)
    if SIZE >= INPUTS:
        column = tl.arange(0, 1)
    elif SIZE % WIDTH == 0:
        column = start // SIZE + tl.arange(0, 1)
    elif SIZE == RUN:  # spelled so that the compiler sees consecutive entries
        column = start // WIDTH * (WIDTH // RUN) + run
    else:
        column = (start + run * RUN) // SIZE
    # Padded with a number that can be divided by.
    return _load_columns(part, output, column, (INPUTS + SIZE - 1) // SIZE, INPUTS % WIDTH != 0, 1)


@triton.jit
def _decode(code: tl.tensor, VALUES: tl.constexpr, TABLE: tl.constexpr) -> tl.tensor:
    """Each code's value plus a bias, and that bias, which is then removed along with the zero."""
    bias = 0.0
    if VALUES == "integer":
        value, bias = (code + _BIAS_BITS).to(tl.float32, bitcast=True), _BIAS
    elif VALUES == "e4m3":
        value = _small_float(code, 4, 3)
    elif VALUES == "e2m1":
        value = _small_float(code, 2, 1)
    else:
        half = tl.where(code < 8, tl.full([], TABLE % (1 << 64), tl.uint64), tl.full([], TABLE >> 64, tl.uint64))
        entry = (half >> ((code & 7) * 8).to(tl.uint64)).to(tl.int32) & 255
        value, bias = (entry | _BIAS_BITS).to(tl.float32, bitcast=True), _BIAS + 128
    return value, bias


@triton.jit
def _small_float(code: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Puts the sign, exponent and mantissa where float32 has its own, and corrects the exponent's bias.

    Subnormal codes become subnormal floats, which a GPU multiplies exactly.
    """
    SIZE: tl.constexpr = EXPONENT + MANTISSA
    # The arithmetic shift copies the sign into the exponent's unused bits, which the mask clears.
    bits = ((code << (31 - SIZE)) >> (8 - EXPONENT)) & ((((1 << SIZE) - 1) << (23 - MANTISSA)) - 0x80000000)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << (EXPONENT - 1)))


@triton.jit
def _to_float(stored: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == "e4m3":
        number = _small_float(stored.to(tl.int32), 4, 3)
    elif TYPE == "e8m0":  # the smallest, 2 ** -127, is subnormal
        number = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        number = stored.to(tl.float32)
    return number
