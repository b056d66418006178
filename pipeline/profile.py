"""The profile run: what a model costs on this worker, found by timing a few of its layers with random weights.

They are loaded as a real stage's are, so the run also leaves the kernels compiled. The machine may be throttled, or
busy for a moment with a neighbour's start-up, and the timing tells the two apart.
"""

import dataclasses
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from ..comm.frames import BLOCK_SIZE, Span
from ..comm.messages import Layers, Profile
from .backends.base import Backend, dtype_name
from .backends.verify import row_errors
from .cgroups import throttled_periods
from .checkpoint.checkpoint import Checkpoint
from .errors import ModelTooLarge, UnsupportedError, as_too_large, as_unsupported
from .memory_estimate import PROFILE_ROWS, MemoryEstimator
from .model.dummy_weights import quick_noise
from .model.kv_cache import cost_of, kv_caches
from .scheduler.block_pool import num_blocks_for
from .stage import Stage, StageOptions, load_dummy_stage
from .tensor_parallel.executor import ShardedStage, ShardExecutor
from .tensor_parallel.group import ShardGroup
from .tensor_parallel.sharding import shard_model

_UNCACHED_BYTES = 48 << 20  # of weights, to be timed from memory and not from a processor's cache
_MAX_TIMED_LAYERS = 8
_CONTEXT = 128
_SHARDING_ROWS = 12
_SHARDING_LIMIT = 0.15  # above the rounding of quantised weights and bfloat16, and far below what a wrong cut does

_WINDOW_SECONDS = 0.5
_WINDOW_RUNS = 100  # are enough for very short work
_WINDOWS = 3  # together, several periods of anything that throttles a process
_UNDISTURBED = 0.85  # the share of a window in which the thread must have run
_CROWDED = 0.45  # a neighbour or two leave it more than this. Less is a quota, or a machine that is full.


def measure(checkpoint: Checkpoint, options: StageOptions, memory: int, num_shards: int = 1) -> Profile:
    """`memory` is one GPU's, or the host's. The times are for the threads that torch has now."""
    backend = options.create_backend(checkpoint, num_shards)
    profile = _measure(checkpoint, backend, options, memory)
    backend.platform.release_memory()
    return profile


