"""Logprobs, alternatives and ranks in one pass over the logits, with no softmax in memory.

A row is cut into groups of ids. Many programs summarise the groups, and then one for each row works from the summaries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = tl.constexpr(128)  # ids
LARGEST = tl.constexpr(1e30)  # stands for infinity, and is finite even over the least temperature
INT_MAX = tl.constexpr(2**31 - 1)
_TILE = 32  # groups in a program


def logprobs(logits: Tensor, ids: Tensor, num_alternatives: int, floor: float, with_ranks: bool) -> Tensor:
    logits, (rows, vocab_size) = aligned(logits), logits.shape
    groups, tile, num_tiles = tiling(vocab_size, _TILE)
    summaries = logits.new_empty(rows, 3, groups, dtype=torch.float32)
    output = summaries.new_empty(rows, 2 + 2 * num_alternatives + with_ranks)
    with torch.cuda.device_of(logits):
        _summarize_kernel[rows, num_tiles](logits, ids, summaries, VOCAB=vocab_size, GROUPS=groups, TILE=tile)
        _report_kernel[(rows,)](
            logits, ids, summaries, output, num_alternatives, int(with_ranks), floor, VOCAB=vocab_size, GROUPS=groups
        )
    return output


def aligned(logits: Tensor) -> Tensor:
    """Any other layout would have Triton compile anew."""
    is_plain = logits.is_contiguous() and logits.storage_offset() * logits.itemsize % 16 == 0
    return logits if is_plain else logits.clone(memory_format=torch.contiguous_format)


def tiling(vocab_size: int, tile: int) -> tuple[int, int, int]:
    """A row's groups, rounded up to a power of two; those in a tile; and the tiles that hold any id."""
    num_groups = triton.cdiv(vocab_size, GROUP.value)
    padded = triton.next_power_of_2(num_groups)
    return padded, min(tile, padded), triton.cdiv(num_groups, tile)


@triton.jit
def finite(logits: tl.tensor) -> tl.tensor:
    """With NaN as the least of all, so that every comparison has an answer."""
    return tl.where(logits > -LARGEST, tl.minimum(logits, LARGEST), -LARGEST)


@triton.jit(do_not_specialize_on_alignment=["chosen"])
def _summarize_kernel(
    logits: tl.tensor,
    chosen: tl.tensor,
    summaries: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For each group: its largest logit, its sum of exponentials below that, and how many beat the chosen id."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    groups = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.where(ids < VOCAB, tl.load(logits + ids, mask=ids < VOCAB).to(tl.float32), float("-inf"))
    top = tl.max(finite(values), 1)
    # A NaN or an infinity makes the sum NaN, and so every logprob of the row, as in a softmax.
    total = tl.sum(tl.exp(tl.where(values >= LARGEST, float("nan"), values - top[:, None])), 1)
    own = tl.load(logits + tl.load(chosen + row)).to(tl.float32)
    summaries += row * 3 * GROUPS + groups
    tl.store(summaries, top)
    tl.store(summaries + GROUPS, total)
    tl.store(summaries + 2 * GROUPS, tl.sum((values > own).to(tl.float32), 1))


@triton.jit
def _logprob(logit: tl.tensor, top: tl.tensor, log_total: tl.tensor, floor: tl.tensor) -> tl.tensor:
    logprob = (logit - top) - log_total
    return tl.where(logprob < floor, floor, logprob)  # `maximum` would drop a NaN


@triton.jit(do_not_specialize=["num_alternatives", "with_ranks"], do_not_specialize_on_alignment=["chosen"])
def _report_kernel(
    logits: tl.tensor,
    chosen: tl.tensor,
    summaries: tl.tensor,
    output: tl.tensor,
    num_alternatives: tl.tensor,
    with_ranks: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    output += row * (2 + 2 * num_alternatives + with_ranks)
    groups = tl.arange(0, GROUPS)
    summaries += row * 3 * GROUPS + groups
    exists = groups * GROUP < VOCAB
    tops = tl.load(summaries, mask=exists, other=float("-inf"))
    top = tl.max(tops, 0)
    log_total = tl.log(tl.sum(tl.load(summaries + GROUPS, mask=exists, other=0.0) * tl.exp(tops - top), 0))
    own = tl.load(chosen + row)
    tl.store(output, own.to(tl.float32))
    tl.store(output + 1, _logprob(tl.load(logits + own).to(tl.float32), top, log_total, floor))
    if with_ranks != 0:
        num_better = tl.sum(tl.load(summaries + 2 * GROUPS, mask=exists, other=0.0), 0)
        tl.store(output + 2 + 2 * num_alternatives, num_better + 1)

    # `tops` holds each group's best logit that has not been reported. Equal ones go in the order of their ids.
    rank, last, last_id = 0, float("inf"), -1
    while rank < num_alternatives:
        best = tl.max(tops, 0)
        group = tl.min(tl.where(tops == best, groups, GROUPS - 1), 0)
        ids = group * GROUP + tl.arange(0, GROUP)
        values = tl.where(ids < VOCAB, finite(tl.load(logits + ids, mask=ids < VOCAB).to(tl.float32)), float("-inf"))
        last_id = tl.min(tl.where((values == best) & (ids > tl.where(best < last, -1, last_id)), ids, VOCAB - 1), 0)
        last = best
        is_left = (values < best) | ((values == best) & (ids > last_id))
        tops = tl.where(groups == group, tl.max(tl.where(is_left, values, float("-inf")), 0), tops)
        tl.store(output + 2 + rank, last_id.to(tl.float32))
        tl.store(output + 2 + num_alternatives + rank, _logprob(best, top, log_total, floor))
        rank += 1
