"""Expiry and revocation in the core, through restarts."""

import pytest

from tests.support.messages import make_worker
from tests.support.world import World
from towline.comm.invite import Invite
from towline.comm.messages import Poll, RelayAddress
from towline.coordinator.errors import ApiError
from towline.coordinator.store.invites import InviteStore


@pytest.fixture
def world(engine):
    return World(engine)


ON_SQLITE = pytest.mark.parametrize("database_url", [None], ids=["sqlite"])  # for what adds no query to the others'


def issue(world, expires_in=None):
    issued, token = world.core.invites.issue("http://head", expires_in)
    return issued.id, Invite("http://head", token)


def sent(world, invite, machine):
    """What the route fills in for a worker on that machine."""
    caller = world.core.invites.identify(invite.bearer(machine.encode()))
    return {"invite": caller.invite, "credential": caller.credential}


def code_of(call, *arguments):
    with pytest.raises(ApiError) as refusal:
        call(*arguments)
    return refusal.value.problem.code


def test_expiry_stops_only_those_that_have_not_joined(world):
    _, invite = issue(world, 60)
    world.join("a", **sent(world, invite, "home"))
    late = sent(world, invite, "late")
    world.now = 60
    assert code_of(world.core.join, make_worker("b", **late)) == "invite_expired"
    world.restart()
    assert code_of(sent, world, invite, "stranger") == "invite_expired"
    assert code_of(world.core.join, make_worker("a", **late)) == "invite_expired"
    assert code_of(world.core.join, make_worker("b", **sent(world, invite, "home"))) == "invite_expired"
    world.join("a", incarnation="after a reboot", **sent(world, invite, "home"))
    assert list(world.core.members.workers) == ["a"]


@ON_SQLITE
def test_after_expiry_a_default_id_may_change_but_a_machine_gets_no_more_workers(world):
    _, invite = issue(world, 60)
    home = sent(world, invite, "home") | {"has_default_id": True}
    late = sent(world, invite, "late") | {"has_default_id": True}
    world.join("host-1", **home)
    world.now = 60
    assert code_of(world.core.join, make_worker("host-0", **home)) == "invite_expired"
    world.core.leave(world.reports["host-1"])
    assert code_of(world.core.join, make_worker("host-0", **late)) == "invite_expired"
    world.join("host-0", **home)
    world.restart()
    world.join("host-0", **home)
    assert code_of(world.core.join, make_worker("host-2", **home)) == "invite_expired"


@pytest.mark.parametrize("restarts", [False, True])
def test_revoking_removes_its_workers_and_blames_no_job(world, restarts):
    (id, invite), (_, other) = issue(world), issue(world)
    world.join("a", **sent(world, other, "one"))
    world.join("b", **sent(world, invite, "two"))
    world.join("spare", **sent(world, invite, "three"))
    world.obey("a", "b")
    world.probe("a")
    job = world.submit()
    assert world.poll("a").leases
    if restarts:
        world.restart()
    assert world.core.revoke_invite(id)[1] == (["b"] if restarts else ["b", "spare"])
    assert (list(world.core.members.workers), world.layouts(), world.status(job)) == (["a"], [], "submitted")
    assert not world.core.jobs.poison.suspects
    assert world.core.poll(Poll(world.reports["a"], [], "")).assignment is None
    world.say("a", state="spare", epoch=None, capacity=None)
    world.obey("a")  # alone, now
    assert world.reports["a"].peers and world.core.poll(Poll(world.reports["a"], [], "")).peers == []
    assert world.core.revoke_invite(id)[1] == []
    world.restart()
    assert code_of(sent, world, invite, "two") == "invite_revoked"


@ON_SQLITE
def test_a_revocation_that_a_crash_cut_short_is_finished_at_the_next_start(world, engine):
    id, invite = issue(world)
    world.join("a")
    world.join("b", **sent(world, invite, "two"))
    assert world.layouts()
    InviteStore(engine).revoke(id, world.now)
    world.restart()
    assert (list(world.core.members.workers), world.layouts()) == (["a"], [])


@ON_SQLITE
def test_a_relay_that_has_not_polled_since_a_restart_loses_its_edges_too(world):
    id, invite = issue(world)
    world.cut = {("a", "b"), ("b", "a")}
    world.pipeline()
    relay = RelayAddress("relay:1", f"https://relay:1#sha256={'a' * 64}")
    world.core.poll_relay(world.core.invites.identify(invite.bearer(b"key")), relay)
    world.obey("a", "b", "a")
    world.restart()
    assert world.layouts() and not world.core.relays.live
    world.core.revoke_invite(id)
    assert not world.layouts()


@ON_SQLITE
def test_a_claim_on_an_id_with_another_secret_does_not_hasten_its_holders_loss(world):
    _, invite = issue(world)
    world.core.join(info := make_worker("starting", id_lock="lock"))
    claim = make_worker("starting", id_lock="lock", **sent(world, invite, "two"))
    assert claim.incarnation == info.incarnation
    assert code_of(world.core.join, claim) == "id_in_use"
    world.wait(30, alive=[])
    assert world.core.members.workers["starting"].info == info
    assert not any(invite.admitted for invite in world.core.invites.by_id.values())
