"""Random weights in the formats that a checkpoint has, and the parts of a model that get them in a profile run."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from ...comm.messages import Layers
from ..quantization.tensor import Concatenated, QuantizedTensor, Weight
from .loader import WeightSource
from .meta_model import MetaModel

_HEAD_ROWS = 256  # a part of the head has a multiple of so many


class DummyWeights(WeightSource):
    def __init__(self, real: WeightSource, model: MetaModel) -> None:
        self.model = model
        self._real = real

    def tensor_names(self, names: Iterable[str]) -> list[str]:
        return []

    def describe(self, name: str) -> Weight:
        return self._real.describe(name)

    def read(self, names: Iterable[str]) -> Iterator[tuple[list[str], Weight]]:
        for name in names:
            spec, like = self.model.weights[name], self.describe(name)
            if isinstance(spec.slice, _FirstRows):  # so that the rest is never made
                like = spec.slice.take(like)
            if isinstance(like, Concatenated):
                yield [name], Concatenated(tuple(map(random_like, like.parts)))
            elif len(like.shape) > 1 and spec.dtype.is_floating_point:
                yield [name], random_like(like)
            else:  # a norm's gain, or a bias
                yield [name], torch.full(like.shape, spec.attribute == "weight", dtype=spec.dtype)


def with_head(model: MetaModel, share: float) -> MetaModel | None:
    """A model whose stages hold the head for `share` of the vocabulary. None if its code needs the whole of it."""
    whole = _WithHead(**{field.name: getattr(model, field.name) for field in fields(model)})
    specs = {name: model.weights[name] for name in model.trace.head_weights}
    outputs = max(specs.values(), key=lambda spec: spec.shape.numel()).shape[0]
    kept = max(1, int(share * outputs) // _HEAD_ROWS) * _HEAD_ROWS
    if share >= 1 or kept >= model.trace.vocab_size:
        return whole
    cut = {
        name: replace(spec, shape=torch.Size((kept, *spec.shape[1:])), slice=_FirstRows(spec.shape, kept))
        for name, spec in specs.items()
        if spec.shape[:1] == (outputs,)
    }
    for spec in cut.values():
        spec.assign_placeholder(model.device)
    with suppress(RuntimeError, IndexError, ValueError), torch.no_grad():
        if model.outer.logits(torch.zeros(1, model.trace.hidden_size, device=model.device)).shape[1] == kept:
            return replace(whole, weights=model.weights | cut, trace=replace(model.trace, vocab_size=kept))
    for spec in specs.values():
        spec.assign_placeholder(model.device)
    return None


def without_outer_weights(model: MetaModel) -> MetaModel:
    """For a second stage of one meta model. The first has loaded them, and its graphs hold their addresses."""
    return replace(model, trace=replace(model.trace, argument_weights=frozenset()))


class _WithHead(MetaModel):
    def has_head(self, layers: Layers) -> bool:
        return True


@dataclass(frozen=True)
class _FirstRows:
    stored_shape: torch.Size
    count: int

    def take(self, stored: Weight) -> Weight:
        assert not isinstance(stored, Concatenated)
        return stored[: self.count] if isinstance(stored, Tensor) else stored.map_rows(lambda part: part[: self.count])


def random_like(like: Tensor | QuantizedTensor) -> Tensor | QuantizedTensor:
    """A matrix or a stack whose outputs are about as large as its inputs."""
    size = like.shape[-1] ** -0.5
    if isinstance(like, Tensor):
        return quick_noise(like.shape, size, like.dtype)
    scheme = like.scheme
    # The middle of the codes, which zeros and mins remove, and about their distance from it.
    middle = (1 << scheme.bits) // 2
    spread = max(map(abs, scheme.values)) / 2 if isinstance(scheme.values, tuple) else middle / 2
    scale, is_integer = size / spread, not scheme.scale_dtype.is_floating_point
    if scheme.block_size:
        levels = {"scales": 0x11 if scheme.mins_in_scales else 1, "mins": 1, "block_mins": scale * middle}
        levels["block_scales"] = 1 / scale if scheme.block_divides else scale
    else:
        levels = {"scales": 1 if is_integer else scale, "mins": scale * middle}
    weight = QuantizedTensor.empty(scheme, like.shape)
    for name, part in weight.parts.items():
        if name.endswith("codes"):
            part.copy_(_repeated(part.shape, lambda count, seed: torch.randint(256, (count,), generator=seed).byte()))
            if scheme.values == "e4m3":
                part &= 0xEF  # neither NaN nor near the largest value
        else:
            part.copy_(torch.tensor(float((levels | {"zeros": middle})[name])).to(part.dtype))
    return weight


def quick_noise(shape: Sequence[int], scale: float, dtype: torch.dtype) -> Tensor:
    return _repeated(shape, lambda count, seed: torch.randn(count, generator=seed).mul_(scale).to(dtype))


def _repeated(shape: Sequence[int], draw: Callable[[int, torch.Generator], Tensor]) -> Tensor:
    """A short random run, repeated, which is far quicker than drawing it all. Its length is prime, so rows differ."""
    size = math.prod(shape)
    run = draw(min(size, 16381), torch.Generator().manual_seed(size))
    return run.repeat(-(-size // max(1, len(run))))[:size].view(*shape)
