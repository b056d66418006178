"""A group's store and ports: who can use them, and for how long."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import psutil
import pytest
import torch
from msgspec import structs
from torch.distributed import HashStore, PrefixStore, TCPStore

from tests.comm.ranks import TIMEOUT, Rank, activations, form, make_assignments, same, step
from tests.support.cluster import wait_for
from tests.support.network import Network
from towline.comm import process_group, ring
from towline.comm.rendezvous import SealedStore, open_store
from towline.comm.ring import RingError

LIMIT = timedelta(seconds=TIMEOUT)


def listening():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def test_without_the_secret_an_entry_cannot_be_read_replaced_or_written_first():
    server, access = open_store("127.0.0.1", 0, LIMIT)
    member, earlier = SealedStore(access, LIMIT), SealedStore(replace(access, secret=bytes(32)), LIMIT)
    stranger = TCPStore(access.host, access.port, timeout=LIMIT)
    assert repr(access.secret) not in repr(access)

    member.set("0", b"an address")
    assert member.get("0") == b"an address"
    (name,) = (key for key in server.list_keys() if len(key) == 64)
    sealed = stranger.get(name)
    assert b"an address" not in sealed and not earlier.check(["0"])

    earlier.set("1", b"elsewhere")
    stranger.set("1", "elsewhere")
    assert earlier.check(["1"]) and stranger.check(["1"]) and not member.check(["1"])

    for forged in b"", b"elsewhere", sealed[:-1] + bytes([sealed[-1] ^ 1]):
        stranger.set(name, forged)
        assert stranger.get(name) == forged
        with pytest.raises(RingError, match="a stranger wrote"):
            member.get("0")


def test_nccls_calls_work_from_native_code_on_any_thread_and_after_the_store_has_closed():
    server, access = open_store("127.0.0.1", 0, LIMIT)
    stores, unique_id = [SealedStore(access, LIMIT) for _ in range(2)], bytes(range(128, 256))
    first, second = (PrefixStore("", store) for store in stores)  # it calls them as torch's groups do
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(second.get, "0:1")
        first.set("0:1", unique_id)
        assert [waiting.result(TIMEOUT)] == second.multi_get(["0:1"]) == [unique_id]
        stores[1].confirm(1, 2)
        stores[0].confirm(0, 2)
        del server
        assert not thread.submit(first.check, ["exception_dump"]).result(TIMEOUT)
        thread.submit(first.set, "exception_dump", bytes(4)).result(TIMEOUT)
    assert first.check(["exception_dump"]) and first.get("exception_dump") == bytes(4)


def test_a_store_listens_only_while_its_group_forms_and_the_group_only_on_loopback_and_in_its_epoch(
    auto_close, monkeypatch
):
    opened = []

    def note_opening(host, port, timeout):
        opened.append((host, port))
        return open_store(host, port, timeout)

    monkeypatch.setattr(process_group, "open_store", note_opening)
    with Network() as network:  # for an address that is not loopback
        ranks = [auto_close(Rank(address=network.address)) for _ in range(3)]
        before = listening()
        form(ranks, ["inline", "inline"], network.address)
        assert (listening(), opened) == (before, [])

        form(ranks, ["inline", "gloo"], network.address)
        assert opened == [("127.0.0.1", ranks[1].store_port)]
        added = listening() - before
        assert [each.ip for each in added] == ["127.0.0.1"] * 2 and opened[0] not in added
        for rank in ranks:
            rank.leave()
        wait_for(lambda: listening() == before, "the group's ports to close", TIMEOUT)


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_rank_whose_group_has_a_stranger_at_the_other_end_never_connects(auto_close, monkeypatch, victim):
    """gloo takes the first connection to its port. Here that is the stranger's, and the true peer is left waiting."""
    monkeypatch.setattr(ring, "_PEER_LOSS_SECONDS", 0)
    ranks, meeting, gloo_group = [auto_close(Rank()), auto_close(Rank())], HashStore(), process_group.gloo_group

    def hijacked(store, rank, address):
        if rank != victim:
            store.get("never set")
        return gloo_group(meeting, rank, address)

    def stranger():
        group, data = gloo_group(meeting, 1 - victim, "127.0.0.1"), torch.zeros(32, dtype=torch.uint8)
        (group.send if victim else group.recv)([data], victim, 0).wait(LIMIT)
        return group

    monkeypatch.setattr(process_group, "gloo_group", hijacked)
    with ThreadPoolExecutor(1) as thread:
        joining = thread.submit(stranger)
        for rank, assignment in zip(ranks, make_assignments(ranks, ["gloo"]), strict=True):
            rank.begin(assignment)
        joining.result(TIMEOUT)
    if victim:
        with pytest.raises(RingError, match="a stranger took a rank's place"):
            ranks[1].connected()
    else:
        with pytest.raises(TimeoutError):
            ranks[0].connecting.result(0.2)
        with pytest.raises(RingError, match="not up yet"):
            ranks[0].send(step(0), activations(0, 1))


@pytest.mark.parametrize("channel", ["gloo", "inline"])
def test_between_hosts_only_a_group_shows_its_activations(auto_close, channel):
    tensor = activations(0, 8)
    with Network() as network:
        hosts, ranks = [network.add_host(), network.add_host()], []
        for host in hosts:
            with host.inside():
                ranks.append(auto_close(Rank(address=host.address)))
        assignments = make_assignments(ranks, [channel])
        members = [
            structs.replace(member, address=host.address, host=host.path)
            for member, host in zip(assignments[0].members, hosts, strict=True)
        ]
        with network.capture() as capture:
            for host, rank, assignment in zip(hosts, ranks, assignments, strict=True):
                with host.inside():
                    rank.begin(structs.replace(assignment, members=members))
            for rank in ranks:
                rank.connected()
            ranks[0].send(step(0), tensor)
            assert same(ranks[1].take().tensor, tensor)
    assert capture.holds(tensor[3].numpy().tobytes()) == (channel == "gloo")
    assert any(flow.target_port == ranks[0].store_port for flow in capture.streams) == (channel == "gloo")
