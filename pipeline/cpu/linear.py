"""A stand-in for `nn.Linear` over packed weights."""

import torch
from torch import nn

from .feed import feed_plain
from .jit.program import Program
from .matmul import Product
from .packing import Packer


class PackedLinear(nn.Module):
    """Takes and returns fp32, whatever the weights' format."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, packer: Packer) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._matrix, self._target, self._int8 = packer.pack(weight, bias), packer.target, packer.int8

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.shape[-1] != self.in_features:
            raise ValueError(f"expected rows of {self.in_features} inputs, got shape {tuple(inputs.shape)}")
        rows = inputs.reshape(-1, self.in_features).float().contiguous()
        out = rows.new_empty(len(rows), self._matrix.padded_outputs)
        calls = Product(len(rows), self.in_features, self._int8).calls(feed_plain, rows, self._matrix, out)
        Program(calls, self._target).run(len(rows))
        return out[:, : self.out_features].contiguous().view(*inputs.shape[:-1], self.out_features)
