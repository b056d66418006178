"""Compiles kernels to machine code, on first use for their arguments' types, and runs programs of many calls.

A program is one native call, without the GIL, on PyTorch's own threads.
"""

import ctypes
import itertools
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from .language import Index, Pointer, Value, Variable, as_long_as, builder, call, constant, when
from .target import Target

_lock = threading.Lock()  # the machines and the linker are not thread-safe
_numbers = itertools.count()

ARITY = 4  # a compiled kernel takes the address of its arguments, then a `Partition`'s rows, part and parts
_CALL_WORDS = 24  # room for one call in a program's table
_SPINS = 20_000  # checks, some microseconds' worth, before a waiting thread offers its core to others

# The words that the threads of one run share. The two counters have a cache line to themselves.
_TABLE, _CALLS, _ROWS, _PARTS, _YIELD = range(5)
_CLAIMED, _FINISHED = 16, 17
_Entry = ctypes.c_int64 * _CALL_WORDS
_State = ctypes.c_int64 * 32
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _compile(body: Callable[..., None], arity: int, target: Target) -> int:
    """The address of a native function of `arity` 64-bit integers, which does what `body` describes."""
    with _lock:
        name = f"kernel{next(_numbers)}"
        with _optimised(_trace(body, arity, name), _machine(target)) as module:
            code = _machine(target).emit_object(module)
        _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
        _linker().finalize_object()
        return int(_linker().get_function_address(name))


def assembly(body: Callable[..., None], arity: int, target: Target) -> str:
    """The same function as text, for any processor: to tune a kernel, or to check that it builds there."""
    with _lock, _optimised(_trace(body, arity, "kernel"), _machine(target)) as module:
        return str(_machine(target).emit_assembly(module))


@cache
def _linker() -> llvm.ExecutionEngine:
    """It owns all the code. It is given no modules, because it would keep them, at megabytes each."""
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=3, jit=True)


def _trace(body: Callable[..., None], arity: int, name: str) -> ir.Module:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * arity), name)
    code = ir.IRBuilder(function.append_basic_block())
    token = builder.set(code)
    try:
        body(*(Value(argument, torch.int64) for argument in function.args))
    finally:
        builder.reset(token)
    code.ret_void()
    return module


def _optimised(source: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(source), llvm.create_context())
    module.verify()
    # Kernels come vectorised and unrolled, so LLVM need only move variables into registers and tidy up.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@dataclass(frozen=True)
class Partition:
    """Every kernel's first parameter: it is to do part `part` of `parts` of the work on `rows` rows."""

    target: Target
    rows: Value
    part: Value
    parts: Value

    def bounds(self, count: Index) -> tuple[Value, Value]:
        """This part's share of `range(count)`."""
        return count * self.part // self.parts, count * (self.part + 1) // self.parts


@dataclass(frozen=True)
class Slot:
    """Stands in a call for a tensor that is given anew to each run of the program."""

    index: int  # among the tensors of `Program.run`
    dtype: torch.dtype


class Call:
    """A kernel with its arguments.

    The kernel receives a tensor or a `Slot` as a `Pointer`, and an int or a float as a `Value`. It receives anything
    else (None, a bool, a frozen record) as it is, and is compiled again for each.
    """

    def __init__(self, kernel: Callable[..., None], *arguments: Hashable) -> None:
        self.arguments = arguments  # keeps the tensors alive
        self.signature = Signature(kernel, tuple(_kind(argument) for argument in arguments))

    def encode(self, target: Target) -> list[int]:
        """The address of the machine code, then one 64-bit word for each argument."""
        return [_compiled(self.signature, target), *(_word(argument) for argument in self.arguments)]


@dataclass(frozen=True)
class Signature:
    """All that the machine code of a call depends on."""

    kernel: Callable[..., None]
    kinds: tuple[Hashable, ...]

    def body(self, target: Target) -> Callable[..., None]:
        def decode_and_run(address: Value, rows: Value, part: Value, parts: Value) -> None:
            words = Pointer.at(address, torch.int64)
            arguments = [_decode(words + index, kind) for index, kind in enumerate(self.kinds)]
            self.kernel(Partition(target, rows, part, parts), *arguments)

        return decode_and_run


@cache
def _compiled(signature: Signature, target: Target) -> int:
    return _compile(signature.body(target), ARITY, target)


def _kind(argument: Hashable) -> Hashable:
    if isinstance(argument, torch.Tensor | Slot):
        return argument.dtype
    return type(argument) if type(argument) in (int, float) else argument


def _word(argument: Hashable) -> int:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return argument if isinstance(argument, int) else 0


def _decode(word: Pointer, kind: Hashable) -> object:
    if isinstance(kind, torch.dtype):
        return Pointer.at(word.load(), kind)
    if kind is float:
        return word.view(torch.float32).load()
    return word.load() if kind is int else kind


class Program:
    """Kernel calls that run in order, each split between `torch.get_num_threads()` threads."""

    def __init__(self, calls: Sequence[Call], target: Target) -> None:
        self._calls = list(calls)
        self._work = _compiled_work(target)
        encoded = [each.encode(target) for each in calls]
        self._table = (_Entry * len(calls))(*(_Entry(*words) for words in encoded))
        self._slots = [
            (self._table[number], word, argument)
            for number, each in enumerate(calls)
            for word, argument in enumerate(each.arguments, 1)
            if isinstance(argument, Slot)
        ]

    def run(self, rows: int, *tensors: torch.Tensor) -> None:
        """With slots, it is for one thread at a time."""
        for entry, word, slot in self._slots:
            assert tensors[slot.index].dtype == slot.dtype
            entry[word] = tensors[slot.index].data_ptr()
        threads = torch.get_num_threads()
        parallel = openmp_parallel() if threads > 1 else None
        parts = threads if parallel else 1
        state = _State(ctypes.addressof(self._table), len(self._calls), rows, parts, _sched_yield())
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
    return _Work(_compile(_work, 1, target))


@cache
def _sched_yield() -> int:
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


@cache
def openmp_parallel() -> Callable[..., None] | None:
    """The entry to the OpenMP pool that PyTorch is linked to. A pool of our own would compete with it for the cores."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [_Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel
