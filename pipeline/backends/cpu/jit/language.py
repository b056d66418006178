"""The small language that kernels are written in.

A kernel is a Python function that runs once, at compile time. Arithmetic on a `Value` computes nothing: it appends an
LLVM instruction. So Python's own `if` and `for ... in range` specialise and unroll, while `when` and `loop` branch and
repeat in the machine code. Floating-point operations are never reordered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

import torch
from llvmlite import ir

from .target import Target

_TYPES = {
    torch.float32: ir.FloatType(),
    torch.float16: ir.HalfType(),
    torch.bfloat16: ir.IntType(16),  # only its bits are ever used
    torch.bool: ir.IntType(1),
    torch.int8: ir.IntType(8),
    torch.uint8: ir.IntType(8),  # unsigned only when it is widened
    torch.int16: ir.IntType(16),
    torch.int32: ir.IntType(32),
    torch.int64: ir.IntType(64),
}
_FLUSH_DENORMALS = 0x8040  # the bits of MXCSR for results and for operands

builder: ContextVar[ir.IRBuilder] = ContextVar("builder")  # where instructions go; the compiler sets it


@cache
def _type(dtype: torch.dtype, width: int = 1) -> ir.Type:
    return _TYPES[dtype] if width == 1 else ir.VectorType(_TYPES[dtype], width)


@cache
def _shuffle_mask(lanes: tuple[int, ...]) -> ir.Constant:
    """Every broadcast needs one, and llvmlite is slow to build it and to write it out."""
    return _type(torch.int32, len(lanes))(lanes)


def _arithmetic(on_integers: str, on_floats: str = "", swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = _alike(other, self) if swap else _alike(self, other)
        emit = getattr(builder.get(), on_floats if self.dtype.is_floating_point else on_integers)
        return Value(emit(left.llvm, right.llvm), left.dtype, left.width)

    return apply


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = _alike(self, other)
        emit = builder.get().fcmp_ordered if self.dtype.is_floating_point else builder.get().icmp_signed
        return Value(emit(sign, left.llvm, right.llvm), torch.bool, left.width)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number, or a vector of `width` numbers, that is known only at run time. Scalars broadcast."""

    llvm: ir.Value
    dtype: torch.dtype
    width: int = 1

    __add__ = _arithmetic("add", "fadd")
    __radd__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swap=True)
    __mul__ = _arithmetic("mul", "fmul")
    __rmul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", swap=True)
    __floordiv__ = _arithmetic("udiv")  # `//` and `%` are for numbers that are not negative
    __mod__ = _arithmetic("urem")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")  # fills with zeros
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use `when` or `select`")

    def to(self, dtype: torch.dtype) -> Value:
        """Convert to another type. A float that becomes an integer must be within its range, and loses its fraction."""
        code, wider = builder.get(), dtype.itemsize > self.dtype.itemsize
        if self.dtype == torch.uint8:
            emit = code.uitofp if dtype.is_floating_point else code.zext
        elif self.dtype.is_floating_point:
            emit = (code.fpext if wider else code.fptrunc) if dtype.is_floating_point else code.fptosi
        else:
            emit = code.sitofp if dtype.is_floating_point else code.sext if wider else code.trunc
        return Value(emit(self.llvm, _type(dtype, self.width)), dtype, self.width)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits as another type."""
        width = self.width * self.dtype.itemsize // dtype.itemsize
        return Value(builder.get().bitcast(self.llvm, _type(dtype, width)), dtype, width)

    def take(self, lanes: Iterable[int]) -> Value:
        """The named lanes, in that order."""
        code, chosen = builder.get(), tuple(lanes)
        if len(chosen) == 1:
            return Value(code.extract_element(self.llvm, _TYPES[torch.int32](chosen[0])), self.dtype)
        mask = _shuffle_mask(chosen)
        return Value(code.shuffle_vector(self.llvm, self.llvm.type(ir.Undefined), mask), self.dtype, len(chosen))

    def broadcast(self, width: int) -> Value:
        if width == self.width:
            return self
        assert self.width == 1, f"a vector of {self.width} cannot become one of {width}"
        empty = _type(self.dtype, width)(ir.Undefined)
        first = builder.get().insert_element(empty, self.llvm, _TYPES[torch.int32](0))
        return Value(first, self.dtype, width).take([0] * width)


Operand = Value | int | float
Index = Value | int


def constant(numbers: float | list[float] | list[int], dtype: torch.dtype = torch.int64) -> Value:
    width = len(numbers) if isinstance(numbers, list) else 1
    return Value(_type(dtype, width)(numbers), dtype, width)


def vector(scalars: Sequence[Value]) -> Value:
    result = _type(scalars[0].dtype, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        result = builder.get().insert_element(result, scalar.llvm, _TYPES[torch.int32](lane))
    return Value(result, scalars[0].dtype, len(scalars))


def _index(number: Index) -> Value:
    return number if isinstance(number, Value) else constant(number)


def _alike(*operands: Operand) -> list[Value]:
    """Give plain numbers the type of the values beside them, and scalars their width."""
    widest = max((operand for operand in operands if isinstance(operand, Value)), key=lambda value: value.width)
    values = [operand if isinstance(operand, Value) else constant(operand, widest.dtype) for operand in operands]
    return [value.broadcast(widest.width) for value in values]


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    first, second = _alike(if_true, if_false)
    return Value(builder.get().select(condition.llvm, first.llvm, second.llvm), first.dtype, first.width)


def _declare(name: str, returns: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    module, signature = builder.get().module, ir.FunctionType(returns, [argument.type for argument in arguments])
    return module.globals.get(name) or ir.Function(module, signature, name)


def intrinsic(name: str, *operands: Operand, returns: torch.dtype | None = None) -> Value:
    """Call one of LLVM's built-in functions, whose result has as many bits as each operand."""
    values = _alike(*operands)
    dtype = returns or values[0].dtype
    width = values[0].width * values[0].dtype.itemsize // dtype.itemsize
    if returns is None:  # a generic one, which is named after its type
        name += (f".v{width}" if width > 1 else ".") + _TYPES[dtype].intrinsic_name
    arguments = [value.llvm for value in values]
    return Value(builder.get().call(_declare(name, _type(dtype, width), arguments), arguments), dtype, width)


