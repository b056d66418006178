"""Rings in which some ranks cannot be dialled."""

from concurrent.futures import wait

import pytest

from tests.comm.checks import assert_steps_go_round, settles_to
from tests.comm.ranks import LONG_TIMEOUT, SHORT_TIMEOUT, Rank, RemoteRank, connect, hide, make_assignments, usage
from tests.support.cluster import wait_for
from towline.comm import control_link
from towline.comm.ring import RingBroken, RingError


@pytest.fixture(autouse=True)
def no_preference_for_outbound(monkeypatch):
    monkeypatch.setattr(control_link, "_PREFER_OUTBOUND_SECONDS", 0)


@pytest.mark.parametrize(("size", "hidden"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_an_edge_works_if_either_end_can_dial(auto_close, size, hidden):
    ranks = [auto_close(Rank()) for _ in range(size)]
    connect(ranks, hide(make_assignments(ranks, ["inline"] * (size - 1)), hidden))
    assert_steps_go_round(ranks)


def test_ends_that_dial_at_once_agree_on_one_connection_and_leak_nothing(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    before = usage()
    for _ in range(15):
        ranks.reverse()
        connect(ranks, make_assignments(ranks, ["inline"]))
        assert_steps_go_round(ranks, rows=[1])
    for rank in ranks:
        rank.leave()
    assert settles_to(usage, before)


@pytest.mark.parametrize("hidden", [0, 1])
@pytest.mark.parametrize("fate", ["leave", "kill", "freeze"])
def test_a_loss_is_noticed_whichever_end_dialled(auto_close, hidden, fate):
    ranks = [auto_close(Rank()), auto_close(RemoteRank())]
    connect(
        ranks,
        hide(make_assignments(ranks, ["inline"], silence=SHORT_TIMEOUT if fate == "freeze" else LONG_TIMEOUT), hidden),
    )
    getattr(ranks[1], fate)()
    assert isinstance(ranks[0].take(), RingBroken)


def test_when_neither_end_can_dial_both_name_the_pair_and_the_ports(auto_close, monkeypatch):
    monkeypatch.setattr(control_link, "MIN_CONNECT_SECONDS", 0)
    ranks = [auto_close(Rank()), auto_close(Rank())]
    assignments = hide(make_assignments(ranks, ["inline"], silence=0.3), 0, 1)
    for rank, assignment in zip(ranks, assignments, strict=True):
        rank.begin(assignment)
    for rank in ranks:
        with pytest.raises(RingError, match="neither worker can dial the other") as raised:
            rank.connected()
        for member in assignments[0].members:
            assert f"{member.id} at 127.0.0.1:{member.port}" in str(raised.value)
            assert f"port {member.port} on {member.id}" in str(raised.value)


def test_a_neighbour_that_is_loading_is_not_taken_for_unreachable(auto_close, monkeypatch):
    monkeypatch.setattr(control_link, "MIN_CONNECT_SECONDS", 0)
    rings = [[auto_close(Rank()), auto_close(Rank())] for _ in range(2)]
    for hidden, ranks in enumerate(rings):
        first, last = hide(make_assignments(ranks, ["inline"], silence=SHORT_TIMEOUT), hidden)
        ranks[1].assign(last)
        ranks[0].begin(first)
    assert not wait([ranks[0].connecting for ranks in rings], 1.7 * SHORT_TIMEOUT).done
    for ranks in rings:
        assert ranks[0].waited_for[-1].startswith("the link from rank 0 (worker-0")
        ranks[1].finish_loading()
        for rank in ranks:
            rank.connected()
        assert_steps_go_round(ranks, rows=[1])


def test_a_neighbour_that_leaves_before_the_link_is_up_is_not_waited_for(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    first, last = make_assignments(ranks, ["inline"])
    ranks[1].assign(last)
    ranks[0].begin(first)
    wait_for(lambda: ranks[0].ring._out_link._was_expected)
    ranks[1].leave()
    with pytest.raises(RingError, match="worker-1 has left this epoch"):
        ranks[0].connected()
