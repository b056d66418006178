"""A stage: a range of a model's layers with its KV cache. This file loads one and runs its forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..comm.cache_size import CacheCost, CacheShape
from ..comm.frames import BLOCK_SIZE, Span
from ..comm.messages import Layers, parted, why_inseparable
from .backends.base import ALONE, Backend, LayerSpecs, Offloader, Peers, Platform, Runner, dtype_name
from .backends.ops import to_device
from .backends.registry import create_backend, create_platform
from .cache_sizing import CacheSizer
from .checkpoint.checkpoint import Checkpoint
from .errors import ModelError, as_too_large
from .model.dummy_weights import DummyWeights
from .model.kv_cache import Batch, LayerCache
from .model.loader import WeightLoader, WeightSource
from .model.meta_model import MetaModel
from .model.mtp import MetaHead
from .model.sources import open_weights
from .mtp_head import MtpHead, find_head, or_left_out
from .sampling.sampler import Sampler
from .sampling.sampler_probe import create_sampler
from .self_check import check_embedding_and_head, check_layer, checking, find_cache_specs

Progress = Callable[[Literal["downloading", "loading"], str], None]


@dataclass(frozen=True)
class StageOptions:
    device: torch.device  # a GPU with its index, since CUDA's current device differs from thread to thread
    dtype: str = "auto"
    cache_tokens: int | None = None  # None for a default from the free memory
    quantize: str | None = None
    backend: str = "auto"
    # The largest step, for which a GPU keeps memory free and records graphs.
    batch_size: int = 256
    chunk_size: int = 2048
    num_stages_on_device: int = 1  # this one included
    max_cache_tokens: int | None = None  # an upper bound on the default cache
    slides_windows: bool = True  # if not, layers with a window keep every token
    tokens_per_state: int | None = None  # in place of the model's own
    mtp: bool = False  # whether the last stage takes the checkpoint's MTP head

    def create_backend(self, checkpoint: Checkpoint, num_shards: int = 1) -> Backend:
        platform = create_platform(self.device, self.num_stages_on_device, num_shards)
        return create_backend(checkpoint, platform, self.backend, self.dtype, self.quantize)


class Stage(Protocol):
    """What the engine runs. Any thread may call it, but only one at a time. Its results are on its device."""

    layers: Layers
    platform: Platform
    input_width: int  # of a row of the activations that it is given
    num_blocks: int
    cache_shape: CacheShape
    mtp_head: MtpHead | None
    sampler: Sampler

    @property
    def slow_paths(self) -> list[str]: ...

    @property
    def broken(self) -> bool:
        """Whether it has to be loaded anew."""

    def forward(self, spans: Sequence[Span], inputs: Tensor) -> Tensor:
        """Writes the spans' keys, values and states, and returns the last local layer's output, [rows, width].

        The rows are the spans' positions, in order: ids on the first stage, and activations on the others.
        Activations hold the hidden states, and then any per-layer inputs of the layers still to come.
        """

    def check(self) -> None:
        """Raises unless the results that the device has finished are sound. Call it before any leaves the worker."""

    def logits(self, hidden: Tensor) -> Tensor:
        """On the last stage, turns rows of `forward`'s output into float32 [rows, vocabulary]."""

    def lm_head(self, hidden: Tensor) -> Tensor:
        """As `logits`, for the sampler: in the head's own dtype, and good only until the next call of either."""

    def offload(self) -> None:
        """Frees the KV cache, and moves the weights to host memory. If this or `restore` fails, load the stage anew."""

    def restore(self) -> None:
        """Undoes `offload`, with an empty cache of the same size."""

    def close(self) -> None:
        """Ends any processes of its own, and waits until their memory is free."""


