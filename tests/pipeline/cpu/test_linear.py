from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear

from tests.support.schemes import FLOAT_TABLE, SCHEMES, random_weight
from towline.pipeline.backends.cpu.linear import PackedLinearMethod, PackedMatrix
from towline.pipeline.model.linear import Linear
from towline.pipeline.quantization.rounding import choose_scheme, round_weight
from towline.pipeline.quantization.tensor import dequantize

CPU = torch.device("cpu")


def packed(weight, target, dtype=torch.float32, quantize=None):
    if quantize:
        weight = round_weight(weight, choose_scheme(quantize, "", "linear", weight.shape, 1), CPU)
    matrix = PackedLinearMethod(CPU, dtype, quantize, target).create(weight)
    assert isinstance(matrix, PackedMatrix)
    return matrix


def assert_multiplies(matrix, weight, row_counts, limit):
    weight = dequantize(weight).double()
    for count in row_counts:
        x = torch.randn(count, weight.shape[1])
        error = (matrix.multiply(x, None) - x.double() @ weight.T).abs()
        assert (error <= limit * weight.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_matches_torch_for_every_tile_height_and_ragged_panels(target, dtype):
    for outputs, inputs in [(1, 8), (77, 40), (96, 1000)]:
        weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs)
        layer = Linear(packed(weight, target), bias)
        for rows in [*range(15), 25, 301]:
            x = torch.randn(rows, inputs)
            expected = linear(x.double(), weight.double(), bias.double()).float()
            torch.testing.assert_close(layer(x), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_keeps_every_bit_of_16_bit_weights(target, dtype):
    weight = (torch.randn(70, 24) * torch.logspace(-7, 3, 24)).to(dtype)
    assert torch.equal(packed(weight, target).multiply(torch.eye(24), None), weight.float().T)
    assert torch.equal(Linear(packed(weight, target), None).weight * 1, weight.float())


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_is_multiplied_in_float32_and_looked_up_to_the_bit(host, name):
    weight = random_weight(SCHEMES[name], (90, 768))
    matrix = packed(weight, host)
    assert_multiplies(matrix, weight, [*range(host.tile + 2), 40], 1e-5)
    assert torch.equal(matrix.dense, weight.dequantize())
    assert matrix.weights.data.nbytes <= 1.04 * weight.nbytes * matrix.weights.padded_out_features / 90 or "96" in name


@pytest.mark.parametrize("name", ["Q4_K", "IQ4_XS"])
def test_other_processors_code_gives_the_same_bits(host, target, name):
    weight, x = random_weight(SCHEMES[name], (50, 512)), torch.randn(9, 512)
    assert torch.equal(packed(weight, target).multiply(x, None), packed(weight, host).multiply(x, None))


@pytest.mark.parametrize("name", ["AWQ", "FP8_by_block", "NVFP4"])
def test_a_row_may_end_inside_a_group(host, name):
    weight = random_weight(SCHEMES[name], (20, 320))
    assert_multiplies(packed(weight, host), weight, [3], 1e-5)


def test_inputs_from_tiny_to_huge_keep_their_precision(host):
    weight, x = random_weight(SCHEMES["Q4_K"], (16, 256)), torch.randn(1, 256)
    matrix = packed(weight, host)
    for scale in (2.0**-40, 2.0**28):
        assert torch.equal(matrix.multiply(x * scale, None), matrix.multiply(x, None) * scale)


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q5_1", "Q6_K", "Q8_0", "IQ4_XS", "NVFP4", "GPTQ_act_order"])
def test_rounded_inputs_lose_nothing_but_their_rounding(host, name):
    if host.vectors == "portable":
        pytest.skip("only x86 has these kernels")
    weight = random_weight(SCHEMES[name], (90, 768))
    matrix = packed(weight, host, torch.int8)
    assert_multiplies(matrix, weight, [1, 5, 40], 0.04)
    # These are held exactly, and make the largest sums.
    x = 127.0 * torch.stack([torch.ones(768), -torch.ones(768), torch.randn(768).sign(), torch.zeros(768)])
    error = matrix.multiply(x, None) - x.double() @ weight.dequantize().double().T
    assert (error.abs() <= 127e-5 * weight.dequantize().abs().sum(dim=1)).all()


def test_packs_a_weight_too_large_to_convert_at_once(host):
    weight, x = torch.randn(5001, 512).bfloat16(), torch.randn(3, 512)
    assert_multiplies(packed(weight, host), weight, [3], 1e-5)
    torch.testing.assert_close(
        packed(weight, host, quantize="int8").multiply(x, None), x @ weight.float().T, atol=1.5, rtol=0
    )
    weight = random_weight(SCHEMES["Q4_K"], (5001, 512))
    assert_multiplies(packed(weight, host), weight, [3], 1e-5)


def test_takes_transposed_weights_and_strided_inputs_with_leading_dimensions(host):
    weight, x = torch.randn(16, 33).bfloat16(), torch.randn(2, 3, 32)[..., ::2]
    torch.testing.assert_close(Linear(packed(weight.T, host), None)(x), x @ weight.float())


def test_int8_loses_little_beyond_the_rounding_of_its_weights_even_with_outliers(target):
    scales = torch.logspace(-3, 1, 45)[:, None]
    weight = torch.randint(-127, 128, (45, 200)).float()
    weight[:, 0], weight[7] = 127, 0
    weight *= scales
    matrix = packed(weight, target, quantize="int8")
    torch.testing.assert_close(matrix.dense, weight)
    for rows in [*range(1, 14), 100]:
        x = torch.randn(rows, 200)
        x[:, 5] *= 100
        error = (matrix.multiply(x, None) - x @ weight.T).abs()
        assert (error <= 1e-3 * x.norm(dim=1, keepdim=True) * weight.abs().amax(dim=1)).all()


def test_int8_sums_cannot_overflow_and_a_zero_row_stays_zero(target):
    x = torch.stack([torch.ones(32768), torch.zeros(32768)])
    result = packed(torch.ones(16, 32768), target, quantize="int8").multiply(x, None)
    torch.testing.assert_close(result, x @ torch.ones(32768, 16), rtol=2e-3, atol=0)


def matrix_of(kind, shape, target):
    if kind in ("bfloat16", "int8"):
        weight = torch.randn(shape).bfloat16()
        return packed(weight, target, quantize="int8" if kind == "int8" else None), weight.float()
    name, _, inputs = kind.partition(" with ")
    if inputs and target.vectors == "portable":
        pytest.skip("only x86 has these kernels")
    weight = random_weight(SCHEMES[name], shape)
    return packed(weight, target, torch.int8 if inputs else torch.float32), weight.dequantize()


KINDS = ["bfloat16", "int8", "Q4_K", "Q6_K", "GPTQ_act_order", "Q4_K with int8 inputs"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_is_the_same_to_the_bit_whatever_its_batch_and_thread_count(host, kind):
    (matrix, _), x = matrix_of(kind, (100, 768), host), torch.randn(41, 768)
    x[3], x[4, 7] = 1e6, torch.nan
    alone = torch.cat([matrix.multiply(row[None], None) for row in x])
    assert alone.isnan().any(dim=1).nonzero().tolist() == [[4]]
    for threads, count in [(1, 41), (2, 2), (2, 3), (7, 41)]:
        torch.set_num_threads(threads)
        torch.testing.assert_close(matrix.multiply(x[:count], None), alone[:count], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_each_pair_meets_its_own_expert_to_the_same_bits_as_alone(host, kind):
    matrix, weight = matrix_of(kind, (7, 40, 768), host)
    experts = torch.stack([torch.randperm(5)[:3] for _ in range(30)]) + 1  # the first and the last are never visited
    for x in torch.randn(30, 1, 768), torch.randn(30, 3, 768):
        torch.set_num_threads(3)
        actual = matrix.multiply_by_expert(x, experts)
        expected = torch.einsum("rki,rkoi->rko", x.expand(30, 3, 768), weight[experts])
        assert (actual - expected).norm() < (0.02 if "int8" in kind else 1e-5) * expected.norm()
        torch.set_num_threads(1)
        assert torch.equal(
            actual, torch.cat([matrix.multiply_by_expert(x[[row]], experts[[row]]) for row in range(30)])
        )


def test_what_the_kernels_would_misread_is_not_given_to_them(host):
    method = PackedLinearMethod(CPU, torch.float32)
    assert not method.accepts(torch.randn(8, 12))
    for scheme, width in [(FLOAT_TABLE, 64), ("NVFP4", 48), (replace(SCHEMES["AWQ"], group_size=8), 64)]:
        weight = random_weight(SCHEMES.get(scheme, scheme), (8, width))
        assert not isinstance(method.create(weight), PackedMatrix)
        assert_multiplies(method.create(weight), weight, [2], 1e-5)
    with pytest.raises(ValueError, match="cannot multiply rows of shape"):
        packed(torch.randn(8, 16), host).multiply(torch.randn(2, 8), None)
    for outside in (8, -1):
        with pytest.raises(IndexError, match="outside"):
            packed(torch.randn(8, 16), host).lookup(torch.tensor([outside]))
