"""Runs layers with the Triton attention kernel, eagerly or as replays of CUDA graphs.

A replay is one launch in place of hundreds, with no Python between the layers.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...model.hf_attention import AttentionInputs
from ...model.hf_mixers import Mix, MixerCall
from ...model.kv_cache import Batch, LayerCache, kv_caches, kv_kinds
from ...scheduler.block_pool import num_blocks_for
from ..ops import to_device
from ..reference.backend import ReferenceRunner
from ..reference.recurrent import Mixing
from ..verify import LAYER_LIMITS, noise, row_errors, verify
from .attention import AttentionMetadata, HostMetadata, build_metadata, is_short, max_metadata_words, paged_attention
from .platform import Work

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_PROBE_POSITIONS = 40


class TritonRunner:
    def __init__(self, layers: ReferenceRunner) -> None:
        self._layers = layers

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        metadata = {}
        for kind, own in kv_kinds(cache).items():
            host = build_metadata(batch.as_seen_by(own).spans)
            metadata[kind] = host.on_device(to_device(host.words, batch.device))
        if not metadata:
            return self._layers.forward(inputs, batch, cache)
        return self.forward_on_device(inputs, metadata, cache, Mixing(batch, cache))

    def forward_on_device(
        self, inputs: Tensor, metadata: Mapping[bool, AttentionMetadata], cache: Sequence[LayerCache], mix: Mix
    ) -> Tensor:
        """Takes nothing from the host but shapes, so a graph can replay it. `metadata` is by `is_windowed`."""
        caches = kv_caches(cache)

        def attend(call: AttentionInputs) -> Tensor:
            return paged_attention(call, own := next(caches), metadata[own.is_windowed])

        return self._layers.forward_with(inputs, next(iter(metadata.values())).positions, attend, mix)


def graph_sizes(batch_size: int) -> list[int]:
    """In rows: those that the decodes of so many sequences need."""
    return list(_GRAPH_SIZES[: 1 + sum(size < batch_size for size in _GRAPH_SIZES)])


class GraphRunner:
    """A step of short spans is padded to the next size of graph. Any other step runs eagerly.

    Padding rows write to each cache's last block, which no span may name.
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
        self._kinds = kv_kinds(cache)
        self._inputs = inputs.new_zeros(self._sizes[-1], *inputs.shape[1:])
        # A table has an entry for every position, even one that has left the window.
        longest = min(context_limit, len(self._kinds[False].keys)) if False in self._kinds else context_limit
        num_words = max_metadata_words(self._sizes[-1], num_blocks_for(longest))
        self._words = {kind: inputs.new_zeros(num_words, dtype=torch.int64) for kind in self._kinds}
        self._graphs: dict[int, Work] = {}
        for size in reversed(self._sizes):  # the smaller ones then fit in the memory of the first
            written = self._write(Batch([], inputs.device), size)
            metadata = {kind: host.on_device(self._words[kind]) for kind, host in written.items()}
            work = partial(eager.forward_on_device, self._inputs[:size], metadata, cache, MixerCall.run_as_called)
            self._graphs[size] = capture(work)

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        """The result of a replay is good only until the next step."""
        rows = batch.num_rows
        if rows > self._sizes[-1] or cache is not self._cache or not all(map(is_short, batch.spans)):
            return self._eager.forward(inputs, batch, cache)
        size = next(size for size in self._sizes if size >= rows)
        self._write(batch, size - rows)
        self._inputs[:rows].copy_(inputs)
        if rows < size:  # what an earlier step left there may be NaN, or send work to further experts
            self._inputs[rows:size].zero_()
        self.num_replays += 1
        return self._graphs[size]()[:rows]

    def verify(self) -> None:
        """Replays each graph on inputs and positions that it was not recorded with. Overwrites the first few blocks."""
        cache, device = self._cache, self._inputs.device
        length = min(_PROBE_POSITIONS, self._context_limit, *(len(each.keys) - BLOCK_SIZE for each in kv_caches(cache)))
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

    def _write(self, batch: Batch, num_padding: int) -> dict[bool, HostMetadata]:
        written = {}
        for kind, own in self._kinds.items():
            padding = [Span(-1, 0, 1, [own.num_blocks - 1])] * num_padding
            host = written[kind] = build_metadata([*batch.as_seen_by(own).spans, *padding])
            self._words[kind][: len(host.words)].copy_(to_device(host.words, batch.device))
        return written

    def _probe_inputs(self, num_rows: int, seed: int) -> Tensor:
        """Small activations, or ids that any vocabulary has."""
        values = noise((num_rows, *self._inputs.shape[1:]), seed)
        return (values * 0.02 if self._inputs.is_floating_point() else (values.abs() * 100).long() % 32).to(
            self._inputs
        )
