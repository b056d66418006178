import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cards import make_card, make_worker
from towline.coordinator.placement import assign, choose_channel, split_layers


@given(st.integers(1, 130), st.integers(1, 130), st.floats(0, 300))
def test_every_layer_goes_to_one_stage_and_no_stage_is_empty(one, other, head_cost):
    stages, layers = sorted((one, other))
    ranges = split_layers(layers, stages, head_cost)
    assert len(ranges) == stages
    assert all(first < end for first, end in ranges)
    assert [layer for first, end in ranges for layer in range(first, end)] == list(range(layers))


def test_the_last_stage_gets_fewer_layers_for_its_head():
    assert split_layers(30, 2, 0) == [(0, 15), (15, 30)]
    assert split_layers(30, 2, 8) == [(0, 17), (17, 30)]


def test_a_loopback_worker_is_given_to_remote_ones_under_the_coordinators_address():
    local = make_worker("local", store_port=4242)
    remote = make_worker("remote", address="198.51.100.7", coordinator_address="198.51.100.1")
    places = assign("p0", 1, [local, remote], make_card())
    assert [member.address for member in places[1].members] == ["198.51.100.1", "198.51.100.7"]
    assert {(place.prime_ip, place.nccl_port) for place in places} == {("198.51.100.1", 4242)}


@pytest.mark.parametrize(
    ("sender", "receiver", "channel"),
    [
        ({}, {}, "gloo"),
        ({"channel": "inline"}, {}, "inline"),
        ({"gpu_id": "x"}, {}, "inline"),
        ({"gpu_id": "x"}, {"gpu_id": "y"}, "nccl"),
        ({"gpu_id": "x"}, {"gpu_id": "x"}, "inline"),
        ({"gpu_id": "x", "channel": "distributed"}, {"gpu_id": "x", "channel": "distributed"}, "nccl"),
    ],
)
def test_the_channel_suits_both_ends(sender, receiver, channel):
    assert choose_channel(make_worker("a", **sender), make_worker("b", **receiver)) == channel
