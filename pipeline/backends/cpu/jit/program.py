"""Runs a list of kernel calls in one native call, without the GIL, on PyTorch's own threads."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache

import torch
from loguru import logger

from .compiler import compile_function
from .kernel import Call
from .language import Pointer, Value, Variable, as_long_as, call, constant, when
from .target import Target

_CALL_WORDS = 24  # room for one call in a program's table
_SPINS = 20_000  # checks, some microseconds' worth, before a waiting thread offers its core to others

# The words that the threads of one run share. The two counters have a cache line to themselves.
_TABLE, _CALLS, _ROWS, _PARTS, _YIELD = range(5)
_CLAIMED, _FINISHED = 16, 17
_State = ctypes.c_int64 * 32
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Program:
    """Kernel calls that run in order, each split between `torch.get_num_threads()` threads."""

    def __init__(self, calls: Sequence[Call], target: Target) -> None:
        self._calls = list(calls)
        self._work = _compiled_work(target)
        encoded = [each.encode(target) for each in calls]
        self._table = torch.tensor([words + [0] * (_CALL_WORDS - len(words)) for words in encoded], dtype=torch.int64)

    def run(self, rows: int) -> None:
        threads = torch.get_num_threads()
        parallel = _openmp_parallel() if threads > 1 else None
        parts = threads if parallel else 1
        state = _State(self._table.data_ptr(), len(self._calls), rows, parts, _sched_yield())
        if parallel:
            parallel(self._work, state, threads, 0)
        else:
            self._work(state)


def _work(address: Value) -> None:
    """What every thread does: claim the next part once all parts of the call before it have finished.

    There is no barrier. A thread that has lost its core holds up nobody unless it is in the middle of a part.
    """
    state = Pointer.at(address, torch.int64)
    table, rows, parts = state[_TABLE], state[_ROWS], state[_PARTS]
    claimed, finished, end = state + _CLAIMED, state + _FINISHED, state[_CALLS] * parts
    ticket, spins = Variable(constant(0)), Variable(constant(0))
    with as_long_as(lambda: ticket.value < end):
        index, part = ticket.value // parts, ticket.value % parts
        with (
            when(finished.atomic_load() >= index * parts),
            when(claimed.atomic_replace(ticket.value, ticket.value + 1)),
        ):
            entry = table + index * _CALL_WORDS * 8
            call(Pointer.at(entry, torch.int64).load(), entry + 8, rows, part, parts)
            finished.atomic_increment()
            spins.value = constant(0)
        spins.value += 1
        with when(spins.value > _SPINS):
            call(state[_YIELD])
        ticket.value = claimed.atomic_load()


@cache
def _compiled_work(target: Target) -> Callable[..., None]:
    return _Work(compile_function(_work, 1, target))


@cache
def _sched_yield() -> int:
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


@cache
def _openmp_parallel() -> Callable[..., None] | None:
    """The entry to the OpenMP pool that PyTorch is linked to. A pool of our own would fight it for the cores."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        logger.warning("This PyTorch has no OpenMP pool, so the CPU kernels use one thread")
        return None
    parallel.argtypes, parallel.restype = [_Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel
