"""Small layers, compiled from their own code, against that code."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from towline.comm.frames import Span
from towline.pipeline.backends.cpu.compiled_layer import CompiledLayers
from towline.pipeline.backends.cpu.linear import PackedLinearMethod
from towline.pipeline.backends.cpu.row_graph import NUM_ROWS
from towline.pipeline.backends.cpu.tracing import trace_layer
from towline.pipeline.model.kv_cache import Batch, KVSpec, uniform_size
from towline.pipeline.model.outer_model import LayerCall
from towline.pipeline.slow_paths import NoFastPath

WIDTH = 48
GAIN, TABLE, ROUTER = (
    torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in (WIDTH, (WIDTH, 16), (WIDTH, WIDTH))
)
KEPT = torch.zeros(1, NUM_ROWS, WIDTH)


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def compiled(function):
    method = PackedLinearMethod(torch.device("cpu"), torch.float32)
    graph = trace_layer(Layer(function), LayerCall(0, torch.zeros(1, NUM_ROWS, WIDTH), (), {}), [], method)
    cache = KVSpec(1, 1, 1, torch.float32).allocate(
        uniform_size(4), lambda shape, dtype: torch.empty(shape, dtype=dtype)
    )
    layers = CompiledLayers([graph], (WIDTH, 0), [cache], method.target)
    return lambda x: layers.forward(Batch([Span(0, 0, len(x), [0, 1, 2, 3])], x.device), x, x[:, :0])


def heads(x):
    return x.unflatten(-1, (4, 12))


def in_place_through_views(x):
    y = x * 2
    y[..., 5:20].mul_(3).add_(x[..., :15])
    z = torch.zeros_like(x)
    z[..., ::2] = y[..., 1::2]
    return z


def best_groups(x):
    groups = heads(x.sigmoid()).topk(2, dim=-1)[0].sum(dim=-1)
    chosen = torch.zeros_like(groups).scatter_(-1, groups.topk(2, dim=-1, sorted=False)[1], 1)
    return x.masked_fill(~chosen[..., None].expand(*groups.shape, 12).reshape(x.shape).bool(), -5.0)


FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) / (x.abs() + 1) - x.pow(3) * GAIN,
    "roots": lambda x: (x * x + 1).rsqrt() + (x.square() + 1).pow(-0.5) + x.abs().sqrt() + (1 + x.abs()).reciprocal(),
    "exp, log and floor": lambda x: (x.abs() + 0.1).log() + (x / 8).exp() + x.floor(),
    "activations": lambda x: functional.silu(x) + functional.relu(x) + x.sigmoid() + x.tanh() + x.erf(),
    "rarer functions": lambda x: x.cos() * x.sin() + functional.softplus(3 * x) + (x / 8).expm1(),
    "gelu": lambda x: functional.gelu(x) - 2 * functional.gelu(x, approximate="tanh"),
    "limits": lambda x: x.clamp(min=-1, max=7) + x.clamp(max=1e4) + torch.where(x > 0.5, x, GAIN) + (x <= 0),
    "norms": lambda x: functional.layer_norm(x, [WIDTH], GAIN, GAIN) + functional.rms_norm(x, [WIDTH], GAIN, 1e-6),
    "norms by head": lambda x: functional.normalize(heads(x), dim=-1).flatten(-2) * x.mean(dim=-1, keepdim=True),
    "across heads": lambda x: (heads(x).softmax(dim=-2) + heads(x).amax(dim=-2, keepdim=True)).flatten(-2),
    "heads first": lambda x: (heads(x).transpose(1, 2) * GAIN[:12]).transpose(1, 2).reshape(x.shape),
    "interleaved": lambda x: torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2) * GAIN,
    "padded": lambda x: torch.cat([x[..., 40:].repeat(1, 1, 5), x.new_ones(1, x.shape[1], 8)], dim=-1),
    "padded by head": lambda x: functional.pad(heads(x)[..., 1:, 3:] * 2, (1, 2, 0, 1), value=0.5).flatten(-2),
    "parts of its input": lambda x: torch.cat([x[..., :3] * 2, x[..., 24:], x[..., 3:24]], dim=-1),
    "in place": in_place_through_views,
    "top k": lambda x: torch.cat([*x.topk(20), x.gather(-1, (-x).topk(7)[1]), x.max(dim=-1, keepdim=True)[0]], dim=-1),
    "best groups": best_groups,
    "lookup": lambda x: functional.embedding(x.topk(3)[1], TABLE).flatten(-2),
    "a router's matrix": lambda x: functional.linear(x, ROUTER, GAIN).softmax(dim=-1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_compiled_layer_computes_what_its_code_does(name):
    x = torch.randn(37, WIDTH) * torch.logspace(-2, 0.5, 37)[:, None]
    torch.testing.assert_close(compiled(FUNCTIONS[name])(x), FUNCTIONS[name](x[None])[0], atol=5e-6, rtol=1e-5)


def test_a_row_of_nan_is_still_routed_to_experts_that_exist():
    x = torch.randn(3, WIDTH)
    x[1] = torch.nan
    chosen = compiled(lambda x: x.topk(WIDTH)[1].float())(x)
    assert chosen.sort().values.tolist() == [list(range(WIDTH))] * 3


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x - x.mean(dim=1, keepdim=True), "each row alone"),
        (lambda x: torch.cat([x[:, 1:], x[:, :1]], dim=1), "each row alone"),
        (lambda x: x * torch.arange(x.shape[1])[:, None], "each row alone"),
        (lambda x: x * x.sum(), "arguments"),
        (lambda x: x if x[0, 0, 0] > 0 else -x, "each row alone"),
        (lambda x: x * x.tolist()[0][0][0], "reads its activations"),
        (lambda x: x.cumsum(dim=-1), "uses cumsum"),
        (lambda x: x.bfloat16().float(), "computes in torch.bfloat16"),
        (lambda x: x.long().float(), "into integers"),
        (lambda x: x.view(torch.int32).float(), "another type"),
        (lambda x: KEPT.add_(x), "outlives the step"),
    ],
)
def test_what_the_row_kernel_would_get_wrong_is_not_compiled(function, reason):
    with pytest.raises(NoFastPath, match=reason):
        compiled(function)
