"""The matmul and lookup kernels, against weights that the reference code has widened."""

import pytest
import torch

from tests.support.schemes import SCHEMES, random_weight
from towline.pipeline.backends.cuda import matmul as kernels
from towline.pipeline.backends.cuda.matmul import grouped_matmul, lookup, matmul, sort_by_expert, tilings
from towline.pipeline.backends.verify import noise, row_errors
from towline.pipeline.quantization.tensor import dequantize

LIMITS = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# The interpreter cannot multiply in bfloat16.
HALVES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
EVERY_SCHEME = pytest.mark.parametrize("name", SCHEMES)


def assert_matches(actual, expected, dtype):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    assert row_errors(actual.cpu().flatten(0, -2), expected.flatten(0, -2)).max() < LIMITS[dtype]


def check_dense(device, name, dtype, num_rows, shape, has_bias=False):
    weight, rows = random_weight(SCHEMES[name], shape), noise((num_rows, shape[1])).to(dtype)
    bias = noise(shape[:1], 1).to(device, dtype) if has_bias else None
    expected = rows.float() @ weight.dequantize().T + (bias.cpu() if has_bias else 0)
    assert_matches(matmul(rows.to(device), weight.to(device), bias), expected, dtype)


def check_grouped(device, name, dtype, experts, shape, is_shared=True, tiling=None):
    weight = noise(shape, 2).to(dtype) if name == "plain" else random_weight(SCHEMES[name], shape)
    rows = noise((len(experts), 1 if is_shared else experts.shape[1], shape[2])).to(dtype)
    expected = (dequantize(weight)[experts] @ rows.float()[..., None])[..., 0]
    assert_matches(grouped_matmul(rows.to(device), weight.to(device), experts.to(device), tiling), expected, dtype)


def routing(num_rows, num_experts, k):
    return noise((num_rows, num_experts), 3).topk(k).indices


@pytest.fixture
def splits(monkeypatch):
    """The number of splits in each launch that had any, with room for three whatever the device."""
    counts, kernel = [], kernels._sum_kernel

    class Counting:
        def __getitem__(self, grid):
            return lambda *arguments, **options: (counts.append(arguments[3]), kernel[grid](*arguments, **options))

    monkeypatch.setattr(kernels, "_sum_kernel", Counting())
    monkeypatch.setattr(kernels, "programs_to_fill", lambda device: 1 << 20)
    monkeypatch.setattr(kernels, "_MIN_SPLIT_INPUTS", 1)
    monkeypatch.setattr(kernels, "_MAX_SPLITS", 3)
    return counts


@EVERY_SCHEME
@pytest.mark.parametrize("inputs", [512, 555])
def test_a_lookup_gives_the_reference_s_weights(device, name, inputs):
    weight, ids = random_weight(SCHEMES[name], (9, inputs)), torch.tensor([8, 0])
    expected = weight.dequantize()[ids]
    actual = lookup(ids.to(device), weight.to(device), torch.float32).cpu()
    # A GPU rounds a product and a sum once, and divides approximately.
    limit = 1e-6 * float(expected.abs().max()) if device.type == "cuda" else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=limit)


@pytest.mark.parametrize(("name", "part"), [("FP8_by_block", "codes"), ("NVFP4", "scales"), ("MXFP4", "scales")])
def test_every_finite_8_bit_float_is_decoded(device, name, part):
    weight = random_weight(SCHEMES[name], (16, 16 if part == "codes" else 16 * SCHEMES[name].group_size))
    every = torch.arange(256, dtype=torch.uint8).view(16, 16)
    weight.parts[part].view(torch.uint8)[:, :16] = every.clamp(max=250) if name == "MXFP4" else every
    expected = weight.dequantize()
    actual = lookup(torch.arange(16, device=device), weight.to(device), torch.float32).cpu()
    torch.testing.assert_close(actual[expected.isfinite()], expected[expected.isfinite()], rtol=1e-6, atol=0)


@EVERY_SCHEME
@pytest.mark.parametrize("dtype", HALVES)
def test_every_scheme_is_multiplied_with_a_short_last_group(device, name, dtype):
    check_dense(device, name, dtype, 3, (20, 300))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("name", "num_rows", "has_bias"), [("Q4_K", 1, False), ("Q6_K", 17, True), ("AWQ", 131, True)])