class LocalStage:
    """A stage in this process, on one device."""

    broken = False
    cache: Sequence[LayerCache]  # empty while it is offloaded
    runner: Runner
    mtp_head: MtpHead | None = None

    def __init__(
        self,
        weights: WeightSource,
        backend: Backend,
        layers: Layers,
        options: StageOptions,
        progress: Progress,
        mtp: tuple[MetaHead, Backend] | None = None,
    ) -> None:
        """Loads the weights, checks them, builds the runner, and sizes the KV cache to the memory that is left."""
        self.model = model = weights.model
        self.layers = layers
        self.platform = backend.platform
        self.input_width, self._output_width = map(model.layout.input_width, layers)
        self.cache_shape = CacheShape(
            window=model.trace.cache_shape.window if options.slides_windows else 0,
            tokens_per_state=options.tokens_per_state or model.trace.cache_shape.tokens_per_state,
        )
        self._backend = backend
        self._offloader: Offloader | None = None
        specs = _load_weights(weights, backend, layers, progress, with_embedding=mtp is not None)
        progress("loading", "the kernels")
        with checking(model, "a kernel"):
            runner, cache_specs, fused = backend.build_runner(model, specs)
            self._head = backend.build_head(model) if model.has_head(layers) else None
        # Both keep memory, so they come before the cache is sized.
        self.sampler = create_sampler(backend, self._head, model, options.batch_size) if self._head else Sampler()
        self._bind_head(options.batch_size)
        # Random weights would prove nothing, and need not give finite numbers.
        for index in () if isinstance(weights, DummyWeights) else sorted(specs.keys() - fused):
            progress("loading", f"checking layer {index}")
            check_layer(model, index, specs[index], backend.platform)
        if mtp:
            progress("loading", "the MTP head")
            with or_left_out(backend):
                self.mtp_head = MtpHead(*mtp, served=model, sampler=self.sampler)
        backend.platform.release_memory()
        self._sizer = CacheSizer(
            model=model,
            layers=layers,
            backend=backend,
            runner=runner,
            head=self._head,
            sampler=self.sampler,
            specs=cache_specs,
            shape=self.cache_shape,
            batch_size=options.batch_size,
            chunk_size=options.chunk_size,
            asked_tokens=options.cache_tokens,
            max_tokens=options.max_cache_tokens,
            mtp_cost=self.mtp_head.cache_cost if self.mtp_head else CacheCost(),
        )
        self.num_blocks = self._sizer.count_blocks()
        self._allocate_cache()

    @property
    def slow_paths(self) -> list[str]:
        own = list(self._backend.slow_paths)
        others = self.mtp_head.backend.slow_paths if self.mtp_head else ()
        return own + [f"MTP head: {note}" for note in others if note not in own]

    @property
    def cache_bytes(self) -> int:
        return sum(each.nbytes for each in set(self.cache))

    def forward(self, spans: Sequence[Span], inputs: Tensor) -> Tensor:
        return self.run_layers(self.prepare(spans, inputs), inputs)

    def prepare(self, spans: Sequence[Span], inputs: Tensor) -> Batch:
        """Checks a step before any of it runs."""
        self._check_restored()
        batch, first = Batch(spans, self.model.device), self.model.has_embedding(self.layers)
        expected = (batch.num_rows,) if first else (batch.num_rows, self.input_width)
        if not batch.num_rows or inputs.shape != expected or inputs.is_floating_point() == first:
            wanted = "ids" if first else "activations"
            raise ValueError(f"These spans need {wanted} of shape {expected}, not {inputs.dtype} {tuple(inputs.shape)}")
        # One position too far would switch some models' rotary scaling, for every sequence in the step.
        if max(span.end for span in spans) > self.model.context_limit:
            raise ValueError(f"A span ends past the context limit of {self.model.context_limit}")
        return batch

    def run_layers(self, batch: Batch, inputs: Tensor) -> Tensor:
        with torch.inference_mode():
            inputs = to_device(inputs, batch.device)
            if inputs.is_floating_point() and (missing := self.model.layout.width - inputs.shape[1]):
                inputs = pad(inputs, (0, missing))
            output = self.runner.forward(inputs, batch, self.cache)[:, : self._output_width]
        # Outside inference mode, so that the caller may change it in place.
        return output.clone(memory_format=torch.contiguous_format)

    def check(self) -> None:
        pass

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).to(torch.float32, copy=self._bound_head is not self._head)

    @torch.no_grad()
    def lm_head(self, hidden: Tensor) -> Tensor:
        if self._bound_head is None:
            raise ValueError("Only the last stage holds the head")
        self._check_restored()
        vocab_size = self.model.trace.vocab_size
        if not len(hidden):
            return torch.empty(0, vocab_size, device=self.model.device)
        return self._bound_head(hidden.to(self.model.device))[:, :vocab_size]

    def offload(self) -> None:
        self.unbind_cache()  # first, because graphs hold the weights' addresses
        self._bound_head = self._head
        self.cache, self._is_offloaded = [], True
        self.sampler.release()
        if self.mtp_head:
            self.mtp_head.free_cache()
        with as_too_large(f"The weights on {self.model.device} do not fit in host memory", "Serve fewer models here."):
            modules = [self.model.module, *self.model.layers[slice(*self.layers)]]
            modules += self.mtp_head.modules if self.mtp_head else []
            self._offloader = self._offloader or self.platform.offloader(modules)
            self._offloader.offload()
            self.platform.release_memory()

    def restore(self) -> None:
        if self._offloader and self._is_offloaded:
            with as_too_large(f"The stage no longer fits on {self.model.device}", "Stop what else uses its memory."):
                self._offloader.restore()
                self._bind_head(self._sizer.batch_size)
                self._allocate_cache()

    def close(self) -> None:
        pass

    @torch.inference_mode()
    def bind_cache(self, peers: Peers = ALONE) -> None:
        """Captures any graphs. A shard is told to once its group has connected, and again after `restore`."""
        sizer = self._sizer
        inputs = sizer.dummy_inputs(sizer.batch_size)
        if self.platform.num_shards > 1:  # even the first stage's shards are given activations
            inputs = inputs.new_zeros(len(inputs), self.model.layout.width, dtype=torch.float32)
        self.runner = self._backend.bind_cache(sizer.runner, self.model, self.cache, inputs, sizer.chunk_size, peers)

    def unbind_cache(self) -> None:
        self._backend.unbind_cache(self.runner)
        self.runner = self._sizer.runner

    @torch.inference_mode()
    def _bind_head(self, batch_size: int) -> None:
        model, self._bound_head = self.model, self._head
        if self._head:
            hidden = torch.zeros(batch_size, model.trace.hidden_size, dtype=model.dtype, device=model.device)
            self._bound_head = self._backend.bind_head(self._head, hidden)

    def _allocate_cache(self) -> None:
        self.cache, self._is_offloaded = self._sizer.allocate(self.num_blocks), False
        self.runner = self._sizer.runner
        if self.platform.num_shards == 1:
            self.bind_cache()
        if self.mtp_head:
            self.mtp_head.allocate_cache(self.num_blocks)

    def _check_restored(self) -> None:
        if self._is_offloaded:
            raise RuntimeError("The stage is offloaded")


