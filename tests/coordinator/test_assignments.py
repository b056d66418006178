import pytest

from tests.support.messages import make_worker
from towline.comm.messages import Link
from towline.coordinator.cluster.assignments import Channels, assign, member_for

LAN = {"private_subnet": "192.168.1.0/24"}
# Where a worker is: the first three are on one host.
HERE = {"host": "here"}
HERE_ON_LAN = HERE | LAN | {"address": "192.168.1.2"}
HERE_IN_PUBLIC = HERE | {"address": "203.0.113.1"}
ON_LAN = LAN | {"host": "near", "address": "192.168.1.3"}
ANOTHER_HOME = HERE_ON_LAN | {"host": "far"}
ANOTHER_SUBNET = {"host": "far", "address": "10.0.0.3", "private_subnet": "10.0.0.0/24"}
IN_PUBLIC = {"host": "far", "address": "203.0.113.2"}
IN_A_TUNNEL = {"host": "far"}
ASKS = {"channel": "distributed"}


def chosen(workers, delays=(), relayed=()):
    links = {(one, other): Link(other, delay) for (one, other), delay in dict(delays).items()}
    return Channels().choose(workers, links, relayed)


def assigned(workers):
    return assign("p0", 1, workers, [(rank, rank + 1) for rank in range(len(workers))], chosen(workers)[0], {}, 4.0)


def pair(sender, receiver, on_gpus):
    return [make_worker(id, gpu_id=id if on_gpus else None, **each) for id, each in (("a", sender), ("b", receiver))]


def test_each_worker_is_given_its_rank_its_layers_and_the_silence_limit():
    assignments = assigned([make_worker("a"), make_worker("b")])
    assert [(assignment.rank, assignment.layers, assignment.silence) for assignment in assignments] == [
        (0, (0, 1), 4.0),
        (1, (1, 2), 4.0),
    ]


def test_a_loopback_worker_is_given_to_other_hosts_under_the_coordinators_address():
    local, beside = make_worker("local", store_port=4242, **HERE), make_worker("beside", **HERE)
    remote = make_worker("remote", coordinator_address="203.0.113.1", **IN_PUBLIC)
    assignments = assigned([local, beside, remote])
    assert [member.address for member in assignments[2].members] == ["203.0.113.1", "203.0.113.1", "203.0.113.2"]
    # The first two meet on loopback, whatever other addresses they have.
    assert {(assignment.prime_ip, assignment.nccl_port) for assignment in assignments} == {("127.0.0.1", 4242)}
    assert {assignment.prime_ip for assignment in assigned([local, remote])} == {"203.0.113.1"}
    # Both may have come through a tunnel, so that the coordinator's address is not theirs.
    assert assignments[1].members[0].address == member_for(local, [beside]).address == "127.0.0.1"


@pytest.mark.parametrize(
    ("sender", "receiver", "on_cpus", "on_gpus"),
    [
        (HERE, HERE, "gloo", "nccl"),
        (HERE, HERE_ON_LAN, "gloo", "nccl"),
        (HERE_IN_PUBLIC, HERE_IN_PUBLIC, "gloo", "nccl"),
        (HERE | {"channel": "inline"}, HERE, "inline", "inline"),
        (HERE_ON_LAN, ON_LAN, "inline", "nccl"),
        (HERE, ON_LAN, "inline", "inline"),
        (HERE_ON_LAN, ANOTHER_HOME, "inline", "inline"),
        (HERE_ON_LAN, ANOTHER_SUBNET, "inline", "inline"),
        (HERE_IN_PUBLIC, IN_PUBLIC, "inline", "inline"),
        (HERE, IN_A_TUNNEL, "inline", "inline"),
    ],
)
def test_by_default_a_group_stays_on_one_host_or_for_nccl_on_one_private_subnet(sender, receiver, on_cpus, on_gpus):
    for ends in (sender, receiver), (receiver, sender):
        assert chosen(pair(*ends, on_gpus=False)) == ([on_cpus], [])
        assert chosen(pair(*ends, on_gpus=True)) == ([on_gpus], [])


def test_nccl_is_kept_to_loopback_unless_the_address_is_private_or_the_user_asked():
    places = HERE_IN_PUBLIC, HERE_ON_LAN, HERE_ON_LAN | {"channel": "inline"}, HERE_IN_PUBLIC | ASKS
    members = assigned([make_worker(str(number), **place) for number, place in enumerate(places)])[0].members
    expected = ["127.0.0.1", "192.168.1.2", "127.0.0.1", "203.0.113.1"]
    assert [member.nccl_address or member.address for member in members] == expected


@pytest.mark.parametrize(
    ("sender", "receiver", "channel"),
    [
        ({"gpu_id": "x"}, {}, "inline"),
        ({"gpu_id": "x"}, {"gpu_id": "x"}, "inline"),
        ({"gpu_id": "x"} | ASKS, {"gpu_id": "x"} | ASKS, "nccl"),
        ({"gpu_id": "x"} | ASKS | HERE_IN_PUBLIC, {"gpu_id": "y"} | HERE_IN_PUBLIC, "inline"),
        (ASKS | HERE_IN_PUBLIC, HERE_IN_PUBLIC, "gloo"),
    ],
)
def test_the_channel_suits_both_ends(sender, receiver, channel):
    assert chosen([make_worker("a", **sender), make_worker("b", **receiver)])[0] == [channel]


@pytest.mark.parametrize("library", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("sender", "receiver", "relayed", "is_plain", "notice"),
    [
        (HERE_IN_PUBLIC | ASKS, IN_PUBLIC | ASKS, [], True, "in plain text"),
        (HERE_ON_LAN | ASKS, ANOTHER_SUBNET, [], True, "in plain text"),
        (HERE_ON_LAN | ASKS, IN_PUBLIC, [], False, "give b --channel distributed too"),
        (HERE_ON_LAN, IN_PUBLIC | ASKS, [], False, "give a --channel distributed too"),
        (HERE_ON_LAN | ASKS, ANOTHER_HOME | ASKS, [0], False, "a relay carries only the encrypted link"),
    ],
)
def test_a_group_on_request_is_never_silent_and_exposes_no_neighbour(
    library, sender, receiver, relayed, is_plain, notice
):
    channels, (message,) = chosen(pair(sender, receiver, library == "nccl"), {"ab": 0.05}, relayed)
    assert channels == [library if is_plain else "inline"]
    assert notice in message


@pytest.mark.parametrize(
    ("receiver", "delays", "relayed", "channel"),
    [
        (ON_LAN, {"ab": 0.0003, "ba": 0.0003}, [], "nccl"),
        (ON_LAN, {"ab": 0.05}, [], "inline"),
        (ON_LAN, {"ab": 0.05, "ba": 0.0003}, [], "nccl"),  # one of the two was measured on a busy host
        (HERE_ON_LAN, {"ab": 0.05}, [], "nccl"),
        (ON_LAN, {"ab": None, "ba": 0.0003}, [], "inline"),
        (ON_LAN, {}, [0], "inline"),
    ],
)
def test_an_edge_is_inline_where_it_is_slow_relayed_or_a_port_may_be_closed(receiver, delays, relayed, channel):
    assert chosen(pair(HERE_ON_LAN, receiver, on_gpus=True), delays, relayed) == ([channel], [])
