"""Quantised matrices and stacks of experts on a GPU, and the merging of linear layers that read the same input.

A matrix holds what the reference's does, and runs the reference's code until its kernels have been verified.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...model.linear import Linear
from ...quantization.tensor import QuantizedTensor, are_alike, concatenate
from ...slow_paths import NoFastPath, SlowPaths
from ..base import dtype_name
from ..reference.linear import ReferenceLinearMethod, ReferenceMatrix
from ..verify import KERNEL_LIMITS, noise, row_errors, verify
from .matmul import grouped_matmul, lookup, matmul, tilings

_PROBE_OUTPUTS = 64  # a kernel computes them all, but the reference is slow, and checks only so many


class CudaMatrix(ReferenceMatrix):
    weight: Any
    uses_matmul_kernel = False
    uses_lookup_kernel = False

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        return matmul(rows, self.weight, bias) if self.uses_matmul_kernel else super().multiply(rows, bias)

    def multiply_by_expert(self, rows: Tensor, experts: Tensor) -> Tensor:
        if self.uses_matmul_kernel:
            return grouped_matmul(rows, self.weight, experts)
        return super().multiply_by_expert(rows, experts)

    def lookup(self, ids: Tensor) -> Tensor:
        return lookup(ids, self.weight, self.dtype) if self.uses_lookup_kernel else super().lookup(ids)


class CudaLinearMethod(ReferenceLinearMethod):
    def create(self, weight: Tensor | QuantizedTensor) -> CudaMatrix:
        held = self.on_device(weight)
        if isinstance(held, QuantizedTensor):  # the kernels take no strides
            parts = {name: part.contiguous() for name, part in held.parts.items()}
            held = replace(
                held, parts=parts, permutation=None if held.permutation is None else held.permutation.contiguous()
            )
        return CudaMatrix(held, self.dtype)

    def enable_kernels(self, modules: Iterable[nn.Module], slow_paths: SlowPaths) -> None:
        uses = defaultdict[tuple[str, str], list[tuple[CudaMatrix, Tensor | None]]](list)
        for module in modules:
            if isinstance(module, CudaMatrix) and len(module.shape) == 3:
                uses["grouped matmul", _format_name(module)].append((module, None))
            elif isinstance(matrix := getattr(module, "matrix", None), CudaMatrix):
                kernel, bias = ("matmul", module.bias) if isinstance(module, Linear) else ("lookup", None)
                uses[kernel, _format_name(matrix)].append((matrix, bias))
        for (kernel, name), found in uses.items():
            with slow_paths.attempt(f"the Triton {kernel} for {name} weights", "They run in plain PyTorch."):
                kinds = {
                    (getattr(matrix.weight, "scheme", None), matrix.shape, bias is None): (matrix, bias)
                    for matrix, bias in found
                }
                for matrix, bias in kinds.values():
                    _PROBES[kernel](matrix, bias)
                for matrix, _ in found:
                    if kernel == "lookup":
                        matrix.uses_lookup_kernel = True
                    else:
                        matrix.uses_matmul_kernel = True


def _format_name(matrix: CudaMatrix) -> str:
    weight = matrix.weight
    return weight.scheme.name if isinstance(weight, QuantizedTensor) else dtype_name(matrix.dtype)


def _probe_matmul(matrix: CudaMatrix, bias: Tensor | None) -> None:
    outputs, reference = _sample_outputs(matrix)
    for tiling in tilings(matrix.dtype):
        rows = noise((tiling.rows - 3, matrix.shape[1])).to(matrix.device, matrix.dtype)
        expected = reference.multiply(rows, None if bias is None else bias[outputs])
        _compare(matmul(rows, matrix.weight, bias, tiling)[:, outputs], expected)


def _probe_grouped_matmul(matrix: CudaMatrix, bias: Tensor | None) -> None:
    outputs, reference = _sample_outputs(matrix)
    num_experts, _, inputs = matrix.shape
    for tiling in tilings(matrix.dtype):
        # The last expert gets more than one tile of rows, and two others share the rest.
        visits = [(num_experts - 1, row % 2 * (num_experts // 2)) for row in range(tiling.rows + 3)]
        experts = torch.tensor(visits, device=matrix.device)
        rows = noise((len(visits), 1, inputs)).to(matrix.device, matrix.dtype)
        actual = grouped_matmul(rows, matrix.weight, experts, tiling)
        _compare(actual[..., outputs], reference.multiply_by_expert(rows, experts))


def _probe_lookup(matrix: CudaMatrix, bias: Tensor | None) -> None:
    ids = _spread(matrix)
    _compare(lookup(ids, matrix.weight, matrix.dtype), ReferenceMatrix.lookup(matrix, ids))


_PROBES = {
    "matmul": _probe_matmul,
    "grouped matmul": _probe_grouped_matmul,
    "lookup": _probe_lookup,
}


def _spread(matrix: CudaMatrix) -> Tensor:
    """Some of its outputs, from the first to the last."""
    count = matrix.shape[-2]
    return torch.linspace(0, count - 1, min(count, _PROBE_OUTPUTS), dtype=torch.float64).long().to(matrix.device)


def _sample_outputs(matrix: CudaMatrix) -> tuple[Tensor, ReferenceMatrix]:
    outputs, weight = _spread(matrix), matrix.weight

    def take(part: Tensor) -> Tensor:
        return part.index_select(-2, outputs)

    return outputs, ReferenceMatrix(take(weight) if isinstance(weight, Tensor) else weight.map_rows(take), matrix.dtype)


def _compare(actual: Tensor, expected: Tensor) -> None:
    if not expected.isfinite().all():
        raise NoFastPath("they give numbers that are not finite")
    verify(row_errors(actual, expected).max(), KERNEL_LIMITS[expected.dtype])


def merge(linears: Sequence[nn.Module]) -> nn.Module:
    """One module for all their outputs, with one matmul for each run of neighbours that are stored alike.

    The layers go on working, as views of the merged weights, so nothing is held twice.
    """
    runs: list[list[nn.Module]] = []
    for linear in linears:
        if runs and _can_merge(runs[-1][0], linear):
            runs[-1].append(linear)
        else:
            runs.append([linear])
    merged = [run[0] if len(run) == 1 else _merge_run(run) for run in runs]
    return merged[0] if len(merged) == 1 else _SideBySide(merged)


class _SideBySide(nn.ModuleList):
    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([linear(rows) for linear in self], dim=-1)


def _can_merge(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or (first.bias is None) != (second.bias is None):
        return False
    return type(second) is nn.Linear or are_alike([first.matrix.weight, second.matrix.weight])


def _merge_run(linears: Sequence[Any]) -> nn.Module:
    bias = None if linears[0].bias is None else _join(linears, "bias")
    if not isinstance(linears[0], Linear):
        weight = _join(linears, "weight")
        merged = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        merged.weight = nn.Parameter(weight, requires_grad=False)
        merged.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        return merged
    parts = [linear.matrix for linear in linears]
    whole, start = CudaMatrix(concatenate([part.weight for part in parts]), parts[0].dtype), 0
    whole.uses_matmul_kernel = all(part.uses_matmul_kernel for part in parts)
    for part in parts:
        own = slice(start, start := start + part.shape[0])
        part.weight = whole.weight.map_rows(lambda stored, own=own: stored[own])
    return Linear(whole, bias)


def _join(linears: Sequence[nn.Module], name: str) -> Tensor:
    tensors = [getattr(linear, name) for linear in linears]
    whole = torch.cat(tensors)
    for linear, old, view in zip(linears, tensors, whole.split([len(tensor) for tensor in tensors]), strict=True):
        setattr(linear, name, nn.Parameter(view, requires_grad=False) if isinstance(old, nn.Parameter) else view)
    return whole
