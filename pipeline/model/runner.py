"""Runs a stage's layers over one step."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from .attention import Attend, paged_attention
from .batch import Batch
from .cache import CacheShape, Pages
from .shell import Shell


class Runner(Protocol):
    def run(self, inputs: Tensor, batch: Batch, cache: Sequence[Pages]) -> Tensor:
        """From ids [rows] or activations [rows, hidden], on the batch's device, to the last layer's output.

        `cache` has one entry for each call of attention, in order: for nearly all models, one for each layer.
        """


class StockRunner:
    """The model's own layers, called as its own forward would call them, with paged attention."""

    def __init__(self, shell: Shell, first: int, layers: Sequence[nn.Module]) -> None:
        self._shell = shell
        self._first = first
        self._layers = layers

    def run(self, inputs: Tensor, batch: Batch, cache: Sequence[Pages]) -> Tensor:
        pages = iter(cache)
        return self.run_with(inputs, batch.positions, lambda call: paged_attention(call, next(pages), batch))

    def run_with(self, inputs: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        embedded = inputs.is_floating_point()
        ids = torch.zeros_like(positions) if embedded else inputs
        calls = self._shell.calls(ids, positions, self._first + len(self._layers))[self._first :]
        # A copy, because a layer may work in place.
        hidden = inputs[None].to(calls[0].hidden.dtype, copy=True) if embedded else calls[0].hidden
        for layer, call in zip(self._layers, calls, strict=True):
            hidden = call.apply(layer, hidden, attend)
        return hidden[0]


class Chain:
    """Runners for consecutive layers, one after another."""

    def __init__(self) -> None:
        self.shapes: list[CacheShape] = []
        self._links: list[tuple[Runner, slice]] = []

    def append(self, runner: Runner, shapes: Sequence[CacheShape]) -> None:
        """`shapes` are what the runner needs cached."""
        self._links.append((runner, slice(len(self.shapes), len(self.shapes) + len(shapes))))
        self.shapes += shapes

    def run(self, inputs: Tensor, batch: Batch, cache: Sequence[Pages]) -> Tensor:
        for runner, own in self._links:
            inputs = runner.run(inputs, batch, cache[own])
        return inputs
