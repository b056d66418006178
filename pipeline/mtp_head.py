"""The last stage's MTP head, with its KV cache. It only proposes drafts, so any fault just leaves it out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from ..comm.cache_size import CacheCost
from ..comm.frames import BLOCK_SIZE, Span
from ..comm.messages import MtpCost
from .backends.base import Backend
from .backends.ops import to_device
from .checkpoint.checkpoint import Checkpoint
from .errors import ModelError, UnsupportedError, summary
from .model.kv_cache import Batch, CacheSpec, LayerCache, cost_of, uniform_size
from .model.loader import WeightLoader
from .model.meta_model import MetaModel
from .model.mtp import MetaHead, build_meta_head, head_tensors
from .sampling.sampler import Sampler
from .self_check import check_layer, find_cache_specs

NUM_SPARE_BLOCKS = 32  # after those that rank 0 allocates: one for each chain that grows past its sequence's blocks


def left_out(reason: str) -> str:
    return f"Not using the checkpoint's MTP head, because {reason}. It proposes no drafts."


@contextmanager
def or_left_out(backend: Backend) -> Iterator[None]:
    """After a failure, the code that follows goes on."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, UnsupportedError) else error
        if isinstance(cause, ModelError):  # without its opening, "Cannot load ...", and its advice
            reason = str(cause).split(": ", 1)[-1].rpartition(". ")[0] or str(cause).rstrip(".")
        else:
            reason = str(cause) if isinstance(cause, UnsupportedError) else f"a trial failed ({summary(error)})"
        backend.slow_paths.add(left_out(reason))


def find_head(checkpoint: Checkpoint, model: MetaModel, backend: Backend) -> MetaHead | None:
    """If the checkpoint has one that cannot be used, the backend's `slow_paths` say why."""
    if head_tensors(checkpoint, model):
        with or_left_out(backend):
            if backend.platform.num_shards > 1:
                raise UnsupportedError("it does not work with --tensor-parallel")
            return build_meta_head(checkpoint, model)
    return None


def estimate_head(checkpoint: Checkpoint, model: MetaModel, backend: Backend, embedding_bytes: int) -> MtpCost | None:
    """`embedding_bytes` are what the embedding takes beside the LM head."""
    if head := find_head(checkpoint, model, backend):
        with or_left_out(backend):
            weights = WeightLoader(head.weights, backend.linear_method).num_bytes(head.model.weights)
            per_token = _bytes_per_token(
                backend.estimate_cache_specs(head.model, {head.index: head.cache_specs})[head.index]
            )
            return MtpCost(weights + NUM_SPARE_BLOCKS * BLOCK_SIZE * per_token, embedding_bytes, per_token)
    return None


class MtpHead:
    """Row i takes the model's hidden state at position i and the token at i + 1, and predicts the token at i + 2."""

    cache: Sequence[LayerCache] = ()  # empty while its stage is offloaded

    def __init__(self, meta: MetaHead, backend: Backend, served: MetaModel, sampler: Sampler) -> None:
        """`served` has its embedding and its LM head loaded. `backend` is for the head alone."""
        self.backend, self.sampler = backend, sampler
        self._model = model = meta.model
        self._embed, self._lm_head = served.module.get_input_embeddings(), served.module.get_output_embeddings()
        self._norm = served.module.get_decoder().get_submodule("norm")
        WeightLoader(meta.weights, backend.linear_method).load(model.weights)
        self._layer, block = model.module.get_submodule("layers.0").to(model.device), model.layers[meta.index]
        specs = find_cache_specs(model, meta.index)
        with torch.inference_mode():
            self._unbound, self._specs, fused = backend.build_runner(model, {meta.index: specs})
        if not fused:
            check_layer(model, meta.index, specs, backend.platform)
        self._layer.mtp_block = _BlockStub()
        self.modules = [self._layer, block]
        self._check()

    @property
    def cache_cost(self) -> CacheCost:
        return CacheCost(per_token=_bytes_per_token(self._specs))

    def allocate_cache(self, num_blocks: int) -> None:
        """For a stage with so many blocks. The spare ones follow them."""
        self._allocate(num_blocks + NUM_SPARE_BLOCKS)
        with torch.inference_mode():
            inputs = torch.zeros(NUM_SPARE_BLOCKS, self._model.trace.hidden_size, device=self._model.device)
            self._runner = self.backend.bind_cache(self._unbound, self._model, self.cache, inputs)

    def free_cache(self) -> None:
        self.cache, self._runner = (), self._unbound

    @torch.inference_mode()
    def normalize(self, hidden: Tensor) -> Tensor:
        """From the last stage's output to the hidden states that `forward` takes."""
        normalized: Tensor = self._norm(hidden.to(self._model.dtype))
        return normalized

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], next_ids: Tensor, hidden: Tensor) -> Tensor:
        """Writes the rows' keys and values. Its output gives logits, and can stand for the next row's hidden state."""
        batch = Batch(spans, self._model.device)
        output: Tensor = self._layer(
            self._embed(to_device(next_ids, batch.device)),
            hidden,
            position_embeddings=None,
            attention_mask=None,
            position_ids=None,
            cache=None,
            run_block=partial(self._runner.forward, batch=batch, cache=self.cache),
        )
        return output

    @torch.inference_mode()
    def logits(self, output: Tensor) -> Tensor:
        logits: Tensor = self._lm_head(output)
        return logits[:, : self._model.trace.vocab_size]

    def trial(self, num_rows: int) -> Tensor:
        """The logits of so many made-up rows. It overwrites the cache's first block."""
        hidden = torch.linspace(-1, 1, self._model.trace.hidden_size, device=self._model.device).repeat(num_rows, 1)
        ids = torch.zeros(num_rows, dtype=torch.int64)
        return self.logits(self.forward([Span(0, 0, num_rows, [0])], ids, self.normalize(hidden))).cpu()

    def _allocate(self, num_blocks: int) -> None:
        self.free_cache()
        self.cache = [spec.allocate(uniform_size(num_blocks), self.backend.platform.empty) for spec in self._specs]

    def _check(self) -> None:
        self._allocate(1)
        if not self.trial(2).isfinite().all():
            raise UnsupportedError("it gives numbers that are not finite")
        self.free_cache()


class _BlockStub(nn.Module):
    """In the block's place, so that the head's own code calls the backend's runner."""

    def forward(self, hidden: Tensor, run_block: Callable[[Tensor], Tensor], **_: object) -> Tensor:
        return run_block(hidden)


def _bytes_per_token(specs: Sequence[CacheSpec]) -> int:
    """A head with a window keeps every token too, since it uses the blocks of full attention."""
    return cost_of(specs).per_kept_token
