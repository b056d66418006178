"""Traced layers as programs: a stack of them is one native call, or one between each two all-reduces."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...model.kv_cache import Batch, KVCache, LayerCache, StateCache, kv_caches, kv_kinds, state_caches
from .attention import ROW_WORDS, AttentionMetadata, Heads, attention_calls, passes
from .jit.compiler import Call, Program
from .jit.target import Target
from .matmul import Routing, Rows, dense_table, multiply_call, pack_call, sort_call
from .platform import empty_in_pages
from .recurrent import SegmentMetadata, recurrence_call, segment_table
from .row_graph import (
    ARGUMENTS,
    BUFFER_SHIFT,
    CONSTANTS,
    HIDDEN,
    Attend,
    HostCall,
    Product,
    Recur,
    RowGraph,
    buffers_of,
)
from .row_ops import ADDRESSES, CONSTANT, LANES, TEMPORARY, RowOp, row_ops_call

_PASS_ROWS = 544  # the frames that there are; a larger step goes through the layers in several passes
_LINE = 16  # floats


class CompiledLayers:
    """Consecutive layers, bound to their cache. It reuses its frames, so it is for one thread at a time."""

    def __init__(
        self, graphs: Sequence[RowGraph], widths: tuple[int, int], cache: Sequence[LayerCache], target: Target
    ) -> None:
        """`widths` are those of a row's hidden states and of its arguments."""
        self._graphs, self._target = graphs, target
        # Copies, because the runner frees this object once nothing else refers to the first cache.
        self._cache = [replace(each) for each in kv_caches(cache)]
        self._states = [replace(each) for each in state_caches(cache)]
        self._num_slots = min((len(slots) for each in self._states for slots in each.tensors.values()), default=0)
        self._kinds = kv_kinds(self._cache)
        self._calls_host = any(isinstance(step, HostCall) for graph in graphs for step in graph.steps)
        self._widths = widths
        self._bind(_PASS_ROWS)

    def forward(self, batch: Batch, hidden: Tensor, arguments: Tensor) -> Tensor:
        """Each tensor has a row for every position of the spans."""
        metadata = {
            key: AttentionMetadata(batch.as_seen_by(each), each.num_blocks) for key, each in self._kinds.items()
        }
        segments = SegmentMetadata(batch, self._num_slots) if self._states else None
        if batch.num_rows != len(hidden):
            raise ValueError(f"the spans cover {batch.num_rows} rows, but there are {len(hidden)} of activations")
        # An all-reduce gets all of a step's rows at once, because another shard's layer may not be compiled.
        if self._calls_host and len(hidden) > len(self._frames):
            self._bind(len(hidden))
        out = torch.empty_like(hidden)
        for piece in passes(batch, len(self._frames)):
            rows = piece.stop - piece.start
            self._hidden[:rows], self._arguments[:rows] = hidden[piece], arguments[piece]
            for kind, records in self._records.items():
                records[:rows] = metadata[kind].records[piece]
            if segments:
                segments.write(self._segments, piece)
            for work in self._work:
                work(rows)
            out[piece] = self._hidden[:rows]
        return out

    def _bind(self, rows: int) -> None:
        layouts = [_lay_out(graph, self._widths) for graph in self._graphs]
        products = [step for graph in self._graphs for step in graph.steps if isinstance(step, Product)]
        # An odd number of cache lines, or all rows would compete for the same sets of the cache.
        self._frames = empty_in_pages((rows, (max(size for _, size in layouts) // _LINE | 1) * _LINE), torch.float32)
        self._hidden = self._frames[:, : self._widths[0]]
        self._arguments = self._frames[:, layouts[0][0][ARGUMENTS] :][:, : self._widths[1]]
        self._records = {kind: torch.empty(rows, ROW_WORDS, dtype=torch.int64) for kind in self._kinds}
        self._segments = segment_table(rows)
        most_pairs = rows * max((step.top_k for step in products), default=0)
        self._dense = dense_table(most_pairs)
        most_experts = max((len(step.matrix.weights.data) for step in products), default=0)
        self._sorted = torch.empty(most_experts + 1 + most_pairs, dtype=torch.int64)
        row_bytes = (step.top_k * step.matrix.weights.format.rows.row_bytes(step.matrix.shape[-1]) for step in products)
        self._tiles = empty_in_pages((rows * max(row_bytes, default=0),), torch.uint8)
        caches, states = iter(self._cache), iter(self._states)
        calls = [
            each
            for graph, (at, _) in zip(self._graphs, layouts, strict=True)
            for each in self._calls(graph, at, caches, states)
        ]
        self._work: list[Callable[[int], None]] = []
        for is_native, group in groupby(calls, key=lambda call: isinstance(call, Call)):
            run: list[Any] = list(group)
            self._work += [Program(run, self._target).run] if is_native else run

    def _calls(
        self, graph: RowGraph, starts: np.ndarray, caches: Iterator[KVCache], states: Iterator[StateCache]
    ) -> Iterator[Call | Callable[[int], None]]:
        def relocated(addresses: Any) -> Any:
            return starts[addresses >> BUFFER_SHIFT] + (addresses & (1 << BUFFER_SHIFT) - 1)

        def columns(address: int) -> Tensor:
            return self._frames[:, relocated(address) :]

        stride, constants = self._frames.stride(0), torch.from_numpy(np.pad(graph.constants, (0, LANES)))
        last_sorted = last_packed = None
        mixers = {
            each: next(states) for each in sorted({step.mixer for step in graph.steps if isinstance(step, Recur)})
        }
        for step in graph.steps:
            match step:
                case list():
                    ops = [RowOp(op.name, op.runs.copy()) for op in step]
                    for op in ops:
                        op.runs[:, ADDRESSES] = relocated(op.runs[:, ADDRESSES])
                    yield row_ops_call(ops, self._frames, constants)
                case Product(matrix, source, pair_stride, top_k, experts, out):
                    weights = matrix.weights
                    routing = Routing(self._dense if experts is None else self._sorted, len(weights.data), top_k)
                    if experts is not None and last_sorted != (last_sorted := (experts, *routing[1:])):
                        yield sort_call(routing, Rows(columns(experts), stride, 1))
                    order = id(weights.permutation)
                    packed = source, pair_stride, experts, *routing[1:], weights.in_features, weights.format.rows, order
                    if last_packed != (last_packed := packed):
                        yield pack_call(weights, routing, Rows(columns(source), stride, pair_stride), self._tiles)
                    results = Rows(columns(out), stride, weights.padded_out_features)
                    yield multiply_call(weights, routing, self._tiles, results)
                case Attend(attention, heads, out):
                    places = [Heads(columns(each), stride) for each in (*heads, out)]
                    own = next(caches)
                    records = self._records[own.is_windowed]
                    yield from attention_calls(attention, records, (own.keys, own.values), places)
                case Recur(recurrence, mixer, inputs, out):
                    operands = list(map(columns, inputs))
                    yield recurrence_call(recurrence, self._segments, mixers[mixer].tensors, columns(out), operands)
                case HostCall(function, source, width, out):
                    yield partial(_call_host, function, columns(source)[:, :width], columns(out)[:, :width])


def _call_host(function: Callable[[Tensor], Tensor], source: Tensor, out: Tensor, rows: int) -> None:
    out[:rows] = function(source[:rows].clone(memory_format=torch.contiguous_format))


def _lay_out(graph: RowGraph, widths: tuple[int, int]) -> tuple[np.ndarray, int]:
    """Each buffer's address, and the size of a frame."""
    sizes = [-(-(size + LANES) // _LINE) * _LINE for size in (0, *widths, *graph.sizes[ARGUMENTS + 1 :])]
    starts = np.zeros(len(sizes), np.int64)
    starts[[CONSTANTS, ARGUMENTS]] = CONSTANT, sizes[HIDDEN]
    fixed = {CONSTANTS, HIDDEN, ARGUMENTS}
    steps = [
        [buffers_of(each) - fixed for each in (step if isinstance(step, list) else [step])] for step in graph.steps
    ]
    num_steps = Counter(buffer for step in steps for buffer in set().union(*step))
    temporary = {
        buffer for step in steps if len(step) > 1 for each in step for buffer in each if num_steps[buffer] == 1
    }
    uses, end = list(chain.from_iterable(steps)), sizes[HIDDEN] + sizes[ARGUMENTS]
    end = _allocate([each - temporary for each in uses], sizes, end, starts)
    end = _allocate([each & temporary for each in uses], sizes, end, starts)
    starts[list(temporary)] += TEMPORARY
    return starts, end


def _allocate(uses: list[set[int]], sizes: list[int], first: int, starts: np.ndarray) -> int:
    """Places buffers from `first` on, and returns their end. A buffer's room is reused after its last use."""
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    live: set[int] = set()
    end = first
    for index, buffers in enumerate(uses):
        for buffer in sorted(buffers - live):
            start = first
            for other in sorted(live, key=starts.__getitem__):
                if start + sizes[buffer] <= starts[other]:
                    break
                start = int(starts[other]) + sizes[other]
            starts[buffer], end = start, max(end, start + sizes[buffer])
            live.add(buffer)
        live = {buffer for buffer in live if last_use[buffer] > index}
    return end
