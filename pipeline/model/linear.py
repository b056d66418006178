"""`Matrix` and `LinearMethod`: how a backend holds and applies a model's matrices, and how the model reaches them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..quantization.tensor import QuantizedTensor
from ..slow_paths import SlowPaths


class Matrix(nn.Module):
    """Weights [outputs, inputs], or a stack [experts, outputs, inputs], in a backend's own form.

    It keeps its tensors as attributes, or in a `QuantizedTensor` that is one, where offloading finds them.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        """`dtype` is that of its inputs and results."""
        super().__init__()
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """From [rows, inputs] to [rows, outputs]."""
        raise NotImplementedError

    def multiply_by_expert(self, rows: Tensor, experts: Tensor) -> Tensor:
        """`experts` [rows, k] are those that each row visits. From [rows, 1 or k, inputs] to [rows, k, outputs]."""
        raise NotImplementedError

    def lookup(self, ids: Tensor) -> Tensor:
        """The weights of these outputs, [ids, inputs], as an embedding needs them."""
        raise NotImplementedError

    @cached_property
    def dense(self) -> Tensor:
        """A widened copy, made only for the few models that compute with a weight themselves."""
        return self.lookup(torch.arange(self.shape[0], device=self.device))


class LinearMethod:
    """Makes a backend's matrices. The loader and the memory estimate ask the same object, so they agree.

    A weight is [outputs, inputs] or [experts, outputs, inputs], and may be on the meta device.
    """

    takes_floats = False  # whether a plain linear layer is slow here

    def __init__(self, device: torch.device, dtype: torch.dtype, quantization: str | None = None) -> None:
        self.device, self.dtype, self.quantization = device, dtype, quantization

    def accepts(self, weight: Tensor | QuantizedTensor) -> bool:
        """Whether it makes a `Matrix` of this. It must for all that is quantised, and for every stack."""
        return isinstance(weight, QuantizedTensor) or weight.ndim == 3

    def create(self, weight: Tensor | QuantizedTensor) -> Matrix:
        raise NotImplementedError

    def num_bytes(self, weight: Tensor | QuantizedTensor) -> int:
        """The memory that `create`'s matrix takes."""
        raise NotImplementedError

    def enable_kernels(self, modules: Iterable[nn.Module], slow_paths: SlowPaths) -> None:
        """Once a stage is loaded, verifies the kernels for its own matrices among these modules."""


class Linear(nn.Module):
    """Takes the place of an `nn.Linear`, and is called as that is."""

    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self.matrix, self.bias = matrix, bias
        self.out_features, self.in_features = matrix.shape

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self.in_features:
            raise ValueError(f"expected rows of {self.in_features} inputs, got shape {tuple(inputs.shape)}")
        outputs = self.matrix.multiply(inputs.reshape(-1, self.in_features), self.bias)
        return outputs.view(*inputs.shape[:-1], self.out_features)

    @property
    def weight(self) -> Tensor:
        return MatrixAsTensor(self.matrix)


class MatrixAsTensor(Tensor):
    """What a model's own code finds as a module's weight. It takes no memory unless that code computes with it."""

    matrix: Matrix
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrix: Matrix) -> "MatrixAsTensor":
        tensor = Tensor._make_wrapper_subclass(cls, matrix.shape, dtype=matrix.dtype, device=matrix.device)
        tensor.matrix = matrix
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.embedding.default:
            table, ids = args[:2]
            return table.matrix.lookup(ids.flatten()).view(*ids.shape, table.shape[1])
        args, kwargs = tree_map_only(cls, lambda each: each.matrix.dense, (args, kwargs or {}))
        return func(*args, **kwargs)
