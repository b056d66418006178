"""Latent attention (MLA) that caches its latent, and not the keys and values of every head that it expands to.

The expansion is linear. So its keys' half can be applied to the queries, and its values' half to the result, and all
the heads then attend to the latent itself.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from .linear import Matrix

_WIDTHS = "_towline_head_widths"  # on the expansion, which marks it for the loader


class AbsorbedExpansion(nn.Module):
    """Takes the place of the linear layer that expands the latent. Its matrices are stacks, with one for each head."""

    def __init__(self, to_latent: Matrix, from_latent: Matrix) -> None:
        super().__init__()
        self.to_latent, self.from_latent = to_latent, from_latent


def keep_latents(layers: nn.Module) -> None:
    """Before the weights are loaded. Attention that expands in any other way keeps whole keys and values."""
    for module in layers.modules():
        linear: Any = getattr(module, "kv_b_proj", None)
        if hasattr(module, "expand_kv") and type(linear) is nn.Linear and linear.bias is None and _is_plain(module):
            vars(linear)[_WIDTHS] = module.qk_nope_head_dim, module.v_head_dim
            vars(module)["expand_kv"] = _leave_unexpanded


def is_expansion(module: nn.Module) -> bool:
    return _WIDTHS in vars(module)


def split_expansion(linear: nn.Module, weight: Tensor) -> list[Tensor]:
    """The weights of an `AbsorbedExpansion`."""
    widths = vars(linear)[_WIDTHS]
    keys, values = weight.unflatten(0, (-1, sum(widths))).split(widths, dim=1)
    return [keys.mT.contiguous(), values.contiguous()]


def keeps_latent(attention: nn.Module) -> bool:
    return vars(attention).get("expand_kv") is _leave_unexpanded


def to_latent(attention: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """From [rows, heads, width] to queries for the latent, followed by those for the rotary key."""
    if vars(key).get("latent") is not value:
        raise UnsupportedError("its latent attention changes its keys or values once they are expanded")
    plain, rotary = query.split([attention.qk_nope_head_dim, key.shape[-1]], dim=-1)
    return torch.cat([_by_head(attention.kv_b_proj, "to_latent", plain, value.shape[-1]), rotary], dim=-1)


def from_latent(attention: Any, output: Tensor) -> Tensor:
    return _by_head(attention.kv_b_proj, "from_latent", output, attention.v_head_dim)


def _by_head(expansion: nn.Module, name: str, rows: Tensor, width: int) -> Tensor:
    if not isinstance(expansion, AbsorbedExpansion):  # in a trace, which has no weights
        return rows.new_empty(*rows.shape[:2], width, device="meta")
    matrix: Matrix = getattr(expansion, name)
    heads = torch.arange(rows.shape[1], device=rows.device).repeat(len(rows), 1)
    return matrix.multiply_by_expert(rows.to(matrix.dtype).contiguous(), heads)


def _leave_unexpanded(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    vars(rotary_key)["latent"] = latent
    return rotary_key, latent


def _is_plain(attention: Any) -> bool:
    """Whether each head's key is its first outputs followed by the rotary key, and its value is the rest."""
    linear, width = attention.kv_b_proj, getattr(attention, "qk_rope_head_dim", 0)
    outputs, rotary = torch.arange(linear.out_features).float(), -torch.arange(width).float()
    vars(linear)["forward"] = lambda _: outputs[None, None, None]
    keys, values = attention.expand_kv(torch.zeros(1, 1, 1, linear.in_features), rotary[None, None, None])
    del vars(linear)["forward"]
    heads = outputs.view(keys.shape[1], -1).split([attention.qk_nope_head_dim, attention.v_head_dim], dim=1)
    expected = torch.cat([heads[0], rotary.expand(keys.shape[1], -1), heads[1]], dim=1)
    return width > 0 and torch.equal(torch.cat([keys, values], dim=-1)[0, :, 0], expected)
