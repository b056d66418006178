import threading
from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from tests.comm.checks import assert_steps_go_round, settles_to
from tests.comm.ranks import Rank, form, usage
from tests.support.cluster import free_port, wait_for
from tests.support.network import Network
from towline.comm.messages import Link, Member
from towline.comm.ring import Endpoint
from towline.worker import probing
from towline.worker.probing import MAX_PEERS, Prober


class Peer:
    def __init__(self, name, host=None, endpoint=None, address=None):
        self.reported = [[]]
        self._inside = host.inside if host else nullcontext
        with self._inside():
            self.endpoint = endpoint or Endpoint()
            if endpoint is None:
                self.endpoint.listen(address or (host.address if host else "127.0.0.1"))
            self.prober = Prober(self.endpoint, self.reported.append)
            self._thread = threading.Thread(target=self.prober.run)
            self._thread.start()
        self.member = Member(name, host.address if host else "127.0.0.1", self.endpoint.port, self.endpoint.public_key)

    def set_peers(self, *peers):
        with self._inside():
            self.prober.set_peers([getattr(peer, "member", peer) for peer in peers])

    def link(self, name, reached=True):
        def found():
            return [link for link in self.reported[-1] if link.peer == name and (link.delay is not None) == reached]

        return wait_for(found, f"a link to {name}", 30)[0]

    def close(self):
        self.prober.close()
        self._thread.join()
        self.endpoint.close()


def test_peers_are_measured_beside_a_running_ring_and_forgotten_without_a_trace(auto_close):
    ranks = [auto_close(Rank()), auto_close(Rank())]
    one, other = (auto_close(Peer(name, endpoint=rank.endpoint)) for name, rank in zip("ab", ranks, strict=True))
    before = usage()
    form(ranks, ["inline"])
    one.set_peers(other)
    other.set_peers(one)
    assert_steps_go_round(ranks)
    for link in one.link("b"), other.link("a"):
        assert link.delay > 0 and link.bandwidth > 0
    assert_steps_go_round(ranks, rows=[1])
    for peer, rank in zip((one, other), ranks, strict=True):
        peer.set_peers()
        rank.leave()
    wait_for(lambda: one.reported[-1] == other.reported[-1] == [])
    assert settles_to(usage, before)


def test_a_peer_that_has_not_been_told_yet_is_waited_for_but_a_closed_port_or_another_worker_is_unreachable(auto_close):
    one, late = auto_close(Peer("one")), auto_close(Peer("late"))
    closed = Member("closed", "127.0.0.1", free_port(), auto_close(Endpoint()).public_key)
    replaced = replace(late.member, id="replaced", public_key=auto_close(Endpoint()).public_key)
    one.set_peers(late, closed, replaced, Member("garbled", "127.0.0.1", 1, "no key"))
    for name in "closed", "replaced", "garbled":
        assert one.link(name, reached=False) == Link(name, None)
    late.set_peers(one)
    one.link("late")
    assert not any(Link("late", None) in links for links in one.reported)


def test_only_so_many_peers_are_measured_but_all_are_admitted(auto_close, monkeypatch):
    monkeypatch.setattr(probing, "_UNREACHABLE_SECONDS", 0)
    one, last = auto_close(Peer("one")), auto_close(Peer("last"))
    port = free_port()
    one.set_peers(
        *(Member(str(n), "127.0.0.1", port, auto_close(Endpoint()).public_key) for n in range(MAX_PEERS)), last
    )
    last.set_peers(one)
    last.link("one")
    wait_for(lambda: len(one.reported[-1]) >= MAX_PEERS)
    assert [link.peer for link in one.reported[-1]] == [str(n) for n in range(MAX_PEERS)]


@pytest.fixture
def network():
    with Network() as network:
        yield network


def test_a_slow_link_is_measured_and_its_cutting_and_healing_are_noticed(network, auto_close, monkeypatch):
    monkeypatch.setattr(probing, "RETRY_SECONDS", 0.1)
    hosts = network.add_host(), network.add_host()
    network.slow(*hosts, delay=0.1, bandwidth=50_000)
    one, other = (auto_close(Peer(name, host)) for name, host in zip("ab", hosts, strict=True))
    one.set_peers(other)
    other.set_peers(one)
    link = one.link("b")
    assert 0.1 <= link.delay < 0.2
    assert 50_000 / 3 < link.bandwidth < 50_000 * 3
    network.cut(*hosts)
    one.prober.refresh()
    one.link("b", reached=False)
    network.heal(*hosts)
    one.link("b")


def test_a_worker_on_loopback_listens_further_once_told_of_a_remote_peer(network, auto_close):
    local, remote = (
        auto_close(Peer("local", network.add_host(), address="127.0.0.1")),
        auto_close(Peer("remote", network.add_host())),
    )
    local.set_peers(remote)
    remote.set_peers(local)
    remote.link("local")
