"""Random weights in the formats that a checkpoint has, for a profile run."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..quantization.tensor import Concatenated, QuantizedTensor, Weight
from .loader import WeightSource
from .meta_model import MetaModel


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
            if isinstance(like, Concatenated):
                yield [name], Concatenated(tuple(map(random_like, like.parts)))
            elif len(like.shape) > 1 and spec.dtype.is_floating_point:
                yield [name], random_like(like)
            else:  # a norm's gain, or a bias
                yield [name], torch.full(like.shape, spec.attribute == "weight", dtype=spec.dtype)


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
