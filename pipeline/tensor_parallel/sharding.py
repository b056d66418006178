"""Cuts a meta model's layers down to one shard's slice, by the table that transformers keeps for each architecture.

Loading, packing and fusing then see only a model with fewer heads, and with an all-reduce hooked onto some modules.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..errors import ModelError
from ..model.meta_model import MetaModel
from ..model.trace import trace_sharing
from ..quantization.tensor import Concatenated, QuantizedTensor, Weight
from .group import ShardGroup

_BY_OUTPUT = {"colwise", "colwise_gather_output"}
_BY_INPUT = {"rowwise", "rowwise_split_input"}
_WHOLE = {"replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj"}  # these differ only in training
_EXPERTS = {"moe_tp_experts", "ep_dispatch_experts"}
_HEAD_COUNTS = {"num_attention_heads": "attention heads", "num_key_value_heads": "key-value heads"}
_REMEDY = "Leave out --tensor-parallel, and start a worker on each device."


@dataclass(frozen=True, slots=True)
class _Cut:
    """One shard's part of a stored weight."""

    stored_shape: torch.Size
    group: ShardGroup
    dimension: int | None  # None for a bias that precedes an all-reduce, which only shard 0 may add
    matrices: int = 1  # that lie end to end along the dimension, each cut by itself
    label: str = ""  # the weight and its model, for a refusal

    def take(self, stored: Weight) -> Weight:
        """A copy, so that the whole can be freed. On the meta device it refuses what it would refuse on any other."""
        if not isinstance(stored, Concatenated):
            return self._take(stored, self.matrices)
        if len(stored.shape) == 2:
            raise ModelError(f"Cannot shard {self.label}, whose rows are stored in different types. {_REMEDY}")
        # Its parts are the matrices that would lie end to end.
        return Concatenated(tuple(self._take(part, 1) for part in stored.parts))

    def _take(self, stored: Tensor | QuantizedTensor, matrices: int) -> Tensor | QuantizedTensor:
        dimension, rank, size = self.dimension, self.group.rank, self.group.size
        if dimension is None:
            assert isinstance(stored, Tensor)
            return torch.zeros_like(stored) if rank else stored.clone()

        def own_slices(tensor: Tensor) -> Tensor:
            return torch.cat(tensor.chunk(matrices * size, dimension)[rank::size], dimension)

        if isinstance(stored, Tensor):
            return own_slices(stored)
        if dimension < len(stored.shape) - 1:
            return stored.map_rows(own_slices)
        width = stored.in_features // size
        try:
            return stored.cut_inputs(rank * width, (rank + 1) * width)
        except ValueError as error:
            raise ModelError(
                f"Cannot shard {self.label}, which is {stored.scheme.name}: each shard needs {width} of its "
                f"{stored.in_features} inputs, but {error}. {_REMEDY}"
            ) from error


def shard_model(model: MetaModel, group: ShardGroup) -> MetaModel:
    """Changes its layers in place. The embedding and the head stay whole, on shard 0."""
    if group.size == 1:
        return model
    config, cuts = model.module.config.get_text_config(), {}
    styles = _layer_styles(config)
    for index, layer in enumerate(model.layers):
        for path, module, style in _styled(layer, styles):
            if style in _EXPERTS:
                own = _cut_experts(module, group)
            elif style in _BY_OUTPUT | _BY_INPUT and type(module) is nn.Linear:
                own = _cut_linear(module, style, group)
            else:
                raise _refusal(model, f"its plan cuts {path} in a way that is not supported, {style}")
            cuts.update({f"{model.layers_name}.{index}.{path}.{name}": cut for name, cut in own.items()})
    if not cuts:
        raise _refusal(model, "transformers has no plan for cutting its layers")
    _check_sizes(model, config, cuts, group.size)
    trace_sharing(model.outer, model.layers, model.device)  # the keys that layers share now have fewer heads
    weights = dict(model.weights)
    for name, cut in cuts.items():
        spec, labelled = weights[name], replace(cut, label=f"{name} of {model.name}")
        weights[name] = replace(spec, shape=getattr(spec.module, spec.attribute).shape, slice=labelled)
    return replace(model, weights=weights, layers_only=group.rank > 0)


