"""A scheme of every kind that a format can give, and random weights in them."""

import torch

from towline.pipeline import stage
from towline.pipeline.model.dummy_weights import random_like
from towline.pipeline.quantization.tensor import E2M1, QuantizedTensor, Scheme

HALF, BYTE, E4M3, E8M0 = torch.float16, torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu
WHOLE_ROW = 1 << 20
INTEGER_TABLE = tuple(
    float(value) for value in (-128, -99, -80, -61, -47, -30, -19, -7, 2, 11, 27, 40, 58, 71, 95, 127)
)
K_QUANT = {"block_size": 256, "scale_dtype": BYTE, "has_mins": True}
SIGNED_K_QUANT = {"block_size": 256, "scale_dtype": torch.int8}
NVFP4 = {"bits": 4, "values": E2M1, "group_size": 16, "scale_dtype": E4M3, "block_size": WHOLE_ROW}
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(name="Q2_K", bits=2, group_size=16, mins_in_scales=True, **K_QUANT),
        Scheme(name="Q3_K", bits=3, group_size=16, zero=4, **SIGNED_K_QUANT),
        Scheme(name="Q4_K", bits=4, group_size=32, **K_QUANT),
        Scheme(name="Q5_K", bits=5, group_size=32, **K_QUANT),
        Scheme(name="Q6_K", bits=6, group_size=16, zero=32, **SIGNED_K_QUANT),
        Scheme(name="Q4_0", bits=4, group_size=32, zero=8, scale_dtype=HALF),
        Scheme(name="Q5_1", bits=5, group_size=32, scale_dtype=HALF, has_mins=True),
        Scheme(name="Q8_0", bits=8, group_size=32, zero=128, scale_dtype=HALF),
        Scheme(name="IQ4_XS", bits=4, values=INTEGER_TABLE, group_size=32, **SIGNED_K_QUANT),
        Scheme(name="MXFP4", bits=4, values=E2M1, group_size=32, scale_dtype=E8M0),
        Scheme(name="NVFP4", block_dtype=torch.float32, block_divides=True, **NVFP4),
        Scheme(name="FP8_by_block", bits=8, values="e4m3", group_size=128, scale_dtype=torch.float32),
        Scheme(name="int8", bits=8, group_size=WHOLE_ROW, zero=128, scale_dtype=torch.float32),
        Scheme(name="AWQ", bits=4, group_size=128, zero=None, scale_dtype=torch.bfloat16),
        Scheme(name="GPTQ_act_order", bits=4, group_size=64, zero=None, scale_dtype=HALF, is_permuted=True),
        Scheme(name="groups_of_96", bits=2, group_size=96, zero=None, scale_dtype=HALF),
    )
}
# No format gives one, and no kernel takes it.
FLOAT_TABLE = Scheme(name="floats", bits=4, values=tuple(n / 3 for n in range(16)), group_size=64, scale_dtype=HALF)


def random_weight(scheme, shape, seed=0):
    """Every code can occur, and every scale, zero and min differs."""
    generator = torch.Generator().manual_seed(seed)
    *leading, inputs = shape

    def integers(low, high, size):
        return torch.randint(low, high, (*leading, size), generator=generator)

    def part(name, size, dtype):
        if name == "zeros":
            return integers(0, 1 << scheme.bits, size).to(dtype)
        if not dtype.is_floating_point:
            return integers(0, 256, size).to(dtype)
        sign = 1 if dtype == E8M0 else 2 * integers(0, 2, size) - 1
        magnitude = 2 ** (integers(-400, 0, size) / 100)
        if name.startswith("block"):
            return (sign * magnitude * (50 if scheme.block_divides else 1e-3)).to(dtype)
        return (sign * magnitude / 16).to(dtype)  # in e4m3 some are subnormal

    codes = integers(0, 1 << scheme.bits, inputs).to(BYTE)
    if scheme.values == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    parts = {name: part(name, *form) for name, form in scheme.parts(inputs).items() if not name.endswith("codes")}
    order = torch.rand(*leading[:-1], inputs, generator=generator).argsort().int() if scheme.is_permuted else None
    return QuantizedTensor.from_codes(scheme, codes, order, **parts)


def use_random_weights(monkeypatch, **schemes):
    """Stages then load as from a quantised file. A matrix gets the first scheme whose key ends its module's name."""
    open_weights = stage.open_weights

    def quantized(name, weight):
        found = [scheme for end, scheme in schemes.items() if name.endswith(f"{end}.weight")]
        return random_like(QuantizedTensor.empty(SCHEMES[found[0]], weight.shape, "meta")) if found else weight

    def open_quantized(*arguments):
        source = open_weights(*arguments)
        read = source.read
        source.read = lambda names: ((aliases, quantized(max(aliases), weight)) for aliases, weight in read(names))
        return source

    monkeypatch.setattr(stage, "open_weights", open_quantized)
