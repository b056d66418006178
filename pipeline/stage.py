"""A range of a model's layers with its KV cache: the one thing here that the engine runs."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch
from loguru import logger
from torch import Tensor

from ..comm.frames import BLOCK_SIZE, Span
from ..comm.messages import Layers
from .backends.cuda.card import card_of
from .backends.cuda.path import GpuPath
from .checkpoint.checkpoint import Checkpoint
from .errors import ModelError, fitting
from .model import shortcuts
from .model.batch import Batch
from .model.cache import CacheShape, Pages
from .model.fused import fuse_layers
from .model.loader import Loader
from .model.options import StageOptions as StageOptions
from .model.precision import Precision, choose_precision
from .model.room import count_blocks, make_cache
from .model.runner import Runner, StockRunner
from .model.skeleton import Skeleton, build_skeleton
from .model.stage_checks import StageChecks
from .model.weights import WeightReader
from .tensor_parallel.crew import Crew
from .tensor_parallel.group import Group
from .tensor_parallel.orders import Offload, Restore
from .transfer import to_device

Progress = Callable[[Literal["downloading", "loading"], str], None]


class Stage:
    """Any thread may call it, but only one at a time. Its results are on its device."""

    def __init__(
        self,
        skeleton: Skeleton,
        layers: Layers,
        runner: Runner,
        head: Callable[[Tensor], Tensor],
        shapes: Sequence[CacheShape],
        options: StageOptions,
        gpu: GpuPath | None,
    ) -> None:
        self.layers = layers
        self.device = options.device
        self.hidden_size = skeleton.trace.hidden_size
        self.num_blocks = count_blocks(skeleton, layers, shapes, options, gpu)
        self.cache: Sequence[Pages] = []  # of this shard, and empty while the stage is offloaded
        self._skeleton = skeleton
        self._runner = self._eager = runner
        self._head = head
        self._shapes = shapes
        self._options = options
        self._gpu = gpu
        self._crew: Crew | None = None
        self._set_up_cache()

    @property
    def cache_bytes(self) -> int:
        return self._options.tensor_parallel * sum(pages.keys.nbytes + pages.values.nbytes for pages in self.cache)

    @property
    def broken(self) -> bool:
        """Whether it has lost its helpers, and has to be loaded anew."""
        return self._crew is not None and self._crew.watch.failure is not None

    def lead(self, crew: Crew, num_blocks: int) -> None:
        """Makes shard 0 stand for the whole stage. `num_blocks` is the smallest of the helpers'."""
        self._crew, self.num_blocks = crew, min(self.num_blocks, num_blocks)
        weakref.finalize(self, crew.watch.dismiss)

    def forward(self, spans: Sequence[Span], inputs: Tensor) -> Tensor:
        """Writes the spans' keys and values, and returns the last local layer's output, [rows, hidden].

        The rows are the spans' positions, in order: ids on the first stage, and activations on the others.
        """
        self._check_restored()
        batch = Batch(spans, self.device)
        first = self._skeleton.embeds(self.layers)
        expected = (batch.num_rows,) if first else (batch.num_rows, self.hidden_size)
        if not batch.num_rows or inputs.shape != expected or inputs.is_floating_point() == first:
            wanted = "ids" if first else "activations"
            raise ValueError(f"These spans need {wanted} of shape {expected}, not {inputs.dtype} {tuple(inputs.shape)}")
        # One position too far would switch some models' rotary scaling, for every sequence in the step.
        if max(span.end for span in spans) > self._skeleton.context_limit:
            raise ValueError(f"A span ends past the context limit of {self._skeleton.context_limit}")
        with torch.inference_mode():
            step = to_device(inputs, self.device), batch, self.cache
            output = self._crew.run(self._runner, *step) if self._crew else self._runner.run(*step)
        # Outside inference mode, so that the caller may change it in place.
        return output.clone(memory_format=torch.contiguous_format)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """On the last stage, turns rows of `forward`'s output into float32 [rows, vocabulary]."""
        if not self._skeleton.has_head(self.layers):
            raise ValueError("Only the last stage holds the head")
        self._check_restored()
        vocab_size = self._skeleton.trace.vocab_size
        if not len(hidden):
            return torch.empty(0, vocab_size, device=self.device)
        return self._head(hidden.to(self.device))[:, :vocab_size].float()

    def offload(self) -> None:
        """Frees the cache, and all that it holds on a GPU. The weights wait in host memory.

        After `NoRoom` or `HelperLost`, from this or from `restore`, the stage is of no more use.
        """
        with self._with_helpers(Offload()):
            self.cache, self._runner = [], self._eager
            if self._gpu:
                with fitting(f"The weights on {self.device} do not fit in host memory", "Serve fewer models here."):
                    self._gpu.offload()

    def restore(self) -> None:
        """Undoes `offload`, with an empty cache of the same size."""
        if self.cache:
            return
        room = fitting(f"The stage no longer fits on {self.device}", "Stop what else uses its memory.")
        with room, self._with_helpers(Restore()):
            if self._gpu:
                self._gpu.restore()
            self._set_up_cache()

    def close(self) -> None:
        """Ends a sharded stage's helpers, and waits until their memory is free."""
        if self._crew:
            self._crew.close()

    def _with_helpers(self, order: Offload | Restore) -> AbstractContextManager[None]:
        return self._crew.alongside(order) if self._crew else nullcontext()

    def _set_up_cache(self) -> None:
        self.cache = make_cache(self._shapes, self.num_blocks, self._options, self._gpu)
        if self._gpu:
            self._runner = self._gpu.runner(self.cache, self._options.sequences)

    def _check_restored(self) -> None:
        if not self.cache:
            raise RuntimeError("The stage is offloaded")


