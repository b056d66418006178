"""The mixer hook: how a layer's recurrent part is found, and called with one sequence's state at a time.

A *mixer* is a module with a convolution whose `forward` takes `cache`: a gated delta net, Mamba 2 or a short
convolution. It is the only part of such a layer that carries anything from one token to the next.
"""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedError
from .kv_cache import StateName, StateSpec

_MIXERS = "_towline_mixers"

# A mixer's code says that it is slow whenever it is traced, even if it never serves. Slow paths have their own report.
logging.getLogger("transformers.integrations.hub_kernels").addFilter(
    lambda record: "falling back" not in record.getMessage()
)
_SCAN = "mamba2_scan_forward"
_NO_LIMIT = (0.0, math.inf)  # on a time step


class MixerState:
    """Stands for a `transformers` cache in one call of a mixer. Its tensors have a sequence in each row."""

    def __init__(self, tensors: dict[StateName, Tensor]) -> None:
        """They are empty for sequences that are just starting. The mixer may change them in place."""
        self.tensors = tensors

    @property
    def spec(self) -> StateSpec:
        return StateSpec(tuple((name, tuple(each.shape[1:]), each.dtype) for name, each in self.tensors.items()))

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.tensors.get(("recurrent", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Returns the inputs [sequences, channels, rows], after those that came before them."""
        if (earlier := self.get_conv_state(layer_idx, state_idx)) is not None:
            inputs = torch.cat([earlier, inputs], dim=-1)
        self.tensors["conv", state_idx] = nn.functional.pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.tensors["recurrent", state_idx] = state
        return state

    # The scheduler undoes rejected drafts, so the mixer need keep no history.

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass


@dataclass(frozen=True, slots=True)
class MixerCall:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        """[rows, width]"""
        packed: Tensor = self.args[0] if self.args else self.kwargs["hidden_states"]
        return packed[0]

    def run(self, hidden: Tensor, state: MixerState) -> Tensor:
        """The mixer's own code, on [sequences, rows, width]. No row is padding, so it needs no mask."""
        forward = type(self.module).forward
        if hidden.shape[1] == 1 and tuple(getattr(self.module, "time_step_limit", _NO_LIMIT)) != _NO_LIMIT:
            scan = inspect.unwrap(forward).__globals__.get(_SCAN)
            forward = _with_functions(forward, {_SCAN: partial(_scan_within_limits, scan)})
        return _checked(forward(self.module, hidden, cache=state), hidden)

    def run_with(self, functions: Mapping[str, Callable[..., Any]], state: MixerState) -> Tensor:
        """As it was called, but with a state, and with these for the functions that its modeling file so names."""
        forward = _with_functions(type(self.module).forward, functions)
        bound = inspect.signature(forward).bind(self.module, *self.args, **self.kwargs)
        bound.arguments["cache"] = state
        return _checked(forward(*bound.args, **bound.kwargs), self.hidden[None])[0]

    def run_as_called(self) -> Tensor:
        """As the unsplit model would, taking all the rows for one whole sequence."""
        output: Tensor = type(self.module).forward(self.module, *self.args, **self.kwargs)
        return output[0]


Mix = Callable[[MixerCall], Tensor]  # reads and writes the rows' states, and returns [rows, width]


def mixers_of(layer: nn.Module) -> tuple[nn.Module, ...]:
    if _MIXERS not in vars(layer):
        found = (module for module in layer.modules() if module is not layer and _is_mixer(module))
        vars(layer)[_MIXERS] = tuple(found)
    mixers: tuple[nn.Module, ...] = vars(layer)[_MIXERS]
    return mixers


@contextmanager
def mixing_with(layer: nn.Module, mix: Mix) -> Iterator[None]:
    """Only for one call, because a lasting hook would be a reference cycle, and would delay freeing the weights."""
    for mixer in (mixers := mixers_of(layer)):
        vars(mixer)["forward"] = partial(_forward, mixer, mix)
    try:
        yield
    finally:
        for mixer in mixers:
            del vars(mixer)["forward"]


def _forward(mixer: nn.Module, mix: Mix, *args: Any, **kwargs: Any) -> Tensor:
    return mix(MixerCall(mixer, args, kwargs))[None]


def _checked(output: object, hidden: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.shape[:2] != hidden.shape[:2]:
        raise UnsupportedError("its recurrent layers give more than one tensor of hidden states")
    return output


def _with_functions(forward: Callable[..., Any], functions: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """A copy without decorators that has globals of its own, so that no other thread or model sees the change."""
    own = inspect.unwrap(forward)
    copy = FunctionType(own.__code__, {**own.__globals__, **functions}, own.__name__, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy


def _scan_within_limits(
    scan: Callable[..., Tensor],
    module: Any,
    inputs: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`transformers` limits a prompt's time steps but not a decode's, so a row's result would depend on chunking."""
    low, high = (_inverse_softplus(limit) - module.dt_bias for limit in module.time_step_limit)
    return scan(module, inputs, b, c, dt.clamp(low.to(dt.dtype), high.to(dt.dtype)), *args, **kwargs)


def _inverse_softplus(y: float) -> float:
    return y + math.log(-math.expm1(-y)) if y > 0 else -math.inf


def _is_mixer(module: nn.Module) -> bool:
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    return convolves and "cache" in inspect.signature(module.forward).parameters