def _measure(checkpoint: Checkpoint, backend: Backend, options: StageOptions, memory: int) -> Profile:
    platform, shards = backend.platform, backend.platform.num_shards
    group = ShardGroup(0, platform)
    model = shard_model(backend.build_model(checkpoint), group)
    estimator = MemoryEstimator(checkpoint, model, backend, options)
    estimated = estimator.profile(memory)
    sizes = estimated.layer_bytes
    remedy = "Give it more memory, or try smaller weights with --quantize."
    if (layers := _layers_to_time(sizes, memory, [0, *estimated.cuts()])) is None:
        raise ModelTooLarge(
            f"One layer of {model.name} takes {min(sizes):,} bytes, and this worker may use only {memory:,}. {remedy}"
        )
    spans = _typical_step(model.context_limit, platform.num_profile_decodes)
    num_tokens = (spans[-1].block_table[-1] + 1) * BLOCK_SIZE
    options = dataclasses.replace(
        options,
        cache_tokens=num_tokens,
        batch_size=PROFILE_ROWS,
        chunk_size=0,
        slides_windows=False,
        tokens_per_state=num_tokens // len(spans),
    )
    with (
        as_too_large(f"One layer of {model.name} does not fit on {platform.device}", remedy, reword=True),
        as_unsupported(model.name, model.architecture + f", with --tensor-parallel {shards}" * (shards > 1)),
    ):
        if shards == 1:
            local = load_dummy_stage(checkpoint, model, backend, layers, options)
            speed = _time_step(local, spans, sleeps=platform.is_async)
        else:  # with real shards, so the time includes their all-reduces
            with closing(ShardExecutor(checkpoint, group, layers, options, is_dummy=True)) as executor:
                check = _sharding_check(checkpoint, layers, options)
                local = load_dummy_stage(checkpoint, model, backend, layers, options)
                stage = ShardedStage(local, executor)
                check(stage)
                speed = _time_step(stage, spans, sleeps=True)
            memory = memory if platform.uses_host_memory else min(memory, stage.min_free_memory)
    profile, seconds = estimator.profile(memory), speed.seconds / (layers[1] - layers[0])
    # A few models attend twice in a layer, which only a run shows.
    expected = cost_of(spec for index in range(*layers) for spec in estimator.cache_specs[index]).per_kept_token
    actual = sum(cache.nbytes // len(cache.keys) for cache in kv_caches(local.cache))
    factor = actual / expected if actual and expected else 1
    kernels = f"{backend.name}, {dtype_name(backend.precision)}, {backend.quantization or 'unquantised'}"
    return replace(
        profile,
        layer_caches=[each.scaled(factor) for each in profile.layer_caches],
        layer_seconds=seconds,
        head_seconds=seconds * profile.head_seconds,
        hardware=f"{platform.hardware}, {kernels}" + f", {shards} shards" * (shards > 1),
        share=speed.share,
    )


def _layers_to_time(sizes: list[int], memory: int, starts: list[int]) -> Layers | None:
    """From the middle, where the typical ones are. Just one, unless they are small.

    They start where a stage may, so any that uses another's keys and values has that layer before it.
    """
    count = len(sizes)
    nearest = sorted(starts, key=lambda index: abs(index - count // 2))
    first = next((index for index in nearest if sizes[index] <= memory), None)
    if first is None:
        return None
    end, budget = first + 1, min(_UNCACHED_BYTES, memory // 2)
    while end < min(count, first + _MAX_TIMED_LAYERS) and sum(sizes[first : end + 1]) <= budget:
        end += 1
    return first, end


def _typical_step(context_limit: int, num_decodes: int) -> list[Span]:
    end = min(_CONTEXT, context_limit)
    lengths = [1] * num_decodes + [min(end, PROFILE_ROWS - num_decodes)] * (num_decodes < PROFILE_ROWS)
    blocks = num_blocks_for(end)
    return [
        Span(number, end - length, end, list(range(number * blocks, (number + 1) * blocks)))
        for number, length in enumerate(lengths)
    ]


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


def _time_step(stage: Stage, spans: list[Span], sleeps: bool) -> "Speed":
    """If the thread `sleeps` while it waits for a GPU or for shards, that must not be taken for throttling."""
    num_rows = sum(span.end - span.start for span in spans)
    inputs = quick_noise((num_rows, stage.input_width), 1.0, torch.float32).to(stage.platform.device)

    def step() -> None:
        stage.forward(spans, inputs)[-1, 0].item()  # which waits for a GPU

    return Speed(time_work(step).seconds, 1.0) if sleeps else time_on_threads(step)


class Speed(NamedTuple):
    seconds: float  # for one run
    share: float  # of those, in which the thread ran


class _Clocks(NamedTuple):
    wall: float
    running: float
    queued: float  # ready to run, with no core

    def since(self, start: "_Clocks") -> "_Clocks":
        return _Clocks(self.wall - start.wall, self.running - start.running, self.queued - start.queued)


def time_on_threads(work: Callable[[], None]) -> Speed:
    """For work that torch's threads share. Beside a neighbour they wait for each other, which looks like throttling."""
    threads, before = torch.get_num_threads(), throttled_periods()
    together = time_work(work)
    if threads == 1 or together.share > _UNDISTURBED or throttled_periods() > before:
        return together
    torch.set_num_threads(1)
    try:
        alone = time_work(work)
    finally:
        torch.set_num_threads(threads)
    running = max(together.seconds * together.share, alone.seconds * alone.share / threads)
    return Speed(running / alone.share, alone.share)


def time_work(work: Callable[[], None]) -> Speed:
    """By the wall clock, so that throttling counts, less any time queued behind a neighbour or two."""
    work()  # compiles
    beginning, all_runs = _read_clocks(), 0
    for _ in range(_WINDOWS):
        start, runs, elapsed = _read_clocks(), 0, 0.0
        while elapsed < _WINDOW_SECONDS and (runs < _WINDOW_RUNS or elapsed > _WINDOW_SECONDS / 5):
            work()
            runs, elapsed = runs + 1, time.perf_counter() - start.wall
        spent = _read_clocks().since(start)
        if spent.running > _UNDISTURBED * spent.wall:
            return Speed(spent.wall / runs, 1.0)
        all_runs += runs
    spent = _read_clocks().since(beginning)
    transient = spent.running > _CROWDED * (spent.running + spent.queued)
    counted = max(spent.running, spent.wall - transient * spent.queued)
    return Speed(counted / all_runs, spent.running / counted or 1.0)


def _read_clocks() -> _Clocks:
    try:
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except OSError:  # only Linux has it
        queued = 0.0
    return _Clocks(time.perf_counter(), time.thread_time(), queued)