def load_stage(
    checkpoint: Checkpoint, layers: Layers, options: StageOptions, progress: Progress, group: Group | None = None
) -> Stage:
    """Downloads, loads and checks the layers from `layers[0]` up to `layers[1]`. `progress` may raise to give up.

    It fails unless the weights are still those that `checkpoint` first hashed. A helper passes its `group`, and gets
    only its own shard.
    """
    with checkpoint.loading(lambda detail: progress("downloading", detail)):
        return _load_stage(checkpoint, layers, options, progress, group)


def _load_stage(
    checkpoint: Checkpoint, layers: Layers, options: StageOptions, progress: Progress, group: Group | None
) -> Stage:
    device = options.device
    group = group or Group(0, options.tensor_parallel, device)
    if options.cache_tokens is not None and options.cache_tokens < 1:
        raise ModelError(f"A KV cache of {options.cache_tokens} tokens is of no use. Ask for {BLOCK_SIZE} or more.")
    precision = choose_precision(checkpoint, options.dtype, device, options.quantize)
    skeleton = build_skeleton(checkpoint, precision.dtype, device, group)
    first, end = layers
    if not 0 <= first < end <= len(skeleton.layers):
        raise ModelError(
            f"{checkpoint.name} has {len(skeleton.layers)} layers, so no stage can hold [{first}, {end}). "
            "Use no more stages than layers."
        )
    reader = WeightReader(checkpoint, skeleton)
    keys = reader.keys(skeleton.stage_weights(layers))
    checkpoint.download(keys, lambda detail: progress("downloading", detail))

    with fitting(f"Layers [{first}, {end}) of {checkpoint.name} do not fit on {device}", "Use more stages."):
        if group.size == 1 or group.rank:
            return _fill(checkpoint, skeleton, reader, layers, precision, options, progress)
        crew = Crew(checkpoint, skeleton, layers, options)
        with crew.together():
            stage = _fill(checkpoint, skeleton, reader, layers, precision, options, progress)
            stage.lead(crew, crew.connect(lambda: progress("loading", "the other shards")))
        return stage


def _fill(
    checkpoint: Checkpoint,
    skeleton: Skeleton,
    reader: WeightReader,
    layers: Layers,
    precision: Precision,
    options: StageOptions,
    progress: Progress,
) -> Stage:
    (first, end), device = layers, options.device
    checks = StageChecks(checkpoint, skeleton, device)
    loader = Loader(skeleton, reader, device, precision)
    # The largest tensors come first, while there is most room for their temporary copies.
    if outside := skeleton.outside_weights(layers):
        progress("loading", "the weights outside the layers")
        loader.load_weights(outside)
    checks.ends(layers)
    layer_shapes = {}
    for index in range(first, end):
        progress("loading", f"layer {index - first + 1} of {end - first}")
        loader.load_layer(index)
        layer_shapes[index] = checks.cache_shapes(index)
        if not precision.packer:
            checks.layer(index, layer_shapes[index])
    if options.quantize and loader.uncompacted_bytes:
        logger.warning("{:,} bytes of weights, such as stacked experts, are not quantised", loader.uncompacted_bytes)

    runner: Runner = StockRunner(skeleton.shell, first, skeleton.layers[first:end])
    head: Callable[[Tensor], Tensor] = skeleton.shell.logits
    shapes = [shape for each in layer_shapes.values() for shape in each]
    if precision.packer:
        # A fused layer has matched its stock form on a whole sequence, and its kernels cannot mix sequences.
        with checks.running("the CPU kernels"):
            runner = chain = fuse_layers(skeleton, layer_shapes, lambda at: checks.layer(at, layer_shapes[at]))
            shapes = chain.shapes
            if skeleton.has_head(layers):
                head = shortcuts.head(skeleton)
    gpu = None
    if card := card_of(device, options.sharers):
        progress("loading", "the GPU kernels")
        gpu = GpuPath(skeleton, layers, shapes, card)
    return Stage(skeleton, layers, runner, head, shapes, options, gpu)
