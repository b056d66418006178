"""Traces a mixer's own code, in which each sequential function becomes row operations and one kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ...model.hf_mixers import MixerCall
from ...model.hf_recurrences import NORM_EPSILON, Recurrences, run_mixer
from ...model.kv_cache import StateName
from .recurrent import Convolution, DeltaRule, Recurrence, Scan

Recur = Callable[[Recurrence, Sequence[Tensor], int], Tensor]  # from [1, rows, ...] each, to [1, rows, that width]


def trace_mixer(call: MixerCall, recur: Recur) -> Tensor:
    return run_mixer(call, _TracedRecurrences(recur))


class _TracedRecurrences(Recurrences):
    def __init__(self, recur: Recur) -> None:
        self._recur = recur

    def convolve(self, state: StateName, conv1d: nn.Conv1d, inputs: Tensor, activation: str | None) -> Tensor:
        num_channels, size = inputs.shape[2], conv1d.kernel_size[0]
        bias = torch.zeros(num_channels) if conv1d.bias is None else conv1d.bias
        weights = tuple(each.float().contiguous() for each in (conv1d.weight[:, 0].T, bias))
        output = self._recur(Recurrence(Convolution(num_channels, size), state, weights), [inputs], num_channels)
        return output if activation is None else ACT2FN[activation](output)

    def delta_rule(
        self, state: StateName, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, normalizes: bool
    ) -> Tensor:
        (num_key_heads, key_dim), (num_heads, value_dim) = key.shape[2:], value.shape[2:]
        scale: Tensor | float = key_dim**-0.5
        if normalizes:
            key, scale = key * _inverse_norm(key), _inverse_norm(query) * scale
        kernel = DeltaRule(num_key_heads, num_heads, key_dim, value_dim, decays_by_channel=g.shape != beta.shape)
        inputs = [query * scale, key, value, g.exp(), beta]
        return self._recur(Recurrence(kernel, state), inputs, num_heads * value_dim).view(value.shape)

    def scan(self, state: StateName, module: Any, inputs: Tensor, b: Tensor, c: Tensor, dt: Tensor) -> Tensor:
        kernel = Scan(module.n_groups, module.num_heads, module.head_dim, module.ssm_state_size)
        heads = inputs.unflatten(2, (kernel.num_heads, kernel.head_dim))
        steps = nn.functional.softplus(dt + module.dt_bias).clamp(*module.time_step_limit)
        operands = [heads * steps[..., None], b, c, (steps * -module.A_log.float().exp()).exp()]
        output = self._recur(Recurrence(kernel, state), operands, inputs.shape[2])
        skipped: Tensor = heads * module.D[:, None]
        return output + skipped.flatten(2)


def _inverse_norm(heads: Tensor) -> Tensor:
    return ((heads * heads).sum(dim=-1, keepdim=True) + NORM_EPSILON).rsqrt()
