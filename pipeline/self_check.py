"""The last guard against a model that would be served wrong: packed and chunked must equal alone.

Each layer is checked by itself, on the same inputs both ways. Over a whole stage, rounding would grow until no limit
could tell a noisy model from a broken one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import torch

from ..comm.frames import Span
from ..comm.messages import Layers
from .backends.base import Platform
from .backends.reference.backend import ReferenceRunner, paged_attend
from .backends.verify import noise, precision_of, row_errors, state_errors, trial_cache
from .errors import ModelError, UnsupportedError, as_unsupported
from .model.hf_mixers import MixerCall
from .model.kv_cache import Batch, CacheSpec, KVSpec, state_caches
from .model.meta_model import MetaModel

_LENGTH = 12
# Two sequences take turns in very short spans, so that most rows follow a row of the other sequence.
_STEPS = [
    [Span(sequence, start, end, [sequence]) for start, end in pairwise(cuts) for sequence in (0, 1)]
    for cuts in ((0, 2, 3, 4, 5), (5, 6, 7, 8, 10, _LENGTH))
]
# Of the median row's error, as a share of what the layer added to that row.
_LIMITS = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


@contextmanager
def checking(model: MetaModel, part: str) -> Iterator[None]:
    """Turns whatever goes wrong in a trial of this part of a model into a message for the user."""
    with as_unsupported(model.name, model.architecture), torch.inference_mode():
        try:
            yield
        except FloatingPointError as error:
            cause = "The" if model.dtype == torch.float32 else "Try --dtype float32; if that fails too, the"
            raise ModelError(
                f"Cannot serve {model.name}: {part} gives numbers that are not finite. {cause} weights are damaged."
            ) from error


def find_cache_specs(model: MetaModel, index: int) -> list[CacheSpec]:
    """What a loaded layer needs cached."""
    with checking(model, f"layer {index}"):
        _, specs = ReferenceRunner(model, index).probe()
        if not specs and not model.trace.cache_shape.tokens_per_state:  # a hybrid's layer may be a bare MLP
            raise UnsupportedError("one of its layers does not use the attention interface of transformers")
        owners = model.trace.kv_owners
        if index in owners or index in owners.values():  # the trace follows only a layer's first call of attention
            place, spec = next((place, spec) for place, spec in enumerate(specs) if isinstance(spec, KVSpec))
            specs[place] = replace(spec, owner=owners.get(index, index))
        return specs


def check_layer(model: MetaModel, index: int, specs: list[CacheSpec], platform: Platform) -> None:
    with checking(model, f"layer {index}"):
        runner, device = ReferenceRunner(model, index), model.device
        # Small inputs, or in 16 bits the rounding of the residual would hide what the layer adds to it.
        inputs = noise((2, _LENGTH, model.layout.width)).mul(0.02).to(device)
        cache, packed = trial_cache(specs, 2, platform), torch.empty_like(inputs)
        for spans in _STEPS:
            rows = torch.cat([inputs[span.sequence, span.start : span.end] for span in spans])
            outputs = runner.forward(rows, Batch(spans, device), cache).split([span.end - span.start for span in spans])
            for span, output in zip(spans, outputs, strict=True):
                packed[span.sequence, span.start : span.end] = output
        whole = Batch([Span(0, 0, _LENGTH, [0])], device)
        attends = (paged_attend(whole, trial_cache(specs, 1, platform)) for _ in inputs)
        alone = torch.cat(
            [runner.forward_with(each, whole.positions, next(attends), MixerCall.run_as_called) for each in inputs]
        )
        if not alone.isfinite().all():
            raise FloatingPointError
        rows, limit = inputs.flatten(0, 1), _LIMITS[precision_of(specs, model)]
        added = (alone - rows).norm(dim=1) + 0.1 * rows[:, : model.trace.hidden_size].norm(dim=1)
        # The median, because rounding can send an odd row to another expert.
        error = float(row_errors(packed.flatten(0, 1), alone, added).median())
        if not error <= limit:
            raise UnsupportedError(f"a layer's output changes by {error:.1%} when sequences are packed and chunked")
        if any(state_caches(cache)):
            runner.forward(inputs[0], whole, unchunked := trial_cache(specs, 1, platform))
            for error in map(float, state_errors(cache, unchunked)):
                if not error <= limit:
                    raise UnsupportedError(
                        f"a layer's state changes by {error:.1%} when sequences are packed and chunked"
                    )


def check_embedding_and_head(model: MetaModel, layers: Layers) -> None:
    if model.has_embedding(layers):
        with checking(model, "the embedding"):
            # Learned positions must follow the position ids, and start where the model starts them when given none.
            positions = torch.arange(_LENGTH, device=model.device)
            ids = (positions + model.trace.vocab_size // 2) % model.trace.vocab_size
            alone = model.outer.embed(ids, None).float()
            backwards = model.outer.embed(ids.flip(0), positions.flip(0))
            if not alone.isfinite().all():
                raise FloatingPointError
            if (backwards.flip(0) - alone).norm() > _LIMITS[backwards.dtype] / 10 * alone.norm():
                raise UnsupportedError("its embedding does not follow position ids, which packed sequences need")
    if model.has_head(layers):
        with checking(model, "the head"):
            hidden = torch.linspace(-1, 1, model.trace.hidden_size, device=model.device)
            if model.outer.logits(hidden[None]).isnan().any():
                raise FloatingPointError
