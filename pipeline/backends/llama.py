"""Recognises layers that compute what a Llama layer does, which backends can then fuse. It knows no model by name.

A copy of the layer runs in float32 on the CPU, with its linear layers replaced by stubs that record their inputs and
return noise. All that it does between them must be Llama's. So the answer is exact in any dtype, on any device and
with any weight format, and needs no weights. An MLP that is not Llama's, such as a mixture, becomes one stub as a
whole, and goes on running its own code.
"""

import copy
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..errors import is_out_of_memory, summary
from ..model.hf_attention import AttentionInputs
from ..model.hf_mixers import mixers_of
from ..model.linear import Linear
from ..model.meta_model import MetaModel
from ..model.outer_model import LayerCall
from ..slow_paths import NoFastPath, SlowPaths
from .verify import KERNEL_LIMITS, noise, row_errors

_ATTENTION = tuple(f"self_attn.{name}_proj" for name in "qkvo")
_SWIGLU = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_NORMS = ("input_layernorm.weight", "post_attention_layernorm.weight")
_HEAD_NORMS = ("self_attn.q_norm.weight", "self_attn.k_norm.weight")
_PROBE_ROWS = 12
_SOMETHING_ELSE = "it has the parts of a Llama layer but computes something else"
# All that a Llama layer may call. A probe cannot find a limit that its numbers do not reach, such as a clamp's.
_OPERATIONS = re.compile(
    r"_*[ri]?(add|sub|mul|div|truediv|neg|pow|square|mean|sqrt|rsqrt|reciprocal|log|floor|sigmoid|silu"
    r"|rms_norm|dropout|get|getitem|size|dim|len|to|float|type_as|clone|contiguous|view|view_as|reshape"
    r"|flatten|unflatten|transpose|permute|squeeze|unsqueeze|expand|cat|stack|chunk|split|repeat_interleave)_*"
)

Fused = TypeVar("Fused")


@dataclass(frozen=True, kw_only=True)
class LlamaLayer:
    """RMSNorm, rotary grouped-query attention, RMSNorm and an MLP, with optional norms on queries and keys."""

    index: int
    attention: tuple[Any, ...]  # the linear layers q, k, v and o
    swiglu: tuple[Any, ...]  # gate, up and down, or none if `mlp` computes anything else
    mlp: nn.Module
    norms: tuple[Tensor, ...]  # before attention, and before the MLP
    head_norms: tuple[Tensor, ...]  # for queries and keys, or none
    num_heads: int
    num_kv_heads: int
    head_dim: int
    eps: float
    scale: float
    window: int | None


def fuse_layers(
    model: MetaModel, indices: Collection[int], slow_paths: SlowPaths, fuse: Callable[[LlamaLayer], Fused]
) -> dict[int, Fused]:
    """`fuse` builds a layer's fast form and verifies it. The layers that are left out are reported, once."""
    calls = probe_calls(model)
    return slow_paths.attempt_layers(indices, "fused", lambda index: fuse(recognize(model, calls[index])))


@torch.inference_mode()
def probe_calls(model: MetaModel) -> list[LayerCall]:
    """Each layer's arguments, for `recognize`."""
    positions = model.spread_positions(_PROBE_ROWS)
    return model.outer.layer_calls(torch.zeros_like(positions), positions, len(model.layers))


def rotary_of(call: LayerCall) -> tuple[Tensor, Tensor]:
    """The cos and sin that the model gives to a layer, each [rows, head dim]."""
    match call.kwargs.get("position_embeddings"):
        case (Tensor() as cos, Tensor() as sin):
            return cos[0], sin[0]
    raise NoFastPath("it is given no rotary encoding")


@torch.inference_mode()
def recognize(model: MetaModel, call: LayerCall) -> LlamaLayer:
    """What the called layer is made of. Raises `NoFastPath` if it is no Llama layer."""
    args, kwargs = tree_map_only(Tensor, _on_cpu, (call.args, call.kwargs))
    call = replace(call, args=args, kwargs=kwargs)
    with suppress(NoFastPath):
        return _recognize(model, call, _SWIGLU)
    return _recognize(model, call, ())


