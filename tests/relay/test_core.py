"""Tickets, relays that join, and the loss of one, between invented workers."""

import msgspec
import pytest

from tests.relay.harness import cut_off_world, tickets_of
from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.comm.messages import Link, RelayAddress, RelayFailure
from towline.comm.secrets import digest_of
from towline.coordinator.access import Caller
from towline.coordinator.api.cluster import read_cluster
from towline.coordinator.cluster.relays import MAX_RELAYS
from towline.coordinator.cluster.stats import StatsTracker
from towline.coordinator.errors import ApiError


@pytest.fixture
def engine(tmp_path):
    with scratch_store(tmp_path) as engine:
        yield engine


def address(host="relay.example:5001", pin="a"):
    return RelayAddress(host, f"https://{host}#sha256={pin * 64}")


def relays_in_use(world):
    pipelines = world.core.members.pipelines.values()
    return [edge.relay.id for pipeline in pipelines for edge in pipeline.assignments[0].relayed.values()]


def incidents(world):
    return [incident.message for incident in world.core.incidents]


def lose_link(world, id, peer, had_formed=True):
    world.say(id, state="failed", detail="it was closed", relay_failure=RelayFailure("coordinator", peer, had_formed))


def stand_by(world, *ids):
    """As a worker does after the loss of a relayed link: it has yet to measure the relay again."""
    for id in ids:
        world.say(id, state="spare", epoch=None, capacity=None, relay_failure=None, relay_links=[])


def test_workers_that_can_dial_one_way_are_told_of_no_relay(engine):
    world = World(engine)
    world.restart(relay=True)
    world.cut = {("a", "b")}
    world.pipeline()
    assert len(world.layouts()) == 1
    assert not any(report.relays for report in world.reports.values())


def test_a_ticket_goes_only_to_its_own_end_and_survives_a_restart(engine):
    world = World(engine)
    world.restart(relay=True)
    world.cut = {(one, other) for one in "abc" for other in "abc"}
    for id in "abc":
        world.join(id, stages=3)
    assignments = [world.poll(id).assignment for id in "abc"]
    held = {
        (each.rank, rank): edge.ticket for each in assignments for rank, edge in each.relayed.items() if edge.ticket
    }
    assert set(held) == {(0, 0), (1, 0), (1, 1), (2, 1), (2, 2), (0, 2)}
    table = world.core.edge_table("coordinator")
    assert len({digest for edge in table.edges for digest in edge.digests}) == 6
    assert table.edges[2].digests == (digest_of(held[2, 2]), digest_of(held[0, 2]))
    shown = f"{msgspec.to_builtins(read_cluster(world.core, StatsTracker(world.core.metrics), True))}{assignments}"
    assert not any(ticket in shown for ticket in held.values())
    assert world.core.edge_table("another").edges == []
    world.restart(relay=True)
    assert world.core.edge_table("coordinator") == table


def test_no_loss_of_a_relay_counts_against_a_job_or_shrinks_its_pipeline(engine):
    world = cut_off_world(engine)
    job, seen = world.submit(), set()
    for _ in range(12):
        rank0 = world.layouts()[0][0][0]
        assert [lease.job for lease in world.poll(rank0).leases] == [job]
        seen |= set(tickets_of(world))
        lose_link(world, "a", "b")
        lose_link(world, "b", "a")
        assert world.core.edge_table("coordinator").edges == []
        stand_by(world, "a", "b")
        world.wait(3, alive="ab")
        assert world.layouts() == []
        for id in "ab":
            world.probe_relays(id)
        world.obey("a", "b")
    assert len(seen) == 24
    assert "relay coordinator, or the way to it, was lost" in incidents(world)[-1]
    assert not world.core.jobs.poison.has_strikes(world.core.jobs.record(job))


def test_a_relay_that_fails_at_once_is_not_tried_in_a_tight_loop(engine):
    world = cut_off_world(engine)
    for waits in (False, True):
        lose_link(world, "a", "b")
        lose_link(world, "b", "a")
        stand_by(world, "a", "b")
        for id in "ab":
            world.probe_relays(id)
        assert bool(world.layouts()) != waits
        world.obey("a", "b")
    world.wait(3, alive="ab")
    assert relays_in_use(world) == ["coordinator"] * 2


@pytest.mark.parametrize("is_alive", [True, False])
def test_one_ends_word_waits_to_see_whether_the_other_is_alive(engine, is_alive):
    world = cut_off_world(engine)
    job = world.submit()
    world.poll(world.layouts()[0][0][0])
    world.core.disconnect(world.reports["b"])  # as its death does, or a proxy's restart
    lose_link(world, "a", "b")
    assert world.layouts()
    world.wait(2, alive="ab" if is_alive else "a")
    assert not world.layouts()
    assert ("or the way to it, was lost" in incidents(world)[-1]) == is_alive
    assert world.core.jobs.poison.has_strikes(world.core.jobs.record(job)) != is_alive


def test_why_a_worker_cannot_use_a_relay_is_an_incident(engine):
    world = cut_off_world(engine)
    world.say("a", relay_links=[Link("coordinator", None, cause="no Upgrade header")])
    assert incidents(world) == ["Worker a cannot use relay coordinator: no Upgrade header"]


def test_a_relay_that_joins_is_used_until_it_falls_silent(engine):
    world = cut_off_world(engine, relay=False)
    assert not world.layouts()
    assert world.core.poll_relay(Caller(), address()).edges == []
    world.obey("a", "b", "a")
    assert len(world.core.poll_relay(Caller(), address()).edges) == 2
    world.wait(11, alive="ab")
    assert world.core.relays.live == {}
    assert incidents(world) == ["Relay relay.example:5001 was lost: it stopped answering"]
    assert relays_in_use(world) == ["relay.example:5001"] * 2  # the workers have not lost it


def test_revoking_its_invite_removes_a_relay_and_ends_its_edges(engine):
    world = cut_off_world(engine, relay=False)
    invite, _ = world.core.invites.issue("https://example.org", 5)
    caller = Caller(invite=invite.id, credential=b"machine")
    world.core.poll_relay(caller, address())
    world.obey("a", "b", "a")
    world.wait(6, alive="ab")
    assert world.core.poll_relay(caller, address()).edges  # it joined before the invite expired
    world.core.revoke_invite(invite.id)
    assert not relays_in_use(world)
    with pytest.raises(ApiError, match="revoked"):
        world.core.poll_relay(caller, address())


def test_a_relay_may_restart_but_not_take_anothers_place_or_give_any_url(engine):
    core = World(engine).core
    core.poll_relay(Caller(), address(pin="a"))
    core.poll_relay(Caller(), restarted := address(pin="b"))
    for caller, wrong, cause in [
        (Caller(), address(pin="a"), "Another relay"),
        (Caller(credential=b"other"), address(pin="c"), "Another relay"),
        (Caller(), address("coordinator"), "URL is"),
        (Caller(), address("host/path"), "URL is"),
        (Caller(), RelayAddress("host"), "URL is"),
        (Caller(), RelayAddress("host", "http://host"), "URL is"),
        (Caller(), RelayAddress("other", address().url), "URL is"),
    ]:
        with pytest.raises(ApiError, match=cause):
            core.poll_relay(caller, wrong)
    assert list(core.relays.live.values()) == [restarted]
    for number in range(1, MAX_RELAYS):
        core.poll_relay(Caller(), address(f"host:{number}"))
    with pytest.raises(ApiError, match="takes no more"):
        core.poll_relay(Caller(), address("host:99"))
