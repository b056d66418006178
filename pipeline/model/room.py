"""How large a loaded stage's KV cache is, and what the user is told when it does not fit."""

from collections.abc import Sequence

from ...comm.frames import BLOCK_SIZE
from ...comm.messages import Layers
from ..backends.cuda.path import GpuPath
from ..errors import ModelError, ModelTooLarge, summary
from ..scheduler.block_pool import num_blocks_for
from .cache import CacheShape, Pages, allocate, ample_tokens, host_tokens
from .options import StageOptions
from .skeleton import Skeleton


def count_blocks(
    skeleton: Skeleton, layers: Layers, shapes: Sequence[CacheShape], options: StageOptions, gpu: GpuPath | None
) -> int:
    tokens = options.cache_tokens
    if tokens is None:
        if gpu:
            room = gpu.tokens_that_fit(options.chunk + options.sequences)
        else:  # all the shards draw on the one host's memory
            share = (layers[1] - layers[0]) / len(skeleton.layers)
            room = host_tokens(options.tensor_parallel * sum(shape.token_bytes for shape in shapes), share)
        tokens = min(room, ample_tokens(skeleton.context_limit))
        if options.most_tokens is not None:
            tokens = min(tokens, options.most_tokens // BLOCK_SIZE * BLOCK_SIZE)
        if tokens < BLOCK_SIZE:
            raise ModelTooLarge(f"The weights leave no memory on {options.device} for a KV cache. Use more stages.")
    return num_blocks_for(tokens)


def make_cache(shapes: Sequence[CacheShape], blocks: int, options: StageOptions, gpu: GpuPath | None) -> list[Pages]:
    problem = f"A KV cache of {blocks * BLOCK_SIZE} tokens does not fit on {options.device}"
    try:
        cache = allocate(shapes, blocks + (1 if gpu else 0), options.device)  # a scratch block for padding rows
    except (MemoryError, RuntimeError) as error:  # an absurd size overflows before it is refused
        raise ModelTooLarge(f"{problem} ({summary(error)}). Ask for a smaller one.") from error
    if gpu and options.cache_tokens is not None:  # the default has been sized around a trial step
        try:
            gpu.tokens_that_fit(options.chunk + options.sequences)
        except ModelError as error:
            raise ModelTooLarge(f"{problem} beside the largest step. Lower --cache-tokens or --chunk-size.") from error
    return cache
