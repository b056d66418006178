"""Rounding weights to int8, the same way for every device."""

import torch
from torch import Tensor


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes for a weight's rows, [outputs, inputs], and a float32 scale for each row."""
    rows = rows.float()
    scales = rows.abs().amax(dim=1).clamp_min(1e-30) / 127
    return (rows / scales[:, None]).round_().to(torch.int8), scales
