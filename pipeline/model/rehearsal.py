"""Times a typical step through some of a model's layers, with random weights, on the path that a stage would take."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import torch
from loguru import logger
from torch import Tensor

from ...comm.frames import Span
from ...comm.messages import Layers
from ..backends.cuda.card import card_of
from ..backends.cuda.path import GpuPath
from ..checkpoint.checkpoint import Checkpoint
from ..errors import UnsupportedError
from ..scheduler.block_pool import num_blocks_for
from ..tensor_parallel.crew import Crew
from .batch import Batch
from .cache import CacheShape, allocate
from .fused import fuse_layers
from .loader import Loader
from .options import StageOptions
from .precision import Precision
from .runner import Runner, StockRunner
from .selfcheck import cache_shapes, filled_cache
from .skeleton import Skeleton, build_skeleton
from .timer import time_on_threads, time_work
from .weights import WeightReader

STEP_ROWS = 32  # on every device, or their times could not be compared

_CPU_DECODES = 8  # the other rows are a prompt's. On a card all are decodes, the kind of step that graphs replay.
_CONTEXT = 128
_PROOF_ROWS = 12
_PROOF_LIMIT = 0.15  # above the rounding of int8 and bfloat16, and far below what a wrong cut does


class Rehearsal(NamedTuple):
    layer_seconds: float
    share: float  # of the clock, for which the process was let run
    token_bytes: int  # of KV cache, in all its layers, in one shard
    helpers_free: int = 0  # the least bytes on any of their cards


class MockStage:
    """Fills these layers of the skeleton, which is then of no use for serving. It has room for the typical step."""

    @torch.inference_mode()
    def __init__(
        self, skeleton: Skeleton, layers: Layers, precision: Precision, stored: torch.dtype, device: torch.device
    ) -> None:
        first, end = layers
        self.device, self.hidden_size = device, skeleton.trace.hidden_size
        self.spans = _typical_step(skeleton.context_limit, _CPU_DECODES if device.type == "cpu" else STEP_ROWS)
        by_layer = _fill(skeleton, layers, precision, stored, device)
        self.shapes = [shape for each in by_layer.values() for shape in each]
        self._runner: Runner = StockRunner(skeleton.shell, first, skeleton.layers[first:end])
        with _quietly():
            if precision.packer:
                self._runner = chain = fuse_layers(skeleton, by_layer)
                self.shapes = chain.shapes
            blocks = self.spans[-1].block_table[-1] + 2  # with a card's scratch block
            self._cache = filled_cache(self.shapes, blocks, device, 0)
            if card := card_of(device, 1):
                self._runner = GpuPath(skeleton, layers, self.shapes, card).runner(self._cache, STEP_ROWS)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], inputs: Tensor, crew: Crew | None = None) -> Tensor:
        step = inputs, Batch(spans, self.device), self._cache
        return crew.run(self._runner, *step) if crew else self._runner.run(*step)


def rehearse(
    skeleton: Skeleton, layers: Layers, precision: Precision, stored: torch.dtype, device: torch.device
) -> Rehearsal:
    return _time(MockStage(skeleton, layers, precision, stored, device), layers, precision, None)


def rehearse_shards(
    checkpoint: Checkpoint,
    skeleton: Skeleton,
    layers: Layers,
    precision: Precision,
    stored: torch.dtype,
    options: StageOptions,
) -> Rehearsal:
    """With real helpers, so the time includes their sums. Nothing else could tell that a plan is wrong for a model."""
    device = options.device
    spans = [Span(0, 0, min(_PROOF_ROWS, skeleton.context_limit), [0])]
    # Small inputs, or they would hide what the layers add to them.
    inputs = _noise((spans[0].end, skeleton.trace.hidden_size), 0.02, torch.float32).to(device)
    with closing(Crew(checkpoint, skeleton, layers, options, stored)) as crew:
        with torch.inference_mode():
            whole = build_skeleton(checkpoint, precision.dtype, device)
            shapes = [shape for each in _fill(whole, layers, precision, stored, device).values() for shape in each]
            stock = StockRunner(whole.shell, layers[0], whole.layers[slice(*layers)])
            expected = stock.run(inputs, Batch(spans, device), allocate(shapes, 1, device)).float()
            del whole, stock
        mock = MockStage(skeleton, layers, precision, stored, device)
        free = crew.connect()
        # The median, because rounding can send an odd row to another expert.
        error = ((mock.forward(spans, inputs, crew) - expected).norm(dim=1) / expected.norm(dim=1)).median()
        if not error <= _PROOF_LIMIT:
            raise UnsupportedError(f"its layers' output changes by {float(error):.0%} when they are cut")
        return _time(mock, layers, precision, crew)._replace(helpers_free=free)


def _fill(
    skeleton: Skeleton, layers: Layers, precision: Precision, stored: torch.dtype, device: torch.device
) -> dict[int, list[CacheShape]]:
    loader, size = Loader(skeleton, _RandomWeights(skeleton, stored), device, precision), skeleton.trace.hidden_size
    return {
        index: cache_shapes(StockRunner(skeleton.shell, index, [loader.load_layer(index)]), size, device)
        for index in range(*layers)
    }


def _time(mock: MockStage, layers: Layers, precision: Precision, crew: Crew | None) -> Rehearsal:
    first, end = layers
    rows = sum(span.end - span.start for span in mock.spans)
    inputs = _noise((rows, mock.hidden_size), 1.0, precision.dtype) if first or crew else torch.zeros(rows).long()
    inputs = inputs.to(mock.device)

    def step() -> None:
        mock.forward(mock.spans, inputs, crew)[-1, 0].item()  # which waits for a card

    sleeps = mock.device.type == "cuda" or crew is not None  # as it waits, which must not pass for throttling
    seconds, share = time_work(step) if sleeps else time_on_threads(step)
    return Rehearsal(seconds / (end - first), 1.0 if sleeps else share, sum(shape.token_bytes for shape in mock.shapes))


def _typical_step(context_limit: int, decodes: int) -> list[Span]:
    end = min(_CONTEXT, context_limit)
    lengths = [1] * decodes + [min(end, STEP_ROWS - decodes)] * (decodes < STEP_ROWS)
    blocks = num_blocks_for(end)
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
                whole = _noise(slot.stored_shape, slot.stored_shape[-1] ** -0.5, self._type)
                yield [name], slot.cut.take(whole) if slot.cut else whole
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
