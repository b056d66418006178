"""The CPU backend: packed matmuls, attention in place, and layers compiled from their own code."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from ...errors import ModelError
from ...model.kv_cache import CacheSpec, KVSpec
from ...model.meta_model import MetaModel
from ...slow_paths import SlowPaths
from ..base import Backend, BuiltRunner, LayerSpecs, Platform, Runner
from ..reference.backend import ReferenceRunner
from ..verify import MismatchError, verify_layer
from .jit.compiler import openmp_parallel
from .jit.target import Target, host_target
from .linear import PackedLinearMethod
from .row_graph import RowGraph
from .runner import Chain, CompiledRunner, EagerRunner, PositionTable
from .tracing import trace_layer


def why_no_kernels(dtype: torch.dtype = torch.float32) -> str | None:
    if (target := host_target()) is None:
        return "the CPU kernels need AVX2 or NEON, Linux or macOS, and a security policy that allows executable memory"
    if dtype == torch.int8:
        return "the CPU kernels round to int8 only on x86" if target.vectors == "portable" else None
    return None if dtype == torch.float32 else "the CPU kernels compute only in float32, with --dtype auto or float32"


def verify_matmul() -> Target:
    """Builds a kernel, and raises unless its result is right."""
    method = PackedLinearMethod(torch.device("cpu"), torch.float32)
    method.verify(torch.empty(40, 64, dtype=torch.bfloat16, device="meta"))
    return method.target


def _apart_from(native: LayerSpecs, specs: list[CacheSpec]) -> list[CacheSpec]:
    """For a layer with the reference's attention, which cannot share a cache that the kernels lay out."""
    taken = {spec.owner for each in native.values() for spec in each if isinstance(spec, KVSpec)}
    return [replace(spec, owner=None) if isinstance(spec, KVSpec) and spec.owner in taken else spec for spec in specs]


class CpuBackend(Backend):
    name = "cpu"
    linear_method_type = PackedLinearMethod
    linear_method: PackedLinearMethod

    def __init__(self, platform: Platform, dtype: torch.dtype, quantization: str | None, slow_paths: SlowPaths) -> None:
        super().__init__(platform, dtype, quantization, slow_paths)
        if self.linear_method.rounds_inputs and quantization == "int8":
            raise ModelError("--quantize int8 rounds its inputs already, to 16 bits. Leave out --dtype int8.")

    def estimate_cache_specs(self, model: MetaModel, specs: LayerSpecs) -> LayerSpecs:
        return {index: list(map(self._native_spec, each)) for index, each in specs.items()}

    def build_runner(self, model: MetaModel, specs: LayerSpecs) -> BuiltRunner:
        method, roots = self.linear_method, [model.module, *(model.layers[index] for index in specs)]
        method.enable_kernels((module for root in roots for module in root.modules()), self.slow_paths)
        if openmp_parallel() is None:
            self.slow_paths.add("The kernels use one thread, because this PyTorch has no OpenMP pool.")
        positions = cache(lambda: PositionTable(model, list(specs)))
        compiled = self.slow_paths.attempt_layers(
            specs, "compiled", lambda index: self._compile(model, index, specs[index], positions())
        )
        native = self.slow_paths.attempt_layers(
            specs,
            "given native attention",
            lambda index: compiled[index][1] if index in compiled else self._try_eager(model, index, specs[index]),
        )
        if wide := [index for index, each in native.items() if each != list(map(self._native_spec, each))]:
            self.slow_paths.add(
                f"{len(wide)} of this stage's {len(specs)} layers keep their KV cache in float32, "
                f"such as layer {wide[0]}, because float16 changes their output too much."
            )
        specs = {index: _apart_from(native, each) for index, each in specs.items()}
        graphs, chain, needed = {index: graph for index, (graph, _) in compiled.items()}, Chain(), list[CacheSpec]()
        for (is_compiled, is_native), group in groupby(specs, key=lambda index: (index in graphs, index in native)):
            indices = list(group)
            own = [spec for index in indices for spec in native.get(index, specs[index])]
            plain = ReferenceRunner(model, indices[0], [model.layers[index] for index in indices])
            runner: Runner = EagerRunner(plain, method.target) if is_native else plain
            if is_compiled:
                runner = CompiledRunner(model, [graphs[index] for index in indices], positions(), method.target)
            chain.append(runner, len(own))
            needed += own
        return BuiltRunner(chain, needed, graphs)

    def build_head(self, model: MetaModel) -> Callable[[Tensor], Tensor]:
        return model.fast_logits

    def _compile(
        self, model: MetaModel, index: int, specs: list[CacheSpec], positions: PositionTable
    ) -> tuple[RowGraph, list[CacheSpec]]:
        graph = trace_layer(model.layers[index], positions.calls[index], positions.arguments, self.linear_method)
        runner = CompiledRunner(model, [graph], positions, self.linear_method.target)
        return graph, self._verify(runner, model, index, specs)

    def _try_eager(self, model: MetaModel, index: int, specs: list[CacheSpec]) -> list[CacheSpec]:
        return self._verify(EagerRunner(ReferenceRunner(model, index), self.linear_method.target), model, index, specs)

    def _verify(self, runner: Runner, model: MetaModel, index: int, specs: list[CacheSpec]) -> list[CacheSpec]:
        """Returns the cache that will serve. Some layers are right, but have keys too large for float16's digits."""
        verify_layer(runner, model, index, specs, self.platform, self.linear_method.rounds_inputs)
        if (narrow := list(map(self._native_spec, specs))) != specs:
            try:
                verify_layer(runner, model, index, narrow, self.platform)
            except MismatchError:
                return specs
        return narrow

    def _native_spec(self, spec: CacheSpec) -> CacheSpec:
        """Where activations are rounded anyway, a float32 cache would only be more for a step to read."""
        is_rounded = self.linear_method.rounds_inputs or self.quantization == "int8"
        return replace(spec, dtype=torch.float16) if is_rounded and isinstance(spec, KVSpec) else spec
