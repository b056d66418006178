"""Quantises activations to 16 or 8 bits for slow links. Rows share no scale, so a batch cannot change a row's result.

A residual stream has a few channels that are thousands of times larger than the rest. At 16 bits each row is scaled
into float16's range. At 8 bits a row's outliers are sent in float32, and the rest have a scale for each small group,
which comes to about 9 bits a value.
"""

from math import ceil
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

Bits = Literal[8, 16]

_GROUP_SIZE = 32  # values that share a scale
_VALUES_PER_OUTLIER = 128
_FLOAT16_PEAK = 2.0**15  # the largest power of two in float16
_INT8_PEAK = 127
_MIN_SCALE = torch.finfo(torch.float32).tiny


def applies(dtype: torch.dtype, bits: Bits | None) -> bool:
    return bits is not None and dtype in (torch.float32, torch.bfloat16, torch.float16) and dtype.itemsize * 8 > bits


def pieces(width: int, bits: Bits) -> list[tuple[torch.dtype, int]]:
    """The dtype and width of each tensor that `quantize` returns."""
    if bits == 16:
        return [(torch.float16, width), (torch.float32, 1)]
    outliers = ceil(width / _VALUES_PER_OUTLIER)
    return [
        (torch.int8, width),
        (torch.bfloat16, ceil(width / _GROUP_SIZE)),
        (torch.float32, outliers),
        (torch.int32, outliers),
    ]


def quantize(tensor: Tensor, bits: Bits) -> list[Tensor]:
    values, width = tensor.float(), tensor.shape[1]
    if bits == 16:
        scales = (values.abs().amax(1, keepdim=True) / _FLOAT16_PEAK).clamp_(min=_MIN_SCALE)
        return [(values / scales).half(), scales]
    indices = values.abs().topk(ceil(width / _VALUES_PER_OUTLIER)).indices
    groups = _grouped(values.scatter(1, indices, 0))
    scales = (groups.abs().amax(2, keepdim=True) / _INT8_PEAK).clamp_(min=_MIN_SCALE).bfloat16()
    codes = (groups / scales).round_().clamp_(-_INT8_PEAK, _INT8_PEAK).to(torch.int8)
    return [codes.flatten(1)[:, :width], scales.flatten(1), values.gather(1, indices), indices.int()]


def dequantize(tensors: list[Tensor], bits: Bits, dtype: torch.dtype) -> Tensor:
    if bits == 16:
        halves, scales = tensors
        return (halves * scales).to(dtype)
    codes, scales, outliers, indices = tensors
    width, largest = codes.shape[1], torch.finfo(dtype).max
    if indices.min() < 0 or indices.max() >= width:
        raise ValueError("an outlier lies outside its row")
    values = (_grouped(codes.float()) * scales.unsqueeze(2)).flatten(1)[:, :width]
    # A scale may have been rounded up.
    return values.clamp(-largest, largest).scatter_(1, indices.long(), outliers).to(dtype).contiguous()


def _grouped(values: Tensor) -> Tensor:
    return pad(values, (0, -values.shape[1] % _GROUP_SIZE)).reshape(len(values), -1, _GROUP_SIZE)
