"""A layer as steps on one row, and the builder that turns operations on whole tensors into them.

The builder stands a *symbol* for each element of a tensor: an int64 that names the row, buffer and offset at which the
element will be, or, if negative, holds a constant's bits. So slices, transposes and concatenations cost nothing, and
an operation that mixes rows or treats them differently shows as such, and is refused.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from torch import Tensor

from ...slow_paths import NoFastPath
from .attention import Attention
from .linear import PackedMatrix
from .recurrent import Recurrence
from .row_ops import ADDRESSES, RowOp, row_op

NUM_ROWS = 2  # that are traced
BUFFER_SHIFT = 28  # an address is a buffer's number, shifted so, plus an offset
CONSTANTS, HIDDEN, ARGUMENTS = range(3)  # the buffers that every layer has

_ROW_SHIFT = 48
_MAX_CHAIN = 64  # scattered numbers that are summed by so many pointwise additions
_MIXES_ROWS = "it does not treat each row alone and alike"

Symbols: TypeAlias = np.ndarray


@dataclass(frozen=True)
class Product:
    matrix: PackedMatrix
    source: int
    pair_stride: int
    top_k: int
    experts: int | None
    out: int


@dataclass(frozen=True)
class Attend:
    attention: Attention
    heads: tuple[int, ...]  # queries, keys and values
    out: int


@dataclass(frozen=True)
class Recur:
    recurrence: Recurrence
    mixer: int  # among the layer's calls of mixers
    inputs: tuple[int, ...]
    out: int


@dataclass(frozen=True)
class HostCall:
    """Python that takes and gives [rows, width], such as an all-reduce."""

    function: Callable[[Tensor], Tensor]
    source: int
    width: int
    out: int


Step: TypeAlias = list[RowOp] | Product | Attend | Recur | HostCall


@dataclass(frozen=True)
class RowGraph:
    """It starts from the buffers `HIDDEN` and `ARGUMENTS`, and leaves its output in `HIDDEN`."""

    steps: list[Step]
    sizes: list[int]  # of the buffers, each of which is written once
    constants: np.ndarray


def buffers_of(step: RowOp | Product | Attend | Recur | HostCall) -> set[int]:
    """Those that it reads or writes."""
    match step:
        case RowOp():
            addresses = np.unique(step.runs[:, ADDRESSES] >> BUFFER_SHIFT) << BUFFER_SHIFT
        case Product():
            addresses = np.array([step.source, step.experts or 0, step.out])
        case Attend():
            addresses = np.array([*step.heads, step.out])
        case Recur():
            addresses = np.array([*step.inputs, step.out])
        case HostCall():
            addresses = np.array([step.source, step.out])
    return set((addresses >> BUFFER_SHIFT).tolist())


def constant_symbols(values: object) -> Symbols:
    return np.asarray(~np.asarray(values, np.float32).view(np.uint32).astype(np.int64))


def buffer_symbols(buffer: int, offsets: np.ndarray) -> Symbols:
    """With the rows first."""
    return np.asarray(np.add.outer(np.arange(NUM_ROWS) << _ROW_SHIFT, (buffer << BUFFER_SHIFT) + offsets))


class RowGraphBuilder:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._sizes = [0, 0, 0]
        self._constants: list[np.ndarray] = [np.empty(0, np.float32)]
        # Row operations wait until a kernel needs one's result, so that there are few tables of them.
        self._waiting: list[RowOp] = []
        self._unwritten: set[int] = set()

    def finish(self, output: Symbols) -> RowGraph:
        addresses = self._own(output)
        if (addresses >> BUFFER_SHIFT == HIDDEN).any():  # they would be overwritten before they are read
            addresses = self._copy(addresses) + np.arange(len(addresses))
        self._copy(addresses, HIDDEN << BUFFER_SHIFT)
        return RowGraph([*self._steps, self._waiting], self._sizes, np.concatenate(self._constants))

    def pointwise(self, name: str, *operands: Symbols | float) -> Symbols:
        arrays = np.broadcast_arrays(*(x if isinstance(x, np.ndarray) else constant_symbols(x) for x in operands))
        own, spread = _by_row([array.reshape(-1, 1) for array in arrays])
        addresses = [self._placed(each.flatten()) for each in own]
        for index, each in enumerate(addresses):
            if (np.diff(each).view(np.uint64) > 1).sum() > len(each) // 4:
                addresses[index] = self._copy(each) + np.arange(len(each))
        out = self._row_buffer(len(addresses[0]))
        starts, lengths, steps = _runs(np.stack(addresses), any_step=False)
        self._waiting.append(row_op(name, lengths, out + starts, [each[starts] for each in addresses], list(steps)))
        return spread(out, 1).reshape(arrays[0].shape)

    def reduce(self, name: str, lines: Symbols) -> Symbols:
        """`sum` or `amax` along the last axis, which stays."""
        length = lines.shape[-1]
        if length <= _MAX_CHAIN and (np.diff(lines) != 1).any() and lines.size > NUM_ROWS * length:
            result = lines[..., :1]
            for index in range(1, length):
                result = self.pointwise({"sum": "add", "amax": "maximum"}[name], result, lines[..., index, None])
            return result
        return self.along_lines(name, [lines], length, 1)

    def along_lines(self, name: str, operands: Sequence[Symbols], length: int, size: int, count: int = 0) -> Symbols:
        """An operation with a run of that `length` for each line of the last axis, which gives `size` results."""
        own, spread = _by_row([each.reshape(-1, each.shape[-1]) for each in operands])
        starts = [self._line_starts(each) for each in own]
        out = self._row_buffer(len(own[0]) * size)
        self._waiting.append(row_op(name, length, out + np.arange(len(own[0])) * size, starts, [count]))
        return spread(out, size).reshape(*operands[0].shape[:-1], size)

    def lookup(self, table: Symbols, indices: Symbols) -> Symbols:
        if (table >= 0).any():
            raise NoFastPath(_MIXES_ROWS)
        (own,), spread = _by_row([indices.reshape(-1, 1)])
        (count, size), start = table.shape, self._pooled(table.flatten())
        out = self._row_buffer(len(own) * size)
        operands = [start, self._line_starts(own)]
        self._waiting.append(row_op("lookup", size, out + np.arange(len(own)) * size, operands, [count]))
        return spread(out, size).reshape(*indices.shape, size)

    def product(self, matrix: PackedMatrix, rows: Symbols, experts: Symbols | None) -> Symbols:
        """As `PackedMatrix.product`. A dense matrix may meet several lines of each row, such as its heads."""
        width, outputs, padded = rows.shape[-1], matrix.shape[-2], matrix.weights.padded_out_features
        if width != matrix.shape[-1] or (experts is not None and len(experts) != NUM_ROWS):
            raise NoFastPath(_MIXES_ROWS)
        num_sources = rows.size // width // NUM_ROWS
        top_k, chosen = (num_sources, None) if experts is None else (experts.shape[1], self._contiguous(experts))
        source, out = self._contiguous(rows), self._buffer(top_k * padded)
        self._add(Product(matrix, source, width * (num_sources > 1), top_k, chosen, out))
        offsets = np.arange(top_k * padded).reshape(top_k, padded)[:, :outputs]
        return buffer_symbols(out >> BUFFER_SHIFT, offsets).reshape(len(rows), -1, outputs)

    def attend(self, attention: Attention, *heads: Symbols) -> Symbols:
        offsets = np.arange(attention.shape.num_heads * attention.shape.value_dim)
        starts, out = tuple(map(self._contiguous, heads)), self._buffer(len(offsets))
        self._add(Attend(attention, starts, out))
        return buffer_symbols(out >> BUFFER_SHIFT, offsets.reshape(attention.shape.num_heads, -1))

    def recur(self, recurrence: Recurrence, mixer: int, inputs: Sequence[Symbols], width: int) -> Symbols:
        starts, out = tuple(map(self._contiguous, inputs)), self._buffer(width)
        self._add(Recur(recurrence, mixer, starts, out))
        return buffer_symbols(out >> BUFFER_SHIFT, np.arange(width))

    def host_call(self, function: Callable[[Tensor], Tensor], rows: Symbols) -> Symbols:
        width = rows.size // NUM_ROWS
        source, out = self._contiguous(rows), self._buffer(width)
        self._add(HostCall(function, source, width, out))
        return buffer_symbols(out >> BUFFER_SHIFT, np.arange(width)).reshape(rows.shape)

    def _add(self, step: Product | Attend | Recur | HostCall) -> None:
        if buffers_of(step) & self._unwritten:
            self._steps.append(self._waiting)
            self._waiting, self._unwritten = [], set()
        self._steps.append(step)

    def _buffer(self, size: int) -> int:
        self._sizes.append(size)
        return len(self._sizes) - 1 << BUFFER_SHIFT

    def _row_buffer(self, size: int) -> int:
        self._unwritten.add(len(self._sizes))
        return self._buffer(size)

    def _own(self, rows: Symbols) -> np.ndarray:
        """The addresses of one row, of a tensor whose rows are first and in order."""
        if rows.size % NUM_ROWS:
            raise NoFastPath(_MIXES_ROWS)
        return self._placed(_same_in_each_row(rows.reshape(NUM_ROWS, -1)))

    def _contiguous(self, rows: Symbols) -> int:
        """Where a kernel finds them in the frame."""
        addresses = self._own(rows)
        is_ready = addresses[0] >> BUFFER_SHIFT != CONSTANTS and (np.diff(addresses) == 1).all()
        return int(addresses[0]) if is_ready else self._copy(addresses)

    def _line_starts(self, lines: Symbols) -> np.ndarray:
        addresses = self._placed(lines.flatten()).reshape(lines.shape)
        if (np.diff(addresses) == 1).all():
            return addresses[:, 0]
        return np.arange(0, lines.size, lines.shape[1]) + self._copy(addresses.flatten())

    def _copy(self, addresses: np.ndarray, out: int | None = None) -> int:
        out = out or self._row_buffer(len(addresses))
        starts, lengths, steps = _runs(addresses[None], any_step=True)
        self._waiting.append(row_op("copy", lengths, out + starts, [addresses[starts]], list(steps)))
        return out

    def _placed(self, symbols: Symbols) -> np.ndarray:
        """Gives the constants among one row's symbols their addresses."""
        addresses, values = symbols.copy(), symbols[symbols < 0]
        if len(values):
            count = 1 if (values == values[0]).all() else len(values)
            addresses[symbols < 0] = self._pooled(values[:count]) + np.arange(count)
        return addresses

    def _pooled(self, symbols: Symbols) -> int:
        self._constants.append((~symbols).astype(np.uint32).view(np.float32))
        self._sizes[CONSTANTS] += len(symbols)
        return self._sizes[CONSTANTS] - len(symbols)


