"""Runs layers with the Triton attention kernel, eagerly or as replays of CUDA graphs.

A replay is one launch in place of hundreds, with no Python between the layers. `graph_capture.py` makes the graphs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...model.hf_attention import AttentionInputs
from ...model.hf_experts import uses_interface
from ...model.hf_mixers import Mix
from ...model.kv_cache import Batch, KVCache, LayerCache, kv_caches, kv_kinds
from ...model.meta_model import MetaModel
from ..ops import positions_of
from ..reference.backend import ReferenceRunner
from .attention import paged_attention
from .attention_metadata import TABLE_ROWS, AttentionMetadata, MetadataWriter, StepShape, has_prefills
from .attention_probe import PagedAttention
from .platform import Work
from .recurrent import SegmentTable, kernel_mixing

Mixing = Callable[[Batch, Sequence[LayerCache]], Mix]


class TritonRunner:
    def __init__(
        self,
        model: MetaModel,
        first: int,
        layers: Sequence[nn.Module],
        attention: PagedAttention = paged_attention,
        mixing: Mixing = kernel_mixing,
    ) -> None:
        """`layers` stand for the model's from `first` on."""
        self.mixing = mixing
        own = model.layers[first : first + len(layers)]
        self.experts = [module for layer in own for module in layer.modules() if uses_interface(module)]
        self._layers = ReferenceRunner(model, first, layers)
        self._attention = attention
        self._context_limit = model.context_limit
        self._writers = WeakKeyDictionary[KVCache, MetadataWriter]()

    def writers(self, cache: Sequence[LayerCache], batch_size: int = 0) -> dict[bool, MetadataWriter]:
        """By `is_windowed`. The first call for a cache makes them, and their block tables are freed with it."""
        kinds = kv_kinds(cache)
        for own in kinds.values():
            if own not in self._writers:  # with spare rows, so that a new sequence takes that of a finished one
                self._writers[own] = MetadataWriter(own, self._context_limit, max(TABLE_ROWS, 2 * batch_size))
        return {kind: self._writers[own] for kind, own in kinds.items()}

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        metadata = {kind: writer.build(batch.spans) for kind, writer in self.writers(cache).items()}
        positions = next(iter(metadata.values())).positions if metadata else positions_of(batch)
        return self.forward_on_device(inputs, positions, metadata, cache, self.mixing(batch, cache))

    def forward_on_device(
        self,
        inputs: Tensor,
        positions: Tensor,
        metadata: Mapping[bool, AttentionMetadata],
        cache: Sequence[LayerCache],
        mix: Mix,
    ) -> Tensor:
        """Takes nothing from the host but shapes, so a graph can replay it. `metadata` is by `is_windowed`."""
        caches = kv_caches(cache)

        def attend(call: AttentionInputs) -> Tensor:
            return self._attention(call, own := next(caches), metadata[own.is_windowed])

        return self._layers.forward_with(inputs, positions, attend, mix)


class GraphRunner:
    """A step is padded to the smallest graph that can take it. If none can, it runs eagerly.

    Shards must all choose alike, so the choice depends on nothing but the spans and the shapes that have graphs.
    Padding rows repeat the step's own inputs, and write to no cache.
    """

    def __init__(self, eager: TritonRunner, cache: Sequence[LayerCache], inputs: Tensor, max_rows: int) -> None:
        """`inputs` have a row for each sequence. It has no graphs yet. They will keep `cache`'s addresses."""
        self.eager = eager
        self.cache = cache
        self.graphs: dict[StepShape, Work] = {}
        self.num_replays = 0
        self._writers = eager.writers(cache, len(inputs))
        self.max_length = min((writer.max_length for writer in self._writers.values()), default=math.inf)
        self._segments = SegmentTable(cache, max_rows)
        self._inputs = inputs.new_zeros(max_rows, *inputs.shape[1:])
        self._outputs: Tensor | None = None  # one for all graphs, or the pool would have to keep each one's result
        self._rows = torch.arange(max_rows, device=inputs.device)
        self._num_rows = self._rows.new_ones(())  # that are not padding
        self._positions = torch.zeros_like(self._rows)  # for a stage with no attention, whose metadata has them

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        """The result of a replay is good only until the next step."""
        shape = self._shape_for(batch) if cache is self.cache else None
        return self.eager.forward(inputs, batch, cache) if shape is None else self.replay(shape, inputs, batch)

    def replay(self, shape: StepShape, inputs: Tensor, batch: Batch) -> Tensor:
        rows = batch.num_rows
        self._write(batch, shape)
        self._inputs[:rows].copy_(inputs)
        self._num_rows.fill_(rows)
        if not self._writers:
            self._positions[:rows].copy_(positions_of(batch))
        self.num_replays += 1
        return self.graphs[shape]()[:rows]

    def work_for(self, shape: StepShape) -> Work:
        """What a graph of this shape records. Until the next step, all its rows are padding."""
        metadata = {kind: writer.views(shape) for kind, writer in self._writers.items()}
        self._write(Batch([], self._inputs.device), shape)

        def work() -> Tensor:
            sources = self._rows[: shape.num_rows] % self._num_rows
            positions = next(iter(metadata.values())).positions if metadata else self._positions[sources]
            inputs = self._inputs.index_select(0, sources)
            with _routed_as(sources, self.eager.experts):
                result = self.eager.forward_on_device(inputs, positions, metadata, self.cache, self._segments.mix())
            if self._outputs is None:  # in a warm-up, so it is not in the pool
                self._outputs = result.new_empty(len(self._inputs), result.shape[1])
            return self._outputs[: shape.num_rows].copy_(result)

        return work

    def _shape_for(self, batch: Batch) -> StepShape | None:
        if not all(writer.fits(batch.spans) for writer in self._writers.values()):
            return None
        prefills = has_prefills(batch.spans)
        fitting = (each for each in self.graphs if each.num_rows >= batch.num_rows and each.has_prefills >= prefills)
        return min(fitting, default=None)

    def _write(self, batch: Batch, shape: StepShape) -> None:
        for writer in self._writers.values():
            writer.write(batch.spans, shape)
        self._segments.write(batch)


@contextmanager
def _routed_as(sources: Tensor, experts: Sequence[nn.Module]) -> Iterator[None]:
    """Sends each row to its source's experts, so that padding makes the GPU read the weights of no others."""

    def reroute(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if len(args) > 1:
            return (args[0], args[1].index_select(0, sources), *args[2:]), kwargs
        return args, kwargs | {"top_k_index": kwargs["top_k_index"].index_select(0, sources)}

    with ExitStack() as hooks:
        for module in experts:
            hooks.enter_context(module.register_forward_pre_hook(reroute, with_kwargs=True))
        yield
