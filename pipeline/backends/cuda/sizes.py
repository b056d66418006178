"""Which shapes of step get a CUDA graph, and the memory that the CUDA backend keeps for graphs.

Nothing here imports Triton, so `towline plan` can estimate for GPUs on a machine that lacks it.
"""

from collections.abc import Sequence

import torch

from ...model.meta_model import MetaModel
from ..reference.backend import ReferenceBackend
from .attention_metadata import StepShape

_DECODE_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512)
# Padding is paid for in arithmetic here. A matmul works in tiles of up to 128 rows, so finer steps would save little.
_PREFILL_ROWS = (*range(32, 256, 32), *range(256, 512, 64), *range(512, 2304, 128), *range(2304, 4097, 256))
# Each graph of the LM head keeps its logits, so there are few.
# Padding is nearly free while the matmul waits for the weights.
_HEAD_ROWS = (1, 8, 16, 32, 64, 128, 192, 256)
_DRAFT_ROWS = 8  # that one sequence may be sampled from in a step
_MAX_DRAFT_ROWS = 32  # that a small batch has graphs of the head for
_DRIVER_BYTES = 256 << 10  # an estimate of what CUDA keeps for one layer's kernels in one graph


class CudaSizes(ReferenceBackend):
    """The CUDA backend's answers about memory."""

    fuses_sampler = True

    def head_bytes(self, model: MetaModel, batch_size: int) -> int:
        return sum(head_sizes(batch_size)) * model.trace.vocab_size * model.dtype.itemsize

    def graph_bytes(self, model: MetaModel, num_layers: int, batch_size: int, chunk_size: int) -> int:
        return graph_bytes(model.layout.width, num_layers, batch_size, chunk_size)


def decode_shapes(batch_size: int) -> list[StepShape]:
    """Those that the decodes of so many sequences need."""
    return [StepShape(rows, False) for rows in _reaching(batch_size, _DECODE_ROWS)]


def prefill_shapes(batch_size: int, chunk_size: int) -> list[StepShape]:
    """Up to the largest step, and no larger, since the KV cache leaves room for no more."""
    most = batch_size + chunk_size
    return [StepShape(min(rows, most), True) for rows in _reaching(most, _PREFILL_ROWS)] if chunk_size else []


def head_sizes(batch_size: int) -> Sequence[int]:
    """In rows."""
    return _reaching(max(batch_size, min(_DRAFT_ROWS * batch_size, _MAX_DRAFT_ROWS)), _HEAD_ROWS)


def graph_bytes(width: int, num_layers: int, batch_size: int, chunk_size: int) -> int:
    """Outside the pool: the buffers for inputs and outputs, and the graphs themselves."""
    shapes = decode_shapes(batch_size) + prefill_shapes(batch_size, chunk_size)
    return 2 * max(shapes).num_rows * width * torch.float32.itemsize + len(shapes) * num_layers * _DRIVER_BYTES


def _reaching(num_rows: int, sizes: Sequence[int]) -> Sequence[int]:
    return sizes[: 1 + sum(size < num_rows for size in sizes)]
