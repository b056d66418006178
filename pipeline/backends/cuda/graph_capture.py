"""How the CUDA graphs of a stage's layers are captured and verified, by one stage or by its shards.

A shard does alone whatever may fail, and then all vote. So they keep the same graphs, and none waits for an all-reduce
that another will never start.
"""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span, StateSlot
from ...errors import ShardLost, is_out_of_memory, summary
from ...model.kv_cache import Batch, LayerCache, kv_caches, slots_of
from ...model.meta_model import MetaModel
from ...slow_paths import NoFastPath
from ..base import Peers
from ..ops import indices
from ..verify import LAYER_LIMITS, noise, row_errors, verify
from .attention_metadata import StepShape
from .platform import CudaPlatform
from .recurrent import kernel_mixing
from .runner import GraphRunner, TritonRunner

_ALWAYS_ROWS = 512  # larger steps get graphs only if the host would hold them up
_HOST_MARGIN = 2  # the host also has to schedule and sample, and shards' all-reduces are not in the time that is taken
_NOISE_ROWS = 251  # a prime, so that sequences differ. Noise for every row would be slow to draw


class Refused(Exception):
    """The shards have agreed to do without some graphs."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class GraphCapture:
    """Fills a `GraphRunner`. It overwrites the cache's last blocks, and two of its states."""

    def __init__(self, model: MetaModel, inputs: Tensor, platform: CudaPlatform, peers: Peers) -> None:
        """`inputs` are like those of a step."""
        self._context_limit = model.context_limit
        self._like = inputs
        self._platform = platform
        self._peers = peers
        self._num_blocks = 1  # that every shard has

    def create_runner(self, eager: TritonRunner, cache: Sequence[LayerCache], max_rows: int) -> GraphRunner:
        with self._voting():
            if eager.mixing is not kernel_mixing:
                raise NoFastPath("its recurrent layers run their own code")
            runner = GraphRunner(eager, cache, self._like, max_rows)
        self._num_blocks = min(self._peers.gather(min((each.num_blocks for each in kv_caches(cache)), default=1)))
        return runner

    def worthwhile(self, runner: GraphRunner, shapes: list[StepShape]) -> list[StepShape]:
        """Once the GPU takes longer over a step than the host takes to launch it, a graph would only add padding.

        That is at a few hundred rows for a dense model on a slow GPU, and never for a mixture on a fast one.
        """
        if not shapes or shapes[-1].num_rows <= _ALWAYS_ROWS:
            return shapes
        with self._voting():
            launching, largest = (self._eager_seconds(runner, shape) for shape in (shapes[0], shapes[-1]))
        reach = max(_ALWAYS_ROWS, *self._peers.gather(int(_HOST_MARGIN * launching / largest * shapes[-1].num_rows)))
        return shapes[: 1 + sum(shape.num_rows < reach for shape in shapes)]

    def add(self, runner: GraphRunner, shapes: list[StepShape]) -> None:
        """All of them, or none. They have a pool of their own, whose memory a failure gives back."""
        if not shapes:
            return
        try:
            capture = self._platform.graph_recorder()
            for shape in reversed(shapes):  # the smaller ones then fit in the memory of the first
                if self._platform.num_shards > 1:
                    self._connect(runner, shape)
                with self._voting():
                    runner.graphs[shape] = capture(runner.work_for(shape))
            with self._voting():
                self._verify(runner, shapes)
        except Refused:
            for shape in shapes:
                runner.graphs.pop(shape, None)
            self._platform.release_memory()
            raise

    @contextmanager
    def _voting(self) -> Iterator[None]:
        """If it fails on any shard, it raises `Refused` on all."""
        reason: Exception | None = None
        try:
            yield
        except ShardLost:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold tensors, and perhaps half a graph
            reason = NoFastPath("they do not fit in the GPU's memory") if is_out_of_memory(error) else error
        words = str(reason) if isinstance(reason, NoFastPath) else reason and f"a trial failed ({summary(reason)})"
        for rank, objection in enumerate(self._peers.gather(words)):
            if objection:
                raise Refused(reason or NoFastPath(f"shard {rank} cannot: {objection}"))

    def _connect(self, runner: GraphRunner, shape: StepShape) -> None:
        """NCCL picks an algorithm by size, and the shards connect it together at its first use. A capture cannot."""
        with self._voting():
            (work := runner.work_for(shape))()  # alone first, since a failure beside the others is the end of all
        with self._peers.stepping():
            work()
            self._platform.synchronize()

    def _verify(self, runner: GraphRunner, shapes: list[StepShape]) -> None:
        """Replays each graph on inputs and positions that it was not recorded with, once all have been captured."""
        probes, errors, sizes = self._probes(shapes), [], []
        with self._peers.stepping():
            runner.eager.forward(*probes.prompt(), runner.cache)
        for shape in shapes:
            with self._peers.stepping():
                inputs, batch = probes.step(shape)
                actual = runner.replay(shape, inputs, batch)  # first, or the eager step would write its keys for it
                expected = runner.eager.forward(inputs, batch, runner.cache)
                errors.append(probes.error(shape, actual, expected))
                sizes.append(expected.abs().max())
        if not torch.stack(sizes).isfinite().all():
            raise NoFastPath("the layers' output is not finite")
        verify(torch.stack(errors).max(), LAYER_LIMITS[actual.dtype])

    def _eager_seconds(self, runner: GraphRunner, shape: StepShape) -> float:
        inputs, batch = self._probes([shape]).step(shape)
        times = []
        for _ in range(3):  # the first may compile
            start = time.perf_counter()
            runner.eager.forward(inputs, batch, runner.cache)
            self._platform.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def _probes(self, shapes: list[StepShape]) -> "_Probes":
        return _Probes(self._like, min(BLOCK_SIZE, self._context_limit, shapes[-1].num_rows + 1), self._num_blocks)


