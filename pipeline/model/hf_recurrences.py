"""The recurrence hook: a mixer's own code on a step's packed rows, with a backend's kernels for what is sequential.

`transformers` defines those functions in each modeling file, under the same names, for runtimes to replace. Their
parameters here have its names. All else that a mixer does takes each row by itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..slow_paths import NoFastPath
from .hf_mixers import MixerCall, MixerState
from .kv_cache import StateName

NORM_EPSILON = 1e-6  # of the delta rule's queries and keys

_DELTA_RULES = (
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
)


class Recurrences(ABC):
    """A backend's kernels, for one call of a mixer. Each advances the state that it is told, in place."""

    @abstractmethod
    def convolve(self, state: StateName, conv1d: nn.Conv1d, inputs: Tensor, activation: str | None) -> Tensor:
        """Of [1, rows, channels]."""

    @abstractmethod
    def delta_rule(
        self, state: StateName, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, normalizes: bool
    ) -> Tensor:
        """Of [1, rows, heads, dim]. `beta` has no last axis, nor has `g` unless each channel has its own decay."""

    @abstractmethod
    def scan(self, state: StateName, module: Any, inputs: Tensor, b: Tensor, c: Tensor, dt: Tensor) -> Tensor:
        """Of [1, rows, width]. `module` is Mamba 2's mixer."""


def run_mixer(call: MixerCall, kernels: Recurrences) -> Tensor:
    """Raises `NoFastPath` if the mixer uses its state in any other way."""
    state = _HookedState(kernels)
    functions: dict[str, Callable[..., Any]] = {
        "causal_conv1d_forward": state.convolve,
        "mamba2_scan_forward": state.scan,
        **dict.fromkeys(_DELTA_RULES, state.delta_rule),
    }
    output = call.run_with(functions, state)
    if not state.is_complete:
        _no_kernel()
    return output


class _HookedState(MixerState):
    """The mixer gets an empty tensor for a recurrent state, and may only hand it to a kernel and then back."""

    def __init__(self, kernels: Recurrences) -> None:
        super().__init__({})
        self._kernels = kernels
        self._advanced: set[StateName] = set()
        self._unsaved: dict[StateName, Tensor] = {}

    @property
    def is_complete(self) -> bool:
        return bool(self._advanced) and not self._unsaved

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self.tensors.setdefault(("recurrent", state_idx), torch.empty(0))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        return state if self._unsaved.pop(("recurrent", state_idx), None) is state else _no_kernel()

    def get_conv_state(self, *_: Any, **__: Any) -> NoReturn:
        _no_kernel()

    update_conv_state = get_conv_state

    def convolve(
        self,
        conv1d: nn.Conv1d,
        hidden_states: Tensor,
        cache: object,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        """Of [1, channels, rows]."""
        is_depthwise = conv1d.weight.shape == (hidden_states.shape[1], 1, conv1d.kernel_size[0])
        if cache is not self or dilation != 1 or not is_depthwise:
            _no_kernel()
        name = self._advance(("conv", state_idx))
        return self._kernels.convolve(name, conv1d, hidden_states.transpose(1, 2), activation).transpose(1, 2)

    def delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        initial_state: Tensor | None = None,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        (num_key_heads, key_dim), heads = key.shape[2:], value.shape[:3]
        fits = query.shape == key.shape and beta.shape == heads and g.shape in (heads, (*heads, key_dim))
        if not fits or heads[2] % num_key_heads:
            _no_kernel()
        name = self._advance(next((name for name, each in self.tensors.items() if each is initial_state), None))
        final = self._unsaved[name] = torch.empty(0)
        return self._kernels.delta_rule(name, query, key, value, g, beta, use_qk_l2norm_in_kernel), final

    def scan(
        self, module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: object, **_: Any
    ) -> Tensor:
        num_groups, num_heads = module.n_groups, module.num_heads
        fits = B.shape[2] == C.shape[2] == num_groups * module.ssm_state_size and dt.shape[2] == num_heads
        if (
            cache is not self
            or not fits
            or num_heads % num_groups
            or hidden_states.shape[2] != num_heads * module.head_dim
        ):
            _no_kernel()
        return self._kernels.scan(self._advance(("recurrent", 0)), module, hidden_states, B, C, dt)

    def _advance(self, name: StateName | None) -> StateName:
        if name is None or name in self._advanced:
            _no_kernel()
        self._advanced.add(name)
        return name


def _no_kernel() -> NoReturn:
    raise NoFastPath("its mixer uses its state in a way that the kernels lack")
