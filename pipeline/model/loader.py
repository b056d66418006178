"""Puts weights into a skeleton, one tensor at a time, so that loading needs little more memory than serving."""

from collections.abc import Iterable

import torch
from torch import nn

from ..cpu.packing import Packer
from .packing import packed
from .skeleton import Skeleton
from .weights import WeightReader


class Loader:
    def __init__(self, skeleton: Skeleton, reader: WeightReader, device: torch.device, packer: Packer | None) -> None:
        self._skeleton = skeleton
        self._reader = reader
        self._device = device
        self._packer = packer

    def load_layer(self, index: int) -> nn.Module:
        self.load_weights(self._skeleton.layer_weights(index))
        return self._skeleton.layers[index].to(self._device)  # its computed buffers are still on the CPU

    def load_weights(self, names: Iterable[str]) -> None:
        # Biases first: a linear layer takes its own along when it is packed.
        for aliases, stored in self._reader.read(sorted(names, key=lambda name: (not name.endswith(".bias"), name))):
            converted = None
            for name in aliases:
                slot = self._skeleton.slots[name]
                if (
                    self._packer
                    and slot.attribute == "weight"
                    and (compact := packed(slot.module, stored, self._packer))
                ):
                    self._skeleton.model.set_submodule(name.removesuffix(".weight"), compact)
                    continue
                if converted is None:  # tied weights stay one tensor
                    converted = stored.to(self._device, slot.dtype).contiguous()
                slot.fill(converted)
