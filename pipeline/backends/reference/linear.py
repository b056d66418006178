"""Matrices in plain PyTorch. Quantised weights stay packed, and are widened a piece at a time for each step."""

import torch
from torch import Tensor

from ...model.linear import LinearMethod, Matrix
from ...quantization.tensor import QuantizedTensor, row_slices


class ReferenceLinearMethod(LinearMethod):
    def create(self, weight: Tensor | QuantizedTensor) -> Matrix:
        return ReferenceMatrix(self.on_device(weight), self.dtype)

    def on_device(self, weight: Tensor | QuantizedTensor) -> Tensor | QuantizedTensor:
        return weight.to(self.device, self.dtype).contiguous() if isinstance(weight, Tensor) else weight.to(self.device)

    def num_bytes(self, weight: Tensor | QuantizedTensor) -> int:
        return weight.numel() * self.dtype.itemsize if isinstance(weight, Tensor) else weight.nbytes


class ReferenceMatrix(Matrix):
    def __init__(self, weight: Tensor | QuantizedTensor, dtype: torch.dtype) -> None:
        super().__init__(weight.shape, dtype, weight.device)
        self.weight = weight

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        outputs = _multiply(rows, self.weight)
        return outputs if bias is None else outputs.add_(bias)

    def multiply_by_expert(self, rows: Tensor, experts: Tensor) -> Tensor:
        rows, outputs = rows.expand(-1, experts.shape[1], -1), rows.new_zeros(*experts.shape, self.shape[1])
        for index in experts.unique().tolist():
            weight = self.weight[index] if isinstance(self.weight, Tensor) else self.weight.expert(index)
            outputs[experts == index] = _multiply(rows[experts == index], weight)
        return outputs

    def lookup(self, ids: Tensor) -> Tensor:
        if isinstance(self.weight, Tensor):
            return self.weight[ids].to(self.dtype)
        return self.weight.map_rows(lambda part: part.index_select(0, ids)).dequantize(self.dtype)


def _multiply(rows: Tensor, weight: Tensor | QuantizedTensor) -> Tensor:
    if isinstance(weight, Tensor):
        return rows @ weight.to(rows.dtype).T
    pieces = (weight.map_rows(lambda part, own=own: part[own]) for own in row_slices(weight.shape))  # type: ignore[misc]
    return torch.cat([rows @ piece.dequantize(rows.dtype).T for piece in pieces], dim=1)
