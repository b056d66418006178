"""The profile run: what a model costs on this worker, found by timing a few of its layers with random weights.

Two stages of different depths are timed, so that a layer's cost comes apart from the fixed cost of a step. They are
loaded as real stages are, so the run also leaves the kernels compiled.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

import torch
from loguru import logger
from msgspec.structs import replace

from ..comm.frames import BLOCK_SIZE, Span
from ..comm.messages import Layers, Profile, SamplingParams
from .backends.base import Backend, Platform, dtype_name
from .backends.verify import noise, row_errors
from .checkpoint.checkpoint import Checkpoint
from .errors import ModelTooLarge, ShardLost, UnsupportedError, as_too_large, as_unsupported
from .memory_estimate import TYPICAL_DECODES, TYPICAL_PROMPT_TOKENS, MemoryEstimator
from .model.dummy_weights import quick_noise, with_head, without_outer_weights
from .model.kv_cache import cost_of, kv_caches
from .model.meta_model import MetaModel
from .profile_timing import Timing, Work, time_in_turns
from .sampling.sampler import SampleRequest
from .scheduler.block_pool import num_blocks_for
from .stage import LocalStage, Stage, StageOptions, load_dummy_stage
from .tensor_parallel.executor import ShardedStage, ShardExecutor
from .tensor_parallel.group import ShardGroup
from .tensor_parallel.sharding import shard_model

_CONTEXT = 128  # of each decode
_MAX_CHUNK = 512  # prompt tokens, which are enough for any GPU to be limited by arithmetic
_CPU_SEQUENCES = 8  # that the decodes share, since their caches would outweigh the layers
_CPU_LOGITS = 1 << 19  # that the sampler is timed on, in at least two rows

_MAX_DEPTH = 10
_CPU_HEAD_BYTES = 8 << 20  # of it are timed, or an eighth of the timed layers' if that is more
_CPU_MIN_BYTES = 4 << 20  # of all a model's layers, below which placement makes no use of a slope
_MAX_GPU_BYTES = 16 << 30  # of random weights, which take time to make
_RETRY_SHARE = 0.125  # of a GPU's memory, for a run after one that did not fit
_LAYER_PENALTY = 0.015  # by which a further layer must bring a period's mix of kinds nearer to the model's
_MAX_FIXED_SHARE = 0.8  # of the shallow stage's time

_SHARDING_ROWS = 12
_SHARDING_LIMIT = 0.15  # above the rounding of quantised weights and bfloat16, and far below what a wrong cut does

_Part = tuple[Literal["decode", "prefill", "head", "sampler"], Layers]


def measure(checkpoint: Checkpoint, options: StageOptions, memory: int, num_shards: int = 1) -> Profile:
    """`memory` is one GPU's, or the host's. The times are for the threads that torch has now."""
    backend, profile, share = options.create_backend(checkpoint, num_shards), None, 1.0
    try:
        profile = _measure(checkpoint, backend, options, memory, share)
    except (ShardLost, ModelTooLarge) as error:
        if backend.platform.uses_host_memory:
            raise
        # Shards that were lost while they tried their graphs do without next time. Memory runs out if several
        # workers start on one GPU at once, since each was told of all that was free.
        share = _RETRY_SHARE if isinstance(error, ModelTooLarge) else share
        logger.warning("Repeating the profile run: {}", str(error))
    if profile is None:  # and not in the handler, whose traceback holds the first run's weights
        backend.platform.release_memory()
        profile = _measure(checkpoint, options.create_backend(checkpoint, num_shards), options, memory, share)
    backend.platform.release_memory()
    return profile


def _measure(checkpoint: Checkpoint, backend: Backend, options: StageOptions, memory: int, share: float) -> Profile:
    """The run itself takes no more than `share` of the memory, unless one layer does."""
    platform, shards = backend.platform, backend.platform.num_shards
    group = ShardGroup(0, platform)
    model = shard_model(backend.build_model(checkpoint), group)
    estimator = MemoryEstimator(checkpoint, model, backend, options)
    estimated = estimator.profile(memory)
    sizes = estimated.layer_bytes
    kinds = [tuple(model.weights[name].shape for name in model.layer_weights(index)) for index in range(len(sizes))]
    remedy = "Give it more memory, or try smaller weights with --quantize."
    usable = min(memory, max(int(share * memory), *sizes))
    if not (ranges := choose_layers(sizes, kinds, [0, *estimated.cuts()], usable, platform)):
        raise ModelTooLarge(
            f"One layer of {model.name} takes {min(sizes):,} bytes, and this worker may use only {memory:,}. {remedy}"
        )
    held = [sum(sizes[slice(*layers)]) for layers in ranges]
    room = (usable - sum(held)) // 2
    if platform.uses_host_memory:
        room = min(room, max(_CPU_HEAD_BYTES, sum(held) // 8))
    run = _Run(checkpoint, model, options, platform, head_share=room / max(1, estimated.head_bytes))
    with (
        as_too_large(f"One layer of {model.name} does not fit on {platform.device}", remedy, reword=True),
        as_unsupported(model.name, model.architecture + f", with --tensor-parallel {shards}" * (shards > 1)),
    ):
        timed = run.time_stages(backend, ranges) if shards == 1 else run.time_shards(backend, group, ranges)
    if timed.min_free_memory is not None and not platform.uses_host_memory:
        memory = min(memory, timed.min_free_memory)
    profile, depths = estimator.profile(memory), [each / fmean(sizes) for each in held]
    fixed, layer = fit(depths, [timed.parts["decode", layers] for layers in ranges])
    _, chunk = fit(depths, [timed.parts["prefill", layers] for layers in ranges])
    head = sum(factor * timed.parts[part].device for part, factor in run.head_factors.items())
    # A few models attend twice in a layer, which only a run shows.
    specs = (spec for index in range(*ranges[-1]) for spec in estimator.cache_specs[index])
    expected = cost_of(specs).per_kept_token
    factor = timed.token_bytes / expected if timed.token_bytes and expected else 1
    kernels = f"{backend.name}, {dtype_name(backend.precision)}, {backend.quantization or 'unquantised'}"
    return replace(
        profile,
        layer_caches=[each.scaled(factor) for each in profile.layer_caches],
        fixed_seconds=fixed,
        layer_seconds=layer,
        prefill_seconds=chunk * TYPICAL_PROMPT_TOKENS / run.chunk_size,
        head_seconds=head or layer * profile.head_seconds,
        hardware=f"{platform.hardware}, {kernels}" + f", {shards} shards" * (shards > 1),
        share=timed.share,
        has_own_clock=platform.is_async,
    )


def choose_layers(
    sizes: Sequence[int], kinds: Sequence[Hashable], starts: Sequence[int], memory: int, platform: Platform
) -> list[Layers]:
    """One period of the model's kinds of layer, and a deeper range of whole periods. With less room, only one range.

    They start where a stage may, so any layer that uses another's keys and values has that one before it.
    """
    count, cache, overall = len(sizes), platform.processor_cache_bytes, Counter(kinds)
    # On a CPU a step's fixed cost is nothing beside a large layer's, and is not worth the memory to find.
    budget = min(memory // 2, cache - _CPU_HEAD_BYTES if platform.uses_host_memory else _MAX_GPU_BYTES)

    def size(layers: Layers) -> int:
        return sum(sizes[slice(*layers)])

    def mismatch(layers: Layers) -> float:
        own, depth = mixes[layers], layers[1] - layers[0]
        return sum(abs(own[kind] / depth - number / count) for kind, number in overall.items()) + _LAYER_PENALTY * depth

    def periods(number: int) -> list[Layers]:
        wanted = {kind: each * number for kind, each in period.items()}
        return [layers for layers, mix in mixes.items() if mix == wanted]

    nearest = sorted(starts, key=lambda first: abs(first - count // 2))
    ranges = [(first, end) for first in nearest for end in range(first + 1, min(count, first + 2 * _MAX_DEPTH) + 1)]
    mixes = {
        (first, end): Counter(kinds[first:end])
        for first, end in ranges
        if size((first, end)) <= (budget if end - first > 1 else memory)
    }
    if not mixes:
        return []
    unit = min(mixes, key=mismatch)
    period = mixes[unit]
    # Together they should overflow the processor's cache, unless the whole model fits in it.
    wanted = min(2 * cache // size(unit), _MAX_DEPTH // period.total()) if sum(sizes) > cache else 0
    numbers = range(max(2, wanted), 0, -1)
    # On a CPU, starting the shards twice would cost more than it tells.
    if not platform.uses_host_memory or (platform.num_shards == 1 and sum(sizes) > _CPU_MIN_BYTES):
        shallow = periods(1)
        for deep in (layers for number in numbers[:-1] for layers in periods(number)):
            for other in shallow:
                if (other[1] <= deep[0] or deep[1] <= other[0]) and size(other) + size(deep) <= budget:
                    return [other, deep]
    return [next(layers for number in numbers for layers in periods(number))]


def fit(depths: Sequence[float], timings: Sequence[Timing]) -> tuple[float, float]:
    """A step's fixed seconds, and a layer's. Unless two depths give a slope, the layers are charged with it all."""
    (shallow, quick), (deep, slow) = (depths[0], timings[0]), (depths[-1], timings[-1])
    if deep <= shallow or slow.device <= quick.device:
        return 0.0, slow.device / deep
    fixed = quick.device - shallow * (slow.device - quick.device) / (deep - shallow)
    fixed = min(max(0.0, fixed), _MAX_FIXED_SHARE * quick.device)
    # Without graphs, a GPU may run a layer sooner than the host can queue the next.
    queueing = min((slow.host - quick.host) / (deep - shallow), slow.host / deep)
    return fixed, max((slow.device - fixed) / deep, queueing)


class _Timed(NamedTuple):
    parts: dict[_Part, Timing]
    share: float
    token_bytes: int  # in the last stage's KV cache
    min_free_memory: int | None = None  # of the other shards' devices


class _Run:
    """Loads the stages and times their steps. The first stage also holds the head, or `head_share` of it."""

    def __init__(
        self, checkpoint: Checkpoint, model: MetaModel, options: StageOptions, platform: Platform, head_share: float
    ) -> None:
        self._checkpoint, self._model, self._platform = checkpoint, model, platform
        self.head_factors: dict[_Part, float] = {}  # from what was timed to the whole head, and to all the decodes
        self.chunk_size = max(TYPICAL_DECODES, min(options.chunk_size, platform.chunk_size, _MAX_CHUNK))
        self._with_head = with_head(model, head_share)
        if self._with_head is None:
            logger.warning("The LM head of {} cannot be timed in part, so placement goes by its size", model.name)
        num_sequences = _CPU_SEQUENCES if platform.uses_host_memory else TYPICAL_DECODES
        end, longest = (min(each, model.context_limit) for each in (_CONTEXT, self.chunk_size))
        self._steps: dict[Literal["decode", "prefill"], list[Span]] = {
            "decode": [_span(row % num_sequences, end - 1, end, end) for row in range(TYPICAL_DECODES)],
            "prefill": [
                _span(number, 0, min(longest, self.chunk_size - done), longest)
                for number, done in enumerate(range(0, self.chunk_size, longest))
            ],
        }
        spans = [span for step in self._steps.values() for span in step]
        num_tokens = BLOCK_SIZE * (1 + max(span.block_table[-1] for span in spans))
        self._options = dataclasses.replace(
            options,
            cache_tokens=num_tokens,
            batch_size=TYPICAL_DECODES,
            chunk_size=self.chunk_size,
            slides_windows=False,
            tokens_per_state=num_tokens // (1 + max(span.sequence for span in spans)),
        )

    def time_stages(self, backend: Backend, ranges: Sequence[Layers]) -> _Timed:
        """The ranges do not overlap, so one meta model serves for both."""
        stages = [self._load(self._with_head or self._model, backend, ranges[0])]
        for layers in ranges[1:]:
            own = self._options.create_backend(self._checkpoint)
            stages.append(self._load(without_outer_weights(self._model), own, layers))
        works = self._layer_works(stages) | self._head_works(stages[0])
        return _Timed(*time_in_turns(works, self._platform), _token_bytes(stages[-1]))

    def time_shards(self, backend: Backend, group: ShardGroup, ranges: Sequence[Layers]) -> _Timed:
        """With real shards, so the times include their all-reduces. One stage is loaded at a time."""
        first = timed = self._time_sharded(self._with_head or self._model, backend, group, ranges[0], is_first=True)
        for layers in ranges[1:]:
            own = self._options.create_backend(self._checkpoint, group.size)
            group = ShardGroup(0, own.platform)
            timed = self._time_sharded(shard_model(own.build_model(self._checkpoint), group), own, group, layers)
        return first._replace(parts=first.parts | timed.parts, token_bytes=timed.token_bytes)

    def _time_sharded(
        self, model: MetaModel, backend: Backend, group: ShardGroup, layers: Layers, is_first: bool = False
    ) -> _Timed:
        with closing(ShardExecutor(self._checkpoint, group, layers, self._options, is_dummy=True)) as executor:
            check = _sharding_check(self._checkpoint, layers, self._options) if is_first else None
            local = self._load(model, backend, layers)
            stage = ShardedStage(local, executor)
            if check:
                check(stage)
            works = self._layer_works([stage]) | (self._head_works(local) if is_first else {})
            parts, share = time_in_turns(works, self._platform)
            stage.check()
            return _Timed(parts, share, _token_bytes(local), stage.min_free_memory)

    def _load(self, model: MetaModel, backend: Backend, layers: Layers) -> LocalStage:
        return load_dummy_stage(self._checkpoint, model, backend, layers, self._options)

    def _layer_works(self, stages: Sequence[Stage]) -> dict[_Part, Work]:
        """In an order in which no stage runs twice in a row."""
        works: dict[_Part, Work] = {}
        for name, spans in self._steps.items():
            num_rows = sum(span.end - span.start for span in spans)
            for stage in stages:
                inputs = quick_noise((num_rows, stage.input_width), 1.0, torch.float32).to(self._platform.device)
                works[name, stage.layers] = partial(stage.forward, spans, inputs)
        return works

    def _head_works(self, stage: LocalStage) -> dict[_Part, Work]:
        if self._with_head is None:
            return {}
        model, device = self._model, self._platform.device
        vocab_size = model.trace.vocab_size
        num_rows = TYPICAL_DECODES
        if self._platform.uses_host_memory:
            num_rows = min(num_rows, 2 * max(1, _CPU_LOGITS // vocab_size // 2))
        hidden = noise((TYPICAL_DECODES, model.trace.hidden_size)).to(device, model.dtype)
        logits = quick_noise((num_rows, vocab_size), 2.0, stage.lm_head(hidden).dtype).to(device)
        # Half are greedy. On a CPU, noise for every row can cost more than the head, and a greedy row next to nothing.
        requests = [SampleRequest(SamplingParams(seed=row, temperature=row % 2), 0, [0], 1) for row in range(num_rows)]
        self.head_factors["head", stage.layers] = vocab_size / stage.model.trace.vocab_size
        self.head_factors["sampler", stage.layers] = TYPICAL_DECODES / num_rows
        return {
            ("head", stage.layers): partial(stage.lm_head, hidden),
            ("sampler", stage.layers): torch.inference_mode()(
                lambda: stage.sampler.sample(logits.clone(), requests, 0)
            ),
        }


def _span(sequence: int, start: int, end: int, room: int) -> Span:
    """Each sequence has blocks for `room` tokens."""
    first = sequence * num_blocks_for(room)
    return Span(sequence, start, end, list(range(first, first + num_blocks_for(end))))


def _token_bytes(stage: LocalStage) -> int:
    return sum(cache.nbytes // len(cache.keys) for cache in kv_caches(stage.cache))


def _sharding_check(checkpoint: Checkpoint, layers: Layers, options: StageOptions) -> Callable[[Stage], None]:
    """Runs the layers unsharded. Nothing but a comparison with that can show that a model's table of cuts is wrong."""
    backend = options.create_backend(checkpoint)
    whole = load_dummy_stage(checkpoint, backend.build_model(checkpoint), backend, layers, options)
    spans = [Span(0, 0, min(_SHARDING_ROWS, whole.model.context_limit), [0])]
    # Small inputs, or they would hide what the layers add to them.
    inputs = quick_noise((spans[0].end, whole.input_width), 0.02, torch.float32)
    expected = whole.forward(spans, inputs)

    def check(sharded: Stage) -> None:
        # The median, because rounding can send an odd row to another expert.
        error = float(row_errors(sharded.forward(spans, inputs), expected).median())
        if not error <= _SHARDING_LIMIT:
            raise UnsupportedError(f"its layers' output changes by {error:.0%} when they are cut")

    return check
