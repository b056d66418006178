"""A stack of Llama-shaped layers as one program, or in a shard as one between each two sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from ....comm.frames import BLOCK_SIZE, Span
from .attention import NO_WINDOW, attend
from .feed import feed_gated, feed_normed, feed_plain
from .jit.kernel import Call
from .jit.program import Program
from .matmul import Product
from .packing import PackedMatrix
from .paging import ROW_WORDS, Heads, RowTable
from .rotary import rotate_and_store

_PASS_ROWS = 544  # the buffers' size; a larger step goes through the layers in several passes

Sum = Callable[[torch.Tensor], torch.Tensor]  # from one shard's part of a product to the whole


@dataclass(frozen=True)
class PackedLayer:
    heads: Heads
    attention_norm: torch.Tensor
    query: PackedMatrix
    key: PackedMatrix
    value: PackedMatrix
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    output: PackedMatrix
    mlp_norm: torch.Tensor
    gate: PackedMatrix
    up: PackedMatrix
    down: PackedMatrix
    epsilon: float
    scale: float
    window: int | None
    output_sum: Sum | None = None
    down_sum: Sum | None = None

    @property
    def shape(self) -> tuple[Heads, int, int]:
        """Layers for which this is equal can share a decoder."""
        return self.heads, self.down.inputs, self.down.outputs


class Decoder:
    """Layers of one shape, bound to their keys and values. It reuses its buffers, so it is for one thread at a time."""

    def __init__(self, layers: Sequence[PackedLayer], cache: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._layers, self._cache = layers, cache
        self._sharded = any(layer.output_sum or layer.down_sum for layer in layers)
        self._bind(_PASS_ROWS)

    def forward(
        self, spans: Sequence[Span], hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        """Each tensor has a row for every position of the spans."""
        table = RowTable(spans, self._blocks)
        if len(table.records) != len(hidden):
            raise ValueError(f"the spans cover {len(table.records)} rows, but there are {len(hidden)} of activations")
        # A shard sums a step's rows all at once, because another may be on the plain path.
        if self._sharded and len(hidden) > len(self._hidden):
            self._bind(len(hidden))
        out = torch.empty_like(hidden)
        for piece in table.passes(len(self._hidden)):
            rows = piece.stop - piece.start
            state = self._hidden[:rows, : hidden.shape[1]]
            state.copy_(hidden[piece])
            self._table[:rows], self._cos[:rows], self._sin[:rows] = table.records[piece], cos[piece], sin[piece]
            for work in self._work:
                if isinstance(work, Program):
                    work.run(rows)
                else:
                    state += work(self._part[:rows, : hidden.shape[1]])
            out[piece] = state
        return out

    def _bind(self, rows: int) -> None:
        layers, cache = self._layers, self._cache
        layer, heads = layers[0], layers[0].heads
        self._blocks = min(part.numel() for pair in cache for part in pair) // (heads.keys * heads.width * BLOCK_SIZE)
        self._table = torch.empty(rows, ROW_WORDS, dtype=torch.int64)
        self._cos, self._sin = _buffer(rows, heads.width), _buffer(rows, heads.width)
        self._hidden = _buffer(rows, layer.down.padded_outputs)
        self._part = _buffer(rows if self._sharded else 0, layer.down.padded_outputs)
        self._qkv = _side_by_side(rows, layer.query, layer.key, layer.value)
        self._attended = _buffer(rows, layer.output.inputs)
        self._gate_up = _side_by_side(rows, layer.gate, layer.up)
        self._product = Product(rows, max(layer.query.inputs, layer.output.inputs, layer.down.inputs), layer.down.int8)
        calls = [call for each, pair in zip(layers, cache, strict=True) for call in self._calls(each, *pair)]
        self._work: list[Program | Sum] = []
        for native, group in groupby(calls, key=lambda call: isinstance(call, Call)):
            run: list[Any] = list(group)
            self._work += [Program(run, layer.down.target)] if native else run

    def _calls(self, layer: PackedLayer, keys: torch.Tensor, values: torch.Tensor) -> list[Call | Sum]:
        feed, multiply = self._product.feed, self._product.multiply
        (query, key, value), (gate, up) = self._qkv, self._gate_up
        hidden, epsilon = self._hidden[:, : layer.down.outputs], float(layer.epsilon)
        paged = (layer.heads, self._table, keys, values, query, query.stride(0))
        rotary = (self._cos, self._sin, layer.query_norm, layer.key_norm, epsilon)
        return [
            feed(feed_normed, hidden, layer.attention_norm, epsilon),
            multiply(layer.query, query),
            multiply(layer.key, key),
            multiply(layer.value, value),
            Call(rotate_and_store, *paged, key.storage_offset(), value.storage_offset(), *rotary),
            Call(attend, *paged, self._attended, float(layer.scale), min(layer.window or NO_WINDOW, NO_WINDOW)),
            feed(feed_plain, self._attended),
            *self._add(layer.output, layer.output_sum),
            feed(feed_normed, hidden, layer.mlp_norm, epsilon),
            multiply(layer.gate, gate),
            multiply(layer.up, up),
            feed(feed_gated, gate[:, : layer.gate.outputs], up),
            *self._add(layer.down, layer.down_sum),
        ]

    def _add(self, matrix: PackedMatrix, total: Sum | None) -> list[Call | Sum]:
        """Adds a product to the hidden states."""
        if total is None:
            return [self._product.multiply(matrix, self._hidden, add=True)]
        return [self._product.multiply(matrix, self._part), total]


def _buffer(rows: int, width: int) -> torch.Tensor:
    return torch.empty(rows, width, dtype=torch.float32)


def _side_by_side(rows: int, *matrices: PackedMatrix) -> tuple[torch.Tensor, ...]:
    """Room for the products of these matrices, as columns of one buffer."""
    widths = [matrix.padded_outputs for matrix in matrices]
    # One more cache line, or with a width such as 4096 all rows would compete for one set of the cache.
    return torch.split(_buffer(rows, sum(widths) + 16)[:, :-16], widths, dim=1)
