"""Runs the self-checks on the parts of a stage as they load, and words their failures for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError, refusing
from .cache import CacheShape
from .runner import StockRunner
from .selfcheck import cache_shapes, check_embedding, check_head, check_layer
from .skeleton import Skeleton


class StageChecks:
    def __init__(self, checkpoint: Checkpoint, skeleton: Skeleton, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._skeleton = skeleton
        self._device = device

    def ends(self, layers: tuple[int, int]) -> None:
        shell, trace = self._skeleton.shell, self._skeleton.trace
        if self._skeleton.embeds(layers):
            with self.running("the embedding"):
                check_embedding(shell, trace.vocab_size, self._device)
        if self._skeleton.has_head(layers):
            with self.running("the head"):
                check_head(shell, trace.hidden_size, self._device)

    def cache_shapes(self, index: int) -> list[CacheShape]:
        with self.running(f"layer {index}"):
            return cache_shapes(self._alone(index), self._skeleton.trace.hidden_size, self._device)

    def layer(self, index: int, shapes: list[CacheShape]) -> None:
        with self.running(f"layer {index}"):
            check_layer(self._alone(index), shapes, self._skeleton.trace.hidden_size, self._device)

    @contextmanager
    def running(self, part: str) -> Iterator[None]:
        name = self._checkpoint.name
        with refusing(name, self._checkpoint.config.model_type), torch.inference_mode():
            try:
                yield
            except FloatingPointError as error:
                raise ModelError(
                    f"Cannot serve {name}: {part} gives numbers that are not finite. "
                    "Try --dtype float32; if that fails too, the weights are damaged."
                ) from error

    def _alone(self, index: int) -> StockRunner:
        return StockRunner(self._skeleton.shell, index, [self._skeleton.layers[index]])
