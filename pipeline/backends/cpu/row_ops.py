"""The kernel that runs all that lies between a layer's matmuls: a table of simple operations, applied to each row.

A row's numbers are floats in a *frame* of its own, indices and truth values too. One kernel serves every architecture,
and it takes a row through the whole table while that row is in the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from .jit import functions
from .jit.compiler import Call, Partition
from .jit.functions import as_index, fold, maximum, minimum
from .jit.language import Pointer, Value, Variable, as_long_as, constant, intrinsic, local_array, loop, select, when

LANES = 32  # an operation may read and write up to this many floats past the end of a run
# Added to an address that is not in the row's own frame. All of a thread's rows keep their temporaries in the frame of
# its first, where they stay in the cache.
TEMPORARY, CONSTANT = 1 << 29, 2 << 29
MAX_OPERANDS = 3

# The columns of a run: its length, where its results go, each operand's address, and each operand's step.
_LENGTH, _OUT, _OPERANDS, _STEPS, RUN_WORDS = 0, 1, 2, 2 + MAX_OPERANDS, 2 + 2 * MAX_OPERANDS
ADDRESSES = slice(_OUT, _STEPS)


@dataclass(frozen=True, eq=False)
class RowOp:
    name: str
    runs: np.ndarray  # [runs, RUN_WORDS]


def row_op(name: str, lengths: object, out: object, operands: Sequence[object], steps: Sequence[object] = ()) -> RowOp:
    """Each argument is a number, or has one for each run. Operands that are left out repeat the first."""
    padded = [*operands, *[operands[0]] * (MAX_OPERANDS - len(operands)), *steps, *[0] * (MAX_OPERANDS - len(steps))]
    columns = np.broadcast_arrays(*(np.atleast_1d(np.asarray(each, np.int64)) for each in (lengths, out, *padded)))
    return RowOp(name, np.stack(columns, axis=1))


def row_ops_call(ops: Sequence[RowOp], frames: torch.Tensor, constants: torch.Tensor) -> Call:
    """Nothing checks the addresses."""
    table = [[_NAMES.index(op.name), len(op.runs), *op.runs.flatten().tolist()] for op in ops]
    words = torch.tensor([word for each in table for word in each], dtype=torch.int32)
    return Call(_run_ops, words, len(ops), frames, frames.stride(0), constants)


class _Run:
    """In a kernel: one run of an operation, for one row."""

    def __init__(self, words: Pointer, frame: Pointer, temporaries: Pointer, constants: Pointer) -> None:
        self._words, self._frame, self._temporaries, self._constants = words, frame, temporaries, constants
        self.length, self.out = self._word(_LENGTH), self._pointer(_OUT)

    def operand(self, index: int) -> Pointer:
        return self._pointer(_OPERANDS + index)

    def step(self, index: int) -> Value:
        return self._word(_STEPS + index)

    def _pointer(self, index: int) -> Pointer:
        address = self._word(index)
        base = self._constants.where(address >= CONSTANT, self._temporaries.where(address >= TEMPORARY, self._frame))
        return base + address % TEMPORARY

    def _word(self, index: int) -> Value:
        return self._words[index].to(torch.int64)


def _pointwise(function: Callable[..., Value], arity: int) -> Callable[[_Run], None]:
    """An operand's step is 1, or 0 for one number that meets the whole run."""

    def apply(run: _Run) -> None:
        sources = []
        for index in range(arity):
            repeated = local_array(torch.float32, LANES)
            repeated.store(run.operand(index).load().broadcast(LANES))
            sources.append((run.operand(index).where(run.step(index) > 0, repeated), run.step(index)))
        for at in loop(0, run.length, LANES):
            run.out[at] = function(*((source + at * step).load(LANES) for source, step in sources))

    return apply


def _copy(run: _Run) -> None:
    """With any step."""
    source, step = run.operand(0), run.step(0)
    for at in loop(0, select(step.equals(1), run.length, 0), LANES):
        run.out[at] = (source + at).load(LANES)
    for at in loop(0, select(step.equals(1), 0, run.length)):
        run.out[at] = source[at * step]


def _reduction(combine: Callable[[Value, Value], Value], identity: float) -> Callable[[_Run], None]:
    def apply(run: _Run) -> None:
        source, whole = run.operand(0), run.length // LANES * LANES
        lanes = Variable(constant(identity, torch.float32).broadcast(LANES))
        for at in loop(0, whole, LANES):
            lanes.value = combine(lanes.value, (source + at).load(LANES))
        result = Variable(fold(lanes.value, combine))
        for at in loop(whole, run.length):
            result.value = combine(result.value, source[at])
        run.out.store(result.value)

    return apply


