"""The kernel between the projections and attention: it rotates queries and keys, and fills the cache."""

import math

import torch

from ....comm.frames import BLOCK_SIZE
from .jit.functions import fma, maximum, minimum, sqrt, total
from .jit.kernel import Share
from .jit.language import Pointer, Value, constant, local_array, loop
from .paging import Heads, Row


def rotate_and_store(
    share: Share,
    heads: Heads,
    table: Pointer,
    key_cache: Pointer,
    value_cache: Pointer,
    qkv: Pointer,
    stride: Value,
    key_column: Value,
    value_column: Value,
    cos: Pointer,
    sin: Pointer,
    query_norm: Pointer | None,
    key_norm: Pointer | None,
    epsilon: Value,
) -> None:
    """Queries are rotated in place. The norms are RMSNorm weights for one head, applied first."""
    width, half = heads.width, heads.width // 2
    key = local_array(key_cache.dtype, width)

    def rotated(head: Pointer, norm: Pointer | None, index: Value) -> Value:
        x = head.load(width) if norm is None else _normed(head, width, epsilon) * norm.load(width)
        turned = x.take([*range(half, width), *range(half)]) * constant([-1.0] * half + [1.0] * half, torch.float32)
        return fma(x, (cos + index * width).load(width), turned * (sin + index * width).load(width))

    for index in loop(*share.bounds(share.rows)):
        row, queries = Row(table, index, heads), qkv + index * stride
        for head in loop(0, heads.queries):
            (queries + head * width).store(rotated(queries + head * width, query_norm, index))
        slot = row.position % BLOCK_SIZE
        for head in loop(0, heads.keys):
            page = row.page(head, row.position)
            key.store(_narrowed(rotated(queries + key_column + head * width, key_norm, index), key_cache.dtype))
            for element in loop(0, width):
                key_cache[page + element * BLOCK_SIZE + slot] = key[element]
            value = (queries + value_column + head * width).load(width)
            value_cache[page + slot * width] = _narrowed(value, value_cache.dtype)


def _narrowed(x: Value, dtype: torch.dtype) -> Value:
    largest = torch.finfo(dtype).max
    return x if dtype == x.dtype else minimum(maximum(x, -largest), largest).to(dtype)


def _normed(head: Pointer, width: int, epsilon: Value) -> Value:
    lanes = math.gcd(width, 16)
    strips = [(head + start).load(lanes) for start in range(0, width, lanes)]
    squares = sum((strip * strip for strip in strips[1:]), strips[0] * strips[0])
    return head.load(width) * (1.0 / sqrt(total(squares) / float(width) + epsilon))
