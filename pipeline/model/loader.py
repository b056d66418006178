"""Puts weights into a skeleton, one tensor at a time, so that loading needs little more memory than serving."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .packing import NarrowEmbedding, PackedLinear, can_pack
from .skeleton import Skeleton
from .weights import WeightReader


class Loader:
    def __init__(self, skeleton: Skeleton, reader: WeightReader, device: torch.device, *, pack: bool) -> None:
        self._skeleton = skeleton
        self._reader = reader
        self._device = device
        self._pack = pack

    def load_layer(self, index: int) -> nn.Module:
        self.load_weights(self._skeleton.layer_weights(index))
        return self._skeleton.layers[index].to(self._device)  # its computed buffers are still on the CPU

    def load_weights(self, names: Iterable[str]) -> None:
        # Biases first: a linear layer takes its own along when it is packed.
        for aliases, stored in self._reader.read(sorted(names, key=lambda name: (not name.endswith(".bias"), name))):
            converted = None
            for name in aliases:
                slot = self._skeleton.slots[name]
                if self._pack and slot.attribute == "weight" and (packed := _packed(slot.module, stored)):
                    self._skeleton.model.set_submodule(name.removesuffix(".weight"), packed)
                    continue
                if converted is None:  # tied weights stay one tensor
                    converted = stored.to(self._device, slot.dtype).contiguous()
                slot.fill(converted)


def _packed(module: nn.Module, weight: Tensor) -> nn.Module | None:
    """A compact replacement for the module, if there is one. A subclass may compute anything, so it has none."""
    if type(module) is nn.Linear and can_pack(weight):
        return PackedLinear(weight, module.bias)
    if type(module) is Conv1D and can_pack(weight):
        return PackedLinear(weight.T, module.bias)
    if type(module) is nn.Embedding and module.max_norm is None and weight.element_size() == 2:
        return NarrowEmbedding(weight)
    return None
