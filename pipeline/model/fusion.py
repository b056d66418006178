"""Decides whether a layer can run as fused CPU kernels: first from its structure, then by running it both ways."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...comm.frames import Span
from ..backends.cpu.decoder import Decoder, PackedLayer
from ..backends.cpu.linear import PackedLinear
from ..backends.cpu.packing import PackedMatrix
from ..backends.cpu.paging import Heads
from ..tensor_parallel.seam import sum_after
from .attention import AttentionInputs, paged_attention
from .batch import Batch
from .cache import CacheShape, allocate
from .shell import LayerCall
from .skeleton import Skeleton

_LINEARS = (*(f"self_attn.{name}_proj" for name in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_NORMS = {"input_layernorm.weight", "post_attention_layernorm.weight"}
_HEAD_NORMS = {"self_attn.q_norm.weight", "self_attn.k_norm.weight"}
_LARGEST_GROUP = 4096  # floats in the queries that share a key head; attention keeps them on its stack

_PROBE_ROWS = 12
# Of the worst row's error, as a share of what the layer added to that row, by the type of the cache.
_LIMITS = {torch.float32: 1e-3, torch.float16: 5e-2}


class NotFusableError(Exception):
    """The reason that a layer stays on the plain path."""


@dataclass(frozen=True)
class Fused:
    layer: PackedLayer
    rotary: bytes  # equal for layers that are given the same cos and sin


def fuse(skeleton: Skeleton, index: int) -> Fused:
    """The fused form of a loaded layer, which shares its packed weights."""
    stock = skeleton.layers[index]
    _check_structure(stock)
    # Positions from the whole context, since some models treat far ones differently.
    positions = torch.linspace(0, skeleton.context_limit - 1, _PROBE_ROWS, dtype=torch.float64).long()
    spans = [Span(0, 0, _PROBE_ROWS, [0])]
    # Rows from tiny, where a norm's epsilon shows, to large.
    inputs = torch.randn(_PROBE_ROWS, skeleton.trace.hidden_size, generator=torch.Generator().manual_seed(0))
    inputs *= torch.logspace(-3, 1, _PROBE_ROWS)[:, None]

    seen: list[AttentionInputs] = []

    def attend(call: AttentionInputs) -> Tensor:
        seen.append(call)
        return paged_attention(call, allocate([call.cache_shape], 1, inputs.device)[0], Batch(spans, inputs.device))

    call = skeleton.shell.calls(torch.zeros_like(positions), positions, index + 1)[index]
    with _RefuseClamps():
        expected = call.apply(stock, inputs[None].clone(), attend)[0]
    layer = _packed_layer(stock, seen)
    cos, sin = rotary_of(call)
    if cos.shape != (_PROBE_ROWS, layer.heads.width):
        raise NotFusableError("its rotary encoding covers only part of a head")

    added = (expected - inputs).norm(dim=-1) + 1e-3 * inputs.norm(dim=-1)
    # First with an exact cache, which lets the limit be tight, and then with the one that will serve.
    for shape in dict.fromkeys([seen[0].cache_shape, cache_shape(layer, seen[0].cache_shape)]):
        pages = allocate([shape], 1, inputs.device)[0]
        actual = Decoder([layer], [(pages.keys, pages.values)]).forward(spans, inputs, cos, sin)
        if not ((actual - expected).norm(dim=-1) / added).max() <= _LIMITS[shape.dtype]:
            raise NotFusableError("it has the parts of a Llama layer but computes something else")
    return Fused(layer, torch.cat([cos, sin]).numpy().tobytes())


def cache_shape(layer: PackedLayer, stock: CacheShape) -> CacheShape:
    """Beside int8 weights, a float32 cache would be half of what a step reads."""
    return replace(stock, dtype=torch.float16) if layer.down.int8 else stock


def rotary_of(call: LayerCall) -> tuple[Tensor, Tensor]:
    """The cos and sin that the model gives to a layer, each [rows, width]."""
    match call.kwargs.get("position_embeddings"):
        case (Tensor() as cos, Tensor() as sin):
            return cos[0], sin[0]
    raise NotFusableError("it is given no rotary encoding")


def _check_structure(stock: nn.Module) -> None:
    linears = {name for name, module in stock.named_modules() if isinstance(module, PackedLinear)}
    if linears != set(_LINEARS) or set(stock.state_dict()) not in (_NORMS, _NORMS | _HEAD_NORMS):
        raise NotFusableError("it does not have the parts of a Llama layer")


def _packed_layer(stock: nn.Module, seen: list[AttentionInputs]) -> PackedLayer:
    """Checks every size, because the kernels check none."""
    attention, *others = seen
    if others or attention.softcap is not None or attention.sinks is not None:
        raise NotFusableError("its attention is not one plain softmax")
    heads = Heads(attention.query.shape[1], *attention.key.shape[1:])
    modules: dict[str, Any] = dict(stock.named_modules())
    matrices: list[PackedMatrix] = [modules[name].matrix for name in _LINEARS]
    query, key, value, output, gate, up, down = matrices
    norms = {name: weight.float().contiguous() for name, weight in stock.state_dict().items()}

    hidden, inner, queries, keys = query.inputs, gate.outputs, heads.queries * heads.width, heads.keys * heads.width
    sizes = [(hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden)]
    sizes += [(hidden, inner), (hidden, inner), (inner, hidden)]
    if (
        [(matrix.inputs, matrix.outputs) for matrix in matrices] != sizes
        or any(weight.shape != (hidden if name in _NORMS else heads.width,) for name, weight in norms.items())
        or heads.width % 2
        or heads.group * heads.width > _LARGEST_GROUP
    ):
        raise NotFusableError("its parts do not have the sizes of a Llama layer's")
    norm = modules["input_layernorm"]
    return PackedLayer(
        heads=heads,
        attention_norm=norms["input_layernorm.weight"],
        query=query,
        key=key,
        value=value,
        query_norm=norms.get("self_attn.q_norm.weight"),
        key_norm=norms.get("self_attn.k_norm.weight"),
        output=output,
        mlp_norm=norms["post_attention_layernorm.weight"],
        gate=gate,
        up=up,
        down=down,
        epsilon=getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0.0,
        scale=attention.scale,
        window=attention.window,
        output_sum=sum_after(modules["self_attn.o_proj"]),
        down_sum=sum_after(modules["mlp.down_proj"]),
    )


class _RefuseClamps(TorchFunctionMode):
    """A probe cannot find a limit that its numbers do not reach, so this watches for one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").startswith(("clamp", "clip")):
            raise NotFusableError("it clamps its activations")
        return func(*args, **kwargs or {})
