"""Quicker ways through the two ends of a model, taken only if a probe gives the very same numbers.

The shell runs the model's whole Python forward, which is a noticeable share of a small model's step.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .skeleton import Skeleton

_ROWS = 4


def embedder(skeleton: Skeleton, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """From ids and positions to the first layer's input."""
    table = skeleton.model.get_input_embeddings()
    ids = torch.linspace(0, skeleton.trace.vocab_size - 1, _ROWS).long().to(device)
    positions = torch.linspace(0, skeleton.context_limit - 1, _ROWS, dtype=torch.float64).long().to(device)
    if torch.equal(table(ids), skeleton.shell.embed(ids, positions)):
        return lambda ids, positions: table(ids)
    return skeleton.shell.embed


def head(skeleton: Skeleton) -> Callable[[Tensor], Tensor]:
    """From the last layer's output to logits."""
    norm, linear = getattr(skeleton.model.base_model, "norm", None), skeleton.model.get_output_embeddings()
    size = skeleton.trace.hidden_size
    if isinstance(norm, nn.Module) and getattr(linear, "in_features", None) == size:
        direct, hidden = (
            nn.Sequential(norm, linear),
            torch.randn(_ROWS, size, generator=torch.Generator().manual_seed(0)),
        )
        if torch.equal(direct(hidden), skeleton.shell.logits(hidden)):
            return lambda hidden: direct(hidden.float())
    return skeleton.shell.logits
