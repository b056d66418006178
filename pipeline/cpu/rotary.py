"""The kernel between the QKV product and attention: it rotates queries and keys, and fills the cache."""

import math

import torch

from ...comm.frames import BLOCK_SIZE
from .jit.functions import fma, sqrt, total
from .jit.kernel import Share
from .jit.language import Pointer, Value, constant, local_array, loop
from .paging import Heads, Row


def rotate_and_store(
    share: Share,
    heads: Heads,
    table: Pointer,
    cache: Pointer,
    qkv: Pointer,
    stride: Value,
    cos: Pointer,
    sin: Pointer,
    query_norm: Pointer | None,
    key_norm: Pointer | None,
    epsilon: Value,
) -> None:
    """Queries are rotated in place. The norms are RMSNorm weights for one head, applied first."""
    width, half = heads.width, heads.width // 2
    key = local_array(cache.dtype, width)

    def rotated(head: Pointer, norm: Pointer | None, index: Value) -> Value:
        x = head.load(width) if norm is None else _normed(head, width, epsilon) * norm.load(width)
        turned = x.take([*range(half, width), *range(half)]) * constant([-1.0] * half + [1.0] * half, torch.float32)
        return fma(x, (cos + index * width).load(width), turned * (sin + index * width).load(width))

    for index in loop(*share.bounds(share.rows)):
        row, queries = Row(table, index, cache, heads), qkv + index * stride
        keys, values = queries + heads.queries * width, queries + (heads.queries + heads.keys) * width
        for head in loop(0, heads.queries):
            (queries + head * width).store(rotated(queries + head * width, query_norm, index))
        slot = row.position % BLOCK_SIZE
        for head in loop(0, heads.keys):
            key.store(rotated(keys + head * width, key_norm, index).to(cache.dtype))
            column = row.keys(head, row.position) + slot
            for element in loop(0, width):
                column[element * BLOCK_SIZE] = key[element]
            (row.values(head, row.position) + slot * width).store((values + head * width).load(width).to(cache.dtype))


def _normed(head: Pointer, width: int, epsilon: Value) -> Value:
    lanes = math.gcd(width, 16)
    strips = [(head + start).load(lanes) for start in range(0, width, lanes)]
    squares = sum((strip * strip for strip in strips[1:]), strips[0] * strips[0])
    return head.load(width) * (1.0 / sqrt(total(squares) / float(width) + epsilon))
