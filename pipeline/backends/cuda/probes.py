"""Each fast piece against a plainer one, on this model's shapes and on this device. A probe raises if they differ."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ....comm.frames import BLOCK_SIZE, Span
from ...model import attention as plain
from ...model.attention import AttentionInputs
from ...model.batch import Batch
from ...model.cache import CacheShape, Pages
from ...model.runner import Runner, StockRunner
from ...model.selfcheck import LAYER_LIMITS, filled_cache
from ...scheduler.block_pool import num_blocks_for
from .attention import paged_attention
from .graphs import GraphRunner
from .int8 import Int8Linear, plain_product
from .matmul import PROBE_ROWS, int8_product
from .rows import encode

# Of a row's error, as a share of its size. Whole layers, in which rounding grows, have the self-check's limits.
_KERNEL_LIMITS = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 0.03}
# A prompt of two tiles in scattered blocks, its next token, and a sequence of one token.
_ATTENTION_SPANS = [Span(0, 0, 70, [4, 1, 5, 0, 3]), Span(0, 70, 71, [4, 1, 5, 0, 3]), Span(1, 0, 1, [2])]
_ATTENTION_WINDOW = 41  # a real window would reach past the spans
_LAYER_SPANS = [Span(0, 0, 10, [0]), Span(0, 10, 11, [0])]
_BLOCKS = 6  # that those spans name
_GRAPH_POSITIONS = 40


class MismatchError(Exception):
    """A fast piece does not compute what the plain one does."""


def probe_attention(layers: StockRunner, hidden_size: int, device: torch.device) -> None:
    """Once for each kind of call that the layers make."""
    kinds: dict[object, AttentionInputs] = {}

    def note(call: AttentionInputs) -> Tensor:
        kinds[call.cache_shape, call.query.shape, call.query.dtype, call.window, call.softcap, call.sinks is None] = (
            call
        )
        return call.new_output().zero_()

    layers.run_with(torch.ones(1, hidden_size, device=device), torch.zeros(1, dtype=torch.int64, device=device), note)
    batch, encoding = Batch(_ATTENTION_SPANS, device), encode(_ATTENTION_SPANS)
    for call in kinds.values():
        query, key, value = (
            _noise((batch.num_rows, *like.shape[1:]), seed).to(like)
            for seed, like in enumerate((call.query, call.key, call.value))
        )
        call = replace(call, query=query * 3, key=key, value=value, window=call.window and _ATTENTION_WINDOW)
        ours, theirs = filled_cache([call.cache_shape] * 2, _BLOCKS, device)
        actual = paged_attention(call, ours, encoding.table(encoding.words.to(device)))
        expected = plain.paged_attention(call, theirs, batch)
        _confirm(_errors(actual, expected).max(), _KERNEL_LIMITS[value.dtype])


def probe_product(linear: Int8Linear) -> None:
    for count in PROBE_ROWS:
        rows = _noise((count, linear.in_features), count).to(linear.codes.device, linear.dtype)
        operands = (rows, linear.codes, linear.scales, linear.bias)
        _confirm(_errors(int8_product(*operands), plain_product(*operands)).max(), _KERNEL_LIMITS[linear.dtype])


def probe_layer(fused: Runner, stock: Runner, shape: CacheShape, hidden_size: int, device: torch.device) -> None:
    batch = Batch(_LAYER_SPANS, device)
    # Small inputs, or in 16 bits the rounding of the sum would hide what the layer adds to them.
    inputs = (_noise((batch.num_rows, hidden_size), 0) * 0.02).to(device, shape.dtype)
    actual, expected = (
        runner.run(inputs, batch, filled_cache([shape], _BLOCKS, device)).float() for runner in (fused, stock)
    )
    added = (expected - inputs).norm(dim=1) + 0.1 * inputs.float().norm(dim=1)
    # The mean, because rounding can tip an odd row's attention from one key to another.
    _confirm(((actual - expected).norm(dim=1) / added).mean(), LAYER_LIMITS[shape.dtype])


def probe_graphs(graphs: GraphRunner, eager: Runner, cache: Sequence[Pages], blank: Tensor, context_limit: int) -> None:
    """Replays each graph on inputs and positions that it was not recorded with. Overwrites the first few blocks."""
    length = min(_GRAPH_POSITIONS, context_limit, len(cache[0].keys) - BLOCK_SIZE)
    blocks = list(reversed(range(num_blocks_for(length))))
    eager.run(_like(blank, length, 0), Batch([Span(0, 0, length, blocks)], blank.device), cache)
    for size in graphs.buckets:
        # Rows at one position have one input, so it does not matter whose keys are written last.
        positions = [length - 1 - row % length for row in range(size)]
        batch = Batch([Span(0, position, position + 1, blocks) for position in positions], blank.device)
        inputs = _like(blank, length, size)[positions]
        actual = graphs.run(inputs, batch, cache).clone()  # first, or the eager step would write its keys for it
        # These are the same kernels on the same shapes, so even a deep stage should agree.
        _confirm(_errors(actual, eager.run(inputs, batch, cache)).max(), LAYER_LIMITS[actual.dtype])


def _noise(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _like(blank: Tensor, rows: int, seed: int) -> Tensor:
    """Small activations, or ids that any vocabulary has."""
    noise = _noise((rows, *blank.shape[1:]), seed)
    return (noise * 0.02 if blank.is_floating_point() else (noise.abs() * 100).long() % 32).to(blank)


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    errors: Tensor = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-20)
    return errors


def _confirm(error: Tensor, limit: float) -> None:
    if not error <= limit:  # NaN too
        raise MismatchError(f"a probe's result is off by {float(error):.2%}, where {limit:.2%} is allowed")
