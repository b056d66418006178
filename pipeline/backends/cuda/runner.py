"""Runs layers with the Triton attention kernel, eagerly or as replays of CUDA graphs.

A replay is one launch in place of hundreds, with no Python between the layers.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...model.kv_cache import Batch, LayerCache
from ...scheduler.block_pool import num_blocks_for
from ..ops import to_device
from ..reference.backend import ReferenceRunner
from ..verify import LAYER_LIMITS, noise, row_errors, verify
from .attention import AttentionMetadata, HostMetadata, build_metadata, is_short, max_metadata_words, paged_attention
from .platform import Work

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_PROBE_POSITIONS = 40


class TritonRunner:
    def __init__(self, layers: ReferenceRunner) -> None:
        self._layers = layers

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        host = build_metadata(batch.spans)
        return self.forward_on_device(inputs, host.on_device(to_device(host.words, batch.device)), cache)

    def forward_on_device(self, inputs: Tensor, metadata: AttentionMetadata, cache: Sequence[LayerCache]) -> Tensor:
        """Takes nothing from the host but shapes, so a graph can replay it."""
        caches = iter(cache)
        return self._layers.forward_with(
            inputs, metadata.positions, lambda call: paged_attention(call, next(caches), metadata)
        )


def graph_sizes(batch_size: int) -> list[int]:
    """In rows: those that the decodes of so many sequences need."""
    return list(_GRAPH_SIZES[: 1 + sum(size < batch_size for size in _GRAPH_SIZES)])


class GraphRunner:
    """A step of short spans is padded to the next size of graph. Any other step runs eagerly.

    Padding rows write to the cache's last block, which no span may name.
    """

    def __init__(
        self,
        eager: TritonRunner,
        cache: Sequence[LayerCache],
        inputs: Tensor,
        context_limit: int,
        capture: Callable[[Work], Work],
    ) -> None:
        """`inputs` are valid, with a row for each sequence that may run. The graphs keep `cache`'s addresses."""
        self.num_replays = 0
        self._sizes = graph_sizes(len(inputs))
        self._eager = eager
        self._cache = cache
        self._context_limit = context_limit
        self._padding = Span(-1, 0, 1, [len(cache[0].keys) // BLOCK_SIZE - 1])
        self._inputs = inputs.new_zeros(self._sizes[-1], *inputs.shape[1:])
        blocks_each = num_blocks_for(min(context_limit, len(cache[0].keys)))
        self._words = inputs.new_zeros(max_metadata_words(self._sizes[-1], blocks_each), dtype=torch.int64)
        self._graphs: dict[int, Work] = {}
        for size in reversed(self._sizes):  # the smaller ones then fit in the memory of the first
            metadata = self._write([], size).on_device(self._words)
            self._graphs[size] = capture(partial(eager.forward_on_device, self._inputs[:size], metadata, cache))

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        """The result of a replay is good only until the next step."""
        rows = batch.num_rows
        if rows > self._sizes[-1] or cache is not self._cache or not all(map(is_short, batch.spans)):
            return self._eager.forward(inputs, batch, cache)
        size = next(size for size in self._sizes if size >= rows)
        self._write(batch.spans, size - rows)
        self._inputs[:rows].copy_(inputs)
        if rows < size:  # what an earlier step left there may be NaN, or send work to further experts
            self._inputs[rows:size].zero_()
        self.num_replays += 1
        return self._graphs[size]()[:rows]

    def verify(self) -> None:
        """Replays each graph on inputs and positions that it was not recorded with. Overwrites the first few blocks."""
        cache, device = self._cache, self._inputs.device
        length = min(_PROBE_POSITIONS, self._context_limit, len(cache[0].keys) - BLOCK_SIZE)
        blocks = list(reversed(range(num_blocks_for(length))))
        self._eager.forward(self._probe_inputs(length, 0), Batch([Span(0, 0, length, blocks)], device), cache)
        for size in self._sizes:
            # Rows at one position have one input, so it does not matter whose keys are written last.
            positions = [length - 1 - row % length for row in range(size)]
            batch = Batch([Span(0, position, position + 1, blocks) for position in positions], device)
            inputs = self._probe_inputs(length, size)[positions]
            actual = self.forward(inputs, batch, cache).clone()  # first, or the eager step would write its keys for it
            # These are the same kernels on the same shapes, so even a deep stage should agree.
            verify(row_errors(actual, self._eager.forward(inputs, batch, cache)).max(), LAYER_LIMITS[actual.dtype])

    def _write(self, spans: Sequence[Span], num_padding: int) -> HostMetadata:
        host = build_metadata([*spans, *[self._padding] * num_padding])
        self._words[: len(host.words)].copy_(to_device(host.words, self._words.device))
        return host

    def _probe_inputs(self, num_rows: int, seed: int) -> Tensor:
        """Small activations, or ids that any vocabulary has."""
        values = noise((num_rows, *self._inputs.shape[1:]), seed)
        return (values * 0.02 if self._inputs.is_floating_point() else (values.abs() * 100).long() % 32).to(
            self._inputs
        )
