"""A range of a model's layers with its KV cache: the one thing here that the engine runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from loguru import logger
from torch import Tensor

from ...comm.frames import BLOCK_SIZE, Span
from ..blocks import blocks_for
from ..gpu.card import card_of
from ..gpu.path import GpuPath
from ..transfer import to_device
from . import shortcuts
from .batch import Batch
from .cache import CacheShape, Pages, allocate, ample_tokens, host_tokens
from .checkpoint import Checkpoint
from .errors import ModelError, NoRoom, fitting, summary
from .fused import fuse_layers
from .loader import Loader
from .precision import checked_device, choose_precision
from .runner import Runner, StockRunner
from .skeleton import Skeleton, build_skeleton
from .stage_checks import StageChecks
from .weights import WeightReader

Progress = Callable[[Literal["downloading", "loading"], str], None]


@dataclass(frozen=True)
class StageOptions:
    device: torch.device
    dtype: str = "auto"  # auto | float32 | bfloat16 | float16
    cache_tokens: int | None = None  # None for a default from the free memory
    quantize: Literal["int8"] | None = None
    # The largest step, for which a GPU keeps memory free and records graphs.
    sequences: int = 256
    chunk: int = 2048
    sharers: int = 1  # stages on this GPU, this one included
    most_tokens: int | None = None  # an upper bound on the default cache
    tensor_parallel: int = 1  # devices that share the stage, from `device` upwards


class Stage:
    """Any thread may call it, but only one at a time. Its results are on its device."""

    def __init__(
        self,
        skeleton: Skeleton,
        layers: tuple[int, int],
        runner: Runner,
        head: Callable[[Tensor], Tensor],
        shapes: Sequence[CacheShape],
        block_count: int,
        options: StageOptions,
        gpu: GpuPath | None,
    ) -> None:
        self.layers = layers
        self.device = options.device
        self.hidden_size = skeleton.trace.hidden_size
        self.block_count = block_count
        self.cache: Sequence[Pages] = []  # empty while the stage is offloaded
        self._skeleton = skeleton
        self._runner = self._eager = runner
        self._head = head
        self._shapes = shapes
        self._options = options
        self._gpu = gpu
        self._set_up_cache()

    @property
    def cache_bytes(self) -> int:
        return sum(pages.keys.nbytes + pages.values.nbytes for pages in self.cache)

    def forward(self, spans: Sequence[Span], inputs: Tensor) -> Tensor:
        """Writes the spans' keys and values, and returns the last local layer's output, [rows, hidden].

        The rows are the spans' positions, in order: ids on the first stage, and activations on the others.
        """
        self._check_restored()
        batch = Batch(spans, self.device)
        first = self.layers[0] == 0
        expected = (batch.row_count,) if first else (batch.row_count, self.hidden_size)
        if not batch.row_count or inputs.shape != expected or inputs.is_floating_point() == first:
            wanted = "ids" if first else "activations"
            raise ValueError(f"These spans need {wanted} of shape {expected}, not {inputs.dtype} {tuple(inputs.shape)}")
        # One position too far would switch some models' rotary scaling, for every sequence in the step.
        if max(span.end for span in spans) > self._skeleton.context_limit:
            raise ValueError(f"A span ends past the context limit of {self._skeleton.context_limit}")
        with torch.inference_mode():
            output = self._runner.run(to_device(inputs, self.device), batch, self.cache)
        # Outside inference mode, so that the caller may change it in place.
        return output.clone(memory_format=torch.contiguous_format)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """On the last stage, turns rows of `forward`'s output into float32 [rows, vocabulary]."""
        if self.layers[1] != len(self._skeleton.layers):
            raise ValueError("Only the last stage holds the head")
        self._check_restored()
        vocab_size = self._skeleton.trace.vocab_size
        if not len(hidden):
            return torch.empty(0, vocab_size, device=self.device)
        return self._head(hidden.to(self.device))[:, :vocab_size].float()

    def offload(self) -> None:
        """Frees the cache, and all that it holds on a GPU. The weights wait in host memory. May raise `NoRoom`."""
        self.cache, self._runner = [], self._eager
        if self._gpu:
            with fitting(f"The weights on {self.device} do not fit in host memory", "Serve fewer models here."):
                self._gpu.offload()

    def restore(self) -> None:
        """Undoes `offload`, with an empty cache of the same size. After `NoRoom` the stage is still offloaded."""
        if self.cache:
            return
        try:
            with fitting(f"The stage no longer fits on {self.device}", "Stop what else uses its memory."):
                if self._gpu:
                    self._gpu.restore()
                self._set_up_cache()
        except NoRoom:
            self.offload()
            raise

    def close(self) -> None:
        """Call it when done with the stage, to free what it holds in other processes."""

    def _set_up_cache(self) -> None:
        self.cache = _allocate(self._shapes, self.block_count, self._options, self._gpu)
        if self._gpu:
            self._runner = self._gpu.runner(self.cache, self._options.sequences)

    def _check_restored(self) -> None:
        if not self.cache:
            raise RuntimeError("The stage is offloaded")


