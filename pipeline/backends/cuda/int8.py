"""A linear layer whose weights are int8, with a scale for each output. Activations keep their type."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...quantize import quantize

_SLICE = 1 << 24  # weights widened at a time, which bounds the temporary copies

Product = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # of rows, codes, scales and bias


class Int8Linear(nn.Module):
    def __init__(self, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = codes.shape
        self.codes, self.scales, self.bias, self.dtype = codes, scales, bias, dtype
        self.product: Product = plain_product  # until a faster one has been confirmed

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self.in_features:
            raise ValueError(f"expected rows of {self.in_features} inputs, got shape {tuple(inputs.shape)}")
        outputs = self.product(inputs.reshape(-1, self.in_features), self.codes, self.scales, self.bias)
        return outputs.view(*inputs.shape[:-1], self.out_features)

    @property
    def weight(self) -> Tensor:
        """A widened copy, for the few models that reach past a linear layer to its weight."""
        return _widened(self.codes, self.scales, self.dtype)


def stand_in(module: nn.Module, weight: Tensor, dtype: torch.dtype, device: torch.device) -> Int8Linear | None:
    """An int8 replacement for the module, if there is one. A subclass may compute anything, so it has none."""
    if type(module) is nn.Linear and weight.numel():
        return quantized(weight, module.bias, dtype, device)
    if type(module) is Conv1D:
        return quantized(weight.T, module.bias, dtype, device)
    return None


def quantized(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> Int8Linear:
    """`weight` is [outputs, inputs], and is never on the device whole."""
    codes = torch.empty(weight.shape, dtype=torch.int8, device=device)
    scales = torch.empty(len(weight), dtype=torch.float32, device=device)
    for part in _slices(weight):
        codes[part], scales[part] = quantize(weight[part].to(device))
    return Int8Linear(codes, scales, None if bias is None else bias.detach().to(device), dtype)


def plain_product(rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    parts = [rows @ _widened(codes[part], scales[part], rows.dtype).T for part in _slices(codes)]
    outputs = torch.cat(parts, dim=1)
    return outputs if bias is None else outputs.add_(bias)


def _widened(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(codes, scales[:, None], out=torch.empty_like(codes, dtype=dtype))


def _slices(weight: Tensor) -> list[slice]:
    step = max(1, _SLICE // weight.shape[1])
    return [slice(start, start + step) for start in range(0, len(weight), step)]
