"""Cuts weightless layers down to one shard's slice, by the table that transformers keeps for each architecture."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.checkpoint import Checkpoint
from ..errors import ModelError
from .group import Group
from .seam import Seam

_BY_OUTPUT = {"colwise", "colwise_gather_output"}
_BY_INPUT = {"rowwise", "rowwise_split_input"}
_WHOLE = {"replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj"}  # these differ only in training
_EXPERTS = {"moe_tp_experts", "ep_dispatch_experts"}
_HEAD_COUNTS = {"num_attention_heads": "attention heads", "num_key_value_heads": "key-value heads"}


@dataclass(frozen=True, slots=True)
class Cut:
    """One shard's part of a stored weight."""

    whole: torch.Size
    group: Group
    dimension: int | None  # None for a bias that precedes a sum, which only shard 0 may add
    matrices: int = 1  # that lie end to end along the dimension, each cut by itself

    def take(self, weight: Tensor) -> Tensor:
        """A copy, so that the whole can be freed."""
        if self.dimension is None:
            return torch.zeros_like(weight) if self.group.rank else weight.clone()
        slices = weight.chunk(self.matrices * self.group.size, self.dimension)
        return torch.cat(slices[self.group.rank :: self.group.size], self.dimension)


def cut_layers(checkpoint: Checkpoint, config: Any, layers: dict[str, nn.Module], group: Group) -> dict[str, Cut]:
    """`layers` are by name, on the meta device. Returns how each weight that shrank is cut."""
    plan = _layer_plan(config)
    cuts = {}
    for prefix, layer in layers.items():
        for path, module, style in _planned(layer, plan):
            if style in _EXPERTS:
                own = _cut_experts(module, group)
            elif style in _BY_OUTPUT | _BY_INPUT and type(module) is nn.Linear:
                own = _cut_linear(module, style, group)
            else:
                raise _no_plan(checkpoint, f"its plan cuts {path} in a way that is not supported, {style}")
            cuts.update({f"{prefix}.{path}.{name}": cut for name, cut in own.items()})
    if not cuts:
        raise _no_plan(checkpoint, "transformers has no plan for cutting its layers")
    _check_sizes(checkpoint, config, cuts, group.size)
    return cuts


def _layer_plan(config: Any) -> dict[str, str]:
    """By path within a layer. Experts are cut as an MLP is, though some tables list them only to deal them out."""
    experts = getattr(config, "base_model_ep_plan", None) or {}
    plan = {path: style for path, style in experts.items() if style in _EXPERTS} | (config.base_model_tp_plan or {})
    return {path.partition(".*.")[2]: style for path, style in plan.items() if ".*." in path}


def _planned(layer: nn.Module, plan: dict[str, str]) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in layer.named_modules():
        style = plan.get(re.sub(r"\b\d+\b", "*", path))
        if style is not None and style not in _WHOLE:
            yield path, module, style


def _cut_linear(linear: nn.Linear, style: str, group: Group) -> dict[str, Cut]:
    by_output = style in _BY_OUTPUT
    cuts = {"weight": _shrink(linear, "weight", group, 0 if by_output else 1)}
    if linear.bias is not None:
        cuts["bias"] = _shrink(linear, "bias", group, 0 if by_output else None)
    linear.out_features, linear.in_features = linear.weight.shape
    if style != "colwise":
        Seam(group, splits=style == "rowwise_split_input", gathers=by_output).attach(linear)
    return cuts


def _cut_experts(experts: nn.Module, group: Group) -> dict[str, Cut]:
    """Stacked experts in any but the usual layout stay whole."""
    layout = getattr(experts, "is_concatenated", False), getattr(experts, "is_transposed", True)
    if layout != (True, False) or set(experts.state_dict()) != {"gate_up_proj", "down_proj"}:
        return {}
    Seam(group).attach(experts)
    return {
        "gate_up_proj": _shrink(experts, "gate_up_proj", group, 1, matrices=2),
        "down_proj": _shrink(experts, "down_proj", group, 2),
    }


def _shrink(module: nn.Module, name: str, group: Group, dimension: int | None, matrices: int = 1) -> Cut:
    weight = module.get_parameter(name)
    shape = [size // group.size if index == dimension else size for index, size in enumerate(weight.shape)]
    setattr(module, name, nn.Parameter(weight.new_empty(shape), requires_grad=False))
    return Cut(weight.shape, group, dimension, matrices)


def _check_sizes(checkpoint: Checkpoint, config: Any, cuts: dict[str, Cut], count: int) -> None:
    sizes = {
        words: size for name, words in _HEAD_COUNTS.items() if isinstance(size := getattr(config, name, None), int)
    }
    for name, cut in cuts.items():
        if cut.dimension is not None:
            sizes[f"channels in {name}"] = cut.whole[cut.dimension] // cut.matrices
    if uneven := next((words for words, size in sizes.items() if size % count), None):
        common = math.gcd(*sizes.values())
        counts = ", ".join(str(each) for each in range(1, common + 1) if common % each == 0)
        raise ModelError(
            f"Cannot shard {checkpoint.name}: {count} does not divide its {sizes[uneven]} {uneven}. "
            f"--tensor-parallel can be: {counts}."
        )


def _no_plan(checkpoint: Checkpoint, reason: str) -> ModelError:
    return ModelError(
        f"Cannot shard {checkpoint.name} ({checkpoint.config.model_type}): {reason}. "
        "Leave out --tensor-parallel, and start a worker on each device."
    )
