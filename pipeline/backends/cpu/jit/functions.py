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


def rounded(x: Value, dtype: torch.dtype) -> Value:
    """The nearest int8 or int16."""
    return (x + _ROUNDER).view(torch.int32).to(dtype)


def as_index(x: Value, count: Value) -> Value:
    """A float that holds an index, which is in `range(count)` whatever the float is."""
    is_valid = (x >= 0.0) & (x < count.to(torch.float32))
    return select(is_valid, x, 0.0).to(torch.int64)


def exp(x: Value) -> Value:
    """e^x as 2^n * e^r, with a Taylor series for the small r."""
    x = minimum(maximum(x, -_EXP_LIMIT), _EXP_LIMIT)
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, _LN2_HEAD - math.log(2), fma(n, -_LN2_HEAD, x))
    series = fma(r, 1 / math.factorial(6), 1 / math.factorial(5))
    for power in reversed(range(5)):
        series = fma(series, r, 1 / math.factorial(power))
    return series * ((shifted.view(torch.int32) + 127) << 23).view(torch.float32)


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(0.0 - x))


def tanh(x: Value) -> Value:
    """By its series near zero, where the other form would lose its digits."""
    series = _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(absolute(x) < 0.25, x * series, 1.0 - 2.0 / (exp(x + x) + 1.0))


def erf(x: Value) -> Value:
    """Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    t = 1.0 / fma(absolute(x), 0.3275911, 1.0)
    tail = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * exp(0.0 - x * x)
    return select(x < 0.0, tail - 1.0, 1.0 - tail)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, float(coefficient))
    return result


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a vector's lanes into one number, half against half."""
    while vector.width > 1:
        half = vector.width // 2
        vector = combine(vector.take(range(half)), vector.take(range(half, vector.width)))
    return vector


def total(vector: Value) -> Value:
    return fold(vector, lambda first, second: first + second)