@dataclass(frozen=True)
class _Probes:
    """Steps of short sequences, with their inputs.

    Each has a block of its own, since rows that wrote one slot would race, and need not round alike. They share blocks,
    and then their inputs too, only in a step that has more rows than the cache could take.
    """

    like: Tensor
    length: int  # of a sequence
    num_blocks: int

    def prompt(self) -> tuple[Tensor, Batch]:
        """Writes the first sequence's keys, and the state in slot 0."""
        return self._with_inputs([Span(0, 0, self.length, self._blocks(0))], seed=0)

    def step(self, shape: StepShape) -> tuple[Tensor, Batch]:
        """It has no padding. Each sequence ends in a decode, and only the first may lack its first rows."""
        num_whole, num_rest = divmod(shape.num_rows - 1, self.length)
        last, spans = self.length - 1, []
        for sequence, first in enumerate([last - num_rest] + [0] * num_whole):
            starts = sorted({first, last}) if shape.has_prefills else range(first, self.length)
            # No span writes the state that they read, so the step can be repeated.
            spans += [
                Span(sequence, start, end, self._blocks(sequence), state=0, checkpoints=[StateSlot(end, 1)])
                for start, end in pairwise([*starts, self.length])
            ]
        return self._with_inputs(spans, seed=shape.num_rows)

    def error(self, shape: StepShape, actual: Tensor, expected: Tensor) -> Tensor:
        """Of a `step`. An attention library or an atomic sum may round a replay in its own way.

        In 16 bits a deep stage can make a wholly different row of that, as can a router, so the typical row counts.
        """
        errors = row_errors(actual, expected)
        if actual.dtype == torch.float32:
            return errors.max()
        decodes = errors.flip(0)[:: self.length] if shape.has_prefills else errors
        return torch.maximum(errors.median(), decodes.median()).where(errors.isfinite().all(), torch.nan)

    def _blocks(self, sequence: int) -> list[int]:
        """From the last, since a table that was never written would name the first."""
        return [self.num_blocks - 1 - sequence % self.num_blocks]

    def _with_inputs(self, spans: list[Span], seed: int) -> tuple[Tensor, Batch]:
        """Small activations, or ids that any vocabulary has."""
        rows = [slot % _NOISE_ROWS for span in spans for slot in slots_of(span)]
        values = noise((_NOISE_ROWS, *self.like.shape[1:]), seed)
        values = (values * 0.02 if self.like.is_floating_point() else (values.abs() * 100).long() % 32).to(self.like)
        return values[indices(rows, values.device)], Batch(spans, values.device)
