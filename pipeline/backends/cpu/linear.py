"""Matrices that are packed in the order in which the matmul kernel reads them."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...errors import ModelError
from ...model.dummy_weights import random_like
from ...model.linear import Matrix
from ...quantization.stored import FLOATS, allocate
from ...quantization.tensor import QuantizedTensor, dequantize, row_slices
from ...slow_paths import SlowPaths
from ..ops import traceable
from ..reference.linear import ReferenceLinearMethod, ReferenceMatrix
from ..verify import KERNEL_LIMITS, MismatchError, noise, row_errors, verify
from .float_weights import FloatFormat
from .int8_weights import Int8Format
from .jit.compiler import Program, Slot
from .jit.target import Target, host_target
from .matmul import (
    CACHE_LINE,
    STRIP,
    PackedWeights,
    Routing,
    Rows,
    WeightFormat,
    dense_table,
    lookup_call,
    multiply_call,
    pack_call,
    sort_call,
)
from .platform import empty_in_pages
from .quantized_weights import QuantizedFormat
from .rounded_inputs import RoundedInputsFormat

_SLAB = 64 << 20
_PROBE_OUTPUTS = 80
_ROUNDED_LIMIT = 0.03  # of a row's relative error, where its inputs are rounded
_SOURCE, _TILES, _OUT, _TABLE, _EXPERTS = (
    Slot(index, dtype)
    for index, dtype in enumerate((torch.float32, torch.uint8, torch.float32, torch.int64, torch.float32))
)


class PackedLinearMethod(ReferenceLinearMethod):
    """Weights keep their stored bits, so nothing is rounded or widened in memory."""

    takes_floats = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quantization: str | None = None, target: Target | None = None
    ) -> None:
        """With a `dtype` of int8, the inputs of quantised matrices are rounded."""
        super().__init__(device, torch.float32, quantization)
        target = target or host_target()
        assert target is not None
        self.target = target
        self.rounds_inputs = dtype == torch.int8
        self._probes: dict[WeightFormat, Tensor | QuantizedTensor] = {}  # a small weight of each format, on meta
        self._free = torch.empty(0, dtype=torch.uint8)  # the rest of the current slab

    def accepts(self, weight: Tensor | QuantizedTensor) -> bool:
        return self._format(weight) is not None or super().accepts(weight)

    def create(self, weight: Tensor | QuantizedTensor) -> Matrix:
        if (format := self._format(weight)) is None:
            return super().create(weight)
        if format not in self._probes:
            self._probes[format] = _on_meta(weight, (_PROBE_OUTPUTS, weight.shape[-1]))
        *stack, outputs, inputs = weight.shape
        panel = self.target.panel
        data = self._allocate(stack[0] if stack else 1, self._expert_bytes(weight, format))
        for index, room in enumerate(data):
            own = weight if not stack else weight[index] if isinstance(weight, Tensor) else weight.expert(index)
            for rows in row_slices(own.shape, panel):
                format.store(self.target, _whole_panels(own, rows, panel), room, rows.start // panel)
        order = None if isinstance(weight, Tensor) else weight.permutation
        permutation = None if order is None else order.reshape(-1, inputs).contiguous()
        weights = PackedWeights(data, permutation, inputs, outputs + -outputs % panel, format)
        return PackedMatrix(weight.shape, weights, self.target)

    def num_bytes(self, weight: Tensor | QuantizedTensor) -> int:
        if (format := self._format(weight)) is None:
            return super().num_bytes(weight)
        order = 0 if isinstance(weight, Tensor) or weight.permutation is None else weight.permutation.nbytes
        return weight.shape[:-2].numel() * self._expert_bytes(weight, format) + order

    def enable_kernels(self, modules: Iterable[nn.Module], slow_paths: SlowPaths) -> None:
        modules = list(modules)
        if slow := [module.shape for module in modules if isinstance(module, ReferenceMatrix)]:
            slow_paths.add(
                f"{len(slow)} of this stage's matrices, such as one of shape {list(slow[0])}, run in plain PyTorch. "
                "The kernels need a width that is a multiple of 8, or if quantised of 32, in groups of 16 or more."
            )
        # A layer's reference calls these same kernels, so only here can a fault in them show.
        tables = [getattr(module, "matrix", None) for module in modules if isinstance(module, nn.Embedding)]
        looked_up = {each.weights.format for each in tables if isinstance(each, PackedMatrix)}
        stacked = {each.weights.format for each in modules if isinstance(each, PackedMatrix) and len(each.shape) == 3}
        try:
            for format, like in self._probes.items():
                self.verify(like, looks_up=format in looked_up)
                if format in stacked:
                    self._verify_experts(like)
        except MismatchError as error:  # the weights are packed already, so there is nothing to fall back to
            raise ModelError(f"The CPU's matmul kernel is wrong here: {error}. Use --backend reference.") from error

    def verify(self, like: Tensor | QuantizedTensor, looks_up: bool = False) -> None:
        """Builds the kernel for a matrix like this one, and raises unless its result is right for each tile."""
        matrix, weight = self._random_matrix(like)
        rows = noise((self.target.tile, like.shape[1]))
        expected = rows @ weight.T
        for count in range(1, len(rows) + 1):
            verify(row_errors(matrix.multiply(rows[:count], None), expected[:count]).max(), self._limit)
        if looks_up:
            verify(row_errors(matrix.dense, weight).max(), KERNEL_LIMITS[torch.float32])

    def _verify_experts(self, like: Tensor | QuantizedTensor) -> None:
        experts = torch.tensor([[2, 0], [1, 2], [0, 2]])
        matrix, weight = self._random_matrix(_on_meta(like, (3, *like.shape)))
        rows = noise((*experts.shape, like.shape[1]))
        expected = (rows[:, :, None] * weight[experts]).sum(dim=-1)
        verify(row_errors(matrix.multiply_by_expert(rows, experts), expected).max(), self._limit)

    def _random_matrix(self, like: Tensor | QuantizedTensor) -> tuple[Matrix, Tensor]:
        """With its weights in float32. Another method makes it, so that it takes no room in this one's slab."""
        weight, dtype = random_like(like), torch.int8 if self.rounds_inputs else torch.float32
        return PackedLinearMethod(self.device, dtype, self.quantization, self.target).create(weight), dequantize(weight)

    @property
    def _limit(self) -> float:
        return _ROUNDED_LIMIT if self.rounds_inputs else KERNEL_LIMITS[torch.float32] * (10 if self._is_int8 else 1)

    @property
    def _is_int8(self) -> bool:
        return self.quantization == "int8"

    def _format(self, weight: Tensor | QuantizedTensor) -> WeightFormat | None:
        width = weight.shape[-1]
        if width % STRIP or not weight.shape.numel():
            return None
        if isinstance(weight, Tensor):
            return FloatFormat(weight.dtype) if weight.dtype in FLOATS else None
        if self._is_int8:
            return Int8Format()
        is_rounded = self.rounds_inputs and weight.scheme.values != "e4m3"
        return (RoundedInputsFormat if is_rounded else QuantizedFormat).of(weight.scheme, width, self.target)

    def _expert_bytes(self, weight: Tensor | QuantizedTensor, format: WeightFormat) -> int:
        return -(-weight.shape[-2] // self.target.panel) * format.panel_bytes(self.target, weight.shape[-1])

    def _allocate(self, count: int, each: int) -> Tensor:
        """Matrices lie end to end, so that small ones share huge pages and a step reads its weights as one stream."""
        size = count * each
        if size > len(self._free):
            self._free = empty_in_pages((max(size, _SLAB),), torch.uint8, huge=True)
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken.view(count, each)


class PackedMatrix(Matrix):
    """Takes and returns float32, whatever the weights' format. Its programs are built once, for any rows."""

    def __init__(self, shape: torch.Size, weights: PackedWeights, target: Target) -> None:
        super().__init__(shape, torch.float32, weights.data.device)
        self.weights, self._target = weights, target
        self._programs: dict[tuple[int, int], Program] = {}

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        outputs = self.product(rows.float()[:, None], None)[:, 0]
        return outputs if bias is None else outputs + bias

    def multiply_by_expert(self, rows: Tensor, experts: Tensor) -> Tensor:
        return self.product(rows, experts)

    @traceable
    def product(self, rows: Tensor, experts: Tensor | None) -> Tensor:
        """From [rows, 1 or k, inputs] to [rows, k, outputs]. A dense matrix has no `experts`, and a k of 1."""
        weights, (num_rows, num_sources, width) = self.weights, rows.shape
        top_k = 1 if experts is None else experts.shape[1]
        if width != weights.in_features or num_sources not in (1, top_k) or (experts is None) != (len(self.shape) == 2):
            raise ValueError(f"cannot multiply rows of shape {tuple(rows.shape)} by weights of {tuple(self.shape)}")
        tiles = torch.empty(num_rows * top_k * weights.format.rows.row_bytes(width), dtype=torch.uint8)
        out = torch.empty(num_rows, top_k, weights.padded_out_features, dtype=torch.float32)
        if experts is None:
            routing = [dense_table(num_rows)]
        else:
            table = torch.empty(self.shape[0] + 1 + experts.numel(), dtype=torch.int64)
            routing = [table, experts.view(num_rows, top_k).float().contiguous()]
        self._program(num_sources, top_k).run(num_rows, rows.contiguous(), tiles, out, *routing)
        return out[..., : self.shape[-2]].contiguous()

    def lookup(self, ids: Tensor) -> Tensor:
        ids = ids.long().contiguous()
        if len(ids) and ids.numpy().view("uint64").max() >= self.shape[0]:
            raise IndexError(f"an id is outside the {self.shape[0]} of the embedding")
        out = torch.empty(len(ids), self.shape[1], dtype=torch.float32)
        self._lookup.run(len(ids), ids, out)
        order = self.weights.permutation
        return out if order is None else torch.empty_like(out).index_copy_(1, order[0].long(), out)

    @cached_property
    def _lookup(self) -> Program:
        return Program([lookup_call(self.weights, Slot(0, torch.int64), Slot(1, torch.float32))], self._target)

    def _program(self, num_sources: int, top_k: int) -> Program:
        if (num_sources, top_k) not in self._programs:
            weights, routing = self.weights, Routing(_TABLE, len(self.weights.data), top_k)
            width, outputs = weights.in_features, weights.padded_out_features
            calls = [
                *([sort_call(routing, Rows(_EXPERTS, top_k, 1))] if len(self.shape) == 3 else []),
                pack_call(weights, routing, Rows(_SOURCE, num_sources * width, width * (num_sources > 1)), _TILES),
                multiply_call(weights, routing, _TILES, Rows(_OUT, top_k * outputs, outputs)),
            ]
            self._programs[num_sources, top_k] = Program(calls, self._target)
        return self._programs[num_sources, top_k]


def _on_meta(like: Tensor | QuantizedTensor, shape: tuple[int, ...]) -> Tensor | QuantizedTensor:
    return allocate(like.dtype if isinstance(like, Tensor) else like.scheme, shape, "meta")


def _whole_panels(weight: Tensor | QuantizedTensor, rows: slice, panel: int) -> Tensor | QuantizedTensor:
    def cut(part: Tensor) -> Tensor:
        own = part.detach()[rows]
        return pad(own, (0, 0, 0, -len(own) % panel)) if len(own) % panel else own

    return cut(weight) if isinstance(weight, Tensor) else weight.map_rows(cut)