def _recognize(model: MetaModel, call: LayerCall, swiglu: tuple[str, ...]) -> LlamaLayer:
    layer, stubbed = model.layers[call.index], (*_ATTENTION, *(swiglu or ["mlp"]))
    modules: dict[str, Any] = dict(layer.named_modules())
    inside = tuple(f"{name}." for name in stubbed)
    norms = {name: weight for name, weight in layer.state_dict(keep_vars=True).items() if not name.startswith(inside)}
    linears = [modules.get(name) for name in (*_ATTENTION, *swiglu)]
    if (
        set(norms) not in ({*_NORMS}, {*_NORMS, *_HEAD_NORMS})
        or not all(type(linear) is nn.Linear or isinstance(linear, Linear) for linear in linears)
        or "mlp" not in modules
        or mixers_of(layer)
    ):
        raise NoFastPath("it does not have the parts of a Llama layer")
    parts = tuple(modules[name] for name in stubbed)
    if model.dtype != torch.float32:  # some layers limit their activations only in 16 bits
        _Probe(layer, parts, norms, call, model.dtype)
    probe = _Probe(layer, parts, norms, call, torch.float32)
    attention, norm = probe.attention, modules["input_layernorm"]
    found = LlamaLayer(
        index=call.index,
        attention=tuple(modules[name] for name in _ATTENTION),
        swiglu=tuple(modules[name] for name in swiglu),
        mlp=modules["mlp"],
        norms=tuple(norms[name] for name in _NORMS),
        head_norms=tuple(norms[name] for name in _HEAD_NORMS if name in norms),
        num_heads=attention.query.shape[1],
        num_kv_heads=attention.key.shape[1],
        head_dim=attention.key.shape[2],
        eps=getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0.0,
        scale=attention.scale,
        window=attention.window,
    )
    _check_sizes(found, call)
    if not probe.matches(found, *rotary_of(call)):
        raise NoFastPath(_SOMETHING_ELSE)
    return found


def _check_sizes(layer: LlamaLayer, call: LayerCall) -> None:
    """Every one, because the kernels check none."""
    hidden, merged = call.hidden.shape[-1], list(layer.attention[:3])
    queries, keys = layer.num_heads * layer.head_dim, layer.num_kv_heads * layer.head_dim
    sizes = [(hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden)]
    if layer.swiglu:
        gate, up, _ = layer.swiglu
        merged += gate, up
        sizes += [(hidden, gate.out_features)] * 2 + [(gate.out_features, hidden)]
    linears = (*layer.attention, *layer.swiglu)
    if (
        [(linear.in_features, linear.out_features) for linear in linears] != sizes
        or any(norm.shape != (hidden,) for norm in layer.norms)
        or any(norm.shape != (layer.head_dim,) for norm in layer.head_norms)
        or layer.head_dim % 2
        or any(linear._forward_pre_hooks for linear in linears)
        or any(linear._forward_hooks for linear in merged)
    ):
        raise NoFastPath("its parts do not have the sizes of a Llama layer's")
    if rotary_of(call)[0].shape != (_PROBE_ROWS, layer.head_dim):
        raise NoFastPath("its rotary encoding covers only part of a head")


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)


def _rows(width: int, seed: int) -> Tensor:
    """From tiny, where a norm's epsilon shows, to large."""
    return noise((_PROBE_ROWS, width), seed) * torch.logspace(-3, 1, _PROBE_ROWS)[:, None]


