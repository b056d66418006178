import threading
from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from tests.comm.checks import assert_laps, settles_to
from tests.comm.ranks import Rank, form, usage
from tests.support.cluster import free_port, wait_for
from tests.support.network import Network
from towline.comm.messages import Link, Member
from towline.comm.ring import Endpoint
from towline.worker import probing
from towline.worker.probing import MAX_PEERS, Prober


class Peer:
    def __init__(self, name, host=None, endpoint=None, address=None):
        self.told = [[]]
        self._inside = host.inside if host else nullcontext
        with self._inside():
            self.endpoint = endpoint or Endpoint()
            if endpoint is None:
                self.endpoint.listen(address or (host.address if host else "127.0.0.1"))
            self.prober = Prober(self.endpoint, self.told.append)
            self._thread = threading.Thread(target=self.prober.run)
            self._thread.start()
        self.member = Member(name, host.address if host else "127.0.0.1", self.endpoint.port, self.endpoint.public_key)

    def meet(self, *peers):
        with self._inside():
            self.prober.set_peers([getattr(peer, "member", peer) for peer in peers])

    def link(self, name, reached=True):
        def found():
            return [link for link in self.told[-1] if link.peer == name and (link.delay is not None) == reached]

        return wait_for(found, f"a link to {name}", 30)[0]

    def close(self):
        self.prober.close()
        self._thread.join()
        self.endpoint.close()


def test_peers_are_measured_beside_a_running_ring_and_forgotten_without_a_trace(own):
    ranks = [own(Rank()), own(Rank())]
    one, other = (own(Peer(name, endpoint=rank.endpoint)) for name, rank in zip("ab", ranks, strict=True))
    before = usage()
    form(ranks, ["inline"])
    one.meet(other)
    other.meet(one)
    assert_laps(ranks)
    for link in one.link("b"), other.link("a"):
        assert link.delay > 0 and link.bandwidth > 0
    assert_laps(ranks, rows=[1])
    for peer, rank in zip((one, other), ranks, strict=True):
        peer.meet()
        rank.leave()
    wait_for(lambda: one.told[-1] == other.told[-1] == [])
    assert settles_to(usage, before)


def test_a_peer_that_has_not_been_told_yet_is_waited_for_but_a_closed_port_or_another_worker_is_unreachable(own):
    one, late = own(Peer("one")), own(Peer("late"))
    closed = Member("closed", "127.0.0.1", free_port(), own(Endpoint()).public_key)
    replaced = replace(late.member, id="replaced", public_key=own(Endpoint()).public_key)
    one.meet(late, closed, replaced, Member("garbled", "127.0.0.1", 1, "no key"))
    for name in "closed", "replaced", "garbled":
        assert one.link(name, reached=False) == Link(name, None)
    late.meet(one)
    one.link("late")
    assert not any(Link("late", None) in links for links in one.told)


def test_only_so_many_peers_are_measured_but_all_are_admitted(own, monkeypatch):
    monkeypatch.setattr(probing, "_UNREACHABLE_SECONDS", 0)
    one, last = own(Peer("one")), own(Peer("last"))
    port = free_port()
    one.meet(*(Member(str(n), "127.0.0.1", port, own(Endpoint()).public_key) for n in range(MAX_PEERS)), last)
    last.meet(one)
    last.link("one")
    wait_for(lambda: len(one.told[-1]) >= MAX_PEERS)
    assert [link.peer for link in one.told[-1]] == [str(n) for n in range(MAX_PEERS)]


@pytest.fixture
def network():
    with Network() as network:
        yield network


def test_a_slow_line_is_measured_and_its_cutting_and_healing_are_noticed(network, own, monkeypatch):
    monkeypatch.setattr(probing, "RETRY_SECONDS", 0.1)
    hosts = network.add_host(), network.add_host()
    network.slow(*hosts, delay=0.1, bandwidth=50_000)
    one, other = (own(Peer(name, host)) for name, host in zip("ab", hosts, strict=True))
    one.meet(other)
    other.meet(one)
    link = one.link("b")
    assert 0.1 <= link.delay < 0.2
    assert 50_000 / 3 < link.bandwidth < 50_000 * 3
    network.cut(*hosts)
    one.prober.refresh()
    one.link("b", reached=False)
    network.heal(*hosts)
    one.link("b")


def test_a_worker_on_loopback_listens_further_once_told_of_a_remote_peer(network, own):
    local, remote = own(Peer("local", network.add_host(), address="127.0.0.1")), own(Peer("remote", network.add_host()))
    local.meet(remote)
    remote.meet(local)
    remote.link("local")
