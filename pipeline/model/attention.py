"""Causal attention over the paged cache, in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .batch import Batch
from .cache import CacheShape, Pages


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionInputs:
    query: Tensor  # [rows, heads, key width]
    key: Tensor  # [rows, key heads, key width]
    value: Tensor  # [rows, key heads, value width]
    scale: float
    window: int | None = None  # positions that a query sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a score that joins the softmax and has no value

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.key.shape[1], self.key.shape[2], self.value.shape[2], self.value.dtype)

    def new_output(self) -> Tensor:
        return self.value.new_empty(*self.query.shape[:2], self.value.shape[2])


Attend = Callable[[AttentionInputs], Tensor]


def paged_attention(inputs: AttentionInputs, pages: Pages, batch: Batch) -> Tensor:
    """Stores the rows' keys and values, and returns [rows, heads, value width]."""
    # All are written before any is read, because a span may share blocks with an earlier span of its step.
    pages.keys.index_copy_(0, batch.slots, inputs.key.to(pages.keys.dtype))
    pages.values.index_copy_(0, batch.slots, inputs.value)
    queries = inputs.query.to(pages.keys.dtype)
    output = inputs.new_output()
    attend = _fused if inputs.softcap is None and inputs.sinks is None else _spelled_out
    for tile in batch.tiles(inputs.window):
        sequences, slots = len(tile.slots), tile.slots.flatten()
        query = _gather(queries, tile.rows, sequences)
        key, value = _gather(pages.keys, slots, sequences), _gather(pages.values, slots, sequences)
        output.index_copy_(0, tile.rows, attend(query, key, value, tile.visible, inputs).transpose(1, 2).flatten(0, 1))
    return output


def _gather(source: Tensor, index: Tensor, sequences: int) -> Tensor:
    """From [tokens, heads, width] to [sequences, heads, tokens, width]."""
    return source.index_select(0, index).view(sequences, -1, *source.shape[1:]).transpose(1, 2)


def _fused(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, inputs: AttentionInputs) -> Tensor:
    sequences, heads, queries, width = query.shape
    if queries > 1:
        return scaled_dot_product_attention(
            query, key, value, visible, scale=inputs.scale, enable_gqa=heads != key.shape[1]
        )
    # The heads that share a key pose as its queries, so that the key is read once.
    grouped = query.reshape(sequences, key.shape[1], -1, width)
    return scaled_dot_product_attention(grouped, key, value, visible, scale=inputs.scale).reshape(
        sequences, heads, 1, -1
    )


def _spelled_out(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, inputs: AttentionInputs) -> Tensor:
    """For what PyTorch's fused attention cannot do."""
    sequences, heads, queries, width = query.shape
    grouped = (sequences, key.shape[1], -1)
    scores = (query.reshape(*grouped, width).float() @ key.float().mT).view(sequences, heads, queries, -1)
    scores *= inputs.scale
    if inputs.softcap is not None:
        scores = scores.div_(inputs.softcap).tanh_().mul_(inputs.softcap)
    scores.masked_fill_(~visible, -torch.inf)
    weights = scores.softmax(-1)
    if inputs.sinks is not None:
        # The share of the softmax that the sink leaves to the keys.
        weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - inputs.sinks.float().view(1, heads, 1, 1))
    return (weights.to(value.dtype).reshape(*grouped, key.shape[2]) @ value).view(sequences, heads, queries, -1)
