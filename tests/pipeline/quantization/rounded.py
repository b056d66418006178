"""Weights to round, and the result."""

import hashlib

import torch

from tests.pipeline.model.driver import CPU
from towline.pipeline.quantization.rounding import choose_scheme, round_weight

BITS = 4, 5, 6, 8


def scheme_of(bits, inputs):
    name = {5: "model.layers.0.self_attn.v_proj.weight"}.get(bits, "weight")
    shape = torch.Size((1 << 21, inputs))
    scheme = choose_scheme("int8" if bits == 8 else "int4", name, "head" if bits == 6 else "linear", shape, 9)
    assert scheme.bits == bits
    return scheme


def rounded(weight, bits, device=CPU):
    return round_weight(weight, scheme_of(bits, weight.shape[-1]), device)


def digest(tensor):
    parts = (part.cpu().contiguous().view(torch.uint8).numpy().tobytes() for _, part in sorted(tensor.parts.items()))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def bell_curve(*shape):
    """From integers, because `randn` differs between processors."""
    draws = torch.randint(-500, 501, (6, *shape), generator=torch.Generator().manual_seed(0))
    return (draws.sum(dim=0) * 2.0**-15).bfloat16()
