"""The reference backend: the model's own `transformers` layers, with paged attention in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...model.hf_attention import Attend, AttentionInputs
from ...model.hf_mixers import Mix, MixerCall, MixerState
from ...model.kv_cache import Batch, CacheSpec, LayerCache, kv_caches, kv_kinds
from ...model.meta_model import MetaModel
from ..base import Backend, BuiltRunner, LayerSpecs
from .attention import AttentionMetadata, paged_attention
from .linear import ReferenceLinearMethod
from .recurrent import Mixing


class ReferenceBackend(Backend):
    name = "reference"
    linear_method_type = ReferenceLinearMethod

    def build_runner(self, model: MetaModel, specs: LayerSpecs) -> BuiltRunner:
        runner = ReferenceRunner(model, min(specs), [model.layers[index] for index in specs])
        return BuiltRunner(runner, [spec for each in specs.values() for spec in each])


class ReferenceRunner:
    """Calls layers as the model's own forward would."""

    def __init__(self, model: MetaModel, first: int, layers: Sequence[nn.Module] | None = None) -> None:
        """`layers` stand for the model's from `first` on. By default it runs that one layer of the model."""
        self._model = model
        self._first = first
        self._layers = layers or [model.layers[first]]

    def forward(self, inputs: Tensor, batch: Batch, cache: Sequence[LayerCache]) -> Tensor:
        return self.forward_with(inputs, batch.positions, paged_attend(batch, cache), Mixing(batch, cache))

    def forward_with(self, inputs: Tensor, positions: Tensor, attend: Attend, mix: Mix) -> Tensor:
        embedded = inputs.is_floating_point()
        ids = torch.zeros_like(positions) if embedded else inputs
        calls = self._model.outer.layer_calls(ids, positions, self._first + len(self._layers))[self._first :]
        # A copy, because a layer may work in place.
        hidden = inputs[None].to(calls[0].hidden.dtype, copy=True) if embedded else calls[0].hidden
        for layer, call in zip(self._layers, calls, strict=True):
            hidden = call.apply(layer, hidden, attend, mix)
        return hidden[0]

    def probe(self) -> tuple[list[AttentionInputs], list[CacheSpec]]:
        """What the layers give to attention, and all that they cache, in order, on one token's way through them."""
        calls, specs = [], list[CacheSpec]()

        def attend(inputs: AttentionInputs) -> Tensor:
            calls.append(inputs)
            specs.append(inputs.cache_spec)
            return inputs.new_output().zero_()

        def mix(call: MixerCall) -> Tensor:
            output = call.run(call.hidden[None], state := MixerState({}))
            specs.append(state.spec)
            return output[0]

        hidden = torch.ones(1, self._model.layout.width, device=self._model.device)
        self.forward_with(hidden, hidden.new_zeros(1, dtype=torch.int64), attend, mix)
        return calls, specs


def paged_attend(batch: Batch, cache: Sequence[LayerCache]) -> Attend:
    """For one step of some layers, whose calls take the keys and values among `cache` in order."""
    caches = kv_caches(cache)
    metadata = {kind: AttentionMetadata(batch.as_seen_by(own)) for kind, own in kv_kinds(cache).items()}
    return lambda inputs: paged_attention(inputs, own := next(caches), metadata[own.is_windowed])
