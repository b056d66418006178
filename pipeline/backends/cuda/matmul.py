"""One Triton matmul for every kind of weight: dense or grouped by expert, packed or plain. And an embedding's lookup.

A program takes a tile of rows and a tile of outputs. Few rows give too few programs to fill a GPU, so the inputs are
then split between several (split-K), and a second kernel adds their sums in a fixed order.

For a mixture, a *pair* is a row with one of the experts that it visits. A kernel sorts the pairs into tiles of one
expert each. Every grid follows from shapes alone, so nothing waits for the device and a graph can replay it all.

With many rows it can be quicker to widen the weights in memory and leave the product to cuBLAS.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...quantization.tensor import QuantizedTensor
from .dequantize import load_weights, weight_arguments
from .hardware import AMPERE, SCRATCH_BYTES, capability, programs_to_fill


@dataclass(frozen=True)
class Tiling:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Few rows are bound by memory, and want long reads. Many are bound by arithmetic, and want each weight widened seldom.
_TILINGS = (Tiling(16, 64, 256, 4, 3), Tiling(64, 64, 128, 4, 3), Tiling(128, 128, 64, 8, 3))
# Without tensor cores, which Triton also does not use below sm_80. A tile's spare rows then cost as much as real ones.
_FLOAT32_TILINGS = (Tiling(1, 16, 256, 4, 1), Tiling(16, 64, 32, 8, 2))
_MAX_PLAIN_INPUTS = 128  # in a tile, since plain weights take more shared memory
_MAX_SPLITS = 16
_MIN_SPLIT_INPUTS = 512  # or a split's sums would cost more traffic than its weights
_SUM_COLUMNS = 512
_LOOKUP_COLUMNS = 512
_WIDENED_WEIGHTS = SCRATCH_BYTES // torch.float32.itemsize  # at a time
_SORT_PAIRS = 512  # that the sort looks at together
_SORTS = "_towline_sorts"


def tilings(dtype: torch.dtype, device: torch.device) -> tuple[Tiling, ...]:
    """Each is a kernel of its own. A step gets the first that has room for its rows, or else the last."""
    return _FLOAT32_TILINGS if dtype == torch.float32 or capability(device) < AMPERE else _TILINGS


def matmul(rows: Tensor, weight: Tensor | QuantizedTensor, bias: Tensor | None, tiling: Tiling | None = None) -> Tensor:
    """From [rows, inputs] to [rows, outputs]."""
    if rows.ndim != 2 or len(weight.shape) != 2:
        raise ValueError(f"cannot multiply rows {tuple(rows.shape)} by a matrix {tuple(weight.shape)}")
    _check_width(rows, weight)
    if isinstance(weight, QuantizedTensor) and weight.permutation is not None:
        rows = rows.index_select(1, weight.permutation)
    tiling = tiling or _choose_tiling(rows, len(rows))
    return _multiply(rows, weight, bias, tiling, triton.cdiv(len(rows), tiling.rows))


def widened_matmul(rows: Tensor, weight: Tensor | QuantizedTensor, bias: Tensor | None) -> Tensor:
    """As `matmul`, by cuBLAS, from a piece of the weights at a time in the rows' dtype."""
    _check_width(rows, weight)
    outputs, inputs = weight.shape
    result, step = rows.new_empty(len(rows), outputs), aligned_outputs(_WIDENED_WEIGHTS, inputs)
    for start in range(0, outputs, step):
        end = min(start + step, outputs)
        if isinstance(weight, Tensor):
            piece = weight[start:end].to(rows.dtype)
        else:
            piece = lookup(torch.arange(start, end, device=rows.device), weight, rows.dtype)
        torch.mm(rows, piece.T, out=result[:, start:end])
        del piece  # so that the next takes its memory
    return result if bias is None else result.add_(bias)


