"""What each of PyTorch's operators is in row operations. A layer that uses any other is not compiled.

Each function takes the builder and then the operator's own arguments, with symbols for its tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...slow_paths import NoFastPath
from .row_graph import RowGraphBuilder, Symbols, constant_symbols

Operand = Symbols | float


def _direct(name: str, swap: bool = False) -> Callable[..., Symbols]:
    return lambda graph, *operands: graph.pointwise(name, *(operands[::-1] if swap else operands))


def _scaled(name: str) -> Callable[..., Symbols]:
    def lower(graph: RowGraphBuilder, first: Operand, second: Operand, alpha: float = 1) -> Symbols:
        _expect(alpha == 1)
        return graph.pointwise(name, first, second)

    return lower


def _div(graph: RowGraphBuilder, first: Operand, second: Operand, rounding_mode: str | None = None) -> Symbols:
    _expect(rounding_mode is None)
    return graph.pointwise("div", first, second)


def _rsqrt(graph: RowGraphBuilder, x: Symbols) -> Symbols:
    return graph.pointwise("div", 1.0, graph.pointwise("sqrt", x))


def _pow(graph: RowGraphBuilder, x: Symbols, exponent: float) -> Symbols:
    _expect(not isinstance(exponent, np.ndarray) and exponent in (-0.5, 0.5, 2, 3))
    if exponent < 1:
        return graph.pointwise("sqrt", x) if exponent > 0 else _rsqrt(graph, x)
    square = graph.pointwise("mul", x, x)
    return square if exponent == 2 else graph.pointwise("mul", square, x)


def _clamp(graph: RowGraphBuilder, x: Symbols, min: Operand | None = None, max: Operand | None = None) -> Symbols:
    x = x if min is None else graph.pointwise("maximum", x, min)
    return x if max is None else graph.pointwise("minimum", x, max)


def _gelu(graph: RowGraphBuilder, x: Symbols, approximate: str = "none") -> Symbols:
    op = graph.pointwise
    if approximate == "none":
        return op("mul", x, op("add", op("mul", op("erf", op("mul", x, 0.5**0.5)), 0.5), 0.5))
    slope = math.sqrt(8 / math.pi)  # (1 + tanh(y)) / 2 is the sigmoid of 2y
    return op("mul", x, op("sigmoid", op("mul", x, op("add", op("mul", op("mul", x, x), 0.044715 * slope), slope))))


def _softplus(graph: RowGraphBuilder, x: Symbols, beta: float = 1, threshold: float = 20) -> Symbols:
    _expect(beta == 1)
    op = graph.pointwise
    total = op("add", power := op("exp", x), 1.0)
    lost = op("div", op("sub", power, op("sub", total, 1.0)), total)  # to rounding, which matters for small results
    return op("where", op("lt", threshold, x), x, op("add", op("log", total), lost))


def _reduction(name: str, averages: bool = False) -> Callable[..., Symbols]:
    def lower(graph: RowGraphBuilder, x: Symbols, dim: Sequence[int] = (), keepdim: bool = False, **_: Any) -> Symbols:
        _expect(bool(dim))
        lines = np.moveaxis(x, dim, range(-len(dim), 0))
        lines = lines.reshape(*lines.shape[: -len(dim)], -1)
        result = graph.reduce(name, lines)
        return graph.pointwise("div", result, float(lines.shape[-1])) if averages else result

    return lower


_mean = _reduction("sum", averages=True)


def _norm(graph: RowGraphBuilder, x: Symbols, ord: float = 2, dim: Sequence[int] = (), *_: Any, **__: Any) -> Symbols:
    _expect(ord in (1, 2))
    total = _reduction("sum")(graph, graph.pointwise("abs", x) if ord == 1 else graph.pointwise("mul", x, x), dim)
    return total if ord == 1 else graph.pointwise("sqrt", total)


def _layer_norm(
    graph: RowGraphBuilder, x: Symbols, shape: Sequence[int], weight: Symbols | None, bias: Symbols | None, eps: float
) -> tuple[Symbols, ...]:
    op, lines = graph.pointwise, x.reshape(-1, math.prod(shape))
    centred = op("sub", lines, mean := _mean(graph, lines, [-1]))
    factor = _rsqrt(graph, op("add", _mean(graph, op("mul", centred, centred), [-1]), eps))
    normed = op("mul", centred, factor).reshape(x.shape)
    normed = normed if weight is None else op("mul", normed, weight)
    return normed if bias is None else op("add", normed, bias), mean, factor


def _softmax(graph: RowGraphBuilder, x: Symbols, dim: int, half_to_float: bool) -> Symbols:
    lines = x.swapaxes(dim, -1)
    weights = graph.pointwise("exp_of_negative", graph.pointwise("sub", lines, graph.reduce("amax", lines)))
    return graph.pointwise("div", weights, graph.reduce("sum", weights)).swapaxes(dim, -1)


def _gather(graph: RowGraphBuilder, x: Symbols, dim: int, index: Symbols, sparse_grad: bool = False) -> Symbols:
    lines, indices = x.swapaxes(dim, -1), index.swapaxes(dim, -1)
    _expect(lines.shape[:-1] == indices.shape[:-1])
    count = indices.shape[-1]
    return graph.along_lines("gather", [lines, indices], count, count, lines.shape[-1]).swapaxes(dim, -1)


def _index(graph: RowGraphBuilder, table: Symbols, indices: list[Symbols | None]) -> Symbols:
    if table.ndim != 1 or indices[0] is None:
        raise NoFastPath("it indexes something other than a list of constants")
    return graph.lookup(table[:, None], indices[0])[..., 0]


def _scatter(graph: RowGraphBuilder, x: Symbols, dim: int, index: Symbols, src: Operand) -> Symbols:
    values = src if isinstance(src, np.ndarray) else np.full(index.shape, constant_symbols(src))
    operands = [each.swapaxes(dim, -1) for each in (x, index, values)]
    _expect(operands[0].shape[:-1] == operands[1].shape[:-1] and values.shape == index.shape)
    return graph.along_lines("scatter", operands, x.shape[dim], x.shape[dim], index.shape[dim]).swapaxes(dim, -1)


def _top_k(
    graph: RowGraphBuilder, x: Symbols, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Symbols, Symbols]:
    _expect(largest)
    indices = graph.along_lines("top_k", [x.swapaxes(dim, -1)], x.shape[dim], k, k).swapaxes(dim, -1)
    return _gather(graph, x, dim, indices), indices


def _max(graph: RowGraphBuilder, x: Symbols, dim: int | None = None, keepdim: bool = False) -> tuple[Symbols, Symbols]:
    _expect(isinstance(dim, int))
    return _top_k(graph, x, 1, dim or 0)


def _pad(graph: RowGraphBuilder, x: Symbols, pad: Sequence[int], value: float = 0) -> Symbols:
    _expect(min(pad, default=0) >= 0)
    from_last = [*zip(pad[::2], pad[1::2], strict=True), *[(0, 0)] * (x.ndim - len(pad) // 2)]
    return np.pad(x, from_last[::-1], constant_values=constant_symbols(value))


def _expect(condition: bool) -> None:
    if not condition:
        raise NoFastPath("it gives an operator arguments that the row kernel does not take")


# A result may have any shape with the right elements in the right order.
LOWERINGS: dict[str, Callable[..., Symbols | tuple[Symbols, ...]]] = {
    **{name: _direct(name) for name in ("abs", "erf", "exp", "floor", "log", "sigmoid", "silu", "sqrt", "tanh")},
    **{name: _direct(name) for name in ("cos", "sin", "mul", "maximum", "minimum", "lt", "le", "eq", "where")},
    "gt": _direct("lt", swap=True),
    "ge": _direct("le", swap=True),
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "rsub": lambda graph, x, other, **alpha: _scaled("sub")(graph, other, x, **alpha),
    "div": _div,
    "neg": lambda graph, x: graph.pointwise("mul", x, -1.0),
    "reciprocal": lambda graph, x: graph.pointwise("div", 1.0, x),
    "rsqrt": _rsqrt,
    "pow": _pow,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda graph, x, max: _clamp(graph, x, max=max),
    "relu": lambda graph, x: _clamp(graph, x, 0.0),
    "gelu": _gelu,
    "expm1": lambda graph, x: graph.pointwise("sub", graph.pointwise("exp", x), 1.0),
    "softplus": _softplus,
    "logical_not": lambda graph, x: graph.pointwise("eq", x, 0.0),
    "masked_fill": lambda graph, x, mask, value: graph.pointwise("where", mask, value, x),
    "sum": _reduction("sum"),
    "amax": _reduction("amax"),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
    "_softmax": _softmax,
    "gather": _gather,
    "scatter": _scatter,
    "topk": _top_k,
    "max": _max,
    "index": _index,
    "embedding": lambda graph, table, indices, *_: graph.lookup(table, indices),
    "clone": lambda graph, x, **_: x,
    "cat": lambda graph, tensors, dim=0: np.concatenate([each for each in tensors if each.size], dim),
    "stack": lambda graph, tensors, dim=0: np.stack(tensors, dim),
    "constant_pad_nd": _pad,
    "repeat": lambda graph, x, repeats: np.tile(x, repeats),
}