def _layer_styles(config: Any) -> dict[str, str]:
    """By path within a layer. Experts are cut as an MLP is, even if only the expert-parallel table lists them."""
    experts = getattr(config, "base_model_ep_plan", None) or {}
    table = {path: style for path, style in experts.items() if style in _EXPERTS} | (config.base_model_tp_plan or {})
    return {path.partition(".*.")[2]: style for path, style in table.items() if ".*." in path}


def _styled(layer: nn.Module, styles: dict[str, str]) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in layer.named_modules():
        style = styles.get(re.sub(r"\b\d+\b", "*", path))
        if style is not None and style not in _WHOLE:
            yield path, module, style


def _cut_linear(linear: nn.Linear, style: str, group: ShardGroup) -> dict[str, _Cut]:
    by_output = style in _BY_OUTPUT
    cuts = {"weight": _shrink(linear, "weight", group, 0 if by_output else 1)}
    if linear.bias is not None:
        cuts["bias"] = _shrink(linear, "bias", group, 0 if by_output else None)
    linear.out_features, linear.in_features = linear.weight.shape
    if style == "rowwise_split_input":
        linear.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(group.size, -1)[group.rank].contiguous())
    if style != "colwise":
        _hook_all_reduce(linear, group, gathers=by_output)
    return cuts


def _cut_experts(experts: nn.Module, group: ShardGroup) -> dict[str, _Cut]:
    """Stacked experts in any but the usual layout stay whole."""
    layout = getattr(experts, "is_concatenated", False), getattr(experts, "is_transposed", True)
    if layout != (True, False) or set(experts.state_dict()) != {"gate_up_proj", "down_proj"}:
        return {}
    _hook_all_reduce(experts, group)
    return {
        "gate_up_proj": _shrink(experts, "gate_up_proj", group, 1, matrices=2),
        "down_proj": _shrink(experts, "down_proj", group, 2),
    }


def _hook_all_reduce(module: nn.Module, group: ShardGroup, gathers: bool = False) -> None:
    """If it `gathers`, the module gives a slice of its output. Padded with zeros, the slices sum to the whole."""

    def hook(_: nn.Module, inputs: object, output: Tensor) -> Tensor:
        if gathers:
            width = output.shape[-1]
            output = pad(output, (group.rank * width, (group.size - 1 - group.rank) * width))
        return group.all_reduce(output)

    module.register_forward_hook(hook)


def _shrink(module: nn.Module, name: str, group: ShardGroup, dimension: int | None, matrices: int = 1) -> _Cut:
    weight = module.get_parameter(name)
    shape = [size // group.size if index == dimension else size for index, size in enumerate(weight.shape)]
    setattr(module, name, nn.Parameter(weight.new_empty(shape), requires_grad=False))
    return _Cut(weight.shape, group, dimension, matrices)


def _check_sizes(model: MetaModel, config: Any, cuts: dict[str, _Cut], num_shards: int) -> None:
    sizes, parts = {}, list(config.per_layer_config) if config.is_heterogeneous else [config]
    for name, words in _HEAD_COUNTS.items():
        if counts := [count for part in parts if isinstance(count := getattr(part, name, None), int)]:
            sizes[words] = math.gcd(*counts)
    for name, cut in cuts.items():
        if cut.dimension is not None:
            sizes[f"channels in {name}"] = cut.stored_shape[cut.dimension] // cut.matrices
    if uneven := next((words for words, size in sizes.items() if size % num_shards), None):
        common = math.gcd(*sizes.values())
        allowed = ", ".join(str(each) for each in range(1, common + 1) if common % each == 0)
        raise ModelError(
            f"Cannot shard {model.name}: {num_shards} does not divide its {sizes[uneven]} {uneven}. "
            f"--tensor-parallel can be: {allowed}."
        )


def _refusal(model: MetaModel, reason: str) -> ModelError:
    return ModelError(f"Cannot shard {model.name} ({model.architecture}): {reason}. {_REMEDY}")
