"""Shrinking, growing, draining and poison, as the coordinator decides them."""

import pytest
from msgspec.structs import replace

from tests.support.messages import make_profile
from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.comm.messages import Poll
from towline.coordinator.access import Caller
from towline.coordinator.api.jobs import waiting_reasons
from towline.coordinator.errors import ApiError

HALVES = [("a", (0, 6)), ("b", (6, 12))]
SMALL = make_profile(memory=7 * 10**8)  # holds six layers, but not twelve


@pytest.fixture
def world(tmp_path):
    with scratch_store(tmp_path) as engine:
        yield World(engine)


def kill(world, id, neighbour):
    world.core.disconnect(world.reports[id])
    world.say(neighbour, state="failed", detail="the link failed")
    world.obey(neighbour)


def break_epoch(world):
    """Returns the jobs that the next one is given."""
    world.say("b", state="failed", detail="a step failed")
    world.obey("a", "b", "a", "b")
    return leased(world)


def leased(world, held=()):
    instruction = world.poll("a", held)
    return [lease.job for lease in instruction.leases] if instruction else []


def waits_for(world, job):
    return waiting_reasons(world.core, Caller())(world.core.jobs.record(job))


def test_a_spare_fills_the_hole_at_once_and_the_survivor_keeps_its_layers(world):
    world.pipeline()
    world.join("c")
    kill(world, "a", "b")
    assert world.layouts() == [[("c", (0, 6)), ("b", (6, 12))]]


def test_a_ring_that_breaks_with_nobody_lost_forms_again_as_it_was(world):
    world.pipeline()
    world.join("c")
    break_epoch(world)
    assert world.layouts() == [HALVES]


def test_survivors_shrink_and_grow_back_only_once_the_newcomer_has_loaded(world):
    world.pipeline()
    kill(world, "b", "a")
    assert world.layouts() == [[("a", (0, 12))]]
    world.obey("a")
    world.join("c")
    assert world.poll("c").prepare is not None
    assert world.layouts() == [[("a", (0, 12))]]
    world.obey("c")
    assert sorted(id for id, _ in world.layouts()[0]) == ["a", "c"]


def test_survivors_shrink_even_if_the_coordinator_restarts_first(world):
    world.pipeline()
    world.say("a", state="failed")
    world.obey("a")
    report = world.reports["a"]
    world.restart()
    world.join("a")
    world.say("a", served=report.served)
    world.wait(1, alive=["a"])
    assert world.layouts() == [[("a", (0, 12))]]


def test_survivors_that_cannot_hold_the_model_wait_and_say_for_what(world):
    world.pipeline(profile=SMALL)
    kill(world, "b", "a")
    world.wait(4, alive=["a"])
    assert world.layouts() == []
    assert "1 more worker of m with --stages 2, or " in world.core.members.job_waits_for("m")
    assert "more memory" in world.poll("a").note


def test_a_replaced_worker_that_wakes_is_only_a_spare(world):
    world.pipeline()
    world.join("c")
    world.wait(11, alive=["a", "c"])
    world.obey("a", "a", "c")
    world.join("b")
    world.say("b", served=True, model_statuses=world.holding("b", "m", (6, 12)))
    world.wait(5, alive=["a", "b", "c"])
    assert world.layouts() == [[("a", (0, 6)), ("c", (6, 12))]]


def test_a_job_too_long_for_a_shrunk_pipeline_waits_for_it_to_grow_and_lets_others_pass(world):
    world.pipeline()
    long, short = [world.submit(max_tokens=100) for _ in range(12)], world.submit()
    kill(world, "b", "a")
    world.obey("a", cache_tokens=16)
    assert (leased(world), {world.status(job) for job in long}) == ([short], {"submitted"})
    assert waits_for(world, long[-1]).startswith("a KV cache of 103 tokens: the largest now holds 16.")
    assert waits_for(world, world.submit()) == "its turn"
    world.join("c")
    world.obey("c")
    assert waits_for(world, long[-1]) == "the pipeline to load"
    world.obey("a", "c")
    assert waits_for(world, long[-1]) == "its turn"


def test_a_spare_with_a_smaller_cache_never_fails_a_job_under_way_and_others_only_later(world):
    world.pipeline()
    begun, unbegun = world.submit(max_tokens=100), world.submit(max_tokens=100)
    leased(world)
    world.post(1, begun, 0, b"a")
    world.join("c")
    kill(world, "b", "a")
    world.obey("a", "c", cache_tokens=16)
    assert (leased(world), world.status(unbegun)) == ([], "submitted")
    world.wait(601, alive=["a", "c"])
    assert (leased(world), world.status(begun), world.status(unbegun)) == ([], "submitted", "failed")
    assert "a KV cache of 103 tokens" in waits_for(world, begun)
    world.core.jobs.cancel([begun])
    assert not world.core.jobs.too_long_for_cache


