"""Linear layers over weights that are packed in the order in which the matmul kernel reads them."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...model.linear import LinearMethod, LinearModule
from ...model.meta_model import WeightSpec
from .jit.compiler import Program
from .jit.target import Target, host_target
from .matmul import PANEL, STREAM, STREAMS, STRIP, STRIP_AXIS, Matmul, PackedMatrix, WeightFormat, unchanged
from .platform import empty_in_huge_pages

_STORED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SLICE = 1 << 20  # weights converted at a time, which bounds the temporary copies
_SLAB = 64 << 20
_CACHE_LINE = 64


class PackedLinearMethod(LinearMethod):
    """Matrices and embeddings keep their stored dtype, so nothing is rounded or widened in memory."""

    replaces_modules = True
    format = WeightFormat()

    def __init__(self, device: torch.device, target: Target | None = None) -> None:
        super().__init__(device)
        target = target or host_target()
        assert target is not None
        self._target = target
        self.stored_dtypes: set[torch.dtype] = set()  # of the matrices that it has packed
        self._free = torch.empty(0, dtype=torch.uint8)  # the rest of the current slab

    def accepts(self, weight: Tensor) -> bool:
        return weight.dtype in _STORED_DTYPES and weight.numel() > 0 and weight.shape[1] % STRIP == 0

    def create(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.float32) -> "PackedLinear":
        if not self.accepts(weight):
            raise ValueError(f"cannot pack a {weight.dtype} weight of shape {tuple(weight.shape)}")
        self.stored_dtypes.add(weight.dtype)
        (outputs, inputs), panel, padded = weight.shape, self._target.panel, self._padded(weight)
        shape = STREAMS, padded // panel, inputs // STRIP, 2 * panel
        panels = self._allocate(shape, self.format.packed_dtype(weight.dtype))
        scales = torch.empty(padded, dtype=torch.float32) if self.format.has_scales else None
        step = max(_SLICE // (inputs * panel), 1) * panel
        for start in range(0, outputs, step):
            rows = weight.detach()[start : start + step]
            codes, own_scales = self.format.encode(pad(rows, (0, 0, 0, -len(rows) % panel)))
            if scales is not None and own_scales is not None:
                scales[start : start + step] = own_scales
            arranged = _arrange(codes, self.format, self._target)
            panels[:, start // panel : (start + step) // panel].view(arranged.shape).copy_(arranged)
        padded_bias = torch.zeros(padded, dtype=torch.float32)
        if bias is not None:
            padded_bias[:outputs] = bias.detach()
        matrix = PackedMatrix(panels, scales, padded_bias, inputs, outputs, self.format, self._target)
        return PackedLinear(matrix, None if bias is None else bias.detach().float())

    def num_bytes(self, weight: Tensor) -> int:
        row = weight.shape[1] * self.format.packed_dtype(weight.dtype).itemsize
        return self._padded(weight) * (row + (1 + self.format.has_scales) * torch.float32.itemsize)  # all have a bias

    def replacement(self, spec: WeightSpec, stored: Tensor) -> nn.Module | None:
        return _Embedding(stored) if _is_16_bit_embedding(spec, stored) else super().replacement(spec, stored)

    def replacement_bytes(self, spec: WeightSpec, stored: Tensor) -> int | None:
        return stored.nbytes if _is_16_bit_embedding(spec, stored) else super().replacement_bytes(spec, stored)

    def _padded(self, weight: Tensor) -> int:
        return len(weight) + -len(weight) % self._target.panel

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Matrices lie end to end, so that small ones share huge pages and a step reads its weights as one stream."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = empty_in_huge_pages((max(size, _SLAB),), torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(shape)


class PackedLinear(LinearModule):
    """Takes and returns float32, whatever the weights' format."""

    def __init__(self, matrix: PackedMatrix, bias: Tensor | None) -> None:
        super().__init__(matrix.in_features, matrix.out_features, bias)
        self.matrix = matrix

    def multiply(self, rows: Tensor) -> Tensor:
        rows, matrix = rows.float().contiguous(), self.matrix
        out = rows.new_empty(len(rows), matrix.padded_out_features)
        matmul = Matmul(matrix.format, len(rows), self.in_features)
        Program([matmul.pack(rows, unchanged), matmul.multiply(matrix, out)], matrix.target).run(len(rows))
        return out[:, : self.out_features].contiguous()

    @cached_property
    def weight(self) -> Tensor:
        """An unpacked float32 copy, made only for the few models that read a linear layer's weight."""
        matrix = self.matrix
        rows = matrix.panels.new_empty(matrix.padded_out_features, self.in_features)
        arranged = _arrange(rows, matrix.format, matrix.target)
        arranged.copy_(matrix.panels.view(arranged.shape))
        return (rows.float() if matrix.scales is None else rows * matrix.scales[:, None])[: self.out_features]


class _Embedding(nn.Module):
    """Widens only the rows that it looks up."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.weight).float()


def _is_16_bit_embedding(spec: WeightSpec, stored: Tensor) -> bool:
    return type(spec.module) is nn.Embedding and spec.module.max_norm is None and stored.element_size() == 2


def _arrange(rows: Tensor, format: WeightFormat, target: Target) -> Tensor:
    cut = rows.reshape(-1, 2, target.lanes, rows.shape[1] // STRIP, STREAMS, 2)
    return cut.permute(STREAM, PANEL, STRIP_AXIS, *format.axes(rows.dtype))
