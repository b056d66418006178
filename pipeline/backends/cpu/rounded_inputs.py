"""`--dtype int8`: quantised weights against inputs that are rounded to 8 bits, in integer arithmetic, on x86.

Each 32 inputs of a row have a scale of their own, so the rows of a batch cannot change each other.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .int8_weights import multiply_add_pairs
from .jit.functions import absolute, fma, fold, maximum, rounded, total, zeros
from .jit.language import Index, Pointer, Value, constant, in_register, intrinsic, loop, select
from .jit.target import Target
from .matmul import STRIP, Count, Reader, RowFormat, Tile
from .quantized_weights import QUADS, RUN, QuantizedFormat

_MAX_INPUT = 127
_MAX_INT16 = 32_767
# In floats: a run's codes, their scale, and the negated sums of its first half, its second half and all of it.
_SCALE, _HALF_SUMS, _SUM, _ENTRY = RUN // 4, RUN // 4 + 1, RUN // 4 + 3, RUN // 4 + 4


@dataclass(frozen=True)
class Int8Rows(RowFormat):
    """For each run, an entry for each row."""

    def row_bytes(self, width: Count) -> Count:
        return width // RUN * _ENTRY * torch.float32.itemsize

    def max_height(self, target: Target) -> int:
        return 32  # rows take no registers

    def pack(self, read: Reader, width: Value, tile: Pointer, height: Value, row: Value) -> None:
        for run in loop(0, width // RUN):
            entry = tile.view(torch.float32) + (run * height + row) * _ENTRY
            strips = [read(run * RUN + start) for start in range(0, RUN, STRIP)]
            first, second, third, fourth = map(absolute, strips)
            peak = fold(maximum(maximum(first, second), maximum(third, fourth)), maximum)
            # The product is 0, or NaN if any input is not finite, which rounding would hide.
            scale = maximum(peak / float(_MAX_INPUT), 1e-30) + total(first + second + third + fourth) * 0.0
            codes = [rounded(strip * (1.0 / scale), torch.int8) for strip in strips]
            for index, each in enumerate(codes):
                entry.view(torch.int8)[index * STRIP] = each
            sums = [total(a.to(torch.int32) + b.to(torch.int32)) for a, b in (codes[:2], codes[2:])]
            entry[_SCALE] = scale
            for index, each in enumerate([*sums, sums[0] + sums[1]]):
                entry[_HALF_SUMS + index] = (0 - each).to(torch.float32) * scale


@dataclass(frozen=True)
class RoundedInputsFormat(QuantizedFormat):
    """The same weights. A vector's codes for a run stay in registers while all of a tile's rows pass."""

    @property
    def rows(self) -> RowFormat:
        return Int8Rows()

    def shapes(self, target: Target, height: Value) -> Iterator[tuple[Index, int]]:
        yield height, self.num_streams

    def sum_tile(self, tile: Tile, height: Index, panels: list[Value], sums: Pointer) -> None:
        target, lanes, count, per_chunk = tile.target, tile.target.lanes, 2 * len(panels), self.chunk // 4
        largest = 255 if isinstance(self.scheme.values, tuple) else (1 << self.scheme.bits) - 1
        # Products are added in int16 for as long as that cannot overflow. Whole bytes have to be made signed first.
        at_once = min(_MAX_INT16 // (2 * largest * _MAX_INPUT), per_chunk)
        for index in loop(0, height * count):
            sums[index * lanes] = zeros(lanes)
        for number, run, records in self.runs(tile, panels):
            entries = tile.rows.view(torch.float32) + number * height * _ENTRY
            for vector, record in enumerate(records):
                quads = [quad.view(torch.int8) ^ (0 if at_once else -128) for quad in record.quads(run)]
                quads = [in_register(quad, target) for quad in quads]
                record.prefetch(run * RUN + vector % 2 * (RUN // 2), RUN // 2)
                terms = []
                for start in range(0, RUN, self.chunk):
                    at = run * RUN + start
                    scale, zero, low = record.scale(at), record.zero(at), record.min(at)
                    if not at_once:
                        zero = (0.0 if zero is None else zero) - 128.0
                    if isinstance(zero, Value) or zero:
                        low = scale * zero if low is None else fma(scale, zero, low)
                    terms.append((start // 4, scale, low))
                for row in loop(0, height):
                    entry, own = entries + row * _ENTRY, sums + (row * count + vector) * lanes
                    summed = own.load(lanes)
                    for first, scale, low in terms:
                        dot = _dot(target, quads[first : first + per_chunk], entry.view(torch.int32) + first, at_once)
                        summed = fma(dot.to(torch.float32), scale * entry[_SCALE], summed)
                        if low is not None:
                            summed = fma(low, entry[_SUM if per_chunk == QUADS else _HALF_SUMS + first // 4], summed)
                    own.store(summed)


def _dot(target: Target, quads: list[Value], inputs: Pointer, at_once: int) -> Value:
    """In int32. If `at_once` is 0, the codes are signed."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if target.vectors == "avx512" else "llvm.x86.avx2.pmadd.ub.sw"
    products = []
    for index, codes in enumerate(quads):
        x = inputs[index].broadcast(target.lanes).view(torch.int8)
        if not at_once:
            codes, x = select(codes < 0, 0 - codes, codes), _with_sign(target, x, codes)
        products.append(intrinsic(name, codes, x, returns=torch.int16))
    ones, step = constant(1, torch.int16).broadcast(2 * target.lanes), max(at_once, 1)
    runs = [products[start : start + step] for start in range(0, len(products), step)]
    first, *others = (multiply_add_pairs(target, sum(run[1:], run[0]), ones) for run in runs)
    return sum(others, first)


def _with_sign(target: Target, x: Value, signs: Value) -> Value:
    if target.vectors == "avx512":  # which has no such instruction
        return select(signs < 0, 0 - x, x)
    return intrinsic("llvm.x86.avx2.psign.b", x, signs, returns=torch.int8)
