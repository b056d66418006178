"""Lays a linear layer's weights out in the order in which `matmul` reads them."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from .jit.target import Target
from .memory import Arena

STRIP = 8  # inputs that one turn of the innermost loop takes
FORMATS = (torch.bfloat16, torch.float16, torch.float32)

_SLICE = 1 << 20  # weights converted at a time, which bounds the temporary copies


@dataclass(frozen=True)
class PackedMatrix:
    """Weights in panels of `Target.panel` outputs. A panel holds those outputs' weights for input 0, then input 1..."""

    panels: torch.Tensor
    scales: torch.Tensor | None  # one for each output, if the weights are int8
    bias: torch.Tensor
    inputs: int
    outputs: int

    @property
    def padded_outputs(self) -> int:
        return len(self.bias)


@dataclass(frozen=True)
class Packer:
    target: Target
    int8: bool
    arena: Arena

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> PackedMatrix:
        """Pack a weight of shape (outputs, inputs). Without `int8` its values are kept exactly."""
        if not can_pack(weight):
            raise ValueError(f"cannot pack a {weight.dtype} weight of shape {tuple(weight.shape)}")
        (outputs, inputs), panel = weight.shape, self.target.panel
        padded = outputs + -outputs % panel
        panels = self.arena.take((padded, inputs), torch.int8 if self.int8 else weight.dtype)
        scales = torch.empty(padded, dtype=torch.float32) if self.int8 else None
        step = max(_SLICE // (inputs * panel), 1) * panel
        for start in range(0, outputs, step):
            rows = weight.detach()[start : start + step]
            rows = pad(rows, (0, 0, 0, -len(rows) % panel))
            if scales is not None:
                rows, scales[start : start + step] = _quantize(rows)
            arranged = _arrange(rows, self.target)
            panels[start : start + step].view(arranged.shape).copy_(arranged)
        padded_bias = torch.zeros(padded, dtype=torch.float32)
        if bias is not None:
            padded_bias[:outputs] = bias.detach()
        return PackedMatrix(panels, scales, padded_bias, inputs, outputs)


def can_pack(weight: torch.Tensor) -> bool:
    return weight.dtype in FORMATS and weight.shape[1] % STRIP == 0


def _quantize(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows = rows.float()
    scales = rows.abs().amax(dim=1).clamp_min(1e-30) / 127
    return (rows / scales[:, None]).round_().to(torch.int8), scales


def _arrange(rows: torch.Tensor, target: Target) -> torch.Tensor:
    inputs = rows.shape[1]
    if rows.dtype == torch.int8:  # each lane holds one output's weights for two inputs
        return rows.reshape(-1, target.panel, inputs // 2, 2).transpose(1, 2)
    if rows.dtype == torch.bfloat16:  # each lane holds two outputs, so that a shift and a mask widen them
        return rows.reshape(-1, 2, target.lanes, inputs).permute(0, 3, 2, 1)
    return rows.reshape(-1, target.panel, inputs).transpose(1, 2)
