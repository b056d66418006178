"""How a probe compares time: on the GPU's own clock, from a cold L2 cache, and with a margin for noise."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch

from ....comm.frames import Span
from ...model.kv_cache import Batch, CacheSpec
from ...model.meta_model import MetaModel
from ...scheduler.block_pool import num_blocks_for
from ...slow_paths import NoFastPath
from ..base import Platform, Runner
from ..verify import noise, trial_cache
from . import hardware

Timed = Callable[[], object]

_MARGIN = 1.25  # times closer than this are a tie, so that noise does not change a choice from one load to the next
_ROUNDS = 3
_LAYER_ROWS = (1, 256)
# Between 1 and 3 ms, in which the host queues the work. Otherwise the GPU would wait for each launch, as no graph does.
_HEAD_START_CYCLES = 3_000_000


def device_seconds(works: Sequence[Timed], device: torch.device) -> list[float]:
    """The best time of each. Under Triton's interpreter time means nothing, so there they are not run, and all tie."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # not asked of Triton, which a CPU's worker may lack
    return [0.0] * len(works) if is_interpreted or device.type != "cuda" else time_with_events(works, device)


def time_with_events(works: Sequence[Timed], device: torch.device) -> list[float]:
    """They take turns, so that a change of clock speed or another process's load falls on them all."""
    filler = torch.empty(2 * hardware.gpu_of(device).l2_bytes, dtype=torch.uint8, device=device)

    def queue(work: Timed) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        filler.zero_()  # in a step, the other layers' weights and keys have filled the L2 cache
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        work()
        end.record()
        end.synchronize()
        return start, end

    with torch.cuda.device_of(filler):
        for work in works:
            work()  # kernels compile
        rounds = [[queue(work) for work in works] for _ in range(_ROUNDS)]
    return [min(start.elapsed_time(end) for start, end in each) / 1000 for each in zip(*rounds, strict=True)]


def is_clearly_slower(seconds: float, others: float) -> bool:
    return seconds > _MARGIN * others


def verify_seconds(ours: float, theirs: float, rival: str = "PyTorch") -> None:
    """Losing is no fault, so it is reported, and is no error under a named backend."""
    if is_clearly_slower(ours, theirs):
        raise NoFastPath(f"it took {ours / theirs:.1f} times as long as {rival} on this GPU")


def verify_layer_speed(
    fused: Runner, plain: Runner, model: MetaModel, specs: Sequence[CacheSpec], platform: Platform
) -> None:
    """For one layer, in a decode and in a prompt."""
    for num_rows in sorted({min(each, model.context_limit) for each in _LAYER_ROWS}):
        blocks = list(range(num_blocks_for(num_rows)))
        inputs = (noise((num_rows, model.layout.width)) * 0.02).to(model.device, model.dtype)
        step = inputs, Batch([Span(0, 0, num_rows, blocks)], model.device), trial_cache(specs, len(blocks), platform)
        ours, theirs = device_seconds([partial(each.forward, *step) for each in (fused, plain)], model.device)
        verify_seconds(ours, theirs, "the model's own code")
