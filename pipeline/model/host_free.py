"""Keeps the outer model from waiting for its device or copying to it, so that a graph can replay its forward.

Two parts of `transformers` do so in every step: rotary encodings that look at the longest position, and the test of
whether a recurrent layer's input has padding.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from .hf_mixers import mixers_of
from .meta_model import MetaModel

_ROTARY_PARAMETERS = {("x", "position_ids"), ("x", "position_ids", "layer_type")}

Options = tuple[object, ...]  # a rotary module's arguments after the positions
Calls = dict[Options, tuple[Tensor, Tensor]]  # with its hidden states and positions


@torch.no_grad()
def keep_off_host(model: MetaModel) -> None:
    """Changes no result. What it cannot mend is left as it is, and the capture of a graph then reports it."""
    if any(map(mixers_of, model.layers)):
        model.outer.watch_mask = _NoPadding
    for module in model.module.modules():
        if _is_rotary(module):
            _fix_scaling(model, module)


class _NoPadding(TorchFunctionMode):
    """Answers `all(mask == 1)` on the host. Packed rows have no padding."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self._mask = mask
        self._compared: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.all, Tensor.all) and len(args) == 1 and not kwargs and args[0] is self._compared:
            return True
        result = func(*args, **kwargs or {})
        if func in (Tensor.eq, Tensor.__eq__) and args[0] is self._mask and isinstance(args[1], int) and args[1] == 1:
            self._compared = result
        return result


def _is_rotary(module: nn.Module) -> bool:
    """And has no table yet."""
    return hasattr(module, "rope_type") and tuple(inspect.signature(module.forward).parameters) in _ROTARY_PARAMETERS


def _fix_scaling(model: MetaModel, module: nn.Module) -> None:
    """No scaling sets in below the context limit, as the trace has checked, so no step need test for it."""
    calls: Calls = {}

    def note(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        hidden, positions, options = _arguments(*args, **kwargs)
        calls[options] = hidden, positions

    zeros = torch.zeros(1, dtype=torch.int64, device=model.device)
    with module.register_forward_pre_hook(note, with_kwargs=True):
        model.outer.layer_calls(zeros, zeros, len(model.layers))
    own = inspect.unwrap(type(module).forward)  # most modules leave that test to a decorator
    if any(_uses_host(own, module, *call, options) for options, call in calls.items()):
        _tabulate(model, module, calls)
    elif any(kind in str(module.rope_type) for kind in ("dynamic", "longrope")):
        vars(module)["forward"] = partial(own, module)


def _tabulate(model: MetaModel, module: nn.Module, calls: Calls) -> None:
    """Has the module look its results up, in a table that it computes once."""
    everywhere = torch.arange(model.context_limit, device=model.device)
    tables = {
        options: module(hidden, everywhere.expand(*positions.shape[:-1], -1), *options)
        for options, (hidden, positions) in calls.items()
    }
    if all(table.shape[:-1] == (1, model.context_limit) for table in tree_leaves(tables)):
        for number, table in enumerate(tree_leaves(tables)):  # so that they are offloaded with the weights
            module.register_buffer(f"table_{number}", table, persistent=False)
        vars(module)["forward"] = partial(_look_up, tables, model.context_limit)


def _look_up(tables: dict[Options, Any], context_limit: int, *args: Any, **kwargs: Any) -> Any:
    _, positions, options = _arguments(*args, **kwargs)
    # M-RoPE has several rows of positions, which for text are equal. An MTP head's drafts can lie past the limit.
    rows = positions.flatten(0, -2)[0].clamp(max=context_limit - 1)
    return tree_map(lambda table: table.index_select(1, rows), tables[options])


def _arguments(x: Tensor, position_ids: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor, Options]:
    return x, position_ids, (*args, *kwargs.values())


def _uses_host(
    forward: Callable[..., Any], module: nn.Module, hidden: Tensor, positions: Tensor, options: Options
) -> bool:
    on_meta = copy.deepcopy(module).to("meta")
    try:
        with _OnlyMeta():
            forward(on_meta, hidden.to("meta"), positions.to("meta"), *options)
    except RuntimeError:  # also torch's own, when a meta tensor is asked for its value
        return True
    return False


class _OnlyMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and not result.is_meta:
            raise RuntimeError("it computes on the host")
        return result
