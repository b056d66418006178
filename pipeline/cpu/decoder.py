"""A stack of Llama-shaped layers as one program."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...comm.frames import Span
from .attention import NO_WINDOW, attend
from .feed import feed_gated, feed_normed, feed_plain
from .jit.kernel import Call
from .jit.program import Program
from .jit.target import Target
from .matmul import Product
from .memory import reserve
from .packing import PackedMatrix
from .paging import ROW_WORDS, Heads, RowTable
from .rotary import rotate_and_store

_PASS_ROWS = 544  # the buffers' size; a larger step goes through the layers in several passes


@dataclass(frozen=True)
class PackedLayer:
    heads: Heads
    attention_norm: torch.Tensor
    qkv: PackedMatrix
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    output: PackedMatrix
    mlp_norm: torch.Tensor
    gate_up: PackedMatrix
    down: PackedMatrix
    epsilon: float
    scale: float
    window: int | None


class Decoder:
    """Layers of one shape, and their KV cache. Its buffers are reused, so one thread at a time may call it."""

    def __init__(self, layers: Sequence[PackedLayer], blocks: int, target: Target) -> None:
        layer, heads = layers[0], layers[0].heads
        self._blocks = blocks
        self.cache = reserve((len(layers), blocks, *heads.block_shape), torch.float32)
        self._table = torch.empty(_PASS_ROWS, ROW_WORDS, dtype=torch.int64)
        self._cos, self._sin = _buffer(heads.width), _buffer(heads.width)
        self._hidden = _buffer(layer.down.padded_outputs)
        self._qkv = _buffer(layer.qkv.padded_outputs)
        self._attended = _buffer(layer.output.inputs)
        self._gate_up = _buffer(layer.gate_up.padded_outputs)
        widest = max(layer.qkv.inputs, layer.output.inputs, layer.down.inputs)
        self._product = Product(_PASS_ROWS, widest, int8=layer.qkv.scales is not None)
        calls = [call for each, cache in zip(layers, self.cache, strict=True) for call in self._calls(each, cache)]
        self._program = Program(calls, target)

    def forward(
        self, spans: Sequence[Span], hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        """Each tensor has a row for every position of the spans."""
        table = RowTable(spans, self._blocks)
        if len(table.records) != len(hidden):
            raise ValueError(f"the spans cover {len(table.records)} rows, but there are {len(hidden)} of activations")
        out = torch.empty_like(hidden)
        for piece in table.passes(_PASS_ROWS):
            rows = piece.stop - piece.start
            state = self._hidden[:rows, : hidden.shape[1]]
            state.copy_(hidden[piece])
            self._table[:rows], self._cos[:rows], self._sin[:rows] = table.records[piece], cos[piece], sin[piece]
            self._program.run(rows)
            out[piece] = state
        return out

    def _calls(self, layer: PackedLayer, cache: torch.Tensor) -> list[Call]:
        product, hidden, epsilon = self._product.calls, self._hidden, float(layer.epsilon)
        paged = (layer.heads, self._table, cache, self._qkv, self._qkv.stride(0))
        return [
            *product(feed_normed, hidden, layer.qkv, self._qkv, layer.attention_norm, epsilon),
            Call(rotate_and_store, *paged, self._cos, self._sin, layer.query_norm, layer.key_norm, epsilon),
            Call(attend, *paged, self._attended, float(layer.scale), min(layer.window or NO_WINDOW, NO_WINDOW)),
            *product(feed_plain, self._attended, layer.output, hidden, add=True),
            *product(feed_normed, hidden, layer.gate_up, self._gate_up, layer.mlp_norm, epsilon),
            *product(feed_gated, self._gate_up, layer.down, hidden, add=True),
        ]


def _buffer(width: int) -> torch.Tensor:
    return reserve((_PASS_ROWS, width), torch.float32)
