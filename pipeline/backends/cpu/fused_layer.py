"""Llama layers as fused kernels: a stack of them is one native call, or one between each two output hooks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...model.kv_cache import LayerCache
from ...slow_paths import NoFastPath
from ..llama import LlamaLayer, OutputHook
from .attention import (
    MAX_GROUP_FLOATS,
    NO_WINDOW,
    ROW_WORDS,
    AttentionMetadata,
    AttentionShape,
    attend,
    rotate_and_store,
)
from .jit.compiler import Call, Program
from .linear import PackedLinear
from .matmul import STRIP, Matmul, PackedMatrix, rms_normed, silu_gated, unchanged

_PASS_ROWS = 544  # the buffers' size; a larger step goes through the layers in several passes


@dataclass(frozen=True)
class FusedLayer:
    """It shares the packed weights of the model's own layer."""

    parts: LlamaLayer
    attention: AttentionShape
    matrices: tuple[PackedMatrix, ...]  # q, k, v, o, gate, up, down
    norms: tuple[Tensor, ...]
    head_norms: tuple[Tensor | None, ...]

    @classmethod
    def of(cls, parts: LlamaLayer) -> "FusedLayer":
        attention = AttentionShape(parts.num_heads, parts.num_kv_heads, parts.head_dim)
        if not all(isinstance(linear, PackedLinear) for linear in parts.linears):
            raise NoFastPath(f"not all its matrices can be packed, which takes a width that is a multiple of {STRIP}")
        if attention.group_size * attention.head_dim > MAX_GROUP_FLOATS:
            raise NoFastPath("too many of its heads share one KV head")
        norms, head_norms = (
            tuple(norm.detach().float().contiguous() for norm in each) for each in (parts.norms, parts.head_norms)
        )
        return cls(parts, attention, tuple(each.matrix for each in parts.linears), norms, head_norms or (None, None))

    @property
    def kind(self) -> tuple[object, ...]:
        """Consecutive layers for which this is equal can share a `FusedLayers`."""
        return self.attention, self.matrices[-1].in_features, self.parts.rotary


class FusedLayers:
    """Layers of one kind, bound to their cache. It reuses its buffers, so it is for one thread at a time."""

    def __init__(self, layers: Sequence[FusedLayer], cache: Sequence[LayerCache]) -> None:
        self._layers = layers
        self._cache = [(each.keys, each.values) for each in cache]
        self._num_blocks = min(len(each.keys) for each in cache) // BLOCK_SIZE
        self._has_hooks = any(layer.parts.after_o_proj or layer.parts.after_down_proj for layer in layers)
        self._bind(_PASS_ROWS)

    def forward(self, spans: Sequence[Span], hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Each tensor has a row for every position of the spans."""
        metadata = AttentionMetadata(spans, self._num_blocks)
        if len(metadata.records) != len(hidden):
            raise ValueError(
                f"the spans cover {len(metadata.records)} rows, but there are {len(hidden)} of activations"
            )
        # A hook gets all of a step's rows at once: in an all-reduce, another shard's layer may not be fused.
        if self._has_hooks and len(hidden) > len(self._hidden):
            self._bind(len(hidden))
        out = torch.empty_like(hidden)
        for piece in metadata.passes(len(self._hidden)):
            rows = piece.stop - piece.start
            state = self._hidden[:rows, : hidden.shape[1]]
            state.copy_(hidden[piece])
            self._records[:rows], self._cos[:rows], self._sin[:rows] = metadata.records[piece], cos[piece], sin[piece]
            for work in self._work:
                if isinstance(work, Program):
                    work.run(rows)
                else:
                    state += work(self._hooked[:rows, : hidden.shape[1]])
            out[piece] = state
        return out

    def _bind(self, rows: int) -> None:
        (q, k, v, o, gate, up, down), head_dim = self._layers[0].matrices, self._layers[0].attention.head_dim
        self._records = torch.empty(rows, ROW_WORDS, dtype=torch.int64)
        self._cos, self._sin = _buffer(rows, head_dim), _buffer(rows, head_dim)
        self._hidden = _buffer(rows, down.padded_out_features)
        self._hooked = _buffer(rows if self._has_hooks else 0, down.padded_out_features)
        self._qkv = _side_by_side(rows, q, k, v)
        self._attended = _buffer(rows, o.in_features)
        self._gate_up = _side_by_side(rows, gate, up)
        self._matmul = Matmul(down.format, rows, max(q.in_features, o.in_features, down.in_features))
        pairs = zip(self._layers, self._cache, strict=True)
        calls = [call for layer, cache in pairs for call in self._calls(layer, *cache)]
        self._work: list[Program | OutputHook] = []
        for native, group in groupby(calls, key=lambda call: isinstance(call, Call)):
            run: list[Any] = list(group)
            self._work += [Program(run, down.target)] if native else run

    def _calls(self, layer: FusedLayer, keys: Tensor, values: Tensor) -> list[Call | OutputHook]:
        pack, multiply, parts = self._matmul.pack, self._matmul.multiply, layer.parts
        q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj = layer.matrices
        (query, key, value), (gate, up) = self._qkv, self._gate_up
        hidden, eps = self._hidden[:, : down_proj.out_features], float(parts.eps)
        paged = layer.attention, self._records, keys, values, query, query.stride(0)
        rotary = self._cos, self._sin, *layer.head_norms, eps
        return [
            pack(hidden, rms_normed, layer.norms[0], eps),
            multiply(q_proj, query),
            multiply(k_proj, key),
            multiply(v_proj, value),
            Call(rotate_and_store, *paged, key.storage_offset(), value.storage_offset(), *rotary),
            Call(attend, *paged, self._attended, float(parts.scale), min(parts.window or NO_WINDOW, NO_WINDOW)),
            pack(self._attended, unchanged),
            *self._add_to_residual(o_proj, parts.after_o_proj),
            pack(hidden, rms_normed, layer.norms[1], eps),
            multiply(gate_proj, gate),
            multiply(up_proj, up),
            pack(gate[:, : gate_proj.out_features], silu_gated, up),
            *self._add_to_residual(down_proj, parts.after_down_proj),
        ]

    def _add_to_residual(self, matrix: PackedMatrix, hook: OutputHook | None) -> list[Call | OutputHook]:
        if hook is None:
            return [self._matmul.multiply(matrix, self._hidden, add=True)]
        return [self._matmul.multiply(matrix, self._hooked), hook]


def _buffer(rows: int, width: int) -> Tensor:
    return torch.empty(rows, width, dtype=torch.float32)


def _side_by_side(rows: int, *matrices: PackedMatrix) -> tuple[Tensor, ...]:
    """Room for the products of these matrices, as columns of one buffer."""
    widths = [matrix.padded_out_features for matrix in matrices]
    # One more cache line, or with a width such as 4096 all rows would compete for one set of the cache.
    return torch.split(_buffer(rows, sum(widths) + 16)[:, :-16], widths, dim=1)
