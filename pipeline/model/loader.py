"""Puts weights into a skeleton, one tensor at a time, so that loading needs little more memory than serving."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..backends.cuda import int8
from ..tensor_parallel.seam import seam_of
from .packing import packed
from .precision import Precision
from .skeleton import Skeleton, Slot
from .weights import WeightReader


class Loader:
    def __init__(self, skeleton: Skeleton, reader: WeightReader, device: torch.device, precision: Precision) -> None:
        self._skeleton = skeleton
        self._reader = reader
        self._device = device
        self._precision = precision
        self.uncompacted_bytes = 0  # of matrices, embeddings aside

    def load_layer(self, index: int) -> nn.Module:
        self.load_weights(self._skeleton.layer_weights(index))
        return self._skeleton.layers[index].to(self._device)  # its computed buffers are still on the CPU

    def load_weights(self, names: Iterable[str]) -> None:
        # Biases first: a linear layer takes its own along when it is packed.
        for aliases, stored in self._reader.read(sorted(names, key=lambda name: (not name.endswith(".bias"), name))):
            converted = None
            for name in aliases:
                slot = self._skeleton.slots[name]
                if slot.attribute == "weight" and (compact := self._compact(slot, stored)):
                    if seam := seam_of(slot.module):
                        seam.attach(compact)
                    self._skeleton.model.set_submodule(name.removesuffix(".weight"), compact)
                    continue
                if converted is None:  # tied weights stay one tensor
                    converted = stored.to(self._device, slot.dtype).contiguous()
                    if converted.ndim > 1 and not isinstance(slot.module, nn.Embedding):
                        self.uncompacted_bytes += converted.nbytes
                slot.fill(converted)

    def _compact(self, slot: Slot, weight: Tensor) -> nn.Module | None:
        if self._precision.packer:
            return packed(slot.module, weight, self._precision.packer)
        return int8.stand_in(slot.module, weight, slot.dtype, self._device) if self._precision.gpu_int8 else None
