"""Times a typical step through some of a model's layers, with random weights, on the path that a stage would take."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from loguru import logger
from torch import Tensor

from ...comm.frames import Span
from ...comm.messages import Layers
from ..blocks import blocks_for
from ..gpu.card import card_of
from ..gpu.path import GpuPath
from .batch import Batch
from .cache import allocate
from .fused import fuse_layers
from .loader import Loader
from .precision import Precision
from .runner import Runner, StockRunner
from .selfcheck import cache_shapes
from .skeleton import Skeleton
from .stopwatch import time_on_threads, time_work
from .weights import WeightReader

STEP_ROWS = 32  # on every device, or their times could not be compared

_CPU_DECODES = 8  # the other rows are a prompt's. On a card all are decodes, the kind of step that graphs replay.
_CONTEXT = 128


class Rehearsal(NamedTuple):
    layer_seconds: float
    share: float  # of the clock, for which the process was let run
    token_bytes: int  # of KV cache, in all its layers


@torch.inference_mode()
def rehearse(
    skeleton: Skeleton, layers: Layers, precision: Precision, stored: torch.dtype, device: torch.device
) -> Rehearsal:
    """Fills these layers of the skeleton, which is then of no use for serving."""
    first, end = layers
    hidden_size = skeleton.trace.hidden_size
    loader = Loader(skeleton, _RandomWeights(skeleton, stored), device, precision)
    by_layer = {
        index: cache_shapes(StockRunner(skeleton.shell, index, [loader.load_layer(index)]), hidden_size, device)
        for index in range(first, end)
    }
    shapes = [shape for each in by_layer.values() for shape in each]
    runner: Runner = StockRunner(skeleton.shell, first, skeleton.layers[first:end])
    spans = _typical_step(skeleton.context_limit, _CPU_DECODES if device.type == "cpu" else STEP_ROWS)
    with _quietly():
        if precision.packer:
            runner = chain = fuse_layers(skeleton, by_layer)
            shapes = chain.shapes
        cache = allocate(shapes, spans[-1].blocks[-1] + 2, device)  # with a card's scratch block
        for pages in cache:
            pages.keys.zero_()
            pages.values.zero_()
        if card := card_of(device, 1):
            runner = GpuPath(skeleton, layers, shapes, card).runner(cache, STEP_ROWS)
    rows = sum(span.end - span.start for span in spans)
    inputs = (_noise((rows, hidden_size), 1.0, precision.dtype) if first else torch.zeros(rows).long()).to(device)

    def step() -> None:
        runner.run(inputs, Batch(spans, device), cache)[-1, 0].item()  # which waits for a card

    seconds, share = time_work(step) if card else time_on_threads(step)
    # A thread may sleep while it waits for a card.
    return Rehearsal(seconds / (end - first), 1.0 if card else share, sum(shape.token_bytes for shape in shapes))


def _typical_step(context_limit: int, decodes: int) -> list[Span]:
    end = min(_CONTEXT, context_limit)
    lengths = [1] * decodes + [min(end, STEP_ROWS - decodes)] * (decodes < STEP_ROWS)
    blocks = blocks_for(end)
    return [
        Span(number, end - length, end, list(range(number * blocks, (number + 1) * blocks)))
        for number, length in enumerate(lengths)
    ]


class _RandomWeights(WeightReader):
    def __init__(self, skeleton: Skeleton, stored: torch.dtype) -> None:
        self._slots = skeleton.slots
        self._type = stored

    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Tensor]]:
        for name in names:
            slot = self._slots[name]
            if len(slot.shape) > 1 and slot.dtype.is_floating_point:
                yield [name], _noise(slot.shape, slot.shape[-1] ** -0.5, self._type)
            else:  # a norm's gain, or a bias
                yield [name], torch.full(slot.shape, slot.attribute == "weight", dtype=slot.dtype)


def _noise(shape: tuple[int, ...], scale: float, dtype: torch.dtype) -> Tensor:
    """A short random run, repeated, which is far quicker than drawing it all. Its length is prime, so rows differ."""
    size = math.prod(shape)
    run = torch.randn(min(size, 16381), generator=torch.Generator().manual_seed(size)).mul_(scale).to(dtype)
    return run.repeat(-(-size // max(1, len(run))))[:size].view(shape)


@contextmanager
def _quietly() -> Iterator[None]:
    """These two log which path a stage takes. They will do so for the real one."""
    modules = (fuse_layers.__module__, GpuPath.__module__)
    for module in modules:
        logger.disable(module)
    try:
        yield
    finally:
        for module in modules:
            logger.enable(module)
