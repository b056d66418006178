import pytest
import torch
from torch.nn.functional import linear

from towline.pipeline.backends.cpu.int8 import Int8LinearMethod
from towline.pipeline.backends.cpu.linear import PackedLinearMethod


def packed(weight, target, bias=None, int8=False):
    return (Int8LinearMethod if int8 else PackedLinearMethod)(weight.device, target).create(weight, bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_matches_torch_for_every_tile_height_and_ragged_panels(target, dtype):
    for outputs, inputs in [(1, 8), (77, 40), (96, 1000)]:
        weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype)
        layer = packed(weight, target, bias)
        for rows in [*range(15), 25, 301]:
            x = torch.randn(rows, inputs)
            expected = linear(x.double(), weight.double(), bias.double()).float()
            torch.testing.assert_close(layer(x), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_keeps_every_bit_of_16_bit_weights(target, dtype):
    weight = (torch.randn(70, 24) * torch.logspace(-7, 3, 24)).to(dtype)
    assert torch.equal(packed(weight, target)(torch.eye(24)), weight.float().T)
    assert torch.equal(packed(weight, target).weight, weight.float())


def test_packs_a_weight_too_large_to_convert_at_once(host):
    weight, x = torch.randn(5001, 512).bfloat16(), torch.randn(3, 512)
    torch.testing.assert_close(packed(weight, host)(x), x @ weight.float().T, atol=2e-4, rtol=0)
    torch.testing.assert_close(packed(weight, host, int8=True)(x), x @ weight.float().T, atol=1.5, rtol=0)


def test_takes_transposed_weights_and_strided_inputs_with_leading_dimensions(host):
    weight, x = torch.randn(16, 33).bfloat16().T, torch.randn(2, 3, 32)[..., ::2]
    torch.testing.assert_close(packed(weight, host)(x), x @ weight.float().T)


def test_int8_loses_little_beyond_the_rounding_of_its_weights_even_with_outliers(target):
    scales = torch.logspace(-3, 1, 45)[:, None]
    weight = torch.randint(-127, 128, (45, 200)).float()
    weight[:, 0], weight[7] = 127, 0
    weight *= scales
    for rows in [*range(1, 14), 100]:
        x = torch.randn(rows, 200)
        x[:, 5] *= 100
        error = (packed(weight, target, int8=True)(x) - x @ weight.T).abs()
        assert (error <= 1e-3 * x.norm(dim=1, keepdim=True) * weight.abs().amax(dim=1)).all()


def test_int8_sums_cannot_overflow_and_a_zero_row_stays_zero(target):
    x = torch.stack([torch.ones(32768), torch.zeros(32768)])
    result = packed(torch.ones(3, 32768), target, int8=True)(x)
    torch.testing.assert_close(result, x @ torch.ones(32768, 3), rtol=2e-3, atol=0)


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_is_the_same_to_the_bit_whatever_its_batch_and_thread_count(target, int8):
    layer, x = packed(torch.randn(100, 264).bfloat16(), target, int8=int8), torch.randn(29, 264)
    x[3], x[4] = 1e6, torch.nan
    alone = torch.cat([layer(row[None]) for row in x])
    assert alone.isnan().any(dim=1).nonzero().tolist() == [[4]]
    for threads in [1, 2, 7]:
        torch.set_num_threads(threads)
        torch.testing.assert_close(layer(x), alone, atol=0, rtol=0, equal_nan=True)


def test_refuses_shapes_that_the_kernel_would_misread(host):
    with pytest.raises(ValueError, match="cannot pack"):
        packed(torch.randn(8, 12), host)
    with pytest.raises(ValueError, match="rows of 16 inputs"):
        packed(torch.randn(8, 16), host)(torch.randn(2, 8))
