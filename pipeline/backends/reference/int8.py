"""`--quantize int8` in plain PyTorch: weights are rounded with a scale for each output, and widened for each step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...model.linear import LinearMethod, LinearModule, concatenate

_SLICE = 1 << 24  # weights converted at a time, which bounds the temporary copies

Matmul = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # of rows, codes, scales and bias


class Int8LinearMethod(LinearMethod):
    replaces_modules = True

    def create(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> "Int8Linear":
        codes = torch.empty(weight.shape, dtype=torch.int8, device=self.device)
        scales = torch.empty(len(weight), dtype=torch.float32, device=self.device)
        for part in _slices(weight):
            codes[part], scales[part] = quantize(weight[part].to(self.device))
        return Int8Linear(codes, scales, None if bias is None else bias.detach().to(self.device), dtype)

    def num_bytes(self, weight: Tensor) -> int:
        return weight.numel() + len(weight) * torch.float32.itemsize

    def merge(self, parts: Sequence[nn.Module]) -> "Int8Linear":
        first = parts[0]
        assert isinstance(first, Int8Linear)
        bias = None if first.bias is None else concatenate(parts, "bias")
        return Int8Linear(concatenate(parts, "codes"), concatenate(parts, "scales"), bias, first.dtype)


class Int8Linear(LinearModule):
    """Activations keep their dtype."""

    def __init__(self, codes: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(codes.shape[1], len(codes), bias)
        self.codes, self.scales, self.dtype = codes, scales, dtype
        self.matmul: Matmul = reference_matmul

    def multiply(self, rows: Tensor) -> Tensor:
        return self.matmul(rows, self.codes, self.scales, self.bias)

    @property
    def weight(self) -> Tensor:
        """A widened copy, for the few models that read a linear layer's weight."""
        return _dequantize(self.codes, self.scales, self.dtype)


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes for a weight's rows, and a float32 scale for each. Every backend rounds so."""
    rows = rows.float()
    scales = rows.abs().amax(dim=1).clamp_min(1e-30) / 127
    return (rows / scales[:, None]).round_().to(torch.int8), scales


def reference_matmul(rows: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    parts = [rows @ _dequantize(codes[part], scales[part], rows.dtype).T for part in _slices(codes)]
    outputs = torch.cat(parts, dim=1)
    return outputs if bias is None else outputs.add_(bias)


def _dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(codes, scales[:, None], out=torch.empty_like(codes, dtype=dtype))


def _slices(weight: Tensor) -> list[slice]:
    step = max(1, _SLICE // weight.shape[1])
    return [slice(start, start + step) for start in range(0, len(weight), step)]
