"""The memory that each part of a model takes once loaded, worked out from shapes alone."""

from collections.abc import Hashable, Iterable
from contextlib import suppress

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...comm.messages import MAX_ALTERNATIVES
from ..backends.cpu.packing import can_pack
from ..sampling.prompt_logprobs import LOGIT_ROWS
from .precision import Precision
from .skeleton import Skeleton, Slot
from .trace import run_to_attention

_FLOAT = 4
_LOGIT_COPIES = 4  # logits, logprobs, noise, and a sort for top_p
_ACTIVATION_COPIES = 4  # of a layer's widest, alive at once


class Footprint:
    """Follows `Loader`'s choices. Ask it before any weights are in the skeleton."""

    def __init__(self, skeleton: Skeleton, precision: Precision, stored: torch.dtype) -> None:
        """`stored` is the type of the checkpoint's matrices, which the CPU kernels keep."""
        self._skeleton = skeleton
        self._precision = precision
        self._stored = stored

    def weights(self, names: Iterable[str]) -> int:
        total, plain = 0, {}
        for name in names:
            slot = self._skeleton.slots[name]
            if compact := self._compact(slot):
                total += compact
            else:  # tied weights stay one tensor
                plain[frozenset((name, *slot.tied))] = slot.shape.numel() * slot.dtype.itemsize
        return total + sum(plain.values())

    def layers(self) -> list[int]:
        return [self.weights(self._skeleton.layer_weights(index)) for index in range(len(self._skeleton.layers))]

    @torch.no_grad()
    def tokens(self, device: torch.device) -> list[int]:
        """Each layer's KV cache for one token, on the stock path. `device` is the skeleton's."""
        zero = torch.zeros(1, dtype=torch.int64, device=device)
        calls = self._skeleton.shell.calls(zero, zero, len(self._skeleton.layers))
        kinds: dict[Hashable, int] = {}
        found = []
        for layer, call in zip(self._skeleton.layers, calls, strict=True):
            kind = tuple(weight.shape for weight in layer.parameters())
            if kind not in kinds:
                # Full keys and values, for a layer that needs real numbers to get as far as its attention.
                kinds[kind] = 2 * self._skeleton.trace.hidden_size * self._precision.dtype.itemsize
                with suppress(RuntimeError):
                    if inputs := run_to_attention(layer, call):
                        kinds[kind] = inputs.cache_shape.token_bytes
            found.append(kinds[kind])
        return found

    def scores(self) -> int:
        """What `PromptScores` keeps for one token."""
        return self.activations(1) + (2 + 2 * MAX_ALTERNATIVES) * _FLOAT + 1

    def activations(self, rows: int) -> int:
        return rows * self._skeleton.trace.hidden_size * self._precision.dtype.itemsize

    def step(self, rows: int) -> int:
        """An allowance for what a step of so many rows takes while it runs."""
        skeleton = self._skeleton
        inside = (slot for name, slot in skeleton.slots.items() if name.startswith(f"{skeleton.layers_name}."))
        widest = max(max(slot.shape, default=1) for slot in inside)
        layers = _ACTIVATION_COPIES * rows * (widest + skeleton.trace.hidden_size) * self._precision.dtype.itemsize
        return layers + _LOGIT_COPIES * LOGIT_ROWS * skeleton.trace.vocab_size * _FLOAT

    def _compact(self, slot: Slot) -> int | None:
        packer, kind = self._precision.packer, type(slot.module)
        if slot.attribute != "weight":
            return None
        if kind is nn.Embedding and packer and slot.module.max_norm is None:
            return slot.shape.numel() * self._stored.itemsize if self._stored.itemsize == 2 else None
        if kind not in (nn.Linear, Conv1D):
            return None
        outputs, inputs = slot.shape if kind is nn.Linear else slot.shape[::-1]
        if packer and can_pack(torch.empty(outputs, inputs, dtype=self._stored, device="meta")):
            row = inputs + _FLOAT if packer.int8 else inputs * self._stored.itemsize
            return (outputs + -outputs % packer.target.panel) * (row + _FLOAT)  # every row has a bias
        return outputs * (inputs + _FLOAT) if self._precision.gpu_int8 else None