def _top_k(run: _Run) -> None:
    """The indices of the largest, in falling order, with the first of equals first. The first step is how many."""
    source, count = run.operand(0), run.step(0)

    def insert(index: Value) -> None:
        place = Variable(minimum(index, count))
        run.out[place.value] = index.to(torch.float32)  # so that every place which is read holds an index
        with as_long_as(lambda: source[run.out[maximum(place.value - 1, 0)].to(torch.int64)] < source[index]):
            run.out[place.value] = run.out[place.value - 1]
            run.out[place.value - 1] = index.to(torch.float32)
            place.value -= 1

    for index in loop(0, run.length):
        insert(index)


def _gather(run: _Run) -> None:
    """Of a line and indices. The first step is the line's length."""
    for at in loop(0, run.length):
        run.out[at] = run.operand(0)[as_index(run.operand(1)[at], run.step(0))]


def _scatter(run: _Run) -> None:
    """Of a line, indices and their values. The first step is the number of indices."""
    for at in loop(0, run.length):
        run.out[at] = run.operand(0)[at]
    for at in loop(0, run.step(0)):
        run.out[as_index(run.operand(1)[at], run.length)] = run.operand(2)[at]


def _lookup(run: _Run) -> None:
    """Of a table and one index. The first step is the number of the table's rows."""
    source = run.operand(0) + as_index(run.operand(1)[0], run.step(0)) * run.length
    for at in loop(0, run.length, LANES):
        run.out[at] = (source + at).load(LANES)


def _truth(condition: Value) -> Value:
    return select(condition, constant(1.0, torch.float32).broadcast(LANES), 0.0)


_UNARY: dict[str, Callable[[Value], Value]] = {
    "abs": functions.absolute,
    "erf": functions.erf,
    "exp_of_negative": functions.exp,  # far quicker, and never above 1 in a softmax
    "sigmoid": functions.sigmoid,
    "silu": lambda x: x / (1.0 + functions.exp(0.0 - x)),
    "sqrt": functions.sqrt,
    "tanh": functions.tanh,
    **{name: partial(intrinsic, f"llvm.{name}") for name in ("cos", "exp", "floor", "log", "sin")},
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "maximum": maximum,
    "minimum": minimum,
    "lt": lambda a, b: _truth(a < b),
    "le": lambda a, b: _truth(a <= b),
    "eq": lambda a, b: _truth(a.equals(b)),
}
_OPS: dict[str, Callable[[_Run], None]] = {
    **{name: _pointwise(function, 1) for name, function in _UNARY.items()},
    **{name: _pointwise(function, 2) for name, function in _BINARY.items()},
    "where": _pointwise(lambda condition, a, b: select(condition > 0.0, a, b), 3),
    "copy": _copy,
    "sum": _reduction(lambda a, b: a + b, 0.0),
    "amax": _reduction(maximum, -torch.inf),
    "top_k": _top_k,
    "gather": _gather,
    "scatter": _scatter,
    "lookup": _lookup,
}
_NAMES = list(_OPS)


def _run_ops(
    partition: Partition, table: Pointer, num_ops: Value, frames: Pointer, stride: Value, constants: Pointer
) -> None:
    first, end = partition.bounds(partition.rows)
    for row in loop(first, end):
        start = Variable(constant(0))
        for _ in loop(0, num_ops):
            words = table + start.value
            code, size = words[0], words[1].to(torch.int64) * RUN_WORDS
            for apply in _choose(code, list(enumerate(_OPS.values()))):
                for at in loop(0, size, RUN_WORDS):
                    apply(_Run(words + 2 + at, frames + row * stride, frames + first * stride, constants))
            start.value += 2 + size


def _choose(code: Value, ops: list[tuple[int, Callable[[_Run], None]]]) -> Iterator[Callable[[_Run], None]]:
    """Branches to the operation with that code, by bisection."""
    if len(ops) == 1:
        yield ops[0][1]
        return
    lower, upper = ops[: len(ops) // 2], ops[len(ops) // 2 :]
    for half, is_in in (lower, code < upper[0][0]), (upper, code >= upper[0][0]):
        with when(is_in):
            yield from _choose(code, half)
