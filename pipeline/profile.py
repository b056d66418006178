"""What a model would cost on this worker, in memory and in time, found without its weights."""

import math
import platform
from contextlib import suppress
from pathlib import Path
from statistics import mode

import torch
from msgspec.structs import replace

from ..comm.frames import BLOCK_SIZE
from ..comm.messages import Layers, Profile
from .backends.cpu.packing import FORMATS
from .backends.cuda.sizing import reserve
from .checkpoint.checkpoint import Checkpoint
from .errors import ModelTooLarge, fitting, refusing
from .model.footprint import Footprint
from .model.options import StageOptions
from .model.precision import choose_precision
from .model.rehearsal import STEP_ROWS, rehearse, rehearse_shards
from .model.skeleton import Skeleton, build_skeleton
from .scheduler.block_pool import num_blocks_for
from .tensor_parallel.group import Group

_LEAST_TOKENS = 4096
_CARD_STEP_FACTOR = 2  # its allocator cuts memory into pieces that fit worse
_UNCACHED_BYTES = 48 << 20  # of weights, to be timed from memory and not from a processor's cache
_MOST_TIMED = 8
# The head runs for sampled tokens but not for a prompt's, so over a mixed load it costs about half its weight.
_HEAD_SHARE = 0.5
# Configs have several names for the number of experts that one token visits.
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")


def measure(checkpoint: Checkpoint, options: StageOptions, memory: int) -> Profile:
    """`memory` is for the weights, the cache and the steps. The times are for the threads that torch has now.

    The profile of a sharded stage is that of all its shards together, but `memory` is one card's, or the host's.
    """
    profile = _measure(checkpoint, options, memory)
    if options.device.type == "cuda":
        torch.cuda.empty_cache()
    return profile


def estimate(checkpoint: Checkpoint, options: StageOptions, memories: list[int]) -> list[Profile]:
    """For machines that need not exist, and are equally fast: a layer takes a second. It runs no layer."""
    precision = choose_precision(checkpoint, options.dtype, options.device, options.quantize)
    cpu = torch.device("cpu")
    skeleton = build_skeleton(checkpoint, precision.dtype, cpu, Group(0, options.tensor_parallel, cpu))
    footprint = Footprint(skeleton, precision, _matrix_type(checkpoint))
    sizes = _sizes(skeleton, footprint, max(footprint.tokens(cpu)), options)
    return [replace(sizes, memory=sizes.memory + _cards(options) * memory) for memory in memories]


def _measure(checkpoint: Checkpoint, options: StageOptions, memory: int) -> Profile:
    device, shards = options.device, options.tensor_parallel
    precision = choose_precision(checkpoint, options.dtype, device, options.quantize)
    skeleton = build_skeleton(checkpoint, precision.dtype, device, Group(0, shards, device))
    stored = _matrix_type(checkpoint)
    footprint = Footprint(skeleton, precision, stored)
    tokens = footprint.tokens(device)
    sizes = _sizes(skeleton, footprint, max(tokens), options)
    remedy = "Give it more memory, or try --quantize int8."
    if (layers := _layers_to_time(sizes.layer_bytes, memory)) is None:
        raise ModelTooLarge(
            f"One layer of {checkpoint.name} takes {min(sizes.layer_bytes):,} bytes, "
            f"and this worker may use only {memory:,}. {remedy}"
        )
    architecture = checkpoint.config.model_type + (f", with --tensor-parallel {shards}" if shards > 1 else "")
    with (
        fitting(f"One layer of {checkpoint.name} does not fit on {device}", remedy),
        refusing(checkpoint.name, architecture),
    ):
        if shards == 1:
            seconds, share, token_bytes, _ = rehearse(skeleton, layers, precision, stored, device)
        else:
            seconds, share, token_bytes, free = rehearse_shards(
                checkpoint, skeleton, layers, precision, stored, options
            )
            memory = min(memory, free or memory)
    return replace(
        sizes,
        memory=sizes.memory + _cards(options) * memory,
        # Fused int8 layers keep a narrower cache, and a few models attend twice in a layer.
        token_bytes=sizes.token_bytes * token_bytes // sum(tokens[slice(*layers)]),
        layer_seconds=seconds,
        head_seconds=seconds * sizes.head_seconds,
        hardware=f"{_processor(device)}, {options.dtype}, {options.quantize or 'unquantised'}"
        + f", {shards} shards" * (shards > 1),
        share=share,
    )


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.node()  # where a processor has no name, at least it is the same as its neighbours'
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return f"{torch.get_num_threads()} threads of {name}"


