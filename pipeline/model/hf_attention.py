"""The attention hook: our attention and mask functions, registered with transformers' `AttentionInterface`.

A model passes its mask from its own forward, through a layer, to the attention function, without looking inside. So
the mask carries a backend's paged attention there, and a model that does look inside is refused at start-up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ..errors import UnsupportedError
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


@dataclass(frozen=True, slots=True)
class BoundMask:
    """A mask with the attention that one layer is to use in one step."""

    window: int | None
    attend: Attend


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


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
    *, mask_function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor], local_size: int | None = None, **_: object
) -> Mask:
    return Mask(local_size, mask_function)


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
        softcap=softcap,
        sinks=s_aux,
    )
    return attention_mask.attend(inputs)[None], None
