"""Mathematics for kernels, on scalars and vectors alike."""

import math
from collections.abc import Callable

import torch

from .language import Index, Operand, Value, constant, intrinsic, select

_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits of a float
_EXP_LIMIT = 60.0  # far enough for softmax and SiLU, and short of denormal numbers, which are slow
_LN2_HEAD = 0.693359375  # the first bits of ln 2, few enough that their multiples are exact


def zeros(width: int, dtype: torch.dtype = torch.float32) -> Value:
    return constant(0, dtype).broadcast(width)


def maximum(first: Value, second: Operand) -> Value:
    """The larger of two, or `first` if either is NaN."""
    return select(first < second, second, first)


def minimum(first: Value, second: Operand) -> Value:
    """The smaller of two, or `first` if either is NaN."""
    return select(first > second, second, first)


def divide_up(number: Value, divisor: Index) -> Value:
    return (number + divisor - 1) // divisor


def fma(first: Operand, second: Operand, addend: Operand) -> Value:
    return intrinsic("llvm.fma", first, second, addend)


def sqrt(x: Value) -> Value:
    return intrinsic("llvm.sqrt", x)


def absolute(x: Value) -> Value:
    return intrinsic("llvm.fabs", x)


def round_to_int16(x: Value) -> Value:
    return (x + _ROUNDER).view(torch.int32).to(torch.int16)


def exp(x: Value) -> Value:
    """e^x as 2^n * e^r, with a Taylor series for the small r."""
    x = minimum(maximum(x, -_EXP_LIMIT), _EXP_LIMIT)
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, _LN2_HEAD - math.log(2), fma(n, -_LN2_HEAD, x))
    series = fma(r, 1 / math.factorial(6), 1 / math.factorial(5))
    for power in reversed(range(5)):
        series = fma(series, r, 1 / math.factorial(power))
    return series * ((rounded.view(torch.int32) + 127) << 23).view(torch.float32)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a vector's lanes into one number, half against half."""
    while vector.width > 1:
        half = vector.width // 2
        vector = combine(vector.take(range(half)), vector.take(range(half, vector.width)))
    return vector


def total(vector: Value) -> Value:
    return fold(vector, lambda first, second: first + second)
