"""The last guard against a model that would be served wrong: packed and chunked must equal alone.

Each layer is checked by itself, on the same inputs both ways. Over a whole stage, rounding would grow until no
limit could tell a noisy model from a broken one.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ...comm.frames import Span
from ..errors import UnsupportedError
from .attention import AttentionInputs
from .batch import Batch
from .cache import CacheShape, Pages, allocate
from .runner import Runner, StockRunner
from .shell import Shell

_LENGTH = 12
# Two sequences take turns in very short spans, so that most rows have a stranger in the row before them.
_STEPS = [
    [Span(sequence, start, end, [sequence]) for start, end in pairwise(cuts) for sequence in (0, 1)]
    for cuts in ((0, 2, 3, 4, 5), (5, 6, 7, 10, 11, _LENGTH))
]
# Of the typical row's error, as a share of what the layer added to that row.
LAYER_LIMITS = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


def cache_shapes(runner: StockRunner, hidden_size: int, device: torch.device) -> list[CacheShape]:
    """What the runner's layers need cached, as seen from one token's way through them."""
    shapes = []

    def note(inputs: AttentionInputs) -> Tensor:
        shapes.append(inputs.cache_shape)
        return inputs.new_output().zero_()

    runner.run_with(torch.ones(1, hidden_size, device=device), torch.zeros(1, dtype=torch.int64, device=device), note)
    if not shapes:
        raise UnsupportedError("one of its layers does not use the attention interface of transformers")
    return shapes


def check_layer(runner: Runner, shapes: list[CacheShape], hidden_size: int, device: torch.device) -> None:
    # Small inputs, or in 16 bits the rounding of the sum would hide what the layer adds to them.
    inputs = torch.randn(2, _LENGTH, hidden_size, generator=torch.Generator().manual_seed(0)).mul(0.02).to(device)
    cache = filled_cache(shapes, 2, device)
    packed = torch.empty_like(inputs)
    for spans in _STEPS:
        rows = torch.cat([inputs[span.sequence, span.start : span.end] for span in spans])
        outputs = runner.run(rows, Batch(spans, device), cache).split([span.end - span.start for span in spans])
        for span, output in zip(spans, outputs, strict=True):
            packed[span.sequence, span.start : span.end] = output
    whole = Batch([Span(0, 0, _LENGTH, [0])], device)
    alone = torch.stack([runner.run(sequence, whole, filled_cache(shapes, 2, device)) for sequence in inputs])
    if not alone.isfinite().all():
        raise FloatingPointError
    added = (alone - inputs).norm(dim=-1) + 0.1 * inputs.norm(dim=-1)
    # The median, because rounding can send an odd row to another expert.
    error = ((packed - alone).norm(dim=-1) / added).median()
    if not error <= max(LAYER_LIMITS[shape.dtype] for shape in shapes):
        raise UnsupportedError(f"a layer's output changes by {float(error):.1%} when sequences are packed and chunked")


def check_embedding(shell: Shell, vocab_size: int, device: torch.device) -> None:
    """Learned positions must follow the position ids, and start where the model starts them when given none."""
    positions = torch.arange(_LENGTH, device=device)
    ids = (positions + vocab_size // 2) % vocab_size
    alone = shell.embed(ids, None).float()
    backwards = shell.embed(ids.flip(0), positions.flip(0))
    if not alone.isfinite().all():
        raise FloatingPointError
    if (backwards.flip(0) - alone).norm() > LAYER_LIMITS[backwards.dtype] / 10 * alone.norm():
        raise UnsupportedError("its embedding does not follow position ids, which packed sequences need")


def check_head(shell: Shell, hidden_size: int, device: torch.device) -> None:
    if shell.logits(torch.linspace(-1, 1, hidden_size, device=device)[None]).isnan().any():
        raise FloatingPointError


def filled_cache(
    shapes: Sequence[CacheShape], blocks: int, device: torch.device, value: float = torch.nan
) -> list[Pages]:
    """For a trial. NaN shows any read of a slot that was not written."""
    cache = allocate(shapes, blocks, device)
    for pages in cache:
        pages.keys.fill_(value)
        pages.values.fill_(value)
    return cache
