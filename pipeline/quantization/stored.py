"""What the readers of quantised safetensors share: a weight's stored tensors, and their way into the packed layout.

A config lists the encodings that a checkpoint uses, and says where by patterns of module names. Those names are of the
model as the quantiser saw it, and often not the file's. So a weight's encoding is the one that its tensors' shapes fit.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tensor import QuantizedTensor, Scheme, pack_codes, row_slices

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WHOLE = -1  # as a tile's height or width


class FormatError(Exception):
    """Why a checkpoint's quantisation cannot be read, raised where the model's name is not known."""


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """One way in which a config says that weights are quantised."""

    name: str
    bits: int
    is_float: bool = False
    tile: tuple[int, int]  # the outputs and inputs that share a scale
    is_symmetric: bool = True
    act_order: bool = False  # the groups are not runs of inputs, and a `g_idx` says which input is in which
    global_scale: Literal["weight_global_scale", "weight_scale_2"] | None = None  # the first divides

    def tile_in(self, outputs: int, inputs: int) -> tuple[int, int]:
        height, width = self.tile
        return min(height, outputs) if height > 0 else outputs, min(width, inputs) if width > 0 else inputs

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        height, width = self.tile_in(outputs, inputs)
        return -(-outputs // height), -(-inputs // width)


class Header(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True, kw_only=True)
class StoredWeight:
    """The tensors of one quantised matrix or stack, by the last part of their names, such as "qweight"."""

    name: str
    headers: Mapping[str, Header]
    read: Callable[[str], Tensor]
    in_features: int  # by the model's config, since packing rounds it up
    is_transposed: bool = False  # the module keeps its outputs last

    def find(self, *parts: str) -> str:
        """Whichever of these names for a part the file uses."""
        found = [part for part in parts if part in self.headers]
        if len(found) != 1:
            raise self.error(f"has both {' and '.join(found)}" if found else f"lacks its {parts[0]}")
        return found[0]

    def check(self, part: str, dtypes: Collection[torch.dtype], shape: Sequence[int] | None = None) -> Header:
        header = self.headers[self.find(part)]
        if header.dtype not in dtypes:
            raise self.error(f"has its {part} as {header.dtype}, and not as {' or '.join(map(str, dtypes))}")
        if shape is not None and header.shape != tuple(shape):
            raise self.error(f"has its {part} in the shape {list(header.shape)}, and not {list(shape)}")
        return header

    def check_no_others(self, *known: str | None) -> None:
        if others := sorted(self.headers.keys() - known):
            raise self.error(f"comes with a tensor that is not supported, {others[0]}")

    def choose(self, encodings: Iterable[Encoding], meaning: Callable[[Encoding], object]) -> list[Encoding]:
        """The encodings that fit. `meaning` is None for one that does not, and must be equal for all that do."""
        fitting = {each: found for each in encodings if (found := meaning(each)) is not None}
        if len(set(fitting.values())) != 1:
            shapes = ", ".join(f"{part} {list(each.shape)} {each.dtype}" for part, each in sorted(self.headers.items()))
            raise self.error(
                f"fits {'more than one' if fitting else 'none'} of the quantisation settings in the config, "
                f"with {self.in_features} inputs and {shapes}"
            )
        return list(fitting)

    def is_permuted(self, part: str, fitting: Sequence[Encoding], group_size: int) -> bool:
        """Checks the header of `part`, the groups of the inputs."""
        is_grouped = group_size < self.in_features
        if part in self.headers or (is_grouped and all(each.act_order for each in fitting)):
            self.check(part, (torch.int32, torch.int64), [self.in_features])
        return is_grouped and part in self.headers and any(each.act_order for each in fitting)

    def read_permutation(self, part: str, scheme: Scheme) -> Tensor | None:
        """The order of the inputs that makes each group a run."""
        in_order = torch.arange(self.in_features) // scheme.group_size
        groups = self.read(part).long() if part in self.headers else in_order
        if bool((groups == -1).all()):  # as compressed-tensors leaves it when it reorders nothing
            groups = in_order
        ordered, order = groups.sort(stable=True)
        if not torch.equal(ordered, in_order):
            raise self.error(f"has a {part} that does not put {scheme.group_size} inputs in each group")
        if not scheme.is_permuted and not torch.equal(groups, in_order):
            raise self.error(f"has its inputs reordered by {part}, though the config sets no desc_act or actorder")
        return order.int() if scheme.is_permuted else None

    def check_finite(self, part: str, values: Tensor) -> Tensor:
        pieces = values.reshape(-1).split(1 << 20)
        if not all(bool(piece.float().isfinite().all()) for piece in pieces):
            raise self.error(f"has numbers that are not finite in its {part}")
        return values

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.name} {problem}")


@dataclass(frozen=True)
class LazyWeight:
    """A weight whose headers have been checked, and whose data has not been read."""

    form: Scheme | torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor | QuantizedTensor]


def allocate(form: Scheme | torch.dtype, shape: Sequence[int], device: torch.device | str) -> Tensor | QuantizedTensor:
    if isinstance(form, Scheme):
        return QuantizedTensor.empty(form, shape, device)
    return torch.empty(shape, dtype=form, device=device)


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """One code to a byte, from rows that hold `count` codes end to end, low bits first."""
    data = words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return data[..., :count]
    if bits == 4:  # the usual case, in a third of the time
        pairs = data.short()
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)[..., :count]
    run_bits = math.lcm(bits, 8)
    runs = pad(data, (0, -data.shape[-1] % (run_bits // 8))).unflatten(-1, (-1, run_bits // 8))
    codes = []
    for byte, shift in (divmod(start, 8) for start in range(0, run_bits, bits)):
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code & ((1 << bits) - 1))
    return torch.stack(codes, dim=-1).flatten(-2)[..., :count]


def repack(
    scheme: Scheme,
    shape: Sequence[int],
    codes_of: Callable[[slice], Tensor],
    permutation: Tensor | None,
    parts: Mapping[str, Tensor],
    reusable: Tensor | None = None,
) -> QuantizedTensor:
    """`codes_of` gives a run of outputs, counted through all experts, with one code to a byte.

    `reusable` is the stored codes, an output to a row. They are overwritten if they have the right size, so that a
    large stack is never in memory twice.
    """
    *leading, inputs = shape
    num_rows, planes = math.prod(leading), {}
    for name, (size, _) in scheme.parts(inputs).items():
        if name == "codes" and reusable is not None and reusable.is_contiguous() and reusable.nbytes == num_rows * size:
            planes[name] = reusable.view(-1).view(torch.uint8).view(num_rows, size)
        elif name.endswith("codes"):
            planes[name] = torch.empty(num_rows, size, dtype=torch.uint8)
    for rows in row_slices((num_rows, inputs), multiple=32):
        codes = codes_of(rows)
        if permutation is not None:
            codes = codes.gather(1, permutation.long().expand(len(codes), -1))
        for name, plane in pack_codes(codes, scheme).items():
            planes[name][rows] = plane
    # `contiguous` would leave any stride on a dimension of one, which a view as bytes then rejects.
    shaped = {name: part.reshape(-1).contiguous().view(*leading, -1) for name, part in {**planes, **parts}.items()}
    return QuantizedTensor(
        scheme, inputs, shaped, None if permutation is None else permutation.repeat(*leading[:-1], 1)
    )
