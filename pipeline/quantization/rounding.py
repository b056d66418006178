"""`--quantize`: rounds a checkpoint's 16-bit matrices as they load, with no calibration data.

A replacement worker rounds the same layers again, and must get the same codes on whatever device it has. So each step
here is one correctly rounded float32 operation, and every sum is of integers small enough to be exact in any order.
Nothing is divided by a constant, because a GPU would multiply by its reciprocal instead.
"""

import math
import re
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tensor import QuantizedTensor, Scheme

QUANTIZATIONS = ("int8", "int4")
Role = Literal["linear", "experts", "embedding", "head"]

_MIN_SIDE = 16  # a narrower matrix is a gate, and rounding it would save nothing
_ROUTER = re.compile(r"router|\.(gate|wg)\.weight$")
_VALUES = re.compile(r"\.(v_proj|wv|value|kv_a_proj_with_mqa|kv_b_proj)\.weight$")
_ATTENTION = re.compile(r"attn|attention")
_LAYER = re.compile(r"\.(\d+)\.")
_SMALL = 1 << 20  # weights. Up to this size, another bit removes much error for few bytes.
_MAX_BITS = 6

_GROUP_SIZE = 32
_BLOCK_SIZES = (256, 128)  # with smaller blocks, two levels of scale take as many bytes as one
# For each width of code, the steps by which a trial grid is narrower than its group's range. Narrower grids clip.
_TRIALS = {4: (-0.75, -0.25, 0.25, 0.75, 1.25), 5: (-1.5, -0.75, -0.25, 0.25, 1.0), 6: (-2.0, -1.25, -0.5, 0.0, 0.5)}
_RESOLUTION = 4096  # of a group's range, in the search. Times the group's size and the largest code, it is under 2^24.
_TINY, _HUGE = 1e-30, 1e37  # between these, no scale is subnormal and no range overflows

# Weights rounded at a time: few enough for a core's L2 cache, and enough to hide a GPU's launches.
_PIECE_PER_THREAD, _GPU_PIECE = 1 << 16, 1 << 22


def choose_scheme(
    quantization: str, name: str, role: Role, shape: torch.Size, num_layers: int, num_shards: int = 1
) -> Scheme | None:
    """For the matrix or stack of that name, or None if it stays as it is.

    `shape` is that of one of its `num_shards` slices, which get the bits that the whole would.
    """
    outputs, inputs = shape[-2:]
    # A router's error changes which experts run. An MLP's projection may be called "gate" too, but it widens.
    if min(outputs, inputs) < _MIN_SIDE or (role == "linear" and outputs <= inputs and _ROUTER.search(name)):
        return None
    if quantization == "int8":
        scheme = Scheme(name="int8", bits=8, group_size=inputs, scale_dtype=torch.float32, zero=128)
        return None if role == "embedding" else scheme
    bits = _choose_bits(name, role, shape.numel() * num_shards, num_layers)
    block_size = next((size for size in _BLOCK_SIZES if inputs % size == 0), 0)
    # Zeros, not mins, keep 0 on the grid. The weights that meet a model's few huge activations are mostly near 0.
    return Scheme(
        name=f"int{bits}",
        bits=bits,
        group_size=_GROUP_SIZE,
        zero=None,
        scale_dtype=torch.uint8 if block_size else torch.bfloat16,
        block_size=block_size,
        block_dtype=torch.bfloat16,
    )


def _choose_bits(name: str, role: Role, num_weights: int, num_layers: int) -> int:
    """Four, and more where an error adds the most KL divergence for each byte."""
    if role in ("embedding", "head"):  # alike, so that a tied pair is held once
        return _MAX_BITS
    bits = 4 + (role == "linear" and num_weights <= _SMALL) + bool(_VALUES.search(name))
    if (layer := _LAYER.search(name)) and not _ATTENTION.search(name):
        bits += 2 * (int(layer[1]) >= num_layers - 2)  # the last two MLPs all but write the logits
    return min(bits, _MAX_BITS)


