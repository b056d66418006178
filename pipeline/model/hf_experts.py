"""The experts hook: a mixture's forward over a backend's matrices, registered with transformers' `ExpertsInterface`.

The model's own code routes the rows and gates them. Nothing here loops over experts or waits for the device.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations.moe import ExpertsInterface

from .linear import Matrix

IMPLEMENTATION = "towline"
STACKS = ("gate_up_proj", "up_proj", "down_proj")  # as the interface names them

_KERNELS = "_towline_kernels"


def register() -> None:
    ExpertsInterface.register(IMPLEMENTATION, _forward)


def uses_interface(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def is_swiglu(module: Any) -> bool:
    """Whether the experts' gate is SiLU of the first half of a row, times the second half."""
    is_default = type(module)._apply_gate.__name__ == "_default_apply_gate"
    return module.has_gate and is_default and type(getattr(module, "act_fn", None)) in (nn.SiLU, type(ACT2FN["silu"]))


def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    """From outputs [rows, k, width] and weights [rows, k] to [rows, width]."""
    return (outputs * weights[..., None]).sum(dim=1)


class _Kernels(NamedTuple):
    route: Callable[[Tensor], Tensor]
    combine: Callable[[Tensor, Tensor], Tensor]


_PLAIN = _Kernels(lambda experts: experts, weighted_sum)


def use_kernels(
    module: nn.Module,
    route: Callable[[Tensor], Tensor],
    swiglu: Callable[[Tensor], Tensor],
    combine: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """For what comes before, between and after the matmuls. `route` prepares the rows' experts for all of those."""
    vars(module)[_KERNELS] = _Kernels(route, combine)
    if is_swiglu(module):
        vars(module)["_apply_gate"] = swiglu


class ConcatenatedMatrix(Matrix):
    """Matrices or stacks whose outputs follow each other. A matrix's may then be put in an `order`."""

    def __init__(self, parts: Sequence[Matrix], order: Tensor | None = None) -> None:
        *experts, _, inputs = parts[0].shape
        super().__init__((*experts, sum(part.shape[-2] for part in parts), inputs), parts[0].dtype, parts[0].device)
        self.parts: Any = nn.ModuleList(parts)
        self.order = None if order is None else order.to(self.device)

    def multiply(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        outputs = torch.cat([part.multiply(rows, None) for part in self.parts], dim=-1)
        if self.order is not None:
            outputs = outputs.index_select(-1, self.order)
        return outputs if bias is None else outputs + bias

    def multiply_by_expert(self, rows: Tensor, experts: Tensor) -> Tensor:
        return torch.cat([part.multiply_by_expert(rows, experts) for part in self.parts], dim=-1)


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def project(name: str, rows: Tensor) -> Tensor:
        matrix = getattr(module, name)
        outputs: Tensor = matrix.multiply_by_expert(rows.to(matrix.dtype), top_k_index)
        if module.has_bias:
            outputs += nn.functional.embedding(top_k_index, getattr(module, f"{name}_bias"))
        return outputs.flatten(0, 1)

    if hidden_states.is_meta:  # in a trace, which needs only the shape
        return hidden_states
    kernels: _Kernels = vars(module).get(_KERNELS, _PLAIN)
    top_k_index = kernels.route(top_k_index)
    if module.has_gate:
        inner = module._apply_gate(project("gate_up_proj", hidden_states[:, None]))
    else:
        inner = module.act_fn(project("up_proj", hidden_states[:, None]))
    outputs = project("down_proj", inner.unflatten(0, top_k_index.shape))
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, top_k_index.flatten())
    return kernels.combine(outputs.unflatten(0, top_k_index.shape), top_k_weights).to(hidden_states.dtype)
