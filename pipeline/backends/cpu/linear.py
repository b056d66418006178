"""A stand-in for `nn.Linear` over packed weights."""

from functools import cached_property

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
        self.bias = None if bias is None else bias.detach().float()
        self.matrix = packer.pack(weight, bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.shape[-1] != self.in_features:
            raise ValueError(f"expected rows of {self.in_features} inputs, got shape {tuple(inputs.shape)}")
        rows = inputs.reshape(-1, self.in_features).float().contiguous()
        out = rows.new_empty(len(rows), self.matrix.padded_outputs)
        product = Product(len(rows), self.in_features, self.matrix.int8)
        Program([product.feed(feed_plain, rows), product.multiply(self.matrix, out)], self.matrix.target).run(len(rows))
        return out[:, : self.out_features].contiguous().view(*inputs.shape[:-1], self.out_features)

    @cached_property
    def weight(self) -> torch.Tensor:
        """An unpacked copy, made only for the few models that reach past a linear layer to its weight."""
        return self.matrix.unpacked()
