"""Real rings whose edges go through a relay."""

import socket

import pytest
from msgspec.structs import replace

from tests.comm.checks import assert_steps_go_round, settles_to
from tests.comm.ranks import Rank, connect, make_assignments, usage
from tests.relay.harness import BUILT_IN, TIMEOUT, probe
from tests.support.cluster import free_port, wait_for
from towline.comm.messages import Link, RelayedEdge, RelayFailure
from towline.comm.ring import RingBroken, RingError
from towline.comm.transport import Waker
from towline.comm.tunnel import Tunnel
from towline.coordinator.cluster.relays import Relays
from towline.coordinator.store.cluster import Pipeline
from towline.worker import probing
from towline.worker.probing import RelayProber


def assign(relay, ranks, relayed, silence=10, port=None):
    assignments = make_assignments(ranks, ["inline"] * (len(ranks) - 1), silence=silence)
    members = [replace(member, port=port or member.port) for member in assignments[0].members]
    edges, relays = dict.fromkeys(relayed, RelayedEdge(BUILT_IN)), Relays(built_in=True)
    assignments = relays.with_tickets([replace(each, relayed=edges, members=members) for each in assignments])
    relay.call(relay.relay.set_table, relays.table_for(BUILT_IN.id, [Pipeline("p", 1, "m", [], assignments)]))
    return assignments


@pytest.fixture
def ranks(auto_close):
    return [auto_close(Rank()), auto_close(Rank())]


def test_steps_go_round_with_nobody_dialled_and_nothing_left_behind(relay, ranks, auto_close):
    bystander = auto_close(socket.create_server(("127.0.0.1", 0)))
    probe(relay.client)  # the relay's loop opens a spare descriptor with its first connection
    before = usage()
    connect(ranks, assign(relay, ranks, [0, 1], port=bystander.getsockname()[1]), relays=relay.client)
    assert_steps_go_round(ranks)
    for rank in ranks:
        rank.leave()
    settles_to(usage, before)
    bystander.setblocking(False)
    with pytest.raises(BlockingIOError):
        bystander.accept()


def test_only_the_ends_of_a_relayed_edge_learn_of_its_loss(relay, ranks, auto_close):
    ranks.append(auto_close(Rank()))
    connect(ranks, assign(relay, ranks, [1]), relays=relay.client)
    assert_steps_go_round(ranks, rows=[3])
    relay.call(relay.relay.close)
    for rank, peer in (ranks[1], "worker-2"), (ranks[2], "worker-1"):
        assert "through relay coordinator" in rank.take().cause
        assert rank.ring.relay_failure == RelayFailure("coordinator", peer, had_formed=True)
    assert ranks[0].ring.relay_failure is None


def test_a_neighbour_that_loads_for_long_is_waited_for_and_a_silent_relay_is_not(relay, ranks):
    assignments = assign(relay, ranks, [0, 1], silence=2)
    ranks[0].begin(assignments[0], relays=relay.client)
    ranks[1].assign(assignments[1], relays=relay.client)
    with pytest.raises(TimeoutError):
        ranks[0].connecting.result(2.5)
    ranks[1].finish_loading()
    for rank in ranks:
        rank.connected()
    relay.call(lambda: [end._transport.pause_reading() for end in relay.relay.admitted.values()])
    broken = ranks[0].take()
    assert isinstance(broken, RingBroken)
    assert "nothing came from worker-1 for 2 s" in broken.cause or "other end" in broken.cause


@pytest.mark.parametrize("impostor", [0, 1])
def test_a_ticket_is_no_use_without_the_neighbours_key(relay, ranks, auto_close, impostor):
    assignments = assign(relay, ranks, [0, 1])
    ranks[impostor] = auto_close(Rank())
    for rank, assignment in zip(ranks, assignments, strict=True):
        rank.begin(assignment, relays=relay.client)
    with pytest.raises(RingError, match="through relay coordinator"):
        ranks[1 - impostor].connected()
    assert not ranks[1 - impostor].ring.relay_failure.had_formed


def test_a_ticket_of_an_ended_epoch_fails_the_ring_with_the_relays_refusal(relay, ranks):
    old = assign(relay, ranks, [0, 1])
    assign(relay, ranks, [0, 1])
    ranks[0].begin(old[0], relays=relay.client)
    with pytest.raises(RingError, match=f"epoch {old[0].epoch}, which has ended"):
        ranks[0].connected()


def test_a_tunnel_takes_one_connection_and_none_from_another_process(auto_close, monkeypatch):
    class Echo:
        def carry(self, local):
            local.sendall(local.recv(1))

    def dial():
        (local := auto_close(socket.socket(socket.AF_UNIX))).settimeout(TIMEOUT)
        local.connect(tunnel.address.removeprefix("ipc://").replace("@", "\0"))
        return local

    waker = auto_close(Waker())
    tunnel = auto_close(Tunnel(Echo(), waker))
    with monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: -1)
        assert dial().recv(1) == b""
    (link := dial()).sendall(b"x")
    assert link.recv(1) == b"x"
    with pytest.raises(OSError, match="refused"):
        dial()


def test_a_relay_is_measured_and_is_measured_anew_after_a_failure(relay, monkeypatch):
    monkeypatch.setattr(probing, "_UNREACHABLE_SECONDS", 0)
    prober = RelayProber(relay.client, lambda error: None)
    gone = replace(BUILT_IN, id="gone", url=f"https://127.0.0.1:{free_port()}#sha256={'0' * 64}")
    odd = [replace(gone, id=host, url=f"https://{host}:1#sha256={'0' * 64}") for host in ("a..b", "[")]
    prober.set_relays([BUILT_IN, gone, *odd])
    near, far, *others = wait_for(lambda: len(prober.links) == 4 and prober.links)
    assert all(link.cause for link in others)
    assert 0 < near.delay < 1
    assert far == Link("gone", None, cause="no answer from it (Connection refused)")
    prober.set_relays([BUILT_IN])
    prober.refresh()
    assert prober.links == [near]
    prober.refresh(failed=BUILT_IN.id)
    assert near not in prober.links
    assert wait_for(lambda: prober.links)[0].delay > 0
    prober.set_relays([])
