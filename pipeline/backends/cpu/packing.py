"""Lays a linear layer's weights out in the order in which `matmul` reads them."""

from dataclasses import dataclass, field

import torch
from torch.nn.functional import pad

from ...quantize import quantize
from .jit.target import Target
from .memory import Arena

STRIP = 8  # inputs that one turn of the innermost loop takes
STREAMS = 4  # a core reads memory a fifth faster from several places at once
FORMATS = (torch.bfloat16, torch.float16, torch.float32)

_SLICE = 1 << 20  # weights converted at a time, which bounds the temporary copies


@dataclass(frozen=True)
class PackedMatrix:
    """Weights as (stream, panel, strip, two inputs by `Target.panel` outputs).

    Stream 0 holds the first two inputs of every strip, stream 1 the next two, and so on.
    """

    panels: torch.Tensor
    scales: torch.Tensor | None  # one for each output, if the weights are int8
    bias: torch.Tensor
    inputs: int
    outputs: int
    target: Target

    @property
    def padded_outputs(self) -> int:
        return len(self.bias)

    @property
    def int8(self) -> bool:
        return self.scales is not None

    def unpacked(self) -> torch.Tensor:
        """A float32 copy, of shape (outputs, inputs)."""
        rows = self.panels.new_empty(self.padded_outputs, self.inputs)
        arranged = _arrange(rows, self.target)
        arranged.copy_(self.panels.view(arranged.shape))
        return (rows.float() if self.scales is None else rows * self.scales[:, None])[: self.outputs]


@dataclass(frozen=True)
class Packer:
    target: Target
    int8: bool
    arena: Arena = field(default_factory=Arena)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> PackedMatrix:
        """Pack a weight of shape (outputs, inputs). Without `int8` its values are kept exactly."""
        if not can_pack(weight):
            raise ValueError(f"cannot pack a {weight.dtype} weight of shape {tuple(weight.shape)}")
        (outputs, inputs), panel = weight.shape, self.target.panel
        padded = outputs + -outputs % panel
        shape = (STREAMS, padded // panel, inputs // STRIP, 2 * panel)
        panels = self.arena.take(shape, torch.int8 if self.int8 else weight.dtype)
        scales = torch.empty(padded, dtype=torch.float32) if self.int8 else None
        step = max(_SLICE // (inputs * panel), 1) * panel
        for start in range(0, outputs, step):
            rows = weight.detach()[start : start + step]
            rows = pad(rows, (0, 0, 0, -len(rows) % panel))
            if scales is not None:
                rows, scales[start : start + step] = quantize(rows)
            arranged = _arrange(rows, self.target)
            panels[:, start // panel : (start + step) // panel].view(arranged.shape).copy_(arranged)
        padded_bias = torch.zeros(padded, dtype=torch.float32)
        if bias is not None:
            padded_bias[:outputs] = bias.detach()
        return PackedMatrix(panels, scales, padded_bias, inputs, outputs, self.target)


def can_pack(weight: torch.Tensor) -> bool:
    return weight.dtype in FORMATS and weight.numel() > 0 and weight.shape[1] % STRIP == 0


def _arrange(rows: torch.Tensor, target: Target) -> torch.Tensor:
    cut = rows.reshape(-1, 2, target.lanes, rows.shape[1] // STRIP, STREAMS, 2)
    panel, half, lane, strip, stream, input_ = range(6)
    if (
        rows.dtype == torch.int8
    ):  # a lane holds one output's weights for both inputs, for an instruction that sums pairs
        return cut.permute(stream, panel, strip, half, lane, input_)
    if rows.dtype == torch.bfloat16:  # a lane holds two outputs' weights, so that a shift and a mask widen them
        return cut.permute(stream, panel, strip, input_, lane, half)
    return cut.permute(stream, panel, strip, input_, half, lane)
