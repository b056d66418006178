"""What each part of a model will take in memory once loaded, from its shapes and its backend, with no weights."""

import math

import torch
from msgspec.structs import replace

from ..comm.frames import BLOCK_SIZE
from ..comm.messages import MAX_ALTERNATIVES, Profile
from .backends.base import Backend, LayerSpecs
from .backends.cuda.sizes import CudaSizes
from .checkpoint.checkpoint import Checkpoint
from .model.kv_cache import cost_of
from .model.loader import WeightLoader
from .model.meta_model import MetaModel, build_meta_model
from .model.sources import open_weights
from .model.trace import trace_caches
from .mtp_head import estimate_head
from .sampling.fused_sampler import fused_sampler_bytes
from .sampling.sampler import plain_sampler_bytes
from .scheduler.block_pool import num_blocks_for
from .stage import StageOptions
from .tensor_parallel.group import ShardGroup
from .tensor_parallel.sharding import shard_model

# A typical step, the same on every device so that times compare. Prompts are usually longer than their replies.
TYPICAL_DECODES, TYPICAL_PROMPT_TOKENS = 16, 32
TYPICAL_ROWS = TYPICAL_DECODES + TYPICAL_PROMPT_TOKENS

_MIN_CACHE_TOKENS = 4096
_FLOAT = 4
_ACTIVATION_COPIES = 4  # of a layer's widest, alive at once
# Configs have several names for the number of experts that one token visits.
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")


def estimate(checkpoint: Checkpoint, options: StageOptions, memories: list[int], num_shards: int = 1) -> list[Profile]:
    """For machines that need not exist, and are equally fast: a layer takes a second. It runs no layer."""
    backend = options.create_backend(checkpoint, num_shards)
    if options.backend == "auto" and backend.name == "reference" and not backend.platform.uses_host_memory:
        # This machine lacks Triton, which theirs will have.
        backend = CudaSizes(backend.platform, backend.precision, backend.quantization, backend.slow_paths)
    model = shard_model(build_meta_model(checkpoint, backend.dtype), ShardGroup(0, backend.platform))
    estimator = MemoryEstimator(checkpoint, model, backend, options)
    return [estimator.profile(memory) for memory in memories]


class MemoryEstimator:
    """The profile of a sharded stage is that of all its shards together."""

    def __init__(self, checkpoint: Checkpoint, model: MetaModel, backend: Backend, options: StageOptions) -> None:
        """`model` has no weights in it yet. If the stage is sharded, it is shard 0's."""
        self._model = model
        size = WeightLoader(open_weights(checkpoint, model), backend.linear_method).num_bytes
        self.cache_specs = backend.estimate_cache_specs(model, self._cache_specs())

        trace, shards = model.trace, backend.platform.num_shards
        # Shard 0 alone holds the embedding and the head, but the other GPUs can take no more layers than its own.
        self._num_devices = devices = 1 if backend.platform.uses_host_memory else shards
        embedding, head = (names - trace.argument_weights for names in (trace.embedding_weights, trace.head_weights))
        step, sampling = self._working_memory(backend, options)
        min_tokens = options.cache_tokens or min(model.context_limit, _MIN_CACHE_TOKENS)
        self._profile = Profile(
            memory=-shards * (step + size(trace.argument_weights)),  # what a stage takes whatever its layers
            layer_bytes=[shards * size(model.layer_weights(index)) for index in range(len(model.layers))],
            embedding_bytes=devices * size(embedding),
            head_bytes=devices * size(head),
            sampling_bytes=devices * sampling,
            tied_bytes=devices * (size(embedding) + size(head) - size(embedding | head)),
            layer_caches=[
                cost_of([] if index in trace.kv_owners else specs).scaled(shards)
                for index, specs in self.cache_specs.items()
            ],
            inseparable=trace.inseparable,
            cache_shape=trace.cache_shape,
            score_bytes=devices * (trace.hidden_size * model.dtype.itemsize + (3 + 2 * MAX_ALTERNATIVES) * _FLOAT + 1),
            min_cache_tokens=num_blocks_for(min_tokens) * BLOCK_SIZE,
            layer_seconds=1.0,
            prefill_seconds=backend.platform.prefill_cost * TYPICAL_PROMPT_TOKENS / TYPICAL_DECODES,
            head_seconds=self._head_work() * devices / shards,  # on a CPU it has all the shards' threads
            step_bytes=TYPICAL_ROWS * model.layout.input_width(1) * model.dtype.itemsize,
            mtp=estimate_head(checkpoint, model, backend, size(embedding | head) - size(head)) if options.mtp else None,
        )

    def profile(self, memory: int) -> Profile:
        """With times in layers. `memory` is one GPU's, or the host's, for the weights, the cache and the steps."""
        return replace(self._profile, memory=self._profile.memory + self._num_devices * memory)

    @torch.no_grad()
    def _cache_specs(self) -> LayerSpecs:
        model, zeros = self._model, torch.zeros(2, dtype=torch.int64, device=self._model.device)
        return dict(enumerate(trace_caches(model.layers, model.outer.layer_calls(zeros, zeros, len(model.layers)))))

    def _working_memory(self, backend: Backend, options: StageOptions) -> tuple[int, int]:
        """What any stage needs for its steps, and what the last needs besides."""
        model, with_margin, batch_size = self._model, backend.platform.step_memory, options.batch_size
        vocab_size, layers = model.trace.vocab_size, self._step(options.chunk_size + batch_size)
        graphs = backend.graph_bytes(model, len(model.layers), batch_size, options.chunk_size)
        if not backend.fuses_sampler:
            return with_margin(layers + plain_sampler_bytes(vocab_size)) + graphs, 0
        in_step, kept = fused_sampler_bytes(vocab_size, model.dtype, batch_size)
        logits = with_margin(layers + in_step) - with_margin(layers)
        return with_margin(layers) + graphs, logits + kept + backend.head_bytes(model, batch_size)

    def _step(self, num_rows: int) -> int:
        """An allowance for what a step's layers take while they run."""
        model = self._model
        widest = max(
            max(shape[1:]) * visited if (visited := self._experts_visited(name, shape)) else max(shape, default=1)
            for name, shape in self._layer_shapes().items()
        )
        return _ACTIVATION_COPIES * num_rows * (widest + model.layout.width) * model.dtype.itemsize

    def _head_work(self) -> float:
        """For one token, in mean layers."""
        model = self._model
        layers = sum(
            math.prod(shape[1:]) * visited if (visited := self._experts_visited(name, shape)) else shape.numel()
            for name, shape in self._layer_shapes().items()
        )
        return sum(model.weights[name].shape.numel() for name in model.trace.head_weights) * len(model.layers) / layers

    def _experts_visited(self, name: str, shape: torch.Size) -> int | None:
        """By each token, if this weight is a stack of experts."""
        config = self._model.module.config.get_text_config()
        stated = (getattr(config, field, None) for field in _EXPERTS_PER_TOKEN)
        is_stack = len(shape) == 3 and "expert" in name
        return next((count for count in stated if isinstance(count, int)), None) if is_stack else None

    def _layer_shapes(self) -> dict[str, torch.Size]:
        prefix = f"{self._model.layers_name}."
        return {name: spec.shape for name, spec in self._model.weights.items() if name.startswith(prefix)}
