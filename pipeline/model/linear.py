"""`LinearMethod`: how a weight format stores and applies a model's matrices.

A new weight format or quantization method is a subclass in each backend that supports it, named in that backend's
`linear_methods`. The loader and the memory estimate ask the same object, so they agree.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..slow_paths import SlowPaths
from .meta_model import WeightSpec


class LinearModule(nn.Module):
    """What a `LinearMethod` puts in the place of an `nn.Linear`, and is called as that is."""

    def __init__(self, in_features: int, out_features: int, bias: Tensor | None) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = in_features, out_features, bias

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self.in_features:
            raise ValueError(f"expected rows of {self.in_features} inputs, got shape {tuple(inputs.shape)}")
        return self.multiply(inputs.reshape(-1, self.in_features)).view(*inputs.shape[:-1], self.out_features)

    def multiply(self, rows: Tensor) -> Tensor:
        raise NotImplementedError


class LinearMethod:
    """This base leaves every module as `transformers` built it, with its weights in the compute dtype."""

    replaces_modules = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def accepts(self, weight: Tensor) -> bool:
        """Whether it can hold this [outputs, inputs] matrix, which is as stored, and may be on the meta device."""
        return self.replaces_modules and weight.numel() > 0

    def create(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> LinearModule:
        """Converts an accepted matrix, for activations of `dtype`."""
        raise NotImplementedError

    def num_bytes(self, weight: Tensor) -> int:
        """The memory that `create`'s module takes."""
        raise NotImplementedError

    def merge(self, parts: Sequence[nn.Module]) -> nn.Module:
        """One linear layer for several that read the same input. The parts go on working, as views of its weights."""
        weight = concatenate(parts, "weight")
        merged = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        merged.weight = nn.Parameter(weight, requires_grad=False)
        if parts[0].bias is not None:
            merged.bias = nn.Parameter(concatenate(parts, "bias"), requires_grad=False)
        return merged

    def enable_kernels(self, modules: Iterable[nn.Module], slow_paths: SlowPaths) -> None:
        """Once a stage is loaded, switches its own among these modules to any faster kernel that it can verify."""

    def replacement(self, spec: WeightSpec, stored: Tensor) -> nn.Module | None:
        """The module that takes the place of the weight's own, or None if that one stays."""
        matrix = self._matrix(spec, stored)
        return None if matrix is None else self.create(matrix, cast(Tensor | None, spec.module.bias), spec.dtype)

    def replacement_bytes(self, spec: WeightSpec, stored: Tensor) -> int | None:
        matrix = self._matrix(spec, stored)
        return None if matrix is None else self.num_bytes(matrix)

    def _matrix(self, spec: WeightSpec, stored: Tensor) -> Tensor | None:
        """A subclass of a linear layer may compute anything, so it is never replaced."""
        if spec.attribute != "weight" or type(spec.module) not in (nn.Linear, Conv1D):
            return None
        matrix = stored.T if type(spec.module) is Conv1D else stored
        return matrix if self.accepts(matrix) else None


def concatenate(parts: Sequence[nn.Module], name: str) -> Tensor:
    """Joins a tensor of each module by rows, and leaves each with a view of the result, so nothing is held twice."""
    tensors = [getattr(part, name) for part in parts]
    whole = torch.cat(tensors)
    for part, old, view in zip(parts, tensors, whole.split([len(tensor) for tensor in tensors]), strict=True):
        setattr(part, name, nn.Parameter(view, requires_grad=False) if isinstance(old, nn.Parameter) else view)
    return whole