def round_weight(weight: Tensor, scheme: Scheme, device: torch.device) -> QuantizedTensor:
    """`weight` is [outputs, inputs] or [experts, outputs, inputs]. The work is done on `device`, a piece at a time."""
    if weight.is_meta:
        return QuantizedTensor.empty(scheme, weight.shape, "meta")
    rounded = QuantizedTensor.empty(scheme, weight.shape, device)
    round_rows = _round_by_row if scheme.bits == 8 else _round_by_group
    piece = _PIECE_PER_THREAD * torch.get_num_threads() if device.type == "cpu" else _GPU_PIECE
    step = max(1, piece // weight.shape[-1])
    stack = [(weight, rounded)] if weight.ndim == 2 else [(each, rounded.expert(at)) for at, each in enumerate(weight)]
    for source, target in stack:
        for start in range(0, len(source), step):
            rows = slice(start, start + step)
            for name, part in round_rows(source[rows].to(device).float(), scheme).parts.items():
                target.parts[name][rows] = part
    return rounded


def _round_by_row(rows: Tensor, scheme: Scheme) -> QuantizedTensor:
    scales = rows.abs().amax(dim=1, keepdim=True).clamp_min(_TINY) * (1 / 127)
    return QuantizedTensor.from_codes(scheme, (rows / scales).round_().add_(128).to(torch.uint8), scales=scales)


def _round_by_group(rows: Tensor, scheme: Scheme) -> QuantizedTensor:
    num_rows, inputs = rows.shape
    # A broken checkpoint must still look broken to the self-check, so infinities are not clamped.
    rows = rows.nan_to_num(math.nan, math.nan, math.nan).clamp_(-_HUGE, _HUGE)
    groups = pad(rows, (0, -inputs % _GROUP_SIZE)).reshape(-1, _GROUP_SIZE)
    scales, zeros = _search_grids(groups.T.contiguous(), scheme.bits)
    parts, scales = _round_scales(scales.view(num_rows, -1), scheme)
    codes = (groups / scales.view(-1, 1)).round_().add_(zeros[:, None]).clamp_(0, (1 << scheme.bits) - 1)
    parts["zeros"] = zeros.view(num_rows, -1).to(torch.uint8)
    # Through int16, because a CPU converts floats to bytes one at a time.
    codes = codes.to(torch.int16).to(torch.uint8).view(num_rows, -1)[:, :inputs]
    return QuantizedTensor.from_codes(scheme, codes, None, **parts)


def _search_grids(columns: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The scale and zero of the trial with the least squared error. A group is a column, so that its sums vectorise."""
    top = (1 << bits) - 1
    low, high = columns.amin(dim=0).clamp_max_(0), columns.amax(dim=0).clamp_min_(0)
    unit = (high - low).clamp_min_(_TINY) * (1 / _RESOLUTION)
    weights, below_zero = (columns / unit).round_(), (-low / unit).round_()
    values, products = torch.empty_like(weights), torch.empty_like(weights)
    trials = []
    for clipped in _TRIALS[bits]:
        steps_per_unit = (top + clipped) / _RESOLUTION
        zeros = (below_zero * steps_per_unit).sub_(clipped / 2).round_().clamp_(0, top)
        torch.mul(weights, steps_per_unit, out=values).round_().clamp_min_(-zeros).clamp_max_(top - zeros)
        trials.append([zeros, torch.mul(values, weights, out=products).sum(dim=0), values.mul_(values).sum(dim=0)])
    zeros, dots, squares = (torch.stack(each, dim=1) for each in zip(*trials, strict=True))
    scales = dots / squares.clamp_min_(1)  # by least squares, which takes `scales * dots` off the squared error
    best = (scales * dots).argmax(dim=1, keepdim=True)
    return (scales.gather(1, best)[:, 0] * unit).clamp_min_(_TINY), zeros.gather(1, best)[:, 0]


def _round_scales(scales: Tensor, scheme: Scheme) -> tuple[dict[str, Tensor], Tensor]:
    """The parts that hold these scales, [rows, groups], and the scales that those parts give back."""
    if not scheme.block_size:
        stored = scales.to(scheme.scale_dtype)
        return {"scales": stored}, stored.float()
    blocks = scales.unflatten(1, (-1, scheme.block_size // _GROUP_SIZE))
    block_scales = (blocks.amax(dim=2, keepdim=True) * (1 / 254)).to(scheme.block_dtype)  # which may round down
    multiples = (blocks / block_scales.float()).round_().clamp_(1, 255)
    parts = {"scales": multiples.flatten(1).to(torch.uint8), "block_scales": block_scales[..., 0]}
    return parts, (multiples * block_scales.float()).flatten(1)