def test_a_worker_whose_steps_keep_failing_gives_way_to_a_spare(world):
    world.pipeline()
    world.join("c")
    world.say("b", faults=2)
    break_epoch(world)
    assert world.layouts() == [[("a", (0, 6)), ("c", (6, 12))]]


def test_a_drained_worker_serves_until_its_successor_has_loaded(world):
    world.pipeline()
    world.join("c")
    world.core.drain("b")
    job = world.submit()
    assert (world.layouts(), leased(world)) == ([HALVES], [job])
    world.obey("c")
    assert world.layouts() == [[("a", (0, 6)), ("c", (6, 12))]]
    assert world.poll("b").action == "break"


def test_a_drain_goes_on_when_the_successor_is_lost(world):
    world.pipeline()
    world.join("c")
    world.core.drain("b")
    world.core.leave(world.reports["c"])
    assert world.layouts() == [[("a", (0, 12))]]


def test_with_nobody_to_take_over_a_drain_finishes_the_running_jobs_and_takes_no_more(world):
    world.pipeline(profile=SMALL)
    running = world.submit()
    leased(world)
    world.say("b", draining=True)
    queued = world.submit()
    world.wait(2, alive=["a", "b"])
    assert (world.layouts(), leased(world, [running])) == ([HALVES], [])
    world.post(1, running, 0, b"abcd", ends=True)
    world.wait(1, alive=["a", "b"])
    assert (world.poll("b").action, world.status(queued)) == ("break", "submitted")
    with pytest.raises(ApiError, match="no worker 'z'"):
        world.core.drain("z")


def test_without_stages_workers_join_until_they_hold_the_model(world):
    world.join("a", stages=None, profile=SMALL)
    assert "more memory" in world.poll("a").note
    world.join("b", stages=None, profile=SMALL)
    world.join("c", stages=None)
    assert world.layouts() == [HALVES, [("c", (0, 12))]]


def test_a_spare_that_can_form_no_replica_joins_the_pipeline_only_if_it_speeds_it_up(world):
    world.restart(replicas=1)
    world.join("a", stages=None)
    world.obey("a")
    world.join("slow", stages=None, profile=make_profile(layer_seconds=1.0))
    assert world.poll("slow").prepare is None
    world.join("b", stages=None)
    world.obey("b")
    assert sorted(id for id, _ in world.layouts()[0]) == ["a", "b"]


def test_a_pair_that_cannot_dial_each_other_is_named_with_its_ports(world):
    world.cut = {("a", "b"), ("b", "a")}
    world.join("a", port=7001)
    world.join("b", port=7002)
    assert "between a (127.0.0.1, port 7001) and b (127.0.0.1, port 7002)" in world.poll("a").note
    assert "no relay that both reach" in world.poll("a").note


@pytest.mark.parametrize("owner", ["", "ann"])
def test_a_job_that_breaks_the_pipeline_even_alone_fails_and_its_mates_finish(world, owner):
    world.pipeline()
    good, bad, late = (world.submit(owner=owner) for _ in range(3))
    assert leased(world) == break_epoch(world) == [good, bad, late]
    assert break_epoch(world) == [good]
    world.post(3, good, 0, b"a")
    assert leased(world, [good]) == [bad]
    assert break_epoch(world) == [bad]
    assert break_epoch(world) == [late]
    problem = world.core.jobs.record(bad).problem
    assert (problem.code, "worker" in problem.message) == ("poisoned", not owner)
    world.post(5, late, 0, b"abcd", ends=True)
    assert leased(world) == [good]


def test_a_job_that_moves_on_between_faults_is_never_blamed(world):
    world.pipeline()
    job = world.submit(max_tokens=20)
    leased(world)
    for epoch in range(1, 10):
        world.post(epoch, job, epoch - 1, b"a")
        assert break_epoch(world) == [job]


def test_a_large_group_measures_only_some_pairs(world):
    for number in range(40):
        world.join(f"w{number}", stages=50)
    fresh = Poll(replace(world.reports["w20"], peers=[]), [], "")
    assert 8 <= len(world.core.instruct(fresh).peers) <= 16
