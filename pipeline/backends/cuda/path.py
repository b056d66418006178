"""Tries each fast piece on a loaded stage, and keeps those that their probes confirm.

Triton is imported within the attempts, since a worker with --allow-slow-gpu may have none that works.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from loguru import logger
from torch import Tensor, nn

from ...errors import ModelTooLarge, summary
from ...model.cache import CacheShape, Pages
from ...model.runner import Runner, StockRunner
from ...model.skeleton import Skeleton
from .card import Card
from .int8 import Int8Linear
from .parking import Parking
from .sizing import Trial


class GpuPath:
    """In the order of use: make it, ask what cache fits, allocate that and a scratch block, and take the runner."""

    @torch.inference_mode()
    def __init__(self, skeleton: Skeleton, layers: tuple[int, int], shapes: Sequence[CacheShape], card: Card) -> None:
        self._skeleton = skeleton
        self._first, self._end = layers
        self._shapes = shapes
        self._card = card
        self._parking: Parking | None = None
        self._modules = skeleton.layers[self._first : self._end]
        self._runner: Runner = StockRunner(skeleton.shell, self._first, self._modules)
        with _attempt("the Triton attention kernel", "attention is plain PyTorch, with no fused layers or CUDA graphs"):
            self._use_attention_kernel()
            with _attempt("fused layers", "the stock layers run"):
                self._use_fused_layers()
        with _attempt("the Triton int8 kernel", "weights are widened for each step, which is slow"):
            self._use_int8_kernel()

    def tokens_that_fit(self, step_rows: int) -> int:
        skeleton = self._skeleton
        head = skeleton.shell.logits if skeleton.has_head((self._first, self._end)) else None
        try:
            blank, limit = self._blank(step_rows), skeleton.context_limit
            trial = Trial(runner=self._runner, shapes=self._shapes, blank=blank, context_limit=limit, head=head)
            return trial.tokens_that_fit(self._card, skeleton.group.size)
        except torch.OutOfMemoryError as error:
            raise ModelTooLarge(
                f"A step of {step_rows} rows does not fit on {self._card.device} beside the weights "
                f"({summary(error)}). Use a smaller --chunk-size, or more stages."
            ) from error

    @torch.inference_mode()
    def runner(self, cache: Sequence[Pages], sequences: int) -> Runner:
        """Call it before the cache is in use, and before NCCL waits on the card."""
        if isinstance(self._runner, StockRunner):  # plain attention takes its shapes from the sequences' lengths
            return self._runner
        if self._skeleton.group.size > 1:  # shards would have to record together, and pad each step alike
            return self._runner
        with _attempt("CUDA graphs", "decode steps run eagerly"):
            return self._graphs(cache, sequences)
        return self._runner

    def offload(self) -> None:
        """Let go of the runner first: its graphs hold the weights' addresses."""
        self._parking = self._parking or Parking([self._skeleton.model, *self._modules], self._card.device)
        self._parking.park()
        self._card.release()

    def restore(self) -> None:
        if self._parking is not None:
            self._parking.fetch()

    def _use_attention_kernel(self) -> None:
        from .probes import probe_attention
        from .runner import KernelRunner

        stock = StockRunner(self._skeleton.shell, self._first, self._modules)
        probe_attention(stock, self._skeleton.trace.hidden_size, self._card.device)
        self._runner = KernelRunner(stock)
        logger.info("Using the Triton attention kernel")

    def _use_fused_layers(self) -> None:
        from .layer import FusedLayer
        from .probes import probe_layer
        from .runner import KernelRunner

        shell, hidden_size = self._skeleton.shell, self._skeleton.trace.hidden_size
        fused: list[nn.Module] = [FusedLayer(layer) for layer in self._modules]
        for index, (layer, shape) in enumerate(zip(fused, self._shapes, strict=True), self._first):
            ours, stock = (StockRunner(shell, index, [each]) for each in (layer, self._skeleton.layers[index]))
            probe_layer(KernelRunner(ours), stock, shape, hidden_size, self._card.device)
        self._modules, self._runner = fused, KernelRunner(StockRunner(shell, self._first, fused))
        logger.info("Using fused layers")

    def _use_int8_kernel(self) -> None:
        roots = [self._skeleton.model, *self._modules]
        linears = [module for root in roots for module in root.modules() if isinstance(module, Int8Linear)]
        if not linears:
            return
        from .matmul import int8_product
        from .probes import probe_product

        for linear in {(each.codes.shape, each.dtype, each.bias is None): each for each in linears}.values():
            probe_product(linear)
        for linear in linears:
            linear.product = int8_product
        logger.info("Using the Triton int8 kernel")

    def _graphs(self, cache: Sequence[Pages], sequences: int) -> Runner:
        from .graphs import GraphRunner
        from .probes import probe_graphs
        from .runner import KernelRunner

        assert isinstance(self._runner, KernelRunner)
        blank, limit = self._blank(sequences), self._skeleton.context_limit
        graphs = GraphRunner(self._runner, cache, blank, limit, self._card.capture)
        probe_graphs(graphs, self._runner, cache, blank, limit)
        logger.info(f"Using CUDA graphs for decode steps of up to {graphs.buckets[-1]} rows")
        return graphs

    def _blank(self, rows: int) -> Tensor:
        """A valid input. Activations are float32, which holds whatever type the stage before sends."""
        if self._first == 0 and self._skeleton.group.size == 1:  # shards are all given the embedded ids
            return torch.zeros(rows, dtype=torch.int64, device=self._card.device)
        return torch.zeros(rows, self._skeleton.trace.hidden_size, dtype=torch.float32, device=self._card.device)


@contextmanager
def _attempt(piece: str, otherwise: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning(f"Not using {piece} ({summary(error)}), so {otherwise}.")
