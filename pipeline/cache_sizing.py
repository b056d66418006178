"""Cache sizing: the `num_blocks` that a loaded stage gets, and what the user is told when they do not fit.

The platform says how much memory there is: a CPU takes a share of the host's, and a GPU what the largest step leaves.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..comm.cache_size import CacheCost, CacheShape
from ..comm.frames import BLOCK_SIZE, Span
from ..comm.messages import Layers
from .backends.base import Backend, Runner
from .backends.cpu.platform import free_host_memory
from .errors import ModelError, ModelTooLarge, summary
from .model.kv_cache import Batch, CacheSpec, LayerCache, allocate_caches, cost_of, uniform_size
from .model.meta_model import MetaModel
from .sampling.sampler import Sampler
from .scheduler.block_pool import num_blocks_for

_DEFAULT_MAX_TOKENS = 1 << 18  # on a CPU, in each kind of blocks, or one whole context if that is more
_HOST_TOKEN_BYTES = 200  # at most, for a token of a GPU's cache: its prompt logprobs, and its share of the block pool
_HOST_SHARE = 0.25  # of the host's free memory. Most of those bytes are touched only when prompts are scored.
_MAX_SLOTS = 1 << 30  # kernels may hold a slot's number in 32 bits
# A kernel's memory does not depend on the context. The reference attention's does, and is tried only this far.
_TRIAL_CONTEXT = 8192
_STATE_COPIES = 4  # of one layer's state, that a mixer's own code makes for each sequence in a step


@dataclass(frozen=True, kw_only=True)
class CacheSizer:
    model: MetaModel
    layers: Layers
    backend: Backend
    runner: Runner
    head: Callable[[Tensor], Tensor] | None
    sampler: Sampler
    specs: list[CacheSpec]
    shape: CacheShape
    batch_size: int
    chunk_size: int
    asked_tokens: int | None  # by the user. None takes what fits.
    max_tokens: int | None  # a bound on what fits
    mtp_cost: CacheCost

    @property
    def max_step_rows(self) -> int:
        return self.chunk_size + self.batch_size

    def count_blocks(self) -> int:
        if self.asked_tokens is not None:
            return num_blocks_for(self.asked_tokens)
        tokens = min(self._tokens_that_fit(), self._max_default_tokens())
        if self.max_tokens is not None:
            tokens = min(tokens, self.max_tokens // BLOCK_SIZE * BLOCK_SIZE)
        if tokens < BLOCK_SIZE:
            raise ModelTooLarge(f"The weights leave no memory on {self.model.device} for a KV cache. Use more stages.")
        return num_blocks_for(tokens)

    def allocate(self, num_blocks: int) -> list[LayerCache]:
        problem = f"A KV cache of {num_blocks * BLOCK_SIZE} tokens does not fit on {self.model.device}"
        size = self.shape.size(num_blocks * BLOCK_SIZE)
        try:
            cache = allocate_caches(self.specs, size, self.backend.platform.empty)
        except (MemoryError, RuntimeError) as error:  # an absurd size overflows before it is refused
            raise ModelTooLarge(f"{problem} ({summary(error)}). Ask for a smaller one.") from error
        if self.asked_tokens is not None:  # the default has been sized around the largest step
            try:
                self._tokens_that_fit()
            except ModelError as error:
                remedy = "Lower --cache-tokens or --chunk-size."
                raise ModelTooLarge(f"{problem} beside the largest step. {remedy}") from error
        return cache

    def dummy_inputs(self, num_rows: int) -> Tensor:
        """Activations are float32, which holds whatever dtype the stage before sends."""
        if self.model.has_embedding(self.layers):
            return torch.zeros(num_rows, dtype=torch.int64, device=self.model.device)
        return torch.zeros(num_rows, self.model.layout.width, dtype=torch.float32, device=self.model.device)

    def _max_default_tokens(self) -> int:
        # Where memory is plentiful, neither windows nor states should be what limits the batch.
        for_windows = int(_DEFAULT_MAX_TOKENS / self.shape.window_share)
        tokens = max(for_windows, 2 * self.batch_size * self.shape.tokens_per_state, self.model.context_limit)
        if self.backend.platform.caps_default_cache:
            return tokens
        # A tiny model on a large GPU could cache more tokens than the host has memory to keep track of.
        return max(tokens, min(int(_HOST_SHARE * free_host_memory()) // _HOST_TOKEN_BYTES, _MAX_SLOTS))

    def _tokens_that_fit(self) -> int:
        num_layers, dtypes = self.layers[1] - self.layers[0], [self.model.dtype]
        try:
            share = num_layers / len(self.model.layers)
            budget = self.backend.platform.cache_budget(share, lambda: dtypes.append(self._run_largest_step()))
        except torch.OutOfMemoryError as error:
            raise ModelTooLarge(
                f"A step of {self.max_step_rows} rows does not fit on {self.model.device} beside the weights "
                f"({summary(error)}). Use a smaller --chunk-size, or more stages."
            ) from error
        budget -= self.backend.graph_bytes(self.model, num_layers, self.batch_size, self.chunk_size)
        return self.shape.tokens_within(max(0, budget), self._cost(dtypes[-1]))

    def _cost(self, output_dtype: torch.dtype) -> CacheCost:
        # The last stage keeps each token's output, for prompt logprobs.
        output = self.model.has_head(self.layers) * self.model.trace.hidden_size * output_dtype.itemsize
        num_copies = _STATE_COPIES if self.backend.copies_states(self.runner) else 0
        copies = num_copies * max((spec.cost.per_state for spec in self.specs), default=0)
        return CacheCost.sum([cost_of(self.specs), self.mtp_cost, CacheCost(per_token=output, per_state=copies)])

    @torch.inference_mode()
    def _run_largest_step(self) -> torch.dtype:
        """Returns its output's dtype: some 16-bit models keep their residual in float32."""
        rows, end = self.max_step_rows, min(self.model.context_limit, _TRIAL_CONTEXT)
        # Only memory matters, so one block stands for all.
        spans = [Span(0, end - min(end, rows - done), end, [0] * num_blocks_for(end)) for done in range(0, rows, end)]
        cache = [spec.allocate(uniform_size(1), self.backend.platform.empty).fill(0) for spec in self.specs]
        hidden = self.runner.forward(self.dummy_inputs(rows), Batch(spans, self.model.device), cache)
        if self.head:
            rows_to_sample = hidden[:1, : self.model.trace.hidden_size].repeat(self.sampler.max_rows, 1)
            self.sampler.try_largest(self.head(rows_to_sample))
        return hidden.dtype