def _by_row(operands: Sequence[Symbols]) -> tuple[list[Symbols], Callable[[int, int], Symbols]]:
    """From [lines, length] each, one row's lines. The function gives all lines' results, from a buffer and a size."""
    rows = np.max([each.max(axis=1) for each in operands], axis=0) >> _ROW_SHIFT
    if len(rows) % NUM_ROWS or rows.min() < 0:
        raise NoFastPath(_MIXES_ROWS)
    order = np.argsort(rows, kind="stable")

    def spread(out: int, size: int) -> Symbols:
        results = np.empty((len(order), size), np.int64)
        results[order] = buffer_symbols(out >> BUFFER_SHIFT, np.arange(results.size // NUM_ROWS)).reshape(-1, size)
        return results

    own = [_same_in_each_row(each[order].reshape(NUM_ROWS, -1)).reshape(-1, each.shape[1]) for each in operands]
    return own, spread


def _same_in_each_row(symbols: Symbols) -> Symbols:
    """From [rows, symbols] to the first row's, which must refer to that row alone."""
    first: Symbols = symbols[0]
    expected = first + np.multiply.outer(np.arange(NUM_ROWS) << _ROW_SHIFT, first >= 0)
    if first.max() >> _ROW_SHIFT > 0 or (symbols != expected).any():
        raise NoFastPath(_MIXES_ROWS)
    return first


def _runs(addresses: np.ndarray, any_step: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts [operands, elements] into runs in which each operand has one step: their starts, lengths and steps."""
    count, steps = addresses.shape[1], np.diff(addresses, append=addresses[:, -1:] - (1 << _ROW_SHIFT))
    suits = np.abs(steps) < 1 << BUFFER_SHIFT - 1 if any_step else (steps == 0) | (steps == 1)
    is_allowed = np.asarray(suits.all(axis=0))
    changes = np.flatnonzero(np.diff(steps).any(axis=0)) + 1

    def find() -> Iterator[int]:
        start = 0
        while start < count:
            yield start
            start = 1 + (changes[np.searchsorted(changes, start, "right")] if is_allowed[start] else start)

    starts = np.fromiter(find(), np.int64)
    return starts, np.diff(starts, append=count), steps[:, starts] * is_allowed[starts]
