"""The CPU backend: packed matmuls for every architecture, and fused kernels for Llama layers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...errors import ModelError
from ...model.kv_cache import Batch, CacheSpec, LayerCache
from ...model.meta_model import MetaModel
from ...slow_paths import NoFastPath
from ..base import Backend, BuiltRunner, LayerSpecs, Runner
from ..llama import LlamaLayer, fuse_layers, probe_calls, recognize, rotary_of
from ..reference.backend import ReferenceRunner
from ..verify import KERNEL_LIMITS, MismatchError, noise, row_errors, verify, verify_layer
from .fused_layer import FusedLayer, FusedLayers
from .int8 import Int8LinearMethod
from .jit.compiler import openmp_parallel
from .jit.target import Target, host_target
from .linear import PackedLinearMethod

_ROTARY_PAGE = 512  # positions


def why_no_kernels(dtype: torch.dtype = torch.float32) -> str | None:
    if host_target() is None:
        return "the CPU kernels need AVX2 or NEON, Linux or macOS, and a security policy that allows executable memory"
    return None if dtype == torch.float32 else "the CPU kernels compute only in float32, with --dtype auto or float32"


def verify_matmul(method: type[PackedLinearMethod] = PackedLinearMethod, dtype: torch.dtype = torch.bfloat16) -> Target:
    """Builds the kernel for weights that are stored in `dtype`, and raises unless its result is right."""
    rows, weight = noise((5, 64)), (40 * noise((40, 64), 1)).round().clamp(-127, 127)
    weight[:, 0] = 127  # every format holds such integers exactly
    linear = method(rows.device).create(weight.to(dtype), None)
    verify(row_errors(linear(rows), rows @ weight.T).max(), KERNEL_LIMITS[torch.float32])
    return linear.matrix.target


class CpuBackend(Backend):
    name = "cpu"
    linear_methods = {None: PackedLinearMethod, "int8": Int8LinearMethod}  # noqa: RUF012
    linear_method: PackedLinearMethod

    def estimate_cache_specs(self, model: MetaModel, specs: LayerSpecs) -> LayerSpecs:
        estimated = dict(specs)
        for call in probe_calls(model):
            with suppress(NoFastPath):
                if all(self.linear_method.accepts(linear.weight) for linear in recognize(model, call).linears):
                    estimated[call.index] = [self._fused_spec(specs[call.index][0])]
        return estimated

    def build_runner(self, model: MetaModel, specs: LayerSpecs) -> BuiltRunner:
        try:
            for dtype in self.linear_method.stored_dtypes:
                verify_matmul(type(self.linear_method), dtype)
        except MismatchError as error:  # the weights are packed already, so there is nothing to fall back to
            raise ModelError(f"The CPU's matmul kernel is wrong here: {error}. Use --backend reference.") from error
        if openmp_parallel() is None:
            self.slow_paths.add("The kernels use one thread, because this PyTorch has no OpenMP pool.")
        fused = fuse_layers(model, specs, self.slow_paths, lambda parts: self._fuse(model, parts, *specs[parts.index]))
        chain, needed = _Chain(), []
        for kind, group in groupby(specs, key=lambda index: fused[index].kind if index in fused else None):
            indices = list(group)
            own = [spec for index in indices for spec in specs[index]]
            if kind is None:
                chain.append(ReferenceRunner(model, indices[0], [model.layers[index] for index in indices]), len(own))
                needed += own
            else:
                chain.append(FusedRunner(model, [fused[index] for index in indices]), len(own))
                needed += map(self._fused_spec, own)
        return BuiltRunner(chain, needed, fused)

    def build_head(self, model: MetaModel) -> Callable[[Tensor], Tensor]:
        return model.fast_logits

    def _fuse(self, model: MetaModel, parts: LlamaLayer, spec: CacheSpec) -> FusedLayer:
        layer = FusedLayer.of(parts)
        runner = FusedRunner(model, [layer])
        # First with an exact cache, which lets the limit be tight, and then with the one that will serve.
        for each in dict.fromkeys([spec, self._fused_spec(spec)]):
            verify_layer(runner, model, parts.index, each, self.platform)
        return layer

    def _fused_spec(self, spec: CacheSpec) -> CacheSpec:
        return replace(spec, dtype=self.linear_method.format.cache_dtype)


class FusedRunner:
    """The kernels lay the cache out in their own order, so no other runner may share it."""

    def __init__(self, model: MetaModel, layers: Sequence[FusedLayer]) -> None:
        self._model = model
        self._layers = layers
        self._bound: WeakKeyDictionary[LayerCache, FusedLayers] = WeakKeyDictionary()  # each is freed with its cache
        # The model's own cos and sin by position, since asking it again costs as much as a small layer.
        self._rotary = torch.empty(2, model.context_limit, layers[0].parts.head_dim)  # takes memory only as it fills
        self._num_positions = 0

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        if cache[0] not in self._bound:
            self._bound[cache[0]] = FusedLayers(self._layers, cache)
        hidden = inputs if inputs.is_floating_point() else self._model.fast_embed(inputs, batch.positions)
        self._extend_rotary(max(span.end for span in batch.spans))
        cos, sin = self._rotary.index_select(1, batch.positions)
        return self._bound[cache[0]].forward(batch.spans, hidden.float(), cos, sin)

    def _extend_rotary(self, end: int) -> None:
        for start in range(self._num_positions, end, _ROTARY_PAGE):
            positions = torch.arange(start, min(start + _ROTARY_PAGE, self._model.context_limit))
            calls = self._model.outer.layer_calls(positions * 0, positions, self._layers[0].parts.index + 1)
            self._rotary[:, positions] = torch.stack(rotary_of(calls[-1]))
            self._num_positions += len(positions)


class _Chain:
    """Runners for consecutive layers, one after another."""

    def __init__(self) -> None:
        self.runners: list[tuple[Runner, slice]] = []  # each with its part of the cache

    def append(self, runner: Runner, num_caches: int) -> None:
        start = self.runners[-1][1].stop if self.runners else 0
        self.runners.append((runner, slice(start, start + num_caches)))

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        for runner, own in self.runners:
            inputs = runner.forward(inputs, batch, cache[own])
        return inputs
