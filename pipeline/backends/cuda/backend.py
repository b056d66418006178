"""The CUDA backend: Triton attention, mixers and matmuls for any architecture, fused Llama layers, and CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from ...model.host_free import keep_off_host
from ...model.kv_cache import LayerCache, state_caches
from ...model.meta_model import MetaModel
from ..base import ALONE, BuiltRunner, LayerSpecs, Peers, Runner
from ..llama import LlamaLayer, fuse_layers
from ..reference.backend import ReferenceRunner
from ..reference.recurrent import Mixing
from ..verify import verify_layer
from . import head as lm_head
from .attention_probe import choose_attention
from .experts import fuse_experts
from .fused_layer import FusedLayer
from .graph_capture import GraphCapture, Refused
from .linear import CudaLinearMethod
from .platform import CudaPlatform
from .recurrent import has_mixer_kernels, kernel_mixing
from .runner import GraphRunner, TritonRunner
from .sampling import TritonSampling
from .sizes import CudaSizes, decode_shapes, prefill_shapes
from .timing import verify_layer_speed


class CudaBackend(CudaSizes):
    name = "cuda"
    linear_method_type = CudaLinearMethod
    platform: CudaPlatform

    def build_runner(self, model: MetaModel, specs: LayerSpecs) -> BuiltRunner:
        first, layers = min(specs), [model.layers[index] for index in specs]
        cache_specs = [spec for each in specs.values() for spec in each]
        # First, so that the trials below do not widen every weight in PyTorch.
        modules = (module for root in (model.module, *layers) for module in root.modules())
        self.linear_method.enable_kernels(modules, self.slow_paths)
        keep_off_host(model)
        plain, attention = ReferenceRunner(model, first, layers), None
        otherwise = "Attention is plain PyTorch, with no fused layers or CUDA graphs."
        with self.slow_paths.attempt("the Triton attention kernel", otherwise):
            attention = choose_attention(plain.probe()[0], self.platform, self.slow_paths)
        if attention is None:
            return BuiltRunner(plain, cache_specs)
        fuse_experts(layers, self.slow_paths)
        mixing = kernel_mixing if has_mixer_kernels(model, specs, self.platform, self.slow_paths) else Mixing
        fused = fuse_layers(model, specs, self.slow_paths, lambda parts: self._fuse(model, parts, specs))
        if fused and not self._is_fused_as_fast(model, *next(iter(fused.items())), specs):
            fused = {}
        whole = [index for index, layer in fused.items() if layer.is_whole]  # the others still need the self-check
        layers = [fused.get(index, model.layers[index]) for index in specs]
        return BuiltRunner(TritonRunner(model, first, layers, attention, mixing), cache_specs, whole)

    def build_head(self, model: MetaModel) -> Callable[[Tensor], Tensor]:
        return model.fast_logits

    def bind_head(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Callable[[Tensor], Tensor]:
        with self.slow_paths.attempt("CUDA graphs for the LM head", "It runs eagerly."):
            graphs = lm_head.GraphHead(head, hidden, self.platform.graph_recorder())
            graphs.verify()
            return graphs
        return head

    def sampling_kernels(self) -> TritonSampling:
        return TritonSampling()

    def copies_states(self, runner: Runner) -> bool:
        """Shards may yet have to run their mixers' own code."""
        return not isinstance(runner, TritonRunner) or runner.mixing is Mixing or self.platform.num_shards > 1

    def bind_cache(
        self,
        runner: Runner,
        model: MetaModel,
        cache: Sequence[LayerCache],
        inputs: Tensor,
        chunk_size: int = 0,
        peers: Peers = ALONE,
    ) -> Runner:
        """Graphs are captured now, before the ring connects, because a posted NCCL receive would stall a capture."""
        if not isinstance(runner, TritonRunner):  # the reference's attention takes its shapes from the lengths
            peers.gather("its attention is plain PyTorch")
            return runner
        decodes, prefills = decode_shapes(len(inputs)), prefill_shapes(len(inputs), chunk_size)
        capture, graphs = GraphCapture(model, inputs, self.platform, peers), None
        try:
            with self._attempt("CUDA graphs", "Every step runs eagerly."):
                graphs = capture.create_runner(runner, cache, max(decodes + prefills).num_rows)
                capture.add(graphs, decodes)
            with self._attempt("CUDA graphs for prompts", "Steps that hold a prompt's chunk run eagerly."):
                if graphs and graphs.graphs:
                    capture.add(graphs, capture.worthwhile(graphs, prefills))
        except BaseException:
            self.unbind_cache(graphs or runner)  # a traceback would keep them, and NCCL's abort waits for them to go
            raise
        # A shard without the mixers' kernels fails that first vote. Their own code makes other all-reduces.
        if not graphs and self.platform.num_shards > 1 and runner.mixing is kernel_mixing and any(state_caches(cache)):
            runner.mixing = Mixing
            self.slow_paths.add("Recurrent layers run their own code, because another shard's may have to.")
        if not graphs or not graphs.graphs:
            return runner
        if graphs.max_length < model.context_limit:
            self.slow_paths.add(f"Steps that hold a sequence of over {graphs.max_length:,} tokens run eagerly.")
        return graphs

    def unbind_cache(self, runner: Runner) -> None:
        if isinstance(runner, GraphRunner):
            runner.graphs.clear()

    @contextmanager
    def _attempt(self, piece: str, otherwise: str) -> Iterator[None]:
        """Falls back only where the shards have agreed to. After any other error they may be out of step."""
        reason = None
        try:
            yield
        except Refused as refused:
            reason = refused.reason
        with self.slow_paths.attempt(piece, otherwise):
            if reason:
                raise reason

    def _fuse(self, model: MetaModel, parts: LlamaLayer, specs: LayerSpecs) -> FusedLayer:
        layer = FusedLayer(parts)
        verify_layer(TritonRunner(model, parts.index, [layer]), model, parts.index, specs[parts.index], self.platform)
        return layer

    def _is_fused_as_fast(self, model: MetaModel, index: int, layer: nn.Module, specs: LayerSpecs) -> bool:
        """One layer stands for them all."""
        with self.slow_paths.attempt("fused layers", "The model's own code runs them."):
            ours, theirs = (TritonRunner(model, index, [each]) for each in (layer, model.layers[index]))
            verify_layer_speed(ours, theirs, model, specs[index], self.platform)
            return True
        return False