def load_stage(checkpoint: Checkpoint, layers: tuple[int, int], options: StageOptions, progress: Progress) -> Stage:
    """Downloads, loads and checks the layers from `layers[0]` up to `layers[1]`. `progress` may raise to give up."""
    device = checked_device(options.device)
    if options.cache_tokens is not None and options.cache_tokens < 1:
        raise ModelError(f"A KV cache of {options.cache_tokens} tokens is of no use. Ask for {BLOCK_SIZE} or more.")
    precision = choose_precision(checkpoint, options.dtype, device, options.quantize)
    skeleton = build_skeleton(checkpoint, precision.dtype, device)
    first, end = layers
    if not 0 <= first < end <= len(skeleton.layers):
        raise ModelError(
            f"{checkpoint.name} has {len(skeleton.layers)} layers, so no stage can hold [{first}, {end}). "
            "Use no more stages than layers."
        )
    outside = _weights_outside_layers(skeleton, layers)
    inside = [name for index in range(first, end) for name in skeleton.layer_weights(index)]
    checks = StageChecks(checkpoint, skeleton, device)
    reader = WeightReader(checkpoint, skeleton)
    checkpoint.download(reader.keys([*outside, *inside]), lambda detail: progress("downloading", detail))

    with fitting(f"Layers [{first}, {end}) of {checkpoint.name} do not fit on {device}", "Use more stages."):
        loader = Loader(skeleton, reader, device, precision)
        # The largest tensors come first, while there is most room for their temporary copies.
        if outside:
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
            logger.warning(
                "{:,} bytes of weights, such as stacked experts, are not quantised", loader.uncompacted_bytes
            )

        runner: Runner = StockRunner(skeleton.shell, first, skeleton.layers[first:end])
        head: Callable[[Tensor], Tensor] = skeleton.shell.logits
        shapes = [shape for each in layer_shapes.values() for shape in each]
        if precision.packer:
            # A fused layer has matched its stock form on a whole sequence, and its kernels cannot mix sequences.
            with checks.running("the CPU kernels"):
                runner = chain = fuse_layers(skeleton, layer_shapes, lambda at: checks.layer(at, layer_shapes[at]))
                shapes = chain.shapes
                if end == len(skeleton.layers):
                    head = shortcuts.head(skeleton)
        gpu = None
        if card := card_of(device, options.sharers):
            progress("loading", "the GPU kernels")
            gpu = GpuPath(skeleton, layers, shapes, card)
        block_count = _block_count(skeleton, layers, shapes, options, gpu)
        return Stage(skeleton, layers, runner, head, shapes, block_count, replace(options, device=device), gpu)


def _allocate(
    shapes: Sequence[CacheShape], block_count: int, options: StageOptions, gpu: GpuPath | None
) -> list[Pages]:
    device = options.device
    problem = f"A KV cache of {block_count * BLOCK_SIZE} tokens does not fit on {device}"
    try:
        cache = allocate(shapes, block_count + (1 if gpu else 0), device)  # a scratch block for padding rows
    except (MemoryError, RuntimeError) as error:  # an absurd size overflows before it is refused
        raise NoRoom(f"{problem} ({summary(error)}). Ask for a smaller one.") from error
    if gpu and options.cache_tokens is not None:  # the default has been sized around a trial step
        try:
            gpu.tokens_that_fit(options.chunk + options.sequences)
        except ModelError as error:
            raise NoRoom(f"{problem} beside the largest step. Lower --cache-tokens or --chunk-size.") from error
    return cache


def _weights_outside_layers(skeleton: Skeleton, layers: tuple[int, int]) -> frozenset[str]:
    names = skeleton.trace.argument_weights
    if layers[0] == 0:
        names |= skeleton.trace.embedding_weights
    if layers[1] == len(skeleton.layers):
        names |= skeleton.trace.head_weights
    return names


def _block_count(
    skeleton: Skeleton,
    layers: tuple[int, int],
    shapes: Sequence[CacheShape],
    options: StageOptions,
    gpu: GpuPath | None,
) -> int:
    tokens = options.cache_tokens
    if tokens is None:
        if gpu:
            room = gpu.tokens_that_fit(options.chunk + options.sequences)
        else:
            share = (layers[1] - layers[0]) / len(skeleton.layers)
            room = host_tokens(sum(shape.token_bytes for shape in shapes), share)
        tokens = min(room, ample_tokens(skeleton.context_limit))
        if options.most_tokens is not None:
            tokens = min(tokens, options.most_tokens // BLOCK_SIZE * BLOCK_SIZE)
        if tokens < BLOCK_SIZE:
            raise NoRoom(f"The weights leave no memory on {options.device} for a KV cache. Use more stages.")
    return blocks_for(tokens)
