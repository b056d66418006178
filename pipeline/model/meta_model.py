"""The meta model: a `transformers` model with no weights in it, cut into an outer model and its layers."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...comm.messages import Layers
from ..checkpoint.checkpoint import Checkpoint
from ..errors import UnsupportedError, as_unsupported
from ..quantization.tensor import Weight
from . import hf_attention
from .config_checks import check_config
from .hf_mixers import mixers_of
from .outer_model import OuterModel, with_scaling
from .row_layout import RowLayout
from .text_model import build_text_model, placeholder_ids
from .trace import Trace, trace_model

_PROBE_ROWS = 4


class WeightSlice(Protocol):
    """The part of a stored tensor that a weight holds, if that is not all of it."""

    @property
    def stored_shape(self) -> torch.Size: ...

    def take(self, stored: Weight) -> Weight: ...


@dataclass(frozen=True, slots=True)
class WeightSpec:
    """One weight that the model expects from a checkpoint, and where it goes."""

    module: nn.Module
    attribute: str
    shape: torch.Size
    dtype: torch.dtype
    tied: tuple[str, ...]  # the other names of the same weight
    slice: WeightSlice | None = None

    @property
    def stored_shape(self) -> torch.Size:
        return self.slice.stored_shape if self.slice else self.shape

    def assign(self, tensor: Tensor) -> None:
        is_parameter = isinstance(getattr(self.module, self.attribute), nn.Parameter)
        setattr(self.module, self.attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def assign_placeholder(self, device: torch.device) -> None:
        """Zeros that take no memory, so that the outer model runs on a stage that lacks this weight."""
        self.assign(torch.zeros((), dtype=self.dtype, device=device).expand(self.shape))


@dataclass(frozen=True, kw_only=True)
class MetaModel:
    """The loader then fills in the weights of one stage."""

    name: str  # the checkpoint's
    architecture: str
    module: PreTrainedModel  # with placeholders for its weights, and stubs for its layers
    outer: OuterModel
    layers: list[nn.Module]  # on the meta device
    layers_name: str  # such as "model.layers"
    weights: dict[str, WeightSpec]  # by their names in the uncut model
    trace: Trace
    context_limit: int
    dtype: torch.dtype
    device: torch.device
    layers_only: bool = False  # a stage holds neither the embedding nor the head, whatever its layers

    @property
    def layout(self) -> RowLayout:
        assert self.outer.layout
        return self.outer.layout

    def layer_weights(self, index: int) -> list[str]:
        return [name for name in self.weights if name.startswith(f"{self.layers_name}.{index}.")]

    def has_embedding(self, layers: Layers) -> bool:
        return layers[0] == 0 and not self.layers_only

    def has_head(self, layers: Layers) -> bool:
        return layers[1] == len(self.layers) and not self.layers_only

    def outer_weights(self, layers: Layers) -> frozenset[str]:
        names = self.trace.argument_weights
        if self.has_embedding(layers):
            names |= self.trace.embedding_weights
        if self.has_head(layers):
            names |= self.trace.head_weights
        return names

    def stage_weights(self, layers: Layers) -> list[str]:
        inside = (name for index in range(*layers) for name in self.layer_weights(index))
        return [*self.outer_weights(layers), *inside]

    def skip_absent_linears(self, layers: Layers) -> None:
        """Every stage runs the code before the layers, where a product with a placeholder is as slow as a real one."""
        for name in self.trace.embedding_weights - self.outer_weights(layers):
            if type(linear := self.weights[name].module) is nn.Linear:
                vars(linear)["forward"] = lambda rows, size=linear.out_features: rows.new_zeros(*rows.shape[:-1], size)

    def spread_positions(self, num_rows: int) -> Tensor:
        """For a probe. They cover the whole context, since some models treat far positions differently."""
        return torch.linspace(0, self.context_limit - 1, num_rows, dtype=torch.float64).long().to(self.device)

    # The outer model's Python is a noticeable share of a small model's step. These two skip it, if a probe gives the
    # same bits. Use them only once the weights are loaded.

    @cached_property
    def fast_embed(self) -> Callable[[Tensor, Tensor], Tensor]:
        """As `outer.embed`."""
        special = [id_ for id_ in placeholder_ids(self.module.config) if 0 <= id_ < self.trace.vocab_size]
        spread = torch.linspace(0, self.trace.vocab_size - 1, _PROBE_ROWS).long().tolist()
        ids = torch.tensor([*spread, *special], device=self.device)
        table, positions = self.module.get_input_embeddings(), self.spread_positions(len(ids))
        direct = with_scaling(table, table, lambda: self.outer.embed(ids, positions))
        if torch.equal(direct(ids), self.outer.embed(ids, positions)):
            return lambda ids, positions: direct(ids)
        return self.outer.embed

    @cached_property
    def fast_logits(self) -> Callable[[Tensor], Tensor]:
        """As `outer.logits`."""
        body = self.module.get_submodule(self.layers_name.rpartition(".")[0])
        norm, linear = getattr(body, "norm", None), self.module.get_output_embeddings()
        size, dtype = self.trace.hidden_size, self.dtype
        if isinstance(norm, nn.Module) and getattr(linear, "in_features", None) == size:
            hidden = torch.randn(_PROBE_ROWS, size, generator=torch.Generator().manual_seed(0)).to(self.device, dtype)
            direct = with_scaling(nn.Sequential(norm, linear), linear, lambda: self.outer.logits(hidden))
            if torch.equal(direct(hidden), self.outer.logits(hidden)):
                return lambda hidden: direct(hidden.to(dtype))
        return self.outer.logits


def build_meta_model(
    checkpoint: Checkpoint, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu"
) -> MetaModel:
    """Refuses every model that can be seen, without its weights, not to work in stages."""
    name, architecture, device = checkpoint.name, checkpoint.config.model_type, torch.device(device)
    with as_unsupported(name, architecture), hf_attention.explaining_misuse(), torch.no_grad():
        check_config(checkpoint)
        model = build_text_model(checkpoint, dtype)
        layers_name, layer_list = _find_layers(model)
        _check_modules(model, layer_list)
        hf_attention.adapt_layers(layer_list)
        weights = find_weights(model, dtype)
        compute_buffers(model, weights)
        layers = list(layer_list)
        outer = OuterModel(model, layer_list)
        outside = {path: spec for path, spec in weights.items() if not path.startswith(f"{layers_name}.")}
        for spec in outside.values():
            spec.assign_placeholder(torch.device("cpu"))
        limit = checkpoint.context_limit
        placeholders = {path: getattr(spec.module, spec.attribute) for path, spec in outside.items()}
        trace = trace_model(outer, layers, placeholders, limit)
        # A head may be padded with ids that could not be fed back in.
        num_embedded = len(model.get_input_embeddings().get_parameter("weight"))
    for spec in outside.values():
        spec.assign_placeholder(device)
    # With the placeholders there already, this moves the computed buffers only.
    model.to(device)
    return MetaModel(
        name=name,
        architecture=architecture,
        module=model,
        outer=outer,
        layers=layers,
        layers_name=layers_name,
        weights=weights,
        trace=replace(trace, vocab_size=min(trace.vocab_size, num_embedded)),
        context_limit=limit,
        dtype=dtype,
        device=device,
    )


def _find_layers(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The heaviest list of modules, looking first among those of the stated length: a vision tower has one too."""
    stated = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module]
    outermost = [
        (name, module) for name, module in lists if not any(name.startswith(f"{other}.") for other, _ in lists)
    ]
    if not outermost:
        raise UnsupportedError("it has no list of layers")
    return max(outermost, key=lambda item: (len(item[1]) == stated, sum(map(Tensor.numel, item[1].parameters()))))


