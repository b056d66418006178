import pytest

from tests.support.messages import make_worker
from towline.comm.messages import Link
from towline.coordinator.cluster.assignments import Channels, assign, member_for

HOSTS = {"a": "198.51.100.1", "b": "198.51.100.2", "c": "198.51.100.3"}


def assigned(workers, delays=()):
    links = {(one, other): Link(other, delay) for (one, other), delay in dict(delays).items()}
    channels, _ = Channels().choose(workers, links, {})
    return assign("p0", 1, workers, [(rank, rank + 1) for rank in range(len(workers))], channels, {}, 4.0)


def test_each_worker_is_given_its_rank_its_layers_and_the_silence_limit():
    assignments = assigned([make_worker("a"), make_worker("b")])
    assert [(assignment.rank, assignment.layers, assignment.silence) for assignment in assignments] == [
        (0, (0, 1), 4.0),
        (1, (1, 2), 4.0),
    ]


def test_a_loopback_worker_is_given_to_remote_ones_under_the_coordinators_address():
    local = make_worker("local", store_port=4242)
    remote = make_worker("remote", address="198.51.100.7", coordinator_address="198.51.100.1")
    assignments = assigned([local, remote])
    assert [member.address for member in assignments[1].members] == ["198.51.100.1", "198.51.100.7"]
    assert {(assignment.prime_ip, assignment.nccl_port) for assignment in assignments} == {("198.51.100.1", 4242)}
    assert member_for(local, [make_worker("neighbour")]).address == "127.0.0.1"
    advertised = make_worker("advertised", address="203.0.113.5")
    assert member_for(local, [advertised, remote]).address == "198.51.100.1"


@pytest.mark.parametrize(
    ("sender", "receiver", "channel"),
    [
        ({}, {}, "gloo"),
        ({"channel": "inline"}, {}, "inline"),
        ({"gpu_id": "x"}, {}, "inline"),
        ({"gpu_id": "x"}, {"gpu_id": "y"}, "nccl"),
        ({"gpu_id": "x"}, {"gpu_id": "x"}, "inline"),
        ({"gpu_id": "x"}, {"gpu_id": "y", "address": HOSTS["b"]}, "inline"),  # the first joined over loopback
        ({"gpu_id": "x", "address": HOSTS["a"]}, {"gpu_id": "y"}, "inline"),
        ({"gpu_id": "x", "address": HOSTS["a"]}, {"gpu_id": "y", "address": HOSTS["b"]}, "nccl"),
        ({"gpu_id": "x", "channel": "distributed"}, {"gpu_id": "y", "address": HOSTS["b"]}, "nccl"),
        ({"gpu_id": "x", "channel": "distributed"}, {"gpu_id": "x", "channel": "distributed"}, "nccl"),
    ],
)
def test_the_channel_suits_both_ends(sender, receiver, channel):
    assert assigned([make_worker("a", **sender), make_worker("b", **receiver)])[0].channels == [channel]


@pytest.mark.parametrize(
    ("delays", "changes", "channels"),
    [
        ({"ab": 0.0003, "bc": 0.0003}, {}, ["gloo", "gloo"]),
        ({"ab": 0.0003, "bc": 0.05}, {}, ["gloo", "inline"]),
        ({"bc": 0.05, "cb": 0.0003}, {}, ["gloo", "gloo"]),  # one of the two was measured on a busy host
        ({"bc": 0.05}, {"c": {"address": HOSTS["b"]}}, ["gloo", "gloo"]),
        ({"bc": 0.05}, {"c": {"channel": "distributed"}}, ["gloo", "gloo"]),
        ({"ab": None, "ba": 0.0003}, {}, ["inline", "gloo"]),
        ({"ca": None}, {}, ["gloo", "inline"]),
        ({}, {"a": {"channel": "inline"}}, ["inline", "inline"]),
    ],
)
def test_an_edge_is_inline_where_it_is_slow_or_a_port_may_be_closed(delays, changes, channels):
    workers = [make_worker(name, **{"address": host} | changes.get(name, {})) for name, host in HOSTS.items()]
    assert assigned(workers, delays)[0].channels == channels
