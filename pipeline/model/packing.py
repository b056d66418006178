"""Compact stand-ins for a model's weighty modules, for CPUs: less memory to hold, and less to read for each token."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..backends.cpu.linear import PackedLinear
from ..backends.cpu.packing import Packer, can_pack


class NarrowEmbedding(nn.Module):
    """An embedding that stays in its stored type, and widens only the rows that it looks up."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.weight).float()


def packed(module: nn.Module, weight: Tensor, packer: Packer) -> nn.Module | None:
    """A compact replacement for the module, if there is one. A subclass may compute anything, so it has none."""
    if type(module) is nn.Linear and can_pack(weight):
        return PackedLinear(weight, module.bias, packer)
    if type(module) is Conv1D and can_pack(weight.T):
        return PackedLinear(weight.T, module.bias, packer)
    if type(module) is nn.Embedding and module.max_norm is None and weight.element_size() == 2:
        return NarrowEmbedding(weight)
    return None
