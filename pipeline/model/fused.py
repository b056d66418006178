"""Runs a stage's layers on the CPU, as fused kernels wherever they allow it."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from weakref import WeakKeyDictionary

import torch
from loguru import logger
from torch import Tensor

from ..backends.cpu.decoder import Decoder, PackedLayer
from ..errors import summary
from .batch import Batch
from .cache import CacheShape, Pages
from .fusion import Fused, NotFusableError, cache_shape, fuse, rotary_of
from .runner import Chain, StockRunner
from .shell import Shell
from .shortcuts import embedder
from .skeleton import Skeleton

_ROTARY_PAGE = 512  # positions


def fuse_layers(
    skeleton: Skeleton, shapes: dict[int, list[CacheShape]], check_plain: Callable[[int], None] = lambda index: None
) -> Chain:
    """`shapes` holds the stage's layers by their index. Neighbours that are alike share one runner.

    `check_plain` is given each layer that stays as it is.
    """
    verdicts = {index: _verdict(skeleton, index) for index in shapes}
    plain = {index: verdict for index, verdict in verdicts.items() if isinstance(verdict, str)}
    for index in plain:
        check_plain(index)
    chain = Chain()
    for _, group in groupby(verdicts, key=lambda index: _likeness(verdicts[index])):
        indices = list(group)
        needs = [shape for index in indices for shape in shapes[index]]
        if layers := [verdict.layer for index in indices if isinstance(verdict := verdicts[index], Fused)]:
            needs = [cache_shape(layers[0], shape) for shape in needs]
            chain.append(FusedRunner(skeleton, indices[0], layers), needs)
        else:
            chain.append(StockRunner(skeleton.shell, indices[0], [skeleton.layers[index] for index in indices]), needs)
    if plain:
        logger.info(
            "{} of this stage's {} layers take the plain CPU path. Layer {} does because {}",
            len(plain),
            len(verdicts),
            *min(plain.items()),
        )
    return chain


def _verdict(skeleton: Skeleton, index: int) -> Fused | str:
    try:
        return fuse(skeleton, index)
    except NotFusableError as error:
        return str(error)
    except Exception as error:  # the stock layer can serve, if it passes its own check
        return f"its kernels failed ({summary(error)})"


def _likeness(verdict: Fused | str) -> Hashable:
    return (verdict.layer.shape, verdict.rotary) if isinstance(verdict, Fused) else None


class FusedRunner:
    """A step through these layers is one native call. The pages are theirs alone: kernels have their own layout."""

    def __init__(self, skeleton: Skeleton, first: int, layers: Sequence[PackedLayer]) -> None:
        self._layers = layers
        self._embed = embedder(skeleton, torch.device("cpu")) if first == 0 else None
        self._rotary = _RotaryTable(skeleton.shell, first, skeleton.context_limit, layers[0].heads.width)
        self._decoders: WeakKeyDictionary[Pages, Decoder] = WeakKeyDictionary()  # each goes with its cache

    def run(self, inputs: Tensor, batch: Batch, cache: Sequence[Pages]) -> Tensor:
        if cache[0] not in self._decoders:
            self._decoders[cache[0]] = Decoder(self._layers, [(pages.keys, pages.values) for pages in cache])
        hidden = inputs if self._embed is None or inputs.is_floating_point() else self._embed(inputs, batch.positions)
        return self._decoders[cache[0]].forward(batch.spans, hidden.float(), *self._rotary.look_up(batch))


class _RotaryTable:
    """The model's own cos and sin, kept by position, since asking it again costs as much as a small layer."""

    def __init__(self, shell: Shell, layer: int, context_limit: int, width: int) -> None:
        self._shell, self._layer = shell, layer
        self._table = torch.empty(2, context_limit, width)  # takes memory only as it fills
        self._filled = 0

    def look_up(self, batch: Batch) -> tuple[Tensor, ...]:
        while self._filled < max(span.end for span in batch.spans):
            positions = torch.arange(self._filled, min(self._filled + _ROTARY_PAGE, self._table.shape[1]))
            call = self._shell.calls(torch.zeros_like(positions), positions, self._layer + 1)[-1]
            self._table[:, positions] = torch.stack(rotary_of(call))
            self._filled += len(positions)
        return self._table.index_select(1, batch.positions).unbind()
