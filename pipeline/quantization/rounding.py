"""`--quantize`: rounds a checkpoint's 16-bit matrices as they load."""

from typing import Literal

import torch
from torch import Tensor

from .tensor import QuantizedTensor, Scheme, row_slices

QUANTIZATIONS = ("int8",)
Role = Literal["linear", "experts", "embedding", "head"]


def choose_scheme(quantization: str, name: str, role: Role, shape: torch.Size, num_layers: int) -> Scheme | None:
    """For the matrix or stack of that name, or None if it stays as it is."""
    if role == "embedding":
        return None
    return Scheme(name="int8", bits=8, group_size=shape[-1], scale_dtype=torch.float32, zero=128)


def round_weight(weight: Tensor, scheme: Scheme, device: torch.device) -> QuantizedTensor:
    """`weight` is [outputs, inputs] or [experts, outputs, inputs]. The work is done on `device`, a piece at a time."""
    if weight.is_meta:
        return QuantizedTensor.empty(scheme, weight.shape, "meta")
    rounded = QuantizedTensor.empty(scheme, weight.shape, device)
    stack = [(weight, rounded)] if weight.ndim == 2 else [(each, rounded.expert(at)) for at, each in enumerate(weight)]
    for source, target in stack:
        for rows in row_slices(source.shape):
            for name, part in _to_int8(source[rows].to(device).float(), scheme).parts.items():
                target.parts[name][rows] = part
    return rounded


def _to_int8(rows: Tensor, scheme: Scheme) -> QuantizedTensor:
    scales = rows.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / 127
    return QuantizedTensor.from_codes(scheme, (rows / scales).round_().add_(128).to(torch.uint8), scales=scales)
