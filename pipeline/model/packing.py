"""16-bit weights under float32 arithmetic, for CPUs: half the memory to hold, and half to read for each token."""

from functools import cache, cached_property

import torch
from torch import Tensor, nn

_FLOAT16_MAX = torch.finfo(torch.float16).max


class PackedLinear(nn.Module):
    """A linear layer in fbgemm's layout: float16 weights, float32 inputs and sums."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.detach().float()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous(), self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, self.packed)
        return outputs

    @cached_property
    def weight(self) -> Tensor:
        """An unpacked copy, made only for the few models that reach past a linear layer to its weight."""
        weight: Tensor = torch.ops.quantized.linear_unpack_fp16(self.packed)[0]
        return weight


class NarrowEmbedding(nn.Module):
    """An embedding that stays in its stored type, and widens only the rows that it looks up."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.weight).float()


def can_pack(weight: Tensor) -> bool:
    """Whether packing keeps this weight: it would round a float32 one, and clip a very large bfloat16 one."""
    if weight.element_size() != 2 or not weight.numel() or not packing_available():
        return False
    return max(abs(float(bound)) for bound in torch.aminmax(weight)) <= _FLOAT16_MAX


@cache
def packing_available() -> bool:
    """fbgemm needs an x86 processor with AVX2, and a torch that was built with it."""
    try:
        return bool(PackedLinear(torch.ones(1, 1), None)(torch.ones(1, 1)) == 1)
    except (AttributeError, RuntimeError):
        return False