def load_stage(checkpoint: Checkpoint, layers: Layers, options: StageOptions, progress: Progress) -> LocalStage:
    """Downloads, loads and checks the layers from `layers[0]` up to `layers[1]`. `progress` may raise to give up."""
    backend = options.create_backend(checkpoint)
    with downloaded(checkpoint, backend.build_model, layers, options, progress) as weights:
        mtp = download_mtp_head(checkpoint, weights, backend, layers, options, progress)
        return LocalStage(weights, backend, layers, options, progress, mtp)


def download_mtp_head(
    checkpoint: Checkpoint,
    weights: WeightSource,
    backend: Backend,
    layers: Layers,
    options: StageOptions,
    progress: Progress,
) -> tuple[MetaHead, Backend] | None:
    """If this stage is to have one: with the embedding that it reads, and with a backend of its own."""
    model = weights.model
    if not options.mtp or not model.has_head(layers) or not (head := find_head(checkpoint, model, backend)):
        return None
    names = head.weights.tensor_names(head.model.weights) + weights.tensor_names(model.trace.embedding_weights)
    checkpoint.download(names, lambda detail: progress("downloading", detail))
    return head, options.create_backend(checkpoint)


def load_dummy_stage(
    checkpoint: Checkpoint, model: MetaModel, backend: Backend, layers: Layers, options: StageOptions
) -> LocalStage:
    """These layers with random weights and a zeroed cache, for a profile run. The model is then of no other use."""
    weights = DummyWeights(open_weights(checkpoint, model), replace(model, layers_only=True))
    stage = LocalStage(weights, backend, layers, options, lambda *_: None)
    for cache in stage.cache:
        cache.fill(0)
    return stage


@contextmanager
def downloaded(
    checkpoint: Checkpoint,
    build_model: Callable[[Checkpoint], MetaModel],
    layers: Layers,
    options: StageOptions,
    progress: Progress,
) -> Iterator[WeightSource]:
    """Surrounds a load, which fails unless the weights are still those that `checkpoint` first hashed."""
    if options.cache_tokens is not None and options.cache_tokens < 1:
        raise ModelError(f"A KV cache of {options.cache_tokens} tokens is of no use. Ask for {BLOCK_SIZE} or more.")
    with checkpoint.loading(lambda detail: progress("downloading", detail)):
        model, (first, end) = build_model(checkpoint), layers
        if not 0 <= first < end <= len(model.layers):
            raise ModelError(
                f"{model.name} has {len(model.layers)} layers, so no stage can hold [{first}, {end}). "
                "Use no more stages than layers."
            )
        if shared := parted(model.trace.inseparable, layers):
            raise ModelError(
                f"No stage of {model.name} can hold [{first}, {end}), because {why_inseparable([shared])}."
            )
        weights = open_weights(checkpoint, model)
        names = weights.tensor_names(model.stage_weights(layers))
        checkpoint.download(names, lambda detail: progress("downloading", detail))
        with as_too_large(f"Layers [{first}, {end}) of {model.name} do not fit on {model.device}", "Use more stages."):
            yield weights


def _load_weights(
    weights: WeightSource, backend: Backend, layers: Layers, progress: Progress, with_embedding: bool
) -> LayerSpecs:
    model, (first, end) = weights.model, layers
    loader, specs = WeightLoader(weights, backend.linear_method), {}
    # The largest tensors come first, while there is most room for their temporary copies.
    if outer := model.outer_weights(layers) | (model.trace.embedding_weights if with_embedding else frozenset()):
        progress("loading", "the weights outside the layers")
        loader.load(outer)
    model.skip_absent_linears(layers)
    check_embedding_and_head(model, layers)
    for index in range(first, end):
        progress("loading", f"layer {index - first + 1} of {end - first}")
        loader.load_layer(index)
        specs[index] = find_cache_specs(model, index)
    if left := loader.plain:
        backend.slow_paths.add(
            f"{sum(left.values()):,} bytes of weights, such as {max(left, key=left.__getitem__)}, run in plain PyTorch"
            + (" and are not quantised." if backend.quantization else f", in {dtype_name(model.dtype)}.")
        )
    return specs