def test_each_tiling_covers_its_rows_and_outputs(device, name, num_rows, has_bias, dtype):
    if dtype == torch.float32:
        check_dense(device, name, dtype, min(num_rows, 19), (70, 64), has_bias)
    else:
        check_dense(device, name, dtype, num_rows, (130, 256), has_bias)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("num_rows", "inputs", "count"), [(2, 1100, 3), (40, 512, 2), (70, 300, 3)])
def test_split_inputs_add_up_with_one_bias(device, splits, dtype, num_rows, inputs, count):
    check_dense(device, "Q5_K", dtype, num_rows, (12, inputs), has_bias=True)
    assert splits == [count]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["plain", *SCHEMES])
def test_every_scheme_is_multiplied_by_expert(device, name, dtype):
    check_grouped(device, name, dtype, torch.tensor([[2, 0], [0, 2]]), (3, 20, 200))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("name", "is_shared"), [("plain", True), ("GPTQ_act_order", False)])
def test_an_expert_may_fill_several_tiles_or_none(device, name, is_shared, dtype):
    for tiling in tilings(dtype, device):
        experts = torch.tensor([(3, row % 2) for row in range(tiling.rows + 2)])
        check_grouped(device, name, dtype, experts, (4, 70, 40), is_shared, tiling)


@pytest.mark.parametrize("name", ["plain", "MXFP4"])
def test_experts_inputs_are_split_too(device, splits, name):
    check_grouped(device, name, torch.float16, routing(2, 3, 2), (3, 8, 600))
    assert splits == [3]


@pytest.mark.parametrize(
    ("experts", "num_experts"),
    [(routing(1, 40, 8), 40), (routing(300, 5, 2), 5), (torch.zeros(32, 1).long(), 1), (torch.arange(51)[None] % 3, 3)],
)
def test_the_sort_puts_each_pair_in_one_tile_of_its_expert(device, experts, num_experts):
    pairs, tile_experts = (each.cpu() for each in sort_by_expert(experts.to(device), num_experts, 16))
    pairs, tile_experts = pairs[tile_experts >= 0], tile_experts[tile_experts >= 0]
    assert pairs[pairs >= 0].tolist() == experts.flatten().argsort(stable=True).tolist()
    assert ((experts.flatten()[pairs] == tile_experts[:, None]) | (pairs == -1)).all()
    assert len(pairs) == (experts.flatten().bincount() + 15).div(16, rounding_mode="floor").sum()


def test_no_rows_give_no_results_and_rows_of_the_wrong_shape_are_refused(device):
    matrix, stack = (random_weight(SCHEMES["Q4_0"], shape).to(device) for shape in ((8, 32), (2, 8, 32)))
    rows, experts = torch.ones(3, 2, 32, device=device), torch.zeros(3, 4, dtype=torch.int64, device=device)
    assert matmul(rows[:0, 0], matrix, None).shape == (0, 8)
    assert grouped_matmul(rows[:0, :1], stack, experts[:0]).shape == (0, 4, 8)
    with pytest.raises(ValueError, match="expected rows of 32 inputs"):
        matmul(rows.flatten(1), matrix, None)
    with pytest.raises(ValueError, match="cannot send rows"):
        grouped_matmul(rows, stack, experts)


def test_weights_past_32_bit_offsets_are_found(device):
    """Only the last expert is written, so on a CPU the rest takes no memory."""
    stack = torch.empty(1 + (1 << 17), 64, 256, dtype=torch.float16, device=device)
    stack[-1], rows = noise((64, 256)), noise((1, 256), 1).to(device, torch.float16)
    pairs = torch.tensor([[0] + [-1] * 15], dtype=torch.int32, device=device)
    tiling, last = tilings(torch.float16, device)[0], pairs.new_tensor([len(stack) - 1])
    actual = kernels._multiply(rows, stack, None, tiling, 1, pairs, last)
    assert_matches(actual, rows.float().cpu() @ stack[-1].float().cpu().T, torch.float16)