def _check_modules(model: PreTrainedModel, layers: nn.ModuleList) -> None:
    mixers = [mixer for layer in layers for mixer in mixers_of(layer)]
    mixed = {module for mixer in mixers for module in mixer.modules()}
    if (getattr(model, "_is_stateful", False) and not mixers) or any(
        isinstance(module, nn.Conv1d) and module not in mixed for module in layers.modules()
    ):
        raise UnsupportedError("it keeps recurrent state outside the cache interface of transformers")
    if "position_ids" not in inspect.signature(model.forward).parameters and not all(map(mixers_of, layers)):
        raise UnsupportedError("it takes no position ids, which packed sequences need")


def find_weights(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, WeightSpec]:
    weights = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = defaultdict(list)
    for name, weight in weights.items():
        names[id(weight)].append(name)
    # Weights that overflow or round too much in 16 bits, as `from_pretrained` treats them.
    sensitive = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        sensitive += getattr(model, "_keep_in_fp32_modules", None) or ()
    specs = {}
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        widen = weight.is_floating_point() and any(re.search(part.replace("*", ".*"), name) for part in sensitive)
        tied = tuple(other for other in names[id(weight)] if other != name)
        specs[name] = WeightSpec(
            model.get_submodule(path), attribute, weight.shape, torch.float32 if widen else weight.dtype, tied
        )
    return specs


def compute_buffers(model: PreTrainedModel, specs: dict[str, WeightSpec]) -> None:
    """Rotary frequencies and their kin are in no checkpoint: the model's own initializer works them out."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in specs:
            path, _, attribute = name.rpartition(".")
            # One that the initializer forgets then fails the self-check.
            blank = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu")
            setattr(model.get_submodule(path), attribute, blank)
    # Drawing random weights is slow even on the meta device, and would be half the time that a meta model takes.
    for module in model.modules():
        if type(module) in (nn.Linear, nn.Embedding) and not any(True for _ in module.buffers()):
            vars(module)["_is_hf_initialized"] = True
    model.initialize_weights()