def aligned_outputs(num_weights: int, inputs: int) -> int:
    """Of a piece of about so many weights. With an odd number, cuBLAS is slower and Triton compiles another kernel."""
    return max(1, num_weights // inputs // 64) * 64


def grouped_matmul(
    rows: Tensor, weight: Tensor | QuantizedTensor, experts: Tensor, tiling: Tiling | None = None
) -> Tensor:
    """`experts` [rows, k] are those that each row visits. From [rows, 1 or k, inputs] to [rows, k, outputs]."""
    if rows.shape[:-1] not in (experts.shape, (len(experts), 1)):
        raise ValueError(f"cannot send rows {tuple(rows.shape)} to experts {tuple(experts.shape)}")
    _check_width(rows, weight)
    num_experts, outputs, _ = weight.shape
    if isinstance(weight, QuantizedTensor) and weight.permutation is not None:
        rows = rows.expand(*experts.shape, -1).gather(2, weight.permutation.long()[experts])
    # Room for twice an expert's even share, since routing is uneven.
    tiling = tiling or _choose_tiling(rows, 2 * experts.numel() // num_experts)
    sorts, sizes = vars(experts).get(_SORTS, {}), (num_experts, tiling.rows)
    pairs, tile_experts = sorts[sizes] = sorts.get(sizes) or sort_by_expert(experts, *sizes)
    pairs_per_row = experts.shape[1] // rows.shape[1]
    result = _multiply(rows.flatten(0, 1), weight, None, tiling, len(pairs), pairs, tile_experts, pairs_per_row)
    return result.view(*experts.shape, outputs)


def sorted_once(experts: Tensor) -> Tensor:
    """An alias for several grouped matmuls, which keeps the first one's sort for the others. Do not write to it."""
    alias = experts.view_as(experts)
    vars(alias)[_SORTS] = {}
    return alias


def lookup(ids: Tensor, weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """The weights of these outputs, [ids, inputs]."""
    outputs, inputs = weight.shape
    result = ids.new_empty(len(ids), inputs, dtype=dtype)
    with torch.cuda.device_of(ids):
        _lookup_kernel[len(ids), triton.cdiv(inputs, _LOOKUP_COLUMNS)](
            *(ids.contiguous(), weight.permutation, result, outputs),
            **weight_arguments(weight, _LOOKUP_COLUMNS),
            COLUMNS=_LOOKUP_COLUMNS,
        )
    return result


def sort_by_expert(experts: Tensor, num_experts: int, tile_rows: int) -> tuple[Tensor, Tensor]:
    """The pairs in each tile, as indices into the flattened `experts`, and each tile's expert. -1 marks what is unused.

    There are as many tiles as the worst routing would need.
    """
    num_pairs = experts.numel()
    num_tiles = (num_pairs + min(num_pairs, num_experts) * (tile_rows - 1)) // tile_rows
    pairs = experts.new_empty(num_tiles, tile_rows, dtype=torch.int32)
    tile_experts = pairs.new_empty(num_tiles)
    with torch.cuda.device_of(experts):
        _sort_kernel[(num_experts,)](
            *(experts.contiguous(), pairs, tile_experts, num_pairs, num_tiles),
            EXPERTS=num_experts,
            BINS=max(32, triton.next_power_of_2(num_experts)),
            TILE_ROWS=tile_rows,
            CHUNK=_SORT_PAIRS,
        )
    return pairs, tile_experts


def _check_width(rows: Tensor, weight: Tensor | QuantizedTensor) -> None:
    if rows.shape[-1] != weight.shape[-1]:
        raise ValueError(f"expected rows of {weight.shape[-1]} inputs, got shape {tuple(rows.shape)}")


def _choose_tiling(like: Tensor, num_rows: int) -> Tiling:
    choices = tilings(like.dtype, like.device)
    return next((tiling for tiling in choices if num_rows <= tiling.rows), choices[-1])


def _multiply(
    rows: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None,
    tiling: Tiling,
    row_tiles: int,
    pairs: Tensor | None = None,
    tile_experts: Tensor | None = None,
    pairs_per_row: int = 1,
) -> Tensor:
    num_results, (outputs, inputs) = len(rows) * pairs_per_row, weight.shape[-2:]
    result = rows.new_empty(num_results, outputs)
    if not result.numel():
        return result
    if isinstance(weight, Tensor) and tiling.rows > 1:
        tiling = replace(tiling, inputs=min(tiling.inputs, _MAX_PLAIN_INPUTS))
    num_tiles, num_steps = row_tiles * triton.cdiv(outputs, tiling.outputs), triton.cdiv(inputs, tiling.inputs)
    wanted = min(triton.cdiv(programs_to_fill(rows.device), num_tiles), _MAX_SPLITS, inputs // _MIN_SPLIT_INPUTS)
    split_steps = triton.cdiv(num_steps, max(1, wanted))
    num_splits = triton.cdiv(num_steps, split_steps)
    sums = rows.new_empty(num_splits * result.numel() if num_splits > 1 else 1, dtype=torch.float32)
    with torch.cuda.device_of(rows):
        _matmul_kernel[num_tiles, num_splits](
            *(rows.contiguous(), pairs, tile_experts, bias, result, sums),
            *(num_results, pairs_per_row, row_tiles, outputs, split_steps),
            **weight_arguments(weight, tiling.inputs),
            TILE_ROWS=tiling.rows,
            TILE_OUTPUTS=tiling.outputs,
            TILE_INPUTS=tiling.inputs,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if num_splits > 1:
            grid = (triton.cdiv(result.numel(), _SUM_COLUMNS),)
            _sum_kernel[grid](sums, result, result.numel(), num_splits, COLUMNS=_SUM_COLUMNS)
    return result


@triton.jit(do_not_specialize=["num_results", "pairs_per_row", "row_tiles", "split_steps"])
def _matmul_kernel(
    rows: tl.tensor,
    pairs: tl.tensor,
    tile_experts: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    num_results: tl.tensor,
    pairs_per_row: tl.tensor,
    row_tiles: tl.tensor,
    outputs: tl.tensor,
    split_steps: tl.tensor,
    codes: tl.tensor,
    high_codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    mins: tl.tensor,
    block_scales: tl.tensor,
    block_mins: tl.tensor,
    lifts: tl.tensor,
    INPUTS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    TABLE: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    BLOCK_TYPE: tl.constexpr,
    BLOCK_DIVIDES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    # Rows vary fastest, so that the programs which read the same weights run together.
    row_tile, output_tile, split = tl.program_id(0) % row_tiles, tl.program_id(0) // row_tiles, tl.program_id(1)
    output = output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    stored = tl.minimum(output, outputs - 1).to(tl.int64)  # spare outputs repeat the last one, and are not written
    target = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
    if pairs is None:
        source, valid = target, target < num_results
    else:
        expert = tl.load(tile_experts + row_tile)
        if expert < 0:
            return
        stored += expert.to(tl.int64) * outputs
        target = tl.load(pairs + target)
        source, valid = target // pairs_per_row, target >= 0

    # Transposed, because tensor cores take only their left operand from registers, which is where it is widened.
    # A single row needs no `tl.dot`: its products stay in registers, and are summed at the end.
    total = tl.full([TILE_OUTPUTS, TILE_INPUTS if TILE_ROWS == 1 else TILE_ROWS], 0.0, tl.float32)
    first = split * split_steps
    for step in range(first, tl.minimum(first + split_steps, (INPUTS + TILE_INPUTS - 1) // TILE_INPUTS)):
        at = step * TILE_INPUTS + tl.arange(0, TILE_INPUTS)[:, None]
        wanted = valid if INPUTS % TILE_INPUTS == 0 else valid & (at < INPUTS)
        values = tl.load(rows + source.to(tl.int64) * INPUTS + at, wanted, 0.0)
        weights = load_weights(
            stored, step * TILE_INPUTS, codes, high_codes, scales, zeros, mins, block_scales, block_mins, lifts,
            TILE_INPUTS, INPUTS, LOW_BITS, BITS, VALUES, TABLE, ZERO, GROUP, BLOCK, RUN,
            SCALE_TYPE, BLOCK_TYPE, BLOCK_DIVIDES,
        )  # fmt: skip
        if TILE_ROWS == 1:
            total += weights.to(tl.float32) * tl.trans(values).to(tl.float32)
        else:
            total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")

    if TILE_ROWS == 1:
        total = tl.sum(total, 1)[:, None]
    if bias is not None:
        total += tl.load(bias + output, (output < outputs) & (split == 0), 0.0).to(tl.float32)
    offset = (split.to(tl.int64) * num_results + target) * outputs + output
    if tl.num_programs(1) == 1:
        tl.store(result + offset, total, valid & (output < outputs))
    else:
        tl.store(sums + offset, total, valid & (output < outputs))


@triton.jit(do_not_specialize=["ids", "outputs"])
def _lookup_kernel(
    ids: tl.tensor,
    permutation: tl.tensor,
    result: tl.tensor,
    outputs: tl.tensor,
    codes: tl.tensor,
    high_codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    mins: tl.tensor,
    block_scales: tl.tensor,
    block_mins: tl.tensor,
    lifts: tl.tensor,
    INPUTS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    BITS: tl.constexpr,
    VALUES: tl.constexpr,
    TABLE: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    BLOCK_TYPE: tl.constexpr,
    BLOCK_DIVIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64), tl.program_id(1) * COLUMNS
    output = tl.minimum(tl.maximum(tl.load(ids + row), 0), outputs - 1).to(tl.int64)  # a bad id reads no stray memory
    weights = load_weights(
        output, start, codes, high_codes, scales, zeros, mins, block_scales, block_mins, lifts,
        COLUMNS, INPUTS, LOW_BITS, BITS, VALUES, TABLE, ZERO, GROUP, BLOCK, RUN, SCALE_TYPE, BLOCK_TYPE, BLOCK_DIVIDES,
    )  # fmt: skip
    column = start + tl.arange(0, COLUMNS)[None, :]
    target = column if permutation is None else tl.load(permutation + column, column < INPUTS, 0)
    tl.store(result + row * INPUTS + target, weights, column < INPUTS)


@triton.jit(do_not_specialize=["size", "num_splits"])
def _sum_kernel(
    sums: tl.tensor, result: tl.tensor, size: tl.tensor, num_splits: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    at = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)  # only a small result is split, so 32 bits will do
    total = tl.full([COLUMNS], 0.0, tl.float32)
    for split in range(num_splits):
        total += tl.load(sums + split * size + at, at < size, 0.0)
    tl.store(result + at, total, at < size)


@triton.jit(do_not_specialize=["experts", "num_pairs", "num_tiles"])
def _sort_kernel(
    experts: tl.tensor,
    pairs: tl.tensor,
    tile_experts: tl.tensor,
    num_pairs: tl.tensor,
    num_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A counting sort with a program for each expert. Each counts all the pairs itself, so none waits for another."""
    own, expert, lane = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, CHUNK)
    counts = tl.full([BINS], 0, tl.int32)
    for start in range(0, num_pairs, CHUNK):
        chosen = tl.load(experts + start + lane, start + lane < num_pairs, -1).to(tl.int32)
        counts += tl.histogram(chosen, BINS, (chosen >= 0) & (chosen < EXPERTS))
    tiles = (counts + TILE_ROWS - 1) // TILE_ROWS

    slot = tl.sum(tl.where(expert < own, tiles, 0), 0) * TILE_ROWS
    for start in range(0, num_pairs, CHUNK):
        is_own = tl.load(experts + start + lane, start + lane < num_pairs, -1) == own
        tl.store(pairs + slot + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + lane, is_own)
        slot += tl.sum(is_own.to(tl.int32), 0)
    spare = tl.arange(0, TILE_ROWS)
    tl.store(pairs + slot + spare, -1, spare < (TILE_ROWS - slot % TILE_ROWS) % TILE_ROWS)

    ends = tl.cumsum(tiles, 0)
    for tile in range(own, num_tiles, EXPERTS):
        owner = tl.sum((ends <= tile).to(tl.int32), 0)
        tl.store(tile_experts + tile, tl.where(owner < EXPERTS, owner, -1))