def _cards(options: StageOptions) -> int:
    return options.tensor_parallel if options.device.type == "cuda" else 1


def _sizes(skeleton: Skeleton, footprint: Footprint, token_bytes: int, options: StageOptions) -> Profile:
    """From one shard's footprint. Times are in layers, and `memory` is minus what a stage takes whatever its layers."""
    trace, shards = skeleton.trace, options.tensor_parallel
    ends = _cards(options)  # shard 0 alone holds them, but the other cards can take no more layers than its card
    embedding, head = (names - trace.argument_weights for names in (trace.embedding_weights, trace.head_weights))
    tied = footprint.weights(embedding) + footprint.weights(head) - footprint.weights(embedding | head)
    step = footprint.step(options.chunk + options.sequences)
    if options.device.type == "cuda":
        step = _CARD_STEP_FACTOR * step + reserve(shards)
    return Profile(
        memory=-shards * (step + footprint.weights(trace.argument_weights)),
        layer_bytes=[shards * size for size in footprint.layers()],
        embedding_bytes=ends * footprint.weights(embedding),
        head_bytes=ends * footprint.weights(head),
        tied_bytes=ends * tied,
        token_bytes=shards * token_bytes,
        score_bytes=ends * footprint.scores(),
        least_tokens=num_blocks_for(options.cache_tokens or min(skeleton.context_limit, _LEAST_TOKENS)) * BLOCK_SIZE,
        layer_seconds=1.0,
        head_seconds=_HEAD_SHARE * _head_work(skeleton) * ends / shards,  # on a CPU it has all the shards' threads
        step_bytes=footprint.activations(STEP_ROWS),
    )


def _matrix_type(checkpoint: Checkpoint) -> torch.dtype:
    """As stored, which a config may misstate. One file's header stands for all."""
    header = checkpoint.header(checkpoint.files[len(checkpoint.files) // 2])
    types = [stored.dtype for stored in header.values() if len(stored.shape) > 1 and stored.dtype in FORMATS]
    return mode(types or [torch.float32])


def _layers_to_time(sizes: list[int], memory: int) -> Layers | None:
    """From the middle, where the typical ones are. Just one, unless they are small."""
    count = len(sizes)
    nearest = sorted(range(count), key=lambda index: abs(index - count // 2))
    first = next((index for index in nearest if sizes[index] <= memory), None)
    if first is None:
        return None
    end = first + 1
    while end < min(count, first + _MOST_TIMED) and sum(sizes[first : end + 1]) <= min(_UNCACHED_BYTES, memory // 2):
        end += 1
    return first, end


def _head_work(skeleton: Skeleton) -> float:
    """For one token, in mean layers."""
    config = skeleton.model.config.get_text_config()
    stated = (getattr(config, name, None) for name in _EXPERTS_PER_TOKEN)
    visited = next((count for count in stated if isinstance(count, int)), None)
    layers = sum(
        math.prod(slot.shape[1:]) * visited
        if visited and len(slot.shape) == 3 and "expert" in name
        else slot.shape.numel()
        for name, slot in skeleton.slots.items()
        if name.startswith(f"{skeleton.layers_name}.")
    )
    head = sum(skeleton.slots[name].shape.numel() for name in skeleton.trace.head_weights)
    return head * len(skeleton.layers) / layers
