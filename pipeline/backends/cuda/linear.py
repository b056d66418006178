"""Quantised matrices and stacks of experts on a GPU, and the merging of linear layers that read the same input.

A matrix runs the reference's code until its kernels have been verified. Below sm_80, where a bfloat16 checkpoint
computes in float32, its plain matrices are held here too, so that they take no more memory than they do stored.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn

from ...model.linear import Linear
from ...quantization.tensor import QuantizedTensor, are_alike, concatenate
from ...slow_paths import NoFastPath, SlowPaths
from ..base import dtype_name
from ..reference.linear import ReferenceLinearMethod, ReferenceMatrix
from ..verify import KERNEL_LIMITS, noise, row_errors, verify
from . import timing
from .hardware import AMPERE, capability
from .matmul import aligned_outputs, grouped_matmul, lookup, matmul, tilings, widened_matmul

_PROBE_OUTPUTS = 64  # a kernel computes them all, but the reference is slow, and checks only so many
_TIMED_ROWS = (64, 128, 256, 512, 1024)  # besides those that fill each tiling
_TIMED_WEIGHTS = 1 << 26  # at most: enough to fill a GPU, and an LM head would take long


class CudaMatrix(ReferenceMatrix):
    weight: Any
    uses_matmul_kernel = False
    uses_lookup_kernel = False
    max_kernel_rows = math.inf  # beyond which widening the weights for cuBLAS is quicker

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if self.uses_matmul_kernel and len(rows) <= self.max_kernel_rows:
            return matmul(rows, self.weight, bias)
        if self.uses_matmul_kernel or isinstance(self.weight, Tensor):
            return widened_matmul(rows, self.weight, bias)
        return super().multiply(rows, bias)

    def multiply_by_expert(self, rows: Tensor, experts: Tensor) -> Tensor:
        if self.uses_matmul_kernel:
            return grouped_matmul(rows, self.weight, experts)
        return super().multiply_by_expert(rows, experts)

    def lookup(self, ids: Tensor) -> Tensor:
        return lookup(ids, self.weight, self.dtype) if self.uses_lookup_kernel else super().lookup(ids)


class CudaLinearMethod(ReferenceLinearMethod):
    def accepts(self, weight: Tensor | QuantizedTensor) -> bool:
        return self._stays_narrow(weight) or super().accepts(weight)

    def num_bytes(self, weight: Tensor | QuantizedTensor) -> int:
        return weight.nbytes if self._stays_narrow(weight) else super().num_bytes(weight)

    def create(self, weight: Tensor | QuantizedTensor) -> CudaMatrix:
        if isinstance(weight, Tensor) and self._stays_narrow(weight):
            return CudaMatrix(weight.to(self.device).contiguous(), self.dtype)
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
                if isinstance(module, Linear):
                    uses["matmul", _format_name(matrix)].append((matrix, module.bias))
                elif isinstance(matrix.weight, QuantizedTensor):
                    uses["lookup", _format_name(matrix)].append((matrix, None))
        for (kernel, name), found in uses.items():
            with slow_paths.attempt(f"the Triton {kernel} for {name} weights", "They run in plain PyTorch."):
                for matrix, bias in {(_kind(matrix), bias is None): (matrix, bias) for matrix, bias in found}.values():
                    _PROBES[kernel](matrix, bias)
                # The others are not timed. PyTorch's loop over experts waits for the GPU, which would end all graphs.
                if kernel == "matmul":
                    _limit_rows([matrix for matrix, _ in found], name, slow_paths)
                for matrix, _ in found:
                    if kernel == "lookup":
                        matrix.uses_lookup_kernel = True
                    else:
                        matrix.uses_matmul_kernel = True

    def _stays_narrow(self, weight: Tensor | QuantizedTensor) -> bool:
        is_narrow = isinstance(weight, Tensor) and weight.dtype in (torch.bfloat16, torch.float16)
        return is_narrow and self.dtype == torch.float32 and capability(self.device) < AMPERE


def _kind(matrix: CudaMatrix) -> Hashable:
    return getattr(matrix.weight, "scheme", None), matrix.shape


def _limit_rows(matrices: Sequence[CudaMatrix], name: str, slow_paths: SlowPaths) -> None:
    """Widening is often the fast path for many rows. Only a kernel that loses at the fewest is reported."""
    limits = {kind: _max_kernel_rows(matrix) for kind, matrix in {_kind(each): each for each in matrices}.items()}
    for matrix in matrices:
        matrix.max_kernel_rows = limits[_kind(matrix)]
    if not (least := min(limits.values())):
        slow_paths.add(
            f"Not using the Triton matmul for some {name} weights, because even for decodes it is slower on this GPU "
            "than widening them for cuBLAS. They are widened in every step."
        )
    elif least < math.inf:
        logger.info("With over {} rows, some {} weights are widened for cuBLAS, which is faster", least, name)


def _max_kernel_rows(matrix: CudaMatrix) -> float:
    """Up to which the kernel is not clearly slower than widening, whose own cost is the same for any number."""
    inputs, kept = matrix.shape[1], 0
    weight = _take_outputs(matrix.weight, lambda part: part[: aligned_outputs(_TIMED_WEIGHTS, inputs)])
    rows = noise((1, inputs)).to(matrix.device, matrix.dtype).repeat(_TIMED_ROWS[-1], 1)
    for num_rows in sorted({*_TIMED_ROWS, *(tiling.rows for tiling in tilings(matrix.dtype, matrix.device))}):
        works = [partial(each, rows[:num_rows], weight, None) for each in (matmul, widened_matmul)]
        if timing.is_clearly_slower(*timing.device_seconds(works, matrix.device)):
            _probe_widened_matmul(matrix)
            return kept
        kept = num_rows
    return math.inf


def _format_name(matrix: CudaMatrix) -> str:
    weight = matrix.weight
    return weight.scheme.name if isinstance(weight, QuantizedTensor) else dtype_name(weight.dtype)


def _probe_matmul(matrix: CudaMatrix, bias: Tensor | None) -> None:
    outputs, reference = _sample_outputs(matrix)
    for tiling in tilings(matrix.dtype, matrix.device):
        rows = noise((max(1, tiling.rows - 3), matrix.shape[1])).to(matrix.device, matrix.dtype)
        expected = reference.multiply(rows, None if bias is None else bias[outputs])
        _compare(matmul(rows, matrix.weight, bias, tiling)[:, outputs], expected)


def _probe_widened_matmul(matrix: CudaMatrix) -> None:
    outputs, reference = _sample_outputs(matrix)
    rows = noise((3, matrix.shape[1])).to(matrix.device, matrix.dtype)
    _compare(widened_matmul(rows, matrix.weight, None)[:, outputs], reference.multiply(rows, None))


def _probe_grouped_matmul(matrix: CudaMatrix, bias: Tensor | None) -> None:
    outputs, reference = _sample_outputs(matrix)
    num_experts, _, inputs = matrix.shape
    for tiling in tilings(matrix.dtype, matrix.device):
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
    outputs = _spread(matrix)
    return outputs, ReferenceMatrix(
        _take_outputs(matrix.weight, lambda part: part.index_select(-2, outputs)), matrix.dtype
    )


def _take_outputs(weight: Tensor | QuantizedTensor, take: Callable[[Tensor], Tensor]) -> Tensor | QuantizedTensor:
    return take(weight) if isinstance(weight, Tensor) else weight.map_rows(take)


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
    if type(second) is nn.Linear:
        return True
    one, other = first.matrix.weight, second.matrix.weight
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return isinstance(one, Tensor) and isinstance(other, Tensor) and one.dtype == other.dtype
    return are_alike([one, other])


def _merge_run(linears: Sequence[Any]) -> nn.Module:
    bias = None if linears[0].bias is None else _join(linears, "bias")
    if not isinstance(linears[0], Linear):
        weight = _join(linears, "weight")
        merged = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        merged.weight = nn.Parameter(weight, requires_grad=False)
        merged.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
        return merged
    parts = [linear.matrix for linear in linears]
    weights = [part.weight for part in parts]
    joined = torch.cat(weights) if isinstance(weights[0], Tensor) else concatenate(weights)
    whole, start = CudaMatrix(joined, parts[0].dtype), 0
    whole.max_kernel_rows = max(parts, key=lambda part: part.shape[0]).max_kernel_rows
    whole.uses_matmul_kernel = all(part.uses_matmul_kernel for part in parts)
    for part in parts:
        own = slice(start, start := start + part.shape[0])
        part.weight = _take_outputs(joined, itemgetter(own))
    return Linear(whole, bias)


def _join(linears: Sequence[nn.Module], name: str) -> Tensor:
    tensors = [getattr(linear, name) for linear in linears]
    whole = torch.cat(tensors)
    for linear, old, view in zip(linears, tensors, whole.split([len(tensor) for tensor in tensors]), strict=True):
        setattr(linear, name, nn.Parameter(view, requires_grad=False) if isinstance(old, nn.Parameter) else view)
    return whole
