"""The CPU backend's runners: one for compiled layers, and one for layers that run their own Python."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import Batch, KVCache, LayerCache, kv_caches, kv_kinds
from ...model.meta_model import MetaModel
from ...model.outer_model import LayerCall
from ...slow_paths import NoFastPath
from ..base import Runner
from ..reference.backend import ReferenceRunner
from ..reference.recurrent import Mixing
from .attention import Attention, AttentionMetadata, Heads, attention_calls
from .compiled_layer import CompiledLayers
from .jit.compiler import Program, Slot
from .jit.target import Target
from .platform import empty_in_pages
from .row_graph import NUM_ROWS, RowGraph
from .tracing import Argument

_PAGE = 512  # positions


class PositionTable:
    """What the model tells its layers of each position, such as cos and sin. To ask it costs a small layer's time."""

    @torch.inference_mode()
    def __init__(self, model: MetaModel, indices: Sequence[int]) -> None:
        self._model, self._end = model, max(indices) + 1
        self.calls, longer = (
            self._calls(torch.arange(NUM_ROWS)),
            self._calls(torch.zeros(NUM_ROWS + 1, dtype=torch.int64)),
        )
        self._columns: dict[int, tuple[int, int, Argument]] = {}  # by tensor: its layer, and its place in that call
        self.width = 0
        for index in indices:
            for place, (own, other) in enumerate(zip(_leaves(self.calls[index]), _leaves(longer[index]), strict=True)):
                if isinstance(own, Tensor) and own.shape != other.shape and id(own) not in self._columns:
                    axis, *others = (axis for axis, size in enumerate(own.shape) if size != other.shape[axis])
                    if others or own.shape[axis] != NUM_ROWS or own.is_complex():
                        raise NoFastPath("its arguments are not real numbers for each position")
                    self._columns[id(own)] = index, place, (own, axis, self.width)
                    self.width += own.numel() // NUM_ROWS
        self._table = empty_in_pages((model.context_limit, self.width), torch.float32)
        self._num_positions = 0

    @property
    def arguments(self) -> list[Argument]:
        """The tensors in `calls` that have rows."""
        return [argument for _, _, argument in self._columns.values()]

    def rows(self, batch: Batch) -> Tensor:
        for start in range(self._num_positions, max(span.end for span in batch.spans), _PAGE):
            page = self._table[start : start + _PAGE]
            calls = self._calls(torch.arange(start, start + len(page)))
            for index, place, (_, axis, offset) in self._columns.values():
                columns = _leaves(calls[index])[place].movedim(axis, 0).reshape(len(page), -1)
                page[:, offset : offset + columns.shape[1]] = columns
            self._num_positions += len(page)
        return self._table.index_select(0, batch.positions)

    def _calls(self, positions: Tensor) -> list[LayerCall]:
        return self._model.outer.layer_calls(positions * 0, positions, self._end)


def _leaves(call: LayerCall) -> list[Tensor]:
    return tree_leaves((call.args, call.kwargs))


class CompiledRunner:
    """The kernels lay the cache out in their own order, so the reference may not share it."""

    def __init__(self, model: MetaModel, graphs: Sequence[RowGraph], positions: PositionTable, target: Target) -> None:
        self._model, self._graphs, self._positions, self._target = model, graphs, positions, target
        self._bound: WeakKeyDictionary[object, CompiledLayers] = WeakKeyDictionary()  # each is freed with its cache

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        if (key := cache[0] if cache else self) not in self._bound:
            widths = self._model.layout.width, self._positions.width
            self._bound[key] = CompiledLayers(self._graphs, widths, cache, self._target)
        hidden = inputs if inputs.is_floating_point() else self._model.fast_embed(inputs, batch.positions)
        return self._bound[key].forward(batch, hidden.float(), self._positions.rows(batch))


class EagerRunner:
    """The layers' own code, with attention in place."""

    def __init__(self, layers: ReferenceRunner, target: Target) -> None:
        self._layers, self._target = layers, target
        self._programs: WeakKeyDictionary[KVCache, dict[int, Program]] = WeakKeyDictionary()  # by call

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        caches, kinds = enumerate(kv_caches(cache)), kv_kinds(cache)
        metadata = {kind: AttentionMetadata(batch.as_seen_by(own), own.num_blocks) for kind, own in kinds.items()}

        def attend(inputs: AttentionInputs) -> Tensor:
            number, own = next(caches)
            return self._attend(inputs, number, own, metadata[own.is_windowed])

        return self._layers.forward_with(inputs, batch.positions, attend, Mixing(batch, cache))

    def _attend(self, inputs: AttentionInputs, number: int, cache: KVCache, metadata: AttentionMetadata) -> Tensor:
        if len(inputs.query) != len(metadata.records):
            raise ValueError(f"the spans cover {len(metadata.records)} rows, but {len(inputs.query)} attend")
        heads = [each.float().contiguous() for each in (inputs.query, inputs.key, inputs.value, inputs.new_output())]
        if number not in (programs := self._programs.setdefault(cache, {})):
            places = [Heads(Slot(index, torch.float32), each[0].numel()) for index, each in enumerate(heads, 1)]
            calls = attention_calls(Attention.of(inputs), Slot(0, torch.int64), (cache.keys, cache.values), places)
            programs[number] = Program(calls, self._target)
        programs[number].run(len(inputs.query), metadata.records, *heads)
        return heads[-1]


class Chain:
    """Runners for consecutive layers, one after another."""

    def __init__(self) -> None:
        self.runners: list[tuple[Runner, slice]] = []  # each with its part of the cache

    def append(self, runner: Runner, num_caches: int) -> None:
        start = self.runners[-1][1].stop if self.runners else 0
        self.runners.append((runner, slice(start, start + num_caches)))

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        for runner, own in self.runners:
            inputs = runner.forward(inputs, batch, cache[own])
        return inputs
