import pytest
import torch

from tests.comm.ranks import Rank, activations, form, same, step
from towline.comm.packet import decode, encode

ERRORS = {16: 5e-4, 8: 1e-2}  # relative, in the mean square


def packet(tensor, bits):
    return encode(1, 0, step(0), tensor, "inline", bits)


def round_trip(tensor, bits):
    return decode(packet(tensor, bits), 1, 0, "inline").tensor


def error(found, wanted):
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("width", [1, 33, 576])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_arrive_nearly_equal_in_their_own_dtype(bits, width, dtype):
    tensor = activations(0, 5, width, dtype)
    found = round_trip(tensor, bits)
    assert (found.dtype, found.shape) == (dtype, tensor.shape) and found.is_contiguous()
    assert error(found, tensor) < ERRORS[bits]


@pytest.mark.parametrize(("bits", "share"), [(16, 0.51), (8, 0.29)])
def test_a_packet_shrinks(bits, share):
    tensor = activations(0, 16, 576)
    assert len(packet(tensor, bits)) < share * tensor.nbytes


@pytest.mark.parametrize("bits", [16, 8])
def test_huge_channels_neither_overflow_nor_drown_the_others(bits):
    tensor, huge = activations(0, 4, 576), [3, 100, 507]
    tensor[:, huge] = torch.tensor([2e5, -3e4, 900])
    found = round_trip(tensor, bits)
    assert error(found[:, huge], tensor[:, huge]) < ERRORS[16]
    found[:, huge] = tensor[:, huge] = 0
    assert error(found, tensor) < ERRORS[bits]


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_largest_values_stay_finite_and_zeros_stay_zero(bits, dtype):
    tensor = torch.tensor([[torch.finfo(dtype).max], [torch.finfo(dtype).min], [0]], dtype=dtype).repeat(1, 64)
    found = round_trip(tensor, bits)
    assert error(found, tensor) < ERRORS[bits] and not found[2].any()


@pytest.mark.parametrize("bits", [16, 8])
def test_a_row_is_untouched_by_its_batch_mates(bits):
    tensor = activations(0, 4, 200)
    tensor[1] *= 1e6
    tensor[2], tensor[3, 7] = torch.nan, torch.inf
    found = round_trip(tensor, bits)
    assert same(found[:1], round_trip(tensor[:1], bits))
    assert not found[2].isfinite().any() and not found[3, 7].isfinite()


@pytest.mark.parametrize("tensor", [activations(0, 2, dtype=torch.bfloat16), activations(0, 0)])
def test_what_cannot_shrink_goes_as_it_is(tensor):
    assert packet(tensor, 16) == packet(tensor, None)


def test_only_inline_edges_quantise(auto_close):
    ranks = [auto_close(Rank()) for _ in range(3)]
    form(ranks, ["gloo", "inline"], bits=8)
    tensor = activations(0, 3)
    for rank in ranks[:2]:
        rank.send(step(0), tensor)
    assert same(ranks[1].take().tensor, tensor)
    assert 0 < error(ranks[2].take().tensor, tensor) < ERRORS[8]