class _Probe:
    """One run of a layer's own code between stubs."""

    def __init__(
        self, layer: nn.Module, parts: tuple[Any, ...], norms: dict[str, Tensor], call: LayerCall, dtype: torch.dtype
    ) -> None:
        widths = [getattr(part, "out_features", call.hidden.shape[-1]) for part in parts]
        self._stubs = [_Stub(_rows(width, seed).to(dtype)) for seed, width in enumerate(widths, 1)]
        self._gains = {name: noise(norm.shape, seed) for seed, (name, norm) in enumerate(norms.items())}
        # `deepcopy` takes what its memo holds in place of a copy, so no weight is copied.
        memo: dict[int, Any] = {id(each.config): each.config for each in layer.modules() if hasattr(each, "config")}
        memo |= {id(part): stub for part, stub in zip(parts, self._stubs, strict=True)}
        memo |= {id(norm): nn.Parameter(self._gains[name], requires_grad=False) for name, norm in norms.items()}
        probe = copy.deepcopy(layer, memo).to("cpu", dtype)
        seen: list[AttentionInputs] = []

        def attend(inputs: AttentionInputs) -> Tensor:
            seen.append(inputs)
            with torch._C.DisableTorchFunction():
                return _attended(inputs).to(dtype)

        self._input = _rows(call.hidden.shape[-1], 0)
        try:
            with _OnlyLlamaOperations():
                self._output = call.apply(probe, self._input[None].to(dtype, copy=True), attend)[0]
        except Exception as error:
            if isinstance(error, NoFastPath) or is_out_of_memory(error):
                raise
            raise NoFastPath(f"it does not run as a Llama layer does ({summary(error)})") from None
        if any(len(stub.inputs) != 1 for stub in self._stubs):
            raise NoFastPath(_SOMETHING_ELSE)
        if self._stubs[-1].shape[:-1] != (1, _PROBE_ROWS):  # which is how the fused layer calls an MLP
            raise NoFastPath(_SOMETHING_ELSE)
        self.attention, *others = seen
        if others or self.attention.softcap is not None or self.attention.sinks is not None:
            raise NoFastPath("its attention is not one plain softmax")

    def matches(self, layer: LlamaLayer, cos: Tensor, sin: Tensor) -> bool:
        def normed(rows: Tensor, name: str) -> Tensor:
            return rms_norm(rows, rows.shape[-1:], self._gains[name], layer.eps) if name in self._gains else rows

        def rotated(rows: Tensor, norm: str) -> Tensor:
            heads = normed(rows.view(_PROBE_ROWS, -1, layer.head_dim), norm)
            first, second = heads.chunk(2, dim=-1)
            return heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

        q, k, v, o, *mlp = self._stubs
        residual = self._input + o.output
        pairs = [
            *((stub.inputs[0], normed(self._input, _NORMS[0])) for stub in (q, k, v)),
            (self.attention.query, rotated(q.output, _HEAD_NORMS[0])),
            (self.attention.key, rotated(k.output, _HEAD_NORMS[1])),
            (self.attention.value, v.output),
            (o.inputs[0], _attended(self.attention)),
            *((stub.inputs[0], normed(residual, _NORMS[1])) for stub in mlp[:2]),
            (self._output, residual + mlp[-1].output),
        ]
        if layer.swiglu:
            gate, up, down = mlp
            pairs.append((down.inputs[0], silu(gate.output) * up.output))
        return all(row_errors(*pair).max() <= KERNEL_LIMITS[torch.float32] for pair in pairs)


def _attended(inputs: AttentionInputs) -> Tensor:
    return noise(inputs.new_output().shape)


class _Stub(nn.Module):
    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output
        self.shape = torch.Size()  # of its input
        self.inputs: list[Tensor] = []

    def forward(self, inputs: Tensor, /) -> Tensor:
        self.shape = inputs.shape
        self.inputs.append(inputs.reshape(_PROBE_ROWS, -1).clone())
        return self.output.view(*inputs.shape[:-1], -1).clone()


class _OnlyLlamaOperations(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _OPERATIONS.fullmatch(name := getattr(func, "__name__", "")):
            raise NoFastPath(f"{_SOMETHING_ELSE}, with {name}")
        return func(*args, **kwargs or {})
