"""The CUDA backend: Triton attention and matmuls for any architecture, fused Llama layers, and graphs for decodes."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from ....comm.frames import Span
from ...model.hf_attention import AttentionInputs
from ...model.kv_cache import Batch, LayerCache, kv_caches, state_caches
from ...model.meta_model import MetaModel
from ...slow_paths import NoFastPath
from ..base import Backend, BuiltRunner, LayerSpecs, Runner
from ..llama import LlamaLayer, fuse_layers
from ..reference import attention as reference
from ..reference.backend import ReferenceRunner
from ..verify import KERNEL_LIMITS, noise, row_errors, trial_cache, verify, verify_layer
from .attention import build_metadata, paged_attention
from .fused_layer import FusedLayer
from .linear import CudaLinearMethod
from .platform import CudaPlatform
from .runner import GraphRunner, TritonRunner

# A prompt of two tiles in scattered blocks, its next token, and a sequence of one token.
_PROBE_SPANS = [Span(0, 0, 70, [4, 1, 5, 0, 3]), Span(0, 70, 71, [4, 1, 5, 0, 3]), Span(1, 0, 1, [2])]
_PROBE_BLOCKS = 6
_PROBE_WINDOW = 41  # a real window would reach past the spans


class CudaBackend(Backend):
    name = "cuda"
    linear_method_type = CudaLinearMethod
    num_scratch_blocks = 1  # for the rows that pad a step to the size of a graph
    platform: CudaPlatform

    def build_runner(self, model: MetaModel, specs: LayerSpecs) -> BuiltRunner:
        first, layers = min(specs), [model.layers[index] for index in specs]
        # First, so that the trials below do not widen every weight in PyTorch.
        modules = (module for root in (model.module, *layers) for module in root.modules())
        self.linear_method.enable_kernels(modules, self.slow_paths)
        runner: Runner = (plain := ReferenceRunner(model, first, layers))
        fused: dict[int, nn.Module] = {}
        otherwise = "Attention is plain PyTorch, with no fused layers or CUDA graphs."
        with self.slow_paths.attempt("the Triton attention kernel", otherwise):
            self._verify_attention(plain.probe()[0])
            runner = TritonRunner(plain)
        if isinstance(runner, TritonRunner):
            fused = fuse_layers(model, specs, self.slow_paths, lambda parts: self._fuse(model, parts, specs))
            runner = TritonRunner(ReferenceRunner(model, first, [fused.get(at, model.layers[at]) for at in specs]))
        return BuiltRunner(runner, [spec for each in specs.values() for spec in each], fused)

    def bind_cache(self, runner: Runner, model: MetaModel, cache: Sequence[LayerCache], inputs: Tensor) -> Runner:
        """Graphs are captured now, before the ring connects, because a posted NCCL receive would stall a capture."""
        if isinstance(runner, TritonRunner):  # the reference's attention takes its shapes from the sequences' lengths
            with self.slow_paths.attempt("CUDA graphs", "Decode steps run eagerly."):
                if self.platform.num_shards > 1:
                    raise NoFastPath("a stage's shards would have to record them together")
                if any(state_caches(cache)) or not cache:
                    raise NoFastPath("this stage has recurrent layers, or no attention")
                graphs = GraphRunner(runner, cache, inputs, model.context_limit, self.platform.graph_recorder())
                graphs.verify()
                return graphs
        return runner

    def _fuse(self, model: MetaModel, parts: LlamaLayer, specs: LayerSpecs) -> nn.Module:
        layer = FusedLayer(parts)
        runner = TritonRunner(ReferenceRunner(model, parts.index, [layer]))
        verify_layer(runner, model, parts.index, specs[parts.index], self.platform)
        return layer

    def _verify_attention(self, calls: list[AttentionInputs]) -> None:
        """Once for each kind of call that the layers make."""
        kinds = {
            (
                call.cache_spec,
                call.query.shape,
                call.query.dtype,
                call.is_chunked,
                call.softcap,
                call.sinks is None,
            ): call
            for call in calls
        }
        batch, metadata = Batch(_PROBE_SPANS, self.platform.device), build_metadata(_PROBE_SPANS)
        for call in kinds.values():
            query, key, value = (
                noise((batch.num_rows, *like.shape[1:]), seed).to(like)
                for seed, like in enumerate((call.query, call.key, call.value))
            )
            call = replace(call, query=query * 3, key=key, value=value, window=call.window and _PROBE_WINDOW)
            ours, theirs = kv_caches(trial_cache([call.cache_spec] * 2, _PROBE_BLOCKS, self.platform))
            actual = paged_attention(call, ours, metadata.on_device(metadata.words.to(batch.device)))
            expected = reference.paged_attention(call, theirs, reference.AttentionMetadata(batch))
            verify(row_errors(actual, expected).max(), KERNEL_LIMITS[value.dtype])