def call(address: Value, *arguments: Value) -> None:
    """Call the native function at an address."""
    code, signature = builder.get(), ir.FunctionType(ir.VoidType(), [argument.llvm.type for argument in arguments])
    code.call(code.inttoptr(address.llvm, signature.as_pointer()), [argument.llvm for argument in arguments])


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address, which counts in elements of `dtype`. Nothing checks bounds."""

    llvm: ir.Value
    dtype: torch.dtype

    @staticmethod
    def at(address: Value, dtype: torch.dtype) -> Pointer:
        return Pointer(builder.get().inttoptr(address.llvm, ir.PointerType()), dtype)

    def __add__(self, offset: Index) -> Pointer:
        moved = builder.get().gep(self.llvm, [_index(offset).llvm], source_etype=_TYPES[self.dtype])
        return Pointer(moved, self.dtype)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Value) -> None:
        (self + offset).store(value)

    def view(self, dtype: torch.dtype) -> Pointer:
        return Pointer(self.llvm, dtype)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        return Pointer(builder.get().select(condition.llvm, self.llvm, otherwise.llvm), self.dtype)

    def load(self, width: int = 1) -> Value:
        return Value(builder.get().load(self.llvm, typ=_type(self.dtype, width), align=1), self.dtype, width)

    def store(self, value: Value) -> None:
        assert value.dtype == self.dtype, f"storing {value.dtype} through a pointer to {self.dtype}"
        builder.get().store(value.llvm, self.llvm, align=1)

    def prefetch(self) -> None:
        """Start fetching this cache line. Any address is safe."""
        arguments = [self.llvm, *(_TYPES[torch.int32](flag) for flag in (0, 3, 1))]  # read, keep close, data
        builder.get().call(_declare("llvm.prefetch.p0", ir.VoidType(), arguments), arguments)

    def atomic_load(self) -> Value:
        loaded = builder.get().load_atomic(self.llvm, "acquire", self.dtype.itemsize, typ=_TYPES[self.dtype])
        return Value(loaded, self.dtype)

    def atomic_increment(self) -> None:
        builder.get().atomic_rmw("add", self.llvm, _TYPES[self.dtype](1), "release")

    def atomic_replace(self, old: Value, new: Value) -> Value:
        """Store `new` if `old` is still there, and say whether it was."""
        outcome = builder.get().cmpxchg(self.llvm, old.llvm, new.llvm, "acq_rel", "acquire")
        return Value(builder.get().extract_value(outcome, 1), torch.bool)


def local_array(dtype: torch.dtype, size: int) -> Pointer:
    """Uninitialised memory on the running thread's stack."""
    code = builder.get()
    with code.goto_entry_block():
        memory = code.alloca(ir.ArrayType(_TYPES[dtype], size))
    memory.align, memory.type = 64, ir.PointerType()
    return Pointer(memory, dtype)


class Variable:
    """A value that a `loop` or a `when` can change. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._width = initial.width
        self._home = local_array(initial.dtype, initial.width)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._home.load(self._width)

    @value.setter
    def value(self, new: Value) -> None:
        self._home.store(new.broadcast(self._width))


def in_register(vector: Value, target: Target) -> Value:
    """Have a vector computed by this point, or LLVM reorders an unrolled loop until it runs out of registers."""
    code = builder.get()
    if target.vectors == "portable" and vector.width > 4:  # it lives in two registers
        low, high = (in_register(vector.take(range(start, start + 4)), target).llvm for start in (0, 4))
        return Value(code.shuffle_vector(low, high, _type(torch.int32, 8)(list(range(8)))), vector.dtype, 8)
    constraint = "=v,0" if target.triple.startswith("x86_64") else "=w,0"
    signature = ir.FunctionType(vector.llvm.type, [vector.llvm.type])
    return Value(code.asm(signature, "", constraint, [vector.llvm], side_effect=True), vector.dtype, vector.width)


@contextmanager
def without_denormals(target: Target) -> Iterator[None]:
    """Inside, they count as zero on x86, where many cores take a hundred cycles over each. ARM's do not."""
    if target.vectors == "portable":
        yield
        return

    def control(name: str, word: Pointer) -> None:
        builder.get().call(_declare(f"llvm.x86.sse.{name}", ir.VoidType(), [word.llvm]), [word.llvm])

    saved, changed = local_array(torch.int32, 1), local_array(torch.int32, 1)
    control("stmxcsr", saved)
    changed.store(saved.load() | _FLUSH_DENORMALS)
    control("ldmxcsr", changed)
    yield
    control("ldmxcsr", saved)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder.get().if_then(condition.llvm):
        yield


@contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    code = builder.get()
    test, body, after = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch(condition().llvm, body, after)
    code.position_at_end(body)
    yield
    code.branch(test)
    code.position_at_end(after)


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """`range` at run time. Python passes through the body once, and must not `break` out of it."""
    counter = Variable(_index(start))
    with as_long_as(lambda: counter.value < stop):
        yield counter.value
        counter.value += step
