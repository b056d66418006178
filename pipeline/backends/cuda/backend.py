"""The CUDA backend: Triton attention and matmuls for any architecture, fused Llama layers, and graphs for decodes."""

from collections.abc import Sequence

from torch import Tensor, nn

from ...model.kv_cache import LayerCache, state_caches
from ...model.meta_model import MetaModel
from ...slow_paths import NoFastPath
from ..base import Backend, BuiltRunner, LayerSpecs, Runner
from ..llama import LlamaLayer, fuse_layers
from ..reference.backend import ReferenceRunner
from ..verify import verify_layer
from .attention_probe import verify_attention
from .fused_layer import FusedLayer
from .linear import CudaLinearMethod
from .platform import CudaPlatform
from .runner import GraphRunner, TritonRunner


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
            verify_attention(plain.probe()[0], self.platform)
            runner = TritonRunner(plain)
        if isinstance(runner, TritonRunner):
            fused = fuse_layers(model, specs, self.slow_paths, lambda parts: self._fuse(model, parts, specs))
            runner = TritonRunner(ReferenceRunner(model, first, [fused.get(at, model.layers[at]) for at in specs]))
        return BuiltRunner(runner, [spec for each in specs.values() for spec in each], fused)

    def bind_cache(
        self,
        runner: Runner,
        model: MetaModel,
        cache: Sequence[LayerCache],
        inputs: Tensor,
        chunk_size: int = 0,
        peers: object = None,
    ) -> Runner:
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
