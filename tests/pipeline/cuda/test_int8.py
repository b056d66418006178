import pytest
import torch
from torch import nn

from towline.pipeline.backends.cuda.int8 import PROBE_ROWS, Int8LinearMethod, triton_matmul
from towline.pipeline.backends.reference import int8
from towline.pipeline.model.linear import LinearMethod


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def quantized(weight, bias, dtype, device):
    return Int8LinearMethod(device).create(weight, bias, dtype)


def test_each_output_is_rounded_by_a_scale_of_its_own_in_any_slice(device, monkeypatch):
    monkeypatch.setattr(int8, "_SLICE", 100)
    weight = noise(7, 40) * torch.tensor([1e-4, 1, 50, 0, 1, 2, 3])[:, None]
    linear = quantized(weight, noise(7), torch.float32, device)
    assert linear.codes.dtype == torch.int8
    assert ((linear.weight.cpu() - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
    rows = noise(1, 3, 40).to(device)
    torch.testing.assert_close(linear(rows), rows @ linear.weight.T + linear.bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("dtype", "count", "limit"),
    [
        (torch.float32, 19, 1e-5),
        *[(torch.float16, count, 2e-3) for count in (1, *PROBE_ROWS, 131)],
        *[pytest.param(torch.bfloat16, count, 2e-2, marks=pytest.mark.gpu) for count in (1, *PROBE_ROWS, 131)],
    ],
)
def test_the_kernel_matches_the_widened_weights(device, dtype, count, limit, bias):
    linear = quantized(noise(70, 300) / 17, noise(70).to(dtype) if bias else None, dtype, device)
    rows = noise(count, 300).to(device, dtype)
    expected = int8.reference_matmul(rows.float(), linear.codes, linear.scales, linear.bias)
    actual = triton_matmul(rows, linear.codes, linear.scales, linear.bias)
    assert actual.dtype == dtype
    assert (actual - expected).abs().max() < limit * expected.abs().max()


@pytest.mark.parametrize("in_int8", [False, True])
@torch.no_grad()
def test_merged_layers_give_their_parts_outputs_from_the_same_memory(device, in_int8):
    parts = [nn.Linear(8, outputs).to(device) for outputs in (5, 3)]
    if in_int8:
        parts = [quantized(part.weight, part.bias, torch.float32, device) for part in parts]
    rows = noise(2, 8).to(device)
    before = torch.cat([part(rows) for part in parts], 1)
    whole = (Int8LinearMethod if in_int8 else LinearMethod)(device).merge(parts)
    torch.testing.assert_close(whole(rows), before)
    torch.testing.assert_close(torch.cat([part(rows) for part in parts], 1), before)
    stored = [getattr(each, "codes" if in_int8 else "weight") for each in (whole, *parts)]
    assert len({tensor.untyped_storage().data_ptr() for tensor in stored}) == 1
