"""How a fast piece is verified: it runs beside the reference on a probe, on this device, with this model's shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from ...comm.frames import Span
from ..model.hf_experts import uses_interface
from ..model.kv_cache import Batch, CacheSpec, KVSpec, LayerCache, StateSpec, state_caches, uniform_size
from ..model.meta_model import MetaModel
from ..slow_paths import NoFastPath
from .base import Platform, Runner
from .reference.backend import ReferenceRunner

# Of a row's relative error, by dtype: for one kernel, and for whole layers, in which rounding grows.
KERNEL_LIMITS = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 0.03}
LAYER_LIMITS = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}

_LAYER_ROWS = 12


class MismatchError(Exception):
    """A fast piece does not compute what the reference does."""


def row_errors(actual: Tensor, expected: Tensor, scale: Tensor | None = None) -> Tensor:
    """Each row's error, as a share of `scale`, or else of its own norm."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    errors: Tensor = (actual - expected).norm(dim=1)
    return errors / (expected.norm(dim=1).clamp_min(1e-20) if scale is None else scale)


def verify(error: Tensor, limit: float) -> None:
    if not error <= limit:  # NaN too
        raise MismatchError(f"a probe's result is off by {float(error):.2%}, where {limit:.2%} is allowed")


def verify_layer(
    fused: Runner,
    model: MetaModel,
    index: int,
    specs: Sequence[CacheSpec],
    platform: Platform,
    rounds_inputs: bool = False,
) -> None:
    """On a prompt and decodes. `specs` are the fast form's, and may be narrower than the reference's."""
    end, exact = min(_LAYER_ROWS, model.context_limit), model.dtype == torch.float32
    precision = torch.float16 if rounds_inputs else precision_of(specs, model)
    is_mixture = any(map(uses_interface, model.layers[index].modules()))
    prompt_end = end - (max(end // 3, 1) if is_mixture else 1)
    chunks = {0, prompt_end // 2 if any(isinstance(spec, StateSpec) for spec in specs) else 0}
    spans = [Span(0, start, stop, [0]) for start, stop in pairwise([*sorted(chunks), *range(prompt_end, end + 1)])]
    batch = Batch(spans, model.device)
    # In 16 bits only small inputs will do, or the rounding of the residual would hide what the layer adds to it.
    scales = torch.logspace(-3, 1, end)[:, None] if exact else 0.02
    inputs = (noise((end, model.layout.width)) * scales).to(model.device, model.dtype)
    hidden = inputs[:, : model.trace.hidden_size]
    inputs[:, model.trace.hidden_size :].clamp_(-1, 1)  # no norm follows for shared keys
    full = [replace(spec, dtype=model.dtype) if isinstance(spec, KVSpec) else spec for spec in specs]
    expected = ReferenceRunner(model, index).forward(inputs, batch, theirs := trial_cache(full, 1, platform)).float()
    if not expected.isfinite().all():
        raise NoFastPath("its output is not finite")
    actual = fused.forward(inputs, batch, ours := trial_cache(specs, 1, platform))
    added = (expected - inputs).norm(dim=1) + (1e-3 if exact else 0.1) * hidden.float().norm(dim=1)
    errors = row_errors(actual, expected, added)
    # Rounding can send a row to another expert, and in 16 bits can tip its attention from one key to another.
    # That excuses no NaN, and not all of the decodes, which have code of their own.
    if is_mixture and errors.isfinite().all():
        best = errors.sort().values[: -1 if precision == torch.float32 else end // 2]
        errors = torch.cat([best, errors[prompt_end:].min()[None]])
    verify(errors.max() if exact else errors.mean(), LAYER_LIMITS[precision])
    for error in state_errors(ours, theirs):
        verify(error, LAYER_LIMITS[precision])


def state_errors(actual: Sequence[LayerCache], expected: Sequence[LayerCache]) -> Iterator[Tensor]:
    """Of each recurrent state in the first slot. Over a probe's few rows, a wrong one can barely show in the output."""
    for ours, theirs in zip(state_caches(actual), state_caches(expected), strict=True):
        for name, states in theirs.tensors.items():
            yield row_errors(ours.tensors[name][:1], states[:1])[0]


def precision_of(specs: Sequence[CacheSpec], model: MetaModel) -> torch.dtype:
    """Of a layer that caches these."""
    return next((spec.dtype for spec in specs if isinstance(spec, KVSpec)), model.dtype)


def noise(shape: Sequence[int], seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def trial_cache(specs: Sequence[CacheSpec], num_blocks: int, platform: Platform) -> list[LayerCache]:
    """Full of NaN, which shows any read of a slot that was not written."""
    return [spec.allocate(uniform_size(num_blocks), platform.empty).fill(torch.nan) for spec in specs]
