"""The attention hook: our attention and mask functions, registered with transformers' `AttentionInterface`.

A model passes its mask from its own forward, through a layer, to the attention function, without looking inside. So
the mask carries a backend's paged attention there, and a model that does look inside is refused at start-up.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..errors import UnsupportedError
from . import hf_latent
from .kv_cache import KVSpec

IMPLEMENTATION = "towline"

# Passed along to attention by some models, with no bearing on its result. `sliding_window` is for kernels that take
# no mask, and some models leave it out or pass one that they do not use: the mask is what their reference follows.
_IGNORED = frozenset(
    {"logits_to_keep", "output_attentions", "output_hidden_states", "output_router_logits"}
    | {"position_ids", "return_dict", "sliding_window", "use_cache"}
)


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionInputs:
    query: Tensor  # [rows, heads, key dim]
    key: Tensor  # [rows, KV heads, key dim]
    value: Tensor  # [rows, KV heads, value dim]
    scale: float
    window: int | None = None  # positions that a query sees, its own included
    is_chunked: bool = False  # it sees only back to the last multiple of `window`
    is_latent: bool = False  # a key is the value followed by `key`, and the queries are that wide
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a score that joins the softmax and has no value

    @property
    def cache_spec(self) -> KVSpec:
        return KVSpec(self.key.shape[1], self.key.shape[2], self.value.shape[2], self.value.dtype, self.window)

    def new_output(self) -> Tensor:
        return self.value.new_empty(*self.query.shape[:2], self.value.shape[2])


Attend = Callable[[AttentionInputs], Tensor]  # stores the rows' keys and values, and returns [rows, heads, value dim]


@dataclass(frozen=True, slots=True)
class Mask:
    """What a model asked for in place of a mask tensor."""

    window: int | None  # positions that a query sees, its own included
    allows: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # by batch, head, query and key index
    is_chunked: bool = False

    def bind(self, attend: Attend) -> "BoundMask":
        return BoundMask(self.window, attend, self.is_chunked)


@dataclass(frozen=True, slots=True)
class BoundMask:
    """A mask with the attention that one layer is to use in one step."""

    window: int | None
    attend: Attend
    is_chunked: bool = False


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def adapt_layers(layers: nn.ModuleList) -> None:
    """For the kinds of attention that need more than the two registered functions."""
    hf_latent.keep_latents(layers)
    for layer in layers:
        forwards = (inspect.unwrap(each) for each in {type(module).forward for module in layer.modules()})
        if any("get_seq_length" in forward.__code__.co_names for forward in forwards):
            layer.register_forward_pre_hook(_pass_positions, with_kwargs=True)


class _Positions:
    """Stands for the cache of a layer that counts positions itself, as a row's index plus the cache's length."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return keys, values


def _pass_positions(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if kwargs.get("position_ids") is None:
        raise UnsupportedError("its layers count positions from the length of their cache")
    return args, kwargs | {"cache": _Positions(kwargs["position_ids"][0])}


@contextmanager
def explaining_misuse() -> Iterator[None]:
    """Turns the errors of a model that bypasses these two functions into reasons for refusing it."""
    try:
        yield
    except KeyError as error:
        if error.args == (IMPLEMENTATION,):  # it looked us up in a table of its own attention classes
            raise UnsupportedError("it does not use the attention interface of transformers") from error
        raise
    except (AttributeError, TypeError) as error:
        if Mask.__name__ in str(error):
            raise UnsupportedError("it works on the attention mask itself") from error
        raise


def _mask(
    *,
    mask_function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    local_size: int | None = None,
    config: object = None,
    **_: object,
) -> Mask:
    """The trace checks that `mask_function` means what this takes it to."""
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    return Mask(local_size, mask_function, is_chunked)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, BoundMask):
        raise UnsupportedError("its attention is not given a plain causal mask")
    if is_causal is False:
        raise UnsupportedError("its attention is not causal")
    if dropout:
        raise UnsupportedError("its attention uses dropout in inference")
    for name, argument in others.items():
        if argument is not None and name not in _IGNORED:
            raise UnsupportedError(f"its attention takes an argument, {name}, that paged attention does not implement")
    if query.shape[0] != 1 or not query.shape[2] == key.shape[2] == value.shape[2] or key.shape[1] != value.shape[1]:
        raise UnsupportedError("its attention does not have one key and one value for each token and head")
    inputs = AttentionInputs(
        query=query[0].transpose(0, 1),
        key=key[0].transpose(0, 1),
        value=value[0].transpose(0, 1),
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=attention_mask.window,
        is_chunked=attention_mask.is_chunked,
        softcap=softcap,
        sinks=s_aux,
    )
    if not hf_latent.keeps_latent(module):
        return attention_mask.attend(inputs)[None], None
    inputs = replace(inputs, query=hf_latent.to_latent(module, inputs.query, key, value), is_latent=True)
    return hf_latent.from_latent(module, attention_mask.attend(inputs))[None], None
