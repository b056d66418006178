"""The one layout in which all quantised weights are held, whatever their file's format.

    weight = (block_scale * scale) * (value(code) - zero) - block_min * min

A *group* is a run of one output's inputs that shares a scale, a zero and a min. A *block* is a run of groups that
shares a second level of them. The formula is evaluated in float32, in that order, which gives the same bits as each
format's own decoder.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

CODE_ALIGNMENT = 32  # a row's codes are padded to a multiple of this
# The 16 values of a 4-bit float, as in MXFP4 and NVFP4.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_SLICE = 1 << 20  # weights converted at a time, which bounds the temporary copies


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How codes become weights. With a shape, it determines every part of a `QuantizedTensor`."""

    name: str = field(compare=False)  # for messages, such as "Q4_K"
    bits: int
    values: Literal["integer", "e4m3"] | tuple[float, ...] = "integer"  # the unsigned code, FP8, or a table of 16
    group_size: int  # the last group of a row may be short
    scale_dtype: torch.dtype  # also of the mins
    zero: int | None = 0  # None if each group has its own
    has_mins: bool = False
    mins_in_scales: bool = False  # a byte holds the scale in its low four bits, and the min in its high four
    block_size: int = 0  # 0 if there is no second level
    block_dtype: torch.dtype = torch.float16
    block_divides: bool = False  # the scale is divided by the block's, not multiplied
    is_permuted: bool = False

    @property
    def planes(self) -> tuple[int, ...]:
        """The bits of a code that `codes` holds, and any higher ones that `high_codes` holds."""
        return _PLANES[self.bits]

    def parts(self, inputs: int) -> dict[str, tuple[int, torch.dtype]]:
        """The length and dtype of each part, for one output."""
        padded, groups = inputs + -inputs % CODE_ALIGNMENT, -(-inputs // self.group_size)
        names = zip(("codes", "high_codes"), self.planes, strict=False)
        parts = {name: (padded * bits // 8, torch.uint8) for name, bits in names}
        parts["scales"] = groups, self.scale_dtype
        if self.zero is None:
            parts["zeros"] = groups, torch.uint8
        if self.has_mins and not self.mins_in_scales:
            parts["mins"] = groups, self.scale_dtype
        if self.block_size:
            for name in ("block_scales", "block_mins")[: 1 + self.has_mins]:
                parts[name] = -(-inputs // self.block_size), self.block_dtype
        return parts


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A matrix [outputs, inputs], or a stack [experts, outputs, inputs]. It may be on the meta device.

    Every part has the same leading dimensions, so outputs can be cut, joined and reordered without decoding.
    """

    scheme: Scheme
    in_features: int
    parts: dict[str, Tensor]  # as `Scheme.parts` names them
    # int32 [inputs] or [experts, inputs], if the scheme is permuted: stored column i multiplies input permutation[i].
    permutation: Tensor | None = None

    def __post_init__(self) -> None:
        """Kernels trust these sizes."""
        leading = self.shape[:-1]
        expected = {
            name: ((*leading, size), dtype) for name, (size, dtype) in self.scheme.parts(self.shape[-1]).items()
        }
        if {name: (tuple(part.shape), part.dtype) for name, part in self.parts.items()} != expected:
            raise ValueError(f"its parts do not make a {self.scheme.name} weight of shape {list(self.shape)}")
        found = None if self.permutation is None else (self.permutation.shape, self.permutation.dtype)
        if found != (((*leading[:-1], self.in_features), torch.int32) if self.scheme.is_permuted else None):
            raise ValueError(f"its order of inputs does not suit a weight of shape {list(self.shape)}")

    @classmethod
    def empty(cls, scheme: Scheme, shape: Sequence[int], device: torch.device | str = "cpu") -> "QuantizedTensor":
        *leading, inputs = shape
        parts = {
            name: torch.empty(*leading, size, dtype=dtype, device=device)
            for name, (size, dtype) in scheme.parts(inputs).items()
        }
        order = torch.arange(inputs, dtype=torch.int32, device=device).repeat(*leading[:-1], 1)
        return cls(scheme, inputs, parts, order if scheme.is_permuted else None)

    @classmethod
    def from_codes(
        cls, scheme: Scheme, codes: Tensor, permutation: Tensor | None = None, **parts: Tensor
    ) -> "QuantizedTensor":
        """From uint8 codes, one to a byte, and the other parts by name."""
        parts = {name: part.contiguous() for name, part in parts.items()}
        return cls(scheme, codes.shape[-1], pack_codes(codes, scheme) | parts, permutation)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.parts["codes"].shape[:-1], self.in_features))

    @property
    def device(self) -> torch.device:
        return self.parts["codes"].device

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.parts.values(), self.permutation) if each is not None]

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors)

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        parts = {name: part.to(device) for name, part in self.parts.items()}
        permutation = None if self.permutation is None else self.permutation.to(device)
        return QuantizedTensor(self.scheme, self.in_features, parts, permutation)

    def map_rows(self, rearrange: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Applies to every part a function that cuts or reorders outputs, and leaves the last dimension alone."""
        parts = {name: rearrange(part.view(torch.uint8)).view(part.dtype) for name, part in self.parts.items()}
        return QuantizedTensor(self.scheme, self.in_features, parts, self.permutation)

    def expert(self, index: int) -> "QuantizedTensor":
        parts = {name: part[index] for name, part in self.parts.items()}
        permutation = None if self.permutation is None else self.permutation[index]
        return QuantizedTensor(self.scheme, self.in_features, parts, permutation)

    def cut_inputs(self, start: int, end: int) -> "QuantizedTensor":
        """A copy. Raises `ValueError`, with the reason, unless the cut falls between groups and blocks."""
        scheme = self.scheme
        if scheme.is_permuted:
            raise ValueError("its inputs are stored in another order")
        sizes = [size for size in (scheme.group_size, scheme.block_size) if 0 < size < self.in_features]
        if start % (unit := math.lcm(CODE_ALIGNMENT, *sizes)) or (end % unit and end != self.in_features):
            raise ValueError(f"its inputs are stored in runs of {unit}")
        parts = {}
        for name, (length, _) in scheme.parts(end - start).items():
            whole = self.parts[name]
            first = min(scheme.parts(start)[name][0], whole.shape[-1] - length)  # a row's one scale goes to every cut
            parts[name] = whole[..., first : first + length].clone()
        return QuantizedTensor(scheme, end - start, parts)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        weights = torch.empty(self.shape, dtype=dtype, device=self.device)
        if len(self.shape) > 2:
            for index, each in enumerate(weights):
                each.copy_(self.expert(index).dequantize(dtype))
        elif not weights.is_meta:
            columns = slice(None) if self.permutation is None else self.permutation.long()
            for rows in row_slices(self.shape):
                weights[rows, columns] = self._decode({name: part[rows] for name, part in self.parts.items()}).to(dtype)
        return weights

    def _decode(self, parts: dict[str, Tensor]) -> Tensor:
        scheme, inputs = self.scheme, self.in_features
        codes = unpack_codes(parts, scheme)[:, :inputs]
        if isinstance(scheme.values, tuple):
            # One kernel for each value, because a table would have to be copied to a GPU, which a graph forbids.
            values = codes.float()
            for code, value in enumerate(scheme.values):
                values.masked_fill_(codes == code, value)
        else:
            values = (codes.view(torch.float8_e4m3fn) if scheme.values == "e4m3" else codes).float()
        if scheme.mins_in_scales:
            parts = parts | {"scales": parts["scales"] & 15, "mins": parts["scales"] >> 4}

        def by_input(name: str) -> Tensor:
            size = min(scheme.block_size if name.startswith("block") else scheme.group_size, inputs)
            return parts[name].float()[..., None].expand(-1, -1, size).flatten(1)[:, :inputs]

        scales = by_input("scales")
        if scheme.block_size:
            scales = scales / by_input("block_scales") if scheme.block_divides else scales * by_input("block_scales")
        values -= by_input("zeros") if scheme.zero is None else scheme.zero
        values *= scales
        if scheme.has_mins:
            values -= by_input("mins") * by_input("block_mins") if scheme.block_size else by_input("mins")
        return values


@dataclass(frozen=True, eq=False)
class Concatenated:
    """Matrices or stacks of experts whose outputs follow each other, but which are stored in different ways."""

    parts: tuple[Tensor | QuantizedTensor, ...]  # each [outputs, inputs] or [experts, outputs, inputs]
    order: Tensor | None = None  # if the outputs are then reordered: output i is the parts' output order[i]

    @property
    def shape(self) -> torch.Size:
        *experts, _, inputs = self.parts[0].shape
        return torch.Size((*experts, sum(part.shape[-2] for part in self.parts), inputs))


Weight: TypeAlias = Tensor | QuantizedTensor | Concatenated


def dequantize(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    if isinstance(weight, Concatenated):
        joined = torch.cat([dequantize(part, dtype) for part in weight.parts], dim=-2)
        return joined if weight.order is None else joined[..., weight.order, :]
    return weight.to(dtype) if isinstance(weight, Tensor) else weight.dequantize(dtype)


def are_alike(tensors: Sequence[QuantizedTensor]) -> bool:
    """Whether `concatenate` can join them. On the meta device, orders of inputs count as equal."""
    first = tensors[0]
    if any((each.scheme, each.in_features) != (first.scheme, first.in_features) for each in tensors):
        return False
    orders = [each.permutation for each in tensors if each.permutation is not None and not each.permutation.is_meta]
    return all(torch.equal(order, orders[0]) for order in orders)


def concatenate(tensors: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Joins their outputs."""
    if not are_alike(tensors):
        raise ValueError("they are quantised in different ways")
    first = tensors[0]
    parts = {
        name: torch.cat([each.parts[name].view(torch.uint8) for each in tensors], dim=-2).view(part.dtype)
        for name, part in first.parts.items()
    }
    return QuantizedTensor(first.scheme, first.in_features, parts, first.permutation)


def row_slices(shape: Sequence[int], multiple: int = 1) -> Iterator[slice]:
    """Cuts a matrix's outputs into pieces that are small enough to convert at once."""
    step = max(1, _SLICE // (shape[-1] * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, shape[-2], step))


def pack_codes(codes: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    """In a plane of `bits` bits, a 32-bit word holds 32 / bits inputs: input i in byte i % 4, at bit bits * (i // 4).

    So a shift and a mask of a word give four consecutive codes, one to a byte.
    """
    quads = pad(codes, (0, -codes.shape[-1] % CODE_ALIGNMENT)).contiguous().view(torch.int32)
    if scheme.bits == 8:
        return {"codes": quads.view(torch.uint8)}
    planes = {}
    for name, bits, low in zip(("codes", "high_codes"), scheme.planes, (0, scheme.planes[0]), strict=False):
        fields = ((quads >> low) & byte_mask(bits)).unflatten(-1, (-1, 8 // bits))
        words = fields[..., 0].clone(memory_format=torch.contiguous_format)
        for index in range(1, 8 // bits):
            words |= fields[..., index] << (bits * index)
        planes[name] = words.view(torch.uint8)
    return planes


def unpack_codes(parts: dict[str, Tensor], scheme: Scheme) -> Tensor:
    """One code to a byte, with the padding."""

    def quads(name: str, bits: int) -> Tensor:
        words = parts[name].view(torch.int32)
        return torch.stack([(words >> shift) & byte_mask(bits) for shift in range(0, 8, bits)], dim=-1).flatten(-2)

    if scheme.bits == 8:
        return parts["codes"]
    low, *high = scheme.planes
    return (quads("codes", low) | quads("high_codes", *high) << low if high else quads("codes", low)).view(torch.uint8)


def byte_mask(bits: int) -> int:
    """The low bits of each byte of a word."""
    return 0x01010101 * ((1 << bits) - 1)
