"""Edges between invented GPU workers, whose NCCL groups cannot form."""

import pytest
from msgspec.structs import replace

from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.comm.messages import GroupFailure

FAILURE = GroupFailure(("b", "c"), "NCCL said no.")


@pytest.fixture
def world(tmp_path):
    with scratch_store(tmp_path) as engine:
        yield World(engine)


def join(world, ids, nccl_version="2.29.7", **changes):
    for id in ids:
        first = 4 * "abc".index(id)
        world.join(id, stages=3, layers=(first, first + 4), gpu_id=id, nccl_version=nccl_version, **changes)


def channels(world):
    """Of the next epoch, if the last has ended."""
    for id in "abc":
        if world.reports[id].epoch not in (None, *world.core.members.pipelines):
            world.say(id, state="spare", epoch=None)
    world.wait(4, alive="abc")
    (pipeline,) = world.core.members.pipelines.values()
    for id in "abc":
        world.say(id, state="connecting", epoch=pipeline.epoch, group_failure=None)
    return pipeline.assignments[0].channels


def fallbacks(world):
    return [incident.message for incident in world.core.incidents if "inline" in incident.message]


def fail_to_form(world):
    """The neighbour that only saw its link close is heard first."""
    world.say("a", state="failed", detail="its link closed")
    world.say("c", state="spare", epoch=None, group_failure=FAILURE)


def test_a_worker_cannot_report_the_failure_of_an_edge_between_others(world):
    join(world, "abc")
    channels(world)
    world.say("a", state="failed", group_failure=FAILURE)
    assert channels(world) == ["nccl", "nccl"]


@pytest.mark.parametrize("wish", ["auto", "distributed"])
def test_unequal_nccl_versions_are_never_tried_and_are_told_of_once(world, wish):
    join(world, "ab", channel=wish)
    join(world, "c", nccl_version="2.28.9", channel=wish)
    for _ in range(2):
        assert channels(world) == ["nccl", "inline"]
        world.say("a", state="failed", detail="a step raised")
    (message,) = fallbacks(world)
    assert "from b to c" in message
    assert "2.29.7 and 2.28.9" in message


@pytest.mark.parametrize("wish", ["auto", "distributed"])
def test_only_the_edge_that_could_not_form_goes_inline_and_it_stays_so(world, wish):
    join(world, "abc", channel=wish)
    assert channels(world) == ["nccl", "nccl"]
    fail_to_form(world)
    for _ in range(2):
        assert channels(world) == ["nccl", "inline"]
        world.say("a", state="failed", detail="a step raised")
    (message,) = fallbacks(world)
    assert "from b to c" in message
    assert FAILURE.cause in message


def test_another_failure_leaves_the_channels_alone(world):
    join(world, "abc")
    channels(world)
    world.say("c", state="failed", detail="it ran out of memory")
    assert (channels(world), fallbacks(world)) == (["nccl", "nccl"], [])


def test_the_group_is_tried_again_when_the_user_restarts_one_of_its_workers(world):
    join(world, "abc")
    channels(world)
    fail_to_form(world)
    channels(world)
    join(world, "b", incarnation="second")
    assert channels(world) == ["nccl", "nccl"]


def test_it_is_not_tried_again_when_its_failure_made_both_workers_restart_themselves(world):
    join(world, "abc")
    channels(world)
    world.core.leave(replace(world.reports["c"], state="failed", group_failure=FAILURE))
    world.core.leave(replace(world.reports["b"], state="failed"))
    join(world, "bc", incarnation="second")
    assert channels(world) == ["nccl", "inline"]
