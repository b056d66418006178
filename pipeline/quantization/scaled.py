"""Reads the formats that keep a weight in its module's layout, beside a grid of scales.

They are compressed-tensors, FP8, ModelOpt and gpt-oss's MXFP4, which differ in little but their tensors' names. The
codes' dtype tells the packing: int32 for integers end to end, int8 or FP8 for one to a byte, and uint8 for two 4-bit
floats.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .stored import FLOATS, Encoding, LazyWeight, StoredWeight, repack, unpack_bits
from .tensor import E2M1, QuantizedTensor, Scheme

_CODES = ("weight", "weight_packed", "blocks")
_SCALES = ("weight_scale", "weight_scale_inv", "scales", "scale_inv", "scale")  # all multiply, whatever their names
_ZEROS, _GROUPS, _SHAPE = "weight_zero_point", "weight_g_idx", "weight_shape"
_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def open_weight(stored: StoredWeight, encodings: Sequence[Encoding]) -> LazyWeight:
    reader = _Reader(stored, encodings)
    return LazyWeight(reader.scheme, reader.shape, reader.read)


class _Reader:
    """Checks the headers when it is made."""

    def __init__(self, stored: StoredWeight, encodings: Sequence[Encoding]) -> None:
        self._stored = stored
        self._codes, self._scales = stored.find(*_CODES), stored.find(*_SCALES)
        self._dtype = stored.check(self._codes, (_E4M3, torch.int8, torch.uint8, torch.int32)).dtype
        self._is_transposed = stored.is_transposed and self._codes != "blocks"
        shape = self._shape_of(self._codes)
        if self._codes == "blocks":  # [experts, outputs, groups, the bytes of a group]
            shape = (*shape[:-2], math.prod(shape[-2:]))
        if len(shape) not in (2, 3) or 0 in shape:
            raise stored.error(f"has its {self._codes} in the shape {list(shape)}, which is no matrix or stack")
        self.shape, self._row_length = (*shape[:-1], stored.in_features), shape[-1]
        if self._is_transposed:  # a block's height and width are as the tensor lies
            encodings = [replace(each, tile=each.tile[::-1]) if min(each.tile) > 1 else each for each in encodings]
        fitting = stored.choose(encodings, self._meaning)
        self._encoding = next((each for each in fitting if each.is_symmetric != (_ZEROS in stored.headers)), fitting[0])
        self._tile = self._encoding.tile_in(*self.shape[-2:])
        self._grid = (*self.shape[:-2], *self._encoding.grid(*self.shape[-2:]))
        self.scheme = self._scheme(stored.is_permuted(_GROUPS, fitting, self._tile[1]))
        self._check_other_parts()

    def read(self) -> QuantizedTensor:
        stored, scheme = self._stored, self.scheme
        if _SHAPE in stored.headers and (stated := stored.read(_SHAPE).tolist()) != list(self.shape):
            raise stored.error(f"has the {_SHAPE} {stated}, where the config implies {list(self.shape)}")
        scales = stored.check_finite(self._scales, self._read_part(self._scales).view(scheme.scale_dtype))
        parts = {"scales": self._by_output(scales)}
        if scheme.zero is None:
            parts["zeros"] = self._by_output(self._read_zeros())
        elif _ZEROS in stored.headers and bool(stored.read(_ZEROS).float().any()):
            raise stored.error(f"has a {_ZEROS} that is not zero, though the config says that it is symmetric")
        if name := self._encoding.global_scale:
            factors = stored.read(name).float().view(-1, 1)
            stored.check_finite(name, 1 / factors if scheme.block_divides else factors)
            parts["block_scales"] = factors.expand(math.prod(self.shape[:-2]), self.shape[-2])
        data = self._read_part(self._codes)
        data = (data if self._dtype == torch.int32 else data.view(torch.uint8)).reshape(-1, self._row_length)
        permutation = stored.read_permutation(_GROUPS, scheme)
        return repack(scheme, self.shape, lambda rows: self._unpack(data[rows]), permutation, parts, reusable=data)

    def _bits(self, encoding: Encoding) -> int:
        return 8 if self._dtype == torch.int8 else encoding.bits  # narrower integers may be stored a byte each

    def _meaning(self, each: Encoding) -> object:
        *leading, outputs, inputs = self.shape
        dtypes = [_E4M3 if each.bits == 8 else torch.uint8] if each.is_float else [torch.int8, torch.int32]
        row_length = -(-inputs * self._bits(each) // (8 * self._dtype.itemsize))
        if self._dtype not in dtypes or self._row_length != row_length:
            return None
        if not _holds_grid(self._shape_of(self._scales), leading, each.grid(outputs, inputs)):
            return None
        return self._bits(each), each.tile_in(outputs, inputs), each.global_scale

    def _scheme(self, is_permuted: bool) -> Scheme:
        encoding, bits = self._encoding, self._bits(self._encoding)
        powers_of_two = (torch.uint8, _E8M0) if encoding.is_float else ()
        allowed = [_E4M3] if encoding.global_scale else [*FLOATS, *powers_of_two]
        scale_dtype = self._stored.check(self._scales, allowed).dtype
        return Scheme(
            name=encoding.name,
            bits=bits,
            values="integer" if not encoding.is_float else "e4m3" if bits == 8 else E2M1,
            group_size=self._tile[1],
            scale_dtype=_E8M0 if scale_dtype == torch.uint8 else scale_dtype,
            zero=0 if encoding.is_float else 1 << (bits - 1) if encoding.is_symmetric else None,
            block_size=self.shape[-1] if encoding.global_scale else 0,
            block_dtype=torch.float32 if encoding.global_scale else Scheme.block_dtype,
            block_divides=encoding.global_scale == "weight_global_scale",
            is_permuted=is_permuted,
        )

    def _check_other_parts(self) -> None:
        stored, global_scale = self._stored, self._encoding.global_scale
        stored.check_no_others(self._codes, self._scales, _ZEROS, _GROUPS, _SHAPE, global_scale)
        if global_scale and not _holds_grid(stored.check(global_scale, FLOATS).shape, self.shape[:-2], (1, 1)):
            raise stored.error(f"has more than one {global_scale} for a matrix")
        if self.scheme.zero is None:
            *leading, height, width = self._grid
            if stored.check(_ZEROS, (torch.int8, torch.int32)).dtype == torch.int32:  # packed along the outputs
                stored.check(_ZEROS, [torch.int32], [*leading, -(-height * self.scheme.bits // 32), width])
            else:
                stored.check(_ZEROS, [torch.int8], stored.headers[self._scales].shape)

    def _shape_of(self, part: str) -> tuple[int, ...]:
        shape = self._stored.headers[part].shape
        return (*shape[:-2], shape[-1], shape[-2]) if self._is_flipped(part) else shape

    def _read_part(self, part: str) -> Tensor:
        tensor = self._stored.read(part)
        return tensor.mT if self._is_flipped(part) else tensor

    def _is_flipped(self, part: str) -> bool:
        headers = self._stored.headers
        return self._is_transposed and len(headers[part].shape) == len(headers[self._codes].shape) > 1

    def _read_zeros(self) -> Tensor:
        """Offset as the codes are."""
        zeros, bits = self._read_part(_ZEROS), self.scheme.bits
        if zeros.dtype == torch.int32:
            return unpack_bits(zeros.mT, bits, self._grid[-2]).mT
        offset = zeros.short() + (1 << (bits - 1))
        if bool((offset >> bits).any()):
            raise self._stored.error(f"has a {_ZEROS} that does not fit in {bits} bits")
        return offset.to(torch.uint8)

    def _by_output(self, values: Tensor) -> Tensor:
        """From one value for each tile to a row of them for each output."""
        grid = values.reshape(()).expand(self._grid) if values.numel() == 1 else values.reshape(self._grid)
        if self._tile[0] == 1:
            return grid
        return grid.index_select(-2, torch.arange(self.shape[-2]) // self._tile[0])

    def _unpack(self, rows: Tensor) -> Tensor:
        codes = unpack_bits(rows, self.scheme.bits, self.shape[-1])
        if self._dtype == _E4M3 and int((codes & 0x7F).max()) == 0x7F:
            raise self._stored.error("has FP8 codes that are NaN")
        return codes ^ 0x80 if self._dtype == torch.int8 else codes


def _holds_grid(shape: Sequence[int], leading: Sequence[int], grid: tuple[int, int]) -> bool:
    """Makers add and drop dimensions of one, and may give a whole stack one scale."""
    expected = (*leading, *grid)
    if math.prod(shape) == 1:
        return grid == (1, 1)
    if len(shape) == len(expected):
        return tuple(shape) == expected
    return [size for size in shape if size != 1] == [size for size in expected if size != 1]
