"""Joins linear layers that read the same input into one, which keeps memory busy better than each alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .int8 import Int8Linear


def joined(parts: Sequence[nn.Module]) -> nn.Module:
    """The parts go on working, as views of the whole, so no weight is held twice."""
    first = parts[0]
    if len({(type(part), part.bias is None) for part in parts}) > 1:
        raise TypeError("linear layers of different kinds cannot be joined")
    if isinstance(first, Int8Linear):
        bias = None if first.bias is None else _share(parts, "bias")
        return Int8Linear(_share(parts, "codes"), _share(parts, "scales"), bias, first.dtype)
    if type(first) is not nn.Linear:
        raise TypeError(f"a {type(first).__name__} cannot be joined")
    weight = _share(parts, "weight")
    whole = nn.Linear(first.in_features, len(weight), bias=False, device="meta")
    whole.weight = nn.Parameter(weight, requires_grad=False)
    if first.bias is not None:
        whole.bias = nn.Parameter(_share(parts, "bias"), requires_grad=False)
    return whole


def _share(parts: Sequence[nn.Module], name: str) -> Tensor:
    tensors = [getattr(part, name) for part in parts]
    whole = torch.cat(tensors)
    for part, old, view in zip(parts, tensors, whole.split([len(tensor) for tensor in tensors]), strict=True):
        setattr(part, name, nn.Parameter(view, requires_grad=False) if isinstance(old, nn.Parameter) else view)
    return whole
