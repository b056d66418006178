"""Traces a mixer's own code, in which each sequential function becomes row operations and one kernel.

`transformers` defines these functions in each modeling file, under the same names, for runtimes to replace. Their
parameters here have its names.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...model.hf_mixers import MixerCall, MixerState
from ...model.kv_cache import StateName
from ...slow_paths import NoFastPath
from .recurrent import Convolution, DeltaRule, Recurrence, Scan

Recur = Callable[[Recurrence, Sequence[Tensor], int], Tensor]  # from [1, rows, ...] each, to [1, rows, that width]

_NORM_EPSILON = 1e-6


def trace_mixer(call: MixerCall, recur: Recur) -> Tensor:
    state = _TracedState(recur)
    delta_rule = partial(_delta_rule, state)
    functions: dict[str, Callable[..., Any]] = {
        "causal_conv1d_forward": partial(_convolve, state),
        "mamba2_scan_forward": partial(_scan, state),
        # A trace has more than one row, so it never reaches the forms of these that are for a decode.
        "torch_chunk_gated_delta_rule": delta_rule,
        "chunk_kimi_delta_attention": delta_rule,
    }
    output = call.run_with(functions, state)
    if state.has_unsaved or not state.advanced:
        _no_kernel()
    return output


class _TracedState(MixerState):
    """The mixer gets an empty tensor for a recurrent state, and may only hand it to a kernel and then back."""

    def __init__(self, recur: Recur) -> None:
        super().__init__({})
        self.advanced: set[StateName] = set()
        self._recur = recur
        self._unsaved: dict[StateName, Tensor] = {}

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def advance(self, recurrence: Recurrence, inputs: Sequence[Tensor], width: int) -> Tensor:
        if recurrence.state in self.advanced:
            _no_kernel()
        self.advanced.add(recurrence.state)
        return self._recur(recurrence, inputs, width)

    def exchange(self, initial: Tensor | None) -> tuple[StateName, Tensor]:
        """Which state that is, and what stands for it after the rows."""
        name = next((name for name, each in self.tensors.items() if each is initial), None) or _no_kernel()
        return name, self._unsaved.setdefault(name, torch.empty(0))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return self.tensors.setdefault(("recurrent", state_idx), torch.empty(0))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        return state if self._unsaved.pop(("recurrent", state_idx), None) is state else _no_kernel()

    def get_conv_state(self, *_: Any, **__: Any) -> NoReturn:
        _no_kernel()

    update_conv_state = get_conv_state


def _convolve(
    state: _TracedState,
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
    num_channels, size = hidden_states.shape[1], conv1d.kernel_size[0]
    if cache is not state or dilation != 1 or conv1d.weight.shape != (num_channels, 1, size):
        _no_kernel()
    bias = torch.zeros(num_channels) if conv1d.bias is None else conv1d.bias
    weights = tuple(each.float().contiguous() for each in (conv1d.weight[:, 0].T, bias))
    recurrence = Recurrence(Convolution(num_channels, size), ("conv", state_idx), weights)
    output = state.advance(recurrence, [hidden_states.transpose(1, 2)], num_channels)
    return (output if activation is None else ACT2FN[activation](output)).transpose(1, 2)


def _delta_rule(
    state: _TracedState,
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
    """Of [1, rows, heads, dim]. `beta` has no last axis, nor has `g` unless each channel has its own decay."""
    (num_key_heads, key_dim), (num_heads, value_dim), heads = key.shape[2:], value.shape[2:], value.shape[:3]
    fits = query.shape == key.shape and beta.shape == heads and g.shape in (heads, (*heads, key_dim))
    if not fits or num_heads % num_key_heads:
        _no_kernel()
    scale: Tensor | float = key_dim**-0.5
    if use_qk_l2norm_in_kernel:
        key, scale = key * _inverse_norm(key), _inverse_norm(query) * scale
    name, final = state.exchange(initial_state)
    kernel = DeltaRule(num_key_heads, num_heads, key_dim, value_dim, decays_by_channel=g.shape != heads)
    output = state.advance(Recurrence(kernel, name), [query * scale, key, value, g.exp(), beta], num_heads * value_dim)
    return output.view(value.shape), final


def _scan(
    state: _TracedState, module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: object, **_: Any
) -> Tensor:
    """Of [1, rows, width]."""
    kernel = Scan(module.n_groups, module.num_heads, module.head_dim, module.ssm_state_size)
    fits = B.shape[2] == C.shape[2] == kernel.num_groups * kernel.state_size and dt.shape[2] == kernel.num_heads
    if cache is not state or not fits or kernel.num_heads % kernel.num_groups:
        _no_kernel()
    heads = hidden_states.unflatten(2, (kernel.num_heads, kernel.head_dim))
    steps = nn.functional.softplus(dt + module.dt_bias).clamp(*module.time_step_limit)
    inputs = [heads * steps[..., None], B, C, (steps * -module.A_log.float().exp()).exp()]
    output = state.advance(Recurrence(kernel, ("recurrent", 0)), inputs, hidden_states.shape[2])
    skipped: Tensor = heads * module.D[:, None]
    return output + skipped.flatten(2)


def _inverse_norm(heads: Tensor) -> Tensor:
    return ((heads * heads).sum(dim=-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _no_kernel() -> NoReturn:
    raise NoFastPath("its mixer uses its state in a way that the kernels lack")
