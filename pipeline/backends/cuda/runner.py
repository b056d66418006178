"""Runs a stage's layers with the Triton attention kernel."""

from collections.abc import Sequence

from torch import Tensor

from ...model.batch import Batch
from ...model.cache import Pages
from ...model.runner import StockRunner
from ...transfer import to_device
from .attention import paged_attention
from .rows import RowTable, encode


class KernelRunner:
    def __init__(self, layers: StockRunner) -> None:
        self._layers = layers

    def run(self, inputs: Tensor, batch: Batch, cache: Sequence[Pages]) -> Tensor:
        encoding = encode(batch.spans)
        return self.run_table(inputs, encoding.table(to_device(encoding.words, batch.device)), cache)

    def run_table(self, inputs: Tensor, table: RowTable, cache: Sequence[Pages]) -> Tensor:
        """Takes nothing from the host but shapes, so a graph can replay it."""
        pages = iter(cache)
        return self._layers.run_with(inputs, table.positions, lambda call: paged_attention(call, next(pages), table))
